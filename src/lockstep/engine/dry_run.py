"""--dry-run: all of a fresh run's start, and a few passes that are timed and thrown away."""

import contextlib
import itertools
import math
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from lockstep.config.settings import Resolved, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.engine.hardware.precision import training_kernels
from lockstep.engine.hardware.runtime import Runtime, computing_on, join_processes
from lockstep.engine.hardware.stopping import StopRequest
from lockstep.engine.learner import Learner
from lockstep.engine.loop import training_loader
from lockstep.engine.protocol import Task
from lockstep.engine.saving.resume import choose_output
from lockstep.engine.saving.run_folder import RunFolder
from lockstep.engine.schedule import Plan
from lockstep.engine.scoring import Scoring, try_reading
from lockstep.engine.session import Outcome, Request, gather_settings, log_summary, plan_run, prepare_networks
from lockstep.support.console import duration, log
from lockstep.support.errors import UsageError

_TRIES = 2  # the first also starts workers and chooses kernels, so only the last is timed


def _log_settings(settings: Resolved) -> None:
    log.info("The resolved settings:")
    kind = task_kind(settings.task)
    for name, value in sorted(vars(settings).items()):
        if kind.takes(name) and value not in (None, ()) and name != "holdout_parts":
            log.info(f"  {name}: {list(value) if isinstance(value, tuple) else value}")


def _seconds_of_last(action: Callable[[int], object], count: int) -> float:
    seconds = 0.0
    for number in range(min(count, _TRIES)):
        started = time.monotonic()
        action(number)
        seconds = time.monotonic() - started
    return seconds


def _update_seconds(task: Task, learner: Learner, *, settings: Resolved, plan: Plan, runtime: Runtime) -> float:
    loader = training_loader(task, plan, runtime, workers=settings.workers, done_steps=0)
    with contextlib.closing(loader):
        batches = iter(loader)
        # Reading the loss waits for the device.
        return _seconds_of_last(lambda step: float(learner.update(step, batches)["loss"]), plan.total_steps)


def _validation_seconds(task: Task, learner: Learner, *, settings: Resolved, runtime: Runtime) -> float:
    """Of a whole validation."""
    rounds = math.ceil(len(task.val_data) / (settings.val_batch_size * runtime.ranks.count))
    scoring = Scoring(task, runtime, batch_size=settings.val_batch_size, workers=settings.workers)
    with contextlib.closing(scoring):
        results: Iterator[object] = scoring.stream(learner.scoring_network("raw"), "validation")
        # The last batch may be a short one, so it is timed only if it is the only one.
        seconds = _seconds_of_last(lambda _: list(itertools.islice(results, runtime.ranks.count)), max(rounds - 1, 1))
    return seconds * rounds * len(learner.versions)


def _memory(device: torch.device) -> str:
    unit = 1 if sys.platform == "darwin" else 1024
    host = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.1f} GB a process, beside its workers"
    if device.type != "cuda":
        return host
    return f"{torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB of each GPU, and {host}"


def dry_run(request: Request) -> Outcome:
    given = dict(request.given)
    launch = TrainSettings(**given)
    if launch.resume not in (None, "auto"):
        raise UsageError(
            "--dry-run tries a run from its start. Give RUN/config.yaml as --config, in place of --resume."
        )
    if launch.output and not launch.resume and RunFolder(Path(launch.output)).holds_run:
        raise UsageError(f"{launch.output} already holds a run. Give --resume auto, or another --output.")
    if launch.has_folds:
        given.setdefault("fold", 0)
    with join_processes() as runtime:
        folder = RunFolder(runtime.ranks.on_main(lambda: choose_output(launch)))
        asked = gather_settings(given, None, folder=folder, runtime=runtime)
        task, _, settings, plan = plan_run(asked, request.create_task, runtime, resuming=False)
        with training_kernels(runtime.device, settings.deterministic):
            prepare_networks(task, settings, runtime)
            runtime.ranks.on_main(lambda: try_reading(task.val_data, settings.max_unreadable))
            with computing_on(runtime.device, settings.threads), runtime.ranks.failing_together():
                learner = Learner(task, settings, plan=plan, runtime=runtime, stop=StopRequest(runtime.ranks, None))
                _log_settings(settings)
                log_summary(task, settings, plan=plan, runtime=runtime, resumed=None)
                update = _update_seconds(task, learner, settings=settings, plan=plan, runtime=runtime)
                validation = _validation_seconds(task, learner, settings=settings, runtime=runtime)
        validations = max(math.ceil(plan.epochs / settings.val_interval), 1)
        log.info(
            f"Estimated time: {duration(update * plan.total_steps + validation * validations)}"
            f"{' a fold' if launch.has_folds else ''}, for {plan.total_steps:,} updates of {update:.3g} s and "
            f"{validations:,} validations of {validation:.3g} s. That leaves out saving and any head fit."
        )
        log.info(f"Estimated memory: {_memory(runtime.device)}.")
        log.info("This was a dry run from the start, and no run was written.")
    return Outcome(0, folder.path, is_complete=False)

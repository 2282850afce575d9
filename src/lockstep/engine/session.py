"""One launch of a run, from its request to its exit code. `run_in` is the main path."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from lockstep.config.checks import check_training
from lockstep.config.literals import parse_duration
from lockstep.config.merging import with_recipe
from lockstep.config.objects import Callback
from lockstep.config.resolved import Resolved
from lockstep.config.settings import DEFAULT_TASK, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.engine.hardware.precision import requested_precision, training_kernels
from lockstep.engine.hardware.runtime import Runtime, computing_on, joined
from lockstep.engine.hardware.stopping import StopRequest, stopping_time
from lockstep.engine.learner import Learner
from lockstep.engine.loop import Trainer
from lockstep.engine.plan import Plan
from lockstep.engine.protocol import Metric, Task
from lockstep.engine.recorder import Recorder, described_metrics
from lockstep.engine.resolve import resolve
from lockstep.engine.saving.kept_recipe import BundledRecipe, recipe_to_record, without_own_recipe
from lockstep.engine.saving.provenance import Provenance, Resumed
from lockstep.engine.saving.reconcile import asked_for, locations, reconciled
from lockstep.engine.saving.resume import claimed_folder, find_checkpoint, refuse_taken_mirror
from lockstep.engine.saving.run_folder import RunFolder
from lockstep.engine.start import check_continuity, initialize, log_summary, parameters_digest, prepare_frozen
from lockstep.errors import UsageError, suggestion
from lockstep.ownership import CONFIG


class CreateTask(Protocol):
    def __call__(self, settings: TrainSettings, *, on_gpu: bool, resuming: bool) -> Task:
        """If `resuming`, the weights will come from a checkpoint."""


@dataclass(frozen=True, kw_only=True)
class Request:
    given: Mapping[str, Any]  # the settings that the user or their recipe set, and no defaults
    recipe: BundledRecipe | None
    started: float  # on the monotonic clock; --max-time counts from here
    create_task: CreateTask
    on_finish: Callable[[Resolved], None]  # may add files to the run folder, which are uploaded too
    on_begin: Callable[[Task], None] = lambda _: None  # the last that may refuse the launch
    callbacks: Sequence[Callback] = ()


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    folder: Path
    is_complete: bool


def run_training(request: Request) -> Outcome:
    with joined() as runtime:
        return run_in(runtime, request)


def run_in(runtime: Runtime, request: Request) -> Outcome:
    with contextlib.ExitStack() as stack:
        ranks = runtime.ranks
        this_launch = TrainSettings(**request.given)
        folder = stack.enter_context(claimed_folder(this_launch, ranks))
        resumed = find_checkpoint(folder, this_launch, ranks)
        given = without_own_recipe(request.given, request.recipe, resumed)
        asked = _asked_settings(given, resumed, folder=folder, runtime=runtime)
        ranks.on_main(lambda: refuse_taken_mirror(asked, folder, resumed))

        on_gpu = runtime.device.type == "cuda"
        task = ranks.node_main_first(lambda: request.create_task(asked, on_gpu=on_gpu, resuming=resumed is not None))
        metric = _watched_metric(task, asked)
        settings = resolve(dataclasses.replace(asked, eval_metric=metric.name), task, runtime)
        plan = Plan.of(settings, samples=len(task.train_data), processes=ranks.count)
        state = check_continuity(task, plan, resumed=resumed, ranks=ranks)
        data_review = ranks.on_main(lambda: task.review_data(resumed.provenance.data_review if resumed else {}))
        parameters = parameters_digest(task.network)  # before --freeze, as `check_continuity` sees it

        stack.enter_context(training_kernels(runtime.device, settings.deterministic))
        prepare_frozen(task, settings, runtime)
        if resumed is None:
            initialize(task, settings, runtime)

        stack.enter_context(computing_on(runtime.device, settings.threads))
        stop = StopRequest(ranks, _deadline(request.started, settings.max_time))
        learner = Learner(task, settings, plan=plan, runtime=runtime, stop=stop)
        if resumed:
            learner.load(resumed.folder, resumed.provenance.processes)

        # Only now does the run folder change, after everything that may refuse the launch.
        ranks.on_main(lambda: request.on_begin(task))
        provenance = Provenance(
            run_id=ranks.on_main(lambda: folder.begin(vars(settings), described_metrics(task, metric), resumed)),
            settings=vars(settings),
            given=asked_for(given, resumed.provenance.given if resumed else {}),
            hardware=runtime.signature,
            processes=ranks.count,
            fingerprint=task.fingerprint,
            data_review=data_review,
            parameters=parameters,
            recipe=recipe_to_record(request.recipe, resumed),
            folder=str(folder.path.resolve()),
        )
        recorder = Recorder(
            task,
            settings,
            metric=metric,
            folder=folder,
            provenance=provenance,
            ranks=ranks,
            callbacks=request.callbacks,
        )
        stack.enter_context(recorder.logging())
        log_summary(task, settings, plan=plan, runtime=runtime, resumed=resumed)
        stack.enter_context(stop)
        stack.enter_context(recorder.sending(state.step))

        # Innermost, so that the others hear of a failure before this process has finished uploading.
        with ranks.failing_together():
            trainer = Trainer(
                task, settings, plan=plan, runtime=runtime, learner=learner, recorder=recorder, state=state, stop=stop
            )
            recorder.exit_code = trainer.run(is_saved=ranks.broadcast(bool(resumed and folder.owns(resumed.folder))))
        if recorder.exit_code == 0 and ranks.is_main:
            request.on_finish(settings)
        return Outcome(recorder.exit_code, folder.path, is_complete=trainer.is_complete)


def _watched_metric(task: Task, asked: TrainSettings) -> Metric:
    metrics = {metric.name: metric for metric in task.metrics}
    name = asked.eval_metric or task_kind(asked.task_name).metric
    if metric := metrics.get(name) or metrics.get(name.lower().replace("-", "_")):
        return metric
    averaged = " With --model-ema, the better of its raw and averaged score counts." if name.startswith("ema_") else ""
    raise UsageError(
        f"--eval-metric {name} is not a score of this run.{suggestion(name, metrics)} Give one of: "
        f"{', '.join(metrics)}.{averaged}"
    )


def _deadline(started: float, max_time: str | None) -> float | None:
    return stopping_time(started, parse_duration(max_time)) if max_time else None


def _asked_on_main(
    given: Mapping[str, Any], resumed: Resumed | None, *, folder: RunFolder, runtime: Runtime
) -> TrainSettings:
    values = dict(given)
    # The launcher's precision counts as given, so that it changes a resumed run's as the flag would.
    if (precision := requested_precision(given.get("mixed_precision", "auto"), runtime.device)) != "auto":
        values["mixed_precision"] = precision
    if resumed:
        is_branch = not folder.owns(resumed.folder)
        values = reconciled(values, resumed, folder=folder.path, is_branch=is_branch, hardware=runtime.signature)
    elif (folder.path / CONFIG).exists() and not given.keys() & {"model", "data", "train_list"}:
        # A bare `--resume auto` after a launch that was killed before its first checkpoint.
        values = with_recipe(TrainSettings, {"max_time": None, **values, "config": str(folder.path / CONFIG)})
    asked = TrainSettings(**{**task_kind(values.get("task") or DEFAULT_TASK).defaults, **values})
    check_training(asked)
    if asked.sync_bn and runtime.ranks.count > 1 and runtime.device.type != "cuda":
        raise UsageError("--sync-bn needs GPUs: torch has no synchronized BatchNorm for CPUs. Remove it.")
    launcher_compiles = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"
    return dataclasses.replace(
        asked,
        output=str(folder.path),
        mixed_precision=requested_precision(asked.mixed_precision, runtime.device),  # a stored one must suit it too
        compile=asked.compile or launcher_compiles,
    )


def _asked_settings(
    given: Mapping[str, Any], resumed: Resumed | None, *, folder: RunFolder, runtime: Runtime
) -> TrainSettings:
    """What this launch and the run's earlier ones ask for. Only the paths may differ between processes."""
    asked = runtime.ranks.on_main(lambda: _asked_on_main(given, resumed, folder=folder, runtime=runtime))
    return dataclasses.replace(asked, **locations(given))

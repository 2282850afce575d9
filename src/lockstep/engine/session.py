"""One launch of a run: claims the folder, settles the settings, restores a checkpoint, and runs the loop."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lockstep import console
from lockstep.config.checks import check_training
from lockstep.config.parsing import parse_duration, with_recipe
from lockstep.config.settings import TrainSettings, chosen
from lockstep.console import log
from lockstep.engine.hardware import precision
from lockstep.engine.hardware.crowding import sharing_cores
from lockstep.engine.hardware.runtime import Runtime, joined, keep_freed_memory
from lockstep.engine.hardware.stopping import StopRequest, stopping_time
from lockstep.engine.learner import Learner
from lockstep.engine.loop import Trainer
from lockstep.engine.plan import Plan
from lockstep.engine.protocol import Task
from lockstep.engine.resolve import derive
from lockstep.engine.saving.kept_recipe import BundledRecipe, recipe_record, without_own_recipe
from lockstep.engine.saving.mirror import Mirror
from lockstep.engine.saving.resume import (
    LOCATIONS,
    Resumed,
    adopt_from_other_nodes,
    asked_for,
    choose_output,
    find_checkpoint,
    reconciled,
)
from lockstep.engine.saving.run_folder import CONFIG, RunFolder
from lockstep.engine.saving.tracking import Trackers
from lockstep.engine.state import RunState
from lockstep.errors import RunError, UsageError

# Takes the settings, whether the device is a GPU, and whether weights will come from a checkpoint.
CreateTask = Callable[[TrainSettings, bool, bool], Task]


def _settings(given: Mapping[str, Any], resumed: Resumed | None, folder: RunFolder, runtime: Runtime) -> TrainSettings:
    values = dict(given)
    if (asked := precision.requested_precision(given.get("mixed_precision", "auto"), runtime.device)) != "auto":
        values["mixed_precision"] = asked
    if resumed:
        values = reconciled(values, resumed, folder, runtime.signature)
    elif (folder.path / CONFIG).exists() and not given.keys() & {"model", "data", "train_list"}:
        # A bare `--resume auto` after a launch that was killed before its first checkpoint.
        values = with_recipe(TrainSettings, {"max_time": None, **values, "config": str(folder.path / CONFIG)})
    values["output"] = str(folder.path)
    s = TrainSettings(**values)
    check_training(s)
    s.mixed_precision = precision.requested_precision(s.mixed_precision, runtime.device)  # type: ignore[assignment]
    s.compile |= os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"
    if s.sync_bn and runtime.ranks.count > 1 and runtime.device.type != "cuda":
        raise UsageError("--sync-bn needs GPUs: torch has no synchronized BatchNorm for CPUs. Remove it.")
    return s


def _check_continuity(task: Task, plan: Plan, resumed: Resumed | None, runtime: Runtime) -> RunState:
    if len(set(runtime.ranks.gather(task.fingerprint))) > 1:
        raise UsageError("The processes see different data. Give every node the same copy of --data.")
    if resumed is None:
        return RunState()
    if task.fingerprint != resumed.saved["fingerprint"]:
        raise UsageError(
            f"The data set (--data) has changed since {resumed.folder} was saved: its files, labels or classes differ. "
            "Restore it, or start a new run from this one's weights with --initial-checkpoint."
        )
    state = RunState(**resumed.saved["progress"])
    if state.step > plan.total_steps:
        raise UsageError(
            f"--epochs {plan.epochs} is less than the run has done. Give {plan.epoch_of(state.step)} or more."
        )
    return state


def _log_summary(s: TrainSettings, task: Task, plan: Plan, runtime: Runtime) -> None:
    parameters = list(task.network.parameters())
    total, trained = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    lines = {
        "device": runtime.device_name + (", with CUDA graphs" if s.cuda_graphs else ""),
        "processes": f"{plan.processes}, each with {s.threads} threads and {s.workers} loader workers",
        "precision": precision.precision_name(s.mixed_precision, runtime.device),
        **task.summary,
        "parameters": f"{total:,}" + (f", of which {trained:,} are trained" if trained < total else ""),
        "batch": f"{plan.batch_size} = {plan.processes} processes x {plan.passes} passes x {plan.pass_size}",
        "optimizer": f"{s.opt}, lr {s.lr:g}, weight decay {s.weight_decay:g}",
        "schedule": f"{s.sched}, {plan.epochs} epochs of {plan.steps_per_epoch} updates, warm-up {s.warmup_epochs:g}",
        "output": str(s.output),
    }
    for name, text in lines.items():
        log.info(f"{name:<11}{text}")


def _open_mirror(values: Mapping[str, Any], folder: RunFolder) -> Mirror | None:
    return Mirror(values["upload_to"], values.get("endpoint_url"), folder) if values.get("upload_to") else None


def run_training(
    given: Mapping[str, Any],
    create_task: CreateTask,
    on_finish: Callable[[TrainSettings], None],
    started: float,
    recipe: BundledRecipe | None = None,
) -> tuple[int, Path]:
    """Returns the exit code and the run folder. `on_finish` may add files, which are uploaded too."""
    with joined() as runtime, contextlib.ExitStack() as stack:
        ranks = runtime.ranks
        output = ranks.on_main(lambda: choose_output(given))
        folder = RunFolder(Path(given["output"]).expanduser() if given.get("output") else output)
        ranks.on_main(lambda: stack.enter_context(folder.claimed()))
        if given.get("resume") == "auto" and ranks.count > ranks.on_this_node:
            adopt_from_other_nodes(folder, ranks)
        resumed = ranks.on_main(lambda: find_checkpoint(folder, given, _open_mirror(given, folder)))
        given = without_own_recipe(given, recipe, resumed)
        s = ranks.on_main(lambda: _settings(given, resumed, folder, runtime))
        vars(s).update({name: given[name] for name in LOCATIONS if given.get(name)})  # these may differ by node

        task = ranks.node_main_first(lambda: create_task(s, runtime.device.type == "cuda", resumed is not None))
        plan = derive(s, task, runtime)
        state = _check_continuity(task, plan, resumed, runtime)
        stop = StopRequest(ranks, stopping_time(started, parse_duration(s.max_time)) if s.max_time else None)
        stack.enter_context(precision.training_kernels(runtime.device, s.deterministic))
        if runtime.device.type == "cpu":
            keep_freed_memory()
            stack.enter_context(sharing_cores(chosen(s.threads)))
        learner = Learner(task, s, plan, runtime, stop)
        if resumed:
            learner.load(resumed.folder, resumed.saved["processes"])

        saved = resumed.saved if resumed else {"run_id": None, "given": {}}
        checkpoint = resumed.folder if resumed else None
        run_id = ranks.on_main(lambda: folder.begin(saved["run_id"], vars(s), checkpoint, state.step))
        starts_saved = ranks.on_main(lambda: checkpoint is not None and folder.owns(checkpoint))
        provenance = {
            "run_id": run_id,
            "settings": vars(s),
            "given": asked_for(given, saved["given"]),
            "hardware": runtime.signature,
            "processes": ranks.count,
            "fingerprint": task.fingerprint,
            **recipe_record(recipe, resumed),
        }
        trackers, mirror, code = Trackers(), _open_mirror(vars(s), folder) if ranks.is_main else None, 1
        if ranks.is_main:
            stack.enter_context(console.copied_to(folder.path / "log.txt"))
        _log_summary(s, task, plan, runtime)
        if resumed:
            log.info(f"Resuming from {resumed.folder}, at step {state.step} of {plan.total_steps}.")
        with stop, mirror.running(s.keep_checkpoints, s.keep_policy) if mirror else contextlib.nullcontext():
            try:
                if ranks.is_main:
                    trackers.start(s, folder.path, run_id, state.step)
                # Innermost, so that the others hear of a failure before this process has finished uploading.
                with ranks.failing_together():
                    parts = (task, s, plan, runtime, learner, state, stop, folder, trackers, provenance)
                    code = Trainer(*parts, starts_saved=starts_saved).run()
                if code == 0 and ranks.is_main:
                    on_finish(s)
            finally:
                trackers.close(code)
        if mirror and mirror.error:
            failure = f"The upload to {mirror.url} failed: {mirror.error}. The run is whole in {folder.path}"
            if code == 0:
                raise RunError(f"{failure}; the same command with --resume auto uploads it.")
            log.warning(f"{failure}.")
        return code, folder.path

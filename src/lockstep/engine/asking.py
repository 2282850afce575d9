"""From what a launch was given to a task, settings with nothing left open, and a plan."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from lockstep.config.checks import check_training
from lockstep.config.merging import with_recipe
from lockstep.config.resolved import Resolved
from lockstep.config.settings import DEFAULT_TASK, WSD_DECAY_SHARE, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.engine.hardware.precision import requested_precision
from lockstep.engine.hardware.runtime import Runtime
from lockstep.engine.plan import Plan
from lockstep.engine.protocol import Metric, Task
from lockstep.engine.resolve import resolve
from lockstep.engine.saving.provenance import Resumed
from lockstep.engine.saving.reconcile import locations, reconciled
from lockstep.engine.saving.run_folder import RunFolder
from lockstep.engine.schedule import with_added_epochs
from lockstep.errors import UsageError, suggestion
from lockstep.ownership import CONFIG


class CreateTask(Protocol):
    def __call__(self, settings: TrainSettings, *, on_gpu: bool, resuming: bool) -> Task:
        """If `resuming`, the weights will come from a checkpoint."""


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
    if values.get("sched") == "wsd":
        values.setdefault("decay_epochs", WSD_DECAY_SHARE)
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


def asked_settings(
    given: Mapping[str, Any], resumed: Resumed | None, *, folder: RunFolder, runtime: Runtime
) -> TrainSettings:
    """What this launch and the run's earlier ones ask for. Only the paths may differ between processes."""
    asked = runtime.ranks.on_main(lambda: _asked_on_main(given, resumed, folder=folder, runtime=runtime))
    return dataclasses.replace(asked, **locations(given))


def _watched_metric(task: Task, asked: TrainSettings) -> Metric:
    metrics = {metric.name: metric for metric in task.metrics}
    name = asked.eval_metric or task.choices.get("eval_metric") or task_kind(asked.task_name).metric
    if metric := metrics.get(name) or metrics.get(name.lower().replace("-", "_")):
        return metric
    averaged = " With --model-ema, the better of its raw and averaged score counts." if name.startswith("ema_") else ""
    raise UsageError(
        f"--eval-metric {name} is not a score of this run.{suggestion(name, metrics)} Give one of: "
        f"{', '.join(metrics)}.{averaged}"
    )


class Planned(NamedTuple):
    task: Task
    metric: Metric  # the one that is watched
    settings: Resolved
    plan: Plan


def planned(asked: TrainSettings, create_task: CreateTask, runtime: Runtime, *, resuming: bool) -> Planned:
    on_gpu = runtime.device.type == "cuda"
    task = runtime.ranks.node_main_first(lambda: create_task(asked, on_gpu=on_gpu, resuming=resuming))
    metric = _watched_metric(task, asked)
    settings = resolve(dataclasses.replace(asked, eval_metric=metric.name), task, runtime)
    plan = Plan.of(settings, samples=len(task.train_data), processes=runtime.ranks.count)
    return Planned(task, metric, settings, with_added_epochs(plan, settings))

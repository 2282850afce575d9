"""One launch of a run, from its request to its exit code. `run_in` is the main path."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import xxhash

from lockstep.config.checks import check_training, parse_duration
from lockstep.config.objects import Callback
from lockstep.config.recipe import apply_recipe
from lockstep.config.settings import DEFAULT_TASK, WSD_DECAY_SHARE, Resolved, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.engine.hardware.attention import tune_transformers
from lockstep.engine.hardware.launcher import (
    check_sharding,
    read_accumulation,
    read_compile_options,
    wants_compiling,
    wants_shards,
)
from lockstep.engine.hardware.precision import (
    precision_name,
    read_requested_precision,
    training_kernels,
    use_fused_kernels,
)
from lockstep.engine.hardware.ranks import Ranks
from lockstep.engine.hardware.runtime import Runtime, computing_on, join_processes
from lockstep.engine.hardware.stopping import StopRequest, stopping_time
from lockstep.engine.learner import Learner
from lockstep.engine.loop import Trainer
from lockstep.engine.protocol import Metric, Task
from lockstep.engine.recorder import Recorder, RunState, describe_metrics
from lockstep.engine.resolve import resolve
from lockstep.engine.saving.reconcile import (
    BundledRecipe,
    drop_own_recipe,
    locations,
    merge_given,
    recipe_to_record,
    reconcile_settings,
)
from lockstep.engine.saving.resume import claim_folder, find_checkpoint, refuse_taken_mirror
from lockstep.engine.saving.run_folder import RunFolder
from lockstep.engine.schedule import Plan, with_added_epochs
from lockstep.engine.scoring import TaskScoring, name_left_out, try_reading
from lockstep.formats.checkpoints import Provenance, Resumed
from lockstep.formats.ownership import RUN_CONFIG
from lockstep.support.console import log
from lockstep.support.errors import DataError, UsageError, suggestion


class CreateTask(Protocol):
    def __call__(self, settings: TrainSettings, *, on_gpu: bool, resuming: bool) -> Task:
        """If `resuming`, the weights will come from a checkpoint."""


def _gather_on_main(
    given: Mapping[str, Any], resumed: Resumed | None, *, folder: RunFolder, runtime: Runtime
) -> TrainSettings:
    values = dict(given)
    # The launcher's precision counts as given, so that it changes a resumed run's as the flag would.
    if (precision := read_requested_precision(given.get("mixed_precision", "auto"), runtime.device)) != "auto":
        values["mixed_precision"] = precision
    if "grad_accum_steps" not in given and (passes := read_accumulation()):
        values["grad_accum_steps"] = passes
    if wants_compiling() and "compile" not in {*given, *(resumed.provenance.given if resumed else ())}:
        values["compile"] = True
    if resumed:
        is_branch = not folder.owns(resumed.folder)
        values = reconcile_settings(
            values, resumed, folder=folder.path, is_branch=is_branch, hardware=runtime.signature
        )
    elif (folder.path / RUN_CONFIG).exists() and not given.keys() & {"model", "data", "train_list"}:
        # A bare `--resume auto` after a launch that was killed before its first checkpoint.
        values = apply_recipe(TrainSettings, {"max_time": None, **values, "config": str(folder.path / RUN_CONFIG)})
    if values.get("sched") == "wsd":
        values.setdefault("decay_epochs", WSD_DECAY_SHARE)
    asked = TrainSettings(**{**task_kind(values.get("task") or DEFAULT_TASK).defaults, **values})
    check_training(asked)
    check_sharding()
    if asked.sync_bn and runtime.ranks.count > 1 and runtime.device.type != "cuda":
        raise UsageError("--sync-bn needs GPUs: torch has no synchronized BatchNorm for CPUs. Remove it.")
    return dataclasses.replace(
        asked,
        output=str(folder.path),
        mixed_precision=read_requested_precision(
            asked.mixed_precision, runtime.device
        ),  # a stored one must suit it too
    )


def gather_settings(
    given: Mapping[str, Any], resumed: Resumed | None, *, folder: RunFolder, runtime: Runtime
) -> TrainSettings:
    """What this launch and the run's earlier ones ask for. Only the paths may differ between processes."""
    asked = runtime.ranks.on_main(lambda: _gather_on_main(given, resumed, folder=folder, runtime=runtime))
    return dataclasses.replace(asked, **locations(given))


def _find_watched_metric(task: Task, asked: TrainSettings) -> Metric:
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


def plan_run(asked: TrainSettings, create_task: CreateTask, runtime: Runtime, *, resuming: bool) -> Planned:
    on_gpu = runtime.device.type != "cpu"
    task = runtime.ranks.node_main_first(lambda: create_task(asked, on_gpu=on_gpu, resuming=resuming))
    metric = _find_watched_metric(task, asked)
    settings = resolve(dataclasses.replace(asked, eval_metric=metric.name), task, runtime)
    plan = Plan.of(settings, samples=len(task.train_data), processes=runtime.ranks.count)
    return Planned(task, metric, settings, with_added_epochs(plan, settings))


def parameters_digest(network: torch.nn.Module) -> str:
    """The optimizer's state is stored by position, so it would go to other parameters if other ones were trained."""
    layout = [(name, list(tensor.shape), tensor.requires_grad) for name, tensor in network.named_parameters()]
    return xxhash.xxh3_64_hexdigest(ascii(layout).encode())


def check_continuity(task: Task, plan: Plan, *, resumed: Resumed | None, ranks: Ranks) -> RunState:
    """Returns the state to start from."""
    if len(set(ranks.gather(task.fingerprint))) > 1:
        raise UsageError(
            "The processes see different data. Give every node the same copy of --data, and seed any random split "
            "that your script makes."
        )
    if resumed is None:
        return RunState(inheritance=list(task.inheritance(kept=None)))
    if task.fingerprint != resumed.provenance.fingerprint:
        raise DataError(
            f"The data set (--data) has changed since {resumed.folder} was saved: its files, labels or classes differ."
            f"{task.also_fingerprinted} Restore it, or start a new run from this one's weights with "
            f"--initial-checkpoint.{resumed.advice_on_data}"
        )
    if resumed.provenance.parameters not in (None, parameters_digest(task.network)):
        raise UsageError(
            f"The model has changed since {resumed.folder} was saved: its parameters have other names or shapes, or "
            "others are frozen. Restore it, or start a new run from this one's weights with --initial-checkpoint."
        )
    state = RunState.from_json(resumed.progress)
    if state.step > plan.total_steps:
        raise UsageError(
            f"--epochs {plan.epochs - plan.added_epochs} is less than the run has done. Give "
            f"{plan.epoch_of(state.step) - plan.added_epochs} or more."
        )
    task.inheritance(kept=state.inheritance)
    return state


@torch.no_grad()
def _copy_from_main(network: torch.nn.Module, ranks: Ranks) -> None:
    """DDP does this too, but leaves the buffers out, and comes after the average has been copied."""
    for own in (*network.parameters(), *network.buffers()):
        value = ranks.broadcast(own.detach().to("cpu", copy=True) if ranks.is_main else own.new_empty(0))
        if not torch.equal(own.cpu(), value):  # a constant may be an expanded view, which cannot be written
            own.copy_(value)


def prepare_networks(task: Task, settings: Resolved, runtime: Runtime) -> None:
    if runtime.device.type == "cpu" and not settings.compile:
        tune_transformers(task.network)
    if settings.fused_kernels:
        use_fused_kernels(task.network, settings.mixed_precision)
    for module in task.frozen:
        module.to(runtime.device).eval().requires_grad_(False)
    task.prepare(TaskScoring(settings, runtime))


def initialize(task: Task, settings: Resolved, runtime: Runtime) -> None:
    """For a fresh run."""
    runtime.ranks.on_main(lambda: try_reading(task.val_data, settings.max_unreadable))
    task.initialize(TaskScoring(settings, runtime))
    name_left_out(task.train_data, task.left_out, settings.max_unreadable)
    if runtime.ranks.count > 1:
        _copy_from_main(task.network, runtime.ranks)


def log_summary(task: Task, settings: Resolved, *, plan: Plan, runtime: Runtime, resumed: Resumed | None) -> None:
    total = sum(parameter.numel() for parameter in task.network.parameters())
    trained = sum(parameter.numel() for parameter in task.network.parameters() if parameter.requires_grad)
    length = f"{plan.epochs} epochs of {plan.steps_per_epoch} updates"
    head = f" and {settings.head_lr_scale:g} times that in the head" if settings.head_lr_scale not in (None, 1) else ""
    statistics = ", BatchNorm's statistics frozen" if settings.freeze_bn else ""
    aids = {"CUDA graphs": settings.cuda_graphs, "fused kernels": settings.fused_kernels, "FSDP2": wants_shards()}
    lines = {
        "device": ", with ".join([runtime.device_name, *(name for name, is_used in aids.items() if is_used)]),
        "processes": f"{plan.processes}, each with {settings.threads} threads and {settings.workers} loader workers",
        "precision": precision_name(settings.mixed_precision, runtime.device),
        **task.summary,
        "parameters": f"{total:,}" + (f", of which {trained:,} are trained" if trained < total else ""),
        "batch": f"{plan.batch_size} = {plan.processes} processes x {plan.passes} passes x {plan.pass_size}",
        "optimizer": f"{settings.opt}, lr {settings.lr:g}{head}, weight decay {settings.weight_decay:g}{statistics}",
        "schedule": f"{settings.sched}, {length}, warm-up {settings.warmup_epochs:g}",
        "output": settings.output,
    }
    if settings.compile:
        lines["device"] += f", compiled by {read_compile_options().get('backend', 'inductor')}"
    if settings.layer_decay:
        lines["optimizer"] += f", layer decay {settings.layer_decay:g}"
    if not plan.epochs:
        del lines["batch"], lines["optimizer"]
        lines |= {"parameters": f"{total:,}", "schedule": "no updates"}
    for name, text in lines.items():
        log.info(f"{name:<11}{text}")
    if resumed:
        log.info(f"Resuming from {resumed.folder}, at step {resumed.progress['step']} of {plan.total_steps}.")


@dataclass(frozen=True, kw_only=True)
class Request:
    given: Mapping[str, Any]  # the settings that the user or their recipe set, and no defaults
    recipe: BundledRecipe | None
    started: float  # on the monotonic clock; --max-time counts from here
    create_task: CreateTask
    on_finish: Callable[[Resolved], None]  # may add files to the run folder, which are uploaded too
    on_begin: Callable[[Task], None] = lambda _: None  # the last that may refuse the launch
    callbacks: Sequence[Callback] = ()
    keeps_outputs: bool = False  # of the served model, as a fold does


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    folder: Path
    is_complete: bool


def run_training(request: Request) -> Outcome:
    with join_processes() as runtime:
        return run_in(runtime, request)


def run_in(runtime: Runtime, request: Request) -> Outcome:
    with contextlib.ExitStack() as stack:
        ranks = runtime.ranks
        this_launch = TrainSettings(**request.given)
        folder = stack.enter_context(claim_folder(this_launch, ranks))
        resumed = find_checkpoint(folder, this_launch, ranks)
        given = drop_own_recipe(request.given, request.recipe, resumed)
        asked = gather_settings(given, resumed, folder=folder, runtime=runtime)
        ranks.on_main(lambda: refuse_taken_mirror(asked, folder, resumed))

        task, metric, settings, plan = plan_run(asked, request.create_task, runtime, resuming=resumed is not None)
        state = check_continuity(task, plan, resumed=resumed, ranks=ranks)
        data_review = ranks.on_main(lambda: task.review_data(resumed.provenance.data_review if resumed else {}))
        parameters = parameters_digest(task.network)  # before --freeze, as `check_continuity` sees it

        stack.enter_context(training_kernels(runtime.device, settings.deterministic))
        prepare_networks(task, settings, runtime)
        if resumed is None:
            initialize(task, settings, runtime)

        stack.enter_context(computing_on(runtime.device, settings.threads))
        stop = StopRequest(ranks, _deadline(request.started, settings.max_time))
        learner = Learner(task, settings, plan=plan, runtime=runtime, stop=stop)
        if resumed:
            learner.load(resumed.folder, resumed.provenance.processes)

        # Only now does the run folder change, after everything that may refuse the launch.
        ranks.on_main(lambda: request.on_begin(task))
        all_given = merge_given(given, resumed.provenance.given if resumed else {})
        for_report = describe_metrics(task, metric) | {"given": sorted(all_given)}
        provenance = Provenance(
            run_id=ranks.on_main(lambda: folder.begin(vars(settings), for_report, resumed)),
            settings=vars(settings),
            given=all_given,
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
            keeps_outputs=request.keeps_outputs or settings.fold is not None,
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
            recorder.exit_code = trainer.run(
                is_saved=ranks.broadcast(bool(resumed and folder.owns(resumed.folder))),
                files_differ=resumed is not None and data_review != resumed.provenance.data_review,
            )
        if recorder.exit_code == 0 and ranks.is_main:
            request.on_finish(settings)
        return Outcome(recorder.exit_code, folder.path, is_complete=trainer.is_complete)


def _deadline(started: float, max_time: str | None) -> float | None:
    return stopping_time(started, parse_duration(max_time)) if max_time else None

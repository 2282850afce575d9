"""Where a launch starts from: a checkpoint that fits it, or fresh weights that every process shares."""

import torch
import xxhash

from lockstep.config.resolved import Resolved
from lockstep.console import log
from lockstep.engine.hardware.precision import precision_name
from lockstep.engine.hardware.ranks import Ranks
from lockstep.engine.hardware.runtime import Runtime
from lockstep.engine.plan import Plan
from lockstep.engine.protocol import Task
from lockstep.engine.saving.provenance import Resumed
from lockstep.engine.state import RunState
from lockstep.engine.task_scoring import TaskScoring
from lockstep.engine.unreadable import name_left_out, try_reading
from lockstep.errors import DataError, UsageError
from lockstep.tensors import portable_state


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
            "--initial-checkpoint."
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
    own = dict(network.named_parameters()) | dict(network.named_buffers())
    for name, value in ranks.broadcast(portable_state(own) if ranks.is_main else {}).items():
        if not torch.equal(own[name].cpu(), value):  # a constant may be an expanded view, which cannot be written
            own[name].copy_(value)


def prepare_frozen(task: Task, settings: Resolved, runtime: Runtime) -> None:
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
    lines = {
        "device": runtime.device_name + (", with CUDA graphs" if settings.cuda_graphs else ""),
        "processes": f"{plan.processes}, each with {settings.threads} threads and {settings.workers} loader workers",
        "precision": precision_name(settings.mixed_precision, runtime.device),
        **task.summary,
        "parameters": f"{total:,}" + (f", of which {trained:,} are trained" if trained < total else ""),
        "batch": f"{plan.batch_size} = {plan.processes} processes x {plan.passes} passes x {plan.pass_size}",
        "optimizer": f"{settings.opt}, lr {settings.lr:g}{head}, weight decay {settings.weight_decay:g}{statistics}",
        "schedule": f"{settings.sched}, {length}, warm-up {settings.warmup_epochs:g}",
        "output": settings.output,
    }
    if settings.layer_decay:
        lines["optimizer"] += f", layer decay {settings.layer_decay:g}"
    if not plan.epochs:
        del lines["batch"], lines["optimizer"]
        lines |= {"parameters": f"{total:,}", "schedule": "no updates"}
    for name, text in lines.items():
        log.info(f"{name:<11}{text}")
    if resumed:
        log.info(f"Resuming from {resumed.folder}, at step {resumed.progress['step']} of {plan.total_steps}.")

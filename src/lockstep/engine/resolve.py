"""Settles every setting that is still open once the task has made its own choices."""

import functools
from collections.abc import Callable

from torch import nn
from torchvision.ops import DeformConv2d

from lockstep.config.checks import idle_settings
from lockstep.config.memory import require_memory, require_room_for_padding, smaller_network
from lockstep.config.resolved import Precision, Resolved
from lockstep.config.settings import TrainSettings
from lockstep.console import log
from lockstep.engine.batch_split import Limits, split_batch
from lockstep.engine.capacity import least_state_bytes, samples_that_fit
from lockstep.engine.hardware.precision import fastest_precision
from lockstep.engine.hardware.runtime import Runtime
from lockstep.engine.optimization import choose_rates, needs_second_derivatives
from lockstep.engine.protocol import Task
from lockstep.engine.rehearsal import Rehearsal, always_does_the_same, rehearse
from lockstep.engine.schedule import default_warmup_epochs

# Runs the trial pass when first called. One CPU process never needs it.
Rehearse = Callable[[], Rehearsal | None]


def _precision(asked: TrainSettings, task: Task, runtime: Runtime) -> Precision:
    if asked.mixed_precision != "auto":
        return asked.mixed_precision
    return fastest_precision(task.network, task.image_size, runtime.device)


def _limits(asked: TrainSettings, task: Task, runtime: Runtime, *, rehearsal: Rehearse, precision: str) -> Limits:
    ranks = runtime.ranks
    on_gpu = runtime.device.type == "cuda"
    has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in task.network.modules())
    shares_statistics = asked.sync_bn and ranks.count > 1
    least_share = 2 if has_batch_norm and not shares_statistics else 1
    most_share = None
    goes_by_memory = (on_gpu and asked.batch_size is None) or asked.grad_accum_steps == "auto"
    if goes_by_memory and (seen := rehearsal()):
        most_share = min(ranks.gather(samples_that_fit(seen, runtime.memory_bytes, precision)))
    return Limits(processes=ranks.count, on_gpu=on_gpu, least_share=least_share, most_share=most_share)


def _obstacle_to_graphs(asked: TrainSettings, network: nn.Module, limits: Limits) -> str | None:
    if not limits.on_gpu:
        return "without a CUDA GPU"
    if needs_second_derivatives(asked.opt):
        return f"with --opt {asked.opt}, which takes second derivatives"
    if asked.grad_checkpointing:
        return "with --grad-checkpointing, which saves and restores the random state in the middle of a pass"
    if asked.sync_bn and limits.processes > 1:
        return "with --sync-bn, which talks to the other processes in the middle of a pass"
    if any(isinstance(module, DeformConv2d) for module in network.modules()):
        return "with deformable convolutions, whose kernels a recording can miss"
    return None


def _uses_graphs(asked: TrainSettings, network: nn.Module, limits: Limits) -> bool:
    if asked.cuda_graphs and (obstacle := _obstacle_to_graphs(asked, network, limits)):
        log.warning(f"--cuda-graphs does nothing {obstacle}.")
        return False
    return asked.cuda_graphs


def _may_leave_parameters_unused(network: nn.Module, rehearsal: Rehearse) -> bool:
    if not always_does_the_same(network):
        return True
    seen = rehearsal()
    return seen is None or not seen.uses_every_parameter


def _from_hardware(asked: TrainSettings, task: Task, runtime: Runtime) -> dict[str, object]:
    """The main process's values. Nodes may differ in cores, but config.yaml holds one value, and batches must agree."""
    workers = runtime.default_workers(task.needs.light_loading) if asked.workers is None else asked.workers
    own = {
        "workers": workers,
        "threads": asked.threads or runtime.default_threads(workers),
        "val_batch_size": asked.val_batch_size or runtime.default_val_batch(task.image_size),
    }
    return runtime.ranks.broadcast(dict(own))


def _require_room(settings: Resolved, task: Task, runtime: Runtime) -> None:
    """The kernel would end a process that outgrows the machine, and leave no time for a message."""
    if runtime.device.type == "cpu":
        require_memory(least_state_bytes(task.network, settings), "Training this network", smaller_network(settings))
    pass_size = settings.batch_size // (settings.grad_accum_steps * runtime.ranks.count)
    require_room_for_padding(settings.pad or 0, size=task.image_size, count=pass_size)


def resolve(asked: TrainSettings, task: Task, runtime: Runtime) -> Resolved:
    rehearsal = functools.cache(lambda: rehearse(task, asked.freeze))
    precision = runtime.ranks.broadcast(_precision(asked, task, runtime))
    limits = _limits(asked, task, runtime, rehearsal=rehearsal, precision=precision)
    samples = len(task.train_data)
    split = split_batch(asked.batch_size, asked.grad_accum_steps, needs=task.needs, samples=samples, limits=limits)
    rates = choose_rates(asked, task.needs, split.batch_size, min_lr=asked.min_lr)
    epochs = task.needs.epochs if asked.epochs is None else asked.epochs
    choices = _from_hardware(asked, task, runtime) | {
        "task": asked.task_name,
        "mixed_precision": precision,
        "batch_size": split.batch_size,
        "grad_accum_steps": split.passes,
        "lr": rates.lr,
        "weight_decay": rates.weight_decay,
        "epochs": epochs,
        "cuda_graphs": _uses_graphs(asked, task.network, limits),
    }
    if asked.warmup_epochs is None:
        choices["warmup_epochs"] = default_warmup_epochs(asked.sched, epochs)
    if asked.find_unused_parameters is None and limits.processes > 1:
        choices["find_unused_parameters"] = _may_leave_parameters_unused(task.network, rehearsal)
    settings = Resolved(**{**vars(asked), **task.choices, **choices})
    _require_room(settings, task, runtime)
    for warning in idle_settings(settings):
        log.warning(warning)
    return settings

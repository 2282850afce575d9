"""Settles every setting that is still open once the task has made its own choices, the batch and its passes too."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torchvision.ops import DeformConv2d

from lockstep.config.checks import idle_settings
from lockstep.config.memory import require_memory, require_room_for_padding, smaller_network
from lockstep.config.settings import OptimizerSettings, Precision, Resolved, TrainSettings
from lockstep.engine.hardware.fused.blocks import gains_from_fusing
from lockstep.engine.hardware.launcher import wants_shards
from lockstep.engine.hardware.precision import fastest_precision
from lockstep.engine.hardware.runtime import Runtime
from lockstep.engine.optimization import choose_rates, freeze, needs_second_derivatives
from lockstep.engine.protocol import Needs, Task
from lockstep.engine.schedule import default_warmup_epochs
from lockstep.support.console import log
from lockstep.support.errors import UsageError, brief

_SAMPLES = 2  # the fewest that BatchNorm takes
# Their networks do the same thing in every pass. Somebody's own may count its calls, or skip a layer at random.
_KNOWN_PACKAGES = ("torch", "torchvision", "timm", "lockstep")

_MOST_DECAY_AN_UPDATE = 0.02  # of the weights, at the peak rate
_USABLE_SHARE = 0.8  # the rest is for the allocator's gaps, cuDNN's workspaces and batches on their way
_RESERVED_BYTES = 1 << 30  # the CUDA context and its libraries
_COPIES_OF_WEIGHTS = 3  # the network, its scoring copy and its average
_COPIES_OF_TRAINED = 4  # the gradients, a graph's or DDP's copy of them, and Adam's two moments
_HALF_PRECISION_SHARE = 0.7  # norms, softmax and residual sums stay in fp32

_LEAST_UPDATES_AN_EPOCH = 100  # a default batch grows only while an epoch keeps this many
_MOST_FOR_ONE_GPU = 512  # a larger batch is no faster, and learns less from an epoch


@dataclass(frozen=True)
class Rehearsal:
    parameter_bytes: int
    trained_bytes: int
    sample_bytes: int  # what the backward pass needs kept of one sample, in fp32
    uses_every_parameter: bool  # of those that are trained


def _parameters_behind(loss: torch.Tensor) -> set[int]:
    """Their ids."""
    seen: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def always_does_the_same(network: nn.Module) -> bool:
    return all(type(module).__module__.partition(".")[0] in _KNOWN_PACKAGES for module in network.modules())


def rehearse(task: Task, frozen_patterns: Sequence[str]) -> Rehearsal | None:
    """None for a network that trains only on a GPU."""
    network = copy.deepcopy(task.network)
    freeze(network, frozen_patterns, head=task.head_parameters)
    parameters = list(network.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    kept: dict[int, int] = {}  # bytes by address, as several tensors may be views of one

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    try:
        with torch.random.fork_rng(devices=[]), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = task.blank_loss(network, _SAMPLES, torch.device("cpu"))
    except Exception as error:  # if training has the same trouble, it will say so
        log.info(f"A trial pass on the CPU failed, so the network's needs are not known: {brief(error)}")
        return None
    for parameter in parameters:
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return Rehearsal(
        parameter_bytes=sum(parameter.nbytes for parameter in parameters),
        trained_bytes=sum(parameter.nbytes for parameter in trained),
        sample_bytes=max(sum(kept.values()) // _SAMPLES, 1),
        uses_every_parameter=_parameters_behind(loss) >= {id(parameter) for parameter in trained},
    )


def least_state_bytes(network: nn.Module, settings: OptimizerSettings) -> int:
    """What training is certain to hold, whatever the batch."""
    copies_of_weights = 3 if settings.model_ema else 2  # with the scoring copy
    copies_of_trained = 3 if settings.opt in ("adam", "adamw") else 1  # the gradients, and Adam's two moments
    parameters = list(network.parameters())
    trained = [] if settings.freeze else [parameter for parameter in parameters if parameter.requires_grad]
    weight_bytes = sum(parameter.nbytes for parameter in parameters)
    return copies_of_weights * weight_bytes + copies_of_trained * sum(parameter.nbytes for parameter in trained)


def samples_that_fit(network: Rehearsal, total_bytes: int, precision: str, shards: int = 1) -> int:
    state_bytes = (_COPIES_OF_WEIGHTS * network.parameter_bytes + _COPIES_OF_TRAINED * network.trained_bytes) / shards
    room = _USABLE_SHARE * total_bytes - _RESERVED_BYTES - state_bytes
    sample_bytes = network.sample_bytes * (1 if precision == "no" else _HALF_PRECISION_SHARE)
    return max(int(room / sample_bytes), 1)


@dataclass(frozen=True)
class BatchSplit:
    batch_size: int
    passes: int


@dataclass(frozen=True)
class Limits:
    """What the job's hardware and the network allow a pass."""

    processes: int = 1
    on_gpu: bool = False
    least_share: int = 1  # the fewest samples that the network takes on one process
    most_share: int | None = None  # the most that fit one process's memory, where that was worked out


def _batch_for_gpus(needs: Needs, samples: int, limits: Limits, passes: int | None) -> int:
    """`passes` is None where they will be chosen to fit the batch."""
    gpus = limits.processes
    most_for_data = samples // _LEAST_UPDATES_AN_EPOCH
    batch_size = max(needs.batch_size, min(needs.batch_size * gpus, most_for_data))
    if (fitting := limits.most_share) is None:
        return batch_size
    # Growing stops at half of a card, which leaves room for CUDA graphs beside validation.
    while 2 * batch_size <= min(most_for_data, gpus * min(fitting // 2, _MOST_FOR_ONE_GPU)):
        batch_size *= 2
    if passes is None:
        return batch_size
    while batch_size > gpus * passes * fitting:
        batch_size //= 2
    return max(batch_size, gpus * passes * limits.least_share, passes * needs.least_pass)


def _fewest_passes(batch_size: int, needs: Needs, limits: Limits) -> int:
    """If no split fits, the finest that there is."""
    if limits.most_share is None:
        raise UsageError("--grad-accum-steps auto cannot tell how much memory this network needs. Give a number.")
    least_share = max(limits.least_share, math.ceil(needs.least_pass / limits.processes))
    own_samples = batch_size // limits.processes
    shares = [
        share
        for share in range(least_share, own_samples + 1)
        if own_samples % share == 0 and share % needs.pass_multiple == 0
    ]
    if not shares:
        return 1
    fitting = [share for share in shares if share <= limits.most_share]
    return own_samples // max(fitting, default=shares[0])


def _describe_split(passes: int | str, needs: Needs, processes: int) -> str:
    factors = ["1 process" if processes == 1 else f"{processes} processes", f"--grad-accum-steps {passes}"]
    if needs.pass_multiple > 1:
        factors.append(f"mixing groups of {needs.pass_multiple}")
    return " x ".join(factors)


def split_batch(
    batch_size: int | None, passes: int | Literal["auto"], *, needs: Needs, samples: int, limits: Limits
) -> BatchSplit:
    given_passes = None if passes == "auto" else passes
    unit = limits.processes * (given_passes or 1) * needs.pass_multiple
    shape = _describe_split(passes, needs, limits.processes)
    if batch_size is None:
        wanted = _batch_for_gpus(needs, samples, limits, passes=given_passes) if limits.on_gpu else needs.batch_size
        batch_size = min(math.ceil(wanted / unit), samples // unit) * unit
        if not batch_size:
            raise UsageError(f"{samples} training samples are too few for {shape}. Use fewer, or more data.")
    if batch_size > samples:
        raise UsageError(f"--batch-size {batch_size} is more than the {samples} training samples. Lower or remove it.")
    if batch_size % unit:
        raise UsageError(
            f"--batch-size {batch_size} cannot be split over {shape}. It is the total of an update: use a multiple "
            f"of {unit}, such as {max(round(batch_size / unit), 1) * unit}, or change the split."
        )
    split = BatchSplit(batch_size, passes=given_passes or _fewest_passes(batch_size, needs, limits))
    whole_pass = batch_size // split.passes
    if whole_pass // limits.processes < limits.least_share or whole_pass < needs.least_pass:
        raise UsageError(
            f"--batch-size {batch_size} over {shape} leaves one sample a pass, and BatchNorm or the loss needs two. "
            "Raise --batch-size or lower --grad-accum-steps."
        )
    return split


# Runs the trial pass when first called. One CPU process never needs it.
Rehearse = Callable[[], Rehearsal | None]


def _fuses(asked: TrainSettings, network: nn.Module, device: torch.device) -> bool:
    if device.type != "cpu" or asked.compile or wants_shards() or needs_second_derivatives(asked.opt):
        return False
    return asked.fused_kernels and asked.channels_last and gains_from_fusing(network)


def _precision(asked: TrainSettings, task: Task, runtime: Runtime, *, is_fused: bool) -> Precision:
    if asked.mixed_precision != "auto":
        return asked.mixed_precision
    return fastest_precision(task.network, task.image_size, runtime.device, fused=is_fused)


def _limits(asked: TrainSettings, task: Task, runtime: Runtime, *, rehearsal: Rehearse, precision: str) -> Limits:
    ranks = runtime.ranks
    on_gpu = runtime.device.type == "cuda"
    has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in task.network.modules())
    shares_statistics = asked.sync_bn and ranks.count > 1
    least_share = 2 if has_batch_norm and not shares_statistics else 1
    most_share = None
    goes_by_memory = (on_gpu and asked.batch_size is None) or asked.grad_accum_steps == "auto"
    if goes_by_memory and (seen := rehearsal()):
        shards = ranks.count if wants_shards() else 1
        most_share = min(ranks.gather(samples_that_fit(seen, runtime.memory_bytes, precision, shards)))
    return Limits(processes=ranks.count, on_gpu=on_gpu, least_share=least_share, most_share=most_share)


def _obstacle_to_graphs(asked: TrainSettings, network: nn.Module, limits: Limits) -> str | None:
    if not limits.on_gpu:
        return "without a CUDA GPU"
    if needs_second_derivatives(asked.opt):
        return f"with --opt {asked.opt}, which takes second derivatives"
    if wants_shards():
        return "under FSDP, which gathers weights in the middle of a pass"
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
    is_fused = all(runtime.ranks.gather(_fuses(asked, task.network, runtime.device)))
    precision = runtime.ranks.broadcast(_precision(asked, task, runtime, is_fused=is_fused))
    limits = _limits(asked, task, runtime, rehearsal=rehearsal, precision=precision)
    samples = len(task.train_data)
    split = split_batch(asked.batch_size, asked.grad_accum_steps, needs=task.needs, samples=samples, limits=limits)
    rates = choose_rates(asked, task.needs, split.batch_size, min_lr=asked.min_lr)
    epochs = task.needs.epochs if asked.epochs is None else asked.epochs
    choices = _from_hardware(asked, task, runtime) | {
        "task": asked.task_name,
        "mixed_precision": precision,
        "fused_kernels": is_fused,
        "batch_size": split.batch_size,
        "grad_accum_steps": split.passes,
        "lr": rates.lr,
        "weight_decay": rates.weight_decay,
        "epochs": epochs,
        "cuda_graphs": _uses_graphs(asked, task.network, limits),
    }
    if asked.weight_decay is None and asked.weight_decay_total is not None:
        updates = samples // split.batch_size * (asked.epoch_repeats or 1) * max(epochs, 1)
        # A run of a few updates would otherwise erase its weights at each.
        most = _MOST_DECAY_AN_UPDATE / rates.lr if rates.lr else math.inf
        choices["weight_decay"] = float(f"{min(asked.weight_decay_total / updates, most):.3g}")
    if asked.warmup_epochs is None:
        choices["warmup_epochs"] = default_warmup_epochs(asked.sched, epochs)
    if asked.find_unused_parameters is None and limits.processes > 1:
        choices["find_unused_parameters"] = _may_leave_parameters_unused(task.network, rehearsal)
    settings = Resolved(**{**vars(asked), **task.choices, **choices})
    _require_room(settings, task, runtime)
    for warning in idle_settings(settings):
        log.warning(warning)
    return settings

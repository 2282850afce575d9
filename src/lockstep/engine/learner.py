"""The network, its EMA and its optimizer under Accelerate: one update, and the state that a checkpoint holds."""

import contextlib
import copy
import functools
import random
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, GradScalerKwargs, patch_environment
from safetensors.torch import load_file, save_file
from timm.utils import ModelEmaV3, adaptive_clip_grad
from torch import nn

from lockstep.config.fields import LARGEST_FP32
from lockstep.config.memory import smaller_network
from lockstep.config.settings import OptimizerSettings, Resolved
from lockstep.data.draws import Stream, seeds
from lockstep.engine.hardware.graphs import Buffers, Graphed, compile_static, on_stream
from lockstep.engine.hardware.precision import tune_for_training, twice_differentiable
from lockstep.engine.hardware.runtime import Runtime, flushing_denormals
from lockstep.engine.hardware.stopping import Stopped, StopRequest
from lockstep.engine.optimization import create_optimizer, freeze, needs_second_derivatives, refusals_explained
from lockstep.engine.parallel import choose_parallelism, load_whole, local
from lockstep.engine.protocol import Batch, Forward, Inputs, Task, Version
from lockstep.engine.schedule import Plan, create_schedule
from lockstep.engine.scoring import memory_advice
from lockstep.support.errors import UsageError
from lockstep.support.global_state import seed_host_generators
from lockstep.support.tensors import State, copy_all, portable_state

_BUFFERS = "buffers.safetensors"
_AVERAGE = "average.safetensors"
_MEMORY_REMEDY = (
    "Raise --grad-accum-steps, or give it as 'auto': it splits the same batch into smaller passes, and may change on "
    "--resume. If the smallest pass does not fit, lower --img-size."
)


class Ema(ModelEmaV3):
    """The decay is a function of the step, so there is no counter to save."""

    def __init__(self, network: nn.Module, settings: OptimizerSettings) -> None:
        super().__init__(network, settings.model_ema_decay)
        self.warms_up = settings.model_ema_warmup
        self._watched: Buffers | None = None

    def _pair_with(self, network: nn.Module) -> None:
        """Once, since `state_dict` walks every module."""
        own = self.module.state_dict(keep_vars=True).values()
        theirs = network.state_dict(keep_vars=True).values()
        # By identity, so that a tied weight moves once.
        pairs = {id(average): (local(average), local(new)) for average, new in zip(own, theirs, strict=True)}
        self._averaged = [pair for pair in pairs.values() if pair[0].is_floating_point()]
        self._copied = [pair for pair in pairs.values() if not pair[0].is_floating_point()]
        self._watched = Buffers(network)

    def apply_update_(self, network: nn.Module, decay: float) -> None:
        if self._watched is None or self._watched.were_replaced:
            self._pair_with(network)
        averages, targets = zip(*self._averaged, strict=True)
        torch._foreach_lerp_(averages, targets, weight=1.0 - decay)
        copy_all([average for average, _ in self._copied], [new for _, new in self._copied])

    def get_decay(self, step: int) -> float:
        return min(self.decay, (step + 1) / (step + 10)) if self.warms_up else self.decay


def create_accelerator(settings: Resolved, device: torch.device) -> Accelerator:
    handlers: list[Any] = [
        DistributedDataParallelKwargs(
            find_unused_parameters=bool(settings.find_unused_parameters),
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
        )
    ]
    if settings.loss_scale:
        handlers.append(GradScalerKwargs(init_scale=settings.loss_scale))
    # Accelerate lets this variable beat its argument, so a user's exported value must not reach it.
    with patch_environment(ACCELERATE_GRADIENT_ACCUMULATION_STEPS=settings.grad_accum_steps):
        return Accelerator(
            cpu=device.type == "cpu",
            mixed_precision=settings.mixed_precision,
            gradient_accumulation_steps=settings.grad_accum_steps,
            dynamo_backend="no",  # compiled here, where it cannot put _orig_mod. into the saved names
            kwargs_handlers=handlers,
        )


def _copy_for_scoring(network: nn.Module) -> nn.Module:
    scoring_copy = copy.deepcopy(network).eval().requires_grad_(False)
    for module in scoring_copy.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # copying took them apart, and cuDNN would join them for each batch
    return scoring_copy


def _mean(values: list[torch.Tensor]) -> torch.Tensor:
    is_constant = all(torch.equal(values[0], value) for value in values[1:])
    if is_constant or not values[0].is_floating_point():
        return values[0]  # a constant must not pick up rounding, and a counter has no mean
    return torch.stack(values).mean(0)


class Learner:
    def __init__(self, task: Task, settings: Resolved, *, plan: Plan, runtime: Runtime, stop: StopRequest) -> None:
        self._task = task
        self._settings = settings
        self._plan = plan
        self._stop = stop
        self._ranks = runtime.ranks
        self._device = runtime.device
        self._network_remedy = smaller_network(settings)
        self._arithmetic = flushing_denormals if self._device.type == "cpu" else contextlib.nullcontext
        self._second_order = needs_second_derivatives(settings.opt)
        if self._second_order and (plan.processes > 1 or settings.mixed_precision == "fp16" or settings.compile):
            raise UsageError(
                f"--opt {settings.opt} works on one process, without fp16 or --compile. Choose another optimizer."
            )
        self.accelerator = create_accelerator(settings, self._device)

        self._parallel = choose_parallelism(self.accelerator, settings, self._ranks)
        network = task.network
        self._parallel.place(network)
        # Copied before Accelerate wraps the forward pass in autocast: scores come from a plain fp32 network.
        self._scoring_copy = _copy_for_scoring(network)
        self.average = Ema(network, settings) if settings.model_ema else None
        self.network = self._ready_for_training(network)

        self._stream = torch.cuda.Stream(self._device) if settings.cuda_graphs else None
        with warnings.catch_warnings(), on_stream(self._stream):  # DDP ties the parameters to a stream
            warnings.filterwarnings("ignore", ".*broadcast_buffers")
            optimizer = create_optimizer(self.network, settings, self._device, head=task.head_parameters)
            self._model = self._parallel.prepare(self.network, optimizer)
        self.optimizer = self._parallel.optimizer
        if self.average:
            self._parallel.hold_alike(self.average.module)
        self._loss = self._create_loss()
        self._schedule = create_schedule(settings, settings.lr, plan)
        self.plateau_share = 1.0
        self._buffers = Buffers(self.network)
        if self._parallel.needs_blank_pass:
            self._settle_buckets()

    def _ready_for_training(self, network: nn.Module) -> nn.Module:
        if self._settings.sync_bn and self._plan.processes > 1:
            network = _with_synchronized_norms(network)
        statistics = bool(self._settings.freeze_bn)
        freeze(network, self._settings.freeze, statistics=statistics, head=self._task.head_parameters)
        tune_for_training(network, self._settings.mixed_precision, self._device)
        if not self._settings.compile:
            self._stop.reach_into_backward(network)
        return network

    def _create_loss(self) -> Callable[[Inputs], dict[str, torch.Tensor]]:
        def compiled_if_asked(function: Callable[..., Any]) -> Callable[..., Any]:
            return compile_static(function) if self._settings.compile else function

        def loss_through(forward: Forward) -> Callable[[Inputs], dict[str, torch.Tensor]]:
            return lambda inputs: self._task.loss(forward, inputs, self._ranks.gather_tensor)

        if not self._settings.cuda_graphs:
            return loss_through(compiled_if_asked(self._model))
        if self._ranks.count == 1:
            return Graphed(compiled_if_asked(loss_through(self._model)), self.network)
        # The graph goes inside DDP. It leaves out the loss, which may talk to the other processes.
        self.network.forward = Graphed(compiled_if_asked(self.network.forward), self.network)
        return loss_through(self._model)

    def _settle_buckets(self) -> None:
        """DDP regroups the gradients after a launch's first pass, unless it searches for unused parameters.

        That reorders their sums, so a resumed run would differ. Hence the first pass is a blank one.
        """
        self._buffers.remember()
        with memory_advice(_MEMORY_REMEDY), on_stream(self._stream):
            self._task.blank_loss(self._model, self._plan.pass_size, self._device).backward()
        self.network.zero_grad()
        self._buffers.restore()

    @property
    def versions(self) -> dict[Version, nn.Module]:
        if self.average is None:
            return {"raw": self.network}
        return {"raw": self.network, "ema": self.average.module}

    def rate_at(self, step: int) -> float:
        return self._schedule(step, self.plateau_share)

    def _reseed(self, step: int, number: int) -> None:
        position = np.array([number * self._ranks.count + self._ranks.rank])
        (seed,) = seeds(self._settings.seed, step, Stream.MODEL, positions=position)
        seed_host_generators(seed)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed(seed)

    def _passes(self, step: int, batches: Iterator[Batch]) -> list[dict[str, torch.Tensor]]:
        results = []
        for number in range(self._plan.passes):
            batch = next(batches)
            self._reseed(step, number)
            inputs = self._task.inputs(batch)
            with self.accelerator.accumulate(self._model), on_stream(self._stream), self._arithmetic():
                values = self._loss(inputs)
                with self._stop.voting(starts_update=number == 0):
                    self.accelerator.backward(values["loss"], create_graph=self._second_order)
            results.append({name: value.detach() for name, value in values.items()})
        return results

    def update(self, step: int, batches: Iterator[Batch]) -> dict[str, torch.Tensor]:
        """Makes the update after `step` finished ones. Nothing here waits for the device."""
        self._stop.check_if_alone()
        self._parallel.make_room(self._scoring_copy)
        self._buffers.remember()
        kernels = twice_differentiable(self._settings.opt) if self._second_order else contextlib.nullcontext()
        with kernels:
            try:
                with memory_advice(_MEMORY_REMEDY), self._stop.interruptible():
                    results = self._passes(step, batches)
            except Stopped:
                self._buffers.restore()
                raise
            with refusals_explained(self._settings), memory_advice(self._network_remedy):
                overflowed = self._step(step)
        values = {name: torch.stack([result[name] for result in results]).mean() for name in results[0]}
        return values if overflowed is None else values | {"overflow": overflowed}

    def _clip(self, limit: float) -> None:
        parameters = list(self.network.parameters())
        if self._settings.clip_mode == "norm":
            self.accelerator.clip_grad_norm_(parameters, limit)
        elif self._settings.clip_mode == "value":
            self.accelerator.unscale_gradients()
            limit = min(limit, LARGEST_FP32)
            for gradient in (local(parameter.grad) for parameter in parameters if parameter.grad is not None):
                gradient.clamp_(-limit, limit)
        else:
            self.accelerator.unscale_gradients()
            adaptive_clip_grad(parameters[:-2], min(limit, LARGEST_FP32))  # timm takes the last two for the head

    def _step(self, step: int) -> torch.Tensor | None:
        """Under fp16, returns whether the update was skipped."""
        settings = self._settings
        scaler = self.accelerator.scaler
        rate = self.rate_at(step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group.get("lr_scale", 1.0)
        if settings.clip_grad:
            self._clip(settings.clip_grad)
        _reseed_optimizer(self.optimizer.optimizer, settings.seed, step)
        # A fused optimizer never reports a skipped step, and `get_scale` would wait for the GPU.
        scale_before = scaler.scale(torch.ones((), device=self._device)) if scaler else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            self.average.update(self.network, step)
        if scaler is None:
            return None
        overflowed = (scaler.scale(torch.ones((), device=self._device)) < scale_before).float()
        if settings.loss_scale:
            scaler.update(settings.loss_scale)
        return overflowed

    @torch.no_grad()
    def is_finite(self) -> bool:
        tensors = [*self.network.parameters(), *self._buffers.current()]
        witnesses = [_witness(tensor) for tensor in tensors if tensor.is_floating_point() and local(tensor).numel()]
        (any_is_broken,) = self._ranks.largest(int(not torch.stack(witnesses).isfinite().all()))
        return not any_is_broken

    def _own_buffers(self) -> State:
        """Those in the state dict, as views. Each process has its own."""
        found: State = {}
        for version, network in self.versions.items():
            state = network.state_dict()
            found |= {f"{version}/{name}": state[name] for name, _ in network.named_buffers() if name in state}
        return found

    def _all_buffers(self) -> list[State]:
        return self._ranks.gather(portable_state(self._own_buffers()))

    def scoring_network(self, version: Version) -> nn.Module:
        """A copy with BatchNorm's statistics averaged over the processes. The next call overwrites it."""
        state = self.versions[version].state_dict()
        if self._ranks.count > 1:
            everyone = self._all_buffers()
            names = [name for name in state if f"{version}/{name}" in everyone[0]]
            state |= {name: _mean([own[f"{version}/{name}"] for own in everyone]) for name in names}
        self._parallel.fill(self._scoring_copy, state)
        return self._scoring_copy.to(self._device)

    def copy_with(self, saved: State) -> nn.Module:
        """A model folder may hold frozen parts too. It leaves out the further norms of --split-bn."""
        own = self._scoring_copy.state_dict()
        saved = own | saved if self._settings.split_bn else saved
        self._scoring_copy.load_state_dict({name: saved[name] for name in own})
        return self._scoring_copy.to(self._device)

    def scoring_weights(self, version: Version) -> State:
        """On the main process, which alone saves them."""
        state = self.scoring_network(version).state_dict()
        return portable_state(state) if self._ranks.is_main else {}

    def collect(self) -> Callable[[Path], None]:
        """Every process must call this. The main one may then write a checkpoint with the result."""
        write_state = self._parallel.collect()
        average = self._parallel.join(self.average.module.state_dict()) if self.average else None
        return functools.partial(self.save, write_state=write_state, average=average, buffers=self._all_buffers())

    def save(
        self, folder: Path, *, write_state: Callable[[Path], None], average: State | None, buffers: list[State]
    ) -> None:
        write_state(folder)
        by_rank = {f"{rank}/{name}": buffer for rank, own in enumerate(buffers) for name, buffer in own.items()}
        save_file(by_rank, folder / _BUFFERS)
        if average:
            save_file(portable_state(average), folder / _AVERAGE)

    def load(self, folder: Path, saved_processes: int) -> None:
        self._parallel.load(folder)
        if self.average:
            load_whole(self.average.module, self._ranks.load_on_main(lambda: load_file(folder / _AVERAGE)))
        buffers = self._ranks.on_main(lambda: load_file(folder / _BUFFERS))
        # On another number of processes, each starts from the mean of the saved ones' buffers.
        sources = [self._ranks.rank] if saved_processes == self._ranks.count else range(saved_processes)
        for name, buffer in self._own_buffers().items():
            buffer.copy_(_mean([buffers[f"{rank}/{name}"] for rank in sources]))


def _witness(tensor: torch.Tensor) -> torch.Tensor:
    """One number that is not finite if the tensor is broken."""
    if tensor.requires_grad:
        return local(tensor).sum().float()
    return local(tensor).max().clamp(min=0).float()  # a constant mask may hold -inf


def _reseed_optimizer(optimizer: Any, seed: int, step: int) -> None:
    """Kron and AdaHessian draw from generators of their own, which must agree on every process and after a resume."""
    generators = [value for value in vars(optimizer).values() if isinstance(value, torch.Generator | random.Random)]
    for generator in generators:
        (value,) = seeds(seed, step, Stream.NOISE, positions=np.zeros(1))
        if isinstance(generator, random.Random):
            generator.seed(value)
        else:
            generator.manual_seed(value)


def _with_synchronized_norms(network: nn.Module) -> nn.Module:
    from timm.layers import convert_sync_batchnorm  # torch's own would drop the activation of timm's BatchNormAct2d

    return convert_sync_batchnorm(network)

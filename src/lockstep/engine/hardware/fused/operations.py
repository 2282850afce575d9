"""Has a network's blocks call the kernels, as operations of torch that keep only their input for the backward pass.

Only a block's `forward` changes, so parameters and their names stay as they are.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from timm.layers import Conv2dSame, get_same_padding
from torch import nn
from torch.nn import functional

from lockstep.engine.hardware.fused import kernels
from lockstep.engine.hardware.fused.blocks import ACTIVATIONS, Block, Run, find_blocks, is_observed
from lockstep.engine.hardware.fused.team import compile_kernels

_PRECISIONS = (torch.float32, torch.bfloat16)
Moments = np.ndarray | None  # of a tensor, where the kernel that wrote it has taken them


def _flat(tensor: torch.Tensor) -> np.ndarray:
    """A view of one that is in channels-last order."""
    values = tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor
    return values.numpy().transpose(0, 2, 3, 1).reshape(-1)


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.float32)


def _like(x: torch.Tensor, *sides: int) -> torch.Tensor:
    return torch.empty(*x.shape[:2], *sides or x.shape[2:], dtype=x.dtype, memory_format=torch.channels_last)


class _Statistics:
    """What a norm does to one batch. In training, making this moves its running statistics."""

    @np.errstate(all="ignore")
    def __init__(self, norm: Any, x: torch.Tensor, moments: Moments) -> None:
        images, channels, height, width = x.shape
        self.are_of_batch = norm is not None and norm.training
        self._count = images * height * width
        self.affine = _zeros(3 * channels)
        mean, self._scale, bias = self.affine.reshape(3, -1)
        if norm is None:
            self._inverse = self._scale[:] = 1
            return
        running_mean, running_variance = norm.running_mean.numpy(), norm.running_var.numpy()
        if self.are_of_batch:
            if moments is None:
                moments = _zeros(images, 3 * channels)
                kernels.take_moments(images, _flat(x), height * width, channels, moments)
            variance = _zeros(channels)
            kernels.pool_moments(1, moments, height * width, mean, variance)
            running_mean += norm.momentum * (mean - running_mean)
            running_variance += norm.momentum * (variance * (self._count / (self._count - 1)) - running_variance)
            norm.num_batches_tracked.add_(1)
        else:
            mean[:], variance = running_mean, running_variance
        self._inverse = 1 / np.sqrt(variance + norm.eps)
        self._scale[:] = norm.weight.numpy() * self._inverse
        bias[:] = norm.bias.numpy()

    def differentiate(self, total: np.ndarray, products: np.ndarray) -> tuple[list[torch.Tensor], np.ndarray]:
        """From the kernels' sums: the gradients of its weight and bias, and the `line` of `correct_gradient`."""
        of_weight = products * self._inverse
        line = _zeros(2 * len(total))
        if self.are_of_batch:
            line.reshape(2, -1)[:] = (of_weight * self._inverse, total) * (self._scale / -self._count)
        return [torch.from_numpy(of_weight), torch.from_numpy(total)], line


class _Fusion:
    def __init__(self, run: Run) -> None:
        self.norm, self.activation, self.convolution, self.excitation = run
        self.kind = getattr(kernels, ACTIVATIONS.get(type(run.activation), "IDENTITY"))

    @property
    def parameters(self) -> list[Any]:
        """The weight and the bias of each layer. The norm's come first, even if there is none."""
        layers = [self.norm, self.convolution] if self.convolution else [self.norm]
        if self.excitation:
            layers += [self.excitation.conv_reduce, self.excitation.conv_expand]
        return [layer and getattr(layer, name) for layer in layers for name in ("weight", "bias")]

    def compute_gates(self, means: torch.Tensor, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        """By matrix products, which cost a fraction of a convolution's call."""
        with torch.autocast("cpu", enabled=False):
            reduced = self.excitation.act1(functional.linear(means, parameters[0].flatten(1), parameters[1]))
            return self.excitation.gate(functional.linear(reduced, parameters[2].flatten(1), parameters[3]))

    def __call__(self, x: torch.Tensor, moments: Moments) -> tuple[torch.Tensor, Moments]:
        if not self._suits(x):
            return self.run_plainly(x, moves_statistics=True), None
        if self.convolution is not None:
            return _Convolve.apply(self, moments, x, *self.parameters)
        return _Excite.apply(self, moments, x, *self.parameters), None

    def _suits(self, x: torch.Tensor) -> bool:
        """The kernels check no bounds, so a tensor that torch would refuse is left to it."""
        if x.ndim != 4 or x.dtype not in _PRECISIONS or not x.is_contiguous(memory_format=torch.channels_last):
            return False
        weights = [layer.weight for layer in (self.norm, self.convolution) if layer]
        if any((len(weight), weight.dtype) != (x.shape[1], torch.float32) for weight in weights):
            return False
        least_values = 2 if self.norm is not None and self.norm.training else 1
        return x.numel() >= least_values * x.shape[1] and (self.convolution is None or min(self.shape_for(x)[3:5]) > 0)

    def shape_for(self, x: torch.Tensor) -> tuple[int, ...]:
        """As the convolution's kernels take it."""
        convolution = self.convolution
        (size, _), (stride, _) = convolution.kernel_size, convolution.stride
        _, channels, *sides = x.shape
        paddings = [2 * padding for padding in convolution.padding]
        if isinstance(convolution, Conv2dSame):
            paddings = [get_same_padding(side, size, stride, 1) for side in sides]
        outputs = [(side + padding - size) // stride + 1 for side, padding in zip(sides, paddings, strict=True)]
        return (*sides, channels, *outputs, size, stride, paddings[0] // 2, paddings[1] // 2)

    def run_plainly(self, x: torch.Tensor, *, moves_statistics: bool) -> torch.Tensor:
        if (norm := self.norm) is not None and norm.training and not moves_statistics:
            x = functional.batch_norm(x, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)
        elif norm is not None:
            x = nn.BatchNorm2d.forward(norm, x)
        if self.activation is not None:
            x = self.activation(x)
        is_half = x.dtype in (torch.bfloat16, torch.float16)
        with torch.autocast("cpu", x.dtype if is_half else None, enabled=is_half):  # which a backward pass lacks
            if self.convolution:
                return type(self.convolution).forward(self.convolution, x)
            return self.excitation(x) if self.excitation else x


def _differentiate_plainly(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """For a backward pass that is itself to be differentiated."""
    x, *_ = context.saved_tensors
    inputs = zip((x, *context.fusion.parameters), context.needs_input_grad[2:], strict=True)
    y = context.fusion.run_plainly(x, moves_statistics=False)
    found = iter(torch.autograd.grad(y, [tensor for tensor, is_needed in inputs if is_needed], dy, create_graph=True))
    return tuple(next(found) if is_needed else None for is_needed in context.needs_input_grad)


def _keep_needed(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    pairs = zip((None, None, *gradients), context.needs_input_grad, strict=True)
    return tuple(gradient if is_needed else None for gradient, is_needed in pairs)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fusion: _Fusion, moments: Moments, x: torch.Tensor, *parameters: Any) -> Any:
        images, channels = x.shape[:2]
        *_, weight, bias = parameters
        statistics, shape = _Statistics(fusion.norm, x, moments), fusion.shape_for(x)
        weights = weight.numpy().reshape(channels, -1).T.flatten()
        biases = _zeros(channels) if bias is None else bias.numpy()
        y, own_moments = _like(x, *shape[3:5]), _zeros(images, 3 * channels)
        parts = min(torch.get_num_threads(), images)
        given = (statistics.affine, fusion.kind, weights, biases)
        kernels.convolve(parts, _flat(x), shape, *given, parts, _flat(y), own_moments)
        context.save_for_backward(x)
        context.fusion, context.statistics, context.shape, context.weights = fusion, statistics, shape, weights
        return y, own_moments

    @staticmethod
    @np.errstate(all="ignore")
    def backward(context: Any, dy: torch.Tensor, _: None) -> Any:
        if torch.is_grad_enabled():
            return _differentiate_plainly(context, dy)
        (x,), fusion, statistics = context.saved_tensors, context.fusion, context.statistics
        images, channels, height, width = x.shape
        dy = dy.contiguous(memory_format=torch.channels_last)
        parts = min(torch.get_num_threads(), images)
        dx, weight_sums, sums = _like(x), _zeros(parts, len(context.weights)), _zeros(images, 2 * channels)
        given = (context.shape, statistics.affine, fusion.kind, context.weights)
        kernels.convolve_backward(parts, _flat(x), _flat(dy), *given, _flat(dx), weight_sums, sums)
        of_norm, line = statistics.differentiate(*sums.sum(0).reshape(2, -1))
        if statistics.are_of_batch:
            kernels.correct_gradient(images, _flat(x), height * width, channels, statistics.affine, line, _flat(dx))
        of_weight = torch.empty_like(fusion.convolution.weight)  # DDP wants a gradient to have its weight's strides
        of_weight.numpy()[:] = weight_sums.sum(0).reshape(-1, channels).T.reshape(of_weight.shape)
        of_bias = dy.sum((0, 2, 3), dtype=torch.float32) if context.needs_input_grad[-1] else None
        return _keep_needed(context, dx, *of_norm, of_weight, of_bias)


class _Excite(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fusion: _Fusion, moments: Moments, x: torch.Tensor, *parameters: Any) -> Any:
        images, channels, height, width = x.shape
        statistics = _Statistics(fusion.norm, x, moments)
        given = (height * width, channels, statistics.affine, fusion.kind)
        if fusion.excitation:
            sums = _zeros(images, channels)
            kernels.squeeze(images, _flat(x), *given, sums)
            context.means = torch.from_numpy(sums).div_(height * width)
            gates = fusion.compute_gates(context.means, parameters[2:]).numpy()
        else:
            gates = np.ones((images, channels), np.float32)
        y = _like(x)
        kernels.excite(images, _flat(x), *given, gates, _flat(y))
        context.save_for_backward(x)
        context.fusion, context.statistics, context.given, context.gates = fusion, statistics, given, gates
        return y

    @staticmethod
    @np.errstate(all="ignore")
    def backward(context: Any, dy: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            return _differentiate_plainly(context, dy)
        (x,), fusion, gates = context.saved_tensors, context.fusion, context.gates
        images, channels, height, width = x.shape
        given = (_flat(x), _flat(dy.contiguous(memory_format=torch.channels_last)), *context.given)
        sums = _zeros(images, 5, channels)
        kernels.sum_excitation(images, *given, sums.reshape(images, -1))
        through_values, spreads, of_gate = sums[:, 1:3], _zeros(images, channels), []
        if fusion.excitation:
            # The gates are computed anew: a graph kept from the forward pass would confuse gradient checkpointing.
            inputs = [tensor.detach().requires_grad_() for tensor in (context.means, *fusion.parameters[2:])]
            with torch.enable_grad():
                again = fusion.compute_gates(inputs[0], inputs[1:])
            of_means, *of_gate = torch.autograd.grad(again, inputs, torch.from_numpy(sums[:, 0]))
            of_gate = [torch.empty_like(own).copy_(new) for own, new in zip(inputs[1:], of_gate, strict=True)]
            spreads = of_means.numpy() / (height * width)
            through_values = gates[:, None] * through_values + spreads[:, None] * sums[:, 3:]
        of_norm, line = context.statistics.differentiate(*through_values.sum(0))
        dx = _like(x)
        kernels.excite_backward(images, *given, gates, spreads, line, _flat(dx))
        return _keep_needed(context, dx, *of_norm, *of_gate)


class _FusedForward:
    """Stands in for a block's forward method. Unlike a closure, it follows the block through `deepcopy`."""

    def __init__(self, block: Block) -> None:
        self._module: Any = block.module
        self._steps = [_Fusion(step) if isinstance(step, Run) else step for step in block.steps]
        self._bypassed = block.bypassed

    def __call__(self, x: Any) -> Any:
        module = self._module
        if type(x) is not torch.Tensor or not x.is_cpu or is_observed(self._bypassed):
            return type(module).forward(module, x)
        y, moments = x, None
        for step in self._steps:
            y, moments = step(y, moments) if isinstance(step, _Fusion) else (step(y), None)
        return module.drop_path(y) + x if getattr(module, "has_skip", False) else y


def fuse(network: nn.Module, precision: str) -> None:
    for block in list(find_blocks(network)):
        block.module.forward = _FusedForward(block)  # type: ignore[method-assign]
    compile_kernels(_PRECISIONS if precision == "bf16" else _PRECISIONS[:1])

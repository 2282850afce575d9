"""Finds the layers of a network that one kernel can run together. This file does without Numba.

Types must match exactly, since a subclass may compute anything.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, ConvNormAct
from timm.models import _efficientnet_blocks as timm_blocks
from torch import nn
from torch.nn.modules import module as torch_modules

from lockstep.support.tensors import find_openmp

_LEAST_CHANNELS = 16  # one vector
ACTIVATIONS = {nn.ReLU: "RELU", nn.ReLU6: "RELU6", nn.Hardswish: "HARDSWISH", nn.SiLU: "SILU", nn.GELU: "GELU"}
_GATE_LIMITS = (nn.Sigmoid, nn.Hardsigmoid)
# The children that a block runs one after the other. With `has_skip`, it adds its input to `drop_path` of the result.
# A block of Lockstep's own lists them as `CHAIN`.
_CHAINS = {
    ConvNormAct: "conv bn aa",
    timm_blocks.ConvBnAct: "conv bn1 aa",
    timm_blocks.DepthwiseSeparableConv: "conv_s2d bn_s2d conv_dw bn1 aa se conv_pw bn2",
    timm_blocks.EdgeResidual: "conv_exp bn1 aa se conv_pwl bn2",
    timm_blocks.InvertedResidual: "conv_s2d bn_s2d conv_pw bn1 conv_dw bn2 aa se conv_pwl bn3",
    timm_blocks.UniversalInvertedResidual: "dw_start pw_exp dw_mid se pw_proj dw_end layer_scale",
}


def is_untouched(module: nn.Module) -> bool:
    return "forward" not in vars(module)


def _is_norm(module: Any) -> bool:
    if type(module) not in (nn.BatchNorm2d, BatchNormAct2d) or not is_untouched(module):
        return False
    is_usual = module.affine and module.bias is not None and module.track_running_stats and module.momentum is not None
    drops = type(getattr(module, "drop", nn.Identity())) is not nn.Identity
    return is_usual and not drops and module.num_features >= _LEAST_CHANNELS


def _is_activation(module: Any) -> bool:
    return type(module) in ACTIVATIONS and getattr(module, "approximate", "none") == "none" and is_untouched(module)


def _is_convolution(module: Any) -> bool:
    if type(module) not in (nn.Conv2d, Conv2dSame) or not is_untouched(module):
        return False
    return module.dilation == (1, 1) and module.padding_mode == "zeros" and not isinstance(module.padding, str)


def _is_depthwise(module: Any) -> bool:
    if not _is_convolution(module) or not _LEAST_CHANNELS <= module.groups == module.in_channels == module.out_channels:
        return False
    is_square = len(set(module.kernel_size)) == len(set(module.stride)) == 1
    return is_square and max(module.padding) < module.kernel_size[0]


def _is_excitation(module: Any) -> bool:
    if type(module) is not timm_blocks.SqueezeExcite or not all(map(is_untouched, module.modules())):
        return False
    are_products = all(
        _is_convolution(each)
        and each.bias is not None
        and (each.groups, each.kernel_size, each.padding) == (1, (1, 1), (0, 0))
        for each in (module.conv_reduce, module.conv_expand)
    )
    return are_products and _is_activation(module.act1) and type(module.gate) in _GATE_LIMITS


def _list_children(module: nn.Module) -> list[nn.Module] | None:
    """Those that it runs in turn. None if it may do anything else."""
    if type(module) is nn.Sequential:
        return list(module)
    chain = _CHAINS.get(type(module), vars(type(module)).get("CHAIN"))
    if chain is None or module._modules.keys() - {*chain.split(), "drop_path"}:
        return None
    return [child for name in chain.split() if (child := getattr(module, name, None)) is not None]


def _unfold(module: nn.Module, bypassed: list[nn.Module], *, is_block: bool = False) -> Iterator[nn.Module]:
    """Its layers in order. A block's plain containers are opened, and added to `bypassed`."""
    children = _list_children(module) if is_untouched(module) else None
    if _is_norm(module) and isinstance(module, BatchNormAct2d):
        bypassed.append(module.drop)
        yield module
        yield from _unfold(module.act, bypassed)
    elif type(module) is nn.Identity and is_untouched(module):
        bypassed.append(module)
    elif children is not None and (is_block or type(module) in (nn.Sequential, ConvNormAct)):
        bypassed.append(module)
        for child in children:
            yield from _unfold(child, bypassed)
    else:
        yield module


class Run(NamedTuple):
    """A norm and an activation, and then a depthwise convolution or a squeeze-and-excite. Any may be left out."""

    norm: Any
    activation: Any
    convolution: Any
    excitation: Any


def _group(layers: Iterable[nn.Module]) -> Iterator[nn.Module | Run]:
    waiting = list(layers)

    def take(is_wanted: Callable[[Any], bool]) -> Any:
        return waiting.pop(0) if waiting and is_wanted(waiting[0]) else None

    while waiting:
        norm = take(_is_norm)
        activation = take(_is_activation) if norm else None
        convolution = take(_is_depthwise)
        excitation = take(_is_excitation) if norm and not convolution else None
        yield Run(norm, activation, convolution, excitation) if norm or convolution else waiting.pop(0)


class Block(NamedTuple):
    module: nn.Module
    steps: list[nn.Module | Run]
    bypassed: list[nn.Module]  # the modules within it that would no longer be called


def find_blocks(network: nn.Module) -> Iterator[Block]:
    """A block within another is found too, since a hook or gradient checkpointing may have it run alone."""
    for module in network.modules():
        bypassed: list[nn.Module] = []
        steps = list(_group(_unfold(module, bypassed, is_block=True)))
        layers = [layer for step in steps if isinstance(step, Run) for layer in step if layer]
        if layers:
            bypassed += [part for layer in layers for part in layer.modules()]
            yield Block(module, steps, [part for part in dict.fromkeys(bypassed) if part is not module])


def gains_from_fusing(network: nn.Module) -> bool:
    """A few norms are not worth loading the kernels for. Those need a torch that is built with OpenMP."""
    runs = [step for block in find_blocks(network) for step in block.steps if isinstance(step, Run)]
    activated = {run.norm for run in runs if run.activation}
    is_worthwhile = any(run.convolution for run in runs) or 2 * len(activated) > sum(map(_is_norm, network.modules()))
    return is_worthwhile and find_openmp() is not None


def is_observed(modules: Sequence[nn.Module]) -> bool:
    """By a hook, a tracer or a transform, any of which must see each layer."""
    if torch_modules._has_any_global_hook() or torch._C._len_torch_dispatch_stack():
        return True
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return True
    return any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks for m in modules)

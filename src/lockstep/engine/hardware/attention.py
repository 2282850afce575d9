"""Faster kernels for transformers, on the CPUs that have them. The choice goes by shape and hardware alone."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lockstep.engine.hardware.fused.blocks import is_observed, is_untouched
from lockstep.engine.hardware.precision import cpu_has_bf16

_MOST_TOKENS = 300  # the scores of all pairs are kept for the backward pass, and must fit the caches


def has_slow_mkl() -> bool:
    """On AMD, MKL leaves AVX-512 unused, and oneDNN does not."""
    processor = Path("/proc/cpuinfo")
    is_amd = processor.exists() and "AuthenticAMD" in processor.read_text()
    return is_amd and torch.cpu._is_avx512_supported() and torch.backends.mkldnn.is_available()


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None = None, **_: Any
) -> torch.Tensor:
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    return scores.softmax(-1) @ value


class _AttentionByProducts(TorchFunctionMode):
    """In bf16, and for few tokens, two batched matrix products train faster than the flash kernel."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is functional.scaled_dot_product_attention and len(args) == 3:
            is_plain = options.get("attn_mask") is None and not any(
                options.get(name) for name in ("dropout_p", "is_causal", "enable_gqa")
            )
            is_small = all(each.dtype == torch.bfloat16 and each.shape[-2] <= _MOST_TOKENS for each in args)
            if is_plain and is_small:
                return _attend(*args, **options)
        return function(*args, **options)


def _run_attention(module: nn.Module, /, *inputs: Any, **options: Any) -> Any:
    with _AttentionByProducts():
        return type(module).forward(module, *inputs, **options)


def _run_linear(layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    """oneDNN's operator has no gradient, so it serves scoring and features alone."""
    is_plain = type(x) is torch.Tensor and x.is_cpu and not (torch.is_grad_enabled() or is_observed(()))
    is_fp32 = x.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_plain and is_fp32 and x.ndim > 2 and x.numel():  # a head has one row an image, too few to gain
        return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")
    return nn.Linear.forward(layer, x)


def tune_transformers(network: nn.Module) -> None:
    """Layer by layer, since gradient checkpointing runs a block again on its own."""
    chooses_attention, chooses_linear = cpu_has_bf16(), has_slow_mkl()
    for module in network.modules():
        forward: Callable[..., Any] | None = None
        if chooses_linear and type(module) is nn.Linear:
            forward = _run_linear
        elif chooses_attention and type(module).__name__.endswith("Attention"):
            forward = _run_attention
        if forward and is_untouched(module):
            module.forward = functools.partial(forward, module)

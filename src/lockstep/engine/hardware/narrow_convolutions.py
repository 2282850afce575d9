"""Keeps narrow strided 1x1 convolutions out of a oneDNN kernel that writes past its buffer.

For the weight gradient of such a layer in channels-last order, oneDNN gathers the pixels that the stride selects. It
sizes that buffer by the input's channels, but steps through it by whole vectors: 8 channels under AVX2 and 16 under
AVX-512. With fewer channels than that, it corrupts the heap or returns a wrong gradient.

So the channels are filled up to one vector with zeros. The other terms and their order stay the same, and a layer
whose input is too small to set off the fault gives the bits that it gives unguarded.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_ARGUMENT_NAMES = {
    torch.conv2d: ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    torch.conv_transpose2d: ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"),
}
_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "groups": 1}


def guard_narrow_convolutions(network: nn.Module, device: torch.device) -> None:
    """Leaves a network with no such layer as it is. Parameters and their names never change."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available() or not torch.cpu._is_avx2_supported():
        return
    width = vector_width()
    suspects = {module for module in network.modules() if _holds_narrow_weight(module, width)}
    # Any module above a weight may be the one that convolves with it, and any may be run on its own, as gradient
    # checkpointing does.
    for module in network.modules():
        if not suspects.isdisjoint(module.modules()):
            module.forward = functools.partial(_guarded_forward, module.forward, width)


def vector_width() -> int:
    """In channels. Of torch's questions, only the one about bf16 goes to oneDNN, and so heeds ONEDNN_MAX_CPU_ISA."""
    uses_avx512 = torch.cpu._is_avx512_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return 16 if uses_avx512 else 8


def _is_narrow(weight: torch.Tensor, width: int) -> bool:
    """Dimension 1 is a convolution's input and a transposed one's output: in both, the side that is strided over."""
    return weight.ndim == 4 and weight.shape[2:] == (1, 1) and weight.shape[1] < width


def _holds_narrow_weight(module: nn.Module, width: int) -> bool:
    # Squeeze-and-excitation layers are narrow too. Common networks must not pay for having their calls watched.
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and (module.groups > 1 or _pair(module.stride) == (1, 1)):
        return False
    return any(_is_narrow(parameter, width) for parameter in module.parameters(recurse=False))


def _guarded_forward(forward: Callable[..., Any], width: int, /, *inputs: Any, **options: Any) -> Any:
    with _Widening(width):
        return forward(*inputs, **options)


class _Widening(TorchFunctionMode):
    """Works on calls and not on layers, because subclasses and users' modules call `functional.conv2d` themselves."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.conv2d or function is torch.conv_transpose2d:
            call = _DEFAULTS | dict(zip(_ARGUMENT_NAMES[function], args, strict=False)) | dict(kwargs)
            transposed = function is torch.conv_transpose2d
            if _reaches_faulty_kernel(call, self.width, transposed):
                return _widened_transposed(call, self.width) if transposed else _widened(call, self.width)
        return function(*args, **kwargs)


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _reaches_faulty_kernel(call: Mapping[str, Any], width: int, transposed: bool) -> bool:
    if not _is_narrow(call["weight"], width) or call["groups"] > 1:
        return False
    is_trained = any(tensor is not None and tensor.requires_grad for tensor in (call["weight"], call["bias"]))
    if not is_trained or not torch.is_grad_enabled():
        return False
    return _gathers_pixels(call, transposed) and _runs_channels_last_on_onednn(call, transposed)


def _gathers_pixels(call: Mapping[str, Any], transposed: bool) -> bool:
    """oneDNN does so where nothing is padded and the stride divides both sides of the larger image."""
    strides = _pair(call["stride"])
    is_padded = not isinstance(call["padding"], str) and any(_pair(call["padding"]))
    if strides == (1, 1) or is_padded:
        return False
    if transposed:
        return _pair(call.get("output_padding", 0)) == (strides[0] - 1, strides[1] - 1)
    height, width = call["input"].shape[-2:]
    return height % strides[0] == 0 and width % strides[1] == 0


def _runs_channels_last_on_onednn(call: Mapping[str, Any], transposed: bool) -> bool:
    if torch.compiler.is_compiling():
        return True  # the compiler chooses the memory order later
    inputs = call["input"].detach()
    weight = call["weight"].detach()
    if inputs.ndim == 3:
        inputs = inputs[None]
    if torch.is_autocast_enabled("cpu"):
        inputs = inputs.to(torch.get_autocast_dtype("cpu"))
        weight = weight.to(inputs.dtype)
    backend = torch._C._select_conv_backend(  # type: ignore[attr-defined]
        inputs,
        weight,
        bias=None,
        stride=_pair(call["stride"]),
        padding=(0, 0),
        dilation=_pair(call.get("dilation", 1)),
        transposed=transposed,
        output_padding=_pair(call.get("output_padding", 0)),
        groups=1,
    )
    # The other backends are listed, because torch gives oneDNN's transposed one no name in Python.
    if backend.name.startswith(("Slow", "Nnpack", "Empty")):
        return False
    return torch._C._conv_determine_backend_memory_format(inputs, weight, backend) == torch.channels_last


def _with_channels(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return functional.pad(tensor, (0, 0, 0, 0, 0, count - tensor.shape[-3]))


def _widened(call: Mapping[str, Any], width: int) -> torch.Tensor:
    wider = dict(call)
    wider["input"] = _with_channels(call["input"], width)
    wider["weight"] = _with_channels(call["weight"], width)
    return torch.conv2d(**wider)


def _widened_transposed(call: Mapping[str, Any], width: int) -> torch.Tensor:
    channels = call["weight"].shape[1]
    wider = dict(call)
    wider["weight"] = _with_channels(call["weight"], width)
    if call["bias"] is not None:
        wider["bias"] = functional.pad(call["bias"], (0, width - channels))
    # A copy, because the caller expects a dense tensor.
    return torch.conv_transpose2d(**wider)[..., :channels, :, :].clone()

"""Chooses the precision and the kernels that are fastest for a network on a device, and avoids one that is unsafe."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lockstep.config.settings import Precision
from lockstep.engine.hardware.fused.blocks import is_untouched
from lockstep.support.errors import UsageError
from lockstep.support.global_state import autotuning, tf32

_ARGUMENT_NAMES = {
    torch.conv2d: ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    torch.conv_transpose2d: ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"),
}
_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "groups": 1}

# Below this image size, the casts around fp32 depthwise convolutions cost more than bf16 saves.
_LEAST_SIZE_FOR_DEPTHWISE_BF16 = 96
_LEAST_SIZE_FOR_FUSED_BF16 = 64  # the fused kernels need no casts, but gain little from bf16 on smaller images


# Keeps narrow strided 1x1 convolutions out of a oneDNN kernel that writes past its buffer. For the weight gradient of
# such a layer in channels-last order, oneDNN gathers the pixels that the stride selects. It sizes that buffer by the
# input's channels, but steps through it by whole vectors: 8 channels under AVX2 and 16 under AVX-512. With fewer
# channels than that, it corrupts the heap or returns a wrong gradient. So the channels are filled up to one vector with
# zeros. The other terms and their order stay the same, and a layer whose input is too small to set off the fault gives
# the bits that it gives unguarded.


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
                return _widen_transposed(call, self.width) if transposed else _widen(call, self.width)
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


def _widen(call: Mapping[str, Any], width: int) -> torch.Tensor:
    wider = dict(call)
    wider["input"] = _with_channels(call["input"], width)
    wider["weight"] = _with_channels(call["weight"], width)
    return torch.conv2d(**wider)


def _widen_transposed(call: Mapping[str, Any], width: int) -> torch.Tensor:
    channels = call["weight"].shape[1]
    wider = dict(call)
    wider["weight"] = _with_channels(call["weight"], width)
    if call["bias"] is not None:
        wider["bias"] = functional.pad(call["bias"], (0, width - channels))
    # A copy, because the caller expects a dense tensor.
    return torch.conv_transpose2d(**wider)[..., :channels, :, :].clone()


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _gpu_has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def _depthwise_convolutions(network: nn.Module) -> list[nn.Conv2d]:
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    return [convolution for convolution in convolutions if 1 < convolution.groups == convolution.in_channels]


def read_requested_precision(flag: str, device: torch.device) -> Precision | Literal["auto"]:
    """The flag, else the launcher's choice, else "auto". The launcher also says "no" when it was told nothing."""
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    precision = launcher if flag == "auto" and launcher != "no" else flag
    if precision not in ("auto", "no", "bf16", "fp16"):
        raise UsageError(f"The launcher's mixed precision {precision} is not supported. Use bf16 in its place.")
    if precision == "fp16" and device.type == "cpu":
        raise UsageError("fp16 needs a GPU: on a CPU it would silently run as fp32. Use --mixed-precision bf16 or no.")
    if precision == "bf16" and device.type == "cuda" and not _gpu_has_bf16():
        raise UsageError("This GPU has no bf16. Use --mixed-precision fp16.")
    return cast(Precision | Literal["auto"], precision)


def fastest_precision(network: nn.Module, image_size: int, device: torch.device, *, fused: bool = False) -> Precision:
    if device.type == "cuda":
        if _gpu_has_bf16():
            return "bf16"
        has_tensor_cores = torch.cuda.get_device_capability(device)[0] >= 7
        return "fp16" if has_tensor_cores else "no"
    if device.type != "cpu" or not cpu_has_bf16():
        return "no"
    least_size = _LEAST_SIZE_FOR_FUSED_BF16 if fused else _LEAST_SIZE_FOR_DEPTHWISE_BF16
    if _depthwise_convolutions(network) and image_size < least_size:
        return "no"
    return "bf16"


class _InFloat32:
    """Stands in for a convolution's forward method."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        self.convolution = convolution

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            return type(self.convolution).forward(self.convolution, x.float()).to(x.dtype)


def tune_for_training(network: nn.Module, precision: str, device: torch.device) -> None:
    """On a CPU, the bf16 backward pass of a depthwise convolution is several times slower than fp32's."""
    if device.type == "cpu" and precision == "bf16":
        for convolution in filter(is_untouched, _depthwise_convolutions(network)):  # a fused one needs no help
            convolution.forward = _InFloat32(convolution)  # type: ignore[method-assign, assignment]
    guard_narrow_convolutions(network, device)


@contextlib.contextmanager
def twice_differentiable(optimizer: str) -> Iterator[None]:
    """The fused attention kernels have no second derivative. Any other that lacks one is named."""
    try:
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph")  # gradients are freed each step
            yield
    except RuntimeError as error:
        if not (missing := re.search(r"derivative for '?([\w:]+)'? is not implemented", str(error))):
            raise
        raise UsageError(
            f"--opt {optimizer} needs second derivatives, and this model uses {missing[1]}, which has none. "
            "Choose another optimizer."
        ) from None


def precision_name(precision: str, device: torch.device) -> str:
    """What training computes in."""
    if precision != "no":
        return precision
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
        return "tf32 (fp32, with 10-bit mantissas in convolutions and matrix products)"
    return "fp32"


@contextlib.contextmanager
def training_kernels(device: torch.device, deterministic: bool) -> Iterator[None]:
    """CPU kernels are deterministic as they are."""
    if device.type != "cuda":
        yield
        return
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(deterministic)
    try:
        with tf32(True), autotuning(not deterministic):
            yield
    except RuntimeError as error:
        if "does not have a deterministic implementation" not in str(error):
            raise
        operation = str(error).split()[0]
        raise UsageError(
            f"This model uses {operation}, which has no deterministic GPU kernel. Remove --deterministic."
        ) from None
    finally:
        torch.use_deterministic_algorithms(before)


def use_fused_kernels(network: nn.Module, precision: str) -> None:
    """Numba is imported only here, and so never for a GPU."""
    from lockstep.engine.hardware.fused.operations import fuse

    fuse(network, precision)

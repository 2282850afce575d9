"""Chooses the precision and the kernels that are fastest for a network on a device."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from typing import Literal, cast

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lockstep.config.resolved import Precision
from lockstep.engine.hardware.narrow_convolutions import guard_narrow_convolutions
from lockstep.errors import UsageError
from lockstep.kernels import autotuning, tf32

# Below this image size, the casts around fp32 depthwise convolutions cost more than bf16 saves.
_LEAST_SIZE_FOR_DEPTHWISE_BF16 = 96


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _gpu_has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def _depthwise_convolutions(network: nn.Module) -> list[nn.Conv2d]:
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    return [convolution for convolution in convolutions if 1 < convolution.groups == convolution.in_channels]


def requested_precision(flag: str, device: torch.device) -> Precision | Literal["auto"]:
    """The flag, else the launcher's choice, else "auto". The launcher also says "no" when it was told nothing."""
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    precision = launcher if flag == "auto" and launcher != "no" else flag
    if precision not in ("auto", "no", "bf16", "fp16"):
        raise UsageError(f"The launcher's mixed precision {precision} is not supported. Use bf16, fp16 or no.")
    if precision == "fp16" and device.type == "cpu":
        raise UsageError("fp16 needs a GPU: on a CPU it would silently run as fp32. Use --mixed-precision bf16 or no.")
    if precision == "bf16" and device.type == "cuda" and not _gpu_has_bf16():
        raise UsageError("This GPU has no bf16. Use --mixed-precision fp16.")
    return cast(Precision | Literal["auto"], precision)


def fastest_precision(network: nn.Module, image_size: int, device: torch.device) -> Precision:
    if device.type == "cuda":
        if _gpu_has_bf16():
            return "bf16"
        has_tensor_cores = torch.cuda.get_device_capability(device)[0] >= 7
        return "fp16" if has_tensor_cores else "no"
    if device.type != "cpu" or not cpu_has_bf16():
        return "no"
    if _depthwise_convolutions(network) and image_size < _LEAST_SIZE_FOR_DEPTHWISE_BF16:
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
        for convolution in _depthwise_convolutions(network):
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

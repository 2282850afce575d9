"""A user's own networks: the Python file of --model-code, and a module that a caller built."""

import copy
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import nn

from lockstep.config.objects import describe_value
from lockstep.nets.hf import stop_hub_kernels, without_hub_kernels
from lockstep.support.errors import UsageError, brief
from lockstep.support.sizes import Size
from lockstep.support.tensors import to_channels_last


def import_user_code(path: str | None) -> None:
    if path is None:
        return
    name = f"lockstep_user_{Path(path).stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None or not Path(path).is_file():
        raise UsageError(f"--model-code {path} is not a Python file. Check the path.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)  # timm's registry looks the module up
    with without_hub_kernels():
        spec.loader.exec_module(module)


def copy_of(module: Any) -> nn.Module:
    """In fp32 on the CPU, and without any wrapper of DataParallel or torch.compile."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"model= takes a name, a path or an nn.Module, and got {describe_value(module)}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise UsageError(
            "model= takes a plain nn.Module, and got a TorchScript one. Give the module that it was made from."
        )
    try:
        copied = copy.deepcopy(extract_model_from_parallel(module, keep_torch_compile=False))
    except Exception as error:
        raise UsageError(
            f"model= must be a module that copy.deepcopy can copy, and this one failed: {brief(error)}"
        ) from error
    stop_hub_kernels(copied)
    return copied.cpu().float()


def require_trainable(module: nn.Module) -> None:
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UsageError(
            f"model= needs a module with parameters that require a gradient, and this {type(module).__name__} has none."
        )


def _contiguous_inputs(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    # Not `contiguous()`: that leaves one channel's strides as they are, and a convolution then goes by them.
    return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs)


def settle_memory_order(network: nn.Module, channels: int, size: Size) -> bool:
    """Whether the network works in channels-last order. If not, it is given plain inputs from now on.

    Many a network flattens with `x.view(len(x), -1)`, which fails in that order.
    """
    trial = copy.deepcopy(network).eval()
    to_channels_last(trial)
    try:
        with torch.no_grad():
            trial(torch.zeros(2, *size, channels).permute(0, 3, 1, 2))
    except RuntimeError:
        network.register_forward_pre_hook(_contiguous_inputs)
        return False
    return True

"""Finds out whether there is a CUDA card, and whether this build of torch can use it."""

import contextlib
import os
import warnings

import torch
from accelerate.utils import is_cuda_available, parse_flag_from_env, patch_environment

from lockstep.errors import UsageError, brief

_INSTALL = "pip install --force-reinstall torch torchvision"
_FOR_OLDER_CARDS = f"{_INSTALL} --index-url https://download.pytorch.org/whl/cu126"


def _capability_of(architecture: str) -> int:
    """90 for "sm_90a"."""
    return int("".join(filter(str.isdigit, architecture)))


def _remedy(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error) or "busy" in str(error):
        return "Free the card, or choose another with CUDA_VISIBLE_DEVICES."
    if "no kernel image" not in str(error):
        return f"Update the NVIDIA driver, or install the wheel for older ones: {_FOR_OLDER_CARDS}"
    major, minor = torch.cuda.get_device_capability()
    built_for = [_capability_of(name) for name in torch.cuda.get_arch_list()]
    card = f"{torch.cuda.get_device_name()} (compute capability {major}.{minor})"
    if 10 * major + minor > max(built_for, default=0):
        return f"The {card} is newer than this wheel. Install the newest: {_INSTALL}"
    return f"The {card} is older than this wheel. Install the wheel for older cards: {_FOR_OLDER_CARDS}"


def wants_cpu() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_CPU")


def has_usable_card(index: int = 0) -> bool:
    """A card that cannot run a kernel is an error, since falling back to the CPU unasked would be a surprise."""
    if wants_cpu():
        return False
    if not is_cuda_available():  # asks the driver's own tool, which also sees a card that torch cannot start
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's warnings repeat the error below, at length
        try:
            device = torch.device("cuda", index % torch.cuda.device_count())
            torch.ones(1, device=device).add_(1).item()
        except RuntimeError as error:
            raise UsageError(
                f"torch {torch.__version__} cannot use this machine's GPU: {brief(error)}\n{_remedy(error)}\n"
                'To use the CPU instead, set CUDA_VISIBLE_DEVICES="".'
            ) from None
    return True


def cards_hidden() -> contextlib.AbstractContextManager[None]:
    """For work on the CPU. `save_state` and the optimizers start CUDA wherever they see a card, usable or not."""
    if torch.cuda.is_initialized() or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return contextlib.nullcontext()
    return patch_environment(CUDA_VISIBLE_DEVICES="")

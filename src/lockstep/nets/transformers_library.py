"""Imports transformers, which is an extra, and keeps it from running kernels that it would fetch from the Hub."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from torch import nn

from lockstep.errors import missing_extra

_KERNELS = "USE_HUB_KERNELS"


def import_transformers(needed_by: str, extra: str = "transformers") -> Any:
    try:
        import transformers
    except ImportError as error:
        raise missing_extra(needed_by, extra) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def without_hub_kernels() -> Iterator[None]:
    """A model that is made in here never fetches any. The caller's other models stay as they are."""
    before = os.environ.get(_KERNELS)
    os.environ[_KERNELS] = "NO"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_KERNELS]
        else:
            os.environ[_KERNELS] = before


def stop_hub_kernels(network: nn.Module) -> None:
    """For one that was made elsewhere, which would fetch them as it changes between training and evaluation."""
    for module in network.modules():
        if getattr(module, "_use_kernels", False):
            module._use_kernels = False  # type: ignore[assignment]  # the public setter may fetch the kernels


def with_own_attention(config: Any) -> Any:
    """A config may name a Hub repository for its attention, or a package that transformers replaces with one."""
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            with_own_attention(part)
    return config

"""Resamples the tensors that tell a network where things are in its input, for another input size."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import timm
import torch
from timm import layers
from timm.models import nest
from torch import nn

_ABSOLUTE = re.compile(r"pos_embed(ding|_?\d+)?|patch_pos")
_BY_OFFSET = "relative_position_bias_table"
_BY_DISTANCE = "attention_biases"
_ALONG_ONE_AXIS = ("rel_pos_h", "rel_pos_w", "height_rel", "width_rel")
_PATCH_FILTERS = "patch_embed.proj.weight"
_MOST_PREFIX_TOKENS = 16  # class, distillation and register tokens
_SIZES_TO_TRY = range(32, 513, 16)


def is_positional(key: str) -> bool:
    name = key.rpartition(".")[2]
    return bool(_ABSOLUTE.fullmatch(name)) or name in (_BY_OFFSET, _BY_DISTANCE, *_ALONG_ONE_AXIS)


def _is_square(count: int) -> bool:
    return count > 0 and math.isqrt(count) ** 2 == count


def _of_tokens(saved: torch.Tensor, count: int) -> torch.Tensor | None:
    """(1, tokens, channels). The tokens that come before the grid are as many as leave a square at both sizes."""
    for prefix in range(_MOST_PREFIX_TOKENS + 1):
        if _is_square(saved.shape[1] - prefix) and _is_square(count - prefix):
            side = math.isqrt(count - prefix)
            return layers.resample_abs_pos_embed(saved, [side, side], num_prefix_tokens=prefix)
    return None


def _absolute(saved: torch.Tensor, own: torch.Tensor, owner: nn.Module) -> torch.Tensor | None:
    if saved.ndim == 2:
        tokens = _of_tokens(saved[None], len(own))
        return None if tokens is None else tokens[0]
    if saved.ndim == 3:
        return _of_tokens(saved, own.shape[1])
    if isinstance(owner, nest.NestLevel):
        return nest.resize_pos_embed(saved, own)
    if saved.shape[3] == own.shape[3]:
        return layers.resample_abs_pos_embed_nhwc(saved, list(own.shape[1:3]))
    return layers.resample_abs_pos_embed_nhwc(saved.permute(0, 2, 3, 1), list(own.shape[2:])).permute(0, 3, 1, 2)


def _by_kind(key: str, saved: torch.Tensor, own: torch.Tensor, network: nn.Module) -> torch.Tensor | None:
    path, _, name = key.rpartition(".")
    owner: Any = network.get_submodule(path)
    if _ABSOLUTE.fullmatch(name):
        return _absolute(saved, own, owner)
    if name == _BY_OFFSET:
        return layers.resize_rel_pos_bias_table(saved, new_window_size=owner.window_size, new_bias_shape=own.shape)
    if name == _BY_DISTANCE:
        return layers.resize_rel_pos_bias_table_levit(saved.T, own.shape[::-1]).T
    if name in _ALONG_ONE_AXIS:  # linearly, as the networks that do this while they run
        return layers.resample_abs_pos_embed(
            saved[None],
            new_size=[len(own), 1],
            old_size=[len(saved), 1],
            num_prefix_tokens=0,
            interpolation="bilinear",
            antialias=False,
        )[0]
    if key.endswith(_PATCH_FILTERS) and saved.shape[:2] == own.shape[:2]:
        return layers.resample_patch_embed(saved, list(own.shape[2:]))
    return None


def resampled(key: str, saved: torch.Tensor, own: torch.Tensor, network: nn.Module) -> torch.Tensor | None:
    """`saved` in the shape of `own`, which is `key` in `network`. None if they differ in more than the input size."""
    if saved.ndim != own.ndim:
        return None
    try:
        result = _by_kind(key, saved.float(), own, network)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None  # the name is one of timm's, and the layout is not
    return result if result is not None and result.shape == own.shape else None


def size_that_fits(network: nn.Module, state: Mapping[str, torch.Tensor], keys: Iterable[str]) -> int | None:
    """The input size at which timm builds `network` with the shapes that `keys` have in `state`."""
    published = getattr(network, "pretrained_cfg", None)
    if not isinstance(published, dict) or not published.get("fixed_input_size"):
        return None
    shapes = {key: state[key].shape for key in keys}
    for size in dict.fromkeys((published["input_size"][-1], *_SIZES_TO_TRY)):
        try:
            with torch.device("meta"):
                built = timm.create_model(published["architecture"], img_size=size).state_dict()
        except Exception:  # many networks take only some sizes
            continue
        if all(key in built and built[key].shape == shape for key, shape in shapes.items()):
            return size
    return None

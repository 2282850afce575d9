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

from lockstep.console import log
from lockstep.sizes import Size
from lockstep.tensors import State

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


def _grid(network: nn.Module) -> Size | None:
    """The rows and columns of a ViT's patches."""
    grid = getattr(getattr(network, "patch_embed", None), "grid_size", None)
    return Size.of(grid) if grid else None


def regridded(state: State, network: nn.Module, trained_size: Size) -> State:
    """Resamples a ViT's embedding to or from an oblong grid of patches, which the number of tokens does not reveal."""
    module: Any = network
    grid = _grid(network)
    saved = state.get("pos_embed")
    own = getattr(network, "pos_embed", None)
    if grid is None or saved is None or not isinstance(own, torch.Tensor) or not saved.ndim == own.ndim == 3:
        return state
    size = module.patch_embed.img_size
    old = Size(*(before // (now // count) for before, now, count in zip(trained_size, size, grid, strict=True)))
    prefix = own.shape[1] - grid.area
    if old == grid or (old.is_square and grid.is_square) or saved.shape[1] != prefix + old.area:
        return state
    patches = layers.resample_abs_pos_embed_nhwc(saved[:, prefix:].reshape(1, *old, -1), list(grid))
    log.info(f"Trained at another input size, so resampled: pos_embed, from {tuple(old)} to {tuple(grid)} patches.")
    return state | {"pos_embed": torch.cat([saved[:, :prefix], patches.flatten(1, 2)], dim=1)}


def _of_tokens(saved: torch.Tensor, count: int, grid: Size | None = None) -> torch.Tensor | None:
    """(1, tokens, channels). The tokens that come before the grid are as many as leave a square at both sizes."""
    if grid and not grid.is_square:
        prefix = count - grid.area
        fits = _is_square(saved.shape[1] - prefix)
        return layers.resample_abs_pos_embed(saved, list(grid), num_prefix_tokens=prefix) if fits else None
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
        return _of_tokens(saved, own.shape[1], _grid(owner))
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

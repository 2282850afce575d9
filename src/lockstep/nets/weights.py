"""Reads other tools' weight files without running code, and fits them to a network and to its input size."""

import argparse
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from timm import layers
from timm.models import adapt_input_conv, nest
from torch import nn

from lockstep.nets.depths import DepthProbe, rename_for
from lockstep.nets.library_view import read_weights
from lockstep.support.console import log
from lockstep.support.errors import UsageError, brief, some
from lockstep.support.sizes import Size
from lockstep.support.tensors import State

_ABSOLUTE = re.compile(r"pos_embed(ding|_?\d+)?|patch_pos")
_BY_OFFSET = "relative_position_bias_table"
_BY_DISTANCE = "attention_biases"
_ALONG_ONE_AXIS = ("rel_pos_h", "rel_pos_w", "height_rel", "width_rel")
_PATCH_FILTERS = "patch_embed.proj.weight"
_MOST_PREFIX_TOKENS = 16  # class, distillation and register tokens
_SIZES_TO_TRY = range(32, 513, 16)

# The keys under which other tools keep a state dict, in order of preference.
_WRAPPERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net", "weights")
_MOST_HEAD_LAYERS = 3


def is_positional(key: str) -> bool:
    name = key.rpartition(".")[2]
    return bool(_ABSOLUTE.fullmatch(name)) or name in (_BY_OFFSET, _BY_DISTANCE, *_ALONG_ONE_AXIS)


def _is_square(count: int) -> bool:
    return count > 0 and math.isqrt(count) ** 2 == count


def _grid(network: nn.Module) -> Size | None:
    """The rows and columns of a ViT's patches."""
    grid = getattr(getattr(network, "patch_embed", None), "grid_size", None)
    return Size.of(grid) if grid else None


def resample_grid(state: State, network: nn.Module, trained_size: Size) -> State:
    """Resamples a ViT's embedding to or from an oblong grid of patches, which the number of tokens does not reveal."""
    if isinstance(network, DepthProbe):
        plain = resample_grid(rename_for(network.body, state), network.body, trained_size)
        return rename_for(network, state) | rename_for(network, plain)
    state = rename_for(network, state)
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


def resample_tensor(key: str, saved: torch.Tensor, own: torch.Tensor, network: nn.Module) -> torch.Tensor | None:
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


def read_tensors(path: Path) -> Any:
    """The contents of a safetensors or `torch.save` file."""
    try:
        with open(path, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # its JSON header follows 8 bytes of length
        if is_safetensors:
            return read_weights(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm's checkpoints hold their flags
            return torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give the path of a weights file.") from error
    except Exception as error:
        cause = brief(error)
        if "eights only" in str(error):  # matches torch's "Weights only" in either case
            cause = "it holds more than tensors, or is no torch file"
        raise UsageError(
            f"Cannot load {path}: {cause}. Lockstep runs no code from a file: give a whole safetensors file, "
            "or a state dict saved by torch.save."
        ) from error


def _bare(key: str) -> str:
    """Without the parts that DDP and torch.compile add to a name."""
    while key.startswith(("module.", "_orig_mod.")):
        key = key.partition(".")[2]
    return key.replace("._orig_mod.", ".")


def read_state(path: Path) -> State:
    content = read_tensors(path)
    while isinstance(content, Mapping):
        wrapper = next((key for key in _WRAPPERS if isinstance(content.get(key), Mapping)), None)
        if wrapper is None:
            state = {_bare(str(key)): value for key, value in content.items() if isinstance(value, torch.Tensor)}
            if state:
                return state
            break
        if "ema" in wrapper:
            log.info(f"Using the averaged weights, '{wrapper}', of {path}.")
        content = content[wrapper]
    raise UsageError(f"{path} holds no state dict. Give a file of weights by name, bare or under 'state_dict'.")


def _adapt_stem(state: State, own: State) -> State:
    """Sums a colour stem for grey input, spreads a grey one over the colours, and repeats either over many bands."""
    stem = next((key for key, value in own.items() if value.ndim == 4 and key.endswith("weight")), "")
    if stem in state and state[stem].ndim == 4:
        had, wanted = state[stem].shape[1], own[stem].shape[1]
        if had != wanted and {had, wanted} != {1, 3}:
            colours = state[stem] if had == 3 else state[stem].sum(1, keepdim=True).repeat(1, 3, 1, 1) / 3
            return state | {stem: adapt_input_conv(wanted, colours)}
    stem = next((key for key, value in own.items() if value.ndim == 4 and value.shape[1] == 1), "")
    if stem in state and state[stem].ndim == 4 and state[stem].shape[1] == 3:
        return state | {stem: state[stem].sum(1, keepdim=True)}
    stem = next((key for key, value in own.items() if value.ndim == 4 and value.shape[1] == 3), "")
    if stem in state and state[stem].ndim == 4 and state[stem].shape[1] == 1:
        return state | {stem: state[stem].repeat(1, 3, 1, 1) / 3}
    return state


def _for_this_size(network: nn.Module, state: State, own: State) -> State:
    """Replaces the tensors of `state` whose shapes follow from another input size."""
    parameters = dict(network.named_parameters(remove_duplicate=False))
    replaced = {}
    for key, value in own.items():
        if key not in state or state[key].shape == value.shape:
            continue
        if (fitted := resample_tensor(key, state[key], value, network)) is not None:
            replaced[key] = fitted
        elif key not in parameters and key.endswith(("_index", "_idxs", "_mask")):
            replaced[key] = value  # the network works these out when it is built
    return replaced


def _head(own: State, state: State, differing: list[str], width: int | None) -> set[str]:
    """Those of `differing` that belong to a classifier: they differ by the number of classes, or end the network."""
    by_classes = {
        key for key in differing if own[key].shape[:1] == (width,) and own[key].shape[1:] == state[key].shape[1:]
    }
    keys = list(own)
    loaded = [place for place, key in enumerate(keys) if own[key].ndim > 1 and key in state and key not in differing]
    last = [key for key in keys[loaded[-1] + 1 :] if not is_positional(key)]
    if sum(own[key].ndim > 1 for key in last) > _MOST_HEAD_LAYERS:
        return by_classes
    return by_classes | set(last)


def _shapes(keys: list[str], state: State, own: State) -> list[str]:
    return [f"{key} {list(state[key].shape)} -> {list(own[key].shape)}" for key in keys]


def _misfit(network: nn.Module, state: State, keys: list[str], *, origin: object) -> UsageError:
    cause = f"{origin} does not fit the model: {some(_shapes(keys, state, network.state_dict()), 3)}."
    if size := size_that_fits(network, state, keys):
        return UsageError(f"{cause} These cannot be resampled to another input size. Give --img-size {size}.")
    return UsageError(f"{cause} Give the --model, --model-kwargs and --img-size that it was trained with.")


def fit_weights(
    network: nn.Module, state: State, origin: object, whole: bool = False, *, width: int | None = None
) -> None:
    """Loads by name, resamples for another input size, and says what is left new. With `whole`, nothing may be.

    Only a head may have another shape. `width` is its number of outputs, if the network does not say.
    """
    own = network.state_dict()
    if not whole:
        state = _adapt_stem(rename_for(network, state), own)
    # Biases and norms can match by chance.
    if not any(value.ndim > 1 and key in own and own[key].shape == value.shape for key, value in state.items()):
        raise UsageError(f"Nothing in {origin} matches the model: it holds {some(list(state), 3)}. Check --model.")
    replaced = _for_this_size(network, state, own)
    matching = {key: value for key, value in (state | replaced).items() if key in own and own[key].shape == value.shape}
    differing = [key for key in own if key in state and key not in matching]
    missing = [key for key in own if key not in state and not key.endswith("num_batches_tracked")]
    unused = [key for key in state if key not in own]
    head = _head(own, state, differing, width or getattr(network, "num_classes", None))
    if in_body := [key for key in differing if key not in head]:
        raise _misfit(network, state, in_body, origin=origin)
    reshaped = _shapes(differing, state, own)
    if whole and (reshaped or missing):
        raise UsageError(
            f"{origin} does not fit the model: {some(reshaped + missing, 3)}. Check --model and --num-classes."
        )
    if lost := [key for key, _ in network.named_parameters() if key in missing and is_positional(key)]:
        raise UsageError(
            f"{origin} lacks the position embedding {some(lost, 3)}, which would be random. Check --model."
        )
    network.load_state_dict(matching, strict=False)
    if not whole:
        log.info(f"Loaded {len(matching)} of the model's {len(own)} tensors from {origin}.")
    if replaced:
        say = log.warning if whole else log.info  # no training follows, and the score may drop
        say(f"Trained at another input size, so resampled: {some(_shapes(list(replaced), state, own), 3)}.")
    if reshaped:
        log.warning(f"Of another shape, so new: {some(reshaped)}.")
    if missing:
        log.warning(f"Not in the file, so new: {some(missing)}.")
    if unused:
        log.warning(f"Unused: {some(unused)}.")

"""Reads other tools' weight files without running code, and fits them to a network."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from lockstep.console import log
from lockstep.errors import UsageError, brief, some
from lockstep.nets.positions import is_positional, resampled, size_that_fits
from lockstep.tensors import State

# The keys under which other tools keep a state dict, in order of preference.
_WRAPPERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net", "weights")
_MOST_HEAD_LAYERS = 3


def read_tensors(path: Path) -> Any:
    """The contents of a safetensors or `torch.save` file."""
    try:
        with open(path, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # its JSON header follows 8 bytes of length
        if is_safetensors:
            return load_file(path)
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


def _adapted(state: State, own: State) -> State:
    """Sums a colour stem for grey input, and spreads a grey one over the colours."""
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
        if (fitted := resampled(key, state[key], value, network)) is not None:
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
        state = _adapted(state, own)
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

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
from lockstep.tensors import State

# The keys under which other tools keep a state dict, in order of preference.
_WRAPPERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net", "weights")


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
    """Sums a colour stem for grey input."""
    stem = next((key for key, value in own.items() if value.ndim == 4 and value.shape[1] == 1), "")
    if stem in state and state[stem].ndim == 4 and state[stem].shape[1] == 3:
        return state | {stem: state[stem].sum(1, keepdim=True)}
    return state


def fit_weights(network: nn.Module, state: State, origin: object, whole: bool = False) -> None:
    """Loads what matches by name and shape, and says what did not. With `whole`, any gap is an error."""
    own = network.state_dict()
    if not whole:
        state = _adapted(state, own)
    matching = {key: value for key, value in state.items() if key in own and own[key].shape == value.shape}
    reshaped = [
        f"{key} {list(state[key].shape)} -> {list(own[key].shape)}"
        for key in own
        if key in state and key not in matching
    ]
    missing = [key for key in own if key not in state and not key.endswith("num_batches_tracked")]
    unused = [key for key in state if key not in own]
    if not any(value.ndim > 1 for value in matching.values()):  # biases and norms can match by chance
        raise UsageError(f"Nothing in {origin} matches the model: it holds {some(list(state), 3)}. Check --model.")
    if whole and (reshaped or missing):
        raise UsageError(
            f"{origin} does not fit the model: {some(reshaped + missing, 3)}. Check --model and --num-classes."
        )
    network.load_state_dict(matching, strict=False)
    if not whole:
        log.info(f"Loaded {len(matching)} of the model's {len(own)} tensors from {origin}.")
    if reshaped:
        log.warning(f"Of another shape, so new: {some(reshaped)}.")
    if missing:
        log.warning(f"Not in the file, so new: {some(missing)}.")
    if unused:
        log.warning(f"Unused: {some(unused)}.")

"""A model folder's weights as timm or transformers wants them, where that differs from how Lockstep trains them.

The file's header keeps what was replaced, so Lockstep reads back the very tensors that it saved.
"""

import base64
import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Resampling
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save, save_file

from lockstep.support.tensors import State

STANDARDIZED = "standardized_by"  # in config.json
_HEADER_KEY = "lockstep"  # the only one, since safetensors writes several in a random order
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class LibraryView:
    prefix: str = ""  # of Lockstep's names, which the library's lack
    tensors: State = field(default_factory=dict)  # in place of those of the same name
    config: dict[str, Any] = field(default_factory=dict)  # further entries of config.json
    processor: dict[str, Any] | None = None  # transformers' image processor

    def __bool__(self) -> bool:
        return bool(self.prefix or self.tensors)

    def in_own_units(
        self, state: Mapping[str, torch.Tensor], layers: Sequence[str], units: Mapping[str, Any]
    ) -> "LibraryView":
        """For the last layers of a network that gives standardized numbers."""
        mean, std = (torch.tensor(units[key], dtype=torch.float64) for key in ("target_mean", "target_std"))
        tensors = dict(self.tensors)
        for layer in layers:
            weight, bias = state[f"{layer}.weight"], state[f"{layer}.bias"]
            tensors[f"{layer}.weight"] = (weight.flatten(1) * std[:, None]).reshape(weight.shape).float()
            tensors[f"{layer}.bias"] = (bias * std + mean).float()
        # Whoever still multiplies by the one and adds the other gets the right numbers.
        config = {"target_mean": [0.0] * len(mean), "target_std": [1.0] * len(std)}
        config |= {STANDARDIZED: {key: units[key] for key in config}}  # type: ignore[dict-item]
        return LibraryView(self.prefix, tensors, self.config | config, self.processor)


def write_weights(path: Path, state: Mapping[str, torch.Tensor], view: LibraryView) -> None:
    header = {"format": "pt"}
    if view:
        replaced = base64.b64encode(save({name: state[name] for name in view.tensors})).decode()
        header = {
            _HEADER_KEY: json.dumps({"format_version": _FORMAT_VERSION, "prefix": view.prefix, "replaced": replaced})
        }
    save_file({name.removeprefix(view.prefix): own for name, own in (dict(state) | view.tensors).items()}, path, header)


def _read_header(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}"))


def was_saved_again(path: Path) -> bool:
    """By another tool, which keeps the tensors and drops the header. Of a file that had one."""
    with contextlib.suppress(OSError, SafetensorError, ValueError):  # reading it names such a fault
        return not _read_header(path)
    return False


def read_weights(path: Path) -> State:
    """Of any safetensors file."""
    if not (header := _read_header(path)):
        return load_file(path)
    if header["format_version"] > _FORMAT_VERSION:
        raise ValueError("a newer Lockstep wrote it")
    state = {header["prefix"] + name: tensor for name, tensor in load_file(path).items()}
    return state | load(base64.b64decode(header["replaced"]))


def describe_processor(data_config: Mapping[str, Any]) -> dict[str, Any] | None:
    """timm's steps as one of transformers' processors, if one can take them."""
    channels, height, width = data_config["input_size"]
    resized = [math.floor(side / data_config["crop_pct"]) for side in (height, width)]
    sizes = {"squash": {"height": resized[0], "width": resized[1]}}
    if height == width:
        sizes["center"] = {"shortest_edge": resized[0]}
    if channels != 3 or data_config["crop_mode"] not in sizes:
        return None
    return {
        "image_processor_type": "BitImageProcessor",
        "size": sizes[data_config["crop_mode"]],
        "crop_size": {"height": height, "width": width},
        "resample": Resampling[data_config["interpolation"].upper()].value,
        "image_mean": data_config["mean"],
        "image_std": data_config["std"],
    }

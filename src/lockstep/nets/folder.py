"""The model folder: `model.safetensors` and `config.json`, laid out as timm's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from lockstep.config.settings import DEFAULT_TASK
from lockstep.config.task_kinds import task_kind
from lockstep.formats.ownership import CARD_DIGEST, digest, is_folds_folder
from lockstep.support.errors import UsageError
from lockstep.support.files import read_json, require_version, write_json

WEIGHTS = "model.safetensors"
CONFIG = "config.json"
CARD = "README.md"
INTENSITY_RANGE = "intensity_range"
TRANSFORMERS = "transformers"  # a family of networks
# Of a classifier with an intensity range, an oblong input or that family.
EXTENDED_FORMAT = 2


def find_model_folder(location: str) -> Path:
    """A run folder stands for its best/."""
    path = Path(location).expanduser()
    for folder in (path / "best", path):
        if (folder / CONFIG).is_file():
            return folder
    if is_folds_folder(path):
        raise UsageError(f"{location} holds folds, and one model is needed here. Give one of them, such as its fold-0.")
    if (path / "manifest.json").is_file():
        raise UsageError(f"{location} is a checkpoint to resume from. Give the run folder, or its best/ or last/.")
    if (path / "config.yaml").is_file():
        raise UsageError(f"The run {location} has not validated yet, so it has no best/. Resume it first.")
    raise UsageError(f"{location} is neither a run folder nor a model folder with a {CONFIG}. Check the path.")


def stored_range(config: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """The entry of a config.json that holds the intensity range, if it has one."""
    match config.get(INTENSITY_RANGE):
        case None:
            return {}
        case [int() | float() as low, int() | float() as high] if -1e300 < low < high < 1e300:
            return {INTENSITY_RANGE: [low, high]}
    raise UsageError(f"{INTENSITY_RANGE} in {origin} must be a number and a higher one. Mend it.")


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    if not isinstance(config, dict) or not isinstance(config.get("architecture"), str):
        raise UsageError(
            f"{folder / CONFIG} names no architecture. Give a folder that Lockstep or timm saved. One that "
            "transformers saved goes as --model, with --pretrained."
        )
    # timm's folders have neither key.
    config.setdefault("task", DEFAULT_TASK)
    config.setdefault("format_version", 1)
    known = task_kind(str(config["task"])).model_format
    sides = (config.get("pretrained_cfg") or {}).get("input_size", [])[1:]
    is_extended = stored_range(config, folder / CONFIG) or len(set(sides)) > 1 or config.get("family") == TRANSFORMERS
    if is_extended and config["format_version"] != known:
        known = EXTENDED_FORMAT
    require_version(config["format_version"], known, folder / CONFIG)
    return config


def write_model(folder: Path, state: Mapping[str, torch.Tensor], *, config: Mapping[str, Any], card: str) -> None:
    save_file(dict(state), folder / WEIGHTS, metadata={"format": "pt"})
    (folder / CARD).write_text(card, encoding="utf-8")
    written = {CARD_DIGEST: digest(folder / CARD)}  # so that an edit of the card can be seen
    write_json(folder / CONFIG, {"format_version": task_kind(config["task"]).model_format, **config, **written})
    (folder / WEIGHTS).chmod((folder / CONFIG).stat().st_mode)  # safetensors writes for the owner alone


def _is_model_config(path: Path) -> bool:
    """Lockstep's or timm's. Other tools have a config.json too, and it is no business of ours if one is broken."""
    try:
        config = read_json(path) if path.is_file() else None
    except UsageError:
        return False
    return isinstance(config, dict) and isinstance(config.get("architecture"), str)


def describing_folder(weights: Path) -> Path | None:
    """The folder of the file; for a file in one of a run's checkpoints, the run's best/."""
    folders = [weights.parent]
    if (weights.parent / "manifest.json").is_file():
        folders.append(weights.absolute().parent.parent.parent / "best")
    return next((folder for folder in folders if _is_model_config(folder / CONFIG)), None)

"""The model folder: `model.safetensors` and `config.json`, laid out as timm's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lockstep.config.settings import DEFAULT_TASK
from lockstep.config.task_kinds import task_kind
from lockstep.formats.ownership import (
    CARD,
    CARD_DIGEST,
    MANIFEST,
    MODEL_CONFIG,
    PROCESSOR,
    RUN_CONFIG,
    WEIGHTS,
    digest,
    is_folds_folder,
)
from lockstep.nets.depths import HEAD_DEPTHS
from lockstep.nets.library_view import STANDARDIZED, LibraryView, was_saved_again, write_weights
from lockstep.support.errors import UsageError
from lockstep.support.files import read_json, require_version, write_json

INTENSITY_RANGE = "intensity_range"
TRANSFORMERS = "transformers"  # a family of networks
_BANDS = "bands"
_PREPROCESSING = "preprocessing"
_EXTENDED_FORMAT = 2
_FORMAT_WITH_BANDS = 3
FORMAT_WITH_A_VIEW = 4
FORMAT_WITH_DEPTHS = 5


def find_model_folder(location: str) -> Path:
    """A run folder stands for its best/."""
    path = Path(location).expanduser()
    for folder in (path / "best", path):
        if (folder / MODEL_CONFIG).is_file():
            return folder
    if is_folds_folder(path):
        raise UsageError(f"{location} holds folds, and one model is needed here. Give one of them, such as its fold-0.")
    if (path / MANIFEST).is_file():
        raise UsageError(f"{location} is a checkpoint to resume from. Give the run folder, or its best/ or last/.")
    if (path / RUN_CONFIG).is_file():
        raise UsageError(f"The run {location} has not validated yet, so it has no best/. Resume it first.")
    raise UsageError(
        f"{location} is neither a run folder nor a model folder with a {MODEL_CONFIG}. Check the path. As "
        "--checkpoint, a model on the Hub is hf-hub:USER/NAME."
    )


def _read_bands(config: Mapping[str, Any], origin: object) -> dict[str, Any]:
    channels = (config.get("pretrained_cfg") or {}).get("input_size", [0])[0]
    match config.get(_BANDS):
        case {"numbers": [*numbers], "count": int(), "ranges": [*ranges]} if len(numbers) == len(ranges) > 0:
            has_ranges = all(read_range({INTENSITY_RANGE: bounds}, origin) for bounds in ranges)
            fits = len(numbers) == channels or (len(numbers), channels) == (3, 1)
            if has_ranges and fits and all(type(number) is int and number > 0 for number in numbers):
                return dict(config[_BANDS])
    raise UsageError(f"{_BANDS} in {origin} must give a number and a range for each channel. Restore the file.")


def read_range(config: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """The entry of a config.json that holds the intensity range or the bands, if it has one."""
    if _BANDS in config and "scores" in config:  # another tool may use that key for something else
        return {_BANDS: _read_bands(config, origin)}
    match config.get(INTENSITY_RANGE):
        case None:
            return {}
        case [int() | float() as low, int() | float() as high] if -1e300 < low < high < 1e300:
            return {INTENSITY_RANGE: [low, high]}
    raise UsageError(f"{INTENSITY_RANGE} in {origin} must be a number and a higher one. Mend it.")


def _is_extended(config: Mapping[str, Any], *, has_range: bool) -> bool:
    """Whether a reader of version 1, such as timm, would give the model wrong pixels or fail to build it."""
    sides = (config.get("pretrained_cfg") or {}).get("input_size", [])[1:]
    return has_range or len(set(sides)) > 1 or config.get("family") == TRANSFORMERS


def _has_depths(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("model_args"), dict) and HEAD_DEPTHS in config["model_args"]


def undo_view(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A folder's config.json, as it goes with the tensors that `read_weights` gives."""
    if config.get("format_version") != FORMAT_WITH_A_VIEW:
        return config
    if was_saved_again(folder / WEIGHTS):
        raise UsageError(
            f"Another tool has saved {folder / WEIGHTS} again, so Lockstep's keys in {MODEL_CONFIG} no longer hold for "
            "it. Restore the file, or give a folder that transformers saved as --model, with --pretrained."
        )
    preprocessing = {"pretrained_cfg": config[_PREPROCESSING]} if _PREPROCESSING in config else {}
    return config | config.get(STANDARDIZED, {}) | preprocessing


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / MODEL_CONFIG)
    if not isinstance(config, dict) or not isinstance(config.get("architecture"), str):
        raise UsageError(
            f"{folder / MODEL_CONFIG} names no architecture. Give a folder that Lockstep or timm saved. One that "
            "transformers saved goes as --model, with --pretrained."
        )
    config = undo_view(config, folder)
    # timm's folders have neither key.
    config.setdefault("task", DEFAULT_TASK)
    config.setdefault("format_version", 1)
    known = task_kind(str(config["task"])).model_format
    has_range = bool(read_range(config, folder / MODEL_CONFIG))
    if config["format_version"] != known and _is_extended(config, has_range=has_range):
        known = _FORMAT_WITH_BANDS if _BANDS in config else _EXTENDED_FORMAT
    if config["format_version"] == FORMAT_WITH_A_VIEW and (STANDARDIZED in config or "model_type" in config):
        known = FORMAT_WITH_A_VIEW
    if _has_depths(config):
        known = FORMAT_WITH_DEPTHS
    require_version(config["format_version"], known, folder / MODEL_CONFIG)
    return config


def write_model(
    folder: Path,
    state: Mapping[str, torch.Tensor],
    *,
    config: Mapping[str, Any],
    card: str,
    needs_range: bool = False,
    view: LibraryView | None = None,
) -> None:
    """`needs_range`: the model's intensity range is not the one that its files' type implies."""
    is_extended = _is_extended(config, has_range=needs_range)
    version = _EXTENDED_FORMAT if is_extended else task_kind(config["task"]).model_format
    if _BANDS in config:
        version = _FORMAT_WITH_BANDS
    if _has_depths(config):
        version = FORMAT_WITH_DEPTHS
    write_weights(folder / WEIGHTS, state, view or LibraryView())
    if view:
        version = FORMAT_WITH_A_VIEW
        config = {**config, **view.config}
        if view.prefix:  # by timm's key, transformers would take the folder for timm's, and pass over its processor
            config[_PREPROCESSING] = config.pop("pretrained_cfg")
        if view.processor:
            write_json(folder / PROCESSOR, view.processor)
    (folder / CARD).write_text(card, encoding="utf-8")
    written = {CARD_DIGEST: digest(folder / CARD)}  # so that an edit of the card can be seen
    write_json(folder / MODEL_CONFIG, {"format_version": version, **config, **written})
    (folder / WEIGHTS).chmod((folder / MODEL_CONFIG).stat().st_mode)  # safetensors writes for the owner alone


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
    if (weights.parent / MANIFEST).is_file():
        folders.append(weights.absolute().parent.parent.parent / "best")
    return next((folder for folder in folders if _is_model_config(folder / MODEL_CONFIG)), None)

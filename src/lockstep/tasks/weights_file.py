"""Finds the config.json that describes a weights file."""

from pathlib import Path

from lockstep.errors import UsageError
from lockstep.files import read_json
from lockstep.nets.folder import CONFIG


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

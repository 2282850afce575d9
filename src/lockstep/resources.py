"""Finds the bundled `models/`, `recipes/` and `accelerate_configs/`, in a checkout or a wheel."""

from pathlib import Path


def bundled(folder: str) -> dict[str, Path]:
    """The files of a bundled folder, by name without the extension."""
    package = Path(__file__).resolve().parent
    root = package / "bundled" if (package / "bundled").is_dir() else package.parents[1]
    return {path.stem: path for path in sorted((root / folder).iterdir()) if path.is_file()}

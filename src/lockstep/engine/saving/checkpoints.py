"""The checkpoint folder: sealing one, verifying one, and choosing which to keep."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError
from lockstep.files import require_version, sha256, sync
from lockstep.ownership import CHECKPOINT_FILES, json_object, read_if_file

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STATE = "state.json"
_REQUIRED = {STATE, "model.safetensors", "optimizer.bin", "buffers.safetensors", "metrics.jsonl"}


class Damaged(Exception):
    """Says what is wrong with a checkpoint."""


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"step-(\d{8,})", name)
    return int(match[1]) if match else None


def _is_checkpoint(folder: Path) -> bool:
    """Whole or not. A folder of the same name may hold only somebody's notes, which outlived the checkpoint."""
    return any(os.path.exists(folder / name) for name in (MANIFEST, STATE, "buffers.safetensors"))


def list_checkpoints(parent: Path) -> dict[int, Path]:
    """Oldest first."""
    steps = ((step_of(path.name), path) for path in parent.glob("step-*"))
    return dict(sorted((step, path) for step, path in steps if step is not None and _is_checkpoint(path)))


def run_of(folder: Path) -> str | None:
    """The id of the run that saved it, if that can be read."""
    return json_object(read_if_file(folder / STATE)).get("run_id")


def named_files(manifest_text: bytes | None) -> list[str]:
    """The files that a checkpoint consists of, its manifest among them."""
    listed = json_object(manifest_text).get("files")
    if not isinstance(listed, dict):
        return list(CHECKPOINT_FILES)
    return sorted({MANIFEST, *(Path(name).name for name in listed)})


def files_of(folder: Path) -> list[str]:
    return [name for name in named_files(read_if_file(folder / MANIFEST)) if (folder / name).is_file()]


def seal(partial: Path, step: int, score: float | None) -> None:
    files = {file.name: {"bytes": file.stat().st_size, "sha256": sha256(file)} for file in sorted(partial.iterdir())}
    for name in files:
        sync(partial / name)
    manifest = {"format_version": FORMAT_VERSION, "step": step, "score": score, "files": files}
    (partial / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def parse_manifest(text: bytes) -> dict[str, Any]:
    try:
        manifest = json.loads(text)
        if not isinstance(manifest["format_version"], int):
            raise TypeError
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"its {MANIFEST} is unreadable") from error
    return manifest


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        return parse_manifest((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise Damaged(f"it has no {MANIFEST}") from error


def verify(folder: Path) -> dict[str, Any]:
    """Returns the checkpoint's state.json."""
    if pickles := sorted(folder.glob("custom_checkpoint_*.pkl")):
        raise UsageError(f"{pickles[0]} is no part of a Lockstep checkpoint, and loading it could run code. Remove it.")
    manifest = read_manifest(folder)
    require_version(manifest["format_version"], FORMAT_VERSION, folder)
    try:
        if missing := _REQUIRED - manifest["files"].keys():
            raise Damaged(f"it lacks {min(missing)}")
        for name, expected in manifest["files"].items():
            file = folder / Path(name).name
            if not file.is_file():
                raise Damaged(f"it lacks {name}")
            if file.stat().st_size != expected["bytes"] or sha256(file) != expected["sha256"]:
                raise Damaged(f"{name} does not match its checksum")
    except (KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"its {MANIFEST} is unreadable") from error
    return json.loads((folder / STATE).read_text())


def surplus(scores: Mapping[int, float | None], keep: int, policy: str) -> list[int]:
    """The steps to delete. The newest always stays, since a resume needs it."""
    if not keep or not scores:
        return []
    if policy == "latest":
        return sorted(scores)[:-keep]
    ranked = sorted((-score, step) for step, score in scores.items() if score is not None)
    best = {step for _, step in ranked[:keep]}
    newest = max(scores)
    return sorted(scores.keys() - best - {newest})

"""The checkpoint folder: what it says of its run, sealing one, verifying one, and choosing which to keep."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.formats.ownership import (
    CHECKPOINT_FILES,
    MANIFEST,
    METRICS,
    STATE,
    WEIGHTS,
    is_run_folder,
    json_object,
    read_if_file,
)
from lockstep.support.errors import UsageError
from lockstep.support.files import require_version, sha256, sync

FORMAT_VERSION = 1
_REQUIRED = {STATE, WEIGHTS, "optimizer.bin", "buffers.safetensors", METRICS}

UNKNOWN_RECIPE = "(unrecorded)"  # of a run whose checkpoints name none, not even as None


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


def list_manifest_files(manifest_text: bytes | None) -> list[str]:
    """The files that a checkpoint consists of, its manifest among them."""
    listed = json_object(manifest_text).get("files")
    if not isinstance(listed, dict):
        return list(CHECKPOINT_FILES)
    return sorted({MANIFEST, *(Path(name).name for name in listed)})


def files_of(folder: Path) -> list[str]:
    return [name for name in list_manifest_files(read_if_file(folder / MANIFEST)) if (folder / name).is_file()]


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


def _with_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON gives lists."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


@dataclass(frozen=True, kw_only=True)
class Provenance:
    run_id: str
    settings: Mapping[str, Any]  # all of them, resolved
    given: Mapping[str, Any]  # those that the user chose, over all launches
    hardware: str
    processes: int
    fingerprint: str  # of the data
    data_review: Mapping[str, str]  # as the task's `review_data` gave it
    parameters: str | None  # a digest of the network as the task built it, if known
    recipe: str | None  # the bundled one whose values were applied
    folder: str | None  # the real path of the run folder that it was saved in, if known

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Provenance":
        values = {field.name: stored[field.name] for field in dataclasses.fields(cls)}
        values |= {name: _with_tuples(stored[name]) for name in ("settings", "given")}
        return cls(**values)

    def was_saved_in(self, folder: Path) -> bool:
        """False in a copy of the run folder, or one that has moved."""
        here = folder.resolve()
        there = Path(self.folder or self.settings["output"])
        if there.is_absolute() or is_run_folder(there):
            return there.resolve() == here
        # From a working folder that was not stored, so only the end of the path is known.
        ending = tuple(part for part in there.parts if part != "..")
        return here.parts[len(here.parts) - len(ending) :] == ending

    def to_json(self) -> dict[str, Any]:
        stored = dict(vars(self))
        if self.recipe == UNKNOWN_RECIPE:
            del stored["recipe"]
        return stored


@dataclass(frozen=True)
class Resumed:
    """A whole checkpoint."""

    folder: Path
    provenance: Provenance
    progress: Mapping[str, Any]  # the fields of the run's state
    open_settings: tuple[str, ...] = ()  # that may change, though they are fixed in other runs
    advice_on_data: str = ""  # for the error that its data has changed

"""The folder of a cross-validation: a run a fold, the settings that they share, and their pooled results."""

import contextlib
import functools
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.console import log
from lockstep.errors import UsageError, brief
from lockstep.files import locked, read_json, require_version, write_bytes, write_json, writing
from lockstep.ownership import FOLD_SCORES, FOLDS, HELD_OUT, digest, is_folds_folder

FORMAT_VERSION = 1
_LOCK = ".folds.lock"
_FACTS = "facts"


@dataclass(frozen=True)
class HeldOut:
    """What a fold's last weights gave for its validation images."""

    outputs: dict[str, np.ndarray]  # "indices" count the images of all folds
    paths: list[str]
    validation: Mapping[str, Any]
    chosen_by: list[str]  # the flags through which these very images had a say in the weights

    def to_bytes(self) -> bytes:
        facts = {"format_version": FORMAT_VERSION, **vars(self), "outputs": None}
        arrays: dict[str, Any] = self.outputs | {_FACTS: np.frombuffer(json.dumps(facts).encode(), np.uint8)}
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        return buffer.getvalue()

    @classmethod
    def read(cls, run: Path) -> "HeldOut":
        try:
            with np.load(run / HELD_OUT, allow_pickle=False) as file:
                outputs = dict(file)
            facts = json.loads(outputs.pop(_FACTS).tobytes())
            require_version(facts["format_version"], FORMAT_VERSION, run / HELD_OUT)
            return cls(outputs, facts["paths"], validation=facts["validation"], chosen_by=facts["chosen_by"])
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"Cannot read {run / HELD_OUT}: {brief(error)}. --resume auto writes it anew.") from error


class FoldsFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def plan(self) -> dict[str, Any]:
        """Its "folds", their "settings", "recipe" and "data", and digests of what was "written". Empty at first."""
        if not is_folds_folder(self.path):
            return {}
        plan = read_json(self.path / FOLDS)
        require_version(plan["format_version"], FORMAT_VERSION, self.path / FOLDS)
        return plan

    def update_plan(self, **entries: Any) -> None:
        """The caller holds the lock."""
        write_json(self.path / FOLDS, self.plan | {"format_version": FORMAT_VERSION, **entries})

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """The jobs of an array take turns."""
        with writing(self.path, "Make room, then continue with --resume auto."), locked(self.path / _LOCK):
            yield

    def run(self, fold: int) -> Path:
        return self.path / f"fold-{int(fold)}"

    def runs(self) -> dict[int, Path]:
        return {fold: self.run(fold) for fold in self.plan["folds"]}

    def unfinished(self) -> list[int]:
        return [fold for fold, run in self.runs().items() if not (run / HELD_OUT).is_file()]

    @functools.cached_property
    def scores(self) -> dict[str, Any]:
        """Empty until every fold has finished."""
        if self.unfinished() or not (self.path / FOLD_SCORES).is_file():
            return {}
        scores = read_json(self.path / FOLD_SCORES)
        require_version(scores.get("format_version"), FORMAT_VERSION, self.path / FOLD_SCORES)
        return scores

    def spare(self, name: str) -> None:
        """Before one of the results is replaced. If that is not as it was written, a copy stays."""
        file = self.path / name
        if os.path.isfile(file) and (found := digest(file)) != self.plan.get("written", {}).get(name):
            kept = file.with_name(f"{name}.superseded-{found[:8]}")
            write_bytes(kept, file.read_bytes())
            log.warning(f"{file} is not as Lockstep wrote it. It is kept as {kept.name}.")

    def note_written(self, name: str) -> None:
        self.update_plan(written=self.plan.get("written", {}) | {name: digest(self.path / name)})

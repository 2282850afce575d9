"""The folder of a cross-validation or a sweep: several runs, what they share, and their pooled results."""

import contextlib
import fcntl
import functools
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from lockstep.formats.migrations import upgrade_plan
from lockstep.formats.ownership import CHECKPOINTS, FOLD_SCORES, FOLDS, HELD_OUT, digest, is_folds_folder
from lockstep.support.console import log
from lockstep.support.errors import DataError, UsageError, brief
from lockstep.support.files import hold_lock, read_json, require_version, write_bytes, write_json, writing

FORMAT_VERSION = 1
_JOBS = ".folds.jobs"  # each running job holds a shared lock on it
_SHARED_CHOICES = ("holdout", "holdout_seed", "holdout_parts", "hflip", "crop_mode", "eval_metric")
_FACTS = "facts"


@dataclass(frozen=True)
class HeldOut:
    """What a run's served weights gave for its validation images."""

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


class RunsFolder:
    """Several jobs may work in it at once. Its plan holds what they must agree on."""

    members: ClassVar[str]  # what its runs are called
    plan_file: ClassVar[str]
    lock_file: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def has_plan(self) -> bool:
        return (self.path / self.plan_file).exists()

    @property
    def plan(self) -> dict[str, Any]:
        """The runs' "settings", "data" and "choices", and digests of what was "written". Empty at first."""
        if not self.has_plan:
            return {}
        file = self.path / self.plan_file
        plan = read_json(file)
        if not isinstance(plan, dict) or "format_version" not in plan:
            raise UsageError(f"{file} is not a file that Lockstep wrote. Give a new folder as --output.")
        require_version(plan["format_version"], FORMAT_VERSION, file)
        return upgrade_plan(plan)

    def update_plan(self, **entries: Any) -> None:
        """The caller holds the lock."""
        write_json(self.path / self.plan_file, self.plan | {"format_version": FORMAT_VERSION, **entries})

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """The jobs take turns."""
        with writing(self.path, "Make room, then continue with --resume auto."), hold_lock(self.path / self.lock_file):
            yield

    @property
    def choices(self) -> dict[str, Any]:
        """Those that the first run made from the data, for the later ones."""
        return self.plan.get("choices", {})

    def require_same_data(self, fingerprint: str) -> None:
        if self.plan.get("data") not in (None, fingerprint):
            raise DataError(
                f"The data set (--data) has changed since the other {self.members} in {self.path} began: its files or "
                "labels differ, or other images are validated on. Restore it, or give another --output."
            )

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Around the writing of one of the results. If that is not as it was written, a copy stays."""
        file = self.path / name
        if os.path.isfile(file) and (found := digest(file)) != self.plan.get("written", {}).get(name):
            kept = file.with_name(f"{name}.superseded-{found[:8]}")
            write_bytes(kept, file.read_bytes())
            log.warning(f"{file} may have been edited. It is kept as {kept.name}.")
        yield file
        self.update_plan(written=self.plan.get("written", {}) | {name: digest(file)})


def select_shared_choices(choices: Mapping[str, Any]) -> dict[str, Any]:
    """Of a task's, those that come from looking at the images or their labels."""
    return {name: choices[name] for name in _SHARED_CHOICES if choices.get(name) is not None}


class FoldsFolder(RunsFolder):
    """Its plan also has the "folds", their "recipe", and what each fold was "trained_with"."""

    members = "folds"
    plan_file = FOLDS
    lock_file = ".folds.lock"
    _presence: IO[str] | None = None

    @property
    def has_plan(self) -> bool:
        return is_folds_folder(self.path)

    @property
    def has_checkpoints(self) -> bool:
        return any(self.path.glob(f"fold-*/{CHECKPOINTS}/step-*"))

    def join(self) -> bool:
        """Whether another job is at work here. From now until `leave`, this one is. The caller holds the lock."""
        self._presence = self._presence or open(self.path / _JOBS, "a+")  # noqa: SIM115 - closing it ends the lock
        try:
            fcntl.lockf(self._presence, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_alone = True
        except (BlockingIOError, PermissionError):
            is_alone = False
        fcntl.lockf(self._presence, fcntl.LOCK_SH)
        return not is_alone

    def leave(self) -> None:
        if self._presence:
            self._presence.close()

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

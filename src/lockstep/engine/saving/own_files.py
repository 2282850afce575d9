"""Replaces, deletes and sets aside the files of a run folder. Each is first looked up in the run's record."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from lockstep.console import log
from lockstep.engine.saving import checkpoints
from lockstep.files import aside, atomic_folder, discard, publish_folder, recover_folders
from lockstep.ownership import (
    CHECKPOINTS,
    CONFIG,
    FINDINGS,
    HELD_OUT,
    IDENTITY,
    LAYERS,
    METRICS,
    MODEL_FOLDERS,
    RECORD,
    REPORT,
    TOP,
    Record,
    digest,
)

UPLOAD_SCRATCH = "upload"
_WRITTEN_WHOLE = (IDENTITY, CONFIG, METRICS, FINDINGS, HELD_OUT, REPORT, LAYERS, RECORD)
_UNFINISHED_FILE = re.compile(rf"\.({'|'.join(map(re.escape, _WRITTEN_WHOLE))})\.\d+\.partial")
_UNFINISHED_CHECKPOINT = re.compile(r"\.(step-\d{8,}|step-adopted)\.(partial|old|removed)")


def superseded_names(name: str) -> Iterator[str]:
    return (f"{name}.superseded{number or ''}" for number in itertools.count())


def _superseded(path: Path) -> Path:
    paths = map(path.with_name, superseded_names(path.name))
    return next(free for free in paths if not os.path.lexists(free))


def _removed(path: Path) -> Path:
    """Where a folder lies while it is deleted, so that a crash leaves no half of one under the real name."""
    return path.with_name(f".{path.name}.removed")


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _keep_beside(found: Path, place: Path) -> None:
    kept = found.rename(_superseded(place))
    log.warning(f"{place} is not as this run wrote it, and the run needs its name. It is kept as {kept.name}.")


class OwnFiles:
    """A `folder` is a path from the run folder, as in the record."""

    def __init__(self, root: Path, record: Record) -> None:
        self._root = root
        self.record = record

    def _give_back(self, entry: Path, folder: str) -> None:
        """Returns somebody's file to where they put it."""
        place = self._root / folder / entry.name
        place.parent.mkdir(exist_ok=True)
        if os.path.lexists(place):
            _keep_beside(entry, place)
        else:
            entry.rename(place)

    def _empty(self, folder: str, displaced: Path) -> None:
        """`displaced` has been moved from `folder`. The run's files in it are deleted, and all others go back."""
        if not _is_plain_folder(displaced):
            _keep_beside(displaced, self._root / folder)
            return
        for entry in list(displaced.iterdir()):
            if self.record.vouches_for(folder, entry):
                entry.unlink()
            else:
                self._give_back(entry, folder)
        displaced.rmdir()

    def publish(self, partial: Path, final: Path) -> None:
        """Puts a filled folder in the place of a model folder or a checkpoint."""
        folder = final.relative_to(self._root).as_posix()
        empty = functools.partial(self._empty, folder)
        if folder in MODEL_FOLDERS:
            digests = {file.name: digest(file) for file in partial.iterdir()}
            self.record.claim_contents(folder, digests)
            publish_folder(partial, final, empty)
            self.record.settle(folder, digests)
            return
        names = [file.name for file in partial.iterdir()]
        is_taken = any(os.path.lexists(final / name) and not self.record.has(folder, name) for name in names)
        if is_taken:  # claiming the names would claim these files too
            _keep_beside(final, final)
        self.record.claim(folder, names)
        publish_folder(partial, final, empty)

    def replacing(self, final: Path) -> contextlib.AbstractContextManager[Path]:
        """Yields an empty folder to fill, which is published if the block succeeds."""
        return atomic_folder(final, self.publish)

    def remove(self, folder: str) -> None:
        path = self._root / folder
        if _is_plain_folder(path) and self.record.names(folder):
            self._empty(folder, path.rename(_removed(path)))
        self.record.release(folder, self.record.names(folder))

    def set_aside(self, folder: str, names: list[str]) -> Path:
        """Renames the folder, and then returns to it all that is not among `names`."""
        path = self._root / folder
        kept = path.rename(_superseded(path))
        if _is_plain_folder(kept):
            for entry in list(kept.iterdir()):
                if entry.name not in names:
                    self._give_back(entry, folder)
        self.record.release(folder, self.record.names(folder))
        return kept

    def set_file_aside(self, name: str) -> Path:
        return (self._root / name).rename(_superseded(self._root / name))

    def may_write(self, name: str) -> bool:
        return self.record.has(TOP, name) or not os.path.lexists(self._root / name)

    def take(self, *names: str) -> None:
        """Call it before writing these files of the run folder itself."""
        for name in names:
            if not self.may_write(name):
                _keep_beside(self._root / name, self._root / name)
        self.record.claim(TOP, names)

    def remove_file(self, name: str) -> None:
        if self.record.has(TOP, name):
            (self._root / name).unlink(missing_ok=True)
            self.record.release(TOP, [name])

    def has_checkpoint(self, checkpoint: Path) -> bool:
        return self.record.has(f"{CHECKPOINTS}/{checkpoint.name}", checkpoints.MANIFEST)

    def _recover_folder(self, folder: str) -> None:
        path = self._root / folder
        recover_folders(path.parent, [path.name], functools.partial(self._empty, folder))
        if os.path.lexists(_removed(path)):
            self._empty(folder, _removed(path))

    def recover(self) -> None:
        """Finishes or undoes what a crash cut short. The caller holds the lock."""
        for folder in MODEL_FOLDERS:
            self._recover_folder(folder)
        for path in self._root.glob(".*.partial"):
            if _UNFINISHED_FILE.fullmatch(path.name) and path.is_file():
                path.unlink()
        matches = (_UNFINISHED_CHECKPOINT.fullmatch(path.name) for path in (self._root / CHECKPOINTS).glob(".step-*"))
        for name in {match[1] for match in matches if match}:
            self._recover_folder(f"{CHECKPOINTS}/{name}")
        discard(aside(self._root / UPLOAD_SCRATCH))

    def release_missing(self) -> None:
        """What the user has deleted is no longer the run's, so a file that they put in its place is safe."""
        for folder in self.record.folders():
            missing = [name for name in self.record.names(folder) if not os.path.lexists(self._root / folder / name)]
            if missing:
                self.record.release(folder, missing)

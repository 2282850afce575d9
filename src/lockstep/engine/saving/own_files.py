"""Replaces, deletes and sets aside the files of a run folder and of its mirror, as their records allow."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lockstep.formats import checkpoints
from lockstep.formats.delivery import is_report
from lockstep.formats.migrations import claims_by_name
from lockstep.formats.ownership import (
    CHECKPOINTS,
    FINDINGS,
    HELD_OUT,
    IDENTITY,
    LAYERS,
    METRICS,
    MODEL_FOLDERS,
    NEEDED_NAMES,
    RECORD,
    REPORT,
    RUN_CONFIG,
    TENSORBOARD,
    TOP,
    Record,
    digest,
    parse_claims,
    parse_identity,
)
from lockstep.storage import remote
from lockstep.support.console import log
from lockstep.support.files import aside, atomic_folder, discard, publish_folder, recover_folders, write_bytes

UPLOAD_SCRATCH = "upload"
_WRITTEN_WHOLE = (IDENTITY, RUN_CONFIG, METRICS, FINDINGS, HELD_OUT, REPORT, LAYERS, RECORD)
_UNFINISHED_FILE = re.compile(rf"\.({'|'.join(map(re.escape, _WRITTEN_WHOLE))})\.\d+\.partial")
_UNFINISHED_CHECKPOINT = re.compile(r"\.(step-\d{8,}|step-adopted)\.(partial|old|removed)")

Listing = dict[str, dict[str, Any]]  # fsspec's details of each file, by its path from the folder that was listed


def superseded_names(name: str) -> Iterator[str]:
    return (f"{name}.superseded{number or ''}" for number in itertools.count())


def _name_superseded(path: Path) -> Path:
    paths = map(path.with_name, superseded_names(path.name))
    return next(free for free in paths if not os.path.lexists(free))


def _name_for_removal(path: Path) -> Path:
    """Where a folder lies while it is deleted, so that a crash leaves no half of one under the real name."""
    return path.with_name(f".{path.name}.removed")


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _keep_beside(found: Path, place: Path) -> None:
    kept = found.rename(_name_superseded(place))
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
            self._empty(folder, path.rename(_name_for_removal(path)))
        self.record.release(folder, self.record.names(folder))

    def set_aside(self, folder: str, names: list[str]) -> Path:
        """Renames the folder, and then returns to it all that is not among `names`."""
        path = self._root / folder
        kept = path.rename(_name_superseded(path))
        if _is_plain_folder(kept):
            for entry in list(kept.iterdir()):
                if entry.name not in names:
                    self._give_back(entry, folder)
        self.record.release(folder, self.record.names(folder))
        return kept

    def set_file_aside(self, name: str) -> Path:
        return (self._root / name).rename(_name_superseded(self._root / name))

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
        if os.path.lexists(_name_for_removal(path)):
            self._empty(folder, _name_for_removal(path))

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


def join_path(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


class RemoteFiles:
    """A `folder` or a `path` starts at the mirror's root."""

    def __init__(self, url: str, endpoint_url: str | None) -> None:
        from fsspec.implementations.local import LocalFileSystem

        self.url = url
        self.filesystem, self._root = remote.open_url(url, endpoint_url)
        is_local = isinstance(self.filesystem, LocalFileSystem)
        self.local_root = Path(os.path.realpath(self._root or "/")) if is_local else None

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}"

    def read(self, path: str) -> bytes | None:
        try:
            return self.filesystem.cat_file(self._full(path))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None

    def list_files(self, folder: str) -> Listing:
        return remote.list_files(self.filesystem, self._full(folder))

    def top_names(self) -> set[str]:
        """Of files and folders. Nothing below is listed, since the root may be a whole bucket."""
        try:
            paths = self.filesystem.ls(self._root, detail=False)
        except FileNotFoundError:
            return set()
        return {path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self._root}

    def run_id(self) -> str | None:
        return parse_identity(self.read(IDENTITY)).get("id")

    def in_the_way(self) -> list[str]:
        """For a mirror that holds no run: what it has under the names that a run needs."""
        if self.local_root and self.local_root.is_file():
            return [self.local_root.name]
        names = self.top_names() & set(NEEDED_NAMES)
        if self.read(IDENTITY) == b"":  # an upload that was cut short
            names.discard(IDENTITY)
        return sorted(names)

    def _write(self, path: str, content: bytes) -> None:
        if self.local_root is None:
            self.filesystem.pipe_file(self._full(path), content)
            return
        # An object store's writes are whole by themselves.
        (self.local_root / path).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(self.local_root / path, content)

    @functools.cached_property
    def record(self) -> Record:
        run_id = self.run_id()
        claims = parse_claims(self.read(RECORD), f"{self.url}/{RECORD}") if run_id else {TOP: {IDENTITY: []}}
        if claims is None:
            folders = (*MODEL_FOLDERS, CHECKPOINTS, TENSORBOARD)
            paths = [f"{folder}/{path}" for folder in folders for path in self.list_files(folder)]
            claims = claims_by_name([*self.top_names(), *paths], self.read, run_id)
            if is_report(self.read(REPORT) or b""):
                claims[TOP][REPORT] = []
        return Record(claims, functools.partial(self._write, RECORD))

    def take(self, folder: str, names: list[str]) -> list[str]:
        """Call it before sending these files. Returns those that are somebody else's, and then claims none."""
        if new := {name for name in names if not self.record.has(folder, name)}:
            there = self.list_files(folder).keys() if folder else self.top_names()
            if taken := sorted(new & there):
                return taken
        self.record.claim(folder, names)
        return []

    def send(self, folder: str, name: str, source: Path | bytes) -> None:
        assert self.record.has(folder, name)
        if isinstance(source, bytes):
            self._write(join_path(folder, name), source)
            return
        if self.local_root:  # or the copy would go through a link, into a file that is not the mirror's
            self.delete(folder, name)
        self.filesystem.put_file(str(source), self._full(join_path(folder, name)))

    def delete(self, folder: str, name: str) -> None:
        if self.record.has(folder, name):
            with contextlib.suppress(FileNotFoundError):
                self.filesystem.rm_file(self._full(join_path(folder, name)))

    def remove(self, folder: str, seal: str) -> None:
        """`seal` goes first, so that what is left never looks whole."""
        names = self.record.names(folder)
        for name in sorted(names, key=lambda name: name != seal):
            self.delete(folder, name)
        self.record.release(folder, names)

    def _copy(self, source: str, target: str) -> None:
        try:
            self.filesystem.cp_file(self._full(source), self._full(target))
        except NotImplementedError:
            self._write(target, self.filesystem.cat_file(self._full(source)))

    def set_aside(self, folder: str, seal: str) -> str:
        """Moves the run's files in `folder`, and returns where to."""
        kept = next(name for name in superseded_names(folder) if not self.list_files(name))
        names = self.list_files(folder).keys() & self.record.names(folder)
        for name in sorted(names, key=lambda name: name == seal):
            self._copy(f"{folder}/{name}", f"{kept}/{name}")
        self.remove(folder, seal)
        return kept

    def copy_aside(self, name: str) -> None:
        there = self.top_names()
        if name in there:
            self._copy(name, next(kept for kept in superseded_names(name) if kept not in there))

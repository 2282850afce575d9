"""Reads, writes, deletes and sets aside the files of a mirror. Each is first looked up in the mirror's own record."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

from lockstep.engine.saving.adoption import claims_by_name
from lockstep.engine.saving.own_files import superseded_names
from lockstep.files import write_bytes
from lockstep.ownership import (
    CHECKPOINTS,
    IDENTITY,
    MODEL_FOLDERS,
    NEEDED_NAMES,
    RECORD,
    REPORT,
    TENSORBOARD,
    TOP,
    Record,
    parse_claims,
    parse_identity,
)
from lockstep.recognition import is_report
from lockstep.storage import remote

Listing = dict[str, dict[str, Any]]  # fsspec's details of each file, by its path from the folder that was listed


def joined(folder: str, name: str) -> str:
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
            self._write(joined(folder, name), source)
            return
        if self.local_root:  # or the copy would go through a link, into a file that is not the mirror's
            self.delete(folder, name)
        self.filesystem.put_file(str(source), self._full(joined(folder, name)))

    def delete(self, folder: str, name: str) -> None:
        if self.record.has(folder, name):
            with contextlib.suppress(FileNotFoundError):
                self.filesystem.rm_file(self._full(joined(folder, name)))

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

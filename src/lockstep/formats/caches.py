"""The entries of the cache folder: which there are, which are in use, and their removal."""

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from lockstep.support.console import log
from lockstep.support.files import atomic_file, cache_folder, cache_root, discard, writing

Arrays = dict[str, np.ndarray]

_USES = ".uses"  # has a file for each entry, which its users lock, and whose time is that of the last use
# By kind, the names that Lockstep gives. Nothing else is touched, since --cache-dir may be a folder of the user's.
_NAMES = {
    "images": r"[0-9a-f]{16}\.cache",
    "features": r"[0-9a-f]{32}\.safetensors",
    "groups": r"[0-9a-f]{32}\.safetensors",
    "staged": r"[0-9a-f]{16}",
    "arrow": r"[0-9a-f]{16}",
    "detections": r"[0-9a-f]{16,64}",
    "shards": r"copies|indices",
}
# Other libraries fill these, under names that their own caches have too. They are ours only if we made them.
_DOWNLOADS = ("huggingface", "torchvision")
_OWN_MARK = ".made-by-lockstep"

_held: dict[Path, IO[str]] = {}  # until the process ends


def _use_file(root: Path, entry: Path) -> Path:
    (root / _USES).mkdir(exist_ok=True)
    return root / _USES / "-".join(entry.relative_to(root).parts)


def _hold(root: Path, entry: Path) -> None:
    """A shared lock, which waits for a removal that is under way."""
    with contextlib.suppress(OSError):  # a cache that cannot be written to cannot be cleared either
        use = _use_file(root, entry).absolute()
        if use not in _held or not use.exists():
            _held[use] = open(use, "a")  # noqa: SIM115 - closing it would end the lock
            fcntl.flock(_held[use], fcntl.LOCK_SH)
        use.touch()


def cache_entry(chosen: str | None, kind: str, name: str) -> Path:
    """A path in the cache, which no other process removes while this one lives."""
    entry = cache_folder(chosen, kind) / name
    _hold(cache_root(chosen), entry)
    return entry


def arrays_entry(chosen: str | None, kind: str, key: str) -> Path:
    """Such an entry, for the arrays that `key` describes in full."""
    return cache_entry(chosen, kind, f"{xxhash.xxh3_128_hexdigest(key.encode())}.safetensors")


def _digest(arrays: Arrays) -> bytes:
    digest = xxhash.xxh3_64()
    for name in sorted(arrays):
        digest.update(ascii((name, arrays[name].shape)).encode() + arrays[name].tobytes())
    return digest.hexdigest().encode()


def read_arrays(path: Path) -> Arrays | None:
    if not path.exists():
        return None
    with contextlib.suppress(SafetensorError, OSError, KeyError):
        arrays = load_file(path)
        if arrays.pop("digest").tobytes() == _digest(arrays):
            return arrays
    log.warning(f"The cache {path} is damaged, and is rebuilt.")
    return None


def write_arrays(path: Path, arrays: Arrays) -> None:
    contiguous = {name: np.ascontiguousarray(values) for name, values in arrays.items()}
    with writing(path, "Give --cache-dir a folder with more room, or --cache off."), atomic_file(path) as partial:
        save_file(contiguous | {"digest": np.frombuffer(_digest(arrays), np.uint8)}, partial)


def load_or_compute_arrays(chosen: str | None, kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    path = arrays_entry(chosen, kind, key)
    if (arrays := read_arrays(path)) is None:
        arrays = compute()
        write_arrays(path, arrays)
    return arrays


def cache_subfolder(chosen: str | None, kind: str, name: str) -> Path:
    """Such an entry, made as a folder."""
    folder = cache_entry(chosen, kind, name)
    folder.mkdir(exist_ok=True)
    return folder


def download_folder(chosen: str | None, kind: str) -> Path:
    """Likewise, for another library to fill."""
    root = cache_root(chosen)
    cache_folder(chosen, _USES)
    _hold(root, root / kind)
    is_new = not (root / kind).exists()
    folder = cache_folder(chosen, kind)
    if is_new:
        (folder / _OWN_MARK).touch()
    return folder


@dataclass(frozen=True)
class Entry:
    root: Path
    path: Path
    bytes: int
    last_used: float  # as `time.time` gives it

    @classmethod
    def at(cls, root: Path, path: Path) -> "Entry":
        files = [Path(parent, name) for parent, _, names in os.walk(path) for name in names] or [path]
        size = 0
        for file in files:
            with contextlib.suppress(FileNotFoundError):  # a running job may remove its own
                size += file.lstat().st_size
        use = _use_file(root, path)
        was_recorded = use.exists() and use.stat().st_mtime > 0
        return cls(root, path, bytes=size, last_used=(use if was_recorded else path).stat().st_mtime)

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[bool]:
        """False if a job is using it."""
        use = _use_file(self.root, self.path)
        is_new = not use.exists()
        with open(use, "a") as file:
            if is_new:
                os.utime(use, (0, 0))  # looking at it is no use of it
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield False
            else:
                yield True

    @property
    def is_in_use(self) -> bool:
        with self._claimed() as is_free:
            return not is_free

    def remove(self) -> bool:
        """Unless it is in use."""
        with self._claimed() as is_free:
            if is_free:
                discard(self.path)
            return is_free


def entries(chosen: str | None) -> list[Entry]:
    """The least recently used come first."""
    root = cache_root(chosen)
    paths = [root / kind for kind in _DOWNLOADS if (root / kind / _OWN_MARK).exists()]
    for kind, name in _NAMES.items():
        paths += [path for path in (root / kind).glob("*") if re.fullmatch(name, path.name)]
    return sorted((Entry.at(root, path) for path in paths), key=lambda entry: entry.last_used)

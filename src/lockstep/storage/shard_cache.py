"""Reads parts of local and remote shards, and keeps this node's copies of remote ones within a budget."""

import contextlib
import io
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import xxhash
from filelock import FileLock, Timeout

from lockstep.storage.remote import describe, lacks_credentials, open_url, with_retries
from lockstep.storage.staging import change_mark
from lockstep.support.errors import LockstepError, RunError
from lockstep.support.files import is_url
from lockstep.support.machine import parallel_map

_filesystems: dict[tuple[int, "Place"], Any] = {}  # by process, since a forked one cannot use its parent's

_MOST_PARALLEL_COPIES = 8
_COPIED_AT_ONCE_BYTES = 16 << 20


@dataclass(frozen=True)
class Place:
    url: str  # any on that file system
    endpoint_url: str | None = None
    anonymous: bool = False

    @classmethod
    def of(cls, location: str, endpoint_url: str | None) -> tuple["Place", str]:
        """And the location's path in it."""
        if not is_url(location) or location.startswith("file://"):
            return cls("file:///"), os.path.abspath(location.removeprefix("file://"))
        filesystem, path = open_url(location, endpoint_url)
        try:
            with_retries(lambda: filesystem.info(path))
        except FileNotFoundError:
            pass  # as a pattern is
        except Exception as error:
            if not lacks_credentials(error):
                raise
            return cls(location, endpoint_url, anonymous=True), path
        return cls(location, endpoint_url), path

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file://")

    @property
    def filesystem(self) -> Any:
        key = (os.getpid(), self)
        if key not in _filesystems:
            _filesystems[key], _ = open_url(self.url, self.endpoint_url, anonymous=self.anonymous)
        return _filesystems[key]

    def details(self, path: str) -> dict[str, Any] | None:
        """None if there is nothing at `path`."""
        try:
            return with_retries(lambda: self.filesystem.info(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def children(self, folder: str) -> dict[str, dict[str, Any]]:
        """Their details by name, without the hidden ones."""
        listed = with_retries(lambda: self.filesystem.ls(folder, detail=True))
        named = {info["name"].rstrip("/").rpartition("/")[2]: info for info in listed if info["name"] != f"{folder}/"}
        return {name: self._follow_link(named[name]) for name in sorted(named) if not name.startswith(".")}

    def _follow_link(self, info: dict[str, Any]) -> dict[str, Any]:
        is_link = self.is_local and info.get("islink") and os.path.exists(info["name"])
        return info | {"type": "directory" if os.path.isdir(info["name"]) else "file"} if is_link else info

    def file(self, info: dict[str, Any]) -> "PlacedFile":
        size = os.path.getsize(info["name"]) if self.is_local else info["size"]
        return PlacedFile(self, info["name"], size=size, version=str(change_mark(self.filesystem, info)))


@dataclass(frozen=True)
class PlacedFile:
    place: Place
    path: str
    size: int
    version: str

    @property
    def name(self) -> str:
        """For messages."""
        return (
            self.path if self.place.is_local or is_url(self.path) else f"{self.place.url.split(':')[0]}://{self.path}"
        )

    @property
    def key(self) -> str:
        """Changes when the file does."""
        return xxhash.xxh3_128_hexdigest(ascii((self.name, self.place.endpoint_url, self.size, self.version)).encode())


@contextlib.contextmanager
def _never_skipped(shard: PlacedFile) -> Iterator[None]:
    """An OSError would be taken for an unreadable image."""
    try:
        yield
    except LockstepError:
        raise
    except Exception as error:
        raise RunError(
            f"Cannot fetch {shard.name}, after several tries: {describe(error)}. Check the network, the credentials "
            "and the room in --cache-dir, and run the command again. Training continues with --resume auto."
        ) from None


def fetch_ranges(shard: PlacedFile, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """Each is a start and an end. A file system that can fetches them side by side."""
    found: dict[int, bytes] = {}

    def attempt() -> None:
        lacking = [number for number in range(len(ranges)) if number not in found]
        starts, ends = zip(*(ranges[number] for number in lacking), strict=True)
        pieces = shard.place.filesystem.cat_ranges([shard.path] * len(lacking), list(starts), list(ends))
        failure = None
        for number, piece, start, end in zip(lacking, pieces, starts, ends, strict=True):
            if isinstance(piece, Exception):
                failure = piece
            elif len(piece) != end - start:
                failure = OSError(f"{len(piece):,} of {end - start:,} bytes arrived")
            else:
                found[number] = piece
        if failure:
            raise failure

    with _never_skipped(shard):
        with_retries(attempt)
    return [found[number] for number in range(len(ranges))]


@dataclass(frozen=True)
class ShardCache:
    """Every process of a node shares the folder. A copy may go at any time: its reader then fetches what it needs."""

    folder: Path
    budget_bytes: int

    def path(self, shard: PlacedFile) -> Path:
        return self.folder / f"{shard.key}.tar"

    def parallel_copies(self, shards: Sequence[PlacedFile]) -> int:
        largest = max(shard.size for shard in shards)
        return max(min(_MOST_PARALLEL_COPIES, self.budget_bytes // max(largest, 1)), 1)

    def _is_abandoned(self, partial: Path) -> bool:
        try:
            with FileLock(partial.with_suffix(".lock"), blocking=False):
                return True
        except Timeout:
            return False

    def _reserve(self, shard: PlacedFile, partial: Path, spared: Collection[Path]) -> bool:
        """Makes room, oldest first, and claims it with a file of the full size. False if there is too little."""
        with FileLock(self.folder / ".lock"):
            for other in self.folder.glob("*.partial"):
                if other == partial or self._is_abandoned(other):
                    other.unlink(missing_ok=True)
            held = {path: path.stat() for path in self.folder.iterdir() if path.suffix in (".tar", ".partial")}
            excess = sum(status.st_size for status in held.values()) + shard.size - self.budget_bytes
            spare = [path for path in held if path.suffix == ".tar" and path not in spared]
            if excess > sum(held[path].st_size for path in spare):
                return False
            for path in sorted(spare, key=lambda path: held[path].st_mtime_ns):
                if excess > 0:
                    path.unlink()
                    excess -= held[path].st_size
            with open(partial, "wb") as file:
                file.truncate(shard.size)
        return True

    def _copy(self, shard: PlacedFile, spared: Collection[Path]) -> None:
        path = self.path(shard)
        partial = path.with_suffix(".partial")
        with _never_skipped(shard), FileLock(path.with_suffix(".lock")):
            with contextlib.suppress(FileNotFoundError):
                return os.utime(path)
            if not self._reserve(shard, partial, spared):
                return None
            with open(partial, "r+b") as file:
                # In pieces, so that a dropped connection costs one piece.
                for start in range(0, shard.size, _COPIED_AT_ONCE_BYTES):
                    file.writelines(fetch_ranges(shard, [(start, min(start + _COPIED_AT_ONCE_BYTES, shard.size))]))
                os.fsync(file.fileno())
            with FileLock(self.folder / ".lock"):
                partial.replace(path)
        return None

    def copy(self, shards: Sequence[PlacedFile], *, sparing: Sequence[PlacedFile] = ()) -> None:
        """As many as there is room for."""
        spared = set(map(self.path, (*shards, *sparing)))
        for _ in parallel_map(lambda shard: self._copy(shard, spared), shards, self.parallel_copies(shards)):
            pass

    def copy_in_background(self, shards: Sequence[PlacedFile], *, sparing: Sequence[PlacedFile]) -> None:
        spared = set(map(self.path, (*shards, *sparing)))

        def copy_each() -> None:
            with contextlib.suppress(LockstepError):  # whoever needs the shard tries again, and says what is wrong
                for shard in shards:
                    self._copy(shard, spared)

        threading.Thread(target=copy_each, daemon=True).start()  # unlike a pool's, it does not hold up the exit

    def opened(self, shard: PlacedFile) -> IO[bytes]:
        """For reading it all once."""
        self.copy([shard])
        try:
            return open(self.path(shard), "rb")
        except FileNotFoundError:
            return _RemoteReader.buffered(shard)


class _RemoteReader(io.RawIOBase):
    """A shard that the budget has no room for."""

    def __init__(self, shard: PlacedFile) -> None:
        self._shard = shard
        self._position = 0

    @classmethod
    def buffered(cls, shard: PlacedFile) -> IO[bytes]:
        return io.BufferedReader(cls(shard), _COPIED_AT_ONCE_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._shard.size - self._position)
        if count:
            (buffer[:count],) = fetch_ranges(self._shard, [(self._position, self._position + count)])
        self._position += count
        return count

"""Images that are read from shards by offset."""

import itertools
import os
import posixpath
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from lockstep.data.samples import Shards, Store
from lockstep.errors import RunError
from lockstep.storage.places import PlacedFile
from lockstep.storage.shard_cache import ShardCache, fetch_ranges

_RECENT_BYTES = 64 << 20
_LARGEST_GAP_BYTES = 8192  # between two images that one request fetches; headers and labels lie there

# Images that were fetched by themselves, by their hash.
_recent: OrderedDict[int, bytes] = OrderedDict()
_recent_lock = threading.Lock()


def _remember(found: dict[int, bytes]) -> None:
    with _recent_lock:
        _recent.update(found)
        held = sum(map(len, _recent.values()))
        while held > _RECENT_BYTES:
            held -= len(_recent.popitem(last=False)[1])


class ShardStore(Store, Shards):
    root = "/"

    def __init__(self, location: str, files: Sequence[PlacedFile], cache: ShardCache | None) -> None:
        self.location = location
        self.shards = self
        self._files = files
        self._cache = cache
        self._local_paths = [str(cache.path(file)) if cache else file.path for file in files]
        # Each row's member, folder and path with zeros between them, end to end, as a FileStore has its paths.
        self._text = bytearray()
        self._ends = array("q", [0])
        self._places = array("Q")  # four a row: the shard, the offset, the size and the hash

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, shard: int, member: str, place: Sequence[int], *, folder: str, path: str) -> None:
        """`path` is the image's in the source that was packed, from its `folder`. Both are empty if it is unknown."""
        self._text += f"{member}\0{folder}\0{path}".encode("utf-8", "surrogatepass")
        self._ends.append(len(self._text))
        self._places.extend((shard, *place))

    def _columns(self, rows: np.ndarray) -> np.ndarray:
        return np.frombuffer(self._places, np.uint64).reshape(-1, 4)[rows].T

    def _texts(self, row: int) -> list[str]:
        return self._text[self._ends[row] : self._ends[row + 1]].decode("utf-8", "surrogatepass").split("\0", 2)

    def where(self, row: int) -> str:
        return f"{self._files[self._places[4 * row]].name}/{self._texts(row)[0]}"

    def name(self, row: int) -> str:
        _, folder, path = self._texts(row)
        return posixpath.join(folder, path) if path else self.where(row)

    def paths(self, rows: np.ndarray) -> Iterator[str]:
        return (self._texts(row)[2] or self.where(row) for row in rows.tolist())

    def origin(self, row: int) -> tuple[str, str]:
        """The folder and the path that it keeps if it is packed again."""
        member, folder, path = self._texts(row)
        return folder, path or member

    def content(self, row: int) -> bytes:
        return self._places[4 * row + 2 : 4 * row + 4].tobytes()  # the size and the hash stand for it

    def content_hashes(self, rows: np.ndarray) -> np.ndarray:
        _, _, sizes, hashes = self._columns(rows)
        return hashes * (sizes > 0)

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        # The first covers every image's bytes, which leaves no edit for the second to see.
        return xxhash.xxh3_128_hexdigest(self.content_hashes(rows).tobytes()), ""

    def _from_disk(self, shard: int, offset: int, size: int) -> bytes | None:
        try:
            descriptor = os.open(self._local_paths[shard], os.O_RDONLY)
            try:
                return os.pread(descriptor, size, offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            if self._cache:
                return None
            raise RunError(f"Cannot read the shard {self._files[shard].name}: {error.strerror}. Restore it.") from None

    def read(self, row: int) -> bytes:
        shard, offset, size, expected = self._places[4 * row : 4 * row + 4]
        content = self._from_disk(shard, offset, size) if size else b""
        if content is not None and xxhash.xxh3_64_intdigest(content) == expected:
            return content
        if self._cache:
            if (recent := _recent.get(expected)) is not None:
                return recent
            (content,) = fetch_ranges(self._files[shard], [(offset, offset + size)])
            if xxhash.xxh3_64_intdigest(content) == expected:
                _remember({expected: content})
                return content
        raise RunError(f"{self.where(row)} has changed since its shard was indexed. Run the command again.")

    def read_ahead(self, rows: np.ndarray) -> None:
        if self._cache is None:
            return
        wanted = sorted({tuple(place) for place in self._columns(rows).T.tolist() if place[2]})
        for shard, places in itertools.groupby(wanted, key=lambda place: place[0]):
            lacking = [place[1:] for place in places if place[3] not in _recent]
            if lacking and not os.path.exists(self._local_paths[shard]):
                self._fetch_together(self._files[shard], lacking)

    def _fetch_together(self, file: PlacedFile, places: list[tuple[int, ...]]) -> None:
        """`places` has an offset, a size and a hash for each image, in order."""
        runs: list[list[tuple[int, ...]]] = []
        end = -_LARGEST_GAP_BYTES
        for offset, size, _ in places:
            # A gap that is large beside the image would be most of what is fetched.
            if offset - end >= min(_LARGEST_GAP_BYTES, 2 * size + 2048) or not runs:
                runs.append([])
            runs[-1].append((offset, size))
            end = offset + size
        pieces = fetch_ranges(file, [(run[0][0], sum(run[-1])) for run in runs])
        images = [
            bytes(memoryview(piece)[offset - run[0][0] :][:size])
            for run, piece in zip(runs, pieces, strict=True)
            for offset, size in run
        ]
        _remember({xxhash.xxh3_64_intdigest(image): image for image in images})

    def of_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._columns(rows)[0].astype(np.int64)

    @property
    def most_at_once(self) -> int | None:
        if self._cache is None or sum(file.size for file in self._files) <= self._cache.budget_bytes:
            return None
        return self._cache.budget_bytes // max(file.size for file in self._files)

    def copy(self, numbers: Sequence[int], *, sparing: Sequence[int], waits: bool) -> None:
        if self._cache is None:
            return
        copy = self._cache.copy if waits else self._cache.copy_in_background
        copy([self._files[number] for number in numbers], sparing=[self._files[number] for number in sparing])

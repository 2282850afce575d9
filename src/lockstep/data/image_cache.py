"""A memory-mapped file of images, built once and shared by every worker and process of a node.

The file holds the images, then an index of (offset, length, height, width, remarks) rows, then a JSON footer,
then the footer's length and a hash of all that came before. An encoded image has a height and width of 0.
An unreadable one has a length of 0, and its fault is in the footer.
"""

import json
import mmap
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
import xxhash

from lockstep.data.augment.resize import shrink, shrunk_shape
from lockstep.data.decode import Picture, Unreadable, read_picture
from lockstep.data.intensity import IntensityRange
from lockstep.data.samples import Samples
from lockstep.formats.caches import cache_entry
from lockstep.support.console import Progress, log
from lockstep.support.files import atomic_file, hold_lock, writing
from lockstep.support.machine import parallel_map, usable_cores

FORMAT_VERSION = 2
BUDGET_BYTES = 8 << 30
JPEG_QUALITY = 90
_JPEG_BYTES_PER_PIXEL = 0.4
_SURVEYED_IMAGES = 128
_SURVEYED_STREAMED_IMAGES = 32
_HASHED_AT_ONCE_BYTES = 4 << 20
_INDEX_TYPE = np.dtype("<i8")
_INDEX_COLUMNS = 5
_TAIL = struct.Struct("<QQ")  # the footer's length, and the hash

Prepare = Callable[[Picture], bytes | np.ndarray]


class Block(NamedTuple):
    """A cache's images as one array."""

    images: np.ndarray
    rows: np.ndarray  # each sample's row in `images`, or -1 if it is unreadable


class ImageCache:
    def __init__(self, path: Path) -> None:
        self.path = path
        with open(path, "rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        footer_bytes, self._hash = _TAIL.unpack(self._map[-_TAIL.size :])
        footer_start = len(self._map) - _TAIL.size - footer_bytes
        self.footer = json.loads(self._map[footer_start : -_TAIL.size])
        count = self.footer["count"]
        cells = count * _INDEX_COLUMNS
        index_start = footer_start - cells * _INDEX_TYPE.itemsize
        index = np.frombuffer(self._map, _INDEX_TYPE, count=cells, offset=index_start)
        self._index = index.reshape(count, _INDEX_COLUMNS)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageCache, (self.path,)  # workers that are spawned, not forked, map the file again

    def is_whole(self) -> bool:
        # Read through the file and not the map, which would count it all as this process's memory.
        digest = xxhash.xxh3_64()
        bytes_left = len(self._map) - _TAIL.size
        with open(self.path, "rb", buffering=0) as file:
            while bytes_left and (piece := file.read(min(bytes_left, _HASHED_AT_ONCE_BYTES))):
                digest.update(piece)
                bytes_left -= len(piece)
        return digest.intdigest() == self._hash

    @property
    def remarks(self) -> np.ndarray:
        """The decoder's, on each image."""
        return self._index[:, -1]

    def read(self, index: int) -> bytes | np.ndarray:
        offset, length, height, width, _ = self._index[index].tolist()
        if not length:
            raise Unreadable(self.footer["faults"][str(index)])
        if not height:
            return self._map[offset : offset + length]
        return np.ndarray((height, width, length // (height * width)), np.uint8, buffer=self._map, offset=offset)

    def as_block(self) -> Block | None:
        """None unless the images are raw and of one shape. They must be RGB."""
        offsets, lengths, heights, widths, _ = self._index.T
        readable = lengths > 0
        if not readable.any():
            return None
        are_raw = heights[readable].all()
        shapes_differ = np.ptp(heights[readable]) or np.ptp(widths[readable])
        if not are_raw or shapes_differ:
            return None
        # Images of one length lie end to end from the start of the file, so an offset gives a row.
        images = np.ndarray((readable.sum(), heights.max(), widths.max(), 3), np.uint8, buffer=self._map)
        return Block(images, rows=np.where(readable, offsets // lengths.max(), -1))


class CachePart(ImageCache):
    """Some of a cache's images, so that every fold can use one cache."""

    def __init__(self, path: Path, indices: np.ndarray) -> None:
        super().__init__(path)
        self._indices = indices

    def __reduce__(self) -> tuple[Any, ...]:
        return CachePart, (self.path, self._indices)

    @classmethod
    def of(cls, cache: ImageCache, whole: Samples, part: Samples) -> ImageCache:
        """`cache` is that of `whole`."""
        if part is whole:
            return cache
        return cls(cache.path, whole.places_of(part))

    @property
    def remarks(self) -> np.ndarray:
        return super().remarks[self._indices]

    def read(self, index: int) -> bytes | np.ndarray:
        return super().read(int(self._indices[index]))

    def as_block(self) -> Block | None:
        block = super().as_block()
        return None if block is None else Block(block.images, block.rows[self._indices])


def _build(path: Path, samples: Samples, prepare: Prepare, *, intensity: IntensityRange | None, title: str) -> None:
    index = np.zeros((len(samples), _INDEX_COLUMNS), _INDEX_TYPE)

    def entry(row: int) -> bytes | np.ndarray | Unreadable:
        try:
            picture = read_picture(samples.read, row, intensity=intensity)
            index[row, -1] = picture.remarks
            return prepare(picture)
        except Unreadable as fault:
            return fault

    faults = {}
    digest = xxhash.xxh3_64()
    with atomic_file(path) as partial, open(partial, "wb") as file, Progress(title, len(samples)) as progress:

        def write(data: bytes) -> None:
            file.write(data)
            digest.update(data)

        for row, result in enumerate(parallel_map(entry, range(len(samples)), usable_cores(), chunk=16)):
            if isinstance(result, Unreadable):
                faults[row] = str(result)
            elif isinstance(result, bytes):
                index[row, :-1] = (file.tell(), len(result), 0, 0)
                write(result)
            else:
                index[row, :-1] = (file.tell(), result.nbytes, *result.shape[:2])
                write(result.tobytes())
            progress.advance()
        padding = bytes(-file.tell() % _INDEX_TYPE.itemsize)  # aligns the index, which is read in place
        write(padding + index.tobytes())
        footer = {"format_version": FORMAT_VERSION, "stamp": samples.stamp, "count": len(samples), "faults": faults}
        encoded_footer = json.dumps(footer).encode()
        write(encoded_footer)
        file.write(_TAIL.pack(len(encoded_footer), digest.intdigest()))


def _open_current(path: Path, samples: Samples) -> ImageCache | None:
    if not path.exists():
        return None
    try:
        cache = ImageCache(path)
        if cache.is_whole():
            if (cache.footer["format_version"], cache.footer["stamp"]) == (FORMAT_VERSION, samples.stamp):
                return cache
            log.info(f"{samples.store.location} has changed, so its cache is rebuilt.")
            return None
    except (ValueError, KeyError, TypeError, OverflowError, struct.error):
        pass  # the tail or the footer is not one
    log.warning(f"The cache {path} is damaged, and is rebuilt.")
    return None


def open_cache(
    samples: Samples, prepare: Prepare, recipe: str, cache_dir: str | None, intensity: IntensityRange | None = None
) -> ImageCache:
    """The images of `samples` after `prepare`, which `recipe` describes. A stale cache is replaced in place."""
    store = samples.store
    identity = (
        ascii((store.location, os.path.realpath(store.root), recipe, intensity)).encode() + samples.rows.tobytes()
    )
    path = cache_entry(cache_dir, "images", f"{xxhash.xxh3_64_hexdigest(identity)}.cache")
    with (
        writing(path, "Give --cache-dir a folder with more room, or --cache off."),
        hold_lock(path.with_suffix(".lock")),
    ):
        if cache := _open_current(path, samples):
            return cache
        for leftover in path.parent.glob(f".{path.name}.*.partial"):
            leftover.unlink()
        _build(path, samples, prepare, intensity=intensity, title=f"Caching {samples.store.location}")
        return ImageCache(path)


def training_cache(
    samples: Samples, kind: str, short_side: int, cache_dir: str | None, intensity: IntensityRange | None = None
) -> ImageCache:
    def prepare(picture: Picture) -> bytes | np.ndarray:
        pixels = shrink(picture, short_side)
        if kind == "raw":
            return pixels
        if isinstance(picture.source, bytes) and pixels.shape[1] == picture.width:
            return picture.source  # encoding it again would only lose detail
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY, colorsubsampling="420")

    return open_cache(samples, prepare, recipe=f"{kind} {short_side}", cache_dir=cache_dir, intensity=intensity)


@dataclass
class Survey:
    """The (width, height) of evenly spaced images, which the `auto` choices are made from."""

    sizes: np.ndarray
    count: int
    remarks: int = 0  # each that any of them has

    @classmethod
    def of(cls, samples: Samples, intensity: IntensityRange | None = None) -> "Survey":
        remarks = 0
        sizes = []
        faults = []
        surveyed = samples.spread(_SURVEYED_STREAMED_IMAGES if samples.store.is_streamed else _SURVEYED_IMAGES)
        samples.read_ahead(surveyed)
        for index in surveyed:
            try:
                picture = read_picture(samples.read, index, intensity=intensity)
                remarks |= picture.remarks
                sizes.append((picture.width, picture.height))
            except Unreadable as fault:
                faults.append(f"{samples.name(index)}: {fault}")
        if not sizes:
            raise Unreadable(faults[0])
        return cls(np.array(sizes), len(samples), remarks)

    @property
    def short_side(self) -> int:
        return int(np.median(self.sizes.min(axis=1)))

    def best_cache(self, short_side: int, planes: int = 3) -> str:
        shrunk_areas = [np.prod(shrunk_shape(width, height, short_side)) for width, height in self.sizes]
        cached_pixels = self.count * np.mean(shrunk_areas)
        if planes * cached_pixels <= BUDGET_BYTES:
            return "raw"
        # JPEGs must still be decoded, so a cache of them pays only if they are much smaller than the originals.
        original_pixels = self.count * self.sizes.prod(axis=1).mean()
        halves_the_work = 2 * cached_pixels <= original_pixels
        if halves_the_work and cached_pixels * _JPEG_BYTES_PER_PIXEL <= BUDGET_BYTES:
            return "jpeg"
        return "off"

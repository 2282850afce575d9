"""A memory-mapped file of images, built once and shared by every worker and process of a node.

The file holds the images, then an index of (offset, length, height, width) rows, then a JSON footer,
then the footer's length and a hash of all that came before.
"""

import json
import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import xxhash

from lockstep.console import Progress, log
from lockstep.data.augment.resize import shrink, shrunk_shape
from lockstep.data.decode import Picture, Unreadable, read_picture
from lockstep.data.samples import Samples
from lockstep.files import atomic_file, cache_folder, locked, writing
from lockstep.machine import parallel_map, usable_cores

FORMAT_VERSION = 1
BUDGET_BYTES = 8 << 30
JPEG_QUALITY = 90
_JPEG_BYTES_PER_PIXEL = 0.4
_SURVEYED = 128
_TAIL = struct.Struct("<QQ")

Prepare = Callable[[Picture], bytes | np.ndarray]


class ImageCache:
    def __init__(self, path: Path) -> None:
        self.path = path
        with open(path, "rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        footer_bytes, self._hash = _TAIL.unpack(self._map[-_TAIL.size :])
        footer_start = len(self._map) - _TAIL.size - footer_bytes
        self.footer = json.loads(self._map[footer_start : -_TAIL.size])
        count = self.footer["count"]
        self._index = np.frombuffer(self._map, "<i8", count * 4, footer_start - count * 32).reshape(count, 4)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageCache, (self.path,)  # workers that are spawned, not forked, map the file again

    def is_whole(self) -> bool:
        # Read through the file and not the map, which would count it all as this process's memory.
        digest, left = xxhash.xxh3_64(), len(self._map) - _TAIL.size
        with open(self.path, "rb", buffering=0) as file:
            while left and (block := file.read(min(left, 1 << 22))):
                digest.update(block)
                left -= len(block)
        return digest.intdigest() == self._hash

    def read(self, index: int) -> bytes | np.ndarray:
        offset, length, height, width = self._index[index].tolist()
        if not length:
            raise Unreadable(self.footer["faults"][str(index)])
        if not height:
            return self._map[offset : offset + length]
        return np.ndarray((height, width, 3), np.uint8, self._map, offset)

    def as_block(self) -> tuple[np.ndarray, np.ndarray] | None:
        """If the images are raw and of one shape: all of them as one array, and each one's row in it, or -1."""
        offsets, lengths, heights, widths = self._index.T
        good = lengths > 0
        if not good.any() or not heights[good].all() or np.ptp(heights[good]) or np.ptp(widths[good]):
            return None
        block = np.ndarray((good.sum(), heights.max(), widths.max(), 3), np.uint8, self._map)
        return block, np.where(good, offsets // lengths.max(), -1)


def _build(path: Path, samples: Samples, prepare: Prepare, title: str) -> None:
    def entry(index: int) -> bytes | np.ndarray | Unreadable:
        try:
            return prepare(read_picture(samples.read, index))
        except Unreadable as fault:
            return fault

    index, faults, digest = np.zeros((len(samples), 4), "<i8"), {}, xxhash.xxh3_64()
    with atomic_file(path) as partial, open(partial, "wb") as file, Progress(title, len(samples)) as progress:

        def write(data: bytes) -> None:
            file.write(data)
            digest.update(data)

        for i, result in enumerate(parallel_map(entry, range(len(samples)), usable_cores(), chunk=16)):
            if isinstance(result, Unreadable):
                faults[i] = str(result)
            else:
                data, shape = (result, (0, 0)) if isinstance(result, bytes) else (result.tobytes(), result.shape[:2])
                index[i] = (file.tell(), len(data), *shape)
                write(data)
            progress.advance()
        write(bytes(-file.tell() % 8) + index.tobytes())
        footer = {"format_version": FORMAT_VERSION, "stamp": samples.stamp, "count": len(samples), "faults": faults}
        write(encoded := json.dumps(footer).encode())
        file.write(_TAIL.pack(len(encoded), digest.intdigest()))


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
        pass
    log.warning(f"The cache {path} is damaged, and is rebuilt.")
    return None


def open_cache(samples: Samples, prepare: Prepare, recipe: str, cache_dir: str | None) -> ImageCache:
    """The images of `samples` after `prepare`, which `recipe` describes. A stale cache is replaced in place."""
    identity = ascii((samples.store.location, recipe)).encode() + samples.rows.tobytes()
    path = cache_folder(cache_dir, "images") / f"{xxhash.xxh3_64_hexdigest(identity)}.cache"
    with writing(path, "Give --cache-dir a folder with more room, or --cache off."), locked(path.with_suffix(".lock")):
        if cache := _open_current(path, samples):
            return cache
        for leftover in path.parent.glob(f".{path.name}.*.partial"):
            leftover.unlink()
        _build(path, samples, prepare, f"Caching {samples.store.location}")
        return ImageCache(path)


def training_cache(samples: Samples, kind: str, short_side: int, cache_dir: str | None) -> ImageCache:
    def prepare(picture: Picture) -> bytes | np.ndarray:
        pixels = shrink(picture, short_side)
        if kind == "raw":
            return pixels
        if isinstance(picture.source, bytes) and pixels.shape[1] == picture.width:
            return picture.source  # encoding it again would only lose detail
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY, colorsubsampling="420")

    return open_cache(samples, prepare, f"{kind} {short_side}", cache_dir)


@dataclass
class Survey:
    """The (width, height) of evenly spaced images, which the `auto` choices are made from."""

    sizes: np.ndarray
    count: int

    @classmethod
    def of(cls, samples: Samples) -> "Survey":
        sizes, faults = [], []
        for index in samples.spread(_SURVEYED):
            try:
                picture = read_picture(samples.read, index)
                sizes.append((picture.width, picture.height))
            except Unreadable as fault:
                faults.append(f"{samples.name(index)}: {fault}")
        if not sizes:
            raise Unreadable(faults[0])
        return cls(np.array(sizes), len(samples))

    @property
    def short_side(self) -> int:
        return int(np.median(self.sizes.min(axis=1)))

    def best_cache(self, short_side: int) -> str:
        pixels = self.count * np.mean([np.prod(shrunk_shape(w, h, short_side)) for w, h in self.sizes])
        if 3 * pixels <= BUDGET_BYTES:
            return "raw"
        halves_the_work = 2 * pixels <= self.count * self.sizes.prod(axis=1).mean()
        return "jpeg" if halves_the_work and pixels * _JPEG_BYTES_PER_PIXEL <= BUDGET_BYTES else "off"

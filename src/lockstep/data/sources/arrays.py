"""Whole sets as arrays: an .npz, or .npy or IDX files side by side, with images and labels for each split."""

import contextlib
import functools
import gzip
import json
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import xxhash

from lockstep.config.memory import require_memory
from lockstep.config.settings import SourceSettings
from lockstep.data.bands import encode_array, read_header
from lockstep.data.labels import LabelKind, LabelSource, words
from lockstep.data.samples import WHOLE, ArrayStore, Coded, Reading, Samples, Splits
from lockstep.data.sources.columns import LABEL_HEADERS, NO_COLUMN, find_column
from lockstep.data.sources.folders import entries, holds_images, names_masks
from lockstep.data.sources.masks import NO_SEGMENTATION
from lockstep.data.sources.split_names import is_training, split_word
from lockstep.data.sources.splits import label_samples
from lockstep.support.errors import UsageError, brief, some

MOST_BYTES = 64 << 30  # of one array in an .npz or an IDX file, which is read into memory
_MOST_FILES = 16  # of a folder. More are one image each
_IMAGE_HEADERS = ("images", "x", "image", "data", "imgs")
_IDX_NAME = re.compile(r"(.+)[-._]idx\d[-._][a-z]+(\.gz)?", re.IGNORECASE)  # as train-images-idx3-ubyte.gz
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class _Array(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]


class _Store(ArrayStore):
    """Of any type, and any number of bands."""

    def __init__(self, pixels: np.ndarray, location: str, *, picks_bands: bool) -> None:
        self.pixels = pixels
        self.location = location
        self._is_plain = pixels.dtype == np.uint8 and pixels.shape[3:] in ((), (3,)) and not picks_bands

    def read(self, row: int) -> bytes | np.ndarray:
        return np.ascontiguousarray(super().read(row)) if self._is_plain else encode_array(self.pixels[row])

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        digest = xxhash.xxh3_128(rows.tobytes())
        for row in rows.tolist():
            digest.update(self.pixels[row].tobytes())
        return digest.hexdigest(), ""


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError) as error:
        raise UsageError(f"Cannot read {path}: {brief(error)}. Save it again with NumPy, as plain numbers.") from None


def _require_room(size: int, what: str, remedy: str) -> None:
    if size > MOST_BYTES:
        raise UsageError(f"{what} has {size / 2**30:,.0f} GiB, and the limit is 64. {remedy}")
    require_memory(size, what, remedy)


def _load_member(path: Path, name: str, size: int) -> np.ndarray:
    remedy = "Unzip it, and give the folder of its .npy files, which are read as they are needed."
    _require_room(size, f"{name} in {path}", remedy)
    with _reading(path), zipfile.ZipFile(path) as archive, archive.open(name) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _list_members(path: Path) -> dict[str, _Array]:
    arrays = {}
    with _reading(path), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                shape, dtype = read_header(file)
            load = functools.partial(_load_member, path, name, math.prod(shape) * dtype.itemsize)
            arrays[name.removesuffix(".npy")] = _Array(shape, load)
    return arrays


def _map_file(path: Path) -> np.ndarray:
    with _reading(path):
        return np.load(path, mmap_mode="r", allow_pickle=False)


@contextlib.contextmanager
def _open_idx(path: Path) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype]]:
    """The file at its first value, its shape and its type."""
    opener: Callable[..., IO[bytes]] = gzip.open if path.suffix.lower() == ".gz" else open  # type: ignore[assignment]
    try:
        with opener(path, "rb") as file:
            zeros, code, sides = struct.unpack(">HBB", file.read(4))
            if zeros or code not in _IDX_TYPES:
                raise ValueError("it does not begin as an IDX file does")
            yield file, struct.unpack(f">{sides}I", file.read(4 * sides)), np.dtype(_IDX_TYPES[code])
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"Cannot read {path}: {brief(error)}. Download it again.") from None


def _load_idx(path: Path) -> np.ndarray:
    with _open_idx(path) as (file, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        _require_room(size, str(path), "Save it as a .npy file, which is read as it is needed.")
        if len(content := file.read(size)) < size:
            raise ValueError(f"it ends after {len(content):,} of its {size:,} bytes")
        return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def _list_idx(path: Path) -> dict[str, _Array]:
    """Empty for another kind of file. MNIST and its kin call their test split t10k."""
    if not (match := _IDX_NAME.fullmatch(path.name)) or not path.is_file():
        return {}
    with _open_idx(path) as (_, shape, _):
        return {match[1].replace("t10k", "test"): _Array(shape, functools.partial(_load_idx, path))}


def _list_files(folder: Path) -> dict[str, _Array]:
    listed = entries(str(folder))
    files = [Path(entry.path) for entry in listed if entry.name.lower().endswith(".npy")]
    arrays: dict[str, _Array] = {}
    for entry in listed:
        if _IDX_NAME.fullmatch(entry.name):
            arrays |= _list_idx(Path(entry.path))
    for path in files if len(files) <= _MOST_FILES else ():
        with contextlib.suppress(ValueError, EOFError), open(path, "rb") as file:
            arrays[path.stem] = _Array(read_header(file)[0], functools.partial(_map_file, path))
    return arrays


def _list_labels(arrays: Mapping[str, _Array], images: str) -> list[str]:
    """The arrays that may label these images."""
    fitting = [name for name, array in arrays.items() if array.shape[:1] == arrays[images].shape[:1]]
    return [name for name in fitting if len(arrays[name].shape) <= 2 and split_word(name) == split_word(images)]


def holds_arrays(path: Path) -> bool:
    """Of many images. Three sides may also be one image's, so those need labels or a split's name."""
    if path.is_dir():
        arrays = _list_files(path)
        has_set = any(len(array.shape) in (3, 4) and _list_labels(arrays, name) for name, array in arrays.items())
        return has_set and not holds_images(str(path))
    if path.suffix.lower() == ".npy":
        return len(_map_file(path).shape) == 4 or split_word(path.stem) is not None
    if path.suffix.lower() != ".npz":
        return bool(_list_idx(path))
    arrays = _list_members(path)
    return len(arrays) != 1 or any(len(array.shape) == 4 for array in arrays.values())


def _choose(names: list[str], wanted: str | None, usual: tuple[str, ...], flag: str, path: Path) -> str | None:
    """By a name without its split, so that one flag serves every split."""
    bare = ["_".join(word for word in words(name) if not split_word(word)) or name for name in names]
    place = find_column(names if wanted in names else bare, wanted, usual, range(len(names)), flag, path)
    return None if place is None else names[place]


def _spell_labels(labels: np.ndarray, kind: LabelKind) -> Coded:
    if labels.dtype.kind == "b":
        labels = labels.astype(np.uint8)
    elif labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="replace")
    rows = labels.reshape(len(labels), -1)
    if kind.holds == "class" and rows.shape[1] > 1 and np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all():
        rows = rows.argmax(1)[:, None]  # one-hot
    cells = ([None if cell != cell else cell for cell in row] for row in rows.tolist())
    return Coded.of(json.dumps(row) if len(row) > 1 else "" if row[0] is None else str(row[0]) for row in cells)


def _load_split(
    arrays: Mapping[str, _Array], images: str, *, path: Path, options: SourceSettings, kind: LabelKind
) -> Samples:
    store = _Store(arrays[images].load(), f"{path}[{images}]", picks_bands=bool(options.bands))
    possible = _list_labels(arrays, images)
    wanted = options.label_column if possible else NO_COLUMN
    hint = NO_SEGMENTATION if any(map(names_masks, arrays)) else f"Beside {images}, save an array of as many."
    reading = Reading(facts=(f"images in the array {images}",), hint=hint)
    if (labels := _choose(possible, wanted, LABEL_HEADERS, "--label-column", path)) is None:
        unlabelled = Samples.unlabelled(store, len(store.pixels))
        return Samples(store, unlabelled.rows, unlabelled.labels, [], reading=reading)
    reading = Reading(facts=(*reading.facts, f"labels in the array {labels}"))
    cells = _spell_labels(arrays[labels].load(), kind)
    return label_samples(store, cells, kind=kind, source=LabelSource(options=options), reading=reading)


def array_splits(path: Path, options: SourceSettings, kind: LabelKind) -> Splits:
    if path.suffix.lower() == ".npz":
        arrays = _list_members(path)
    elif path.is_dir():
        arrays = _list_files(path)
    else:  # its labels lie beside it
        arrays = {name: array for name, array in _list_files(path.parent).items() if len(array.shape) <= 2}
        arrays |= _list_idx(path) or {path.stem: _Array(_map_file(path).shape, functools.partial(_map_file, path))}
    by_split: dict[str, list[str]] = {}
    for name, array in arrays.items():
        if len(array.shape) in (3, 4) and array.shape[0]:
            word = split_word(name) if path.is_dir() or path.suffix.lower() == ".npz" else None
            by_split.setdefault("train" if word and is_training(word) else word or WHOLE, []).append(name)
    if not by_split:
        shapes = some([f"{name} {array.shape}" for name, array in arrays.items()])
        raise UsageError(f"{path} has no array of images, only: {shapes}. Give each image a height and a width.")
    chosen = {
        split: str(_choose(names, options.image_column, _IMAGE_HEADERS, "--image-column", path))
        for split, names in by_split.items()
    }
    load = functools.partial(_load_split, arrays, path=path, options=options, kind=kind)
    return {split: functools.partial(load, images) for split, images in chosen.items()}

"""Tells the masks of a segmentation set from its photos, by their content and by how their names pair up."""

import functools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.intensity import ANY_FILE
from lockstep.data.samples import FileStore, Samples, doubt
from lockstep.data.sources.folders import Exclusion, entries, is_image, names_masks
from lockstep.support.machine import parallel_map, usable_cores

NO_SEGMENTATION = "Segmentation is not supported: Lockstep learns labels for whole images."
_MOST_COLOURS = 24  # which cover nearly all of a mask
_LEAST_SHARE_COVERED = 0.97  # a JPEG blurs its edges
_PIXELS_A_SIDE = 128  # that are looked at
_PAIRS_TRIED = 12
_FEWEST_PAIRS = 3
_NAMESAKES_TRIED = 3
_NO_DIGITS = re.compile(r"\D+")
_WORD = re.compile(r"[^\W\d_]+")


class _Look(NamedTuple):
    size: tuple[int, int]
    colours: int
    is_flat: bool  # as a mask is


def _look_at(path: str) -> _Look | None:
    try:
        picture = read_picture(lambda _: Path(path).read_bytes(), 0, intensity=ANY_FILE)
        pixels = picture.pixels() if picture.values is None else picture.values
    except Unreadable:
        return None
    step = max(min(pixels.shape[:2]) // _PIXELS_A_SIDE, 1)
    chosen = np.atleast_3d(pixels[::step, ::step])[..., :4].astype(np.float64)
    _, counts = np.unique(chosen @ 257.0 ** np.arange(chosen.shape[2]), return_counts=True)
    is_flat = np.sort(counts)[-_MOST_COLOURS:].sum() >= _LEAST_SHARE_COVERED * counts.sum()
    return _Look((picture.width, picture.height), len(counts), bool(is_flat))


def _are_masks(looks: Sequence[_Look | None]) -> bool:
    """An empty mask has one colour, but a set of them has shapes."""
    return all(look and look.is_flat for look in looks) and any(look and look.colours > 1 for look in looks)


def are_masks(folder: str) -> bool:
    """By the content of a few of its images. Drawings look the same, so it takes a photo for each to be sure."""
    files = [entry.path for entry in entries(folder) if is_image(entry)]
    return _are_masks(list(map(_look_at, files[:: max(len(files) // 4, 1)])))


def _pairing_key(path: str) -> str:
    """What a mask's name shares with its photo's: the digits, or else the first word."""
    stem = path.rpartition("/")[2].rpartition(".")[0]
    return _NO_DIGITS.sub("", stem) or "".join(_WORD.findall(stem)[:1])


def _find_pairs(store: FileStore) -> list[tuple[str, str]]:
    """Of a mask and its photo, among a few of the images."""
    # An odd step reaches both where they take turns.
    tried = range(0, len(store), max(len(store) // _PAIRS_TRIED, 1) | 1)
    namesakes: dict[str, list[int]] = {_pairing_key(store.relative_path(row)): [] for row in tried}
    for row in range(len(store)):
        if (rows := namesakes.get(_pairing_key(store.relative_path(row)))) is not None:
            rows.append(row)
    look_at = functools.cache(lambda row: _look_at(store.name(row)))

    def find_pair(own: int) -> tuple[int, int] | None:
        others = [row for row in namesakes[_pairing_key(store.relative_path(own))] if row != own]
        for other in sorted(others, key=lambda row: abs(row - own))[:_NAMESAKES_TRIED]:
            first, second = look_at(own), look_at(other)
            if first and second and first.size == second.size and first.is_flat != second.is_flat:
                return (own, other) if first.is_flat else (other, own)
        return None

    pairs = list(dict.fromkeys(filter(None, parallel_map(find_pair, tried, usable_cores()))))
    if len(pairs) < _FEWEST_PAIRS or not _are_masks([look_at(mask) for mask, _ in pairs]):
        return []
    return [(store.relative_path(mask), store.relative_path(photo)) for mask, photo in pairs]


def _find_glob(pairs: Sequence[tuple[str, str]]) -> str | None:
    """One that covers the masks, and none of the photos."""
    *folders, name = pairs[0][0].split("/")
    stem, extension = os.path.splitext(name)
    endings = re.findall(r"[_. -][^\W\d_]+", stem)
    globs = [*reversed(folders), *(f"*{end}*" for end in endings), *(f"{word}*" for word in _WORD.findall(stem)[:1])]
    for glob in (*sorted(globs, key=lambda glob: not names_masks(glob)), f"*{extension}"):
        exclusion = Exclusion(glob, "")
        if all(exclusion.covers(mask) and not exclusion.covers(photo) for mask, photo in pairs):
            return glob
    return None


def doubt_masks(samples: Samples) -> None:
    """For the images of a folder."""
    store = samples.store
    assert isinstance(store, FileStore)
    if not (pairs := _find_pairs(store)) or not (glob := _find_glob(pairs)):
        return
    mask, photo = (os.path.join(store.root, path) for path in pairs[0])
    remedy = f"To train on the photos alone, give --exclude {shlex.quote(glob)}."
    if glob in samples.classes and len(samples.classes) == 2:
        remedy = "Put the photos in one folder a class, or list them with their labels in a table."
    doubt(
        f"{mask} looks like the mask of {photo}, and others pair up likewise. {NO_SEGMENTATION} {remedy} If they are "
        "no masks, give --layout classes."
    )

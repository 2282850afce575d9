"""Finds the images that show one picture or one scene. It needs no model, and its time follows the number of images.

An image is described by its colours and by its coarse layout. Both are whole numbers, so that their products are exact
and every machine finds the same neighbours.
"""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from lockstep.data.bands import as_rgb
from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.draws import Stream, bits
from lockstep.data.intensity import ANY_FILE, SIXTEEN_BITS, IntensityRange, Remark, typical_values
from lockstep.data.near_duplicates import (
    SIDE,
    UNIT,
    are_copies,
    chance_likeness,
    components,
    least_likeness,
    nearby,
    sketch,
)
from lockstep.data.range_finding import find_bands
from lockstep.data.samples import Samples
from lockstep.support.console import Progress
from lockstep.support.errors import UsageError
from lockstep.support.machine import parallel_map, usable_cores

NO_LINKS = dict.fromkeys(("copies", "shots", "bursts", "common_bursts"), np.zeros((0, 2), np.int64))

_LEAST_SIDE = 16  # smaller images are alike by chance
_TRIED_FOR_A_RANGE = 32
_COLOUR_LEVELS = 6
_LAYOUT_SIDE = 10
_LEAST_CONTRAST = 2.0  # in grey levels: a flatter layout is mostly noise
_NEIGHBOURS = 32
_TRIED_AS_COPIES = 2  # of those
# A distance as a share of that to the farthest neighbour, which says how crowded an image's surroundings are.
_SHARE_OF_A_COPY = 0.5
_SHARE_OF_A_SHOT = 0.2
_FARTHEST_LAYOUT_OF_A_COPY = 0.6
_FARTHEST_LAYOUT_OF_A_SHOT = 0.15
_ALWAYS_TRIED_LAYOUT = 0.01  # since a picture may have more copies than neighbours are kept
_CHANCE_PAIRS = 100
_MOST_LIKENESS_OF_UNLIKE_IMAGES = 0.4
# Two images of one label are linked if they are nearer in colour than this share of images are to another label.
_STRICT = 0.05
_LOOSE = 0.5
LEAST_SHARE_IN_BURSTS = 0.3  # by strict links. Sets with no bursts come to about 0.1
_LEAST_LAYOUT_RANK = 0.6  # of strict links among other pairs of one label; chance gives 0.5
_ALIKE_NUMBERS = 0.25  # in deviations


def small_pixels(samples: Samples, index: int, short_side: int, intensity: IntensityRange | None) -> np.ndarray:
    """Decoded quickly, at no less than `short_side`."""
    picture = read_picture(samples.read, index, intensity=intensity)
    return as_rgb(picture.pixels(picture.largest_reduction(min(picture.width, picture.height) / short_side)))


def _rough_range(samples: Samples) -> IntensityRange:
    """For deep images, since the run's own range is chosen only once the holdout is known."""
    values = []
    has_bands = False
    for index in samples.spread(_TRIED_FOR_A_RANGE):
        with contextlib.suppress(Unreadable):
            picture = read_picture(samples.read, index, intensity=ANY_FILE)
            has_bands |= bool(picture.remarks & Remark.BANDS)
            if picture.values is not None and not has_bands:
                values += typical_values(picture.values).tolist()
    with contextlib.suppress(UsageError):  # which the run's own choice of bands will meet, or avoid
        if has_bands and (bands := find_bands(samples.take(samples.spread(_TRIED_FOR_A_RANGE)))):
            return bands
    low, high = np.quantile(values or [0], (0.001, 0.999))
    return IntensityRange(float(low), float(high)) if low < high else SIXTEEN_BITS


def colour_shares(pixels: np.ndarray) -> np.ndarray:
    """The square roots of a histogram, which have the length 1."""
    counts = cv2.calcHist([pixels], [0, 1, 2], None, [_COLOUR_LEVELS] * 3, [0, 256] * 3).ravel()
    return np.sqrt(counts / counts.sum())


def reading_threads(samples: Samples) -> int:
    return usable_cores() if samples.store.can_be_cached else 1  # a caller's Dataset is read one item at a time


class _Pool:
    """Several sets, end to end."""

    def __init__(self, parts: Sequence[Samples], order: np.ndarray) -> None:
        self._intensity = _rough_range(parts[0].take(order[order < len(parts[0])]))
        self._parts = parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        self.threads = min(map(reading_threads, parts))

    def thumbnail(self, row: int) -> np.ndarray | None:
        part = bisect.bisect_right(self._starts, row) - 1
        try:
            pixels = small_pixels(self._parts[part], row - self._starts[part], SIDE, self._intensity)
        except Unreadable:
            return None
        if min(pixels.shape[:2]) < _LEAST_SIDE:
            return None
        is_enlarged = max(pixels.shape[:2]) < SIDE
        return cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC if is_enlarged else cv2.INTER_AREA)


@dataclass(frozen=True)
class _Looks:
    rows: np.ndarray  # in the pool, of the images that could be described
    colours: np.ndarray
    layouts: np.ndarray

    @classmethod
    def of(cls, pool: _Pool, rows: np.ndarray) -> "_Looks":
        colours = np.zeros((len(rows), _COLOUR_LEVELS**3), np.float32)
        layouts = np.zeros((len(rows), _LAYOUT_SIDE**2), np.float32)

        def describe(place: int) -> None:
            if (pixels := pool.thumbnail(int(rows[place]))) is not None:
                colours[place] = colour_shares(pixels)
                grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
                layouts[place] = cv2.resize(grey, (_LAYOUT_SIDE,) * 2, interpolation=cv2.INTER_AREA).ravel()

        with Progress("Looking for related images", len(rows)) as progress:
            for _ in parallel_map(describe, range(len(rows)), pool.threads, chunk=64):
                progress.advance()
        layouts -= layouts.mean(1, keepdims=True)
        layouts /= np.maximum(layouts.std(1, keepdims=True), _LEAST_CONTRAST) * _LAYOUT_SIDE
        seen = colours.any(1)
        return cls(rows[seen], np.rint(UNIT * colours[seen]), np.rint(UNIT * layouts[seen]))

    @property
    def mirrored_layouts(self) -> np.ndarray:
        return self.layouts.reshape(-1, _LAYOUT_SIDE, _LAYOUT_SIDE)[:, :, ::-1].reshape(self.layouts.shape)

    def colour_distances(self, pairs: np.ndarray) -> np.ndarray:
        return _distances(self.colours[pairs[:, 0]], self.colours[pairs[:, 1]])

    def layout_distances(self, pairs: np.ndarray) -> np.ndarray:
        """As they are, and with one mirrored."""
        first = self.layouts[pairs[:, 0]]
        return np.stack([_distances(first, each[pairs[:, 1]]) for each in (self.layouts, self.mirrored_layouts)])


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return 1 - np.einsum("ij,ij->i", first, second) / UNIT**2


def _pairs(neighbours: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Each pair once. `chosen` has an answer for each of the first neighbours."""
    owners, places = np.nonzero(chosen)
    return np.unique(np.sort(np.stack([owners, neighbours[owners, places]], axis=1), axis=1), axis=0)


def _room(distances: np.ndarray) -> np.ndarray:
    """How far each image's farthest neighbour is. In a small set, that would be another kind of image altogether."""
    return distances[:, [min(distances.shape[1] - 1, max(len(distances) // 8, 8))]]


def _chance_pairs(count: int) -> np.ndarray:
    pairs = (bits(0, 0, Stream.RELATED, positions=np.arange(_CHANCE_PAIRS), count=2) % np.uint64(count)).astype(int)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def _thumbnails(pool: _Pool, rows: np.ndarray) -> list[np.ndarray]:
    found = (pool.thumbnail(int(row)) for row in rows)
    return [np.zeros((SIDE, SIDE, 3), np.uint8) if pixels is None else pixels for pixels in found]


def _copies(pool: _Pool, looks: _Looks, pairs: np.ndarray, least: float) -> np.ndarray:
    """Those of `pairs` that are one picture."""
    may_be = looks.layout_distances(pairs).T <= _FARTHEST_LAYOUT_OF_A_COPY

    def is_copy(place: int) -> bool:
        first, second = _thumbnails(pool, looks.rows[pairs[place]])
        views = itertools.compress((second, cv2.flip(second, 1)), may_be[place])
        return any(are_copies(first, view, least) for view in views)

    tried = np.flatnonzero(may_be.any(1))
    verdicts = np.zeros(len(tried), bool)
    with Progress("Comparing similar images", len(tried), unit="pairs") as progress:
        for place, verdict in enumerate(parallel_map(is_copy, tried.tolist(), pool.threads, chunk=16)):
            verdicts[place] = verdict
            progress.advance()
    return pairs[tried[verdicts]]


def _comparable_labels(parts: Sequence[Samples]) -> np.ndarray:
    """Rows of numbers, or else a code for each class or each set of tags."""
    whole = functools.reduce(Samples.joined, parts)
    return whole.labels if whole.kind.holds == "numbers" else whole.kind.fine_strata(whole.labels)


def _are_alike(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if labels.ndim == 1:
        return labels[first] == labels[second]
    return ~(np.abs(labels[first] - labels[second]) > _ALIKE_NUMBERS * np.nanstd(labels, axis=0)).any(-1)


def _layout_rank(looks: _Looks, labels: np.ndarray, pairs: np.ndarray) -> float:
    """The share of chance pairs of one label that `pairs` surely beat in layout.

    Where a colour is the label, images match in colour alone. The shots of one scene match a little in layout too.
    """
    if not len(pairs):
        return 0.0
    keys = labels if labels.ndim == 1 else labels[:, 0]
    by_label = np.lexsort((bits(0, 1, Stream.RELATED, positions=np.arange(len(keys)))[:, 0], keys))
    partners = np.empty_like(by_label)
    partners[by_label] = np.roll(by_label, 1)
    chance = np.stack([pairs[:, 0], partners[pairs[:, 0]]], axis=1)
    own, by_chance = (looks.layout_distances(each)[0] for each in (pairs, chance))
    ranks = 1 - np.searchsorted(np.sort(by_chance), own, side="right") / len(own)  # flat images all tie
    return float(ranks.mean() - 2 * ranks.std() / np.sqrt(len(ranks)))


def _bursts(
    looks: _Looks, labels: np.ndarray, by_colour: tuple[np.ndarray, np.ndarray], copies: np.ndarray
) -> dict[str, np.ndarray]:
    """Loose links would join unrelated images of a set with few bursts, which so gets the strict ones alone."""
    neighbours, distances = by_colour
    are_alike = _are_alike(labels, np.arange(len(labels))[:, None], neighbours)
    to_another_label = np.where(are_alike, distances[:, -1:], distances).min(1)
    strict, loose = (are_alike & (distances < np.quantile(to_another_label, share)) for share in (_STRICT, _LOOSE))
    if _are_alike(labels, np.arange(len(labels)), np.zeros(1, int)).all():
        return {}
    if _layout_rank(looks, labels, _pairs(neighbours, strict)) < _LEAST_LAYOUT_RANK:
        return {}
    pictures = components(len(labels), copies)
    sure = strict & (pictures[:, None] != pictures[neighbours])
    are_common = sure.any(1).mean() >= LEAST_SHARE_IN_BURSTS
    pairs = _pairs(neighbours, loose if are_common else strict)
    ordered = pairs[np.argsort(looks.colour_distances(pairs), kind="stable")]
    return {"bursts": ordered, "common_bursts": _pairs(neighbours, sure & are_common)}


def _shots(
    looks: _Looks, by_colour: tuple[np.ndarray, np.ndarray], by_layout: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Pairs that stand out from their surroundings in layout and in colour, whatever their finest detail."""
    neighbours, distances = by_layout
    pairs = _pairs(neighbours, distances < np.minimum(_SHARE_OF_A_SHOT * _room(distances), _FARTHEST_LAYOUT_OF_A_SHOT))
    return pairs[looks.colour_distances(pairs) < _SHARE_OF_A_COPY * _room(by_colour[1])[pairs, 0].min(1)]


def find_links(parts: Sequence[Samples], order: np.ndarray) -> dict[str, np.ndarray]:
    """Pairs of rows of `parts`, taken end to end. `order` has the rows to look at, and breaks every tie.

    "copies" are surely one picture, or nearly the same shot, and "shots" may be, under any labels. "bursts" may show
    one scene, and the likeliest come first. "common_bursts" has the sure ones of those, in a set that is full of them.
    """
    pool = _Pool(parts, order)
    looks = _Looks.of(pool, order)
    found = dict(NO_LINKS)
    if len(looks.rows) < 3:
        return found
    by_colour = nearby(looks.colours, count=_NEIGHBOURS)
    by_layout = nearby(looks.layouts, looks.mirrored_layouts, count=_NEIGHBOURS)
    candidates = [
        _pairs(rows, (distances < np.maximum(_SHARE_OF_A_COPY * _room(distances), least))[:, :_TRIED_AS_COPIES])
        for (rows, distances), least in ((by_colour, 0), (by_layout, _ALWAYS_TRIED_LAYOUT))
    ]
    copies = _copies(pool, looks, np.unique(np.concatenate(candidates), axis=0), least_likeness(0))
    shots = _shots(looks, by_colour, by_layout)
    if len(copies) or len(shots):  # many sets have none, and are spared the measuring of chance
        drawn = looks.rows[_chance_pairs(len(looks.rows))]
        usual = chance_likeness(list(map(sketch, _thumbnails(pool, rows))) for rows in drawn)
        copies = _copies(pool, looks, copies, least_likeness(usual))
        # Where any two images look alike, as parts from one production line do, so may two shots of different things.
        is_sure = usual < _MOST_LIKENESS_OF_UNLIKE_IMAGES
        found |= {"copies": np.concatenate([copies, shots])} if is_sure else {"copies": copies, "shots": shots}
    found |= _bursts(looks, _comparable_labels(parts)[looks.rows], by_colour, copies)
    return {name: looks.rows[pairs] for name, pairs in found.items()}

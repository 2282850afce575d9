"""Nearest neighbours by cosine, in memory that is linear in the images, and the near-duplicates among them."""

import functools
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lockstep.data.draws import Stream, bits
from lockstep.support.console import Progress
from lockstep.support.machine import parallel_map, usable_cores

UNIT = 2000  # the length of a direction in whole numbers, whose products fp32 then holds exactly
_MOST_PAIRS_AT_ONCE = 1 << 23
_MOST_COMPARED_IN_FULL = 3000
_LARGEST_CELL = 800
_TREES = 4

SIDE = 64
_COARSE = (6, 6)
_ALIGNMENT = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3)
_LEAST_OVERLAP = 0.5
_SHRINKS = ((4, 2, 1), (2, 1))  # a coarse start reaches further, and is also more often led astray
_MOST_SHEAR = 0.02  # a copy is shifted and scaled, where another shot is also turned
_NOISE = 1.0  # in grey levels: fainter detail does not survive compression
_BLURS = (0.8, 2.0)  # the detail that is compared lies between these
# Where any two images look alike, as parts from one production line do, copies must match more closely.
_CHANCE_LIKENESS = (0.0, 0.6)
_LEAST_LIKENESS = (0.88, 0.98)
_MOST_LEVELS_APART = 12
_CHANCE_PAIRS = 500
_CHANCE_QUANTILE = 0.95


def directions(features: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Of length 1. Without centring, features that are never negative would all point much the same way."""
    centred = features.astype(np.float32) - centre
    return centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-12)


def nearest(queries: np.ndarray, known: np.ndarray | None = None, *, count: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """For each of the directions, the rows of the nearest `known` ones and their distances, from 0 to 2, in order.

    With none known, they are the other queries.
    """
    others = queries if known is None else known
    count = min(count, len(others) - (known is None))
    rows = np.zeros((len(queries), count), np.int64)
    distances = np.zeros((len(queries), count), np.float32)
    length = max(_MOST_PAIRS_AT_ONCE // len(others), 1)
    for start in range(0, len(queries) if count else 0, length):
        part = slice(start, start + length)
        block = 1 - queries[part] @ others.T
        if known is None:
            np.fill_diagonal(block[:, start:], np.inf)
        closest = np.argpartition(block, count - 1, axis=1)[:, :count]
        rows[part] = np.take_along_axis(closest, np.take_along_axis(block, closest, 1).argsort(axis=1), 1)
        distances[part] = np.take_along_axis(block, rows[part], 1)
    return rows, distances.clip(0)


def _cells(points: np.ndarray, tree: int) -> list[np.ndarray]:
    """Halves the rows again and again, each time across the line between two of them."""
    cells = [np.arange(len(points))]
    while len(cells[-1]) > _LARGEST_CELL:
        ends = bits(tree, len(cells), Stream.RELATED, positions=np.arange(len(cells)), count=2)
        halves = []
        for rows, drawn in zip(cells, ends, strict=True):
            first, second = points[rows[drawn % np.uint64(len(rows))]]
            ordered = rows[np.argsort(points[rows] @ (first - second), kind="stable")]
            halves += np.split(ordered, [len(rows) // 2])
        cells = halves
    return cells


def _highest(keys: np.ndarray, count: int) -> np.ndarray:
    return np.partition(keys, -count, axis=1)[:, -count:]


def nearby(points: np.ndarray, twins: np.ndarray | None = None, *, count: int) -> tuple[np.ndarray, np.ndarray]:
    """As `nearest`, for whole-number directions of the length `UNIT`, in a time that follows their number.

    A large set is searched only within the cells of a few random trees. That finds nearly all close pairs, and fewer of
    the others. A point is as near as its twin, such as its mirror image.
    """
    size = len(points)
    count = min(count, size - 1)
    # A key holds a product and a row. So ties fall the same way on every machine, and a repeat is easy to see.
    nothing = -2 * UNIT**2 * size
    best = np.full((size, count), nothing)
    cut = points if twins is None else np.rint((points + twins) / 2)
    trees = [[np.arange(size)]] if size <= _MOST_COMPARED_IN_FULL else (_cells(cut, tree) for tree in range(_TREES))
    for cells in trees:
        for rows in cells:
            own = points[rows]
            products = own @ own.T
            if twins is not None:
                np.maximum(products, own @ twins[rows].T, out=products)
            keys = products.astype(np.int64) * size + rows
            np.fill_diagonal(keys, nothing)
            merged = np.sort(np.concatenate([best[rows], _highest(keys, count)], axis=1), axis=1)
            merged[:, :-1][merged[:, 1:] == merged[:, :-1]] = nothing
            best[rows] = _highest(merged, count)
    products, rows = np.divmod(np.sort(best, axis=1)[:, ::-1], size)
    return rows, (1 - products / UNIT**2).clip(0)


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """A number for each of `count` rows, which the rows that `pairs` connect share."""
    links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return connected_components(links, directed=False)[1]


# Finds images that are one picture, resized, recompressed or slightly cropped. Features only propose pairs: two photos
# of one product are as near as two copies. So each pair is laid over one another.


def sketch(pixels: np.ndarray) -> np.ndarray:
    """What is kept of each image."""
    return cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (SIDE, SIDE), interpolation=cv2.INTER_AREA)


def _alignment(first: np.ndarray, second: np.ndarray, shrinks: tuple[int, ...]) -> np.ndarray | None:
    """The map from the places of the first to those of the second."""
    warp = np.eye(2, 3, dtype=np.float32)
    for shrink in shrinks:
        small = [cv2.resize(each, (SIDE // shrink,) * 2, interpolation=cv2.INTER_AREA) for each in (first, second)]
        units = np.array([1, 1, shrink], np.float32)
        try:
            _, found = cv2.findTransformECC(small[0], small[1], warp / units, cv2.MOTION_AFFINE, _ALIGNMENT, None, 3)
        except cv2.error:  # which is how it says that they have nothing in common
            return None
        warp = found * units
    return warp if max(abs(warp[0, 1]), abs(warp[1, 0])) <= _MOST_SHEAR else None


def _detail(image: np.ndarray) -> np.ndarray:
    """Of even strength, or the edges that all images of a set share would outweigh the marks that tell them apart."""
    fine, coarse = (cv2.GaussianBlur(image, (0, 0), blur) for blur in _BLURS)
    detail = fine - coarse
    return detail / np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), _BLURS[1]) + _NOISE**2)


def _laid(second: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The second where the first lies, and the places that both cover."""
    lay = functools.partial(cv2.warpAffine, M=warp, dsize=(SIDE, SIDE), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    covered = (lay(np.ones((SIDE, SIDE), np.float32)) > 0.99).astype(np.uint8)
    # Near an edge, the blurs see different things.
    return lay(second, borderMode=cv2.BORDER_REPLICATE), cv2.erode(covered, np.ones((7, 7)), borderValue=0) > 0


def _likeness(first: np.ndarray, second: np.ndarray, warp: np.ndarray | None) -> float:
    if warp is None:
        return 0.0
    laid, inside = _laid(second, warp)
    if inside.mean() < _LEAST_OVERLAP:
        return 0.0
    details = [_detail(each)[inside] for each in (first, laid)]
    lengths = np.linalg.norm(details[0]) * np.linalg.norm(details[1])
    return float(np.dot(*details) / lengths) if lengths else 0.0


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of two sketches' detail, where they overlap once aligned."""
    pair = (first.astype(np.float32), second.astype(np.float32))
    tries = zip((pair, pair[::-1]), _SHRINKS, strict=True)
    return max(_likeness(*each, _alignment(*each, shrinks)) for each, shrinks in tries)


def are_copies(first: np.ndarray, second: np.ndarray, least: float) -> bool:
    """Of two colour images of a sketch's size. One drawing in other colours is another picture."""
    for pair, shrinks in zip(((first, second), (second, first)), _SHRINKS, strict=True):
        fixed, moved = (sketch(each).astype(np.float32) for each in pair)
        warp = _alignment(fixed, moved, shrinks)
        if warp is not None and _likeness(fixed, moved, warp) >= least:
            laid, inside = _laid(pair[1], warp)
            apart = cv2.blur(pair[0].astype(np.float32) - laid, (5, 5))
            return bool(np.abs(apart[inside]).mean() <= _MOST_LEVELS_APART)
    return False


def chance_likeness(pairs: Iterable[Sequence[np.ndarray]]) -> float:
    """How alike a set's images often are, given pairs of sketches that were drawn at random."""
    return float(np.quantile([likeness(*pair) for pair in pairs] or [0], _CHANCE_QUANTILE))


def least_likeness(by_chance: float) -> float:
    """What copies must have."""
    return float(np.interp(by_chance, _CHANCE_LIKENESS, _LEAST_LIKENESS))


def near_duplicates(sketches: np.ndarray, neighbours: np.ndarray) -> list[np.ndarray]:
    """Groups of rows. `neighbours` has the rows to compare each with, beside those of the same light and shade."""
    count = len(neighbours)
    # Among images that look alike, features change more with the sharpness than from one image to the next.
    shades = np.stack([cv2.resize(each, _COARSE, interpolation=cv2.INTER_AREA).ravel() for each in sketches])
    similar, _ = nearest(directions(shades, shades.mean(0, dtype=np.float32)), count=neighbours.shape[1])
    neighbours = np.concatenate([neighbours, similar], axis=1)
    owners = np.repeat(np.arange(count), neighbours.shape[1])
    pairs = np.unique(np.sort(np.stack([owners, neighbours.ravel()], axis=1), axis=1), axis=0)
    drawn = np.random.default_rng(0).integers(count, size=(_CHANCE_PAIRS, 2))
    drawn = np.unique(drawn[drawn[:, 0] != drawn[:, 1]], axis=0)
    least = least_likeness(chance_likeness(sketches[pair] for pair in drawn))

    def is_copy(pair: np.ndarray) -> bool:
        return likeness(*sketches[pair]) >= least

    verdicts = np.zeros(len(pairs), bool)
    with Progress("Comparing similar images", len(pairs), unit="pairs") as progress:
        for place, verdict in enumerate(parallel_map(is_copy, pairs, usable_cores(), chunk=64)):
            verdicts[place] = verdict
            progress.advance()
    groups = components(count, pairs[verdicts])
    rows = np.flatnonzero(np.bincount(groups)[groups] > 1)
    rows = rows[np.argsort(groups[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1) if len(rows) else []

"""Nearest neighbours by the cosine of features, in memory that is linear in the images."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lockstep.data.draws import Stream, bits

UNIT = 2000  # the length of a direction in whole numbers, whose products fp32 then holds exactly
_MOST_PAIRS_AT_ONCE = 1 << 23
_MOST_COMPARED_IN_FULL = 3000
_LARGEST_CELL = 800
_TREES = 4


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

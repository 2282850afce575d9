"""Nearest neighbours by the cosine of features, in memory that is linear in the images."""

import numpy as np

_MOST_PAIRS_AT_ONCE = 1 << 23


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

"""Holds the labels of many-label images in memory that follows the tags given, and not images times labels."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

_MOST_DENSE_CELLS = 1 << 24


class TagRows:
    """Stands in for an int8 array of 0 and 1, with a row an image. NumPy makes it that array when it needs one."""

    ndim = 2

    def __init__(self, table: Any) -> None:
        self.table: Any = table.table if isinstance(table, TagRows) else sparse.csr_array(table, dtype=np.int8)
        self.shape: tuple[int, int] = self.table.shape

    @classmethod
    def of_pairs(cls, rows: np.ndarray, tags: np.ndarray, shape: tuple[int, int]) -> "TagRows":
        """A pair may be given twice."""
        return cls(sparse.csr_array((np.ones(len(rows), bool), (rows, tags)), shape=shape))

    @classmethod
    def of_lists(cls, lists: Sequence[Sequence[int]], width: int) -> "TagRows":
        rows = np.repeat(np.arange(len(lists)), [len(own) for own in lists])
        return cls.of_pairs(rows, np.fromiter(itertools.chain.from_iterable(lists), np.int64), (len(lists), width))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        """One row is an array."""
        if np.ndim(rows) == 0 and not isinstance(rows, slice):
            return self.table[[rows]].toarray()[0]
        return TagRows(self.table[np.arange(len(self))[rows] if isinstance(rows, slice) else rows])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.table.toarray().astype(dtype or np.int8, copy=False)

    def tolist(self) -> list[list[int]]:
        return self.table.toarray().tolist()

    def cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, the tag and the value of each that is not 0, row by row."""
        rows = np.repeat(np.arange(len(self)), np.diff(self.table.indptr))
        return rows, self.table.indices.astype(np.int64), self.table.data

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the tag of each 1."""
        rows, tags, values = self.cells()
        return rows[values > 0], tags[values > 0]

    def sum(self, axis: int) -> np.ndarray:
        """Of the ones."""
        return np.bincount(self.pairs()[1 - axis], minlength=self.shape[1 - axis])

    def any(self, axis: int) -> np.ndarray:
        return self.sum(axis) > 0


def join_rows(first: Any, second: Any) -> Any:
    """Of labels of any kind."""
    if isinstance(first, TagRows):
        return TagRows(sparse.vstack([first.table, TagRows(second).table]))
    return np.concatenate([first, second])


def dense_bytes(labels: Any) -> Iterator[bytes]:
    """Those of labels of any kind as one array, in pieces."""
    length = max(_MOST_DENSE_CELLS // max(int(np.prod(labels.shape[1:])), 1), 1)
    for start in range(0, len(labels), length):
        yield np.asarray(labels[start : start + length]).tobytes()

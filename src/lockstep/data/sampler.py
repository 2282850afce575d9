"""Which sample stands at each position of an epoch."""

import functools

import numpy as np

from lockstep.data.draws import Stream, permutation, uniform

GROUP = 4  # mixing stays within this many consecutive positions


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return permutation(size, seed, epoch, Stream.ORDER).astype(np.int32)


def samples_at(positions: np.ndarray, size: int, seed: int, epoch: int, repeats: int = 1) -> np.ndarray:
    """With repeats, whole groups are repeated (abcd abcd efgh efgh), so no image is mixed with itself."""
    return _order(size, seed, epoch)[positions // (GROUP * repeats) * GROUP + positions % GROUP]


def replacement(position: int, attempt: int, size: int, seed: int, epoch: int) -> int:
    """The sample that stands in for an unreadable one."""
    return int(uniform(seed, epoch, Stream.REPLACE, np.array([position]), attempt + 1)[0, attempt] * size)

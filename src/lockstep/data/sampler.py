"""Which sample stands at each position of an epoch."""

import functools

import numpy as np

from lockstep.data.draws import Stream, permutation, uniform

GROUP = 4  # mixing stays within this many consecutive positions


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return permutation(size, seed, epoch, stream=Stream.ORDER).astype(np.int32)


def samples_at(positions: np.ndarray, size: int, seed: int, epoch: int, repeats: int = 1) -> np.ndarray:
    """With repeats, whole groups are repeated (abcd abcd efgh efgh), so no image is mixed with itself."""
    groups = positions // (GROUP * repeats)
    places_in_group = positions % GROUP
    return _order(size, seed, epoch)[groups * GROUP + places_in_group]


def replacement(position: int, attempt: int, size: int, seed: int, epoch: int) -> int:
    """The sample that stands in for an unreadable one."""
    draws = uniform(seed, epoch, Stream.REPLACE, positions=np.array([position]), count=attempt + 1)
    return int(draws[0, attempt] * size)

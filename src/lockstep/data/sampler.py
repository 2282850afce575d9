"""Which sample stands at each position of an epoch."""

import functools
from typing import Protocol

import numpy as np

from lockstep.data.draws import Stream, permutation, uniform

GROUP = 4  # mixing stays within this many consecutive positions


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return permutation(size, seed, epoch, stream=Stream.ORDER).astype(np.int32)


class Order(Protocol):
    """In place of a plain shuffle."""

    def of_epoch(self, seed: int, epoch: int) -> np.ndarray: ...

    def prepare(self, seed: int, epoch: int, place: int) -> None:
        """Before the sample at that place of the order is read."""
        return None


class BalancedOrder(Order):
    """Gives every class the same number of an epoch's positions, give or take one, and likewise a class's images."""

    def __init__(self, classes: np.ndarray) -> None:
        """`classes` has a whole number for each sample."""
        _, self._classes, self._counts = np.unique(classes, return_inverse=True, return_counts=True)
        self._latest: tuple[tuple[int, int], np.ndarray] | None = None

    def _drawn(self, seed: int, epoch: int) -> np.ndarray:
        size = len(self._classes)
        shuffled = permutation(size, seed, epoch, stream=Stream.BALANCE)
        by_class = shuffled[np.argsort(self._classes[shuffled], kind="stable")]
        starts = np.cumsum(self._counts) - self._counts  # in `by_class`
        turns, places = np.divmod(_order(size, seed, epoch), len(self._counts))
        # The last turn may not reach every class, so they stand in another order in each epoch.
        classes = permutation(len(self._counts), seed, epoch, stream=Stream.BALANCE)[places]
        return by_class[starts[classes] + turns % self._counts[classes]].astype(np.int32)

    def of_epoch(self, seed: int, epoch: int) -> np.ndarray:
        if self._latest is None or self._latest[0] != (seed, epoch):
            self._latest = (seed, epoch), self._drawn(seed, epoch)
        return self._latest[1]


def samples_at(
    positions: np.ndarray, size: int, seed: int, epoch: int, repeats: int = 1, *, order: Order | None = None
) -> np.ndarray:
    """With repeats, whole groups are repeated (abcd abcd efgh efgh), so no image is mixed with itself."""
    groups = positions // (GROUP * repeats)
    places_in_group = positions % GROUP
    samples = order.of_epoch(seed, epoch) if order else _order(size, seed, epoch)
    return samples[groups * GROUP + places_in_group]


def replacement(position: int, attempt: int, size: int, seed: int, epoch: int) -> int:
    """The sample that stands in for an unreadable one."""
    draws = uniform(seed, epoch, Stream.REPLACE, positions=np.array([position]), count=attempt + 1)
    return int(draws[0, attempt] * size)

"""Which sample stands at each position of an epoch: shuffled, balanced, weighted, or by blocks of shards."""

import abc
import functools
from typing import NamedTuple, Protocol

import numpy as np

from lockstep.data.draws import Stream, permutation, uniform
from lockstep.data.samples import Shards

GROUP = 4  # mixing stays within this many consecutive positions

# Shares of a block. Up to the first, its shards are worth copying whole; later, as after a resume, only the images
# that are left are fetched. From the second on, the block before is done with, and gives its room to the next.
_WORTH_COPYING = 0.5
_PREFETCH_FROM = 0.25


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return permutation(size, seed, epoch, stream=Stream.ORDER).astype(np.int32)


class Order(Protocol):
    """In place of a plain shuffle."""

    def of_epoch(self, seed: int, epoch: int) -> np.ndarray: ...

    def prepare(self, seed: int, epoch: int, place: int) -> None:
        """Before the sample at that place of the order is read."""
        return None


class _DrawnOrder(Order):
    """Draws each epoch once."""

    _latest: tuple[tuple[int, int], np.ndarray] | None = None

    @abc.abstractmethod
    def _draw(self, seed: int, epoch: int) -> np.ndarray: ...

    def of_epoch(self, seed: int, epoch: int) -> np.ndarray:
        if self._latest is None or self._latest[0] != (seed, epoch):
            self._latest = (seed, epoch), self._draw(seed, epoch)
        return self._latest[1]


class BalancedOrder(_DrawnOrder):
    """Gives every class the same number of an epoch's positions, give or take one, and likewise a class's images."""

    def __init__(self, classes: np.ndarray) -> None:
        """`classes` has a whole number for each sample."""
        _, self._classes, self._counts = np.unique(classes, return_inverse=True, return_counts=True)

    def _draw(self, seed: int, epoch: int) -> np.ndarray:
        size = len(self._classes)
        shuffled = permutation(size, seed, epoch, stream=Stream.BALANCE)
        by_class = shuffled[np.argsort(self._classes[shuffled], kind="stable")]
        starts = np.cumsum(self._counts) - self._counts  # in `by_class`
        turns, places = np.divmod(_order(size, seed, epoch), len(self._counts))
        # The last turn may not reach every class, so they stand in another order in each epoch.
        classes = permutation(len(self._counts), seed, epoch, stream=Stream.BALANCE)[places]
        return by_class[starts[classes] + turns % self._counts[classes]].astype(np.int32)


class WeightedOrder(_DrawnOrder):
    """Every class keeps its share of an epoch, and divides that among its samples by their weights."""

    def __init__(self, weights: np.ndarray, classes: np.ndarray) -> None:
        _, self._classes, counts = np.unique(classes, return_inverse=True, return_counts=True)
        self._expected = weights * (counts / np.bincount(self._classes, weights))[self._classes]

    def _draw(self, seed: int, epoch: int) -> np.ndarray:
        """Systematic sampling: each sample comes as often as expected, rounded up or down."""
        size = len(self._classes)
        shuffled = permutation(size, seed, epoch, stream=Stream.BALANCE)
        by_class = shuffled[np.argsort(self._classes[shuffled], kind="stable")]
        ends = np.cumsum(self._expected[by_class])
        return by_class[np.searchsorted(ends, _order(size, seed, epoch) + 0.5)].astype(np.int32)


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


class _Epoch(NamedTuple):
    order: np.ndarray
    ends: np.ndarray  # of each block, in `order`


class BlockOrder(Order):
    """The shards are shuffled and cut into blocks, and the images are shuffled within each block."""

    def __init__(self, shards: Shards, rows: np.ndarray, *, block_size: int, rounds: float) -> None:
        """Nothing is copied ahead for a round through the data past the first `rounds`."""
        self._shards = shards
        self._numbers, self._shard_of_sample = np.unique(shards.of_rows(rows), return_inverse=True)
        self._block_size = min(block_size, len(self._numbers))
        self._rounds = rounds
        self._latest: tuple[tuple[int, int], _Epoch] | None = None
        self._asked: dict[bool, tuple[int, int]] = {}  # the last block that this process waited for, and did not

    def _shuffled_shards(self, seed: int, epoch: int) -> np.ndarray:
        return permutation(len(self._numbers), seed, epoch, stream=Stream.SHARD)

    def _epoch(self, seed: int, epoch: int) -> _Epoch:
        if self._latest is None or self._latest[0] != (seed, epoch):
            blocks = (np.argsort(self._shuffled_shards(seed, epoch)) // self._block_size)[self._shard_of_sample]
            shuffled = permutation(len(blocks), seed, epoch, stream=Stream.ORDER)
            order = shuffled[np.argsort(blocks[shuffled], kind="stable")].astype(np.int32)
            self._latest = (seed, epoch), _Epoch(order, np.cumsum(np.bincount(blocks)))
        return self._latest[1]

    def of_epoch(self, seed: int, epoch: int) -> np.ndarray:
        return self._epoch(seed, epoch).order

    def _block(self, seed: int, epoch: int, block: int) -> list[int]:
        start = block * self._block_size
        return self._numbers[self._shuffled_shards(seed, epoch)[start : start + self._block_size]].tolist()

    def _copy(self, seed: int, block: tuple[int, int], *, beside: tuple[int, int], waits: bool) -> None:
        """Each block is an epoch, and a number in it."""
        if self._asked.get(waits) != block:
            self._asked[waits] = block
            self._shards.copy(self._block(seed, *block), sparing=self._block(seed, *beside), waits=waits)

    def prepare(self, seed: int, epoch: int, place: int) -> None:
        """Before the sample at that place of the order is read."""
        ends = self._epoch(seed, epoch).ends
        number = int(np.searchsorted(ends, place, side="right"))
        start = ends[number - 1] if number else 0
        done = (place - start) / (ends[number] - start)
        following = (epoch, number + 1) if number + 1 < len(ends) else (epoch + 1, 0)
        if done < _WORTH_COPYING:
            self._copy(seed, (epoch, number), beside=following, waits=True)
        if done >= _PREFETCH_FROM and following[0] < self._rounds:
            self._copy(seed, following, beside=(epoch, number), waits=False)

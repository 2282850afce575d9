"""An epoch's order by blocks of shards, so that few are needed at a time, and their copying ahead of the step."""

from typing import NamedTuple

import numpy as np

from lockstep.data.draws import Stream, permutation
from lockstep.data.sampler import Order
from lockstep.data.samples import Shards

# Shares of a block. Up to the first, its shards are worth copying whole; later, as after a resume, only the images
# that are left are fetched. From the second on, the block before is done with, and gives its room to the next.
_WORTH_COPYING = 0.5
_PREFETCH_FROM = 0.25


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

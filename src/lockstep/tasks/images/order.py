"""Chooses the order in which an image run draws its samples."""

from lockstep.config.settings import TrainSettings
from lockstep.console import log
from lockstep.data.sampler import BalancedOrder, Order
from lockstep.data.samples import Samples
from lockstep.data.streaming import BlockOrder
from lockstep.errors import UsageError

_FEWEST_FOR_A_GOOD_SHUFFLE = 4


def choose_shard_block(asked: TrainSettings, train: Samples) -> int | None:
    """0 for a shuffle of all shards, and None for data that has none."""
    shards = train.store.shards
    if shards is None:
        if asked.shard_block:
            raise UsageError(f"--shard-block is for shards, and {train.store.location} has none. Remove it.")
        return asked.shard_block
    most = shards.most_at_once
    block = asked.shard_block
    if block is None:
        block = 0 if most is None else max(most // 2, 1)  # one block is read while the next is copied
    if most is not None and (not block or 2 * block > most):
        log.warning(
            f"--shard-cache-gb {asked.shard_cache_gb:g} holds {most:,} shards, too few for two blocks, so many images "
            "are fetched one by one. Raise it."
        )
    if asked.shard_block is None and 0 < block < _FEWEST_FOR_A_GOOD_SHUFFLE:
        log.warning(
            f"Only {block} shards are shuffled together, which trains badly if each holds few classes. Raise "
            "--shard-cache-gb, or shuffle them with `lockstep pack`."
        )
    return block


def create_order(asked: TrainSettings, train: Samples, *, block: int | None, rounds: float) -> Order | None:
    """None for a plain shuffle."""
    if block and train.store.shards:
        if asked.sampler == "balanced" or asked.unlabelled:
            raise UsageError(
                "--sampler balanced and --unlabelled draw from all shards at once. Raise --shard-cache-gb above the "
                "size of the set, or give --shard-block 0."
            )
        return BlockOrder(train.store.shards, train.rows, block_size=block, rounds=rounds)
    return BalancedOrder(train.kind.strata(train.labels)) if asked.sampler == "balanced" else None

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import DistStoreError, HashStore

from lockstep.engine.hardware.ranks import claim_store_prefix
from lockstep.support.errors import RunError


def start(store, ranks):
    """The processes arrive in the order given."""
    with ThreadPoolExecutor(len(ranks)) as pool:
        parts = []
        for rank in ranks:
            parts.append(pool.submit(claim_store_prefix, store, rank, len(ranks), timedelta(seconds=60)))
            time.sleep(0.03)
        return [part.result() for part in parts]


def test_each_start_shares_keys_that_no_earlier_one_wrote():
    store = HashStore()
    for ranks in ([0, 1], [1, 0], [2, 1, 3, 0], [1, 0, 2], [0]):
        parts = start(store, ranks)
        assert not any(part.check(["address"]) for part in parts)
        parts[0].set("address", str(ranks))
        assert {part.get("address").decode() for part in parts} == {str(ranks)}


def test_a_start_that_never_completed_does_not_mislead_the_next():
    store, soon = HashStore(), timedelta(seconds=0.05)
    with pytest.raises(DistStoreError):
        claim_store_prefix(store, 1, 3, soon)
    with pytest.raises(RunError, match="Only 1 of 3 processes"):
        claim_store_prefix(store, 0, 3, soon)
    first, second = start(store, [1, 0])
    first.set("address", "new")
    assert second.get("address") == b"new"

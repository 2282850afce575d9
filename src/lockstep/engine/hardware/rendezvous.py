"""Gives each start of a job's processes keys of its own in the job's store.

That store outlives a restart, or one call of `fit`, and a process that finds its peer's old address there fails to
connect. The launcher's restart count cannot tell the starts apart, as each node counts for itself.
"""

import functools
import os
import time
from datetime import timedelta
from typing import Any

from torch import distributed

from lockstep.engine.hardware.interfaces import default_gloo_interface
from lockstep.errors import RunError

_POLL_S = 0.02


def _answer_tickets(store: distributed.Store, start: str, *, count: int, timeout: timedelta) -> None:
    """On process 0, until every process has joined."""
    answered = 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (joined := 1 + store.add(f"lockstep/joined/{start}", 0)) < count:
        if time.monotonic() > deadline:
            raise RunError(f"Only {joined} of {count} processes joined the job. See the other nodes' logs.")
        drawn = store.add("lockstep/tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"lockstep/answer/{ticket}", start)
        answered = drawn
        time.sleep(_POLL_S)


def unused_part(store: distributed.Store, rank: int, count: int, timeout: timedelta) -> distributed.Store:
    """Each process draws a ticket, and process 0 answers every ticket with its own, which no earlier start has had."""
    store.set_timeout(timeout)
    ticket = store.add("lockstep/tickets", 1)
    if rank == 0:
        start = str(ticket)
        _answer_tickets(store, start, count=count, timeout=timeout)
    else:
        start = store.get(f"lockstep/answer/{ticket}").decode()
        store.add(f"lockstep/joined/{start}", 1)
    return distributed.PrefixStore(f"lockstep/start/{start}", store)


@functools.cache
def _job_store(timeout: timedelta) -> tuple[distributed.Store, int, int]:
    """With this process's rank, and their number.

    Kept for the life of the process. With no launcher, process 0 hosts the store, and a process that began a second
    `fit` sooner would connect to the one that is about to close.
    """
    return next(distributed.rendezvous("env://", timeout=timeout))


def group_arguments(timeout: timedelta) -> dict[str, Any]:
    """For `init_process_group`. On several nodes it also gives gloo its interface, which must precede any group."""
    has_address = all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    if distributed.is_initialized() or not has_address or int(os.environ["WORLD_SIZE"]) == 1:
        return {"timeout": timeout}
    whole_store, rank, count = _job_store(timeout)
    store = unused_part(whole_store, rank, count=count, timeout=timeout)
    # A start that does not say how many processes a node has counts as one on each.
    if count > int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        default_gloo_interface(store, rank, count)
    return {"timeout": timeout, "store": store, "rank": rank, "world_size": count}

"""Gives each start of a job's processes keys of its own in the launcher's store.

That store outlives a restart, and a process that finds its peer's old address there fails to connect. The launcher's
restart count cannot tell the starts apart, as each node counts for itself.
"""

import os
import time
from datetime import timedelta
from typing import Any

from torch import distributed

from lockstep.engine.hardware.interfaces import default_gloo_interface
from lockstep.errors import RunError

_POLL_S = 0.02


def unused_part(store: distributed.Store, rank: int, count: int, timeout: timedelta) -> distributed.Store:
    """Each process draws a ticket, and process 0 answers every ticket with its own, which no earlier start has had."""
    store.set_timeout(timeout)
    ticket = store.add("lockstep/tickets", 1)
    if rank > 0:
        start = store.get(f"lockstep/answer/{ticket}").decode()
        store.add(f"lockstep/joined/{start}", 1)
    else:
        start, answered, deadline = str(ticket), 0, time.monotonic() + timeout.total_seconds()
        while (joined := 1 + store.add(f"lockstep/joined/{start}", 0)) < count:
            if time.monotonic() > deadline:
                raise RunError(f"Only {joined} of {count} processes joined the job. See the other nodes' logs.")
            drawn = store.add("lockstep/tickets", 0)
            for other in range(answered + 1, drawn + 1):
                store.set(f"lockstep/answer/{other}", start)
            answered = drawn
            time.sleep(_POLL_S)
    return distributed.PrefixStore(f"lockstep/start/{start}", store)


def _spans_nodes() -> bool:
    """A start that does not say how many processes a node has counts as one on each."""
    if not all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return False
    return int(os.environ["WORLD_SIZE"]) > int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def group_arguments(timeout: timedelta) -> dict[str, Any]:
    """For `init_process_group`. On several nodes it also gives gloo its interface, which must precede any group."""
    launcher_has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if distributed.is_initialized() or not (launcher_has_store or _spans_nodes()):
        return {"timeout": timeout}
    store, rank, count = next(distributed.rendezvous("env://", timeout=timeout))
    store = unused_part(store, rank, count, timeout)
    if _spans_nodes():
        default_gloo_interface(store, rank, count)
    return {"timeout": timeout, "store": store, "rank": rank, "world_size": count}

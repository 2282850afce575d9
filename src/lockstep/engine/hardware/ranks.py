"""How the processes of a job find each other and agree, on the CPU, so that they never wait for a device."""

import contextlib
import functools
import ipaddress
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
from torch import distributed

from lockstep.support.errors import LockstepError, RunError, brief
from lockstep.support.machine import allowed_cores

_VARIABLE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9

_STORE_POLL_S = 0.02

T = TypeVar("T")

# A process that dies is noticed at once, by its socket. These are for a machine that vanishes.
TIMEOUT = timedelta(minutes=30)
_LONG_TIMEOUT = timedelta(hours=24)  # while one process stages a data set, or uploads
_POLL_S = 0.5
_GRACE_S = 10 * _POLL_S  # for a process to raise by itself, after another has failed


# Finds the network interface on which the job's other nodes can reach this one. Left alone, gloo listens on the address
# of the host name, which many systems give as 127.0.1.1.


@dataclass(frozen=True)
class Route:
    source: str
    target: str

    @property
    def leaves_this_node(self) -> bool:
        return self.source != self.target and not ipaddress.ip_address(self.target).is_loopback


def route_to(host: str) -> Route | None:
    """Connecting a datagram socket makes the kernel choose a route, and sends nothing."""
    try:
        candidates = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, address in candidates:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return Route(source=probe.getsockname()[0], target=probe.getpeername()[0])
    return None


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        held = [entry.address.partition("%")[0] for entry in entries]
        # gloo takes an interface's first address, so the loopback device is of no use, whatever else it holds.
        if address in held and "127.0.0.1" not in held:
            return name
    return None


def _route_from_main_node(store: distributed.Store, count: int) -> Route | None:
    for rank in range(count):
        if address := store.get(f"lockstep/address/{rank}").decode():
            return route_to(address)
    return None  # every process is on this machine


def default_gloo_interface(store: distributed.Store, rank: int, count: int) -> None:
    """Every process calls this before any gloo group is made. A user's own choice of interface stays."""
    route = route_to(os.environ["MASTER_ADDR"])
    outward = route if route and route.leaves_this_node else None
    # Even where the user chose: the main node may have no such choice, and waits for this.
    store.set(f"lockstep/address/{rank}", outward.source if outward else "")
    if os.environ.get(_VARIABLE):
        return
    # The main node's route to itself says nothing, so it takes its route to another node.
    route = outward or _route_from_main_node(store, count)
    if route and (interface := _interface_with(route.source)):
        os.environ[_VARIABLE] = interface


# Gives each start of a job's processes keys of its own in the job's store. That store outlives a restart, or one call
# of `fit`, and a process that finds its peer's old address there fails to connect. The launcher's restart count cannot
# tell the starts apart, as each node counts for itself.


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
        time.sleep(_STORE_POLL_S)


def claim_store_prefix(store: distributed.Store, rank: int, count: int, timeout: timedelta) -> distributed.Store:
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
    store = claim_store_prefix(whole_store, rank, count=count, timeout=timeout)
    # A start that does not say how many processes a node has counts as one on each.
    if count > int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        default_gloo_interface(store, rank, count)
    return {"timeout": timeout, "store": store, "rank": rank, "world_size": count}


class _GatherWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
        distributed.all_gather(parts, own)
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        total = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total.chunk(distributed.get_world_size())[distributed.get_rank()]


class _Failures:
    """Passes the cause of a failure through the launcher's store."""

    def __init__(self, rank: int, launch: str) -> None:
        self._store = distributed.distributed_c10d._get_default_store()
        self._rank = rank
        self._key = f"lockstep/failure/{launch}"  # the store outlives an elastic restart
        self._cause: str | None = None
        self._is_unwinding = False

    def _look(self) -> str | None:
        with contextlib.suppress(RuntimeError):
            if self._cause is None and self._store.check([self._key]):
                self._cause = self._store.get(self._key).decode()
        return self._cause

    def _watch(self, leaving: threading.Event) -> None:
        while not leaving.wait(_POLL_S):
            # A process that waits in NCCL never learns that its peer is gone.
            if self._look() and not leaving.wait(_GRACE_S) and not self._is_unwinding:
                print(f"error: {self._cause}", file=sys.stderr, flush=True)
                os._exit(1)

    def _pass_on(self, error: Exception) -> None:
        self._is_unwinding = True
        if not isinstance(error, LockstepError):
            if self._look():
                raise RunError(self._cause) from None
            if any(sign in str(error) for sign in ("by peer", "gloo/transport")):
                raise RunError("Lost contact with another process. Continue with --resume auto.") from error
        with contextlib.suppress(RuntimeError):
            cause = f"Process {self._rank} failed: {type(error).__name__}: {brief(error)}"
            self._store.set(self._key, cause.encode("utf-8", "backslashreplace").decode())
            time.sleep(2 * _POLL_S)  # lets the others read it, as the store may live in this process

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        leaving = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(leaving,), daemon=True)
        watcher.start()
        try:
            yield
        except Exception as error:
            if not self._is_unwinding:
                self._pass_on(error)
            raise
        finally:
            leaving.set()
            watcher.join()


class Ranks:
    def __init__(self, rank: int = 0, count: int = 1, local_rank: int = 0) -> None:
        self.rank = rank
        self.count = count
        self.is_main = rank == 0
        self.is_node_main = local_rank == 0
        self.on_this_node = 1
        self.masks_on_this_node: list[set[int]] = []  # NUMA affinity gives processes different cores
        self._group: Any = None
        self._patient_group: Any = None
        self._failures: _Failures | None = None
        if count > 1:
            self.on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            self._group = distributed.new_group(backend="gloo", timeout=TIMEOUT)
            self._patient_group = distributed.new_group(backend="gloo", timeout=_LONG_TIMEOUT)
            self._failures = _Failures(rank, launch=self.broadcast(uuid.uuid4().hex))
            first = rank - local_rank
            self.masks_on_this_node = self.gather(allowed_cores())[first : first + self.on_this_node]

    def wait_for_everyone(self) -> None:
        if self.count > 1:
            distributed.all_reduce(torch.zeros(1), group=self._patient_group)

    def gather(self, value: T) -> list[T]:
        """Every process's value, on every process."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, group=self._group)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box, source, group=self._group, device=torch.device("cpu"))
        return box[0]

    def begin_largest(self, *numbers: int) -> Callable[[], list[int]]:
        """Does not wait for the other processes. The function that it returns does."""
        if self.count == 1:
            return lambda: list(numbers)
        tensor = torch.tensor(numbers)
        work: Any = distributed.all_reduce(tensor, distributed.ReduceOp.MAX, group=self._group, async_op=True)

        def result() -> list[int]:
            work.wait()
            return tensor.tolist()

        return result

    def largest(self, *numbers: int) -> list[int]:
        return self.begin_largest(*numbers)()

    def gather_tensor(self, own: torch.Tensor) -> torch.Tensor:
        if self.count == 1:
            return own
        return _GatherWithGradient.apply(own.contiguous())

    def _where(self, here: bool, action: Callable[[], T]) -> Any:
        """Runs `action` on some processes while the rest wait. A LockstepError from it is raised on every process."""
        result = None
        failure = None
        try:
            if here:
                result = action()
        except LockstepError as error:
            failure = error
        self.wait_for_everyone()
        for shared in self.gather(failure):
            if shared is not None:
                raise failure or shared
        return result

    def on_main(self, action: Callable[[], T]) -> T:
        return self.broadcast(self._where(self.is_main, action))

    def _broadcast_in_parts(self, value: Any) -> Any:
        keys = self.broadcast(list(value) if isinstance(value, dict) else None)
        if keys is None:
            return self.broadcast(value)
        return {key: self._broadcast_in_parts(value[key] if self.is_main else None) for key in keys}

    def load_on_main(self, action: Callable[[], T]) -> T:
        """As `on_main`, for dicts of tensors. Pickled whole, they would take three times their size."""
        loaded = self._where(self.is_main, action)
        return loaded if self.count == 1 else self._broadcast_in_parts(loaded)

    def node_main_first(self, action: Callable[[], T]) -> T:
        """One process a node downloads, stages and caches; the others then find the work done."""
        first = self._where(self.is_node_main, action)
        second = self._where(not self.is_node_main, action)
        return first if self.is_node_main else second

    def failing_together(self) -> contextlib.AbstractContextManager[None]:
        """An error on one process ends the others, on every node, with its cause. Blocks may be nested."""
        if self._failures is None:
            return contextlib.nullcontext()
        return self._failures.shared()

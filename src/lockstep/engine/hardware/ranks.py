"""Agreement between the processes of a job, on the CPU, so that it never waits for a GPU's queue."""

import contextlib
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from lockstep.errors import LockstepError, RunError, brief

T = TypeVar("T")

# A process that dies is noticed at once, by its socket. These are for a machine that vanishes.
TIMEOUT = timedelta(minutes=30)
_LONG_TIMEOUT = timedelta(hours=24)  # while one process stages a data set, or uploads
_POLL_S = 0.5
_GRACE_S = 10 * _POLL_S  # for a process to raise by itself, after another has failed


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
        self._group: Any = None
        self._patient_group: Any = None
        self._failures: _Failures | None = None
        if count > 1:
            self.on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            self._group = distributed.new_group(backend="gloo", timeout=TIMEOUT)
            self._patient_group = distributed.new_group(backend="gloo", timeout=_LONG_TIMEOUT)
            self._failures = _Failures(rank, launch=self.broadcast(uuid.uuid4().hex))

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

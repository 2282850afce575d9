"""Loader workers, and the copy to the device."""

import contextlib
import ctypes
import gc
import multiprocessing
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cv2
import torch
from accelerate.utils import recursively_apply, send_to_device
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lockstep.engine.protocol import Batch
from lockstep.support.errors import LockstepError
from lockstep.support.tensors import on_device

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_PR_SET_PDEATHSIG = 1


class _Requests(Dataset):
    def __init__(self, load: Callable[..., Batch], shares_memory: bool) -> None:
        self.load = load
        self.shares_memory = shares_memory  # read by what fills a batch in a worker

    def __getitem__(self, request: tuple) -> Batch | LockstepError:
        try:
            return self.load(*request)
        except LockstepError as error:
            return error  # raised here, it would come back wrapped in a traceback


class _ByValue:
    """Pickles a tensor as its bytes. torch would open a socket and a shared file for each one, however small."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self.array,)


def _by_value_unless_shared(tensor: torch.Tensor) -> torch.Tensor | _ByValue:
    if tensor.is_shared():
        return tensor
    return _ByValue(tensor)


def _for_handover(batch: Any) -> Any:
    if torch.utils.data.get_worker_info() is None:
        return batch
    return recursively_apply(_by_value_unless_shared, batch)


def _raise_if_error(batch: Batch | LockstepError) -> Batch:
    if isinstance(batch, LockstepError):
        raise batch
    return batch


def _start_worker(_: int) -> None:
    """A worker ignores stop signals and dies with its parent: launchers signal it too, which would crash the save."""
    gc.freeze()  # inherited garbage may hold CUDA objects, and freeing one in a forked process aborts it
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def _all_workers_or_none() -> Iterator[None]:
    """If the system refuses a worker, Python would wait at its exit for the earlier ones, which ignore SIGTERM."""
    others = set(multiprocessing.active_children())
    try:
        yield
    except OSError as error:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if isinstance(half_built := frame.f_locals.get("self"), _MultiProcessingDataLoaderIter):
                half_built._shutdown = True  # or its destructor prints a traceback
        raise


class Loader:
    """Calls `load(*request)` for each request, ahead of time, in workers that live until `close`.

    A batch's memory may be reused once the one after the next has been asked for.
    """

    def __init__(
        self,
        load: Callable[..., Batch],
        requests: Iterable[tuple],
        workers: int,
        device: torch.device,
        shares_memory: bool = True,
    ) -> None:
        self._device = device
        self._running: Any = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            self._loader = DataLoader(
                _Requests(load, shares_memory),
                batch_size=None,
                sampler=requests,
                collate_fn=_for_handover,
                num_workers=workers,
                persistent_workers=workers > 0,
                multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
                worker_init_fn=_start_worker,
                pin_memory=device.type == "cuda",
                generator=torch.Generator(),  # or starting it would draw from the global one
            )

    def __iter__(self) -> Iterator[Batch]:
        """Starts the workers here, and not at the first batch, where a stop could land in the middle of forking."""
        # Parallelism comes from workers and decoding threads. OpenCV's own pool would also hang after a fork.
        cv2.setNumThreads(0)
        # Blocked signals are inherited, which covers a worker until it has set its own handlers.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            with warnings.catch_warnings(), _all_workers_or_none():
                warnings.filterwarnings("ignore", "This DataLoader will create")
                self._running = iter(self._loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        batches = map(_raise_if_error, self._running)
        if self._device.type == "cuda":
            return _prefetch_to_device(batches, self._device)
        if self._device.type == "cpu":
            return batches
        return (recursively_apply(on_device, batch, self._device) for batch in batches)

    def close(self) -> None:
        with contextlib.suppress(AttributeError, RuntimeError):  # no workers, or dead ones
            self._running._shutdown_workers()


def _prefetch_to_device(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Copies on a side stream. The host runs ahead of the GPU, so the copy overlaps the update before it."""
    side = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(side):
            copied = send_to_device(batch, device, non_blocking=True, skip_keys=["faults"])
        main = torch.cuda.current_stream(device)
        main.wait_stream(side)
        recursively_apply(lambda tensor: tensor.record_stream(main), copied)  # noqa: B023 - called at once
        yield copied

"""Stops the compute threads from spinning while other programs want the cores.

Between two operations, OpenMP's threads spin for milliseconds. On an idle machine that is the fastest way to wait. On a
busy one they spin for a thread that has lost its core, and training slows far below its share.

GNU OpenMP reads its spin count once, at import. But it spins only briefly while it has more threads than the machine
has cores, so a team of sleeping threads acts as a switch. No result depends on it.
"""

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator

import psutil
import torch

_INTERVAL_S = 0.5
_TOLERATED_CORES = 0.3  # a desktop's background, and the error of measuring


def _seconds_used_by_others() -> float:
    """On the cores that this process may use, since some time in the past."""
    allowed = os.sched_getaffinity(0)
    cores = [times for number, times in enumerate(psutil.cpu_times(percpu=True)) if number in allowed]
    return sum(times.user + times.nice + times.system for times in cores) - time.process_time()


def _crowding(threads: int, leaving: threading.Event) -> Iterator[bool]:
    """After each interval, whether other programs used cores that `threads` need."""
    spare_cores = len(os.sched_getaffinity(0)) - threads
    while True:
        started = time.monotonic()
        used_before = _seconds_used_by_others()
        if leaving.wait(_INTERVAL_S):
            return
        cores_used = (_seconds_used_by_others() - used_before) / (time.monotonic() - started)
        yield cores_used > spare_cores + _TOLERATED_CORES


def _hold_sleeping_team(crowding: Iterator[bool]) -> None:
    """Until the machine is idle again. OpenMP keeps a team for as long as the thread that started it lives."""
    # Looked up through torch, since scikit-learn brings an OpenMP of its own.
    start_team = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    harmless_work = ctypes.CDLL(None).getpid
    more_threads_than_cores = len(os.sched_getaffinity(0)) + 1
    start_team(harmless_work, None, more_threads_than_cores, 0)  # C takes: function, its argument, threads, flags
    for is_crowded in crowding:
        if not is_crowded:
            return


def _watch(crowding: Iterator[bool]) -> None:
    for is_crowded in crowding:
        if is_crowded:
            holder = threading.Thread(target=_hold_sleeping_team, args=(crowding,), daemon=True)
            holder.start()
            holder.join()


@contextlib.contextmanager
def sharing_cores(threads: int) -> Iterator[None]:
    """A user's own choice of how OpenMP waits is left alone."""
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if threads == 1 or is_chosen or sys.platform != "linux" or not torch.backends.openmp.is_available():
        yield
        return
    leaving = threading.Event()
    watcher = threading.Thread(target=_watch, args=(_crowding(threads, leaving),), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        leaving.set()
        watcher.join()

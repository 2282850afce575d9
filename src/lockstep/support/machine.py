"""What this machine offers, found without torch."""

import contextlib
import itertools
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    """The cores that this process may use, within its affinity mask and its container's quota."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # macOS has none
        cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def total_memory() -> int:
    """In bytes, within the container's limit."""
    memory = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


def process_start() -> float:
    """On the monotonic clock. A scheduler's limit counts start-up too."""
    age_s = time.time() - psutil.Process().create_time()
    return time.monotonic() - age_s


def parallel_map(function: Callable[[T], R], items: Iterable[T], threads: int, chunk: int = 1) -> Iterator[R]:
    """`map` on threads, in order, with few results in memory. Image codecs and file reads release the GIL."""
    if threads <= 1:
        yield from map(function, items)
        return
    remaining = iter(items)
    waiting: deque[Future[list[R]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        while group := list(itertools.islice(remaining, chunk)):
            waiting.append(pool.submit(list, map(function, group)))
            if len(waiting) > 2 * threads:
                yield from waiting.popleft().result()
        while waiting:
            yield from waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

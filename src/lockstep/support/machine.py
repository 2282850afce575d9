"""What this machine offers, found without torch."""

import contextlib
import itertools
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")
R = TypeVar("R")


def allowed_cores() -> set[int]:
    """macOS has no affinity masks."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(masks: Sequence[set[int]] = ()) -> int:
    """Within this process's affinity mask and its container's quota, which it shares with the processes of `masks`."""
    masks = masks or [allowed_cores()]
    cores = int(sum(Fraction(1, max(sum(core in mask for mask in masks), 1)) for core in allowed_cores()))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)) // len(masks))
    return max(cores, 1)


def find_launcher() -> psutil.Process | None:
    """The `accelerate launch` that started this process."""
    with contextlib.suppress(psutil.Error):
        if (parent := psutil.Process().parent()) and re.search(r"accelerate\S* ?launch", " ".join(parent.cmdline())):
            return parent
    return None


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

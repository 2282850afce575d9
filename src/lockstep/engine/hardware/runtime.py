"""Joins the job's processes, finds their devices, and fits threads, workers and shared memory to the machine."""

import contextlib
import ctypes
import gc
import math
import os
import platform
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import cv2
import psutil
import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import is_cuda_available, patch_environment
from accelerate.utils.imports import get_torch_accelerator_backend
from torch import distributed

from lockstep.config.memory import exhaustion_explained
from lockstep.engine.hardware.launcher import (
    refuse_other_engines,
    require_gpus_if_asked,
    require_processes_if_asked,
    wants_cpu,
    wants_shards,
)
from lockstep.engine.hardware.ranks import TIMEOUT, Ranks, group_arguments
from lockstep.support import console
from lockstep.support.console import log
from lockstep.support.errors import UsageError, brief
from lockstep.support.global_state import device_generators_kept
from lockstep.support.machine import total_memory, usable_cores
from lockstep.support.tensors import find_openmp

_INSTALL = "pip install --force-reinstall torch torchvision"
_FOR_OLDER_CARDS = f"{_INSTALL} --index-url https://download.pytorch.org/whl/cu126"

_FOLDER = "/dev/shm"
_USABLE_SHARE = 0.8  # NCCL and the workers' locks live there too

_FENV_BYTES = 64  # enough for C's floating-point environment
_INTERVAL_S = 0.5
_TOLERATED_CORES = 0.3  # a desktop's background, and the error of measuring

# glibc's numbers for `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def _capability_of(architecture: str) -> int:
    """90 for "sm_90a"."""
    return int("".join(filter(str.isdigit, architecture)))


def _remedy(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error) or "busy" in str(error):
        return "Free the card, or choose another with CUDA_VISIBLE_DEVICES."
    if "no kernel image" not in str(error):
        return f"Update the NVIDIA driver, or install the wheel for older ones: {_FOR_OLDER_CARDS}"
    major, minor = torch.cuda.get_device_capability()
    built_for = [_capability_of(name) for name in torch.cuda.get_arch_list()]
    card = f"{torch.cuda.get_device_name()} (compute capability {major}.{minor})"
    if 10 * major + minor > max(built_for, default=0):
        return f"The {card} is newer than this wheel. Install the newest: {_INSTALL}"
    return f"The {card} is older than this wheel. Install the wheel for older cards: {_FOR_OLDER_CARDS}"


def has_usable_card(index: int = 0) -> bool:
    """A card that cannot run a kernel is an error, since falling back to the CPU unasked would be a surprise."""
    if wants_cpu():
        return False
    if not is_cuda_available():  # asks the driver's own tool, which also sees a card that torch cannot start
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's warnings repeat the error below, at length
        try:
            device = torch.device("cuda", index % torch.cuda.device_count())
            torch.ones(1, device=device).add_(1).item()
        except RuntimeError as error:
            raise UsageError(
                f"torch {torch.__version__} cannot use this machine's GPU: {brief(error)}\n{_remedy(error)}\n"
                'To use the CPU instead, set CUDA_VISIBLE_DEVICES="".'
            ) from None
    return True


def find_device_type(index: int = 0) -> str:
    """CUDA, any other accelerator that Accelerate finds, or the CPU."""
    if has_usable_card(index):
        return "cuda"
    return "cpu" if wants_cpu() else get_torch_accelerator_backend()[0] or "cpu"


def cards_hidden() -> contextlib.AbstractContextManager[None]:
    """For work on the CPU. The optimizers start CUDA wherever they see a card, usable or not."""
    if torch.cuda.is_initialized() or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return contextlib.nullcontext()
    return patch_environment(CUDA_VISIBLE_DEVICES="")


class SharedRoom:
    """Measured once, at the start. What does not fit goes through pipes, which changes no result."""

    def __init__(self, processes: int) -> None:
        self._processes = processes  # on this node
        self._free = math.inf  # on a system that has no such folder
        self._claimed = 0
        self._has_warned = False
        with contextlib.suppress(OSError):
            self._free = shutil.disk_usage(_FOLDER).free

    def claim(self, wanted_bytes: int) -> bool:
        """Whether every process of this node can have that much more."""
        needed = (self._claimed + wanted_bytes) * self._processes / _USABLE_SHARE
        if needed <= self._free:
            self._claimed += wanted_bytes
            return True
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{_FOLDER} has {self._free / 2**20:,.0f} MB free and the loader workers need {needed / 2**20:,.0f} MB "
                "or more, so batches go through pipes, which is slower. In Docker, give --shm-size or --ipc=host."
            )
        return False

    def release(self, claimed_bytes: int) -> None:
        self._claimed -= claimed_bytes


# Stops the compute threads from spinning while other programs want the cores. Between two operations, OpenMP's threads
# spin for milliseconds. On an idle machine that is the fastest way to wait. On a busy one they spin for a thread that
# has lost its core, and training slows far below its share. GNU OpenMP reads its spin count once, at import. But it
# spins only briefly while it has more threads than the machine has cores, so a team of sleeping threads acts as a
# switch. No result depends on it.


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
    start_team = find_openmp()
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
    if threads == 1 or is_chosen or sys.platform != "linux" or find_openmp() is None:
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


@dataclass
class Runtime:
    ranks: Ranks
    device: torch.device
    shared_room: SharedRoom = field(init=False)

    def __post_init__(self) -> None:
        self.shared_room = SharedRoom(self.ranks.on_this_node)

    def for_next_run(self) -> "Runtime":
        """As a new job would find things, so that a run does not depend on those before it."""
        torch.set_num_threads(self.cores)
        gc.collect()  # the last run's network and loaders refer to each other
        return Runtime(self.ranks, self.device)

    @property
    def memory_bytes(self) -> int:
        """The device's total, or this process's share of the machine's."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return total_memory() // self.ranks.on_this_node

    @property
    def cores(self) -> int:
        """This process's share."""
        return usable_cores(self.ranks.masks_on_this_node)

    @property
    def device_name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        if self.device.type != "cpu":
            return self.device.type
        return f"{self.device.type} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"

    @property
    def signature(self) -> str:
        """Equal where a resume counts as being on the same hardware."""
        return f"{self.ranks.count} x {self.device_name}, {self.cores} cores each"

    def default_workers(self, light_loading: bool) -> int:
        if self.device.type != "cpu":
            return min(self.cores - 1, 2 if light_loading else 16)
        # A worker that takes a core from an OpenMP thread stalls all of them at each barrier.
        return 0 if light_loading else self.cores // 8

    def default_threads(self, workers: int) -> int:
        if self.device.type != "cpu":
            return max(min(self.cores - workers, 4), 1)
        return self.cores - min(workers, self.cores // 4)

    def default_val_batch(self, image_size: int) -> int:
        pixels = 2**19 if self.device.type == "cpu" else 2**23  # a CPU is fastest while activations stay in its cache
        return min(max(pixels // image_size**2, 2), 512)


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the kernel, and the next step pays to fault it in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Before work that would otherwise come on top of what training has kept."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


@contextlib.contextmanager
def flushing_denormals() -> Iterator[None]:
    """Takes floats under 1e-38 for zero: some CPUs compute them many times slower. torch's switch sets one thread."""
    start_team = find_openmp()
    if start_team is None:
        yield
        return
    c = ctypes.CDLL(None)
    before, flushing = (ctypes.create_string_buffer(_FENV_BYTES) for _ in range(2))
    c.fegetenv(before)
    try:
        torch.set_flush_denormal(True)
        c.fegetenv(flushing)
        start_team(c.fesetenv, flushing, torch.get_num_threads(), 0)
        yield
    finally:
        start_team(c.fesetenv, before, torch.get_num_threads(), 0)


@contextlib.contextmanager
def computing_on(device: torch.device, threads: int) -> Iterator[None]:
    """Sets the threads and the allocator up for passes through a network."""
    torch.set_num_threads(threads)
    if device.type != "cpu":
        yield
        return
    keep_freed_memory()
    with sharing_cores(threads):
        yield


@contextlib.contextmanager
def _own_accelerate_state() -> Iterator[None]:
    """Accelerate's state is global. A caller of `fit` may have its own, or call again with another precision."""
    shared = [kind._shared_state for kind in (PartialState, AcceleratorState, GradientState)]
    callers = [dict(state) for state in shared]
    for state in shared:
        state.clear()
    try:
        yield
    finally:
        for state, before in zip(shared, callers, strict=True):
            state.clear()
            state.update(before)


@contextlib.contextmanager
def join_processes(log_to_stderr: bool = False) -> Iterator[Runtime]:
    """Afterwards the thread counts, the devices' generators and a process group of the caller's are as they were."""
    refuse_other_engines()
    is_one_of_several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    device_type = find_device_type(int(os.environ.get("LOCAL_RANK", 0)) if is_one_of_several else 0)
    require_gpus_if_asked(device_type)
    # Without cpu=True, several processes on a machine with no GPU would each think itself alone.
    cpu = wants_cpu() or (is_one_of_several and device_type in ("cpu", "mps"))
    caller_has_group = distributed.is_initialized()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())  # a loader turns its pool off
        if is_one_of_several and "OMP_NUM_THREADS" not in os.environ:
            stack.enter_context(patch_environment(OMP_NUM_THREADS=1))  # or Accelerate chooses the threads, and warns
        if cpu:
            stack.enter_context(cards_hidden())
        stack.enter_context(_own_accelerate_state())
        if os.environ.get("WORLD_SIZE") == "1" and not wants_shards():
            stack.enter_context(patch_environment(LOCAL_RANK=-1))  # or Accelerate wraps a lone process in DDP
        state = PartialState(cpu=cpu, **group_arguments(TIMEOUT))
        require_processes_if_asked(state.num_processes, state.device.type)
        stack.enter_context(device_generators_kept(state.device))
        runtime = Runtime(Ranks(state.process_index, state.num_processes, state.local_process_index), state.device)
        console.configure(speak=runtime.ranks.is_main, to_stderr=log_to_stderr)
        torch.set_num_threads(runtime.cores)
        with exhaustion_explained(), runtime.ranks.failing_together():
            yield runtime
            runtime.ranks.wait_for_everyone()  # the main process may still be uploading, and may yet fail
        if runtime.ranks.count > 1 and not caller_has_group:
            state.destroy_process_group()

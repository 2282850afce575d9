"""Joins the job's processes, and fits threads and workers to the machine."""

import contextlib
import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field

import cv2
import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import parse_flag_from_env, patch_environment
from torch import distributed

from lockstep import console
from lockstep.config.memory import exhaustion_explained
from lockstep.engine.hardware.crowding import sharing_cores
from lockstep.engine.hardware.gpu import cards_hidden, has_usable_card, wants_cpu
from lockstep.engine.hardware.ranks import TIMEOUT, Ranks
from lockstep.engine.hardware.rendezvous import group_arguments
from lockstep.engine.hardware.shared_memory import SharedRoom
from lockstep.errors import UsageError
from lockstep.generators import device_generators_kept
from lockstep.machine import total_memory, usable_cores

# glibc's numbers for `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_UNSUPPORTED = {
    "FSDP": "ACCELERATE_USE_FSDP",
    "DeepSpeed": "ACCELERATE_USE_DEEPSPEED",
    "Megatron-LM": "ACCELERATE_USE_MEGATRON_LM",
}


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
        return max(usable_cores() // self.ranks.on_this_node, 1)

    @property
    def device_name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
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


def _refuse_other_engines() -> None:
    for name, variable in _UNSUPPORTED.items():
        if parse_flag_from_env(variable):
            raise UsageError(
                f"The launcher is set up for {name}, and Lockstep runs DDP. Use one of accelerate_configs/."
            )


@contextlib.contextmanager
def joined(log_to_stderr: bool = False) -> Iterator[Runtime]:
    """Afterwards the thread counts, the devices' generators and a process group of the caller's are as they were."""
    _refuse_other_engines()
    is_one_of_several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    has_card = has_usable_card(int(os.environ.get("LOCAL_RANK", 0)) if is_one_of_several else 0)
    # Without cpu=True, several processes on a machine with no GPU would each think itself alone.
    cpu = wants_cpu() or (is_one_of_several and not has_card)
    caller_has_group = distributed.is_initialized()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())  # a loader turns its pool off
        if is_one_of_several and "OMP_NUM_THREADS" not in os.environ:
            stack.enter_context(patch_environment(OMP_NUM_THREADS=1))  # or Accelerate chooses the threads, and warns
        if cpu:
            stack.enter_context(cards_hidden())
        stack.enter_context(_own_accelerate_state())
        state = PartialState(cpu=cpu, **group_arguments(TIMEOUT))
        stack.enter_context(device_generators_kept(state.device))
        runtime = Runtime(Ranks(state.process_index, state.num_processes, state.local_process_index), state.device)
        console.configure(speak=runtime.ranks.is_main, to_stderr=log_to_stderr)
        torch.set_num_threads(runtime.cores)
        with exhaustion_explained(), runtime.ranks.failing_together():
            yield runtime
            runtime.ranks.wait_for_everyone()  # the main process may still be uploading, and may yet fail
        if runtime.ranks.count > 1 and not caller_has_group:
            state.destroy_process_group()

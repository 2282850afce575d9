"""Joins the job's processes, and fits threads and workers to the machine."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import parse_flag_from_env

from lockstep import console
from lockstep.engine.hardware.gpu import cards_hidden, has_usable_card, wants_cpu
from lockstep.engine.hardware.ranks import TIMEOUT, Ranks
from lockstep.engine.hardware.rendezvous import group_arguments
from lockstep.engine.hardware.shared_memory import SharedRoom
from lockstep.errors import UsageError
from lockstep.machine import total_memory, usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_UNSUPPORTED = {"FSDP": "ACCELERATE_USE_FSDP", "DeepSpeed": "ACCELERATE_USE_DEEPSPEED"}
_UNSUPPORTED["Megatron-LM"] = "ACCELERATE_USE_MEGATRON_LM"


@dataclass
class Runtime:
    ranks: Ranks
    device: torch.device
    shared_room: SharedRoom = field(init=False)

    def __post_init__(self) -> None:
        self.shared_room = SharedRoom(self.ranks.on_this_node)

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


def _forget_accelerate_state() -> None:
    """Accelerate's state is global, and `fit` may be called again with another precision."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextlib.contextmanager
def joined(log_to_stderr: bool = False) -> Iterator[Runtime]:
    for name, variable in _UNSUPPORTED.items():
        if parse_flag_from_env(variable):
            raise UsageError(
                f"The launcher is set up for {name}, and Lockstep runs DDP. Use one of accelerate_configs/."
            )
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    has_card = has_usable_card(int(os.environ.get("LOCAL_RANK", 0)) if several else 0)
    # Without cpu=True, several processes on a machine with no GPU would each think itself alone.
    cpu = wants_cpu() or (several and not has_card)
    if several:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # or Accelerate warns that it chose; the choice comes later
    with contextlib.ExitStack() as stack:
        if cpu:
            stack.enter_context(cards_hidden())
        _forget_accelerate_state()
        state = PartialState(cpu=cpu, **group_arguments(TIMEOUT))
        stack.callback(_forget_accelerate_state)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        runtime = Runtime(Ranks(state.process_index, state.num_processes, state.local_process_index), state.device)
        console.configure(speak=runtime.ranks.is_main, to_stderr=log_to_stderr)
        torch.set_num_threads(runtime.cores)
        with runtime.ranks.failing_together():
            yield runtime
            runtime.ranks.wait_for_everyone()  # the main process may still be uploading, and may yet fail
        if runtime.ranks.count > 1:
            state.destroy_process_group()

"""Shares out /dev/shm, through which loader workers hand batches over. A container gets 64 MB unless it asks."""

import contextlib
import math
import shutil

from lockstep.console import log

_FOLDER = "/dev/shm"
_USABLE_SHARE = 0.8  # NCCL and the workers' locks live there too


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

"""The memory that a worker fills with a batch of images."""

import math
from collections import deque

import torch

from lockstep.sizes import Size

_LEAST_SHARED_BYTES = 1 << 20  # below this, copying through a pipe is quicker than passing a file descriptor
# A worker is at most two batches ahead, and the trainer holds one, and briefly the one before.
_BUFFERS = 4
_ring: deque[torch.UntypedStorage] = deque()


def ring_bytes(count: int, size: Size, dtype: torch.dtype = torch.uint8) -> int:
    """The shared memory that one worker takes."""
    batch_bytes = count * size.area * 3 * dtype.itemsize
    if batch_bytes < _LEAST_SHARED_BYTES:
        return 0
    return _BUFFERS * batch_bytes


def _may_share() -> bool:
    """The loader says whether there is room."""
    worker = torch.utils.data.get_worker_info()
    return worker is not None and getattr(worker.dataset, "shares_memory", False)


def _next_buffer(needed_bytes: int) -> torch.UntypedStorage:
    """The oldest buffer if the ring is full and that one is large enough, or else a new one."""
    storage = _ring.popleft() if len(_ring) == _BUFFERS else None
    if storage is None or storage.nbytes() < needed_bytes:
        storage = torch.UntypedStorage._new_shared(needed_bytes)  # as torch's default_collate does
    _ring.append(storage)
    return storage


def empty_batch(count: int, size: Size, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """(count, height, width, 3) values. In a worker, they are valid until it has begun four more batches.

    There they are shared with the training process, so handing them over copies nothing, and reused,
    since faulting new pages in costs as much as a resize.
    """
    shape = (count, *size, 3)
    needed_bytes = math.prod(shape) * dtype.itemsize
    if not _may_share() or needed_bytes < _LEAST_SHARED_BYTES:
        return torch.empty(shape, dtype=dtype)
    shared_bytes = torch.empty(0, dtype=torch.uint8).set_(_next_buffer(needed_bytes))
    return shared_bytes[:needed_bytes].view(dtype).view(shape)

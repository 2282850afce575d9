"""Tensors on their way to or from a device, in as few copies as can be."""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

State = dict[str, torch.Tensor]

_BYTES_PER_COPY = 32 << 20  # bounds the device memory that joining tensors takes


def has_float64(device: torch.device) -> bool:
    """MPS has none, and nor have many XPUs and NPUs."""
    return device.type in ("cpu", "cuda")


def on_device(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """On CUDA, without waiting. Elsewhere the copy blocks: MPS would read a temporary after it was freed."""
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(np.require(values, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
    if device.type == "cuda" and values.is_cpu:
        return values.pin_memory().to(device, non_blocking=True)
    return (values.float() if values.dtype == torch.float64 and not has_float64(device) else values).to(device)


def _in_memory_order(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return tensor.permute(sorted(range(like.ndim), key=like.stride, reverse=True))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    dense = _in_memory_order(tensor, like=tensor).contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def _in_parcels(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    parcel: list[torch.Tensor] = []
    parcel_bytes = 0
    # The widest types go first, so that each tensor starts at a multiple of its own width.
    for tensor in sorted(tensors, key=lambda tensor: -tensor.element_size()):
        if parcel and parcel_bytes + tensor.nbytes > _BYTES_PER_COPY:
            yield parcel
            parcel = []
            parcel_bytes = 0
        parcel.append(tensor)
        parcel_bytes += tensor.nbytes
    if parcel:
        yield parcel


@torch.no_grad()
def on_host(tree: Any) -> Any:
    """Nested dicts and lists, with each tensor on the CPU in the same layout. The host waits once for many."""
    leaves, nesting = tree_flatten(tree)
    copies = {}
    for parcel in _in_parcels([leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_cpu]):
        joined = torch.cat([_as_bytes(tensor) for tensor in parcel]).cpu()
        for tensor, content in zip(parcel, joined.split([tensor.nbytes for tensor in parcel]), strict=True):
            copies[id(tensor)] = torch.empty_like(tensor, device="cpu")
            target = _in_memory_order(copies[id(tensor)], like=tensor)
            target.copy_(content.view(tensor.dtype).view(target.shape))
    return tree_unflatten([copies.get(id(leaf), leaf) for leaf in leaves], nesting)


def portable_state(state: Mapping[str, torch.Tensor]) -> State:
    """A copy that safetensors accepts: on the CPU, not channels-last, and sharing no memory."""
    return {key: value.clone(memory_format=torch.contiguous_format) for key, value in on_host(dict(state)).items()}


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One launch a dtype. Given a list of mixed dtypes, torch makes one a tensor."""
    by_dtype = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        by_dtype[target.dtype].append((target, source))
    for pairs in by_dtype.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def to_channels_last(network: nn.Module) -> None:
    """As `network.to(memory_format=...)`, which fails on a five-dimensional parameter."""
    for parameter in network.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)


@functools.lru_cache(maxsize=256)
def constant(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """In float64 where the device has it, sent to the device once."""
    return on_device(torch.tensor(values, dtype=torch.float64), device)


@functools.cache
def find_openmp(symbol: str = "GOMP_parallel") -> Any:
    """A C function of torch's GNU OpenMP, or None. Looked up through torch, since scikit-learn brings its own."""
    return getattr(ctypes.CDLL(torch._C.__file__), symbol, None)

"""The random generators and kernel switches that a whole process shares, set for a block and then put back."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.backends import cuda, cudnn


def seed_host_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def host_generators_kept() -> Iterator[None]:
    """Whatever the block seeds or draws, the generators go on afterwards as if it had not run."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def device_generators_kept(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Of every device of that type, since `torch.manual_seed` seeds them all."""
    if device.type == "cpu":
        return contextlib.nullcontext()
    return torch.random.fork_rng(range(torch.get_device_module(device).device_count()), device_type=device.type)


@contextlib.contextmanager
def _set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _older_switches() -> tuple[str, bool]:
    """Reading one raises once `fp32_precision` has been set to disagree with it. It then still has its default."""
    matrix_precision = "highest"
    cudnn_allows = True
    with contextlib.suppress(RuntimeError):
        matrix_precision = "high" if cuda.matmul.allow_tf32 else "highest"
        matrix_precision = torch.get_float32_matmul_precision()  # finer, but it also raises over the CPU's setting
    with contextlib.suppress(RuntimeError):
        cudnn_allows = cudnn.allow_tf32
    return matrix_precision, cudnn_allows


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Sets `fp32_precision`, and the older `allow_tf32` to agree with it, since parts of torch still read that."""
    operations: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    # Putting the older matrix switch back also writes the CPU's.
    touched = [*operations, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    precisions = [operation.fp32_precision for operation in touched]
    matrix_precision, cudnn_allows = _older_switches()
    cuda.matmul.allow_tf32 = allowed
    cudnn.allow_tf32 = allowed
    for operation in operations:
        operation.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matrix_precision)
        cudnn.allow_tf32 = cudnn_allows
        for operation, precision in zip(touched, precisions, strict=True):
            operation.fp32_precision = precision


@contextlib.contextmanager
def autotuning(enabled: bool) -> Iterator[None]:
    """With it, cuDNN times its kernels for each new shape. Without, it keeps to those that repeat their results."""
    with _set(cudnn, "benchmark", enabled), _set(cudnn, "deterministic", not enabled):
        yield

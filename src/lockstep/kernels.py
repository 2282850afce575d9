"""torch's global switches for GPU kernels, set for a block and then put back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.backends import cuda, cudnn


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

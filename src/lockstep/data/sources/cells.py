"""Images and labels that come one at a time from a caller's Dataset or DataFrame."""

import functools
import json
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from lockstep.config.objects import described
from lockstep.data.coded import Coded
from lockstep.data.decode import open_picture
from lockstep.data.in_memory import source_of
from lockstep.data.samples import Store
from lockstep.errors import UsageError
from lockstep.generators import host_generators_kept, seed_host_generators

_ROWS_READ_TWICE = 32
# Images are read on threads, which torch's DataLoader never does. A Dataset that seeks in one file would mix them up.
_one_read_at_a_time = threading.Lock()


class CellStore(Store):
    """`cell_at(row)` gives an image, an encoded file or a path."""

    can_be_cached = False

    def __init__(self, cell_at: Callable[[int], Any], location: str, root: str | None) -> None:
        self.location = location
        self._cell_at = cell_at
        self._root = root or ""
        self._is_random = False

    def name(self, row: int) -> str:
        return f"{self.location}[{row}]"

    def read(self, row: int) -> bytes | np.ndarray:
        with _one_read_at_a_time:
            cell = self._cell_at(row)
            if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:  # as `datasets` stores an image
                cell = cell.get("bytes") or cell.get("path")
            if isinstance(cell, bytes):
                return cell
            if not isinstance(cell, str | os.PathLike):
                return source_of(cell, f"The image of {self.name(row)}")
        return Path(self._root, cell).read_bytes()

    def _seeded_read(self, row: int, seed: int) -> bytes:
        with host_generators_kept():
            seed_host_generators(seed)
            source = self.read(row)
        # Stored fingerprints cover a deep image's bytes, and not its values.
        return source if isinstance(source, bytes) else bytes(open_picture(source).pixels())

    def look_for_randomness(self, count: int) -> bool:
        """Whether some of the `count` rows give another image when read again. Fingerprints then leave images out."""
        for row in np.linspace(0, count - 1, min(_ROWS_READ_TWICE, count)).astype(int).tolist():
            try:
                self._is_random = self._seeded_read(row, 2 * row) != self._seeded_read(row, 2 * row + 1)
            except OSError:
                continue
            if self._is_random:
                break
        return self._is_random

    def content(self, row: int) -> bytes:
        return b"" if self._is_random else self._seeded_read(row, seed=0)

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        return xxhash.xxh3_128_hexdigest(rows.tobytes()), ""


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | numbers.Real | np.bool_)


def _listed(label: Any) -> list[Any] | None:
    """None unless it is a flat list, set, array or tensor."""
    if isinstance(label, np.ndarray | torch.Tensor):
        label = label.tolist()
    if isinstance(label, set | frozenset):
        label = sorted(label, key=str)
    if not isinstance(label, list | tuple):
        return None
    items = [item.item() if getattr(item, "shape", None) == () else item for item in label]
    return items if all(map(_is_scalar, items)) else None


def spelling(label: Any, where: Callable[[], str], *, takes_lists: bool) -> str:
    """As a table would have it."""
    if isinstance(label, np.ndarray | torch.Tensor) and (
        label.shape == () or (label.shape == (1,) and not takes_lists)
    ):
        label = label.item()
    if label is None:
        return ""
    if _is_scalar(label):
        return str(label).strip()
    items = _listed(label)
    if items is not None and takes_lists:
        return json.dumps(items)
    expected = "a number, a name or a flat list of them" if takes_lists else "one number or name"
    remedy = "" if items is None else " For several, give task='multilabel' or task='regression'."
    raise UsageError(f"The label of {where()} must be {expected}, and is {described(label)}.{remedy}")


def coded_labels(labels: Iterable[Any], store: Store, *, takes_lists: bool = False) -> Coded:
    return Coded.of(
        spelling(label, functools.partial(store.name, row), takes_lists=takes_lists) for row, label in enumerate(labels)
    )

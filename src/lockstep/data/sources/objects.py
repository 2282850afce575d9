"""Detects the kind of a data set that a caller hands to `fit`."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lockstep.config.objects import described
from lockstep.config.settings import SourceSettings
from lockstep.data.labels import LabelKind
from lockstep.data.samples import WHOLE, Samples, Splits
from lockstep.data.sources.arrow import arrow_samples
from lockstep.data.sources.frames import frame_splits
from lockstep.data.sources.own_dataset import dataset_samples
from lockstep.errors import UsageError


def _is_a(value: Any, package: str, name: str) -> bool:
    """A package that nobody has imported has made no object, so it is not imported to ask."""
    return package in sys.modules and isinstance(value, getattr(sys.modules[package], name))


def _require_map_style(given: Any, keyword: str) -> None:
    has_items = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    is_refused = isinstance(given, type | bytes | Mapping | torch.Tensor | IterableDataset)
    if is_refused or not has_items:
        remedy = " Give its .dataset: Lockstep makes the batches itself." if isinstance(given, DataLoader) else ""
        raise UsageError(
            f"{keyword}= takes a path, a map-style Dataset of (image, label) with a length, a datasets.Dataset or a "
            f"pandas DataFrame. It got {described(given)}.{remedy}"
        )


def _samples(given: Any, location: str, *, options: SourceSettings, kind: LabelKind) -> Samples:
    # Reading the Arrow table directly would leave out a transform that was set on the data set.
    if _is_a(given, "datasets", "Dataset") and given.format["type"] != "custom":
        samples = arrow_samples(given, ".", location, options=options, label_kind=kind)
        samples.store.can_be_cached = False  # after `select` or `map`, its files no longer tell what it holds
        return samples
    return dataset_samples(given, location, options=options, kind=kind)


def object_splits(given: Any, keyword: str, *, options: SourceSettings, kind: LabelKind) -> Splits:
    """`keyword` is the one that `given` came as."""
    if _is_a(given, "pandas", "DataFrame"):
        return frame_splits(given, keyword, options=options, kind=kind)
    read = functools.partial(_samples, options=options, kind=kind)
    if _is_a(given, "datasets", "DatasetDict"):
        return {str(name): functools.partial(read, split, f"{keyword}/{name}") for name, split in given.items()}
    _require_map_style(given, keyword)
    return {WHOLE: functools.partial(read, given, keyword)}

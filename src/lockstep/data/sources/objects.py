"""Detects the kind of a data set that a caller hands to `fit`."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lockstep.config.objects import described
from lockstep.config.settings import SourceSettings
from lockstep.data.labels import LabelKind
from lockstep.data.samples import WHOLE, Samples, Splits
from lockstep.data.sources.arrow import at_hand, tables_as_splits
from lockstep.data.sources.cells import CellStore
from lockstep.data.sources.frames import frame_splits
from lockstep.data.sources.own_dataset import IMAGE_KEYS, dataset_samples
from lockstep.data.sources.splits import read_under
from lockstep.data.text import header_key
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


def _is_plain_table(dataset: Any, image_column: str | None) -> bool:
    """Whether a datasets.Dataset's Arrow table can be read directly: it holds files or paths, and has no transform."""
    import pyarrow as pa

    if dataset.format["type"] == "custom":
        return False
    wanted = [header_key(image_column)] if image_column else IMAGE_KEYS
    columns = [column for column in dataset.features.arrow_schema if header_key(column.name) in wanted]
    holds_pixels = [
        isinstance(column.type, pa.ListType | pa.FixedSizeListType | pa.ExtensionType) for column in columns
    ]
    return not (columns and all(holds_pixels))


def _uncached(load: Callable[[], Samples]) -> Samples:
    samples = load()
    samples.store.can_be_cached = False  # after `select` or `map`, its files no longer tell what it holds
    return samples


def _splits(given: Any, keyword: str, *, options: SourceSettings, kind: LabelKind) -> Splits:
    if _is_a(given, "pandas", "DataFrame"):
        return frame_splits(given, keyword, options=options, kind=kind)
    if _is_a(given, "datasets", "DatasetDict"):
        parts = given
    else:
        _require_map_style(given, keyword)
        parts = {WHOLE: given}
    if all(
        _is_a(part, "datasets", "Dataset") and _is_plain_table(part, options.image_column) for part in parts.values()
    ):
        tables = tables_as_splits(at_hand(parts), ".", keyword, options=options, kind=kind)
        return {name: functools.partial(_uncached, load) for name, load in tables.items()}
    places = {name: keyword if name == WHOLE else f"{keyword}/{name}" for name in parts}
    return {
        str(name): functools.partial(dataset_samples, part, places[name], options=options, kind=kind)
        for name, part in parts.items()
    }


def object_splits(given: Any, keyword: str, *, options: SourceSettings, kind: LabelKind) -> Splits:
    """`keyword` is the one that `given` came as."""
    return read_under(options, kind, _splits(given, keyword, options=options, kind=kind))


def refuse_unclear_numbers(bare: Samples, named: Samples, *, named_by_caller: bool) -> None:
    """A Dataset with no `classes` gives bare numbers. Beside named classes, they must have one reading.

    ImageFolder sorts its folders as text, so its class 2 is the folder "10" if there are eleven or more.
    """
    if not (isinstance(bare.store, CellStore) and bare.numbered) or named.numbered or named.kind.holds == "numbers":
        return
    names = named.classes
    readings = [names] if named_by_caller else [names, sorted(names)]
    for index, name in enumerate(names):
        is_another_number = name.isdecimal() and int(name) != index
        if is_another_number or any(reading[index] != name for reading in readings):
            raise UsageError(
                f"The labels of {bare.store.location} are bare numbers, and it is not clear which of them is the class "
                f"{name!r} of {named.store.location}. Give that Dataset a `classes` list with the name of each number."
            )

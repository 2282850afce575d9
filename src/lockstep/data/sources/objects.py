"""Detects the kind of a data set that a caller hands to `fit`, and reads a DataFrame as a table file would be."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from lockstep.config.objects import describe_value
from lockstep.config.settings import SourceSettings
from lockstep.data.decode import has_image_extension
from lockstep.data.labels import LabelKind, header_key
from lockstep.data.samples import WHOLE, Coded, FileStore, Samples, Splits, Store
from lockstep.data.sources.arrow import at_hand, tables_as_splits
from lockstep.data.sources.columns import IMAGE_HEADERS, find_column, head_type
from lockstep.data.sources.own_dataset import IMAGE_KEYS, CellStore, dataset_samples, encode_labels
from lockstep.data.sources.records import HEAD_ROWS
from lockstep.data.sources.splits import Table, finish_splits
from lockstep.support.errors import UsageError


def _cells(frame: Any, column: int) -> list[Any]:
    """By position, whatever the frame's index. Every kind of missing value becomes None."""
    series = frame.iloc[:, column]
    return [None if is_missing else cell for cell, is_missing in zip(series.tolist(), series.isna(), strict=True)]


def _as_text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _is_image(cell: Any, root: str) -> bool:
    if isinstance(cell, str | os.PathLike):
        return has_image_extension(os.fspath(cell)) or os.path.isfile(os.path.join(root, cell))
    if isinstance(cell, dict):
        return "bytes" in cell
    return isinstance(cell, Image.Image | bytes) or getattr(cell, "ndim", 0) >= 2


def _store(cells: Sequence[Any], location: str, root: str) -> Store:
    if not all(isinstance(cell, str | os.PathLike) for cell in cells):
        return CellStore(cells.__getitem__, location, root)
    store = FileStore(root, location)  # which sees edits, so its images can be cached
    for cell in cells:
        store.append(os.fspath(cell))
    return store


def frame_splits(frame: Any, keyword: str, *, options: SourceSettings, kind: LabelKind) -> Splits:
    root = options.image_root or ""
    if any(frame.index.names) and set(frame.index.names).isdisjoint(frame.columns):  # such as a patient's id
        frame = frame.assign(**{str(name): frame.index.get_level_values(name) for name in frame.index.names if name})
    names = [str(name) for name in frame.columns]
    if frame.empty:
        raise UsageError(f"{keyword}= needs a DataFrame with rows of an image and a label, and this one is empty.")
    first_rows = frame.iloc[:HEAD_ROWS]
    pictured = [
        index for index in range(len(names)) if any(_is_image(cell, root) for cell in _cells(first_rows, index))
    ]
    image = find_column(
        names, options.image_column, usual=IMAGE_HEADERS, possible=pictured, flag="--image-column", source=keyword
    )
    if image is None:
        raise UsageError(
            f"{keyword}= needs a DataFrame with a column of images or of their paths, and none of {', '.join(names)} "
            "has any. Name it with image_column=, and the folder that its paths start from with image_root=."
        )
    top = [list(map(_as_text, _cells(first_rows, index))) for index in range(len(names))]
    others = [index for index in range(len(names)) if index != image]
    roles = head_type(kind)(source=keyword, names=names, cells=top, options=options, kind=kind).roles(image, others)
    if not roles.labels:
        raise UsageError(
            f"{keyword}= needs a DataFrame with a column of labels, and this one has only {', '.join(names)}. "
            f"{roles.reading.hint}".rstrip()
        )
    store = _store(_cells(frame, image), keyword, root)
    columns = [encode_labels(_cells(frame, index), store, takes_lists=kind.holds != "class") for index in roles.labels]

    def read_column(index: int) -> Coded:
        cells = _cells(frame, index)
        return encode_labels(cells, store) if index in roles.splits else Coded.of(map(_as_text, cells))

    table = Table(
        store=store,
        count=len(frame),
        roles=roles,
        source=roles.label_source(options),
        reading=roles.reading,
        labels=roles.join_labels(columns, store),
        read_column=read_column,
    )
    return table.to_splits(kind)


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
            f"pandas DataFrame. It got {describe_value(given)}.{remedy}"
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


def _load_uncached(load: Callable[[], Samples]) -> Samples:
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
        return {name: functools.partial(_load_uncached, load) for name, load in tables.items()}
    places = {name: keyword if name == WHOLE else f"{keyword}/{name}" for name in parts}
    return {
        str(name): functools.partial(dataset_samples, part, places[name], options=options, kind=kind)
        for name, part in parts.items()
    }


def object_splits(given: Any, keyword: str, *, options: SourceSettings, kind: LabelKind) -> Splits:
    """`keyword` is the one that `given` came as."""
    return finish_splits(options, kind, _splits(given, keyword, options=options, kind=kind))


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

"""One table of Hugging Face `datasets`, as samples."""

import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lockstep.config.settings import SourceSettings
from lockstep.data.class_map import told_apart
from lockstep.data.coded import Coded
from lockstep.data.labels import CLASS_LABELS, UNLABELLED, LabelKind
from lockstep.data.samples import WHOLE, Samples, Splits, Store, file_version
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, NO_CELLS, Roles, find_column
from lockstep.data.sources.heads import head_type
from lockstep.data.sources.labelling import labelled
from lockstep.data.sources.records import HEAD_ROWS
from lockstep.data.sources.split_column import IGNORED, divided, names_splits
from lockstep.data.text import header_key
from lockstep.errors import UsageError


class ArrowStore(Store):
    """One column of a memory-mapped data set, holding encoded images or their paths."""

    def __init__(self, dataset: Any, column: str, root: str, location: str) -> None:
        self.location = location
        self.root = root
        self._dataset = dataset.select_columns([column]).with_format("arrow")
        self._column = column

    def name(self, row: int) -> str:
        return f"{self.location}#{row}"

    def _value(self, row: int) -> bytes | str | None:
        value = self._dataset[int(row)].column(self._column)[0].as_py()
        if isinstance(value, dict):  # the Image feature of `datasets`
            return value.get("bytes") or value.get("path")
        return value

    def read(self, row: int) -> bytes:
        value = self._value(row)
        if isinstance(value, str):  # an image folder's rows hold only paths
            return Path(self.root, value).read_bytes()
        return value or b""

    def paths(self, rows: np.ndarray) -> Iterator[str] | None:
        import pyarrow as pa
        import pyarrow.compute

        cells = self._dataset[self._column]
        if pa.types.is_struct(cells.type) and "path" in cells.type.names:
            cells = pyarrow.compute.struct_field(cells, "path")
        if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)) or cells.null_count:
            return None
        return iter(cells.take(rows).to_pylist())

    def _outside_files(self, rows: np.ndarray) -> list[str]:
        """The paths of those rows that do not hold their image."""
        import pyarrow as pa
        import pyarrow.compute

        cells = self._dataset[self._column]
        if pa.types.is_struct(cells.type) and "path" in cells.type.names:
            if "bytes" in cells.type.names:
                rows = rows[pyarrow.compute.struct_field(cells, "bytes").is_null().to_numpy()[rows]]
            cells = pyarrow.compute.struct_field(cells, "path")
        if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
            return []
        return cells.take(rows).drop_null().to_pylist()

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        files = [file["filename"] for file in self._dataset.cache_files]
        if self.can_be_cached:
            files += [os.path.join(self.root, path) for path in self._outside_files(rows)]
        changes = [(os.path.abspath(file), file_version(file)) for file in files]
        local = xxhash.xxh3_128_hexdigest(ascii((self._column, changes)).encode())
        return xxhash.xxh3_128_hexdigest(rows.tobytes()), local


@dataclass
class _Column:
    name: str
    is_text: bool
    is_encoded_image: bool
    is_scalar: bool
    is_class_label: bool
    is_list: bool  # of scalars
    item_names: tuple[str, ...]  # of a list of ClassLabels


def _columns(dataset: Any) -> list[_Column]:
    import pyarrow as pa

    columns = []
    for name, field in zip(dataset.column_names, dataset.features.arrow_schema, strict=False):
        kind = field.type
        is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
        is_bytes = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
        is_image_feature = pa.types.is_struct(kind) and any(member.name in ("bytes", "path") for member in kind)
        item = kind.value_type if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) else None
        column = _Column(
            name,
            is_text=is_text,
            is_encoded_image=is_bytes or is_image_feature,
            is_scalar=is_text or pa.types.is_primitive(kind),
            is_class_label=type(dataset.features[name]).__name__ == "ClassLabel",
            is_list=item is not None and not pa.types.is_nested(item) and not pa.types.is_binary(item),
            item_names=tuple(told_apart(getattr(getattr(dataset.features[name], "feature", None), "names", []))),
        )
        columns.append(column)
    return columns


def _image_column(columns: list[_Column], wanted: str | None, location: str) -> _Column:
    names = [column.name for column in columns]
    encoded = [index for index, column in enumerate(columns) if column.is_encoded_image]
    paths = [
        index for index, column in enumerate(columns) if column.is_text and header_key(column.name) in IMAGE_HEADERS
    ]
    found = find_column(
        names, wanted, usual=IMAGE_HEADERS, possible=encoded or paths, flag="--image-column", source=location
    )
    if found is None:
        raise UsageError(f"{location} has no column of images among {', '.join(names)}. Name it with --image-column.")
    return columns[found]


def _spelled_list(items: list[Any] | None, column: _Column) -> str:
    if items is not None and column.item_names:
        if not all(item is not None and 0 <= item < len(column.item_names) for item in items):
            raise UsageError(f"The column {column.name} has the labels {items}, which are out of range. Mend them.")
        items = [column.item_names[item] for item in items]
    return "" if items is None else json.dumps(items, default=str)


def _coded(dataset: Any, column: _Column) -> Coded:
    import pyarrow as pa

    values = dataset.with_format("arrow")[column.name]
    if column.is_list:
        return Coded.of(_spelled_list(items, column) for items in values.to_pylist())
    encoded = values.cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
    spellings = encoded.dictionary.to_pylist()
    if column.is_class_label:
        names = {str(index): name for index, name in enumerate(dataset.features[column.name].names)}
        spellings = [names.get(spelling, "") for spelling in spellings]
    return Coded(spellings, encoded.indices.to_numpy())


def _roles(dataset: Any, columns: list[_Column], location: str, *, options: SourceSettings, kind: LabelKind) -> Roles:
    image = columns.index(_image_column(columns, options.image_column, location))
    top = dataset.select(range(min(HEAD_ROWS, len(dataset)))) if len(dataset) else dataset
    takes_lists = kind.holds != "class"
    cells = []
    possible = []
    for index, column in enumerate(columns):
        is_read = column.is_scalar or (column.is_list and takes_lists)
        coded = _coded(top, column) if is_read and index != image else None
        cells.append([coded.spellings[code] for code in coded.codes] if coded else [NO_CELLS])
        key = header_key(column.name)
        # Lists under a label's header must be refused, and not passed over for another column.
        is_misshapen_label = key in LABEL_HEADERS and options.reading != "legacy" and index != image
        if column.is_class_label or (coded and key not in (*IMAGE_HEADERS, "id", "index")) or is_misshapen_label:
            possible.append(index)
    declared = [
        index for index, column in enumerate(columns) if column.is_class_label or (column.item_names and takes_lists)
    ]
    names = [column.name for column in columns]
    head = head_type(kind)(source=location, names=names, cells=cells, options=options, kind=kind, declared=declared)
    roles = head.roles(image, possible)
    for index in (*roles.labels, *roles.kept):
        holds_lists = columns[index].is_list and index in roles.labels
        if not columns[index].is_scalar and not (holds_lists and takes_lists):
            remedy = "For several labels an image, give --task multilabel." if holds_lists else "Make it so."
            raise UsageError(
                f"The column {names[index]} of {location} does not hold one label a row. {remedy} Name any other "
                "column of labels with --label-column."
            )
    return roles


def _class_label_samples(store: ArrowStore, values: Any, classes: list[str]) -> Samples:
    """For a ClassLabel column, whose values already index `classes`."""
    labels = values.fill_null(UNLABELLED).to_numpy()
    wrong = np.flatnonzero((labels < UNLABELLED) | (labels >= len(classes)))
    if len(wrong):
        raise UsageError(f"{store.name(wrong[0])} has the label {labels[wrong[0]]}, which is out of range. Mend it.")
    return Samples.of(store, labels, told_apart(classes))


def _samples(
    dataset: Any, store: ArrowStore, columns: list[_Column], *, roles: Roles, options: SourceSettings, kind: LabelKind
) -> Samples:
    chosen = [columns[index] for index in roles.labels]
    if not chosen:
        return dataclasses.replace(Samples.unlabelled(store, len(dataset)), reading=roles.reading)
    if len(chosen) == 1 and chosen[0].is_class_label:
        values = dataset.with_format("arrow")[chosen[0].name]
        samples = _class_label_samples(store, values, classes=list(dataset.features[chosen[0].name].names))
        return dataclasses.replace(samples, reading=roles.reading)
    labels = roles.joined_labels([_coded(dataset, column) for column in chosen], store)
    source = dataclasses.replace(roles.label_source(options), declared=chosen[0].item_names if len(chosen) == 1 else ())
    return labelled(store, labels, kind=kind, source=source, reading=roles.reading)


def table_as_splits(
    dataset: Any, root: str, location: str, *, options: SourceSettings, kind: LabelKind, is_a_split: bool = False
) -> Splits:
    columns = _columns(dataset)
    roles = _roles(dataset, columns, location, options=options, kind=kind)
    store = ArrowStore(dataset, columns[roles.image].name, root=options.image_root or root, location=location)
    samples = _samples(dataset, store, columns, roles=roles, options=options, kind=kind)
    samples = roles.grouped(samples, lambda index: _coded(dataset, columns[index]))
    splits = {columns[index].name: _coded(dataset, columns[index]) for index in roles.splits}
    if is_a_split:  # a column that is not understood then decides nothing
        splits = {header: column for header, column in splits.items() if names_splits(column)}
    return divided(samples, splits, options=options)


def arrow_samples(
    dataset: Any, root: str, location: str, options: SourceSettings, kind: LabelKind = CLASS_LABELS
) -> Samples:
    """For a table that is one of several splits already."""
    splits = table_as_splits(dataset, root, location, options=options, kind=kind, is_a_split=True)
    if list(splits) != [WHOLE]:
        raise UsageError(
            f"{location} is a split, and has a column that divides it into {', '.join(splits)}. To use those, give it "
            f"alone as --data. To ignore the column, give --split-column {IGNORED}."
        )
    return splits[WHOLE]()

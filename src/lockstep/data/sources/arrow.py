"""Hugging Face `datasets`: the Hub, Parquet and Arrow files, and `save_to_disk` folders."""

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lockstep.config.settings import SourceSettings
from lockstep.console import log
from lockstep.data.labels import CLASS_LABELS, UNLABELLED, LabelKind
from lockstep.data.samples import TRAIN_NAMES, VAL_NAMES, WHOLE, Samples, Splits, Store, file_version
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, find_column
from lockstep.data.sources.hub import HubSet
from lockstep.data.text import header_key
from lockstep.errors import LockstepError, UsageError, brief, some
from lockstep.files import cache_folder

_SPLIT_NAMES = (*TRAIN_NAMES, *VAL_NAMES, "dev", "eval", "holdout")
_HUB_REMEDY = "Check the name and the network; a gated set needs `hf auth login`."
SUFFIXES = (".parquet", ".arrow")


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

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        files = [file["filename"] for file in self._dataset.cache_files]
        if len(rows) and isinstance(self._value(rows[0]), str):
            files += [os.path.join(self.root, str(self._value(row))) for row in rows]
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


def _columns(dataset: Any) -> list[_Column]:
    import pyarrow as pa

    columns = []
    for name, field in zip(dataset.column_names, dataset.features.arrow_schema, strict=False):
        kind = field.type
        is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
        is_bytes = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
        is_image_feature = pa.types.is_struct(kind) and any(member.name in ("bytes", "path") for member in kind)
        column = _Column(
            name,
            is_text=is_text,
            is_encoded_image=is_bytes or is_image_feature,
            is_scalar=is_text or pa.types.is_primitive(kind),
            is_class_label=type(dataset.features[name]).__name__ == "ClassLabel",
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


def _label_column(columns: list[_Column], wanted: str | None, *, image: _Column, location: str) -> _Column | None:
    names = [column.name for column in columns]
    scalars = [index for index, column in enumerate(columns) if column.is_scalar and column is not image]
    likely = [index for index in scalars if columns[index].is_class_label or header_key(names[index]) in LABEL_HEADERS]
    others = [index for index in scalars if header_key(names[index]) not in (*IMAGE_HEADERS, "id", "index")]
    found = find_column(
        names, wanted, usual=LABEL_HEADERS, possible=likely or others, flag="--label-column", source=location
    )
    if found is None:
        return None
    if found not in scalars:
        raise UsageError(f"The column {names[found]} of {location} does not hold one label a row. Give another.")
    return columns[found]


def _class_label_samples(store: ArrowStore, values: Any, classes: list[str]) -> Samples:
    """For a ClassLabel column, whose values already index `classes`."""
    labels = values.fill_null(UNLABELLED).to_numpy()
    wrong = np.flatnonzero((labels < UNLABELLED) | (labels >= len(classes)))
    if len(wrong):
        raise UsageError(f"{store.name(wrong[0])} has the label {labels[wrong[0]]}, which is out of range. Mend it.")
    # Classes may share a name, as ImageNet's crane the bird and crane the machine do.
    uses = Counter(classes)
    distinct = [name if uses[name] == 1 else f"{name} ({index})" for index, name in enumerate(classes)]
    return Samples.of(store, labels, distinct)


def arrow_samples(
    dataset: Any, root: str, location: str, options: SourceSettings, label_kind: LabelKind = CLASS_LABELS
) -> Samples:
    import pyarrow as pa

    columns = _columns(dataset)
    image = _image_column(columns, options.image_column, location)
    label = _label_column(columns, options.label_column, image=image, location=location)
    store = ArrowStore(dataset, image.name, root=options.image_root or root, location=location)
    if label is None:
        return Samples.unlabelled(store, len(dataset))
    values = dataset.with_format("arrow")[label.name]
    if label.is_class_label:
        return _class_label_samples(store, values, classes=list(dataset.features[label.name].names))
    encoded = values.cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
    interpreted = label_kind.interpret(encoded.dictionary.to_pylist(), lambda _: location)
    return Samples.coded(store, encoded.indices.to_numpy(), interpreted=interpreted, kind=label_kind)


def _data_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() in SUFFIXES else []
    # Only these places are searched, since listing every class folder of an image set is slow.
    folders = [path, *(path / name for name in ("data", *TRAIN_NAMES, *VAL_NAMES))]
    return [file for folder in folders for suffix in SUFFIXES for file in sorted(folder.glob(f"[!.]*{suffix}"))]


def _was_saved_to_disk(path: Path) -> bool:
    if (path / "dataset_dict.json").is_file():  # several splits
        return True
    return (path / "dataset_info.json").is_file() and (path / "state.json").is_file()


def is_arrow(path: Path) -> bool:
    return _was_saved_to_disk(path) or bool(_data_files(path))


def _split_of(relative_path: Path) -> str:
    """The first word that names a split, as in data/train-00000.parquet or testset.arrow."""
    for word in re.split(r"[^a-z]+", str(relative_path).lower()):
        name = word.removesuffix("set")
        if name in _SPLIT_NAMES:
            return name
    return WHOLE


def _load_local(path: Path, options: SourceSettings) -> Any:
    import datasets

    if _was_saved_to_disk(path):
        return datasets.load_from_disk(str(path))
    groups: dict[str, list[str]] = {}
    files = _data_files(path)
    for file in files:
        groups.setdefault(_split_of(file.relative_to(path)), []).append(str(file))
    if len(files) > 1:
        described = []
        for split, members in groups.items():
            file_names = [Path(member).name for member in members]
            described.append(f"{split} is {some(file_names, 2)}")
        log.info(f"{path}: {'; '.join(described)}")
    file_format = files[0].suffix.lower().removeprefix(".")
    cache_dir = str(cache_folder(options.cache_dir, "arrow"))
    # `datasets` calls any plain list of files "train".
    return {
        split: datasets.load_dataset(file_format, data_files=members, split="train", cache_dir=cache_dir)
        for split, members in groups.items()
    }


@contextlib.contextmanager
def _loading(location: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except LockstepError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot load {location}: {brief(error.__cause__ or error)}. {remedy}") from error


def _hub_samples(load: Callable[[], Any], location: str, options: SourceSettings, kind: LabelKind) -> Samples:
    with _loading(location, _HUB_REMEDY):
        dataset = load()
    return arrow_samples(dataset, ".", location, options=options, label_kind=kind)


def _hub_splits(location: str, options: SourceSettings, kind: LabelKind) -> Splits:
    with _loading(location, _HUB_REMEDY):
        loaders = HubSet(location.removeprefix("hf:"), options.cache_dir).splits()
    return {
        name: functools.partial(_hub_samples, load, f"{location}/{name}", options=options, kind=kind)
        for name, load in loaders.items()
    }


def arrow_splits(location: str, options: SourceSettings, kind: LabelKind) -> Splits:
    import datasets

    datasets.disable_progress_bars()
    if location.startswith("hf:"):
        return _hub_splits(location, options, kind)
    path = Path(location)
    root = str(path if path.is_dir() else path.parent)
    with _loading(location, "Check that its files are whole."):
        loaded = _load_local(path, options)
    splits = loaded if isinstance(loaded, dict) else {WHOLE: loaded}
    return {
        str(name): functools.partial(
            arrow_samples,
            split,
            root=root,
            location=location if name == WHOLE else f"{location}/{name}",
            options=options,
            label_kind=kind,
        )
        for name, split in splits.items()
    }

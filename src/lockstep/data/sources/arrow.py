"""Hugging Face `datasets`: the Hub, Parquet and Arrow files, and `save_to_disk` folders."""

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lockstep.config.settings import SourceSettings
from lockstep.console import log
from lockstep.data.labels import CLASS_LABELS, UNLABELLED, LabelKind
from lockstep.data.samples import TRAIN_NAMES, VAL_NAMES, WHOLE, Samples, Splits, Store
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, find_column, header_key
from lockstep.data.sources.hub import HubSet
from lockstep.errors import LockstepError, UsageError, brief, some
from lockstep.files import cache_folder

_SPLIT_NAMES = (*TRAIN_NAMES, *VAL_NAMES, "dev", "eval", "holdout")
_HUB_REMEDY = "Check the name and the network; a gated set needs `hf auth login`."
SUFFIXES = (".parquet", ".arrow")


class ArrowStore(Store):
    """One column of a memory-mapped data set, holding encoded images or their paths."""

    def __init__(self, dataset: Any, column: str, root: str, location: str) -> None:
        self.location, self._root = location, root
        self._dataset, self._column = dataset.select_columns([column]).with_format("arrow"), column

    def name(self, row: int) -> str:
        return f"{self.location}#{row}"

    def _value(self, row: int) -> bytes | str | None:
        value = self._dataset[int(row)].column(self._column)[0].as_py()
        return (value.get("bytes") or value.get("path")) if isinstance(value, dict) else value

    def read(self, row: int) -> bytes:
        value = self._value(row)
        if isinstance(value, str):  # an image folder's rows hold only paths
            return Path(self._root, value).read_bytes()
        return value or b""

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        files = [file["filename"] for file in self._dataset.cache_files]
        if len(rows) and isinstance(self._value(rows[0]), str):
            files += [os.path.join(self._root, str(self._value(row))) for row in rows]
        changes = [(file, os.stat(file).st_size, os.stat(file).st_mtime_ns) for file in files if os.path.exists(file)]
        local = xxhash.xxh3_128_hexdigest(ascii((self._column, changes)).encode())
        return xxhash.xxh3_128_hexdigest(rows.tobytes()), local


def arrow_samples(
    dataset: Any, root: str, location: str, options: SourceSettings, label_kind: LabelKind = CLASS_LABELS
) -> Samples:
    import pyarrow as pa

    names, kinds = dataset.column_names, [field.type for field in dataset.features.arrow_schema]
    features = [type(dataset.features[name]).__name__ for name in names]
    is_text = [pa.types.is_string(kind) or pa.types.is_large_string(kind) for kind in kinds]
    images = [
        i
        for i, kind in enumerate(kinds)
        if pa.types.is_binary(kind)
        or pa.types.is_large_binary(kind)
        or (pa.types.is_struct(kind) and {"bytes", "path"} & {field.name for field in kind})
    ] or [i for i, name in enumerate(names) if is_text[i] and header_key(name) in IMAGE_HEADERS]
    image = find_column(names, options.image_column, IMAGE_HEADERS, images, "--image-column", location)
    if image is None:
        raise UsageError(f"{location} has no column of images among {', '.join(names)}. Name it with --image-column.")
    scalars = [i for i, kind in enumerate(kinds) if i != image and (is_text[i] or pa.types.is_primitive(kind))]
    labelled = [i for i in scalars if features[i] == "ClassLabel" or header_key(names[i]) in LABEL_HEADERS]
    others = [i for i in scalars if header_key(names[i]) not in (*IMAGE_HEADERS, "id", "index")]
    label = find_column(names, options.label_column, LABEL_HEADERS, labelled or others, "--label-column", location)
    store = ArrowStore(dataset, names[image], options.image_root or root, location)
    if label is None:
        return Samples.unlabelled(store, len(dataset))
    if label not in scalars:
        raise UsageError(f"The column {names[label]} of {location} does not hold one label a row. Give another.")
    column = dataset.with_format("arrow")[names[label]]
    if features[label] == "ClassLabel":
        classes, labels = list(dataset.features[names[label]].names), column.fill_null(UNLABELLED).to_numpy()
        if len(wrong := np.flatnonzero((labels < UNLABELLED) | (labels >= len(classes)))):
            raise UsageError(
                f"{store.name(wrong[0])} has the label {labels[wrong[0]]}, which is out of range. Mend it."
            )
        uses = Counter(classes)  # ImageNet has two cranes
        return Samples.of(store, labels, [n if uses[n] == 1 else f"{n} ({i})" for i, n in enumerate(classes)])
    encoded = column.cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
    interpreted = label_kind.interpret(encoded.dictionary.to_pylist(), lambda _: location)
    return Samples.coded(store, encoded.indices.to_numpy(), interpreted=interpreted, kind=label_kind)


def _data_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() in SUFFIXES else []
    # Only these places are searched, since listing every class folder of an image set is slow.
    folders = [path, *(path / name for name in ("data", *TRAIN_NAMES, *VAL_NAMES))]
    return [file for folder in folders for suffix in SUFFIXES for file in sorted(folder.glob(f"[!.]*{suffix}"))]


def _was_saved_to_disk(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or (
        (path / "dataset_info.json").is_file() and (path / "state.json").is_file()
    )


def is_arrow(path: Path) -> bool:
    return _was_saved_to_disk(path) or bool(_data_files(path))


def _load_local(path: Path, options: SourceSettings) -> Any:
    import datasets

    if _was_saved_to_disk(path):
        return datasets.load_from_disk(str(path))
    groups: dict[str, list[str]] = {}
    files = _data_files(path)
    for file in files:
        words = re.split(r"[^a-z]+", str(file.relative_to(path)).lower())
        split = next((name for word in words if (name := word.removesuffix("set")) in _SPLIT_NAMES), None)
        groups.setdefault(split or WHOLE, []).append(str(file))
    if len(files) > 1:
        log.info(
            f"{path}: "
            + "; ".join(f"{name} is {some([Path(f).name for f in members], 2)}" for name, members in groups.items())
        )
    load = functools.partial(
        datasets.load_dataset, files[0].suffix.lower()[1:], cache_dir=str(cache_folder(options.cache_dir, "arrow"))
    )
    return {split: load(data_files=members, split="train") for split, members in groups.items()}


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

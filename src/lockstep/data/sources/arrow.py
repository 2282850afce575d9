"""Hugging Face `datasets`: the Hub, Parquet and Arrow files, and `save_to_disk` folders."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lockstep.config.settings import SourceSettings
from lockstep.data.class_map import disambiguate
from lockstep.data.labels import CLASS_LABELS, UNLABELLED, LabelKind, header_key
from lockstep.data.samples import WHOLE, Coded, Samples, Splits, Store, doubt, file_version
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, NO_CELLS, Roles, find_column, head_type
from lockstep.data.sources.folders import count_image_files, files_by_split, was_saved_to_disk
from lockstep.data.sources.records import HEAD_ROWS
from lockstep.data.sources.split_names import IGNORED
from lockstep.data.sources.splits import Table
from lockstep.formats.caches import cache_entry, download_folder
from lockstep.support.console import log
from lockstep.support.errors import LockstepError, UsageError, brief, require_extra, some
from lockstep.support.files import hold_lock, write_json

_HUB_REMEDY = "Check the name and the network; a gated set needs `hf auth login`."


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
            item_names=tuple(disambiguate(getattr(getattr(dataset.features[name], "feature", None), "names", []))),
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


def _format_list(items: list[Any] | None, column: _Column) -> str:
    if items is not None and column.item_names:
        if not all(item is not None and 0 <= item < len(column.item_names) for item in items):
            raise UsageError(f"The column {column.name} has the labels {items}, which are out of range. Mend them.")
        items = [column.item_names[item] for item in items]
    return "" if items is None else json.dumps(items, default=str)


def _read_column(dataset: Any, column: _Column) -> Coded:
    import pyarrow as pa

    values = dataset.with_format("arrow")[column.name]
    if column.is_list:
        return Coded.of(_format_list(items, column) for items in values.to_pylist())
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
        coded = _read_column(top, column) if is_read and index != image else None
        cells.append([coded.spellings[code] for code in coded.codes] if coded else [NO_CELLS])
        key = header_key(column.name)
        # Lists under a label's header must be refused, and not passed over for another column.
        is_misshapen_label = key in LABEL_HEADERS and index != image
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
    return Samples.of(store, labels, disambiguate(classes))


def table_as_splits(
    dataset: Any, root: str, location: str, *, options: SourceSettings, kind: LabelKind, is_a_split: bool = False
) -> Splits:
    columns = _columns(dataset)
    roles = _roles(dataset, columns, location, options=options, kind=kind)
    store = ArrowStore(dataset, columns[roles.image].name, root=options.image_root or root, location=location)
    chosen = [columns[index] for index in roles.labels]
    labels: Coded | Samples | None
    if len(chosen) == 1 and chosen[0].is_class_label:
        values = dataset.with_format("arrow")[chosen[0].name]
        labels = _class_label_samples(store, values, classes=list(dataset.features[chosen[0].name].names))
    else:
        labels = roles.join_labels([_read_column(dataset, column) for column in chosen], store)
    declared = chosen[0].item_names if len(chosen) == 1 else ()
    table = Table(
        store=store,
        count=len(dataset),
        roles=roles,
        source=dataclasses.replace(roles.label_source(options), declared=declared),
        reading=roles.reading,
        labels=labels,
        read_column=lambda index: _read_column(dataset, columns[index]),
    )
    return table.to_splits(kind, is_a_split=is_a_split)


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


# Fetches an `hf:` data set one split at a time, each when it is first read. `load_dataset` fetches and converts every
# split, whichever is asked for. Here each split is built in a cache folder of its own, where `datasets` also finds it
# again when the Hub cannot be reached.


def _is_built(builder: Any) -> bool:
    return Path(builder.cache_dir, "dataset_info.json").is_file()


def _download_manager(builder: Any, split: str, folder: Path) -> Any:
    """Downloads the files of `split`, and leaves the others as URLs.

    The builder can then still look at their names and headers. It takes column types from the first split, and an
    image folder's classes from all of them, so a split that was built alone could have other labels.
    """
    import datasets

    files = builder.config.data_files
    unused = {file for members in files.values() for file in members} - set(files[split])
    # An image folder has labels only if all its paths are equally deep, and a remote zip's differ from a local one's.
    unused = {file for file in unused if not file.lower().endswith(".zip")}
    streaming = datasets.StreamingDownloadManager(base_path=builder.base_path)

    def divided(paths: Any, if_used: Callable[[Any], Any], if_unused: Callable[[Any], Any]) -> Any:
        """`paths` is one path, a list of them, or a dict of either."""
        if isinstance(paths, dict):
            return {name: divided(members, if_used, if_unused) for name, members in paths.items()}
        listed = [paths] if isinstance(paths, str) else paths
        if unused.issuperset(listed):
            return if_unused(paths)
        return if_used(paths)

    class OneSplit(datasets.DownloadManager):
        def download(self, paths: Any) -> Any:
            return divided(paths, super().download, streaming.download)

        def extract(self, paths: Any) -> Any:
            return divided(paths, super().extract, streaming.extract)

    config = datasets.DownloadConfig(cache_dir=folder / "downloads", use_etag=False)
    return OneSplit(download_config=config, base_path=builder.base_path, record_checksums=False)


def _build_only(builder: Any, split: str, folder: Path) -> None:
    """`datasets` has no argument for this, so the other splits are hidden from the builder."""
    all_generators = builder._split_generators

    def wanted_generators(manager: Any) -> list[Any]:
        generators = all_generators(manager)
        wanted = {split}
        if builder.info.features is None:  # CSV: the types come from converting the first split
            wanted.add(str(generators[0].name))
        for other in set(builder.info.splits or ()) - wanted:
            del builder.info.splits[other]  # the card's row counts are still checked for the rest
        return [generator for generator in generators if str(generator.name) in wanted]

    builder._split_generators = wanted_generators
    builder.info.size_in_bytes = None  # or the disk must have room for every split
    builder.download_and_prepare(dl_manager=_download_manager(builder, split, folder))


class HubSet:
    """`spelled` is NAME or NAME:CONFIG. With no cache folder chosen, Hugging Face's own is used."""

    def __init__(self, spelled: str, cache_dir: str | None) -> None:
        import datasets

        self._name, _, self._configuration = spelled.partition(":")
        self._downloads: Path | None = None
        self._arrow = Path(datasets.config.HF_DATASETS_CACHE).expanduser()
        if cache_dir or os.environ.get("LOCKSTEP_CACHE"):
            home = download_folder(cache_dir, "huggingface").absolute()
            self._downloads = home / "hub"
            self._arrow = home / "datasets"
        self._by_split = self._arrow / "lockstep" / xxhash.xxh3_64_hexdigest(ascii(spelled).encode())

    @contextlib.contextmanager
    def _builder(self, arrow_folder: Path) -> Iterator[Any]:
        import datasets
        from huggingface_hub import constants

        # `cache_dir` moves only the Arrow files, and `datasets` has no argument for the Hub's.
        usual = constants.HF_HUB_CACHE
        constants.HF_HUB_CACHE = str(self._downloads or usual)
        try:
            yield datasets.load_dataset_builder(self._name, self._configuration or None, cache_dir=str(arrow_folder))
        finally:
            constants.HF_HUB_CACHE = usual

    def _load(self, split: str) -> Any:
        folder = self._by_split / split
        with self._builder(folder) as builder:
            if not _is_built(builder):
                _build_only(builder, split, folder)
            return builder.as_dataset(split)

    def _loaders(self, names: list[str]) -> dict[str, Callable[[], Any]]:
        return {name: functools.partial(self._load, name) for name in names}

    def splits(self) -> dict[str, Callable[[], Any]]:
        # Offline, a split that was never fetched must still be known, or another would validate in its place.
        listing = self._by_split / "splits.json"
        try:
            with self._builder(self._arrow) as whole:
                files = whole.config.data_files  # None where `datasets` fell back on its cache
        except Exception:
            if not listing.is_file():
                raise
            files = None
        if files is None and listing.is_file():
            return self._loaders(json.loads(listing.read_text()))
        if _is_built(whole):
            listing.unlink(missing_ok=True)  # so that an offline start reads this copy too
            return {str(name): functools.partial(whole.as_dataset, name) for name in whole.info.splits}
        names = [str(name) for name in files]
        self._by_split.mkdir(parents=True, exist_ok=True)
        with hold_lock(self._by_split / ".lock"):  # nodes may share this folder
            write_json(listing, names)
        return self._loaders(names)


@contextlib.contextmanager
def _loading(location: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except LockstepError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot load {location}: {brief(error.__cause__ or error)}. {remedy}") from error


def _load_local(path: Path, options: SourceSettings) -> dict[str, Any]:
    import datasets

    if was_saved_to_disk(path):
        loaded = datasets.load_from_disk(str(path))
        return loaded if isinstance(loaded, dict) else {WHOLE: loaded}
    groups = files_by_split(path)
    if path.is_dir():
        described = [f"{split} is {some([file.name for file in files], 2)}" for split, files in groups.items()]
        log.info(f"{path}: {'; '.join(described)}")
    # `datasets` knows a file by its path and modification time alone, and would serve its copy of a replaced one.
    versions = [file_version(str(file)) for files in groups.values() for file in files]
    cache_dir = str(cache_entry(options.cache_dir, "arrow", xxhash.xxh3_64_hexdigest(ascii(versions).encode())))
    # `datasets` calls any plain list of files "train".
    return {
        split: datasets.load_dataset(
            files[0].suffix.lower().removeprefix("."),
            data_files=list(map(str, files)),
            split="train",
            cache_dir=cache_dir,
        )
        for split, files in groups.items()
    }


def _doubt_hidden_images(folder: Path, rows: int, options: SourceSettings) -> None:
    """A stray Parquet file must not stand in for the folder of images that it lies in."""
    if options.layout != "arrow" and count_image_files(folder, most=rows + 1) > rows:
        doubt(
            f"{folder} has Parquet or Arrow files with {rows:,} rows, and more image files than that. To read those "
            "rows, give --layout arrow. To read the image files, give --layout classes.",
        )


def _one_split(load: Callable[[], Any], root: str, location: str, options: SourceSettings, kind: LabelKind) -> Samples:
    return arrow_samples(load(), root, location, options=options, kind=kind)


def tables_as_splits(
    loaders: Mapping[str, Callable[[], Any]], root: str, location: str, *, options: SourceSettings, kind: LabelKind
) -> Splits:
    """A table is loaded only when its split is asked for, unless it is the only one: a column may then divide it."""
    places = {name: location if name == WHOLE else f"{location}/{name}" for name in loaders}
    if len(loaders) == 1:
        ((name, load),) = loaders.items()
        splits = table_as_splits(load(), root, places[name], options=options, kind=kind)
        return {name: splits[WHOLE]} if list(splits) == [WHOLE] else splits
    return {
        name: functools.partial(_one_split, load, root, places[name], options=options, kind=kind)
        for name, load in loaders.items()
    }


def _from_hub(load: Callable[[], Any], location: str) -> Any:
    with _loading(location, _HUB_REMEDY):
        return load()


def at_hand(tables: Mapping[Any, Any]) -> dict[str, Callable[[], Any]]:
    """Loaders of tables that are loaded already."""
    return {str(name): functools.partial(tables.__getitem__, name) for name in tables}


def arrow_splits(location: str, options: SourceSettings, kind: LabelKind) -> Splits:
    require_extra(f"Reading {location}", "datasets", "datasets")
    import datasets

    datasets.disable_progress_bars()
    if location.startswith("hf:"):
        with _loading(location, _HUB_REMEDY):
            remote = HubSet(location.removeprefix("hf:"), options.cache_dir).splits()
        loaders = {name: functools.partial(_from_hub, load, f"{location}/{name}") for name, load in remote.items()}
        return tables_as_splits(loaders, ".", location, options=options, kind=kind)
    path = Path(location)
    with _loading(location, "Check that its files are whole."):
        tables = _load_local(path, options)
    if path.is_dir():
        _doubt_hidden_images(path, sum(map(len, tables.values())), options)
    root = str(path if path.is_dir() else path.parent)
    return tables_as_splits(at_hand(tables), root, location, options=options, kind=kind)

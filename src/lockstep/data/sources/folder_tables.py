"""Finds the tables in a folder that label its images, and weighs them against the folders beside them."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep.config.parsing import join_row
from lockstep.config.settings import SourceSettings
from lockstep.data.labels import LabelKind, NamedLabels, header_key, words
from lockstep.data.samples import WHOLE, Coded, FileStore, LeftOut, Samples, Splits, doubt
from lockstep.data.sources.columns import LABEL_HEADERS, NO_COLUMN, ONE_HOT
from lockstep.data.sources.folders import Exclusion, count_image_files, entries, holds_images, list_images, subfolders
from lockstep.data.sources.path_labels import find_class_folders, is_part, label_by_folders, repeats_folders
from lockstep.data.sources.records import number_lines, peek
from lockstep.data.sources.split_lists import suggest_split_table
from lockstep.data.sources.split_names import IGNORED, by_split, is_training, may_be_splits, names_a_split, split_word
from lockstep.data.sources.tables import count_named, table_splits
from lockstep.formats.delivery import is_as_written, kind_of
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.support.files import open_text

NAMES = ("metadata.jsonl", "metadata.csv", "_classes.csv")
_TINY_IMAGENET = "val_annotations.txt"  # a file name, a class and a box a row, with no header
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".txt")
_NO_TABLES = re.compile("readme|licen|submission", re.IGNORECASE)
_MOST_FOLDERS_SEARCHED = 20  # more are classes
_MOST_TABLES = 16  # in one folder. More are notes on single images
_FEWEST_BYTES_A_ROW = 2
_LIST_BYTES_TRIED = 4096
_FEWEST_NAMED = 5  # a short list of numbered classes may name numbered images by chance
_OR_CLASSES = "If the folders beside it are the classes, give --layout classes."


def label_files(folder: str) -> list[Path]:
    found = [Path(entry.path) for entry in entries(folder) if entry.name.lower() in NAMES]
    images = os.path.join(folder, "images")
    # A common script sorts these images into class folders, and leaves the file behind.
    if os.path.isfile(Path(folder, _TINY_IMAGENET)) and os.path.isdir(images) and holds_images(images):
        found.append(Path(folder, _TINY_IMAGENET))
    return found


def _declares_labels(table: Path) -> bool:
    """Whether it follows Hugging Face's convention, with a file_name and a column that is named as labels are."""
    with open_text(table) as file:
        head, _ = peek(number_lines(file, table))
    keys = {header_key(cell) for line in head[:1] for cell in re.split(r"[,;:\t|]", line)}
    return "filename" in keys and not keys.isdisjoint(LABEL_HEADERS)


def _may_hold_classes(folder: str) -> bool:
    children = subfolders(folder)
    splits = [child for child in children if names_a_split(os.path.basename(child))]
    others = (child for child in children if child not in splits and not is_part(os.path.basename(child)))
    with_images = itertools.islice((child for child in others if count_image_files(Path(child), 1)), 2)
    return len(list(with_images)) > 1 or any(map(_may_hold_classes, splits))


def _folders_of_rows(samples: Samples, level: int) -> Coded:
    """The name of each image's folder at that level; -1 is the one that it lies in."""
    paths = samples.store.paths(samples.rows) or ()
    return Coded.of((os.path.normpath(path).split("/")[:-1] or [""])[level] for path in paths)


def _agrees_with_folders(splits: Splits) -> bool:
    """Whether the labels only repeat the folders, by their names or by numbers."""
    if list(splits) != [WHOLE]:
        return False
    samples = splits[WHOLE]()
    if samples.kind.holds != "class":
        return False
    folders = _folders_of_rows(samples, level=-1)
    if not samples.numbered and set(samples.classes) != set(folders.spellings):
        return False
    return repeats_folders(samples.labels, folders)


def _with_unlisted(splits: Splits, folder: str, options: SourceSettings) -> Splits:
    """Counts the images that the table leaves out."""
    loaded = {name: load() for name, load in splits.items()}
    store = next(iter(loaded.values())).store
    assert isinstance(store, FileStore)
    listed = {os.path.normpath(store.name(row)) for row in range(len(store))}
    paths, walk = list_images(folder, Exclusion(options.exclude, folder))
    unlisted = [path for path in paths if os.path.normpath(os.path.join(folder, path)) not in listed]
    left_out = [LeftOut(len(unlisted), f"images that it does not list ({some(unlisted, 3)})", warns=True)]
    left_out += [part for part in walk.left_out if part.warns]
    return {
        name: functools.partial(dataclasses.replace, samples, reading=samples.reading.leaving_out(*left_out))
        for name, samples in loaded.items()
    }


def _by_first_folder(splits: Splits) -> Splits:
    """For one table above train/ and test/."""
    if list(splits) != [WHOLE]:
        return splits
    samples = splits[WHOLE]()
    folders = _folders_of_rows(samples, level=0)
    if not all(map(names_a_split, folders.spellings)):
        return splits
    return by_split(samples, folders, "splits by the first folder of each path")


def _read(table: Path, options: SourceSettings, kind: LabelKind) -> Splits:
    label_column = options.label_column
    if table.name == _TINY_IMAGENET and label_column is None:
        label_column = "2"
    return table_splits(table, None, options.image_column, label_column=label_column, kind=kind, options=options)


def open_label_file(folder: str, options: SourceSettings, kind: LabelKind) -> Splits | None:
    """None if the folder has no file of labels, or its class folders are what labels it."""
    if options.layout == "classes" or options.class_depth or options.label_pattern:
        return None
    tables = label_files(folder)
    if not tables:
        return None
    if len(tables) > 1:
        raise UsageError(f"{folder} has {some([table.name for table in tables])}. Keep one, or give it as --data.")
    table = tables[0]
    is_chosen = options.layout == "table" or bool(options.label_column) or kind.holds != "class"
    if is_chosen or not _may_hold_classes(folder):
        return _by_first_folder(_with_unlisted(_read(table, options, kind), folder, options))
    if not _declares_labels(table):
        return None  # it is then weighed as any other table is
    try:
        splits = _read(table, options, kind)
    except UsageError as error:
        raise UsageError(f"{error} {_OR_CLASSES}") from error
    if _agrees_with_folders(splits):
        return None
    log.warning(
        f"The labels come from {table}, and not from the folders beside it. If those are the classes, give --layout "
        "classes. --layout table silences this."
    )
    return _by_first_folder(_with_unlisted(splits, folder, options))


def list_files(folder: str, suffixes: tuple[str, ...] = _TABLE_SUFFIXES) -> list[Path]:
    """In `folder`, and in the few folders just below it."""
    children = subfolders(folder)
    found: list[Path] = []
    for place in (folder, *(children if len(children) <= _MOST_FOLDERS_SEARCHED else ())):
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(place) if name.lower().endswith(suffixes) and name[0] != "."]
            found += [Path(place, name) for name in sorted(names) if len(names) <= _MOST_TABLES]
    return [path for path in found if not _NO_TABLES.search(path.name) and path.is_file()]


def says_splits(table: Path) -> bool:
    """As train_test_split does. train_split is one of them."""
    own = words(table.stem)
    is_one = sum(map(names_a_split, own)) == 1
    return "partition" in own or (not {"split", "splits"}.isdisjoint(own) and not is_one)


@dataclass(frozen=True, kw_only=True)
class _EveryColumn(SourceSettings):
    @property
    def keeps_every_column(self) -> bool:
        return True


@dataclass(frozen=True)
class _Found:
    """A table that names images of the folder."""

    path: Path
    root: str | None
    folder: str

    @property
    def split(self) -> str | None:
        word = split_word(self.path.stem) or split_word(os.path.relpath(self.path.parent, self.folder))
        return word and ("train" if is_training(word) else {"val": "val", "tes": "test"}.get(word[:3], word))

    @property
    def is_list(self) -> bool:
        """Of names alone."""
        with open_text(self.path) as file:
            return not re.search(r"[,;:|\s]", "".join(file.read(_LIST_BYTES_TRIED).splitlines()))

    @property
    def flags(self) -> list[str]:
        return ["--data", str(self.path), *(["--image-root", self.root] if self.root else [])]

    def read(self, options: SourceSettings, kind: LabelKind) -> Splits:
        return table_splits(
            self.path, self.root, options.image_column, options.label_column, kind=kind, options=options
        )

    def read_columns(self, options: SourceSettings) -> Samples:
        plain = _EveryColumn(image_column=options.image_column, exclude=options.exclude, split_column=IGNORED)
        return table_splits(self.path, self.root, plain.image_column, NO_COLUMN, options=plain)[WHOLE]()


def _find_tables(folder: str, options: SourceSettings, *, must_name_most: bool) -> list[_Found]:
    exclusion = Exclusion(options.exclude, folder)
    tables = [table for table in list_files(folder) if not exclusion.covers(str(table))]
    tables = [table for table in tables if not (kind_of(table) and is_as_written(table))]  # as predictions are
    most_named = sum(table.stat().st_size for table in tables) // _FEWEST_BYTES_A_ROW
    if not tables or (must_name_most and count_image_files(Path(folder), 2 * most_named + 1) > 2 * most_named):
        return []
    found: list[_Found] = []
    for table in tables:
        roots = [None] if table.parent == Path(folder) else [None, folder]
        least = 1 if _Found(table, None, folder).split else _FEWEST_NAMED
        naming = (_Found(table, root, folder) for root in roots if count_named(table, root, options) >= least)
        found += itertools.islice(naming, 1)
    return found


def _speaks_against_folders(table: Samples, options: SourceSettings, kind: LabelKind) -> bool:
    """Unless it has no column that could hold labels, or one that repeats the folders."""
    may_be_unique = kind.holds == "numbers"  # as captions and ids are, and classes never
    columns = [
        column.codes[table.rows]
        for header, column in table.columns.items()
        if len(column.spellings) > 1 and not may_be_splits(header, column.spellings)
        if len(column.spellings) < len(table) or (may_be_unique and not header_key(header).endswith(("id", "index")))
    ]
    folders = find_class_folders(table, options)
    return bool(columns) and not (folders and any(repeats_folders(column, folders) for column in columns))


def _doubt_folders(tables: Sequence[_Found], folder: str, options: SourceSettings, kind: LabelKind) -> None:
    read = []
    for table in tables:
        try:
            read.append(table.read_columns(options))
        except UsageError as error:
            doubt(f"{error} {_OR_CLASSES}")
    named = len({os.path.normpath(part.name(index)) for part in read for index in range(len(part))})
    against = [part.store.location for part in read if _speaks_against_folders(part, options, kind)]
    if against and len(against) == sum(bool(part.columns) for part in read):
        images = len(list_images(folder, Exclusion(options.exclude, folder))[0])
        if 2 * named > images:
            doubt(
                f"{some(against, 3)} names {named:,} of the {images:,} images in {folder}, and no column repeats their "
                f"folders. If it holds the labels, give --layout table. {_OR_CLASSES}"
            )


def _read_like(table: _Found, train: Samples, options: SourceSettings, kind: LabelKind) -> Samples:
    """With training's label columns. A test table that lacks them has no labels, whatever else it holds."""
    headers = train.kind.source.headers if isinstance(train.kind, NamedLabels) else ()
    options = dataclasses.replace(options, split_column=IGNORED)
    if headers and all(headers):
        images = table.read_columns(options)
        if not set(map(header_key, headers)) <= set(map(header_key, images.columns)):
            return images
        several = ONE_HOT if kind.holds == "class" else join_row(headers)
        options = dataclasses.replace(options, label_column=headers[0] if len(headers) == 1 else several)
    kind = kind.knowing(train.classes)
    return label_by_folders(table.read(options, kind)[WHOLE](), options, kind)


def _choose_tables(tables: Sequence[_Found], folder: str) -> dict[str, _Found]:
    """By split."""
    by_name = [table for table in tables if table.split]
    are_splits = any(table.split == "train" for table in by_name)
    chosen = by_name if are_splits else tables
    labelled = {table.split for table in chosen if not table.is_list}
    chosen = [table for table in chosen if not (table.is_list and table.split in labelled)]
    splits = {str(table.split) if are_splits else WHOLE: table for table in reversed(chosen)}
    if len(splits) == len(chosen):
        return dict(reversed(splits.items()))
    flags = (splits.get("train") or splits[WHOLE]).flags
    if held_out := splits.get("val") or splits.get("test"):
        flags += ["--val-data", str(held_out.path)]
    raise UsageError(
        f"Several tables in {folder} name its images: {some([str(table.path) for table in chosen])}. In place of the "
        f"folder, name the one with the labels. For the first, give {shlex.join(flags)}."
    )


def _refuse_bare_lists(lists: dict[str, _Found], found: Sequence[_Found]) -> None:
    """If another table may have the labels that they lack."""
    others = [table for table in found if not table.split and not table.is_list]
    if "train" in lists and lists["train"].is_list and others:
        largest = max(others, key=lambda table: table.path.stat().st_size)
        flags = [*largest.flags, "--train-list", str(lists["train"].path)]
        if held_out := lists.get("val") or lists.get("test"):
            flags += ["--val-list", str(held_out.path)]
        raise UsageError(
            f"{lists['train'].path} has names alone. For the labels in {largest.path.name}, in place of the folder "
            f"give {shlex.join(flags)}."
        )


def _doubt_split_table(samples: Samples, folder: str, options: SourceSettings) -> None:
    for table in filter(says_splits, list_files(folder)):
        if not (options.split_table or options.split_column) and (flags := suggest_split_table(samples, table)):
            doubt(
                f"{table} seems to hold the splits of {samples.store.location}. To use them, with any values as its "
                f"authors meant them, give {flags}. To ignore it, give --split-column {IGNORED}."
            )


def open_other_tables(folder: str, options: SourceSettings, kind: LabelKind) -> Splits | None:
    """Those of any name. None if the folder has none that names its images, or its class folders are what labels it."""
    if options.layout in ("classes", "splits") or options.class_depth or options.label_pattern:
        return None
    if any(label_files(child) for child in subfolders(folder)[:_MOST_FOLDERS_SEARCHED] if split_word(Path(child).name)):
        return None  # each split reads its own
    is_chosen = options.layout == "table" or bool(options.label_column)
    has_rival = not is_chosen and _may_hold_classes(folder)
    if has_rival and options.label_column == NO_COLUMN:
        return None
    found = _find_tables(folder, options, must_name_most=has_rival)
    found = [table for table in found if not says_splits(table.path)] or found
    if has_rival:
        _doubt_folders(found, folder, options, kind)
    if has_rival or not found:
        return None
    tables = _choose_tables(found, folder)
    name = WHOLE if WHOLE in tables else "train"
    if options.label_column:
        _refuse_bare_lists(tables, found)
    splits = tables[name].read(options, kind)
    if list(splits) != [WHOLE]:
        return splits
    train = label_by_folders(splits[WHOLE](), options, kind)
    if not train.classes and options.label_column is None:
        _refuse_bare_lists(tables, found)
    if name == WHOLE:
        if not options.split_table and any(map(says_splits, list_files(folder))):
            _doubt_split_table(tables[name].read_columns(options), folder, options)
        return _by_first_folder({WHOLE: lambda: train})
    others = {split: functools.partial(_read_like, table, train, options, kind) for split, table in tables.items()}
    return others | {"train": lambda: train}

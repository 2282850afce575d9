"""A folder whose labels are in a file inside it: Hugging Face's metadata, Roboflow's classes, Tiny ImageNet's val/."""

import dataclasses
import functools
import os
import re
from pathlib import Path

import numpy as np

from lockstep.config.settings import SourceSettings
from lockstep.console import log
from lockstep.data.coded import Coded
from lockstep.data.labels import LabelKind
from lockstep.data.reading import LeftOut
from lockstep.data.samples import WHOLE, FileStore, Samples, Splits
from lockstep.data.sources.columns import LABEL_HEADERS
from lockstep.data.sources.records import numbered_lines, peek
from lockstep.data.sources.split_column import by_split
from lockstep.data.sources.split_words import names_a_split
from lockstep.data.sources.tables import table_splits
from lockstep.data.sources.walking import Walk, entries, holds_images, subfolders
from lockstep.data.text import header_key
from lockstep.errors import UsageError, some
from lockstep.files import open_text

NAMES = ("metadata.jsonl", "metadata.csv", "_classes.csv")
_TINY_IMAGENET = "val_annotations.txt"  # a file name, a class and a box a row, with no header
_SHARD = re.compile(r"(part|shard|batch|chunk|images?|imgs?|data)[-_ ]?[0-9]*", re.IGNORECASE)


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
        head, _ = peek(numbered_lines(file, table))
    keys = {header_key(cell) for line in head[:1] for cell in re.split(r"[,;:\t|]", line)}
    return "filename" in keys and not keys.isdisjoint(LABEL_HEADERS)


def _may_hold_classes(folder: str) -> bool:
    children = subfolders(folder)
    if children and all(names_a_split(os.path.basename(child)) for child in children):
        return any(map(_may_hold_classes, children))
    return sum(not _SHARD.fullmatch(os.path.basename(child)) for child in children) > 1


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
    pairs = np.unique(np.column_stack([folders.codes, samples.labels]), axis=0)
    return len(pairs) == len(folders.spellings) == len(np.unique(samples.labels, axis=0))


def _with_unlisted(splits: Splits, folder: str) -> Splits:
    """Counts the images that the table leaves out."""
    loaded = {name: load() for name, load in splits.items()}
    store = next(iter(loaded.values())).store
    assert isinstance(store, FileStore)
    listed = {os.path.normpath(store.name(row)) for row in range(len(store))}
    walk = Walk()
    unlisted = [path for path in walk.images(folder) if os.path.normpath(os.path.join(folder, path)) not in listed]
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


def listed_folder(folder: str, options: SourceSettings, kind: LabelKind) -> Splits | None:
    """None if the folder has no file of labels, or its class folders are what labels it."""
    if options.layout == "classes" or options.class_depth or options.reading == "legacy":
        return None
    tables = label_files(folder)
    if not tables:
        return None
    if len(tables) > 1:
        raise UsageError(f"{folder} has {some([table.name for table in tables])}. Keep one, or give it as --data.")
    table = tables[0]
    is_chosen = options.layout == "table" or bool(options.label_column) or kind.holds != "class"
    if is_chosen or not _may_hold_classes(folder):
        return _by_first_folder(_with_unlisted(_read(table, options, kind), folder))
    if not _declares_labels(table):
        log.warning(
            f"{table} is not used, and the folders beside it are the classes. If it holds the labels, give --layout "
            "table or --label-column. --layout classes silences this."
        )
        return None
    try:
        splits = _read(table, options, kind)
    except UsageError as error:
        raise UsageError(f"{error} If the folders beside it are the classes, give --layout classes.") from error
    if _agrees_with_folders(splits):
        return None
    log.warning(
        f"The labels come from {table}, and not from the folders beside it. If those are the classes, give --layout "
        "classes. --layout table silences this."
    )
    return _by_first_folder(_with_unlisted(splits, folder))

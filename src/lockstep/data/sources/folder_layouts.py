"""Tells what a folder is: splits, classes, a mere holder of images, or images with a file of their labels."""

import dataclasses
import functools
import os
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lockstep.config.settings import TRAIN_NAMES, VAL_NAMES, SourceSettings
from lockstep.data.labels import LabelKind, header_key
from lockstep.data.samples import WHOLE, Coded, FileStore, LeftOut, Samples, Splits, doubt
from lockstep.data.sources.columns import LABEL_HEADERS
from lockstep.data.sources.folders import Entry, Walk, class_folders, entries, holds_images, is_folder, subfolders
from lockstep.data.sources.records import number_lines, peek
from lockstep.data.sources.split_names import (
    IGNORED,
    by_split,
    is_held_out,
    is_training,
    names_a_split,
    other_words,
    split_word,
)
from lockstep.data.sources.tables import table_splits
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.support.files import open_text

NAMES = ("metadata.jsonl", "metadata.csv", "_classes.csv")
_TINY_IMAGENET = "val_annotations.txt"  # a file name, a class and a box a row, with no header
_SHARD = re.compile(r"(part|shard|batch|chunk|images?|imgs?|data)[-_ ]?[0-9]*", re.IGNORECASE)

_MAX_UNUSUAL_SPLITS = 5  # more folders than this are taken for classes
_MAX_DOUBTED_FOLDERS = 20  # among more, one called test may be a word of a vocabulary
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt")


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


def open_label_file(folder: str, options: SourceSettings, kind: LabelKind) -> Splits | None:
    """None if the folder has no file of labels, or its class folders are what labels it."""
    if options.layout == "classes" or options.class_depth:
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


def _holds_folders(entry: Entry) -> bool:
    return any(map(is_folder, entries(entry.path)))


def _hint(folders: Sequence[str]) -> str:
    """Names the tables that may label a folder which has no labels itself."""
    names = [entry.path for folder in folders for entry in entries(folder) if entry.name.endswith(_TABLE_SUFFIXES)]
    tables = [name for name in names if not any(word in name.lower() for word in ("readme", "licen", "submission"))]
    if not tables:
        return ""
    return f"If a table such as {some(tables, 3)} holds the labels, give that file in place of the folder."


def _classes(folder: str, options: SourceSettings, around: Sequence[str]) -> Samples:
    if options.layout == "table":
        raise UsageError(f"--layout table needs one of {', '.join(NAMES)} in {folder}. Give another table as --data.")
    samples = class_folders(folder, options.class_depth)
    if len(samples.classes) > 1 or samples.reading.hint:
        return samples
    return dataclasses.replace(samples, reading=dataclasses.replace(samples.reading, hint=_hint(around)))


def _split(folder: str, options: SourceSettings, kind: LabelKind) -> Samples:
    listed = open_label_file(folder, options, kind)
    if listed is not None and len(listed) == 1:
        return next(iter(listed.values()))()
    if listed is not None:
        raise UsageError(
            f"The split {folder} has the splits {', '.join(listed)} in it. To use those, give that folder as --data. "
            f"To ignore a column of them, give --split-column {IGNORED}."
        )
    return _classes(folder, options, around=[folder, os.path.dirname(folder)])


def _are_unusual_splits(children: list[Entry]) -> bool:
    """Recognises the likes of training_set/ and test_set/. As classes, they would teach a model to tell them apart."""
    mentions_training = any(word in entry.name.lower() for entry in children for word in (*TRAIN_NAMES, "trn"))
    if not mentions_training or len(children) > _MAX_UNUSUAL_SPLITS:
        return False
    return all(_holds_folders(entry) or label_files(entry.path) for entry in children)


def _are_splits(folder: str, children: list[Entry], options: SourceSettings) -> bool:
    named = [entry for entry in children if entry.name.lower() in (*TRAIN_NAMES, *VAL_NAMES)]
    names = [entry.name.lower() for entry in named]
    has_both = not set(names).isdisjoint(TRAIN_NAMES) and not set(names).isdisjoint(VAL_NAMES)
    if options.layout == "classes" and not has_both:
        return False
    if not named:
        return _are_unusual_splits(children)
    # CIFAR-100 has a class called train: beside other names, a split's counts only where it holds folders itself.
    if len(named) < len(children) and not any(_holds_folders(entry) or label_files(entry.path) for entry in named):
        return False
    if len(set(names)) < len(names):
        raise UsageError(f"{folder} has split folders that differ only in letter case. Keep one of each.")
    flat = [entry.name for entry in children if not split_word(entry.name) and holds_images(entry.path)]
    if len(named) == 1 and len(flat) > 1:
        doubt(
            f"The folder {named[0].name} of {folder} may be a split, which leaves out {some(flat)}, or a class beside "
            "them. Give --layout splits or --layout classes.",
        )
    return True


def _looking_like_splits(names: Sequence[str]) -> list[str]:
    """Of folders that would be classes. One called train may be a class, and valid may stand beside invalid."""
    training = [other_words(name) for name in names if is_training(name)]
    paired = [other_words(name) for name in names if is_held_out(name) and other_words(name) in training]
    if paired:  # as train2017 and val2017, or train_cats and test_cats
        return [name for name in names if split_word(name) and other_words(name) in paired]
    held_out = [name for name in names if names_a_split(name) and is_held_out(name)]
    if len(names) == 2 or any("valid" in name.lower() for name in names if name not in held_out):
        return [name for name in held_out if split_word(name) != "valid"]
    return held_out


def _find_outsized(names: list[str], children: list[Entry]) -> list[str]:
    """Those of `names` that hold much more than a class does, as a split of many classes would."""
    sizes = {entry.name: len(entries(entry.path)) for entry in children}
    usual = statistics.median(sizes.values())
    return [name for name in names if sizes[name] > 2 * usual]


def _doubt_classes(folder: str, children: list[Entry], options: SourceSettings, kind: LabelKind) -> None:
    if options.layout == "classes" or max(options.class_depth, default=1) > 1:
        return
    names = [entry.name for entry in children]
    are_many = len(names) > _MAX_DOUBTED_FOLDERS
    splits = _looking_like_splits(names) if len(names) > 1 else []
    splits = [name for name in splits if name not in kind.known]
    if splits and are_many:
        splits = _find_outsized(splits, children)
    if splits:
        doubt(
            f"In {folder}, {some(splits)} would be classes, and look like splits. Move them out, put each split's "
            "images in one folder a class, or list them with their labels in a table. If they are classes, give "
            f"--layout classes. {_hint([folder])}".rstrip(),
        )
    if are_many or options.class_depth:
        return
    if listing := [entry.name for entry in children if label_files(entry.path)]:
        doubt(
            f"In {folder}, {some(listing)} would be classes, and hold files of labels. To read each as a split, give "
            "--layout splits and --train-split. If they are classes, give --layout classes.",
        )


def folder_splits(folder: str, options: SourceSettings, kind: LabelKind) -> Splits:
    if options.layout != "splits" and (listed := open_label_file(folder, options, kind)) is not None:
        return listed
    children = [entry for entry in entries(folder) if is_folder(entry)]
    if children and (options.layout == "splits" or _are_splits(folder, children, options)):
        return {entry.name: functools.partial(_split, entry.path, options, kind) for entry in children}
    _doubt_classes(folder, children, options, kind)
    return {WHOLE: functools.partial(_classes, folder, options, around=[folder])}

"""Images in folders, with the folder as the label."""

import functools
import os
import unicodedata
from array import array
from collections.abc import Iterator
from pathlib import Path

from lockstep.console import log
from lockstep.data.decode import has_image_extension, looks_like_image
from lockstep.data.labels import natural_order
from lockstep.data.samples import TRAIN_NAMES, VAL_NAMES, WHOLE, FileStore, Samples, Splits
from lockstep.errors import UsageError, some

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}
_SIDECARS = (".txt", ".json", ".xml", ".csv", ".md", ".yaml", ".npy")  # known not to be images, so never opened
_MAX_UNUSUAL_SPLITS = 5  # more folders than this are taken for classes


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            visible = [
                entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER
            ]
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return sorted(visible, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _holds_folders(entry: os.DirEntry[str]) -> bool:
    return any(map(_is_folder, _entries(entry.path)))


def _is_image(entry: os.DirEntry[str]) -> bool:
    if has_image_extension(entry.name):
        return True
    try:
        if entry.name.endswith(_SIDECARS) or not entry.is_file():
            return False
        with open(entry.path, "rb") as file:
            return looks_like_image(file.read(16))
    except OSError:
        return False


def _lineage(folder: str) -> frozenset[str]:
    """The real paths of `folder` and of every folder that it is in."""
    real = Path(folder).resolve()
    return frozenset(map(str, (real, *real.parents)))


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
    """Follows links, except those that lead to a folder that this one is in."""
    if os.path.realpath(folder) in above:
        return
    above |= _lineage(folder)
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above)
        elif _is_image(entry):
            yield prefix + entry.name


def unlabelled_folder(folder: str) -> Samples:
    store = FileStore(root=folder, location=folder)
    for path in _walk(folder, prefix="", above=frozenset()):
        store.append(path)
    return Samples.unlabelled(store, len(store))


def class_folders(folder: str) -> Samples:
    entries = _entries(folder)
    store = FileStore(root=folder, location=folder)
    labels = array("i")
    classes: list[str] = []
    empty = []
    for entry in sorted(filter(_is_folder, entries), key=lambda entry: natural_order(entry.name)):
        before = len(store)
        for path in _walk(entry.path, prefix=entry.name + "/", above=_lineage(folder)):
            store.append(path)
        count = len(store) - before
        if not count:
            empty.append(entry.name)
            continue
        labels.extend([len(classes)] * count)
        classes.append(unicodedata.normalize("NFC", entry.name))
    if not classes:
        return unlabelled_folder(folder)
    if empty:
        log.warning(f"These folders of {folder} hold no images, and are not classes: {some(empty)}.")
    if loose := [entry.name for entry in entries if not _is_folder(entry) and has_image_extension(entry.name)]:
        log.warning(f"These images in {folder} are in no class folder, and are left out: {some(loose)}.")
    return Samples.of(store, labels, classes)


def _are_unusual_splits(children: list[os.DirEntry[str]]) -> bool:
    """Recognises the likes of training_set/ and test_set/. As classes, they would teach a model to tell them apart."""
    mentions_training = any(word in entry.name.lower() for entry in children for word in TRAIN_NAMES)
    return mentions_training and len(children) <= _MAX_UNUSUAL_SPLITS and all(map(_holds_folders, children))


def _each_as_split(children: list[os.DirEntry[str]]) -> Splits:
    return {entry.name: functools.partial(class_folders, entry.path) for entry in children}


def folder_splits(folder: str) -> Splits:
    children = [entry for entry in _entries(folder) if _is_folder(entry)]
    named_as_splits = [entry for entry in children if entry.name.lower() in (*TRAIN_NAMES, *VAL_NAMES)]
    if not named_as_splits and _are_unusual_splits(children):
        return _each_as_split(children)
    # CIFAR-100 has a class called train: beside other names, a split's counts only where it holds folders itself.
    is_nested = any(map(_holds_folders, named_as_splits))
    has_only_splits = 0 < len(named_as_splits) == len(children)
    if not is_nested and not has_only_splits:
        return {WHOLE: functools.partial(class_folders, folder)}
    splits = [entry.name.lower() for entry in named_as_splits]
    if len(set(splits)) < len(splits):
        raise UsageError(f"{folder} has split folders that differ only in letter case. Keep one of each.")
    if unusual := [entry.name for entry in children if entry.name.lower() not in splits]:
        log.info(f"{folder} also has the folders {some(unusual)}, which are used only if a flag names them as splits.")
    return _each_as_split(children)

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
_SIDECARS = (".txt", ".json", ".xml", ".csv", ".md", ".yaml", ".npy")


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            visible = [e for e in found if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return sorted(visible, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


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
    store = FileStore(folder, folder)
    for path in _walk(folder, "", frozenset()):
        store.append(path)
    return Samples.unlabelled(store, len(store))


def class_folders(folder: str) -> Samples:
    entries = _entries(folder)
    store, labels, classes, empty = FileStore(folder, folder), array("i"), list[str](), []
    for entry in sorted(filter(_is_folder, entries), key=lambda entry: natural_order(entry.name)):
        before = len(store)
        for path in _walk(entry.path, entry.name + "/", _lineage(folder)):
            store.append(path)
        if len(store) == before:
            empty.append(entry.name)
            continue
        labels.extend([len(classes)] * (len(store) - before))
        classes.append(unicodedata.normalize("NFC", entry.name))
    if not classes:
        return unlabelled_folder(folder)
    if empty:
        log.warning(f"These folders of {folder} hold no images, and are not classes: {some(empty)}.")
    if loose := [entry.name for entry in entries if not _is_folder(entry) and has_image_extension(entry.name)]:
        log.warning(f"These images in {folder} are in no class folder, and are left out: {some(loose)}.")
    return Samples.of(store, labels, classes)


def _are_unusual_splits(children: list[os.DirEntry[str]]) -> bool:
    """As training_set/ and test_set/ do, which as classes would teach a model to tell the splits apart."""
    if not any(word in entry.name.lower() for entry in children for word in TRAIN_NAMES) or len(children) > 5:
        return False
    return all(any(map(_is_folder, _entries(entry.path))) for entry in children)


def folder_splits(folder: str) -> Splits:
    children = [entry for entry in _entries(folder) if _is_folder(entry)]
    names = [entry.name.lower() for entry in children]
    splits = [name for name in names if name in (*TRAIN_NAMES, *VAL_NAMES)]
    # CIFAR-100 has a class called train: a split's name counts only where it holds folders itself.
    nested = any(
        name in splits and any(map(_is_folder, _entries(entry.path)))
        for name, entry in zip(names, children, strict=True)
    )
    if not splits and _are_unusual_splits(children):
        return {entry.name: functools.partial(class_folders, entry.path) for entry in children}
    if not nested and (not splits or len(splits) < len(names)):
        return {WHOLE: functools.partial(class_folders, folder)}
    if len(set(splits)) < len(splits):
        raise UsageError(f"{folder} has split folders that differ only in letter case. Keep one of each.")
    if unusual := [entry.name for entry in children if entry.name.lower() not in splits]:
        log.info(f"{folder} also has the folders {some(unusual)}, which are used only if a flag names them as splits.")
    return {entry.name: functools.partial(class_folders, entry.path) for entry in children}

"""Images in folders, with a folder's name as the label."""

import dataclasses
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from lockstep.console import log
from lockstep.data.labels import natural_order
from lockstep.data.reading import LeftOut, Reading, doubt
from lockstep.data.samples import FileStore, Samples
from lockstep.data.sources.split_words import is_held_out, is_training, names_a_split
from lockstep.data.sources.walking import Walk, is_folder, lineage
from lockstep.errors import some

_NO_CLASSES = ("images", "imgs", "img", "jpegimages")  # as the only folder, one of these just holds the images


def unlabelled_folder(folder: str) -> Samples:
    store = FileStore(root=folder, location=folder)
    walk = Walk()
    for path in walk.images(folder):
        store.append(path)
    return dataclasses.replace(Samples.unlabelled(store, len(store)), reading=Reading().leaving_out(*walk.left_out))


class _ClassFolders:
    def __init__(self, folder: str, depths: Sequence[int]) -> None:
        self.store = FileStore(root=folder, location=folder)
        self.labels = array("i")
        self.folders_of: dict[str, list[str]] = {}  # by class, in the order of the labels
        self.inner: dict[str, set[str]] = defaultdict(set)  # the folders with images in each class folder
        self._folder = folder
        self._depths = depths
        self._walk = Walk()
        self._loose: list[str] = []
        self._empty: list[str] = []
        index_of: dict[str, int] = {}
        for levels, path in self._folders(folder, levels=()):
            if count := self._add_images("/".join(levels), path):
                name = unicodedata.normalize("NFC", "/".join(levels[depth - 1] for depth in depths))
                self.folders_of.setdefault(name, []).append("/".join(levels))
                self.labels.extend([index_of.setdefault(name, len(index_of))] * count)

    def _folders(self, folder: str, levels: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
        """Those at the deepest of the depths, each with the names that lead to it."""
        if len(levels) == max(self._depths):
            yield levels, folder
            return
        found = self._walk.entries(folder)
        self._loose += ["/".join((*levels, entry.name)) for entry in found if not is_folder(entry)]
        for entry in sorted(filter(is_folder, found), key=lambda entry: natural_order(entry.name)):
            yield from self._folders(entry.path, (*levels, entry.name))

    def _add_images(self, relative: str, path: str) -> int:
        before = len(self.store)
        for inside in self._walk.images(path, above=lineage(self._folder)):
            self.store.append(f"{relative}/{inside}")
            if "/" in inside:
                self.inner[relative].add(inside.partition("/")[0])
        if len(self.store) == before:
            self._empty.append(relative)
        return len(self.store) - before

    @property
    def left_out(self) -> list[LeftOut]:
        return [
            LeftOut(len(self._loose), f"images in no class folder ({some(self._loose, 3)})", warns=True),
            LeftOut(
                len(self._empty), f"folders that hold no images, and are not classes ({some(self._empty)})", warns=True
            ),
            *self._walk.left_out,
        ]


def _question_nesting(found: _ClassFolders, folder: str, *, is_chosen: bool, is_legacy: bool) -> None:
    nested = {outer: sorted(inner) for outer, inner in found.inner.items() if len(inner) > 1}
    if not nested or is_chosen:
        return
    for outer, inner in nested.items():
        splits = list(filter(names_a_split, inner))
        if any(map(is_training, splits)) and any(map(is_held_out, splits)):
            remedy = f"Arrange them as {splits[0]}/{outer}/, or give --class-depth 1 to merge them."
            if len(found.folders_of) == 1:
                remedy = f"Give {folder}/{outer} as --data."
            doubt(
                f"The folders {some(splits)} in {folder}/{outer} look like splits, and would be trained on together. "
                f"{remedy}",
                is_legacy=is_legacy,
            )
            return
    outer, inner = next(iter(nested.items()))
    if not any(character.isdigit() for name in inner for character in name):
        log.warning(
            f"The classes of {folder} are read at depth 1, so subfolders such as {some(inner, 3)} in {outer} are taken "
            "for subjects, and each is held out whole. If they are the classes, give --class-depth 2. If they are "
            "kinds within a class, give --class-depth 1."
        )


def class_folders(folder: str, depths: Sequence[int] = (), *, is_legacy: bool = False) -> Samples:
    """With no `depths`, the classes are the first level, and deeper ones are pointed out."""
    found = _ClassFolders(folder, depths or (1,))
    classes = list(found.folders_of)
    if not classes or (len(classes) == 1 and classes[0].lower() in _NO_CLASSES):
        samples = unlabelled_folder(folder)
        hint = f"It has no folder of images at --class-depth {max(depths)}." if depths else ""
        return dataclasses.replace(samples, reading=dataclasses.replace(samples.reading, hint=hint))
    _question_nesting(found, folder, is_chosen=bool(depths), is_legacy=is_legacy)
    if max(depths, default=1) > 1 and (shared := [own for own in found.folders_of.values() if len(own) > 1]):
        levels = " ".join(map(str, range(1, max(depths) + 1)))
        log.warning(
            f"Folders of one name are one class, as {some(shared[0], 3)} are. To keep them apart, give --class-depth "
            f"{levels}."
        )
    labels = np.asarray(found.labels)
    if max(depths, default=1) > 1:
        place_of = {name: place for place, name in enumerate(sorted(classes, key=natural_order))}
        labels = np.array([place_of[name] for name in classes])[labels]
        classes = list(place_of)
    fact = f"class folders at depth {' and '.join(map(str, depths or (1,)))}"
    reading = Reading(facts=(fact,), has_class_folders=True).leaving_out(*found.left_out)
    return dataclasses.replace(Samples.of(found.store, labels, classes), reading=reading)

"""Lists what a folder holds: images, with a folder's name as the label, or Parquet and Arrow files."""

import dataclasses
import fnmatch
import functools
import itertools
import os
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lockstep.config.parsing import split_row
from lockstep.config.settings import TRAIN_NAMES, VAL_NAMES
from lockstep.data.decode import has_array_extension, has_image_extension, looks_like_image
from lockstep.data.labels import natural_order
from lockstep.data.samples import WHOLE, FileStore, LeftOut, Reading, Samples, doubt
from lockstep.data.sources.split_names import is_held_out, is_training, names_a_split
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some

Entry = os.DirEntry[str]

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}
_NEVER_OPENED = (".txt", ".json", ".xml", ".csv", ".md", ".yaml", ".npy")
# Nobody takes these for images, so they are counted with no warning.
_NO_IMAGES = {"", ".txt", ".json", ".jsonl", ".xml", ".csv", ".tsv", ".md", ".yaml", ".yml", ".html", ".log", ".py"}

_ARRAYS_FOR_EACH_PHOTO = 10

SUFFIXES = (".parquet", ".arrow")
_SPLIT_NAMES = (*TRAIN_NAMES, *VAL_NAMES, "dev", "eval", "holdout")

_NO_CLASSES = ("images", "imgs", "img", "jpegimages")  # as the only folder, one of these just holds the images


def _is_hidden(entry: Entry) -> bool:
    return entry.name.startswith(".") or entry.name.lower() in _CLUTTER


def _all_entries(folder: str) -> list[Entry]:
    try:
        with os.scandir(folder) as found:
            return sorted(found, key=lambda entry: entry.name)
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error


def entries(folder: str) -> list[Entry]:
    return [entry for entry in _all_entries(folder) if not _is_hidden(entry)]


def is_folder(entry: Entry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def subfolders(folder: str) -> list[str]:
    """For a search, so a folder that cannot be listed has none."""
    try:
        return [entry.path for entry in entries(folder) if is_folder(entry)]
    except UsageError:
        return []


def holds_images(folder: str) -> bool:
    """Itself, and not in folders below."""
    return any(has_image_extension(entry.name) for entry in entries(folder))


def is_image(entry: Entry) -> bool:
    if has_image_extension(entry.name):
        return True
    try:
        if entry.name.endswith(_NEVER_OPENED) or not entry.is_file():
            return False
        with open(entry.path, "rb") as file:
            return looks_like_image(file.read(16))
    except OSError:
        return False


def names_masks(folder: str) -> bool:
    return re.search(r"mask|trimap|seg|annot|label|truth|\bgt", folder, re.IGNORECASE) is not None


def lineage(folder: str) -> frozenset[str]:
    """The real paths of `folder` and of every folder that it is in."""
    real = Path(folder).resolve()
    return frozenset(map(str, (real, *real.parents)))


@functools.cache
def _compile_globs(globs: str) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(f"*/{glob.strip('/')}/*") for glob in split_row(globs)), re.IGNORECASE)


class Exclusion(NamedTuple):
    globs: str | None  # as --exclude has them
    root: str  # whose own name they do not match

    def covers(self, path: str) -> bool:
        """Whether a glob matches its name, that of a folder above it, or several of those with their slashes."""
        if not self.globs:
            return False
        return _compile_globs(self.globs).match(f"/{path.removeprefix(self.root).strip('/')}/") is not None


_NO_EXCLUSION = Exclusion(None, "")


class Walk:
    def __init__(self, exclusion: Exclusion = _NO_EXCLUSION, *, takes_arrays: bool = False) -> None:
        self._exclusion = exclusion
        self._takes_arrays = takes_arrays
        self._excluded = 0
        self._hidden = 0
        self._loops = 0
        self._by_extension: Counter[str] = Counter()

    def entries(self, folder: str) -> list[Entry]:
        """The folders and images in `folder`."""
        kept = []
        for entry in _all_entries(folder):
            if _is_hidden(entry):
                self._hidden += 1
            elif self._exclusion.covers(entry.path):
                self._excluded += 1
            elif is_folder(entry) or is_image(entry) or (self._takes_arrays and has_array_extension(entry.name)):
                kept.append(entry)
            else:
                self._by_extension[os.path.splitext(entry.name)[1].lower()] += 1
        return kept

    def images(self, folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
        """Follows links, except those that lead to a folder that this one is in."""
        if os.path.realpath(folder) in above:
            self._loops += 1
            return
        above |= lineage(folder)
        for entry in self.entries(folder):
            if is_folder(entry):
                yield from self.images(entry.path, f"{prefix}{entry.name}/", above)
            else:
                yield prefix + entry.name

    def has_met_mostly_arrays(self, images: int) -> bool:
        """Only then are they the images. Beside as many photos, they are features or depth maps."""
        return self._by_extension[".npy"] + self._by_extension[".npz"] > _ARRAYS_FOR_EACH_PHOTO * images

    def _files(self, reason: str, *, may_be_images: bool) -> LeftOut:
        counts = [pair for pair in self._by_extension.most_common() if (pair[0] not in _NO_IMAGES) == may_be_images]
        listed = some([f"{count:,} {extension or 'with no extension'}" for extension, count in counts])
        return LeftOut(sum(count for _, count in counts), f"files {reason} ({listed})", warns=may_be_images)

    @property
    def left_out(self) -> list[LeftOut]:
        return [
            self._files("in formats that are not read", may_be_images=True),
            self._files("that are not images", may_be_images=False),
            LeftOut(self._hidden, "hidden or system files and folders"),
            LeftOut(self._excluded, "files and folders that --exclude names"),
            LeftOut(self._loops, "links to a folder above them"),
        ]


def list_images(folder: str, exclusion: Exclusion) -> tuple[list[str], Walk]:
    walk = Walk(exclusion)
    paths = list(walk.images(folder))
    if walk.has_met_mostly_arrays(len(paths)):
        walk = Walk(exclusion, takes_arrays=True)
        paths = list(walk.images(folder))
    return paths, walk


def data_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() in SUFFIXES else []
    # Only these places are searched, since listing every class folder of an image set is slow.
    folders = [path, *(path / name for name in ("data", *TRAIN_NAMES, *VAL_NAMES))]
    return [file for folder in folders for suffix in SUFFIXES for file in sorted(folder.glob(f"[!.]*{suffix}"))]


def was_saved_to_disk(path: Path) -> bool:
    if (path / "dataset_dict.json").is_file():  # several splits
        return True
    return (path / "dataset_info.json").is_file() and (path / "state.json").is_file()


def is_arrow(path: Path) -> bool:
    return was_saved_to_disk(path) or bool(data_files(path))


def _split_words(relative_path: Path) -> list[str]:
    """As in data/train-00000.parquet or testset.arrow."""
    stems = (word.removesuffix("set") for word in re.split(r"[^a-z]+", str(relative_path).lower()))
    return [stem for stem in stems if stem in _SPLIT_NAMES]


def _telling_words(words: Sequence[list[str]]) -> list[list[str]]:
    """Without those that every file has, as train_test_v2_train and train_test_v2_test have the first two."""
    telling = [list(own) for own in words]
    for end in (0, -1):
        while all(len(own) > 1 for own in telling) and len({own[end] for own in telling}) == 1:
            for own in telling:
                del own[end]
    return telling


def files_by_split(path: Path) -> dict[str, list[Path]]:
    files = data_files(path)
    words = [_split_words(file.relative_to(path)) for file in files]
    if len({tuple(own) for own in words}) > 1:
        words = _telling_words(words)
        for file, own in zip(files, words, strict=True):
            if len(set(own)) > 1 and file.parent.name != own[0]:
                raise UsageError(
                    f"The name of {file} may mean the split {' or '.join(dict.fromkeys(own))}. Rename it, or give "
                    "one file each as --data and --val-data."
                )
    groups: dict[str, list[Path]] = {}
    for file, own in zip(files, words, strict=True):
        groups.setdefault(own[0] if own else WHOLE, []).append(file)
    return groups


def count_image_files(folder: Path, most: int) -> int:
    return sum(1 for _ in itertools.islice(Walk(takes_arrays=True).images(str(folder)), most))


def open_unlabelled_folder(folder: str, exclusion: Exclusion = _NO_EXCLUSION) -> Samples:
    store = FileStore(root=folder, location=folder)
    paths, walk = list_images(folder, exclusion)
    for path in paths:
        store.append(path)
    return dataclasses.replace(Samples.unlabelled(store, len(store)), reading=Reading().leaving_out(*walk.left_out))


class _ClassFolders:
    def __init__(self, folder: str, depths: Sequence[int], walk: Walk) -> None:
        self.store = FileStore(root=folder, location=folder)
        self.labels = array("i")
        self.folders_of: dict[str, list[str]] = {}  # by class, in the order of the labels
        self.inner: dict[str, set[str]] = defaultdict(set)  # the folders with images in each class folder
        self._folder = folder
        self._depths = depths
        self._walk = walk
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


def _question_nesting(found: _ClassFolders, folder: str, *, is_chosen: bool) -> None:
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
            )
            return
    outer, inner = next(iter(nested.items()))
    if not any(character.isdigit() for name in inner for character in name) and not any(map(names_masks, inner)):
        log.warning(
            f"The classes of {folder} are read at depth 1, so subfolders such as {some(inner, 3)} in {outer} are taken "
            "for subjects, and each is held out whole. If they are the classes, give --class-depth 2. If they are "
            "kinds within a class, give --class-depth 1."
        )


def class_folders(folder: str, depths: Sequence[int], exclusion: Exclusion) -> Samples:
    """With no `depths`, the classes are the first level, and deeper ones are pointed out."""
    found = _ClassFolders(folder, depths or (1,), walk := Walk(exclusion))
    if walk.has_met_mostly_arrays(len(found.store)):
        found = _ClassFolders(folder, depths or (1,), Walk(exclusion, takes_arrays=True))
    classes = list(found.folders_of)
    if not classes or (len(classes) == 1 and classes[0].lower() in _NO_CLASSES):
        samples = open_unlabelled_folder(folder, exclusion)
        hint = f"It has no folder of images at --class-depth {max(depths)}." if depths else ""
        return dataclasses.replace(samples, reading=dataclasses.replace(samples.reading, hint=hint))
    _question_nesting(found, folder, is_chosen=bool(depths))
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

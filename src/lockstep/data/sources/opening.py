"""Detects the kind of a source from its location or its name."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.config.fields import flag
from lockstep.config.settings import SourceSettings
from lockstep.data.corrections import apply_corrections
from lockstep.data.decode import Picture, has_array_extension, has_image_extension, looks_like_image
from lockstep.data.in_memory import ImageLike, is_one_image, picture_of
from lockstep.data.intensity import Bands, IntensityRange, Tally
from lockstep.data.labels import CLASS_LABELS, LabelKind
from lockstep.data.samples import WHOLE, ArrayStore, FileStore, Samples, Splits
from lockstep.data.sources.arrays import array_splits, holds_arrays
from lockstep.data.sources.arrow import arrow_splits
from lockstep.data.sources.columns import NO_COLUMN
from lockstep.data.sources.finding import sharing_indices
from lockstep.data.sources.folder_layouts import folder_splits
from lockstep.data.sources.folder_tables import list_files, says_splits
from lockstep.data.sources.folders import Exclusion, is_arrow, open_unlabelled_folder
from lockstep.data.sources.other_formats import describe_format
from lockstep.data.sources.path_labels import label_by_folders
from lockstep.data.sources.shards.finding import find_shards
from lockstep.data.sources.shards.reading import shard_splits
from lockstep.data.sources.split_lists import split_by_table
from lockstep.data.sources.split_names import IGNORED
from lockstep.data.sources.splits import finish_splits, load_split
from lockstep.data.sources.tables import table_splits
from lockstep.formats.caches import download_folder
from lockstep.storage.staging import stage_locally
from lockstep.support.console import log
from lockstep.support.errors import UsageError, brief, suggestion
from lockstep.support.files import hold_lock

DIGITS = "digits"
TORCHVISION = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}


def digits_splits() -> Splits:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)  # its values run from 0 to 16
    samples = Samples.of(ArrayStore(pixels, DIGITS), digits.target, [str(digit) for digit in range(10)])
    train_rows, val_rows = train_test_split(samples.rows, test_size=0.2, stratify=digits.target, random_state=0)
    return {
        "train": functools.partial(samples.take, np.sort(train_rows)),
        "val": functools.partial(samples.take, np.sort(val_rows)),
    }


def _torchvision_split(name: str, split: str, cache_dir: str | None) -> Samples:
    import torchvision

    root = download_folder(cache_dir, "torchvision")
    try:
        with hold_lock(root / ".lock"):
            dataset = getattr(torchvision.datasets, TORCHVISION[name])(root, train=split == "train", download=True)
    except Exception as error:
        raise UsageError(
            f"Cannot download torchvision:{name}: {brief(error)}. Check the network, or put its files in {root}."
        ) from error
    store = ArrayStore(np.asarray(dataset.data), f"torchvision:{name}/{split}")
    return Samples.of(store, np.asarray(dataset.targets), list(dataset.classes))


def torchvision_splits(name: str, cache_dir: str | None) -> Splits:
    name = name.lower().replace("_", "-")
    if name not in TORCHVISION:
        raise UsageError(
            f"Unknown data set torchvision:{name}.{suggestion(name, TORCHVISION)} Known: {', '.join(TORCHVISION)}."
        )
    return {
        split: functools.partial(_torchvision_split, name, split, cache_dir=cache_dir) for split in ("train", "test")
    }


@contextlib.contextmanager
def _looking_at(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or location}: {error.strerror or error}. Check the path and its permissions."
        ) from error


def _holds_arrow(path: Path, options: SourceSettings) -> bool:
    return (options.layout in (None, "arrow") or not path.is_dir()) and is_arrow(path)


def _warn_of_idle_flags(path: Path, options: SourceSettings) -> None:
    flags = ("image_root", "image_column", "label_column", "split_column")
    given = [flag(name) for name in flags if getattr(options, name)]
    if given and not options.split_table and not list_files(str(path)):
        log.warning(f"These flags are for tables, and do not apply to the folder {path}: {', '.join(given)}.")


def _open_table(path: Path, options: SourceSettings, kind: LabelKind) -> Splits:
    root = stage_locally(options.image_root, options) if options.image_root else None
    label_column = NO_COLUMN if options.label_pattern else options.label_column
    splits = table_splits(path, root, options.image_column, label_column=label_column, kind=kind, options=options)
    beside = [] if options.split_table or list(splits) != [WHOLE] else list_files(str(path.parent))
    facts = [f"no use for {table} (--split-table takes splits from it)" for table in beside if says_splits(table)]

    def load(name: str) -> Samples:
        samples = label_by_folders(splits[name](), options, kind)
        return dataclasses.replace(samples, reading=samples.reading.with_facts(*facts[: not says_splits(path)]))

    return {name: functools.partial(load, name) for name in splits}


def _open(location: str, options: SourceSettings, kind: LabelKind) -> Splits:
    if location.startswith("hf:") and not location.startswith("hf://"):
        return arrow_splits(location, options, kind)
    if location.startswith("torchvision:"):
        return torchvision_splits(location.removeprefix("torchvision:"), options.cache_dir)
    if location == DIGITS and not Path(location).exists():
        return digits_splits()
    if shards := find_shards(location, options):
        return shard_splits(shards, location, options=options, kind=kind)
    path = Path(stage_locally(location, options))
    if not path.exists():
        raise UsageError(
            f"The data source {location} does not exist. Give a folder of class folders, a list or table, "
            "Parquet, Arrow, NumPy or IDX files, shards, hf:NAME, torchvision:NAME or an s3:// URL."
        )
    if _holds_arrow(path, options):
        return arrow_splits(str(path), options, kind)
    if holds_arrays(path) or (has_array_extension(path.name) and path.is_file()):
        return array_splits(path, options, kind)
    if path.is_dir():
        _warn_of_idle_flags(path, options)
        return folder_splits(str(path), options, kind)
    if described := describe_format(location):
        raise UsageError(described)
    return _open_table(path, options, kind)


def open_source(location: str, options: SourceSettings, kind: LabelKind = CLASS_LABELS) -> Splits:
    with _looking_at(location), sharing_indices():
        if not options.split_table:
            return finish_splits(options, kind, _open(location, options, kind))
        whole = finish_splits(options, kind, _open(location, dataclasses.replace(options, split_column=IGNORED), kind))
        return split_by_table(whole, Path(stage_locally(options.split_table, options)), options)


def _is_one_image(path: Path) -> bool:
    if has_array_extension(path.name) and path.is_file():
        return not holds_arrays(path)
    if has_image_extension(path.name) or not path.is_file():
        return path.is_file()
    with open(path, "rb") as file:
        return looks_like_image(file.read(16))


def open_images(locations: Sequence[str], options: SourceSettings, split_names: Sequence[str]) -> list[Samples]:
    """Every image of each location, labelled or not, in the order given."""
    unlabelled = dataclasses.replace(
        options, label_column=NO_COLUMN, label_pattern=None, group_column=None, fold_column=None
    )
    if not split_names and options.split_column is None:
        unlabelled = dataclasses.replace(unlabelled, split_column=NO_COLUMN)
    found: list[Samples | FileStore] = []
    for location in locations:
        with _looking_at(location):
            are_shards = not has_image_extension(location) and find_shards(location, unlabelled) is not None
            path = Path(location if are_shards else stage_locally(location, options))
            is_one_image = not are_shards and _is_one_image(path)
            is_image_folder = (
                not are_shards and path.is_dir() and not (_holds_arrow(path, options) or holds_arrays(path))
            )
        if is_one_image:
            # Files that follow each other share a store, so that they share batches.
            files = found[-1] if found else None
            if not isinstance(files, FileStore):
                files = FileStore("", "the files given")
                found.append(files)
            files.append(str(path))
        elif is_image_folder and not split_names:
            samples = open_unlabelled_folder(str(path), Exclusion(options.exclude, str(path)))
            found.append(apply_corrections(samples, options.corrections))
        else:
            splits = open_source(location, unlabelled)
            found += [load_split(splits, name, flag="--split", location=location) for name in split_names or splits]
    return [Samples.unlabelled(item, len(item)) if isinstance(item, FileStore) else item for item in found]


def each_picture(images: ImageLike | Iterable[ImageLike], intensity: IntensityRange | None = None) -> Iterator[Picture]:
    """`images` is one image, a folder, or any number of images."""
    listed: Any = images
    if isinstance(images, str | os.PathLike) and os.path.isdir(images):
        samples = open_unlabelled_folder(os.fspath(images))
        listed = map(samples.name, range(len(samples)))
    elif is_one_image(images, has_bands=isinstance(intensity, Bands)):
        listed = [images]
    remarks = []
    names = []
    for place, image in enumerate(listed):
        picture = picture_of(image, intensity)
        remarks.append(picture.remarks)
        names.append(os.fspath(image) if isinstance(image, str | os.PathLike) else f"images[{place}]")
        yield picture
    Tally.of(np.array(remarks, np.uint8), names.__getitem__).warn("images", intensity)


def each_photo(images: ImageLike | Iterable[ImageLike]) -> Iterator[np.ndarray]:
    """As upright (H, W, 3) bytes."""
    return (picture.pixels() for picture in each_picture(images))

"""Detects the kind of a source, and chooses its splits."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lockstep.config.settings import SourceSettings, SplitSettings
from lockstep.console import log
from lockstep.data.decode import has_image_extension, looks_like_image
from lockstep.data.samples import TRAIN_NAMES, UNLABELLED, VAL_NAMES, WHOLE, FileStore, Samples, Splits
from lockstep.data.sources.arrow import arrow_splits, is_arrow
from lockstep.data.sources.builtin import DIGITS, digits_splits, torchvision_splits
from lockstep.data.sources.columns import NO_COLUMN
from lockstep.data.sources.folders import folder_splits, unlabelled_folder
from lockstep.data.sources.tables import table_splits
from lockstep.data.subsets import capped, held_out
from lockstep.errors import UsageError, suggestion
from lockstep.storage.staging import staged

DEFAULT_VAL_FRACTION = 0.1


def open_source(location: str, options: SourceSettings) -> Splits:
    if location.startswith("hf:") and not location.startswith("hf://"):
        return arrow_splits(location, options)
    if location.startswith("torchvision:"):
        return torchvision_splits(location.removeprefix("torchvision:"), options.cache_dir)
    if location == DIGITS and not Path(location).exists():
        return digits_splits()
    path = Path(staged(location, options))
    if not path.exists():
        raise UsageError(
            f"The data source {location} does not exist. Give a folder of class folders, a list or table, "
            "Parquet or Arrow files, hf:NAME, torchvision:NAME or an s3:// URL."
        )
    if is_arrow(path):
        return arrow_splits(str(path), options)
    if path.is_dir():
        if options.image_root or options.image_column or options.label_column:
            log.warning(f"--image-root, --image-column and --label-column do not apply to the folder {location}.")
        return folder_splits(str(path))
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UsageError(f"{location} is a spreadsheet. Save it as CSV.")
    root = staged(options.image_root, options) if options.image_root else None
    return table_splits(path, root, options.image_column, options.label_column)


def find_split(splits: Splits, names: Sequence[str]) -> str | None:
    spelled = {name.lower(): name for name in splits}
    return next((name if name in splits else spelled[name.lower()] for name in names if name.lower() in spelled), None)


def named_split(splits: Splits, name: str, flag: str, location: str) -> Samples:
    found = find_split(splits, [name])
    if found is None:
        raise UsageError(f"{flag} {name} is not in {location}.{suggestion(name, splits)} It has: {', '.join(splits)}.")
    return splits[found]()


def require_labels(samples: Samples) -> Samples:
    location = samples.store.location
    if not len(samples):
        raise UsageError(f"{location} holds no images. Put them in one folder a class, or list them in a file.")
    missing = np.flatnonzero(samples.labels == UNLABELLED)
    if len(missing) == len(samples):
        raise UsageError(f"{location} has no labels. Put its images in one folder a class, or add a label to each row.")
    if len(missing):
        raise UsageError(
            f"{len(missing):,} images of {location} have no label, such as {samples.name(missing[0])}. "
            "Label them or remove them."
        )
    return samples


def validation_split(splits: Splits, names: Sequence[str] = VAL_NAMES) -> Samples | None:
    """The first of the usual splits that has labels: test splits often have none. It is taken out of `splits`."""
    for name in filter(None, (find_split(splits, [name]) for name in names)):
        samples = splits[name]()
        if not len(samples) or (samples.labels != UNLABELLED).any():
            del splits[name]
            return samples
        log.info(f"The split {name} has no labels, so it cannot be used for validation.")
    return None


def _one_of(first: str | None, second: str | None, flags: str) -> str | None:
    if first and second:
        raise UsageError(f"{flags} both name the same split. Give one.")
    return first or second


def training_source(source: SourceSettings, split: SplitSettings) -> str:
    return _one_of(source.data, split.train_list, "--data and --train-list") or DIGITS


def _separate_validation(location: str, source: SourceSettings, split: SplitSettings) -> Samples:
    splits = open_source(location, dataclasses.replace(source, image_root=split.val_root or source.image_root))
    if split.val_split:
        return named_split(splits, split.val_split, "--val-split", location)
    if (samples := validation_split(splits)) is not None:
        return samples
    if len(splits) > 1:
        raise UsageError(f"{location} has the splits {', '.join(splits)}. Name one with --val-split.")
    return next(iter(splits.values()))()


@dataclasses.dataclass
class TrainingData:
    train: Samples
    val: Samples
    unused: Splits
    holdout: dict | None = None  # how validation was cut from the training images, so that it can be cut again


def open_training_data(
    source: SourceSettings, split: SplitSettings, seed: int, needs_validation: bool = True
) -> TrainingData:
    location = training_source(source, split)
    val_location = _one_of(split.val_data, split.val_list, "--val-data and --val-list")
    if split.val_fraction and (val_location or split.val_split):
        raise UsageError("--val-fraction cannot be combined with another validation source or split. Give one.")
    if split.train_root and not os.path.isfile(location) and "://" not in location:
        raise UsageError("--train-root is the folder of --train-list, which is missing. Give class folders as --data.")
    if split.val_root and not val_location:
        raise UsageError("--val-root is the folder of --val-list, which is missing. Give both.")
    splits = open_source(location, dataclasses.replace(source, image_root=split.train_root or source.image_root))
    train_name = split.train_split or find_split(splits, (*TRAIN_NAMES, WHOLE))
    if train_name is None:
        raise UsageError(f"{location} has no train split, only {', '.join(splits)}. Name one with --train-split.")
    train = require_labels(named_split(splits, train_name, "--train-split", location))

    val, holdout = None, None
    if val_location:
        val = _separate_validation(val_location, source, split)
    elif split.val_split:
        val = named_split(splits, split.val_split, "--val-split", location)
    elif not split.val_fraction:
        val = validation_split(splits, [name for name in VAL_NAMES if name != train_name.lower()])
    if val is not None:
        require_labels(val)
    else:
        fraction = split.val_fraction or DEFAULT_VAL_FRACTION
        holdout = {"source": train.fingerprint, "fraction": fraction, "seed": seed}
        train, val = held_out(train, fraction, seed)
        if needs_validation and not val:
            raise UsageError(f"No class of {location} has two images, so none can be held out. Give --val-data.")
        log.info(f"Holding out {len(val):,} training images for validation (--val-fraction {fraction:g}).")
    used = {find_split(splits, [name]) for name in (train_name, None if val_location else split.val_split) if name}
    unused = {name: load for name, load in splits.items() if name not in used}
    return TrainingData(capped(train, split.max_samples, seed), capped(val, split.max_samples, 0), unused, holdout)


def _is_one_image(path: Path) -> bool:
    if has_image_extension(path.name) or not path.is_file():
        return path.is_file()
    with open(path, "rb") as file:
        return looks_like_image(file.read(16))


def open_images(locations: Sequence[str], options: SourceSettings, split_names: Sequence[str]) -> list[Samples]:
    """Every image of each location, labelled or not, in the order given."""
    found: list[Samples | FileStore] = []
    for location in locations:
        path = Path(staged(location, options))
        if _is_one_image(path):
            if not found or not isinstance(found[-1], FileStore):
                found.append(FileStore("", "the files given"))
            found[-1].append(str(path))  # type: ignore[union-attr]
        elif path.is_dir() and not is_arrow(path) and not split_names:
            found.append(unlabelled_folder(str(path)))
        else:
            splits = open_source(location, dataclasses.replace(options, label_column=NO_COLUMN))
            found += [named_split(splits, name, "--split", location) for name in split_names or splits]
    return [
        Samples.of(item, np.full(len(item), UNLABELLED), []) if isinstance(item, FileStore) else item for item in found
    ]

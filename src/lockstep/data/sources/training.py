"""Chooses what a run trains on and what it validates on."""

import dataclasses
import os
from dataclasses import dataclass

from lockstep.config.objects import NO_OBJECTS, Objects
from lockstep.config.settings import SourceSettings, SplitSettings
from lockstep.console import log
from lockstep.data.labels import CLASS_LABELS, LabelKind
from lockstep.data.samples import TRAIN_NAMES, VAL_NAMES, WHOLE, Samples, Splits
from lockstep.data.sources.builtin import DIGITS
from lockstep.data.sources.objects import object_splits, refuse_unclear_numbers
from lockstep.data.sources.opening import open_source
from lockstep.data.sources.splits import find_split, named_split, require_labels, validation_split
from lockstep.data.subsets import capped, held_out
from lockstep.errors import UsageError

DEFAULT_VAL_FRACTION = 0.1


@dataclass(frozen=True)
class Holdout:
    """How validation was cut from the training images, so that it can be cut again. Model folders store it."""

    source: str  # the fingerprint of the images before the cut
    fraction: float
    seed: int


@dataclass(frozen=True)
class TrainingData:
    train: Samples
    val: Samples
    unused: Splits
    holdout: Holdout | None


def _one_of(first: str | None, second: str | None, flags: str) -> str | None:
    if first and second:
        raise UsageError(f"{flags} both name the same split. Give one.")
    return first or second


def training_source(source: SourceSettings, split: SplitSettings) -> str:
    return _one_of(source.data, split.train_list, "--data and --train-list") or DIGITS


def _check_flags(split: SplitSettings, location: str, val_location: str | None) -> None:
    if split.val_fraction and (val_location or split.val_split):
        raise UsageError("--val-fraction cannot be combined with another validation source or split. Give one.")
    if split.train_root and not os.path.isfile(location) and "://" not in location:
        raise UsageError("--train-root is the folder of --train-list, which is missing. Give class folders as --data.")
    if split.val_root and not val_location:
        raise UsageError("--val-root is the folder of --val-list, which is missing. Give both.")


def _separate_validation(splits: Splits, name: str | None, location: str) -> Samples:
    if name:
        return named_split(splits, name, flag="--val-split", location=location)
    if (samples := validation_split(splits)) is not None:
        return samples
    if len(splits) > 1:
        raise UsageError(f"{location} has the splits {', '.join(splits)}. Name one with --val-split.")
    return next(iter(splits.values()))()


def open_training_data(
    source: SourceSettings,
    split: SplitSettings,
    seed: int,
    *,
    needs_validation: bool = True,
    objects: Objects = NO_OBJECTS,
    kind: LabelKind = CLASS_LABELS,
) -> TrainingData:
    def opened(location: str, root: str | None, keyword: str) -> Splits:
        options = dataclasses.replace(source, image_root=root or source.image_root)
        if (given := getattr(objects, keyword)) is not None:
            return object_splits(given, keyword, options=options, kind=kind)
        return open_source(location, options, kind)

    location = training_source(source, split)
    val_location = _one_of(split.val_data, split.val_list, "--val-data and --val-list")
    _check_flags(split, location, val_location)
    splits = opened(location, split.train_root, "data")
    train_name = split.train_split or find_split(splits, (*TRAIN_NAMES, WHOLE))
    if train_name is None:
        raise UsageError(f"{location} has no train split, only {', '.join(splits)}. Name one with --train-split.")
    train = require_labels(named_split(splits, train_name, flag="--train-split", location=location))
    used = {find_split(splits, [train_name])}

    val = None
    if val_location:
        val = _separate_validation(opened(val_location, split.val_root, "val_data"), split.val_split, val_location)
    elif split.val_split:
        val = named_split(splits, split.val_split, flag="--val-split", location=location)
        used.add(find_split(splits, [split.val_split]))
    elif not split.val_fraction:
        val = validation_split(splits, [name for name in VAL_NAMES if name != train_name.lower()])

    holdout = None
    if val is not None:
        require_labels(val)
        refuse_unclear_numbers(val, train, named_by_caller=objects.data is not None)
        refuse_unclear_numbers(train, val, named_by_caller=objects.val_data is not None)
    else:
        holdout = Holdout(train.fingerprint, split.val_fraction or DEFAULT_VAL_FRACTION, seed)
        train, val = held_out(train, holdout.fraction, seed)
        if needs_validation and not val:
            raise UsageError(f"No class of {location} has two images, so none can be held out. Give --val-data.")
        log.info(f"Holding out {len(val):,} training images for validation (--val-fraction {holdout.fraction:g}).")
    return TrainingData(
        train=capped(train, split.max_samples, seed),
        val=capped(val, split.max_samples, seed=0),  # so that runs with different seeds are scored alike
        unused={name: load for name, load in splits.items() if name not in used},
        holdout=holdout,
    )

"""Chooses what a run trains on and what it validates on."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lockstep.config.fields import flag
from lockstep.config.objects import NO_OBJECTS, Objects
from lockstep.config.settings import TRAIN_NAMES, VAL_NAMES, FoldSettings, SourceSettings, SplitSettings
from lockstep.data.groups import Groups, find_groups
from lockstep.data.history import NamedSplit
from lockstep.data.holdout import (
    Holdout,
    count_held_out,
    deal_related_folds,
    hold_out_groups,
    read_fold_column,
    set_digest,
    subsample,
    unpack_parts,
)
from lockstep.data.ids import NO_GROUPS
from lockstep.data.labels import CLASS_LABELS, LabelKind
from lockstep.data.samples import WHOLE, Samples, Splits
from lockstep.data.sources.objects import object_splits, refuse_unclear_numbers
from lockstep.data.sources.opening import DIGITS, open_source
from lockstep.data.sources.split_lists import LISTED_VALIDATION, is_list_of_names, split_by_lists
from lockstep.data.sources.splits import find_split, load_split, require_labels, validation_split
from lockstep.storage.staging import stage_locally
from lockstep.support.errors import UsageError, some, suggestion
from lockstep.support.files import is_url

DEFAULT_VAL_FRACTION = 0.1
_MOST_HELD_UNASKED = 0.36  # one group of three passes
_NO_FOLDS = FoldSettings()

_MOST_SCORED_IN_TRAINING = 500

# Which samples the initial model has trained on, and which it was validated on. A holdout follows both.
Spare = Callable[[Samples], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class TrainingData:
    train: Samples
    val: Samples
    unused: Splits
    holdout: Holdout | None
    train_split: NamedSplit
    val_split: NamedSplit  # with a holdout, the same
    groups: Groups | None = None  # of `train_split`, if there is a holdout
    holdout_parts: str | None = None  # for the setting
    trains_on_val: bool = False

    def with_every_label(self, most: int | None, seed: int) -> "TrainingData":
        """The holdout returns to training, and stays the validation set."""
        return dataclasses.replace(self, train=subsample(self.train_split.samples, most, seed), trains_on_val=True)


def _one_of(first: str | None, second: str | None, flags: str) -> str | None:
    if first and second:
        raise UsageError(f"{flags} both name the same split. Give one.")
    return first or second


def training_source(source: SourceSettings, split: SplitSettings) -> str:
    return source.data or split.train_list or DIGITS


def _find_name_lists(source: SourceSettings, split: SplitSettings) -> dict[str, Path]:
    """By split, the lists that only choose among the images of --data."""
    given = {"train": split.train_list, LISTED_VALIDATION: split.val_list} if source.data else {}
    paths = {name: Path(stage_locally(location, source)) for name, location in given.items() if location}
    lists = {name: path for name, path in paths.items() if path.is_file() and is_list_of_names(path)}
    if "train" in paths.keys() - lists.keys():
        raise UsageError(
            "--data and --train-list both name the same split. Give one, or a list of names alone. The folder that a "
            "list's paths start from is --train-root."
        )
    return lists


def _check_flags(split: SplitSettings, location: str, val_location: str | None) -> None:
    if split.val_fraction and (val_location or split.val_split):
        raise UsageError("--val-fraction cannot be combined with another validation source or split. Give one.")
    if split.train_root and not os.path.isfile(location) and not is_url(location):
        raise UsageError("--train-root is the folder of --train-list, which is missing. Give class folders as --data.")
    if split.val_root and not val_location:
        raise UsageError("--val-root is the folder of --val-list, which is missing. Give both.")


def _load_named(splits: Splits, name: str, *, flag: str, location: str) -> NamedSplit:
    samples = load_split(splits, name, flag=flag, location=location)
    return NamedSplit(find_split(splits, [name]) or name, samples)


def _usual_validation(splits: Splits, names: Sequence[str] = VAL_NAMES) -> NamedSplit | None:
    """It is taken out of `splits`."""
    before = set(splits)
    samples = validation_split(splits, names)
    return None if samples is None else NamedSplit((before - splits.keys()).pop(), samples)


def _separate_validation(splits: Splits, name: str | None, location: str) -> NamedSplit:
    if name:
        return _load_named(splits, name, flag="--val-split", location=location)
    if usual := _usual_validation(splits):
        return usual
    if len(splits) > 1:
        raise UsageError(f"{location} has the splits {', '.join(splits)}. Name one with --val-split.")
    ((name, load),) = splits.items()
    return NamedSplit(name, load())


@dataclass(frozen=True, kw_only=True)
class _Cutter:
    """Sets a holdout or a fold aside."""

    samples: Samples
    groups: Groups
    source: SourceSettings
    split: SplitSettings
    folding: FoldSettings
    seed: int
    spare: Spare | None

    @property
    def _fraction(self) -> float:
        return self.split.val_fraction or DEFAULT_VAL_FRACTION

    @functools.cached_property
    def request(self) -> str:
        """All that a stored cut holds for."""
        size = self.folding.folds or self._fraction
        return set_digest(self.samples, size, self.seed, self.source.group_column)

    def _require_a_fair_share(self, in_val: np.ndarray) -> None:
        if not self.groups.facts:
            return
        joined = f"The related images of {self.samples.store.location} ({'; '.join(self.groups.facts)})"
        remedy = f"Give --val-data or the right --group-column, or if they are not related, --group-column {NO_GROUPS}."
        usual = count_held_out(np.bincount(self.samples.kind.strata(self.samples.labels)), self._fraction).clip(0).sum()
        if usual and not in_val.any():
            raise UsageError(f"{joined} leave no group that can be held out from its class. {remedy}")
        is_asked_for = self.split.val_fraction or self.source.group_column
        if in_val.mean() > _MOST_HELD_UNASKED and in_val.sum() > 2 * usual and not is_asked_for:
            raise UsageError(
                f"{joined} make such large groups that {in_val.mean():.0%} of the images would be held out. To accept "
                f"that, give --val-fraction {in_val.mean():.1f}. If subfolders are the classes, give --class-depth 2. "
                f"{remedy}"
            )

    def _parts(self) -> np.ndarray:
        samples = self.samples
        request, _, packed = (self.split.holdout_parts or "").partition(":")
        if packed and request == self.request:
            return unpack_parts(samples, packed)
        if self.folding.folds:
            return deal_related_folds(samples, self.folding.folds, groups=self.groups.numbers, seed=self.seed)
        spared, kept = self.spare(samples) if self.spare else (np.zeros(len(samples), bool), None)
        groups = self.groups.numbers
        in_val = hold_out_groups(samples, self._fraction, groups=groups, seed=self.seed, spared=spared, kept=kept)
        self._require_a_fair_share(in_val)
        return in_val.astype(np.int64)

    def cut(self) -> tuple[Holdout, Samples, Samples]:
        samples = self.samples
        fold = self.folding.fold
        folds = self.folding.folds
        method = self.split.holdout or "groups"
        if method != "groups" and fold is None:
            return Holdout.cut(samples, fraction=self._fraction, seed=self.seed, method=method)
        if method != "groups" and fold is not None:
            return Holdout.cut_fold(samples, fold=fold, folds=folds, seed=self.seed)
        if samples.folds and not folds and (fold is not None or not self.split.val_fraction):
            parts = read_fold_column(samples)
            fold = int(parts.min()) if fold is None else fold
        else:
            parts = self._parts()
        return Holdout.of_parts(samples, parts, fraction=self._fraction, seed=self.seed, fold=fold, folds=folds)


def _require_columns(train: Samples, source: SourceSettings) -> None:
    for name, found in (("group_column", train.groups), ("fold_column", train.folds)):
        if (wanted := getattr(source, name)) and found is None and (name, wanted) != ("group_column", NO_GROUPS):
            headers = list(filter(None, train.reading.columns))
            remedy = f"It has: {some(headers, 12)}." if headers else "List the images in a table with that column."
            raise UsageError(
                f"{flag(name)} {wanted} is not in {train.store.location}.{suggestion(wanted, headers)} {remedy}"
            )


def _open(
    location: str, root: str | None, keyword: str, *, source: SourceSettings, objects: Objects, kind: LabelKind
) -> Splits:
    options = dataclasses.replace(source, image_root=root or source.image_root)
    if keyword == "val_data":
        options = dataclasses.replace(options, split_table=None)
    if (given := getattr(objects, keyword)) is not None:
        return object_splits(given, keyword, options=options, kind=kind)
    return open_source(location, options, kind)


def open_training_split(
    source: SourceSettings, split: SplitSettings, *, objects: Objects, kind: LabelKind
) -> tuple[NamedSplit, Splits]:
    """And every split of its source."""
    location = training_source(source, split)
    splits = _open(location, split.train_root, "data", source=source, objects=objects, kind=kind)
    if lists := _find_name_lists(source, split):
        splits = split_by_lists(splits, lists) or splits
    train_name = split.train_split or find_split(splits, (*TRAIN_NAMES, WHOLE))
    if train_name is None:
        raise UsageError(
            f"{location} has no train split, only {', '.join(splits)}. Name one with --train-split, and one with "
            "--val-split. If a table's column gave these and holds no splits, give --split-column none."
        )
    train_split = _load_named(splits, train_name, flag="--train-split", location=location)
    rows = train_split.samples
    train_split = NamedSplit(train_split.name, require_labels(rows), blank=rows.take(np.flatnonzero(rows.lacks_label)))
    _require_columns(train_split.samples, source)
    return train_split, splits


def open_training_data(
    source: SourceSettings,
    split: SplitSettings,
    seed: int,
    *,
    needs_validation: bool = True,
    spare: Spare | None = None,
    objects: Objects = NO_OBJECTS,
    kind: LabelKind = CLASS_LABELS,
    folding: FoldSettings = _NO_FOLDS,
) -> TrainingData:
    location = training_source(source, split)
    val_location = _one_of(split.val_data, split.val_list, "--val-data and --val-list")
    _check_flags(split, location, val_location)
    train_split, splits = open_training_split(source, split, objects=objects, kind=kind)
    train = train_split.samples
    used = {train_split.name}

    val_split = None
    if split.val_list and LISTED_VALIDATION in splits:
        val_split = NamedSplit(LISTED_VALIDATION, splits.pop(LISTED_VALIDATION)())
    elif val_location:
        is_same_object = objects.val_data is not None and objects.val_data is objects.data
        if is_same_object and list(splits) == [WHOLE]:
            val_splits: Splits = {WHOLE: lambda: train_split.samples}  # in one store, the overlap shows by row
        else:
            kind = kind.knowing(train.classes)
            val_splits = _open(val_location, split.val_root, "val_data", source=source, objects=objects, kind=kind)
        val_split = _separate_validation(val_splits, split.val_split, val_location)
    elif split.val_split:
        val_split = _load_named(splits, split.val_split, flag="--val-split", location=location)
        used.add(val_split.name)
    elif not split.val_fraction and folding.fold is None:
        val_split = _usual_validation(splits, [name for name in VAL_NAMES if name != train_split.name.lower()])

    holdout = None
    groups = None
    holdout_parts = None
    if val_split:
        val = require_labels(val_split.samples)
        val_split = NamedSplit(val_split.name, val)
        refuse_unclear_numbers(val, train, named_by_caller=objects.data is not None)
        refuse_unclear_numbers(train, val, named_by_caller=objects.val_data is not None)
    elif split.val_fraction == 0:
        groups = find_groups([train], source)
        train = subsample(train, split.max_samples, seed)
        val = subsample(train, _MOST_SCORED_IN_TRAINING, seed=0)
        val = dataclasses.replace(val, reading=train.reading.with_facts("training images, since none is held out"))
    else:
        groups = find_groups([train], source)
        own_seed = seed if split.holdout_seed is None else split.holdout_seed
        cutter = _Cutter(
            samples=train, groups=groups, source=source, split=split, folding=folding, seed=own_seed, spare=spare
        )
        holdout, train, val = cutter.cut()
        holdout_parts = holdout.parts and f"{cutter.request}:{holdout.parts}"
        if needs_validation and not val:
            other = " If its labels are measurements, give --task regression." if train.numbered else ""
            raise UsageError(f"No class of {location} has two images, so none can be held out. Give --val-data.{other}")
    return TrainingData(
        train=subsample(train, split.max_samples, seed),
        val=subsample(val, split.max_samples, seed=0),  # so that runs with different seeds are scored alike
        unused={name: load for name, load in splits.items() if name not in used},
        holdout=holdout,
        train_split=train_split,
        val_split=val_split or train_split,
        groups=groups,
        holdout_parts=holdout_parts,
        trains_on_val=not (val_split or holdout),
    )

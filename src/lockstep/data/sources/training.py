"""Chooses what a run trains on and what it validates on."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.config.fields import flag
from lockstep.config.objects import NO_OBJECTS, Objects
from lockstep.config.settings import FoldSettings, SourceSettings, SplitSettings
from lockstep.console import log
from lockstep.data.history import NamedSplit
from lockstep.data.labels import CLASS_LABELS, LabelKind
from lockstep.data.samples import TRAIN_NAMES, VAL_NAMES, WHOLE, Samples, Splits
from lockstep.data.sources.builtin import DIGITS
from lockstep.data.sources.objects import object_splits, refuse_unclear_numbers
from lockstep.data.sources.opening import open_source
from lockstep.data.sources.splits import find_split, named_split, require_labels, validation_split
from lockstep.data.subsets import Holdout, Method, capped
from lockstep.errors import UsageError, some, suggestion

DEFAULT_VAL_FRACTION = 0.1
_NO_FOLDS = FoldSettings()


@dataclass(frozen=True)
class TrainingData:
    train: Samples
    val: Samples
    unused: Splits
    holdout: Holdout | None
    train_split: NamedSplit
    val_split: NamedSplit  # with a holdout, the same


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


def _named(splits: Splits, name: str, *, flag: str, location: str) -> NamedSplit:
    samples = named_split(splits, name, flag=flag, location=location)
    return NamedSplit(find_split(splits, [name]) or name, samples)


def _usual_validation(splits: Splits, names: Sequence[str] = VAL_NAMES) -> NamedSplit | None:
    """It is taken out of `splits`."""
    before = set(splits)
    samples = validation_split(splits, names)
    return None if samples is None else NamedSplit((before - splits.keys()).pop(), samples)


def _separate_validation(splits: Splits, name: str | None, location: str) -> NamedSplit:
    if name:
        return _named(splits, name, flag="--val-split", location=location)
    if usual := _usual_validation(splits):
        return usual
    if len(splits) > 1:
        raise UsageError(f"{location} has the splits {', '.join(splits)}. Name one with --val-split.")
    ((name, load),) = splits.items()
    return NamedSplit(name, load())


def _holdout_method(train: Samples, earlier: Holdout | None) -> Method:
    """A shuffle is repeated only for the very set that it was made of. For any other it would keep nothing."""
    if earlier and earlier.method == "shuffle" and earlier.source == train.fingerprint:
        return "shuffle"
    return "hash"


def _require_columns(train: Samples, source: SourceSettings) -> None:
    for name, found in (("group_column", train.groups), ("fold_column", train.folds)):
        if (wanted := getattr(source, name)) and found is None:
            headers = list(filter(None, train.reading.columns))
            remedy = f"It has: {some(headers, 12)}." if headers else "List the images in a table with that column."
            raise UsageError(
                f"{flag(name)} {wanted} is not in {train.store.location}.{suggestion(wanted, headers)} {remedy}"
            )


def _opened(
    location: str, root: str | None, keyword: str, *, source: SourceSettings, objects: Objects, kind: LabelKind
) -> Splits:
    options = dataclasses.replace(source, image_root=root or source.image_root)
    if (given := getattr(objects, keyword)) is not None:
        return object_splits(given, keyword, options=options, kind=kind)
    return open_source(location, options, kind)


def open_training_split(
    source: SourceSettings, split: SplitSettings, *, objects: Objects, kind: LabelKind
) -> tuple[NamedSplit, Splits]:
    """And every split of its source."""
    location = training_source(source, split)
    splits = _opened(location, split.train_root, "data", source=source, objects=objects, kind=kind)
    train_name = split.train_split or find_split(splits, (*TRAIN_NAMES, WHOLE))
    if train_name is None:
        raise UsageError(
            f"{location} has no train split, only {', '.join(splits)}. Name one with --train-split. If a table's "
            "column gave these and holds no splits, give --split-column none."
        )
    train_split = _named(splits, train_name, flag="--train-split", location=location)
    _require_columns(require_labels(train_split.samples), source)
    return train_split, splits


def open_training_data(
    source: SourceSettings,
    split: SplitSettings,
    seed: int,
    *,
    needs_validation: bool = True,
    earlier: Holdout | None = None,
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
    if val_location:
        is_same_object = objects.val_data is not None and objects.val_data is objects.data
        if is_same_object and list(splits) == [WHOLE]:
            val_splits: Splits = {WHOLE: lambda: train_split.samples}  # in one store, the overlap shows by row
        else:
            kind = kind.knowing(train.classes)
            val_splits = _opened(val_location, split.val_root, "val_data", source=source, objects=objects, kind=kind)
        val_split = _separate_validation(val_splits, split.val_split, val_location)
    elif split.val_split:
        val_split = _named(splits, split.val_split, flag="--val-split", location=location)
        used.add(val_split.name)
    elif not split.val_fraction and folding.fold is None:
        val_split = _usual_validation(splits, [name for name in VAL_NAMES if name != train_split.name.lower()])

    holdout = None
    holdout_seed = seed if split.holdout_seed is None else split.holdout_seed
    if val_split:
        val = require_labels(val_split.samples)
        if train.groups and not val.groups:
            log.warning(f"{val.store.location} has no column {source.group_column}, so shared groups cannot be seen.")
        refuse_unclear_numbers(val, train, named_by_caller=objects.data is not None)
        refuse_unclear_numbers(train, val, named_by_caller=objects.val_data is not None)
    elif folding.fold is not None:
        holdout, train, val = Holdout.cut_fold(train, fold=folding.fold, folds=folding.folds, seed=holdout_seed)
    else:
        holdout, train, val = Holdout.cut(
            train,
            fraction=split.val_fraction or DEFAULT_VAL_FRACTION,
            seed=holdout_seed,
            method=split.holdout or _holdout_method(train, earlier),
        )
        if needs_validation and not val:
            other = " If its labels are measurements, give --task regression." if train.numbered else ""
            raise UsageError(f"No class of {location} has two images, so none can be held out. Give --val-data.{other}")
    return TrainingData(
        train=capped(train, split.max_samples, seed),
        val=capped(val, split.max_samples, seed=0),  # so that runs with different seeds are scored alike
        unused={name: load for name, load in splits.items() if name not in used},
        holdout=holdout,
        train_split=train_split,
        val_split=val_split or train_split,
    )

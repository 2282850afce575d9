"""Finds a source's splits by name."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from lockstep.config.settings import SourceSettings
from lockstep.console import log
from lockstep.data.label_doubts import LITERALLY, look_alikes
from lockstep.data.labels import LabelKind, LabelSource
from lockstep.data.reading import doubt
from lockstep.data.samples import VAL_NAMES, Samples, Splits
from lockstep.data.sources.columns import NO_COLUMN
from lockstep.data.sources.labelling import as_kind
from lockstep.errors import UsageError, some, suggestion


def _doubt_look_alikes(samples: Samples, options: SourceSettings, kind: LabelKind) -> None:
    if kind.holds == "numbers" or options.literal_labels or options.label_column == NO_COLUMN:
        return
    known = set(kind.known)
    if twins := [" / ".join(map(repr, group)) for group in look_alikes(samples.classes) if not known >= set(group)]:
        doubt(
            f"These labels of {samples.store.location} look alike, and would be different classes: {some(twins)}. "
            f"Spell each in one way, or {LITERALLY}.",
            is_legacy=options.reading == "legacy",
        )


def _doubt_empty_columns(samples: Samples) -> None:
    """With a gap in every row, a split would pass for unlabelled, and lose the labels that it has."""
    empty = [samples.classes[place] for place in np.flatnonzero(samples.kind.gaps(samples.labels))]
    if empty and samples.lacks_label.all():
        doubt(
            f"The label column {some(empty)} of {samples.store.location} is empty where another is filled, so no row "
            "has all its labels. Fill it in, or name only the other columns with --label-column."
        )


def _load_under(options: SourceSettings, kind: LabelKind, load: Callable[[], Samples]) -> Samples:
    samples = as_kind(load(), kind, LabelSource(options=options))
    _doubt_look_alikes(samples, options, kind)
    _doubt_empty_columns(samples)
    is_legacy = options.reading == "legacy"
    reading = dataclasses.replace(samples.reading, first_label=options.first_label, is_legacy=is_legacy)
    return dataclasses.replace(samples, reading=reading)


def read_under(options: SourceSettings, kind: LabelKind, splits: Splits) -> Splits:
    """Has each split give labels of that kind, and carry the options that apply when those are matched to classes."""
    return {name: functools.partial(_load_under, options, kind, load) for name, load in splits.items()}


def find_split(splits: Splits, names: Sequence[str]) -> str | None:
    """The first of `names` that the source has, in any letter case, as the source spells it."""
    spelled = {name.lower(): name for name in splits}
    for name in names:
        if name in splits:
            return name
        if name.lower() in spelled:
            return spelled[name.lower()]
    return None


def named_split(splits: Splits, name: str, *, flag: str, location: str) -> Samples:
    found = find_split(splits, [name])
    if found is None:
        raise UsageError(f"{flag} {name} is not in {location}.{suggestion(name, splits)} It has: {', '.join(splits)}.")
    return splits[found]()


def require_labels(samples: Samples) -> Samples:
    location = samples.store.location
    if not len(samples):
        passed_over = "".join(f", only {part}" for part in samples.reading.left_out if part.warns)
        raise UsageError(
            f"{location} holds no images{passed_over}. Put them in one folder a class, or list them in a file."
        )
    missing = np.flatnonzero(samples.lacks_label)
    if len(missing) == len(samples):
        raise UsageError(
            f"{location} has no labels. Put its images in one folder a class, or add a label to each row. "
            f"{samples.reading.hint}".rstrip()
        )
    if len(missing):
        lack = "no label" if samples.kind.holds == "class" else "an empty label cell"
        example = samples.store.where(int(samples.rows[missing[0]]))
        raise UsageError(
            f"{len(missing):,} images of {location} have {lack}, such as {example}. "
            f"Label them or remove them. {samples.reading.hint}".rstrip()
        )
    return samples


def validation_split(splits: Splits, names: Sequence[str] = VAL_NAMES) -> Samples | None:
    """The first of the usual splits that has labels: test splits often have none. It is taken out of `splits`."""
    for name in filter(None, (find_split(splits, [name]) for name in names)):
        samples = splits[name]()
        if not len(samples) or not samples.lacks_label.all():
            del splits[name]
            return samples
        log.info(f"The split {name} has no labels, so it cannot be used for validation.")
    return None

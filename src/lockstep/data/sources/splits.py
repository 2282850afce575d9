"""Gives a source's images their labels, of whatever kind the task takes, and finds its splits by name."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.config.settings import VAL_NAMES, SourceSettings
from lockstep.data.corrections import apply_corrections
from lockstep.data.labels import LITERALLY, LabelKind, LabelSource, Where, as_unknown, look_alikes, translate
from lockstep.data.samples import (
    NOTHING_TO_SAY,
    Coded,
    Reading,
    Samples,
    Splits,
    Store,
    TagRows,
    doubt,
)
from lockstep.data.sources.columns import NO_COLUMN, Roles
from lockstep.data.sources.folders import Exclusion
from lockstep.data.sources.path_labels import label_by_pattern
from lockstep.data.sources.repeats import join_repeats
from lockstep.data.sources.split_names import divide_into_splits, names_splits
from lockstep.data.tags import never_absent
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some, suggestion


def label_samples(
    store: Store,
    labels: Coded,
    *,
    kind: LabelKind,
    source: LabelSource,
    reading: Reading = NOTHING_TO_SAY,
    where: Where | None = None,
) -> Samples:
    """Every row of `store`."""
    where = where or (lambda code: store.where(labels.first_row(code)))
    kind = kind.from_source(source)
    interpreted = kind.interpret(labels.spellings, where)
    if message := kind.doubt(labels.spellings, where, source.header):
        doubt(message)
    samples = Samples.coded(store, labels.codes, interpreted=interpreted, kind=kind)
    why = ""
    if interpreted.has_minus_one:
        why = f"unless -1 is a class. To leave them out, {as_unknown('-1')}. Otherwise {LITERALLY}."
    elif kind.holds == "class" and len(source.headers) > 1 and not translate("", source.options):
        why = f"as no column has a 1. To leave them out, {as_unknown('blank')}. Otherwise give --task multilabel."
    reading = dataclasses.replace(reading.with_facts(*interpreted.facts), doubt_of_unlabelled=why)
    return dataclasses.replace(samples, reading=reading)


@dataclass(frozen=True, kw_only=True)
class Table:
    """A text file, a DataFrame, an Arrow table or the fields of shards, once its columns have their roles."""

    store: Store
    count: int  # of its rows
    roles: Roles
    source: LabelSource
    reading: Reading
    labels: Coded | Samples | None  # each row's text; or samples, where the source has indexed its classes itself
    read_column: Callable[[int], Coded]  # any other
    where: Where | None = None

    def to_samples(self, kind: LabelKind) -> Samples:
        if isinstance(self.labels, Coded):
            samples = label_samples(
                self.store, self.labels, kind=kind, source=self.source, reading=self.reading, where=self.where
            )
        else:
            plain = Samples.unlabelled(self.store, self.count) if self.labels is None else self.labels
            samples = dataclasses.replace(plain, reading=self.reading)
        roles = self.roles
        groups, folds = (None if column is None else self.read_column(column) for column in (roles.group, roles.fold))
        columns = {roles.title(column): self.read_column(column) for column in roles.others}
        return dataclasses.replace(samples, groups=groups, folds=folds, columns=columns)

    def to_splits(self, kind: LabelKind, *, trusts_header: bool = False, is_a_split: bool = False) -> Splits:
        samples = self.to_samples(kind)
        columns = {self.roles.title(column): self.read_column(column) for column in self.roles.splits}
        if is_a_split:  # a column that is not understood then decides nothing
            columns = {header: column for header, column in columns.items() if names_splits(column)}
        return divide_into_splits(samples, columns, options=self.source.options, trusts_header=trusts_header)


def _from_classes(samples: Samples, kind: LabelKind, source: LabelSource) -> Samples:
    """Class folders and the built-in sets give classes, whose names are then the tags or the numbers."""
    spellings = samples.classes
    if kind.holds == "tags":
        spellings = [json.dumps([name]) for name in spellings]  # so that a space in a name divides nothing

    def where(code: int) -> str:
        return samples.name(int(np.argmax(samples.labels == code)))

    kind = kind.from_source(source)
    interpreted = kind.interpret([*spellings, ""], where)  # the last is for the label -1
    return dataclasses.replace(
        samples,
        labels=interpreted.labels[samples.labels],
        classes=interpreted.classes,
        numbered=interpreted.numbered and samples.numbered,
        kind=kind,
    )


def as_kind(samples: Samples, kind: LabelKind, source: LabelSource) -> Samples:
    """What every split goes through last."""
    if samples.kind.holds != kind.holds and not samples.lacks_label.all():
        samples = _from_classes(samples, kind, source)
    return join_repeats(samples, source.options) if samples.kind.holds == "tags" else samples


def _doubt_look_alikes(samples: Samples, options: SourceSettings, kind: LabelKind) -> None:
    if kind.holds == "numbers" or options.literal_labels or options.label_column == NO_COLUMN:
        return
    known = set(kind.known)
    if twins := [" / ".join(map(repr, group)) for group in look_alikes(samples.classes) if not known >= set(group)]:
        doubt(
            f"These labels of {samples.store.location} look alike, and would be different classes: {some(twins)}. "
            f"Spell each in one way, or {LITERALLY}.",
        )


def _doubt_blanks(samples: Samples, options: SourceSettings) -> None:
    if samples.kind.holds != "tags" or translate("", options):
        return
    if ticked := [samples.classes[place] for place in np.flatnonzero(never_absent(TagRows(samples.labels)))]:
        doubt(
            f"In {samples.store.location}, {some(ticked)} is only ever present or blank, so every image would get it. "
            "If a blank means absent, give --label-values absent=blank. If not, give --label-values unknown=blank."
        )


def _exclude(samples: Samples, options: SourceSettings) -> Samples:
    """The rows of a table or of shards. A folder's files were never listed."""
    if not options.exclude or (paths := samples.store.paths(samples.rows)) is None:
        return samples
    is_excluded = np.fromiter(map(Exclusion(options.exclude, samples.store.root).covers, paths), bool, len(samples))
    kept = samples.without(is_excluded, "images that --exclude names")
    return kept if kept is samples else kept.without_empty_classes()


def _load_under(options: SourceSettings, kind: LabelKind, load: Callable[[], Samples]) -> Samples:
    samples = _exclude(load(), options)
    if options.label_pattern:
        samples = label_by_pattern(samples, options, kind)
    samples = as_kind(samples, kind, LabelSource(options=options))
    samples = apply_corrections(samples, options.corrections, is_literal=options.literal_labels)
    _doubt_look_alikes(samples, options, kind)
    _doubt_blanks(samples, options)
    reading = dataclasses.replace(samples.reading, first_label=options.first_label)
    return dataclasses.replace(samples, reading=reading)


def finish_splits(options: SourceSettings, kind: LabelKind, splits: Splits) -> Splits:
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


def load_split(splits: Splits, name: str, *, flag: str, location: str) -> Samples:
    found = find_split(splits, [name])
    if found is None:
        raise UsageError(f"{flag} {name} is not in {location}.{suggestion(name, splits)} It has: {', '.join(splits)}.")
    return splits[found]()


def require_labels(samples: Samples) -> Samples:
    """Those that have any. The others are counted."""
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
    if len(missing) and samples.reading.doubt_of_unlabelled:
        doubt(f"{len(missing):,} images of {location} have no label, {samples.reading.doubt_of_unlabelled}")
    return samples.without(samples.lacks_label, "images with no label", warns=True)


def validation_split(splits: Splits, names: Sequence[str] = VAL_NAMES) -> Samples | None:
    """The first of the usual splits that has labels: test splits often have none. It is taken out of `splits`."""
    for name in filter(None, (find_split(splits, [name]) for name in names)):
        samples = splits[name]()
        if not len(samples) or not samples.lacks_label.all():
            del splits[name]
            return samples
        log.info(f"The split {name} has no labels, so it cannot be used for validation.")
    return None

"""Chooses what `evaluate` scores: on a run's own data, what the run validated on, read as the run read it."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.config.commands import EvaluateSettings
from lockstep.config.fields import flag
from lockstep.config.recipe import read_recipe
from lockstep.config.settings import TRAIN_NAMES, SourceSettings
from lockstep.data.history import History, collect_reading_options
from lockstep.data.ids import NO_GROUPS, find_ids, share_an_id
from lockstep.data.labels import LabelKind
from lockstep.data.overlap import Sketch
from lockstep.data.samples import WHOLE, Samples, Splits, settle_reading
from lockstep.data.sources.opening import open_source
from lockstep.data.sources.splits import find_split, load_split, require_labels, validation_split
from lockstep.formats.ownership import RUN_CONFIG
from lockstep.support.console import log
from lockstep.support.errors import UsageError

VALIDATION = "val"
_HELD_OUT = "only the images that it held out"


@dataclass(frozen=True)
class _OwnData:
    """A source that the run read."""

    splits: Splits
    val: Samples | None = None  # what it validated on, if that is here
    how: str = ""  # says which images those are
    trained: tuple[Sketch, ...] = ()  # for a model folder that records none


@dataclass(frozen=True, kw_only=True)
class ScoredSplit:
    samples: Samples
    was_validated_on: bool  # by the run, so whatever it fitted there has seen these
    may_be_trained_on: bool  # with no record to tell
    training_split: Callable[[], Samples | None]  # the run's, if it is here and needs no download


@contextlib.contextmanager
def _log_held_back() -> Iterator[list[logging.LogRecord]]:
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    log.addFilter(hold)
    try:
        yield held
    finally:
        log.removeFilter(hold)


def _open_cached(location: str, settings: EvaluateSettings, kind: LabelKind) -> Splits:
    return {name: functools.cache(load) for name, load in open_source(location, settings, kind).items()}


def _load_if_labelled(splits: Splits, name: str | None) -> Samples | None:
    """None also for a split that cannot be read, which is no error until it is to be scored."""
    if name is None:
        return None
    with contextlib.suppress(UsageError):
        return require_labels(splits[name]())
    return None


def _as_recorded(splits: Splits, history: History) -> _OwnData | None:
    assert history.train and history.val
    name = find_split(splits, [history.val.name, WHOLE])
    samples = _load_if_labelled(splits, name)
    if samples is None or not history.val.is_found_in(samples):
        # The training images may have a file of their own. Among splits, they are not read just to look.
        samples = _load_if_labelled(splits, next(iter(splits))) if len(splits) == 1 else None
        return _OwnData(splits) if samples is not None and history.train.is_found_in(samples) else None
    if history.holdout is None:
        return _OwnData(splits, samples, "all of this source" if name == WHOLE else f"the split {name}")
    if parts := history.holdout.cut_again(samples):
        return _OwnData(splits, parts[1], _HELD_OUT)
    return _OwnData(splits)


def _find_by_holdout(splits: Splits, history: History, location: str) -> _OwnData | None:
    assert history.holdout
    if location.startswith("hf:") and validation_split(dict(splits)) is not None:
        return None  # looking would download the other splits
    for name in sorted(splits, key=lambda name: name.lower() not in TRAIN_NAMES):
        samples = _load_if_labelled(splits, name)
        if samples is not None and (parts := history.holdout.cut_again(samples)):
            train, val = parts
            return _OwnData(splits, val, _HELD_OUT, trained=(Sketch.of(train),))
    return None


def _default_split(splits: Splits, location: str) -> Samples:
    if (samples := validation_split(dict(splits))) is not None:
        return samples
    if list(splits) != [WHOLE]:
        raise UsageError(f"{location} has no validation split, only {', '.join(splits)}. Name one with --split.")
    return splits[WHOLE]()


def _may_be_trained_on(history: History, location: str, name: str) -> bool:
    """For a model folder that records no trained images."""
    if not history.is_unrecorded or history.trained:
        return False
    may_hold_holdout = history.holdout is not None and name == WHOLE
    return may_hold_holdout or any(word.lower() in TRAIN_NAMES for word in (name, Path(location).stem))


def _find_trained_images(splits: Splits, history: History, scored: Samples | None = None) -> Samples | None:
    samples = _load_if_labelled(splits, find_split(splits, [history.train.name])) if history.train else None
    if history.train is None or samples is None or samples is scored or not history.train.is_found_in(samples):
        return None
    parts = history.holdout and history.holdout.cut_again(samples)
    return parts[0] if parts else samples


def _reopen_trained_images(
    folder: Path | None, history: History, options: SourceSettings, kind: LabelKind
) -> Samples | None:
    """Those of the run around a model `folder`, if they are still where it read them, and on this machine.

    A model folder holds no ids, since even their hashes would tell who was in a study.
    """
    if folder is None or not (folder.parent / RUN_CONFIG).is_file():
        return None
    with _log_held_back(), settle_reading(), contextlib.suppress(UsageError):
        stored = read_recipe(folder.parent / RUN_CONFIG)
        location = str(stored.get("train_list") or stored.get("data"))
        root = stored.get("train_root") or stored.get("image_root")
        if os.path.exists(location):
            options = dataclasses.replace(options, image_root=str(root) if root else None)
            return _find_trained_images(open_source(location, options, kind), history)
    return None


def find_seen_ids(
    scored: Samples, options: SourceSettings, *, history: History, folder: Path | None
) -> np.ndarray | None:
    """Whether each image shares an id with one that a model trained on. None if that cannot be told."""
    named = history.options.get("group_column")
    if history.train is None or NO_GROUPS in (named, options.group_column):
        return np.zeros(len(scored), bool)
    if not find_ids([scored], options):
        return None if named in scored.reading.columns else np.zeros(len(scored), bool)
    recorded = SourceSettings(**{**history.options, "group_column": options.group_column})
    train = _reopen_trained_images(folder, history, recorded, scored.kind)
    return None if train is None else share_an_id(train, scored, options)


def _format_flags(options: Mapping[str, Any]) -> str:
    words = []
    for name, value in options.items():
        words.append(flag(name))
        if value is not True:
            words += map(str, value if isinstance(value, tuple) else [value])
    return " ".join(words)


def _own_data(location: str, settings: EvaluateSettings, *, kind: LabelKind, history: History) -> _OwnData | None:
    """Tries the options that the run read its data with, except those that `settings` gives."""
    for reading in history.readings:
        recorded = {**reading, **history.options}
        options = {name: value for name, value in recorded.items() if name not in collect_reading_options(settings)}
        own = None
        # They may not suit other data at all, and what they would say of it is noise.
        with _log_held_back() as held, settle_reading(len(history.readings) > 1), contextlib.suppress(UsageError):
            splits = _open_cached(location, dataclasses.replace(settings, **options), kind)
            own = _as_recorded(splits, history) if history.val else _find_by_holdout(splits, history, location)
        if own is not None:
            break
    else:
        return None
    if options:
        log.info(f"This is the run's own data, so it is read as the run read it: {_format_flags(options)}.")
    for record in held:
        log.handle(record)
    return own


def splits_to_score(
    location: str, settings: EvaluateSettings, *, kind: LabelKind, history: History
) -> tuple[dict[str, ScoredSplit], History]:
    """By name; and `history`, with what the source reveals of a model folder that records no trained images."""
    as_asked = functools.cache(lambda: _open_cached(location, settings, kind))
    own = None
    if history.options or (len(history.readings) > 1 and (history.val or history.holdout)):
        own = _own_data(location, settings, kind=kind, history=history)
    elif history.val and not settings.split:
        own = _as_recorded(as_asked(), history)
    if own and own.trained:
        history = dataclasses.replace(history, trained=own.trained)

    has_named_splits = own is not None and all(find_split(own.splits, [name]) for name in settings.split)
    splits = own.splits if own and has_named_splits else as_asked()

    def described(samples: Samples, name: str) -> ScoredSplit:
        is_given_split = history.val and not history.holdout and history.val.is_found_in(samples)
        is_own = own is not None and samples is own.val
        return ScoredSplit(
            samples=require_labels(samples),
            was_validated_on=is_own or bool(is_given_split),
            may_be_trained_on=not is_own and _may_be_trained_on(history, location, name),
            training_split=lambda: (
                None if location.startswith("hf:") else _find_trained_images(splits, history, samples)
            ),
        )

    if settings.split:
        found = {name: load_split(splits, name, flag="--split", location=location) for name in settings.split}
        return {name: described(samples, name) for name, samples in found.items()}, history
    if own and own.val is not None:
        log.info(f"Scoring what the run validated on: {own.how}.")
        return {VALIDATION: described(own.val, VALIDATION)}, history
    name = WHOLE if list(splits) == [WHOLE] else VALIDATION
    return {VALIDATION: described(_default_split(splits, location), name)}, history

"""Gives every split, and a model, the same column for the same tag or target. `classes.py` does so for classes."""

import dataclasses
import re
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.console import log
from lockstep.data.classes import TRAINING_DATA, in_classes, matched_alike, training_classes
from lockstep.data.labels import CLASS_LABELS, NamedLabels
from lockstep.data.numbers import UNNAMED
from lockstep.data.reading import doubt
from lockstep.data.samples import Samples
from lockstep.data.tag_rows import TagRows
from lockstep.data.text import header_key
from lockstep.errors import UsageError, some


def _one_image_a_tag(samples: Samples, tags: np.ndarray) -> Samples:
    """As class labels, so that tags are matched by the rules for classes, and a message can name an example."""
    rows, own = samples.kind.memberships(samples.labels)
    firsts = np.zeros(len(samples.classes), np.int64)
    firsts[own[::-1]] = rows[::-1]
    return dataclasses.replace(
        samples,
        rows=samples.rows[firsts[tags]],
        labels=tags.astype(np.int32),
        kind=CLASS_LABELS.insisted(),
        reading=dataclasses.replace(samples.reading, label_header=""),
    )


def in_tags(samples: Samples, classes: list[str], owner: str, ids: Sequence[str] | None = None) -> Samples:
    """`samples` with a column for each of `classes`."""
    rows, tags = samples.kind.memberships(samples.labels)
    places = np.zeros(len(samples.classes), np.int64)
    reading = samples.reading
    if len(present := np.unique(tags)):
        matched = in_classes(_one_image_a_tag(samples, present), classes, owner, ids)
        reading = matched.reading
        places[present] = matched.labels
    labels: Any = TagRows.of_pairs(rows, places[tags], (len(samples), len(classes)))
    return dataclasses.replace(samples, labels=labels, classes=classes, numbered=False, reading=reading)


def absent_tags(samples: Samples) -> list[str]:
    return [samples.classes[place] for place in np.flatnonzero(~samples.labels.any(axis=0))]


def matched_tag_splits(
    train: Samples, val: Samples, class_map: str | None, num_classes: int | None
) -> tuple[Samples, Samples]:
    every_tag = _one_image_a_tag(train, np.arange(len(train.classes)))
    found = training_classes(every_tag, class_map, num_classes, fewest=1)
    hint = val.reading.hint or "To keep a label that no training image has, list every label in a --class-map."
    val = dataclasses.replace(val, reading=dataclasses.replace(val.reading, hint=hint))
    train, val = matched_alike(train, val, found, class_map=class_map, match=in_tags)
    if untrained := absent_tags(train):
        log.warning(f"No training image has these labels, so they cannot be learned: {some(untrained)}.")
    return train, val


def _doubt_other_name(samples: Samples, target: str, owner: str) -> None:
    if isinstance(samples.kind, NamedLabels) and samples.kind.source.options.label_column:
        return
    column = samples.classes[0]
    # In training, the flag names the column of both splits.
    remedy = (
        f"rename it to {target}, or give the position of both as --label-column"
        if owner == TRAINING_DATA
        else f"give --label-column {shlex.quote(column)}"
    )
    doubt(
        f"{samples.store.location} gives {column}, and {owner} has {target}. If they are the same quantity, {remedy}."
    )


def in_targets(samples: Samples, targets: list[str], owner: str) -> Samples:
    """`samples` with a column for each of `targets`, in that order."""
    location = samples.store.location
    keys = [header_key(name) for name in samples.classes]
    is_unnamed = any(re.fullmatch(f"{UNNAMED}(_1)?", names[0]) for names in (samples.classes, targets))
    if set(targets) <= set(samples.classes):
        order = [samples.classes.index(name) for name in targets]
    elif len(set(keys)) == len(keys) and set(map(header_key, targets)) <= set(keys):
        order = [keys.index(header_key(name)) for name in targets]
    elif len(keys) == len(targets) and (is_unnamed or len(keys) == 1):
        order = list(range(len(keys)))
        if not is_unnamed:
            _doubt_other_name(samples, targets[0], owner)
    else:
        raise UsageError(
            f"{location} gives {some(samples.classes)}, and {owner} has {some(targets)}. Name those columns with "
            "--label-column, or rename them."
        )
    return dataclasses.replace(samples, labels=np.ascontiguousarray(samples.labels[:, order]), classes=targets)

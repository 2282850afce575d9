"""Gives a source's images their labels, of whatever kind the task takes."""

import dataclasses
import json

import numpy as np

from lockstep.data import identity
from lockstep.data.coded import Coded
from lockstep.data.label_doubts import Where
from lockstep.data.labels import LabelKind, LabelSource
from lockstep.data.reading import NOTHING_TO_SAY, Reading, doubt
from lockstep.data.samples import FileStore, Samples, Store
from lockstep.data.tag_rows import TagRows, join_rows


def labelled(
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
        doubt(message, is_legacy=source.options.reading == "legacy")
    samples = Samples.coded(store, labels.codes, interpreted=interpreted, kind=kind)
    return dataclasses.replace(samples, reading=reading.with_facts(*interpreted.facts))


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


def _one_row_an_image(samples: Samples) -> Samples:
    """A table of tags may give each tag a row of its own."""
    paths = identity.path_hashes(samples) if isinstance(samples.store, FileStore) else None
    if paths is None or not len(identity.repeated(paths)):
        return samples
    _, firsts, image_of_row = np.unique(paths, return_index=True, return_inverse=True)
    rows, tags = samples.kind.memberships(samples.labels)
    owners = firsts[image_of_row]
    merged = TagRows.of_pairs(owners[rows], tags, samples.labels.shape)
    # An image has no answers only if none of its rows has.
    is_unanswered = np.bincount(owners, weights=~samples.lacks_label, minlength=len(samples)) == 0
    labels = join_rows(merged, samples.labels)[np.arange(len(samples)) + len(samples) * is_unanswered]
    reading = samples.reading.with_facts(f"{len(samples) - len(firsts):,} rows add labels to an earlier row's image")
    return dataclasses.replace(samples, labels=labels, reading=reading).take(np.sort(firsts))


def as_kind(samples: Samples, kind: LabelKind, source: LabelSource) -> Samples:
    """What every split goes through last."""
    if samples.kind.holds != kind.holds and not samples.lacks_label.all():
        samples = _from_classes(samples, kind, source)
    return _one_row_an_image(samples) if samples.kind.holds == "tags" else samples

"""The decisions that the page of `check --labels` saves, and how they change a split as it is read."""

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import numpy as np
from scipy import sparse

from lockstep.data import identity
from lockstep.data.labels import UNLABELLED, header_key, natural_order
from lockstep.data.samples import Samples, TagRows
from lockstep.support.errors import UsageError, brief, suggestion
from lockstep.support.files import read_json, require_version

FORMAT_VERSION = 1
MOST_BYTES = 64 << 20
KEEP, RELABEL, DROP = "keep", "relabel", "drop"

# A class, a list of tags, or a number for each column, all as the source spells them. An unknown number is None.
Label = str | list[str] | dict[str, float | None]


def _is_label(value: Any) -> bool:
    if isinstance(value, dict):
        return all(own is None or (type(own) in (int, float) and math.isfinite(own)) for own in value.values())
    return all(isinstance(name, str) and name for name in (value if isinstance(value, list) else [value]))


@dataclass(frozen=True, kw_only=True)
class Correction:
    """It holds for an image of this file name and content, in any folder, for as long as its label is `given`."""

    image: str
    content: str  # a hash
    given: Label
    action: str
    label: Label | None = None

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        found = cls(**stored)
        if not (isinstance(found.image, str) and isinstance(found.content, str) and _is_label(found.given)):
            raise ValueError("its image, content or given label is malformed")
        if found.action not in (KEEP, RELABEL, DROP):
            raise ValueError(f"its action is {found.action!r}, and not {KEEP}, {RELABEL} or {DROP}")
        if found.action == RELABEL and not (_is_label(found.label) and type(found.label) is type(found.given)):
            raise ValueError("its label is missing, or of another form than the given one")
        return found

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def read_corrections(location: str | None) -> list[Correction]:
    if location is None:
        return []
    remedy = "Give the file that the page of `lockstep check --labels --html` saved."
    if not os.path.isfile(location) or os.path.getsize(location) > MOST_BYTES:
        raise UsageError(f"--corrections {location} is not a file of up to {MOST_BYTES >> 20} MB. {remedy}")
    stored = read_json(Path(location))
    if not isinstance(stored, dict) or not isinstance(stored.get("corrections"), list):
        raise UsageError(f"--corrections {location} holds no corrections. {remedy}")
    if "format_version" not in stored:
        raise UsageError(f'--corrections {location} has no version. Add "format_version": {FORMAT_VERSION}.')
    require_version(stored["format_version"], FORMAT_VERSION, location)
    found = []
    for number, entry in enumerate(stored["corrections"], 1):
        try:
            found.append(Correction.from_json(entry))
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"Correction {number} of {location} cannot be read: {brief(error)}. Mend it.") from error
    return found


def read_label(samples: Samples, index: int) -> Label:
    label = samples.labels[index]
    if samples.kind.holds == "class":
        return samples.classes[label]
    if samples.kind.holds == "tags":
        return sorted(samples.classes[place] for place in np.flatnonzero(label > 0))
    return {name: None if math.isnan(own) else own for name, own in zip(samples.classes, label.tolist(), strict=True)}


def identify_images(samples: Samples) -> list[tuple[str, str]]:
    """Each one's `image` and `content`."""
    paths = samples.store.paths(samples.rows) or map(samples.name, range(len(samples)))
    return [(path, f"{own:016x}") for path, own in zip(paths, identity.content_hashes(samples).tolist(), strict=True)]


def find_named(samples: Samples, corrections: Sequence[Correction]) -> Iterator[tuple[Correction, int]]:
    """Each with the index of an image that it names, in their order. Only files of those names are read."""
    names = identity.name_hashes(samples)
    # Such a path takes either kind of slash.
    wanted = identity.text_hashes([PureWindowsPath(own.image).name for own in corrections])
    candidates = np.arange(len(samples)) if names is None else np.flatnonzero(np.isin(names, wanted))
    by_content: dict[str, list[int]] = {}
    for index, (_, content) in zip(candidates.tolist(), identify_images(samples.take(candidates)), strict=True):
        by_content.setdefault(content, []).append(index)
    for correction, name in zip(corrections, wanted, strict=True):
        for index in by_content.get(correction.content, ()):
            if names is None or names[index] == name:
                yield correction, index


def _relabel_numbers(samples: Samples, changes: dict[int, Any]) -> Samples:
    labels = samples.labels.copy()
    for index, numbers in changes.items():
        by_key = {header_key(name): own for name, own in numbers.items()}
        row = [numbers.get(name, by_key.get(header_key(name))) for name in samples.classes]
        labels[index] = np.array(row, float)
    return dataclasses.replace(samples, labels=labels)


def _relabel_classes(samples: Samples, changes: dict[int, Any]) -> Samples:
    classes = samples.classes
    if added := set(changes.values()) - set(classes):
        classes = sorted({*classes, *added}, key=natural_order)
    place_of = {name: place for place, name in enumerate(classes)}
    labels = np.array([*map(place_of.get, samples.classes), UNLABELLED], np.int32)[samples.labels]
    labels[list(changes)] = [place_of[name] for name in changes.values()]
    return dataclasses.replace(samples, labels=labels, classes=classes)


def _relabel_tags(samples: Samples, changes: dict[int, Any]) -> Samples:
    """An unknown cell stays so, unless the new label has its tag."""
    classes = [*samples.classes, *sorted(set().union(*changes.values()) - set(samples.classes), key=natural_order)]
    table = sparse.lil_array(TagRows(samples.labels).table)
    table.resize((len(samples), len(classes)))
    for index, tags in changes.items():
        table[[index]] = np.where(np.isin(classes, tags), 1, table[[index]].toarray().clip(max=0))
    labels: Any = TagRows(table)
    return dataclasses.replace(samples, labels=labels, classes=classes)


_RELABEL = {"class": _relabel_classes, "tags": _relabel_tags, "numbers": _relabel_numbers}


def _is_same(first: Label, second: Label) -> bool:
    return set(first) == set(second) if isinstance(first, list) and isinstance(second, list) else first == second


def find_decided(samples: Samples, corrections: Sequence[Correction]) -> Iterator[int]:
    """The corrected images whose label is still the one that was decided on."""
    for correction, index in find_named(samples, corrections):
        if _is_same(read_label(samples, index), correction.given if correction.label is None else correction.label):
            yield index


def _refuse_misspellings(samples: Samples, corrected: Samples, location: str | None) -> None:
    """A new label that is unlike the others passes, since a split may lack a class that another has."""
    for name in sorted(set(corrected.classes) - set(samples.classes)):
        if meant := suggestion(name, samples.classes):
            raise UsageError(
                f"{location} adds the label {name!r}, which {samples.store.location} lacks.{meant} Mend it, or give "
                "--literal-labels if it is a label of its own."
            )


def apply_corrections(samples: Samples, location: str | None, *, is_literal: bool = False) -> Samples:
    """Where images are read with no labels, it only drops."""
    corrections = read_corrections(location)
    if not corrections:
        return samples
    lacks_label = samples.lacks_label
    changes: dict[int, Any] = {}
    is_dropped = np.zeros(len(samples), bool)
    applied = 0
    for correction, index in find_named(samples, corrections):
        if lacks_label[index]:
            holds = correction.action == DROP
        else:
            holds = _is_same(changes[index] if index in changes else read_label(samples, index), correction.given)
        applied += holds
        if holds and correction.action == RELABEL:
            changes[index] = correction.label
        is_dropped[index] |= holds and correction.action == DROP
    corrected = _RELABEL[samples.kind.holds](samples, changes) if changes else samples
    if samples.numbered and (name := next((own for own in corrected.classes if not own.isdecimal()), None)):
        raise UsageError(f"{location} has the label {name!r}, and {samples.store.location} has numbers. Write one.")
    if not (is_literal or samples.numbered):
        _refuse_misspellings(samples, corrected, location)
    fact = f"{applied:,} of the {len(corrections):,} corrections apply, and {len(changes):,} labels change"
    reading = dataclasses.replace(samples.reading.with_facts(fact), corrections=applied)
    reading = dataclasses.replace(reading, relabelled=tuple(samples.rows[list(changes)].tolist()))
    corrected = dataclasses.replace(corrected, reading=reading).without(is_dropped, "images that --corrections drops")
    return corrected.without_empty_classes() if changes or is_dropped.any() else corrected

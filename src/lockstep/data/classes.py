"""Gives every split, and a model, the same index for the same class."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.console import log
from lockstep.data.class_map import ClassMap, read_class_map
from lockstep.data.label_doubts import AS_CLASSES
from lockstep.data.labels import ClassLabels
from lockstep.data.reading import doubt
from lockstep.data.samples import Samples
from lockstep.errors import UsageError, some, suggestion

MAX_CLASSES = 1_000_000
_INTEGER = re.compile(r"-?[0-9]+")
_ENOUGH_TO_JUDGE = 20  # distinct labels, to tell measurements by their never repeating
_ENOUGH_CAPTIONS = 8


def numbered_classes(count: int, first: int = 0) -> list[str]:
    return [str(index) for index in range(first, first + count)]


def present_classes(samples: Samples) -> list[str]:
    return [samples.classes[code] for code in np.unique(samples.labels)]


def _example(samples: Samples, name: str) -> str:
    """The first image of the class `name`."""
    return samples.name(int(np.argmax(samples.labels == samples.classes.index(name))))


@dataclass(frozen=True)
class _Match:
    index_of: dict[str, int]  # each of the data's names that has a class
    how: str = ""  # said where the names are not simply the same
    ids: tuple[str, ...] | None = None


def _by_place(present: list[str], count: int, first: int) -> _Match:
    index_of = {name: int(name) - first for name in present if 0 <= int(name) - first < count}
    ids = tuple(numbered_classes(count, first)) if first else None
    return _Match(index_of, f"numbers count the classes from {first}", ids)


def _warn_of_places(samples: Samples, by_name: dict[str, int], classes: list[str]) -> None:
    """Labels such as 1 and 2 are both names and indices of the classes 1, 2 and 3."""
    present = present_classes(samples)
    differing = [name for name in present if by_name.get(name) != int(name)]
    if samples.numbered and differing and all(0 <= int(name) < len(classes) for name in present):
        name = differing[0]
        log.warning(
            f"The label {name} of {samples.store.location} is taken as the class named {name}. If the labels are "
            f"indices, so that it is the class named {classes[int(name)]}, give --first-label 0."
        )


def _may_be_places(samples: Samples) -> bool:
    return samples.numbered or samples.reading.has_class_folders


def _match_numbers(samples: Samples, classes: list[str], ids: Sequence[str] | None) -> _Match:
    present = present_classes(samples)
    numbers = {int(name) for name in present}
    if samples.reading.first_label is not None:
        return _by_place(present, len(classes), samples.reading.first_label)
    by_name = {name: index for index, name in enumerate(classes)}
    by_number = {int(name): index for index, name in enumerate(classes) if _INTEGER.fullmatch(name)}
    if by_name.keys() >= set(present) or (by_number and not ids):  # the folder 007 is the label 7
        index_of = {name: by_number[int(name)] for name in present if int(name) in by_number} | by_name
        if index_of.keys() >= set(present):
            _warn_of_places(samples, index_of, classes)
        return _Match(index_of, "numbers are the names of classes")
    if ids:
        by_id = {identifier: index for index, identifier in enumerate(ids)}
        if _INTEGER.fullmatch(ids[0]):
            index_of = {name: by_id[str(int(name))] for name in present if str(int(name)) in by_id}
            return _Match(index_of, "numbers are the ids of classes", tuple(ids))
    if not _may_be_places(samples):
        return _Match(by_name)
    may_count_from_one = min(numbers) >= 1 and max(numbers) < len(classes)
    may_be_own_numbers = max(numbers) + 1 == len(numbers) < len(classes)  # as the digits 0 to 9 are
    if not samples.numbered and (may_count_from_one or may_be_own_numbers):
        raise UsageError(
            f"The class folders of {samples.store.location} are numbers ({some(present)}), which are not the names of "
            f"these classes: {some(classes, 3)}. If they are places in that list, say where they count from: "
            "--first-label 0 or --first-label 1. If not, rename the folders."
        )
    if may_count_from_one and len(numbers) == max(numbers):
        log.warning(
            f"The labels of {samples.store.location} run from 1 to {max(numbers)}, and 1 is taken as {classes[1]!r}. "
            f"If 1 is {classes[0]!r}, give --first-label 1."
        )
    return _by_place(present, len(classes), first=0)


def _match(samples: Samples, classes: list[str], ids: Sequence[str] | None) -> _Match:
    present = present_classes(samples)
    if present and all(_INTEGER.fullmatch(name) for name in present):
        return _match_numbers(samples, classes, ids)
    by_name = {name: index for index, name in enumerate(classes)}
    if ids and set(ids) >= set(present) and not by_name.keys() >= set(present):
        return _Match({name: index for index, name in enumerate(ids)}, "labels are the ids of classes", tuple(ids))
    return _Match(by_name)


def _unknown_classes(samples: Samples, unknown: list[str], classes: list[str], owner: str) -> UsageError:
    location = samples.store.location
    example = _example(samples, unknown[0])
    present = present_classes(samples)
    are_numbers = all(_INTEGER.fullmatch(name) for name in present)
    if not are_numbers or not _may_be_places(samples) or (not samples.numbered and _INTEGER.fullmatch(classes[0])):
        return UsageError(
            f"{location} has classes that {owner} lacks: {some([repr(name) for name in unknown])}, as in {example}."
            f"{suggestion(unknown[0], classes)} Rename or remove them. {samples.reading.hint}".rstrip()
        )
    numbers = [int(name) for name in present]
    fits_from_one = min(numbers) >= 1 and max(numbers) == len(classes)
    if samples.reading.first_label == 1 and min(numbers) == 0:
        remedy = "Its labels do not start at 1: remove --first-label."
    elif samples.reading.first_label is None and fits_from_one and not _INTEGER.fullmatch(classes[0]):
        remedy = "If its labels start at 1, give --first-label 1."
    elif int(unknown[0]) < 0:
        remedy = "Label or remove such rows, or give --literal-labels to make each number a class."
    elif owner == "the training data":
        remedy = f"Mend {location}, or give --num-classes if it is a class with no training image."
    else:
        remedy = f"Mend {location}."
    return UsageError(
        f"The label {unknown[0]} of {example} is out of range for the {len(classes):,} classes of {owner}. {remedy}"
    )


def in_classes(samples: Samples, classes: list[str], owner: str, ids: Sequence[str] | None = None) -> Samples:
    """`samples` with labels that index `classes`. Names match by name; numbers are indices unless they are names."""
    present = present_classes(samples)
    match = _match(samples, classes, ids)
    if unknown := [name for name in present if name not in match.index_of]:
        raise _unknown_classes(samples, unknown, classes, owner)
    reading = dataclasses.replace(samples.reading, label_ids=match.ids)
    if match.how:
        meanings = [f"{name} is {classes[match.index_of[name]]!r}" for name in present]
        reading = reading.with_facts(f"{match.how} ({some(meanings, 3)})")
    lookup = np.array([match.index_of.get(name, -1) for name in samples.classes], np.int32)  # -1: it has no image
    return dataclasses.replace(samples, labels=lookup[samples.labels], classes=classes, numbered=False, reading=reading)


def _doubt_measurements(train: Samples, width: int) -> None:
    """Class indices leave few gaps, and repeat."""
    if isinstance(train.kind, ClassLabels) and train.kind.is_insisted:
        return
    _, counts = np.unique(train.labels, return_counts=True)
    seldom_repeat = len(counts) >= _ENOUGH_TO_JUDGE and np.median(counts) == 1
    header = train.reading.label_header
    if (2 * len(counts) < width and (header or seldom_repeat)) or (header and seldom_repeat):
        column = f" in the column {train.reading.label_header}" if train.reading.label_header else ""
        doubt(
            f"The labels{column} of {train.store.location} look like measurements ({some(present_classes(train))}): as "
            f"indices they make {width:,} classes, of which {len(counts):,} have an image. To predict them, give "
            f"--task regression. Name any column of classes with --label-column. {AS_CLASSES}",
            is_legacy=train.reading.is_legacy,
        )
    elif header and len(counts) >= _ENOUGH_TO_JUDGE:
        log.warning(
            f"The {len(counts):,} numbers in the column {header} of {train.store.location} are read as classes. "
            "If they are measurements, give --task regression. --task classification silences this."
        )


def _doubt_captions(train: Samples) -> None:
    if train.reading.label_header and _ENOUGH_CAPTIONS <= len(train) == len(np.unique(train.labels)):
        doubt(
            f"No label in the column {train.reading.label_header} of {train.store.location} repeats "
            f"({some(present_classes(train), 2)}), as in captions. Name the column of classes with --label-column, "
            "even if it is that one.",
            is_legacy=train.reading.is_legacy,
        )


def _classes_of_numbers(train: Samples, num_classes: int | None) -> list[str]:
    first = train.reading.first_label or 0
    largest = max(present_classes(train), key=int)
    if int(largest) >= MAX_CLASSES:
        raise UsageError(
            f"The label {largest} of {_example(train, largest)} is out of range for a class index. "
            "If the labels are identifiers, give --literal-labels, or list them with --class-map."
        )
    if num_classes is None:
        _doubt_measurements(train, width=int(largest) + 1 - first)
    return numbered_classes(num_classes or int(largest) + 1 - first, first)


def training_classes(train: Samples, class_map: str | None, num_classes: int | None, *, fewest: int = 2) -> ClassMap:
    present = present_classes(train)
    counts_from_flag = train.reading.first_label is not None and all(map(_INTEGER.fullmatch, present))
    if class_map:
        found = read_class_map(class_map, known=set(present), is_legacy=train.reading.is_legacy)
    elif train.numbered or counts_from_flag:
        found = ClassMap(_classes_of_numbers(train, num_classes))
    else:
        _doubt_captions(train)
        found = ClassMap(list(train.classes))
    classes = found.names
    if num_classes is not None and num_classes < len(classes):
        raise UsageError(f"--num-classes is {num_classes}, and the data has {len(classes)} classes. Remove the flag.")
    if len(classes) < fewest:
        remedy = train.reading.hint or "Give the folder that holds the class folders, or a list file."
        raise UsageError(
            f"{train.store.location} has only the class {some(classes)}, and a classifier needs two. {remedy}"
        )
    if num_classes and num_classes > len(classes):
        log.warning(f"--num-classes is {num_classes}, and the data has {len(classes)}: the other outputs stay unused.")
    return ClassMap(classes + [f"(unused {index})" for index in range(len(classes), num_classes or 0)], found.ids)


def _warn_of_empty_classes(empty: list[str], classes: list[str], *, are_places: bool, class_map: str | None) -> None:
    advice = ""
    if are_places and empty[0] == classes[0]:
        advice = " If the labels start at 1, give --first-label 1."
    elif are_places and class_map and empty == classes[-1:]:
        advice = f" If {classes[0]!r} is a heading of {class_map}, remove it: it shifts every name."
    log.warning(f"These classes are empty, with no image in training or validation: {some(empty)}.{advice}")


def matched_splits(
    train: Samples, val: Samples, class_map: str | None, num_classes: int | None
) -> tuple[Samples, Samples]:
    found = training_classes(train.joined(val) if val.reading.is_cut else train, class_map, num_classes)
    classes = found.names
    are_places = train.numbered and train.reading.first_label is None
    owner = "--class-map" if class_map else "the training data"
    train = in_classes(train, classes, owner, found.ids)
    val = in_classes(val, classes, owner, found.ids)
    trained = set(present_classes(train))
    scored = set(present_classes(val))
    if untrained := sorted(scored - trained):
        message = (
            f"These validation classes have no training image: {some(untrained)}, as in {_example(val, untrained[0])}."
        )
        if not (class_map or num_classes or val.reading.is_cut):
            raise UsageError(f"{message} Add training images, remove them, or accept it by giving --num-classes.")
        log.warning(message)
    if unscored := sorted(trained - scored):
        log.warning(f"These classes have no validation image, so the scores say nothing of them: {some(unscored)}.")
    seen = trained | scored
    if empty := [name for name in classes if name not in seen and not name.startswith("(unused ")]:
        _warn_of_empty_classes(empty, classes, are_places=are_places, class_map=class_map)
    return train, val

"""Gives every split, and a model, the same index for the same class."""

import dataclasses
import re
import unicodedata
from pathlib import Path

import numpy as np

from lockstep.console import log
from lockstep.data.samples import Samples
from lockstep.errors import UsageError, some, suggestion
from lockstep.files import open_text

MAX_CLASSES = 1_000_000
_INTEGER = re.compile(r"-?[0-9]+")


def numbered_classes(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def present_classes(samples: Samples) -> list[str]:
    return [samples.classes[code] for code in np.unique(samples.labels)]


def read_class_map(path: str) -> list[str]:
    with open_text(Path(path)) as file:
        names = [unicodedata.normalize("NFC", line.strip()) for line in file if line.strip()]
    if len(names) < 2:
        raise UsageError(f"--class-map {path} names fewer than two classes. Write one class name a line.")
    if len(set(names)) < len(names):
        twice = next(name for place, name in enumerate(names) if name in names[:place])
        raise UsageError(f"--class-map {path} names the class {twice!r} twice. Keep one.")
    return names


def _example(samples: Samples, name: str) -> str:
    """The first image of the class `name`."""
    return samples.name(int(np.argmax(samples.labels == samples.classes.index(name))))


def _relabelled(samples: Samples, index_of: dict[str, int], classes: list[str]) -> Samples:
    lookup = np.array([index_of.get(name, -1) for name in samples.classes], np.int32)  # -1: a class with no image
    return dataclasses.replace(samples, labels=lookup[samples.labels], classes=classes, numbered=False)


def _match_classes(present: list[str], classes: list[str], numbered: bool) -> dict[str, int]:
    """The index in `classes` of each name that has one."""
    by_name = {name: index for index, name in enumerate(classes)}
    by_number = {int(name): index for index, name in enumerate(classes) if _INTEGER.fullmatch(name)}
    all_match_by_name = by_name.keys() >= set(present)
    if all_match_by_name or not all(_INTEGER.fullmatch(name) for name in present):
        return by_name
    if by_number:  # the folder 007 is the label 7
        return {name: by_number[int(name)] for name in present if int(name) in by_number} | by_name
    if numbered:
        return {name: int(name) for name in present if 0 <= int(name) < len(classes)}
    return by_name


def in_classes(samples: Samples, classes: list[str], owner: str) -> Samples:
    """`samples` with labels that index `classes`. Names match by name; numbers are indices unless they are names."""
    present = present_classes(samples)
    index_of = _match_classes(present, classes, numbered=samples.numbered)
    if unknown := [name for name in present if name not in index_of]:
        example = _example(samples, unknown[0])
        if samples.numbered:
            raise UsageError(
                f"The label {unknown[0]} of {example} is out of range for the {len(classes):,} classes of {owner}. "
                f"Mend {samples.store.location}, or give --num-classes or --class-map."
            )
        raise UsageError(
            f"{samples.store.location} has classes that {owner} lacks: {some([repr(name) for name in unknown])}, as in "
            f"{example}.{suggestion(unknown[0], classes)} Rename or remove them, or list every class with --class-map."
        )
    return _relabelled(samples, index_of, classes)


def training_classes(train: Samples, class_map: str | None, num_classes: int | None) -> list[str]:
    if class_map:
        classes = read_class_map(class_map)
    elif train.numbered:
        largest = max(present_classes(train), key=int)
        if int(largest) >= MAX_CLASSES:
            raise UsageError(
                f"The label {largest} of {_example(train, largest)} is out of range for a class index. "
                "If the labels are identifiers, list them with --class-map."
            )
        classes = numbered_classes(num_classes or int(largest) + 1)
    else:
        classes = list(train.classes)
    if num_classes is not None and num_classes < len(classes):
        raise UsageError(f"--num-classes is {num_classes}, and the data has {len(classes)} classes. Remove the flag.")
    if len(classes) < 2:
        raise UsageError(
            f"{train.store.location} has only the class {some(classes)}, and a classifier needs two. "
            "Give the folder that holds the class folders, or a list file."
        )
    if num_classes and num_classes > len(classes):
        log.warning(f"--num-classes is {num_classes}, and the data has {len(classes)}: the other outputs stay unused.")
    return classes + [f"(unused {index})" for index in range(len(classes), num_classes or 0)]


def matched_splits(
    train: Samples, val: Samples, class_map: str | None, num_classes: int | None
) -> tuple[Samples, Samples]:
    classes = training_classes(train, class_map, num_classes)
    owner = "--class-map" if class_map else "the training data"
    train = in_classes(train, classes, owner)
    val = in_classes(val, classes, owner)
    trained = set(present_classes(train))
    scored = set(present_classes(val))
    if untrained := sorted(scored - trained):
        message = (
            f"These validation classes have no training image: {some(untrained)}, as in {_example(val, untrained[0])}."
        )
        if not class_map and not num_classes:
            raise UsageError(f"{message} Add training images, remove them, or accept it by giving --num-classes.")
        log.warning(message)
    if unscored := sorted(trained - scored):
        log.warning(f"These classes have no validation image, so the scores say nothing of them: {some(unscored)}.")
    return train, val

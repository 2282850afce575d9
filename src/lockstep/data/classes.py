"""Gives every split, and a model, the same index for the same class, tag or target."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.data.class_map import ClassMap, read_class_map
from lockstep.data.labels import AS_CLASSES, CLASS_LABELS, ClassLabels, NamedLabels, header_key, may_be_measured
from lockstep.data.numbers import UNNAMED
from lockstep.data.samples import Samples, TagRows, doubt, settle_reading
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some, suggestion

MAX_CLASSES = 1_000_000
_INTEGER = re.compile(r"-?[0-9]+")
_ENOUGH_TO_JUDGE = 20  # distinct labels, to tell measurements by their never repeating
_ENOUGH_CAPTIONS = 8
_PUBLISHED_CLASSES = 1000  # so many, as ImageNet's, have indices that everyone counts from 0
BY_PLACE = "numbers count the classes from"  # in the facts of a reading
TRAINING_DATA = "the training data"


def number_classes(count: int, first: int = 0) -> list[str]:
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


def _collect_numbers(samples: Samples) -> set[int]:
    """Those of the whole source, since a holdout or a subset may lack some."""
    return {int(name) for name in samples.classes if _INTEGER.fullmatch(name)}


def _by_place(samples: Samples, count: int, first: int) -> _Match:
    index_of = {name: int(name) - first for name in present_classes(samples) if 0 <= int(name) - first < count}
    # A model remembers where they count from, unless the labels show it.
    is_plain = first == 0 and 0 in _collect_numbers(samples)
    ids = None if is_plain else tuple(number_classes(count, first))
    return _Match(index_of, f"{BY_PLACE} {first}", ids)


def _doubt_names(samples: Samples, by_name: dict[str, int], classes: list[str], owner: str) -> None:
    """Labels such as 1 and 2 are both names and indices of the classes 1, 2 and 3."""
    differing = [name for name in present_classes(samples) if by_name[name] != int(name)]
    if samples.numbered and differing and all(0 <= number < len(classes) for number in _collect_numbers(samples)):
        name = differing[0]
        # The flag would number the training data's classes anew too.
        remedy = "write the classes' names in their place" if owner == TRAINING_DATA else "give --first-label 0"
        doubt(
            f"The label {name} of {samples.store.location} may be the class named {name}, or the index of the class "
            f"named {classes[int(name)]}. If the labels are names, give --literal-labels. If they are indices, "
            f"{remedy}.",
        )


def _doubt_first_label(samples: Samples, classes: list[str]) -> None:
    """With neither 0 nor the number of classes among them, labels may count from either."""
    numbers = _collect_numbers(samples)
    first = min(numbers)
    is_few_of_many = len(classes) >= _PUBLISHED_CLASSES and len(numbers) < max(numbers)
    if first >= 1 and max(numbers) < len(classes) and not is_few_of_many:
        doubt(
            f"The labels of {samples.store.location} run from {first} to {max(numbers)}, and there are "
            f"{len(classes):,} classes. If {first} is {classes[first]!r}, give --first-label 0. If it is "
            f"{classes[first - 1]!r}, give --first-label 1.",
        )


def _may_be_places(samples: Samples) -> bool:
    return samples.numbered or samples.reading.has_class_folders


def _match_numbers(samples: Samples, classes: list[str], owner: str, ids: Sequence[str] | None) -> _Match:
    present = present_classes(samples)
    numbers = {int(name) for name in present}
    if samples.reading.first_label is not None:
        return _by_place(samples, len(classes), samples.reading.first_label)
    by_name = {name: index for index, name in enumerate(classes)}
    by_number = {int(name): index for index, name in enumerate(classes) if _INTEGER.fullmatch(name)}
    if by_name.keys() >= set(present) or (by_number and not ids):  # the folder 007 is the label 7
        index_of = {name: by_number[int(name)] for name in present if int(name) in by_number} | by_name
        if index_of.keys() >= set(present) and list(ids or ()) != classes:
            _doubt_names(samples, index_of, classes, owner)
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
    _doubt_first_label(samples, classes)
    return _by_place(samples, len(classes), first=0)


def _match(samples: Samples, classes: list[str], owner: str, ids: Sequence[str] | None) -> _Match:
    present = present_classes(samples)
    if present and all(_INTEGER.fullmatch(name) for name in present):
        return _match_numbers(samples, classes, owner, ids)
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
    elif owner == TRAINING_DATA:
        remedy = f"Mend {location}, or give --num-classes if it is a class with no training image."
    else:
        remedy = f"Mend {location}."
    return UsageError(
        f"The label {unknown[0]} of {example} is out of range for the {len(classes):,} classes of {owner}. {remedy}"
    )


def match_classes(samples: Samples, classes: list[str], owner: str, ids: Sequence[str] | None = None) -> Samples:
    """`samples` with labels that index `classes`. Names match by name; numbers are indices unless they are names."""
    present = present_classes(samples)
    match = _match(samples, classes, owner, ids)
    if unknown := [name for name in present if name not in match.index_of]:
        raise _unknown_classes(samples, unknown, classes, owner)
    reading = dataclasses.replace(samples.reading, label_ids=match.ids)
    if match.how:
        meanings = [f"{name} is {classes[match.index_of[name]]!r}" for name in present]
        reading = reading.with_facts(f"{match.how} ({some(meanings, 3)})")
    lookup = np.array([match.index_of.get(name, -1) for name in samples.classes], np.int32)  # -1: it has no image
    return dataclasses.replace(samples, labels=lookup[samples.labels], classes=classes, numbered=False, reading=reading)


def spell_as_source(source: Samples, matched: Samples) -> list[str]:
    """What `source` calls each of the classes that it was matched to, or would call it."""
    if set(source.classes) <= set(matched.classes) or set(matched.classes) <= set(source.classes):
        names = list(matched.classes)
    elif matched.kind.holds == "numbers":
        return list(source.classes if len(source.classes) == len(matched.classes) else matched.classes)
    else:
        names = list(matched.reading.label_ids or number_classes(len(matched.classes)))
    if matched.kind.holds == "class":  # such as the folder 007 for the class 7
        for own, place in set(zip(source.labels[source.places_of(matched)], matched.labels, strict=True)):
            names[place] = source.classes[own]
    return names


def _doubt_measurements(train: Samples, width: int) -> None:
    """Class indices leave few gaps, and repeat."""
    if not isinstance(train.kind, ClassLabels) or train.kind.is_insisted:
        return
    _, counts = np.unique(train.labels, return_counts=True)
    seldom_repeat = len(counts) >= _ENOUGH_TO_JUDGE and np.median(counts) == 1
    has_gaps = 2 * len(counts) < width
    header = train.kind.source.header
    if may_be_measured(header, max(_collect_numbers(train))) or (
        has_gaps and (train.reading.label_header or seldom_repeat)
    ):
        column = f" in the column {header}" if header else ""
        doubt(
            f"The labels{column} of {train.store.location} look like measurements ({some(present_classes(train))}): as "
            f"indices they make {width:,} classes, of which {len(counts):,} have an image. To predict them, give "
            f"--task regression. If another column holds the classes, name it with --label-column. {AS_CLASSES}",
        )


def _doubt_captions(train: Samples) -> None:
    if train.reading.label_header and _ENOUGH_CAPTIONS <= len(train) == len(np.unique(train.labels)):
        doubt(
            f"No label in the column {train.reading.label_header} of {train.store.location} repeats "
            f"({some(present_classes(train), 2)}), as in captions. Name the column of classes with --label-column, "
            "even if it is that one.",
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
    return number_classes(num_classes or int(largest) + 1 - first, first)


def training_classes(train: Samples, class_map: str | None, num_classes: int | None, *, fewest: int = 2) -> ClassMap:
    present = present_classes(train)
    counts_from_flag = train.reading.first_label is not None and all(map(_INTEGER.fullmatch, present))
    if class_map:
        found = read_class_map(class_map, known=set(present))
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
    unused = [f"(unused {index})" for index in range(len(classes), num_classes or 0)]
    return dataclasses.replace(
        found, names=classes + unused, may_have_heading=found.may_have_heading and not num_classes
    )


def _doubt_heading(found: ClassMap, class_map: str | None, train: Samples, val: Samples) -> None:
    """A heading that is taken for a name shifts every other, and leaves the last with no image."""
    names = found.names
    if not found.may_have_heading or train.reading.first_label is not None or not _may_be_places(train):
        return
    numbers = _collect_numbers(train) | _collect_numbers(val)
    if 0 in numbers and max(numbers) == len(names) - 2 and not any(map(_INTEGER.fullmatch, names)):
        doubt(
            f"No label of {train.store.location} is {len(names) - 1}, the place of {names[-1]!r} in {class_map}. If "
            f"{names[0]!r} is a heading, remove it: it shifts every name. If it is the class 0, give --first-label 0.",
        )


Matcher = Callable[[Samples, list[str], str, Sequence[str] | None], Samples]


def match_both(
    train: Samples, val: Samples, found: ClassMap, *, class_map: str | None, match: Matcher
) -> tuple[Samples, Samples]:
    """Both splits in the classes that were `found`. `match` does so for one."""
    owner = "--class-map" if class_map else TRAINING_DATA
    with settle_reading(found.has_indices):
        matched = match(train, found.names, owner, found.ids)
        with settle_reading(train.numbered):  # one run's numbers all count from the same place
            matched_val = match(val, found.names, owner, found.ids)
    _doubt_heading(found, class_map, train, val)
    return matched, matched_val


def match_class_splits(
    train: Samples, val: Samples, class_map: str | None, num_classes: int | None
) -> tuple[Samples, Samples]:
    found = training_classes(train.joined(val) if val.reading.is_cut else train, class_map, num_classes)
    classes = found.names
    are_places = train.numbered and train.reading.first_label is None and not class_map
    train, val = match_both(train, val, found, class_map=class_map, match=match_classes)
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
        advice = " If the labels start at 1, give --first-label 1." if are_places and empty[0] == classes[0] else ""
        log.warning(f"These classes are empty, with no image in training or validation: {some(empty)}.{advice}")
    return train, val


def _one_image_a_tag(samples: Samples, tags: np.ndarray) -> Samples:
    """As class labels, so that tags are matched by the rules for classes, and a message can name an example."""
    rows, own = samples.kind.memberships(samples.labels)
    firsts = np.zeros(len(samples.classes), np.int64)
    firsts[own[::-1]] = rows[::-1]
    return dataclasses.replace(
        samples,
        rows=samples.rows[firsts[tags]],
        labels=tags.astype(np.int32),
        kind=CLASS_LABELS.insist(),
        reading=dataclasses.replace(samples.reading, label_header=""),
    )


def match_tags(samples: Samples, classes: list[str], owner: str, ids: Sequence[str] | None = None) -> Samples:
    """`samples` with a column for each of `classes`."""
    rows, tags = samples.kind.memberships(samples.labels)
    place_of = {name: place for place, name in enumerate(classes)}
    places = np.array([place_of.get(name, -1) for name in samples.classes], np.int64)
    reading = samples.reading
    if len(present := np.unique(tags)):
        matched = match_classes(_one_image_a_tag(samples, present), classes, owner, ids)
        reading = matched.reading
        places[present] = matched.labels
    unknown_rows, unknown_tags = TagRows(samples.labels).unknown_pairs()
    if samples.numbered and len(present):  # one that no image has is shifted as the others are
        numbers = np.array(list(map(int, samples.classes)))
        if not np.ptp(shifts := places[present] - numbers[present]):
            places = numbers + shifts[0]
    has_place = (places[unknown_tags] >= 0) & (places[unknown_tags] < len(classes))
    labels: Any = TagRows.of_pairs(rows, places[tags], (len(samples), len(classes)))
    labels = labels.with_unknown(unknown_rows[has_place], places[unknown_tags][has_place])
    return dataclasses.replace(samples, labels=labels, classes=classes, numbered=False, reading=reading)


def leave_out_new_classes(
    samples: Samples, classes: list[str], ids: Sequence[str] | None
) -> tuple[Samples, dict[str, int]]:
    """Without the classes or tags that a model lacks, and how many images each of those has.

    Nothing is left out if a name may be one of the model's in another spelling, or numbers may have shifted.
    """
    counts = samples.kind.counts(samples.labels, len(samples.classes))
    if counts is None or not counts.any():
        return samples, {}
    is_by_class = samples.kind.holds == "class"
    named = samples if is_by_class else _one_image_a_tag(samples, np.flatnonzero(counts))
    match = _match(named, classes, "the model", ids)
    present = present_classes(named)
    new = [name for name in present if name not in match.index_of]
    if not 0 < len(new) < len(present) or match.how.startswith(BY_PLACE):
        return samples, {}
    met = {match.index_of.get(name) for name in present}
    absent = [name.casefold() for place, name in enumerate(classes) if place not in met]
    if absent and any(_INTEGER.fullmatch(name) or suggestion(name.casefold(), absent) for name in new):
        return samples, {}
    is_new = np.isin(samples.classes, new)
    places = np.flatnonzero(~is_new)
    if is_by_class:
        samples = samples.take(np.flatnonzero(~is_new[samples.labels]))
    labels: Any = (
        np.searchsorted(places, samples.labels).astype(np.int32)
        if is_by_class
        else TagRows(TagRows(samples.labels).table[:, places])
    )
    left_out = {samples.classes[place]: int(counts[place]) for place in np.flatnonzero(is_new)}
    return dataclasses.replace(samples, labels=labels, classes=[samples.classes[place] for place in places]), left_out


def absent_tags(samples: Samples) -> list[str]:
    return [samples.classes[place] for place in np.flatnonzero(~samples.labels.any(axis=0))]


def match_tag_splits(
    train: Samples, val: Samples, class_map: str | None, num_classes: int | None
) -> tuple[Samples, Samples]:
    every_tag = _one_image_a_tag(train, np.arange(len(train.classes)))
    found = training_classes(every_tag, class_map, num_classes, fewest=1)
    hint = val.reading.hint or "To keep a label that no training image has, list every label in a --class-map."
    val = dataclasses.replace(val, reading=dataclasses.replace(val.reading, hint=hint))
    train, val = match_both(train, val, found, class_map=class_map, match=match_tags)
    if empty := np.flatnonzero(TagRows(train.labels).count_unknown(axis=0) == len(train)).tolist():
        raise UsageError(
            f"The label column {some([train.classes[place] for place in empty])} of {train.store.location} is empty in "
            "every training row. Fill it in, or name only the other columns with --label-column."
        )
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


def match_targets(samples: Samples, targets: list[str], owner: str) -> Samples:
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

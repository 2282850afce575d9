"""Labels that stand in the images' paths: in their names, by --label-pattern, or in the folders that a list names."""

import dataclasses
import re
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from lockstep.config.settings import SourceSettings
from lockstep.data import identity
from lockstep.data.labels import CELL_JOINT, CLASS_LABELS, LabelKind, LabelSource
from lockstep.data.samples import Coded, Samples
from lockstep.data.sources.split_names import names_a_split
from lockstep.support.errors import UsageError, some

_PART = re.compile(
    r"(images?|imgs?|jpegimages|data|annotations)[-_ ]?[0-9]*"
    r"|(.*[\W\d_])?(part|shard|batch|chunk|volume|vol|disk|folder|fold|subset|set|patient|study|case)[-_ ]?[0-9]+"
    r"|(.*[\W\d_])?part[-_ ][a-z]",
    re.IGNORECASE,
)
_NAMES_TRIED = 2000
_FIELDS_TRIED = 4
_BEFORE_THE_NUMBER = r"^(.+?)[-_. ]*\(?(?<!\d)\d+\)?\.\w+$"
_LEAST_SHARE_MATCHED = 0.95
_FEWEST_OF_A_CLASS = 3  # images, on average
_MOST_DIGITS = 4  # of a measurement. Longer numbers are ids and times


def is_part(folder: str) -> bool:
    """Whether that name says that it only holds images, or some of them: as images, part_2 or patient17."""
    return _PART.fullmatch(folder) is not None


def _with_labels(samples: Samples, cells: Coded, kind: LabelKind, source: LabelSource, fact: str) -> Samples:
    kind = kind.from_source(source)
    found = kind.interpret(cells.spellings, lambda code: samples.name(cells.first_row(code)))
    reading = dataclasses.replace(samples.reading.with_facts(fact), hint="")
    return dataclasses.replace(
        samples,
        labels=found.labels[cells.codes],
        classes=found.classes,
        numbered=found.numbered,
        kind=kind,
        reading=reading,
    )


def label_by_pattern(samples: Samples, options: SourceSettings, kind: LabelKind) -> Samples:
    """A name that does not match has no label."""
    text = str(options.label_pattern)
    try:
        pattern = re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise UsageError(f"--label-pattern {text} is no regular expression: {error}. Mend it.") from None
    if not pattern.groups or (pattern.groups > 1 and kind.holds == "class"):
        raise UsageError(
            f"--label-pattern {text} has {pattern.groups} groups. Put the label alone in brackets, as in "
            "'^([a-z]+)_', and write any other group as (?:...)."
        )
    paths = samples.store.paths(samples.rows)
    if paths is None:
        raise UsageError(f"The images of {samples.store.location} have no names. Remove --label-pattern.")
    matches = (pattern.search(path if "/" in text else path.rpartition("/")[2]) for path in paths)
    cells = Coded.of(CELL_JOINT.join(match.groups("")) if match else "" for match in matches)
    if not any(cells.spellings):
        hint = f"No name matches --label-pattern {text}. {suggest_pattern(samples, kind)}".rstrip()
        unlabelled = Samples.unlabelled(samples.store, len(samples))
        return dataclasses.replace(
            unlabelled, rows=samples.rows, reading=dataclasses.replace(samples.reading, hint=hint)
        )
    name_of = {number: name for name, number in pattern.groupindex.items()}
    headers = tuple(name_of.get(number + 1, "") for number in range(pattern.groups))
    source = LabelSource(options=options, headers=headers if kind.holds == "numbers" else ())
    labelled = _with_labels(samples, cells, kind, source, f"labels in the file names, by {text}")
    if "" in cells.spellings:  # for tags, an empty cell would say that the image has none
        return labelled.without(cells.codes == cells.spellings.index(""), "images whose names do not match", warns=True)
    return labelled


def _try_patterns(names: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each that nearly all names match, with the distinct labels that it gives, if they are several."""
    fields = [f"^{'[^_.-]+[_.-]' * place}([^_.-]+)[_.-].*\\." for place in range(_FIELDS_TRIED)]
    for pattern in (_BEFORE_THE_NUMBER, *fields):
        labels = [match[1] for name in names if (match := re.search(pattern, name))]
        if len(labels) >= _LEAST_SHARE_MATCHED * len(names) and len(set(labels)) > 1:
            yield pattern, sorted(set(labels))


def suggest_pattern(samples: Samples, kind: LabelKind) -> str:
    """Empty unless the names show labels."""
    paths = samples.store.paths(samples.rows[samples.spread(_NAMES_TRIED)]) or ()
    names = list(dict.fromkeys(path.rpartition("/")[2] for path in paths))
    found = list(_try_patterns(names))
    classes = [pair for pair in found if len(pair[1]) * _FEWEST_OF_A_CLASS <= len(names) and kind.holds != "numbers"]
    numbers = [pair for pair in found if all(label.isdecimal() and len(label) <= _MOST_DIGITS for label in pair[1])]
    sentences = [
        f"For the classes {some(labels, 3)} in the file names, give --label-pattern {shlex.quote(pattern)}."
        for pattern, labels in classes[:1]
    ]
    if kind.holds == "numbers" or not classes or classes[0][1][0].isdecimal():
        sentences += [
            f"For the numbers {some(labels, 3)} in the file names, give --task regression --label-pattern "
            f"{shlex.quote(pattern)}."
            for pattern, labels in numbers[:1]
        ]
    return " ".join(sentences)


def find_class_folders(samples: Samples, options: SourceSettings, known: Sequence[str] = ()) -> Coded | None:
    """Each image's: at --class-depth, or at the first level whose names differ, and are neither splits nor parts."""
    folders = Coded.of(path.rpartition("/")[0] for path in samples.store.paths(samples.rows) or ())
    levels = [folder.split("/") for folder in identity.plain_paths(folders.spellings, samples.store.root)]

    def read_names(depths: Sequence[int]) -> Coded:
        names = Coded.of("/".join("".join(own[depth - 1 : depth]) for depth in depths) for own in levels)
        return Coded(names.spellings, names.codes[folders.codes])

    if options.class_depth:
        return read_names(options.class_depth)
    for depth in range(1, max(map(len, levels), default=0) + 1):
        names = read_names([depth])
        are_classes = not all(is_part(name) or names_a_split(name) or not name for name in names.spellings)
        if are_classes and (len(names.spellings) > 1 or names.spellings[0] in known):
            return names
    return None


def label_by_folders(samples: Samples, options: SourceSettings, kind: LabelKind) -> Samples:
    """For a table with no column of labels. It stays unlabelled if its paths have no class folders."""
    if samples.classes or options.label_column is not None or options.label_pattern:
        return samples
    names = find_class_folders(samples, options, kind.known)
    if names is None:
        hint = samples.reading.hint or suggest_pattern(samples, kind)
        return dataclasses.replace(samples, reading=dataclasses.replace(samples.reading, hint=hint))
    as_written = LabelSource(options=dataclasses.replace(options, literal_labels=True))
    labelled = _with_labels(samples, names, CLASS_LABELS, as_written, "labels from the folders in its paths")
    reading = dataclasses.replace(labelled.reading, has_class_folders=True)
    return dataclasses.replace(labelled, kind=CLASS_LABELS, reading=reading)


def repeats_folders(column: np.ndarray, folders: Coded) -> bool:
    """Whether these codes, one an image, say the same as its class folder."""
    pairs = np.unique(np.column_stack([folders.codes, column]), axis=0)
    return len(pairs) == len(folders.spellings) == len(np.unique(column))

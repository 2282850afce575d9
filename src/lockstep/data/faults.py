"""Faults of a labelled set that leave its score with no meaning."""

import os

import numpy as np

from lockstep.data import identity
from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.intensity import SIXTEEN_BITS
from lockstep.data.labels import ClassLabels
from lockstep.data.reading import doubt
from lockstep.data.samples import FileStore, Samples
from lockstep.data.subsets import members_by_stratum
from lockstep.errors import UsageError, some
from lockstep.machine import parallel_map, usable_cores

_QUICKEST_REDUCTION = 8


def _file_of(samples: Samples, index: int) -> str | None:
    """None for an embedded image, whose name other images may have too."""
    paths = samples.store.paths(samples.rows[[index]])
    assert paths is not None
    file = os.path.join(samples.store.root, next(paths))
    return file if isinstance(samples.store, FileStore) or os.path.isfile(file) else None


def _doubt_two_labels(samples: Samples, is_legacy: bool) -> None:
    paths = identity.path_hashes(samples) if isinstance(samples.kind, ClassLabels) else None
    if paths is None:
        return
    repeats = identity.repeated(paths)
    repeats = repeats[np.argsort(paths[repeats], kind="stable")]
    is_same_path = np.diff(paths[repeats]) == 0
    conflicts = np.flatnonzero(is_same_path & (np.diff(samples.labels[repeats]) != 0))
    if not len(conflicts):
        return
    pair = repeats[conflicts[0] : conflicts[0] + 2]
    if file := _file_of(samples, pair[0]):
        first, second = (samples.classes[label] for label in samples.labels[pair])
        count = len(np.unique(paths[repeats[conflicts]]))
        doubt(
            f"{samples.store.location} gives two labels to {count:,} of its images, such as {first!r} and {second!r} "
            f"to {file}. A classifier learns one class an image: keep one label for each, or name a column that has "
            "one with --label-column. For several labels an image, give --task multilabel.",
            is_legacy=is_legacy,
        )


def doubt_two_labels(first: Samples, second: Samples | None = None, *, is_legacy: bool) -> None:
    """Stops at a path that has two labels in either split, or across the two if they are of one table."""
    parts = [first]
    if second is not None and second.store is first.store and second.classes == first.classes:
        parts = [first.joined(second)]
    elif second is not None:
        parts.append(second)
    for samples in parts:
        _doubt_two_labels(samples, is_legacy)


def reason_unreadable(samples: Samples, index: int) -> str | None:
    try:
        picture = read_picture(samples.read, index, intensity=SIXTEEN_BITS)  # some deep files need a range, any range
        picture.pixels(picture.largest_reduction(_QUICKEST_REDUCTION))
    except Unreadable as fault:
        return str(fault)
    return None


def require_readable_classes(train: Samples, max_unreadable: float) -> None:
    """Costs one image a class, unless some are unreadable."""
    if max_unreadable >= 1 or not isinstance(train.kind, ClassLabels):
        return

    def first_if_all_fail(members: np.ndarray) -> int | None:
        return int(members[0]) if all(reason_unreadable(train, index) for index in members) else None

    threads = usable_cores() if train.store.can_be_cached else 1  # a caller's Dataset is read one item at a time
    found = parallel_map(first_if_all_fail, members_by_stratum(train), threads, chunk=8)
    if examples := [index for index in found if index is not None]:
        names = [train.classes[train.labels[index]] for index in examples]
        reason = str(reason_unreadable(train, examples[0])).rstrip(".")
        raise UsageError(
            f"No training image of these classes can be read, so they cannot be learned: {some(names)}. One is "
            f"{train.name(examples[0])}: {reason}. Mend or remove them, or accept it with --max-unreadable 1."
        )

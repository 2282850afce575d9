"""Finds what leaves a score with no meaning: images that a model has trained on, and faults of the labels."""

import base64
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lockstep.data import identity
from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.holdout import members_by_stratum
from lockstep.data.intensity import ANY_FILE
from lockstep.data.labels import ClassLabels
from lockstep.data.samples import FileStore, Samples, doubt
from lockstep.support.errors import UsageError, some
from lockstep.support.machine import parallel_map, usable_cores

_QUICKEST_REDUCTION = 8

MOST_SKETCHED = 16_384
_HASH_BYTES = 6  # with 50,000 scored images, a chance match then comes once in 300,000 evaluations
_MOST_DECODED = 64
_ROWS_COMPARED = 8


def _file_of(samples: Samples, index: int) -> str | None:
    """None for an embedded image, whose name other images may have too."""
    paths = samples.store.paths(samples.rows[[index]])
    assert paths is not None
    file = os.path.join(samples.store.root, next(paths))
    return file if isinstance(samples.store, FileStore) or os.path.isfile(file) else None


def _doubt_two_labels(samples: Samples) -> None:
    paths = identity.path_hashes(samples) if isinstance(samples.kind, ClassLabels) else None
    if paths is None:
        return
    repeats = identity.find_repeats(paths)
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
        )


def doubt_two_labels(first: Samples, second: Samples | None = None) -> None:
    """Stops at a path that has two labels in either split, or across the two if they are of one table."""
    parts = [first]
    if second is not None and second.store is first.store and second.classes == first.classes:
        parts = [first.joined(second)]
    elif second is not None:
        parts.append(second)
    for samples in parts:
        _doubt_two_labels(samples)


def reason_unreadable(samples: Samples, index: int) -> str | None:
    try:
        picture = read_picture(samples.read, index, intensity=ANY_FILE)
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


def short_hashes(samples: Samples) -> np.ndarray:
    """Of the images' bytes, as model folders store them."""
    return identity.content_hashes(samples) & np.uint64(256**_HASH_BYTES - 1)


def encode_hashes(hashes: np.ndarray) -> str:
    """Sorted, so that the order of the rows leaves no trace."""
    columns = np.sort(hashes).astype("<u8").view(np.uint8).reshape(-1, 8)
    return base64.b64encode(columns[:, :_HASH_BYTES].tobytes()).decode()


def decode_hashes(text: str) -> np.ndarray:
    columns = np.frombuffer(base64.b64decode(text, validate=True), np.uint8).reshape(-1, _HASH_BYTES)
    return np.pad(columns, ((0, 0), (0, 8 - _HASH_BYTES))).view("<u8")[:, 0]


@dataclass(frozen=True)
class Overlap:
    """For each scored sample, the number of trained images that it stands for."""

    certain: np.ndarray
    estimates: tuple[np.ndarray, ...] = ()  # one for each set of which only a sample is known

    def __or__(self, other: "Overlap") -> "Overlap":
        return Overlap(self.certain | other.certain, self.estimates + other.estimates)

    def count(self, indices: np.ndarray) -> int:
        most = max(float(weights[indices].sum()) for weights in (self.certain, *self.estimates))
        return min(round(most), len(indices))

    def described(self, samples: Samples) -> str | None:
        """As "3 of the 20 images of X (such as Y)", or None if there are none. Copies of a broken file do not count."""
        found = np.flatnonzero(np.any([self.certain, *self.estimates], axis=0))
        broken = [index for index in found[:_MOST_DECODED] if reason_unreadable(samples, index)]
        found = np.setdiff1d(found, broken)
        if not len(found):
            return None
        count = self.count(np.delete(np.arange(len(samples)), broken))
        about = "" if count == self.certain[found].sum() else "About "
        return (
            f"{about}{count:,} of the {len(samples):,} images of {samples.store.location} "
            f"(such as {samples.name(found[0])})"
        )


@dataclass(frozen=True)
class Sketch:
    """Enough of a set of images to know them again: a hash of each, or of an even sample if they are many."""

    images: int
    hashes: str
    had_labels: bool = True

    @classmethod
    def of(cls, samples: Samples, had_labels: bool = True) -> Self:
        count = max(min(MOST_SKETCHED, identity.affordable_count(samples)), 1)
        return cls(len(samples), encode_hashes(short_hashes(samples.take(samples.spread(count)))), had_labels)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        if not len(decode_hashes(stored["hashes"])):
            raise ValueError("a set of trained images is empty")
        return cls(int(stored["images"]), stored["hashes"], bool(stored.get("had_labels", True)))

    @property
    def is_whole(self) -> bool:
        return len(decode_hashes(self.hashes)) == self.images

    def overlap(self, scored: Samples) -> Overlap:
        known = decode_hashes(self.hashes)
        hits = identity.is_among(short_hashes(scored), known)
        return Overlap(hits, () if self.is_whole else (hits * (self.images / len(known)),))


def find_overlap(sketches: Sequence[Sketch], scored: Samples) -> Overlap:
    found = Overlap(np.zeros(len(scored), bool))
    for sketch in sketches:
        found |= sketch.overlap(scored)
    return found


def _same_rows(train: Samples, val: Samples) -> np.ndarray:
    """For a table of embedded images that was opened twice."""
    first, second = (os.path.realpath(samples.store.location) for samples in (train, val))
    is_shared = identity.is_among(val.rows + 1, train.rows + 1)
    if train.store is val.store:
        return is_shared
    # Two selections from one table have its location too, and each numbers its own rows.
    tried = val.take(np.flatnonzero(is_shared)[:_ROWS_COMPARED])
    in_train = dataclasses.replace(tried, store=train.store)
    return is_shared & (first == second and np.array_equal(short_hashes(tried), short_hashes(in_train)))


@dataclass(frozen=True)
class _Suspects:
    """The images of each side that may be copies of one on the other."""

    train: Samples
    val: Samples
    val_indices: np.ndarray

    def with_equal(self, train_keys: np.ndarray, val_keys: np.ndarray) -> "_Suspects":
        in_val = np.flatnonzero(identity.is_among(val_keys, train_keys))
        in_train = identity.is_among(train_keys, val_keys[in_val])
        return _Suspects(self.train.take(in_train), self.val.take(in_val), self.val_indices[in_val])

    def with_equal_names(self) -> "_Suspects":
        keys = []
        for samples in (self.train, self.val):
            names = identity.name_hashes(samples)
            if names is None:
                return self
            keys.append(names)
        return self.with_equal(*keys)

    @property
    def are_cheap_to_read(self) -> bool:
        return identity.is_cheap_to_read(self.train) and identity.is_cheap_to_read(self.val)

    def copies(self) -> np.ndarray:
        is_copy = identity.is_among(identity.content_hashes(self.val), identity.content_hashes(self.train))
        return self.val_indices[is_copy]


def find_shared_images(train: Samples, val: Samples, sketch: Sketch) -> Overlap:
    """The same files or rows in a set of any size, and copies as far as they are cheap to find."""
    suspects = _Suspects(train, val, np.arange(len(val)))
    if isinstance(train.store, FileStore) and isinstance(val.store, FileStore):
        is_shared = identity.is_among(identity.file_ids(val), identity.file_ids(train))
        suspects = suspects.with_equal(identity.file_sizes(train), np.where(is_shared, 0, identity.file_sizes(val)))
    else:
        is_shared = _same_rows(train, val)
    is_thorough = suspects.are_cheap_to_read
    if not is_thorough:
        suspects = suspects.with_equal_names()
    if is_thorough or suspects.are_cheap_to_read:
        is_shared[suspects.copies()] = True
    if is_thorough or is_shared.any() or not identity.is_cheap_to_read(val):
        return Overlap(is_shared)
    return sketch.overlap(val)

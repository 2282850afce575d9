"""Seeded, stratified parts of a data set."""

import base64
import dataclasses
import os
import typing
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import xxhash

from lockstep.data import identity
from lockstep.data.draws import Stream, bits, permutation
from lockstep.data.folds import deal_folds, deal_named_groups, given_folds, group_hashes, held_count
from lockstep.data.reading import LeftOut, settled_reading
from lockstep.data.samples import FileStore, Samples
from lockstep.errors import UsageError, some

Method = Literal["groups", "hash", "shuffle"]
_PART_TYPE = np.dtype("<i4")


def members_by_stratum(samples: Samples) -> Iterator[np.ndarray]:
    """The indices of each class, or other stratum, that has any."""
    strata = samples.kind.strata(samples.labels)
    groups = np.split(np.argsort(strata, kind="stable"), np.cumsum(np.bincount(strata))[:-1])
    return filter(len, groups)


def _places_in_class(samples: Samples, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's place in a shuffle of its class, or other stratum, and the size of that class."""
    strata = samples.kind.strata(samples.labels)
    shuffled = permutation(len(samples), seed, epoch=0, stream=Stream.SUBSET)
    by_class = shuffled[np.argsort(strata[shuffled], kind="stable")]
    counts = np.bincount(strata)
    class_starts = np.cumsum(counts) - counts  # in `by_class`
    places = np.empty(len(samples), np.int64)
    places[by_class] = np.arange(len(samples)) - np.repeat(class_starts, counts)
    return places, counts[strata]


def _distinguished(samples: Samples, names: np.ndarray) -> np.ndarray:
    """A hash that only the repeats of an image share with it, within its class."""
    alike = identity.repeated(names + samples.kind.strata(samples.labels).astype(np.uint64))
    if not len(alike):
        return names
    namesakes = samples.take(alike)
    # Embedded images may all have one name, such as image.jpg, so their paths settle nothing.
    paths = identity.path_hashes(namesakes) if isinstance(samples.store, FileStore) else None
    images = names.copy()
    images[alike] = identity.contents_or_rows(namesakes) if paths is None else paths
    return images


def _ranks(hashes: np.ndarray, seed: int) -> np.ndarray:
    return bits(seed, 0, Stream.SUBSET, positions=hashes)[:, 0]


def _order_of_namesakes(tied: Samples, images: np.ndarray, seed: int) -> np.ndarray:
    """Files go by their paths from the folder that they share, which are the same from any root."""
    if isinstance(tied.store, FileStore):
        paths = identity.plain_paths(list(tied.store.paths(tied.rows)), tied.store.root)
        paths = [path.lstrip("/") for path in paths]
        start = len(os.path.commonpath(paths))
        images = identity.text_hashes([path[start:].lstrip("/") for path in paths])
    return np.argsort(_ranks(images, seed), kind="stable")


def _source(samples: Samples, names: np.ndarray) -> str:
    """Never the fingerprint, at which the first release would cut by its shuffle and score trained images."""
    hashes = names + group_hashes(samples) if samples.groups else names
    return xxhash.xxh3_128_hexdigest(np.sort(hashes).data)


def _require_fold(fold: int, dealt: np.ndarray) -> None:
    if fold not in dealt:
        raise UsageError(f"--fold {fold} is not in --fold-column, which has {some(np.unique(dealt).tolist(), 12)}.")


def pack_parts(samples: Samples, parts: np.ndarray) -> str:
    """A number for each sample, in an order that no layout changes. It tells nothing of any image."""
    ordered = parts[np.argsort(identity.image_keys(samples), kind="stable")]
    steps = np.diff(ordered, prepend=0)  # counting upwards then takes next to no room
    return base64.b64encode(zlib.compress(steps.astype(_PART_TYPE).tobytes())).decode()


def unpack_parts(samples: Samples, packed: str) -> np.ndarray:
    size = len(samples) * _PART_TYPE.itemsize
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(packed, validate=True), size + 1)
    except (ValueError, zlib.error):
        content = b""
    if len(content) != size:
        raise UsageError("The stored parts of the holdout are damaged. Restore the run's config.yaml and config.json.")
    parts = np.empty(len(samples), np.int64)
    parts[np.argsort(identity.image_keys(samples), kind="stable")] = np.frombuffer(content, _PART_TYPE).cumsum()
    return parts


def set_digest(samples: Samples, *more: object) -> str:
    """Of the images, in any layout and order."""
    return xxhash.xxh3_128_hexdigest(np.sort(identity.image_keys(samples)).tobytes() + ascii(more).encode())


@dataclass(frozen=True)
class Holdout:
    """Which of the training images were set aside for validation. Model folders store it.

    The methods "hash" and "shuffle" stored only how to cut, so their cuts must never change.
    """

    source: str  # stands for the images before the cut
    fraction: float
    seed: int
    method: Method
    fold: int | None = None  # if it is one; `fraction` is then the share that it came to
    folds: int | None = None  # their number, unless a column gave them
    parts: str | None = None  # packed: each image's fold, or 1 if it is held out

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], where: object = "The model folder") -> Self:
        method = stored.get("method", "shuffle")  # the first release stored none
        if method not in typing.get_args(Method):
            raise UsageError(f"{where} has a holdout of the unknown method {method!r}. Upgrade Lockstep.")
        folding = {name: int(stored[name]) for name in ("fold", "folds") if name in stored}
        parts = str(stored["parts"]) if method == "groups" else None
        fraction = float(stored["fraction"])
        return cls(stored["source"], fraction, int(stored["seed"]), method=method, parts=parts, **folding)

    @classmethod
    def of_parts(
        cls, samples: Samples, parts: np.ndarray, *, fraction: float, seed: int, fold: int | None, folds: int | None
    ) -> tuple[Self, Samples, Samples]:
        """As `cut`. A fold's `fraction` is the share that it comes to."""
        in_val = parts == (1 if fold is None else fold)
        if fold is not None:
            _require_fold(fold, parts)
            fraction = float(in_val.mean())
        packed = pack_parts(samples, parts)
        holdout = cls(set_digest(samples, packed), fraction, seed, "groups", fold=fold, folds=folds, parts=packed)
        return holdout, *holdout._divided(samples, in_val)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def flags(self) -> str:
        if self.fold is None:
            method = "" if self.method == "groups" else f" --holdout {self.method}"
            return f"--val-fraction {self.fraction:g}{method} --holdout-seed {self.seed}"
        if self.folds is None:
            return f"--fold {self.fold} of --fold-column"
        return f"--folds {self.folds} --fold {self.fold} --holdout-seed {self.seed}"

    @classmethod
    def cut_fold(cls, samples: Samples, *, fold: int, folds: int | None, seed: int) -> tuple[Self, Samples, Samples]:
        """As `cut`. With no number of `folds`, they are those of the samples' column."""
        names = identity.names_or_contents(samples)
        dealt = deal_folds(samples, folds, names=names, seed=seed) if folds else given_folds(samples)
        in_val = dealt == fold
        _require_fold(fold, dealt)
        # It covers every image's fold, so that the runs of one cross-validation are known by it.
        source = _source(samples, names * (2 * dealt + 1).astype(np.uint64))
        holdout = cls(source, float(in_val.mean()), seed, method="hash", fold=fold, folds=folds)
        return holdout, *holdout._divided(samples, in_val)

    @classmethod
    def cut(cls, samples: Samples, *, fraction: float, seed: int, method: Method) -> tuple[Self, Samples, Samples]:
        """The holdout, the images to train on, and those held out. For the methods that know no related images."""
        if samples.groups:
            holdout = cls(_source(samples, identity.names_or_contents(samples)), fraction, seed, method="hash")
            in_val = deal_named_groups(samples, np.array([1 - fraction, fraction]), seed) == 1
        elif method == "shuffle":
            holdout = cls(samples.fingerprint, fraction, seed, method=method)
            places, sizes = _places_in_class(samples, seed)
            in_val = places < held_count(sizes, fraction)
        else:
            names = identity.names_or_contents(samples)
            holdout = cls(_source(samples, names), fraction, seed, method=method)
            in_val = holdout._lowest_in_class(samples, names, images=_distinguished(samples, names))
            if not in_val.any():  # each class may be one image many times, which is marked as overlap
                in_val = holdout._lowest_in_class(samples, names, images=samples.rows)
        return holdout, *holdout._divided(samples, in_val)

    @settled_reading()
    def cut_again(self, samples: Samples) -> tuple[Samples, Samples] | None:
        """The images trained on and those held out, or None if `samples` is another set."""
        if self.parts is not None:
            if set_digest(samples, self.parts) != self.source:
                return None
            return self._divided(samples, unpack_parts(samples, self.parts) == (1 if self.fold is None else self.fold))
        if self.fold is not None and not (self.folds or samples.folds):
            return None
        try:
            if self.fold is None:
                holdout, train, val = self.cut(samples, fraction=self.fraction, seed=self.seed, method=self.method)
            else:
                holdout, train, val = self.cut_fold(samples, fold=self.fold, folds=self.folds, seed=self.seed)
        except UsageError:  # such as too few groups
            return None
        return (train, val) if holdout == self else None

    def _lowest_in_class(self, samples: Samples, names: np.ndarray, images: np.ndarray) -> np.ndarray:
        in_val = np.zeros(len(samples), bool)
        for members in members_by_stratum(samples):
            _, firsts, image_of_member = np.unique(images[members], return_index=True, return_inverse=True)
            distinct = members[firsts]
            wanted = int(held_count(len(distinct), self.fraction))
            ranks = _ranks(names[distinct], self.seed)
            first_kept = np.partition(ranks, wanted)[wanted]
            is_held = ranks < first_kept
            if lacking := wanted - int(is_held.sum()):
                tied = np.flatnonzero(ranks == first_kept)
                order = _order_of_namesakes(samples.take(distinct[tied]), images[distinct[tied]], self.seed)
                is_held[tied[order[:lacking]]] = True
            in_val[members] = is_held[image_of_member]
        return in_val

    def _divided(self, samples: Samples, in_val: np.ndarray) -> tuple[Samples, Samples]:
        train = samples.take(np.flatnonzero(~in_val))
        val = samples.take(np.flatnonzero(in_val))
        train.reading = samples.reading.leaving_out(LeftOut(len(val), "images that are held out for validation"))
        what = "a holdout" if self.fold is None else "a fold"
        if samples.groups and (self.fold is None or self.folds):
            what += " of whole groups"
        elif self.fold is None and samples.kind.holds == "class":
            what += " of each class"
        is_cut = self.fold is not None or (samples.groups is not None and self.parts is None)
        val.reading = dataclasses.replace(samples.reading.with_facts(f"{what} ({self.flags})"), is_cut=is_cut)
        return train, val


def capped(samples: Samples, most: int | None, seed: int) -> Samples:
    """Keeps the classes' shares, and one image of each where there is room."""
    if most is None or len(samples) <= most:
        return samples
    places, sizes = _places_in_class(samples, seed)
    # The first of every class has the key 0, and the rest follow at a pace that is the class's share.
    kept = np.argsort(places / sizes, kind="stable")[:most]
    reading = samples.reading.leaving_out(LeftOut(len(samples) - most, f"images beyond --max-samples {most}"))
    return dataclasses.replace(samples.take(np.sort(kept)), reading=reading)

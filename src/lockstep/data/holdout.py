"""Deals images into folds, a holdout or a subset, so that each part has its share of every label.

Stored runs depend on these cuts. scikit-learn's would change with its version and with the order of the rows.
"""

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

from lockstep.config.settings import SourceSettings
from lockstep.data import identity
from lockstep.data.draws import Stream, bits, permutation
from lockstep.data.ids import NO_GROUPS, find_ids
from lockstep.data.labels import is_missing, natural_order, whole_number
from lockstep.data.samples import Coded, FileStore, LeftOut, Samples, doubt, settle_reading
from lockstep.support.errors import UsageError, some

_MOST_FOLDS = 1000
_ROUNDS = 2

Method = Literal["groups", "hash", "shuffle"]
_PART_TYPE = np.dtype("<i4")


def _fold_ranks(hashes: np.ndarray, seed: int) -> np.ndarray:
    return bits(seed, 0, Stream.FOLD, positions=hashes)[:, 0]


def _cells(samples: Samples, column: Coded, what: str) -> tuple[list[str], np.ndarray]:
    """The column's distinct cells among `samples`, and each sample's place in those."""
    codes, places = np.unique(column.codes[samples.rows], return_inverse=True)
    cells = [column.spellings[code] for code in codes]
    if "" in cells:
        row = int(samples.rows[np.argmax(places == cells.index(""))])
        raise UsageError(f"{samples.store.where(row)} has no {what}. Fill it in, or remove the row.")
    # A spreadsheet or pandas may write 7 as 7.0.
    numbers = [whole_number(cell) if "." in cell else None for cell in cells]
    plain = Coded.of(cell if number is None else str(number) for cell, number in zip(cells, numbers, strict=True))
    return plain.spellings, plain.codes[places]


def groups_of(samples: Samples) -> tuple[list[str], np.ndarray]:
    """The groups' names, and each sample's place in those."""
    assert samples.groups
    return _cells(samples, samples.groups, "group")


def group_hashes(samples: Samples) -> np.ndarray:
    names, places = groups_of(samples)
    return identity.text_hashes(names)[places]


def _doubt_strays(samples: Samples, cells: list[str], places: np.ndarray) -> None:
    """A mark for a missing value, or a word among numbers, would become a fold."""
    are_numbered = 2 * sum(whole_number(cell) is not None for cell in cells) > len(cells)
    for place, cell in enumerate(cells):
        if is_missing(cell) or (are_numbered and whole_number(cell) is None):
            row = int(samples.rows[np.argmax(places == place)])
            doubt(f"{samples.store.where(row)} has no fold, but {cell[:40]!r}. Fill it in, or remove the row.")


def read_fold_column(samples: Samples) -> np.ndarray:
    """Each sample's fold by --fold-column: its number if all are numbers, or else its place among the names."""
    assert samples.folds
    cells, places = _cells(samples, samples.folds, "fold")
    _doubt_strays(samples, cells, places)
    if not 2 <= len(cells) <= _MOST_FOLDS:
        raise UsageError(
            f"--fold-column must give 2 to {_MOST_FOLDS:,} folds, and in {samples.store.location} it has "
            f"{len(cells):,}: {some(cells)}. Name another column. For ids such as patients', give --group-column and "
            "--folds."
        )
    numbers = [whole_number(cell) for cell in cells]
    if None in numbers:
        ordered = sorted(cells, key=natural_order)
        return np.array([ordered.index(cell) for cell in cells])[places]
    folds = np.array(numbers)[places]
    if folds.min() < 0:
        row = int(samples.rows[folds.argmin()])
        raise UsageError(f"{samples.store.where(row)} has the fold {folds.min()}. Give it one from 0, or remove it.")
    return folds


def ids_in_several(splits: Mapping[str, Samples], dealt: Samples, options: SourceSettings) -> list[dict[str, Any]]:
    """Each id that is in several of `splits`, or in several of the folds that a column gives `dealt`."""
    partitions = [{name: samples for name, samples in splits.items() if len(samples)}]
    if dealt.folds:
        folds = read_fold_column(dealt)
        partitions.append({f"fold {fold}": dealt.take(np.flatnonzero(folds == fold)) for fold in np.unique(folds)})
    found: list[dict[str, Any]] = []
    for parts in partitions:
        owners = np.repeat(list(parts), [len(samples) for samples in parts.values()])
        for ids in find_ids(list(parts.values()), options):
            plain = ids.plain
            parts_of: dict[int, dict[str, None]] = {}
            for code, owner in zip(plain.codes.tolist(), owners.tolist(), strict=True):
                parts_of.setdefault(code, {})[owner] = None
            written = dict(zip(plain.codes.tolist(), ids.cells.codes.tolist(), strict=True))
            shared = [
                {"group": ids.cells.spellings[written[code]], "splits": list(own)}
                for code, own in parts_of.items()
                if len(own) > 1 and plain.spellings[code]
            ]
            found += sorted(shared, key=lambda row: natural_order(str(row["group"])))
    return found


def deal_named_groups(samples: Samples, shares: np.ndarray, seed: int) -> np.ndarray:
    """By the cells of --group-column alone, as they are written."""
    names, groups = groups_of(samples)
    if len(names) < len(shares):
        raise UsageError(
            f"{samples.store.location} cannot be cut into {len(shares)} parts, since --group-column has only "
            f"{some(names)}. Name a column with more groups" + (", or lower --folds." if len(shares) > 2 else ".")
        )
    return deal_groups(samples, groups, _fold_ranks(identity.text_hashes(names), seed), shares)


def deal_groups(samples: Samples, groups: np.ndarray, ranks: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Each sample's part. Group by group, the part is chosen that then strays least from its share of each label."""
    rows, labels = samples.kind.memberships(samples.labels)
    width = int(labels.max(initial=0)) + 2  # the last column counts every image
    keys = np.concatenate([groups[rows].astype(np.int64) * width + labels, (groups.astype(np.int64) + 1) * width - 1])
    keys, counts = np.unique(keys, return_counts=True)
    owners, columns = np.divmod(keys, width)
    starts = np.searchsorted(owners, np.arange(len(ranks) + 1))
    wanted = shares[:, None] * np.bincount(columns, weights=counts)
    sizes = np.bincount(groups)
    # Equal parts come out most even if the groups that weigh most go first. A holdout would then get only light ones.
    weights = np.bincount(owners, weights=counts**2 / wanted[0, columns])
    order = np.lexsort((ranks, -weights)) if np.ptp(shares) == 0 else np.argsort(ranks, kind="stable")

    filled = np.zeros_like(wanted)
    parts = np.full(len(ranks), -1)
    for group in np.tile(order, _ROUNDS):
        own = slice(starts[group], starts[group + 1])
        if parts[group] >= 0:  # it chooses again, now that it can see all the others
            filled[parts[group], columns[own]] -= counts[own]
        # How much the sum of filled ** 2 / wanted would grow. It is least where every part has its share.
        growth = (2 * filled[:, columns[own]] + counts[own]) * counts[own] / wanted[:, columns[own]]
        parts[group] = growth.sum(axis=1).argmin()
        filled[parts[group], columns[own]] += counts[own]
    for part in np.flatnonzero(filled[:, -1] == 0):  # a holdout that is smaller than any group
        parts[np.lexsort((ranks, sizes))[0]] = part
    return parts[groups]


def deal_folds(samples: Samples, count: int, *, names: np.ndarray, seed: int) -> np.ndarray:
    """Each sample's fold. `names` has a hash for each. Rows that repeat a path stay together."""
    if samples.groups:
        return deal_named_groups(samples, np.full(count, 1 / count), seed)
    paths = identity.path_hashes(samples) if isinstance(samples.store, FileStore) else None
    images, firsts, image_of_row = np.unique(
        samples.rows if paths is None else paths, return_index=True, return_inverse=True
    )
    if len(images) < count:
        raise UsageError(f"{samples.store.location} has {len(images)} images, too few for --folds {count}. Lower it.")
    strata = samples.kind.fine_strata(samples.labels)[firsts]
    folds = np.empty(len(images), np.int64)
    folds[np.lexsort((_fold_ranks(names[firsts], seed), strata))] = np.arange(len(images)) % count
    return folds[image_of_row]


def _group_ranks(groups: np.ndarray, names: np.ndarray, keys: np.ndarray, seed: int, stream: Stream) -> np.ndarray:
    """Each group's place in a seeded order. One member stands for it, so its size has no say."""
    by_name = np.lexsort((keys, names))
    _, firsts = np.unique(groups[by_name], return_index=True)
    of_names, of_keys = (bits(seed, 0, stream, positions=each[by_name[firsts]])[:, 0] for each in (names, keys))
    return np.argsort(np.lexsort((of_keys, of_names)))


def deal_related_folds(samples: Samples, count: int, *, groups: np.ndarray, seed: int) -> np.ndarray:
    """Each sample's fold, with whole `groups`."""
    names = identity.names_or_contents(samples)
    group_count = int(groups.max()) + 1
    if group_count == len(samples):
        return deal_folds(dataclasses.replace(samples, groups=None), count, names=names, seed=seed)
    if group_count < count:
        raise UsageError(
            f"{samples.store.location} cannot be cut into {count} parts, since its related images make fewer "
            f"groups than that. Lower --folds, name another --group-column, or give --group-column {NO_GROUPS}."
        )
    ranks = _group_ranks(groups, names, identity.image_keys(samples), seed, Stream.FOLD)
    return deal_groups(samples, groups, ranks, np.full(count, 1 / count))


def count_held_out(sizes: np.ndarray | int, fraction: float) -> np.ndarray:
    """Unlike in scikit-learn's split, a class of one image is no error: every class keeps an image to train on."""
    return np.minimum(np.maximum(np.round(sizes * fraction), 1), sizes - 1).astype(np.int64)


def _quotas(samples: Samples, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's stratum, and how many images of each stratum are to be held out."""
    _, strata, sizes = np.unique(samples.kind.strata(samples.labels), return_inverse=True, return_counts=True)
    if samples.kind.holds != "tags":
        return strata, count_held_out(sizes, fraction)
    # Labels may be as many as images, so those too rare for one image share a stratum, and roundings make up for
    # each other.
    _, strata = np.unique(np.where(sizes[strata] * fraction < 0.5, -1, strata), return_inverse=True)
    totals = np.round(np.cumsum(np.bincount(strata)) * fraction).astype(np.int64)
    totals[-1] = count_held_out(len(samples), fraction)
    if len(totals) > 1:  # the last stratum may be the images with no label, which alone give no score
        totals[-2] = max(totals[-2], 1)
    return strata, np.diff(np.minimum(totals, totals[-1]), prepend=0)


class _Holding:
    """The groups that are held out so far."""

    def __init__(self, samples: Samples, groups: np.ndarray, fraction: float) -> None:
        strata, wanted = _quotas(samples, fraction)
        self.wanted = wanted.tolist()
        self.filled = [0] * len(wanted)
        self.total = 0
        self.is_held = np.zeros(groups.max() + 1, bool)
        self._count = len(samples)
        self._most = (np.bincount(strata) - (samples.kind.holds == "class")).tolist()  # a class stays in training too
        keys, counts = np.unique(groups.astype(np.int64) * len(wanted) + strata, return_counts=True)
        self._starts = np.searchsorted(keys // len(wanted), np.arange(len(self.is_held) + 1)).tolist()
        self._members = list(zip((keys % len(wanted)).tolist(), counts.tolist(), strict=True))

    def members(self, group: int) -> list[tuple[int, int]]:
        """Its strata, with the number of its images in each."""
        return self._members[self._starts[group] : self._starts[group + 1]]

    def brings_nearer(self, group: int) -> bool:
        """To the wanted counts, by their squared errors."""
        growth = (
            count * (2 * (self.filled[stratum] - self.wanted[stratum]) + count) / max(self.wanted[stratum], 1)
            for stratum, count in self.members(group)
        )
        return sum(growth) <= 0

    def take(self, group: int) -> None:
        """Unless it would leave too little to train on."""
        members = self.members(group)
        size = sum(count for _, count in members)
        if self.is_held[group] or self.total + size >= self._count:
            return
        if all(self.filled[stratum] + count <= self._most[stratum] for stratum, count in members):
            self.is_held[group] = True
            self.total += size
            for stratum, count in members:
                self.filled[stratum] += count


def _has_the_only_example(samples: Samples) -> np.ndarray:
    rows, labels = samples.kind.memberships(samples.labels)
    return np.isin(np.arange(len(samples)), rows[np.bincount(labels)[labels] == 1])


def hold_out_groups(
    samples: Samples,
    fraction: float,
    *,
    groups: np.ndarray,
    seed: int,
    spared: np.ndarray,
    kept: np.ndarray | None = None,
) -> np.ndarray:
    """Which samples are held out. Groups with a `spared` sample are taken last, and those with a `kept` one first."""
    ranks = _group_ranks(groups, identity.names_or_contents(samples), identity.image_keys(samples), seed, Stream.SUBSET)
    reluctance = [np.bincount(groups, weights=each) > 0 for each in (_has_the_only_example(samples), spared)]
    order = np.lexsort((ranks, *reluctance)).tolist()
    holding = _Holding(samples, groups, fraction)
    for group in () if kept is None else np.unique(groups[kept]).tolist():
        holding.take(group)
    for group in order:
        if holding.brings_nearer(group):
            holding.take(group)

    # What is still lacking has only large groups left.
    sizes = np.bincount(groups)
    smallest_first = np.lexsort((ranks, sizes, *reluctance)).tolist()
    if samples.kind.holds == "class" and not all(holding.filled):
        for group in smallest_first:
            if any(holding.wanted[stratum] and not holding.filled[stratum] for stratum, _ in holding.members(group)):
                holding.take(group)
    wanted = sum(holding.wanted)
    if samples.kind.holds != "class" or not holding.total:
        for group in order:
            if 2 * holding.total + sizes[group] < 2 * wanted:
                holding.take(group)
        for group in smallest_first if wanted else ():
            if not holding.total:
                holding.take(group)
    return holding.is_held[groups]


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


def _hash_distinct_images(samples: Samples, names: np.ndarray) -> np.ndarray:
    """A hash that only the repeats of an image share with it, within its class."""
    alike = identity.find_repeats(names + samples.kind.strata(samples.labels).astype(np.uint64))
    if not len(alike):
        return names
    namesakes = samples.take(alike)
    # Embedded images may all have one name, such as image.jpg, so their paths settle nothing.
    paths = identity.path_hashes(namesakes) if isinstance(samples.store, FileStore) else None
    images = names.copy()
    images[alike] = identity.contents_or_rows(namesakes) if paths is None else paths
    return images


def _subset_ranks(hashes: np.ndarray, seed: int) -> np.ndarray:
    return bits(seed, 0, Stream.SUBSET, positions=hashes)[:, 0]


def _order_of_namesakes(tied: Samples, images: np.ndarray, seed: int) -> np.ndarray:
    """Files go by their paths from the folder that they share, which are the same from any root."""
    if isinstance(tied.store, FileStore):
        paths = identity.plain_paths(list(tied.store.paths(tied.rows)), tied.store.root)
        paths = [path.lstrip("/") for path in paths]
        start = len(os.path.commonpath(paths))
        images = identity.text_hashes([path[start:].lstrip("/") for path in paths])
    return np.argsort(_subset_ranks(images, seed), kind="stable")


def _source(samples: Samples, names: np.ndarray) -> str:
    """Never the fingerprint, which stands for a set that "shuffle" cut."""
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
        method = stored["method"]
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
        return holdout, *holdout._divide(samples, in_val)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def flags(self) -> str:
        if self.fold is None:
            return f"--val-fraction {self.fraction:g} --holdout-seed {self.seed}"
        if self.folds is None:
            return f"--fold {self.fold} of --fold-column"
        return f"--folds {self.folds} --fold {self.fold} --holdout-seed {self.seed}"

    @classmethod
    def cut_fold(cls, samples: Samples, *, fold: int, folds: int | None, seed: int) -> tuple[Self, Samples, Samples]:
        """As `cut`. With no number of `folds`, they are those of the samples' column."""
        names = identity.names_or_contents(samples)
        dealt = deal_folds(samples, folds, names=names, seed=seed) if folds else read_fold_column(samples)
        in_val = dealt == fold
        _require_fold(fold, dealt)
        # It covers every image's fold, so that the runs of one cross-validation are known by it.
        source = _source(samples, names * (2 * dealt + 1).astype(np.uint64))
        holdout = cls(source, float(in_val.mean()), seed, method="hash", fold=fold, folds=folds)
        return holdout, *holdout._divide(samples, in_val)

    @classmethod
    def cut(cls, samples: Samples, *, fraction: float, seed: int, method: Method) -> tuple[Self, Samples, Samples]:
        """The holdout, the images to train on, and those held out. For the methods that know no related images."""
        if samples.groups:
            holdout = cls(_source(samples, identity.names_or_contents(samples)), fraction, seed, method="hash")
            in_val = deal_named_groups(samples, np.array([1 - fraction, fraction]), seed) == 1
        elif method == "shuffle":
            holdout = cls(samples.fingerprint, fraction, seed, method=method)
            places, sizes = _places_in_class(samples, seed)
            in_val = places < count_held_out(sizes, fraction)
        else:
            names = identity.names_or_contents(samples)
            holdout = cls(_source(samples, names), fraction, seed, method=method)
            in_val = holdout._lowest_in_class(samples, names, images=_hash_distinct_images(samples, names))
            if not in_val.any():  # each class may be one image many times, which is marked as overlap
                in_val = holdout._lowest_in_class(samples, names, images=samples.rows)
        return holdout, *holdout._divide(samples, in_val)

    @settle_reading()
    def cut_again(self, samples: Samples) -> tuple[Samples, Samples] | None:
        """The images trained on and those held out, or None if `samples` is another set."""
        if self.parts is not None:
            if set_digest(samples, self.parts) != self.source:
                return None
            return self._divide(samples, unpack_parts(samples, self.parts) == (1 if self.fold is None else self.fold))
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
            wanted = int(count_held_out(len(distinct), self.fraction))
            ranks = _subset_ranks(names[distinct], self.seed)
            first_kept = np.partition(ranks, wanted)[wanted]
            is_held = ranks < first_kept
            if lacking := wanted - int(is_held.sum()):
                tied = np.flatnonzero(ranks == first_kept)
                order = _order_of_namesakes(samples.take(distinct[tied]), images[distinct[tied]], self.seed)
                is_held[tied[order[:lacking]]] = True
            in_val[members] = is_held[image_of_member]
        return in_val

    def _divide(self, samples: Samples, in_val: np.ndarray) -> tuple[Samples, Samples]:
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


def subsample(samples: Samples, most: int | None, seed: int) -> Samples:
    """Keeps the classes' shares, and one image of each where there is room."""
    if most is None or len(samples) <= most:
        return samples
    places, sizes = _places_in_class(samples, seed)
    # The first of every class has the key 0, and the rest follow at a pace that is the class's share.
    kept = np.argsort(places / sizes, kind="stable")[:most]
    reading = samples.reading.leaving_out(LeftOut(len(samples) - most, f"images beyond --max-samples {most}"))
    return dataclasses.replace(samples.take(np.sort(kept)), reading=reading)

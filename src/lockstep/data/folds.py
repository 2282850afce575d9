"""Deals images into folds, or into training and a holdout, so that each part has its share of every label.

Stored runs depend on these cuts. scikit-learn's would change with its version and with the order of the rows.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep.data import identity
from lockstep.data.coded import Coded
from lockstep.data.draws import Stream, bits
from lockstep.data.labels import natural_order
from lockstep.data.samples import FileStore, Samples
from lockstep.data.text import whole_number
from lockstep.errors import UsageError, some

_MOST_FOLDS = 1000
_ROUNDS = 2


def _ranks(hashes: np.ndarray, seed: int) -> np.ndarray:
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


def shared_groups(first: Samples, second: Samples) -> list[str]:
    if not (first.groups and second.groups):
        return []
    return sorted(set(groups_of(first)[0]) & set(groups_of(second)[0]), key=natural_order)


def given_folds(samples: Samples) -> np.ndarray:
    """Each sample's fold by --fold-column: its number if all are numbers, or else its place among the names."""
    assert samples.folds
    cells, places = _cells(samples, samples.folds, "fold")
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


def groups_in_several(splits: Mapping[str, Samples], dealt: Samples) -> list[dict[str, Any]]:
    """Each group that is in several of `splits`, or in several of the folds that a column gives `dealt`."""
    partitions = [splits]
    if dealt.groups and dealt.folds:
        folds = given_folds(dealt)
        partitions.append({f"fold {fold}": dealt.take(np.flatnonzero(folds == fold)) for fold in np.unique(folds)})
    found: list[dict[str, Any]] = []
    for parts in partitions:
        parts_of: dict[str, list[str]] = {}
        for part, samples in parts.items():
            for group in groups_of(samples)[0] if samples.groups and len(samples) else ():
                parts_of.setdefault(group, []).append(part)
        shared = sorted((group for group, own in parts_of.items() if len(own) > 1), key=natural_order)
        found += ({"group": group, "splits": parts_of[group]} for group in shared)
    return found


def deal_groups(samples: Samples, shares: np.ndarray, seed: int) -> np.ndarray:
    """Each sample's part. Group by group, the part is chosen that then strays least from its share of each label."""
    names, groups = groups_of(samples)
    if len(names) < len(shares):
        raise UsageError(
            f"{samples.store.location} cannot be cut into {len(shares)} parts, since --group-column has only "
            f"{some(names)}. Name a column with more groups" + (", or lower --folds." if len(shares) > 2 else ".")
        )
    rows, labels = samples.kind.memberships(samples.labels)
    width = int(labels.max(initial=0)) + 2  # the last column counts every image
    keys = np.concatenate([groups[rows].astype(np.int64) * width + labels, (groups.astype(np.int64) + 1) * width - 1])
    keys, counts = np.unique(keys, return_counts=True)
    owners, columns = np.divmod(keys, width)
    starts = np.searchsorted(owners, np.arange(len(names) + 1))
    wanted = shares[:, None] * np.bincount(columns, weights=counts)
    sizes = np.bincount(groups)
    ranks = _ranks(identity.text_hashes(names), seed)
    # Equal parts come out most even if the groups that weigh most go first. A holdout would then get only light ones.
    weights = np.bincount(owners, weights=counts**2 / wanted[0, columns])
    order = np.lexsort((ranks, -weights)) if np.ptp(shares) == 0 else np.argsort(ranks, kind="stable")

    filled = np.zeros_like(wanted)
    parts = np.full(len(names), -1)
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
        return deal_groups(samples, np.full(count, 1 / count), seed)
    paths = identity.path_hashes(samples) if isinstance(samples.store, FileStore) else None
    images, firsts, image_of_row = np.unique(
        samples.rows if paths is None else paths, return_index=True, return_inverse=True
    )
    if len(images) < count:
        raise UsageError(f"{samples.store.location} has {len(images)} images, too few for --folds {count}. Lower it.")
    strata = samples.kind.fine_strata(samples.labels)[firsts]
    folds = np.empty(len(images), np.int64)
    folds[np.lexsort((_ranks(names[firsts], seed), strata))] = np.arange(len(images)) % count
    return folds[image_of_row]

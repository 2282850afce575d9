"""Reads every image of a data set, and finds what would spoil a run or its score."""

from collections import defaultdict
from typing import Any

import numpy as np
import xxhash

from lockstep.console import Progress
from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.samples import Samples
from lockstep.machine import parallel_map, usable_cores


def _inspect(split: str, samples: Samples, unreadable: list[dict[str, str]]) -> np.ndarray:
    """Rows of (hash of the pixels, width, height); zeros for an unreadable image."""

    def one(index: int) -> tuple[int, int, int] | Unreadable:
        try:
            pixels = read_picture(samples.read, index).pixels()
        except Unreadable as fault:
            return fault
        return xxhash.xxh3_64_intdigest(pixels.tobytes()), pixels.shape[1], pixels.shape[0]

    rows = np.zeros((len(samples), 3), np.uint64)
    with Progress(f"Reading {split}", len(samples)) as progress:
        for index, result in enumerate(parallel_map(one, range(len(samples)), usable_cores(), chunk=16)):
            if isinstance(result, Unreadable):
                unreadable.append({"split": split, "path": samples.name(index), "reason": str(result)})
            else:
                rows[index] = result
            progress.advance()
    return rows


def _identical(splits: dict[str, Samples], rows: dict[str, np.ndarray]) -> list[list[dict[str, str]]]:
    hashes, counts = np.unique(np.concatenate([r[r[:, 1] > 0, 0] for r in rows.values()]), return_counts=True)
    groups = defaultdict(list)
    for split, samples in splits.items():
        for index in np.flatnonzero(np.isin(rows[split][:, 0], hashes[counts > 1])).tolist():
            member = {"split": split, "path": samples.name(index), "label": samples.classes[samples.labels[index]]}
            groups[tuple(rows[split][index])].append(member)
    return [group for group in groups.values() if len(group) > 1]


def audit(splits: dict[str, Samples]) -> dict[str, Any]:
    unreadable: list[dict[str, str]] = []
    rows = {split: _inspect(split, samples, unreadable) for split, samples in splits.items()}
    counts, sizes = {}, {}
    for split, samples in splits.items():
        per_class = np.bincount(samples.labels, minlength=len(samples.classes)).tolist()
        counts[split] = {name: count for name, count in zip(samples.classes, per_class, strict=True) if count}
        good = rows[split][rows[split][:, 1] > 0, 1:].astype(np.int64)
        if len(good):
            by_area = good[np.argsort(good.prod(axis=1), kind="stable")]
            picks = {"smallest": 0, "median": len(good) // 2, "largest": -1}
            sizes[split] = {name: by_area[at].tolist() for name, at in picks.items()}
    groups = _identical(splits, rows)
    leaks = [group for group in groups if len({member["split"] for member in group}) > 1]
    conflicts = [group for group in groups if len({member["label"] for member in group}) > 1]
    return {
        "counts": counts,
        "sizes": sizes,
        "unreadable": unreadable,
        "across_splits": leaks,
        "under_different_labels": conflicts,
        "harmless_copies": sum(len(g) - 1 for g in groups if len({(m["split"], m["label"]) for m in g}) == 1),
    }

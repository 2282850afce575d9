"""Says how a data set was understood, and reads every image to find what would spoil a run or its score."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from lockstep.data.decode import Picture, Unreadable, read_picture
from lockstep.data.intensity import SIXTEEN_BITS, Bands, Remark, Tally
from lockstep.data.range_finding import DeepImages
from lockstep.data.samples import Samples
from lockstep.support.console import Progress, log
from lockstep.support.errors import some
from lockstep.support.machine import parallel_map, usable_cores

_MOST_CLASSES_SHOWN = 12

# The columns of what `_inspect` returns.
_HASH = 0
_WIDTH = 1
_HEIGHT = 2

_Copies = list[dict[str, str]]  # the split, path and label of images that have the same pixels


def _list_class_counts(samples: Samples, counts: np.ndarray) -> str:
    present = np.flatnonzero(counts)
    listed = some([f"{samples.classes[index]} ({counts[index]:,})" for index in present], _MOST_CLASSES_SHOWN)
    if len(present) <= _MOST_CLASSES_SHOWN:
        return listed
    return f"{listed}, with {counts[present].min():,} to {counts.max():,} images each"


def target_ranges(samples: Samples) -> dict[str, dict[str, float]]:
    columns = [column[~np.isnan(column)] for column in samples.labels.T]
    return {
        name: {"least": float(column.min()), "mean": float(column.mean()), "most": float(column.max())}
        for name, column in zip(samples.classes, columns, strict=True)
        if len(column)
    }


def _log_labels(samples: Samples) -> None:
    counts = samples.kind.counts(samples.labels, len(samples.classes))
    if samples.kind.holds == "numbers":
        ranges = [
            "{} ({least:.6g} to {most:.6g}, mean {mean:.6g})".format(name, **found)
            for name, found in target_ranges(samples).items()
        ]
        log.info(f"  targets   {some(ranges, _MOST_CLASSES_SHOWN)}")
    elif counts is not None and samples.kind.holds == "tags":
        without = np.count_nonzero(~samples.labels.any(axis=1))
        each = f"{counts.sum() / len(samples):.2f} an image, and {without:,} images with none"
        log.info(f"  labels    {_list_class_counts(samples, counts)}; {each}")
    elif counts is not None:
        log.info(f"  classes   {_list_class_counts(samples, counts)}")
    if unknown := samples.unknown_cells:
        cells = len(samples) * len(samples.classes)
        log.info(f"  unknown   {unknown:,} of {cells:,} cells, which add nothing to the loss or the scores")


def log_understanding(splits: Mapping[str, Samples], unused: Iterable[str] = ()) -> None:
    """`unused` names the source's other splits. What two parts of one table or folder share is said once."""
    said = set()
    for name, samples in splits.items():
        reading = samples.reading
        log.info(f"{name}: {len(samples):,} images of {samples.store.location}")
        if facts := [fact for fact in reading.facts if (samples.store, fact) not in said]:
            log.info(f"  read as   {'; '.join(facts)}")
        if not samples.lacks_label.all():
            _log_labels(samples)
        for part in reading.left_out:
            if (samples.store, part) in said:
                continue
            if part.warns:
                log.warning(f"Left out of {samples.store.location}: {part}.")
            else:
                log.info(f"  left out  {part}")
        said |= {(samples.store, part) for part in (*reading.facts, *reading.left_out)}
    if unused := list(unused):
        log.info(f"Not used, unless a flag names them as splits: {some(unused, _MOST_CLASSES_SHOWN)}")


def _hash(picture: Picture, pixels: np.ndarray) -> int:
    """Deep images that differ may have the same bytes, so their values count too, unless those are only bytes."""
    digest = xxhash.xxh3_64(pixels.tobytes())
    if picture.values is not None:
        values = picture.values.astype(np.float64)
        if picture.values.dtype != np.uint8 and not np.array_equal(
            values, SIXTEEN_BITS.to_bytes(picture.values) * 257.0
        ):
            digest.update(values.tobytes())
    return digest.intdigest()


def _inspect(
    split: str, samples: Samples, unreadable: list[dict[str, str]], *, remarks: np.ndarray, bands: Bands | None
) -> np.ndarray:
    """Rows of (hash of the pixels, width, height). An unreadable image has zeros, and is added to `unreadable`.

    Fills `remarks` with the decoder's.
    """

    def measure(index: int) -> tuple[int, int, int] | Unreadable:
        try:
            picture = read_picture(samples.read, index, intensity=bands or SIXTEEN_BITS)
            pixels = picture.pixels()
        except Unreadable as fault:
            return fault
        remarks[index] = picture.remarks
        height, width = pixels.shape[:2]
        return _hash(picture, pixels), width, height

    rows = np.zeros((len(samples), 3), np.uint64)
    with Progress(f"Reading {split}", len(samples)) as progress:
        for index, result in enumerate(parallel_map(measure, range(len(samples)), usable_cores(), chunk=16)):
            if isinstance(result, Unreadable):
                unreadable.append({"split": split, "path": samples.name(index), "reason": str(result)})
            else:
                rows[index] = result
            progress.advance()
    return rows


def _readable(rows: np.ndarray) -> np.ndarray:
    return rows[rows[:, _WIDTH] > 0]


def _identical(splits: dict[str, Samples], rows: dict[str, np.ndarray]) -> list[_Copies]:
    all_hashes = np.concatenate([_readable(split_rows)[:, _HASH] for split_rows in rows.values()])
    hashes, counts = np.unique(all_hashes, return_counts=True)
    repeated = hashes[counts > 1]
    groups = defaultdict(list)
    for split, samples in splits.items():
        for index in np.flatnonzero(np.isin(rows[split][:, _HASH], repeated)).tolist():
            label = samples.kind.spelled(samples.labels[index], samples.classes)
            member = {"split": split, "path": samples.name(index), "label": label}
            # By the whole row, since the same bytes in another shape are another image.
            groups[tuple(rows[split][index])].append(member)
    return [group for group in groups.values() if len(group) > 1]


def _class_counts(samples: Samples) -> dict[str, int]:
    per_class = samples.kind.counts(samples.labels, len(samples.classes))
    if per_class is None:
        return {}
    return {name: count for name, count in zip(samples.classes, per_class.tolist(), strict=True) if count}


def _size_range(rows: np.ndarray) -> dict[str, list[int]]:
    """The [width, height] of three images, chosen by area."""
    sizes = rows[:, [_WIDTH, _HEIGHT]].astype(np.int64)
    by_area = sizes[np.argsort(sizes.prod(axis=1), kind="stable")]
    return {
        "smallest": by_area[0].tolist(),
        "median": by_area[len(by_area) // 2].tolist(),
        "largest": by_area[-1].tolist(),
    }


def _differ_in(key: str, group: _Copies) -> bool:
    return len({member[key] for member in group}) > 1


def _log_remarks(splits: dict[str, Samples], remarks: dict[str, np.ndarray]) -> None:
    """Also prints the intensity range that training would find."""
    has_deep_images = "train" in splits and (remarks["train"] & Remark.DEEP).any()
    intensity = DeepImages.of(splits["train"]).best_range() if has_deep_images else None
    if intensity:
        log.info(f"The training images of over 8 bits have the intensity range {intensity}.")
    for split, samples in splits.items():
        # The rest were judged against a stand-in for the range.
        told = Remark.MORE_FRAMES | Remark.BANDS | (0 if intensity else Remark.DEEP)
        Tally.of(remarks[split] & told, samples.name).warn(f"images of {split}", intensity)


def audit(splits: dict[str, Samples], bands: Bands | None = None) -> dict[str, Any]:
    unreadable: list[dict[str, str]] = []
    remarks = {split: np.zeros(len(samples), np.uint8) for split, samples in splits.items()}
    rows = {
        split: _inspect(split, samples, unreadable, remarks=remarks[split], bands=bands)
        for split, samples in splits.items()
    }
    _log_remarks(splits, remarks)
    counts = {split: _class_counts(samples) for split, samples in splits.items()}
    sizes = {}
    for split in splits:
        readable = _readable(rows[split])
        if len(readable):
            sizes[split] = _size_range(readable)
    groups = _identical(splits, rows)
    leaks = [group for group in groups if _differ_in("split", group)]
    conflicts = [group for group in groups if _differ_in("label", group)]
    harmless = [group for group in groups if not _differ_in("split", group) and not _differ_in("label", group)]
    return {
        "images": {split: len(samples) for split, samples in splits.items()},
        "counts": counts,
        "sizes": sizes,
        "unreadable": unreadable,
        "with_more_frames": [
            samples.name(index)
            for split, samples in splits.items()
            for index in np.flatnonzero(remarks[split] & Remark.MORE_FRAMES).tolist()
        ],
        "across_splits": leaks,
        "under_different_labels": conflicts,
        "harmless_copies": sum(len(group) - 1 for group in harmless),
    }

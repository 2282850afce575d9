"""Prints how the data was understood. Every command that reads data does so before its work."""

from collections.abc import Iterable, Mapping

import numpy as np

from lockstep.console import log
from lockstep.data.samples import Samples
from lockstep.errors import some

_MOST_CLASSES_SHOWN = 12


def _class_counts(samples: Samples, counts: np.ndarray) -> str:
    present = np.flatnonzero(counts)
    listed = some([f"{samples.classes[index]} ({counts[index]:,})" for index in present], _MOST_CLASSES_SHOWN)
    if len(present) <= _MOST_CLASSES_SHOWN:
        return listed
    return f"{listed}, with {counts[present].min():,} to {counts.max():,} images each"


def target_ranges(samples: Samples) -> dict[str, dict[str, float]]:
    columns = samples.labels[~samples.lacks_label].T
    return {
        name: {"least": float(column.min()), "mean": float(column.mean()), "most": float(column.max())}
        for name, column in zip(samples.classes, columns, strict=True)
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
        log.info(f"  labels    {_class_counts(samples, counts)}; {each}")
    elif counts is not None:
        log.info(f"  classes   {_class_counts(samples, counts)}")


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

"""Prints how the data was understood. Every command that reads data does so before its work."""

from collections.abc import Iterable, Mapping

import numpy as np

from lockstep.console import log
from lockstep.data.labels import ClassLabels
from lockstep.data.samples import Samples
from lockstep.errors import some

_MOST_CLASSES_SHOWN = 12


def _class_counts(samples: Samples) -> str:
    counts = np.bincount(samples.labels[~samples.lacks_label], minlength=len(samples.classes))
    present = np.flatnonzero(counts)
    listed = some([f"{samples.classes[index]} ({counts[index]:,})" for index in present], _MOST_CLASSES_SHOWN)
    if len(present) <= _MOST_CLASSES_SHOWN:
        return listed
    return f"{listed}, with {counts[present].min():,} to {counts.max():,} images each"


def log_understanding(splits: Mapping[str, Samples], unused: Iterable[str] = ()) -> None:
    """`unused` names the source's other splits. What two parts of one table or folder share is said once."""
    said = set()
    for name, samples in splits.items():
        reading = samples.reading
        log.info(f"{name}: {len(samples):,} images of {samples.store.location}")
        if facts := [fact for fact in reading.facts if (samples.store, fact) not in said]:
            log.info(f"  read as   {'; '.join(facts)}")
        if isinstance(samples.kind, ClassLabels) and not samples.lacks_label.all():
            log.info(f"  classes   {_class_counts(samples)}")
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

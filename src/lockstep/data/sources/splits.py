"""Finds a source's splits by name."""

from collections.abc import Sequence

import numpy as np

from lockstep.console import log
from lockstep.data.samples import VAL_NAMES, Samples, Splits
from lockstep.errors import UsageError, suggestion


def find_split(splits: Splits, names: Sequence[str]) -> str | None:
    """The first of `names` that the source has, in any letter case, as the source spells it."""
    spelled = {name.lower(): name for name in splits}
    for name in names:
        if name in splits:
            return name
        if name.lower() in spelled:
            return spelled[name.lower()]
    return None


def named_split(splits: Splits, name: str, *, flag: str, location: str) -> Samples:
    found = find_split(splits, [name])
    if found is None:
        raise UsageError(f"{flag} {name} is not in {location}.{suggestion(name, splits)} It has: {', '.join(splits)}.")
    return splits[found]()


def require_labels(samples: Samples) -> Samples:
    location = samples.store.location
    if not len(samples):
        raise UsageError(f"{location} holds no images. Put them in one folder a class, or list them in a file.")
    missing = np.flatnonzero(samples.lacks_label)
    if len(missing) == len(samples):
        raise UsageError(f"{location} has no labels. Put its images in one folder a class, or add a label to each row.")
    if len(missing):
        raise UsageError(
            f"{len(missing):,} images of {location} have no label, such as {samples.name(missing[0])}. "
            "Label them or remove them."
        )
    return samples


def validation_split(splits: Splits, names: Sequence[str] = VAL_NAMES) -> Samples | None:
    """The first of the usual splits that has labels: test splits often have none. It is taken out of `splits`."""
    for name in filter(None, (find_split(splits, [name]) for name in names)):
        samples = splits[name]()
        if not len(samples) or not samples.lacks_label.all():
            del splits[name]
            return samples
        log.info(f"The split {name} has no labels, so it cannot be used for validation.")
    return None

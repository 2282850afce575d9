"""Seeded, stratified parts of a data set."""

import numpy as np

from lockstep.data.draws import Stream, permutation
from lockstep.data.samples import Samples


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


def held_out(samples: Samples, fraction: float, seed: int) -> tuple[Samples, Samples]:
    """Splits each class. Unlike scikit-learn's split, a class of one image is no error: it stays in training."""
    places, sizes = _places_in_class(samples, seed)
    wanted = np.maximum(np.round(sizes * fraction), 1)
    in_val = places < np.minimum(wanted, sizes - 1)  # every class keeps an image to train on
    return samples.take(np.flatnonzero(~in_val)), samples.take(np.flatnonzero(in_val))


def capped(samples: Samples, most: int | None, seed: int) -> Samples:
    """Keeps the classes' shares, and one image of each where there is room."""
    if most is None or len(samples) <= most:
        return samples
    places, sizes = _places_in_class(samples, seed)
    # The first of every class has the key 0, and the rest follow at a pace that is the class's share.
    kept = np.argsort(places / sizes, kind="stable")[:most]
    return samples.take(np.sort(kept))

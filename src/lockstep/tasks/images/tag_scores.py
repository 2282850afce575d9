"""Scores for several labels an image, and the thresholds that turn probabilities into labels."""

import math
from typing import Any

import numpy as np

from lockstep.tasks.images.metrics import area_under_roc

HALF = 0.5
# In standard errors of a difference in F1.
_EVIDENCE_TO_MOVE = 2.0
_AS_GOOD_AS_THE_BEST = 1.0


def _average_precision(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """As scikit-learn's: tied images are found together."""
    positives = np.sort(probabilities[truth])
    found = len(positives) - np.searchsorted(positives, positives)
    said = len(truth) - np.searchsorted(np.sort(probabilities), positives)
    return float((found / said).mean()) if len(positives) else 0.0


def average_precisions(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """By label, in percent. A label with no image has 0."""
    return 100 * np.array(
        [_average_precision(own > 0, said) for own, said in zip(truth.T, probabilities.T, strict=True)]
    )


def _mean_of_present(values: np.ndarray, truth: np.ndarray) -> float:
    present = truth.any(axis=0)
    return float(values[present].mean()) if present.any() else math.nan


def mean_average_precision(truth: np.ndarray, probabilities: np.ndarray) -> float:
    return _mean_of_present(average_precisions(truth, probabilities), truth)


def auroc(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Over the labels that some images have and others lack."""
    varying = np.flatnonzero(truth.any(axis=0) & ~truth.all(axis=0))
    areas = [area_under_roc(truth[:, label] > 0, probabilities[:, label]) for label in varying]
    return 100 * float(np.mean(areas)) if areas else math.nan


def _f1(hits: np.ndarray, said: np.ndarray, present: np.ndarray) -> np.ndarray:
    return 200 * hits / np.maximum(said + present, 1)


def _tallies(truth: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By label: the images that are rightly given it, all that are given it, and all that have it."""
    return (chosen & (truth > 0)).sum(axis=0), chosen.sum(axis=0), truth.sum(axis=0)


def macro_f1(truth: np.ndarray, chosen: np.ndarray) -> float:
    return _mean_of_present(_f1(*_tallies(truth, chosen)), truth)


def micro_f1(truth: np.ndarray, chosen: np.ndarray) -> float:
    return float(_f1(*(tally.sum() for tally in _tallies(truth, chosen))))


def _threshold(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """One half, unless another is clearly better. Then the nearest to one half that is as good as the best."""
    if not truth.any() or truth.sum() + np.count_nonzero(probabilities >= HALF) <= _EVIDENCE_TO_MOVE**2:
        return HALF  # so few images can bear no move
    order = np.argsort(-probabilities, kind="stable")
    falling = probabilities[order].astype(np.float64)
    ends_ties = np.append(falling[1:] < falling[:-1], True)
    # Halfway between two probabilities, and last, one half.
    thresholds = np.append(((falling + np.append(falling[1:], 0.0)) / 2)[ends_ties], HALF)
    said = np.append(np.flatnonzero(ends_ties) + 1, np.count_nonzero(falling >= HALF))
    hits = np.append(0, np.cumsum(truth[order]))[said]
    present = truth.sum()
    f1 = _f1(hits, said, present) / 100

    # Each image between two thresholds moves F1 by a known step, up if it has the label and down if not.
    best = f1.argmax()
    rights = np.abs(hits - hits[best])
    wrongs = np.abs(said - said[best]) - rights
    errors = np.sqrt(rights * (2 - f1[best]) ** 2 + wrongs * f1[best] ** 2) / (said + present)
    if f1[best] - f1[-1] <= _EVIDENCE_TO_MOVE * errors[-1] + 1e-9:
        return HALF
    as_good = thresholds[(f1[best] - f1 < _AS_GOOD_AS_THE_BEST * errors - 1e-9) | (f1 == f1[best])]
    return float(as_good[np.abs(as_good - HALF).argmin()])


def fitted_thresholds(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.array([_threshold(*pair) for pair in zip(truth.T, probabilities.T, strict=True)])


def cross_fitted_choices(truth: np.ndarray, probabilities: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Each image's labels, at thresholds that were fitted without its fold."""
    chosen = np.zeros(truth.shape, bool)
    for fold in np.unique(folds):
        own = folds == fold
        chosen[own] = probabilities[own] >= fitted_thresholds(truth[~own], probabilities[~own])
    return chosen


def _at(truth: np.ndarray, chosen: np.ndarray, suffix: str) -> dict[str, np.ndarray]:
    hits, said, present = _tallies(truth, chosen)
    return {
        f"precision{suffix}": 100 * hits / np.maximum(said, 1),
        f"recall{suffix}": 100 * hits / np.maximum(present, 1),
        f"f1{suffix}": _f1(hits, said, present),
    }


def per_label(
    truth: np.ndarray, probabilities: np.ndarray, *, thresholds: np.ndarray, chosen: np.ndarray, names: list[str]
) -> list[dict[str, Any]]:
    """`chosen` has the labels that the fitted scores come from."""
    columns = {
        "ap": average_precisions(truth, probabilities),
        **_at(truth, probabilities >= HALF, ""),
        "threshold": thresholds,
        **_at(truth, chosen, "_fitted"),
        "samples": truth.sum(axis=0),
    }
    return [
        {"index": index, "label": name, **{key: values[index].item() for key, values in columns.items()}}
        for index, name in enumerate(names)
    ]

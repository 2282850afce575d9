"""Scores for several labels an image, and the thresholds that turn probabilities into labels."""

import warnings
from typing import Any

import numpy as np

HALF = 0.5


def average_precisions(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """By label, in percent. A label with no image has 0, as in scikit-learn and timm."""
    from sklearn.metrics import average_precision_score

    with warnings.catch_warnings(action="ignore"):  # of such a label, which we name once
        return 100 * np.array([average_precision_score(*pair) for pair in zip(truth.T, probabilities.T, strict=True)])


def _f1(hits: np.ndarray, said: np.ndarray, present: np.ndarray) -> np.ndarray:
    return 200 * hits / np.maximum(said + present, 1)


def _tallies(truth: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By label: the images that are rightly given it, all that are given it, and all that have it."""
    return (chosen & (truth > 0)).sum(axis=0), chosen.sum(axis=0), truth.sum(axis=0)


def macro_f1(truth: np.ndarray, chosen: np.ndarray) -> float:
    return float(_f1(*_tallies(truth, chosen)).mean())


def micro_f1(truth: np.ndarray, chosen: np.ndarray) -> float:
    return float(_f1(*(tally.sum() for tally in _tallies(truth, chosen))))


def _best_threshold(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Halfway between two probabilities. Of those with the best F1, the nearest to one half."""
    if not truth.any():
        return HALF
    order = np.argsort(-probabilities, kind="stable")
    falling = probabilities[order].astype(np.float64)
    below = np.append(falling[1:], 0.0)
    ends_ties = np.append(falling[1:] < falling[:-1], True)
    f1 = _f1(np.cumsum(truth[order]), np.arange(1, len(truth) + 1), truth.sum())[ends_ties]
    best = ((falling + below) / 2)[ends_ties][f1 == f1.max()]
    return float(best[np.abs(best - HALF).argmin()])


def fitted_thresholds(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.array([_best_threshold(*pair) for pair in zip(truth.T, probabilities.T, strict=True)])


def _at(truth: np.ndarray, chosen: np.ndarray, suffix: str) -> dict[str, np.ndarray]:
    hits, said, present = _tallies(truth, chosen)
    return {
        f"precision{suffix}": 100 * hits / np.maximum(said, 1),
        f"recall{suffix}": 100 * hits / np.maximum(present, 1),
        f"f1{suffix}": _f1(hits, said, present),
    }


def per_label(
    truth: np.ndarray, probabilities: np.ndarray, *, thresholds: np.ndarray, names: list[str]
) -> list[dict[str, Any]]:
    columns = {
        "ap": average_precisions(truth, probabilities),
        **_at(truth, probabilities >= HALF, ""),
        "threshold": thresholds,
        **_at(truth, probabilities >= thresholds, "_fitted"),
        "samples": truth.sum(axis=0),
    }
    return [
        {"index": index, "label": name, **{key: values[index].item() for key, values in columns.items()}}
        for index, name in enumerate(names)
    ]

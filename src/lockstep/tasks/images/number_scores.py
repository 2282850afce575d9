"""Scores for predicted numbers, in the targets' own units."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

_MOST_POINTS = 2000  # of all plots together, so that the report stays small
_MOST_PLOTTED = 8  # targets


def _mae(truth: np.ndarray, values: np.ndarray) -> float:
    return float(np.abs(values - truth).mean())


def _rmse(truth: np.ndarray, values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values - truth).mean()))


def _r2(truth: np.ndarray, values: np.ndarray) -> float:
    """As scikit-learn's, whose checks would take most of an interval's time."""
    if len(truth) < 2:
        return math.nan
    error = float(np.square(values - truth).mean())
    return 1 - error / float(truth.var()) if np.ptp(truth) else float(not error)


def _ranks(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return np.searchsorted(ordered, values, side="left") + np.searchsorted(ordered, values, side="right")


def _spearman(truth: np.ndarray, values: np.ndarray) -> float:
    return float(np.corrcoef(_ranks(truth), _ranks(values))[0, 1])


SCORES: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "mae": _mae,
    "rmse": _rmse,
    "r2": _r2,
    "spearman": _spearman,
}


def by_target(name: str, truth: np.ndarray, values: np.ndarray) -> list[float]:
    with warnings.catch_warnings(action="ignore"):  # a constant column gives NaN, which the engine reports
        return [SCORES[name](*pair) for pair in zip(truth.T, values.T, strict=True)]


def per_target(truth: np.ndarray, values: np.ndarray, names: list[str]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{"target": name} for name in names]
    for name in SCORES:
        for row, score in zip(rows, by_target(name, truth, values), strict=True):
            row[name] = score if math.isfinite(score) else None
    for row, bias in zip(rows, (values - truth).mean(axis=0).tolist(), strict=True):
        row["bias"] = bias
    return rows


def plotted_points(truth: np.ndarray, values: np.ndarray, names: list[str]) -> list[dict[str, Any]]:
    """An even sample of the images, for the first few targets."""
    shown = names[:_MOST_PLOTTED]
    rows = np.linspace(0, len(truth) - 1, min(len(truth), _MOST_POINTS // len(shown))).astype(int)
    return [
        {"target": name, "true": truth[rows, place].tolist(), "predicted": values[rows, place].tolist()}
        for place, name in enumerate(shown)
    ]

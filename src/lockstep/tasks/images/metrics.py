"""What a classifier's predictions say beyond top-1."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep.console import log, print_table

CALIBRATION_BINS = 15
_MOST_CLASSES_SHOWN = 20
_MOST_CLASSES_IN_MATRIX = 12


def calibration_error(confidences: np.ndarray, correct: np.ndarray) -> float:
    """Expected calibration error over bins of equal width, in percentage points."""
    bins = (np.ceil(confidences * CALIBRATION_BINS) - 1).clip(0, CALIBRATION_BINS - 1).astype(int)
    return 100 * float(np.abs(np.bincount(bins, weights=correct - confidences.astype(np.float64))).sum()) / len(bins)


def _by_class(labels: np.ndarray, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each class's images that were recognised, that were said to be it, and that are it."""
    width = int(max(labels.max(), predictions.max())) + 1
    hits, said, present = (
        np.bincount(part, minlength=width) for part in (labels[labels == predictions], predictions, labels)
    )
    return hits, said, present


def balanced_accuracy(labels: np.ndarray, predictions: np.ndarray) -> float:
    hits, _, present = _by_class(labels, predictions)
    return 100 * float((hits[present > 0] / present[present > 0]).mean())


def macro_f1(labels: np.ndarray, predictions: np.ndarray) -> float:
    """Over the classes that have an image or a prediction."""
    hits, said, present = _by_class(labels, predictions)
    seen = said + present > 0
    return 100 * float((2 * hits[seen] / (said + present)[seen]).mean())


def quadratic_kappa(labels: np.ndarray, predictions: np.ndarray) -> float:
    """Cohen's, with class indices as grades. scikit-learn's needs matrices of the classes by the classes."""
    by_chance = labels.var() + predictions.var() + (labels.mean() - predictions.mean()) ** 2
    return 1 - float(np.square(labels - predictions).mean() / by_chance) if by_chance else math.nan


def area_under_roc(truth: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive outscores a negative. An interval needs it too often for scikit-learn's."""
    negatives = np.sort(scores[~truth])
    below = sum(np.searchsorted(negatives, scores[truth], side=side).mean() for side in ("left", "right"))
    return float(below / 2 / len(negatives))


def auroc(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Each class that has an image against the rest, in percent. Of two classes, the second alone."""
    present = np.unique(labels)
    if len(present) < 2:
        return math.nan
    scored = present[1:] if probabilities.shape[1] == 2 else present
    return 100 * float(np.mean([area_under_roc(labels == index, probabilities[:, index]) for index in scored]))


def answers_in_a_mean(counts: np.ndarray) -> float:
    """A mean over classes with these counts is no surer than a share of so many images. The rarest decide it."""
    present = counts[counts > 0]
    return len(present) ** 2 / float((1 / present).sum()) if len(present) else 1.0


def detailed_metrics(
    labels: np.ndarray, predictions: np.ndarray, confidences: np.ndarray, names: list[str]
) -> dict[str, Any]:
    from sklearn.metrics import precision_recall_fscore_support

    seen = np.union1d(labels, predictions)
    precision, recall, f1, support = precision_recall_fscore_support(labels, predictions, labels=seen, zero_division=0)
    # Kept as (true, predicted, count) rows: a dense matrix of 20,000 classes would take gigabytes.
    pairs, counts = np.unique(np.stack([labels, predictions], axis=1), axis=0, return_counts=True)
    return {
        "balanced_accuracy": balanced_accuracy(labels, predictions),
        "macro_f1": macro_f1(labels, predictions),
        "calibration_error": calibration_error(confidences, labels == predictions),
        "per_class": [
            {
                "index": int(index),
                "class": names[index],
                "precision": 100 * float(precision[row]),
                "recall": 100 * float(recall[row]),
                "f1": 100 * float(f1[row]),
                "samples": int(support[row]),
            }
            for row, index in enumerate(seen)
        ],
        "confusion": np.column_stack([pairs, counts]).tolist(),
    }


def print_detailed_metrics(details: Mapping[str, Any]) -> None:
    log.info(
        f"balanced accuracy {details['balanced_accuracy']:.2f}  "
        f"macro F1 {details['macro_f1']:.2f}  calibration error {details['calibration_error']:.2f}, and "
        f"{details['calibration_error_cross_fitted']:.2f} at a cross-fitted temperature"
    )
    if ranking := [
        f"{name} {details[name]:.{digits}f}" for name, digits in (("auroc", 2), ("kappa", 4)) if name in details
    ]:
        log.info("  ".join(ranking))
    classes = details["per_class"]
    shown = classes
    if len(classes) > _MOST_CLASSES_SHOWN:
        scored = [row for row in classes if row["samples"]]
        shown = sorted(scored, key=lambda row: row["f1"])[: _MOST_CLASSES_SHOWN // 2]
        log.info("The classes with the lowest F1 (--json has them all):")
    columns = ("class", "precision", "recall", "f1", "samples")
    print_table(columns, [[row[column] for column in columns] for row in shown])
    if len(classes) <= _MOST_CLASSES_IN_MATRIX:
        counts = {(true, predicted): count for true, predicted, count in details["confusion"]}
        matrix = [
            [true["class"], *(counts.get((true["index"], predicted["index"]), 0) for predicted in classes)]
            for true in classes
        ]
        print_table(["true \\ predicted", *(row["class"][:10] for row in classes)], matrix)

"""What a classifier's predictions say beyond top-1."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep.console import log, print_table

CALIBRATION_BINS = 15
_Z_95 = 1.959963984540054
_MOST_CLASSES_SHOWN = 20
_MOST_CLASSES_IN_MATRIX = 12


def wilson_interval(hits: int, count: int) -> tuple[float, float]:
    """A 95% interval, in percent. Unlike the normal approximation it holds near 100% and for small sets."""
    share = hits / count
    spread = _Z_95**2 / count
    margin = np.sqrt(spread * share * (1 - share) + spread**2 / 4)
    low, high = ((share + spread / 2 + sign * margin) / (1 + spread) for sign in (-1, 1))
    return 100 * max(float(low), 0), 100 * min(float(high), 1)


def calibration_error(confidences: np.ndarray, correct: np.ndarray) -> float:
    """Expected calibration error over bins of equal width, in percentage points."""
    bins = (np.ceil(confidences * CALIBRATION_BINS) - 1).clip(0, CALIBRATION_BINS - 1).astype(int)
    return 100 * float(np.abs(np.bincount(bins, weights=correct - confidences.astype(np.float64))).sum()) / len(bins)


def detailed_metrics(
    labels: np.ndarray, predictions: np.ndarray, confidences: np.ndarray, names: list[str]
) -> dict[str, Any]:
    from sklearn.metrics import precision_recall_fscore_support

    seen = np.union1d(labels, predictions)
    precision, recall, f1, support = precision_recall_fscore_support(labels, predictions, labels=seen, zero_division=0)
    # Kept as (true, predicted, count) rows: a dense matrix of 20,000 classes would take gigabytes.
    pairs, counts = np.unique(np.stack([labels, predictions], axis=1), axis=0, return_counts=True)
    return {
        "top1_interval": wilson_interval(int((labels == predictions).sum()), len(labels)),
        "balanced_accuracy": 100 * float(recall[support > 0].mean()),
        "macro_f1": 100 * float(f1.mean()),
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
    low, high = details["top1_interval"]
    log.info(
        f"top1 is within {low:.2f} to {high:.2f} at 95%  balanced accuracy {details['balanced_accuracy']:.2f}  "
        f"macro F1 {details['macro_f1']:.2f}  calibration error {details['calibration_error']:.2f}"
    )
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

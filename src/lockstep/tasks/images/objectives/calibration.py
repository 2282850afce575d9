"""Temperature scaling: one number that divides a classifier's logits, so that its confidence is its accuracy.

Keeping every logit would take the images times the classes. So each image is scored at a fixed list of temperatures.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lockstep.engine.protocol import GROUP, Outputs
from lockstep.support.errors import UsageError
from lockstep.support.tensors import constant

TEMPERATURE = "temperature"  # the key in config.json
_TEMPERATURES = tuple(2 ** (step / 12) for step in range(-36, 37))  # from an eighth to eight, 6% apart
_MOST_VALUES_AT_ONCE = 1 << 24
_FOLDS = 5
_POINTS_OF_THE_CURVE = 50


def tempering_outputs(logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    """A gap is how far a logit lies below the image's highest."""
    gaps = logits.amax(1, keepdim=True) - logits
    temperatures = constant(_TEMPERATURES, logits.device).float()
    parts = temperatures.split(max(_MOST_VALUES_AT_ONCE // logits.numel(), 1))
    others = gaps.scatter(1, labels[:, None], gaps.amax(1, keepdim=True))
    return {
        "log_partition": torch.cat([(-gaps[:, None] / part[:, None]).logsumexp(2) for part in parts], dim=1),
        "true_gap": gaps.gather(1, labels[:, None])[:, 0],
        "rival_gap": others.amin(1),
    }


def _best_place(outputs: Outputs, rows: np.ndarray) -> int:
    """Among the temperatures, by the log loss of `rows`."""
    if not len(rows):
        return _TEMPERATURES.index(1)
    # As Platt does, it allows that one more image would have been wrong. Or a flawless score would mean certainty.
    doubt = 1 / (len(rows) + 2)
    true_gap, rival_gap = (outputs[name][rows].mean(dtype=np.float64) for name in ("true_gap", "rival_gap"))
    gap = (1 - doubt) * true_gap + doubt * rival_gap
    return int(np.argmin(outputs["log_partition"][rows].mean(0, dtype=np.float64) + gap / np.array(_TEMPERATURES)))


def fit_temperature(outputs: Outputs) -> float:
    return round(_TEMPERATURES[_best_place(outputs, np.arange(len(outputs["true_gap"])))], 4)


def cross_fitting_folds(outputs: Outputs) -> np.ndarray:
    """For a figure that is fitted on the scored images. Related images share a fold."""
    return np.unique(outputs.get(GROUP, np.arange(len(next(iter(outputs.values()))))), return_inverse=True)[1] % _FOLDS


def cross_fitted_confidences(outputs: Outputs) -> np.ndarray:
    """Each image's, at a temperature that was fitted without it."""
    folds = cross_fitting_folds(outputs)
    places = np.array([_best_place(outputs, np.flatnonzero(folds != fold)) for fold in range(_FOLDS)])
    return np.exp(-outputs["log_partition"][np.arange(len(folds)), places[folds]])


def accuracy_by_share_answered(outputs: Outputs) -> list[dict[str, float]]:
    """What `predict --min-confidence` would give for these images, from the highest confidence down."""
    confidences = np.exp(-outputs["log_partition"][:, _best_place(outputs, np.arange(len(outputs["top1"])))])
    limits = np.quantile(confidences, np.linspace(0, 1, _POINTS_OF_THE_CURVE, endpoint=False), method="lower")
    points = []
    for limit in np.unique(limits)[::-1]:
        answered = confidences >= limit
        accuracy = float(outputs["top1"][answered].mean())
        points.append({"confidence": float(limit), "answered": 100 * float(answered.mean()), "top1": accuracy})
    return points


def read_temperature(saved: Mapping[str, Any], origin: object) -> float:
    """1 for a model that has none."""
    temperature = saved.get(TEMPERATURE, 1.0) if "scores" in saved else 1.0  # another tool's key may mean anything
    if not isinstance(temperature, int | float) or not 0 < temperature < math.inf:
        raise UsageError(f"{TEMPERATURE} in {origin} must be a number above 0. Mend or remove it.")
    return float(temperature)

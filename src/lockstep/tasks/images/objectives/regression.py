"""Regression: each image has one number or several. The network's outputs are standardized, and nothing else is."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from lockstep.config.settings import TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.data.classes import match_targets
from lockstep.data.numbers import NUMBER_LABELS
from lockstep.data.samples import Samples
from lockstep.engine.protocol import Metric, Outputs
from lockstep.support.console import print_table
from lockstep.support.errors import UsageError
from lockstep.support.tensors import constant, has_float64
from lockstep.tasks.images.objectives.base import (
    Answer,
    LossOfLogits,
    Objective,
    Presenter,
    Targets,
    column_names,
    read_numbers,
)
from lockstep.tasks.images.objectives.linear import ridge_fits
from lockstep.tasks.images.objectives.losses import NumberLoss, number_losses

_MOST_POINTS = 2000  # of all plots together, so that the report stays small
_MOST_PLOTTED = 8  # targets

_TASK = "regression"
_LOSSES = task_kind(_TASK).losses
_LARGEST_MEAN_IN_FP32 = 1e4  # in deviations. Rounding then costs under a thousandth of one
_DIGITS = 8  # that a written number keeps of its target's deviation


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


def _known_pairs(truth: np.ndarray, values: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each target, the true numbers that are known, and the model's for those images."""
    return [(own[~np.isnan(own)], said[~np.isnan(own)]) for own, said in zip(truth.T, values.T, strict=True)]


def _mean_of_known(values: np.ndarray, axis: int) -> np.ndarray:
    return np.nansum(values, axis) / np.maximum((~np.isnan(values)).sum(axis), 1)


def by_target(name: str, truth: np.ndarray, values: np.ndarray) -> list[float]:
    with warnings.catch_warnings(action="ignore"):  # a constant column gives NaN, which the engine reports
        return [SCORES[name](*pair) if len(pair[0]) else math.nan for pair in _known_pairs(truth, values)]


def per_target(truth: np.ndarray, values: np.ndarray, names: list[str]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{"target": name} for name in names]
    for name in SCORES:
        for row, score in zip(rows, by_target(name, truth, values), strict=True):
            row[name] = score if math.isfinite(score) else None
    for row, bias in zip(rows, _mean_of_known(values - truth, axis=0).tolist(), strict=True):
        row["bias"] = bias
    return rows


def sample_points(truth: np.ndarray, values: np.ndarray, names: list[str]) -> list[dict[str, Any]]:
    """An even sample of the images, for the first few targets."""
    shown = names[:_MOST_PLOTTED]
    rows = np.linspace(0, len(truth) - 1, min(len(truth), _MOST_POINTS // len(shown))).astype(int)
    return [
        {"target": name, "true": own.tolist(), "predicted": said.tolist()}
        for name, (own, said) in zip(shown, _known_pairs(truth[rows], values[rows]), strict=False)
        if len(own)
    ]


def _metric(name: str, title: str, *, higher_is_better: bool, bounds: tuple[float, float]) -> Metric:
    def compute(outputs: Outputs) -> float:
        is_scored = ~np.isnan(outputs["label"]).all(axis=0)
        return float(np.mean(by_target(name, outputs["label"][:, is_scored], outputs["values"][:, is_scored])))

    return Metric(name, title, compute, higher_is_better=higher_is_better, bounds=bounds)


class Regression(Objective):
    task = _TASK
    label_kind = NUMBER_LABELS
    noun = "targets"
    least_crop = 1.0  # a count, an area or a defect changes with a crop or a zoom, while its target stays
    problem_type = "regression"
    name_of_errors = "mean error, in deviations"
    note_on_outputs = "Multiply its outputs by `target_std`, and add `target_mean`. Both are in config.json.\n\n"
    linear_fits = staticmethod(ridge_fits)
    output_name = "values"
    metrics = (
        Metric.mean("loss", "Loss, in deviations", higher_is_better=False),
        _metric("mae", "Mean absolute error", higher_is_better=False, bounds=(0, math.inf)),
        _metric("rmse", "Root mean squared error", higher_is_better=False, bounds=(0, math.inf)),
        _metric("r2", "R²", higher_is_better=True, bounds=(-math.inf, 1)),
        _metric("spearman", "Spearman's correlation", higher_is_better=True, bounds=(-1, 1)),
    )
    mean: tuple[float, ...]  # of each target over the training images
    std: tuple[float, ...]
    loss_name: str = _LOSSES[0]
    huber_delta: float | None = None

    @classmethod
    def for_training(cls, train: Samples, val: Samples, settings: TrainSettings) -> tuple[Self, Samples, Samples]:
        for name, column in zip(train.classes, train.labels.T, strict=True):
            known = np.unique(column[~np.isnan(column)])
            if len(known) < 2:
                what = f"has the {name} {known[0]:g}" if len(known) else f"lacks its {name}"
                raise UsageError(
                    f"Every training image of {train.store.location} {what}, so there is nothing to learn. Name other "
                    "columns with --label-column."
                )
        objective = cls(train.classes, train.classes)
        objective.mean = tuple(np.nanmean(train.labels, axis=0).tolist())
        objective.std = tuple(np.nanstd(train.labels, axis=0).tolist())
        if settings.loss in _LOSSES:
            objective.loss_name = settings.loss
        objective.huber_delta = settings.huber_delta
        return objective, train, match_targets(val, train.classes, "the training data")

    def match_labels(self, samples: Samples) -> Samples:
        return match_targets(samples, self.classes, "the model")

    def to_config(self) -> dict[str, Any]:
        loss = {"loss": self.loss_name, "huber_delta": self.huber_delta}
        return {"target_mean": self.mean, "target_std": self.std, **loss}

    def restore(self, saved: Mapping[str, Any], origin: object) -> None:
        self.mean = read_numbers(saved, "target_mean", count=len(self.classes), origin=origin)
        self.std = read_numbers(saved, "target_std", count=len(self.classes), origin=origin)
        self.loss_name = saved.get("loss", self.loss_name)
        self.huber_delta = saved.get("huber_delta")
        if min(self.std) <= 0 or self.loss_name not in _LOSSES:
            raise UsageError(f"target_std or loss in {origin} is damaged. Restore the file.")

    def choose_settings(self, settings: TrainSettings, train: Samples) -> dict[str, Any]:
        """A mean of errors in several units would follow the target with the largest numbers alone."""
        return {"eval_metric": "r2"} if len(self.classes) > 1 else {}

    def commonest_answers(self, labels: np.ndarray) -> np.ndarray:
        return _mean_of_known(labels, axis=0)

    def start_head(self, head: nn.Linear, train: Samples) -> None:
        """At the mean. A random head's errors would be the first thing that a pretrained body learns to undo."""
        for parameter in head.parameters():
            parameter.data.zero_()

    def _find_units(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        pairs = zip(self.mean, self.std, strict=True)
        if not has_float64(device) and any(abs(mean) > _LARGEST_MEAN_IN_FP32 * std for mean, std in pairs):
            raise UsageError(
                f"These numbers differ too little for {device.type}, which has no float64. Subtract their common "
                "part, or use accelerate_configs/cpu.yaml."
            )
        return constant(self.mean, device), constant(self.std, device)

    def answers(self, logits: torch.Tensor) -> torch.Tensor:
        mean, std = self._find_units(logits.device)
        return logits.to(std.dtype) * std + mean

    def logits_of(self, answers: torch.Tensor) -> torch.Tensor:
        mean, std = self._find_units(answers.device)
        return ((answers - mean) / std).float()

    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        return self.logits_of(labels)

    def from_teacher(self, teacher: Objective, logits: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        """The teacher has standardized the targets by its own images."""
        return self.logits_of(teacher.answers(logits)[:, order])

    def targets_from_teacher(self, taught: torch.Tensor) -> torch.Tensor:
        return taught

    def outputs_for_caller(self, logits: torch.Tensor) -> torch.Tensor:
        return self.answers(logits).float()

    def targets_for_caller(self, targets: torch.Tensor, is_mixed: bool) -> torch.Tensor:
        return self.outputs_for_caller(targets)

    def _losses(self, logits: torch.Tensor, targets: Targets) -> torch.Tensor:
        deltas = tuple(self.huber_delta / std if self.huber_delta else 1.0 for std in self.std)
        return number_losses(self.loss_name, logits, targets, constant(deltas, logits.device).float())

    def training_loss(self, settings: TrainSettings, train: Samples, own_loss: LossOfLogits | None) -> NumberLoss:
        of_logits = own_loss or (
            lambda logits, targets: self._losses(logits, Targets.of(targets, len(self.std))).mean()
        )
        return NumberLoss(settings, of_logits, self.std)

    def per_sample(self, logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        targets = Targets(self.targets(labels).nan_to_num(0), known=~labels.isnan())
        return {"loss": self._losses(logits, targets), "label": labels, "values": self.answers(logits)}

    def predictions(self, logits: torch.Tensor, top_k: int) -> dict[str, torch.Tensor]:
        return {"values": self.answers(logits)}

    def reorder(self, classes: list[str], places: list[int]) -> None:
        super().reorder(classes, places)
        self.mean, self.std = (tuple(values[place] for place in places) for values in (self.mean, self.std))

    def measure_errors(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, columns = np.nonzero(~np.isnan(outputs["label"]))
        return rows, columns, (np.abs(outputs["values"] - outputs["label"]) / self.std)[rows, columns]

    def create_presenter(self) -> "NumberPresenter":
        return NumberPresenter(self)


class NumberPresenter(Presenter):
    objective: Regression

    @functools.cached_property
    def _columns(self) -> list[str]:
        return column_names(self.names, "predicted", taken=[f"true_{name}" for name in self.names])

    def output_cells(self, outputs: Outputs, row: int) -> dict[str, float]:
        decimals = (_DIGITS - math.floor(math.log10(std)) for std in self.objective.std)
        return dict(zip(self._columns, map(round, outputs["values"][row].tolist(), decimals), strict=True))

    def true_cells(self, outputs: Outputs, row: int) -> dict[str, Any]:
        values = [None if math.isnan(value) else value for value in outputs["label"][row].tolist()]
        return {f"true_{name}": value for name, value in zip(self.names, values, strict=True)}

    def predicted_row(self, outputs: Outputs, row: int) -> dict[str, Any]:
        return self.output_cells(outputs, row)

    def weigh_evidence(self, logits: torch.Tensor) -> torch.Tensor:
        """What raises the first target."""
        return torch.eye(1, logits.shape[1], device=logits.device)

    def scored_row(self, outputs: Outputs, row: int) -> dict[str, Any]:
        return self.output_cells(outputs, row) | self.true_cells(outputs, row)

    def in_one_column(self, examples: Sequence[str], *, as_probability: bool) -> tuple[str, Answer] | None:
        if len(self.names) > 1:
            return None
        return self.names[0], lambda outputs, row: self.output_cells(outputs, row)[self._columns[0]]

    def details(self, outputs: Outputs) -> dict[str, Any]:
        return {"per_target": per_target(outputs["label"], outputs["values"], self.names)}

    def for_plots(self, outputs: Outputs) -> dict[str, Any]:
        return {"points": sample_points(outputs["label"], outputs["values"], self.names)}

    def print_details(self, details: Mapping[str, Any]) -> None:
        columns = (*SCORES, "bias")
        rows = [
            [row["target"], *("none" if row[name] is None else f"{row[name]:.4g}" for name in columns)]
            for row in details["per_target"]
        ]
        print_table(["target", *columns], rows)

    def worst_rows(self, outputs: Outputs) -> np.ndarray:
        errors = np.abs(outputs["values"] - outputs["label"]) / self.objective.std
        return np.argsort(-_mean_of_known(errors, axis=1), kind="stable")

    def mistake(self, outputs: Outputs, row: int) -> dict[str, Any]:
        def spelled(values: np.ndarray) -> str:
            decimals = (2 - math.floor(math.log10(std)) for std in self.objective.std)
            texts = [f"{value:.{max(count, 0)}f}" for value, count in zip(values, decimals, strict=True)]
            return ", ".join(texts).replace("nan", "unknown")

        return {"true": spelled(outputs["label"][row]), "predicted": spelled(outputs["values"][row])}

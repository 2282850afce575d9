"""Classification: each image has one label."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional

from lockstep.config.settings import TrainSettings
from lockstep.data.classes import match_class_splits, match_classes
from lockstep.data.labels import CLASS_LABELS
from lockstep.data.samples import Samples, doubt
from lockstep.engine.protocol import PERCENT, Metric, Outputs
from lockstep.support.console import log, print_table
from lockstep.support.errors import some
from lockstep.tasks.images.objectives import calibration
from lockstep.tasks.images.objectives.base import (
    Answer,
    LossOfLogits,
    Objective,
    Presenter,
    column_names,
    shorten_floats,
)
from lockstep.tasks.images.objectives.linear import calibrate_for_softmax, softmax_fits
from lockstep.tasks.images.objectives.losses import Criterion, class_weights

CALIBRATION_BINS = 15
_MOST_CLASSES_SHOWN = 20
_MOST_CLASSES_IN_MATRIX = 12

_MOST_CLASSES_RANKED = 256  # beyond these, keeping and sorting every probability would slow each validation
_RARE_RATIO = 5  # of the largest class to the smallest
_TINY = 1e-38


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


def compute_detailed_metrics(
    labels: np.ndarray, predictions: np.ndarray, confidences: np.ndarray, names: list[str]
) -> dict[str, Any]:
    seen = np.union1d(labels, predictions)
    hits, said, support = (counts[seen] for counts in _by_class(labels, predictions))
    precision, recall, f1 = hits / said.clip(1), hits / support.clip(1), 2 * hits / (said + support)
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


def _minor(name: str, title: str, score: Callable[..., float], *, of: str = "prediction", **more: Any) -> Metric:
    return Metric(
        name, title, lambda outputs: score(outputs["label"], outputs[of]), has_curve=False, is_minor=True, **more
    )


def _mean_of_classes(name: str, title: str, score: Callable[..., float], *, of: str = "prediction") -> Metric:
    def answers(outputs: Outputs) -> float:
        return answers_in_a_mean(np.bincount(outputs["label"]))

    return _minor(name, title, score, of=of, answers=answers, **PERCENT)


class SingleLabel(Objective):
    task = "classification"
    label_kind = CLASS_LABELS
    linear_fits = staticmethod(softmax_fits)
    calibrate_ridge = staticmethod(calibrate_for_softmax)

    @property
    def _keeps_probabilities(self) -> bool:
        return self.writes_every_output or len(self.classes) <= _MOST_CLASSES_RANKED

    @property
    def metrics(self) -> Sequence[Metric]:  # type: ignore[override]
        ranked = _mean_of_classes("auroc", "AUROC", auroc, of="every_probability")
        return (
            Metric.mean("loss", "Loss", higher_is_better=False),
            Metric.share("top1", "Top-1"),
            Metric.share("top5", "Top-5", has_curve=False, is_hidden=len(self.classes) <= 5),
            _mean_of_classes("balanced_accuracy", "Balanced accuracy", balanced_accuracy),
            _mean_of_classes("macro_f1", "Macro F1", macro_f1),
            *([ranked] if self._keeps_probabilities else []),
            _minor("kappa", "Quadratic kappa", quadratic_kappa, bounds=(-1, 1)),
        )

    @classmethod
    def for_training(cls, train: Samples, val: Samples, settings: TrainSettings) -> tuple[Self, Samples, Samples]:
        was_numbered = train.numbered
        train, val = match_class_splits(train, val, class_map=settings.class_map, num_classes=settings.num_classes)
        objective = cls(train.classes, train.classes, train.reading.label_ids)
        objective.was_numbered = was_numbered
        watched = (settings.eval_metric or "").lower()
        objective.writes_every_output = watched == "auroc" or settings.fold is not None
        has_order = settings.class_map or len(train.classes) == 2 or all(name[0].isdigit() for name in train.classes)
        if watched == "kappa" and not has_order:
            doubt(
                f"--eval-metric kappa takes the classes as grades, and their names give no order: "
                f"{some(train.classes)}. List them from the lowest up in a file, and give that as --class-map."
            )
        return objective, train, val

    def match_labels(self, samples: Samples) -> Samples:
        return match_classes(samples, self.classes, "the model", self.label_ids)

    def choose_settings(self, settings: TrainSettings, train: Samples) -> dict[str, Any]:
        """A model that never names a rare class has a high top-1, and plain training leads to that model."""
        counts = np.bincount(train.labels)
        if counts.max() < _RARE_RATIO * counts[counts > 0].min():
            return {}
        weighs_classes = settings.class_weights or settings.sampler == "balanced"
        has_other_loss = settings.bce_loss or settings.jsd_loss or settings.teaches_unlabelled
        counts_images = (settings.eval_metric or "").lower() in ("top1", "top5", "loss")
        loss = {} if weighs_classes or has_other_loss or counts_images else {"loss": "balanced"}
        return {"eval_metric": "balanced_accuracy", **loss}

    def weigh_classes(self, settings: TrainSettings, train: Samples) -> np.ndarray | None:
        balancers = [[name] for name in (settings.sampler, settings.loss) if name == "balanced"]
        each = [class_weights(given, train.labels, len(self.classes)) for given in (settings.class_weights, *balancers)]
        factors = [weights.numpy() for weights in each if weights is not None]
        return np.prod(factors, axis=0) if factors else None

    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        shares = torch.zeros(len(labels), len(self.classes), dtype=torch.float32, device=labels.device)
        return shares.scatter_(1, labels[:, None], 1.0)

    def targets_for_caller(self, targets: torch.Tensor, is_mixed: bool) -> torch.Tensor:
        """Class indices, or each class's share if images are mixed. torch's cross-entropy takes either."""
        return targets if is_mixed else targets.argmax(1)

    def training_loss(self, settings: TrainSettings, train: Samples, own_loss: LossOfLogits | None) -> Criterion:
        weights = class_weights(settings.class_weights, train.labels, len(self.classes))
        by_label = not settings.mixes and not settings.teaches_unlabelled
        counts = np.bincount(train.labels, minlength=len(self.classes))
        return Criterion(
            settings,
            weights,
            settings.dual_cutout,
            by_label=by_label,
            own_loss=own_loss,
            splits=settings.splits,
            priors=torch.tensor(counts / counts.sum()).float() if settings.loss == "balanced" else None,
        )

    def per_sample(self, logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        true_logit = logits.gather(1, labels[:, None])
        # Ties go to the lower index, as in argmax and in `predict`.
        has_lower_index = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
        classes_ahead = ((logits > true_logit) | ((logits == true_logit) & has_lower_index)).sum(1)
        return {
            "loss": functional.cross_entropy(logits, labels, reduction="none"),
            "top1": 100.0 * (classes_ahead < 1),
            "top5": 100.0 * (classes_ahead < 5),
            "label": labels,
            "prediction": logits.argmax(1),
            "confidence": logits.softmax(1).amax(1),
            **({"every_probability": self.answers(logits)} if self._keeps_probabilities else {}),
            **calibration.tempering_outputs(logits, labels),
        }

    def commonest_answers(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=len(self.classes)) / len(labels)

    def fit_to_validation(self, outputs: Outputs) -> dict[str, Any]:
        return {calibration.TEMPERATURE: calibration.fit_temperature(outputs)}

    def distance(self, logits: torch.Tensor, taught: torch.Tensor, temperature: float) -> torch.Tensor:
        """Hinton's, as in timm. The square keeps the gradient's size the same at any temperature."""
        own, wanted = ((each / temperature).log_softmax(1) for each in (logits, taught))
        return temperature**2 * functional.kl_div(own, wanted, reduction="batchmean", log_target=True)

    def answers(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.softmax(1)

    def logits_of(self, answers: torch.Tensor) -> torch.Tensor:
        return answers.clamp(min=_TINY).log()

    def predictions(self, logits: torch.Tensor, top_k: int) -> dict[str, torch.Tensor]:
        classes = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        probabilities = self.answers(logits)
        every = {"every_probability": probabilities} if self.writes_every_output else {}
        return {"classes": classes, "probabilities": probabilities.gather(1, classes), **every}

    def measure_errors(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        labels = outputs["label"]
        return np.arange(len(labels)), labels, (outputs["prediction"] != labels).astype(float)

    def create_presenter(self) -> "ClassPresenter":
        return ClassPresenter(self)


class ClassPresenter(Presenter):
    def verdict(self, outputs: Outputs) -> list[str]:
        present, said = (
            np.bincount(outputs[name], minlength=len(self.objective.classes)) for name in ("label", "prediction")
        )
        lines = []
        # A class with one or two images is often missed by chance.
        if unsaid := [self.names[place] for place in np.flatnonzero((present >= 2) & (said == 0))]:
            lines.append(f"Never predicted: {some(unsaid)}. Add images of them, or try more --epochs.")
        unscored = [self.names[place] for place in np.flatnonzero(present == 0)]
        if unscored := [name for name in unscored if not name.startswith("(unused ")]:
            lines.append(f"Not scored, for lack of a validation image: {some(unscored)}. Add images of them.")
        return lines

    @functools.cached_property
    def _columns(self) -> list[str]:
        return column_names(self.names, "probability of")

    def output_cells(self, outputs: Outputs, row: int) -> dict[str, float]:
        return dict(zip(self._columns, shorten_floats(outputs["every_probability"][row]), strict=True))

    def true_cells(self, outputs: Outputs, row: int) -> dict[str, Any]:
        return {"true_label": self.names[outputs["label"][row]]}

    def in_one_column(self, examples: Sequence[str], *, as_probability: bool) -> tuple[str, Answer]:
        if as_probability or self.asks_for_probability(examples):
            return self.probability_of(1, most=2)
        names = self.names_as_in(examples)
        other = f"; --probabilities gives the probability of {self.names[1]!r}" if len(names) == 2 else ""
        return f"the label{other}", lambda outputs, row: names[outputs["classes"][row, 0]]

    def scored_row(self, outputs: Outputs, row: int) -> dict[str, Any]:
        return {
            "label": self.names[outputs["prediction"][row]],
            "probability": round(float(outputs["confidence"][row]), 6),
            "true_label": self.names[outputs["label"][row]],
            "correct": bool(outputs["top1"][row]),
            **(self.output_cells(outputs, row) if self.objective.writes_every_output else {}),
        }

    def details(self, outputs: Outputs) -> dict[str, Any]:
        labels = outputs["label"]
        found = compute_detailed_metrics(labels, outputs["prediction"], outputs["confidence"], names=self.names)
        confidences = calibration.cross_fitted_confidences(outputs)
        error = calibration_error(confidences, labels == outputs["prediction"])
        return found | {"calibration_error_cross_fitted": error}

    def for_plots(self, outputs: Outputs) -> dict[str, Any]:
        return {"answered": calibration.accuracy_by_share_answered(outputs)}

    def print_details(self, details: Mapping[str, Any]) -> None:
        print_detailed_metrics(details)

    def worst_rows(self, outputs: Outputs) -> np.ndarray:
        wrong = np.flatnonzero(outputs["prediction"] != outputs["label"])
        return wrong[np.argsort(-outputs["confidence"][wrong], kind="stable")]

    def mistake(self, outputs: Outputs, row: int) -> dict[str, Any]:
        return {
            "true": self.names[outputs["label"][row]],
            "predicted": self.names[outputs["prediction"][row]],
            "confidence": float(outputs["confidence"][row]),
        }

    def predicted_row(self, outputs: Outputs, row: int) -> dict[str, Any]:
        shares = np.round(outputs["probabilities"][row].astype(float), 6)
        if self.objective.writes_every_output:  # these take the place of the runners-up
            label = self.names[outputs["classes"][row, 0]]
            return {"label": label, "probability": float(shares[0]), **self.output_cells(outputs, row)}
        columns: dict[str, Any] = {}
        for place, (label, share) in enumerate(zip(outputs["classes"][row], shares, strict=True), 1):
            suffix = f"_{place}" if place > 1 else ""
            columns |= {f"label{suffix}": self.names[label], f"probability{suffix}": float(share)}
        return columns

    def withhold(self, cells: dict[str, Any]) -> dict[str, Any]:
        return cells | {"label": ""}

    def weigh_evidence(self, logits: torch.Tensor) -> torch.Tensor:
        """The winner against the mean, since what raises every logit decides nothing."""
        return super().weigh_evidence(logits) - 1 / logits.shape[1]

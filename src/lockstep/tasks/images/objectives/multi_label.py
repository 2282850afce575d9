"""Multilabel: each image has any number of labels. Thresholds turn their probabilities into answers."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from lockstep.config.settings import TrainSettings
from lockstep.data.classes import match_tag_splits, match_tags
from lockstep.data.samples import Samples, TagRows
from lockstep.data.tags import TAG_LABELS
from lockstep.engine.protocol import PERCENT, Metric, Outputs
from lockstep.formats.delivery import Joined
from lockstep.support.console import log, print_table
from lockstep.support.errors import some
from lockstep.tasks.images.objectives.base import (
    Answer,
    LossOfLogits,
    Objective,
    Presenter,
    column_names,
    read_numbers,
    shorten_floats,
)
from lockstep.tasks.images.objectives.calibration import cross_fitting_folds
from lockstep.tasks.images.objectives.linear import calibrate_for_sigmoids, sigmoid_fits
from lockstep.tasks.images.objectives.losses import TagLoss
from lockstep.tasks.images.objectives.single_label import answers_in_a_mean, area_under_roc

HALF = 0.5
# In standard errors of a difference in F1.
_EVIDENCE_TO_MOVE = 2.0
_AS_GOOD_AS_THE_BEST = 1.0

_MOST_LABELS_SHOWN = 30
_SEPARATORS = (" ", "|", ";", ",")
_TINY = 1e-30


def _average_precision(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """As scikit-learn's: tied images are found together."""
    positives = np.sort(probabilities[truth])
    found = len(positives) - np.searchsorted(positives, positives)
    said = len(truth) - np.searchsorted(np.sort(probabilities), positives)
    return float((found / said).mean()) if len(positives) else 0.0


def _known_pairs(truth: np.ndarray, probabilities: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each label, whether the images have it for which that is known, and their probabilities."""
    for own, said in zip(truth.T, probabilities.T, strict=True):
        is_known = own >= 0
        yield own[is_known] > 0, said[is_known]


def _count_images(truth: np.ndarray) -> np.ndarray:
    """That have each label."""
    return (truth > 0).sum(axis=0)


def _is_scored(truth: np.ndarray) -> np.ndarray:
    """By label: some image has it. If all others are unknown, any answer would be perfect."""
    return (truth > 0).any(axis=0) & ((truth == 0).any(axis=0) | (truth > 0).all(axis=0))


def average_precisions(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """By label, in percent. A label with no image has 0."""
    return 100 * np.array([_average_precision(*pair) for pair in _known_pairs(truth, probabilities)])


def _mean_of_present(values: np.ndarray, truth: np.ndarray) -> float:
    present = _is_scored(truth)
    return float(values[present].mean()) if present.any() else math.nan


def mean_average_precision(truth: np.ndarray, probabilities: np.ndarray) -> float:
    return _mean_of_present(average_precisions(truth, probabilities), truth)


def auroc(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Over the labels that some images have and others lack."""
    areas = [area_under_roc(own, said) for own, said in _known_pairs(truth, probabilities) if 0 < own.sum() < len(own)]
    return 100 * float(np.mean(areas)) if areas else math.nan


def _f1(hits: np.ndarray, said: np.ndarray, present: np.ndarray) -> np.ndarray:
    return 200 * hits / np.maximum(said + present, 1)


def _tallies(truth: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By label: the images that are rightly given it, all that are given it, and all that have it."""
    return (chosen & (truth > 0)).sum(axis=0), (chosen & (truth >= 0)).sum(axis=0), _count_images(truth)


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


def fit_thresholds(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.array([_threshold(*pair) for pair in _known_pairs(truth, probabilities)])


def cross_fitted_choices(truth: np.ndarray, probabilities: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Each image's labels, at thresholds that were fitted without its fold."""
    chosen = np.zeros(truth.shape, bool)
    for fold in np.unique(folds):
        own = folds == fold
        chosen[own] = probabilities[own] >= fit_thresholds(truth[~own], probabilities[~own])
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
        "samples": _count_images(truth),
    }
    return [
        {"index": index, "label": name, **{key: values[index].item() for key, values in columns.items()}}
        for index, name in enumerate(names)
    ]


def _answers(outputs: Outputs) -> float:
    return answers_in_a_mean(_count_images(outputs["label"]))


def _of_probabilities(name: str, title: str, score: Callable[..., float], **more: Any) -> Metric:
    return Metric(
        name,
        title,
        lambda outputs: score(outputs["label"], outputs["probabilities"]),
        answers=_answers,
        **PERCENT,
        **more,
    )


def _f1_metrics(name: str, score: Callable[..., float], answers: Callable[[Outputs], float]) -> tuple[Metric, Metric]:
    def at_half(outputs: Outputs) -> float:
        return score(outputs["label"], outputs["probabilities"] >= HALF)

    def as_fitted(outputs: Outputs) -> float:
        return score(outputs["label"], outputs["chosen"])

    title = f"{name.title()} F1"
    return (
        Metric(f"{name}_f1", f"{title} at 0.5", at_half, answers=answers, **PERCENT),
        Metric(
            f"{name}_f1_fitted", f"{title} at fitted thresholds", as_fitted, answers=answers, has_curve=False, **PERCENT
        ),
    )


class MultiLabel(Objective):
    task = "multilabel"
    label_kind = TAG_LABELS
    linear_fits = staticmethod(sigmoid_fits)
    calibrate_ridge = staticmethod(calibrate_for_sigmoids)
    noun = "labels"
    problem_type = "multi_label_classification"
    note_on_outputs = "An image has each label whose sigmoid reaches its entry of `thresholds` in config.json.\n\n"
    least_crop = 0.5  # a small crop loses labels that its target keeps
    thresholds: np.ndarray | None = None  # of a saved model; in training, each validation fits its own

    @functools.cached_property
    def metrics(self) -> Sequence[Metric]:  # type: ignore[override]
        macro = _f1_metrics("macro", macro_f1, _answers)
        micro = _f1_metrics("micro", micro_f1, lambda outputs: max(int(_count_images(outputs["label"]).sum()), 1))
        return [
            Metric.mean("loss", "Loss", higher_is_better=False),
            _of_probabilities("map", "mAP", mean_average_precision),
            _of_probabilities("auroc", "AUROC", auroc, has_curve=False, is_minor=True),
            *(metric for pair in zip(macro, micro, strict=True) for metric in pair),
        ]

    @classmethod
    def for_training(cls, train: Samples, val: Samples, settings: TrainSettings) -> tuple[Self, Samples, Samples]:
        was_numbered = train.numbered
        train, val = match_tag_splits(train, val, class_map=settings.class_map, num_classes=settings.num_classes)
        objective = cls(train.classes, train.classes, train.reading.label_ids)
        objective.was_numbered = was_numbered
        return objective, train, val

    def match_labels(self, samples: Samples) -> Samples:
        return match_tags(samples, self.classes, "the model", self.label_ids)

    def thresholds_for(self, outputs: Outputs) -> np.ndarray:
        if self.thresholds is not None:
            return self.thresholds
        return fit_thresholds(outputs["label"], outputs["probabilities"])

    def fit_to_validation(self, outputs: Outputs) -> dict[str, Any]:
        return {"thresholds": self.thresholds_for(outputs).tolist(), "labels_present": self.count_present(outputs)}

    def assume_fit(self) -> dict[str, Any]:
        return {"thresholds": [HALF] * len(self.classes)}

    def count_present(self, outputs: Outputs) -> int:
        return int(_is_scored(outputs["label"]).sum())

    def complete(self, outputs: Outputs) -> Outputs:
        truth, probabilities = outputs["label"], outputs["probabilities"]
        if self.thresholds is not None and not self.was_fitted_here:
            return outputs | {"chosen": probabilities >= self.thresholds}
        return outputs | {"chosen": cross_fitted_choices(truth, probabilities, cross_fitting_folds(outputs))}

    def commonest_answers(self, labels: np.ndarray) -> np.ndarray:
        return _count_images(labels) / np.maximum((labels >= 0).sum(axis=0), 1)

    def restore(self, saved: Mapping[str, Any], origin: object) -> None:
        super().restore(saved, origin)
        self.thresholds = np.array(read_numbers(saved, "thresholds", count=len(self.classes), origin=origin))

    def forget_fit(self) -> None:
        self.thresholds = None

    def merge_members(self, members: Sequence[Objective], orders: Sequence[list[int]]) -> None:
        fitted = [member.thresholds for member in members if isinstance(member, MultiLabel)]
        self.thresholds = np.mean([np.asarray(own)[order] for own, order in zip(fitted, orders, strict=True)], axis=0)

    def start_head(self, head: nn.Linear, train: Samples) -> None:
        """At each label's frequency. From one half, the first updates would only push rare labels down."""
        if head.bias is not None:
            labels = TagRows(train.labels)
            known = len(labels) - labels.count_unknown(axis=0)
            head.bias.data = torch.tensor((labels.sum(axis=0) + 0.5) / (known + 1)).logit().float()

    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        return labels.float().where(labels >= 0, torch.nan)

    def training_loss(self, settings: TrainSettings, train: Samples, own_loss: LossOfLogits | None) -> TagLoss:
        return TagLoss(settings, train.labels, own_loss)

    def distance(self, logits: torch.Tensor, taught: torch.Tensor, temperature: float) -> torch.Tensor:
        """The divergence of each label's two outcomes, summed over the labels."""
        wanted = (taught / temperature).sigmoid()
        own, least = (
            functional.binary_cross_entropy_with_logits(each / temperature, wanted) for each in (logits, taught)
        )
        return temperature**2 * (own - least) * logits.shape[1]

    def answers(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid()

    def logits_of(self, answers: torch.Tensor) -> torch.Tensor:
        return answers.clamp(min=_TINY).log() - (1 - answers).clamp(min=_TINY).log()

    def per_sample(self, logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        losses = functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
        return {
            "loss": (losses * (labels >= 0)).sum(1),
            "label": labels.to(torch.int8),
            **self.predictions(logits, top_k=1),
        }

    def predictions(self, logits: torch.Tensor, top_k: int) -> dict[str, torch.Tensor]:
        return {"probabilities": self.answers(logits)}

    def reorder(self, classes: list[str], places: list[int]) -> None:
        super().reorder(classes, places)
        if self.thresholds is not None:
            self.thresholds = np.append(self.thresholds, HALF)[places]

    def measure_errors(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, columns = np.nonzero(outputs["label"] >= 0)
        return rows, columns, (outputs["chosen"] != outputs["label"])[rows, columns].astype(float)

    def create_presenter(self) -> "TagPresenter":
        return TagPresenter(self)


class TagPresenter(Presenter):
    objective: MultiLabel
    _unknown_in: np.ndarray | None = None  # the labels that were last searched, since every row would ask again
    _has_unknown = False

    def _describe_absent(self, present: int) -> str:
        return f"map and macro_f1 are over {present:,} of {len(self.names):,} labels"

    def verdict(self, outputs: Outputs) -> list[str]:
        counts = _count_images(outputs["label"])
        said = (outputs["probabilities"] >= self.objective.thresholds_for(outputs)).any(axis=0)
        lines = []
        if unsaid := self._named((counts >= 2) & ~said):
            lines.append(f"Never predicted: {some(unsaid)}. Add images of them, or try --bce-pos-weight balanced.")
        if absent := self._named(counts == 0):
            over = self._describe_absent(self.objective.count_present(outputs))
            lines.append(f"{over}, since no validation image has {some(absent)}. Add images of them, or try --folds 5.")
        return lines

    def export_facts(self) -> dict[str, Any]:
        return {"thresholds": None if self.objective.thresholds is None else self.objective.thresholds.tolist()}

    @functools.cached_property
    def _separator(self) -> str:
        """One that no name holds."""
        return next((mark for mark in _SEPARATORS if not any(mark in name for name in self.names)), "\t")

    def _named(self, chosen: np.ndarray) -> Joined:
        return Joined((self.names[place] for place in np.flatnonzero(chosen)), self._separator)

    def chosen(self, probabilities: np.ndarray) -> Joined:
        """Of one image, by the saved thresholds."""
        return self._named(probabilities >= self.objective.thresholds)

    @functools.cached_property
    def _columns(self) -> list[str]:
        return column_names(self.names, "probability of")

    def output_cells(self, outputs: Outputs, row: int) -> dict[str, float]:
        return dict(zip(self._columns, shorten_floats(outputs["probabilities"][row]), strict=True))

    def true_cells(self, outputs: Outputs, row: int) -> dict[str, Any]:
        cells = {"true_labels": self._named(outputs["label"][row] > 0)}
        if self._unknown_in is not outputs["label"]:
            self._unknown_in, self._has_unknown = outputs["label"], bool((outputs["label"] < 0).any())
        return cells | ({"unknown_labels": self._named(outputs["label"][row] < 0)} if self._has_unknown else {})

    def predicted_row(self, outputs: Outputs, row: int) -> dict[str, Any]:
        cells = self.output_cells(outputs, row) if self.objective.writes_every_output else {}
        return {"labels": self.chosen(outputs["probabilities"][row]), **cells}

    def withhold(self, cells: dict[str, Any]) -> dict[str, Any]:
        return cells | {"labels": Joined([], self._separator)}

    def scored_row(self, outputs: Outputs, row: int) -> dict[str, Any]:
        chosen = {"labels": self.chosen(outputs["probabilities"][row])}
        return chosen | self.true_cells(outputs, row) | self.output_cells(outputs, row)

    def in_one_column(self, examples: Sequence[str], *, as_probability: bool) -> tuple[str, Answer]:
        if as_probability or self.asks_for_probability(examples):
            return self.probability_of(0, most=1)
        unknown = [example for example in examples if example not in self.names]
        shown = (mark for mark in ("|", ";", ",", " ") if any(mark in example for example in unknown))
        separator = next(shown, self._separator)
        names = self.names_as_in([word for example in examples for word in example.split(separator)])

        def answer(outputs: Outputs, row: int) -> str:
            places = np.flatnonzero(outputs["probabilities"][row] >= self.objective.thresholds)
            return separator.join(names[place] for place in places.tolist())

        return f"the labels at the fitted thresholds, with {separator!r} between them", answer

    def details(self, outputs: Outputs) -> dict[str, Any]:
        thresholds = self.objective.thresholds_for(outputs)
        rows = per_label(
            outputs["label"],
            outputs["probabilities"],
            thresholds=thresholds,
            chosen=outputs["chosen"],
            names=self.names,
        )
        return {
            "labels_present": self.objective.count_present(outputs),
            "map_of_present": float(np.nan_to_num(mean_average_precision(outputs["label"], outputs["probabilities"]))),
            "map_of_all": float(np.mean([row["ap"] for row in rows])),  # as scikit-learn and timm give it
            "per_label": rows,
        }

    def print_details(self, details: Mapping[str, Any]) -> None:
        rows = details["per_label"]
        ranking = f"  auroc {details['auroc']:.2f}" if "auroc" in details else ""
        log.info(f"{self._describe_absent(details['labels_present'])}, those that a scored image has.{ranking}")
        if self.objective.was_fitted_here:
            log.info("The thresholds were fitted on these images, so the scores marked fitted are cross-fitted.")
        if len(rows) > _MOST_LABELS_SHOWN:
            rows = sorted((row for row in rows if row["samples"]), key=lambda row: row["ap"])[:_MOST_LABELS_SHOWN]
            log.info("The labels with the lowest AP (--json has them all):")
        columns = ("label", "ap", "precision", "recall", "f1", "threshold", "f1_fitted", "samples")
        cells = [row | {"threshold": f"{row['threshold']:.3f}"} for row in rows]
        print_table(columns, [[row[column] for column in columns] for row in cells])

    def worst_rows(self, outputs: Outputs) -> np.ndarray:
        wrong = np.flatnonzero(((outputs["probabilities"] < HALF) == outputs["label"]).any(axis=1))
        return wrong[np.argsort(-outputs["loss"][wrong], kind="stable")]

    def mistake(self, outputs: Outputs, row: int) -> dict[str, Any]:
        truth = outputs["label"][row]
        said = self._named((outputs["probabilities"][row] >= HALF) & (truth >= 0))
        return {"true": ", ".join(self._named(truth > 0)), "predicted": ", ".join(said)}

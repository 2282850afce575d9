"""Multilabel: each image has any number of labels."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from lockstep.config.commands import InferenceSettings
from lockstep.config.objects import NO_OBJECTS, Objects
from lockstep.config.settings import TrainSettings
from lockstep.console import log, print_table
from lockstep.data.matching import absent_tags, in_tags, matched_tag_splits
from lockstep.data.samples import Samples
from lockstep.data.tags import TAG_LABELS
from lockstep.engine.protocol import Metric, Outputs
from lockstep.errors import some
from lockstep.rows import Joined
from lockstep.tasks.images import tag_scores
from lockstep.tasks.images.columns import column_names, exactly
from lockstep.tasks.images.inference import SavedImageModel
from lockstep.tasks.images.linear import sigmoid_fits
from lockstep.tasks.images.loading import load_image_model
from lockstep.tasks.images.losses import TagLoss
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.objective import Answer, LossOfLogits, Objective, stored_numbers
from lockstep.tasks.images.predictors import Tagger
from lockstep.tasks.images.setup import create_image_task
from lockstep.tasks.images.task import ImageTask

_MOST_LABELS_SHOWN = 30
_SEPARATORS = (" ", "|", ";", ",")
_TINY = 1e-30


def _warn_of_absent(samples: Samples) -> None:
    if absent := absent_tags(samples):
        log.warning(
            f"No scored image has these labels: {some(absent)}. Each counts as 0 in map and macro_f1, as in "
            "scikit-learn and timm. map_of_present, in the report and in evaluate's results, leaves them out."
        )


class MultiLabel(Objective):
    task = "multilabel"
    label_kind = TAG_LABELS
    linear_fits = staticmethod(sigmoid_fits)
    noun = "labels"
    note_on_outputs = "An image has each label whose sigmoid reaches its entry of `thresholds` in config.json.\n\n"
    least_crop = 0.5  # a small crop loses labels that its target keeps
    thresholds: np.ndarray | None = None  # of a saved model; in training, each validation fits its own

    @functools.cached_property
    def metrics(self) -> Sequence[Metric]:  # type: ignore[override]
        def at(score: Callable[..., float], thresholds: Callable[[Outputs], Any]) -> Callable[[Outputs], float]:
            return lambda outputs: score(outputs["label"], outputs["probabilities"] >= thresholds(outputs))

        def mean_precision(outputs: Outputs) -> float:
            return float(tag_scores.average_precisions(outputs["label"], outputs["probabilities"]).mean())

        f1 = {"macro": tag_scores.macro_f1, "micro": tag_scores.micro_f1}
        return [
            Metric.mean("loss", "Loss", higher_is_better=False),
            Metric("map", "mAP", mean_precision, unit="%"),
            *(
                Metric(f"{name}_f1", f"{name.title()} F1 at 0.5", at(score, lambda _: tag_scores.HALF), unit="%")
                for name, score in f1.items()
            ),
            *(
                Metric(
                    f"{name}_f1_fitted",
                    f"{name.title()} F1 at thresholds fitted on validation",
                    at(score, self._thresholds),
                    unit="%",
                    has_curve=False,
                )
                for name, score in f1.items()
            ),
        ]

    @classmethod
    def for_training(cls, train: Samples, val: Samples, settings: TrainSettings) -> tuple[Self, Samples, Samples]:
        was_numbered = train.numbered
        train, val = matched_tag_splits(train, val, class_map=settings.class_map, num_classes=settings.num_classes)
        _warn_of_absent(val)
        objective = cls(train.classes, train.classes, train.reading.label_ids)
        objective.was_numbered = was_numbered
        return objective, train, val

    def matched(self, samples: Samples) -> Samples:
        samples = in_tags(samples, self.classes, "the model", self.label_ids)
        _warn_of_absent(samples)
        return samples

    def _thresholds(self, outputs: Outputs) -> np.ndarray:
        if self.thresholds is not None:
            return self.thresholds
        return tag_scores.fitted_thresholds(outputs["label"], outputs["probabilities"])

    def fitted_to(self, outputs: Outputs) -> dict[str, Any]:
        return {"thresholds": self._thresholds(outputs).tolist()}

    def restore(self, saved: Mapping[str, Any], origin: object) -> None:
        super().restore(saved, origin)
        self.thresholds = np.array(stored_numbers(saved, "thresholds", count=len(self.classes), origin=origin))

    def forget_fit(self) -> None:
        self.thresholds = None

    def take_in(self, members: Sequence[Objective], orders: Sequence[list[int]]) -> None:
        fitted = [member.thresholds for member in members if isinstance(member, MultiLabel)]
        self.thresholds = np.mean([np.asarray(own)[order] for own, order in zip(fitted, orders, strict=True)], axis=0)

    def start_head(self, head: nn.Linear, train: Samples) -> None:
        """At each label's frequency. From one half, the first updates would only push rare labels down."""
        if head.bias is not None:
            head.bias.data = torch.tensor((train.labels.sum(axis=0) + 0.5) / (len(train) + 1)).logit().float()

    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        return labels.float()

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

    def export_facts(self) -> dict[str, Any]:
        return {"thresholds": None if self.thresholds is None else self.thresholds.tolist()}

    def per_sample(self, logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        losses = functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
        return {"loss": losses.sum(1), "label": labels.to(torch.int8), **self.predictions(logits, top_k=1)}

    def predictions(self, logits: torch.Tensor, top_k: int) -> dict[str, torch.Tensor]:
        return {"probabilities": self.answers(logits)}

    @functools.cached_property
    def _separator(self) -> str:
        """One that no name holds."""
        return next((mark for mark in _SEPARATORS if not any(mark in name for name in self.names)), "\t")

    def _named(self, chosen: np.ndarray) -> Joined:
        return Joined((self.names[place] for place in np.flatnonzero(chosen)), self._separator)

    def chosen(self, probabilities: np.ndarray) -> Joined:
        """Of one image, by the saved thresholds."""
        return self._named(probabilities >= self.thresholds)

    @functools.cached_property
    def _columns(self) -> list[str]:
        return column_names(self.names, "probability of")

    def output_cells(self, outputs: Outputs, row: int) -> dict[str, float]:
        return dict(zip(self._columns, exactly(outputs["probabilities"][row]), strict=True))

    def true_cells(self, outputs: Outputs, row: int) -> dict[str, Any]:
        return {"true_labels": self._named(outputs["label"][row])}

    def predicted_row(self, outputs: Outputs, row: int) -> dict[str, Any]:
        cells = self.output_cells(outputs, row) if self.writes_every_output else {}
        return {"labels": self.chosen(outputs["probabilities"][row]), **cells}

    def withheld(self, cells: dict[str, Any]) -> dict[str, Any]:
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
            places = np.flatnonzero(outputs["probabilities"][row] >= self.thresholds)
            return separator.join(names[place] for place in places.tolist())

        return f"the labels at the fitted thresholds, with {separator!r} between them", answer

    def details(self, outputs: Outputs) -> dict[str, Any]:
        thresholds = self._thresholds(outputs)
        rows = tag_scores.per_label(outputs["label"], outputs["probabilities"], thresholds=thresholds, names=self.names)
        present = [row["ap"] for row in rows if row["samples"]]
        return {"map_of_present": float(np.mean(present or [0])), "per_label": rows}

    def print_details(self, details: Mapping[str, Any]) -> None:
        rows = details["per_label"]
        if not all(row["samples"] for row in rows):
            log.info(f"map_of_present {details['map_of_present']:.2f}, over the labels that have an image")
        log.info("Scores marked fitted use thresholds that were fitted on validation, and lean high there.")
        if len(rows) > _MOST_LABELS_SHOWN:
            rows = sorted((row for row in rows if row["samples"]), key=lambda row: row["ap"])[:_MOST_LABELS_SHOWN]
            log.info("The labels with the lowest AP (--json has them all):")
        columns = ("label", "ap", "precision", "recall", "f1", "threshold", "f1_fitted", "samples")
        cells = [row | {"threshold": f"{row['threshold']:.3f}"} for row in rows]
        print_table(columns, [[row[column] for column in columns] for row in cells])

    def worst_rows(self, outputs: Outputs) -> np.ndarray:
        wrong = np.flatnonzero(((outputs["probabilities"] >= tag_scores.HALF) != outputs["label"]).any(axis=1))
        return wrong[np.argsort(-outputs["loss"][wrong], kind="stable")]

    def mistake(self, outputs: Outputs, row: int) -> dict[str, Any]:
        said = self._named(outputs["probabilities"][row] >= tag_scores.HALF)
        return {"true": ", ".join(self._named(outputs["label"][row])), "predicted": ", ".join(said)}

    def for_python(self, model: ImageModel, device: torch.device) -> Tagger:
        return Tagger(model, device, self.chosen)


OBJECTIVE = MultiLabel


def create_task(settings: TrainSettings, *, on_gpu: bool, resuming: bool, objects: Objects = NO_OBJECTS) -> ImageTask:
    return create_image_task(MultiLabel, settings, on_gpu=on_gpu, resuming=resuming, objects=objects)


def open_model(settings: InferenceSettings, folder: Path | None, own_module: Any) -> SavedImageModel:
    return SavedImageModel(load_image_model(MultiLabel, settings, folder=folder, own_module=own_module))

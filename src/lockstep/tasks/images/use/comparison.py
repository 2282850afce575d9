"""Scores two image models on the same images, and tells whether the second is better."""

import copy
import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from lockstep.config.commands import CompareSettings, EvaluateSettings
from lockstep.config.task_kinds import task_kind
from lockstep.data.bands import as_rgb
from lockstep.data.classes import BY_PLACE
from lockstep.data.history import TOO_HIGH
from lockstep.engine.protocol import GROUP, Forward, Metric, Outputs, Scored
from lockstep.engine.uncertainty import paired_interval, take_rows
from lockstep.formats.marks import explain_marks
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.tasks.card import thumbnail
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.use.inference import ImageEvaluation, SavedImageModel
from lockstep.tasks.registry import open_model

FORMAT_VERSION = 1
_NEVER = -1e4  # the logit of a class that a model lacks
_LEAST_CHANGE = 0.25  # of an image's errors, which for numbers are in deviations
_MOST_PICTURES = 60
_SAME_HOLDOUT = "For two runs to hold out the same images, train them with one --holdout-seed."


@dataclass(frozen=True, kw_only=True)
class _Aligned(ImageModel):
    """A model with its outputs in another order, and with some that it never gives."""

    own: ImageModel
    places: list[int]  # of each output among those of `own`, or -1

    @property
    def parts(self) -> Sequence[ImageModel]:
        return self.own.parts

    def logits(self, network: Forward, images: torch.Tensor) -> torch.Tensor:
        return functional.pad(self.own.logits(network, images), (0, 1), value=_NEVER)[:, self.places]


def _align(model: ImageModel, classes: list[str]) -> ImageModel:
    place_of = {name: place for place, name in enumerate(model.objective.classes)}
    places = [place_of.get(name, -1) for name in classes]
    objective = copy.copy(model.objective)
    objective.reorder(classes, places)
    shared = {field.name: getattr(model, field.name) for field in dataclasses.fields(ImageModel)}
    shared["objective"] = objective
    return _Aligned(**shared, own=model, places=places)


def _open_image_model(settings: EvaluateSettings) -> ImageModel:
    saved = open_model(settings, settings.model_code)
    if not isinstance(saved, SavedImageModel):
        raise UsageError(f"{settings.checkpoint} is no model of whole images. Score it with `lockstep evaluate`.")
    return saved.model


def _open_evaluation(model: ImageModel, settings: EvaluateSettings) -> ImageEvaluation:
    def is_true_here(record: logging.LogRecord) -> bool:
        return TOO_HIGH not in record.getMessage()  # such images are left out

    log.addFilter(is_true_here)
    try:
        (evaluation,) = SavedImageModel(model).evaluations(settings).values()
    finally:
        log.removeFilter(is_true_here)
    return evaluation


def open_evaluations(each: Sequence[EvaluateSettings]) -> list[ImageEvaluation]:
    """With the same outputs in the same order."""
    models = list(map(_open_image_model, each))
    first, second = (model.objective for model in models)
    if first.task != second.task:
        raise UsageError(f"A is for {first.task}, and B for {second.task}. Give two models of one task.")
    unshared = sorted(set(first.classes) ^ set(second.classes))
    if unshared and first.label_kind.holds == "numbers":
        raise UsageError(f"Only one of the models gives {some(unshared)}. Score each with `lockstep evaluate`.")
    differ = first.classes != second.classes
    if differ:
        models = [_align(model, list(dict.fromkeys([*first.classes, *second.classes]))) for model in models]
    evaluations = []
    for model, settings in zip(models, each, strict=True):
        evaluation = _open_evaluation(model, settings)
        if differ and any(fact.startswith(BY_PLACE) for fact in evaluation.val_data.samples.reading.facts):
            raise UsageError(
                f"The labels of {settings.data} are numbers, which the two models count in other ways. Write the "
                "classes' names in their place."
            )
        evaluations.append(evaluation)
    return evaluations


class Comparison:
    """Refuses what it can before any image is scored."""

    def __init__(self, evaluations: Sequence[ImageEvaluation], settings: CompareSettings) -> None:
        self._evaluations = evaluations
        self._settings = settings
        self._objective = evaluations[0].model.objective
        self._metric = self._find_metric()
        unseen = [self._list_unseen(*pair) for pair in zip(evaluations, settings.models, strict=True)]
        self._indices = [[own[name] for name in unseen[0] if name in unseen[1]] for own in unseen]
        if len(self._indices[0]) < 2:
            raise UsageError(
                f"One model or the other trained on nearly all of {settings.data}. Give images that neither has seen. "
                f"{_SAME_HOLDOUT}"
            )

    def _find_metric(self) -> Metric:
        objective = self._objective
        # A model's loss is boundless for a class that it lacks, and for numbers is in its own deviations.
        metrics = {metric.name: metric for metric in objective.metrics if metric.has_interval}
        if isinstance(self._evaluations[0].model, _Aligned):
            metrics.pop("top5", None)  # a class that a small model lacks would be among its five
        has_several_units = objective.label_kind.holds == "numbers" and len(objective.classes) > 1
        name = self._settings.eval_metric or ("r2" if has_several_units else task_kind(objective.task).metric)
        if name not in metrics:
            raise UsageError(f"--eval-metric {name} cannot compare these models. Give one of: {', '.join(metrics)}.")
        return metrics[name]

    def _list_unseen(self, evaluation: ImageEvaluation, model: str) -> dict[str, int]:
        """Each image's index, by its name."""
        if any(weights.any() for weights in evaluation.overlap.estimates):
            raise UsageError(
                f"{model} trained on some images of {self._settings.data}, and records too few of its many to tell "
                "which. Give images that neither model has seen."
            )
        samples = evaluation.val_data.samples
        return {samples.name(index): index for index in np.flatnonzero(evaluation.overlap.certain == 0).tolist()}

    def _pair_rows(self, scored: Sequence[Scored]) -> list[Outputs]:
        """Of the images that both could read, with A's groups."""
        pairs = list(zip(self._indices, (own.outputs for own in scored), strict=True))
        is_read = np.all([np.isin(indices, outputs["indices"]) for indices, outputs in pairs], axis=0)
        first, second = (
            take_rows(outputs, np.searchsorted(outputs["indices"], np.array(indices)[is_read]))
            for indices, outputs in pairs
        )
        if not np.array_equal(first["label"], second["label"], equal_nan=first["label"].dtype.kind == "f"):
            raise UsageError(
                f"The two runs read other labels from {self._settings.data}. Name the right ones with --label-column."
            )
        return [first, second | {GROUP: first[GROUP]}]

    def _describe_model(self, side: int, scored: Scored, outputs: Outputs) -> dict[str, Any]:
        model = self._evaluations[side].model
        return {
            "model": self._settings.models[side],
            "score": float(self._metric.compute(outputs)),
            "parameters": sum(parameter.numel() for parameter in model.network.parameters()),
            "flops": model.count_flops(),
            "images_per_s": scored.samples / scored.seconds,
        }

    def _tabulate(self, columns: np.ndarray, errors: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        """Each class, label or target, with the largest change first."""
        counts = np.bincount(columns)
        first, second = (np.bincount(columns, own) / counts.clip(1) for own in errors)
        order = np.argsort(-np.abs(second - first) * counts, kind="stable")
        names = self._objective.names
        return [
            {"name": names[place], "samples": int(counts[place]), "a": float(first[place]), "b": float(second[place])}
            for place in order[counts[order] > 0]
        ]

    def _draw(self, rows: np.ndarray, sides: Sequence[Outputs]) -> list[dict[str, str]]:
        images = self._evaluations[0].val_data
        pictures = []
        for row in rows[: _MOST_PICTURES if self._settings.html else 0]:
            first, second = (
                own.model.presenter.mistake(outputs, row) for own, outputs in zip(self._evaluations, sides, strict=True)
            )
            index = sides[0]["indices"][[row]]
            said = {"true": first["true"], "a": first["predicted"], "b": second["predicted"]}
            for pixels in images.load(index)["images"].numpy():
                pictures.append({"image": thumbnail(as_rgb(pixels)), "path": images.samples.name(index[0]), **said})
        return pictures

    def _list_cautions(self, samples: int) -> list[str]:
        names = {own.val_data.samples.name(index) for own in self._evaluations for index in range(len(own.val_data))}
        lines = explain_marks({"marks": list(dict.fromkeys(mark for own in self._evaluations for mark in own.marks))})
        if len(names) > samples:
            lines.append(f"Left out: {len(names) - samples:,} images that A or B trained on, or that cannot be read.")
        if all(own.model.history.holdout and len(own.val_data) < len(names) for own in self._evaluations):
            lines.append(_SAME_HOLDOUT)
        for side, evaluation in zip("AB", self._evaluations, strict=True):
            is_recorded = all(sketch.is_whole for sketch in evaluation.model.history.trained)
            if not (is_recorded or evaluation.model.objective.was_fitted_here):
                lines.append(f"{side} records only a sample of its training images, so a few of them may be scored.")
            places = getattr(evaluation.model, "places", ())
            if lacking := [name for name, place in zip(self._objective.names, places, strict=False) if place < 0]:
                lines.append(f"{side} cannot know {some(lacking)}, and so is wrong wherever that is the answer.")
        return lines

    def conclude(self, scored: Sequence[Scored]) -> tuple[dict[str, Any], dict[str, list[dict[str, str]]]]:
        """The result for --json, and the pictures for --html."""
        metric = self._metric
        sides = self._pair_rows(scored)
        samples = len(sides[0]["indices"])
        first, second = (self._describe_model(side, scored[side], sides[side]) for side in (0, 1))
        if (ends := paired_interval(metric, sides[1], sides[0])) is None:
            raise UsageError(f"These {samples:,} images give {metric.name} no interval. Give more, of several groups.")
        verdict = (
            "better" if min(map(metric.signed, ends)) > 0 else "worse" if max(map(metric.signed, ends)) < 0 else "same"
        )
        (rows, columns, before), (_, _, after) = (self._objective.measure_errors(outputs) for outputs in sides)
        gains = np.bincount(rows, before - after, minlength=samples)
        order = np.argsort(-np.abs(gains), kind="stable")
        changed = {"fixed": order[gains[order] > _LEAST_CHANGE], "broken": order[gains[order] < -_LEAST_CHANGE]}
        difference = second["score"] - first["score"]
        words = {"better": "is better than", "worse": "is worse than", "same": "cannot be told apart from"}[verdict]
        sentence = (
            f"B {words} A: {metric.name} {metric.spell(second['score'])} against {metric.spell(first['score'])}, a "
            f"difference of {metric.spell(difference)} (95% interval {' to '.join(map(metric.spell, ends))}). Of "
            f"{samples:,} images, it fixes {len(changed['fixed']):,} and breaks {len(changed['broken']):,}."
        )
        result = {
            "format_version": FORMAT_VERSION,
            "metric": metric.name,
            "verdict": verdict,
            "difference": difference,
            "low": ends[0],
            "high": ends[1],
            **{name: len(own) for name, own in changed.items()},
            "samples": samples,
            "a": first,
            "b": second,
            "errors": self._objective.name_of_errors,
            "by_output": self._tabulate(columns, (before, after)),
            "cautions": self._list_cautions(samples),
            "sentence": sentence,
        }
        return result, {name: self._draw(own, sides) for name, own in changed.items()}

"""What frozen features say of a data set, for `check --labels`: likely wrong labels, near-duplicates and outliers."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from lockstep.config.commands import FEATURE_MODEL, CheckSettings, EmbedSettings
from lockstep.data.bands import as_rgb
from lockstep.data.batches import EvalImages, label_tensor
from lockstep.data.decode import read_picture
from lockstep.data.intensity import Bands
from lockstep.data.near_duplicates import SIDE, directions, near_duplicates, nearest, sketch
from lockstep.data.range_finding import DeepImages
from lockstep.data.samples import ArrayStore, Samples
from lockstep.engine.protocol import Runner
from lockstep.formats.ownership import is_trained_folder
from lockstep.nets.classifiers import find_architecture
from lockstep.support.console import log
from lockstep.support.errors import UsageError
from lockstep.support.machine import parallel_map, usable_cores
from lockstep.tasks.card import thumbnail
from lockstep.tasks.images.features import Features, cross_validation, examples_of
from lockstep.tasks.images.loading import require_known_input
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.objectives.base import Objective
from lockstep.tasks.images.use.inference import SavedImageModel
from lockstep.tasks.registry import open_model

_JUDGED = ("train", "val")  # the labels of any other split need not mean the same
_FOLDS = 10
_WEIGHT_OF_A_DOUBTED_LABEL = 0.02
_NEIGHBOURS = 3  # that each image is compared with
_OUTLIER_DEVIATIONS = 4.0
_WRONG_NUMBER_DEVIATIONS = 3.0
_DEVIATIONS_PER_MEDIAN_ERROR = 1.4826  # of a normal distribution
_MOST_SHOWN = 120  # of each kind
_MOST_COPIES_SHOWN = 6  # of one image


def feature_settings(settings: CheckSettings) -> EmbedSettings:
    if settings.model and is_trained_folder(Path(settings.model)):
        return EmbedSettings(checkpoint=settings.model, img_size=settings.img_size)
    return EmbedSettings(model=settings.model or FEATURE_MODEL, pretrained=True, img_size=settings.img_size)


@dataclass(frozen=True)
class Pool:
    """The readable images of all splits, end to end."""

    splits: dict[str, Samples]
    features: np.ndarray
    model: ImageModel

    @classmethod
    def of(cls, splits: Mapping[str, Samples], model: ImageModel, runner: Runner) -> Self:
        readable = {}
        features = []
        for split, samples in splits.items():
            scorer = Features(model, EvalImages(samples, model.preprocessing))
            batches = runner.stream(scorer, f"Features of {split}") if len(samples) else ()
            if parts := [outputs for outputs, _ in batches if outputs]:
                readable[split] = samples.take(np.concatenate([part["indices"] for part in parts]))
                features += [part["features"] for part in parts]
        if not features:
            raise UsageError("None of the images can be read. Check without --labels to see why.")
        return cls(readable, np.concatenate(features), model)

    def _place(self, row: int) -> tuple[str, Samples, int]:
        for split, samples in self.splits.items():
            if row < len(samples):
                return split, samples, row
            row -= len(samples)
        raise IndexError(row)

    def described(self, row: int) -> dict[str, Any]:
        split, samples, index = self._place(row)
        given = samples.kind.spelled(samples.labels[index], samples.classes)
        return {"path": samples.name(index), "split": split, "given": given}

    def pixels(self, row: int) -> np.ndarray:
        _, samples, index = self._place(row)
        return as_rgb(read_picture(samples.read, index, intensity=self.model.preprocessing.intensity).pixels())


@dataclass(frozen=True)
class Review:
    """Each finding is by its row in the pool."""

    pool: Pool
    suspects: dict[int, dict[str, Any]]  # most suspect first
    copies: list[np.ndarray]  # those across splits first
    outliers: dict[int, dict[str, Any]]

    def crosses_splits(self, rows: np.ndarray) -> bool:
        return len({self.pool.described(row)["split"] for row in rows}) > 1

    def to_json(self) -> dict[str, Any]:
        def paths(rows: np.ndarray) -> list[str]:
            return [self.pool.described(row)["path"] for row in rows]

        return {
            "suspect_labels": [self.pool.described(row) | found for row, found in self.suspects.items()],
            "suggestions_are": "model-labelled",
            "near_duplicates": list(map(paths, self.copies)),
            "near_duplicates_across_splits": list(map(paths, filter(self.crosses_splits, self.copies))),
            "outliers": [self.pool.described(row) | found for row, found in self.outliers.items()],
        }

    def to_page(self) -> dict[str, Any]:
        """The first of each kind, with their pictures."""

        def shown(row: int) -> dict[str, Any]:
            return self.pool.described(row) | {"image": thumbnail(self.pool.pixels(row))}

        return {
            "images": len(self.pool.features),
            "suspects": [shown(row) | self.suspects[row] for row in list(self.suspects)[:_MOST_SHOWN]],
            "copies": [list(map(shown, rows[:_MOST_COPIES_SHOWN])) for rows in self.copies[:_MOST_SHOWN]],
            "outliers": list(map(shown, list(self.outliers)[:_MOST_SHOWN])),
        }


def _out_of_fold(objective: Objective, samples: Samples, features: np.ndarray) -> tuple[np.ndarray, dict[int, Any]]:
    """Each row's loss, which is NaN if it could not be held out; and by row, the answers that were wrong."""

    presenter = objective.create_presenter()

    def fitted_with(weights: np.ndarray) -> tuple[np.ndarray, dict[int, Any]]:
        found = cross_validation(objective, samples, examples_of(objective, samples, features, weights), folds=_FOLDS)
        losses = np.full(len(samples), np.nan, np.float32)
        answers = {}
        for logits, rows in found.by_fold():
            tensors = objective.per_sample(torch.from_numpy(logits), label_tensor(samples.labels[rows]))
            outputs = {name: tensor.numpy() for name, tensor in tensors.items()}
            losses[rows] = outputs["loss"]
            for place in presenter.worst_rows(outputs):
                answers[int(rows[place])] = presenter.mistake(outputs, place)["predicted"]
        return losses, answers

    weights = np.ones(len(samples))
    losses, answers = fitted_with(weights)
    if samples.kind.holds != "class":
        return losses, answers
    # Wrong labels mislead the fit too. So it is made again, almost without those that it finds less likely than chance.
    weights[losses > math.log(len(objective.classes))] = _WEIGHT_OF_A_DOUBTED_LABEL
    return fitted_with(weights)


def _suspects(pool: Pool, objective: Objective, copies: list[np.ndarray]) -> dict[int, dict[str, Any]]:
    parts = [samples for split, samples in pool.splits.items() if split in _JUDGED]
    if not parts:
        return {}
    labels = np.concatenate([samples.labels for samples in parts])
    # Copies share a row, and so a fold. Otherwise each would vouch for the other's label.
    owners = np.arange(len(labels))
    for group in copies:
        owners[group[group < len(labels)]] = group[0]
    samples = Samples(ArrayStore(np.zeros(0), "all splits"), owners, labels, parts[0].classes, kind=parts[0].kind)
    losses, answers = _out_of_fold(objective, samples, pool.features[: len(labels)])
    wrong = np.array(list(answers), np.int64)
    if samples.kind.holds == "numbers" and len(wrong):  # every number is a little wrong
        wrong = wrong[losses[wrong] > _WRONG_NUMBER_DEVIATIONS**2 * np.nanmean(losses)]
    ordered = wrong[np.argsort(-losses[wrong], kind="stable")]
    return {row: {"suggested": answers[row], "loss": float(losses[row])} for row in ordered.tolist()}


def _outliers(distances: np.ndarray) -> dict[int, dict[str, Any]]:
    """By the distance to the farthest of the neighbours, so that a stray image's copy does not hide it."""
    if not distances.size:
        return {}
    loneliness = distances[:, -1]
    typical = np.median(loneliness)
    deviation = _DEVIATIONS_PER_MEDIAN_ERROR * np.median(np.abs(loneliness - typical))
    rows = np.flatnonzero(loneliness > typical + _OUTLIER_DEVIATIONS * deviation)
    ordered = rows[np.argsort(-loneliness[rows], kind="stable")]
    return {int(row): {"distance": float(loneliness[row])} for row in ordered}


def _feature_model(settings: EmbedSettings, train: Samples, bands: Bands | None) -> ImageModel:
    if settings.model:
        require_known_input(find_architecture(settings.model), "--model")
    saved = open_model(settings, model_code=None)
    if not isinstance(saved, SavedImageModel):
        raise UsageError(f"--model {settings.checkpoint} gives no features of whole images. Give another.")
    model = saved.model
    if model.preprocessing.intensity:
        return model
    intensity = dataclasses.replace(bands, is_folded=True) if bands else DeepImages.of(train).best_range()
    preprocessing = dataclasses.replace(model.preprocessing, intensity=intensity)
    return dataclasses.replace(model, preprocessing=preprocessing)


def review(
    splits: Mapping[str, Samples],
    objective: Objective | None,
    settings: EmbedSettings,
    runner: Runner,
    bands: Bands | None = None,
) -> Review:
    """`splits` begins with train and val. With no `objective`, their labels do not mean the same."""
    pool = Pool.of(splits, _feature_model(settings, splits["train"], bands), runner)
    log.info(f"The features are those of {settings.model or settings.checkpoint}, at {pool.model.preprocessing.size}.")
    count = len(pool.features)
    sketches = parallel_map(lambda row: sketch(pool.pixels(row)), range(count), usable_cores(), chunk=16)
    neighbours, distances = nearest(directions(pool.features, pool.features.mean(0)), count=_NEIGHBOURS)
    copies = near_duplicates(np.fromiter(sketches, (np.uint8, (SIDE, SIDE)), count), neighbours)
    if objective is None:
        log.warning("Wrong labels are not looked for until the faults of the classes are mended.")
    found = Review(pool, _suspects(pool, objective, copies) if objective else {}, copies, _outliers(distances))
    copies.sort(key=found.crosses_splits, reverse=True)
    return found

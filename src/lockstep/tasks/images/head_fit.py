"""Fits a network's head to frozen features, so that training starts from the best that freezing gives."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from lockstep.console import log
from lockstep.data.batches import EvalImages, label_tensor
from lockstep.data.samples import Samples
from lockstep.engine.protocol import Fault, Outputs, Score
from lockstep.tasks.images.features import at_most, features_of
from lockstep.tasks.images.linear import CrossValidation, Examples, cross_validated, fitted, inner_folds
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.objective import Objective

_MOST_IMAGES_BEFORE_TRAINING = 5000
_MOST_IMAGES_OF_A_PROBE = 50_000
_MOST_IMAGES_CROSS_VALIDATED = 5000
_FOLDS = 4
_ROWS_AT_ONCE = 256


def examples_of(objective: Objective, samples: Samples, features: np.ndarray, weights: np.ndarray) -> Examples:
    """Their targets are sparse, since most of an image's are zero where there are many classes or labels."""
    parts = np.array_split(np.arange(len(samples)), math.ceil(len(samples) / _ROWS_AT_ONCE))
    targets = [sparse.csr_array(objective.targets(label_tensor(samples.labels[rows])).numpy()) for rows in parts]
    return Examples(features, sparse.vstack(targets, format="csr"), weights.astype(np.float32))


def cross_validation(objective: Objective, samples: Samples, examples: Examples, *, folds: int) -> CrossValidation:
    assert objective.linear_fits

    def losses(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return objective.per_sample(torch.from_numpy(logits), label_tensor(samples.labels[rows]))["loss"].numpy()

    return cross_validated(objective.linear_fits, examples, folds=inner_folds(samples, folds), losses=losses)


@dataclass(frozen=True, kw_only=True)
class HeadFit:
    model: ImageModel
    train: EvalImages
    class_weights: np.ndarray | None  # as the loss and the sampler favour each class
    body: str | None  # as `features_of` takes it
    is_final: bool  # no training follows

    def _strength(self, samples: Samples, examples: Examples) -> float:
        rows = np.arange(0, len(samples), math.ceil(len(samples) / _MOST_IMAGES_CROSS_VALIDATED))
        objective = self.model.objective
        return cross_validation(objective, samples.take(rows), examples.take(rows), folds=_FOLDS).strength

    @property
    def chosen(self) -> np.ndarray:
        return at_most(self.train, _MOST_IMAGES_OF_A_PROBE if self.is_final else _MOST_IMAGES_BEFORE_TRAINING)

    def unreadable(self, outputs: Outputs) -> list[Fault]:
        """The files for which `run` gave no features."""
        missing = np.setdiff1d(self.chosen, outputs["indices"])
        return [fault for index in missing for fault in self.train.load(np.array([index]))["faults"]]

    def run(self, score: Score, whose: str = "the") -> Outputs:
        """Returns the features."""
        model = self.model
        assert model.objective.linear_fits
        outputs = features_of(model, self.train, self.chosen, score=score, title="training features", body=self.body)
        samples = self.train.samples.take(outputs["indices"])
        weights = np.ones(len(samples)) if self.class_weights is None else self.class_weights[samples.labels]
        examples = examples_of(model.objective, samples, outputs["features"], weights)
        strength = self._strength(samples, examples)
        linear = fitted(model.objective.linear_fits, examples, strength)
        model.head.assign(model.network, torch.from_numpy(linear.weight), torch.from_numpy(linear.bias))
        log.info(
            f"Fitted {whose} head to the frozen features of {len(samples):,} of the {len(self.train):,} training "
            f"images, at the C of {strength:g} that cross-validation chose."
        )
        return outputs

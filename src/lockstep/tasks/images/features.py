"""The features of images, which are what a head is given: fitting a head to them, and telling an unfamiliar image."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from scipy import sparse
from torch import nn

from lockstep.data.batches import EvalImages, label_tensor
from lockstep.data.holdout import subsample
from lockstep.data.near_duplicates import directions, nearest
from lockstep.data.samples import Samples
from lockstep.engine.protocol import Batch, EvalData, Fault, Forward, Outputs, Score
from lockstep.formats.ownership import FAMILIAR
from lockstep.support.console import log
from lockstep.support.errors import UsageError, brief
from lockstep.support.files import require_version
from lockstep.support.tensors import portable_state
from lockstep.tasks.images.model import ImageModel, OnImages
from lockstep.tasks.images.objectives.base import Objective
from lockstep.tasks.images.objectives.linear import CrossValidation, Examples, cross_validated, fit_linear, inner_folds

FORMAT_VERSION = 1
MOST_TRAINING_IMAGES = 1000
MOST_VALIDATION_IMAGES = 250
_SHARE_ACCEPTED = 0.95  # of the validation images
_ROUNDING = 1e-4  # or the image at the limit would fall on either side, by the batch that it comes in

_MOST_IMAGES_BEFORE_TRAINING = 5000
_MOST_IMAGES_OF_A_PROBE = 50_000
_MOST_IMAGES_CROSS_VALIDATED = 5000
_FOLDS = 4
_ROWS_AT_ONCE = 256


class Features(OnImages):
    def score(self, network: Forward, batch: Batch) -> dict[str, torch.Tensor]:
        _, features = self.model.logits_and_features(network, batch["images"])
        return {"features": features, "remarks": torch.from_numpy(batch["remarks"])}


@dataclass(frozen=True)
class _Chosen(EvalData):
    """Some images, whose batches keep the indices that they have among all."""

    images: EvalImages
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def shared_bytes(self, count: int) -> int:
        return self.images.shared_bytes(count)

    def load(self, indices: np.ndarray) -> Batch:
        return self.images.load(self.indices[indices])


class _ChosenFeatures(Features):
    def __init__(self, model: ImageModel, chosen: _Chosen) -> None:
        super().__init__(model, chosen.images)
        self._chosen = chosen

    @property
    def val_data(self) -> _Chosen:  # type: ignore[override]
        return self._chosen


def at_most(images: EvalImages, count: int) -> np.ndarray:
    """Indices that keep the classes' shares. No run's seed has a say, so that all runs share the features."""
    return np.flatnonzero(np.isin(images.samples.rows, subsample(images.samples, count, seed=0).rows))


def features_of(
    model: ImageModel, images: EvalImages, indices: np.ndarray, *, score: Score, title: str, body: str | None
) -> Outputs:
    """Of those that can be read. With `body`, which stands for all of the network but its weights, they are cached."""
    key = None
    if body and images.samples.store.can_be_cached:
        chosen = xxhash.xxh3_128_hexdigest(images.samples.rows[indices].tobytes() + indices.tobytes())
        source = (images.samples.store.location, images.samples.stamp, images.shrunk and images.shrunk.path.name)
        weights = weights_digest(model.network, without=model.head.name)
        key = ascii((body, model.preprocessing, model.tta, source, chosen, weights))
    return score(_ChosenFeatures(model, _Chosen(images, indices)), title, key)


def weights_digest(network: nn.Module, without: str | None = None) -> str:
    """`without` names a layer."""
    digest = xxhash.xxh3_128()
    for name, tensor in portable_state(network.state_dict()).items():
        if name.rpartition(".")[0] != without:
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def rows_of(known: Outputs | None, indices: np.ndarray) -> np.ndarray | None:
    """The features of `indices`, if all are among those that `features_of` gave."""
    if known is None or not np.isin(indices, known["indices"]).all():
        return None
    return known["features"][np.searchsorted(known["indices"], indices)]


@dataclass(frozen=True)
class Familiar:
    centre: np.ndarray
    known: np.ndarray  # the directions of training images
    limit: float  # of the distance to the nearest

    @classmethod
    def of(cls, train_features: np.ndarray, val_features: np.ndarray) -> Self:
        centre = train_features.mean(0)
        known = directions(train_features, centre).astype(np.float16)
        distances = cls(centre, known, limit=0).distances(val_features)
        return cls(centre, known, limit=float(np.quantile(distances, _SHARE_ACCEPTED, method="higher")) + _ROUNDING)

    def distances(self, features: np.ndarray) -> np.ndarray:
        return nearest(directions(features, self.centre), self.known.astype(np.float32))[1][:, 0]

    def to_bytes(self) -> bytes:
        arrays = {"centre": self.centre, "known": self.known, "limit": np.array([self.limit])}
        return save(arrays, metadata={"format_version": str(FORMAT_VERSION)})

    @classmethod
    def read(cls, folder: Path | None) -> Self:
        if folder is None or not (folder / FAMILIAR).is_file():
            raise UsageError(
                f"--unknown needs the {FAMILIAR} of one model, which a run puts into best/ when it finishes. Give "
                "such a run as --checkpoint. If a run lacks it, train it again with --resume auto, which adds the file."
            )
        try:
            with safe_open(folder / FAMILIAR, "numpy") as file:
                require_version((file.metadata() or {}).get("format_version"), str(FORMAT_VERSION), folder / FAMILIAR)
                return cls(file.get_tensor("centre"), file.get_tensor("known"), float(file.get_tensor("limit")[0]))
        except (SafetensorError, OSError) as error:
            raise UsageError(f"Cannot read {folder / FAMILIAR}: {brief(error)}. Restore the file.") from error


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
        quickly = functools.partial(score, for_training=True)
        outputs = features_of(model, self.train, self.chosen, score=quickly, title="training features", body=self.body)
        samples = self.train.samples.take(outputs["indices"])
        weights = np.ones(len(samples)) if self.class_weights is None else self.class_weights[samples.labels]
        examples = examples_of(model.objective, samples, outputs["features"], weights)
        strength = self._strength(samples, examples)
        linear = fit_linear(model.objective.linear_fits, examples, strength)
        model.head.assign(model.network, torch.from_numpy(linear.weight), torch.from_numpy(linear.bias))
        log.info(
            f"Fitted {whose} head to the frozen features of {len(samples):,} of the {len(self.train):,} training "
            f"images, at the C of {strength:g} that cross-validation chose."
        )
        return outputs

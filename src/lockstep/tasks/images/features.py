"""The features of images, which are what a head is given, and how they tell an unfamiliar image."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import nn

from lockstep.data.batches import EvalImages
from lockstep.data.holdout import subsample
from lockstep.data.near_duplicates import directions, nearest
from lockstep.engine.protocol import Batch, EvalData, Forward, Outputs, Score
from lockstep.formats.ownership import FAMILIAR
from lockstep.support.errors import UsageError, brief
from lockstep.support.files import require_version
from lockstep.support.tensors import portable_state
from lockstep.tasks.images.model import ImageModel, OnImages

FORMAT_VERSION = 1
MOST_TRAINING_IMAGES = 1000
MOST_VALIDATION_IMAGES = 250
_SHARE_ACCEPTED = 0.95  # of the validation images
_ROUNDING = 1e-4  # or the image at the limit would fall on either side, by the batch that it comes in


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


def _find_limit(distances: np.ndarray) -> float:
    return float(np.quantile(distances, _SHARE_ACCEPTED, method="higher")) + _ROUNDING


@dataclass(frozen=True)
class Familiar:
    centre: np.ndarray
    known: np.ndarray  # the directions of training images
    limit: float  # of the distance to the nearest

    @classmethod
    def of(cls, train_features: np.ndarray, val_features: np.ndarray) -> Self:
        centre = train_features.mean(0)
        known = directions(train_features, centre).astype(np.float16)
        return cls(centre, known, limit=_find_limit(cls(centre, known, limit=0).distances(val_features)))

    @classmethod
    def of_groups(cls, features: np.ndarray, groups: np.ndarray) -> Self:
        """With no validation images, each training image stands in for one, against the other groups."""
        centre = features.mean(0)
        known = directions(features, centre)
        distances = 1 - np.where(groups[:, None] == groups, -1, known @ known.T).max(1)
        return cls(centre, known.astype(np.float16), limit=_find_limit(distances))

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

"""The features of images: what a model's head is given."""

from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import nn

from lockstep.data.batches import EvalImages
from lockstep.data.subsets import capped
from lockstep.engine.protocol import Batch, EvalData, Forward, Outputs, Score
from lockstep.tasks.images.model import ImageModel, OnImages
from lockstep.tensors import portable_state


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
    return np.flatnonzero(np.isin(images.samples.rows, capped(images.samples, count, seed=0).rows))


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

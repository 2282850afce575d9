"""What `lockstep.load` gives for an image model."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from lockstep.data.in_memory import ImageLike
from lockstep.data.sources.opening import each_picture
from lockstep.support.errors import UsageError
from lockstep.support.global_state import tf32
from lockstep.support.tensors import to_channels_last
from lockstep.tasks.images.model import ImageModel

_BATCH_SIZE = 16


@dataclass(frozen=True)
class Prediction:
    label: str
    probability: float
    top_k: tuple[tuple[str, float], ...]
    """(label, probability) pairs, most probable first."""


@dataclass(frozen=True)
class Tags:
    labels: tuple[str, ...]
    """Those that reach their thresholds."""
    probabilities: dict[str, float]
    """Of every label."""


class _Predictor:
    def __init__(self, model: ImageModel, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._names = model.objective.names
        model.network.to(device).eval()
        if model.takes_channels_last:
            to_channels_last(model.network)

    def _pixels(self, images: ImageLike | Iterable[ImageLike]) -> Iterator[torch.Tensor]:
        preprocessing = self._model.preprocessing
        crops = map(preprocessing.crop, each_picture(images, preprocessing.intensity))
        while batch := list(itertools.islice(crops, _BATCH_SIZE)):
            yield torch.from_numpy(np.stack(batch)).to(self._device)

    def _batches(self, images: ImageLike | Iterable[ImageLike], top_k: int = 1) -> Iterator[dict[str, torch.Tensor]]:
        model = self._model
        for pixels in self._pixels(images):
            with torch.no_grad(), tf32(False):
                outputs = model.objective.predictions(model.logits(model.network, pixels), top_k)
            yield outputs

    def embed(self, images: ImageLike | Iterable[ImageLike]) -> np.ndarray:
        """One row of float32 features an image: what the head is given. Takes what `predict` takes."""
        model = self._model
        rows = []
        for pixels in self._pixels(images):
            with torch.no_grad(), tf32(False):
                rows.append(model.logits_and_features(model.network, pixels)[1].cpu().numpy())
        return np.concatenate(rows) if rows else np.zeros((0, 0), np.float32)


class Classifier(_Predictor):
    """From `lockstep.load`, for a model with one label an image."""

    @property
    def classes(self) -> list[str]:
        return list(self._names)

    def predict(self, images: ImageLike | Iterable[ImageLike], top_k: int = 3) -> list[Prediction]:
        """One prediction an image, in order. Takes paths, Pillow images, arrays and tensors, or one folder.

        An array or tensor holds RGB pixels, as uint8 or as floats from 0 to 1, and is not normalized. If the model
        has an intensity range, any but uint8 holds values as its training files did. An unreadable file raises
        UsageError, since a gap would put the results out of step with the images.
        """
        if top_k < 1:
            raise UsageError(f"top_k must be 1 or more, and is {top_k}.")
        predictions = []
        for top in self._batches(images, top_k):
            for classes, shares in zip(top["classes"].tolist(), top["probabilities"].tolist(), strict=True):
                pairs = tuple((self._names[index], share) for index, share in zip(classes, shares, strict=True))
                predictions.append(Prediction(*pairs[0], top_k=pairs))
        return predictions


class Tagger(_Predictor):
    """From `lockstep.load`, for a multilabel model."""

    @property
    def labels(self) -> list[str]:
        return list(self._names)

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[Tags]:
        """Takes what `Classifier.predict` takes."""
        tags = []
        for outputs in self._batches(images):
            probabilities = outputs["probabilities"].cpu().numpy().astype(np.float64)
            for row, shares in enumerate(probabilities.tolist()):
                chosen = self._model.presenter.predicted_row({"probabilities": probabilities}, row)["labels"]
                tags.append(Tags(tuple(chosen), dict(zip(self._names, shares, strict=True))))
        return tags


class Regressor(_Predictor):
    """From `lockstep.load`, for a regression model."""

    @property
    def targets(self) -> list[str]:
        return list(self._names)

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[dict[str, float]]:
        """Each image's numbers by target, in their own units. Takes what `Classifier.predict` takes."""
        rows = (values for outputs in self._batches(images) for values in outputs["values"].tolist())
        return [dict(zip(self._names, values, strict=True)) for values in rows]


# By what a model's labels hold.
PREDICTORS = {"class": Classifier, "tags": Tagger, "numbers": Regressor}

"""What `lockstep.load` gives for a model with one label an image."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from lockstep.data.in_memory import ImageLike
from lockstep.data.sources.photos import each_picture
from lockstep.errors import UsageError
from lockstep.kernels import tf32
from lockstep.tasks.images.model import ImageModel
from lockstep.tensors import to_channels_last

_BATCH_SIZE = 16


@dataclass(frozen=True)
class Prediction:
    label: str
    probability: float
    top_k: tuple[tuple[str, float], ...]
    """(label, probability) pairs, most probable first."""


class Classifier:
    """From `lockstep.load`."""

    def __init__(self, model: ImageModel, device: torch.device) -> None:
        self._model = model
        self._device = device
        model.network.to(device).eval()
        if model.takes_channels_last:
            to_channels_last(model.network)

    @property
    def classes(self) -> list[str]:
        return list(self._model.objective.names)

    def _predict_batch(self, crops: list[np.ndarray], top_k: int) -> list[Prediction]:
        model = self._model
        with torch.no_grad(), tf32(False):
            logits = model.logits(model.network, torch.from_numpy(np.stack(crops)).to(self._device))
            top = model.objective.predictions(logits, top_k)
        predictions = []
        for classes, shares in zip(top["classes"].tolist(), top["probabilities"].tolist(), strict=True):
            pairs = tuple((model.objective.names[index], share) for index, share in zip(classes, shares, strict=True))
            predictions.append(Prediction(*pairs[0], top_k=pairs))
        return predictions

    def predict(self, images: ImageLike | Iterable[ImageLike], top_k: int = 3) -> list[Prediction]:
        """One prediction an image, in order. Takes paths, Pillow images, arrays and tensors, or one folder.

        An array or tensor holds RGB pixels, as uint8 or as floats from 0 to 1, and is not normalized. If the model
        has an intensity range, any but uint8 holds values as its training files did. An unreadable file raises
        UsageError, since a gap would put the results out of step with the images.
        """
        if top_k < 1:
            raise UsageError(f"top_k must be 1 or more, and is {top_k}.")
        preprocessing = self._model.preprocessing
        crops = map(preprocessing.crop, each_picture(images, preprocessing.intensity))
        predictions = []
        while batch := list(itertools.islice(crops, _BATCH_SIZE)):
            predictions += self._predict_batch(batch, top_k)
        return predictions

"""Finds one phrase in one photo."""

from collections.abc import Iterable

import numpy as np
import torch

from lockstep.console import log
from lockstep.data.in_memory import ImageLike
from lockstep.data.sources.photos import each_photo
from lockstep.errors import UsageError, some
from lockstep.kernels import tf32
from lockstep.tasks.grounding.data.referring import words_of
from lockstep.tasks.grounding.model import GroundingModel, as_bbox, choose, stacked


def locate(model: GroundingModel, photo: np.ndarray, *, phrase: str, device: torch.device) -> list[float]:
    """(left, top, right, bottom) in the photo's pixels."""
    if not words_of(phrase):
        raise UsageError('The phrase is empty. Give words, such as "the dog on the left".')
    if unknown := model.vocabulary.unknown_words(phrase):
        log.warning(f"The model does not know these words: {some(unknown)}.")
    tokens = torch.from_numpy(model.vocabulary.encode([phrase])).to(device)
    with torch.no_grad(), tf32(False):
        boxes, _ = choose(model.network.to(device), stacked([model.detect(photo, device)]), tokens)
    return boxes[0].tolist()


class Grounder:
    """From `lockstep.load`."""

    def __init__(self, model: GroundingModel, device: torch.device) -> None:
        self._model = model
        self._device = device

    def predict(self, images: ImageLike | Iterable[ImageLike], text: str) -> list[list[float]]:
        """For each image, the [x, y, width, height] that `text` refers to, in its own pixels."""
        return [as_bbox(locate(self._model, photo, phrase=text, device=self._device)) for photo in each_photo(images)]

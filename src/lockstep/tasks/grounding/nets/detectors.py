"""The interface of a frozen detector."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from lockstep.tensors import on_device

Detections = dict[str, torch.Tensor]
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class _OwnFeatures(nn.Module):
    def forward(self, detections: Detections) -> torch.Tensor:
        return detections["features"]


class Detector(nn.Module):
    """Proposes the candidates that a phrase chooses from. It is never trained.

    A subclass sets `feature_width` and implements `detect`.
    """

    feature_width: int

    def detect(self, photo: np.ndarray, count: int) -> Detections:
        """The `count` most confident candidates in (H, W, 3) RGB bytes, most confident first.

        "boxes" holds (left, top, right, bottom) rows in the photo's pixels, and "features" a row
        of `feature_width` for each. Every tensor must have the same shape for every photo.
        """
        raise NotImplementedError

    def _detect_each(self, photos: Sequence[np.ndarray], count: int) -> list[Detections]:
        """Whatever else is in `photos`, a photo's result must be the same to the last bit, since it is cached."""
        return [self.detect(photo, count) for photo in photos]

    def create_neck(self) -> nn.Module:
        """The trained layers that turn a batch of `detect`'s outputs into (B, count, feature_width)."""
        return _OwnFeatures()

    def description(self) -> dict[str, Any]:
        """With the weights, all that decides the outputs. It is saved with the model and keys the cache."""
        return {}

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # or BatchNorm's statistics would drift


registered: dict[str, Callable[[], Detector]] = {}


def register_detector(name: str, create: Callable[[], Detector]) -> None:
    """Makes `--detector NAME` call `create`. Call it from the file given as --model-code."""
    registered[name] = create


def numbers_like(values: Sequence[Any], like: torch.Tensor) -> torch.Tensor:
    """The result of `like.new_tensor`, without its wait for the GPU."""
    return on_device(torch.tensor(values, dtype=like.dtype), like.device)


def normalized(photos: np.ndarray, device: torch.device) -> torch.Tensor:
    """(B, H, W, 3) bytes, to (B, 3, H, W) floats."""
    pixels = on_device(photos, device).float() / 255
    mean = numbers_like(IMAGENET_MEAN, pixels)
    std = numbers_like(IMAGENET_STD, pixels)
    return ((pixels - mean) / std).permute(0, 3, 1, 2)

"""The interface of a frozen detector, and DETR as one: its most confident queries are the candidates."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.ops import box_convert

from lockstep.nets.hf import import_transformers, with_own_attention
from lockstep.support.errors import UsageError, brief
from lockstep.support.tensors import on_device

Detections = dict[str, torch.Tensor]
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

DEFAULT_SIZE = 800  # the short side that DETR was evaluated at
_LONG_SIDE_RATIO = 1333 / 800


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


def normalize_photos(photos: np.ndarray, device: torch.device) -> torch.Tensor:
    """(B, H, W, 3) bytes, to (B, 3, H, W) floats."""
    pixels = on_device(photos, device).float() / 255
    mean = numbers_like(IMAGENET_MEAN, pixels)
    std = numbers_like(IMAGENET_STD, pixels)
    return ((pixels - mean) / std).permute(0, 3, 1, 2)


class Detr(Detector):
    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.model = model
        self.size = size
        self.feature_width = model.config.d_model

    @classmethod
    def from_pretrained(cls, name: str, size: int) -> "Detr":
        transformers = import_transformers("DETR", "detr")
        try:
            kind = transformers.PretrainedConfig.get_config_dict(name)[0].get("model_type")
            if kind != "detr":
                raise ValueError(f"it is of type {kind}")
            config = with_own_attention(transformers.DetrConfig.from_pretrained(name))
            model, report = transformers.DetrForObjectDetection.from_pretrained(
                name, config=config, output_loading_info=True
            )
        except Exception as error:
            raise UsageError(
                f"--detector {name} is neither a weights file nor a DETR that can be loaded: {brief(error)} "
                "Check the path or name, and the network."
            ) from error
        if missing := sorted(report["missing_keys"]):
            raise UsageError(f"--detector {name} has no weights for {missing[0]}. Give a DETR trained for detection.")
        return cls(model, size)

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Detr":
        transformers = import_transformers("DETR", "detr")
        config = with_own_attention(transformers.DetrConfig.from_dict(description["config"]))
        return cls(transformers.DetrForObjectDetection(config), description["size"])

    def detect(self, photo: np.ndarray, count: int) -> Detections:
        if count > self.model.config.num_queries:
            raise UsageError(f"--candidates {count} is more than DETR's {self.model.config.num_queries} queries.")
        height, width = photo.shape[:2]
        factor = min(self.size / min(width, height), self.size * _LONG_SIDE_RATIO / max(width, height))
        shape = (max(round(width * factor), 1), max(round(height * factor), 1))
        resized = np.asarray(Image.fromarray(photo).resize(shape, Image.Resampling.BILINEAR))
        output = self.model(pixel_values=normalize_photos(resized[None], self.model.device))
        class_probabilities = output.logits[0].softmax(-1)[:, :-1]  # the last class means "no object"
        queries = class_probabilities.amax(-1).argsort(descending=True, stable=True)[:count]
        boxes = box_convert(output.pred_boxes[0, queries], "cxcywh", "xyxy")
        return {
            "boxes": boxes * numbers_like([width, height, width, height], boxes),
            "features": output.last_hidden_state[0, queries],
        }

    def description(self) -> dict[str, Any]:
        config = json.loads(self.model.config.to_json_string(use_diff=False))
        config.pop("_name_or_path", None)
        return {"kind": "detr", "size": self.size, "config": config}

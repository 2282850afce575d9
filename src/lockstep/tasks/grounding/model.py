"""RefCLIP with its frozen detector and its vocabulary."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep.engine.protocol import Batch, Forward
from lockstep.kernels import autotuning, tf32
from lockstep.tasks.grounding.data.detections import write_detections
from lockstep.tasks.grounding.data.vocabulary import Vocabulary
from lockstep.tasks.grounding.nets.detectors import Detections, Detector, numbers_like
from lockstep.tasks.grounding.nets.refclip import RefClip
from lockstep.tensors import on_device, on_host

DETECTOR_PREFIX = "detector."  # of its tensors in a model folder
BLANK_PHOTO = np.zeros((64, 64, 3), np.uint8)
_LARGEST_HALF = 65504


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """All that is needed to build the model again. A model folder's config.json holds these fields by name."""

    candidates: int
    max_tokens: int
    text_width: int
    attention_layers: int
    detector: dict[str, Any]  # as `rebuild_detector` takes it
    word_width: int
    detector_key: str  # names the cache of its outputs
    words: list[str]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Blueprint":
        return cls(**{field.name: config[field.name] for field in dataclasses.fields(cls)})

    def create_network(self, detector: Detector) -> RefClip:
        return RefClip(
            detector,
            words=len(self.words),
            word_width=self.word_width,
            text_width=self.text_width,
            attention_layers=self.attention_layers,
        )


def as_bbox(box: Iterable[float]) -> list[float]:
    """[x, y, width, height], as annotation files have it."""
    left, top, right, bottom = map(float, box)
    return [round(value, 2) for value in (left, top, right - left, bottom - top)]


def _as_cached(found: Detections, photo: np.ndarray, device: torch.device) -> Detections:
    """Rounded as the cache stores it, so that the cache changes no result."""
    height, width = photo.shape[:2]
    boxes = found.pop("boxes").float().nan_to_num().clamp(min=0)
    boxes = boxes.minimum(numbers_like([width, height] * 2, boxes))
    rounded = {
        name: value.clamp(-_LARGEST_HALF, _LARGEST_HALF).half() if value.is_floating_point() else value
        for name, value in found.items()
    }
    return {name: on_device(value, device).contiguous() for name, value in (rounded | {"boxes": boxes}).items()}


def stacked(rows: list[Detections]) -> Detections:
    """In one order of names, whether the rows were computed or read from the cache."""
    batch = {name: torch.stack([row[name] for row in rows]) for name in sorted(rows[0])}
    return {name: value.float() if value.is_floating_point() else value for name, value in batch.items()}


def choose(network: Forward, detections: Detections, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each phrase's best box, and the scores of all its candidates."""
    candidates, phrases = network(detections, tokens)
    scores = torch.einsum("bcd,bd->bc", candidates.float(), phrases.float())
    return detections["boxes"][torch.arange(len(scores), device=scores.device), scores.argmax(1)], scores


class GroundingModel:
    def __init__(self, network: nn.Module, detector: Detector, blueprint: Blueprint) -> None:
        self.network = network
        self.detector = detector
        self.blueprint = blueprint
        self.vocabulary = Vocabulary(blueprint.words, blueprint.max_tokens)

    def _detect_together(self, photos: Sequence[np.ndarray], device: torch.device) -> list[Detections]:
        # Training and scoring fill one cache, so both must get the same kernels. Autotuning would also time each shape.
        with torch.no_grad(), tf32(False), autotuning(False):
            found = self.detector.to(device)._detect_each(photos, self.blueprint.candidates)
        return [_as_cached(own, photo, device) for own, photo in zip(found, photos, strict=True)]

    def detect(self, photo: np.ndarray, device: torch.device) -> Detections:
        return self._detect_together([photo], device)[0]

    def detect_each(self, photos: Sequence[np.ndarray], device: torch.device) -> list[Detections]:
        if device.type == "cuda":
            return self._detect_together(photos, device)
        return [self.detect(photo, device) for photo in photos]  # holds one photo's fp32 maps at a time

    def detections(self, batch: Batch) -> Detections:
        """Runs the detector on the batch's photos that the cache lacks, and adds them to it."""
        photos = batch["photos"]
        if new := [photo for photo in photos.values() if photo["detections"] is None]:
            found = self.detect_each([photo["pixels"] for photo in new], batch["tokens"].device)
            for photo, own in zip(new, found, strict=True):
                photo["detections"] = own
            for path, own in on_host({photo["path"]: photo["detections"] for photo in new if photo["path"]}).items():
                write_detections(path, own)
        return stacked([photos[number]["detections"] for number in batch["photo_numbers"].tolist()])

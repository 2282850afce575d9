"""RefCLIP (Jin et al., CVPR 2023): its frozen detector, its vocabulary, its trained part and its loss."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from lockstep.engine.protocol import Batch, Forward
from lockstep.nets.hf import without_hub_kernels
from lockstep.nets.weights import read_state
from lockstep.support.errors import UsageError, some
from lockstep.support.global_state import autotuning, tf32
from lockstep.support.tensors import on_device, on_host
from lockstep.tasks.grounding import detectors, yolo
from lockstep.tasks.grounding.data import Vocabulary, write_detections
from lockstep.tasks.grounding.detectors import Detections, Detector, numbers_like, registered

_COCO_CLASSES = 80

WORD_WIDTH = 300
_HEADS = 8
_DROPOUT = 0.1

DETECTOR_PREFIX = "detector."  # of its tensors in a model folder
BLANK_PHOTO = np.zeros((64, 64, 3), np.uint8)
_LARGEST_HALF = 65504


def _frozen(detector: Detector) -> Detector:
    return detector.requires_grad_(False).eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _yolo_from_file(path: Path, size: int) -> Detector:
    state = read_state(path)
    classes = _COCO_CLASSES  # for a file with no head, which is refused below
    if yolo.HEAD_KEY in state:
        classes = yolo.classes_of_head(state[yolo.HEAD_KEY])
    detector = yolo.YoloV3(classes, size)
    own = {key: value for key, value in detector.state_dict().items() if not key.endswith("num_batches_tracked")}
    if wrong := [key for key, value in own.items() if key not in state or state[key].shape != value.shape]:
        raise UsageError(
            f"--detector {path} has no weights for {some(wrong, 3)}. Give RefCLIP's yolov3_coco.pth or yolov3_vg.pth."
        )
    detector.load_state_dict({key: state[key] for key in own}, strict=False)
    return detector


@without_hub_kernels()
def open_detector(spec: str, size: int | None) -> tuple[Detector, dict[str, Any]]:
    """The detector, and the description that `rebuild_detector` takes."""
    if spec in registered:
        detector = registered[spec]()
        return _frozen(detector), detector.description() | {"kind": "registered", "name": spec}
    if Path(spec).is_file():
        detector = _yolo_from_file(Path(spec), size or yolo.DEFAULT_SIZE)
    elif Path(spec).suffix in (".pth", ".pt", ".safetensors") or "yolo" in spec.lower():
        raise UsageError(
            f"--detector {spec} is not a file, and a detector without weights finds nothing. "
            "Give the path of RefCLIP's yolov3_coco.pth, or facebook/detr-resnet-50."
        )
    else:
        detector = detectors.Detr.from_pretrained(spec, size or detectors.DEFAULT_SIZE)
    return _frozen(detector), detector.description()


@without_hub_kernels()
def rebuild_detector(description: dict[str, Any]) -> Detector:
    """Without its weights, which the caller loads."""
    if description["kind"] == "yolov3":
        return _frozen(yolo.YoloV3(description["classes"], description["size"]))
    if description["kind"] == "detr":
        return _frozen(detectors.Detr.from_description(description))
    if description["name"] not in registered:
        raise UsageError(
            f"The detector {description['name']} comes from your own Python file. Give it as --model-code."
        )
    return _frozen(registered[description["name"]]())


class TextEncoder(nn.Module):
    def __init__(self, words: int, word_width: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, word_width)
        self.gru = nn.GRU(word_width, width, batch_first=True)
        self.attention = nn.ModuleList(
            nn.TransformerEncoderLayer(width, _HEADS, dim_feedforward=4 * width, dropout=_DROPOUT, batch_first=True)
            for _ in range(layers)
        )
        self.pooling = nn.Sequential(nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, 1))
        self.out = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        padding = tokens == 0
        with torch.autocast(tokens.device.type, enabled=False):  # cuDNN's GRU would drop to fp16 under bf16
            x = self.gru(self.embedding(tokens))[0]
        for layer in self.attention:
            x = layer(x, src_key_padding_mask=padding)
        weights = self.pooling(x).float().masked_fill(padding[..., None], -torch.inf).softmax(1)
        return self.out((weights * x).sum(1))


class RefClip(nn.Module):
    """Holds no part of the detector, so that it stays out of the optimizer, the average and the checkpoints."""

    def __init__(self, detector: Detector, words: int, word_width: int, text_width: int, attention_layers: int) -> None:
        super().__init__()
        self.text = TextEncoder(words, word_width, width=text_width, layers=attention_layers)
        self.neck = detector.create_neck()
        self.projection = nn.Linear(detector.feature_width, text_width)

    def forward(self, detections: Detections, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(B, candidates, width) and (B, width), whose dot products are the scores."""
        return self.projection(self.neck(detections)), self.text(tokens)


def contrastive_loss(
    candidates: torch.Tensor, phrases: torch.Tensor, photos: torch.Tensor | None = None
) -> torch.Tensor:
    """Each phrase's best score in its own image, against the two best in every other.

    Given `photos`, other rows that show the same photo are no negatives.
    """
    scores = torch.einsum("pd,icd->pic", phrases, candidates)  # (phrases, images, candidates)
    best, second = scores.topk(2, dim=-1).values.unbind(-1)
    own_row = torch.eye(len(phrases), dtype=torch.bool, device=phrases.device)
    same_photo = own_row if photos is None else photos[:, None] == photos
    best = best.masked_fill(same_photo & ~own_row, -torch.inf)
    second = second.masked_fill(same_photo, -torch.inf)
    logits = torch.cat([best, second], dim=1)
    return functional.cross_entropy(logits, torch.arange(len(phrases), device=phrases.device))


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


def stack_detections(rows: list[Detections]) -> Detections:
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
        return stack_detections([photos[number]["detections"] for number in batch["photo_numbers"].tolist()])

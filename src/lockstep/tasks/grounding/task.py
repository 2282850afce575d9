"""Weakly supervised grounding: RefCLIP."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep.data.decode import read_picture
from lockstep.engine.protocol import Batch, Gather, Inputs, Needs, Outputs
from lockstep.kernels import autotuning, tf32
from lockstep.nets.folder import write_model
from lockstep.tasks.card import model_card
from lockstep.tasks.grounding.data.detections import write_detections
from lockstep.tasks.grounding.data.phrase_batches import EvalPhrases, TrainPhrases
from lockstep.tasks.grounding.data.vocabulary import UNKNOWN, Vocabulary
from lockstep.tasks.grounding.nets.detectors import Detections, Detector, numbers_like
from lockstep.tasks.grounding.nets.refclip import contrastive_loss
from lockstep.tasks.pictures import PREDICTED, TRUE, grid, thumbnail, with_boxes
from lockstep.tensors import on_device, on_host

DETECTOR_PREFIX = "detector."
BLANK_PHOTO = np.zeros((64, 64, 3), np.uint8)
_SHOWN, _SHOWN_SIDE = 12, 320
_USE = '```bash\nlockstep predict --checkpoint FOLDER photo.jpg --text "the dog on the left"\n```'


def as_bbox(box: Iterable[float]) -> list[float]:
    """[x, y, width, height], as annotation files have it."""
    left, top, right, bottom = map(float, box)
    return [round(value, 2) for value in (left, top, right - left, bottom - top)]


def overlap(boxes: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """IoU of (left, top, right, bottom) boxes, pair by pair."""

    def area(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        return (high - low).clamp(min=0).prod(-1)

    common = area(torch.maximum(boxes[..., :2], others[..., :2]), torch.minimum(boxes[..., 2:], others[..., 2:]))
    return common / (area(boxes[..., :2], boxes[..., 2:]) + area(others[..., :2], others[..., 2:]) - common)


@dataclass
class GroundingModel:
    network: nn.Module
    detector: Detector
    vocabulary: Vocabulary
    config: dict[str, Any]  # what the model folder says of it

    def detect(self, photo: np.ndarray, device: torch.device) -> Detections:
        return self.detect_each([photo], device)[0]

    def detect_each(self, photos: Sequence[np.ndarray], device: torch.device) -> list[Detections]:
        """Training and scoring fill one cache, so both get the same kernels. Autotuning would also time each shape."""
        with torch.no_grad(), tf32(False), autotuning(False):
            found = self.detector.to(device)._detect_each(photos, self.config["candidates"])
        return [_as_cached(own, photo, device) for own, photo in zip(found, photos, strict=True)]

    def detections(self, batch: Batch) -> Detections:
        photos = batch["photos"]
        if new := [photo for photo in photos.values() if photo["detections"] is None]:
            found = self.detect_each([photo["pixels"] for photo in new], batch["tokens"].device)
            for photo, own in zip(new, found, strict=True):
                photo["detections"] = own
            for path, own in on_host({photo["path"]: photo["detections"] for photo in new if photo["path"]}).items():
                write_detections(path, own)
        return stacked([photos[number]["detections"] for number in batch["photo_numbers"].tolist()])


def _as_cached(found: Detections, photo: np.ndarray, device: torch.device) -> Detections:
    """Rounded as the cache stores it, so that the cache changes no result."""
    height, width = photo.shape[:2]
    boxes = found.pop("boxes").float().nan_to_num().clamp(min=0)
    boxes = boxes.minimum(numbers_like([width, height] * 2, boxes))
    rounded = {k: v.clamp(-65504, 65504).half() if v.is_floating_point() else v for k, v in found.items()}
    return {name: on_device(value, device).contiguous() for name, value in (rounded | {"boxes": boxes}).items()}


def stacked(rows: list[Detections]) -> Detections:
    """In one order of names, whether the rows were computed or read from the cache."""
    batch = {name: torch.stack([row[name] for row in rows]) for name in sorted(rows[0])}
    return {name: value.float() if value.is_floating_point() else value for name, value in batch.items()}


def choose(
    network: Callable[..., Any], detections: Detections, tokens: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each phrase's best box, and the scores of all its candidates."""
    candidates, phrases = network(detections, tokens)
    scores = torch.einsum("bcd,bd->bc", candidates.float(), phrases.float())
    return detections["boxes"][torch.arange(len(scores), device=scores.device), scores.argmax(1)], scores


class GroundingScorer:
    score_names: tuple[str, ...] = ("acc_iou50", "random_iou50", "confident_iou50", "oracle_iou50")

    def __init__(self, model: GroundingModel, val_data: EvalPhrases) -> None:
        self.model, self.val_data, self.network = model, val_data, model.network
        self.image_size = model.config["detector"].get("size", 224)

    def score(self, network: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        detections = self.model.detections(batch)
        boxes, scores = choose(network, detections, batch["tokens"])
        ious = overlap(detections["boxes"], batch["boxes"][:, None])
        iou, hits = overlap(boxes, batch["boxes"]), 100.0 * (ious > 0.5)
        return {
            "acc_iou50": (100.0 * (iou > 0.5)).masked_fill(~scores.isfinite().all(1), torch.nan),
            "random_iou50": hits.mean(1),  # the expectation, so that it needs no seed
            "confident_iou50": hits[:, 0],
            "oracle_iou50": hits.amax(1),
            "iou": iou,
            "box": boxes,
        }

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        for row, box in enumerate(outputs["box"]):
            yield self.describe(outputs, row) | dict(zip(("x", "y", "width", "height"), as_bbox(box), strict=True))

    def describe(self, outputs: Outputs, row: int) -> dict[str, Any]:
        referrals, index = self.val_data.referrals, outputs["indices"][row]
        path = referrals.photos.name(referrals.photo_of[self.val_data.entry_of(index)])
        return {"path": path, "phrase": str(referrals.phrases[index]), "iou": round(float(outputs["iou"][row]), 4)}


class Grounding(GroundingScorer):
    metric = "acc_iou50"

    def __init__(
        self,
        model: GroundingModel,
        train_data: TrainPhrases,
        val_data: EvalPhrases,
        detector_state: dict[str, torch.Tensor],
        identity: str,
        mask_same_image: bool,
        summary: dict[str, str],
    ) -> None:
        super().__init__(model, val_data)
        self.train_data, self.summary, self._mask_same_image = train_data, summary, mask_same_image
        self._detector_state = {DETECTOR_PREFIX + key: value for key, value in detector_state.items()}
        self.fingerprint = train_data.referrals.fingerprint + val_data.referrals.fingerprint + identity
        self.needs = Needs(batch_size=64, adamw_lr=1.4e-4, sgd_lr=0.01, least_pass=2)

    def inputs(self, batch: Batch) -> Inputs:
        return {"detections": self.model.detections(batch), "tokens": batch["tokens"], "photo_ids": batch["photo_ids"]}

    def loss(self, network: Callable[..., Any], inputs: Inputs, gather: Gather) -> dict[str, torch.Tensor]:
        candidates, phrases = network(inputs["detections"], inputs["tokens"])
        photos = gather(inputs["photo_ids"]) if self._mask_same_image else None
        # Gathered as one tensor: the backward passes of two would have to keep the same order on every process.
        joined = gather(torch.cat([candidates, phrases[:, None]], dim=1))
        return {"loss": contrastive_loss(joined[:, :-1], joined[:, -1], photos)}

    def blank_loss(self, network: Callable[..., Any], count: int, device: torch.device) -> torch.Tensor:
        detections = stacked([self.model.detect(BLANK_PHOTO, device)] * count)
        tokens = torch.full((count, self.model.vocabulary.max_tokens), UNKNOWN, device=device)
        return contrastive_loss(*network(detections, tokens))

    def save(self, folder: Path, state: Mapping[str, torch.Tensor], record: Mapping[str, Any]) -> None:
        config = {"task": "grounding", "architecture": "refclip", **record, **self.model.config}
        metadata = {"pipeline_tag": "zero-shot-object-detection", "tags": ["visual-grounding", "refclip", "lockstep"]}
        facts = {"Frozen detector": config["detector"]["kind"], "Data": self.summary["data"]}
        write_model(
            folder, {**state, **self._detector_state}, config, model_card("RefCLIP", metadata, facts, record, _USE)
        )

    def _drawn(self, outputs: Outputs, row: int, captioned: bool = False) -> np.ndarray:
        referrals, index = self.val_data.referrals, outputs["indices"][row]
        entry = self.val_data.entry_of(index)
        photo = read_picture(referrals.photos.read, referrals.photo_of[entry]).pixels()
        boxes = {TRUE: referrals.boxes[entry].tolist(), PREDICTED: outputs["box"][row].tolist()}
        return with_boxes(photo, boxes, referrals.phrases[index] if captioned else "", _SHOWN_SIDE)

    def pictures(self, outputs: Outputs, epoch: int) -> dict[str, np.ndarray]:
        rows = _spread(np.arange(len(outputs["indices"])))
        return {"val/boxes": grid([self._drawn(outputs, row, captioned=True) for row in rows], columns=4)}

    def findings(self, outputs: Outputs) -> dict[str, Any]:
        def shown(rows: np.ndarray) -> list[dict[str, Any]]:
            return [
                {"image": thumbnail(self._drawn(outputs, row), _SHOWN_SIDE)} | self.describe(outputs, row)
                for row in _spread(rows)
            ]

        found = outputs["acc_iou50"] > 0
        return {"hits": shown(np.flatnonzero(found)), "mistakes": shown(np.flatnonzero(~found))}


def _spread(rows: np.ndarray) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(_SHOWN, len(rows))).astype(int)]

"""Scores a grounding model by the overlap of its boxes with the true ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lockstep.data.overlap import Overlap
from lockstep.engine.protocol import GROUP, Batch, Forward, Metric, Outputs
from lockstep.tasks.grounding.data.phrase_batches import EvalPhrases
from lockstep.tasks.grounding.model import GroundingModel, as_bbox, choose
from lockstep.tasks.opening import Evaluation


def overlap(boxes: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """IoU of (left, top, right, bottom) boxes, pair by pair."""

    def area(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        return (high - low).clamp(min=0).prod(-1)

    common = area(torch.maximum(boxes[..., :2], others[..., :2]), torch.minimum(boxes[..., 2:], others[..., 2:]))
    return common / (area(boxes[..., :2], boxes[..., 2:]) + area(others[..., :2], others[..., 2:]) - common)


class GroundingScorer(Evaluation):
    metrics = (
        Metric.share("acc_iou50", "Accuracy at IoU 0.5"),
        Metric.mean("random_iou50", "A random candidate", unit="%", has_curve=False),
        Metric.mean("confident_iou50", "The most confident one", unit="%", has_curve=False),
        Metric.mean("oracle_iou50", "The best possible one", unit="%", has_curve=False),
    )

    def __init__(self, model: GroundingModel, phrases: EvalPhrases, trained: Overlap | None = None) -> None:
        """`trained` says which of the photos the model has trained on."""
        self.model = model
        self.network = model.network
        self.image_size = model.blueprint.detector.get("size", 224)
        self._phrases = phrases
        self._trained = trained

    @property
    def val_data(self) -> EvalPhrases:
        return self._phrases

    def _photos(self, indices: np.ndarray) -> np.ndarray:
        return self.val_data.referrals.photo_of[self.val_data.entry_of(indices)]

    def complete(self, outputs: Outputs) -> Outputs:
        return outputs | {GROUP: self._photos(outputs["indices"])}

    def baseline(self, outputs: Outputs) -> Outputs:
        """Without reading the phrase, the best answer is the most confident candidate."""
        return outputs | {"acc_iou50": outputs["confident_iou50"]}

    def train_overlap(self, indices: np.ndarray) -> int:
        return 0 if self._trained is None else self._trained.count(self._photos(indices))

    def score(self, network: Forward, batch: Batch) -> dict[str, torch.Tensor]:
        detections = self.model.detections(batch)
        boxes, scores = choose(network, detections, batch["tokens"])
        iou = overlap(boxes, batch["boxes"])
        candidate_hits = 100.0 * (overlap(detections["boxes"], batch["boxes"][:, None]) > 0.5)
        return {
            # A network that gives NaN would always choose the first candidate, and get a score.
            "acc_iou50": (100.0 * (iou > 0.5)).masked_fill(~scores.isfinite().all(1), torch.nan),
            "random_iou50": candidate_hits.mean(1),  # the expectation, so that it needs no seed
            "confident_iou50": candidate_hits[:, 0],
            "oracle_iou50": candidate_hits.amax(1),
            "iou": iou,
            "box": boxes,
        }

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        for row, box in enumerate(outputs["box"]):
            yield self.describe(outputs, row) | dict(zip(("x", "y", "width", "height"), as_bbox(box), strict=True))

    def describe(self, outputs: Outputs, row: int) -> dict[str, Any]:
        referrals = self.val_data.referrals
        index = outputs["indices"][row]
        path = referrals.photos.name(referrals.photo_of[self.val_data.entry_of(index)])
        return {"path": path, "phrase": str(referrals.phrases[index]), "iou": round(float(outputs["iou"][row]), 4)}

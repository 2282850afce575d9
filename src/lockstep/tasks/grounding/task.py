"""Weakly supervised grounding: RefCLIP learns which of a detector's candidates a phrase means, from no box at all."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep.data.changes import reviewed
from lockstep.data.decode import read_picture
from lockstep.data.history import NamedSplit, RunHistory
from lockstep.engine.protocol import Batch, Forward, Gather, Inputs, Needs, Outputs, Task, Validation
from lockstep.nets.folder import write_model
from lockstep.tasks.card import model_card
from lockstep.tasks.grounding.data.phrase_batches import EvalPhrases, TrainPhrases
from lockstep.tasks.grounding.data.vocabulary import UNKNOWN
from lockstep.tasks.grounding.model import BLANK_PHOTO, DETECTOR_PREFIX, GroundingModel, stacked
from lockstep.tasks.grounding.nets.refclip import contrastive_loss
from lockstep.tasks.grounding.scorer import GroundingScorer
from lockstep.tasks.pictures import PREDICTED, TRUE, grid, thumbnail, with_boxes
from lockstep.tensors import State

_SHOWN = 12
_SHOWN_SIDE = 320
_USE = '```bash\nlockstep predict --checkpoint FOLDER photo.jpg --text "the dog on the left"\n```'


def _spread(rows: np.ndarray) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(_SHOWN, len(rows))).astype(int)]


class Grounding(GroundingScorer, Task):
    needs = Needs(batch_size=64, adamw_lr=1.4e-4, sgd_lr=0.01, least_pass=2, epochs=25)

    def __init__(
        self,
        model: GroundingModel,
        train_phrases: TrainPhrases,
        val_phrases: EvalPhrases,
        *,
        detector_state: State,
        words_digest: str,
        mask_same_image: bool,
        summary: Mapping[str, str],
        choices: Mapping[str, Any],
    ) -> None:
        """`detector_state` is a copy on the CPU, since `save` may not compute."""
        train = NamedSplit(choices["train_split"], train_phrases.referrals.photos)
        val = NamedSplit(choices["val_split"], val_phrases.referrals.photos)
        self._history = RunHistory(train.samples, val.samples, train_split=train, val_split=val)
        super().__init__(model, val_phrases, self._history.overlap)
        self.marks = self._history.record.marks
        self.summary = summary
        self.choices = choices
        self.frozen = [model.detector]
        self._data = train_phrases.referrals.fingerprint + val_phrases.referrals.fingerprint
        self.fingerprint = self._data + model.blueprint.detector_key + words_digest
        self._train_phrases = train_phrases
        self._mask_same_image = mask_same_image
        self._detector_state = {DETECTOR_PREFIX + name: tensor for name, tensor in detector_state.items()}

    @property
    def train_data(self) -> TrainPhrases:
        return self._train_phrases

    def shared_fingerprint(self) -> str:
        return self._data

    def review_data(self, before: Mapping[str, str]) -> Mapping[str, str]:
        return reviewed([self.train_data.referrals.photos, self.val_data.referrals.photos], before)

    def inputs(self, batch: Batch) -> Inputs:
        return {"detections": self.model.detections(batch), "tokens": batch["tokens"], "photo_ids": batch["photo_ids"]}

    def loss(self, network: Forward, inputs: Inputs, gather: Gather) -> dict[str, torch.Tensor]:
        candidates, phrases = network(inputs["detections"], inputs["tokens"])
        photos = gather(inputs["photo_ids"]) if self._mask_same_image else None
        # Gathered as one tensor: the backward passes of two would have to keep the same order on every process.
        joined = gather(torch.cat([candidates, phrases[:, None]], dim=1))
        return {"loss": contrastive_loss(joined[:, :-1], joined[:, -1], photos)}

    def blank_loss(self, network: Forward, count: int, device: torch.device) -> torch.Tensor:
        detections = stacked([self.model.detect(BLANK_PHOTO, device)] * count)
        tokens = torch.full((count, self.model.vocabulary.max_tokens), UNKNOWN, device=device)
        return contrastive_loss(*network(detections, tokens))

    def save(self, folder: Path, state: Mapping[str, torch.Tensor], validation: Validation) -> None:
        blueprint = self.model.blueprint
        config = {"task": "grounding", "architecture": "refclip", **validation.to_config(), **vars(blueprint)}
        config |= self._history.record.to_config()
        card = model_card(
            "RefCLIP",
            metadata={
                "pipeline_tag": "zero-shot-object-detection",
                "tags": ["visual-grounding", "refclip", "lockstep"],
            },
            facts={"Frozen detector": blueprint.detector["kind"], "Data": self.summary["data"]},
            validation=validation,
            metrics=self.metrics,
            use=_USE,
        )
        write_model(folder, {**state, **self._detector_state}, config=config, card=card)

    def _drawn(self, outputs: Outputs, row: int, captioned: bool = False) -> np.ndarray:
        referrals = self.val_data.referrals
        index = outputs["indices"][row]
        entry = self.val_data.entry_of(index)
        photo = read_picture(referrals.photos.read, referrals.photo_of[entry]).pixels()
        boxes = {TRUE: referrals.boxes[entry].tolist(), PREDICTED: outputs["box"][row].tolist()}
        return with_boxes(photo, boxes, caption=referrals.phrases[index] if captioned else "", side=_SHOWN_SIDE)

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

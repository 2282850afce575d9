"""The rows of `predict`: an image model's answers, less those that it should not give."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from lockstep.config.commands import PredictSettings
from lockstep.data.batches import EvalImages
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.samples import Samples
from lockstep.engine.protocol import Batch, Forward, Outputs
from lockstep.errors import UsageError
from lockstep.nets.classifiers import Architecture
from lockstep.nets.folder import read_config
from lockstep.tasks.images.explaining import HeatMapFolder, heat_of, overlaid
from lockstep.tasks.images.familiar import Familiar
from lockstep.tasks.images.model import ImageModel, OnImages


def _familiar(model: ImageModel) -> Familiar:
    familiar = Familiar.read(model.folder)
    assert model.folder
    stored = Preprocessing.from_timm(Architecture.from_folder(model.folder).data_config)
    if (model.preprocessing, model.tta) != (stored, read_config(model.folder).get("tta", False)):
        raise UsageError(
            "--unknown holds only for images that are prepared as in the run's validation. Remove the flags that "
            "change that, such as --img-size, --crop-pct and --tta."
        )
    return familiar


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """What the flags ask of each row."""

    top_k: int = 1
    min_confidence: float | None = None
    familiar: Familiar | None = None
    heat_maps: HeatMapFolder | None = None

    @classmethod
    def of(cls, settings: PredictSettings, model: ImageModel) -> Self:
        if settings.like and settings.review_flags:
            raise UsageError(f"--like needs an answer for each id, and no more. Remove {settings.review_flags[0]}.")
        if settings.min_confidence is not None and model.objective.label_kind.holds != "class":
            raise UsageError(f"--min-confidence is for one label an image, and this is {model.objective.task}.")
        if settings.explain and len(model.parts) > 1:
            raise UsageError("--explain shows what one model sees. Give one run, or one fold, as --checkpoint.")
        return cls(
            top_k=settings.top_k,
            min_confidence=settings.min_confidence,
            familiar=_familiar(model) if settings.unknown else None,
            heat_maps=HeatMapFolder(Path(settings.explain), settings.sources) if settings.explain else None,
        )


class Predictions(OnImages):
    """For images that need no labels."""

    def __init__(self, model: ImageModel, samples: Samples, wishes: Wishes) -> None:
        super().__init__(model, EvalImages(samples, model.preprocessing))
        self._wishes = wishes

    def score(self, network: Forward, batch: Batch) -> dict[str, torch.Tensor]:
        model = self.model
        images = batch["images"]
        outputs = {"remarks": torch.from_numpy(batch["remarks"])}
        if self._wishes.familiar:
            logits, outputs["features"] = model.logits_and_features(network, images)
        else:
            logits = model.logits(network, images)
        if self._wishes.heat_maps:
            heat = heat_of(model, model.network, images)
            if heat is None:
                raise UsageError("No layer of this network keeps the places of the image. Remove --explain.")
            outputs |= {"heat": heat, "pixels": images}
        return outputs | model.objective.predictions(logits, self._wishes.top_k)

    def _doubts(self, outputs: Outputs) -> list[list[str]]:
        """For each row, why its answer is withheld."""
        doubts: list[list[str]] = [[] for _ in outputs["indices"]]
        if familiar := self._wishes.familiar:
            for own, distance in zip(doubts, familiar.distances(outputs["features"]), strict=True):
                if distance > familiar.limit:
                    own.append(f"unlike the training images: distance {distance:.3f}, limit {familiar.limit:.3f}")
        if least := self._wishes.min_confidence:
            for own, classes, shares in zip(doubts, outputs["classes"], outputs["probabilities"], strict=True):
                if shares[0] < least:
                    own.append(f"confidence in {self.model.objective.names[classes[0]]} is under {least:g}")
        return doubts

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        objective = self.model.objective
        wishes = self._wishes
        for row, doubts in enumerate(self._doubts(outputs)):
            name = self.val_data.samples.name(outputs["indices"][row])
            cells = objective.predicted_row(outputs, row)
            if doubts:
                cells = objective.withheld(cells)
            if wishes.familiar or wishes.min_confidence is not None:
                cells["reason"] = "; ".join(doubts)
            if wishes.heat_maps:
                cells["heat_map"] = wishes.heat_maps.write(name, overlaid(outputs["pixels"][row], outputs["heat"][row]))
            yield {"path": name, **cells}

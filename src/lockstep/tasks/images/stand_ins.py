"""What is scored in place of a model that has trained on its validation images."""

import dataclasses
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from lockstep.config.commands import InferenceSettings
from lockstep.data.samples import Samples
from lockstep.engine.protocol import Batch, Score
from lockstep.formats.marks import BEFORE_REFIT, CROSS_VALIDATED, UNVALIDATED
from lockstep.formats.ownership import BEFORE_REFIT_FOLDER, MODEL_CONFIG
from lockstep.support.errors import UsageError
from lockstep.support.tensors import constant, on_device
from lockstep.tasks.images.head_fit import HeadFit, Heads
from lockstep.tasks.images.loading import load_image_model
from lockstep.tasks.images.objectives.base import Objective


class StandIn(Protocol):
    mark: str
    networks: tuple[nn.Module, ...] = ()  # that have to be on the device

    def adopt(self, heads: Heads) -> None:
        """Those of a head fit that has just run."""
        return None

    def prepare(self, network: nn.Module, score: Score) -> None:
        return None

    def logits(self, batch: Batch) -> torch.Tensor | None:
        """None for the model's own."""
        return None


class Unvalidated(StandIn):
    """With --val-fraction 0 there is nothing else to score."""

    mark = UNVALIDATED


class FoldHeads(StandIn):
    """For a probe: each image's logits from the head that was fitted without it."""

    mark = CROSS_VALIDATED

    def __init__(self, head_fit: HeadFit, val: Samples) -> None:
        self._head_fit = head_fit
        self._val = val
        self._logits: np.ndarray | None = None

    def adopt(self, heads: Heads) -> None:
        self._logits = np.zeros((len(self._val), len(heads.model.objective.classes)), np.float32)
        places = self._val.places_of(heads.samples)
        for logits, rows in heads.by_fold():
            self._logits[places[rows]] = logits

    def prepare(self, network: nn.Module, score: Score) -> None:
        if self._logits is None:  # a resumed run, whose body has not changed since
            model = dataclasses.replace(self._head_fit.model, network=network)
            self.adopt(dataclasses.replace(self._head_fit, model=model).prepare(score)[0])

    def logits(self, batch: Batch) -> torch.Tensor | None:
        return None if self._logits is None else on_device(self._logits[batch["indices"]], batch["images"].device)


class HoldoutModel(StandIn):
    """For --refit: the model that was trained without the holdout."""

    mark = BEFORE_REFIT

    def __init__(self, run: Path, objective: Objective, own_module: Any) -> None:
        folder = run / BEFORE_REFIT_FOLDER / "best"
        if not (folder / MODEL_CONFIG).is_file():
            raise UsageError(f"--refit takes its score from {folder}, which is missing here. Copy it from the run.")
        settings = InferenceSettings(calibrated=False)
        self._model = load_image_model(type(objective), settings, folder=folder, own_module=own_module)
        if self._model.objective.classes != objective.classes:
            raise UsageError(f"{folder} has other {objective.noun} than this run. Start again in another --output.")
        self._objective = objective
        self.networks = (self._model.network,)

    def logits(self, batch: Batch) -> torch.Tensor:
        logits = self._model.logits(self._model.network, batch["images"])
        order = constant(tuple(range(logits.shape[1])), logits.device).long()
        return self._objective.from_teacher(self._model.objective, logits, order)

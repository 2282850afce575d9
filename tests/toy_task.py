"""A whole task in one file: fits a line, and is scored by its worst error.

It trains towards a slope of 2 and is validated against a slope of 1, so its score first gets better and then worse.
"""

import dataclasses

import numpy as np
import torch

from lockstep.data.draws import Stream, uniform
from lockstep.engine.protocol import EvalData, Metric, Needs, Task, TrainData
from lockstep.nets.folder import write_model
from lockstep.support.console import log

POINTS = 32
OFFSET = 3.0


@dataclasses.dataclass
class TrainPoints(TrainData):
    seed: int

    def __len__(self):
        return POINTS

    def load(self, epoch, positions):
        x = torch.from_numpy(uniform(self.seed, epoch, Stream.ORDER, positions)).float()
        return {"x": x, "y": 2 * x + OFFSET, "faults": []}


class ValPoints(EvalData):
    def __len__(self):
        return 11

    def load(self, indices):
        x = torch.from_numpy(indices / 10).float()[:, None]
        return {"x": x, "y": x + OFFSET, "indices": indices, "faults": []}


def worst_error(outputs):
    return np.abs(outputs["predicted"] - outputs["true"]).max()


class Line(Task):
    metrics = (Metric("worst_error", "Worst error", worst_error, unit="m", higher_is_better=False),)
    needs = Needs(batch_size=8, adamw_lr=0.32, sgd_lr=0.1, epochs=6)
    fingerprint = "a line"
    image_size = 1
    train_data = None
    val_data = ValPoints()

    def __init__(self, seed):
        self.train_data = TrainPoints(seed)
        self.network = torch.nn.Linear(1, 1)
        self.network.weight.data.zero_()
        self.network.bias.requires_grad_(False)

    def initialize(self, score):
        log.info("Measuring the offset.")
        self.network.bias.data.fill_(float(score(self)["true"].min()))

    def inputs(self, batch):
        return {"x": batch["x"], "y": batch["y"]}

    def loss(self, network, inputs, gather):
        return {"loss": (network(inputs["x"]) - inputs["y"]).square().mean()}

    def blank_loss(self, network, count, device):
        return network(torch.zeros(count, 1, device=device)).sum()

    def score(self, network, batch):
        return {"predicted": network(batch["x"]), "true": batch["y"]}

    def save(self, folder, state, validation):
        config = {"task": "line", "architecture": "linear", **dataclasses.asdict(validation)}
        write_model(folder, state, config=config, card="# A line\n")


def create_task(settings, *, on_gpu, resuming, objects):
    return Line(settings.seed)

"""A type of label in one file: one number an image, from a table's column."""

import numpy as np
import torch

from lockstep.data.labels import Interpreted, LabelKind
from lockstep.engine.protocol import Metric
from lockstep.tasks.images.loading import load_image_model
from lockstep.tasks.images.objectives.base import Objective, TrainingLoss
from lockstep.tasks.images.setup import create_image_task
from lockstep.tasks.images.use.inference import SavedImageModel


class Numbers(LabelKind):
    def interpret(self, spellings, where):
        return Interpreted(np.array([[float(text or "nan")] for text in spellings], np.float32), ["amount"])

    def missing(self, labels):
        return np.isnan(labels[:, 0])

    def strata(self, labels):
        return (labels[:, 0] > np.median(labels)).astype(int)


class SquaredError(TrainingLoss):
    def __call__(self, network, views, targets):
        return {"loss": (network(views[0]) - targets).square().mean()}


class Amount(Objective):
    task = "amount"
    label_kind = Numbers()
    metrics = (Metric("rmse", "RMSE", lambda outputs: np.sqrt(outputs["loss"].mean()), higher_is_better=False),)

    @classmethod
    def for_training(cls, train, val, settings):
        return cls(train.classes, train.classes), train, val

    def matched(self, samples):
        return samples

    def targets(self, labels):
        return labels

    def training_loss(self, settings, train, own_loss):
        return SquaredError()

    def per_sample(self, logits, labels):
        return {"loss": (logits - labels).square()[:, 0], **self.predictions(logits, top_k=1)}

    def worst_rows(self, outputs):
        return np.argsort(-outputs["loss"])

    def predictions(self, logits, top_k):
        return {"amount": logits[:, 0].to(torch.float64)}

    def predicted_row(self, outputs, row):
        return {"amount": float(outputs["amount"][row])}

    scored_row = mistake = predicted_row


def create_task(settings, **launch):
    return create_image_task(Amount, settings, **launch)


def open_model(settings, folder, own_module):
    return SavedImageModel(load_image_model(Amount, settings, folder=folder, own_module=own_module))

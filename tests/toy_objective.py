"""A type of label in one file: one number an image, from a table's column."""

import numpy as np
import torch

from lockstep.data.labels import Interpreted, LabelKind
from lockstep.engine.protocol import Metric
from lockstep.tasks.images.objectives.base import Objective, Presenter, TrainingLoss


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

    def match_labels(self, samples):
        return samples

    def targets(self, labels):
        return labels

    def training_loss(self, settings, train, own_loss):
        return SquaredError()

    def per_sample(self, logits, labels):
        return {"loss": (logits - labels).square()[:, 0], **self.predictions(logits, top_k=1)}

    def predictions(self, logits, top_k):
        return {"amount": logits[:, 0].to(torch.float64)}

    def create_presenter(self):
        return AmountPresenter(self)


class AmountPresenter(Presenter):
    def worst_rows(self, outputs):
        return np.argsort(-outputs["loss"])

    def predicted_row(self, outputs, row):
        return {"amount": float(outputs["amount"][row])}

    scored_row = mistake = predicted_row

"""Classification losses and accuracies, on targets that give each class a share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from timm.loss import SoftTargetCrossEntropy
from torch.nn import functional

from lockstep.config.settings import LossSettings
from lockstep.errors import UsageError
from lockstep.tensors import on_device


def class_weights(given: Sequence[str], labels: np.ndarray, num_classes: int) -> torch.Tensor | None:
    if not given:
        return None
    if list(given) == ["balanced"]:
        counts = np.bincount(labels, minlength=num_classes)
        return torch.tensor((counts > 0) * len(labels) / (np.count_nonzero(counts) * counts.clip(1))).float()
    try:
        weights = torch.tensor([float(text) for text in given])
    except ValueError:
        weights = torch.zeros(0)
    if len(weights) != num_classes or not (weights.isfinite().all() and weights.min() >= 0 and weights.any()):
        raise UsageError(f"--class-weights takes 'balanced', or {num_classes} numbers of 0 or more, one a class.")
    return weights


class Criterion:
    """A plain mean over samples, even with class weights, so that splitting a batch does not change the gradient."""

    def __init__(self, settings: LossSettings, weights: torch.Tensor | None, dual_cutout: float | None = None) -> None:
        self.settings, self.weights, self.dual_cutout = settings, weights, dual_cutout
        self._cross_entropy = SoftTargetCrossEntropy()

    def move_to(self, device: torch.device) -> None:
        if self.weights is not None:
            self.weights = on_device(self.weights, device)

    def of_logits(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        smoothing = self.settings.smoothing
        targets = targets * (1 - smoothing) + smoothing / targets.shape[1]
        if self.settings.bce_loss:
            # Summed over classes, as timm's --bce-sum: a mean would shrink the gradient with their number.
            return functional.binary_cross_entropy_with_logits(logits, targets, self.weights) * targets.shape[1]
        return self._cross_entropy(logits, targets if self.weights is None else targets * self.weights)

    def __call__(
        self, network: Callable[..., Any], views: list[torch.Tensor], targets: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        logits, *auxiliary = heads(network(views[0] if len(views) == 1 else torch.cat(views)))
        repeated = targets.repeat(len(views), 1)
        loss = self.of_logits(logits, repeated)
        if self.settings.aux_factor:
            loss = loss + self.settings.aux_factor * sum(self.of_logits(head, repeated) for head in auxiliary)
        if len(views) == 2:
            first, second = logits.chunk(2)
            loss = loss + (self.dual_cutout or 0) * functional.mse_loss(first, second)
            logits = (first + second) / 2
        hits = targets.gather(1, logits.detach().topk(min(5, logits.shape[1])).indices)
        return {"loss": loss, "top1": 100 * hits[:, 0].mean(), "top5": 100 * hits.sum(1).mean()}


def heads(output: Any) -> list[torch.Tensor]:
    """The main logits, then those of any auxiliary heads."""
    return [output] if isinstance(output, torch.Tensor) else [head for head in output if head is not None]

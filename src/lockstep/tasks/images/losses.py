"""Classification losses and accuracies, on targets that give each class a share."""

from collections.abc import Sequence

import numpy as np
import torch
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch.nn import functional

from lockstep.config.settings import LossSettings
from lockstep.engine.protocol import Forward
from lockstep.errors import UsageError
from lockstep.tasks.images.objective import LossOfLogits, loss_over_views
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

    def __init__(
        self,
        settings: LossSettings,
        weights: torch.Tensor | None,
        dual_cutout: float | None = None,
        *,
        by_label: bool = False,
        own_loss: LossOfLogits | None = None,
    ) -> None:
        """`by_label` lets the loss read each target as one class, which holds when images are not mixed."""
        self._settings = settings
        self._weights = weights
        self._dual_cutout = dual_cutout
        self._by_label = by_label
        self._own_loss = own_loss
        self._label_smoothing = LabelSmoothingCrossEntropy(settings.smoothing)
        self._soft_targets = SoftTargetCrossEntropy()

    def move_to(self, device: torch.device) -> None:
        if self._weights is not None:
            self._weights = on_device(self._weights, device)

    def _of_logits(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self._own_loss:
            return self._own_loss(logits, targets)
        if self._by_label and self._weights is None and not self._settings.bce_loss:
            return self._label_smoothing(logits, targets.argmax(1))
        smoothing = self._settings.smoothing
        smoothed = targets * (1 - smoothing) + smoothing / targets.shape[1]
        if self._settings.bce_loss:
            # Summed over classes, as timm's --bce-sum: a mean would shrink the gradient with their number.
            return functional.binary_cross_entropy_with_logits(logits, smoothed, self._weights) * targets.shape[1]
        return self._soft_targets(logits, smoothed if self._weights is None else smoothed * self._weights)

    def __call__(self, network: Forward, views: list[torch.Tensor], targets: torch.Tensor) -> dict[str, torch.Tensor]:
        loss, logits = loss_over_views(
            network,
            views,
            targets,
            of_logits=self._of_logits,
            aux_factor=self._settings.aux_factor,
            dual_cutout=self._dual_cutout,
        )
        # A mixed image counts as a hit by its share of the predicted class.
        hits = targets.gather(1, logits.detach().topk(min(5, logits.shape[1])).indices)
        return {"loss": loss, "top1": 100 * hits[:, 0].mean(), "top5": 100 * hits.sum(1).mean()}

"""The training losses, on targets that mixing may have made shares of."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from timm.loss import AsymmetricLossMultiLabel, JsdCrossEntropy, LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch.nn import functional

from lockstep.config.settings import LossSettings, TrainSettings
from lockstep.data.samples import TagRows
from lockstep.engine.protocol import Forward
from lockstep.support.errors import UsageError
from lockstep.support.tensors import constant, on_device
from lockstep.tasks.images.objectives.base import LossOfLogits, Targets, TrainingLoss, loss_over_views


def _weights(given: Sequence[str]) -> torch.Tensor:
    """Empty unless they are numbers of 0 or more, and not all 0."""
    try:
        weights = torch.tensor([float(text) for text in given])
    except ValueError:
        return torch.zeros(0)
    return weights if weights.isfinite().all() and weights.min() >= 0 and weights.any() else torch.zeros(0)


def class_weights(given: Sequence[str], labels: np.ndarray, num_classes: int) -> torch.Tensor | None:
    if not given:
        return None
    if list(given) == ["balanced"]:
        counts = np.bincount(labels, minlength=num_classes)
        return torch.tensor((counts > 0) * len(labels) / (np.count_nonzero(counts) * counts.clip(1))).float()
    weights = _weights(given)
    if len(weights) != num_classes:
        raise UsageError(f"--class-weights takes 'balanced', or {num_classes} numbers of 0 or more, one a class.")
    return weights


def _binary_loss(
    logits: torch.Tensor,
    targets: torch.Tensor,
    settings: LossSettings,
    *,
    weight: torch.Tensor | None = None,
    pos_weight: torch.Tensor | None = None,
) -> torch.Tensor:
    """By default it is summed over the outputs, since a mean shrinks the gradient with their number."""
    if settings.bce_target_thresh is not None:
        targets = (targets > settings.bce_target_thresh).to(targets.dtype)
    mean = functional.binary_cross_entropy_with_logits(logits, targets, weight, pos_weight=pos_weight)
    return mean * targets.shape[1] if settings.bce_sum else mean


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
        splits: int = 1,
        priors: torch.Tensor | None = None,
    ) -> None:
        """`by_label` lets the loss read each target as one class, which holds when images are not mixed.

        With `priors`, each class's share of the training images, the loss is the balanced softmax.
        """
        self._priors = priors
        self._settings = settings
        self._weights = weights
        self._dual_cutout = dual_cutout
        self._by_label = by_label
        self._own_loss = own_loss
        self._smoothing = settings.smoothing or 0.0
        self._label_smoothing = LabelSmoothingCrossEntropy(self._smoothing)
        self._soft_targets = SoftTargetCrossEntropy()
        self._consistency = JsdCrossEntropy(splits, smoothing=self._smoothing)

    def move_to(self, device: torch.device) -> None:
        if self._weights is not None:
            self._weights = on_device(self._weights, device)
        if self._priors is not None:
            self._priors = on_device(self._priors, device)

    def _of_logits(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self._own_loss:
            return self._own_loss(logits, targets)
        if self._settings.jsd_loss:
            return self._consistency(logits, targets.argmax(1))
        smoothing = self._smoothing
        if self._priors is not None:
            # A class with no image counts as common, or nothing would push its logit below the others.
            logits = logits + self._priors.where(self._priors > 0, 1.0).log()
            # Even smoothing would give a rare class more than its whole prior, on every image.
            smoothed = targets * (1 - smoothing) + smoothing * self._priors
        elif self._by_label and self._weights is None and not self._settings.bce_loss:
            return self._label_smoothing(logits, targets.argmax(1))
        else:
            smoothed = targets * (1 - smoothing) + smoothing / targets.shape[1]
        if self._settings.bce_loss:
            return _binary_loss(logits, smoothed, self._settings, weight=self._weights)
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


def positive_weights(given: Sequence[str], labels: np.ndarray) -> torch.Tensor | None:
    """'balanced' makes each label's positives weigh as much as its negatives."""
    if not given:
        return None
    if list(given) == ["balanced"]:
        positives = TagRows(labels).sum(axis=0)
        negatives = len(labels) - positives - TagRows(labels).count_unknown(axis=0)
        return torch.tensor(negatives.clip(1) / positives.clip(1)).float()
    weights = _weights(given)
    width = labels.shape[1]
    if len(weights) not in (1, width):
        raise UsageError(f"--bce-pos-weight takes 'balanced', one number above 0, or {width} numbers, one a label.")
    return weights


def _over_views(settings: TrainSettings) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    return functools.partial(loss_over_views, aux_factor=settings.aux_factor, dual_cutout=settings.dual_cutout)


class TagLoss(TrainingLoss):
    def __init__(self, settings: TrainSettings, labels: np.ndarray, own_loss: LossOfLogits | None) -> None:
        self._settings = settings
        self._over_views = _over_views(settings)
        self._own_loss = own_loss
        self._weights = positive_weights(settings.bce_pos_weight, labels)
        self._asymmetric = AsymmetricLossMultiLabel(
            gamma_neg=settings.asl_gamma_neg,
            gamma_pos=settings.asl_gamma_pos,
            clip=settings.asl_clip,
            # Below 1, the power's slope at a sure answer is infinite.
            disable_torch_grad_focal_loss=any(
                0 < gamma < 1 for gamma in (settings.asl_gamma_neg, settings.asl_gamma_pos)
            ),
            reduction="none",
        )

    def move_to(self, device: torch.device) -> None:
        if self._weights is not None:
            self._weights = on_device(self._weights, device)
            self._asymmetric.pos_weight = self._weights

    def _of_logits(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self._own_loss:
            return self._own_loss(logits, targets)
        smoothing = self._settings.smoothing or 0.0
        wanted = Targets.of(targets, logits.shape[1])
        smoothed = wanted.values * (1 - smoothing) + smoothing / 2
        if self._settings.loss == "asl":
            return wanted.weigh(self._asymmetric(logits, smoothed)).sum() / len(logits)
        return _binary_loss(logits, smoothed, self._settings, weight=wanted.known, pos_weight=self._weights)

    def __call__(self, network: Forward, views: list[torch.Tensor], targets: torch.Tensor) -> dict[str, torch.Tensor]:
        loss, _ = self._over_views(network, views, targets, of_logits=self._of_logits)
        return {"loss": loss}


def number_losses(name: str, logits: torch.Tensor, targets: Targets, deltas: torch.Tensor) -> torch.Tensor:
    """Each image's mean over its targets. torch's Huber loss takes one delta, and here each target has its own."""
    errors = logits - targets.values
    sizes = errors.abs()
    if name == "huber":
        inner = sizes.minimum(deltas)
        return targets.weigh(inner * (sizes - inner / 2)).mean(1)
    return targets.weigh(sizes if name == "l1" else errors.square()).mean(1)


class NumberLoss(TrainingLoss):
    def __init__(self, settings: TrainSettings, of_logits: LossOfLogits, std: tuple[float, ...]) -> None:
        self._over_views = _over_views(settings)
        self._of_logits = of_logits
        self._std = std

    def __call__(self, network: Forward, views: list[torch.Tensor], targets: torch.Tensor) -> dict[str, torch.Tensor]:
        loss, logits = self._over_views(network, views, targets, of_logits=self._of_logits)
        wanted = Targets.of(targets, logits.shape[1])
        error = wanted.weigh((logits.detach() - wanted.values).abs() * constant(self._std, targets.device)).mean()
        return {"loss": loss, "mae": (error if wanted.known is None else error / wanted.known.mean()).float()}

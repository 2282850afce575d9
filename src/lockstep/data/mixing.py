"""Mixup, CutMix and RICAP, within groups of four positions, so that no split of the batch changes them."""

import numpy as np
import torch

from lockstep.config.settings import AugmentSettings
from lockstep.data.draws import Stream, uniform
from lockstep.data.occlusion import box_masks, centred_boxes, on_device
from lockstep.data.sampler import GROUP


def _beta(alpha: float, draws: np.ndarray) -> np.ndarray:
    from scipy.special import betaincinv

    return betaincinv(alpha, alpha, draws) if alpha else np.ones_like(draws)


def _blend(inputs: torch.Tensor, a: AugmentSettings, draws: np.ndarray) -> tuple[torch.Tensor, np.ndarray, np.ndarray]:
    count, size = len(inputs), inputs.shape[-1]
    partners = np.arange(count).reshape(-1, GROUP)[:, ::-1].ravel()
    mixed = draws[:, 0] < a.mixup_prob
    cut = mixed & (draws[:, 1] < (a.mixup_switch_prob if a.mixup and a.cutmix else float(bool(a.cutmix))))
    sides = np.where(cut, size * np.sqrt(1 - _beta(a.cutmix, draws[:, 2])), 0).astype(np.int64)
    boxes = centred_boxes(draws[:, 3:5], sides, size)
    blended = np.where(mixed & ~cut, 1 - _beta(a.mixup, draws[:, 2]), 0).astype(np.float32)
    weights = on_device(blended, inputs).view(-1, 1, 1, 1)
    if a.cutmix:
        weights = weights + box_masks(boxes, inputs)
    shares = blended + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) / size**2
    result = inputs.clone().lerp_(inputs[on_device(partners, inputs)], weights)
    return result, np.stack([np.arange(count), partners], axis=1), np.stack([1 - shares, shares], axis=1)


def _ricap(inputs: torch.Tensor, a: AugmentSettings, draws: np.ndarray) -> tuple[torch.Tensor, np.ndarray, np.ndarray]:
    count, size = len(inputs), inputs.shape[-1]
    own = np.arange(count)[:, None]
    sources = own // GROUP * GROUP + (own + np.arange(GROUP)) % GROUP
    cuts = np.where(draws[:, :1] < a.mixup_prob, (size * _beta(a.ricap, draws[:, 1:3])).round(), size).astype(np.int64)
    result, shares = torch.empty_like(inputs), np.zeros((count, GROUP))
    groups, result_groups = inputs.unflatten(0, (-1, GROUP)), result.unflatten(0, (-1, GROUP))
    for group, ((x, y), row) in enumerate(zip(cuts[::GROUP].tolist(), draws[::GROUP], strict=True)):
        patches = ((0, 0, x, y), (x, 0, size - x, y), (0, y, x, size - y), (x, y, size - x, size - y))
        for k, (left, top, w, h) in enumerate(patches):
            from_x, from_y = int(row[3 + 2 * k] * (size - w + 1)), int(row[4 + 2 * k] * (size - h + 1))
            patch = groups[group, :, :, from_y : from_y + h, from_x : from_x + w]
            result_groups[group, :, :, top : top + h, left : left + w] = patch.roll(-k, 0)
            shares[group * GROUP : (group + 1) * GROUP, k] = w * h / size**2
    return result, sources, shares


def mix(
    inputs: torch.Tensor, targets: torch.Tensor, a: AugmentSettings, seed: int, epoch: int, positions: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """Mixes images, and their (B, classes) targets by the same shares."""
    draws = uniform(seed, epoch, Stream.MIX, positions // GROUP, 3 + 2 * GROUP)
    result, sources, shares = (_ricap if a.ricap else _blend)(inputs, a, draws)
    weights = on_device(shares.astype(np.float32), inputs)
    return result, (targets[on_device(sources, inputs)] * weights[..., None]).sum(1)

"""Mixup, CutMix and RICAP, within groups of four positions, so that no split of the batch changes them."""

import numpy as np
import torch

from lockstep.config.settings import AugmentSettings
from lockstep.data.augment.occlusion import box_masks, centred_boxes
from lockstep.data.draws import Stream, uniform
from lockstep.data.sampler import GROUP
from lockstep.tensors import on_device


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
    weights = on_device(blended, inputs.device).view(-1, 1, 1, 1)
    if a.cutmix:
        weights = weights + box_masks(boxes, inputs)
    shares = blended + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) / size**2
    result = inputs.clone().lerp_(inputs[on_device(partners, inputs.device)], weights)
    return result, np.stack([np.arange(count), partners], axis=1), np.stack([1 - shares, shares], axis=1)


def _ricap(inputs: torch.Tensor, a: AugmentSettings, draws: np.ndarray) -> tuple[torch.Tensor, np.ndarray, np.ndarray]:
    count, size = len(inputs), inputs.shape[-1]
    own = np.arange(count)[:, None]
    sources = own // GROUP * GROUP + (own + np.arange(GROUP)) % GROUP
    cuts = np.where(draws[:, :1] < a.mixup_prob, (size * _beta(a.ricap, draws[:, 1:3])).round(), size).astype(np.int64)
    # Columns are the four patches: top left, top right, bottom left, bottom right.
    cut_x, cut_y = cuts[:, :1], cuts[:, 1:]
    lefts = cut_x * [0, 1, 0, 1]
    tops = cut_y * [0, 0, 1, 1]
    widths = np.where([True, False, True, False], cut_x, size - cut_x)
    heights = np.where([True, True, False, False], cut_y, size - cut_y)
    from_x = (draws[:, 3::2] * (size - widths + 1)).astype(np.int64)
    from_y = (draws[:, 4::2] * (size - heights + 1)).astype(np.int64)
    # With the batch's pixels numbered in a row, a patch's source is at a fixed distance from its place in an image.
    distances = (sources * size + from_y - tops) * size + from_x - lefts
    result = _patched(inputs, on_device(cuts, inputs.device), on_device(distances, inputs.device))
    return result, sources, widths * heights / size**2


def _patched(inputs: torch.Tensor, cuts: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
    count, channels, size, _ = inputs.shape
    places = torch.arange(size * size, device=inputs.device)
    patches = (places % size >= cuts[:, :1]) + 2 * (places // size >= cuts[:, 1:])
    pixels = inputs.permute(0, 2, 3, 1).reshape(-1, channels)
    taken = pixels[places + distances.gather(1, patches)]
    return taken.view(count, size, size, channels).permute(0, 3, 1, 2)


def mix(
    inputs: torch.Tensor, targets: torch.Tensor, a: AugmentSettings, seed: int, epoch: int, positions: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """Mixes images, and their (B, classes) targets by the same shares."""
    draws = uniform(seed, epoch, Stream.MIX, positions // GROUP, 3 + 2 * GROUP)
    result, sources, shares = (_ricap if a.ricap else _blend)(inputs, a, draws)
    weights = on_device(shares.astype(np.float32), inputs.device)
    return result, (targets[on_device(sources, inputs.device)] * weights[..., None]).sum(1)

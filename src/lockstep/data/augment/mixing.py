"""Mixup, CutMix and RICAP, within groups of four positions, so that no split of the batch changes them."""

from typing import NamedTuple

import numpy as np
import torch

from lockstep.config.settings import AugmentSettings
from lockstep.data.augment.occlusion import box_masks, centred_boxes
from lockstep.data.draws import Stream, uniform
from lockstep.data.sampler import GROUP
from lockstep.sizes import Size
from lockstep.tensors import on_device

# Whether to mix, two draws for the shares, and then an x and a y for each of RICAP's patches.
_DRAWS_PER_GROUP = 3 + 2 * GROUP


class _Mixture(NamedTuple):
    images: torch.Tensor
    sources: np.ndarray  # for each image, the rows of the batch that went into it
    shares: np.ndarray  # and how much of each


def _beta(alpha: float, draws: np.ndarray) -> np.ndarray:
    """Turns uniform draws into those of Beta(alpha, alpha). An alpha of 0 gives ones, which mix nothing."""
    from scipy.special import betaincinv

    if not alpha:
        return np.ones_like(draws)
    return betaincinv(alpha, alpha, draws)


def _cutmix_probability(settings: AugmentSettings) -> float:
    """That a group which is mixed gets CutMix and not Mixup."""
    if not settings.cuts:
        return 0.0
    if not settings.mixup:
        return 1.0
    return settings.mixup_switch_prob


def _cut_boxes(settings: AugmentSettings, draws: np.ndarray, size: Size) -> np.ndarray:
    place_draws = draws[:, 3:5]
    if settings.cutmix_minmax is None:
        side_shares = np.sqrt(1 - _beta(settings.cutmix, draws[:, 2]))
        return centred_boxes(place_draws, (side_shares[:, None] * size.xy).astype(np.int64), size)
    least, most = settings.cutmix_minmax
    sides = ((least + draws[:, 5:7] * (most - least)) * size.xy).astype(np.int64)
    corners = (place_draws * (size.xy - sides + 1)).astype(np.int64)  # the box lies wholly inside
    return np.concatenate([corners, corners + sides], axis=1)


def _blend(inputs: torch.Tensor, settings: AugmentSettings, draws: np.ndarray) -> _Mixture:
    """Mixup or CutMix. An image's partner is the one opposite it in its group."""
    count = len(inputs)
    size = Size.of(inputs.shape)
    own = np.arange(count)
    partners = own.reshape(-1, GROUP)[:, ::-1].ravel()
    is_mixed = draws[:, 0] < settings.mixup_prob
    is_cut = is_mixed & (draws[:, 1] < _cutmix_probability(settings))
    share_draws = draws[:, 2]

    # One interpolation does both: Mixup's box is empty, and CutMix's weight is 0 outside its box and 1 inside.
    boxes = _cut_boxes(settings, draws, size) * is_cut[:, None]
    mixup_shares = np.where(is_mixed & ~is_cut, 1 - _beta(settings.mixup, share_draws), 0).astype(np.float32)
    weights = on_device(mixup_shares, inputs.device).view(-1, 1, 1, 1)
    if settings.cuts:
        weights = weights + box_masks(boxes, inputs)
    images = inputs.clone().lerp_(inputs[on_device(partners, inputs.device)], weights)

    box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    partner_shares = mixup_shares + box_areas / size.area
    sources = np.stack([own, partners], axis=1)
    return _Mixture(images, sources, shares=np.stack([1 - partner_shares, partner_shares], axis=1))


def _ricap(inputs: torch.Tensor, settings: AugmentSettings, draws: np.ndarray) -> _Mixture:
    """Makes each image of four patches, one from every image of its group."""
    size = Size.of(inputs.shape)
    own = np.arange(len(inputs))[:, None]
    group_starts = own // GROUP * GROUP
    sources = group_starts + (own + np.arange(GROUP)) % GROUP  # itself, then the rest of its group in turn
    # The point where the patches meet. At the far corner, it leaves the image whole.
    is_mixed = draws[:, :1] < settings.mixup_prob
    cuts = np.where(is_mixed, (_beta(settings.ricap, draws[:, 1:3]) * size.xy).round(), size.xy).astype(np.int64)
    cut_x = cuts[:, :1]
    cut_y = cuts[:, 1:]
    # Columns are the four patches: top left, top right, bottom left, bottom right.
    lefts = cut_x * [0, 1, 0, 1]
    tops = cut_y * [0, 0, 1, 1]
    widths = np.where([True, False, True, False], cut_x, size.width - cut_x)
    heights = np.where([True, True, False, False], cut_y, size.height - cut_y)
    from_x = (draws[:, 3::2] * (size.width - widths + 1)).astype(np.int64)
    from_y = (draws[:, 4::2] * (size.height - heights + 1)).astype(np.int64)
    # With the batch's pixels numbered in a row, a patch's source is at a fixed distance from its place in an image.
    distances = (sources * size.height + from_y - tops) * size.width + from_x - lefts
    images = _patched(inputs, on_device(cuts, inputs.device), on_device(distances, inputs.device))
    return _Mixture(images, sources, shares=widths * heights / size.area)


def _patched(inputs: torch.Tensor, cuts: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
    """Takes every pixel from the distance of the patch that it lies in."""
    count, channels, height, width = inputs.shape
    places = torch.arange(height * width, device=inputs.device)
    is_right = places % width >= cuts[:, :1]
    is_below = places // width >= cuts[:, 1:]
    patches = is_right + 2 * is_below  # the columns of `distances`
    pixels = inputs.permute(0, 2, 3, 1).reshape(-1, channels)
    taken = pixels[places + distances.gather(1, patches)]
    return taken.view(count, height, width, channels).permute(0, 3, 1, 2)


def mix(
    inputs: torch.Tensor, targets: torch.Tensor, settings: AugmentSettings, seed: int, epoch: int, positions: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """Mixes images, and their (B, classes) targets by the same shares."""
    groups = positions // GROUP  # so that the images of a group get the same draws
    draws = uniform(seed, epoch, Stream.MIX, positions=groups, count=_DRAWS_PER_GROUP)
    mixture = _ricap(inputs, settings, draws) if settings.ricap else _blend(inputs, settings, draws)
    shares = on_device(mixture.shares.astype(np.float32), inputs.device)
    source_targets = targets[on_device(mixture.sources, inputs.device)]
    return mixture.images, (source_targets * shares[..., None]).sum(1)

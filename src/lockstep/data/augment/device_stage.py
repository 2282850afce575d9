"""The augmentation that runs by batch, on the device that trains: Mixup, CutMix, RICAP, erasing and cutout.

Mixing stays within groups of four positions, so that no split of a batch changes it. Regions are drawn on the host.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep.config.settings import AugmentSettings
from lockstep.data.augment.colour import jitter_batch, jitter_factors, jitters
from lockstep.data.batches import Batch, TrainImages, split_positions
from lockstep.data.draws import Stream, seeds, uniform
from lockstep.data.sampler import GROUP
from lockstep.support.sizes import Size
from lockstep.support.tensors import on_device

_ATTEMPTS = 10
_DRAWS_PER_IMAGE = 2  # whether to erase, and how many regions
_DRAWS_PER_REGION = 2 * _ATTEMPTS + 2  # every attempt's area, every attempt's aspect, then the top and the left
_NOISE_STARTS = 1 << 22  # the places in the table at which an image's noise may begin

# Whether to mix, two draws for the shares, and then an x and a y for each of RICAP's patches.
_DRAWS_PER_GROUP = 3 + 2 * GROUP


def box_masks(boxes: np.ndarray, inputs: torch.Tensor) -> torch.Tensor:
    """(B, 1, H, W) masks of (left, top, right, bottom) rows."""
    left, top, right, bottom = on_device(boxes, inputs.device).view(-1, 4, 1, 1).split(1, dim=1)
    xs = torch.arange(inputs.shape[3], device=inputs.device)
    ys = torch.arange(inputs.shape[2], device=inputs.device)[:, None]
    return ((xs >= left) & (xs < right)) & ((ys >= top) & (ys < bottom))


def draw_centred_boxes(draws: np.ndarray, lengths: np.ndarray | int, size: Size) -> np.ndarray:
    """Boxes around uniformly drawn centres, clipped at the border. `lengths` has (width, height) rows, or one side."""
    corners = (draws * size.xy).astype(np.int64) - lengths // 2
    return np.concatenate([corners, corners + lengths], axis=1).clip(0, size.xy * 2)


def cutout(inputs: torch.Tensor, side: int, seed: int, epoch: int, positions: np.ndarray, view: int) -> torch.Tensor:
    draws = uniform(seed, epoch, Stream.CUTOUT, positions=positions, count=4)  # an x and a y for each of two views
    boxes = draw_centred_boxes(draws[:, 2 * view : 2 * view + 2], side, size=Size.of(inputs.shape))
    return inputs.clone().masked_fill_(box_masks(boxes, inputs), 0)


def _draw_erasing_boxes(settings: AugmentSettings, draws: np.ndarray, size: Size) -> np.ndarray:
    """(B, recount, 4) rows of (left, top, right, bottom). Those of regions that are not erased are all zero."""
    is_chosen = draws[:, :1] < settings.reprob
    counts = 1 + (draws[:, 1:2] * settings.recount).astype(np.int64)
    region_draws = draws[:, _DRAWS_PER_IMAGE:].reshape(len(draws), settings.recount, _DRAWS_PER_REGION)
    least_share, most_share = settings.re_scale
    least_aspect, most_aspect = settings.re_ratio
    shares = least_share + region_draws[..., :_ATTEMPTS] * (most_share - least_share)
    areas = size.area / counts[..., None] * shares
    aspects = least_aspect * (most_aspect / least_aspect) ** region_draws[..., _ATTEMPTS : 2 * _ATTEMPTS]  # log-uniform
    aspects *= size.height / size.width  # or no region would fit into a strip
    tried_heights = np.sqrt(areas * aspects).round()
    tried_widths = np.sqrt(areas / aspects).round()
    fits = (tried_heights < size.height) & (tried_widths < size.width)
    first_fit = fits.argmax(-1, keepdims=True)
    heights = np.take_along_axis(tried_heights, first_fit, -1)[..., 0]
    widths = np.take_along_axis(tried_widths, first_fit, -1)[..., 0]
    tops = np.floor(region_draws[..., -2] * (size.height - heights + 1))
    lefts = np.floor(region_draws[..., -1] * (size.width - widths + 1))
    is_erased = is_chosen & (np.arange(settings.recount) < counts) & fits.any(-1)
    return np.stack([lefts, tops, lefts + widths, tops + heights], axis=-1).astype(np.int64) * is_erased[..., None]


def _draw_for_each_image(inputs: torch.Tensor, boxes: np.ndarray, noise_seeds: list[int], mode: str) -> None:
    """Draws only the noise that is used. That suits a CPU, but costs a GPU two kernel launches a region."""
    generator = torch.Generator(inputs.device)
    for image in np.flatnonzero(boxes.any(axis=(1, 2))):
        generator.manual_seed(noise_seeds[image])
        for left, top, right, bottom in filter(any, boxes[image].tolist()):  # a box of zeros is no region
            patch = inputs[image, :, top:bottom, left:right]
            shape = patch.shape if mode == "pixel" else (len(patch), 1, 1)  # or one value a channel
            patch.copy_(torch.randn(shape, generator=generator, device=inputs.device))


@functools.lru_cache(maxsize=1)
def _noise_table(seed: int, window: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return on_device(torch.randn(_NOISE_STARTS + window, generator=generator), device)


def _take_from_table(inputs: torch.Tensor, boxes: np.ndarray, seed: int, starts: np.ndarray, mode: str) -> None:
    """Gives each image a window on one table of noise, so that a GPU needs few kernel launches for the batch."""
    count, channels, height, width = inputs.shape
    regions = boxes.shape[1]
    window = height * width * channels if mode == "pixel" else regions * channels
    windows = _noise_table(seed, window, inputs.device).unfold(0, size=window, step=1)
    noise = windows[on_device(starts, inputs.device)]
    for region in range(regions):
        if mode == "pixel":
            values = noise.view(count, height, width, channels).permute(0, 3, 1, 2)
        else:
            values = noise.view(count, regions, channels, 1, 1)[:, region]
        torch.where(box_masks(boxes[:, region], inputs), values, inputs, out=inputs)


def erase(inputs: torch.Tensor, settings: AugmentSettings, seed: int, epoch: int, positions: np.ndarray) -> None:
    """In place, as timm's RandomErasing, whose own draws come from a global generator."""
    draw_count = _DRAWS_PER_IMAGE + settings.recount * _DRAWS_PER_REGION
    draws = uniform(seed, epoch, Stream.ERASE, positions=positions, count=draw_count)
    boxes = _draw_erasing_boxes(settings, draws, size=Size.of(inputs.shape))
    noise_seeds = seeds(seed, epoch, Stream.NOISE, positions=positions)
    if settings.remode == "const":
        for region in range(settings.recount):
            inputs.masked_fill_(box_masks(boxes[:, region], inputs), settings.re_value)
    elif settings.re_noise == "table":
        _take_from_table(inputs, boxes, seed=seed, starts=np.array(noise_seeds) % _NOISE_STARTS, mode=settings.remode)
    else:
        _draw_for_each_image(inputs, boxes, noise_seeds=noise_seeds, mode=settings.remode)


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
        return draw_centred_boxes(place_draws, (side_shares[:, None] * size.xy).astype(np.int64), size)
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
    images = _paste_patches(inputs, on_device(cuts, inputs.device), on_device(distances, inputs.device))
    return _Mixture(images, sources, shares=widths * heights / size.area)


def _paste_patches(inputs: torch.Tensor, cuts: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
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


def _normalize(data: TrainImages, images: torch.Tensor, place: dict[str, Any], *, is_clean: bool) -> torch.Tensor:
    augment = data.augment
    if jitters(augment) and not data.jitters_in_workers and not is_clean:
        factors = on_device(jitter_factors(augment, **place), images.device)
        planes = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        images = jitter_batch(planes, factors, with_hue=augment.hue > 0).permute(0, 2, 3, 1)
    inputs = data.preprocessing.normalize(images)
    if augment.reprob and not (is_clean and augment.resplit):
        erase(inputs, augment, **place)
    return inputs


def _views_of_splits(data: TrainImages, batch: Batch) -> list[torch.Tensor]:
    views = []
    for split, images in enumerate(batch["images"].chunk(data.augment.splits)):
        place = {"seed": data.seed, "epoch": batch["epoch"], "positions": split_positions(batch["positions"], split)}
        inputs = _normalize(data, images, place, is_clean=split == 0)
        views.append(cutout(inputs, data.augment.cutout, view=0, **place) if data.augment.cutout else inputs)
    return views


def network_inputs(data: TrainImages, batch: Batch) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The views to pass through the network (several with splits or dual cutout), and the unsmoothed targets.

    If any may be unknown, those are 0, and as many columns follow that say which. Mixing makes shares of both.
    """
    augment = data.augment
    targets = data.targets_of(batch["labels"])
    if data.has_unknown:
        targets = torch.cat([targets.nan_to_num(0), targets.isnan().float()], dim=1)
    if augment.aug_splits:
        return _views_of_splits(data, batch), targets
    place = {"seed": data.seed, "epoch": batch["epoch"], "positions": batch["positions"]}  # what every draw depends on
    inputs = _normalize(data, batch["images"], place, is_clean=False)
    mixing_has_ended = 0 < augment.mixup_off_epoch <= batch["epoch"] // data.epoch_repeats
    if augment.mixes and not mixing_has_ended:
        inputs, targets = mix(inputs, targets, augment, **place)
    if not augment.cutout:
        return [inputs], targets
    return [cutout(inputs, augment.cutout, view=view, **place) for view in range(augment.views)], targets

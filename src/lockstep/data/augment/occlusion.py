"""Random erasing and cutout, on a normalized batch. Regions are drawn on the host, so nothing waits for a GPU."""

import functools

import numpy as np
import torch

from lockstep.config.settings import AugmentSettings
from lockstep.data.draws import Stream, seeds, uniform
from lockstep.sizes import Size
from lockstep.tensors import on_device

_ATTEMPTS = 10
_DRAWS_PER_IMAGE = 2  # whether to erase, and how many regions
_DRAWS_PER_REGION = 2 * _ATTEMPTS + 2  # every attempt's area, every attempt's aspect, then the top and the left
_NOISE_STARTS = 1 << 22  # the places in the table at which an image's noise may begin


def box_masks(boxes: np.ndarray, inputs: torch.Tensor) -> torch.Tensor:
    """(B, 1, H, W) masks of (left, top, right, bottom) rows."""
    left, top, right, bottom = on_device(boxes, inputs.device).view(-1, 4, 1, 1).split(1, dim=1)
    xs = torch.arange(inputs.shape[3], device=inputs.device)
    ys = torch.arange(inputs.shape[2], device=inputs.device)[:, None]
    return ((xs >= left) & (xs < right)) & ((ys >= top) & (ys < bottom))


def centred_boxes(draws: np.ndarray, lengths: np.ndarray | int, size: Size) -> np.ndarray:
    """Boxes around uniformly drawn centres, clipped at the border. `lengths` has (width, height) rows, or one side."""
    corners = (draws * size.xy).astype(np.int64) - lengths // 2
    return np.concatenate([corners, corners + lengths], axis=1).clip(0, size.xy * 2)


def cutout(inputs: torch.Tensor, side: int, seed: int, epoch: int, positions: np.ndarray, view: int) -> torch.Tensor:
    draws = uniform(seed, epoch, Stream.CUTOUT, positions=positions, count=4)  # an x and a y for each of two views
    boxes = centred_boxes(draws[:, 2 * view : 2 * view + 2], side, size=Size.of(inputs.shape))
    return inputs.clone().masked_fill_(box_masks(boxes, inputs), 0)


def _erased_boxes(settings: AugmentSettings, draws: np.ndarray, size: Size) -> np.ndarray:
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
    boxes = _erased_boxes(settings, draws, size=Size.of(inputs.shape))
    noise_seeds = seeds(seed, epoch, Stream.NOISE, positions=positions)
    if settings.remode == "const":
        for region in range(settings.recount):
            inputs.masked_fill_(box_masks(boxes[:, region], inputs), settings.re_value)
    elif settings.re_noise == "table":
        _take_from_table(inputs, boxes, seed=seed, starts=np.array(noise_seeds) % _NOISE_STARTS, mode=settings.remode)
    else:
        _draw_for_each_image(inputs, boxes, noise_seeds=noise_seeds, mode=settings.remode)

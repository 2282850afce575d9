"""Random erasing and cutout, on a normalized batch. Regions are drawn on the host, so nothing waits for a GPU."""

import functools

import numpy as np
import torch

from lockstep.config.settings import AugmentSettings
from lockstep.data.draws import Stream, seeds, uniform
from lockstep.tensors import on_device

_ATTEMPTS = 10
_NOISE_STARTS = 1 << 22  # the places in the table at which an image's noise may begin


def box_masks(boxes: np.ndarray, inputs: torch.Tensor) -> torch.Tensor:
    """(B, 1, H, W) masks of (left, top, right, bottom) rows."""
    left, top, right, bottom = on_device(boxes, inputs.device).view(-1, 4, 1, 1).split(1, dim=1)
    xs = torch.arange(inputs.shape[3], device=inputs.device)
    ys = torch.arange(inputs.shape[2], device=inputs.device)[:, None]
    return ((xs >= left) & (xs < right)) & ((ys >= top) & (ys < bottom))


def centred_boxes(draws: np.ndarray, sides: np.ndarray | int, size: int) -> np.ndarray:
    """Squares around uniformly drawn centres, clipped at the border."""
    lengths = np.reshape(sides, (-1, 1))
    corners = (draws * size).astype(np.int64) - lengths // 2
    return np.concatenate([corners, corners + lengths], axis=1).clip(0, size)


def cutout(inputs: torch.Tensor, side: int, seed: int, epoch: int, positions: np.ndarray, view: int) -> torch.Tensor:
    draws = uniform(seed, epoch, Stream.CUTOUT, positions, 4)[:, 2 * view : 2 * view + 2]
    return inputs.clone().masked_fill_(box_masks(centred_boxes(draws, side, inputs.shape[-1]), inputs), 0)


def _erased_boxes(a: AugmentSettings, draws: np.ndarray, size: int) -> np.ndarray:
    """(B, recount, 4) rows of (left, top, right, bottom). Those of regions that are not erased are all zero."""
    counts = 1 + (draws[:, 1:2] * a.recount).astype(np.int64)
    regions = draws[:, 2:].reshape(len(draws), a.recount, -1)
    shares = a.re_scale[0] + regions[..., :_ATTEMPTS] * (a.re_scale[1] - a.re_scale[0])
    areas = size * size / counts[..., None] * shares
    aspects = a.re_ratio[0] * (a.re_ratio[1] / a.re_ratio[0]) ** regions[..., _ATTEMPTS : 2 * _ATTEMPTS]
    tried_heights = np.sqrt(areas * aspects).round()
    tried_widths = np.sqrt(areas / aspects).round()
    fits = (tried_heights < size) & (tried_widths < size)
    first_fit = fits.argmax(-1, keepdims=True)
    heights = np.take_along_axis(tried_heights, first_fit, -1)[..., 0]
    widths = np.take_along_axis(tried_widths, first_fit, -1)[..., 0]
    tops = np.floor(regions[..., -2] * (size - heights + 1))
    lefts = np.floor(regions[..., -1] * (size - widths + 1))
    is_erased = (draws[:, :1] < a.reprob) & (np.arange(a.recount) < counts) & fits.any(-1)
    return np.stack([lefts, tops, lefts + widths, tops + heights], axis=-1).astype(np.int64) * is_erased[..., None]


def _draw_for_each_image(inputs: torch.Tensor, boxes: np.ndarray, noise_seeds: list[int], mode: str) -> None:
    """The least arithmetic, which suits a CPU, but two launches a region."""
    generator = torch.Generator(inputs.device)
    for image in np.flatnonzero(boxes.any(axis=(1, 2))):
        generator.manual_seed(noise_seeds[image])
        for left, top, right, bottom in filter(any, boxes[image].tolist()):
            patch = inputs[image, :, top:bottom, left:right]
            shape = patch.shape if mode == "pixel" else (len(patch), 1, 1)
            patch.copy_(torch.randn(shape, generator=generator, device=inputs.device))


@functools.lru_cache(maxsize=1)
def _noise_table(seed: int, window: int, device: torch.device) -> torch.Tensor:
    return on_device(torch.randn(_NOISE_STARTS + window, generator=torch.Generator().manual_seed(seed)), device)


def _take_from_table(inputs: torch.Tensor, boxes: np.ndarray, seed: int, starts: np.ndarray, mode: str) -> None:
    """A few launches for the whole batch."""
    count, channels, height, width = inputs.shape
    regions = boxes.shape[1]
    window = height * width * channels if mode == "pixel" else regions * channels
    noise = _noise_table(seed, window, inputs.device).unfold(0, window, 1)[on_device(starts, inputs.device)]
    for region in range(regions):
        if mode == "pixel":
            values = noise.view(count, height, width, channels).permute(0, 3, 1, 2)
        else:
            values = noise.view(count, regions, channels, 1, 1)[:, region]
        torch.where(box_masks(boxes[:, region], inputs), values, inputs, out=inputs)


def erase(inputs: torch.Tensor, a: AugmentSettings, seed: int, epoch: int, positions: np.ndarray) -> None:
    """In place, as timm's RandomErasing, whose own draws come from a global generator."""
    draws = uniform(seed, epoch, Stream.ERASE, positions, 2 + a.recount * (2 * _ATTEMPTS + 2))
    boxes = _erased_boxes(a, draws, inputs.shape[-1])
    noise_seeds = seeds(seed, epoch, Stream.NOISE, positions)
    if a.remode == "const":
        for region in range(a.recount):
            inputs.masked_fill_(box_masks(boxes[:, region], inputs), a.re_value)
    elif a.re_noise == "table":
        _take_from_table(inputs, boxes, seed=seed, starts=np.array(noise_seeds) % _NOISE_STARTS, mode=a.remode)
    else:
        _draw_for_each_image(inputs, boxes, noise_seeds=noise_seeds, mode=a.remode)

"""Random erasing and cutout, on a normalized batch. Regions are drawn on the host, so nothing waits for a GPU."""

import numpy as np
import torch

from lockstep.config.settings import AugmentSettings
from lockstep.data.draws import Stream, seeds, uniform

_ATTEMPTS = 10


def on_device(values: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(like.device, non_blocking=True)


def box_masks(boxes: np.ndarray, inputs: torch.Tensor) -> torch.Tensor:
    """(B, 1, H, W) masks of (left, top, right, bottom) rows."""
    left, top, right, bottom = on_device(boxes, inputs).view(-1, 4, 1, 1).split(1, dim=1)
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


def _region(draws: np.ndarray, count: int, size: int, a: AugmentSettings) -> tuple[int, int, int, int] | None:
    areas = size * size / count * (a.re_scale[0] + draws[:_ATTEMPTS] * (a.re_scale[1] - a.re_scale[0]))
    aspects = a.re_ratio[0] * (a.re_ratio[1] / a.re_ratio[0]) ** draws[_ATTEMPTS : 2 * _ATTEMPTS]
    for height, width in zip(np.sqrt(areas * aspects).round(), np.sqrt(areas / aspects).round(), strict=True):
        if height < size and width < size:
            return int(draws[-2] * (size - height + 1)), int(draws[-1] * (size - width + 1)), int(height), int(width)
    return None


def erase(inputs: torch.Tensor, a: AugmentSettings, seed: int, epoch: int, positions: np.ndarray) -> None:
    """In place, as timm's RandomErasing, whose own draws come from a global generator."""
    draws = uniform(seed, epoch, Stream.ERASE, positions, 2 + a.recount * (2 * _ATTEMPTS + 2))
    noise_seeds = seeds(seed, epoch, Stream.NOISE, positions)
    generator = torch.Generator(inputs.device)
    for i in np.flatnonzero(draws[:, 0] < a.reprob):
        count = 1 + int(draws[i, 1] * a.recount)
        generator.manual_seed(noise_seeds[i])
        for region_draws in draws[i, 2:].reshape(a.recount, -1)[:count]:
            if region := _region(region_draws, count, inputs.shape[-1], a):
                top, left, height, width = region
                patch = inputs[i, :, top : top + height, left : left + width]
                if a.remode == "const":
                    patch.fill_(a.re_value)
                else:
                    shape = patch.shape if a.remode == "pixel" else (len(patch), 1, 1)
                    patch.copy_(torch.randn(shape, generator=generator, device=inputs.device))

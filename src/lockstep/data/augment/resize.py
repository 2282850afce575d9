"""Crops and resizes in one step: one image at a time, or a whole batch of small ones."""

import math

import cv2
import numpy as np
import torch
from PIL import Image

from lockstep.data.decode import Picture

FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "nearest": Image.Resampling.NEAREST,
    "lanczos": Image.Resampling.LANCZOS,
}
_ATTEMPTS = 10
DRAWS_PER_BOX = 2 * _ATTEMPTS + 2

# Parallelism comes from workers and decoding threads. OpenCV's own pool also hangs after a fork.
cv2.setNumThreads(0)


def random_boxes(
    widths: np.ndarray, heights: np.ndarray, draws: np.ndarray, scale: tuple[float, float], ratio: tuple[float, float]
) -> np.ndarray:
    """(x, y, w, h) rows, distributed as torchvision's RandomResizedCrop: the first of ten tries that fits."""
    areas = (widths * heights)[:, None] * (scale[0] + draws[:, :_ATTEMPTS] * (scale[1] - scale[0]))
    aspects = ratio[0] * (ratio[1] / ratio[0]) ** draws[:, _ATTEMPTS : 2 * _ATTEMPTS]
    ws, hs = np.sqrt(areas * aspects).round(), np.sqrt(areas / aspects).round()
    fits = (ws >= 1) & (hs >= 1) & (ws <= widths[:, None]) & (hs <= heights[:, None])
    first, found = (np.arange(len(draws)), fits.argmax(axis=1)), fits.any(axis=1)
    w = np.where(found, ws[first], np.minimum(widths, (heights * ratio[1]).round()).clip(1))
    h = np.where(found, hs[first], np.minimum(heights, (widths / ratio[0]).round()).clip(1))
    x = np.where(found, draws[:, -2] * (widths - w + 1), (widths - w) // 2)
    y = np.where(found, draws[:, -1] * (heights - h + 1), (heights - h) // 2)
    return np.stack([x, y, w, h], axis=1).astype(np.int64)


def central_boxes(widths: np.ndarray, heights: np.ndarray, share: float) -> np.ndarray:
    side = (np.minimum(widths, heights) * min(share, 1)).round().clip(1).astype(np.int64)
    return np.stack([(widths - side) // 2, (heights - side) // 2, side, side], axis=1)


def _smoothing(shrink: float) -> np.ndarray:
    """Three taps that give plain bilinear sampling the variance of Pillow's widened triangle filter."""
    side = max(shrink * shrink - 1, 0) / 12
    return np.array([side, 1 - 2 * side, side], np.float32)


def resize_into(out: np.ndarray, pixels: np.ndarray, interpolation: str) -> None:
    size = (out.shape[1], out.shape[0])
    shrink_x, shrink_y = pixels.shape[1] / size[0], pixels.shape[0] / size[1]
    if interpolation != "bilinear" or max(shrink_x, shrink_y) > 2.2:
        out[:] = np.asarray(Image.fromarray(pixels).resize(size, FILTERS[interpolation]))
        return
    if max(shrink_x, shrink_y) > 1.05:
        pixels = cv2.sepFilter2D(
            pixels, -1, _smoothing(shrink_x), _smoothing(shrink_y), borderType=cv2.BORDER_REPLICATE
        )
    cv2.resize(pixels, size, dst=out, interpolation=cv2.INTER_LINEAR)


def crop_into(out: np.ndarray, picture: Picture, box: list[int], interpolation: str) -> None:
    """Decodes no more than `box` needs. At a reduced scale the box moves to the nearest whole pixels."""
    x, y, w, h = box
    reduction = picture.largest_reduction(min(w / out.shape[1], h / out.shape[0]))
    if reduction > 1:
        x, y, w, h = x // reduction, y // reduction, w // reduction, h // reduction
    pixels = picture.pixels(reduction, rows=y + h, fast=min(w, h) * reduction > 64)
    resize_into(out, pixels[y : y + h, x : x + w], interpolation)


def shrunk_shape(width: int, height: int, short_side: int) -> tuple[int, int]:
    factor = min(short_side / min(width, height), 1)
    return max(round(height * factor), 1), max(round(width * factor), 1)


def shrink(picture: Picture, short_side: int) -> np.ndarray:
    height, width = shrunk_shape(picture.width, picture.height, short_side)
    pixels = picture.pixels(picture.largest_reduction(picture.width / width))
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))


def _kernel(distance: torch.Tensor, interpolation: str) -> torch.Tensor:
    if interpolation == "bilinear":
        return (1 - distance).clamp_(min=0)
    if interpolation == "lanczos":
        return torch.sinc(distance) * torch.sinc(distance / 3) * (distance < 3)
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return torch.where(distance < 1, near, far * (distance < 2))


def _enlarge_batch(out: np.ndarray, images: np.ndarray, boxes: np.ndarray) -> None:
    """Bilinear enlarging needs no antialiasing, so one remap of the images, stacked, does it."""
    size, height = out.shape[1], images.shape[1]
    starts, lengths = boxes[:, :2, None], boxes[:, 2:, None]
    # In 256ths of a pixel, which fp32 holds exactly wherever in the stack an image lies.
    places = starts + (((np.arange(size) + 0.5) * lengths / size - 0.5).clip(0, lengths - 1) * 256).round() / 256
    places[:, 1] += np.arange(len(images))[:, None] * height
    places = places.astype(np.float32)
    xs, ys = np.repeat(places[:, 0], size, axis=0), np.repeat(places[:, 1], size).reshape(-1, size)
    stack = images.reshape(-1, *images.shape[2:])
    cv2.remap(stack, xs, ys, cv2.INTER_LINEAR, dst=out.reshape(-1, size, 3), borderMode=cv2.BORDER_REPLICATE)


class BatchResizer:
    """Crops and resizes small images of one shape by two matrix products, as Pillow would one by one."""

    def __init__(self, longest: int, size: int, interpolation: str) -> None:
        self.longest, self.size = longest, size
        self._only_enlarges = interpolation == "bilinear" and longest <= size
        # A crop is one of few (start, length) pairs, so every weight matrix is a window on this table.
        table = torch.zeros(longest + 1, size, 2 * longest)
        for length in range(1, longest + 1):
            step = length / size
            centres = (torch.arange(size, dtype=torch.float64) + 0.5) * step
            if interpolation == "nearest":
                weights = torch.nn.functional.one_hot(centres.long(), length).double()
            else:
                distances = (torch.arange(length) + 0.5 - centres[:, None]).abs() / max(step, 1)
                weights = _kernel(distances, interpolation)
            # Multiples of 2**-14 times bytes add up exactly in fp32, so no batch size or thread count moves a pixel.
            weights = (weights / weights.sum(1, keepdim=True) * 2**14).round() / 2**14
            table[length, :, longest : longest + length] = weights.float()
        self._windows = np.lib.stride_tricks.sliding_window_view(table.numpy(), longest, axis=2).transpose(0, 2, 1, 3)

    def _weights(self, starts: np.ndarray, lengths: np.ndarray, side: int) -> torch.Tensor:
        return torch.from_numpy(self._windows[..., :side][lengths, self.longest - starts])

    def __call__(self, images: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        out = np.empty((len(images), self.size, self.size, 3), np.uint8)
        step = min(math.ceil(2**16 / self.size**2), 256)  # pieces that stay in the processor's cache
        for start in range(0, len(images), step):
            piece = slice(start, start + step)
            (_enlarge_batch if self._only_enlarges else self._multiply)(out[piece], images[piece], boxes[piece])
        return out

    def _multiply(self, out: np.ndarray, images: np.ndarray, boxes: np.ndarray) -> None:
        (height, width), (x, y, w, h) = images.shape[1:3], boxes.T
        rows = (
            torch.bmm(self._weights(y, h, height), torch.from_numpy(images).flatten(2).float()).round_().clamp_(0, 255)
        )
        planes = rows.view(-1, self.size, width, 3).permute(0, 3, 1, 2).reshape(-1, 3 * self.size, width)
        result = torch.bmm(planes, self._weights(x, w, width).transpose(1, 2)).round_().clamp_(0, 255)
        channels = result.to(torch.uint8).view(-1, 3, self.size, self.size).permute(1, 0, 2, 3).contiguous().numpy()
        cv2.merge([channel.reshape(-1, self.size) for channel in channels], dst=out.reshape(-1, self.size, 3))

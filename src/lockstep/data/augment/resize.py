"""Crops and resizes in one step: one image at a time, or a whole batch of small ones."""

import math

import cv2
import numpy as np
import torch
from PIL import Image

from lockstep.data.bands import by_threes
from lockstep.data.decode import Picture

FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "nearest": Image.Resampling.NEAREST,
    "lanczos": Image.Resampling.LANCZOS,
}
_ATTEMPTS = 10
DRAWS_PER_BOX = 2 * _ATTEMPTS + 2  # every attempt's area, every attempt's aspect, then x and y

_MAX_UNSMOOTHED_SHRINK = 1.05  # up to here, the smoothing would be too slight to be worth a pass
_MAX_OPENCV_SHRINK = 2.2  # beyond this, three taps are too few to stand in for Pillow's filter
_MAX_FINELY_DECODED_SIDE = 64  # a crop this small would show the repeated colour samples of fast decoding
# A batch is resized in pieces that stay in the processor's cache.
_PIECE_PIXELS = 2**16
_MAX_PIECE_IMAGES = 256  # also keeps their stack under the 32,767 rows that cv2.remap takes


def random_boxes(
    widths: np.ndarray, heights: np.ndarray, draws: np.ndarray, scale: tuple[float, float], ratio: tuple[float, float]
) -> np.ndarray:
    """(x, y, width, height) rows, distributed as torchvision's RandomResizedCrop: the first of ten tries that fits."""
    least_share, most_share = scale
    least_aspect, most_aspect = ratio
    areas = (widths * heights)[:, None] * (least_share + draws[:, :_ATTEMPTS] * (most_share - least_share))
    aspects = least_aspect * (most_aspect / least_aspect) ** draws[:, _ATTEMPTS : 2 * _ATTEMPTS]  # log-uniform
    tried_widths = np.sqrt(areas * aspects).round()
    tried_heights = np.sqrt(areas / aspects).round()
    has_pixels = (tried_widths >= 1) & (tried_heights >= 1)
    fits = has_pixels & (tried_widths <= widths[:, None]) & (tried_heights <= heights[:, None])
    found = fits.any(axis=1)
    first_fit = (np.arange(len(draws)), fits.argmax(axis=1))

    # Where no try fits, the box is the largest central one with an allowed aspect.
    fallback_widths = np.minimum(widths, (heights * most_aspect).round()).clip(1)
    fallback_heights = np.minimum(heights, (widths / least_aspect).round()).clip(1)
    box_widths = np.where(found, tried_widths[first_fit], fallback_widths)
    box_heights = np.where(found, tried_heights[first_fit], fallback_heights)
    x = np.where(found, draws[:, -2] * (widths - box_widths + 1), (widths - box_widths) // 2)
    y = np.where(found, draws[:, -1] * (heights - box_heights + 1), (heights - box_heights) // 2)
    return np.stack([x, y, box_widths, box_heights], axis=1).astype(np.int64)


def draw_trimmed_boxes(
    widths: np.ndarray, heights: np.ndarray, draws: np.ndarray, scale: tuple[float, float], ratio: tuple[float, float]
) -> np.ndarray:
    """Whole images, less the margins that `random_boxes` would cut from a square of the short side.

    So a strip loses no more pixels from its ends than from its sides.
    """
    sides = np.minimum(widths, heights)
    boxes = random_boxes(sides, sides, draws, scale=scale, ratio=ratio)
    boxes[:, 2] += widths - sides
    boxes[:, 3] += heights - sides
    return boxes


def central_boxes(widths: np.ndarray, heights: np.ndarray, share: float, aspect: float | None) -> np.ndarray:
    """`share` of each side of the largest box whose width over height is `aspect`, or with None, of the image."""
    sides = np.stack([widths, heights], axis=1)
    largest = sides if aspect is None else np.minimum(sides, sides[:, ::-1] * [aspect, 1 / aspect])
    kept = (largest * min(share, 1)).round().clip(1).astype(np.int64)
    return np.concatenate([(sides - kept) // 2, kept], axis=1)


def inside_border(out: np.ndarray, box: list[int], colour: list[int]) -> np.ndarray:
    """Fills `out` with `colour`, and returns the largest central part of it that has the shape of `box`."""
    _, _, box_width, box_height = box
    factor = min(out.shape[0] / box_height, out.shape[1] / box_width)
    height = max(round(box_height * factor), 1)
    width = max(round(box_width * factor), 1)
    top = (out.shape[0] - height) // 2
    left = (out.shape[1] - width) // 2
    out[:] = colour
    return out[top : top + height, left : left + width]


def _smoothing(shrink: float) -> np.ndarray:
    """Three taps that give plain bilinear sampling the variance of Pillow's widened triangle filter."""
    outer_tap = max(shrink * shrink - 1, 0) / 12
    return np.array([outer_tap, 1 - 2 * outer_tap, outer_tap], np.float32)


def resize_into(out: np.ndarray, pixels: np.ndarray, interpolation: str) -> None:
    """By OpenCV, which is faster, where it can come close to Pillow."""
    height, width, planes = out.shape
    if planes != 3:
        out[:] = by_threes(pixels, lambda three, _: _resized(three, (height, width), interpolation))
        return
    shrink_x = pixels.shape[1] / width
    shrink_y = pixels.shape[0] / height
    most_shrink = max(shrink_x, shrink_y)
    if interpolation != "bilinear" or most_shrink > _MAX_OPENCV_SHRINK:
        out[:] = np.asarray(Image.fromarray(pixels).resize((width, height), FILTERS[interpolation]))
        return
    if most_shrink > _MAX_UNSMOOTHED_SHRINK:
        pixels = cv2.sepFilter2D(
            pixels, -1, _smoothing(shrink_x), _smoothing(shrink_y), borderType=cv2.BORDER_REPLICATE
        )
    cv2.resize(pixels, (width, height), dst=out, interpolation=cv2.INTER_LINEAR)


def _resized(pixels: np.ndarray, size: tuple[int, int], interpolation: str) -> np.ndarray:
    out = np.empty((*size, pixels.shape[2]), np.uint8)
    resize_into(out, pixels, interpolation)
    return out


def crop_into(out: np.ndarray, picture: Picture, box: list[int], interpolation: str) -> None:
    """Decodes no more than `box` needs. At a reduced scale the box is rounded down to whole pixels."""
    x, y, width, height = box
    reduction = picture.largest_reduction(min(width / out.shape[1], height / out.shape[0]))
    if reduction > 1:
        x //= reduction
        y //= reduction
        width //= reduction
        height //= reduction
    is_large = min(width, height) * reduction > _MAX_FINELY_DECODED_SIDE
    pixels = picture.pixels(reduction, rows=y + height, fast=is_large)
    resize_into(out, pixels[y : y + height, x : x + width], interpolation)


def shrunk_shape(width: int, height: int, short_side: int) -> tuple[int, int]:
    """(height, width), as an array has them. A smaller image is not enlarged."""
    factor = min(short_side / min(width, height), 1)
    return max(round(height * factor), 1), max(round(width * factor), 1)


def shrink(picture: Picture, short_side: int) -> np.ndarray:
    height, width = shrunk_shape(picture.width, picture.height, short_side)
    pixels = picture.pixels(picture.largest_reduction(picture.width / width))
    if pixels.shape[:2] == (height, width):
        return pixels
    return _resized(pixels, (height, width), "bicubic")


def _kernel(distance: torch.Tensor, interpolation: str) -> torch.Tensor:
    if interpolation == "bilinear":
        return (1 - distance).clamp_(min=0)
    if interpolation == "lanczos":
        return torch.sinc(distance) * torch.sinc(distance / 3) * (distance < 3)
    # Keys' cubic with a = -0.5, as in Pillow.
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return torch.where(distance < 1, near, far * (distance < 2))


def _enlarge_batch(out: np.ndarray, images: np.ndarray, boxes: np.ndarray) -> None:
    """Bilinear enlarging needs no antialiasing, so one remap of the images, stacked, does it."""
    size = out.shape[1]
    height = images.shape[1]
    # These and `places` are indexed by image, then x or y, then output pixel.
    starts = boxes[:, :2, None]
    lengths = boxes[:, 2:, None]
    places_in_box = ((np.arange(size) + 0.5) * lengths / size - 0.5).clip(0, lengths - 1)
    # In 256ths of a pixel, which fp32 holds exactly wherever in the stack an image lies.
    places = starts + (places_in_box * 256).round() / 256
    places[:, 1] += np.arange(len(images))[:, None] * height  # each image's top in the stack
    places = places.astype(np.float32)
    xs = np.repeat(places[:, 0], size, axis=0)
    ys = np.repeat(places[:, 1], size).reshape(-1, size)
    stack = images.reshape(-1, *images.shape[2:])
    cv2.remap(stack, xs, ys, cv2.INTER_LINEAR, dst=out.reshape(-1, size, 3), borderMode=cv2.BORDER_REPLICATE)


def _resizing_matrix(length: int, size: int, interpolation: str) -> torch.Tensor:
    """(size, length) weights that make `size` pixels out of `length`."""
    step = length / size
    centres = (torch.arange(size, dtype=torch.float64) + 0.5) * step
    if interpolation == "nearest":
        weights = torch.nn.functional.one_hot(centres.long(), length).double()
    else:
        # Shrinking widens the filter, against aliasing.
        distances = (torch.arange(length) + 0.5 - centres[:, None]).abs() / max(step, 1)
        weights = _kernel(distances, interpolation)
    # Multiples of 2**-14 times bytes add up exactly in fp32, so no batch size or thread count moves a pixel.
    weights = (weights / weights.sum(1, keepdim=True) * 2**14).round() / 2**14
    return weights.float()


class BatchResizer:
    """Crops and resizes small images of one shape by two matrix products, as Pillow would one by one."""

    def __init__(self, longest: int, size: int, interpolation: str) -> None:
        self.longest = longest
        self.size = size
        self._only_enlarges = interpolation == "bilinear" and longest <= size
        # A crop's weights are those of its length, moved to its start. So the table holds each length's once, after
        # `longest` zeros, and the window that begins `start` columns before them is the matrix of that crop.
        table = torch.zeros(longest + 1, size, 2 * longest)
        for length in range(1, longest + 1):
            table[length, :, longest : longest + length] = _resizing_matrix(length, size, interpolation)
        windows = np.lib.stride_tricks.sliding_window_view(table.numpy(), longest, axis=2)
        self._windows = windows.transpose(0, 2, 1, 3)  # by length, window, output pixel and input pixel

    def _weights(self, starts: np.ndarray, lengths: np.ndarray, side: int) -> torch.Tensor:
        """(B, size, side) matrices that crop and resize along one axis."""
        return torch.from_numpy(self._windows[..., :side][lengths, self.longest - starts])

    def __call__(self, images: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        out = np.empty((len(images), self.size, self.size, 3), np.uint8)
        piece_length = min(math.ceil(_PIECE_PIXELS / self.size**2), _MAX_PIECE_IMAGES)
        for start in range(0, len(images), piece_length):
            piece = slice(start, start + piece_length)
            if self._only_enlarges:
                _enlarge_batch(out[piece], images[piece], boxes[piece])
            else:
                self._multiply(out[piece], images[piece], boxes[piece])
        return out

    def _multiply(self, out: np.ndarray, images: np.ndarray, boxes: np.ndarray) -> None:
        """Resizes the height and then the width. Like Pillow, it rounds to bytes after each."""
        size = self.size
        height, width = images.shape[1:3]
        x, y, box_widths, box_heights = boxes.T

        vertical = self._weights(y, box_heights, height)
        rows = torch.bmm(vertical, torch.from_numpy(images).flatten(2).float()).round_().clamp_(0, 255)

        # The second product needs the width as the last axis, so the channels become planes, one above the other.
        planes = rows.view(-1, size, width, 3).permute(0, 3, 1, 2).reshape(-1, 3 * size, width)
        horizontal = self._weights(x, box_widths, width).transpose(1, 2)
        result = torch.bmm(planes, horizontal).round_().clamp_(0, 255)

        channels = result.to(torch.uint8).view(-1, 3, size, size).permute(1, 0, 2, 3).contiguous().numpy()
        cv2.merge([channel.reshape(-1, size) for channel in channels], dst=out.reshape(-1, size, 3))

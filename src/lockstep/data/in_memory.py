"""Images that a caller hands over as Python objects."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from lockstep.config.objects import describe_value
from lockstep.data.bands import encode_array
from lockstep.data.decode import (
    Picture,
    Unreadable,
    has_deep_mode,
    open_picture,
    require_picture,
    upright_rgb,
    upright_values,
)
from lockstep.data.intensity import SIXTEEN_BITS, Bands, IntensityRange
from lockstep.support.errors import UsageError

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | torch.Tensor

_CHANNEL_COUNTS = (1, 3, 4)
_ROUNDING = 1e-3  # how far resizing in floats may overshoot 0 and 1


def channels_last(image: np.ndarray | torch.Tensor) -> np.ndarray | None:
    """As (H, W, C), or None if it has no image's shape. Where both fit, a tensor is (C, H, W) and an array is not."""
    is_tensor = isinstance(image, torch.Tensor)
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if image.ndim == 2:
        image = image[..., None]
    elif image.ndim == 3 and len(image) in _CHANNEL_COUNTS and (is_tensor or image.shape[2] not in _CHANNEL_COUNTS):
        image = image.transpose(1, 2, 0)
    return image if image.ndim == 3 and image.size and image.shape[2] in _CHANNEL_COUNTS else None


def _as_bytes(values: np.ndarray, where: str) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    low = values.min()
    high = values.max()
    if values.dtype.kind in "iu":  # as `datasets` gives an array of bytes back
        if low < 0 or high > 255:
            raise UsageError(f"{where} must hold whole numbers from 0 to 255, and holds {low} to {high}. Scale it.")
        return values.astype(np.uint8)
    if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
        raise UsageError(
            f"{where} must hold uint8, or floats from 0 to 1, and holds floats from {low:.3g} to {high:.3g}. Lockstep "
            "normalizes images itself: leave any Normalize out here, and give fit() its numbers as mean= and std=."
        )
    return (values.astype(np.float32) * 255).round().clip(0, 255).astype(np.uint8)


def _array_of(image: Any, where: str) -> np.ndarray:
    if isinstance(image, list):  # as `datasets` holds an array
        with contextlib.suppress(ValueError):
            image = np.array(image)
    values = channels_last(image) if isinstance(image, np.ndarray | torch.Tensor) else None
    if values is None or values.dtype.kind not in "iuf":
        raise UsageError(
            f"{where} must be a path, a Pillow image, or an array or tensor of uint8 or floats with 1, 3 or 4 "
            f"channels. It is {describe_value(image)}."
        )
    return values


def pixels_of(image: Any, where: str) -> np.ndarray:
    """Upright (H, W, 3) bytes of a Pillow image, an array or a tensor. `where` names it in an error."""
    if isinstance(image, Image.Image):
        return np.asarray(upright_rgb(image))
    values = _as_bytes(_array_of(image, where), where)
    return np.asarray(upright_rgb(Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)))


def encode_bands(image: Any) -> bytes | None:
    """An array or a tensor, as the file that the decoder reads bands from. None for any other image."""
    if isinstance(image, torch.Tensor) and image.ndim == 3:
        image = image.detach().cpu().permute(1, 2, 0)
        image = (image.float() if image.is_floating_point() else image).numpy()
    return encode_array(image) if isinstance(image, np.ndarray) and image.dtype.kind in "biuf" else None


def source_of(image: Any, where: str) -> np.ndarray:
    """As `pixels_of`, but a deep Pillow image keeps its values, which `open_picture` scales."""
    if isinstance(image, Image.Image) and has_deep_mode(image):
        return upright_values(image)
    return pixels_of(image, where)


def _is_in_units_of(intensity: IntensityRange, values: np.ndarray) -> bool:
    if values.dtype == np.uint8:
        return False
    if intensity != SIXTEEN_BITS or values.dtype == np.uint16:
        return True
    # Programs give a model of full 16-bit images what they give any other: floats to 1, or bytes in a wider type.
    return bool(values.max() > (1 + _ROUNDING if values.dtype.kind == "f" else 255))


def _source_for_model(image: Any, intensity: IntensityRange | None) -> np.ndarray:
    if intensity is None or isinstance(image, Image.Image):
        return source_of(image, "An image")
    values = _array_of(image, "An image")
    if not _is_in_units_of(intensity, values):
        return pixels_of(image, "An image")
    if values.shape[2] == 4 and values.dtype != np.uint16:
        raise UsageError(f"An image of {values.dtype} must have 1 or 3 channels, and has 4. Leave out the alpha.")
    return values[..., 0] if values.shape[2] == 1 else values


def picture_of(image: ImageLike, intensity: IntensityRange | None = None) -> Picture:
    """Decoded. For one image that the user asks about, of a model with this range."""
    if isinstance(image, str | os.PathLike):
        return require_picture(os.fspath(image), intensity)
    if isinstance(intensity, Bands) and not isinstance(image, bytes):
        image = encode_bands(np.asarray(image) if isinstance(image, Image.Image) else image) or b""
    if not isinstance(image, bytes):
        return open_picture(_source_for_model(image, intensity), intensity=intensity)
    try:
        return open_picture(image, intensity=intensity).decoded()
    except Unreadable as fault:
        raise UsageError(f"Cannot read the bytes that were given as an image: {fault}.") from None


def is_one_image(images: ImageLike | Iterable[ImageLike], *, has_bands: bool = False) -> bool:
    if not isinstance(images, np.ndarray | torch.Tensor):
        return isinstance(images, str | os.PathLike | bytes | Image.Image)
    if not has_bands and images.ndim == 3 and len(images) == 4 and images.shape[2] not in _CHANNEL_COUNTS:
        raise UsageError(f"Is {describe_value(images)} one RGBA image, or four grey ones? Give a list of images.")
    return images.ndim in (2, 3)  # one of paths has one dimension, and a batch has four


def steps_of(transform: Any) -> Iterator[Any]:
    """Of a torchvision or albumentations pipeline, however deeply they are nested."""
    children = transform if isinstance(transform, torch.nn.Sequential) else getattr(transform, "transforms", None)
    if not isinstance(children, Iterable):
        yield transform
        return
    for child in children:
        yield from steps_of(child)

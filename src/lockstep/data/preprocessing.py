"""How a model wants its input: the one description that training, scoring and export share."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from lockstep.data.bands import by_threes
from lockstep.data.decode import Picture, open_picture
from lockstep.data.intensity import IntensityRange, read_intensity
from lockstep.support.sizes import Size
from lockstep.support.tensors import on_device

_MAX_ASPECT = 50


@dataclass(frozen=True)
class Preprocessing:
    """Its repr is part of a cache's key, so a change to the fields makes every validation cache anew."""

    size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = 0.875
    interpolation: str = "bilinear"
    crop_mode: str = "center"
    intensity: IntensityRange | None = None  # for the decoder; timm has no place for it

    @classmethod
    def from_timm(cls, config: dict[str, Any]) -> "Preprocessing":
        return cls(
            size=Size.of(config["input_size"]),
            mean=tuple(config["mean"]),
            std=tuple(config["std"]),
            crop_pct=config.get("crop_pct") or cls.crop_pct,
            interpolation=config.get("interpolation") or cls.interpolation,
            crop_mode=config.get("crop_mode") or cls.crop_mode,
            intensity=read_intensity(config),
        )

    def to_timm(self) -> dict[str, Any]:
        return {
            "input_size": [self.channels, *self.size],
            "mean": list(self.mean),
            "std": list(self.std),
            "crop_pct": self.crop_pct,
            "interpolation": self.interpolation,
            "crop_mode": self.crop_mode,
        }

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of an image's bytes. A grey one has three planes until it is normalized."""
        return (*self.size, 3 if self.channels == 1 else self.channels)

    @property
    def border_colour(self) -> list[int]:
        return [round(255 * value) for value in self.mean * (self.shape[2] // self.channels)]

    def _middle(self, image: Image.Image) -> Image.Image:
        """Resizing a whole one-pixel strip would take gigabytes, to keep only its middle."""
        width = min(image.width, max(_MAX_ASPECT * image.height * self.size.width // self.size.height, 1))
        height = min(image.height, max(_MAX_ASPECT * image.width * self.size.height // self.size.width, 1))
        if (width, height) == image.size:
            return image
        left = (image.width - width) // 2
        top = (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))

    def _thick_enough(self, image: Image.Image) -> Image.Image:
        """timm cannot fit into a border a strip that would then be less than a pixel thick."""
        shrink = max(image.height / self.size.height, image.width / self.size.width) * self.crop_pct
        if min(image.size) >= shrink:
            return image
        return image.resize((max(image.width, math.ceil(shrink)), max(image.height, math.ceil(shrink))))

    def _crop_bands(self, pixels: np.ndarray, bands: list[int]) -> np.ndarray:
        mean = tuple(self.mean[band if self.crop_mode == "border" else 0] for band in bands)  # a border's colour
        return dataclasses.replace(self, mean=mean, std=(1.0,) * 3, intensity=None).crop(open_picture(pixels))

    def crop(self, picture: Picture) -> np.ndarray:
        """timm's own evaluation resize and crop, to bytes of `shape`."""
        if self.shape[2] != 3:
            return by_threes(picture.pixels(), self._crop_bands)
        image = Image.fromarray(picture.pixels())
        if self.crop_mode == "center":
            image = self._middle(image)
        elif self.crop_mode == "border":
            image = self._thick_enough(image)
        if self.channels == 1:
            image = image.convert("L").convert("RGB")
        for step in _timm_steps(self):
            image = step(image)
        return np.asarray(image)

    def normalize(self, images: torch.Tensor) -> torch.Tensor:
        """(B, H, W, planes) values from 0 to 255, to the network's (B, C, H, W) floats in channels-last order."""
        images = images.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if self.channels == 1:
            red, green, blue = images.split(1, dim=-1)
            images = red * 0.299 + green * 0.587 + blue * 0.114  # the weights of Pillow's conversion to grey
        # Whole rows at a time: broadcasting over three values defeats the CPU's vector units.
        scale, shift = _row_constants(self, images.shape[2], images.device)
        images.flatten(2).mul_(scale).add_(shift)
        return images.permute(0, 3, 1, 2)

    def denormalize(self, inputs: torch.Tensor) -> np.ndarray:
        """Back to (B, H, W, planes) bytes."""
        pixels = (inputs.permute(0, 2, 3, 1).float().cpu().numpy() * self.std + self.mean) * 255
        return np.broadcast_to(pixels, (*pixels.shape[:3], self.shape[2])).round().clip(0, 255).astype(np.uint8)


@functools.lru_cache(maxsize=8)
def _timm_steps(preprocessing: Preprocessing) -> list[Callable[[Image.Image], Image.Image]]:
    from timm.data import create_transform

    transform = create_transform(
        (3, *preprocessing.size),
        interpolation=preprocessing.interpolation,
        mean=preprocessing.mean * (3 // preprocessing.channels),  # a border's colour, and the image is RGB even if grey
        crop_pct=preprocessing.crop_pct,
        crop_mode=preprocessing.crop_mode,
        normalize=False,
    )
    return transform.transforms[:-1]  # the last step makes a tensor


@functools.lru_cache(maxsize=32)
def _row_constants(preprocessing: Preprocessing, width: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and shift that normalize one row of pixels."""
    mean = torch.tensor(preprocessing.mean).repeat(width)
    std = torch.tensor(preprocessing.std).repeat(width)
    return on_device(1 / (255 * std), device), on_device(-mean / std, device)

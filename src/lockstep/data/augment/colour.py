"""Colour jitter, on one image in a worker or on a batch on the device. Both follow torchvision's formulas."""

import cv2
import numpy as np
import torch

from lockstep.config.settings import AugmentSettings
from lockstep.data.draws import Stream, uniform

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def jitters(settings: AugmentSettings) -> bool:
    return any(settings.color_jitter) or settings.hue > 0


def jitter_factors(settings: AugmentSettings, seed: int, epoch: int, positions: np.ndarray) -> np.ndarray:
    """Rows of (brightness, contrast, saturation, hue), applied in that order."""
    strengths = np.broadcast_to(settings.color_jitter or 0.0, 3)
    low, high = np.append((1 - strengths).clip(0), -settings.hue), np.append(1 + strengths, settings.hue)
    return (low + uniform(seed, epoch, Stream.JITTER, positions, 4) * (high - low)).astype(np.float32)


def jitter_image(image: np.ndarray, factors: list[float]) -> None:
    """In place, on (H, W, 3) bytes."""
    brightness, contrast, saturation, hue = factors
    cv2.convertScaleAbs(image, dst=image, alpha=brightness)
    grey = float(_LUMA @ cv2.mean(image)[:3])
    cv2.addWeighted(image, contrast, image, 0, (1 - contrast) * grey, dst=image)
    cv2.transform(image, saturation * np.eye(3, dtype=np.float32) + (1 - saturation) * _LUMA, dst=image)
    if hue:
        # Bytes wrap around as angles do.
        hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
        hsv[..., 0] += np.uint8(round(hue * 256) % 256)
        cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, dst=image)


def _grey(images: torch.Tensor) -> torch.Tensor:
    return images[:, :1] * float(_LUMA[0]) + images[:, 1:2] * float(_LUMA[1]) + images[:, 2:] * float(_LUMA[2])


def _turn_hue(images: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    red, green, blue = images.split(1, dim=1)
    top = images.amax(1, keepdim=True)
    chroma = top - images.amin(1, keepdim=True)
    scale = chroma.clamp(min=1e-6)
    sixths = torch.where(
        top == red,
        (green - blue) / scale,
        torch.where(top == green, 2 + (blue - red) / scale, 4 + (red - green) / scale),
    )
    phases = torch.cat([sixths + 6 * turn + offset for offset in (5, 3, 1)], dim=1) % 6
    return top - chroma * torch.minimum(phases, 4 - phases).clamp(0, 1)


def jitter_batch(images: torch.Tensor, factors: torch.Tensor, with_hue: bool) -> torch.Tensor:
    """On (B, 3, H, W) floats from 0 to 255."""
    brightness, contrast, saturation, hue = factors.view(-1, 4, 1, 1).split(1, dim=1)
    images = (images * brightness).clamp_(0, 255)
    images = torch.lerp(_grey(images).mean((2, 3), keepdim=True), images, contrast).clamp_(0, 255)
    images = torch.lerp(_grey(images), images, saturation).clamp_(0, 255)
    return _turn_hue(images, hue) if with_hue else images

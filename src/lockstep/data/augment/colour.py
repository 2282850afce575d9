"""Colour jitter, greying and blur by torchvision's formulas, and timm's policies, each seeded for its sample."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np
import torch
from PIL import Image

from lockstep.config.settings import AugmentSettings
from lockstep.data.augment.resize import FILTERS
from lockstep.data.draws import Stream, uniform
from lockstep.support.errors import UsageError, brief
from lockstep.support.global_state import seed_host_generators

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # the shares of red, green and blue in grey
_NO_JITTER = (1.0, 1.0, 1.0, 0.0)
_BLUR_KERNEL = (23, 23)  # as timm has it
_BLUR_DEVIATIONS = (0.1, 2.0)

Policy = Callable[[Image.Image], Image.Image]

_MOST_OPERATIONS = 10_000
_REMEDY = "Try rand-m9-mstd0.5, augmix-m5-w3, original, v0 or trivial."


def jitters(settings: AugmentSettings) -> bool:
    return any(settings.color_jitter) or settings.hue > 0


def jitter_factors(settings: AugmentSettings, seed: int, epoch: int, positions: np.ndarray) -> np.ndarray:
    """Rows of (brightness, contrast, saturation, hue), applied in that order."""
    strengths = np.broadcast_to(settings.color_jitter or 0.0, 3)
    low = np.append((1 - strengths).clip(0), -settings.hue)
    high = np.append(1 + strengths, settings.hue)
    draws = uniform(seed, epoch, Stream.JITTER, positions=positions, count=5)
    is_jittered = draws[:, 4:] < settings.color_jitter_prob
    return np.where(is_jittered, low + draws[:, :4] * (high - low), _NO_JITTER).astype(np.float32)


def jitter_image(image: np.ndarray, factors: list[float]) -> None:
    """In place, on (H, W, 3) bytes."""
    brightness, contrast, saturation, hue = factors
    cv2.convertScaleAbs(image, dst=image, alpha=brightness)
    mean_grey = float(_LUMA @ cv2.mean(image)[:3])
    # contrast * image + (1 - contrast) * mean_grey. Unlike convertScaleAbs, this clips what is negative to 0.
    cv2.addWeighted(image, contrast, image, 0, (1 - contrast) * mean_grey, dst=image)
    blend_with_grey = saturation * np.eye(3, dtype=np.float32) + (1 - saturation) * _LUMA
    cv2.transform(image, blend_with_grey, dst=image)
    if hue:
        # HSV_FULL spreads the colour wheel over a whole byte, so the sum overflows just where the angle wraps.
        hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
        hsv[..., 0] += np.uint8(round(hue * 256) % 256)
        cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, dst=image)


def grey_and_blur(
    images: np.ndarray, settings: AugmentSettings, *, seed: int, epoch: int, positions: np.ndarray
) -> None:
    """In place, on (B, H, W, 3) bytes."""
    if not (settings.grayscale_prob or settings.gaussian_blur_prob):
        return
    draws = uniform(seed, epoch, Stream.FILTER, positions=positions, count=3)
    for image, (grey_draw, blur_draw, deviation_draw) in zip(images, draws.tolist(), strict=True):
        if grey_draw < settings.grayscale_prob:
            image[:] = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
        if blur_draw < settings.gaussian_blur_prob:
            deviation = float(np.interp(deviation_draw, (0, 1), _BLUR_DEVIATIONS))
            cv2.GaussianBlur(image, _BLUR_KERNEL, deviation, dst=image)


def _grey(images: torch.Tensor) -> torch.Tensor:
    return images[:, :1] * float(_LUMA[0]) + images[:, 1:2] * float(_LUMA[1]) + images[:, 2:] * float(_LUMA[2])


def _turn_hue(images: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    """To HSV and back, with the hue moved by `turn` whole turns. Value and chroma stay as they are."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    divisor = chroma.clamp(min=1e-6)  # grey has no chroma
    # The hue in sixths of a turn, where red is 0, green 2 and blue 4.
    sixths = torch.where(
        value == red,
        (green - blue) / divisor,
        torch.where(value == green, 2 + (blue - red) / divisor, 4 + (red - green) / divisor),
    )
    # Each channel is the same trapezoid of the hue, at an offset of its own.
    phases = torch.cat([sixths + 6 * turn + offset for offset in (5, 3, 1)], dim=1) % 6
    return value - chroma * torch.minimum(phases, 4 - phases).clamp(0, 1)


def jitter_batch(images: torch.Tensor, factors: torch.Tensor, with_hue: bool) -> torch.Tensor:
    """On (B, 3, H, W) floats from 0 to 255."""
    brightness, contrast, saturation, hue = factors.view(-1, 4, 1, 1).split(1, dim=1)
    images = (images * brightness).clamp_(0, 255)
    images = torch.lerp(_grey(images).mean((2, 3), keepdim=True), images, contrast).clamp_(0, 255)
    images = torch.lerp(_grey(images), images, saturation).clamp_(0, 255)
    if with_hue:
        images = _turn_hue(images, hue)
    return images


def _policy_of(name: str, size: int, mean: Sequence[float], interpolation: str) -> Policy:
    from timm.data import auto_augment
    from torchvision import transforms

    fill = tuple(round(255 * value) for value in np.broadcast_to(mean, 3))
    if name in ("trivial", "trivialaugment", "ta_wide"):
        return transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR, fill=list(fill))
    # The limits on translation, here and for AugMix, are those of timm's own training transform.
    options = {"translate_const": int(size * 0.45), "img_mean": fill}
    if interpolation in ("bilinear", "bicubic", "nearest"):
        options["interpolation"] = FILTERS[interpolation]
    if name.startswith("rand"):
        return auto_augment.rand_augment_transform(name, options)
    if name.startswith("augmix"):
        return auto_augment.augment_and_mix_transform(name, options | {"translate_pct": 0.3})
    return auto_augment.auto_augment_transform(name, options)


@contextlib.contextmanager
def _faults_named(name: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, ValueError, LookupError, ArithmeticError) as error:
        raise UsageError(f"--aa {name} is not a policy ({brief(error)}). {_REMEDY}") from error


def create_policy(name: str, size: int, mean: Sequence[float], interpolation: str) -> Policy:
    with _faults_named(name):
        policy = _policy_of(name, size, mean=mean, interpolation=interpolation)
    if max(getattr(policy, count, 0) for count in ("num_layers", "width", "depth")) > _MOST_OPERATIONS:
        raise UsageError(f"--aa {name} asks for over {_MOST_OPERATIONS:,} operations an image. {_REMEDY}")

    def apply(image: Image.Image) -> Image.Image:
        with _faults_named(name):  # timm checks few of a policy's numbers before it draws with them
            return policy(image)

    return apply


def apply_policy(policy: Policy, images: np.ndarray, seeds: Sequence[int]) -> None:
    """In place. The policies draw from the global generators, so this never runs on several threads."""
    for image, seed in zip(images, seeds, strict=True):
        seed_host_generators(seed)
        image[:] = np.asarray(policy(Image.fromarray(image)))

"""A caller's torchvision or albumentations pipeline, seeded for each sample.

A pipeline that ends in Normalize decides how the model wants its input, and validation and prediction must do the same.
So that step's numbers become the model's, and it is undone here: batches always hold pixels from 0 to 255.
"""

import copy
import dataclasses
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from lockstep.config.objects import describe_value
from lockstep.data.in_memory import channels_last, steps_of
from lockstep.support.errors import UsageError, brief
from lockstep.support.global_state import seed_host_generators
from lockstep.support.sizes import Size

Convention = Literal["pillow", "tensor", "albumentations"]

# Noise and random erasing leave the range of pixels in places. A normalization that we cannot see moves most of them.
_LEAST_SHARE_IN_RANGE = 0.9
_MARGIN = 16


@dataclass(frozen=True)
class Normalization:
    mean: tuple[float, ...]
    std: tuple[float, ...]


def _steps_called(transform: Any, *names: str) -> list[Any]:
    """By the names of their classes, which torchvision's two versions and albumentations share."""
    return [step for step in steps_of(transform) if any(kind.__name__ in names for kind in type(step).__mro__)]


def _is_from(package: str, value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def _normalization(transform: Any) -> Normalization | None:
    found = _steps_called(transform, "Normalize", "ImageClassification")  # the latter is `weights.transforms()`
    if not found:
        return None
    step = found[0]
    is_fixed = (
        hasattr(step, "mean") and hasattr(step, "std") and getattr(step, "normalization", "standard") == "standard"
    )
    if len(found) > 1 or not is_fixed or getattr(step, "p", 1) < 1:
        raise UsageError(
            "transform= may normalize once, always, and by a fixed mean and std, since validation has to repeat it. "
            "This one does not. Change or remove its Normalize."
        )
    scale = getattr(step, "max_pixel_value", 255) / 255  # albumentations' mean is a share of this value

    def per_channel(values: Any) -> tuple[float, ...]:
        return tuple(float(value) * scale for value in np.ravel(values))

    return Normalization(per_channel(step.mean), per_channel(step.std))


def _find_squash_size(transform: Any) -> Size | None:
    """What `Resize((height, width))` stretches every image to, if the pipeline begins with that."""
    first = next(iter(_steps_called(transform, "Resize", "RandomResizedCrop", "CenterCrop", "RandomCrop")), None)
    if first is None or first not in _steps_called(transform, "Resize"):
        return None
    sides = np.ravel([first.height, first.width] if hasattr(first, "height") else first.size)
    return Size.of(sides.tolist()) if len(sides) == 2 else None


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    transform: Any
    convention: Convention  # how it is called
    normalization: Normalization | None
    size: Size | None = None  # of its outputs, if that is the same for any input
    squashed_size: Size | None = None
    dtype: torch.dtype = torch.uint8
    drops_colour: bool = False  # it turned every coloured example grey

    def _call(self, pixels: np.ndarray, seed: int) -> Any:
        """Draws from the global generators, so it never runs on several threads."""
        seed_host_generators(seed)
        if self.convention == "pillow":
            return self.transform(Image.fromarray(pixels))
        if self.convention == "tensor":
            return self.transform(tv_tensors.Image(torch.tensor(pixels).permute(2, 0, 1)))
        if hasattr(self.transform, "set_random_state"):  # later versions have generators of their own
            self.transform.set_random_state(np.random.default_rng(seed), random.Random(seed))
        return self.transform(image=pixels.copy())["image"]

    def apply(self, pixels: np.ndarray, seed: int) -> np.ndarray:
        """(H, W, 1 or 3) values from 0 to 255, as bytes or floats."""
        result = self._call(pixels, seed)
        if isinstance(result, Image.Image):
            return np.asarray(result.convert("RGB"))
        values = channels_last(result) if isinstance(result, np.ndarray | torch.Tensor) else None
        if values is None or values.shape[2] == 4 or not (values.dtype == np.uint8 or values.dtype.kind == "f"):
            raise UsageError(
                "transform= must give one image: a Pillow image, or an array or tensor of uint8 or floats with 1 or 3 "
                f"channels. It gave {describe_value(result)}."
            )
        if values.dtype == np.uint8:
            return values
        if self.normalization:
            values = values * np.array(self.normalization.std) + np.array(self.normalization.mean)
        return (values * 255).astype(np.float32)

    def apply_into(self, out: np.ndarray, pixels: np.ndarray, seed: int) -> None:
        values = self.apply(pixels, seed)
        if values.shape[:2] != out.shape[:2]:
            raise UsageError(
                f"transform= must give images of {out.shape[1]} x {len(out)} px, and gave one of {values.shape[1]} x "
                f"{values.shape[0]}. End its resizing with a crop of a fixed size, or give its size as input_size=."
            )
        out[:] = values


def _callable_pipeline(transform: Any, pixels: np.ndarray) -> Pipeline:
    """Most of torchvision's pipelines take a Pillow image, but one that was written for tensors needs a tensor."""
    conventions: list[Convention] = (
        ["albumentations"] if _is_from("albumentations", transform) else ["pillow", "tensor"]
    )
    errors = []
    for convention in conventions:
        pipeline = Pipeline(transform=transform, convention=convention, normalization=_normalization(transform))
        try:
            pipeline._call(pixels, seed=0)
        except Exception as error:
            errors.append(error)
        else:
            return pipeline
    height, width = pixels.shape[:2]
    raise UsageError(
        f"transform= must take one RGB image, and failed on a training image of {width} x {height} px: "
        f"{type(errors[0]).__name__}: {brief(errors[0])}"
    ) from errors[0]


def _require_pixels(results: Sequence[np.ndarray]) -> None:
    values = np.concatenate([result.ravel() for result in results])
    if np.mean((values >= -_MARGIN) & (values <= 255 + _MARGIN)) < _LEAST_SHARE_IN_RANGE:
        raise UsageError(
            f"transform= must give floats from 0 to 1 before any Normalize step, and gave {values.min() / 255:.3g} to "
            f"{values.max() / 255:.3g}. Validation could not repeat that scaling: use the library's own Normalize."
        )


def _is_grey(pixels: np.ndarray) -> bool:
    return bool(np.ptp(pixels, axis=2).max() < 1)


def inspect_transform(transform: Any, examples: Sequence[np.ndarray]) -> Pipeline:
    """Finds out how to call a copy of `transform`, and what it gives, by trying it on some training images."""
    pipeline = _callable_pipeline(copy.deepcopy(transform), examples[0])
    wider = np.repeat(examples[0], 2, axis=1)
    results = [pipeline.apply(pixels, seed) for seed, pixels in enumerate([*examples, wider])]
    _require_pixels(results)
    shapes = {result.shape[:2] for result in results}
    gives_bytes = all(result.dtype == np.uint8 for result in results)
    return dataclasses.replace(
        pipeline,
        size=Size(*results[0].shape[:2]) if len(shapes) == 1 else None,
        squashed_size=_find_squash_size(transform) if len(shapes) == 1 else None,
        dtype=torch.uint8 if gives_bytes else torch.float32,
        drops_colour=all(map(_is_grey, results)) and not all(map(_is_grey, examples)),
    )

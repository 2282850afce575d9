"""AutoAugment, RandAugment, AugMix and TrivialAugment, seeded for each sample."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from lockstep.data.augment.resize import FILTERS
from lockstep.errors import UsageError, brief
from lockstep.generators import seed_host_generators

Policy = Callable[[Image.Image], Image.Image]


def create_policy(name: str, size: int, mean: Sequence[float], interpolation: str) -> Policy:
    from timm.data import auto_augment
    from torchvision import transforms

    fill = tuple(round(255 * value) for value in np.broadcast_to(mean, 3))
    if name in ("trivial", "trivialaugment", "ta_wide"):
        return transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR, fill=list(fill))
    # The limits on translation, here and for AugMix, are those of timm's own training transform.
    options = {"translate_const": int(size * 0.45), "img_mean": fill}
    if interpolation in ("bilinear", "bicubic", "nearest"):
        options["interpolation"] = FILTERS[interpolation]
    try:
        if name.startswith("rand"):
            return auto_augment.rand_augment_transform(name, options)
        if name.startswith("augmix"):
            return auto_augment.augment_and_mix_transform(name, options | {"translate_pct": 0.3})
        return auto_augment.auto_augment_transform(name, options)
    except (AssertionError, ValueError, KeyError) as error:
        raise UsageError(
            f"--aa {name} is not a policy ({brief(error)}). Try rand-m9-mstd0.5, augmix-m5-w3, original, v0 or trivial."
        ) from error


def apply_policy(policy: Policy, images: np.ndarray, seeds: Sequence[int]) -> None:
    """In place. The policies draw from the global generators, so this never runs on several threads."""
    for image, seed in zip(images, seeds, strict=True):
        seed_host_generators(seed)
        image[:] = np.asarray(policy(Image.fromarray(image)))

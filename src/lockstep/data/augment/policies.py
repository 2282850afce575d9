"""AutoAugment, RandAugment, AugMix and TrivialAugment, seeded for each sample."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image

from lockstep.data.augment.resize import FILTERS
from lockstep.errors import UsageError, brief
from lockstep.generators import seed_host_generators

Policy = Callable[[Image.Image], Image.Image]

_MOST_OPERATIONS = 10_000
_REMEDY = "Try rand-m9-mstd0.5, augmix-m5-w3, original, v0 or trivial."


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

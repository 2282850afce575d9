"""The image task's choices for the settings that were left open, from the model and the images, and for fine-tuning."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import timm.models
from torch import nn

from lockstep.config.commands import InferenceSettings
from lockstep.config.fields import ReplacedBy, Setting, flag, settings_of
from lockstep.config.memory import require_room_for_crop
from lockstep.config.settings import (
    BACKBONE,
    DEFAULT_TASK,
    USUAL_SMOOTHING,
    Augmentation,
    AugmentSettings,
    SourceSettings,
    TrainSettings,
)
from lockstep.data.augment.colour import create_policy
from lockstep.data.augment.pipeline import Pipeline
from lockstep.data.batches import SMALL_SIDE
from lockstep.data.image_cache import Survey
from lockstep.data.intensity import SIXTEEN_BITS, Bands, IntensityRange
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.samples import doubt
from lockstep.data.sources.opening import DIGITS
from lockstep.nets.classifiers import Architecture
from lockstep.nets.depths import USUAL_DEPTHS
from lockstep.nets.heads import can_scale_head
from lockstep.support.console import log
from lockstep.support.errors import UsageError
from lockstep.support.sizes import Size
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.views import MOST_SHARE_DROPPED, share_dropped

_LEAST_GENTLE_CROP = 0.8
_LAST_SIDE_OF_DINOV2 = 518  # at which its pretraining ended, and which timm so gives as its size
_FOR_RGB = ("color_jitter", "hue", "aa", "grayscale_prob", "gaussian_blur_prob")
_LEFT_ON_BY_NO_AUG = ("aug", "aug_splits", "aug_repeats", "progressive_size", "transform")

_EPOCHS_OF_A_FINE_TUNE = 10
_MOST_IMAGES_OF_A_SMALL_SET = 5000
_UPDATES_FOR_THE_FULL_RATE = 120
# Rates are AdamW's, at 128 samples an update.
_RATE_OF_A_LONE_HEAD = 1e-2
_RATE_OF_A_FITTED_HEAD = 2e-3
_RATE_OF_A_TRANSFORMER = 4e-4
# The share of the rate that layer decay leaves to the first layer.
_FIRST_SHARE_WITH_BATCH_NORM = 0.2
_FIRST_SHARE_OF_A_TRANSFORMER = 0.024
_SHARE_WITH_FROZEN_STATISTICS = 0.75  # of the usual rate
_FACTOR_ABOVE_FROZEN_LAYERS = 2.0  # likewise
_DEPTH_LEFT_FROZEN = 0.3
_SLOW_HEAD = 0.2  # its share of the rate
_SMALL_HEAD = 0.15  # of its first weights
_SHARE_OF_EPOCHS_IN_AN_UPDATE = 1 / 3


def fine_tunes(asked: TrainSettings) -> bool:
    return asked.pretrained or asked.initial_checkpoint is not None


def choose_epochs(asked: TrainSettings) -> int:
    if asked.epochs is not None:
        return asked.epochs
    if fine_tunes(asked):
        return _EPOCHS_OF_A_FINE_TUNE
    return 20 if asked.data == DIGITS else 100


def choose_update_epochs(recipe_epochs: int, *, keeps_head: bool) -> int:
    """A model that knows most of the outputs has less to learn."""
    return math.ceil(recipe_epochs * _SHARE_OF_EPOCHS_IN_AN_UPDATE) if keeps_head else recipe_epochs


def choose_head_depths(asked: TrainSettings, architecture: Architecture, *, resuming: bool) -> int:
    if asked.epochs != 0 and (asked.head_depths or 1) > 1:
        raise UsageError("--head-depths is for a probe, which trains nothing else. Remove it, or give --config probe.")
    if asked.head_depths or asked.epochs != 0 or resuming:
        return asked.head_depths or 1
    return min(USUAL_DEPTHS, architecture.count_depths())


def choose_smoothing(asked: TrainSettings, job: "Job", *, has_fitted_head: bool) -> float:
    """A fitted head is sharper than smoothed targets allow. A short run would spend its updates on blunting it."""
    if asked.smoothing is not None:
        return asked.smoothing
    return 0.0 if has_fitted_head and job.is_short else USUAL_SMOOTHING


def _per_channel(given: tuple[float, ...], channels: int, flag: str) -> tuple[float, ...]:
    if len(given) not in (1, channels):
        raise UsageError(f"{flag} takes one number, or one for each of the {channels} input channels.")
    return given * (channels // len(given))


def keeps_ends(flags: TrainSettings | InferenceSettings) -> bool:
    return flags.crop_mode in ("squash", "border")


def _override_intensity(own: Preprocessing, flags: InferenceSettings) -> IntensityRange | None:
    intensity = own.intensity
    if flags.intensity_range:
        given = IntensityRange.given(flags.intensity_range)
        intensity = intensity.in_other_units(given) if isinstance(intensity, Bands) else given
    numbers = flags.bands if isinstance(flags, SourceSettings) else ()
    if not numbers or (isinstance(intensity, Bands) and numbers == intensity.numbers):
        return intensity
    if len(numbers) not in (own.channels, own.shape[2]):
        raise UsageError(f"--bands names {len(numbers)} bands, and the model takes {own.channels}. Give as many.")
    ranges = intensity.ranges if isinstance(intensity, Bands) else [intensity or SIXTEEN_BITS] * len(numbers)
    return Bands.of(numbers, 0, ranges)


def overridden(own: Preprocessing, flags: TrainSettings | InferenceSettings, channels: int) -> Preprocessing:
    """A model's own preprocessing, with what the flags say in its place."""
    size = Size.of(flags.input_size or flags.img_size or own.size)
    crop_pct = flags.crop_pct or (1.0 if keeps_ends(flags) else own.crop_pct)
    if flags.crop_mode == own.crop_mode and isinstance(flags, InferenceSettings):  # the flag only repeats the model
        crop_pct = flags.crop_pct or own.crop_pct
    require_room_for_crop(size.side, crop_pct)

    def statistic(given: tuple[float, ...] | None, default: tuple[float, ...], flag: str) -> tuple[float, ...]:
        if given is not None:
            return _per_channel(given, channels, flag)
        return default if len(default) == channels else (sum(default) / len(default),) * channels

    return dataclasses.replace(
        own,
        size=size,
        mean=statistic(flags.mean, own.mean, "--mean"),
        std=statistic(flags.std, own.std, "--std"),
        crop_pct=crop_pct,
        crop_mode=flags.crop_mode or own.crop_mode,
        interpolation=flags.interpolation or own.interpolation,
        intensity=_override_intensity(own, flags) if isinstance(flags, InferenceSettings) else own.intensity,
    )


def _as_pipeline_gives(preprocessing: Preprocessing, pipeline: Pipeline, asked: TrainSettings) -> Preprocessing:
    """Validation and prediction must see what training does, so a keyword may not disagree with the pipeline."""
    own: dict = {"size": pipeline.size} if pipeline.size else {}
    if normalization := pipeline.normalization:
        own["mean"] = _per_channel(normalization.mean, asked.in_chans, "The Normalize of transform=")
        own["std"] = _per_channel(normalization.std, asked.in_chans, "The Normalize of transform=")
    for name, value in own.items():
        size_keyword = "input_size" if asked.input_size else "img_size"
        keyword = size_keyword if name == "size" else name
        if getattr(asked, keyword) is not None and not np.allclose(getattr(preprocessing, name), value):
            raise UsageError(
                f"{keyword}= is {getattr(asked, keyword)}, and transform= has {value}. Make them agree. A new run "
                f"needs no {keyword}= beside this transform."
            )
    if pipeline.size and pipeline.squashed_size:  # a centre crop would lose the ends that training sees
        own["crop_mode"] = asked.crop_mode or "squash"
        own["crop_pct"] = asked.crop_pct or pipeline.size.height / pipeline.squashed_size.height
    if pipeline.drops_colour and asked.in_chans == 3:
        doubt(
            "transform= turns every image grey, but validation and prediction keep the colour, which the model will "
            "not have seen. Give in_chans=1 in place of that step."
        )
    return dataclasses.replace(preprocessing, **own)


def choose_preprocessing(
    asked: TrainSettings,
    architecture: Architecture,
    *,
    survey: Survey,
    pipeline: Pipeline | None,
    intensity: IntensityRange | None,
) -> Preprocessing:
    own = Preprocessing.from_timm(architecture.data_config)
    if isinstance(intensity, Bands) and intensity != own.intensity and len(intensity.numbers) == asked.in_chans:
        own = dataclasses.replace(own, mean=intensity.mean, std=intensity.std)
    if (
        "dinov2" in architecture.name
        and own.size == Size.of(_LAST_SIDE_OF_DINOV2)
        and isinstance(architecture.source, str)
    ):
        own = dataclasses.replace(own, size=Size.of(224), crop_pct=0.875)  # as its authors fine-tune and score it
    if survey.short_side <= SMALL_SIDE:
        own = dataclasses.replace(own, crop_pct=1.0)  # small images have no margin to spare
    if not fine_tunes(asked) and not architecture.needs_its_size and "inception" not in architecture.name:
        # Enlarging adds cost and no detail. 32 is the stride of most networks; Inception needs its own size.
        needed = int(np.median(survey.sizes.max(axis=1))) if keeps_ends(asked) else survey.short_side
        own = dataclasses.replace(own, size=own.size.with_long_side(min(max(own.size), 32 * math.ceil(needed / 32))))
    preprocessing = dataclasses.replace(overridden(own, asked, asked.in_chans), intensity=intensity)
    return _as_pipeline_gives(preprocessing, pipeline, asked) if pipeline else preprocessing


def warn_of_lost_ends(preprocessing: Preprocessing, survey: Survey, asked: TrainSettings) -> None:
    """For crops that the user or a recipe set, and that so stay."""
    dropped = share_dropped(preprocessing, survey)
    if not asked.crop_mode and preprocessing.crop_mode == "center" and dropped > MOST_SHARE_DROPPED:
        log.warning(
            f"The centre crop that was asked for drops {dropped:.0%} of a typical image. To keep its ends, give "
            "--crop-mode squash or border, best with an --input-size of its shape. --crop-mode center silences this."
        )


def default_cache_size(preprocessing: Preprocessing, survey: Survey, asked: TrainSettings) -> int:
    """The short side at which a typical image has twice the input's height and width."""
    size = preprocessing.size
    if size.is_square:
        return 2 * size.height
    widths, heights = survey.sizes.T
    choose = np.minimum if asked.crop_mode == "border" else np.maximum
    enlargements = choose(size.height / heights, size.width / widths)
    return math.ceil(2 * np.median(enlargements * np.minimum(widths, heights)))


def _choose_crop(
    asked: TrainSettings, *, size: int, epochs: int, images_are_small: bool, least_crop: float
) -> dict[str, object]:
    crop = asked.crop
    if crop is None:
        only_shifts = images_are_small or least_crop == 1
        crop = "pad" if asked.pad is not None or (only_shifts and asked.scale is None) else "resized"
    if asked.scale is not None and crop != "resized":
        raise UsageError(f"--scale does nothing with --crop {crop}. Remove one.")
    if asked.pad is not None and crop != "pad":
        raise UsageError(f"--pad does nothing with --crop {crop}. Remove one.")
    choices: dict[str, object] = {"crop": crop}
    # A short run has no time to learn from strong augmentation.
    if crop == "resized" and asked.scale is None:
        is_long_fine_tune = fine_tunes(asked) and (asked.recipe_epochs or epochs) > _EPOCHS_OF_A_FINE_TUNE
        least = 0.35 if images_are_small else 0.08 if epochs >= 100 else 0.15 if is_long_fine_tune else 0.35
        needed = _LEAST_GENTLE_CROP if keeps_ends(asked) else min(least_crop, _LEAST_GENTLE_CROP)
        choices["scale"] = (max(least, needed), 1.0)
    if crop == "pad" and asked.pad is None:
        choices["pad"] = size // 16 if epochs <= 20 else size // 8
        if least_crop == 1 and not images_are_small:
            choices["pad"] = size // 32
    return choices


def _is_off(setting: Setting) -> bool:
    """Under --no-aug: what a caller's transform would replace too. Mixing stays, as in timm."""
    return setting.mark(ReplacedBy) is not None and setting.name not in _LEFT_ON_BY_NO_AUG


def choose_augmentation(
    asked: TrainSettings, preprocessing: Preprocessing, *, survey: Survey, epochs: int, on_gpu: bool, least_crop: float
) -> Augmentation:
    images_are_small = survey.short_side <= SMALL_SIDE
    values = {name: getattr(asked, name) for name in settings_of(AugmentSettings)}
    if not asked.aug:
        values |= {name: setting.default for name, setting in settings_of(AugmentSettings).items() if _is_off(setting)}
        values["train_interpolation"] = preprocessing.interpolation
    if asked.transform or not asked.aug:
        values |= {"crop": "center", "hflip": 0.0}  # which is to say none of ours
    else:
        values |= _choose_crop(
            asked, size=min(preprocessing.size), epochs=epochs, images_are_small=images_are_small, least_crop=least_crop
        )
    if values["hflip"] is None:
        shows_digits = (asked.data or "").lower() in (DIGITS, "torchvision:mnist")  # a mirrored digit is no digit
        values["hflip"] = 0.0 if shows_digits and not asked.alternate_flip else 0.5
    if values["train_interpolation"] is None:
        values["train_interpolation"] = preprocessing.interpolation if images_are_small else "bilinear"
    if values["re_noise"] is None:
        values["re_noise"] = "table" if on_gpu else "image"
    return Augmentation(**values)


def check_augmentation(augmentation: Augmentation, preprocessing: Preprocessing, architecture: Architecture) -> None:
    size = preprocessing.size
    first_size = size.with_long_side(augmentation.progressive_size or max(size))
    if augmentation.progressive_size and architecture.needs_its_size:
        raise UsageError(f"{architecture.name} takes one input size only. Remove --progressive-size.")
    if max(first_size) > max(size):
        raise UsageError(f"--progressive-size is the size to start from, and must not exceed {size.flag} {max(size)}.")
    if augmentation.cutout > min(first_size):
        raise UsageError(f"--cutout {augmentation.cutout} is larger than the image. Lower it, or raise {size.flag}.")
    for name in _FOR_RGB if preprocessing.shape[2] != 3 else ():
        if getattr(augmentation, name) not in (None, "", 0, (), (0,), (0, 0, 0)):
            raise UsageError(f"{flag(name)} needs RGB, and the images have other bands. Remove it, or give 3 --bands.")
    if augmentation.aa:
        # It refuses a bad name.
        create_policy(augmentation.aa, min(size), mean=preprocessing.mean, interpolation="bilinear")


def default_batch_size(samples: int, image_side: int, images_are_small: bool) -> int:
    if samples < 1000 or image_side > 256:
        return 32  # few samples need the updates, and large images need the memory
    if samples < 50_000 or not images_are_small:
        return 64
    return 128


def has_2d_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm2d) for module in network.modules())


def default_adamw_lr(network: nn.Module, is_trained: bool, samples_seen: int) -> float:
    """At 128 samples an update."""
    if not has_2d_batch_norm(network):
        return 2e-4 if is_trained else 5e-4  # transformers and ConvNeXts take a fraction of a ResNet's rate
    if not is_trained:
        return 3e-3 if samples_seen < 5e6 else 1e-3
    # Adam's step does not grow with the weights, and those of timm's newer ResNets are ten times torchvision's.
    matrices = [parameter.detach() for parameter in network.parameters() if parameter.ndim > 1]
    typical_size = np.median([float(matrix.square().mean().sqrt()) for matrix in matrices])
    return float(np.clip(0.015 * typical_size, 2e-4, 4e-3))


@dataclass(frozen=True, kw_only=True)
class Job:
    """What these defaults go by, beside the flags."""

    images: int
    updates: int
    has_new_head: bool  # on a pretrained body

    @property
    def is_small(self) -> bool:
        return self.images <= _MOST_IMAGES_OF_A_SMALL_SET

    @property
    def is_short(self) -> bool:
        return self.updates < _UPDATES_FOR_THE_FULL_RATE


def _leaves_rates_open(asked: TrainSettings) -> bool:
    return asked.lr is None and asked.lr_base is None and asked.opt == "adamw"


def fits_head(asked: TrainSettings, model: ImageModel, job: Job) -> bool:
    if asked.head_fit is False:
        return False
    if asked.head_fit:
        if not model.objective.linear_fits or not model.head.is_linear:
            raise UsageError(
                f"--head-fit needs a network whose outputs are those of one linear layer with a bias, and "
                f"{asked.model} is none. Give another --model, or train its head with --no-head-fit --freeze backbone."
            )
        return True
    if not (job.has_new_head and model.objective.linear_fits and _leaves_rates_open(asked)):
        return False
    if asked.head_init_scale is not None or asked.head_init_bias is not None or asked.split_bn:
        return False
    if asked.task_name == DEFAULT_TASK and (asked.bce_loss or asked.loss):
        return False  # such a loss reads the logits in another way than a softmax does
    keeps_statistics = asked.freeze_bn or asked.freeze == (BACKBONE,)
    if not keeps_statistics and job.is_small and not job.is_short and asked.task_name == DEFAULT_TASK:
        return False  # given the time, classes score higher from a new head, and many labels and numbers do not
    keeps_statistics = keeps_statistics or (asked.freeze_bn is None and job.is_small)
    # With each batch's own statistics, training would see other features than the head was fitted to.
    return bool(keeps_statistics or not has_2d_batch_norm(model.network)) and model.head.is_linear


def _layers(network: Any) -> dict[str, int]:
    """The layer of each parameter, from 0 to the head's. Empty for a network that does not know its own."""
    if not hasattr(network, "group_matcher"):
        return {}
    return timm.models.group_parameters(network, network.group_matcher(coarse=False), reverse=True)


def _lowest_parts(network: nn.Module) -> tuple[str, ...]:
    """The fewest names for --freeze that cover the lowest layers."""
    layers = _layers(network)
    first_trained = round(_DEPTH_LEFT_FROZEN * max(layers.values(), default=0))

    def enclosing(name: str) -> list[str]:
        words = name.split(".")
        return [".".join(words[:count]) for count in range(1, len(words) + 1)]

    trained = {part for name, layer in layers.items() if layer >= first_trained for part in enclosing(name)}
    frozen = [name for name, layer in layers.items() if layer < first_trained]
    return tuple(dict.fromkeys(next(part for part in enclosing(name) if part not in trained) for name in frozen))


def _layer_choices(asked: TrainSettings, network: nn.Module, *, first_share: float, is_small: bool) -> dict[str, Any]:
    depth = max(_layers(network).values(), default=0)
    if not depth or asked.layer_decay:
        return {}
    decay = round(first_share ** (1 / depth), 3)
    if not is_small or asked.freeze or asked.layer_decay_no_opt_scale is not None:
        return {"layer_decay": decay}
    # Half a layer above the last frozen one, so that rounding cannot move the line.
    trained_layers = depth - round(_DEPTH_LEFT_FROZEN * depth)
    return {"layer_decay": decay, "layer_decay_no_opt_scale": round(decay ** (trained_layers + 0.5), 4)}


def _from_a_new_head(
    asked: TrainSettings, network: nn.Module, job: Job, *, usual_rate: float
) -> tuple[float, dict[str, Any]]:
    """For a network with BatchNorm. What is frozen cannot be broken, so the rest bears a higher rate."""
    has_own_choices = asked.freeze or asked.freeze_bn is not None or asked.layer_decay
    if has_own_choices or job.is_short or not (job.is_small and job.has_new_head):
        return usual_rate, {}
    if not (parts := _lowest_parts(network)):
        return usual_rate, {}
    choices: dict[str, Any] = {"freeze": parts}
    if asked.task_name == DEFAULT_TASK and can_scale_head(network):
        # A small, slow head cannot learn a few images by heart, and so leaves the body to learn better features.
        # That holds for the kept head of an update too, whose answers a common factor does not change.
        head = {"head_lr_scale": _SLOW_HEAD, "head_init_scale": _SMALL_HEAD}
        choices |= {name: value for name, value in head.items() if getattr(asked, name) is None}
    return usual_rate * _FACTOR_ABOVE_FROZEN_LAYERS, choices


def choose_fine_tuning(
    asked: TrainSettings, network: nn.Module, job: Job, *, usual_rate: float, has_fitted_head: bool
) -> tuple[float, dict[str, Any]]:
    """A rate in place of `usual_rate`, and settings.

    They belong together: with frozen statistics, nothing damps a high rate. So a rate of the user's turns them off.
    """
    # The fewer the updates, the less time there is to mend what the first ones break.
    brevity = min(max(job.updates, 1) / _UPDATES_FOR_THE_FULL_RATE, 1) if has_fitted_head else 1
    if asked.freeze == (BACKBONE,):
        return (_RATE_OF_A_FITTED_HEAD * brevity if has_fitted_head else _RATE_OF_A_LONE_HEAD), {}
    if not (asked.pretrained and _leaves_rates_open(asked) and job.updates):
        return usual_rate, {}
    if not has_2d_batch_norm(network):
        layers = _layer_choices(asked, network, first_share=_FIRST_SHARE_OF_A_TRANSFORMER, is_small=job.is_small)
        if not layers:
            return usual_rate * brevity, {}
        head_scale = asked.head_lr_scale or _RATE_OF_A_FITTED_HEAD / _RATE_OF_A_TRANSFORMER
        return _RATE_OF_A_TRANSFORMER * brevity, layers | {"head_lr_scale": head_scale}
    if not has_fitted_head or asked.freeze_bn is False:
        return _from_a_new_head(asked, network, job, usual_rate=usual_rate)
    layers = _layer_choices(asked, network, first_share=_FIRST_SHARE_WITH_BATCH_NORM, is_small=job.is_small)
    # With no layer decay, every layer gets the rate that the middle one would.
    share = _SHARE_WITH_FROZEN_STATISTICS * (1 if layers or asked.layer_decay else _FIRST_SHARE_WITH_BATCH_NORM**0.5)
    return usual_rate * share * brevity, layers | {"freeze_bn": True}

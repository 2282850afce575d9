"""Refuses values and combinations that cannot work, before anything is loaded."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from lockstep.config.parsing import flag, literal_arguments, parse_duration
from lockstep.config.settings import (
    AugmentSettings,
    GroundingSettings,
    LossSettings,
    ModelSettings,
    SplitSettings,
    TrainSettings,
    chosen,
)
from lockstep.errors import UsageError

_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "1 or more": (
        lambda x: x >= 1,
        """epochs batch_size grad_accum_steps val_batch_size val_interval img_size max_samples recount aug_repeats
        threads cache_size checkpoint_epochs log_interval max_tokens top_k progressive_size text_width""",
    ),
    "2 or more": (lambda x: x >= 2, "num_classes candidates"),
    "0 or more": (
        lambda x: x >= 0,
        """early_stop pad color_jitter cutout dual_cutout mixup cutmix ricap mixup_off_epoch aux_factor lr
        weight_decay warmup_epochs warmup_lr min_lr decay_milestones workers checkpoint_steps keep_checkpoints
        attention_layers detector_cache_gb opt_eps""",
    ),
    "above 0": (lambda x: x > 0, "std ratio re_ratio clip_grad loss_scale decay_epochs decay_rate"),
    "from 0 to 1": (lambda x: 0 <= x <= 1, "mean hflip vflip reprob mixup_prob mixup_switch_prob"),
    "from 0 to below 1": (lambda x: 0 <= x < 1, "drop drop_path smoothing momentum model_ema_decay opt_betas"),
    "above 0 and at most 1": (lambda x: 0 < x <= 1, "scale re_scale layer_decay"),
    "above 0 and at most 2": (lambda x: 0 < x <= 2, "crop_pct"),
    "between 0 and 1": (lambda x: 0 < x < 1, "val_fraction"),
    "from 0 to 0.5": (lambda x: 0 <= x <= 0.5, "hue"),
    "from 0 to 4294967295": (lambda x: 0 <= x < 2**32, "seed"),
    "1 or 3": (lambda x: x in (1, 3), "in_chans"),
}


def check_values(settings: Any) -> None:
    """The checks that hold for a flag in whichever command has it."""
    for allowed, (accepts, names) in _RANGES.items():
        for name in names.split():
            value = getattr(settings, name, None)
            for number in value if isinstance(value, tuple) else (value,):
                if number not in (None, "auto") and not (math.isfinite(number) and accepts(number)):
                    raise UsageError(f"{flag(name)} must be {allowed}, and is {number}.")
    for name in ("scale", "ratio", "re_scale", "re_ratio"):
        if (bounds := getattr(settings, name, None)) and bounds[0] > bounds[1]:
            raise UsageError(f"{flag(name)} takes the lower bound first.")
    for name, value in vars(settings).items():
        for text in value if isinstance(value, tuple) else (value,):
            if name != "note" and isinstance(text, str) and "://" in text and _holds_credentials(text):
                raise UsageError(
                    f"The URL of {flag(name)} holds a user name, password or query, which would be saved with the run. "
                    "Give credentials as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
                )


def _holds_credentials(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return True
    # A secret key may hold a slash, which ends the host part early and leaves the @ in the path.
    return "@" in parts.netloc or bool(parts.query) or (":" in parts.netloc and "@" in parts.path)


def _changed(settings: TrainSettings, *groups: type) -> list[str]:
    fields = [field for group in groups for field in dataclasses.fields(group)]
    return [field.name for field in fields if getattr(settings, field.name) != field.default]


def _check_task(s: TrainSettings) -> None:
    if s.task == "classification":
        if foreign := _changed(s, GroundingSettings):
            raise UsageError(f"{flag(foreign[0])} is for grounding. Add --config refclip-refcoco or refclip-detr.")
        return
    foreign = _changed(s, ModelSettings, AugmentSettings, LossSettings, SplitSettings)
    foreign += [name for name in ("image_column", "label_column", "cache_size") if getattr(s, name)]
    shared = ("img_size", "train_split", "val_split", "max_samples", "re_noise")  # the last is filled in for old runs
    if foreign := [name for name in foreign if name not in shared]:
        raise UsageError(f"{flag(foreign[0])} is for classification, and does nothing for grounding. Remove it.")
    if not s.detector:
        raise UsageError("Grounding needs --detector: a YOLOv3 weights file, or facebook/detr-resnet-50.")
    if not s.data:
        raise UsageError("Grounding needs --data: a JSON file of annotations.")


def check_training(s: TrainSettings) -> None:
    check_values(s)
    _check_task(s)
    literal_arguments(s.opt_kwargs, "opt_kwargs")
    literal_arguments(s.model_kwargs, "model_kwargs")
    if s.max_time is not None:
        parse_duration(s.max_time)
    tracks_images = s.log_images or s.log_histograms
    names_wandb = s.wandb_artifact or s.wandb_entity or s.wandb_name or s.wandb_tags
    conflicts: list[tuple[object, str]] = [
        (len(s.color_jitter) not in (0, 1, 3), "--color-jitter takes one number or three. Give the hue as --hue."),
        (s.ricap and (s.mixup or s.cutmix), "--ricap cannot be combined with --mixup or --cutmix. Choose one."),
        (s.dual_cutout is not None and not s.cutout, "--dual-cutout needs the square's side, such as --cutout 16."),
        (s.alternate_flip and s.hflip not in (None, 0.5), "--alternate-flip flips half the images. Remove --hflip."),
        (
            s.sched == "multistep" and not s.decay_milestones,
            "--sched multistep needs epochs, such as --decay-milestones 30 60.",
        ),
        (s.decay_milestones and s.sched != "multistep", "--decay-milestones needs --sched multistep."),
        (s.lr is not None and s.min_lr > s.lr, "--min-lr is above --lr. Lower it."),
        (tracks_images and not s.log_with, "--log-images and --log-histograms need --log-with wandb or tensorboard."),
        (names_wandb and "wandb" not in s.log_with, "The --wandb-* flags need --log-with wandb."),
        (s.cache == "off" and s.cache_size, "--cache-size does nothing with --cache off. Remove one."),
        (s.text_width % 8, "--text-width must be a multiple of 8, the number of attention heads."),
        (
            s.upload_to and "://" not in s.upload_to,
            "--upload-to takes a URL, such as s3://bucket/run or file:///mnt/backup/run.",
        ),
    ]
    for conflict, message in conflicts:
        if conflict:
            raise UsageError(message)


def idle_settings(s: TrainSettings) -> list[str]:
    """Warnings of settings that will have no effect, once all have been derived."""
    needs: dict[str, tuple[object, str]] = {
        "decay_rate": (s.sched in ("step", "multistep", "exponential", "poly"), f"with --sched {s.sched}"),
        "decay_epochs": (s.sched in ("step", "exponential", "cyclic"), f"with --sched {s.sched}"),
        "model_ema_decay model_ema_warmup": (s.model_ema, "without --model-ema"),
        "remode recount re_scale re_ratio": (s.reprob, "without --reprob"),
        "re_value": (s.reprob and s.remode == "const", "without --reprob and --remode const"),
        "mixup_prob mixup_off_epoch": (s.mixes, "without --mixup, --cutmix or --ricap"),
        "mixup_switch_prob": (s.mixup and s.cutmix, "without both --mixup and --cutmix"),
        "ratio": (s.crop == "resized", "without --crop resized"),
        "pad_mode": (s.crop == "pad", "without --crop pad"),
        "loss_scale": (s.mixed_precision == "fp16", f"with --mixed-precision {s.mixed_precision}: only fp16 scales"),
    }
    warnings = [
        f"{flag(name)} does nothing {why}."
        for names, (is_used, why) in needs.items()
        for name in names.split()
        if not is_used and getattr(s, name) != getattr(TrainSettings, name)
    ]
    if chosen(s.warmup_epochs) >= chosen(s.epochs):
        warnings.append(f"--warmup-epochs {s.warmup_epochs:g} takes the whole run, so the rate never decays.")
    if late := [f"{epoch:g}" for epoch in s.decay_milestones if epoch >= chosen(s.epochs)]:
        warnings.append(f"--decay-milestones {' '.join(late)} lie past --epochs {s.epochs}.")
    return warnings

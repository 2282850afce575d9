"""Refuses values and combinations that cannot work, and names those that do nothing or may make a run diverge."""

import ast
import math
import operator
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from lockstep.config.fields import Mark, Range, Setting, flag, settings_of
from lockstep.config.memory import require_room_for_image
from lockstep.config.objects import names_object, short_repr
from lockstep.config.settings import RESTARTING_SCHEDULES, TrainSettings
from lockstep.config.task_kinds import TASK_KINDS, task_kind
from lockstep.support.errors import UsageError
from lockstep.support.files import is_url

_LONGEST_TIME_S = 9e9  # about all that the system's timer takes

# What a user may expect a head fit to heed.
_OF_UPDATES_ALONE = ["aa", "mixup", "cutmix", "reprob", "vflip", "bce_loss", "bce_pos_weight", "kd_model_name"]

_FAR_FROM_USUAL = 1e4  # for a factor whose usual size is about 1


def literal_arguments(pairs: Sequence[str], name: str) -> dict[str, Any]:
    """KEY=VALUE pairs, where a value that is no Python literal is a string."""
    arguments = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise UsageError(f"{flag(name)} takes KEY=VALUE pairs, and got {pair!r}.")
        try:
            arguments[key] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
            arguments[key] = text
    return arguments


def parse_duration(text: str) -> float:
    """Seconds, from 3600, 90m, 4h, 2d or HH:MM:SS."""
    seconds = 0.0
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text):
        seconds = float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    elif match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        seconds = sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    if seconds > _LONGEST_TIME_S:
        raise UsageError(
            f"--max-time must be at most {_LONGEST_TIME_S:,.0f} seconds, and is {short_repr(text)}. Remove it."
        )
    if seconds <= 0:
        raise UsageError(f"--max-time {text} is not a length of time. Write seconds, 90m, 4h or HH:MM:SS.")
    return seconds


def _holds_credentials(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return True
    # A secret key may hold a slash, which ends the host part early and leaves the @ in the path.
    return "@" in parts.netloc or bool(parts.query) or (":" in parts.netloc and "@" in parts.path)


def _check_item(item: Any, setting: Setting) -> None:
    if isinstance(item, str):
        if is_url(item) and Mark.FREE_TEXT not in setting.marks and _holds_credentials(item):
            raise UsageError(
                f"The URL of {setting.spelling} holds a user name, password or query, which would be saved with the "
                "run. Give credentials as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            )
        return
    allowed = setting.mark(Range)
    if allowed and item is not None and not allowed.accepts(item):
        raise UsageError(f"{setting.spelling} must be {allowed.demand(item)}, and is {short_repr(item)}.")


def check_values(settings: Any) -> None:
    """Holds each value to the marks on its field, for any command."""
    group: type = type(settings)
    for name, setting in settings_of(group).items():
        value = getattr(settings, name)
        for item in value if isinstance(value, tuple) else (value,):
            _check_item(item, setting)
        if Mark.BOUNDS in setting.marks and value and len(value) % 2:
            raise UsageError(f"{setting.spelling} takes a lower bound and an upper one, and got {len(value)} numbers.")
        if Mark.BOUNDS in setting.marks and value and any(map(operator.gt, value[::2], value[1::2])):
            raise UsageError(f"{setting.spelling} takes the lower bound first.")
    if size := getattr(settings, "img_size", None):
        require_room_for_image(size**2, f"--img-size {size}")
    _check_input_size(settings)
    if getattr(settings, "label_separator", None) == "":
        raise UsageError("--label-separator is empty. Give a text such as ';' or 'space', or remove it.")


def _foreign_setting(setting: Setting, task: str) -> UsageError:
    owner = next(name for name, kind in TASK_KINDS.items() if setting.name in kind.flags)
    recipes = TASK_KINDS[owner].recipes
    switch = f"--config {' or '.join(recipes)}" if recipes else f"--task {owner}"
    return UsageError(f"{setting.spelling} is for {owner}, and does nothing for {task}. Remove it, or give {switch}.")


def refuse_foreign_settings(settings: Any, task: str) -> None:
    """For the settings of `train` or `check`."""
    kind = task_kind(task)
    for name, setting in settings_of(settings.__class__).items():
        if not kind.takes(name) and getattr(settings, name) not in (setting.default, ""):
            raise _foreign_setting(setting, task)


def _check_loss(settings: TrainSettings) -> None:
    names = task_kind(settings.task_name).losses
    if settings.loss and not names_object(settings.loss) and settings.loss not in names:
        owners = [task for task, kind in TASK_KINDS.items() if settings.loss in kind.losses]
        remedy = f"Give one of: {', '.join(names)}." if names else "Remove it."
        other_task = f" It is one for --task {owners[0]}." if owners else ""
        raise UsageError(
            f"--loss {settings.loss} is not a loss for {settings.task_name}.{other_task} {remedy} "
            "fit() also takes a function."
        )
    for name in ("bce_loss", "jsd_loss"):
        if getattr(settings, name) and settings.loss in ("asl", "balanced"):
            raise UsageError(f"{flag(name)} and --loss {settings.loss} name two losses. Remove one.")


def _check_input_size(settings: Any) -> None:
    if not getattr(settings, "input_size", None):
        return
    channels, height, width = settings.input_size
    if channels not in (1, 3) and width in (1, 3):
        raise UsageError(f"--input-size takes the channels first, and got {channels}. Write, say, 3 128 32.")
    if settings.img_size and not settings.img_size == height == width:
        raise UsageError(
            f"--img-size {settings.img_size} differs from --input-size {channels} {height} {width}. Give one."
        )
    if getattr(settings, "in_chans", 3) == 1 < channels:
        raise UsageError(f"--in-chans 1 differs from --input-size {channels} {height} {width}. Give one.")
    require_room_for_image(height * width, f"--input-size {channels} {height} {width}")


def _check_folds(settings: TrainSettings) -> None:
    if settings.fold is not None and not settings.has_folds:
        raise UsageError("--fold names one fold of several. Give --folds or --fold-column too.")
    if not settings.has_folds:
        return
    if settings.folds and settings.fold_column:
        raise UsageError("--folds makes folds, and --fold-column reads them. Give one.")
    if settings.folds and settings.fold is not None and settings.fold >= settings.folds:
        raise UsageError(
            f"--fold {settings.fold} is not among --folds {settings.folds}: give 0 to {settings.folds - 1}."
        )
    for name in ("val_data", "val_list", "val_split", "val_fraction", "refit"):
        if getattr(settings, name) != settings_of(TrainSettings)[name].default:
            raise UsageError(
                f"{flag(name)} does nothing with folds, where each run validates on its own fold. Remove it, and score "
                "other images afterwards with `lockstep evaluate`."
            )


def _check_task(settings: TrainSettings) -> None:
    kind = task_kind(settings.task_name)
    refuse_foreign_settings(settings, settings.task_name)
    for name, expected in kind.required.items():
        if not getattr(settings, name):
            raise UsageError(f"{settings.task_name.capitalize()} needs {flag(name)}: {expected}.")


def _check_augmentation(settings: TrainSettings) -> None:
    if len(settings.color_jitter) not in (0, 1, 3):
        raise UsageError("--color-jitter takes one number or three. Give the hue as --hue.")
    if settings.ricap and (settings.mixup or settings.cuts):
        raise UsageError("--ricap cannot be combined with --mixup or --cutmix. Choose one.")
    if settings.dual_cutout is not None and not settings.cutout:
        raise UsageError("--dual-cutout needs the square's side, such as --cutout 16.")
    if settings.alternate_flip and settings.hflip not in (None, 0.5):
        raise UsageError("--alternate-flip flips half the images. Remove --hflip.")


def _check_splits(settings: TrainSettings) -> None:
    if settings.aug_splits == 1:
        raise UsageError("--aug-splits 1 leaves only the clean version. Give 2 or more, or remove it.")
    for name in ("jsd_loss", "resplit", "split_bn"):
        if getattr(settings, name) and not settings.aug_splits:
            raise UsageError(f"{flag(name)} needs several versions of each image. Give, say, --aug-splits 3.")
    if settings.aug_splits and (settings.mixes or settings.dual_cutout is not None):
        raise UsageError("--aug-splits cannot be combined with --mixup, --cutmix, --ricap or --dual-cutout. Choose.")
    if settings.split_bn and settings.sync_bn:
        raise UsageError("--split-bn cannot be combined with --sync-bn. Choose one.")
    for name in ("bce_loss", "class_weights", "unlabelled"):
        if settings.jsd_loss and getattr(settings, name):
            raise UsageError(f"--jsd-loss cannot be combined with {flag(name)}. Choose one.")


def _check_schedule(settings: TrainSettings) -> None:
    if len(settings.lr_noise) > 2 or list(settings.lr_noise) != sorted(settings.lr_noise):
        raise UsageError("--lr-noise takes the share of the run at which it starts, and then at most one to end at.")
    if settings.sched == "plateau" and settings.decay_rate >= 1:
        raise UsageError("--sched plateau multiplies the rate by --decay-rate. Give a factor below 1, such as 0.1.")
    if settings.epochs == 0 and not settings.head_fit:
        raise UsageError("--epochs 0 would train nothing. Give 1 or more, or --config probe, which fits a head alone.")
    if settings.refit and settings.sched == "plateau":
        raise UsageError("--sched plateau follows a holdout, which --refit goes on to train on. Remove one.")
    if settings.refit and settings.val_fraction == 0:
        raise UsageError("--refit first scores on a holdout, and --val-fraction 0 leaves none. Remove one.")
    if settings.sched == "multistep" and not settings.decay_milestones:
        raise UsageError("--sched multistep needs epochs, such as --decay-milestones 30 60.")
    if settings.decay_milestones and settings.sched != "multistep":
        raise UsageError("--decay-milestones needs --sched multistep.")
    if settings.lr is not None and settings.min_lr > settings.lr:
        raise UsageError("--min-lr is above --lr. Lower it.")


def _check_distillation(settings: TrainSettings) -> None:
    if settings.teaches_unlabelled and settings.sampler == "balanced":
        raise UsageError("--sampler balanced draws by class, which the images of --unlabelled lack. Remove one.")
    if (settings.task_loss_weight or 0) > 1 and settings.distill_loss_weight is None:
        raise UsageError(
            "--task-loss-weight leaves the rest of 1 to the teacher. Lower it, or add --distill-loss-weight."
        )
    if settings.task_loss_weight == settings.distill_loss_weight == 0:
        raise UsageError("--task-loss-weight and --distill-loss-weight are both 0, so nothing is learned. Raise one.")


def _check_destinations(settings: TrainSettings) -> None:
    if (settings.log_images or settings.log_histograms) and not settings.log_with:
        raise UsageError("--log-images and --log-histograms need --log-with wandb or tensorboard.")
    for name in ("wandb_artifact", "wandb_entity", "wandb_name", "wandb_tags"):
        if getattr(settings, name) and "wandb" not in settings.log_with:
            raise UsageError(f"{flag(name)} needs --log-with wandb.")
    if settings.upload_to and not is_url(settings.upload_to):
        raise UsageError("--upload-to takes a URL, such as s3://bucket/run or file:///mnt/backup/run.")


def check_training(settings: TrainSettings) -> None:
    check_values(settings)
    _check_task(settings)
    _check_loss(settings)
    _check_folds(settings)
    literal_arguments(settings.opt_kwargs, "opt_kwargs")
    literal_arguments(settings.model_kwargs, "model_kwargs")
    if settings.max_time is not None:
        parse_duration(settings.max_time)
    _check_augmentation(settings)
    _check_splits(settings)
    _check_schedule(settings)
    _check_distillation(settings)
    _check_destinations(settings)
    if settings.cache == "off" and settings.cache_size:
        raise UsageError("--cache-size does nothing with --cache off. Remove one.")
    if settings.text_width % 8:
        raise UsageError("--text-width must be a multiple of 8, the number of attention heads.")


def idle_settings(settings: TrainSettings) -> list[str]:
    """Warnings of settings that will have no effect. Give it resolved settings to get them all."""
    warnings = []

    def unless(is_used: object, names: list[str], why: str) -> None:
        for name in names:
            if not is_used and getattr(settings, name) != settings_of(TrainSettings)[name].default:
                warnings.append(f"{flag(name)} does nothing {why}.")

    sched = settings.sched
    precision = settings.mixed_precision
    unless(sched in ("step", "multistep", "exponential", "poly", "plateau"), ["decay_rate"], f"with --sched {sched}")
    unless(sched in ("step", "exponential", "cyclic", "wsd"), ["decay_epochs"], f"with --sched {sched}")
    unless(sched in RESTARTING_SCHEDULES, ["lr_cycle_limit"], f"with --sched {sched}")
    unless(sched in (*RESTARTING_SCHEDULES, "wsd"), ["cooldown_epochs"], f"with --sched {sched}")
    unless(sched in ("cosine", "poly", "linear"), ["lr_k_decay"], f"with --sched {sched}")
    unless(sched == "plateau", ["patience_epochs"], f"with --sched {sched}")
    unless(sched == "wsd", ["lr_decay_fn"], f"with --sched {sched}")
    unless(settings.lr_cycle_limit > 1, ["lr_cycle_mul", "lr_cycle_decay"], "without --lr-cycle-limit")
    unless(settings.lr_noise, ["lr_noise_pct", "lr_noise_std"], "without --lr-noise")
    unless(settings.lr_base is not None, ["lr_base_size", "lr_base_scale"], "without --lr-base")
    unless(settings.clip_grad, ["clip_mode"], "without --clip-grad")
    unless(settings.color_jitter or settings.hue, ["color_jitter_prob"], "without --color-jitter or --hue")
    unless(settings.bce_loss or settings.loss == "bce", ["bce_sum", "bce_target_thresh"], "without --bce-loss")
    unless(settings.reprob, ["resplit"], "without --reprob")
    unless(settings.model_ema, ["model_ema_decay", "model_ema_warmup"], "without --model-ema")
    unless(settings.reprob, ["remode", "recount", "re_scale", "re_ratio"], "without --reprob")
    unless(settings.reprob and settings.remode == "const", ["re_value"], "without --reprob and --remode const")
    unless(settings.mixes, ["mixup_prob", "mixup_off_epoch"], "without --mixup, --cutmix or --ricap")
    unless(settings.mixup and settings.cuts, ["mixup_switch_prob"], "without both --mixup and --cutmix")
    unless(settings.crop == "resized", ["ratio"], "without --crop resized")
    unless(settings.crop == "pad", ["pad_mode"], "without --crop pad")
    unless(settings.loss == "asl", ["asl_gamma_pos", "asl_gamma_neg", "asl_clip"], "without --loss asl")
    unless(settings.loss == "huber", ["huber_delta"], "without --loss huber")
    weights = ["distill_loss_weight", "task_loss_weight"]
    unless(settings.kd_model_name, ["kd_temperature", *weights], "without --kd-model-name")
    unless(settings.layer_decay, ["layer_decay_no_opt_scale"], "without --layer-decay")
    unless(settings.epochs != 0, _OF_UPDATES_ALONE, "with --epochs 0")
    unless(precision == "fp16", ["loss_scale"], f"with --mixed-precision {precision}: only fp16 scales")
    balances = settings.loss == "balanced" or ("balanced",) in (settings.class_weights, settings.bce_pos_weight)
    if settings.sampler == "balanced" and balances:
        warnings.append("--sampler balanced and a balanced loss both favour rare classes, which then count twice over.")

    epochs = settings.epochs or math.inf
    if settings.warmup_epochs and settings.warmup_epochs >= epochs and settings.warmup_mode != "prefix":
        warnings.append(f"--warmup-epochs {settings.warmup_epochs:g} takes the whole run, so the rate never decays.")
    if late := [f"{epoch:g}" for epoch in settings.decay_milestones if epoch >= epochs]:
        warnings.append(f"--decay-milestones {' '.join(late)} lie past --epochs {epochs}.")
    return warnings


def _suspects(settings: TrainSettings) -> list[str]:
    """The settings that are extreme enough to be the cause at any learning rate."""
    weights = [float(text) for text in settings.class_weights if text != "balanced"]
    is_extreme = {
        "re_value": settings.reprob and settings.remode == "const" and abs(settings.re_value) > _FAR_FROM_USUAL,
        "std": min(settings.std or (1,)) < 1 / _FAR_FROM_USUAL,
        "aux_factor": settings.aux_factor > _FAR_FROM_USUAL,
        "dual_cutout": (settings.dual_cutout or 0) > _FAR_FROM_USUAL,
        "class_weights": max(weights, default=0) > _FAR_FROM_USUAL,
        "color_jitter": max(settings.color_jitter, default=0) > _FAR_FROM_USUAL,
        "weight_decay": (settings.weight_decay or 0) > _FAR_FROM_USUAL,
        "opt_eps": settings.opt_eps is not None and settings.opt_eps < 1e-38,  # which fp32 holds as 0
        "decay_rate": settings.decay_rate > 1 and settings.sched in ("step", "multistep", "exponential"),
    }
    return [flag(name) for name, found in is_extreme.items() if found]


def divergence_remedy(settings: TrainSettings) -> str:
    if suspects := _suspects(settings):
        return f"Remove {' and '.join(suspects)}, or give a value nearer the default."
    return "Lower --lr, or give --clip-grad."

"""Every flag of timm's train.py, and its command line and args.yaml read as its script reads them."""

import argparse
import enum
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from lockstep.config.fields import flag
from lockstep.config.recipe import Value, read_flat_yaml
from lockstep.config.settings import DEFAULT_TASK
from lockstep.support.errors import UsageError, suggestion

_SWITCH_VALUES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MISPRINTS = {"/--data-dir": "--data-dir"}  # of timm's training guide


class Fate(enum.Enum):
    CARRIED = "Carried over"
    NOT_NEEDED = "Not needed here"
    UNSUPPORTED = "Not supported"


@dataclass(frozen=True)
class TimmFlag:
    kind: type  # of each value; bool for a switch, and dict for KEY=VALUE pairs
    default: Any
    count: int | str | None = None  # argparse's nargs
    fate: Fate | None = None  # None where a rule of `timm_conversion.py` decides
    why: str = ""


def _switch() -> TimmFlag:
    return TimmFlag(bool, False)


def _several(kind: type, default: Any = None) -> TimmFlag:
    return TimmFlag(kind, default, "+")


# Lockstep has these under the same name, with the same meaning. timm's defaults are written out.
SAME = {
    "model": TimmFlag(str, "resnet50"),
    "pretrained": _switch(),
    "initial_checkpoint": TimmFlag(str, ""),
    "num_classes": TimmFlag(int, None),
    "class_map": TimmFlag(str, ""),
    "gp": TimmFlag(str, None),
    "in_chans": TimmFlag(int, None),
    "input_size": TimmFlag(int, None, 3),
    "mean": _several(float),
    "std": _several(float),
    "interpolation": TimmFlag(str, ""),
    "grad_checkpointing": _switch(),
    "model_kwargs": TimmFlag(dict, (), "*"),
    "head_init_scale": TimmFlag(float, None),
    "head_init_bias": TimmFlag(float, None),
    "opt": TimmFlag(str, "sgd"),
    "opt_eps": TimmFlag(float, None),
    "opt_betas": _several(float),
    "opt_kwargs": TimmFlag(dict, (), "*"),
    "momentum": TimmFlag(float, 0.9),
    "weight_decay": TimmFlag(float, 2e-5),
    "clip_grad": TimmFlag(float, None),
    "layer_decay": TimmFlag(float, None),
    "layer_decay_no_opt_scale": TimmFlag(float, None),
    "epochs": TimmFlag(int, 300),
    "warmup_lr": TimmFlag(float, 1e-5),
    "lr_noise": _several(float),
    "scale": _several(float, (0.08, 1.0)),
    "ratio": _several(float, (3 / 4, 4 / 3)),
    "hflip": TimmFlag(float, 0.5),
    "vflip": TimmFlag(float, 0.0),
    "grayscale_prob": TimmFlag(float, None),
    "gaussian_blur_prob": TimmFlag(float, None),
    "aa": TimmFlag(str, None),
    "aug_splits": TimmFlag(int, 0),
    "reprob": TimmFlag(float, 0.0),
    "mixup": TimmFlag(float, 0.0),
    "cutmix": TimmFlag(float, 0.0),
    "cutmix_minmax": _several(float),
    "smoothing": TimmFlag(float, None),
    "train_interpolation": TimmFlag(str, "random"),
    "drop": TimmFlag(float, 0.0),
    "drop_path": TimmFlag(float, None),
    "drop_block": TimmFlag(float, None),
    "bn_momentum": TimmFlag(float, None),
    "bn_eps": TimmFlag(float, None),
    "sync_bn": _switch(),
    "model_ema": _switch(),
    "seed": TimmFlag(int, 42),
    "log_interval": TimmFlag(int, 50),
    "val_interval": TimmFlag(int, 1),
    "kd_model_name": TimmFlag(str, None),
}

# A rule decides on each of these.
_RULED = {
    "task": TimmFlag(str, DEFAULT_TASK),
    "data": TimmFlag(str, None),
    "data_dir": TimmFlag(str, None),
    "dataset": TimmFlag(str, ""),
    "train_split": TimmFlag(str, "train"),
    "val_split": TimmFlag(str, "validation"),
    "input_key": TimmFlag(str, None),
    "target_key": TimmFlag(str, None),
    "pretrained_path": TimmFlag(str, None),
    "resume": TimmFlag(str, ""),
    "img_size": TimmFlag(int, None),
    "crop_pct": TimmFlag(float, None),
    "batch_size": TimmFlag(int, 128),
    "validation_batch_size": TimmFlag(int, None),
    "grad_accum_steps": TimmFlag(int, 1),
    "torchcompile": TimmFlag(str, None, "?"),
    "amp": _switch(),
    "apex_amp": _switch(),
    "native_amp": _switch(),
    "amp_dtype": TimmFlag(str, "float16"),
    "clip_mode": TimmFlag(str, "norm"),
    "layer_decay_min_scale": TimmFlag(float, 0.0),
    "sched": TimmFlag(str, "cosine"),
    "sched_on_updates": _switch(),
    "lr": TimmFlag(float, None),
    "lr_base": TimmFlag(float, 0.1),
    "lr_base_size": TimmFlag(int, 256),
    "lr_base_scale": TimmFlag(str, ""),
    "lr_noise_pct": TimmFlag(float, 0.67),
    "lr_noise_std": TimmFlag(float, 1.0),
    "lr_cycle_mul": TimmFlag(float, 1.0),
    "lr_cycle_decay": TimmFlag(float, 0.5),
    "lr_cycle_limit": TimmFlag(int, 1),
    "lr_k_decay": TimmFlag(float, 1.0),
    "lr_decay_fn": TimmFlag(str, None),
    "min_lr": TimmFlag(float, 0.0),
    "epoch_repeats": TimmFlag(float, 0.0),
    "decay_milestones": _several(int, (90, 180, 270)),
    "decay_epochs": TimmFlag(float, None),
    "warmup_epochs": TimmFlag(int, 5),
    "warmup_prefix": _switch(),
    "cooldown_epochs": TimmFlag(int, 0),
    "patience_epochs": TimmFlag(int, 10),
    "decay_rate": TimmFlag(float, 0.1),
    "no_aug": _switch(),
    "train_crop_mode": TimmFlag(str, None),
    "color_jitter": TimmFlag(float, 0.4),
    "color_jitter_prob": TimmFlag(float, None),
    "aug_repeats": TimmFlag(float, 0.0),
    "loss": TimmFlag(str, None),
    "bce_loss": _switch(),
    "jsd_loss": _switch(),
    "bce_sum": _switch(),
    "bce_target_thresh": TimmFlag(float, None),
    "bce_pos_weight": TimmFlag(float, None),
    "loss_pos_weight": TimmFlag(str, None),
    "asl_gamma_pos": TimmFlag(float, 1.0),
    "asl_gamma_neg": TimmFlag(float, 4.0),
    "asl_clip": TimmFlag(float, 0.05),
    "remode": TimmFlag(str, "pixel"),
    "recount": TimmFlag(int, 1),
    "resplit": _switch(),
    "split_bn": _switch(),
    "mixup_prob": TimmFlag(float, 1.0),
    "mixup_switch_prob": TimmFlag(float, 0.5),
    "mixup_off_epoch": TimmFlag(int, 0),
    "model_ema_decay": TimmFlag(float, 0.9998),
    "model_ema_warmup": _switch(),
    "recovery_interval": TimmFlag(int, 0),
    "checkpoint_hist": TimmFlag(int, 10),
    "workers": TimmFlag(int, 4),
    "output": TimmFlag(str, ""),
    "experiment": TimmFlag(str, ""),
    "eval_metric": TimmFlag(str, None),
    "log_wandb": _switch(),
    "wandb_project": TimmFlag(str, None),
    "wandb_tags": _several(str, ()),
    "distill_loss_weight": TimmFlag(float, None),
    "task_loss_weight": TimmFlag(float, None),
    "kd_temperature": TimmFlag(float, 4.0),
}


def _text(default: str | None = None) -> TimmFlag:
    return TimmFlag(str, default)


def _number(default: float | None = None) -> TimmFlag:
    return TimmFlag(float, default)


_NOT_NEEDED = {
    "Lockstep counts the samples, and reads labels in any of timm's forms": {
        "train_num_samples": _number(),
        "val_num_samples": _number(),
        "target_format": _text(),
    },
    "data sets are downloaded when they are named": {"dataset_download": _switch()},
    "images are converted to the model's channels": {"input_img_mode": _text()},
    "Lockstep chooses the memory order and the kernels": {
        "channels_last": _switch(),
        "fuser": _text(""),
        "fast_norm": _switch(),
        "torchcompile_mode": _text(),
        "aot_autograd": _switch(),
        "synchronize_step": _switch(),
    },
    "`accelerate launch` chooses the devices and processes": {
        "device": _text("cuda"),
        "device_modules": _several(str),
        "local_rank": _number(0),
        "amp_impl": _text("native"),
    },
    "BatchNorm's statistics are averaged over the processes for every score and saved model": {
        "dist_bn": _text("reduce"),
        "no_ddp_bb": _switch(),
    },
    "Lockstep's loader needs no tuning, and seeds each sample": {
        "worker_seeding": _text("all"),
        "persistent_workers": TimmFlag(bool, True),
        "no_persistent_workers": _switch(),
        "pin_mem": _switch(),
        "no_prefetcher": _switch(),
        "use_multi_epochs_loader": _switch(),
    },
    "mixing draws anew for each group of four images": {"mixup_mode": _text("batch")},
    "the average is kept in fp32 on the device, and scored": {
        "model_ema_force_cpu": _switch(),
        "model_ema_force_fp32": _switch(),
    },
    "timm's script does not read it; see --drop-path": {"drop_connect": _number()},
    "--keep-checkpoints 0 keeps every epoch's checkpoint": {"save_epochs": _several(int, ())},
    "--log-images sends samples to a tracker": {"save_images": _switch()},
    "a resumed run keeps its W&B id": {"wandb_resume_id": _text("")},
    "thresholds are fitted for each label, and scored beside 0.5": {"multilabel_threshold": _number(0.5)},
    "it only adjusts a loss, schedule, loader or teacher that another flag chooses, and that Lockstep lacks": {
        "class_stats": _text(),
        "lr_stable_timescale": _number(),
        **dict.fromkeys(("loss_weight_power", "loss_weight_beta", "loss_weight_max"), _number()),
        **dict.fromkeys(("poly_epsilon", "poly_gamma", "poly_alpha", "twoway_tp", "twoway_tn"), _number()),
        **dict.fromkeys(("db_neg_scale", "db_init_bias", "db_focal_gamma"), _number()),
        **dict.fromkeys(("train_batch_sizes", "train_size_probs"), _several(float)),
        **dict.fromkeys(("train_size_schedule", "variable_batch_loss_scale", "naflex_loss_scale"), _text()),
        **dict.fromkeys(("train_size_schedule_spread", "train_size_random_mix", "naflex_max_seq_len"), _number()),
        **dict.fromkeys(("naflex_train_seq_lens", "naflex_patch_sizes", "naflex_patch_size_probs"), _several(float)),
        "naflex_patchify_channels_first": _switch(),
        **dict.fromkeys(("kd_student_feature_dim", "kd_teacher_feature_dim"), _number()),
        "kd_token_distill_type": _text(),
    },
}

# These change the result, unless they have their default.
_UNSUPPORTED = {
    "Lockstep runs no code that comes with data": {"dataset_trust_remote_code": _switch()},
    "give --mean, --std, --crop-pct or --initial-checkpoint": {"pretrained_cfg_overlay": TimmFlag(dict, (), "*")},
    "a run continues only from its own checkpoints; give timm's weights as --initial-checkpoint": {
        "no_resume_opt": _switch(),
        "start_epoch": _number(),
    },
    "stop a run with --max-time or a signal": {"stop_epoch": _number()},
    "there is no TorchScript; see --compile and `lockstep export`": {"torchscript": _switch()},
    "weights stay in fp32; see --mixed-precision": {"model_dtype": _text()},
    "see --class-weights": {"loss_class_weight": _text()},
    "the asymmetric loss is summed over labels, and averaged over the batch": {"asl_reduction": _text("batchmean")},
    "Lockstep's own --tta averages over a mirror image": {"tta": _number(0)},
    "sizes do not vary by batch; see --progressive-size": {"train_img_sizes": _several(int)},
    "see --epoch-repeats, which may be below 1": {"train_batches_per_epoch": _number()},
    "there is no NaFlex loader": {"naflex_loader": _switch()},
    "a teacher's logits are distilled, by KL divergence": {
        "kd_distill_type": _text("logit"),
        "kd_loss_type": _text("kl"),
    },
}


def _with_fate(fate: Fate, by_reason: dict[str, dict[str, TimmFlag]]) -> Iterator[tuple[str, TimmFlag]]:
    for why, flags in by_reason.items():
        for name, own in flags.items():
            yield name, TimmFlag(own.kind, own.default, own.count, fate=fate, why=why)


FLAGS = {
    **SAME,
    **_RULED,
    **dict(_with_fate(Fate.NOT_NEEDED, _NOT_NEEDED)),
    **dict(_with_fate(Fate.UNSUPPORTED, _UNSUPPORTED)),
}
OTHER_SPELLINGS = {
    "batch_size": "-b",
    "validation_batch_size": "-vb",
    "workers": "-j",
    "decay_rate": "--dr",
    "local_rank": "--local_rank",
    "train_batches_per_epoch": "--train-steps-per-epoch",
}


@dataclass(frozen=True)
class TimmCommand:
    given: dict[str, Any]
    unknown: dict[str, Value]  # keys of the file that are in no version of timm's script that Lockstep knows
    processes: int | None  # if it began with a launcher
    file: str | None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"In timm's flags, {message[:400]}. Give them as its train.py takes them.")


def _parser() -> _Parser:
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("data", nargs="?", default=None)
    parser.add_argument("-c", "--config")
    for name, own in FLAGS.items():
        if name == "data":
            continue
        spellings = [flag(name), *filter(None, [OTHER_SPELLINGS.get(name)])]
        if own.kind is bool:
            parser.add_argument(*spellings, dest=name, action="store_true")
            continue
        options: dict[str, Any] = {"type": str if own.kind is dict else own.kind, "nargs": own.count}
        parser.add_argument(*spellings, dest=name, const="inductor" if own.count == "?" else None, **options)
    return parser


def _convert(value: Value, own: TimmFlag) -> Any:
    if value is None:
        return None
    if own.kind is bool:
        return _SWITCH_VALUES[str(value).lower()]
    convert = str if own.kind is dict else own.kind
    if isinstance(value, list):
        return [convert(item) for item in value]
    return [convert(value)] if own.count not in (None, "?") else convert(value)


def _from_file(path: Path) -> tuple[dict[str, Any], dict[str, Value]]:
    """The values that timm knows, and the others."""
    written = read_flat_yaml(path, mapping_keys=[name for name, own in FLAGS.items() if own.kind is dict])
    known = {}
    for name in written.keys() & FLAGS.keys():
        try:
            known[name] = _convert(written[name], FLAGS[name])
        except (KeyError, ValueError):
            kind = FLAGS[name].kind.__name__
            raise UsageError(f"{path}: {name} must be of the type {kind}, and is {written[name]!r}. Mend it.") from None
    return known, {name: value for name, value in written.items() if name not in FLAGS}


def _without_launcher(words: list[str]) -> tuple[list[str], int | None]:
    """The script's own flags, and the number of processes if the line gives it."""
    names = [Path(word).name for word in words]
    if "distributed_train.sh" in names[:-1]:
        count, *rest = words[names.index("distributed_train.sh") + 1 :]
        return (rest, int(count)) if count.isdecimal() else ([count, *rest], None)
    if "train.py" not in names:
        return words, None
    script = names.index("train.py")
    counts = re.findall(r"--(?:nproc[-_]per[-_]node|nnodes)[= ](\d+)", " ".join(words[:script]))
    return words[script + 1 :], math.prod(map(int, counts)) if counts else None


def read_command(words: Sequence[str], file: str | None) -> TimmCommand:
    """`words` may begin with a launcher and the script. Flags beat the file, as in timm."""
    words, processes = _without_launcher([_MISPRINTS.get(word, word) for word in words])
    parsed, strays = _parser().parse_known_args(words)
    if strays:
        raise UsageError(
            f"{strays[0][:100]} is not a flag of timm's train.py.{suggestion(strays[0], map(flag, FLAGS))} Remove it."
        )
    given = {name: value for name, value in vars(parsed).items() if value is not None}
    if file is None and given.get("data", "").endswith((".yaml", ".yml")):
        file = given.pop("data")
    config = given.pop("config", None)
    if config and file:
        raise UsageError(f"{file} and --config {config} are two files of timm's settings. Give one.")
    from_file, unknown = _from_file(Path(path)) if (path := config or file) else ({}, {})
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in (from_file | given).items()}
    return TimmCommand(values, unknown, processes=processes, file=path)

"""Turns timm's flags into a recipe, and accounts for each one that has another name or meaning here."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lockstep.config.fields import flag, settings_of
from lockstep.config.settings import OptimizerSettings, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.workflows.timm_flags import FLAGS, SAME, Fate, TimmCommand

_FOLDER_READERS = ("", "folder", "tar", "image_folder", "torch/folder", "torch/image_folder")
_TORCHVISION_SETS = ("cifar10", "cifar100", "mnist", "fashion_mnist")
_TIMM_SCHEDULES = ("cosine", "tanh", "poly", "step", "multistep", "wsd", "plateau", "constant")
_CYCLED = ("cosine", "tanh", "poly")
_SHARED_METRICS = ("top1", "top5", "loss", "map", "micro_f1", "macro_f1")
_NO_VALUE: tuple[object, ...] = (None, "false", "False", "0", "0.0", "", [])


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return " ".join(map(_format_value, value)) if isinstance(value, tuple) else str(value)


class Ledger:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        self.recipe: dict[str, Any] = {}
        self.fates: dict[str, tuple[Fate, str]] = {}
        self.written_defaults: list[str] = []

    def __getitem__(self, name: str) -> Any:
        """The value that timm's script would use."""
        return self.given.get(name, FLAGS[name].default)

    def _is_default(self, name: str) -> bool:
        return name in FLAGS and (self[name] or None) == (FLAGS[name].default or None)

    def carry(self, *names: str, note: str = "", **settings: Any) -> None:
        """`names` are timm's flags that gave these settings. The recipe leaves out what is Lockstep's default too."""
        known = settings_of(TrainSettings)
        settings = {name: value for name, value in settings.items() if value not in (None, "", ())}
        differing = {name: value for name, value in settings.items() if value != known[name].default}
        self.recipe |= differing
        described = ", ".join(f"{name}: {_format_value(value)}" for name, value in settings.items())
        if asked := [name for name in names if name in self.given]:
            text = f"{described} ({note})" if note else described
            self.fates |= dict.fromkeys(asked, (Fate.CARRIED, text or "left open, as in timm"))
        else:
            self.written_defaults += [f"{name}: {_format_value(value)}" for name, value in differing.items()]

    def carry_if(self, is_read: object, *names: str, otherwise: str) -> None:
        """Flags of the same name, which timm reads only beside another."""
        for name in names:
            if is_read:
                self.carry(name, **{name: self[name]})
            else:
                self.pass_over(name, why=f"timm does not read it {otherwise}")

    def pass_over(self, *names: str, why: str) -> None:
        self.fates |= {name: (Fate.NOT_NEEDED, why) for name in names if name in self.given}

    def refuse(self, name: str, why: str) -> None:
        if self._is_default(name):
            self.pass_over(name, why="it has timm's default, which asks for nothing")
        else:
            self.fates[name] = (Fate.UNSUPPORTED, why)

    def named(self, fate: Fate) -> list[str]:
        return [name for name, (own, _) in self.fates.items() if own is fate]

    def lines(self) -> Iterator[str]:
        """The three lists. Flags with one explanation share a line."""
        for fate in Fate:
            by_text: dict[str, list[str]] = {}
            for name in self.named(fate):
                by_text.setdefault(self.fates[name][1], []).append("DIR" if name == "data" else flag(name))
            joint = " -> " if fate is Fate.CARRIED else ": "
            entries = [f"{', '.join(flags)}{joint}{text}" for text, flags in by_text.items()]
            if fate is Fate.CARRIED and self.written_defaults:
                entries.append(f"timm's defaults{joint}{', '.join(self.written_defaults)}")
            yield f"{fate.value}:"
            yield from (f"  {entry}" for entry in entries or ["nothing"])


def _source(ledger: Ledger) -> None:
    folder = ledger["data_dir"] or ledger["data"]
    dataset = ledger["dataset"]
    reader, _, name = dataset.partition("/")
    if reader.lower() in ("hfds", "hfids"):
        ledger.carry("dataset", data=f"hf:{name}")
    elif reader.lower() == "torch" and name.lower() in _TORCHVISION_SETS:
        ledger.carry("dataset", data=f"torchvision:{name.lower().replace('_', '-')}")
    elif dataset.lower() in _FOLDER_READERS or reader.lower() == "wds":
        ledger.carry("data", "data_dir", data=folder)
        ledger.pass_over("dataset", why="Lockstep sees what the folder holds")
        return
    else:
        kind = "TFDS" if reader.lower() == "tfds" else dataset
        ledger.refuse("dataset", f"{kind} is not read; give class folders, shards or hf:NAME as --data")
    ledger.pass_over("data", "data_dir", why="a named data set is kept in Lockstep's cache folder")


def _splits(ledger: Ledger) -> None:
    folder = ledger["data_dir"] or ledger["data"] or ""
    for name, source in (("train_split", "data"), ("val_split", "val_data")):
        split = ledger[name]
        if not split:
            ledger.refuse(name, "every run validates, on a tenth of the images if there is no split")
        elif ".tar" in split:  # shards, and after a bar their number of samples
            ledger.carry(name, **{source: os.path.join(folder, split.partition("|")[0])})
        elif re.search(r"[\[+]", split):
            ledger.refuse(name, "splits cannot be sliced or joined; see --max-samples and --val-fraction")
        elif split == FLAGS[name].default:
            ledger.pass_over(name, why="the usual names of splits are found")
        else:
            ledger.carry(name, **{name: split})


def _data(ledger: Ledger) -> None:
    _source(ledger)
    _splits(ledger)
    ledger.carry("task", task=ledger["task"])
    ledger.carry("input_key", image_column=ledger["input_key"])
    ledger.carry("target_key", label_column=ledger["target_key"])
    is_streamed = ledger["dataset"].lower().startswith(("hfids/", "tfds/", "wds/"))
    ledger.carry_if(is_streamed, "epoch_repeats", otherwise="for data that is not streamed")


def _model(ledger: Ledger) -> None:
    from lockstep.nets.classifiers import find_architecture

    # Left open, these would follow the size of the images, which in timm they never do.
    published = find_architecture(ledger["model"]).data_config
    _, height, width = published["input_size"]
    if ledger["input_size"]:
        ledger.pass_over("img_size", why="--input-size beats it")
    elif ledger["img_size"] or height == width:
        ledger.carry("img_size", img_size=ledger["img_size"] or height)
    else:
        ledger.carry("img_size", input_size=(ledger["in_chans"] or 3, height, width))
    ledger.carry("crop_pct", crop_pct=ledger["crop_pct"] or published.get("crop_pct"))
    is_read = ledger["pretrained"] and not ledger["initial_checkpoint"]
    if ledger["pretrained_path"] and is_read:
        ledger.carry("pretrained_path", "pretrained", initial_checkpoint=ledger["pretrained_path"])
        del ledger.recipe["pretrained"]
    else:
        ledger.pass_over("pretrained_path", why="it counts only with --pretrained and no --initial-checkpoint")


def _update(ledger: Ledger, processes: int) -> None:
    passes = max(ledger["grad_accum_steps"], 1)
    total = ledger["batch_size"] * processes * passes
    ledger.carry(
        "batch_size", note=f"{ledger['batch_size']} x {processes} processes x {passes} steps", batch_size=total
    )
    ledger.carry("grad_accum_steps", grad_accum_steps=passes)
    ledger.carry("validation_batch_size", val_batch_size=ledger["validation_batch_size"])
    base = ("lr_base", "lr_base_size", "lr_base_scale")
    if ledger["lr"]:
        ledger.carry("lr", lr=ledger["lr"])
        ledger.pass_over(*base, why="--lr beats it")
    else:
        scaled = OptimizerSettings(
            opt=ledger["opt"],
            lr_base=ledger["lr_base"],
            lr_base_size=max(ledger["lr_base_size"], 1),
            lr_base_scale=ledger["lr_base_scale"] or None,
        )
        ledger.carry("lr", *base, note=f"scaled to a batch of {total}", lr=scaled.compute_given_lr(total))
    ledger.carry_if(ledger["clip_grad"], "clip_mode", otherwise="without --clip-grad")
    if ledger["layer_decay"] and (least := ledger["layer_decay_min_scale"]):
        ledger.carry("layer_decay_min_scale", opt_kwargs=(*ledger["opt_kwargs"], f"layer_decay_min_scale={least}"))
    else:
        ledger.pass_over("layer_decay_min_scale", why="it counts only above 0, and with --layer-decay")
    ledger.carry_if(ledger["model_ema"], "model_ema_decay", "model_ema_warmup", otherwise="without --model-ema")
    if ledger["model_ema"] and ledger["model_ema_warmup"]:
        ledger.carry("model_ema_warmup", note="Lockstep's warm-up of the average is shorter", model_ema_warmup=True)


def _precision(ledger: Ledger) -> None:
    switches = ("amp", "apex_amp", "native_amp")
    if not any(ledger[name] for name in switches):
        ledger.carry(*switches, mixed_precision="no")
        ledger.pass_over("amp_dtype", why="timm does not read it without --amp")
    elif ledger["amp_dtype"] == "bfloat16":
        ledger.carry(*switches, "amp_dtype", mixed_precision="bf16")
    else:
        ledger.carry(*switches, "amp_dtype", note="bf16 where the device has it, else fp16", mixed_precision="auto")
    ledger.carry("torchcompile", compile=bool(ledger["torchcompile"]))


def _decays(ledger: Ledger, sched: str) -> None:
    other = f"with --sched {sched}"
    ledger.carry_if(sched in ("step", "multistep", "poly", "plateau"), "decay_rate", otherwise=other)
    ledger.carry_if(sched in (*_CYCLED, "wsd", "plateau"), "min_lr", otherwise=other)
    ledger.carry_if(sched in (*_CYCLED, "wsd"), "cooldown_epochs", otherwise=other)
    ledger.carry_if(sched in _CYCLED, "lr_cycle_limit", otherwise=other)
    has_cycles = sched in _CYCLED and ledger["lr_cycle_limit"] > 1
    ledger.carry_if(has_cycles, "lr_cycle_mul", "lr_cycle_decay", otherwise="with one cycle")
    ledger.carry_if(sched in ("cosine", "poly"), "lr_k_decay", otherwise=other)
    ledger.carry_if(sched == "plateau", "patience_epochs", otherwise=other)
    ledger.carry_if(sched == "wsd", "lr_decay_fn", otherwise=other)
    ledger.carry_if(ledger["lr_noise"], "lr_noise_pct", "lr_noise_std", otherwise="without --lr-noise")
    ledger.pass_over("decay_epochs", "decay_milestones", why=f"timm does not read it {other}")
    if sched in ("step", "wsd"):
        epochs = ledger["decay_epochs"] or (90.0 if sched == "step" else 0.2)
        ledger.carry("decay_epochs", decay_epochs=epochs)
        ledger.recipe["decay_epochs"] = epochs  # even Lockstep's usual 30, which is not wsd's default
    if sched == "multistep":
        early = 0 if ledger["sched_on_updates"] else 1
        milestones = tuple(max(epoch - early, 0) for epoch in ledger["decay_milestones"])
        reached = tuple(epoch for epoch in milestones if epoch < ledger["epochs"]) or milestones[:1]
        ledger.carry("decay_milestones", note="timm decays one tick before each", decay_milestones=reached)


def _schedule(ledger: Ledger) -> None:
    sched = ledger["sched"]
    ledger.carry("sched_on_updates", sched_on_updates=ledger["sched_on_updates"])
    ledger.carry("warmup_epochs", warmup_epochs=ledger["warmup_epochs"])
    ledger.carry("warmup_prefix", warmup_mode="prefix" if ledger["warmup_prefix"] else "replace")
    if sched in _TIMM_SCHEDULES:
        ledger.carry("sched", sched=sched)
    elif sched == "none" and not (ledger["layer_decay"] or ledger["lr_noise"] or ledger["warmup_prefix"]):
        ledger.carry("sched", sched="constant", warmup_epochs=0)
        ledger.pass_over("warmup_epochs", why="timm does not read it with --sched none")
    else:
        ledger.refuse("sched", f"{sched} is not a schedule here, and cosine stands in for it")
    _decays(ledger, sched)


def _augmentation(ledger: Ledger) -> None:
    ledger.carry("no_aug", aug=not ledger["no_aug"])
    if ledger["train_crop_mode"] in (None, "rrc"):
        ledger.carry("train_crop_mode", crop="resized")
    else:
        ledger.carry(crop="resized")
        ledger.refuse("train_crop_mode", "see --crop-mode border, and --crop pad")
    jitters = not ledger["aa"] or "3a" in ledger["aa"]
    ledger.carry_if(jitters, "color_jitter", "color_jitter_prob", otherwise="with this --aa")
    repeats = ledger["aug_repeats"] or 1
    if float(repeats).is_integer():
        ledger.carry("aug_repeats", aug_repeats=int(repeats))
    else:
        ledger.refuse("aug_repeats", "give a whole number")
    ledger.carry_if(ledger["reprob"], "remode", "recount", "resplit", otherwise="without --reprob")
    ledger.carry("split_bn", split_bn=ledger["split_bn"])
    for name in ("resplit", "split_bn"):
        if not ledger["aug_splits"] and ledger.recipe.pop(name, False):
            ledger.refuse(name, "it needs --aug-splits here")
    cuts = ledger["cutmix"] or ledger["cutmix_minmax"]
    ledger.carry_if(ledger["mixup"] or cuts, "mixup_prob", "mixup_off_epoch", otherwise="without mixing")
    ledger.carry_if(ledger["mixup"] and cuts, "mixup_switch_prob", otherwise="without both --mixup and --cutmix")


def _positive_weight(ledger: Ledger, name: str, *, has_tags: bool) -> None:
    if ledger[name] is None:
        ledger.carry(name)
    elif has_tags and re.fullmatch(r"[0-9.,eE+-]+", str(ledger[name])):
        ledger.carry(name, bce_pos_weight=tuple(str(ledger[name]).split(",")))
    else:
        ledger.refuse(name, "--bce-pos-weight takes numbers or 'balanced', for --task multilabel")


def _loss(ledger: Ledger) -> None:
    has_tags = task_kind(ledger["task"]).takes("bce_pos_weight")
    switched = next((name for name in ("bce", "jsd") if ledger[f"{name}_loss"]), None)
    loss = ledger["loss"] or switched or ("bce" if has_tags else "ce")
    names = ("loss", "bce_loss", "jsd_loss")
    if has_tags and loss in ("bce", "asl"):
        ledger.carry(*names, loss=loss)
    elif not has_tags and loss in ("ce", "bce", "jsd"):
        ledger.carry(*names, bce_loss=loss == "bce", jsd_loss=loss == "jsd")
    else:
        ledger.carry(*names)
        ledger.refuse("loss" if ledger["loss"] else "jsd_loss", f"{loss} is not a loss for {ledger['task']} here")
    ledger.carry_if(loss == "bce", "bce_sum", "bce_target_thresh", otherwise="with this loss")
    ledger.carry_if(
        has_tags and loss == "asl", "asl_gamma_pos", "asl_gamma_neg", "asl_clip", otherwise="with this loss"
    )
    for name in ("bce_pos_weight", "loss_pos_weight"):
        _positive_weight(ledger, name, has_tags=has_tags)
    if has_tags and ledger["smoothing"]:
        ledger.recipe["smoothing"] = ledger["smoothing"]  # even 0.1, which is the default only of single labels
    teaching = ("distill_loss_weight", "task_loss_weight", "kd_temperature")
    ledger.carry_if(ledger["kd_model_name"], *teaching, otherwise="without --kd-model-name")


def _records(ledger: Ledger) -> None:
    if ledger["experiment"]:
        ledger.carry(
            "output", "experiment", output=os.path.join(ledger["output"] or "output/train", ledger["experiment"])
        )
    else:
        ledger.pass_over("output", "experiment", why="with no --experiment, each run gets a new folder in runs/")
    if ledger["resume"] == "auto" and ledger["experiment"]:
        ledger.carry("resume", resume="auto")
    else:
        ledger.refuse("resume", "a run continues only from its own checkpoints; see --initial-checkpoint")
    ledger.carry("recovery_interval", checkpoint_steps=ledger["recovery_interval"])
    if "checkpoint_hist" in ledger.given:
        ledger.carry("checkpoint_hist", keep_checkpoints=ledger["checkpoint_hist"], keep_policy="best")
    if "workers" in ledger.given:
        ledger.carry("workers", workers=ledger["workers"])
    if ledger["eval_metric"] in (None, *_SHARED_METRICS):
        ledger.carry("eval_metric", eval_metric=ledger["eval_metric"])
    else:
        ledger.refuse("eval_metric", f"{ledger['eval_metric']} is not a score here")
    ledger.carry("log_wandb", log_with=("wandb",) if ledger["log_wandb"] else ())
    ledger.carry_if(ledger["log_wandb"], "wandb_project", "wandb_tags", otherwise="without --log-wandb")


def convert(command: TimmCommand, processes: int) -> Ledger:
    # In a file, null stands for a flag that was not given. For colour jitter, it turns the default off.
    given = {name: value for name, value in command.given.items() if value is not None or name == "color_jitter"}
    ledger = Ledger(given | command.unknown)
    for name in SAME:
        ledger.carry(name, **{name: ledger[name]})
    _data(ledger)
    _model(ledger)
    _update(ledger, processes)
    _precision(ledger)
    _schedule(ledger)
    _augmentation(ledger)
    _loss(ledger)
    _records(ledger)
    for name, own in FLAGS.items():
        if own.fate is Fate.NOT_NEEDED:
            ledger.pass_over(name, why=own.why)
        elif own.fate is Fate.UNSUPPORTED:
            ledger.refuse(name, own.why)
    for name, value in command.unknown.items():
        if value in _NO_VALUE:
            ledger.pass_over(name, why="it is unknown here, and turned off")
        else:
            ledger.refuse(name, "it is in no version of timm's script that Lockstep knows")
    return ledger

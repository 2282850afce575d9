"""An update: a run that starts from an earlier one, and takes its model, its preprocessing and its recipe."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.config import settings
from lockstep.config.fields import Mark, OnResume, flag, settings_of
from lockstep.config.objects import names_object
from lockstep.config.recipe import overlay, read_run_settings
from lockstep.config.settings import TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.formats.ownership import BEFORE_REFIT_FOLDER, CHECKPOINTS, MODEL_CONFIG, is_run_folder
from lockstep.nets.folder import find_model_folder, read_config
from lockstep.reporting.runs import RunRecord
from lockstep.support.console import log
from lockstep.support.errors import UsageError
from lockstep.support.files import read_json

_SETTINGS = settings_of(TrainSettings)
# What the weights were trained for. An intensity range and bands follow them in any case.
_OF_THE_MODEL = ("model", "model_kwargs", "gp", "bn_eps", "in_chans", "img_size", "input_size", "mean", "std")
_OF_THE_MODEL += ("crop_pct", "crop_mode", "interpolation", "tta")  # type: ignore[assignment]
_GROUPS_OF_A_RECIPE = (
    settings.ModelSettings,
    settings.SamplerSettings,
    settings.AugmentSettings,
    settings.LossSettings,
    settings.OptimizerSettings,
    settings.ScheduleSettings,
)
_OF_A_RECIPE = {name for group in _GROUPS_OF_A_RECIPE for name in settings_of(group)}
_OF_A_RECIPE -= {*_OF_THE_MODEL, "initial_checkpoint", "num_classes", "intensity_range", "shard_block"}
_OF_A_RECIPE |= {"task", "seed", "epoch_repeats", "batch_size", "val_interval", "eval_metric", "early_stop", "refit"}
# How its labels were read.
_OF_A_RECIPE |= {"image_column", "label_column", "label_separator", "label_pattern", "label_values", "group_column"}
_OF_A_RECIPE |= {"exclude", "class_depth", "literal_labels", "corrections", "bands"}
_BY_CLASS = ("class_weights", "bce_pos_weight")  # as numbers, they fit only the earlier classes
# A recipe that counts epochs in any of these cannot be shortened.
_IN_EPOCHS = {"warmup_epochs", "decay_epochs", "decay_milestones", "mixup_off_epoch", "cooldown_epochs"}


def _continues_a_run(given: Mapping[str, Any]) -> bool:
    """Its checkpoint then has all that it took, and the earlier run may be gone."""
    if given.get("resume") != "auto":
        return bool(given.get("resume"))
    output = Path(given.get("output") or "")
    return any(
        any(output.glob(f"{inside}{CHECKPOINTS}/step-*")) for inside in ("", "fold-*/", f"{BEFORE_REFIT_FOLDER}/")
    )


def _can_be_built(model: str) -> bool:
    """Otherwise the model folder describes it, which a resume then needs."""
    return not names_object(model) and (not os.path.isabs(model) or os.path.exists(model))


def _read_recipe(run: Path, stored: Mapping[str, Any]) -> dict[str, Any]:
    """What was asked of the run. What it derived from its data is derived anew."""
    first = run / BEFORE_REFIT_FOLDER  # the run around it was given all that this one derived
    if stored.get("refit") and is_run_folder(first):
        return _read_recipe(first, read_run_settings(first)) | {"refit": True}

    def is_inherited(name: str, value: Any) -> bool:
        if name not in _OF_A_RECIPE or value is None or Mark.NO_FLAG in _SETTINGS[name].marks or names_object(value):
            return False
        return name not in _BY_CLASS or value == ("balanced",)

    given = RunRecord.read(run, "").given
    recipe = {name: stored[name] for name in given if is_inherited(name, stored.get(name))}
    recipe["recipe_epochs"] = stored.get("recipe_epochs") or stored["epochs"]
    if stored["epochs"]:
        recipe.pop("head_fit", None)  # it would fit the kept rows anew
    if not stored["epochs"] or recipe.keys() & _IN_EPOCHS or recipe.get("sched") in ("step", "exponential"):
        recipe["epochs"] = stored["epochs"]
    return recipe


def _require_file(name: str, value: str, location: str) -> None:
    if not os.path.exists(value):
        raise UsageError(
            f"{location} had {flag(name)} {value}, which is gone. Give {flag(name)} with its new path, or a --config "
            "in place of that run's recipe."
        )


def _fits_the_same_probe(stored: Mapping[str, Any], merged: Mapping[str, Any]) -> bool:
    """Whether both runs only fit a head to one published body."""
    are_probes = all(
        own.get("epochs") == 0 and own.get("pretrained") and own.get("head_fit") for own in (stored, merged)
    )
    return are_probes and not stored.get("initial_checkpoint") and merged["model"] == stored["model"]


def inherit_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, on top of what the run or model folder of --initial-checkpoint says. It may name a bundled recipe."""
    location = given.get("initial_checkpoint")
    if not location or not os.path.isdir(location) or _continues_a_run(given):
        return dict(given)
    folder = find_model_folder(location).resolve()
    if "scores" not in read_json(folder / MODEL_CONFIG):  # another tool's
        return dict(given)
    config = read_config(folder)
    if not task_kind(config["task"]).takes("model"):
        return dict(given)
    stored = read_run_settings(folder.parent) if is_run_folder(folder.parent) else {}
    name = stored.get("model")
    if given.get("model") and given["model"].partition(".")[0] not in (
        config["architecture"],
        str(name).partition(".")[0],
    ):
        return dict(given)

    taken = {name: stored[name] for name in _OF_THE_MODEL if stored.get(name) not in (None, _SETTINGS[name].default)}
    if "bands" in config:  # those of the images set these
        taken = {name: value for name, value in taken.items() if name not in ("in_chans", "mean", "std")}
    taken["model"] = name if name and _can_be_built(name) and not stored.get("model_code") else str(folder)
    if not stored:
        taken["tta"] = config.get("tta", False)
    what = "model and preprocessing"
    if not (given.get("model") or given.get("config")) and given.get("task", config["task"]) == config["task"]:
        taken |= {"task": config["task"], **(_read_recipe(folder.parent, stored) if stored else {})}
        what = "model, preprocessing and recipe" if stored else what
    log.info(f"Taking the {what} of {location}.")
    merged = overlay(TrainSettings, taken, given)
    for name, value in merged.items():
        if name not in given and _SETTINGS[name].on_resume is OnResume.LOCATION and name in _OF_A_RECIPE:
            _require_file(name, value, location)
    for name in ("unlabelled", "kd_model_name"):
        if stored.get(name) and name not in given:
            log.warning(f"{location} also had {flag(name)}, which an update does not take. Give it again to keep it.")
    if _fits_the_same_probe(stored, merged):
        # Nothing of the earlier model is left then, so its images may be scored.
        return {name: value for name, value in merged.items() if name not in ("initial_checkpoint", "recipe_epochs")}
    return merged

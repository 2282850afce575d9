"""Joins a resumed run's stored settings, and those that it took from a recipe, with those of the new launch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.config.fields import OnResume, flag, settings_of
from lockstep.config.recipe import require_code_flag
from lockstep.config.settings import TrainSettings
from lockstep.formats.checkpoints import UNKNOWN_RECIPE, Resumed
from lockstep.support.console import log
from lockstep.support.errors import UsageError

_SETTINGS = settings_of(TrainSettings)


@dataclass(frozen=True)
class BundledRecipe:
    name: str
    supplied: frozenset[str]  # the settings that came from it, and not from a flag


def _may_come_from(resumed: Resumed, recipe: BundledRecipe) -> bool:
    """A checkpoint that does not say is taken to be resumed by the command that began it."""
    return resumed.provenance.recipe in (recipe.name, UNKNOWN_RECIPE)


def drop_own_recipe(
    given: Mapping[str, Any], recipe: BundledRecipe | None, resumed: Resumed | None
) -> Mapping[str, Any]:
    """`given`, less what the run's own recipe says today. A setting that is not given keeps the run's value."""
    if recipe is None or resumed is None or not _may_come_from(resumed, recipe):
        return given
    differences = []
    for name in sorted(recipe.supplied):
        offered = given[name]
        kept = resumed.provenance.settings.get(name)
        if offered not in (kept, None, "auto"):
            differences.append(f"{flag(name)} {kept} (the recipe has {offered})")
    if differences:
        log.warning(f"The run keeps its own values, where --config {recipe.name} differs: {'; '.join(differences)}.")
    return {name: value for name, value in given.items() if name not in recipe.supplied}


def recipe_to_record(recipe: BundledRecipe | None, resumed: Resumed | None) -> str | None:
    """What the run's checkpoints say of its recipe: the last bundled one whose values were applied."""
    before = resumed.provenance.recipe if resumed else None
    if recipe is None or before == UNKNOWN_RECIPE:  # a guess must not be stored as a fact
        return before
    return recipe.name


def locations(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that may differ between nodes."""
    return {name: value for name, value in given.items() if value and _SETTINGS[name].on_resume is OnResume.LOCATION}


def merge_given(given: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """What the user has chosen, over all launches. 'auto' is a choice only where it is not the default."""

    def is_open(name: str, value: Any) -> bool:
        return value is None or value == _SETTINGS[name].default == "auto"

    return {**before, **{name: value for name, value in given.items() if not is_open(name, value)}}


def _inherit_settings(
    stored: Mapping[str, Any], resumed: Resumed, *, is_branch: bool, on_new_hardware: bool
) -> dict[str, Any]:
    def is_dropped(name: str) -> bool:
        policy = _SETTINGS[name].on_resume
        if policy is OnResume.THIS_RUN:
            return is_branch
        if policy is OnResume.HARDWARE:
            return on_new_hardware and name not in resumed.provenance.given
        return policy is OnResume.THIS_LAUNCH

    return {name: value for name, value in stored.items() if not is_dropped(name)}


def _may_change(name: str, old: Any, new: Any) -> bool:
    policy = _SETTINGS[name].on_resume
    if policy is OnResume.MOVABLE:
        return Path(old or "").is_absolute() and Path(old).name == Path(new).name
    return policy is not OnResume.FIXED


def _repeats_first_launch(name: str, value: Any, resumed: Resumed) -> bool:
    """The same command must go on working where the run stored another form of a value, as for `--mean 0.5`."""
    is_fixed = _SETTINGS[name].on_resume in (OnResume.FIXED, OnResume.MOVABLE)
    return is_fixed and value == resumed.provenance.given.get(name)


def _read_stored_settings(resumed: Resumed) -> dict[str, Any]:
    stored = resumed.provenance.settings
    if unknown := sorted(stored.keys() - _SETTINGS.keys()):
        raise UsageError(f"{resumed.folder} has the setting {unknown[0]}, which is unknown here. Upgrade Lockstep.")
    return dict(stored)


def _leave_mirror_behind(values: dict[str, Any], given: Mapping[str, Any], folder: Path) -> None:
    """A copy of a run must not write over the mirror of the original, which may go on too."""
    if values.get("upload_to") and not given.get("upload_to"):
        log.warning(
            f"The run was copied or moved to {folder}, so it no longer uploads to {values.pop('upload_to')}. "
            "Give --upload-to to upload it there or elsewhere."
        )


def reconcile_settings(
    given: Mapping[str, Any], resumed: Resumed, *, folder: Path, is_branch: bool, hardware: str
) -> dict[str, Any]:
    """The run's own settings, with those changes that are safe. A setting that is not given keeps its value."""
    before = resumed.provenance
    stored = _read_stored_settings(resumed)
    require_code_flag(stored.get("model_code"), given.get("model_code"), resumed.folder)
    on_new_hardware = hardware != before.hardware
    if on_new_hardware:
        log.info(
            f"The hardware changed from {before.hardware} to {hardware}, so the weights will not be bit-identical."
        )
    values = _inherit_settings(stored, resumed, is_branch=is_branch, on_new_hardware=on_new_hardware)
    if not before.was_saved_in(folder):
        _leave_mirror_behind(values, given, folder)

    # A split that was derived for this hardware stays. Otherwise 'auto' derives one, as after running out of memory.
    split_was_derived_here = before.given.get("grad_accum_steps") == "auto" and not on_new_hardware
    if merge_given(given, before.given).get("grad_accum_steps") == "auto" and not split_was_derived_here:
        values["grad_accum_steps"] = "auto"
        log.info(f"Changed on resume: --grad-accum-steps from {stored['grad_accum_steps']} to auto.")

    refused = []
    for name, value in given.items():
        if _SETTINGS[name].on_resume is OnResume.THIS_LAUNCH:
            values[name] = value
            continue
        if value in (None, "auto", values.get(name)) or _repeats_first_launch(name, value, resumed):
            continue
        change = f"{_SETTINGS[name].spelling} from {stored.get(name)} to {value}"
        if name not in resumed.open_settings and not _may_change(name, stored.get(name), value):
            refused.append(change)
            continue
        values[name] = value
        if value != stored.get(name):
            log.info(f"Changed on resume: {change}.")
    if stored.get("epochs") == 0 and values["epochs"]:
        raise UsageError(
            "This run is a probe, and chose no settings for training, so --epochs cannot extend it. Give another "
            "--output and --config finetune, with the same --model. That run starts from the same head."
        )
    if refused:
        raise UsageError(
            f"A resumed run cannot change {'; '.join(refused)}. Keep the old value, or start a new run from this one's "
            "weights with --initial-checkpoint."
        )
    return values

"""Settles the settings that the folds share, over all launches and all jobs of an array."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.config.fields import OnResume, settings_of
from lockstep.config.merging import require_code_flag
from lockstep.config.settings import TrainSettings
from lockstep.config.values import parse_mapping
from lockstep.console import log
from lockstep.engine.protocol import Task
from lockstep.engine.session import Request
from lockstep.errors import UsageError, some
from lockstep.folds_folder import FoldsFolder, shared_choices
from lockstep.outputs import is_free_for
from lockstep.ownership import CHECKPOINTS, FOLD_SCORES, FOLDS, OUT_OF_FOLD, REPORT, is_run_folder
from lockstep.recognition import Output

_SETTINGS = settings_of(TrainSettings)
# A resume may change these, and they change the model.
SHAPING = ("epochs", "cooldown_epochs", "early_stop", "lr", "clip_grad", "clip_mode")
_DATA = {"data", "train_list"}


def refuse_taken_folder(folder: FoldsFolder) -> None:
    if folder.plan:
        return
    if is_run_folder(folder.path):
        raise UsageError(f"{folder.path} holds a single run, and cannot hold folds. Give another --output.")
    names = [name for name in (FOLDS, OUT_OF_FOLD, FOLD_SCORES) if os.path.lexists(folder.path / name)]
    if not is_free_for(folder.path / REPORT, Output.REPORT):
        names.append(REPORT)
    if names:
        raise UsageError(
            f"{folder.path} holds files that no Lockstep run wrote there: {some(names)}. Training would write over "
            "them. Move them, or give another --output."
        )


def _refuse_changes(given: Mapping[str, Any], stored: Mapping[str, Any], folder: FoldsFolder) -> None:
    """Each fold's own checkpoints hold it to its settings. These hold a fold that has not begun to the others'."""
    begins_alone = given.get("fold") is not None and not any(folder.run(given["fold"]).glob(f"{CHECKPOINTS}/step-*"))
    changes = [
        f"{_SETTINGS[name].spelling} from {before} to {value}"
        for name, value in given.items()
        if (_SETTINGS[name].on_resume is OnResume.FIXED or (begins_alone and name in SHAPING))
        and name != "fold"
        and value != (before := stored.get(name, _SETTINGS[name].default))
    ]
    model = given.get("model")
    if model and Path(model).name != Path(stored.get("model", _SETTINGS["model"].default)).name:
        changes.append(f"--model to {model}")
    if changes:
        raise UsageError(
            f"The folds in {folder.path} share their settings, and cannot change {'; '.join(changes)}. Keep the old "
            "value, or give another --output."
        )


def _stored_settings(folder: FoldsFolder) -> dict[str, Any]:
    return parse_mapping(TrainSettings, folder.plan["settings"], str(folder.path / FOLDS), is_stored=True)


def with_shared_settings(request: Request, folder: FoldsFolder) -> Request:
    """This launch's settings, on top of those that the folds began with."""
    plan = folder.plan
    # Until there is a checkpoint there is nothing to lose, and a launch may start over with other settings.
    if not plan or (not folder.has_checkpoints and request.given.keys() & _DATA):
        return request
    stored = _stored_settings(folder)
    given = dict(request.given)
    require_code_flag(stored.pop("model_code", None), given.get("model_code"), folder.path / FOLDS)
    recipe = request.recipe
    if recipe and recipe.name == plan.get("recipe"):  # an upgrade may have changed it
        given = {name: value for name, value in given.items() if name not in recipe.supplied}
    _refuse_changes(given, stored, folder)
    if plan.get("folder") != str(folder.path.resolve()) and stored.get("upload_to") and not given.get("upload_to"):
        log.warning(f"The folds were copied or moved, so they no longer upload to {stored.pop('upload_to')}.")
    given = stored | given
    if recipe:
        recipe = dataclasses.replace(recipe, supplied=recipe.supplied.intersection(given))
    return dataclasses.replace(request, given=given, recipe=recipe)


def record_plan(request: Request, folder: FoldsFolder, task: Task, *, folds: list[int], fold: int) -> None:
    shared = {
        name: value
        for name, value in request.given.items()
        if _SETTINGS[name].on_resume is not OnResume.THIS_LAUNCH and name != "fold"
    }
    choices = shared_choices(task.choices)
    with folder.changing():
        is_binding = (folder.join() or folder.has_checkpoints) and bool(folder.plan)
        if is_binding:
            # Another job of an array may have written the plan since this one looked.
            stored = _stored_settings(folder)
            stored.pop("model_code", None)
            left_open = {name: _SETTINGS[name].default for name in stored}
            _refuse_changes(left_open | dict(request.given), stored, folder)
            folder.require_same_data(task.shared_fingerprint())
            if differing := [name for name, value in folder.choices.items() if choices.get(name, value) != value]:
                raise UsageError(
                    f"This job chose another {some(differing)} than the other folds in {folder.path}, as other "
                    "hardware may. Start it again, and it takes theirs."
                )
        trained_with = folder.plan.get("trained_with", {}) if is_binding else {}
        folder.update_plan(
            folds=folds,
            settings=shared,
            recipe=request.recipe.name if request.recipe else folder.plan.get("recipe"),
            data=task.shared_fingerprint(),
            choices=choices,
            trained_with=trained_with | {str(fold): {name: shared[name] for name in SHAPING if name in shared}},
            folder=str(folder.path.resolve()),
        )

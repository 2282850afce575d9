"""Trains the folds one after another, in one job."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lockstep import console
from lockstep.config.checks import check_training
from lockstep.config.objects import Objects
from lockstep.config.settings import TrainSettings
from lockstep.console import log
from lockstep.data.folds import given_folds
from lockstep.data.reading import settled_reading
from lockstep.data.sources.training import open_training_split
from lockstep.engine.hardware.runtime import Runtime, joined
from lockstep.engine.saving.kept_recipe import BundledRecipe
from lockstep.engine.saving.reconcile import locations
from lockstep.engine.saving.resume import choose_output
from lockstep.engine.session import Outcome, Request, run_in
from lockstep.errors import UsageError, some
from lockstep.folds.planning import record_plan, refuse_taken_folder, with_shared_settings
from lockstep.folds.results import conclude
from lockstep.folds_folder import FoldsFolder
from lockstep.tasks.opening import objective_of


def _fold_numbers(asked: TrainSettings, objects: Objects) -> list[int]:
    if asked.folds:
        return list(range(asked.folds))
    objects.require_all_in(vars(asked))
    kind = objective_of(asked.task_name).label_kind
    split, _ = open_training_split(asked, asked, objects=objects, kind=kind.insisted() if asked.task else kind)
    numbers = np.unique(given_folds(split.samples)).tolist()
    if asked.fold is not None and asked.fold not in numbers:
        raise UsageError(
            f"--fold {asked.fold} is not in --fold-column, which has {some(numbers, 12)}. Give one of those."
        )
    return numbers


def _given_for(fold: int, given: Mapping[str, Any], folder: FoldsFolder) -> dict[str, Any]:
    run = folder.run(fold)
    own = {**given, "fold": fold, "output": str(run)}
    if given.get("upload_to"):
        own["upload_to"] = f"{given['upload_to'].rstrip('/').removesuffix('/' + run.name)}/{run.name}"
    if "wandb" in given.get("log_with", ()):
        name = given.get("wandb_name") or folder.path.resolve().name
        own["wandb_name"] = f"{name.removesuffix('-' + run.name)}-{run.name}"
    return own


def _train_each(request: Request, folder: FoldsFolder, *, objects: Objects, runtime: Runtime) -> Outcome:
    ranks = runtime.ranks
    ranks.on_main(lambda: refuse_taken_folder(folder))
    given, recipe = ranks.on_main(lambda: _settled(request, folder))
    request = dataclasses.replace(request, given={**given, **locations(request.given)}, recipe=recipe)
    asked = TrainSettings(**request.given)
    check_training(asked)
    with settled_reading(ranks.on_main(lambda: folder.has_checkpoints)):
        numbers = ranks.node_main_first(lambda: _fold_numbers(asked, objects))
    for fold in numbers if asked.fold is None else [asked.fold]:
        console.configure(speak=ranks.is_main)  # so that this fold's log.txt starts here
        log.info(f"Fold {fold}, one of {len(numbers)}")
        choices = ranks.on_main(lambda: folder.choices if folder.has_checkpoints else {})
        own = dataclasses.replace(
            request,
            given=choices | _given_for(fold, request.given, folder),
            on_begin=functools.partial(record_plan, request, folder, folds=numbers, fold=fold),
        )
        with settled_reading(bool(choices)):
            outcome = run_in(runtime.for_next_run(), own)
        if outcome.exit_code or not outcome.is_complete:
            return dataclasses.replace(outcome, folder=folder.path, is_complete=False)
    ranks.on_main(lambda: conclude(folder, with_report=asked.report, functions=objects.metrics))
    return Outcome(0, folder.path, is_complete=True)


def _settled(request: Request, folder: FoldsFolder) -> tuple[Mapping[str, Any], BundledRecipe | None]:
    """What the other processes need of it."""
    settled = with_shared_settings(request, folder)
    return settled.given, settled.recipe


def run_folds(request: Request, objects: Objects) -> Outcome:
    launch = TrainSettings(**request.given)
    if launch.resume not in (None, "auto"):
        raise UsageError("Folds continue with --resume auto, and their folder as --output. Give those.")
    with joined() as runtime:
        chosen = runtime.ranks.on_main(lambda: choose_output(launch))
        folder = FoldsFolder(Path(launch.output) if launch.output else chosen)  # nodes may name their own
        is_new = not os.path.exists(folder.path)
        try:
            return _train_each(request, folder, objects=objects, runtime=runtime)
        finally:
            folder.leave()
            if is_new and runtime.ranks.is_main:
                with contextlib.suppress(OSError):
                    folder.path.rmdir()  # it is empty only if the first fold was refused

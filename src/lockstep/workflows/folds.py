"""Cross-validation: the settings that the folds share, one run a fold, and their pooled predictions."""

import contextlib
import dataclasses
import functools
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.config.checks import check_training
from lockstep.config.fields import OnResume, flag, settings_of
from lockstep.config.objects import Objects
from lockstep.config.outputs import is_free_for
from lockstep.config.parsing import parse_mapping
from lockstep.config.recipe import require_code_flag
from lockstep.config.settings import TrainSettings
from lockstep.data.holdout import read_fold_column
from lockstep.data.samples import settle_reading
from lockstep.data.sources.training import open_training_split
from lockstep.engine.hardware.runtime import Runtime, join_processes
from lockstep.engine.protocol import GROUP, Metric, Outputs, Task
from lockstep.engine.saving.reconcile import BundledRecipe, locations
from lockstep.engine.saving.resume import choose_output
from lockstep.engine.saving.tracking import name_group, send_pooled
from lockstep.engine.scoring import compute_scores
from lockstep.engine.session import Outcome, Request, run_in
from lockstep.engine.uncertainty import (
    NOTHING_STANDS_OUT,
    add_intervals,
    group_numbers,
    judge_score,
    log_intervals,
    log_verdict,
)
from lockstep.formats.delivery import Output, row_writer
from lockstep.formats.marks import explain_marks, format_marks
from lockstep.formats.ownership import CHECKPOINTS, FOLD_SCORES, FOLDS, OUT_OF_FOLD, REPORT, is_run_folder
from lockstep.formats.runs_folder import FORMAT_VERSION, FoldsFolder, HeldOut, select_shared_choices
from lockstep.nets.folder import read_config
from lockstep.reporting.runs import RunRecord
from lockstep.support import console
from lockstep.support.console import log, print_table
from lockstep.support.errors import UsageError, some
from lockstep.support.files import write_json
from lockstep.tasks.images.objectives.base import Objective
from lockstep.tasks.images.task import own_metrics
from lockstep.tasks.registry import load_objective, load_saved_objective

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


def _read_stored_settings(folder: FoldsFolder) -> dict[str, Any]:
    return parse_mapping(TrainSettings, folder.plan["settings"], str(folder.path / FOLDS))


def with_shared_settings(request: Request, folder: FoldsFolder) -> Request:
    """This launch's settings, on top of those that the folds began with."""
    plan = folder.plan
    # Until there is a checkpoint there is nothing to lose, and a launch may start over with other settings.
    if not plan or (not folder.has_checkpoints and request.given.keys() & _DATA):
        return request
    stored = _read_stored_settings(folder)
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
    choices = select_shared_choices(task.choices)
    with folder.changing():
        is_binding = (folder.join() or folder.has_checkpoints) and bool(folder.plan)
        if is_binding:
            # Another job of an array may have written the plan since this one looked.
            stored = _read_stored_settings(folder)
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


def _common_objective(runs: Sequence[Path]) -> Objective:
    configs = [read_config(run / "last") for run in runs]
    first = configs[0]
    for run, config in zip(runs, configs, strict=True):
        cuts = [(own["holdout"] or {}).get("source") for own in (first, config)]
        if cuts[0] != cuts[1] or config["label_names"] != first["label_names"]:
            raise UsageError(
                f"{runs[0]} and {run} were cut from other data or by another seed, so their results cannot be pooled. "
                "Train the folds again with one command, in another --output."
            )
    return load_saved_objective(runs[0] / "last")


def _pool_outputs(held: Mapping[int, HeldOut]) -> tuple[Outputs, list[str]]:
    """In the order of the source, with each row's "fold"."""
    parts = [
        own.outputs | {"fold": np.full(len(own.paths), fold), GROUP: group_numbers(own.outputs) * len(held) + place}
        for place, (fold, own) in enumerate(held.items())
    ]
    names = [name for name in parts[0] if all(name in part for part in parts)]
    paths = [path for own in held.values() for path in own.paths]
    order = np.argsort(np.concatenate([part["indices"] for part in parts]), kind="stable")
    outputs = {name: np.concatenate([part[name] for part in parts])[order] for name in names}
    return outputs, [paths[place] for place in order]


def _unlike_settings(folder: FoldsFolder) -> list[str]:
    """As a resume of one fold leaves them."""
    trained_with = folder.plan.get("trained_with", {})
    lines = []
    for name in SHAPING:
        values = {fold: own.get(name, "the default") for fold, own in trained_with.items()}
        if len(set(values.values())) > 1:
            listed = some([f"{value} in fold {fold}" for fold, value in values.items()])
            lines.append(f"The folds differ in {flag(name)} ({listed}). To bring them level, resume without --fold.")
    return lines


def _scores(
    folder: FoldsFolder,
    held: Mapping[int, HeldOut],
    outputs: Outputs,
    *,
    objective: Objective,
    metrics: Sequence[Metric],
) -> dict[str, Any]:
    by_fold = {fold: own.validation["scores"] for fold, own in held.items()}
    first = RunRecord.read(next(iter(folder.runs().values())), "")
    recorded = {name for scores in by_fold.values() for name in scores}
    names = dict.fromkeys([*(metric.name for metric in objective.metrics), *(score.name for score in first.scores)])
    everywhere = [name for name in names if all(name in scores for scores in by_fold.values())]
    columns = {name: [scores[name] for scores in by_fold.values()] for name in everywhere}
    means = {name: statistics.fmean(values) for name, values in columns.items()}
    metrics = [metric for metric in metrics if metric.name in recorded]
    watched = first.watched.name
    pooled = compute_scores(metrics, outputs)
    pooled = add_intervals(pooled, metrics, outputs, baseline=objective.baseline(outputs), watched=watched)
    chosen_by = list(dict.fromkeys(way for own in held.values() for way in own.chosen_by))
    counts = {
        "samples": len(outputs["indices"]),
        **{mark: sum(own.validation[mark] for own in held.values()) for mark in ("skipped", "train_overlap")},
        "marks": list(dict.fromkeys(mark for own in held.values() for mark in own.validation.get("marks", ()))),
    }
    presenter = objective.create_presenter()
    verdict = [*_unlike_settings(folder), *explain_marks(counts)]
    for metric in (metric for metric in metrics if metric.name == watched):
        verdict += judge_score(metric, pooled, outputs, remedy="Add images.")
    return {
        "format_version": FORMAT_VERSION,
        "metric": watched,
        "mean": means,
        "std": {name: statistics.stdev(values) for name, values in columns.items()},
        "pooled": pooled,
        "folds": [{"fold": fold, **own.validation} for fold, own in held.items()],
        **counts,
        "chosen_by": chosen_by,
        "weights": _describe_weights(chosen_by),
        "verdict": verdict + presenter.verdict(outputs) or [NOTHING_STANDS_OUT],
        "findings": {**presenter.details(outputs), **presenter.for_plots(outputs), "classes": objective.names},
    }


def _describe_weights(chosen_by: Sequence[str]) -> str:
    if not chosen_by:
        return "Each fold's finished model, which its own images had no part in choosing."
    return f"Each fold's best/. Its own images chose it, through {' and '.join(chosen_by)}, so scores lean high."


def _print_scores(scores: Mapping[str, Any], metrics: Sequence[Metric]) -> None:
    def cell(values: Mapping[str, float], metric: Metric) -> str:
        return metric.spell(values[metric.name]) if metric.name in values else "none"

    columns = {f"fold {own['fold']}": own["scores"] for own in scores["folds"][:10]}
    columns |= {name: scores[name] for name in ("mean", "std", "pooled")}
    shown = [
        metric for metric in metrics if not metric.is_hidden and any(metric.name in own for own in columns.values())
    ]
    rows = [[metric.name, *(cell(values, metric) for values in columns.values())] for metric in shown]
    print_table(["score", *columns], rows)
    marks = format_marks(skipped=scores["skipped"], train_overlap=scores["train_overlap"], marks=scores["marks"])
    say = log.warning if scores["chosen_by"] else log.info
    say(f"Out of fold: samples {scores['samples']}{marks}. {scores['weights']}")
    log_intervals(scores["pooled"], metrics, scores["metric"])
    log_verdict(scores["verdict"])


def conclude(folder: FoldsFolder, asked: TrainSettings, *, functions: Mapping[str, Callable[..., Any]]) -> None:
    """Does nothing until every fold has finished. `functions` are the metrics that were given to `fit`."""
    with folder.changing():
        if unfinished := folder.unfinished():
            log.info(f"{folder.path / OUT_OF_FOLD} is written once these folds have finished too: {some(unfinished)}.")
            return
        objective = _common_objective(list(folder.runs().values()))
        held = {fold: HeldOut.read(run) for fold, run in folder.runs().items()}
        outputs, paths = _pool_outputs(held)
        outputs = objective.complete(outputs)
        presenter = objective.create_presenter()

        with folder.replacing(OUT_OF_FOLD) as file, row_writer(str(file)) as write:
            for row, path in enumerate(paths):
                place = {"path": path, "fold": int(outputs["fold"][row])}
                write(place | presenter.true_cells(outputs, row) | presenter.output_cells(outputs, row))

        added = own_metrics(functions, objective.metrics) if "logits" in outputs else []
        metrics = list({metric.name: metric for metric in (*objective.metrics, *added)}.values())
        scores = _scores(folder, held, outputs, objective=objective, metrics=metrics)
        with folder.replacing(FOLD_SCORES) as file:
            write_json(file, scores)
        _print_scores(scores, metrics)
        log.info(f"Wrote {folder.path / OUT_OF_FOLD} and {folder.path / FOLD_SCORES}.")
        send_pooled(asked, folder.path, scores["pooled"], scores["findings"])
        if asked.report:
            from lockstep.reporting.page import write_own_report

            write_own_report(folder.path)


def _fold_numbers(asked: TrainSettings, objects: Objects) -> list[int]:
    if asked.folds:
        return list(range(asked.folds))
    objects.require_all_in(vars(asked))
    kind = load_objective(asked.task_name).label_kind
    split, _ = open_training_split(asked, asked, objects=objects, kind=kind.insist() if asked.task else kind)
    numbers = np.unique(read_fold_column(split.samples)).tolist()
    if asked.fold is not None and asked.fold not in numbers:
        raise UsageError(
            f"--fold {asked.fold} is not in --fold-column, which has {some(numbers, 12)}. Give one of those."
        )
    return numbers


def _settings_for_fold(fold: int, given: Mapping[str, Any], folder: FoldsFolder) -> dict[str, Any]:
    run = folder.run(fold)
    own = {**given, "fold": fold, "output": str(run)}
    if given.get("upload_to"):
        own["upload_to"] = f"{given['upload_to'].rstrip('/').removesuffix('/' + run.name)}/{run.name}"
    return own | name_group(given, folder.path, run)


def _train_each(request: Request, folder: FoldsFolder, *, objects: Objects, runtime: Runtime) -> Outcome:
    ranks = runtime.ranks
    ranks.on_main(lambda: refuse_taken_folder(folder))
    given, recipe = ranks.on_main(lambda: _settle_settings(request, folder))
    request = dataclasses.replace(request, given={**given, **locations(request.given)}, recipe=recipe)
    asked = TrainSettings(**request.given)
    check_training(asked)
    with settle_reading(ranks.on_main(lambda: folder.has_checkpoints)):
        numbers = ranks.node_main_first(lambda: _fold_numbers(asked, objects))
    for fold in numbers if asked.fold is None else [asked.fold]:
        console.configure(speak=ranks.is_main)  # so that this fold's log.txt starts here
        log.info(f"Fold {fold}, one of {len(numbers)}")
        choices = ranks.on_main(lambda: folder.choices if folder.has_checkpoints else {})
        own = dataclasses.replace(
            request,
            given=choices | _settings_for_fold(fold, request.given, folder),
            on_begin=functools.partial(record_plan, request, folder, folds=numbers, fold=fold),
        )
        with settle_reading(bool(choices)):
            outcome = run_in(runtime.for_next_run(), own)
        if outcome.exit_code or not outcome.is_complete:
            return dataclasses.replace(outcome, folder=folder.path, is_complete=False)
    ranks.on_main(lambda: conclude(folder, asked, functions=objects.metrics))
    return Outcome(0, folder.path, is_complete=True)


def _settle_settings(request: Request, folder: FoldsFolder) -> tuple[Mapping[str, Any], BundledRecipe | None]:
    """What the other processes need of it."""
    settled = with_shared_settings(request, folder)
    return settled.given, settled.recipe


def run_folds(request: Request, objects: Objects) -> Outcome:
    launch = TrainSettings(**request.given)
    if launch.resume not in (None, "auto"):
        raise UsageError("Folds continue with --resume auto, and their folder as --output. Give those.")
    with join_processes() as runtime:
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

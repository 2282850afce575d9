"""Pools the folds' predictions for the images that each held out."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.console import log, print_table
from lockstep.engine.protocol import Metric, Outputs, format_marks
from lockstep.engine.scoring import compute_scores
from lockstep.errors import UsageError, some
from lockstep.files import write_json
from lockstep.folds_folder import FORMAT_VERSION, FoldsFolder, HeldOut
from lockstep.nets.folder import CONFIG, read_config
from lockstep.ownership import FOLD_SCORES, OUT_OF_FOLD
from lockstep.rows import row_writer
from lockstep.tasks.images.objective import Objective
from lockstep.tasks.opening import objective_of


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
    objective = objective_of(first["task"])(first["label_names"], first["label_names"], first.get("label_ids"))
    objective.restore(first, runs[0] / "last" / CONFIG)
    objective.forget_fit()
    objective.writes_every_output = True
    return objective


def _pooled(held: Mapping[int, HeldOut]) -> tuple[Outputs, list[str]]:
    """In the order of the source, with each row's "fold"."""
    parts = [own.outputs | {"fold": np.full(len(own.paths), fold)} for fold, own in held.items()]
    paths = [path for own in held.values() for path in own.paths]
    order = np.argsort(np.concatenate([part["indices"] for part in parts]), kind="stable")
    outputs = {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
    return outputs, [paths[place] for place in order]


def _scores(held: Mapping[int, HeldOut], outputs: Outputs, objective: Objective) -> dict[str, Any]:
    by_fold = {fold: own.validation["scores"] for fold, own in held.items()}
    names = dict.fromkeys(name for scores in by_fold.values() for name in scores)
    everywhere = [name for name in names if all(name in scores for scores in by_fold.values())]
    columns = {name: [scores[name] for scores in by_fold.values()] for name in everywhere}
    chosen_by = list(dict.fromkeys(flag for own in held.values() for flag in own.chosen_by))
    return {
        "format_version": FORMAT_VERSION,
        "mean": {name: statistics.fmean(values) for name, values in columns.items()},
        "std": {name: statistics.stdev(values) for name, values in columns.items()},
        "pooled": compute_scores([metric for metric in objective.metrics if metric.name in names], outputs),
        "folds": [{"fold": fold, **own.validation} for fold, own in held.items()],
        "samples": len(outputs["indices"]),
        **{mark: sum(own.validation[mark] for own in held.values()) for mark in ("skipped", "train_overlap")},
        "chosen_by": chosen_by,
        "weights": _said_of_weights(chosen_by),
        "findings": {**objective.details(outputs), **objective.for_plots(outputs), "classes": objective.names},
    }


def _said_of_weights(chosen_by: Sequence[str]) -> str:
    if not chosen_by:
        return "Each fold's last weights, which its own images had no part in choosing."
    return (
        f"Each fold's last weights. Its own images chose them, through {' and '.join(chosen_by)}, so scores lean high."
    )


def _print_scores(scores: Mapping[str, Any], metrics: Sequence[Metric]) -> None:
    percentages = {metric.name for metric in metrics if metric.unit == "%"}

    def cell(values: Mapping[str, float], name: str) -> str:
        return f"{values[name]:.{2 if name in percentages else 4}f}" if name in values else "none"

    columns = {f"fold {own['fold']}": own["scores"] for own in scores["folds"][:10]}
    columns |= {name: scores[name] for name in ("mean", "std", "pooled")}
    names = dict.fromkeys(name for values in columns.values() for name in values)
    print_table(["score", *columns], [[name, *(cell(values, name) for values in columns.values())] for name in names])
    marks = format_marks(skipped=scores["skipped"], train_overlap=scores["train_overlap"])
    say = log.warning if scores["chosen_by"] else log.info
    say(f"Out of fold: samples {scores['samples']}{marks}. {scores['weights']}")


def conclude(folder: FoldsFolder, *, with_report: bool) -> None:
    """Does nothing until every fold has finished."""
    with folder.changing():
        if unfinished := folder.unfinished():
            log.info(f"{folder.path / OUT_OF_FOLD} is written once these folds have finished too: {some(unfinished)}.")
            return
        objective = _common_objective(list(folder.runs().values()))
        held = {fold: HeldOut.read(run) for fold, run in folder.runs().items()}
        outputs, paths = _pooled(held)
        folder.spare(OUT_OF_FOLD)
        with row_writer(str(folder.path / OUT_OF_FOLD)) as write:
            for row, path in enumerate(paths):
                place = {"path": path, "fold": int(outputs["fold"][row])}
                write(place | objective.true_cells(outputs, row) | objective.output_cells(outputs, row))
        folder.note_written(OUT_OF_FOLD)
        scores = _scores(held, outputs, objective)
        folder.spare(FOLD_SCORES)
        write_json(folder.path / FOLD_SCORES, scores)
        folder.note_written(FOLD_SCORES)
        _print_scores(scores, objective.metrics)
        log.info(f"Wrote {folder.path / OUT_OF_FOLD} and {folder.path / FOLD_SCORES}.")
        if with_report:
            from lockstep.reporting.page import write_own_report  # matplotlib takes a second

            write_own_report(folder.path)

"""Pools the folds' predictions for the images that each held out."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.config.fields import flag
from lockstep.console import log, print_table
from lockstep.engine.protocol import GROUP, Metric, Outputs
from lockstep.engine.scoring import compute_scores
from lockstep.engine.uncertainty import add_intervals, group_numbers
from lockstep.engine.verdict import NOTHING_STANDS_OUT, judge_score, log_intervals, log_verdict
from lockstep.errors import UsageError, some
from lockstep.files import write_json
from lockstep.folds.planning import SHAPING
from lockstep.folds_folder import FORMAT_VERSION, FoldsFolder, HeldOut
from lockstep.marks import explain_marks, format_marks
from lockstep.nets.folder import read_config
from lockstep.ownership import FOLD_SCORES, OUT_OF_FOLD
from lockstep.reporting.runs import RunRecord
from lockstep.rows import row_writer
from lockstep.tasks.images.objective import Objective
from lockstep.tasks.images.own_code import own_metrics
from lockstep.tasks.opening import saved_objective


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
    return saved_objective(runs[0] / "last")


def _pooled(held: Mapping[int, HeldOut]) -> tuple[Outputs, list[str]]:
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
        "weights": _said_of_weights(chosen_by),
        "verdict": verdict + objective.verdict(outputs) or [NOTHING_STANDS_OUT],
        "findings": {**objective.details(outputs), **objective.for_plots(outputs), "classes": objective.names},
    }


def _said_of_weights(chosen_by: Sequence[str]) -> str:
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


def conclude(folder: FoldsFolder, *, with_report: bool, functions: Mapping[str, Callable[..., Any]]) -> None:
    """Does nothing until every fold has finished. `functions` are the metrics that were given to `fit`."""
    with folder.changing():
        if unfinished := folder.unfinished():
            log.info(f"{folder.path / OUT_OF_FOLD} is written once these folds have finished too: {some(unfinished)}.")
            return
        objective = _common_objective(list(folder.runs().values()))
        held = {fold: HeldOut.read(run) for fold, run in folder.runs().items()}
        outputs, paths = _pooled(held)
        outputs = objective.complete(outputs)

        with folder.replacing(OUT_OF_FOLD) as file, row_writer(str(file)) as write:
            for row, path in enumerate(paths):
                place = {"path": path, "fold": int(outputs["fold"][row])}
                write(place | objective.true_cells(outputs, row) | objective.output_cells(outputs, row))

        added = own_metrics(functions, objective.metrics) if "logits" in outputs else []
        metrics = list({metric.name: metric for metric in (*objective.metrics, *added)}.values())
        scores = _scores(folder, held, outputs, objective=objective, metrics=metrics)
        with folder.replacing(FOLD_SCORES) as file:
            write_json(file, scores)
        _print_scores(scores, metrics)
        log.info(f"Wrote {folder.path / OUT_OF_FOLD} and {folder.path / FOLD_SCORES}.")
        if with_report:
            from lockstep.reporting.page import write_own_report  # matplotlib takes a second

            write_own_report(folder.path)

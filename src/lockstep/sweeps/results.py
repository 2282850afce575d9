"""A sweep's table, report and best.yaml."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from optuna.trial import FrozenTrial, TrialState

from lockstep.config.recipe import recipe_text
from lockstep.console import log, print_table
from lockstep.delivery import write_output
from lockstep.engine.protocol import Metric, Outputs
from lockstep.engine.uncertainty import add_intervals, deal_blocks, take_rows, wins_beyond_noise
from lockstep.folds_folder import HeldOut
from lockstep.ownership import CONFIG, HELD_OUT, METRICS, REPORT
from lockstep.reporting.page import template, write_own_report
from lockstep.reporting.runs import RunRecord
from lockstep.rows import row_writer
from lockstep.sweeps.folder import SweepFolder
from lockstep.tasks.opening import saved_metrics

TABLE = "trials.csv"
BEST = "best.yaml"
_CROSS_FITTED = "It is cross-fitted: each image is scored by the trial that would have won without it."
_OPTIMISTIC = "The winner was chosen on these validation images, so its score is optimistic. Score it on other images."
_FOLDS = 5
_STATES = {TrialState.RUNNING: "unfinished", TrialState.FAIL: "failed"}
_MOST_CURVES = 6


def _record(run: Path) -> RunRecord | None:
    return RunRecord.read(run, run.name) if (run / METRICS).is_file() and (run / CONFIG).is_file() else None


def _row(trial: FrozenTrial, record: RunRecord | None, *, metric: str, names: list[str]) -> dict[str, Any]:
    return {
        "trial": trial.number,
        "state": _STATES.get(trial.state, trial.state.name.lower()),
        metric: record.best_score if record else None,
        "epochs_run": max((line["epoch"] for line in record.metrics), default=0) if record else 0,
        **{name: trial.params.get(name, record.settings.get(name) if record else None) for name in names},
        "note": trial.user_attrs.get("error") or (record.marks if record else ""),
    }


def _shown(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _write_best(folder: SweepFolder, run: Path, *, with_report: bool) -> None:
    settings = yaml.safe_load((run / CONFIG).read_text(encoding="utf-8"))
    del settings["format_version"]
    with folder.replacing(BEST) as file:
        write_output(file, recipe_text(settings | {"report": with_report}))
    if with_report:
        write_own_report(run)


def choose_trial(metric: Metric, outputs: Mapping[int, Outputs], has_defaults: bool) -> int:
    """The highest score. The defaults, which are trial 0, win unless that is higher beyond noise."""
    scores = {number: np.nan_to_num(metric.signed(metric.compute(own)), nan=-np.inf) for number, own in outputs.items()}
    highest = max(sorted(scores), key=scores.__getitem__)
    if not has_defaults or 0 not in outputs or highest == 0:
        return highest
    tries = math.sqrt(len(outputs) - 1)  # trials are much alike, as epochs are
    return highest if wins_beyond_noise(metric, outputs[highest], outputs[0], candidates=tries) else 0


def cross_fit(metric: Metric, outputs: Mapping[int, Outputs], has_defaults: bool) -> Outputs:
    """Each block of images gets the outputs of the trial that wins on the other blocks."""
    first = next(iter(outputs.values()))
    blocks = deal_blocks(first, _FOLDS)
    if not blocks.any():
        return outputs[choose_trial(metric, outputs, has_defaults)]
    parts = []
    for block in np.unique(blocks):
        others = {number: take_rows(own, blocks != block) for number, own in outputs.items()}
        parts.append(take_rows(outputs[choose_trial(metric, others, has_defaults)], blocks == block))
    return {name: np.concatenate([part[name] for part in parts]) for name in first}


@dataclass(frozen=True)
class _Winner:
    record: RunRecord
    scores: Mapping[str, float]  # the watched one, with its interval and baseline
    note: str

    @property
    def described(self) -> str:
        watched = self.record.watched
        return f"{watched.name} {watched.shown(self.scores[watched.name])}"


def _find_winner(folder: SweepFolder, finished: Mapping[int, RunRecord], has_defaults: bool) -> _Winner:
    """`finished` has the highest score first."""
    leader = next(iter(finished.values()))
    name = leader.watched.name
    runs = {number: folder.trial(number) for number in finished}
    metric = next((metric for metric in saved_metrics(folder.path / leader.name / "best") if metric.name == name), None)
    if metric is None or not all((run / HELD_OUT).is_file() for run in runs.values()):  # older trials kept no outputs
        return _Winner(leader, {name: leader.best_score or 0.0}, _OPTIMISTIC)

    outputs = {number: HeldOut.read(run).outputs for number, run in runs.items()}
    common = functools.reduce(np.intersect1d, (own["indices"] for own in outputs.values()))
    outputs = {number: take_rows(own, np.isin(own["indices"], common)) for number, own in outputs.items()}
    record = finished[choose_trial(metric, outputs, has_defaults)]
    pooled = cross_fit(metric, outputs, has_defaults)
    scores = add_intervals({name: float(metric.compute(pooled))}, [metric], pooled, baseline=None, watched=name)
    baseline = {key: value for key, value in record.served_scores.items() if key == f"{name}_baseline"}
    kept = "" if record is leader else f" {leader.name} scores higher, but within the noise, so the defaults win."
    own = f" By itself, {record.name} scores {record.watched.shown(record.best_score or 0.0)}."
    return _Winner(record, scores | baseline, _CROSS_FITTED + own + kept)


def write_results(
    folder: SweepFolder, trials: list[FrozenTrial], *, names: list[str], has_defaults: bool, with_report: bool
) -> bool:
    """Returns whether there is a winner. `names` are those of the searched settings."""
    records = {trial.number: _record(folder.trial(trial.number)) for trial in trials}
    metric = next((record.watched.name for record in records.values() if record), "score")
    rows = [_row(trial, records[trial.number], metric=metric, names=names) for trial in trials]
    if not rows:
        return False
    with folder.replacing(TABLE) as file, row_writer(str(file)) as write:
        for row in rows:
            write(row)
    cells = [[_shown(value) for value in row.values()] for row in rows]
    print_table(list(rows[0])[:-1], [line[:-1] for line in cells])

    finished = [trial for trial in trials if trial.state is TrialState.COMPLETE]
    finished.sort(key=lambda trial: -(trial.value or 0))
    ranked = {trial.number: record for trial in finished if (record := records[trial.number])}
    winner = _find_winner(folder, ranked, has_defaults) if ranked else None
    if with_report:
        leaders = list(ranked.values())[:_MOST_CURVES]
        page = template("sweep.html.jinja").render(
            title=folder.path.resolve().name, columns=list(rows[0]), rows=cells, leaders=leaders, winner=winner
        )
        with folder.replacing(REPORT) as file:
            write_output(file, page)
    if winner is None:
        return False
    record = winner.record
    _write_best(folder, folder.path / record.name, with_report=with_report)
    beside = "; ".join(filter(None, [record.watched.beside(winner.scores), record.marks]))
    log.info(f"Best: {winner.described}{beside and f' ({beside})'}, in {folder.path / record.name}. {winner.note}")
    log.info(f"--config {folder.path / BEST} repeats it.")
    return True

"""A sweep's table, report and best.yaml."""

from pathlib import Path
from typing import Any

import yaml
from optuna.trial import FrozenTrial, TrialState

from lockstep.config.recipe import recipe_text
from lockstep.console import log, print_table
from lockstep.delivery import write_output
from lockstep.ownership import CONFIG, METRICS, REPORT
from lockstep.reporting.page import template, write_own_report
from lockstep.reporting.runs import RunRecord
from lockstep.rows import row_writer
from lockstep.sweeps.folder import SweepFolder

TABLE = "trials.csv"
BEST = "best.yaml"
OPTIMISTIC = "The winner was chosen on these validation images, so its score is optimistic. Score it on other images."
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
    write_output(folder.path / BEST, recipe_text(settings | {"report": with_report}))
    if with_report:
        write_own_report(run)


def write_results(folder: SweepFolder, trials: list[FrozenTrial], *, names: list[str], with_report: bool) -> bool:
    """Returns whether there is a winner. `names` are those of the searched settings."""
    records = {trial.number: _record(folder.trial(trial.number)) for trial in trials}
    metric = next((record.watched.name for record in records.values() if record), "score")
    rows = [_row(trial, records[trial.number], metric=metric, names=names) for trial in trials]
    if not rows:
        return False
    with row_writer(str(folder.path / TABLE)) as write:
        for row in rows:
            write(row)
    cells = [[_shown(value) for value in row.values()] for row in rows]
    print_table(list(rows[0])[:-1], [line[:-1] for line in cells])

    finished = [trial for trial in trials if trial.state is TrialState.COMPLETE]
    ranked = [records[trial.number] for trial in sorted(finished, key=lambda trial: -(trial.value or 0))]
    leaders = [record for record in ranked if record][:_MOST_CURVES]
    if with_report:
        page = template("sweep.html.jinja").render(
            title=folder.path.resolve().name, columns=list(rows[0]), rows=cells, leaders=leaders, caution=OPTIMISTIC
        )
        write_output(folder.path / REPORT, page)
    if not leaders:
        return False
    winner = leaders[0]
    _write_best(folder, folder.path / winner.name, with_report=with_report)
    marks = f" ({winner.marks})" if winner.marks else ""
    log.info(f"Best: {metric} {winner.watched.shown(winner.best_score or 0)}{marks}, in {folder.path / winner.name}.")
    log.info(f"--config {folder.path / BEST} repeats it. {OPTIMISTIC}")
    return True

"""Runs a sweep's trials with Optuna, in a journal that several workers share, and names the winner."""

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import yaml
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from lockstep.config.checks import parse_duration
from lockstep.config.commands import SweepSettings
from lockstep.config.fields import flag
from lockstep.config.objects import NO_OBJECTS
from lockstep.config.recipe import format_recipe
from lockstep.config.settings import TrainSettings
from lockstep.data.samples import settle_reading
from lockstep.engine.hardware.runtime import Runtime, join_processes
from lockstep.engine.hardware.stopping import OUT_OF_TIME, stopping_time
from lockstep.engine.protocol import Metric, Outputs
from lockstep.engine.saving.tracking import name_group, send_pooled
from lockstep.engine.session import Outcome, Request, run_in
from lockstep.engine.uncertainty import add_intervals, deal_blocks, take_rows, wins_beyond_noise
from lockstep.formats.delivery import row_writer, write_output
from lockstep.formats.ownership import HELD_OUT, METRICS, REPORT, RUN_CONFIG
from lockstep.formats.runs_folder import HeldOut
from lockstep.reporting.page import template, write_own_report
from lockstep.reporting.runs import RunRecord
from lockstep.support import console
from lockstep.support.console import log, print_table
from lockstep.support.errors import DataError, LockstepError, RunError, UsageError, WriteError
from lockstep.support.files import writing
from lockstep.tasks.registry import create_task, load_saved_metrics
from lockstep.workflows.sweep_space import JOURNAL, Definition, SearchRange, SweepFolder, parse_ranges

_RANDOM_TRIALS = 5  # before the sampler learns from the scores
_UNPRUNED_TRIALS = 3  # which must have finished before any is compared with them

TABLE = "trials.csv"
BEST = "best.yaml"
_CROSS_FITTED = "It is cross-fitted: each image is scored by the trial that would have won without it."
_OPTIMISTIC = "The winner was chosen on these validation images, so its score is optimistic. Score it on other images."
_FOLDS = 5
_STATES = {TrialState.RUNNING: "unfinished", TrialState.FAIL: "failed"}
_MOST_CURVES = 6

DEFAULT_TRIALS = 20
_MOST_FAILURES_IN_A_ROW = 3


@dataclass(frozen=True)
class Claim:
    number: int
    values: dict[str, Any]  # of the searched settings


class _Journal(JournalFileBackend):
    """A full disk can cut its last line short. Optuna reads past that, but not once another line follows it."""

    def __init__(self, path: Path) -> None:
        # Optuna's own lock is a link, which a kill would leave behind.
        lock: Any = FileLock(path.with_name(".journal.lock"))
        super().__init__(str(path), lock)
        self._turn = lock
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with writing(self._path, "Make room, then run the same command again."), self._turn:
            content = self._path.read_bytes()
            if not content.endswith(b"\n"):
                os.truncate(self._path, content.rfind(b"\n") + 1)
            super().append_logs(logs)


class Study:
    """Scores are signed, so that more is better."""

    def __init__(self, folder: SweepFolder, name: str, *, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._folder = folder
        self._seed = seed
        self.turn = FileLock(folder.path / ".sweep.lock")
        self._storage = JournalStorage(_Journal(folder.path / JOURNAL))
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=name,
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
            load_if_exists=True,
        )
        self._held: dict[int, FileLock] = {}

    @property
    def trials(self) -> list[optuna.trial.FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _trial(self, number: int) -> optuna.Trial:
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        return optuna.Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number))

    def _lock(self, number: int) -> bool:
        lock = FileLock(self._folder.path / f".trial-{number}.lock", blocking=False)
        with contextlib.suppress(Timeout):
            lock.acquire()
            self._held[number] = lock
        return number in self._held

    def claim(self, ranges: Sequence[SearchRange], *, most: int | None, tries_defaults: bool) -> Claim | None:
        """A trial whose worker has gone, or else a new one. None if there are `most` already."""
        with self.turn:
            trials = self.trials
            unfinished = (trial.number for trial in trials if trial.state is TrialState.RUNNING)
            number = next(filter(self._lock, unfinished), None)
            if number is None:
                if most is not None and len(trials) >= most:
                    return None
                number = self._study.ask().number
                self._lock(number)
            # Seeded for each trial, so that a sweep that was killed draws as an unbroken one does.
            seed = (self._seed + number) % 2**32
            self._study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
            trial = self._trial(number)
            searched = () if tries_defaults and number == 0 else ranges
            return Claim(number, {each.name: each.draw(trial) for each in searched})

    def should_prune(self, number: int, scores: Mapping[int, float]) -> bool:
        """`scores` has the best so far at each epoch. A kill may have kept any of them from the study."""
        trial = self._trial(number)
        for epoch in sorted(scores.keys() - self.trials[number].intermediate_values.keys()):
            trial.report(scores[epoch], epoch)
        return trial.should_prune()

    def release(self, number: int) -> None:
        """A trial that has not ended is then free for any worker."""
        self._held.pop(number).release()

    def complete(self, number: int, score: float) -> None:
        self._study.tell(number, score)

    def prune(self, number: int) -> None:
        self._study.tell(number, state=TrialState.PRUNED)

    def fail(self, number: int, reason: str) -> None:
        self._trial(number).set_user_attr("error", reason)
        self._study.tell(number, state=TrialState.FAIL)


def _record(run: Path) -> RunRecord | None:
    return RunRecord.read(run, run.name) if (run / METRICS).is_file() and (run / RUN_CONFIG).is_file() else None


def _row(trial: FrozenTrial, record: RunRecord | None, *, metric: str, names: list[str]) -> dict[str, Any]:
    return {
        "trial": trial.number,
        "state": _STATES.get(trial.state, trial.state.name.lower()),
        metric: record.best_score if record else None,
        "epochs_run": max((line["epoch"] for line in record.metrics), default=0) if record else 0,
        **{name: trial.params.get(name, record.settings.get(name) if record else None) for name in names},
        "note": trial.user_attrs.get("error") or (record.marks if record else ""),
    }


def _format_value(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _write_best(folder: SweepFolder, run: Path, *, with_report: bool) -> None:
    settings = yaml.safe_load((run / RUN_CONFIG).read_text(encoding="utf-8"))
    del settings["format_version"]
    settings |= {"wandb_name": None, "wandb_group": None}  # they were the trial's
    with folder.replacing(BEST) as file:
        write_output(file, format_recipe(settings | {"report": with_report}))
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
    metric = next(
        (metric for metric in load_saved_metrics(folder.path / leader.name / "best") if metric.name == name), None
    )
    if metric is None or not all((run / HELD_OUT).is_file() for run in runs.values()):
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
    folder: SweepFolder, trials: list[FrozenTrial], *, names: list[str], has_defaults: bool, asked: TrainSettings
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
    cells = [[_format_value(value) for value in row.values()] for row in rows]
    print_table(list(rows[0])[:-1], [line[:-1] for line in cells])

    finished = [trial for trial in trials if trial.state is TrialState.COMPLETE]
    finished.sort(key=lambda trial: -(trial.value or 0))
    ranked = {trial.number: record for trial in finished if (record := records[trial.number])}
    winner = _find_winner(folder, ranked, has_defaults) if ranked else None
    if asked.report:
        leaders = list(ranked.values())[:_MOST_CURVES]
        page = template("sweep.html.jinja").render(
            title=folder.path.resolve().name, columns=list(rows[0]), rows=cells, leaders=leaders, winner=winner
        )
        with folder.replacing(REPORT) as file:
            write_output(file, page)
    if winner is None:
        return False
    record = winner.record
    _write_best(folder, folder.path / record.name, with_report=asked.report)
    send_pooled(asked, folder.path, winner.scores, {})
    beside = "; ".join(filter(None, [record.watched.beside(winner.scores), record.marks]))
    log.info(f"Best: {winner.described}{beside and f' ({beside})'}, in {folder.path / record.name}. {winner.note}")
    log.info(f"--config {folder.path / BEST} repeats it.")
    return True


def _read_signed_score(run: Path) -> float:
    """The served model's."""
    record = RunRecord.read(run, run.name)
    return record.watched.signed(record.best_score or 0.0)


def _highest_by_epoch(record: RunRecord) -> dict[int, float]:
    """Signed."""
    validations = [line for line in record.metrics if line["split"] == "val"]
    scores = [record.watched.signed(record.score_in(line)) for line in validations]
    return dict(zip((line["epoch"] for line in validations), itertools.accumulate(scores, max), strict=True))


@dataclass(kw_only=True)
class _Worker:
    sweep: SweepSettings
    definition: Definition
    folder: SweepFolder
    runtime: Runtime
    started: float
    failures_in_a_row: int = 0

    @functools.cached_property
    def asked(self) -> TrainSettings:
        return TrainSettings(**self.definition.settings)

    @functools.cached_property
    def ranges(self) -> list[SearchRange]:
        return parse_ranges(self.definition.search)

    @functools.cached_property
    def study(self) -> Study:
        with writing(self.folder.path, "Give another --output."):
            self.folder.path.mkdir(parents=True, exist_ok=True)
            return Study(self.folder, self.definition.study_name, seed=self.asked.seed)

    @property
    def is_out_of_time(self) -> bool:
        limit = self.sweep.max_time
        return limit is not None and time.monotonic() >= stopping_time(self.started, parse_duration(limit))

    def _claim(self) -> Claim | None:
        if self.is_out_of_time:
            return None
        most = self.sweep.trials or (None if self.sweep.max_time else DEFAULT_TRIALS)
        return self.study.claim(self.ranges, most=most, tries_defaults=self.definition.tries_defaults)

    def _is_behind(self, number: int) -> bool:
        run = self.folder.trial(number)
        return self.study.should_prune(number, _highest_by_epoch(RunRecord.read(run, run.name))) and self.sweep.prune

    def _prunes(self, number: int, record: dict[str, Any]) -> bool:
        return record["split"] == "val" and self._is_behind(number)

    def _was_to_be_pruned(self, number: int) -> bool:
        """Of a trial that a kill stopped between a validation and the study's answer."""
        run = self.folder.trial(number)
        if not (run / METRICS).is_file() or not (run / RUN_CONFIG).is_file():
            return False
        record = RunRecord.read(run, run.name)
        epochs = max(_highest_by_epoch(record), default=0)
        return epochs > 0 and self._is_behind(number) and epochs < int(record.settings["epochs"])

    def _train(self, claim: Claim) -> Outcome:
        console.configure(speak=self.runtime.ranks.is_main)  # so that this trial's log.txt starts here
        values = ", ".join(f"{name} {value}" for name, value in claim.values.items())
        log.info(f"Trial {claim.number}: {values or 'the defaults'}")
        ranks = self.runtime.ranks
        if ranks.on_main(lambda: self._was_to_be_pruned(claim.number)):
            return Outcome(0, self.folder.trial(claim.number), is_complete=False)
        choices = ranks.on_main(lambda: self.folder.choices if self.folder.has_begun else {})
        own = {"output": str(self.folder.trial(claim.number)), "resume": "auto", "max_time": self.sweep.max_time}
        own |= name_group(self.definition.settings, self.folder.path, self.folder.trial(claim.number))
        request = Request(
            given={**choices, **self.definition.settings, **claim.values, **own, "report": False},
            recipe=None,
            started=self.started,
            create_task=functools.partial(create_task, objects=NO_OBJECTS),
            on_begin=functools.partial(self.folder.record, self.definition),
            keeps_outputs=True,
            on_finish=lambda _: None,
            callbacks=[functools.partial(self._prunes, claim.number)],
        )
        with settle_reading(bool(choices)):
            return run_in(self.runtime.for_next_run(), request)

    def _end(self, number: int, outcome: Outcome) -> None:
        if outcome.exit_code == 0 and outcome.is_complete:
            self.study.complete(number, _read_signed_score(outcome.folder))
        elif outcome.exit_code == 0:
            log.info(f"Trial {number} is pruned: it is behind the median of the finished ones.")
            self.study.prune(number)
        self.study.release(number)

    def _fail(self, claim: Claim, error: LockstepError) -> None:
        """A trial may diverge, or draw values that do not go together. Raises what is likely to hit every trial."""
        ranks = self.runtime.ranks
        is_about_a_draw = any(flag(name) in str(error) for name in claim.values)
        if isinstance(error, DataError | WriteError):  # the trial continues once that is mended
            raise error
        if isinstance(error, UsageError) and not (self.folder.has_begun or is_about_a_draw):
            raise error
        if ranks.is_main:
            self.study.fail(claim.number, str(error))
            self.study.release(claim.number)
        if ranks.count > 1:  # one failure ends a process group
            raise error
        log.warning(f"Trial {claim.number} failed: {error}")
        self.failures_in_a_row += 1
        if self.failures_in_a_row == _MOST_FAILURES_IN_A_ROW:
            self._write_results()
            kind = UsageError if isinstance(error, UsageError) else RunError
            raise kind(
                f"The sweep stops, since {_MOST_FAILURES_IN_A_ROW} trials failed in a row. Run it again to go on, or "
                f"narrow its ranges in another --output. The last one said: {error}"
            )

    def _run_trials(self) -> int:
        ranks = self.runtime.ranks
        while claim := ranks.on_main(self._claim):
            try:
                outcome = self._train(claim)
            except LockstepError as error:
                self._fail(claim, error)
                continue
            self.failures_in_a_row = 0
            ranks.on_main(functools.partial(self._end, claim.number, outcome))
            if outcome.exit_code:
                return outcome.exit_code
        return 0

    def _write_results(self) -> bool:
        names = [each.name for each in self.ranges]
        with self.study.turn, self.folder.changing():
            has_defaults = self.definition.tries_defaults
            trials = self.study.trials
            return write_results(self.folder, trials, names=names, has_defaults=has_defaults, asked=self.asked)

    def _conclude(self, exit_code: int) -> int:
        has_winner = self._write_results()
        trials = self.study.trials
        ended = sum(trial.state.is_finished() for trial in trials)
        if exit_code == OUT_OF_TIME or self.is_out_of_time:
            is_done = ended >= self.sweep.trials if self.sweep.trials else has_winner
            return 0 if is_done else OUT_OF_TIME
        if not has_winner and ended == len(trials):
            raise RunError(f"Every trial failed, as {self.folder.path}/trials.csv says. Narrow the ranges.")
        return exit_code

    def run(self) -> int:
        exit_code = self._run_trials()
        if exit_code not in (0, OUT_OF_TIME):  # a signal leaves no time for plots
            return exit_code
        return self.runtime.ranks.on_main(lambda: self._conclude(exit_code))


def run_sweep(sweep: SweepSettings, definition: Definition, folder: SweepFolder, *, started: float) -> int:
    with join_processes() as runtime:
        return _Worker(sweep=sweep, definition=definition, folder=folder, runtime=runtime, started=started).run()

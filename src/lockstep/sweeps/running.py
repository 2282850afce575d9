"""Runs a sweep's trials one after another, in one job. The main process talks to the study."""

import functools
import itertools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep import console
from lockstep.config.commands import SweepSettings
from lockstep.config.fields import flag
from lockstep.config.literals import parse_duration
from lockstep.config.objects import NO_OBJECTS
from lockstep.config.settings import TrainSettings
from lockstep.console import log
from lockstep.data.reading import settled_reading
from lockstep.engine.hardware.runtime import Runtime, joined
from lockstep.engine.hardware.stopping import OUT_OF_TIME, stopping_time
from lockstep.engine.session import Outcome, Request, run_in
from lockstep.errors import DataError, LockstepError, RunError, UsageError, WriteError
from lockstep.files import writing
from lockstep.ownership import CONFIG, METRICS
from lockstep.reporting.runs import RunRecord
from lockstep.sweeps.folder import Definition, SweepFolder
from lockstep.sweeps.ranges import SearchRange, parse_ranges
from lockstep.sweeps.results import write_results
from lockstep.sweeps.study import Claim, Study
from lockstep.tasks.opening import create_task

DEFAULT_TRIALS = 20
_MOST_FAILURES_IN_A_ROW = 3


def _signed_score(run: Path) -> float:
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
        if not (run / METRICS).is_file() or not (run / CONFIG).is_file():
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
        with settled_reading(bool(choices)):
            return run_in(self.runtime.for_next_run(), request)

    def _end(self, number: int, outcome: Outcome) -> None:
        if outcome.exit_code == 0 and outcome.is_complete:
            self.study.complete(number, _signed_score(outcome.folder))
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
            return write_results(
                self.folder, trials, names=names, has_defaults=has_defaults, with_report=self.asked.report
            )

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
    with joined() as runtime:
        return _Worker(sweep=sweep, definition=definition, folder=folder, runtime=runtime, started=started).run()

"""What a run has done so far, and all that leaves the loop: records, model folders, checkpoints and callbacks."""

import contextlib
import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep.config.objects import Callback
from lockstep.config.settings import Resolved
from lockstep.engine.hardware.ranks import Ranks
from lockstep.engine.protocol import Batch, Fault, Metric, Outputs, Scored, Task, TrainData, Validation
from lockstep.engine.saving.mirror import open_mirror
from lockstep.engine.saving.run_folder import RunFolder
from lockstep.engine.saving.tracking import Trackers
from lockstep.engine.schedule import Plan
from lockstep.engine.scoring import require_few_unreadable_in_training
from lockstep.engine.uncertainty import NOTHING_STANDS_OUT, judge_run
from lockstep.formats.checkpoints import Provenance
from lockstep.formats.ownership import LOG, METRICS
from lockstep.formats.runs_folder import HeldOut
from lockstep.support import console
from lockstep.support.console import log
from lockstep.support.errors import RunError
from lockstep.support.tensors import State

_DATA_WAIT_WARNING = 0.2
_LEAST_SECONDS_FOR_WARNING = 10.0

Record = dict[str, Any]  # a line of metrics.jsonl


@dataclass
class RunState:
    step: int = 0  # finished updates
    validation_due: bool = False
    best: Validation | None = None  # the highest score, whose weights are in best/ until the run has finished
    last: Validation | None = None  # of last/
    stale_validations: int = 0  # since the last that made progress
    lowest_loss: float | None = None  # of any validation
    sums: dict[str, float] = field(default_factory=dict)  # over the updates since the last train record
    summed_steps: int = 0
    overflows: int = 0  # fp16 updates that were skipped
    unreadable: dict[str, list[str]] = field(default_factory=lambda: {"train": [], "val": []})
    seconds: dict[str, float] = field(default_factory=dict)  # by activity, over all launches
    plateau_scores: list[float] = field(default_factory=list)  # those that --sched plateau has seen
    inheritance: list[Any] = field(default_factory=list)  # as the task gave it

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RunState":
        validations = {name: Validation(**stored[name]) for name in ("best", "last") if stored[name]}
        return cls(**{**stored, **validations})

    @property
    def current(self) -> Validation | None:
        """The validation of the weights as they are now, if they have had one."""
        return self.last if self.last and self.last.step == self.step else None

    def spend(self, activity: str, seconds: float) -> None:
        self.seconds[activity] = self.seconds.get(activity, 0.0) + seconds


class NonFinite(Exception):
    """Says what stopped being finite, and at which step."""


@dataclass
class _Stretch:
    """Some updates, and the time that they took."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0  # the part of `seconds` that was spent waiting for data

    @property
    def data_wait(self) -> float:
        return min(self.waited / max(self.seconds, 1e-9), 1)


@dataclass(frozen=True)
class Reading:
    """Of the updates since the last reading."""

    means: dict[str, float]
    images_per_s: float
    data_wait: float


def _mean(numbers: Sequence[float]) -> float:
    return math.fsum(numbers) / len(numbers) if all(map(math.isfinite, numbers)) else math.nan


class Meter:
    def __init__(self, state: RunState, ranks: Ranks, plan: Plan, *, data: TrainData, max_unreadable: float) -> None:
        self._data = data
        self._max_unreadable = max_unreadable
        self._state = state
        self._ranks = ranks
        self._plan = plan
        self._pending: list[dict[str, torch.Tensor]] = []  # one an update, still on the device
        self._faults: list[Fault] = []
        self._clock_started: float | None = None  # None between updates, as during a validation
        self._since_reading = _Stretch()
        self._since_first_reading: _Stretch | None = None
        self._has_warned = False

    def watching(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            started = time.monotonic()
            batch = next(batches)
            self._since_reading.waited += time.monotonic() - started
            self._faults += batch["faults"]
            yield batch

    def start_clock(self) -> None:
        self._clock_started = self._clock_started or time.monotonic()

    def _stop_clock(self) -> None:
        if self._clock_started:
            self._since_reading.seconds += time.monotonic() - self._clock_started
        self._clock_started = None

    def add(self, values: dict[str, torch.Tensor]) -> None:
        self._pending.append(values)
        self._since_reading.steps += 1

    def _take_pending(self) -> list[dict[str, float]]:
        """Waits for the device, once."""
        pending = self._pending
        self._pending = []
        if not pending:
            return []
        numbers = iter(torch.stack([value for values in pending for value in values.values()]).tolist())
        return [{name: next(numbers) for name in values} for values in pending]

    def collect(self) -> None:
        """Moves the finished updates into the state, one at a time, so that when it is called changes no sum."""
        state = self._state
        everyone = self._ranks.gather((self._take_pending(), self._faults))
        self._faults = []
        self._stop_clock()
        updates = list(zip(*(own_updates for own_updates, _ in everyone), strict=True))
        for step, by_process in enumerate(updates, start=state.step - len(updates) + 1):
            values = {name: _mean([own[name] for own in by_process]) for name in by_process[0]}
            if not math.isfinite(values["loss"]):
                raise NonFinite(f"The loss is not finite at step {step}")
            state.overflows += round(values.pop("overflow", 0))
            state.sums = {name: state.sums.get(name, 0.0) + value for name, value in values.items()}
            state.summed_steps += 1
        self.name_unreadable("train", [fault for _, faults in everyone for fault in faults])

    def name_unreadable(self, split: str, faults: list[Fault]) -> None:
        """Each file once a run."""
        if not faults:
            return
        known = self._state.unreadable[split]
        fate = "Another image takes its place" if split == "train" else "It is not scored"
        reasons = dict(faults)
        for name in sorted(reasons.keys() - set(known)):
            known.append(name)
            log.warning(f"Cannot read {name}: {reasons[name].rstrip('.')}. {fate}.")
        if split == "train":
            require_few_unreadable_in_training(self._data, known, self._max_unreadable)

    def take_reading(self) -> Reading:
        self.collect()
        state = self._state
        stretch = self._since_reading
        seconds = max(stretch.seconds, 1e-9)
        reading = Reading(
            means={name: total / state.summed_steps for name, total in state.sums.items()},
            images_per_s=stretch.steps * self._plan.batch_size / seconds,
            data_wait=stretch.data_wait,
        )
        self._warn_of_waiting(stretch)
        state.spend("data wait", stretch.waited)
        state.spend("updates", seconds - stretch.waited)
        state.sums = {}
        state.summed_steps = 0
        self._since_reading = _Stretch()
        return reading

    def _warn_of_waiting(self, latest: _Stretch) -> None:
        if self._since_first_reading is None:  # the first one includes starting the workers
            self._since_first_reading = _Stretch()
            return
        total = self._since_first_reading
        total.seconds += latest.seconds
        total.waited += latest.waited
        if not self._has_warned and total.data_wait > _DATA_WAIT_WARNING and total.seconds > _LEAST_SECONDS_FOR_WARNING:
            self._has_warned = True
            log.warning(
                f"Training waits for data {total.data_wait:.0%} of the time (data_wait). Raise --workers if cores are "
                "free, move the data to a local disk, or start with --cache raw or jpeg and a smaller --cache-size."
            )


def describe_metrics(task: Task, watched: Metric) -> dict[str, Any]:
    """For run.json, from which the report is made without the task's code."""
    fields = ("name", "title", "unit", "higher_is_better", "has_curve")
    described = [{name: getattr(metric, name) for name in fields} for metric in task.metrics]
    described[list(task.metrics).index(watched)]["has_curve"] = True
    described = [
        own for own, metric in zip(described, task.metrics, strict=True) if metric is watched or not metric.is_hidden
    ]
    return {"metric": watched.name, "metrics": described}


def _is_true(answer: object) -> bool:
    """Python's, NumPy's or torch's True, and no other true value: `lambda record: file.write(...)` returns a count."""
    if isinstance(answer, np.generic | np.ndarray | torch.Tensor) and answer.ndim == 0:
        answer = answer.item()
    return answer is True


class Recorder:
    """Every process makes the same calls, and the main one acts on them."""

    def __init__(
        self,
        task: Task,
        settings: Resolved,
        *,
        metric: Metric,
        folder: RunFolder,
        provenance: Provenance,
        ranks: Ranks,
        callbacks: Sequence[Callback],
        keeps_outputs: bool,
    ) -> None:
        self.metric = metric  # the one that is watched
        self.folder = folder
        self.is_asked_to_stop = False  # by a callback
        self.exit_code = 1  # what the trackers are told if training raises
        self._task = task
        self._keeps_outputs = keeps_outputs
        self._settings = settings
        self._provenance = provenance
        self._ranks = ranks
        self._callbacks = callbacks
        self._main_has_callbacks = ranks.broadcast(bool(callbacks))
        self._callback_error: BaseException | None = None
        self._trackers = Trackers()

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Copies the log to the run folder."""
        with console.copy_log_to(self.folder.path / LOG) if self._ranks.is_main else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def _uploading(self, step: int) -> Iterator[None]:
        mirror = open_mirror(self._settings, self.folder) if self._ranks.is_main else None
        if mirror is None:
            yield
            return
        with mirror.running(self._count_kept(is_complete=False), self._settings.keep_policy, first_step=step):
            yield
        if mirror.error:
            failure = f"The upload to {mirror.url} failed: {mirror.error}. The run is whole in {self.folder.path}"
            if self.exit_code == 0:
                raise RunError(f"{failure}; the same command with --resume auto uploads it.")
            log.warning(f"{failure}.")

    def _start_trackers(self, step: int) -> None:
        with self.folder.claiming_new_events():
            self._trackers.start(self._settings, self.folder.path, run_id=self._provenance.run_id, step=step)

    @contextlib.contextmanager
    def sending(self, step: int) -> Iterator[None]:
        """Runs the trackers and the upload. Set `exit_code` before the block ends."""
        with self._uploading(step):
            try:
                if self._ranks.is_main:
                    self._start_trackers(step)
                yield
            finally:
                self._trackers.close(self.exit_code)

    def record(self, record: Record) -> None:
        if self._ranks.is_main:
            self.folder.record(record)
            self._trackers.record(record)

    def _run_callbacks(self, record: Record) -> bool:
        self.folder.check(wait=record["split"] == "val")  # so that a callback finds best/ and last/ as just scored
        if self._callback_error:
            return True
        try:
            answers = [callback(dict(record)) for callback in self._callbacks]
        except BaseException as error:  # it stops the run as True does, so that the work is saved first
            self._callback_error = error
            return True
        return any(map(_is_true, answers))

    def call_back(self, record: Record) -> None:
        if self._main_has_callbacks:
            self.is_asked_to_stop |= self._ranks.on_main(lambda: self._run_callbacks(record))

    def raise_callback_error(self) -> None:
        if self._callback_error:
            self.folder.check(wait=True)
            raise self._callback_error

    def show_pictures(self, validation: Validation, outputs: Outputs) -> None:
        if self._trackers and self._settings.log_images:
            self._trackers.pictures(self._task.pictures(outputs, validation.epoch - 1), validation.step)

    def show_histograms(self, network: nn.Module, step: int) -> None:
        if self._trackers:
            self._trackers.histograms(network, step)

    def save_models(self, names: Sequence[str], weights: State, validation: Validation) -> None:
        self.folder.check(wait=True)  # one copy of the weights in the queue at most
        if self._ranks.is_main:
            for name in names:
                self.folder.save_model(name, functools.partial(self._task.save, state=weights, validation=validation))

    def _count_kept(self, is_complete: bool) -> int:
        if self._settings.keep_checkpoints is not None:
            return self._settings.keep_checkpoints
        return 1 if is_complete and self._settings.keep_policy == "latest" else 2

    def save_checkpoint(self, write: Callable[[Path], None], state: RunState, *, is_complete: bool) -> None:
        if not self._ranks.is_main:
            return
        # Signed, so that pruning keeps the largest whatever the metric.
        score = self.metric.signed(state.current.scores[self.metric.name]) if state.current else None
        self.folder.save_checkpoint(
            write,
            self._provenance.to_json() | {"progress": dataclasses.asdict(state)},
            score=score,
            keep=self._count_kept(is_complete),
            policy=self._settings.keep_policy,
        )

    def save_held_out(self, served: Validation, scored: Scored, chosen_by: list[str]) -> None:
        """For a fold, or a sweep's trial."""
        if self._ranks.is_main and self._keeps_outputs:
            outputs, paths = self._task.held_out(scored.outputs)
            self.folder.save_held_out(HeldOut(outputs, paths, dataclasses.asdict(served), chosen_by).to_bytes())

    def _verdict(self, served: Validation, outputs: Outputs, state: RunState) -> list[str]:
        records = map(json.loads, (self.folder.path / METRICS).read_text().splitlines())
        trained = [record for record in records if record["split"] == "train" and record["step"] <= served.step]
        lines = judge_run(
            served,
            outputs,
            finished=state.current,
            trained=trained[-1] if trained else {},
            metrics=self._task.metrics,
            watched=self.metric,
        )
        return lines + self._task.verdict(outputs) or [NOTHING_STANDS_OUT]

    def save_findings(self, served: Validation, scored: Scored, *, state: RunState, is_complete: bool) -> list[str]:
        """What the report shows of the served weights. Returns the verdict."""
        if not self._ranks.is_main:
            return []
        findings = self._task.findings(scored.outputs)
        verdict = self._verdict(served, scored.outputs, state)
        facts = {
            "metric": self.metric.name,
            "best": dataclasses.asdict(served),
            "verdict": verdict,
            "is_complete": is_complete,
            "seconds": state.seconds,
            "hardware": self._provenance.hardware,
            "samples": scored.samples,
            "skipped": scored.skipped,
        }
        self.folder.save_findings(facts | findings)
        # The mistakes hold pixels and paths.
        sent = {name: value for name, value in findings.items() if name != "mistakes" or self._settings.log_images}
        artifact = self.folder.path / "best" if self._settings.wandb_artifact else None
        self._trackers.results(served, sent, artifact, state.step)
        return verdict

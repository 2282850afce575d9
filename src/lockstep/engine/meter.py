"""Adds up the training metrics, touching the device only when a record is due."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lockstep.console import log
from lockstep.engine.hardware.ranks import Ranks
from lockstep.engine.plan import Plan
from lockstep.engine.protocol import Batch, Fault, TrainData
from lockstep.engine.state import RunState
from lockstep.engine.unreadable import require_few_unreadable_in_training

_DATA_WAIT_WARNING = 0.2
_LEAST_SECONDS_FOR_WARNING = 10.0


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

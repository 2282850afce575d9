"""Adds up the training metrics, touching the device only when a record is due."""

import math
import time
from collections.abc import Iterator

import torch

from lockstep.console import log
from lockstep.engine.hardware.ranks import Ranks
from lockstep.engine.protocol import Batch
from lockstep.engine.scoring import Fault
from lockstep.engine.state import RunState
from lockstep.errors import UsageError

_MOST_BAD_FILES, _MOST_BAD_SHARE = 20, 0.01
_DATA_WAIT_WARNING, _LEAST_SECONDS_FOR_WARNING = 0.2, 10.0


class NonFinite(Exception):
    """Says what stopped being finite, and at which step."""


class Meter:
    def __init__(self, state: RunState, ranks: Ranks, samples: int, batch_size: int) -> None:
        self._state, self._ranks, self._samples, self._batch_size = state, ranks, samples, batch_size
        self._pending: list[dict[str, torch.Tensor]] = []
        self._faults: list[Fault] = []
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0  # since the last record
        self._launch_seconds, self._launch_waited, self._records, self._warned = 0.0, 0.0, 0, False
        self._resumed_at: float | None = None

    def watching(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            started = time.monotonic()
            batch = next(batches)
            self._waited += time.monotonic() - started
            self._faults += batch["faults"]
            yield batch

    def start_clock(self) -> None:
        self._resumed_at = self._resumed_at or time.monotonic()

    def add(self, values: dict[str, torch.Tensor]) -> None:
        self._pending.append(values)
        self._steps += 1

    def collect(self) -> None:
        """Moves the finished updates into the state, one at a time, so that when it is called changes no sum."""
        state, names = self._state, list(self._pending[0]) if self._pending else []
        own = torch.stack([value for values in self._pending for value in values.values()]).tolist() if names else []
        everyone = self._ranks.gather((own, self._faults))
        if self._resumed_at:  # after `tolist`, which waited for the device
            self._seconds += time.monotonic() - self._resumed_at
        count, self._pending, self._faults, self._resumed_at = len(self._pending), [], [], None
        for row in range(count):
            values = {
                name: math.fsum(numbers) / len(numbers) if all(map(math.isfinite, numbers)) else math.nan
                for column, name in enumerate(names)
                for numbers in [[theirs[row * len(names) + column] for theirs, _ in everyone]]
            }
            if not math.isfinite(values["loss"]):
                raise NonFinite(f"The loss is not finite at step {state.step - count + row + 1}")
            state.overflows += round(values.pop("overflow", 0))
            state.sums = {name: state.sums.get(name, 0.0) + value for name, value in values.items()}
            state.summed_steps += 1
        self.name_unreadable("train", [fault for _, faults in everyone for fault in faults])

    def name_unreadable(self, split: str, faults: list[Fault]) -> None:
        if not faults:
            return
        known = self._state.unreadable[split]
        seen, fate = set(known), "Another image takes its place" if split == "train" else "It is not scored"
        for name, reason in sorted(dict(faults).items()):
            if name not in seen:
                known.append(name)
                log.warning(f"Cannot read {name}: {reason.rstrip('.')}. {fate}.")
        if split == "train" and len(known) > max(_MOST_BAD_FILES, _MOST_BAD_SHARE * self._samples):
            raise UsageError(
                f"{len(known)} training files are unreadable, which is over {_MOST_BAD_FILES} and over "
                f"{_MOST_BAD_SHARE:.0%} of the set. `lockstep check --data SOURCE` lists them: mend or remove them."
            )

    def take_record(self) -> tuple[dict[str, float], dict[str, float]]:
        """The means and the timings since the last record."""
        self.collect()
        state, seconds = self._state, max(self._seconds, 1e-9)
        means = {name: total / state.summed_steps for name, total in state.sums.items()}
        timings = {
            "images_per_s": self._steps * self._batch_size / seconds,
            "data_wait": min(self._waited / seconds, 1),
        }
        self._warn_of_waiting()
        state.spend("data wait", self._waited)
        state.spend("updates", seconds - self._waited)
        state.sums, state.summed_steps = {}, 0
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0
        return means, timings

    def _warn_of_waiting(self) -> None:
        self._records += 1
        if self._records == 1 or self._warned:  # the first includes starting the workers
            return
        self._launch_seconds += self._seconds
        self._launch_waited += self._waited
        share = self._launch_waited / max(self._launch_seconds, 1e-9)
        if share > _DATA_WAIT_WARNING and self._launch_seconds > _LEAST_SECONDS_FOR_WARNING:
            self._warned = True
            log.warning(
                f"Training waits for data {share:.0%} of the time (data_wait). Raise --workers if cores are free, "
                "move the data to a local disk, or start with --cache raw or jpeg and a smaller --cache-size."
            )

"""Turns epochs and a batch size into updates, once, and says which positions each process takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lockstep.config.resolved import Resolved


@dataclass(frozen=True)
class Plan:
    samples: int
    batch_size: int
    epochs: int
    passes: int = 1  # accumulation steps
    processes: int = 1
    repeats: float = 1.0  # the rounds through the data that make an epoch
    added_epochs: int = 0  # those of `epochs` that the schedule puts on top of --epochs

    @classmethod
    def of(cls, settings: Resolved, samples: int, processes: int) -> "Plan":
        return cls(
            samples,
            settings.batch_size,
            settings.epochs,
            passes=settings.grad_accum_steps,
            processes=processes,
            repeats=settings.epoch_repeats or 1.0,
        )

    @property
    def steps_per_round(self) -> int:
        return self.samples // self.batch_size

    @property
    def steps_per_epoch(self) -> int:
        return max(int(self.steps_per_round * self.repeats), 1)

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * self.epochs

    @property
    def pass_size(self) -> int:
        return self.batch_size // (self.passes * self.processes)

    def epoch_of(self, step: int) -> int:
        """Counting from 1, the epoch that holds the `step`th update."""
        return math.ceil(step / self.steps_per_epoch)

    def ends_epoch(self, step: int, every: int = 1) -> bool:
        return step % (self.steps_per_epoch * every) == 0 or step == self.total_steps

    def requests(self, done_steps: int, rank: int) -> Iterator[tuple[int, np.ndarray]]:
        """The (epoch, positions) of this process's every pass from here to the end of the run.

        To a task, each round through the data is an epoch, with an order and draws of its own.
        """
        for step in range(done_steps, self.total_steps):
            epoch, in_epoch = divmod(step, self.steps_per_round)
            for number in range(self.passes):
                start = in_epoch * self.batch_size + (number * self.processes + rank) * self.pass_size
                yield epoch, np.arange(start, start + self.pass_size)

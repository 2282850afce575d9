"""Turns epochs and a batch size into updates, once, and says which positions each process takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lockstep.config.settings import TrainSettings, chosen
from lockstep.errors import UsageError
from lockstep.tasks.protocol import Needs


@dataclass(frozen=True)
class Plan:
    samples: int
    batch_size: int
    epochs: int
    passes: int = 1  # accumulation steps
    processes: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return self.samples // self.batch_size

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
        """The (epoch, positions) of this process's every pass from here to the end of the run."""
        for step in range(done_steps, self.total_steps):
            epoch, in_epoch = divmod(step, self.steps_per_epoch)
            for number in range(self.passes):
                start = in_epoch * self.batch_size + (number * self.processes + rank) * self.pass_size
                yield epoch, np.arange(start, start + self.pass_size)


def _default_batch(needs: Needs, samples: int, unit: int, gpus: int) -> int:
    # More GPUs get more samples while an epoch still has a hundred updates.
    wanted = max(needs.batch_size, min(needs.batch_size * gpus, samples // 100))
    return min(math.ceil(wanted / unit), samples // unit) * unit


def make_plan(s: TrainSettings, needs: Needs, samples: int, processes: int, on_gpu: bool, least_share: int) -> Plan:
    """Also sets the batch size, if it was left open. `least_share` is the smallest pass that the network takes."""
    splits = processes * s.grad_accum_steps
    unit = splits * needs.pass_multiple
    shape = f"{processes} process{'es' * (processes > 1)} x --grad-accum-steps {s.grad_accum_steps}"
    shape += f" x mixing groups of {needs.pass_multiple}" if needs.pass_multiple > 1 else ""
    if s.batch_size is None:
        s.batch_size = _default_batch(needs, samples, unit, processes if on_gpu else 1)
        if not s.batch_size:
            raise UsageError(f"{samples} training samples are too few for {shape}. Use fewer, or more data.")
    if s.batch_size > samples:
        raise UsageError(
            f"--batch-size {s.batch_size} is more than the {samples} training samples. Lower or remove it."
        )
    if s.batch_size % unit:
        raise UsageError(
            f"--batch-size {s.batch_size} cannot be split over {shape}. It is the total of an update: use a multiple "
            f"of {unit}, such as {max(round(s.batch_size / unit), 1) * unit}, or change the split."
        )
    plan = Plan(samples, s.batch_size, chosen(s.epochs), s.grad_accum_steps, processes)
    if plan.pass_size < least_share or plan.pass_size * processes < needs.least_pass:
        raise UsageError(
            f"--batch-size {s.batch_size} over {shape} leaves one sample a pass, and BatchNorm or the loss needs two. "
            "Raise --batch-size or lower --grad-accum-steps."
        )
    return plan

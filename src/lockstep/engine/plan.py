"""Turns epochs and a batch size into updates, once, and says which positions each process takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lockstep.config.settings import TrainSettings, chosen
from lockstep.engine.protocol import Needs
from lockstep.errors import UsageError

_LEAST_UPDATES_AN_EPOCH = 100  # a default batch grows only while an epoch keeps this many
_MOST_FOR_ONE_GPU = 512  # a larger batch is no faster, and learns less from an epoch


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


@dataclass(frozen=True)
class Limits:
    """What the job's hardware and the network allow a pass."""

    processes: int = 1
    on_gpu: bool = False
    least_share: int = 1  # the fewest samples that the network takes on one process
    most_share: int | None = None  # the most that fit one process's memory, where that was worked out


def _batch_for_gpus(needs: Needs, samples: int, limits: Limits, passes: int | None) -> int:
    """`passes` is None where they will be chosen to fit the batch."""
    gpus = limits.processes
    most_for_data = samples // _LEAST_UPDATES_AN_EPOCH
    batch_size = max(needs.batch_size, min(needs.batch_size * gpus, most_for_data))
    if (fitting := limits.most_share) is None:
        return batch_size
    # Growing stops at half of a card, which leaves room for CUDA graphs beside validation.
    while 2 * batch_size <= min(most_for_data, gpus * min(fitting // 2, _MOST_FOR_ONE_GPU)):
        batch_size *= 2
    if passes is None:
        return batch_size
    while batch_size > gpus * passes * fitting:
        batch_size //= 2
    return max(batch_size, gpus * passes * limits.least_share, passes * needs.least_pass)


def _fewest_passes(batch_size: int, needs: Needs, limits: Limits) -> int:
    """If no split fits, the finest that there is."""
    if limits.most_share is None:
        raise UsageError("--grad-accum-steps auto cannot tell how much memory this network needs. Give a number.")
    least_share = max(limits.least_share, math.ceil(needs.least_pass / limits.processes))
    own_samples = batch_size // limits.processes
    shares = [
        share
        for share in range(least_share, own_samples + 1)
        if own_samples % share == 0 and share % needs.pass_multiple == 0
    ]
    if not shares:
        return 1
    fitting = [share for share in shares if share <= limits.most_share]
    return own_samples // max(fitting, default=shares[0])


def make_plan(s: TrainSettings, needs: Needs, samples: int, limits: Limits) -> Plan:
    """Also sets the batch size and the accumulation steps, if they were left open."""
    processes = limits.processes
    given_passes = None if s.grad_accum_steps == "auto" else int(s.grad_accum_steps)
    unit = processes * (given_passes or 1) * needs.pass_multiple
    shape = f"{processes} process{'es' * (processes > 1)} x --grad-accum-steps {s.grad_accum_steps}"
    shape += f" x mixing groups of {needs.pass_multiple}" if needs.pass_multiple > 1 else ""
    if s.batch_size is None:
        wanted = _batch_for_gpus(needs, samples, limits, passes=given_passes) if limits.on_gpu else needs.batch_size
        s.batch_size = min(math.ceil(wanted / unit), samples // unit) * unit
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
    passes = s.grad_accum_steps = given_passes or _fewest_passes(s.batch_size, needs, limits)
    plan = Plan(samples, s.batch_size, chosen(s.epochs), passes=passes, processes=processes)
    if plan.pass_size < limits.least_share or plan.pass_size * processes < needs.least_pass:
        raise UsageError(
            f"--batch-size {s.batch_size} over {shape} leaves one sample a pass, and BatchNorm or the loss needs two. "
            "Raise --batch-size or lower --grad-accum-steps."
        )
    return plan

"""Chooses the size of an update, and its split into passes, where the user left them open."""

import math
from dataclasses import dataclass
from typing import Literal

from lockstep.engine.protocol import Needs
from lockstep.errors import UsageError

_LEAST_UPDATES_AN_EPOCH = 100  # a default batch grows only while an epoch keeps this many
_MOST_FOR_ONE_GPU = 512  # a larger batch is no faster, and learns less from an epoch


@dataclass(frozen=True)
class BatchSplit:
    batch_size: int
    passes: int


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


def _described(passes: int | str, needs: Needs, processes: int) -> str:
    factors = ["1 process" if processes == 1 else f"{processes} processes", f"--grad-accum-steps {passes}"]
    if needs.pass_multiple > 1:
        factors.append(f"mixing groups of {needs.pass_multiple}")
    return " x ".join(factors)


def split_batch(
    batch_size: int | None, passes: int | Literal["auto"], *, needs: Needs, samples: int, limits: Limits
) -> BatchSplit:
    given_passes = None if passes == "auto" else passes
    unit = limits.processes * (given_passes or 1) * needs.pass_multiple
    shape = _described(passes, needs, limits.processes)
    if batch_size is None:
        wanted = _batch_for_gpus(needs, samples, limits, passes=given_passes) if limits.on_gpu else needs.batch_size
        batch_size = min(math.ceil(wanted / unit), samples // unit) * unit
        if not batch_size:
            raise UsageError(f"{samples} training samples are too few for {shape}. Use fewer, or more data.")
    if batch_size > samples:
        raise UsageError(f"--batch-size {batch_size} is more than the {samples} training samples. Lower or remove it.")
    if batch_size % unit:
        raise UsageError(
            f"--batch-size {batch_size} cannot be split over {shape}. It is the total of an update: use a multiple "
            f"of {unit}, such as {max(round(batch_size / unit), 1) * unit}, or change the split."
        )
    split = BatchSplit(batch_size, passes=given_passes or _fewest_passes(batch_size, needs, limits))
    whole_pass = batch_size // split.passes
    if whole_pass // limits.processes < limits.least_share or whole_pass < needs.least_pass:
        raise UsageError(
            f"--batch-size {batch_size} over {shape} leaves one sample a pass, and BatchNorm or the loss needs two. "
            "Raise --batch-size or lower --grad-accum-steps."
        )
    return split

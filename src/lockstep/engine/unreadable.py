"""Refuses a score, or training, for which too many images cannot be read."""

from collections.abc import Collection, Sequence

import numpy as np

from lockstep.console import Progress, log
from lockstep.engine.protocol import Data, EvalData, Fault, TrainData
from lockstep.errors import DataError, UsageError, some

_ALWAYS_ALLOWED_FILES = 2
# Training stops once the unreadable files exceed both.
_MOST_BAD_TRAINING_FILES = 20
_MOST_BAD_TRAINING_SHARE = 0.01
_TRIED_FIRST = 128
_READ_AT_ONCE = 16


class TooManyUnreadable(DataError):
    """Every process meets it, so a run can be saved before it ends."""


def _examples(faults: Sequence[Fault]) -> str:
    return some([f"{name} ({reason.rstrip('.')})" for name, reason in dict(faults).items()], 3)


def nothing_readable(faults: Sequence[Fault]) -> TooManyUnreadable:
    return TooManyUnreadable(
        f"No validation image can be read, such as {_examples(faults)}. That is over any --max-unreadable. "
        "Check the paths and the files."
    )


def _require_few_in_each_class(data: Data, names: Collection[str], limit: float, what: str) -> None:
    if limit >= 1 or len(names) < _ALWAYS_ALLOWED_FILES:
        return
    for name, (lost, total) in data.lost_by_class(names).items():
        is_most = lost == _ALWAYS_ALLOWED_FILES and 2 * lost > total
        if lost / total > limit and (lost > _ALWAYS_ALLOWED_FILES or is_most):
            raise TooManyUnreadable(
                f"{lost:,} of the {total:,} {what} of the class {name} are unreadable, which is over --max-unreadable "
                f"{limit:g}. `lockstep check --data SOURCE` lists them. Mend or remove them, or go on with the rest "
                "with --max-unreadable 1."
            )


def require_few_unreadable(data: EvalData, faults: Sequence[Fault], *, skipped: int, limit: float) -> None:
    """`skipped` counts samples, several of which may share a file."""
    total = len(data)
    if skipped == total:
        raise nothing_readable(faults)
    if skipped / total > limit and len(dict(faults)) > _ALWAYS_ALLOWED_FILES:
        raise TooManyUnreadable(
            f"{skipped:,} of the {total:,} samples to score are unreadable, which is over --max-unreadable {limit:g}: "
            f"{_examples(faults)}. Mend or remove the files, or score the rest with --max-unreadable 1."
        )
    _require_few_in_each_class(data, dict(faults), limit, "images to score")


def require_few_unreadable_in_training(data: TrainData, names: Collection[str], limit: float) -> None:
    count = len(names)
    if count > max(_MOST_BAD_TRAINING_FILES, _MOST_BAD_TRAINING_SHARE * len(data)):
        raise UsageError(
            f"{count} training files are unreadable, which is over {_MOST_BAD_TRAINING_FILES} and over "
            f"{_MOST_BAD_TRAINING_SHARE:.0%} of the set. `lockstep check --data SOURCE` lists them: mend or remove "
            "them."
        )
    _require_few_in_each_class(data, names, limit, "training images")


def name_left_out(data: TrainData, faults: Sequence[Fault], limit: float) -> None:
    """Of training, in a run that makes no updates."""
    for name, reason in faults:
        log.warning(f"Cannot read {name}: {reason.rstrip('.')}. It is left out.")
    require_few_unreadable_in_training(data, dict(faults), limit)


def _unreadable(data: EvalData, indices: np.ndarray) -> tuple[int, list[Fault]]:
    """The number of samples that are left out, and their files."""
    skipped = 0
    faults = []
    with Progress("Looking for unreadable images", len(indices)) as progress:
        for start in range(0, len(indices), _READ_AT_ONCE):
            wanted = indices[start : start + _READ_AT_ONCE]
            batch = data.load(wanted)
            skipped += len(wanted) - len(batch["indices"])
            faults += batch["faults"]
            progress.advance(len(wanted))
    return skipped, faults


def try_reading(data: EvalData, limit: float) -> None:
    """Stops now where the first validation would. It reads every image only if an even sample looks bad."""
    if limit >= 1:
        return
    total = len(data)
    tried = np.linspace(0, total - 1, min(_TRIED_FIRST, total)).astype(np.int64)
    skipped, faults = _unreadable(data, tried)
    if len(tried) < total:
        if skipped <= limit * len(tried) / 2:
            return
        skipped, faults = _unreadable(data, np.arange(total))
    require_few_unreadable(data, faults, skipped=skipped, limit=limit)

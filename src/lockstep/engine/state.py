"""What a run has done so far, beside its weights."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunState:
    step: int = 0  # finished updates
    validation_due: bool = False
    best: dict[str, Any] | None = None  # the record of best/: step, epoch, weights and scores
    last: dict[str, Any] | None = None  # likewise of last/
    stale_validations: int = 0  # since the best one
    sums: dict[str, float] = field(default_factory=dict)  # over the updates since the last train record
    summed_steps: int = 0
    overflows: int = 0  # fp16 updates that were skipped
    unreadable: dict[str, list[str]] = field(default_factory=lambda: {"train": [], "val": []})
    seconds: dict[str, float] = field(default_factory=dict)  # by activity, over all launches

    def spend(self, activity: str, seconds: float) -> None:
        self.seconds[activity] = self.seconds.get(activity, 0.0) + seconds

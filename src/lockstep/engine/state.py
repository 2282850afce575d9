"""What a run has done so far, beside its weights. Checkpoints store these fields by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.engine.protocol import Validation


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

"""What a checkpoint's state.json says of its run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.engine.saving import checkpoints
from lockstep.ownership import is_run_folder

# Stands for the recipe of a run whose checkpoints name none, not even as None. Version 0.1.0 wrote such ones.
UNRECORDED = "(unrecorded)"


def _with_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON gives lists."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


@dataclass(frozen=True, kw_only=True)
class Provenance:
    run_id: str
    settings: Mapping[str, Any]  # all of them, resolved
    given: Mapping[str, Any]  # those that the user chose, over all launches
    hardware: str
    processes: int
    fingerprint: str  # of the data
    data_review: Mapping[str, str]  # as the task's `review_data` gave it; version 0.1.0 stored none
    parameters: str | None  # a digest of the network as the task built it; version 0.1.0 stored none
    recipe: str | None  # the bundled one whose values were applied
    folder: str | None  # the real path of the run folder that it was saved in; version 0.1.0 stored none

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Provenance":
        return cls(
            run_id=stored["run_id"],
            settings=_with_tuples(stored["settings"]),
            given=_with_tuples(stored["given"]),
            hardware=stored["hardware"],
            processes=stored["processes"],
            fingerprint=stored["fingerprint"],
            data_review=stored.get("data_review", {}),
            parameters=stored.get("parameters"),
            recipe=stored.get("recipe", UNRECORDED),
            folder=stored.get("folder"),
        )

    def was_saved_in(self, folder: Path) -> bool:
        """False in a copy of the run folder, or one that has moved."""
        here = folder.resolve()
        there = Path(self.folder or self.settings["output"])
        if there.is_absolute() or is_run_folder(there):
            return there.resolve() == here
        # From a working folder that was not stored, so only the end of the path is known.
        ending = tuple(part for part in there.parts if part != "..")
        return here.parts[len(here.parts) - len(ending) :] == ending

    def to_json(self) -> dict[str, Any]:
        stored = dict(vars(self))
        if self.recipe == UNRECORDED:
            del stored["recipe"]
        return stored


@dataclass(frozen=True)
class Resumed:
    """A whole checkpoint."""

    folder: Path
    provenance: Provenance
    progress: Mapping[str, Any]  # the fields of the run's state

    @classmethod
    def read(cls, folder: Path) -> "Resumed":
        stored = checkpoints.verify(folder)
        return cls(folder, Provenance.from_json(stored), stored["progress"])

"""A sweep's folder: what it searches, which every worker and later launch must agree on."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from lockstep.config.fields import OnResume, flag, settings_of
from lockstep.config.merging import require_code_flag
from lockstep.config.settings import TrainSettings
from lockstep.config.values import parse_mapping
from lockstep.errors import UsageError, some
from lockstep.folds_folder import RunsFolder, shared_choices
from lockstep.sweeps.ranges import parse_ranges

if TYPE_CHECKING:
    from lockstep.engine.protocol import Task

DEFINITION = "sweep.json"
JOURNAL = "study.log"
_MAY_DIFFER = (OnResume.LOCATION, OnResume.HARDWARE)  # between workers
_DATA = ("data", "val_data", "train_list", "val_list")  # a new trial has no checkpoint to compare these with


def _is_binding(name: str) -> bool:
    return name in _DATA or settings_of(TrainSettings)[name].on_resume not in _MAY_DIFFER


@dataclass(frozen=True)
class Definition:
    settings: Mapping[str, Any]  # of train, as given, with those of any recipe
    search: tuple[str, ...]
    tries_defaults: bool  # in trial 0

    @property
    def study_name(self) -> str:
        """Mended flags begin a new study, as long as no trial has begun to train."""
        binding = sorted((name, value) for name, value in self.settings.items() if _is_binding(name))
        return xxhash.xxh3_64_hexdigest(json.dumps([binding, self.search]).encode())


class SweepFolder(RunsFolder):
    members = "trials"
    plan_file = DEFINITION
    lock_file = ".results.lock"

    def trial(self, number: int) -> Path:
        return self.path / f"trial-{number}"

    @property
    def has_begun(self) -> bool:
        return "settings" in self.plan

    def refuse_if_taken(self) -> None:
        if self.has_begun or (self.path / JOURNAL).exists() or not self.path.exists():
            return
        if not self.path.is_dir() or any(not child.name.startswith(".") for child in self.path.iterdir()):
            raise UsageError(f"{self.path} holds other files than a sweep's. Give a new folder as --output.")

    def record(self, definition: Definition, task: "Task") -> None:
        """As a trial begins."""
        with self.changing():
            self.require_same_data(task.shared_fingerprint())
            if not self.has_begun:
                searched = {each.name for each in parse_ranges(definition.search)}
                choices = {name: value for name, value in shared_choices(task.choices).items() if name not in searched}
                self.update_plan(**dataclasses.asdict(definition), choices=choices)
            if "data" not in self.plan:
                self.update_plan(data=task.shared_fingerprint())

    def _stored(self) -> Definition:
        file = self.path / DEFINITION
        stored = self.plan
        try:
            settings = parse_mapping(TrainSettings, stored["settings"], str(file))
            return Definition(settings, tuple(stored["search"]), tries_defaults=stored["tries_defaults"])
        except (KeyError, TypeError, AttributeError):
            raise UsageError(f"{file} is not a file that Lockstep wrote. Give a new folder as --output.") from None

    def continued(self, given: Mapping[str, Any], search: tuple[str, ...]) -> Definition:
        """The stored one, with this worker's own paths and hardware."""
        stored = self._stored()
        require_code_flag(stored.settings.get("model_code"), given.get("model_code"), self.path / DEFINITION)
        changed = [flag(name) for name in given if _is_binding(name) and given[name] != stored.settings.get(name)]
        if search and search != stored.search:
            changed.append("--search")
        if changed:
            raise UsageError(
                f"The sweep in {self.path} began with other values of {some(changed)}, so its trials would not "
                "compare. Keep those, or give a new folder as --output."
            )
        return dataclasses.replace(stored, settings={**stored.settings, **given})

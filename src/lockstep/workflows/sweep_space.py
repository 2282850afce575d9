"""What a sweep searches, as NAME=LOW:HIGH, NAME=LOW:HIGH:log or NAME=A,B,C, and the folder that holds it to that."""

import dataclasses
import json
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from lockstep.config.checks import check_values
from lockstep.config.fields import OnResume, Setting, flag, settings_of
from lockstep.config.parsing import parse_mapping
from lockstep.config.recipe import require_code_flag
from lockstep.config.settings import (
    DEFAULT_TASK,
    CheckpointSettings,
    CodeSettings,
    FoldSettings,
    LoggingSettings,
    SourceSettings,
    SplitSettings,
    TrainSettings,
)
from lockstep.formats.runs_folder import RunsFolder, select_shared_choices
from lockstep.support.errors import UsageError, some, suggestion

_FORMS = "Write lr=1e-4:1e-2:log, mixup=0:0.8 or opt=adamw,sgd."
# Trials must be scored alike, on the same images, and these groups change no model.
_FIXED_GROUPS = (SourceSettings, SplitSettings, FoldSettings, CheckpointSettings, LoggingSettings, CodeSettings)
_FIXED = {"config", "task", "output", "resume", "seed", "eval_metric", "max_time", "dry_run"}
_FIXED |= {name for group in _FIXED_GROUPS for name in settings_of(group)}

if TYPE_CHECKING:
    from lockstep.engine.protocol import Task

DEFINITION = "sweep.json"
JOURNAL = "study.log"
_MAY_DIFFER = (OnResume.LOCATION, OnResume.HARDWARE)  # between workers
_DATA = ("data", "val_data", "train_list", "val_list")  # a new trial has no checkpoint to compare these with


def _types_in(kind: Any) -> set[Any]:
    return {kind}.union(*map(_types_in, typing.get_args(kind)))


def _value(name: str, text: object) -> Any:
    """One choice may hold several numbers, with spaces between them."""
    words = str(text).split()
    value = parse_mapping(TrainSettings, {name: words if len(words) > 1 else text}, "--search")
    check_values(TrainSettings(**value))
    return value[name]


@dataclass(frozen=True)
class SearchRange:
    name: str
    choices: tuple[str, ...] = ()
    bounds: tuple[float, float] = (0, 0)
    is_whole: bool = False
    is_logarithmic: bool = False

    def draw(self, trial: Any) -> Any:
        """A trial that has a value already gives that again."""
        if self.choices:
            return _value(self.name, trial.suggest_categorical(self.name, self.choices))
        if self.is_whole:
            return _value(self.name, trial.suggest_int(self.name, *map(int, self.bounds), log=self.is_logarithmic))
        return _value(self.name, trial.suggest_float(self.name, *self.bounds, log=self.is_logarithmic))


def _between(setting: Setting, parts: list[str], entry: str) -> SearchRange:
    for text in parts[:2]:
        _value(setting.name, text)
    try:
        low, high = map(float, parts[:2])
    except ValueError:
        raise UsageError(f"--search {entry} needs two numbers. {_FORMS}") from None
    is_logarithmic = parts[2:] == ["log"]
    if (parts[2:] and not is_logarithmic) or low >= high:
        raise UsageError(f"--search {entry} needs the lower bound first, and nothing but log after the upper. {_FORMS}")
    if is_logarithmic and low <= 0:
        raise UsageError(f"--search {entry} is logarithmic, so it cannot reach 0. Raise its lower bound.")
    is_whole = int in _types_in(setting.kind)
    return SearchRange(setting.name, bounds=(low, high), is_whole=is_whole, is_logarithmic=is_logarithmic)


def _parse_range(entry: str) -> SearchRange:
    name, equals, text = entry.partition("=")
    name = name.lstrip("-").replace("-", "_")
    known = settings_of(TrainSettings)
    if not equals or not text:
        raise UsageError(f"--search {entry} has no range. {_FORMS}")
    if name not in known or not known[name].is_flag:
        raise UsageError(f"--search {entry} names no flag of train.{suggestion(name, known)} {_FORMS}")
    if name in _FIXED:
        raise UsageError(f"--search cannot vary {flag(name)}: trials must share their data, seed and score. Remove it.")
    if ":" in text and "," not in text and _types_in(known[name].kind) & {int, float}:
        return _between(known[name], text.split(":"), entry)
    choices = tuple(dict.fromkeys(choice.strip() for choice in text.split(",")))
    for choice in choices:
        _value(name, choice)
    return SearchRange(name, choices=choices)


def parse_ranges(entries: Sequence[str]) -> list[SearchRange]:
    ranges = list(map(_parse_range, entries))
    names = [each.name for each in ranges]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"--search has {twice[0]} twice. Keep one.")
    return ranges


def usual_entries(asked: TrainSettings, flags: Mapping[str, Any]) -> list[str]:
    """For a sweep that names no range. What the user gave as a flag stays as it is."""
    is_like_sgd = any(part in asked.opt for part in ("sgd", "momentum", "nesterov"))
    is_trained = asked.pretrained or asked.initial_checkpoint
    if is_like_sgd:
        ranges = {"lr": "1e-3:0.1:log" if is_trained else "0.01:0.5:log", "weight_decay": "1e-5:2e-3:log"}
    else:
        ranges = {"lr": "2e-5:1e-2:log" if is_trained else "2e-4:1e-2:log", "weight_decay": "1e-3:0.3:log"}
    if asked.task_name == DEFAULT_TASK:
        ranges["smoothing"] = "0:0.2"
    if asked.lr_base is not None:
        del ranges["lr"]
    entries = [f"{name}={text}" for name, text in ranges.items() if name not in flags]
    if not entries:
        raise UsageError(f"All that a sweep searches by default is given as flags. Give ranges as --search. {_FORMS}")
    return entries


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
                choices = {
                    name: value for name, value in select_shared_choices(task.choices).items() if name not in searched
                }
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

    def reconcile(self, given: Mapping[str, Any], search: tuple[str, ...]) -> Definition:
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

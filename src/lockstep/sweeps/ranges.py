"""What a sweep searches: NAME=LOW:HIGH, NAME=LOW:HIGH:log or NAME=A,B,C."""

import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.config.checks import check_values
from lockstep.config.fields import Setting, flag, settings_of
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
from lockstep.config.values import parse_mapping
from lockstep.errors import UsageError, suggestion

_FORMS = "Write lr=1e-4:1e-2:log, mixup=0:0.8 or opt=adamw,sgd."
# Trials must be scored alike, on the same images, and these groups change no model.
_FIXED_GROUPS = (SourceSettings, SplitSettings, FoldSettings, CheckpointSettings, LoggingSettings, CodeSettings)
_FIXED = {"config", "task", "output", "resume", "seed", "eval_metric", "max_time", "dry_run"}
_FIXED |= {name for group in _FIXED_GROUPS for name in settings_of(group)}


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


def _parsed(entry: str) -> SearchRange:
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
    ranges = list(map(_parsed, entries))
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

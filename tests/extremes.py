"""Empty, negative, huge and NaN values for every setting of every command, found from the settings themselves."""

import math
import random
import typing
from dataclasses import dataclass

from lockstep.cli import COMMANDS
from lockstep.config import commands
from lockstep.config.checks import check_training, check_values
from lockstep.config.fields import Range, Setting, settings_of
from lockstep.config.parsing import parse_flags
from lockstep.config.settings import TrainSettings
from lockstep.config.task_kinds import task_kind

SEED = 13
EMPTY = ("", " ")
NOT_FINITE = ("nan", "inf", "-inf", "9" * 401, "9" * 5000)
EXTREMES = (*EMPTY, *NOT_FINITE, "-1", "0", "99999999999", "1e308")
SETTINGS = {name: getattr(commands, f"{name.title().replace('-', '')}Settings", TrainSettings) for name in COMMANDS}
# Texts that hold numbers.
TEMPLATES = {
    "aa": ("rand-m{}", "rand-n{}", "rand-mstd{}", "augmix-w{}", "augmix-a{}"),
    "max_time": ("{}h", "{}:00:00"),
    "model_kwargs": ("drop_rate={}", "stem_width={}"),
    "opt_kwargs": ("eps={}", "betas=({},)"),
    "class_weights": ("1 1 {}",),
}


@dataclass(frozen=True)
class Case:
    command: str
    setting: Setting
    words: tuple[str, ...]

    @property
    def argv(self):
        if self.setting.is_positional:
            return ["--", *self.words]
        if len(self.words) == 1:
            return [f"{self.setting.spelling}={self.words[0]}"]
        return [self.setting.spelling, *self.words]

    def __str__(self):
        words = [repr(word) if len(word) < 30 else f"<{word[:12]} of {len(word)}>" for word in self.words]
        return " ".join([self.command, self.setting.spelling, *words])


def types_in(kind):
    return {kind}.union(*map(types_in, typing.get_args(kind)))


def is_numeric(setting):
    return bool(types_in(setting.kind) & {int, float})


def counts(setting):
    """How many values it may be given. The first is one that any list of its type takes."""
    for kind in (setting.kind, *typing.get_args(setting.kind)):
        if typing.get_origin(kind) is tuple:
            parts = typing.get_args(kind)
            usual = 2 if setting.name == "opt_betas" else 1
            return [usual, 0, 3 - usual, 3, 4] if parts[-1] is Ellipsis else [len(parts)]
    return [1]


def ends_of_range(setting):
    """Its least and its largest number."""
    allowed = setting.mark(Range)
    if int in types_in(setting.kind):
        return int(allowed.lowest), int(allowed.highest)
    return tuple(
        end if allowed.accepts(end) else math.nextafter(end, other)
        for end, other in ((allowed.lowest, allowed.highest), (allowed.highest, allowed.lowest))
    )


def _in_range(setting):
    """Both ends, and a large number between them."""
    least, largest = ends_of_range(setting)
    between = largest ** random.Random(f"{SEED} {setting.name}").uniform(0.5, 1)
    return [str(least), str(largest), str(int(between) if int in types_in(setting.kind) else between)]


def _values(setting):
    usual, *unusual = counts(setting)
    words = [*EXTREMES, *(_in_range(setting) if is_numeric(setting) else ())]
    values = [(word,) * usual for word in words] + [("0.5",) * count for count in unusual]
    if is_numeric(setting) and usual == 2:
        values.append(tuple(map(str, ends_of_range(setting))))
    if setting.is_path:
        values += [("~",), ("~/absent",), ("~no-such-user",), ("~no-such-user/absent",), ("9" * 255,)]
    for template in TEMPLATES.get(setting.name, ()):
        values += [tuple(template.format(word).split()) for word in EXTREMES]
    return dict.fromkeys(values)


def cases(command):
    settings = [
        setting for setting in settings_of(SETTINGS[command]).values() if setting.is_flag or setting.is_positional
    ]
    return [Case(command, setting, words) for setting in settings for words in _values(setting)]


def is_for_grounding(setting):
    return not task_kind("classification").takes(setting.name)


def check_before_the_work(command, argv):
    """What the command does before it imports torch, and for `train` the checks that need no data."""
    settings = SETTINGS[command](**parse_flags(SETTINGS[command], argv, command))
    (check_training if command == "train" else check_values)(settings)
    return settings

"""Writes docs/flags.md and the keywords of `lockstep.fit` from the settings: `python docs/generate_flags.py`."""

import typing
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

from lockstep.config import commands
from lockstep.config.fields import Range, Setting, flag, meanings, settings_of
from lockstep.config.help import format_default
from lockstep.config.settings import TrainSettings

ROOT = Path(__file__).resolve().parents[1]
COMMANDS = {
    "train": TrainSettings,
    "evaluate": commands.EvaluateSettings,
    "compare": commands.CompareSettings,
    "predict": commands.PredictSettings,
    "embed": commands.EmbedSettings,
    "check": commands.CheckSettings,
    "pick": commands.PickSettings,
    "report": commands.ReportSettings,
    "export": commands.ExportSettings,
    "push": commands.PushSettings,
    "models": commands.ModelsSettings,
    "from-timm": commands.FromTimmSettings,
    "sweep": commands.SweepSettings,
    "pack": commands.PackSettings,
    "cache": commands.CacheSettings,
}
INTRODUCTION = """# Flags

Generated from the settings by `docs/generate_flags.py`. Underscores work in place of hyphens, and each switch has a
`--no-` form. A recipe's keys and the keywords of `lockstep.fit` have the same names.

- A number must lie in its range, and so must each number of a list. NaN and infinity lie in none. A number in range is
  still refused if the run would not fit in memory, or if its schedule would overflow.
- An empty or blank value is refused, except for `--note`. A run's own `config.yaml` may hold one.
- `~` at the start of a path is your home folder: in `--json=~/scores.json`, in quotes, in recipes and in Python.

| Exit code | Meaning |
| --- | --- |
| 0 | Done |
| 1 | A failure; for `check`, faults in the data |
| 2 | Bad flags or input |
| 75 | Saved at `--max-time` |
| 128 + signal | Saved on SIGINT (130) or SIGTERM (143) |

`accelerate launch` turns any code but 0 into its own code and traceback. Lockstep's message starts with `error:`, and
comes again below that traceback. To drop the traceback, give the launcher `--quiet`.
"""
KEYWORDS_HEAD = '''"""The keywords of `lockstep.fit`, for editors. docs/generate_flags.py writes this file."""

# ruff: noqa: E501
# fmt: off

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict


class FitKeywords(TypedDict, total=False):'''
OWN_PARAMETERS = ("model", "data", "val_data", "transform", "loss")  # `fit` declares these itself
# What is as good as the text that these settings hold.
WIDER = {
    "max_time": "float",
    "class_weights": "Sequence[float]",
    "bce_pos_weight": "float | Sequence[float]",
    "label_column": "Sequence[str]",
    "model_kwargs": "Mapping[str, Any]",
    "opt_kwargs": "Mapping[str, Any]",
}


def _table(group: type) -> list[str]:
    lines = ["| Flag | Default | Range | Meaning |", "| --- | --- | --- | --- |"]
    for name, meaning in meanings(group).items():
        setting = settings_of(group)[name]
        if not (setting.is_flag or setting.is_positional):
            continue
        spelling = f"{name.upper()}..." if setting.is_positional else flag(name)
        choices = ", ".join(f"`{choice}`" for choice in setting.choices)
        allowed = setting.mark(Range)
        cells = [f"`{spelling}`", format_default(setting.default), allowed.wording if allowed else "", meaning]
        lines.append(f"| {' | '.join(cells)}{choices and f' Of: {choices}.'} |")
    return lines


def reference() -> str:
    lines = [INTRODUCTION]
    described = {}  # the command under which each group is listed
    for command, settings in COMMANDS.items():
        lines += [f"## {command}", "", str(settings.__doc__), ""]
        if known := [f"{group.__doc__} (see {described[group]})" for group in settings.__bases__ if group in described]:
            lines += [f"Also takes the flags of: {', '.join(known)}.", ""]
        for group in settings.__bases__:
            if described.setdefault(group, command) == command:
                lines += [f"### {group.__doc__}", "", *_table(group), ""]
    return "\n".join(lines)


def _annotation(kind: Any) -> str:
    """What a caller may pass, which is more than the field holds: any sequence, or one value, for a tuple."""
    origin = typing.get_origin(kind)
    parts = typing.get_args(kind)
    if origin in (typing.Union, UnionType):
        return " | ".join(_annotation(part) for part in parts if part is not NoneType)
    if origin is typing.Literal:
        return f"Literal[{', '.join(repr(part) for part in parts)}]".replace("'", '"')
    if origin is tuple:
        item = _annotation(parts[0])
        return f"{item} | Sequence[{item}]" if parts[-1] is Ellipsis else f"Sequence[{item}]"
    return kind.__name__


def _keyword_type(setting: Setting) -> str:
    annotation = _annotation(setting.kind)
    if setting.is_path:
        return f"{annotation} | PathLike[str]"
    return f"{annotation} | {WIDER[setting.name]}" if setting.name in WIDER else annotation


def keywords() -> str:
    lines = [KEYWORDS_HEAD]
    for group in TrainSettings.__bases__:
        for name, meaning in meanings(group).items():
            if name not in OWN_PARAMETERS:
                lines += [f"    {name}: {_keyword_type(settings_of(group)[name])} | None", f'    """{meaning}"""']
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/flags.md").write_text(reference())
    (ROOT / "src/lockstep/config/keywords.py").write_text(keywords())

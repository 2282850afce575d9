"""Writes docs/flags.md from the settings: `python docs/generate_flags.py`."""

import ast
import dataclasses
import inspect
import itertools
import typing
from pathlib import Path
from typing import Any

from lockstep.config import commands
from lockstep.config.parsing import flag
from lockstep.config.settings import TrainSettings

COMMANDS = {
    "train": TrainSettings,
    "evaluate": commands.EvaluateSettings,
    "predict": commands.PredictSettings,
    "check": commands.CheckSettings,
    "report": commands.ReportSettings,
    "export": commands.ExportSettings,
}
INTRODUCTION = """# Flags

Generated from the settings by `docs/generate_flags.py`. Underscores work in place of hyphens, and each switch has a
`--no-` form. A recipe's keys and the keywords of `lockstep.fit` have the same names.

| Exit code | Meaning |
| --- | --- |
| 0 | Done |
| 1 | A failure; for `check`, faults in the data |
| 2 | Bad flags or input |
| 75 | Saved at `--max-time` |
| 128 + signal | Saved on SIGINT (130) or SIGTERM (143) |

`accelerate launch` turns any code but 0 into its own code and traceback. Lockstep's message is the line above it
that starts with `error:`.
"""


def _choices(kind: Any) -> list[str]:
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    return [choice for part in typing.get_args(kind) for choice in _choices(part)]


def _default(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    values = value if isinstance(value, tuple) else () if value is None else (value,)
    return " ".join(f"{item:.4g}" if isinstance(item, float) else str(item) for item in values)


def _table(group: type) -> list[str]:
    body = ast.parse(inspect.getsource(group)).body[0].body
    meanings = {a.target.id: b.value.value for a, b in itertools.pairwise(body) if isinstance(a, ast.AnnAssign)}
    lines = ["| Flag | Default | Meaning |", "| --- | --- | --- |"]
    for field in dataclasses.fields(group):
        name = f"{field.name.upper()}..." if field.name in ("paths", "runs") else flag(field.name)
        choices = ", ".join(f"`{choice}`" for choice in _choices(field.type))
        lines.append(
            f"| `{name}` | {_default(field.default)} | {meanings[field.name]}{choices and f' Of: {choices}.'} |"
        )
    return lines


def reference() -> str:
    lines, described = [INTRODUCTION], {}
    for command, settings in COMMANDS.items():
        lines += [f"## {command}", "", str(settings.__doc__), ""]
        if known := [f"{group.__doc__} (see {described[group]})" for group in settings.__bases__ if group in described]:
            lines += [f"Also takes the flags of: {', '.join(known)}.", ""]
        for group in settings.__bases__:
            if described.setdefault(group, command) == command:
                lines += [f"### {group.__doc__}", "", *_table(group), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(reference())

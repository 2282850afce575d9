"""The settings whose text has a syntax of its own."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from lockstep.config.fields import flag
from lockstep.config.objects import shown
from lockstep.errors import UsageError

_LONGEST_TIME_S = 9e9  # about all that the system's timer takes


def literal_arguments(pairs: Sequence[str], name: str) -> dict[str, Any]:
    """KEY=VALUE pairs, where a value that is no Python literal is a string."""
    arguments = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise UsageError(f"{flag(name)} takes KEY=VALUE pairs, and got {pair!r}.")
        try:
            arguments[key] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
            arguments[key] = text
    return arguments


def parse_duration(text: str) -> float:
    """Seconds, from 3600, 90m, 4h, 2d or HH:MM:SS."""
    seconds = 0.0
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text):
        seconds = float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    elif match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        seconds = sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    if seconds > _LONGEST_TIME_S:
        raise UsageError(f"--max-time must be at most {_LONGEST_TIME_S:,.0f} seconds, and is {shown(text)}. Remove it.")
    if seconds <= 0:
        raise UsageError(f"--max-time {text} is not a length of time. Write seconds, 90m, 4h or HH:MM:SS.")
    return seconds

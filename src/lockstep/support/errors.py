"""Errors that are printed as a cause and a remedy, with no traceback."""

import difflib
import importlib.util
from collections.abc import Iterable, Sequence


class LockstepError(Exception):
    exit_code = 1


class UsageError(LockstepError):
    """Bad flags or input."""

    exit_code = 2


class DataError(UsageError):
    """Data that has changed or cannot be read, which no other settings would get round."""


class RunError(LockstepError):
    """A failure after the flags and the input were accepted."""


class WriteError(RunError):
    """The same command works once the disk has room."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or nothing if none is near."""
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {matches[0]}?" if matches else ""


def some(names: Sequence[object], most: int = 5) -> str:
    """The first few of `names`, and a count of the rest."""
    shown = ", ".join(str(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def brief(error: BaseException) -> str:
    """The first line of another library's error."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def require_extra(what: str, extra: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise missing_extra(what, extra)


def missing_extra(what: str, extra: str) -> UsageError:
    return UsageError(f"{what} needs the '{extra}' extra. In Lockstep's checkout, run: pip install '.[{extra}]'")

"""Checks a recipe's keys and the keywords of `fit` by the types of their fields, with pydantic."""

import functools
import os
import typing
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any

from lockstep.config.fields import Mark, Setting, flag, settings_of
from lockstep.config.legacy import ALIASES, REPLACED
from lockstep.config.objects import shown
from lockstep.config.several import joined_row
from lockstep.config.texts import with_checked_texts
from lockstep.errors import UsageError, suggestion


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, UnionType) else (kind,)


def _expected(kind: Any) -> str:
    """The type, in the words of --help."""
    if len(alternatives := _alternatives(kind)) > 1:
        return " or ".join(_expected(one) for one in alternatives if one is not NoneType)
    parts = typing.get_args(kind)
    if typing.get_origin(kind) is typing.Literal:
        return " or ".join(parts)
    if typing.get_origin(kind) is not tuple:
        return kind.__name__.upper()
    if parts[-1] is Ellipsis:
        return f"a list of {_expected(parts[0])}"
    return f"[{', '.join(map(_expected, parts))}]"


def _as_text(value: Any) -> str:
    """As it would be typed. So 90 serves as a --max-time, and a Path or a NumPy number for what it shows."""
    is_local_path = isinstance(value, os.PathLike) and "://" not in str(value)
    return os.fsdecode(value) if is_local_path else f"{value}"


def _as_typed(value: Any, setting: Setting) -> str | list[str] | None:
    """A list for a field that takes several values, though one was given, and else one text."""
    if isinstance(value, Mapping):
        words = [f"{key}={literal!r}" for key, literal in value.items()]
    elif isinstance(value, list | tuple):
        words = [_as_text(item) for item in value]
    else:
        words = [_as_text(value)]
    alternatives = _alternatives(setting.kind)
    if words == ["None"] and NoneType in alternatives:
        return None
    if Mark.ROW in setting.marks and len(words) > 1:
        return joined_row(words)
    return words if setting.takes_several or len(words) != 1 else words[0]


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _of_own_type(value: Any, setting: Setting) -> Any:
    try:
        typed = _as_typed(value, setting)
        if isinstance(typed, str) and str in _alternatives(setting.kind):
            return typed  # pydantic would refuse a file's name that is not UTF-8
        return _adapter(setting.kind).validate_python(typed)
    except ValueError:
        if setting.is_switch:
            raise UsageError(f"{setting.name} is {shown(value)}. Write true or false.") from None
        raise UsageError(f"{setting.spelling} takes {_expected(setting.kind)}, and got {shown(value)}.") from None


def parse_mapping(
    command_settings: type, values: Mapping[str, Any], origin: str, *, is_stored: bool = False
) -> dict[str, Any]:
    """The keys may be aliases, as flags may. A value of None counts as not given. `is_stored`: a run wrote them."""
    known = settings_of(command_settings)
    parsed = {}
    for key, value in values.items():
        name = key if key in known else ALIASES.get(flag(key), key).lstrip("-").replace("-", "_")
        if name not in known:
            remedy = f" {REPLACED[flag(key)]}" if flag(key) in REPLACED else suggestion(key, known)
            raise UsageError(f"{origin}: unknown setting {key!r}.{remedy} The settings are named as the flags.")
        if value is None:
            continue
        try:
            parsed[name] = with_checked_texts(_of_own_type(value, known[name]), known[name], is_stored=is_stored)
        except UsageError as error:
            raise UsageError(f"{origin}: {error}") from None
    return parsed

"""Turns a command line into values, through tyro."""

import ast
import contextlib
import dataclasses
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tyro

from lockstep.config.fields import Setting, flag, settings_of
from lockstep.config.legacy import ALIASES, EXPANSIONS, REPLACED
from lockstep.config.objects import shown
from lockstep.config.several import with_rows_joined, without_more_checkpoints
from lockstep.config.texts import with_checked_texts
from lockstep.errors import UsageError, suggestion

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_FLAG = re.compile(r"(?!-(?i:inf|infinity|nan)$)--?[A-Za-z][\w-]*(=.*)?", re.DOTALL)
_LONGEST_CAUSE = 400
_WRONG_TYPE = re.compile(r"Error parsing (\S+): no type matching (?:\{None\}\|)?(.+?) could be \w+ from \[(.*?)\]")


def _known_flags(command_settings: type) -> dict[str, Setting]:
    known = {}
    for setting in settings_of(command_settings).values():
        if setting.is_flag:
            known[flag(setting.name)] = setting
        if setting.is_switch:
            known[flag(f"no_{setting.name}")] = setting
    return known


def _is_switch_and_value(name: str, value: str, known: Mapping[str, Setting]) -> bool:
    return name in known and known[name].is_switch and value.lower() in _TRUTH


def _plain_switch(name: str, value: str, setting: Setting) -> str:
    """`--sync-bn false` is `--no-sync-bn`, and `--no-sync-bn false` is `--sync-bn`."""
    is_on = _TRUTH[value.lower()] != name.startswith("--no-")
    return flag(setting.name if is_on else f"no_{setting.name}")


def _not_for_switch(name: str, value: str) -> UsageError:
    return UsageError(f"{name} takes true, false or no value, and got {shown(value)}.")


def _listed(value: str) -> list[str] | None:
    """The items of `[0.5, 1.0]`, which is how W&B's agent writes a list."""
    if value.startswith("[") and value.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(map(str, ast.literal_eval(value)))
    return None


def _respelled(token: str, known: Mapping[str, Setting]) -> Sequence[str]:
    """One flag, with any `=value`, in today's spelling."""
    name, equals, value = token.partition("=")
    name = name.replace("_", "-")
    if name not in known and ALIASES.get(name) in known:
        name = ALIASES[name]
    if name in EXPANSIONS and EXPANSIONS[name][0] in known:
        return EXPANSIONS[name]
    if name in REPLACED:
        raise UsageError(f"{name} is not a Lockstep flag. {REPLACED[name]}")
    if name not in known:
        raise UsageError(f"Unknown flag {name}.{suggestion(name, known)} --help lists the flags.")
    if _is_switch_and_value(name, value, known):
        return [_plain_switch(name, value, known[name])]
    if equals and known[name].is_switch and not (value == "None" and known[name].default is None):
        raise _not_for_switch(name, value)
    if known[name].takes_several and (items := _listed(value)) is not None:
        return [name, *items]
    return [name + equals + value]


def _current_tokens(argv: Iterable[str], known: Mapping[str, Setting]) -> list[str]:
    tokens: list[str] = []
    for token in argv:
        if token in ("-h", "--help"):
            return ["--help"]
        if _FLAG.fullmatch(token):
            tokens += _respelled(token, known)
        elif tokens and _is_switch_and_value(tokens[-1], token, known):
            tokens[-1] = _plain_switch(tokens[-1], token, known[tokens[-1]])
        elif tokens and tokens[-1] in known and known[tokens[-1]].is_switch and not token.strip():
            raise _not_for_switch(tokens[-1], token)
        else:
            tokens.append(token)
    return tokens


def _for_tyro(token: str, known: Mapping[str, Setting]) -> str:
    """tyro wants a value after a switch that may be None."""
    if token in known and known[token].kind == bool | None:
        positive = flag(known[token].name)
        return f"{positive}={token == positive}"
    return token


def _cause(complaint: str) -> str:
    """The sentence inside tyro's coloured box."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", complaint)
    lines = [line.strip("│ ") for line in plain.splitlines() if line.startswith("│") and "─" not in line]
    cause = " ".join(line for line in lines if "--help" not in line) or plain.strip()
    if match := _WRONG_TYPE.match(cause):
        cause = f"{match[1]} takes {match[2]}, and got {match[3] or 'nothing'}."
    cause = re.sub(r"'None', |, 'None'(?=\))", "", cause)
    return cause if len(cause) <= _LONGEST_CAUSE else f"{cause[:100]} ... {cause[-200:]}"


def _by_tyro(fields: list[Any], args: list[str], *, command: str, description: str | None) -> Any:
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(
                dataclasses.make_dataclass("Flags", fields),
                args=args,
                prog=f"lockstep {command}",
                description=description,
                config=(tyro.conf.OmitArgPrefixes,),
            )
    except SystemExit as stop:
        if not stop.code:
            raise
        raise UsageError(f"{_cause(complaint.getvalue())} (--help lists the flags and their values.)") from None


def split_flags(command_settings: type, argv: Iterable[str]) -> tuple[list[str], list[str]]:
    """The flags that `command_settings` has, each with its values, and all others."""
    known = {*_known_flags(command_settings), "-h", "--help"}
    own: list[str] = []
    others: list[str] = []
    current = others
    for token in argv:
        if _FLAG.fullmatch(token):
            current = own if token.partition("=")[0].replace("_", "-") in known else others
        if token != "--":
            current.append(token)
    return own, others


def parse_flags(command_settings: type, argv: Iterable[str], command: str) -> dict[str, Any]:
    """The values that `argv` gives to the fields of `command_settings`, and no defaults."""
    known = _known_flags(command_settings)
    tokens = _current_tokens(argv, known)
    if tokens == ["--help"]:
        # One sub-parser a group gives --help its sections, while the flags stay flat.
        groups = [(re.sub("[ -]", "_", str(group.__doc__).lower()), group) for group in command_settings.__bases__]
        _by_tyro(groups, tokens, command=command, description=command_settings.__doc__)
    settings = settings_of(command_settings)
    takes_paths = any(setting.is_positional for setting in settings.values())
    tokens = with_rows_joined(tokens, known, takes_paths=takes_paths)
    gathered = {}
    if "more_checkpoints" in settings:
        tokens, more = without_more_checkpoints(tokens, known, takes_paths=takes_paths)
        gathered = {"more_checkpoints": more} if more else {}
    given = {known[name].name for token in tokens if (name := token.partition("=")[0]) in known}
    # tyro's time goes by the fields that it is shown, so it is shown only those that were given.
    fields = [
        (field.name, field.type, field.default)
        for field in dataclasses.fields(command_settings)
        if field.name in given or settings[field.name].is_positional
    ]
    parsed = _by_tyro(fields, [_for_tyro(token, known) for token in tokens], command=command, description=None)
    return {name: with_checked_texts(value, settings[name]) for name, value in (vars(parsed) | gathered).items()}

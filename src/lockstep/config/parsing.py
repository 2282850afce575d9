"""Turns a command line, a recipe's keys or the keywords of `fit` into values of the settings' types."""

import ast
import contextlib
import csv
import functools
import io
import itertools
import os
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

from lockstep.config.aliases import ALIASES, EXPANSIONS, REPLACED
from lockstep.config.fields import Mark, Setting, flag, settings_of
from lockstep.config.help import format_help
from lockstep.config.objects import short_repr
from lockstep.config.task_kinds import TASK_KINDS
from lockstep.formats.ownership import is_folds_folder, is_model_folder, is_run_folder
from lockstep.support.console import log
from lockstep.support.errors import UsageError, suggestion
from lockstep.support.files import is_url

# In bytes, as Linux has them. Past these, even asking whether a file exists is an error.
_LONGEST_PATH = 4095
_LONGEST_NAME = 255

_CHECKPOINT = "checkpoint"  # its further values go in a second field, or it would swallow the paths after it

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_FLAG = re.compile(r"(?!-(?i:inf|infinity|nan)$)--?[A-Za-z][\w-]*(=.*)?", re.DOTALL)
_SEE_HELP = "(--help lists the flags and their values.)"


def _refuse_empty(text: str, setting: Setting) -> None:
    if text.strip() or Mark.FREE_TEXT in setting.marks:
        return
    subject = f"One of the {setting.name}" if setting.is_positional else setting.spelling
    raise UsageError(f"{subject} is empty, as it would be from a variable that is not set. Give a value, or remove it.")


def _encode(text: str, setting: Setting) -> bytes:
    try:
        encoded = os.fsencode(text) if setting.is_path else text.encode(errors="replace")
    except UnicodeEncodeError as error:
        raise UsageError(f"{setting.spelling} holds {text[error.start]!a}, which no path can. Remove it.") from None
    if b"\0" in encoded:
        raise UsageError(f"{setting.spelling} holds a NUL character. Remove it.")
    return encoded


def _refuse_overlong(text: str, setting: Setting) -> None:
    encoded = _encode(text, setting)
    if len(encoded) > _LONGEST_PATH:
        raise UsageError(f"{setting.spelling} is {len(encoded):,} bytes long. Give at most {_LONGEST_PATH:,}.")
    longest_name = max(map(len, encoded.split(b"/")))
    is_local = setting.is_path and not is_url(text)
    if is_local and longest_name > _LONGEST_NAME and not os.path.lexists(text):  # some file systems allow more
        raise UsageError(
            f"{setting.spelling} holds a name of {longest_name:,} bytes, and a file's name has at most "
            f"{_LONGEST_NAME}. Shorten it."
        )


def _with_home(path: str, setting: Setting) -> str:
    """A shell leaves the ~ alone in `--json=~/a.json` and in quotes, and a recipe never meets a shell."""
    expanded = os.path.expanduser(path)
    if not expanded.startswith("~"):
        return expanded
    first, separator, _ = path.partition(os.sep)
    if separator and not os.path.lexists(first):
        raise UsageError(
            f"{setting.spelling} {path} starts with {first}, which is no user's home. For your own, write ~/ first."
        )
    # A name such as ~draft.csv. pathlib would take it for a user's, and positional paths are printed as typed.
    return path if setting.is_positional else os.path.abspath(path)


def check_text(text: str, setting: Setting) -> str:
    _refuse_empty(text, setting)
    if Mark.FREE_TEXT in setting.marks:
        return text
    _refuse_overlong(text, setting)
    return _with_home(text, setting) if setting.is_path else text


def check_texts(value: Any, setting: Setting) -> Any:
    if isinstance(value, tuple):
        return tuple(check_texts(item, setting) for item in value)
    return check_text(value, setting) if isinstance(value, str) else value


def join_row(values: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(values)
    return text.getvalue()


def split_row(row: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([" ".join(row.splitlines())]), [])]


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, UnionType) else (kind,)


def _describe_type(kind: Any) -> str:
    """The type, in the words of --help."""
    if len(alternatives := _alternatives(kind)) > 1:
        return " or ".join(_describe_type(one) for one in alternatives if one is not NoneType)
    parts = typing.get_args(kind)
    if typing.get_origin(kind) is typing.Literal:
        return " or ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    if typing.get_origin(kind) is not tuple:
        return kind.__name__.upper()
    if parts[-1] is Ellipsis:
        return f"a list of {_describe_type(parts[0])}"
    return f"[{', '.join(map(_describe_type, parts))}]"


def _as_text(value: Any) -> str:
    """As it would be typed. So 90 serves as a --max-time, and a Path or a NumPy number for what it shows."""
    is_local_path = isinstance(value, os.PathLike) and not is_url(value)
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
        return join_row(words)
    return words if setting.takes_several or len(words) != 1 else words[0]


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _convert(value: Any, setting: Setting) -> Any:
    try:
        typed = _as_typed(value, setting)
        if isinstance(typed, str) and str in _alternatives(setting.kind):
            return typed  # pydantic would refuse a file's name that is not UTF-8
        return _adapter(setting.kind).validate_python(typed)
    except ValueError as error:
        if setting.is_switch:
            raise UsageError(f"{setting.name} is {short_repr(value)}. Write true or false.") from None
        faults = [fault["input"] for fault in getattr(error, "errors", list)() if fault["type"] == "literal_error"]
        if setting.takes_several and faults:
            value = faults[0]
        elif isinstance(value, list) and len(value) == 1:
            value = value[0]
        got = "nothing" if value == [] else short_repr(value)
        raise UsageError(f"{setting.spelling} takes {_describe_type(setting.kind)}, and got {got}.") from None


def parse_mapping(command_settings: type, values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """The keys may be aliases, as flags may. A value of None counts as not given."""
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
            parsed[name] = check_texts(_convert(value, known[name]), known[name])
        except UsageError as error:
            raise UsageError(f"{origin}: {error}") from None
    return parsed


def _list_flags(command_settings: type) -> dict[str, Setting]:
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
    return UsageError(f"{name} takes true, false or no value, and got {short_repr(value)}.")


def _parse_list(value: str) -> list[str] | None:
    """The items of `[0.5, 1.0]`, which is how W&B's agent writes a list."""
    if value.startswith("[") and value.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(map(str, ast.literal_eval(value)))
    return None


def _respell(token: str, known: Mapping[str, Setting]) -> Sequence[str]:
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
    if known[name].takes_several and (items := _parse_list(value)) is not None:
        return [name, *items]
    return [name + equals + value]


def _respell_all(argv: Iterable[str], known: Mapping[str, Setting]) -> list[str]:
    tokens: list[str] = []
    for token in argv:
        if _FLAG.fullmatch(token):
            tokens += _respell(token, known)
        elif tokens and _is_switch_and_value(tokens[-1], token, known):
            tokens[-1] = _plain_switch(tokens[-1], token, known[tokens[-1]])
        elif tokens and tokens[-1] in known and known[tokens[-1]].is_switch and not token.strip():
            raise _not_for_switch(tokens[-1], token)
        else:
            tokens.append(token)
    return tokens


def _group_by_flag(tokens: Sequence[str], known: Mapping[str, Setting]) -> list[tuple[str, list[str]]]:
    """Each flag with the words that follow it. Those before any flag, or after `--`, are under no name."""
    words: list[str] = []
    groups = [("", words)]
    for token in tokens:
        name, equals, value = token.partition("=")
        if name in known:
            groups.append((name, words := [value] if equals else []))
        elif token == "--":
            groups.append(("", words := []))
        else:
            words.append(token)
    return groups


def _holds_models(word: str) -> bool:
    folder = Path(os.path.expanduser(word))
    return bool(word) and (is_run_folder(folder) or is_model_folder(folder) or is_folds_folder(folder))


def _count_values(setting: Setting, words: Sequence[str], *, takes_paths: bool) -> int:
    """How many of the words after a flag are its own. Where paths may follow, a list of models takes only models."""
    if setting.is_switch:
        return int(words[:1] == ["None"] and setting.default is None)
    if setting.name == _CHECKPOINT and takes_paths:
        return 1 + len(list(itertools.takewhile(_holds_models, words[1:])))
    is_a_list = setting.takes_several or setting.name == _CHECKPOINT or (Mark.ROW in setting.marks and not takes_paths)
    return len(words) if is_a_list else 1


def _gather_words(
    groups: Sequence[tuple[str, list[str]]], known: Mapping[str, Setting], *, takes_paths: bool
) -> tuple[dict[str, list[str]], list[str]]:
    """The words of each setting, and those of none. The last flag counts, but a row's values add up."""
    tasks = [word for name, words in groups if name == "--task" for word in words[:1]]
    adds_up = any(TASK_KINDS[task].has_several_columns for task in tasks[-1:] if task in TASK_KINDS)
    by_name: dict[str, list[str]] = {}
    others: list[str] = []
    for name, words in groups:
        if not name:
            others += words
            continue
        setting = known[name]
        count = _count_values(setting, words, takes_paths=takes_paths)
        own = words[:count] or ([str(name == flag(setting.name))] if setting.is_switch else [])
        others += words[count:]
        if by_name.get(setting.name) == [] and not setting.takes_several:
            continue  # its value was missing, which a repeat must not hide
        if setting.name in by_name and Mark.ROW in setting.marks:
            if adds_up or setting.name != "label_column":
                own = list(dict.fromkeys([*by_name[setting.name], *own]))
            elif not takes_paths:
                log.warning(f"{name} is given twice, and the last one counts. For several columns, write {name} A B.")
        elif setting.name in by_name and setting.name == _CHECKPOINT:
            log.warning(f"{name} is given twice, and the last one counts. To average, write {name} A B.")
        if Mark.ROW in setting.marks and len(own) > 1 and not all(map(str.strip, own)):
            raise UsageError(f"One value of {name} is empty. Give a value, or remove it.")
        by_name[setting.name] = own
    return by_name, others


def split_flags(command_settings: type, argv: Iterable[str]) -> tuple[list[str], list[str]]:
    """The flags that `command_settings` has, each with its values, and all others."""
    known = {*_list_flags(command_settings), "-h", "--help"}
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
    known = _list_flags(command_settings)
    argv = list(argv)
    if asking := list(itertools.dropwhile(lambda token: token not in ("-h", "--help"), argv)):
        topic = next((word for word in asking[1:2] if not word.startswith("-")), None)
        print(format_help(command_settings, command, topic))
        raise SystemExit(0)
    tokens = _respell_all(argv, known)
    settings = settings_of(command_settings)
    positional = [name for name, setting in settings.items() if setting.is_positional]
    words, others = _gather_words(_group_by_flag(tokens, known), known, takes_paths=bool(positional))
    if others and not positional:
        raise UsageError(f"{short_repr(others[0])} belongs to no flag. {_SEE_HELP}")
    words |= dict.fromkeys(positional, others)
    if len(words.get(_CHECKPOINT, ())) > 1:
        words |= {_CHECKPOINT: words[_CHECKPOINT][:1], "more_checkpoints": words[_CHECKPOINT][1:]}
    try:
        typed = {name: _convert(own, settings[name]) for name, own in words.items()}
    except UsageError as error:
        raise UsageError(f"{error} {_SEE_HELP}") from None
    return {name: check_texts(value, settings[name]) for name, value in typed.items()}

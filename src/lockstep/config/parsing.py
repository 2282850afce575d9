"""Turns a command line, a recipe's keys or the keywords of `fit` into values of the settings' types."""

import ast
import contextlib
import csv
import dataclasses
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

import tyro

from lockstep.config.aliases import ALIASES, EXPANSIONS, REPLACED
from lockstep.config.fields import Mark, Setting, flag, settings_of
from lockstep.config.objects import shown
from lockstep.config.settings import TrainSettings
from lockstep.config.task_kinds import TASK_KINDS
from lockstep.formats.ownership import is_folds_folder, is_model_folder, is_run_folder
from lockstep.support.console import log
from lockstep.support.errors import UsageError, suggestion

# In bytes, as Linux has them. Past these, even asking whether a file exists is an error.
_LONGEST_PATH = 4095
_LONGEST_NAME = 255

_CHECKPOINT = "--checkpoint"

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_FLAG = re.compile(r"(?!-(?i:inf|infinity|nan)$)--?[A-Za-z][\w-]*(=.*)?", re.DOTALL)
_LONGEST_CAUSE = 400
_WRONG_TYPE = re.compile(r"Error parsing (\S+): no type matching (?:\{None\}\|)?(.+?) could be \w+ from \[(.*?)\]")


def _refuse_empty(text: str, setting: Setting) -> None:
    if text.strip() or Mark.FREE_TEXT in setting.marks:
        return
    subject = f"One of the {setting.name}" if setting.is_positional else setting.spelling
    raise UsageError(f"{subject} is empty, as it would be from a variable that is not set. Give a value, or remove it.")


def _encoded(text: str, setting: Setting) -> bytes:
    try:
        encoded = os.fsencode(text) if setting.is_path else text.encode(errors="replace")
    except UnicodeEncodeError as error:
        raise UsageError(f"{setting.spelling} holds {text[error.start]!a}, which no path can. Remove it.") from None
    if b"\0" in encoded:
        raise UsageError(f"{setting.spelling} holds a NUL character. Remove it.")
    return encoded


def _refuse_overlong(text: str, setting: Setting) -> None:
    encoded = _encoded(text, setting)
    if len(encoded) > _LONGEST_PATH:
        raise UsageError(f"{setting.spelling} is {len(encoded):,} bytes long. Give at most {_LONGEST_PATH:,}.")
    longest_name = max(map(len, encoded.split(b"/")))
    is_local = setting.is_path and "://" not in text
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


def checked_text(text: str, setting: Setting) -> str:
    _refuse_empty(text, setting)
    if Mark.FREE_TEXT in setting.marks:
        return text
    _refuse_overlong(text, setting)
    return _with_home(text, setting) if setting.is_path else text


def with_checked_texts(value: Any, setting: Setting, *, is_stored: bool = False) -> Any:
    """The first release took blank texts, and stored them."""
    if isinstance(value, tuple):
        return tuple(with_checked_texts(item, setting, is_stored=is_stored) for item in value)
    if not isinstance(value, str) or (is_stored and not value.strip()):
        return value
    return checked_text(value, setting)


def without_empty_texts(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The first release took an empty text for a setting that was not given."""
    known = settings_of(TrainSettings)
    return {name: None if value == "" and known[name].default is None else value for name, value in stored.items()}


def joined_row(values: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(values)
    return text.getvalue()


def cells_of_row(row: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([" ".join(row.splitlines())]), [])]


def _by_flag(tokens: Sequence[str], known: Mapping[str, Setting]) -> list[list[str]]:
    """Each flag with the words that follow it. The first group has those before any flag."""
    groups: list[list[str]] = [[]]
    for token in tokens:
        if token.partition("=")[0] in known:
            groups.append([])
        groups[-1].append(token)
    return groups


def _name_and_values(group: Sequence[str]) -> tuple[str, list[str]]:
    name, equals, value = group[0].partition("=")
    return name, [value, *group[1:]] if equals else list(group[1:])


def with_rows_joined(tokens: Sequence[str], known: Mapping[str, Setting], *, takes_paths: bool) -> list[str]:
    """`--label-column a b` becomes `--label-column=a,b`.

    So does `--label-column a --label-column b`, under a task that takes several. Otherwise the last flag counts.
    """
    start, *groups = _by_flag(tokens, known)
    tasks = [values for name, values in map(_name_and_values, groups) if name == "--task"]
    adds_up = bool(tasks) and any(TASK_KINDS[task].has_several_columns for task in tasks[-1] if task in TASK_KINDS)
    so_far: dict[str, list[str]] = {}
    for group in groups:
        name, values = _name_and_values(group)
        if takes_paths or Mark.ROW not in known[name].marks:
            continue
        if adds_up:
            values = list(dict.fromkeys([*so_far.get(name, []), *values]))
        elif name in so_far:
            log.warning(f"{name} is given twice, and the last one counts. For several columns, write {name} A B.")
        so_far[name] = values
        if len(values) > 1:
            if not all(map(str.strip, values)):
                raise UsageError(f"One value of {name} is empty. Give a value, or remove it.")
            group[:] = [f"{name}={joined_row(values)}"]
    return [*start, *itertools.chain(*groups)]


def _holds_models(word: str) -> bool:
    folder = Path(os.path.expanduser(word))
    return bool(word) and (is_run_folder(folder) or is_model_folder(folder) or is_folds_folder(folder))


def without_more_checkpoints(
    tokens: Sequence[str], known: Mapping[str, Setting], *, takes_paths: bool
) -> tuple[list[str], tuple[str, ...]]:
    """Takes out the values of --checkpoint after its first. Where paths may follow, those are the folders of models."""
    start, *groups = _by_flag(tokens, known)
    own = [group for group in groups if _name_and_values(group)[0] == _CHECKPOINT]
    if len(own) > 1:
        log.warning(f"{_CHECKPOINT} is given twice, and the last one counts. To average, write {_CHECKPOINT} A B.")
    more: list[str] = []
    for group in own:
        following = _name_and_values(group)[1][1:]
        more = list(itertools.takewhile(_holds_models, following)) if takes_paths else following
        first = len(group) - len(following)
        del group[first : first + len(more)]
    return [*start, *itertools.chain(*groups)], tuple(more)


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

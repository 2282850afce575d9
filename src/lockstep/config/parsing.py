"""Turns flags, recipes and keyword arguments into checked values, all through one parser."""

import ast
import contextlib
import dataclasses
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tyro

from lockstep.config.legacy import ALIASES, EXPANSIONS, REPLACED
from lockstep.config.recipe import find_recipe, read_recipe
from lockstep.errors import UsageError, suggestion

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_PATHS = {"data", "val_data", "train_list", "train_root", "val_list", "val_root", "image_root", "class_map"}
_PATHS |= {"model", "initial_checkpoint", "model_code", "detector", "word_vectors", "cache_dir"}
# A flag that changes one of these takes with it the recipe's keys that only made sense beside the old value.
_FOLLOWERS = {
    "crop": ("scale", "pad"),
    "sched": ("decay_milestones",),
    "cache": ("cache_size",),
    "data": ("num_classes", "val_fraction"),
}
_FLAG = re.compile(r"--?[A-Za-z][\w-]*(=.*)?", re.DOTALL)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _types(settings: type) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(settings)}


def _is_switch(kind: Any) -> bool:
    """One that may be None is decided by Lockstep when it is not given."""
    return kind in (bool, bool | None)


def _switches(settings: type) -> dict[str, str]:
    """Every flag of `settings`, with the field that it sets."""
    types = _types(settings)
    flags = {flag(name): name for name in types if name not in ("paths", "runs")}
    return flags | {flag(f"no_{name}"): name for name, kind in types.items() if _is_switch(kind)}


def _current_flags(settings: type, argv: Iterable[str]) -> tuple[list[str], set[str]]:
    """`argv` in today's spelling, and the fields that it sets."""
    known, types = _switches(settings), _types(settings)
    tokens: list[str] = []
    for token in argv:
        if token in ("-h", "--help"):
            return ["--help"], set()
        if not _FLAG.fullmatch(token):
            if tokens and _is_switch(types.get(known.get(tokens[-1], ""))) and token.lower() in _TRUTH:
                tokens[-1] = _switch(known[tokens[-1]], _TRUTH[token.lower()] != tokens[-1].startswith("--no-"))
            else:
                tokens.append(token)
            continue
        name, equals, value = token.partition("=")
        name = name.replace("_", "-")
        if name not in known and ALIASES.get(name) in known:
            name = ALIASES[name]
        if name in EXPANSIONS and EXPANSIONS[name][0] in known:
            tokens += EXPANSIONS[name]
        elif name in REPLACED:
            raise UsageError(f"{name} is not a Lockstep flag. {REPLACED[name]}")
        elif name not in known:
            raise UsageError(f"Unknown flag {name}.{suggestion(name, known)} --help lists the flags.")
        elif equals and _is_switch(types[known[name]]) and value.lower() in _TRUTH:
            tokens.append(_switch(known[name], _TRUTH[value.lower()] != name.startswith("--no-")))
        else:
            tokens.append(name + equals + value)
    given = {known[name] for token in tokens if (name := token.partition("=")[0]) in known}
    # tyro wants a value after a switch that may be None.
    valued = {
        switch: f"{flag(name)}={switch == flag(name)}" for switch, name in known.items() if types[name] == bool | None
    }
    return [valued.get(token, token) for token in tokens], given


def _switch(name: str, on: bool) -> str:
    return flag(name if on else f"no_{name}")


def parse_flags(settings: type, argv: Iterable[str], command: str) -> dict[str, Any]:
    """The values that `argv` gives to fields of `settings`, and no defaults."""
    tokens, given = _current_flags(settings, argv)
    # One sub-parser a group gives --help its sections, while the flags stay flat.
    groups = [(str(group.__doc__).lower().replace(" ", "_").replace("-", "_"), group) for group in settings.__bases__]
    grouped = dataclasses.make_dataclass("Flags", groups)
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            parsed: Any = tyro.cli(
                grouped,
                args=tokens,
                prog=f"lockstep {command}",
                description=settings.__doc__,
                config=(tyro.conf.OmitArgPrefixes,),
            )
    except SystemExit as stop:
        if not stop.code:
            raise
        plain = re.sub(r"\x1b\[[0-9;]*m", "", complaint.getvalue())
        lines = [line.strip("│ ") for line in plain.splitlines() if line.startswith("│") and "─" not in line]
        cause = " ".join(line for line in lines if "--help" not in line) or plain.strip()
        if match := re.match(
            r"Error parsing (\S+): no type matching (?:\{None\}\|)?(.+?) could be \w+ from \[(.*?)\]", cause
        ):
            cause = f"{match[1]} takes {match[2]}, and got {match[3] or 'nothing'}."
        raise UsageError(f"{cause} (--help lists the flags and their values.)") from None
    values = {name: value for group, _ in groups for name, value in vars(getattr(parsed, group)).items()}
    return {name: value for name, value in values.items() if name in given or name in ("paths", "runs")}


def parse_mapping(settings: type, values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Checks a recipe's keys or a function's keyword arguments by spelling them as flags."""
    types = _types(settings)
    argv: list[str] = []
    for key, value in values.items():
        name = key if key in types else ALIASES.get(flag(key), key).lstrip("-").replace("-", "_")
        if name not in types:
            remedy = f" {REPLACED[flag(key)]}" if flag(key) in REPLACED else suggestion(key, types)
            raise UsageError(f"{origin}: unknown setting {key!r}.{remedy} The settings are named as the flags.")
        if value is None:
            continue
        if _is_switch(types[name]):
            if str(value).lower() not in _TRUTH:
                raise UsageError(f"{origin}: {key} is {value!r}. Write true or false.")
            argv.append(_switch(name, _TRUTH[str(value).lower()]))
        elif isinstance(value, Mapping):
            argv += [flag(name), *(f"{item}={literal!r}" for item, literal in value.items())]
        elif isinstance(value, list | tuple):
            argv += [flag(name), *map(str, value)]
        else:
            argv.append(f"{flag(name)}={value}")
    try:
        return parse_flags(settings, argv, "train")
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from None


def with_recipe(settings: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` on top of the recipe that it names."""
    values = dict(given)
    name = values.pop("config", None)
    if name is None:
        return values
    path = find_recipe(name)
    recipe = parse_mapping(settings, read_recipe(path), str(path))
    if "config" in recipe:
        raise UsageError(f"{path}: a recipe cannot name another. Copy the settings that you need into it.")
    require_code_flag(recipe.pop("model_code", None), values.get("model_code"), path)
    for leader, followers in _FOLLOWERS.items():
        if leader in values and values[leader] != recipe.get(leader, values[leader]):
            recipe = {key: value for key, value in recipe.items() if key not in followers}
    if values.keys() & {"val_data", "val_list", "val_split"}:
        recipe.pop("val_fraction", None)
    return recipe | values


def require_code_flag(stored: str | None, given: str | None, path: Path) -> None:
    if stored and not given:
        raise UsageError(
            f"{path} needs the Python file {stored}, and Lockstep runs no code that a file names. "
            "If you trust that code, give its path as --model-code."
        )


def with_absolute_paths(given: Mapping[str, Any]) -> dict[str, Any]:
    """Makes config.yaml and checkpoints mean the same from any working folder."""
    values = dict(given)
    for name in _PATHS:
        value = values.get(name)
        # A folder that happens to be called resnet18 must not hide the model of that name.
        is_name = name == "model" and value and os.sep not in value and not os.path.isfile(value)
        if value and not is_name and os.path.exists(os.path.expanduser(value)):
            values[name] = os.path.abspath(os.path.expanduser(value))
    return values


def literal_arguments(pairs: Sequence[str], name: str) -> dict[str, Any]:
    """KEY=VALUE pairs, where a value that is no Python literal is a string."""
    arguments = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise UsageError(f"{flag(name)} takes KEY=VALUE pairs, and got {pair!r}.")
        try:
            arguments[key] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            arguments[key] = text
    return arguments


def parse_duration(text: str) -> float:
    """Seconds, from 3600, 90m, 4h, 2d or HH:MM:SS."""
    seconds = 0.0
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text):
        seconds = float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    elif match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        seconds = sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    if seconds <= 0:
        raise UsageError(f"--max-time {text} is not a length of time. Write seconds, 90m, 4h or HH:MM:SS.")
    return seconds

"""Reads timm's command line and its args.yaml as its script does, abbreviations included."""

import argparse
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from lockstep.config.fields import flag
from lockstep.config.recipe import Value, spelled_values
from lockstep.errors import UsageError, suggestion
from lockstep.migration.timm_flags import FLAGS, OTHER_SPELLINGS, TimmFlag

_SWITCH_VALUES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MISPRINTS = {"/--data-dir": "--data-dir"}  # of timm's training guide


@dataclass(frozen=True)
class TimmCommand:
    given: dict[str, Any]
    unknown: dict[str, Value]  # keys of the file that are in no version of timm's script that Lockstep knows
    processes: int | None  # if it began with a launcher
    file: str | None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"In timm's flags, {message[:400]}. Give them as its train.py takes them.")


def _parser() -> _Parser:
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("data", nargs="?", default=None)
    parser.add_argument("-c", "--config")
    for name, own in FLAGS.items():
        if name == "data":
            continue
        spellings = [flag(name), *filter(None, [OTHER_SPELLINGS.get(name)])]
        if own.kind is bool:
            parser.add_argument(*spellings, dest=name, action="store_true")
            continue
        options: dict[str, Any] = {"type": str if own.kind is dict else own.kind, "nargs": own.count}
        parser.add_argument(*spellings, dest=name, const="inductor" if own.count == "?" else None, **options)
    return parser


def _typed(value: Value, own: TimmFlag) -> Any:
    if value is None:
        return None
    if own.kind is bool:
        return _SWITCH_VALUES[str(value).lower()]
    convert = str if own.kind is dict else own.kind
    if isinstance(value, list):
        return [convert(item) for item in value]
    return [convert(value)] if own.count not in (None, "?") else convert(value)


def _from_file(path: Path) -> tuple[dict[str, Any], dict[str, Value]]:
    """The values that timm knows, and the others."""
    written = spelled_values(path, mapping_keys=[name for name, own in FLAGS.items() if own.kind is dict])
    known = {}
    for name in written.keys() & FLAGS.keys():
        try:
            known[name] = _typed(written[name], FLAGS[name])
        except (KeyError, ValueError):
            kind = FLAGS[name].kind.__name__
            raise UsageError(f"{path}: {name} must be of the type {kind}, and is {written[name]!r}. Mend it.") from None
    return known, {name: value for name, value in written.items() if name not in FLAGS}


def _without_launcher(words: list[str]) -> tuple[list[str], int | None]:
    """The script's own flags, and the number of processes if the line gives it."""
    names = [Path(word).name for word in words]
    if "distributed_train.sh" in names[:-1]:
        count, *rest = words[names.index("distributed_train.sh") + 1 :]
        return (rest, int(count)) if count.isdecimal() else ([count, *rest], None)
    if "train.py" not in names:
        return words, None
    script = names.index("train.py")
    counts = re.findall(r"--(?:nproc[-_]per[-_]node|nnodes)[= ](\d+)", " ".join(words[:script]))
    return words[script + 1 :], math.prod(map(int, counts)) if counts else None


def read_command(words: Sequence[str], file: str | None) -> TimmCommand:
    """`words` may begin with a launcher and the script. Flags beat the file, as in timm."""
    words, processes = _without_launcher([_MISPRINTS.get(word, word) for word in words])
    parsed, strays = _parser().parse_known_args(words)
    if strays:
        raise UsageError(
            f"{strays[0][:100]} is not a flag of timm's train.py.{suggestion(strays[0], map(flag, FLAGS))} Remove it."
        )
    given = {name: value for name, value in vars(parsed).items() if value is not None}
    if file is None and given.get("data", "").endswith((".yaml", ".yml")):
        file = given.pop("data")
    config = given.pop("config", None)
    if config and file:
        raise UsageError(f"{file} and --config {config} are two files of timm's settings. Give one.")
    from_file, unknown = _from_file(Path(path)) if (path := config or file) else ({}, {})
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in (from_file | given).items()}
    return TimmCommand(values, unknown, processes=processes, file=path)

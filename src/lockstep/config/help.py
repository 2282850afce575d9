"""`--help`, from the settings' own words. That of `train` is one screen, and its other flags come by topic."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

from lockstep.config.fields import Setting, flag, meanings, settings_of
from lockstep.config.settings import TrainSettings
from lockstep.support.errors import UsageError, suggestion
from lockstep.support.files import list_bundled

ALL = "all"
_EXAMPLES = """\
  lockstep train --config finetune --data photos --output runs/pets --resume auto
  lockstep train --config finetune-best --task multilabel --data labels.csv
  accelerate launch -m lockstep.train --model resnet50 --data imagenet --epochs 90"""
_MOST_NEEDED = {
    "data": "Class folders, a table, .npz, Parquet or shards",
    "config": "A recipe, or your own YAML file of flags",
    "model": "From `lockstep models`, or USER/NAME on the Hub",
    "pretrained": "Start from its published weights",
    "task": "classification, multilabel, regression or grounding",
    "output": "The run folder",
    "resume": "'auto' continues the run in --output",
    "epochs": "10 when fine-tuning, else 100",
    "img_size": "The input's side, in pixels",
    "batch_size": "Over all processes",
    "lr": "The peak learning rate",
    "val_data": "Else the val split of --data, or a tenth of it",
    "label_column": "The table's column or columns of labels",
    "group_column": "Keep its groups, such as patients, on one side",
    "folds": "Cross-validate",
    "initial_checkpoint": "Start from an earlier run's weights",
    "early_stop": "Stop after this many validations with no gain",
    "log_with": "wandb or tensorboard",
    "seed": "Decides every random draw",
    "dry_run": "Try an update, and estimate the time",
}
_MEANING_COLUMN = 28


def _wrap(text: str, first: str = "", indent: int = 0) -> str:
    width = min(max(shutil.get_terminal_size().columns, 80), 120)
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=" " * indent, break_on_hyphens=False)


def format_default(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "on" if value else "off"
    values = value if isinstance(value, tuple) else (value,)
    return " ".join(f"{item:.4g}" if isinstance(item, float) else str(item) for item in values)


def _format_flag(setting: Setting, meaning: str) -> str:
    spelling = setting.spelling
    if setting.default is True:
        spelling += f", {flag(f'no_{setting.name}')}"
    elif not setting.is_switch:
        spelling += "..." if setting.is_positional else " X..." if setting.takes_several else " X"
    return _wrap(meaning, f"  {spelling}  ".ljust(_MEANING_COLUMN), _MEANING_COLUMN)


def _describe_group(group: type) -> list[str]:
    lines = ["", f"{group.__doc__}:"]
    for name, meaning in meanings(group).items():
        setting = settings_of(group)[name]
        if setting.choices:
            meaning += f" Of: {', '.join(setting.choices)}."
        if setting.default is not False and (default := format_default(setting.default)):
            meaning += f" Default: {default}."
        if setting.is_flag or setting.is_positional:
            lines.append(_format_flag(setting, meaning))
    return lines


def _introduce_training(topics: Sequence[str]) -> list[str]:
    settings = settings_of(TrainSettings)
    return [
        *("", "Examples:", _EXAMPLES, ""),
        _wrap(", ".join(list_bundled("recipes")), "Recipes: ", 2),
        "",
        *(_format_flag(settings[name], meaning) for name, meaning in _MOST_NEEDED.items()),
        "",
        _wrap(f"For the other flags, give --help {ALL} or --help TOPIC: {', '.join(topics)}.", indent=2),
    ]


def format_help(command_settings: type, command: str, topic: str | None) -> str:
    """`topic` is a group's, or the start of a flag in it."""
    groups = {group.__name__.removesuffix("Settings").lower(): group for group in command_settings.__bases__}
    lines = [f"usage: lockstep {command} [FLAGS]", _wrap(str(command_settings.__doc__))]
    if topic is None and command_settings is TrainSettings:
        return "\n".join([*lines, *_introduce_training(list(groups))])
    wanted = (topic or ALL).lower().replace("-", "_")
    chosen = [group for name, group in groups.items() if wanted in (ALL, name)]
    chosen = chosen or [
        group for group in groups.values() if any(name.startswith(wanted) for name in settings_of(group))
    ]
    chosen = chosen or [group for name, group in groups.items() if name.startswith(wanted) or wanted.startswith(name)]
    if not chosen:
        raise UsageError(
            f"--help has no topic {topic}.{suggestion(wanted, groups)} Give {ALL}, or: {', '.join(groups)}."
        )
    return "\n".join([*lines, *(line for group in chosen for line in _describe_group(group))])

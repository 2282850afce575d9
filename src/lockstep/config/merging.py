"""Puts what the user gave on top of a recipe."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.config.fields import Follows, Mark, ReplacedBy, Setting, YieldsTo, settings_of
from lockstep.config.objects import names_object
from lockstep.config.recipe import find_recipe, open_recipe
from lockstep.config.settings import TrainSettings
from lockstep.config.texts import without_empty_texts
from lockstep.config.values import parse_mapping
from lockstep.errors import UsageError


def _replacing_keyword(setting: Setting, given: Mapping[str, Any]) -> str | None:
    replaced = setting.mark(ReplacedBy)
    return replaced.keyword if replaced and names_object(given.get(replaced.keyword)) else None


def refuse_replaced(given: Mapping[str, Any]) -> None:
    """Settings that would do nothing beside one of the caller's objects."""
    for name in given:
        if keyword := _replacing_keyword(settings_of(TrainSettings)[name], given):
            raise UsageError(f"{name}= does nothing with your own {keyword}=, which takes its place. Remove one.")


def _is_displaced(setting: Setting, recipe: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    follows = setting.mark(Follows)
    if follows and follows.leader in given.keys() & recipe.keys() and given[follows.leader] != recipe[follows.leader]:
        return True
    yields = setting.mark(YieldsTo)
    if yields and given.keys() & yields.rivals:
        return True
    return _replacing_keyword(setting, given) is not None


def with_recipe(command_settings: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` on top of the recipe that it names."""
    values = dict(given)
    recipe_name = values.pop("config", None)
    if recipe_name is None:
        return values
    path = find_recipe(recipe_name)
    written = open_recipe(path)
    recipe = parse_mapping(command_settings, written.values, str(path), is_stored=written.was_written_by_a_run)
    recipe = without_empty_texts(recipe)
    if "config" in recipe:
        raise UsageError(f"{path}: a recipe cannot name another. Copy the settings that you need into it.")
    require_code_flag(recipe.pop("model_code", None), values.get("model_code"), path)
    known = settings_of(command_settings)
    return {name: value for name, value in recipe.items() if not _is_displaced(known[name], recipe, values)} | values


def require_code_flag(stored: str | None, given: str | None, path: Path) -> None:
    if stored and not given:
        raise UsageError(
            f"{path} needs the Python file {stored}, and Lockstep runs no code that a file names. "
            "If you trust that code, give its path as --model-code."
        )


def _is_path(value: Any, setting: Setting) -> bool:
    if Mark.NAME_OR_PATH in setting.marks:
        # A folder that happens to be called resnet18 must not hide the model of that name.
        return os.sep in value or os.path.isfile(value)
    return Mark.PATH in setting.marks


def _absolute(value: Any, setting: Setting) -> Any:
    return os.path.abspath(value) if value and _is_path(value, setting) and os.path.exists(value) else value


def with_absolute_paths(given: Mapping[str, Any]) -> dict[str, Any]:
    """Makes config.yaml and checkpoints mean the same from any working folder."""
    values = dict(given)
    for name, value in given.items():
        absolute = functools.partial(_absolute, setting=settings_of(TrainSettings)[name])
        values[name] = tuple(map(absolute, value)) if isinstance(value, tuple) else absolute(value)
    return values

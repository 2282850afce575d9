"""Reads and writes recipes, which are flat YAML with the flags as keys, and puts what the user gave on top of one."""

import functools
import itertools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from lockstep.config.fields import Follows, Mark, ReplacedBy, Setting, YieldsTo, settings_of
from lockstep.config.objects import names_object
from lockstep.config.parsing import parse_mapping
from lockstep.config.settings import TrainSettings
from lockstep.formats.migrations import drop_retired, upgrade_settings
from lockstep.formats.ownership import RUN_CONFIG
from lockstep.support.errors import UsageError, suggestion
from lockstep.support.files import list_bundled, open_text, require_version, write_text

FORMAT_VERSION = 1
MAX_RECIPE_BYTES = 1 << 20
_ONLY_A_RUN_WRITES = {"format_version", "threads", "val_batch_size"}  # all three at once

Value = str | list[str] | None


def find_recipe(name: str) -> Path:
    recipes = list_bundled("recipes")
    if Path(name).is_file():
        return Path(name)
    if name in recipes:
        return recipes[name]
    raise UsageError(
        f"--config {name} is neither a file nor a recipe.{suggestion(name, recipes)} Recipes: {', '.join(recipes)}."
    )


def _measure_node(node: yaml.Node, sizes: dict[int, int]) -> int:
    if id(node) not in sizes:
        sizes[id(node)] = MAX_RECIPE_BYTES + 1  # a node that contains itself meets this, and counts as too large
        if isinstance(node, yaml.ScalarNode):
            sizes[id(node)] = len(node.value) + 1
        else:
            children = node.value if isinstance(node, yaml.SequenceNode) else itertools.chain(*node.value)
            sizes[id(node)] = 1 + sum(_measure_node(child, sizes) for child in children)
    return sizes[id(node)]


def _text(node: yaml.Node, where: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise UsageError(f"{where}: a recipe is flat. Write one 'flag: value' or 'flag: [a, b]' a line.")
    if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
        raise UsageError(f"{where}: the YAML tag {node.tag} is not allowed. Write a plain value.")
    return str(node.value)


def _value(node: yaml.Node, where: str, *, takes_pairs: bool) -> Value:
    if node.tag == "tag:yaml.org,2002:null":
        return None
    if "python" not in node.tag and isinstance(node, yaml.SequenceNode):
        return [_text(item, where) for item in node.value]
    if takes_pairs and isinstance(node, yaml.MappingNode):
        return [f"{_text(name, where)}={_text(item, where)}" for name, item in node.value]
    return _text(node, where)


def read_flat_yaml(path: Path, mapping_keys: Collection[str] = ()) -> dict[str, Value]:
    """As they are spelled, so that YAML cannot turn `no` into False or `1e-3` into a name."""
    too_large = UsageError(f"{path} is over the limit of 1 MB for a recipe, aliases expanded. Is it a recipe?")
    with open_text(path) as file:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise too_large
        text = file.read()
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if root is not None and _measure_node(root, {}) > MAX_RECIPE_BYTES:
            raise too_large
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML. Mend it:\n{error}") from error
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} holds no settings. Write one 'flag: value' a line.")
    values: dict[str, Value] = {}
    for key_node, node in root.value:
        where = f"{path}, line {key_node.start_mark.line + 1}"
        key = _text(key_node, where).lstrip("-").replace("-", "_")
        if key in values:
            raise UsageError(f"{where}: {key} is set twice. Keep one.")
        values[key] = _value(node, where, takes_pairs=key.endswith("kwargs") or key in mapping_keys)
    return values


def read_recipe(path: Path) -> dict[str, Value]:
    values = read_flat_yaml(path)
    was_written_by_a_run = values.keys() >= _ONLY_A_RUN_WRITES
    require_version(values.pop("format_version", str(FORMAT_VERSION)), str(FORMAT_VERSION), path)
    upgraded = upgrade_settings(values) if was_written_by_a_run else drop_retired(values)
    return {name: str(value) if isinstance(value, int | float) else value for name, value in upgraded.items()}


def format_recipe(values: Mapping[str, Any]) -> str:
    plain = {key: list(value) if isinstance(value, tuple) else value for key, value in sorted(values.items())}
    document = {"format_version": FORMAT_VERSION, **plain}
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def write_recipe(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, format_recipe(values))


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


def apply_recipe(command_settings: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` on top of the recipe that it names."""
    values = dict(given)
    recipe_name = values.pop("config", None)
    if recipe_name is None:
        return values
    path = find_recipe(recipe_name)
    recipe = parse_mapping(command_settings, read_recipe(path), str(path))
    if "config" in recipe:
        raise UsageError(f"{path}: a recipe cannot name another. Copy the settings that you need into it.")
    require_code_flag(recipe.pop("model_code", None), values.get("model_code"), path)
    return overlay(command_settings, recipe, values)


def overlay(command_settings: type, recipe: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    known = settings_of(command_settings)
    return {name: value for name, value in recipe.items() if not _is_displaced(known[name], recipe, given)} | dict(
        given
    )


def read_run_settings(run: Path) -> dict[str, Any]:
    return parse_mapping(TrainSettings, read_recipe(run / RUN_CONFIG), str(run / RUN_CONFIG))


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


def make_paths_absolute(given: Mapping[str, Any]) -> dict[str, Any]:
    """Makes config.yaml and checkpoints mean the same from any working folder."""
    values = dict(given)
    for name, value in given.items():
        absolute = functools.partial(_absolute, setting=settings_of(TrainSettings)[name])
        values[name] = tuple(map(absolute, value)) if isinstance(value, tuple) else absolute(value)
    return values

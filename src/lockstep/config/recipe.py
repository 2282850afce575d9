"""Reads and writes recipes: flat YAML with the flags as keys."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lockstep.config.settings import DEFAULT_TASK
from lockstep.config.task_kinds import task_kind
from lockstep.errors import UsageError, suggestion
from lockstep.files import open_text, require_version, write_text
from lockstep.resources import bundled

FORMAT_VERSION = 1
MAX_RECIPE_BYTES = 1 << 20
_ONLY_A_RUN_WRITES = {"format_version", "threads", "val_batch_size"}  # all three at once

Value = str | list[str] | None


@dataclass(frozen=True)
class Recipe:
    values: dict[str, Value]
    was_written_by_a_run: bool


def find_recipe(name: str) -> Path:
    recipes = bundled("recipes")
    if Path(name).is_file():
        return Path(name)
    if name in recipes:
        return recipes[name]
    raise UsageError(
        f"--config {name} is neither a file nor a recipe.{suggestion(name, recipes)} Recipes: {', '.join(recipes)}."
    )


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    if id(node) not in sizes:
        sizes[id(node)] = MAX_RECIPE_BYTES + 1  # a node that contains itself meets this, and counts as too large
        if isinstance(node, yaml.ScalarNode):
            sizes[id(node)] = len(node.value) + 1
        else:
            children = node.value if isinstance(node, yaml.SequenceNode) else itertools.chain(*node.value)
            sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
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


def spelled_values(path: Path, mapping_keys: Collection[str] = ()) -> dict[str, Value]:
    """As they are spelled, so that YAML cannot turn `no` into False or `1e-3` into a name."""
    too_large = UsageError(f"{path} is over the limit of 1 MB for a recipe, aliases expanded. Is it a recipe?")
    with open_text(path) as file:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise too_large
        text = file.read()
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if root is not None and _expanded_size(root, {}) > MAX_RECIPE_BYTES:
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


def open_recipe(path: Path) -> Recipe:
    values = spelled_values(path)
    was_written_by_a_run = values.keys() >= _ONLY_A_RUN_WRITES
    require_version(values.pop("format_version", str(FORMAT_VERSION)), str(FORMAT_VERSION), path)
    if not was_written_by_a_run:
        return Recipe(values, was_written_by_a_run=False)
    # It repeats that run, which knew nothing of the settings that were added since.
    former = task_kind(str(values.get("task") or DEFAULT_TASK)).former_values
    return Recipe({name: str(value) for name, value in former.items()} | values, was_written_by_a_run=True)


def read_recipe(path: Path) -> dict[str, Value]:
    return open_recipe(path).values


def recipe_text(values: Mapping[str, Any]) -> str:
    plain = {key: list(value) if isinstance(value, tuple) else value for key, value in sorted(values.items())}
    document = {"format_version": FORMAT_VERSION, **plain}
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def write_recipe(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, recipe_text(values))

"""The layers of docs/architecture.md."""

import ast
import graphlib

import pytest
from jobs import ROOT

from lockstep.cli import COMMANDS

PACKAGE = ROOT / "src/lockstep"
BASICS = {"support", "formats", "config"}
OF_A_TASK = {"engine.protocol", "tasks", "nets", "data", "data.sources"}
# What each folder may import beside itself. A subfolder that is listed is a layer of its own.
ALLOWED = {
    "support": set(),
    "formats": {"support"},
    "config": BASICS,
    "storage": BASICS,
    "nets": BASICS,
    "reporting": BASICS,
    "data": BASICS | {"data.augment"},
    "data.augment": BASICS | {"data"},
    "data.sources": BASICS | {"data", "data.sources.shards", "storage"},
    "data.sources.shards": BASICS | {"data", "data.augment", "data.sources", "storage"},
    "engine": BASICS | {"engine.hardware", "engine.hardware.fused", "engine.saving", "data.draws"},
    "engine.hardware": BASICS | {"engine.hardware.fused"},
    "engine.hardware.fused": {"support"},
    "engine.saving": BASICS | {"engine.protocol", "engine.hardware.ranks", "storage"},
    "tasks": BASICS | {"engine.protocol", "nets", "data.samples"},
    "tasks.grounding": BASICS | OF_A_TASK | {"storage"},
    "tasks.images": BASICS | OF_A_TASK | {"data.augment", "tasks.images.objectives"},
    "tasks.images.objectives": BASICS | {"engine.protocol", "nets", "data"},
    "tasks.images.use": BASICS | OF_A_TASK | {"engine.uncertainty", "tasks.images", "tasks.images.objectives"},
    "workflows": BASICS
    | OF_A_TASK
    | {"engine", "engine.hardware", "engine.saving", "tasks.images", "tasks.images.objectives", "reporting"},
}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def layer_of(module):
    """None for a command."""
    layers = [layer for layer in ALLOWED if f"{module}.".startswith(f"{layer}.")]
    return max(layers, key=len, default=None)


def imported_by(module):
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module} | {f"{node.module}.{alias.name}" for alias in node.names}
    return {name.removeprefix("lockstep.") for name in names if name.startswith("lockstep.")} & MODULES.keys()


@pytest.mark.parametrize("layer", ALLOWED)
def test_imports_point_one_way(layer):
    allowed = ALLOWED[layer] | {layer}
    modules = [module for module in MODULES if layer_of(module) == layer]
    wrong = [
        (module, imported)
        for module in modules
        for imported in imported_by(module)
        if imported not in allowed and layer_of(imported) not in allowed
    ]
    assert modules
    assert wrong == []


def test_every_folder_is_a_layer():
    folders = {name_of(path.parent) for path in MODULES.values() if path.parent != PACKAGE}
    assert folders == ALLOWED.keys()


def test_the_top_holds_only_the_commands_and_the_api():
    commands = {command.replace("-", "_") for command in COMMANDS}
    assert {module for module in MODULES if "." not in module} == commands | {"__init__", "__main__", "api", "cli"}


def test_no_import_is_circular_not_even_one_inside_a_function():
    order = graphlib.TopologicalSorter({module: imported_by(module) for module in MODULES}).static_order()
    assert set(order) == MODULES.keys()

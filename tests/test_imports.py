"""The layers of docs/architecture.md."""

import ast

import pytest
from jobs import ROOT

PACKAGE = ROOT / "src/lockstep"
BASICS = {"config", "console", "errors", "files", "generators", "kernels", "machine", "resources", "rows", "tensors"}
BASICS |= {"delivery", "outputs", "ownership", "recognition", "sizes", "folds_folder", "caches", "marks"}
# What each folder may import beside itself and the basics. A subfolder that is listed is a layer of its own.
ALLOWED = {
    "config": set(),
    "storage": set(),
    "nets": set(),
    "reporting": set(),
    "data": {"data.augment"},
    "data.augment": {"data"},
    "data.sources": {"data", "data.sources.shards", "storage"},
    "data.sources.shards": {"data", "data.augment", "data.sources", "storage"},
    "engine": {"engine.hardware", "engine.saving", "data.draws"},
    "engine.hardware": set(),
    "engine.saving": {"engine.protocol", "engine.hardware.ranks", "storage"},
    "tasks": {"engine.protocol", "nets", "data.reading"},
    "tasks.images": {"engine.protocol", "engine.uncertainty", "tasks", "nets", "data", "data.augment", "data.sources"},
    "tasks.grounding": {
        "engine.protocol",
        "tasks",
        "tasks.grounding.data",
        "tasks.grounding.nets",
        "nets",
        "data",
        "data.sources.photos",
        "storage",
    },
    "tasks.grounding.data": {"data"},
    "tasks.grounding.nets": {"nets"},
    "sweeps": {"data.reading", "engine", "engine.hardware", "tasks", "reporting"},
    "migration": {"nets"},
    "folds": {
        "engine",
        "engine.hardware",
        "engine.saving",
        "tasks",
        "tasks.images",
        "nets",
        "data",
        "data.sources",
        "reporting",
    },
}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def layer_of(module):
    """None for a command."""
    layers = [layer for layer in ALLOWED.keys() | BASICS if f"{module}.".startswith(f"{layer}.")]
    return max(layers, key=len, default=None)


def imported_by(module):
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module} | {f"{node.module}.{alias.name}" for alias in node.names}
    return {name.removeprefix("lockstep.") for name in names if name.startswith("lockstep.")} & MODULES.keys()


@pytest.mark.parametrize("layer", sorted(ALLOWED.keys() | BASICS))
def test_imports_point_one_way(layer):
    allowed = BASICS | ALLOWED.get(layer, set()) | {layer}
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

"""A resumed run keeps the values that it took from a bundled recipe, which an upgrade may have changed since."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.config.parsing import flag
from lockstep.console import log
from lockstep.engine.saving.resume import Resumed

# In state.json: the recipe's name, or None for a run with no bundled recipe. Version 0.1.0 wrote no such key.
_KEY = "recipe"


@dataclass(frozen=True)
class BundledRecipe:
    name: str
    supplied: frozenset[str]  # the settings that came from it, and not from a flag


def _may_come_from(resumed: Resumed, recipe: BundledRecipe) -> bool:
    """A checkpoint that does not say is taken to be resumed by the command that began it."""
    return resumed.saved.get(_KEY, recipe.name) == recipe.name


def without_own_recipe(
    given: Mapping[str, Any], recipe: BundledRecipe | None, resumed: Resumed | None
) -> Mapping[str, Any]:
    """`given`, less what the run's own recipe says today. A setting that is not given keeps the run's value."""
    if recipe is None or resumed is None or not _may_come_from(resumed, recipe):
        return given
    differences = []
    for name in sorted(recipe.supplied):
        offered = list(given[name]) if isinstance(given[name], tuple) else given[name]
        kept = resumed.saved["settings"].get(name)
        if offered not in (kept, None, "auto"):
            differences.append(f"{flag(name)} {kept} (the recipe has {offered})")
    if differences:
        log.warning(f"The run keeps its own values, where --config {recipe.name} differs: {'; '.join(differences)}.")
    return {name: value for name, value in given.items() if name not in recipe.supplied}


def recipe_record(recipe: BundledRecipe | None, resumed: Resumed | None) -> dict[str, str | None]:
    """What the run's checkpoints say of its recipe: the last bundled one whose values were applied."""
    if resumed is not None and _KEY not in resumed.saved:
        return {}  # a guess must not be stored as a fact
    if recipe is not None:
        return {_KEY: recipe.name}
    return {_KEY: resumed.saved[_KEY] if resumed else None}

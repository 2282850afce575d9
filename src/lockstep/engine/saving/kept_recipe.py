"""A resumed run keeps the values that it took from a bundled recipe, which an upgrade may have changed since."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.config.fields import flag
from lockstep.console import log
from lockstep.engine.saving.provenance import UNRECORDED, Resumed


@dataclass(frozen=True)
class BundledRecipe:
    name: str
    supplied: frozenset[str]  # the settings that came from it, and not from a flag


def _may_come_from(resumed: Resumed, recipe: BundledRecipe) -> bool:
    """A checkpoint that does not say is taken to be resumed by the command that began it."""
    return resumed.provenance.recipe in (recipe.name, UNRECORDED)


def without_own_recipe(
    given: Mapping[str, Any], recipe: BundledRecipe | None, resumed: Resumed | None
) -> Mapping[str, Any]:
    """`given`, less what the run's own recipe says today. A setting that is not given keeps the run's value."""
    if recipe is None or resumed is None or not _may_come_from(resumed, recipe):
        return given
    differences = []
    for name in sorted(recipe.supplied):
        offered = given[name]
        kept = resumed.provenance.settings.get(name)
        if offered not in (kept, None, "auto"):
            differences.append(f"{flag(name)} {kept} (the recipe has {offered})")
    if differences:
        log.warning(f"The run keeps its own values, where --config {recipe.name} differs: {'; '.join(differences)}.")
    return {name: value for name, value in given.items() if name not in recipe.supplied}


def recipe_to_record(recipe: BundledRecipe | None, resumed: Resumed | None) -> str | None:
    """What the run's checkpoints say of its recipe: the last bundled one whose values were applied."""
    before = resumed.provenance.recipe if resumed else None
    if recipe is None or before == UNRECORDED:  # a guess must not be stored as a fact
        return before
    return recipe.name

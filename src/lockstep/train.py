"""`lockstep train`, and `accelerate launch -m lockstep.train`."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.objects import NO_OBJECTS, Objects
from lockstep.config.parsing import parse_flags
from lockstep.config.recipe import apply_recipe, make_paths_absolute, refuse_replaced
from lockstep.config.settings import Resolved, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.formats.ownership import BEFORE_REFIT_FOLDER, is_folds_folder, is_run_folder
from lockstep.support.errors import UsageError, require_extra
from lockstep.support.machine import process_start

if TYPE_CHECKING:
    from lockstep.engine.session import Outcome


def _write_report(settings: Resolved) -> None:
    if settings.report:
        from lockstep.reporting.page import write_own_report

        write_own_report(Path(settings.output))


def _has_several_runs(asked: TrainSettings) -> bool:
    """A fold's own folder or checkpoint continues as any run does."""
    output = Path(asked.output) if asked.output else None
    if output and is_folds_folder(output):
        if not (asked.has_folds or asked.resume or asked.fold is not None):
            raise UsageError(f"{output} holds folds. Continue them with --resume auto, or give another --output.")
        return True
    names_one_run = asked.resume not in (None, "auto") or (output is not None and is_run_folder(output))
    return asked.has_folds and not (names_one_run and asked.fold is not None)


def _holds_a_refit(output: Path) -> bool:
    return is_run_folder(output / BEFORE_REFIT_FOLDER)


def _refits(asked: TrainSettings) -> bool:
    """A probe ends on every label by itself, and a named checkpoint continues as any run does."""
    if asked.resume == "auto" and asked.output and _holds_a_refit(Path(asked.output)):
        return True
    return asked.refit and asked.epochs != 0 and asked.resume in (None, "auto")


def train(given: Mapping[str, Any], started: float, objects: Objects = NO_OBJECTS) -> "Outcome":
    """`given` holds only the settings that the user set. `started` is on the monotonic clock."""
    refuse_replaced(given)
    # A file is the user's own, and what they change in it is meant as a flag is.
    if given.get("config") and Path(given["config"]).is_file():
        given = apply_recipe(TrainSettings, given)
    if given.get("initial_checkpoint"):
        from lockstep.workflows.update import inherit_settings

        given = inherit_settings(given)
    values = make_paths_absolute(apply_recipe(TrainSettings, given))
    resumed = Path(values.get("resume") or "")
    if resumed.name and (is_folds_folder(resumed) or _holds_a_refit(resumed)) and not values.get("output"):
        values |= {"output": values["resume"], "resume": "auto"}
    # What can be refused without torch is refused before the seconds that importing it takes.
    asked = TrainSettings(**values)
    check_values(asked)
    task_kind(asked.task_name)
    if "tensorboard" in asked.log_with:
        require_extra("--log-with tensorboard", "tensorboard", "tensorboard")
    from lockstep.engine.saving.reconcile import BundledRecipe
    from lockstep.engine.session import Request, run_training
    from lockstep.tasks.registry import create_task

    recipe = None
    if given.get("config"):
        recipe = BundledRecipe(given["config"], supplied=frozenset(values.keys() - given.keys()))
    request = Request(
        given=values,
        recipe=recipe,
        started=started,
        create_task=functools.partial(create_task, objects=objects),
        on_finish=_write_report,
        callbacks=objects.callbacks,
    )
    if asked.dry_run:
        from lockstep.engine.dry_run import dry_run

        return dry_run(dataclasses.replace(request, given=values | {"refit": False}))
    if _has_several_runs(asked):
        from lockstep.workflows.folds import run_folds

        return run_folds(request, objects)
    if _refits(asked):
        from lockstep.workflows.refit import run_refit

        return run_refit(request)
    return run_training(request)


def _under_wandb_agent(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The agent learns the score only from W&B, and says in the environment where the run belongs."""
    if not os.environ.get("WANDB_SWEEP_ID"):
        return given
    trackers = tuple(dict.fromkeys((*given.get("log_with", ()), "wandb")))
    place = {"wandb_project": os.environ.get("WANDB_PROJECT"), "wandb_entity": os.environ.get("WANDB_ENTITY")}
    return {**given, "log_with": trackers, **{name: value for name, value in place.items() if value}}


def _command(argv: Sequence[str]) -> int:
    return train(_under_wandb_agent(parse_flags(TrainSettings, argv, "train")), process_start()).exit_code


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()

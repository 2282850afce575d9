"""`lockstep train`, and `accelerate launch -m lockstep.train`."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.flags import parse_flags
from lockstep.config.merging import refuse_replaced, with_absolute_paths, with_recipe
from lockstep.config.objects import NO_OBJECTS, Objects
from lockstep.config.resolved import Resolved
from lockstep.config.settings import TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.console import log
from lockstep.errors import brief
from lockstep.machine import process_start
from lockstep.outputs import is_free_for
from lockstep.ownership import REPORT
from lockstep.recognition import Output

if TYPE_CHECKING:
    from lockstep.engine.session import Outcome


def _write_report(settings: Resolved) -> None:
    if not settings.report:
        return
    from lockstep.reporting.page import write_report

    folder = Path(settings.output)
    if not is_free_for(folder / REPORT, Output.REPORT):
        log.warning(f"{folder / REPORT} is not Lockstep's, so it stays. Get a report with `lockstep report --output`.")
        return
    try:
        write_report([folder], folder / REPORT)
    except Exception as error:  # the model is saved; a plot must not turn that into a failed job
        log.warning(f"Could not write the report: {brief(error)}. Try again with `lockstep report`.")
    else:
        log.info(f"Report: {folder / REPORT}")


def train(given: Mapping[str, Any], started: float, objects: Objects = NO_OBJECTS) -> "Outcome":
    """`given` holds only the settings that the user set. `started` is on the monotonic clock."""
    refuse_replaced(given)
    values = with_absolute_paths(with_recipe(TrainSettings, given))
    # What can be refused without torch is refused before the seconds that importing it takes.
    asked = TrainSettings(**values)
    check_values(asked)
    task_kind(asked.task)
    from lockstep.engine.saving.kept_recipe import BundledRecipe
    from lockstep.engine.session import Request, run_training
    from lockstep.tasks.opening import create_task

    recipe = None
    # A file is the user's own, and what they change in it is meant as a flag is.
    if given.get("config") and not Path(given["config"]).is_file():
        recipe = BundledRecipe(given["config"], supplied=frozenset(values.keys() - given.keys()))
    request = Request(
        given=values,
        recipe=recipe,
        started=started,
        create_task=functools.partial(create_task, objects=objects),
        on_finish=_write_report,
        callbacks=objects.callbacks,
    )
    return run_training(request)


def _command(argv: Sequence[str]) -> int:
    return train(parse_flags(TrainSettings, argv, "train"), process_start()).exit_code


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()

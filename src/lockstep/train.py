"""`lockstep train`, and `accelerate launch -m lockstep.train`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.parsing import parse_flags, with_absolute_paths, with_recipe
from lockstep.config.settings import TrainSettings, chosen
from lockstep.console import log
from lockstep.errors import brief
from lockstep.machine import process_start

if TYPE_CHECKING:
    from lockstep.engine.protocol import Task


def create_task(settings: TrainSettings, on_gpu: bool, resuming: bool) -> "Task":
    from lockstep.nets.user_code import import_user_code

    import_user_code(settings.model_code)
    if settings.task == "grounding":
        from lockstep.tasks.grounding.setup import create_grounding

        return create_grounding(settings)
    from lockstep.tasks.images.setup import create_classification

    return create_classification(settings, on_gpu, resuming)


def _write_report(settings: TrainSettings) -> None:
    if not settings.report:
        return
    from lockstep.reporting.page import write_report

    folder = Path(chosen(settings.output))
    try:
        write_report([folder], folder / "report.html")
    except Exception as error:  # the model is saved; a plot must not turn that into a failed job
        log.warning(f"Could not write the report: {brief(error)}. Try again with `lockstep report`.")
    else:
        log.info(f"Report: {folder / 'report.html'}")


def train(given: Mapping[str, Any], started: float) -> tuple[int, Path]:
    """`given` holds only the settings that the user set. Returns the exit code and the run folder."""
    values = with_absolute_paths(with_recipe(TrainSettings, given))
    check_values(TrainSettings(**values))
    from lockstep.engine.saving.kept_recipe import BundledRecipe
    from lockstep.engine.session import run_training

    recipe = None
    # A file is the user's own, and what they change in it is meant as a flag is.
    if given.get("config") and not Path(given["config"]).is_file():
        recipe = BundledRecipe(given["config"], supplied=frozenset(values.keys() - given.keys()))
    return run_training(values, create_task, _write_report, started=started, recipe=recipe)


def main(argv: Sequence[str] | None = None) -> None:
    run_command(lambda flags: train(parse_flags(TrainSettings, flags, "train"), process_start())[0], argv)


if __name__ == "__main__":
    main()

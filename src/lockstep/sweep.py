"""`lockstep sweep`, and `accelerate launch -m lockstep.sweep`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep.cli import run_command
from lockstep.config.checks import check_values, parse_duration
from lockstep.config.commands import SweepSettings
from lockstep.config.fields import flag
from lockstep.config.parsing import parse_flags, split_flags
from lockstep.config.recipe import apply_recipe, make_paths_absolute
from lockstep.config.settings import TrainSettings
from lockstep.support.errors import UsageError, require_extra
from lockstep.support.files import is_url
from lockstep.support.machine import process_start
from lockstep.workflows.sweep_space import Definition, SweepFolder, parse_ranges, usual_entries

_OF_ONE_RUN = ("output", "resume", "max_time")  # a recipe may have them, and a sweep sets them for each trial
_REFUSED = ("folds", "fold_column", "fold", "upload_to", "dry_run", "refit")


def _definition(sweep: SweepSettings, flags: Mapping[str, Any], folder: SweepFolder) -> Definition:
    values = make_paths_absolute(apply_recipe(TrainSettings, flags))
    given = {name: value for name, value in values.items() if name not in _OF_ONE_RUN and value is not None}
    asked = TrainSettings(**given)
    check_values(asked)
    for name in _REFUSED:
        if given.get(name):
            raise UsageError(f"A sweep does not take {flag(name)}. Remove it, and give it to train with best.yaml.")
    if asked.val_fraction == 0 and asked.epochs != 0:
        raise UsageError("A sweep needs a score. Remove --val-fraction 0, and give it to train with best.yaml.")
    for each in parse_ranges(sweep.search):
        if each.name in flags:
            raise UsageError(f"{flag(each.name)} is given, and is in --search too. Remove one.")
    if folder.has_begun:
        return folder.reconcile(given, sweep.search)
    return Definition(given, sweep.search or tuple(usual_entries(asked, flags)), tries_defaults=not sweep.search)


def _command(argv: Sequence[str]) -> int:
    own, others = split_flags(SweepSettings, argv)
    sweep = SweepSettings(**parse_flags(SweepSettings, own, "sweep"))
    check_values(sweep)
    if sweep.max_time:
        parse_duration(sweep.max_time)
    flags = parse_flags(TrainSettings, others, "sweep")
    if not sweep.output or is_url(sweep.output):
        raise UsageError("Give a local folder for the sweep as --output. The same command then continues it.")
    if flags.get("resume") not in (None, "auto"):
        raise UsageError("A sweep continues by itself, from its --output. Remove --resume.")
    folder = SweepFolder(Path(sweep.output))
    folder.refuse_if_taken()
    definition = _definition(sweep, flags, folder)
    require_extra("A sweep", "sweep", "optuna")
    from lockstep.workflows.sweeps import run_sweep

    return run_sweep(sweep, definition, folder, started=process_start())


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()

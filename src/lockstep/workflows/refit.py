"""--refit: one run that is scored on a holdout, and then one like it on every image, which is served."""

import dataclasses
from pathlib import Path
from typing import Any

from lockstep.config.checks import check_training
from lockstep.config.fields import OnResume, settings_of
from lockstep.config.recipe import read_run_settings
from lockstep.config.settings import TrainSettings
from lockstep.engine.hardware.runtime import join_processes
from lockstep.engine.protocol import Task
from lockstep.engine.saving.resume import choose_output
from lockstep.engine.saving.tracking import name_group
from lockstep.engine.session import Outcome, Request, run_in
from lockstep.formats.ownership import BEFORE_REFIT_FOLDER, is_run_folder
from lockstep.nets.folder import read_config
from lockstep.support import console
from lockstep.support.console import log
from lockstep.support.errors import UsageError

_OF_A_LAUNCH = (OnResume.THIS_LAUNCH, OnResume.LOCATION)


def _require_holdout(task: Task) -> None:
    if not task.choices.get("val_fraction"):
        raise UsageError(
            "--refit returns a holdout to training, and this run has a validation split of its own. Give --no-refit, "
            "since it trains on all training images already, or give --val-fraction 0.1."
        )


def _settings_after(first: Path) -> dict[str, Any]:
    """Those that gave the first run's served model."""
    values = {name: value for name, value in read_run_settings(first).items() if value is not None}
    served = read_config(first / "best")
    if served["epoch"] < values["epochs"]:
        values["epochs"] = max(served["epoch"], 1)
        values["warmup_epochs"] = min(values["warmup_epochs"], values["epochs"] / 10)
    if served["weights"] != "ema":
        values = {name: value for name, value in values.items() if not name.startswith("model_ema")}
    for name in ("upload_to", "wandb_name"):
        if name in values:
            values[name] = values[name].removesuffix(f"-{first.name}")
    values.pop("val_interval")
    return values | {"refit": True, "early_stop": 0}


def run_refit(request: Request) -> Outcome:
    given = dict(request.given)
    launch = TrainSettings(**given)
    check_training(launch)
    with join_processes() as runtime:
        ranks = runtime.ranks
        output = Path(launch.output) if launch.output else ranks.on_main(lambda: choose_output(launch))
        first = output / BEFORE_REFIT_FOLDER
        if ranks.on_main(lambda: is_run_folder(output) and not (launch.resume and is_run_folder(first))):
            raise UsageError(
                f"{output} already holds a run. Give another --output, or --resume auto if it has --refit."
            )
        own = given | {"output": str(first), "refit": False} | name_group(given, output, first)
        if launch.upload_to:
            own["upload_to"] = f"{launch.upload_to.rstrip('/')}-{first.name}"
        outcome = run_in(runtime.for_next_run(), dataclasses.replace(request, given=own, on_begin=_require_holdout))
        if outcome.exit_code or not outcome.is_complete:
            return dataclasses.replace(outcome, folder=output, is_complete=False)

        console.configure(speak=ranks.is_main)  # so that the second log.txt starts here
        log.info("Training again, on every image.")
        of_launch = {
            name: value for name, value in given.items() if settings_of(TrainSettings)[name].on_resume in _OF_A_LAUNCH
        }
        own = ranks.on_main(lambda: _settings_after(first)) | of_launch | {"output": str(output)}
        return run_in(runtime.for_next_run(), dataclasses.replace(request, given=own, recipe=None))

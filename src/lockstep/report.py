"""`lockstep report`."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from lockstep.cli import run_command
from lockstep.config.commands import ReportSettings
from lockstep.config.outputs import check_ending, check_outputs, default_output
from lockstep.config.parsing import parse_flags
from lockstep.formats.delivery import Output
from lockstep.formats.ownership import REPORT
from lockstep.support.errors import UsageError


def _command(argv: Sequence[str]) -> int:
    settings = ReportSettings(**parse_flags(ReportSettings, argv, "report"))
    if not settings.runs:
        raise UsageError("There is nothing to report on. Give one run folder or more.")
    check_ending(settings.output, "--output", (".html", ".htm"))
    folders = [Path(run) for run in settings.runs]
    for folder in folders:
        if not os.path.isdir(folder):  # or checking the default output would make it
            raise UsageError(f"{folder} is not a run folder. Give the --output of a run.")
    default = folders[0] / REPORT if len(folders) == 1 else Path(REPORT)
    output = settings.output or default_output(default, Output.REPORT)
    check_outputs(dataclasses.replace(settings, output=output))
    from lockstep.reporting.page import write_report

    write_report(folders, Path(output))
    print(f"Wrote {output}.")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()

"""`lockstep report`."""

from collections.abc import Sequence
from pathlib import Path

from lockstep.cli import run_command
from lockstep.config.commands import ReportSettings
from lockstep.config.flags import parse_flags
from lockstep.errors import UsageError
from lockstep.rows import check_output


def _command(argv: Sequence[str]) -> int:
    settings = ReportSettings(**parse_flags(ReportSettings, argv, "report"))
    if not settings.runs:
        raise UsageError("There is nothing to report on. Give one run folder or more.")
    check_output(settings.output, "--output", suffixes=(".html", ".htm"))
    from lockstep.reporting.page import write_report

    output = Path(
        settings.output or (Path(settings.runs[0], "report.html") if len(settings.runs) == 1 else "report.html")
    )
    write_report([Path(run) for run in settings.runs], output)
    print(f"Wrote {output}.")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()

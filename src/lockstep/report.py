"""`lockstep report`."""

from collections.abc import Sequence
from pathlib import Path

from lockstep.cli import run_command
from lockstep.config.commands import ReportSettings
from lockstep.config.parsing import parse_flags
from lockstep.errors import UsageError
from lockstep.rows import check_output


def _command(argv: Sequence[str]) -> int:
    s = ReportSettings(**parse_flags(ReportSettings, argv, "report"))
    if not s.runs:
        raise UsageError("There is nothing to report on. Give one run folder or more.")
    check_output(s.output, "--output", (".html", ".htm"))
    from lockstep.reporting.page import write_report

    output = Path(s.output or (Path(s.runs[0], "report.html") if len(s.runs) == 1 else "report.html"))
    write_report([Path(run) for run in s.runs], output)
    print(f"Wrote {output}.")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()

"""Fills the report's template. The page has no script and loads nothing."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from lockstep.console import duration
from lockstep.delivery import write_output
from lockstep.reporting import plots
from lockstep.reporting.runs import RunRecord


def _run_names(folders: Sequence[Path]) -> list[str]:
    """The folders' own names, or their paths if two names are the same."""
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) == len(names):
        return names
    return [str(folder) for folder in folders]


def write_report(folders: Sequence[Path], output: Path) -> None:
    names = _run_names(folders)
    runs = [RunRecord.read(folder, name) for folder, name in zip(folders, names, strict=True)]
    keys = sorted({key for run in runs for key in run.settings})
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lockstep.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = duration
    environment.globals["plots"] = plots
    page = environment.get_template("page.html.jinja").render(
        runs=runs,
        differing=[key for key in keys if len({run.settings.get(key) for run in runs}) > 1],
    )
    write_output(output, page)

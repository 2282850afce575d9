"""Fills the templates. No page loads anything, and only that of a label review has a script."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

import jinja2

from lockstep.config.outputs import is_free_for
from lockstep.formats.delivery import Output, write_output
from lockstep.formats.marks import name_marks
from lockstep.formats.ownership import METRICS, MODEL_CONFIG, REPORT, is_folds_folder, json_object, read_if_file
from lockstep.formats.runs_folder import FoldsFolder
from lockstep.reporting import plots
from lockstep.reporting.runs import RunRecord
from lockstep.support.console import duration, log
from lockstep.support.errors import UsageError, brief


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lockstep.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = duration
    environment.globals |= {"plots": plots, "name_marks": name_marks}
    return environment.get_template(name)


def load_script(name: str) -> dict[str, str]:
    """With its hash, by which a page allows this script and no other."""
    text = (Path(__file__).with_name("templates") / name).read_text(encoding="utf-8")
    return {"text": text, "hash": base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}


def _run_names(folders: Sequence[Path]) -> list[str]:
    """The folders' own names, or their paths if two names are the same."""
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) == len(names):
        return names
    return [str(folder) for folder in folders]


def _runs_in(folder: Path) -> list[Path]:
    if not is_folds_folder(folder):
        return [folder]
    begun = [run for run in FoldsFolder(folder).runs().values() if (run / METRICS).is_file()]
    if not begun:
        raise UsageError(f"No fold of {folder} has begun. Continue it with --resume auto.")
    return begun


def _identify_validation(run: Path) -> str:
    """Equal for runs that scored the same images. A run that records none is like no other."""
    splits = json_object(read_if_file(run / "best" / MODEL_CONFIG)).get("splits") or {}
    return (splits.get("val") or {}).get("fingerprint") or str(run.resolve())


def write_report(folders: Sequence[Path], output: Path) -> None:
    """Of runs, or of a folds folder. Among other folders, that stands for its runs."""
    title = ", ".join(_run_names(folders))
    folds = FoldsFolder(folders[0]).scores if len(folders) == 1 and is_folds_folder(folders[0]) else None
    folders = [run for folder in folders for run in _runs_in(folder)]
    names = _run_names(folders)
    runs = [RunRecord.read(folder, name) for folder, name in zip(folders, names, strict=True)]
    keys = sorted({key for run in runs for key in run.settings})
    page = template("page.html.jinja").render(
        title=title,
        folds=folds,
        runs=runs,
        share_images=len(set(map(_identify_validation, folders))) == 1,
        differing=[key for key in keys if len({run.settings.get(key) for run in runs}) > 1],
    )
    write_output(output, page)


def write_own_report(folder: Path) -> None:
    """At the end of training."""
    if not is_free_for(folder / REPORT, Output.REPORT):
        log.warning(f"{folder / REPORT} is not Lockstep's, so it stays. Get a report with `lockstep report --output`.")
        return
    try:
        write_report([folder], folder / REPORT)
    except Exception as error:  # the model is saved; a plot must not turn that into a failed job
        log.warning(f"Could not write the report: {brief(error)}. Try again with `lockstep report`.")
    else:
        log.info(f"Report: {folder / REPORT}")

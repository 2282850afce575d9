"""Refuses, before any work, an output flag that would cost the user a file."""

import contextlib
import mimetypes
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.config.fields import Mark, settings_of
from lockstep.formats import ownership
from lockstep.formats.delivery import Output, is_as_written, is_stream, kind_of
from lockstep.formats.ownership import (
    MANIFEST,
    is_folds_folder,
    is_model_folder,
    is_reserved,
    is_run_folder,
    json_object,
    read_if_file,
)
from lockstep.support.console import log
from lockstep.support.errors import UsageError
from lockstep.support.files import write_bytes

_RUN_DEPTH = 3  # RUN/checkpoints/step-N/FILE
_SNIFFED_BYTES = 1 << 16
_IMAGE_NAME = re.compile(rb"\.(jpe?g|png|webp|bmp|tiff?|gif|p[pgb]m|avif)\b", re.IGNORECASE)
_ROW_OF_CELLS = re.compile(rb"\S[,;|\t ].*")
_TABLE_ENDINGS = (".csv", ".tsv", ".txt", ".jsonl")
_KIND_BY_ENDING = {".html": Output.REPORT, ".htm": Output.REPORT, ".onnx": Output.ONNX}


@dataclass(frozen=True)
class _Given:
    """A path, and the flag that gave it."""

    flag: str
    path: Path

    def __str__(self) -> str:
        return f"{self.flag} {self.path}".lstrip()

    @property
    def real(self) -> Path:
        return Path(os.path.realpath(self.path))


def _find_paths(settings: Any, *marks: Mark) -> list[_Given]:
    found = []
    for name, setting in settings_of(settings.__class__).items():
        value = getattr(settings, name)
        # The cache folder holds nothing of the user's that is read.
        if value and name != "cache_dir" and any(mark in setting.marks for mark in marks):
            flag = setting.spelling if setting.is_flag else ""
            paths = [value] if isinstance(value, str) else value
            found += [_Given(flag, Path(path.removeprefix("file://"))) for path in paths]
    return found


def _is_same(first: _Given, second: _Given) -> bool:
    with contextlib.suppress(OSError):
        return first.path.samefile(second.path)
    return first.real == second.real


def _spellings(output: _Given) -> set[Path]:
    """A link may lie in a guarded folder, lead into one, or stand for one, as a run's best/ may."""
    return {Path(os.path.abspath(output.path)), output.real}


def _runs_around(file: Path) -> list[Path]:
    return [folder for folder in file.parents[:_RUN_DEPTH] if is_run_folder(folder)]


def _is_checkpoint(folder: Path) -> bool:
    return json_object(read_if_file(folder / MANIFEST)).keys() >= {"format_version", "step", "files"}


def _owner(file: Path, kind: Output) -> str | None:
    """The run, model or checkpoint that has this path for itself, in words."""
    for run in _runs_around(file):
        relative = file.relative_to(run).as_posix()
        if is_reserved(relative) and (relative, kind) != (ownership.REPORT, Output.REPORT):
            return f"the run {run}"
    if file.name in (ownership.FOLDS, ownership.OUT_OF_FOLD, ownership.FOLD_SCORES) and is_folds_folder(file.parent):
        return f"the folds in {file.parent}"
    if file.name in (*ownership.MODEL_FILES, "pytorch_model.bin") and is_model_folder(file.parent):
        return f"the model {file.parent}"
    if file.name in ownership.CHECKPOINT_FILES and _is_checkpoint(file.parent):
        return f"the checkpoint {file.parent}"
    return None


def _entries_below(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Follows links, and enters each folder once."""
    waiting = [os.path.realpath(folder)]
    seen = set(waiting)
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir() and (real := os.path.realpath(entry.path)) not in seen:
                    seen.add(real)
                    waiting.append(real)


def _holds(folder: _Given, output: _Given) -> bool:
    if any(file.is_relative_to(folder.real) for file in _spellings(output)):
        return True
    status = output.path.stat()
    for entry in _entries_below(folder.path):
        if entry.is_symlink() or entry.inode() == status.st_ino:
            with contextlib.suppress(OSError):
                if os.path.samestat(entry.stat(), status):
                    return True
    return False


def _is_image(file: Path) -> bool:
    return (mimetypes.guess_type(file.name)[0] or "").startswith("image/")


def _may_hold_labels(file: Path) -> bool:
    """It names an image, or has rows of several cells, as a table of ids has."""
    if file.suffix.lower() not in _TABLE_ENDINGS:
        return False
    with open(file, "rb") as opened:
        start = opened.read(_SNIFFED_BYTES)
    return _IMAGE_NAME.search(start) is not None or len(_ROW_OF_CELLS.findall(start)) > 1


def _place_to_spare(output: _Given, inputs: list[_Given]) -> str | None:
    """Why an existing file that is no earlier output must stay, in words."""
    real = output.real
    for file in _spellings(output):
        for run in _runs_around(file):
            return f"a file in the run folder {run}"
    for source in inputs:
        if os.path.isdir(source.path) and _holds(source, output):
            return f"a file in the input {source}"
        # A set's labels often lie beside its folder of images, or one level further up.
        if os.path.exists(source.path) and real.parent in source.real.parents[:2] and _may_hold_labels(real):
            return f"a table beside the input {source}"
    if _is_image(real) and output.flag != "--draw":  # a table may name an image anywhere
        return "an image"
    return None


def _has_content(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > 0


def _keep_copy(output: _Given) -> None:
    """Predictions that lie with their images may have been corrected into labels."""
    kept = output.real.with_name(f"{output.real.name}.superseded-{ownership.digest(output.path)[:8]}")
    write_bytes(kept, output.path.read_bytes())
    log.warning(f"{output} may have been edited since it was written. It is kept as {kept.name}.")


def _check_harmless(output: _Given, inputs: list[_Given]) -> None:
    if any(_is_same(output, source) for source in inputs):
        raise UsageError(f"{output} is also an input, and would be overwritten. Give another file.")
    kind = _KIND_BY_ENDING.get(output.path.suffix.lower(), Output.PREDICTIONS)
    if output.flag == "--json":
        kind = Output.SUMMARY
    for file in _spellings(output):
        if owner := _owner(file, kind):
            raise UsageError(f"{output} belongs to {owner}, and would be overwritten. Give another file.")
    if not _has_content(output.path) or is_as_written(output.path):
        return
    if kind_of(output.path) is not kind:
        if place := _place_to_spare(output, inputs):
            raise UsageError(f"{output} is {place}, and would be overwritten. Give another file, or delete that one.")
    elif kind is Output.PREDICTIONS and any(os.path.isdir(source.path) and _holds(source, output) for source in inputs):
        _keep_copy(output)


def _check_writable(output: _Given) -> None:
    file = output.real
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        file.stat()  # raises for a name that is too long, or links in a circle
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise UsageError(f"Cannot write {output}. Give a file in a folder that you can write to.")


def check_outputs(settings: Any) -> None:
    """For the settings of any command. Their marks say which are read and which are written."""
    inputs = _find_paths(settings, Mark.PATH, Mark.NAME_OR_PATH)
    outputs = [output for output in _find_paths(settings, Mark.WRITTEN) if not is_stream(output.path)]
    for index, output in enumerate(outputs):
        for earlier in outputs[:index]:
            if _is_same(earlier, output):
                raise UsageError(f"{earlier} and {output} are the same file. Give each its own.")
        try:
            _check_harmless(output, inputs)
            _check_writable(output)
        except OSError as error:
            raise UsageError(f"Cannot write {output}: {error.strerror}. Give another file.") from error


def check_ending(path: str | None, flag: str, endings: tuple[str, ...]) -> None:
    """For an output whose ending chooses its format. A stream such as /dev/stdout needs none."""
    if path is not None and Path(path).suffix.lower() not in endings and not is_stream(Path(path)):
        raise UsageError(f"{flag} {path} must end in {' or '.join(endings)}.")


def is_free_for(file: Path, kind: Output) -> bool:
    """Whether an output that the user did not name may go here."""
    return not os.path.lexists(file) or kind_of(file) is kind


def default_output(file: Path, kind: Output) -> str:
    if not is_free_for(file, kind):
        raise UsageError(f"{file} exists, and Lockstep did not write it. Move it, or give another file as --output.")
    return str(file)

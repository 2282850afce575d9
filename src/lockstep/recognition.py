"""Knows an earlier output of a command by its content, since such a file may lie anywhere and is in no run's record."""

import contextlib
import enum
import json
import re
import warnings
from pathlib import Path

from lockstep.errors import RunError
from lockstep.files import cache_folder
from lockstep.ownership import digest, json_object

EXIF_SOFTWARE = 0x0131
SOFTWARE = "Lockstep"
_END_BYTES = 1 << 16
_LARGEST_JSON_BYTES = 1 << 28
_SUMMARY_KEYS = ({"samples", "skipped", "images_per_s", "parameters"}, {"counts", "unreadable", "faults"})
# A column more, such as somebody's corrections, makes the file theirs.
_COLUMNS = re.compile(
    r"""path, (?:
        label,probability (?: ,label_\d+,probability_\d+ )* (?: ,reason )? (?: ,heat_map )?
        | (?: label,probability,true_label,correct | phrase,iou,x,y,width,height ) (?: ,split )?
        | text,bbox
    )""",
    re.VERBOSE,
)


class Output(enum.Enum):
    SUMMARY = enum.auto()  # the --json of evaluate or check
    PREDICTIONS = enum.auto()  # rows, boxes, or a photo with its box
    REPORT = enum.auto()
    ONNX = enum.auto()


def remember(output: Path) -> None:
    """Notes its digest in the cache folder. With no such folder, an output is known only by its form."""
    with contextlib.suppress(OSError, RunError):
        (cache_folder(None, "outputs") / digest(output)).touch()


def is_as_written(file: Path) -> bool:
    """Whether a command wrote these very bytes. Its form cannot tell a table of predictions from one of labels."""
    try:
        return (cache_folder(None, "outputs") / digest(file)).exists()
    except (OSError, RunError):
        return False


def is_report(start: bytes) -> bool:
    return start.lstrip().startswith(b"<!doctype html>") and " · Lockstep</title>".encode() in start


def _has_rows(start: bytes) -> bool:
    line = start.partition(b"\n")[0].strip()
    columns = ",".join(json_object(line)) or line.decode(errors="replace")
    return _COLUMNS.fullmatch(columns) is not None


def _has_pseudo_labels(text: bytes) -> bool:
    """They are annotations as a person's are, but with one phrase an entry, and always spelled alike."""
    splits = json_object(text)
    try:
        are_single = all("bbox" in entry and len(entry["refs"]) == 1 for split in splits.values() for entry in split)
    except (KeyError, TypeError):
        return False
    return bool(splits) and are_single and text == json.dumps(splits).encode() + b"\n"


def _is_drawing(file: Path) -> bool:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=("JPEG", "PNG", "WEBP")) as image:
            return image.getexif().get(EXIF_SOFTWARE) == SOFTWARE
    except Exception:  # Pillow has many types for a file that it cannot read
        return False


def _kind_of_json(text: bytes) -> Output | None:
    keys = json_object(text).keys()
    if any(keys >= wanted for wanted in _SUMMARY_KEYS):
        return Output.SUMMARY
    return Output.PREDICTIONS if _has_pseudo_labels(text) else None


def _kind(file: Path) -> Output | None:
    size = file.stat().st_size
    with open(file, "rb") as opened:
        start = opened.read(_END_BYTES)
        opened.seek(max(size - _END_BYTES, 0))
        end = opened.read()
    if is_report(start):
        return Output.REPORT
    if _has_rows(start):
        return Output.PREDICTIONS
    if start.startswith(b"{"):
        return _kind_of_json(file.read_bytes()) if size <= _LARGEST_JSON_BYTES else None
    if b"\x0dpreprocessing\x12" in end and b'"input_size"' in end:  # ONNX has its metadata last
        return Output.ONNX
    return Output.PREDICTIONS if _is_drawing(file) else None


def kind_of(file: Path) -> Output | None:
    """None for a file that no command of Lockstep wrote."""
    try:
        return _kind(file) if file.is_file() else None
    except OSError:
        return None

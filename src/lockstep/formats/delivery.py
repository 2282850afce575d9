"""A command's output: written whole or not at all, row by row where it is a table, and known again by its content."""

import contextlib
import csv
import enum
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from lockstep.formats.ownership import digest, json_object
from lockstep.support.console import printable
from lockstep.support.errors import RunError
from lockstep.support.files import atomic_file, cache_folder, writing

EXIF_SOFTWARE = 0x0131
SOFTWARE = "Lockstep"
_END_BYTES = 1 << 16
_LARGEST_JSON_BYTES = 1 << 28
_SUMMARY_KEYS = (
    {"samples", "skipped", "images_per_s", "parameters"},
    {"counts", "unreadable", "faults"},
    {"difference", "fixed", "broken", "by_output"},
)
# A column more, such as somebody's corrections, makes the file theirs.
_COLUMNS = re.compile(
    r"""path, (?:
        label,probability (?: ,label_\d+,probability_\d+ )* (?: ,reason )? (?: ,heat_map )?
        | (?: label,probability,true_label,correct | phrase,iou,x,y,width,height ) (?: ,split )?
        | text,bbox
    )""",
    re.VERBOSE,
)

_MOST_LINKS = 40  # as Linux allows

Write = Callable[[Mapping[str, Any]], None]
_NUMBER_WIDTH = 11


class Output(enum.Enum):
    SUMMARY = enum.auto()  # the --json of evaluate, compare or check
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


def _descriptor(path: Path) -> int | None:
    """The number of the open file that a path such as /dev/stdout stands for."""
    own_descriptors = os.path.realpath("/dev/fd")
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == own_descriptors:
            return int(path.name)
        if not os.path.islink(path):
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special or _descriptor(path) is not None


def writing_output(path: object) -> contextlib.AbstractContextManager[None]:
    return writing(path, "Make room, or give another file.")


@contextlib.contextmanager
def _stream_to(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch, "output")
        yield whole
        sys.stdout.flush()
        descriptor = _descriptor(path)
        # Opening /dev/stdout anew would empty the file that the shell has sent it to.
        with open(whole, "rb") as source, open(path if descriptor is None else os.dup(descriptor), "wb") as target:
            shutil.copyfileobj(source, target)


@contextlib.contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to, whose content goes to `path` if the block succeeds."""
    with contextlib.ExitStack() as stack:
        with writing_output(path):
            place = _stream_to(path) if is_stream(path) else atomic_file(Path(os.path.realpath(path)))
            partial = stack.enter_context(place)
        yield partial
        with writing_output(path):
            remember(partial)
            stack.close()


def write_output(path: Path, text: str) -> None:
    with output_file(path) as partial, writing_output(path):
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json_output(path: Path, value: Any) -> None:
    write_output(path, json.dumps(value, indent=1) + "\n")


class Joined(list[str]):
    """A list in JSON, and one cell in a table."""

    def __init__(self, names: Iterable[str], separator: str) -> None:
        super().__init__(names)
        self._separator = separator

    def __str__(self) -> str:
        return self._separator.join(self)


def as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, Joined):
        value = str(value)
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")):
        return f"'{value}"
    return value


def _jsonl_writer(file: IO[str]) -> Write:
    def write(row: Mapping[str, Any]) -> None:
        print(json.dumps(row, ensure_ascii=False), file=file)

    return write


class _CsvWriter:
    """A later row may add columns at the end, as the reason for the first unreadable image does."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._writer = csv.writer(file)
        self._columns: dict[str, None] = {}
        self._width_of_header = 0

    def __call__(self, row: Mapping[str, Any]) -> None:
        if not self._columns:
            self._writer.writerow(map(as_text, row))
            self._width_of_header = len(row)
        self._columns |= dict.fromkeys(row)
        self._writer.writerow(as_text(row.get(name)) for name in self._columns)

    def finish(self) -> None:
        if len(self._columns) == self._width_of_header:
            return
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as written:
            self._file.seek(0)
            shutil.copyfileobj(self._file, written)
            for file in (written, self._file):
                file.seek(0)
            self._writer.writerow(map(as_text, self._columns))
            for cells in itertools.islice(csv.reader(written), 1, None):
                self._writer.writerow(cells + [""] * (len(self._columns) - len(cells)))


def with_every_column(rows: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Gives the rows that have only a path and a reason empty cells for the other rows' columns."""
    waiting = []
    blank: dict[str, Any] = {}
    for row in rows:
        waiting.append(row)
        blank = blank or ({} if row.keys() == {"path", "reason"} else dict.fromkeys(row))
        if blank:
            yield from (blank | dict(each) for each in waiting)
            waiting.clear()


def _table_writer(path_width: int, label_width: int) -> Write:
    has_header = False

    def cell(name: str, value: Any) -> str:
        if re.fullmatch(r"probability(_\d+)?", name):
            if isinstance(value, float):
                return f"{value:>11.1%}"
            return " " * 11 if value is None else "probability"  # the heading, cut to the width of the numbers
        if name in ("reason", "heat_map"):
            return printable(value or "").replace("\n", "\\n")
        value = "" if value is None else value
        width = path_width if name == "path" else max(label_width, len(name))
        if name not in ("path", "labels") and not name.startswith("label"):
            return printable(f"{value:.6g}" if isinstance(value, float) else value).rjust(max(len(name), _NUMBER_WIDTH))
        if name == "labels":
            width *= 3
        return printable(str(value)).replace("\n", "\\n").ljust(width)

    def write_line(values: Mapping[str, Any]) -> None:
        sys.stdout.write("  ".join(cell(name, value) for name, value in values.items()) + "\n")

    def write(row: Mapping[str, Any]) -> None:
        nonlocal has_header
        if not has_header:
            write_line({name: name for name in row})
            has_header = True
        write_line(row)

    return write


def _explain_failures(write_row: Write, target: str) -> Write:
    def write(row: Mapping[str, Any]) -> None:
        with writing_output(target):
            write_row(row)

    return write


@contextlib.contextmanager
def row_writer(path: str | None, path_width: int = 0, label_width: int = 0) -> Iterator[Write]:
    """With no path, a table on standard output. A file appears only once it is whole."""
    if path is None:
        yield _explain_failures(_table_writer(path_width, label_width), "standard output")
        with writing_output("standard output"):
            sys.stdout.flush()
        return
    with output_file(Path(path)) as partial:
        with writing_output(path):
            file = partial.open("w+", encoding="utf-8", errors="backslashreplace", newline="")
        try:
            as_csv = _CsvWriter(file) if path.lower().endswith(".csv") else None
            yield _explain_failures(as_csv or _jsonl_writer(file), path)
            with writing_output(path):
                if as_csv:
                    as_csv.finish()
                file.close()
        finally:
            with contextlib.suppress(OSError):  # after a failed write, closing fails too
                file.close()

"""Writes rows of predictions as CSV, JSONL or a table, one at a time."""

import contextlib
import csv
import itertools
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from lockstep.console import printable
from lockstep.delivery import output_file, writing_output

Write = Callable[[Mapping[str, Any]], None]
_NUMBER_WIDTH = 11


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


def _explained(write_row: Write, target: str) -> Write:
    def write(row: Mapping[str, Any]) -> None:
        with writing_output(target):
            write_row(row)

    return write


@contextlib.contextmanager
def row_writer(path: str | None, path_width: int = 0, label_width: int = 0) -> Iterator[Write]:
    """With no path, a table on standard output. A file appears only once it is whole."""
    if path is None:
        yield _explained(_table_writer(path_width, label_width), "standard output")
        with writing_output("standard output"):
            sys.stdout.flush()
        return
    with output_file(Path(path)) as partial:
        with writing_output(path):
            file = partial.open("w+", encoding="utf-8", errors="backslashreplace", newline="")
        try:
            as_csv = _CsvWriter(file) if path.lower().endswith(".csv") else None
            yield _explained(as_csv or _jsonl_writer(file), path)
            with writing_output(path):
                if as_csv:
                    as_csv.finish()
                file.close()
        finally:
            with contextlib.suppress(OSError):  # after a failed write, closing fails too
                file.close()

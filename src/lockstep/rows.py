"""Writes rows of predictions as CSV, JSONL or a table, one at a time."""

import contextlib
import csv
import json
import re
import sys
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


def _csv_writer(file: IO[str]) -> Write:
    writer = csv.writer(file)
    has_header = False

    def write(row: Mapping[str, Any]) -> None:
        nonlocal has_header
        if not has_header:
            writer.writerow(map(as_text, row))
            has_header = True
        writer.writerow(map(as_text, row.values()))

    return write


def _table_writer(path_width: int, label_width: int) -> Write:
    has_header = False

    def cell(name: str, value: Any) -> str:
        if re.fullmatch(r"probability(_\d+)?", name):
            if isinstance(value, float):
                return f"{value:>11.1%}"
            return "probability"  # the heading, cut to the width of the numbers
        if name in ("reason", "heat_map"):
            return printable(value).replace("\n", "\\n")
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
            file = partial.open("w", encoding="utf-8", errors="backslashreplace", newline="")
        try:
            is_csv = path.lower().endswith(".csv")
            yield _explained(_csv_writer(file) if is_csv else _jsonl_writer(file), path)
            with writing_output(path):
                file.close()
        finally:
            with contextlib.suppress(OSError):  # after a failed write, closing fails too
                file.close()

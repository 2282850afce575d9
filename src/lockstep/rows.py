"""Writes rows of predictions as CSV, JSONL or a table, one at a time."""

import contextlib
import csv
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from lockstep.console import printable
from lockstep.errors import UsageError
from lockstep.files import atomic_file, writing

Write = Callable[[Mapping[str, Any]], None]


def check_output(
    path: str | None, flag: str, *, suffixes: tuple[str, ...] = (), inputs: Iterable[str | None] = ()
) -> None:
    """Refuses a file that cannot be written. Call it before the work, so that none is lost."""
    if path is None:
        return
    if suffixes and Path(path).suffix.lower() not in suffixes:
        raise UsageError(f"{flag} {path} must end in {' or '.join(suffixes)}.")
    if any(source and Path(source).resolve() == Path(path).resolve() for source in inputs):
        raise UsageError(f"{flag} {path} is also an input, and would be overwritten. Give another file.")
    with contextlib.suppress(OSError):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    if Path(path).is_dir() or not Path(path).parent.is_dir() or not os.access(Path(path).parent, os.W_OK):
        raise UsageError(f"Cannot write {flag} {path}. Give a file in a folder that you can write to.")


def _as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r")))
    return f"'{value}" if is_formula else value


def _csv_writer(file: IO[str]) -> Write:
    writer, has_header = csv.writer(file), False

    def write(row: Mapping[str, Any]) -> None:
        nonlocal has_header
        if not has_header:
            writer.writerow(row)
            has_header = True
        writer.writerow(map(_as_text, row.values()))

    return write


def _table_writer(path_width: int, label_width: int) -> Write:
    has_header = False

    def cell(name: str, value: Any) -> str:
        if name.startswith("probability"):
            return f"{value:>11.1%}" if isinstance(value, float) else "probability"
        return (
            printable(value).replace("\n", "\\n").ljust(path_width if name == "path" else max(label_width, len(name)))
        )

    def write(row: Mapping[str, Any]) -> None:
        nonlocal has_header
        for values in [row] if has_header else [{name: name for name in row}, row]:
            sys.stdout.write("  ".join(cell(name, value) for name, value in values.items()) + "\n")
        has_header = True

    return write


@contextlib.contextmanager
def row_writer(path: str | None, path_width: int = 0, label_width: int = 0) -> Iterator[Write]:
    """With no path, a table on standard output. A file appears only once it is whole."""
    if path is None:
        yield _table_writer(path_width, label_width)
        return
    with (
        atomic_file(Path(path)) as partial,
        open(partial, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        is_csv = path.lower().endswith(".csv")
        put = _csv_writer(file) if is_csv else lambda row: print(json.dumps(row, ensure_ascii=False), file=file)

        def write(row: Mapping[str, Any]) -> None:
            with writing(path, "Make room, or give another file."):
                put(row)

        yield write

"""Cuts a text file into rows of cells, by a separator or by spaces."""

import csv
import functools
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from lockstep.data.decode import EXTENSIONS, has_image_extension
from lockstep.data.labels import BLANKS
from lockstep.data.sources.other_formats import PIXELS_IN_ROWS
from lockstep.support.console import log
from lockstep.support.errors import UsageError

MAX_ROW_BYTES = 64 * 1024
HEAD_ROWS = 64  # that a table's form is told from
_SURELY_SHORT_CHARACTERS = MAX_ROW_BYTES // 4  # a character takes at most four bytes
_EMPTY_ROW_CHARACTERS = BLANKS + '\n,;|"'
_ANY_EXTENSION = "|".join(EXTENSIONS)
_PATH_THEN_REST = re.compile(
    rf"""
    (?: "(.+?)" | (.+\.(?:{_ANY_EXTENSION})) )  # a path in quotes, or one that ends in an extension
    (?: \s+ (.*) )?  # the rest
    """,
    re.IGNORECASE | re.VERBOSE,
)

# What is made once a row stays a plain tuple, since a table may have millions.
Line = tuple[int, str]  # its number, and its text
Record = tuple[int, str, list[str]]  # the number and text of its first line, and its cells
Splitter = Callable[[str], list[str]]


def number_lines(file: IO[str], path: Path) -> Iterator[Line]:
    # With a limit, so that a file with no line ends is not read whole.
    read_line = functools.partial(file.readline, MAX_ROW_BYTES + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > _SURELY_SHORT_CHARACTERS and len(line.rstrip("\n").encode()) > MAX_ROW_BYTES:
            raise UsageError(
                f"{path}, line {number} is over the limit of 64 KB for a row. Is it a list of images? {PIXELS_IN_ROWS}"
            )
        if "\0" in line:
            raise UsageError(f"{path}, line {number} holds a NUL byte. Save the list as UTF-8 text.")
        yield number, line.rstrip("\n")


def peek(lines: Iterator[Line]) -> tuple[list[str], Iterator[Line]]:
    """The first lines that hold anything, and all lines again."""
    seen = []
    filled: list[str] = []
    for number, line in lines:
        if filled or line.strip(_EMPTY_ROW_CHARACTERS):
            seen.append((number, line))
        if line.strip(_EMPTY_ROW_CHARACTERS):
            filled.append(line)
        if len(filled) == HEAD_ROWS or len(seen) == MAX_ROW_BYTES:
            break
    return filled, itertools.chain(seen, lines)


def split_after_path(line: str) -> list[str]:
    cells = line.strip(BLANKS).rsplit(None, 1)
    if len(cells) == 2 and has_image_extension(cells[0]) and not has_image_extension(cells[1]):
        return cells
    # Both the path and the label may hold spaces: the extension tells where the path ends.
    match = _PATH_THEN_REST.fullmatch(line.strip(BLANKS))
    if not match:
        return cells
    quoted_path, bare_path, rest = match.groups()
    if rest:
        return [quoted_path or bare_path, rest.strip('"')]
    return [quoted_path or bare_path]


def split_after_first_word(line: str) -> list[str]:
    return line.strip(BLANKS).split(None, 1)


def split_into_words(line: str) -> list[str]:
    """Only a path may hold spaces."""
    cells = split_after_path(line)
    if cells and has_image_extension(cells[0]):
        return [cells[0], *" ".join(cells[1:]).split()]
    return line.strip(BLANKS).split()


def as_one_cell(line: str) -> list[str]:
    return [line.strip(BLANKS + '"')]


def split_at(separator: str, line: str) -> list[str]:
    if '"' in line:  # only quotes need the csv module, which is slower
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    return [cell.strip(BLANKS) for cell in cells]


def line_records(lines: Iterable[Line], split: Splitter) -> Iterator[Record]:
    """One a line."""
    for number, line in lines:
        if line.strip(_EMPTY_ROW_CHARACTERS):
            yield number, line, split(line)


def _spanning_cells(line: str, following: Iterator[Line], taken: list[Line], separator: str) -> list[str] | None:
    """None if the quote that `line` leaves open is not closed as CSV requires. Adds the lines it reads to `taken`."""

    def pieces() -> Iterator[str]:
        yield line + "\n"
        length = len(line)
        for number, text in following:
            taken.append((number, text))
            length += len(text) + 1
            if length > MAX_ROW_BYTES:
                return
            yield text + "\n"

    try:
        return next(csv.reader(pieces(), delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return None


def csv_records(lines: Iterator[Line], separator: str, path: Path) -> Iterator[Record]:
    """A cell in quotes may span lines."""
    put_back: deque[Line] = deque()
    has_warned = False

    def remaining() -> Iterator[Line]:
        while following := put_back.popleft() if put_back else next(lines, None):
            yield following

    for number, line in remaining():
        if not line.strip(_EMPTY_ROW_CHARACTERS):
            continue
        if '"' not in line:  # only quotes need the csv module, which is slower
            yield number, line, [cell.strip(BLANKS) for cell in line.split(separator)]
            continue
        cells = next(csv.reader([line + "\n"], delimiter=separator, skipinitialspace=True))
        if cells[-1].endswith("\n") and not line.startswith("# "):
            taken: list[Line] = []
            if whole := _spanning_cells(line, remaining(), taken, separator):
                cells = whole
            else:
                put_back.extendleft(reversed(taken))
                if not has_warned:
                    log.warning(f"{path}, line {number} opens a quote that is not closed. Its cell ends with the line.")
                has_warned = True
        yield number, line, [cell.strip(BLANKS + "\n") for cell in cells]

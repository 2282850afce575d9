"""Lists of `path label` rows, and CSV or TSV tables."""

import csv
import functools
import itertools
import os
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from lockstep.console import log
from lockstep.data.decode import EXTENSIONS, has_image_extension
from lockstep.data.labels import CLASS_LABELS, LabelKind
from lockstep.data.samples import TRAIN_NAMES, VAL_NAMES, WHOLE, FileStore, Samples, Splits
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, SPLIT_HEADERS, find_column, header_key
from lockstep.errors import UsageError, some
from lockstep.files import open_text

MAX_ROW_BYTES = 64 * 1024
_SNIFFED_ROWS = 64
_SPACES = " "
_SEPARATORS = ("\t", ",", ";", "|", _SPACES)
_BLANKS = " \t\u00a0\u200b\ufeff\x1a"
_PATH_THEN_REST = re.compile(rf"""(?:"(.+?)"|(.+\.(?:{"|".join(EXTENSIONS)})))(?:\s+(.*))?""", re.IGNORECASE)


def _lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(functools.partial(file.readline, MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES // 4 and len(line.rstrip("\n").encode()) > MAX_ROW_BYTES:
            raise UsageError(f"{path}, line {number} is over the limit of 64 KB for a row. Is it a list of images?")
        if "\0" in line:
            raise UsageError(f"{path}, line {number} holds a NUL byte. Save the list as UTF-8 text.")
        if line.strip(_BLANKS + '\n,;|"'):
            yield number, line.rstrip("\n")


def _split_at_spaces(line: str) -> list[str]:
    cells = line.strip(_BLANKS).rsplit(None, 1)
    if len(cells) == 2 and has_image_extension(cells[0]) and not has_image_extension(cells[1]):
        return cells
    # Both the path and the label may hold spaces: the extension tells where the path ends.
    if match := _PATH_THEN_REST.fullmatch(line.strip(_BLANKS)):
        return [match[1] or match[2], *([match[3].strip('"')] if match[3] else [])]
    return cells


def _splitter(separator: str) -> Callable[[str], list[str]]:
    def split(line: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if '"' in line else None
        return [cell.strip(_BLANKS) for cell in cells or line.split(separator)]

    return _split_at_spaces if separator == _SPACES else split


@dataclass
class _Layout:
    split: Callable[[str], list[str]]
    first_line: int
    width: int
    header: list[str]
    path: int
    label: int | None = None
    part: int | None = None


class _Table:
    def __init__(self, path: Path, root: str, image_column: str | None, label_column: str | None) -> None:
        self.path, self.root = path, root
        self.image_column, self.label_column = image_column, label_column

    def _is_path(self, cell: str) -> bool:
        return has_image_extension(cell) or (bool(cell) and os.path.isfile(os.path.join(self.root, cell)))

    def _sniff(self, sample: Sequence[tuple[int, str]]) -> tuple[Callable[[str], list[str]], list[list[str]]]:
        """The separator under which most rows have a path and something else; failing that, paths alone."""
        best, most = None, 0
        for separator in _SEPARATORS:
            split = _splitter(separator)
            rows = [split(line) for _, line in sample]
            count = sum(len(row) > 1 and any(map(self._is_path, row)) for row in rows)
            whole_lines = sum(self._is_path(line.strip()) for _, line in sample)
            # "my photo.jpg" and "a,b.jpg" are paths, unless a header says that the last column holds them.
            headed = any(header_key(row[-1]) in IMAGE_HEADERS for row in rows if len(row) > 1)
            exists = any(os.path.isfile(os.path.join(self.root, row[-1])) for row in rows if len(row) > 1)
            if count > most and (count > whole_lines or headed or exists):
                best, most = (split, rows), count
        return best or (lambda line: [line.strip(_BLANKS + '"')], [[line.strip(_BLANKS + '"')] for _, line in sample])

    def _layout(self, sample: Sequence[tuple[int, str]]) -> _Layout:
        split, rows = self._sniff(sample)
        is_data = [any(map(self._is_path, row)) and not row[0].startswith("# ") for row in rows]
        if not any(is_data):
            raise UsageError(
                f"{self.path} has no row with an image's path. Write 'path label' rows or a table, with each "
                f"path's extension, starting from {self.root} or from --image-root."
            )
        known = {*IMAGE_HEADERS, *LABEL_HEADERS, *map(header_key, filter(None, (self.image_column, self.label_column)))}
        start = is_data.index(True)
        above = [row for row in rows[:start] if len(row) > 1 or len(rows[start]) == 1]
        headers = [row for row in above if known & set(map(header_key, row))] or above
        header = headers[-1] if headers else []
        for (number, line), row in zip(sample[:start], rows, strict=False):
            if row is not header or not known & set(map(header_key, row)):
                log.info(f"{self.path}, line {number} names no image, and is read as a heading: {line[:60]}")
        data = list(itertools.compress(rows, is_data))
        width = max(len(header), len(data[0]))
        columns = [[row[i] if i < len(row) else "" for row in data] for i in range(width)]
        paths = [i for i, column in enumerate(columns) if any(map(self._is_path, column))]
        names = [header[i] if i < len(header) else "" for i in range(width)]
        path = find_column(names, self.image_column, IMAGE_HEADERS, paths, "--image-column", self.path)
        assert path is not None
        layout = _Layout(split, sample[start][0], width, header, path)
        layout.part = next((i for i, name in enumerate(names) if header_key(name) in SPLIT_HEADERS), None)
        others = [
            i
            for i, column in enumerate(columns)
            if i not in (path, layout.part) and (any(column) or header_key(names[i]) in LABEL_HEADERS)
        ]
        layout.label = find_column(names, self.label_column, LABEL_HEADERS, others, "--label-column", self.path)
        return layout

    def _is_remark(self, number: int, line: str, layout: _Layout, name: str) -> bool:
        """A path or a label may start with # too."""
        if line.startswith("# ") or not os.path.isfile(os.path.join(self.root, name)):
            return True
        if layout.path:
            raise UsageError(
                f"{self.path}, line {number} starts with #, and may be a remark or a row. Put a space after the # "
                "of a remark, or quotes around the cell."
            )
        return False

    def _rows(self, file: IO[str]) -> Iterator[tuple[int, str, str, str]]:
        """Each row's line number, path, label and split."""
        lines = _lines(file, self.path)
        sample = list(itertools.islice(lines, _SNIFFED_ROWS))
        layout = self._layout(sample)
        for number, line in itertools.chain(sample, lines):
            if number < layout.first_line:
                continue
            cells = layout.split(line)
            if len(cells) != layout.width:
                if any(cells[layout.width :]) and not line.startswith("#"):
                    raise UsageError(
                        f"{self.path}, line {number} has {len(cells)} columns where the first row has {layout.width}. "
                        "Put quotes around a path or label that holds the separator."
                    )
                cells += [""] * layout.width
            name = cells[layout.path]
            if line.startswith("#") and self._is_remark(number, line, layout, name):
                continue
            if not self._is_path(name):
                if layout.header and cells[: len(layout.header)] == layout.header:
                    continue  # two tables joined end to end
                raise UsageError(
                    f"{self.path}, line {number}: {name[:80]!r} is not an image's path. Mend or remove the row."
                )
            if "\\" in name and not os.path.exists(os.path.join(self.root, name)):
                name = name.replace("\\", "/")
            label = "" if layout.label is None else cells[layout.label]
            yield number, name, label, WHOLE if layout.part is None else cells[layout.part].lower()

    def read(self, kind: LabelKind) -> Splits:
        store = FileStore(self.root, str(self.path))
        codes, part_codes = array("i"), array("i")
        spellings: dict[str, int] = {}
        first_lines: list[int] = []
        parts: dict[str, int] = {}
        with open_text(self.path) as file:
            for number, name, label, part in self._rows(file):
                store.append(name)
                if label not in spellings:
                    spellings[label] = len(spellings)
                    first_lines.append(number)
                codes.append(spellings[label])
                part_codes.append(parts.setdefault(part, len(parts)))
        if "" in parts:
            raise UsageError(f"{self.path} has rows with nothing in the split column. Fill them in, or remove them.")
        interpreted = kind.interpret(list(spellings), lambda code: f"{self.path}, line {first_lines[code]}")
        samples = Samples.coded(store, np.asarray(codes), interpreted=interpreted, kind=kind)
        if not any(os.path.exists(samples.name(index)) for index in samples.spread(32)) and samples.name(0).isascii():
            log.warning(f"{samples.name(0)} does not exist. If {self.path}'s paths start elsewhere, give --image-root.")
        if list(parts) == [WHOLE]:
            return {WHOLE: lambda: samples}
        members = np.asarray(part_codes)
        if unusual := [repr(part) for part in parts if part not in (*TRAIN_NAMES, *VAL_NAMES)]:
            log.warning(
                f"{self.path} has rows in the splits {some(unusual)}, which are used only if a flag names them."
            )
        return {part: functools.partial(samples.take, np.flatnonzero(members == code)) for part, code in parts.items()}


def table_splits(
    path: Path, root: str | None, image_column: str | None, label_column: str | None, kind: LabelKind = CLASS_LABELS
) -> Splits:
    if root is not None and not os.path.isdir(root):
        raise UsageError(f"The image root {root} of {path} is not a folder. Check the path.")
    try:
        return _Table(path, root or str(path.parent), image_column=image_column, label_column=label_column).read(kind)
    except csv.Error as error:
        raise UsageError(f"{path} is not a well-formed table: {error}. Save it again as CSV.") from error

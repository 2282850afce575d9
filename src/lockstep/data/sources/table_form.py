"""Tells from a table's first lines how they divide into cells, and which row is the header."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep.config.settings import SourceSettings
from lockstep.config.several import cells_of_row
from lockstep.data.labels import CLASS_LABELS, LabelKind
from lockstep.data.reading import doubt
from lockstep.data.sources import records
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, Roles, find_column
from lockstep.data.sources.heads import head_type
from lockstep.data.sources.locating import Locator
from lockstep.data.sources.records import Line, Record, Splitter
from lockstep.data.sources.split_column import PLAIN_HEADERS
from lockstep.data.sources.split_words import names_a_split
from lockstep.data.text import header_key, whole_number

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SPACES = " "
_SEPARATORS = ("\t", ",", ";", "|", _SPACES)


@dataclass(frozen=True, kw_only=True)
class Form:
    first_line: int  # the number of the first that holds data
    width: int
    header: list[str]  # empty if there is none
    headings: list[Line]  # what stands above the data, but for a header that names a column
    roles: Roles
    ends_in_tags: bool  # so that they need no quotes


@dataclass(frozen=True)
class FormFinder:
    path: Path
    locator: Locator
    options: SourceSettings
    kind: LabelKind = CLASS_LABELS

    def is_data(self, cells: Sequence[str]) -> bool:
        return any(map(self.locator.is_path, cells)) and not cells[0].startswith("# ")

    def _splitter(self, separator: str) -> Splitter:
        if separator != _SPACES:
            return functools.partial(records.split_at, separator)
        return records.split_after_first_word if self.locator.takes_ids else records.split_after_path

    def _has_file(self, rows: Sequence[Sequence[str]]) -> bool:
        return any(os.path.isfile(os.path.join(self.locator.root, cell)) for row in rows for cell in row)

    def separator(self, head: Sequence[str]) -> str | None:
        """The one under which most rows have a path and something else. None if the rows are paths alone."""
        best = None
        best_count = 0
        best_rows: list[list[str]] = []
        whole_line_paths = sum(self.locator.is_path(line.strip()) for line in head)
        for separator in _SEPARATORS:
            divided = [row for row in map(self._splitter(separator), head) if len(row) > 1]
            count = sum(any(map(self.locator.is_path, row)) for row in divided)
            # "my photo.jpg" and "a,b.jpg" are whole paths, unless the last cell has a path's header or is a file.
            last_is_headed = any(header_key(row[-1]) in IMAGE_HEADERS for row in divided)
            last_is_file = any(os.path.isfile(os.path.join(self.locator.root, row[-1])) for row in divided)
            # At the comma, "0,5;a.jpg" also gives what looks like a path.
            wins_tie = 0 < count == best_count and self._has_file(divided) and not self._has_file(best_rows)
            if (count > best_count or wins_tie) and (count > whole_line_paths or last_is_headed or last_is_file):
                best = separator
                best_rows = divided
                best_count = count
        return best

    def _words_are_columns(self, head: Sequence[str]) -> bool:
        """In `path fine coarse` they are, and in `path sea lion` they are not."""
        rows = [records.split_into_words(line) for line in head if not line.startswith("#")]
        data = [row for row in rows if self.is_data(row)]
        widths = set(map(len, data))
        if self.options.reading == "legacy" or len(widths) != 1 or (width := widths.pop()) < 3:
            return False
        for row in rows[: rows.index(data[0])]:
            if row and header_key(row[0]) in IMAGE_HEADERS:
                return len(row) == width and header_key("".join(row[1:])) not in LABEL_HEADERS
        are_numbers = all(whole_number(cell) is not None for row in data for cell in row[1:])
        if self.kind.holds == "tags" and not self.options.label_column:
            are_numbers = False  # they are one cell of indices, or of 0 and 1
        elif self.kind.holds == "numbers":
            are_numbers = True
        end_in_splits = all(names_a_split(row[-1]) for row in data)
        return are_numbers or end_in_splits or bool(self.options.label_column)

    def records(self, head: Sequence[str], lines: Iterator[Line]) -> Iterator[Record]:
        if self.path.suffix.lower() in JSON_SUFFIXES:
            return records.json_records(lines, self.path)
        separator = self.separator(head)
        if separator is None:
            return records.line_records(lines, records.as_one_cell)
        if separator == _SPACES and self._words_are_columns(head):
            return records.line_records(lines, records.split_into_words)
        if separator == _SPACES or self.options.reading == "legacy":
            return records.line_records(lines, self._splitter(separator))
        return records.csv_records(lines, separator, self.path)

    def count_images(self, head: Sequence[str]) -> int:
        """How many of these lines name an image, under any separator."""
        if self.path.suffix.lower() in JSON_SUFFIXES:
            return sum(self.is_data(cells) for _, _, cells in records.json_records(enumerate(head, 1), self.path))
        splitters = [records.as_one_cell, *map(self._splitter, _SEPARATORS)]
        return sum(any(self.is_data(split(line)) for split in splitters) for line in head)

    def _names_a_column(self, row: list[str]) -> bool:
        names = (self.options.image_column, self.options.label_column, *cells_of_row(self.options.label_column or ""))
        given = [header_key(name) for name in names if name]
        known = {*IMAGE_HEADERS, *LABEL_HEADERS, *(key for key in given if not key.isdecimal())}
        return any(header_key(cell) in known for cell in row)

    def _header(self, above_data: list[list[str]], data_width: int) -> list[str]:
        """The last row that names a known column; failing that, the last that could be a header."""
        possible = [row for row in above_data if len(row) > 1 or data_width == 1]  # a lone cell is a title
        likely = [row for row in possible if self._names_a_column(row)]
        if likely:
            return likely[-1]
        if possible:
            return possible[-1]
        return []

    def _image_column(self, names: list[str], columns: list[tuple[str, ...]]) -> int:
        possible = [index for index, cells in enumerate(columns) if any(map(self.locator.is_path, cells))]
        if self.locator.takes_ids:  # the label 1 is an id too, where there is a 1.png, but labels repeat
            possible = [index for index in possible if header_key(names[index]) not in LABEL_HEADERS] or possible
            possible = [index for index in possible if len(set(columns[index])) == len(columns[index])] or possible
        found = find_column(
            names,
            self.options.image_column,
            usual=IMAGE_HEADERS,
            possible=possible,
            flag="--image-column",
            source=self.path,
        )
        assert found is not None
        return found

    def _doubt_further_cells(self, columns: list[tuple[str, ...]], roles: Roles, *, headed: int) -> None:
        """Under image,label, the row a.jpg,sea,sunset would lose its second label."""
        further = {cell for column in columns[headed:] for cell in column if cell}
        if list(roles.labels) == [headed - 1] and not further.isdisjoint(columns[headed - 1]):
            doubt(
                f"{self.path} has rows with more cells than its header, and those look like further labels. For "
                "several labels an image, give --task multilabel. If they are another column, give it a header.",
                is_legacy=self.options.reading == "legacy",
            )

    def form(self, head: Sequence[Record]) -> Form | None:
        """None if no row names an image."""
        rows = [cells for _, _, cells in head]
        is_data = list(map(self.is_data, rows))
        if not any(is_data):
            return None
        start = is_data.index(True)
        header = self._header(rows[:start], data_width=len(rows[start]))
        width = max(len(header), len(rows[start]))
        if self.kind.holds != "class" and len(header) > 1 and self.is_data(rows[start][: len(header)]):
            width = len(header)  # more cells are then more tags, or a decimal comma, and never a column to pass over
        elif self.kind.holds == "tags" and len({len(row) for row in itertools.compress(rows, is_data)}) > 1:
            width = max(len(header), 2)  # a path, and as many tags as it has
        names = _padded(header, width)
        columns = list(zip(*(_padded(row, width) for row in itertools.compress(rows, is_data)), strict=True))
        image = self._image_column(names, columns)
        filled = [
            index
            for index, cells in enumerate(columns)
            if index != image and (any(cells) or header_key(names[index]) in (*LABEL_HEADERS, *PLAIN_HEADERS))
        ]
        top = head_type(self.kind)(
            source=str(self.path), names=names, cells=columns, options=self.options, kind=self.kind
        )
        roles = top.roles(image, filled)
        if len(header) < width and self._names_a_column(header):
            self._doubt_further_cells(columns, roles, headed=len(header))
        is_known_header = self._names_a_column(header) or len(roles.labels) > 1
        return Form(
            first_line=head[start][0],
            width=width,
            header=header,
            headings=[
                (number, line)
                for number, line, cells in head[:start]
                if line and not (cells is header and is_known_header)
            ],
            roles=roles,
            ends_in_tags=self.kind.holds == "tags" and list(roles.labels) == [width - 1],
        )


def _padded(cells: list[str], width: int) -> list[str]:
    """Exactly `width` cells."""
    return (cells + [""] * width)[:width]

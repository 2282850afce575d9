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
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, SPLIT_HEADERS, find_column
from lockstep.data.text import header_key
from lockstep.errors import UsageError, some
from lockstep.files import open_text

MAX_ROW_BYTES = 64 * 1024
_SURELY_SHORT_CHARACTERS = MAX_ROW_BYTES // 4  # a character takes at most four bytes
_SNIFFED_ROWS = 64
_SPACES = " "
_SEPARATORS = ("\t", ",", ";", "|", _SPACES)
_BLANKS = " \t\u00a0\u200b\ufeff\x1a"  # with no-break and zero-width spaces, a byte order mark and DOS's end of file
_EMPTY_ROW_CHARACTERS = _BLANKS + '\n,;|"'
_ANY_EXTENSION = "|".join(EXTENSIONS)
_PATH_THEN_REST = re.compile(
    rf"""
    (?: "(.+?)" | (.+\.(?:{_ANY_EXTENSION})) )  # a path in quotes, or one that ends in an extension
    (?: \s+ (.*) )?  # the rest
    """,
    re.IGNORECASE | re.VERBOSE,
)

# What is made once a row stays a plain tuple, since a table may have millions.
_Line = tuple[int, str]  # its number, and its text
_Splitter = Callable[[str], list[str]]


def _lines(file: IO[str], path: Path) -> Iterator[_Line]:
    """Those that hold anything."""
    # With a limit, so that a file with no line ends is not read whole.
    read_line = functools.partial(file.readline, MAX_ROW_BYTES + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > _SURELY_SHORT_CHARACTERS and len(line.rstrip("\n").encode()) > MAX_ROW_BYTES:
            raise UsageError(f"{path}, line {number} is over the limit of 64 KB for a row. Is it a list of images?")
        if "\0" in line:
            raise UsageError(f"{path}, line {number} holds a NUL byte. Save the list as UTF-8 text.")
        if line.strip(_EMPTY_ROW_CHARACTERS):
            yield number, line.rstrip("\n")


def _split_at_spaces(line: str) -> list[str]:
    cells = line.strip(_BLANKS).rsplit(None, 1)
    if len(cells) == 2 and has_image_extension(cells[0]) and not has_image_extension(cells[1]):
        return cells
    # Both the path and the label may hold spaces: the extension tells where the path ends.
    match = _PATH_THEN_REST.fullmatch(line.strip(_BLANKS))
    if not match:
        return cells
    quoted_path, bare_path, rest = match.groups()
    if rest:
        return [quoted_path or bare_path, rest.strip('"')]
    return [quoted_path or bare_path]


def _as_one_cell(line: str) -> list[str]:
    return [line.strip(_BLANKS + '"')]


def _splitter(separator: str) -> _Splitter:
    if separator == _SPACES:
        return _split_at_spaces

    def split(line: str) -> list[str]:
        if '"' in line:  # only quotes need the csv module, which is slower
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        else:
            cells = line.split(separator)
        return [cell.strip(_BLANKS) for cell in cells]

    return split


def _padded(cells: list[str], width: int) -> list[str]:
    """Exactly `width` cells."""
    return (cells + [""] * width)[:width]


@dataclass(kw_only=True)
class _Layout:
    split_line: _Splitter
    first_line: int  # the number of the first that holds data
    width: int
    header: list[str]  # empty if there is none
    path_column: int
    label_column: int | None
    split_column: int | None


class _Table:
    def __init__(self, path: Path, root: str, image_column: str | None, label_column: str | None) -> None:
        self.path = path
        self.root = root
        self.image_column = image_column
        self.label_column = label_column

    def _is_path(self, cell: str) -> bool:
        return has_image_extension(cell) or (bool(cell) and os.path.isfile(os.path.join(self.root, cell)))

    def _sniff(self, sample: Sequence[_Line]) -> _Splitter:
        """The separator under which most rows have a path and something else; failing that, paths alone."""
        best: _Splitter = _as_one_cell
        best_count = 0
        whole_line_paths = sum(self._is_path(line.strip()) for _, line in sample)
        for separator in _SEPARATORS:
            split_line = _splitter(separator)
            rows = [split_line(line) for _, line in sample]
            divided = [row for row in rows if len(row) > 1]
            count = sum(any(map(self._is_path, row)) for row in divided)
            # "my photo.jpg" and "a,b.jpg" are whole paths, unless the last cell has a path's header or is a file.
            last_is_headed = any(header_key(row[-1]) in IMAGE_HEADERS for row in divided)
            last_is_file = any(os.path.isfile(os.path.join(self.root, row[-1])) for row in divided)
            if count > best_count and (count > whole_line_paths or last_is_headed or last_is_file):
                best = split_line
                best_count = count
        return best

    def _names_a_column(self, row: list[str]) -> bool:
        given = [header_key(name) for name in (self.image_column, self.label_column) if name]
        known = {*IMAGE_HEADERS, *LABEL_HEADERS, *given}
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

    def _path_column(self, names: list[str], columns: list[tuple[str, ...]]) -> int:
        possible = [index for index, cells in enumerate(columns) if any(map(self._is_path, cells))]
        found = find_column(
            names, self.image_column, usual=IMAGE_HEADERS, possible=possible, flag="--image-column", source=self.path
        )
        assert found is not None
        return found

    def _label_column(
        self, names: list[str], columns: list[tuple[str, ...]], taken: Sequence[int | None]
    ) -> int | None:
        possible = [
            index
            for index, cells in enumerate(columns)
            if index not in taken and (any(cells) or header_key(names[index]) in LABEL_HEADERS)
        ]
        return find_column(
            names, self.label_column, usual=LABEL_HEADERS, possible=possible, flag="--label-column", source=self.path
        )

    def _layout(self, sample: Sequence[_Line]) -> _Layout:
        split_line = self._sniff(sample)
        rows = [split_line(line) for _, line in sample]
        is_data = [any(map(self._is_path, row)) and not row[0].startswith("# ") for row in rows]
        if not any(is_data):
            raise UsageError(
                f"{self.path} has no row with an image's path. Write 'path label' rows or a table, with each "
                f"path's extension, starting from {self.root} or from --image-root."
            )
        start = is_data.index(True)
        first_line, _ = sample[start]
        header = self._header(rows[:start], data_width=len(rows[start]))
        for (number, line), row in zip(sample[:start], rows[:start], strict=True):
            if row is not header or not self._names_a_column(row):
                log.info(f"{self.path}, line {number} names no image, and is read as a heading: {line[:60]}")

        width = max(len(header), len(rows[start]))
        names = _padded(header, width)
        data = [_padded(row, width) for row in itertools.compress(rows, is_data)]
        columns = list(zip(*data, strict=True))
        path_column = self._path_column(names, columns)
        split_column = next((index for index, name in enumerate(names) if header_key(name) in SPLIT_HEADERS), None)
        return _Layout(
            split_line=split_line,
            first_line=first_line,
            width=width,
            header=header,
            path_column=path_column,
            label_column=self._label_column(names, columns, taken=(path_column, split_column)),
            split_column=split_column,
        )

    def _is_remark(self, number: int, line: str, *, layout: _Layout, name: str) -> bool:
        """Whether a line that starts with # is a remark. A path or a label may start with # too."""
        if line.startswith("# ") or not os.path.isfile(os.path.join(self.root, name)):
            return True
        if layout.path_column > 0:  # the # is not part of the path, so the file's being there settles nothing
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
            cells = layout.split_line(line)
            if len(cells) != layout.width:
                if any(cells[layout.width :]) and not line.startswith("#"):
                    raise UsageError(
                        f"{self.path}, line {number} has {len(cells)} columns where the first row has {layout.width}. "
                        "Put quotes around a path or label that holds the separator."
                    )
                cells += [""] * layout.width
            name = cells[layout.path_column]
            if line.startswith("#") and self._is_remark(number, line, layout=layout, name=name):
                continue
            if not self._is_path(name):
                if layout.header and cells[: len(layout.header)] == layout.header:
                    continue  # two tables joined end to end
                raise UsageError(
                    f"{self.path}, line {number}: {name[:80]!r} is not an image's path. Mend or remove the row."
                )
            if "\\" in name and not os.path.exists(os.path.join(self.root, name)):
                name = name.replace("\\", "/")  # a list that was written on Windows
            label = "" if layout.label_column is None else cells[layout.label_column]
            split = WHOLE if layout.split_column is None else cells[layout.split_column].lower()
            yield number, name, label, split

    def _warn_if_misplaced(self, samples: Samples) -> None:
        finds_any = any(os.path.exists(samples.name(index)) for index in samples.spread(32))
        # A name with accents may be there under another spelling, which the store tries when it reads.
        if not finds_any and samples.name(0).isascii():
            log.warning(f"{samples.name(0)} does not exist. If {self.path}'s paths start elsewhere, give --image-root.")

    def read(self, kind: LabelKind) -> Splits:
        store = FileStore(self.root, str(self.path))
        # Labels and splits are numbered as they first appear, and each row keeps only those codes.
        label_codes = array("i")
        split_codes = array("i")
        spellings: dict[str, int] = {}
        splits: dict[str, int] = {}
        first_lines: list[int] = []  # where each spelling first appears, for messages
        with open_text(self.path) as file:
            for number, name, label, split in self._rows(file):
                store.append(name)
                if label not in spellings:
                    spellings[label] = len(spellings)
                    first_lines.append(number)
                label_codes.append(spellings[label])
                split_codes.append(splits.setdefault(split, len(splits)))
        if not len(store):
            raise UsageError(f"{self.path} has only remarks. Remove the # from its rows, or check --image-root.")
        if "" in splits:
            raise UsageError(f"{self.path} has rows with nothing in the split column. Fill them in, or remove them.")
        interpreted = kind.interpret(list(spellings), lambda code: f"{self.path}, line {first_lines[code]}")
        samples = Samples.coded(store, np.asarray(label_codes), interpreted=interpreted, kind=kind)
        self._warn_if_misplaced(samples)
        if list(splits) == [WHOLE]:
            return {WHOLE: lambda: samples}
        if unusual := [repr(split) for split in splits if split not in (*TRAIN_NAMES, *VAL_NAMES)]:
            log.warning(
                f"{self.path} has rows in the splits {some(unusual)}, which are used only if a flag names them."
            )
        codes = np.asarray(split_codes)
        return {split: functools.partial(samples.take, np.flatnonzero(codes == code)) for split, code in splits.items()}


def table_splits(
    path: Path, root: str | None, image_column: str | None, label_column: str | None, kind: LabelKind = CLASS_LABELS
) -> Splits:
    if root is not None and not os.path.isdir(root):
        raise UsageError(f"The image root {root} of {path} is not a folder. Check the path.")
    try:
        return _Table(path, root or str(path.parent), image_column=image_column, label_column=label_column).read(kind)
    except csv.Error as error:
        raise UsageError(f"{path} is not a well-formed table: {error}. Save it again as CSV.") from error

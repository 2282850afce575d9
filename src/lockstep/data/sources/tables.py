"""Lists of `path label` rows and tables in CSV, TSV or JSON: their form and their rows."""

import contextlib
import csv
import dataclasses
import functools
import itertools
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep.config.parsing import join_row, split_row
from lockstep.config.settings import SourceSettings
from lockstep.data.decode import has_image_extension
from lockstep.data.labels import CLASS_LABELS, LabelKind, header_key, whole_number
from lockstep.data.samples import Coder, FileStore, LeftOut, Reading, Splits, doubt
from lockstep.data.sources import records
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, Roles, find_column, head_type
from lockstep.data.sources.finding import Locator, Search, find_files, sharing_indices
from lockstep.data.sources.folders import Exclusion, names_masks, subfolders
from lockstep.data.sources.json_tables import JSON_SUFFIXES, json_records, read_lines
from lockstep.data.sources.masks import NO_SEGMENTATION, are_masks
from lockstep.data.sources.other_formats import TWO_IMAGES, count_images, refuse_pixels
from lockstep.data.sources.path_labels import is_part
from lockstep.data.sources.records import HEAD_ROWS, Line, Record, Splitter, peek
from lockstep.data.sources.split_names import PLAIN_HEADERS, names_a_split
from lockstep.data.sources.splits import Table
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.support.files import open_text

_SPACES = " "
_SEPARATORS = ("\t", ",", ";", "|", _SPACES)

_DEFAULTS = SourceSettings()
_FEWEST_ROW_NUMBERS = 8
_MOST_VERSIONS = 4  # of one image. A name that more files have, as 1.jpg in every class, is no id
_MOST_HEADINGS = 4  # that a table of ids may have, where a line that names no file may as well be a row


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

    def _end_in_files(self, rows: Sequence[Sequence[str]]) -> bool:
        ends = [row[-1] for row in rows]
        is_headed = any(header_key(end) in IMAGE_HEADERS for end in ends)
        return is_headed or self._has_file([ends]) or any(map(self.locator.search.find_all, ends))

    def separator(self, head: Sequence[str]) -> str | None:
        """The one under which most rows have a path and something else. None if the rows are paths alone."""
        best = None
        best_score = (0, True, True)
        whole_line_paths = sum(self.locator.is_path(line.strip()) for line in head)
        for separator in _SEPARATORS:
            divided = [row for row in map(self._splitter(separator), head) if len(row) > 1]
            count = sum(any(map(self.locator.is_path, row)) for row in divided)
            is_headed = any(map(self._names_a_column, divided[:1]))
            # At the comma, "0,5;a.jpg" also gives what looks like a path.
            score = (count, is_headed, self._has_file(divided))
            # "my photo.jpg" and "a,b.jpg" are whole paths, unless there is a header, or the last cell is a file.
            if score > best_score and (count > whole_line_paths or is_headed or self._end_in_files(divided)):
                best = separator
                best_score = score
        return best

    def _words_are_columns(self, head: Sequence[str]) -> bool:
        """In `path fine coarse` they are, and in `path sea lion` they are not."""
        rows = [records.split_into_words(line) for line in head if not line.startswith("#")]
        data = [row for row in rows if self.is_data(row)]
        widths = set(map(len, data))
        if len(widths) != 1 or (width := widths.pop()) < 3:
            return False
        for row in rows[: rows.index(data[0])]:
            if row and header_key(row[0]) in IMAGE_HEADERS:
                return len(row) == width and header_key("".join(row[1:])) not in LABEL_HEADERS
        if _heads_all_but_the_first(rows[: rows.index(data[0])], width):
            return True
        are_numbers = all(whole_number(cell) is not None for row in data for cell in row[1:])
        if self.kind.holds == "tags" and not self.options.label_column:
            are_numbers = False  # they are one cell of indices, or of 0 and 1
        elif self.kind.holds == "numbers":
            are_numbers = True
        end_in_splits = all(names_a_split(row[-1]) for row in data)
        return are_numbers or end_in_splits or bool(self.options.label_column)

    def _start_with_numbers(self, head: Sequence[str]) -> bool:
        """As `17 birds/a.jpg`, unless there is a file of that name."""
        rows = list(map(records.split_after_first_word, head))
        if not rows or not all(len(row) == 2 and row[0].isdecimal() for row in rows):
            return False
        return not self._has_file([head]) and any(self.locator.search.find_all(path) for _, path in rows)

    def records(self, head: Sequence[str], lines: Iterator[Line]) -> Iterator[Record]:
        if self.path.suffix.lower() in JSON_SUFFIXES:
            return json_records(lines, self.path)
        separator = self.separator(head)
        if separator is None and self._start_with_numbers(head):
            return records.line_records(lines, records.split_after_first_word)
        if separator is None:
            return records.line_records(lines, records.as_one_cell)
        if separator == _SPACES and self._words_are_columns(head):
            return records.line_records(lines, records.split_into_words)
        if separator == _SPACES:
            return records.line_records(lines, self._splitter(separator))
        return records.csv_records(lines, separator, self.path)

    def divide_each_way(self, head: Sequence[str]) -> list[list[list[str]]]:
        """The cells of each line, under each separator."""
        if self.path.suffix.lower() in JSON_SUFFIXES:
            return [[cells] for _, _, cells in json_records(enumerate(head, 1), self.path)]
        splitters = [records.as_one_cell, records.split_after_first_word, *map(self._splitter, _SEPARATORS)]
        return [[split(line) for split in splitters] for line in head]

    def count_images(self, head: Sequence[str]) -> int:
        """How many of these lines name an image, under any separator."""
        return sum(any(map(self.is_data, divisions)) for divisions in self.divide_each_way(head))

    def _names_a_column(self, row: list[str]) -> bool:
        names = (self.options.image_column, self.options.label_column, *split_row(self.options.label_column or ""))
        given = [header_key(name) for name in names if name]
        known = {*IMAGE_HEADERS, *LABEL_HEADERS, *(key for key in given if not key.isdecimal())}
        return any(header_key(cell) in known for cell in row)

    def _header(self, above_data: list[list[str]], data_width: int) -> list[str]:
        """The last row that names a known column; failing that, the last that could be a header."""
        possible = [row for row in above_data if len(row) > 1 or data_width == 1]  # a lone cell is a title

        def is_remark(row: list[str]) -> bool:
            is_placed = row is above_data[-1] or any(header_key(cell) in IMAGE_HEADERS for cell in row)
            return row[0].startswith("#") and not (is_placed and len(row) == data_width)

        possible = list(itertools.filterfalse(is_remark, possible))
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
        wanted = self.options.image_column
        try:
            found = find_column(names, wanted, IMAGE_HEADERS, possible, flag="--image-column", source=self.path)
        except UsageError as error:
            raise UsageError(f"{error} {'' if wanted or self.locator.takes_ids else TWO_IMAGES}".rstrip()) from None
        assert found is not None
        return found

    def _doubt_further_cells(self, columns: list[tuple[str, ...]], roles: Roles, *, headed: int) -> None:
        """Under image,label, the row a.jpg,sea,sunset would lose its second label."""
        further = {cell for column in columns[headed:] for cell in column if cell}
        if list(roles.labels) == [headed - 1] and not further.isdisjoint(columns[headed - 1]):
            doubt(
                f"{self.path} has rows with more cells than its header, and those look like further labels. For "
                "several labels an image, give --task multilabel. If they are another column, give it a header.",
            )

    def _doubt_two_images(self, columns: list[tuple[str, ...]], roles: Roles) -> None:
        cells = [columns[column][0].partition("\n")[0] for column in (roles.image, *roles.labels[:1])]
        is_joined = count_images(cells[0]) > 1 and not self._has_file([cells[:1]])
        if is_joined or (any(map(count_images, cells[1:])) and not self.options.label_column):
            doubt(f"A row of {self.path} has two images ({some(cells)}). {TWO_IMAGES}")

    def form(self, head: Sequence[Record]) -> Form | None:
        """None if no row names an image."""
        rows = [cells for _, _, cells in head]
        is_data = list(map(self.is_data, rows))
        if not any(is_data):
            return None
        start = is_data.index(True)
        header = self._header(rows[:start], data_width=len(rows[start]))
        is_spaced = head[start][1].split() == rows[start]
        if is_spaced and _heads_all_but_the_first([header], len(rows[start])) and not self._names_a_column(header[:1]):
            header.insert(0, "")
        width = max(len(header), len(rows[start]))
        if self.kind.holds != "class" and len(header) > 1 and self.is_data(rows[start][: len(header)]):
            width = len(header)  # more cells are then more tags, or a decimal comma, and never a column to pass over
        elif self.kind.holds == "tags" and len({len(row) for row in itertools.compress(rows, is_data)}) > 1:
            width = max(len(header), 2)  # a path, and as many tags as it has
        names = _pad(header, width)
        columns = list(zip(*(_pad(row, width) for row in itertools.compress(rows, is_data)), strict=True))
        image = self._image_column(names, columns)
        filled = [
            index
            for index, cells in enumerate(columns)
            if index != image and (any(cells) or header_key(names[index]) in (*LABEL_HEADERS, *PLAIN_HEADERS))
            if not (index < image and not names[index] and _numbers_rows(cells))
        ]
        top = head_type(self.kind)(
            source=str(self.path), names=names, cells=columns, options=self.options, kind=self.kind
        )
        roles = top.roles(image, filled)
        self._doubt_two_images(columns, roles)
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


def _heads_all_but_the_first(above_data: Sequence[list[str]], width: int) -> bool:
    """Whether the last line is a header with no name for the column of files, as R writes one."""
    return bool(above_data) and len(above_data[-1]) == width - 1 > 2 and above_data[-1][0][:1] != "#"


def _numbers_rows(cells: Sequence[str]) -> bool:
    first = whole_number(cells[0]) or 0
    return len(cells) >= _FEWEST_ROW_NUMBERS and list(map(whole_number, cells)) == [*range(first, first + len(cells))]


def _pad(cells: list[str], width: int) -> list[str]:
    """Exactly `width` cells."""
    return (cells + [""] * width)[:width]


class _Rows:
    """A table's rows, as they are read."""

    def __init__(self, path: Path, form: Form, locator: Locator, *, separator: str, keeps_lines: bool) -> None:
        self.store = FileStore(locator.root, str(path))
        self.has_strays = False  # some rows name files that lie elsewhere under the root
        self.labels = Coder()
        self.kept = {column: Coder() for column in form.roles.kept}
        self._keeps_lines = keeps_lines
        self._separator = separator
        self._path = path
        self._form = form
        self._locator = locator
        self._remarks = 0
        self._repeated_headers = 0

    def _is_remark(self, number: int, line: str, name: str) -> bool:
        """Whether a line that starts with # is a remark. A path or a label may start with # too."""
        if line.startswith("# ") or not os.path.isfile(os.path.join(self._locator.root, name)):
            return True
        if self._form.roles.image > 0:  # the # is not part of the path, so the file's being there settles nothing
            raise UsageError(
                f"{self._path}, line {number} starts with #, and may be a remark or a row. Put a space after the # "
                "of a remark, or quotes around the cell."
            )
        return False

    def _fill_row(self, number: int, line: str, cells: list[str]) -> list[str]:
        width = self._form.width
        if self._form.ends_in_tags and self._separator in (",", ";", "|") and len(cells) > width:
            return [*cells[: width - 1], self._separator.join(filter(None, cells[width - 1 :]))]
        if any(cells[width:]) and not line.startswith("#"):
            first = "the header" if len(self._form.header) == width else "the first row"
            raise UsageError(
                f"{self._path}, line {number} has {len(cells)} columns where {first} has {width}. "
                "Put quotes around a path or label that holds the separator."
            )
        return cells + [""] * width

    def _no_image(self, number: int, name: str) -> UsageError:
        what = f"the id of an image in {self._locator.search.root}" if self._locator.takes_ids else "an image's path"
        return UsageError(f"{self._path}, line {number}: {name[:80]!r} is not {what}. Mend or remove the row.")

    def add(self, records: Iterable[Record]) -> None:
        form = self._form
        roles = form.roles
        label_column = roles.labels[0] if len(roles.labels) == 1 else None
        for number, line, cells in records:
            if number < form.first_line:
                continue
            if len(cells) != form.width:
                cells = self._fill_row(number, line, cells)
            name = cells[roles.image]
            if line.startswith("#") and self._is_remark(number, line, name):
                self._remarks += 1
                continue
            if not has_image_extension(name):
                if form.header and cells[: len(form.header)] == form.header:
                    self._repeated_headers += 1  # two tables joined end to end
                    continue
                if path := self._locator.complete_path(name):
                    name = path
                elif self._locator.search.find(name):
                    self.has_strays = True
                else:
                    raise self._no_image(number, name)
            if "\\" in name and not os.path.exists(os.path.join(self.store.root, name)):
                name = name.replace("\\", "/")  # a list that was written on Windows
            self.store.append(name)
            if label_column is None:
                several = [cells[column] for column in roles.labels]
                self.labels.add(roles.spelling(several, f"{self._path}, line {number}") if several else "", number)
            else:
                self.labels.add(cells[label_column], number)
            if self.kept:
                for column, coder in self.kept.items():
                    coder.add(cells[column], number)
            if self._keeps_lines:
                self.store.lines.append(number)

    @property
    def reading(self) -> Reading:
        headings = some([f"line {number}: {line[:60]}" for number, line in self._form.headings], 3)
        return self._form.roles.reading.leaving_out(
            LeftOut(len(self._form.headings), f"lines above the data, read as headings ({headings})"),
            LeftOut(self._remarks, "remarks, which start with #"),
            LeftOut(self._repeated_headers, "repeats of the header"),
        )


def _locator(path: Path, head: Sequence[str], root: str | None, options: SourceSettings) -> Locator:
    """Cells are taken for ids only if none is a path."""
    search = Search(path, root or str(path.parent), options.exclude)

    def count_ids(folder: str) -> int:
        return FormFinder(path, Locator(folder, search, takes_ids=True), options).count_images(head)

    plain = Locator(search.root, search)
    if not head or FormFinder(path, plain, options).count_images(head):
        return plain
    rows = max(len(head) - _MOST_HEADINGS, 1)
    folder = search.root if count_ids(search.root) >= rows / 2 else None
    if folder is None and root is None:
        folder = search.find_folder(count_ids, wanted=rows)
    if folder and root is None and folder != search.root and are_masks(folder):
        return _locate_photos(folder, search, lambda top: search.find_folder(count_ids, rows, top=top))
    return Locator(folder or search.root, search, takes_ids=True, searches=folder is None)


def _locate_photos(masks: str, search: Search, find_folder: Callable[[str], str | None]) -> Locator:
    """A table of ids that lies among the annotations finds their masks first. Its photos are a level above."""
    top = os.path.normpath(os.path.join(search.root, os.pardir))
    search.exclusion = Exclusion(join_row([os.path.relpath(masks, top)]), top)
    try:
        photos = find_folder(top)
    except UsageError:  # other sets lie beside it
        photos = None
    if photos and names_masks(os.path.relpath(masks, top)) and not are_masks(photos):
        log.info(f"{masks} holds masks, so the images of {search.table} are those in {photos}. {NO_SEGMENTATION}")
        return Locator(photos, Search(search.table, photos, None), takes_ids=True)
    if photos and not are_masks(photos):
        doubt(
            f"The images of {search.table} may be those in {masks}, which look like masks, or those in {photos}. "
            f"{NO_SEGMENTATION} For the second, give --image-root {shlex.quote(photos)}."
        )
    return Locator(masks, Search(search.table, search.root, None), takes_ids=True)


def count_named(path: Path, root: str | None, options: SourceSettings) -> int:
    """The images that the first rows of any file name. 0 unless most of the rows do."""
    with contextlib.suppress(UsageError, csv.Error), open_text(path) as file:
        head, _ = peek(read_lines(file, path))
        search = Search(path, root or str(path.parent), options.exclude)
        finder = FormFinder(path, Locator(search.root, search), options)
        rows = [{cell for cells in divisions for cell in cells} for divisions in finder.divide_each_way(head)]
        named = {found[0] for row in rows for cell in row if 0 < len(found := search.find_all(cell)) <= _MOST_VERSIONS}
        return len(named) if 2 * len(named) > len(head) - _MOST_HEADINGS else 0
    return 0


def _read_rows(path: Path, root: str | None, options: SourceSettings, *, kind: LabelKind) -> tuple[_Rows, Form, str]:
    """Also gives the separator."""
    with open_text(path) as file:
        head, lines = peek(read_lines(file, path))
        locator = _locator(path, head, root, options)
        finder = FormFinder(path, locator, options, kind)
        records = finder.records(head, lines)
        first_records = list(itertools.islice(records, HEAD_ROWS))
        form = finder.form(first_records)
        if form is None:
            refuse_pixels(head, path)
            raise UsageError(
                f"{path} has no row with an image's path or id. Write 'path label' rows or a table, and keep the "
                f"images anywhere under {locator.root} or under --image-root.{_suggest_root(path, root, options)}"
            )
        separator = finder.separator(head) or ""
        keeps_lines = kind.holds != "class" or bool(form.roles.kept)
        rows = _Rows(path, form, locator, separator=separator, keeps_lines=keeps_lines)
        rows.add(itertools.chain(first_records, records))
    if not len(rows.store):
        raise UsageError(f"{path} has only remarks. Remove the # from its rows, or check --image-root.")
    rows.store = find_files(rows.store, locator.search, is_root_given=root is not None, has_strays=rows.has_strays)
    tried = [rows.store.name(row) for row in range(0, len(rows.store), len(rows.store) // HEAD_ROWS + 1)]
    # A name with accents may be there under another spelling, which the store tries.
    if tried[0].isascii() and not any(map(os.path.exists, tried)):
        log.warning(f"{tried[0]} does not exist. If {path}'s paths start elsewhere, give --image-root.")
    return rows, form, separator


def _suggest_root(path: Path, root: str | None, options: SourceSettings) -> str:
    """Many sets keep their lists in one folder, and their images in the next."""
    holders = [] if root else subfolders(os.path.normpath(path.parent / os.pardir))
    found = (folder for folder in holders if is_part(os.path.basename(folder)) and count_named(path, folder, options))
    return "".join(
        f" For those beside it, give --image-root {shlex.quote(each)}." for each in itertools.islice(found, 1)
    )


def table_splits(
    path: Path,
    root: str | None,
    image_column: str | None,
    label_column: str | None,
    kind: LabelKind = CLASS_LABELS,
    options: SourceSettings = _DEFAULTS,
) -> Splits:
    """The root and the columns take the place of those in `options`."""
    if root is not None and not os.path.isdir(root):
        raise UsageError(f"The image root {root} of {path} is not a folder. Check the path.")
    options = dataclasses.replace(options, image_column=image_column, label_column=label_column)
    try:
        with sharing_indices():
            rows, form, separator = _read_rows(path, root, options, kind=kind)
    except csv.Error as error:
        raise UsageError(f"{path} is not a well-formed table: {error}. Save it again as CSV.") from error
    reading = rows.reading
    if rows.store.root != str(path.parent):
        reading = reading.with_facts(f"files in {rows.store.root}")
    table = Table(
        store=rows.store,
        count=len(rows.store),
        roles=form.roles,
        source=form.roles.label_source(options, separator),
        reading=reading,
        labels=rows.labels.coded() if form.roles.labels else None,
        read_column=lambda column: rows.kept[column].coded(),
        where=lambda code: f"{path}, line {rows.labels.first_lines[code]}",
    )
    return table.to_splits(kind, trusts_header=True)

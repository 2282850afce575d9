"""Lists of `path label` rows, and tables in CSV, TSV or JSON Lines."""

import csv
import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from lockstep.config.settings import SourceSettings
from lockstep.console import log
from lockstep.data.coded import Coder
from lockstep.data.decode import has_image_extension
from lockstep.data.labels import CLASS_LABELS, LabelKind
from lockstep.data.reading import LeftOut, Reading
from lockstep.data.samples import FileStore, Samples, Splits
from lockstep.data.sources.labelling import labelled
from lockstep.data.sources.locating import Locator, folder_beside
from lockstep.data.sources.records import HEAD_ROWS, Record, numbered_lines, peek
from lockstep.data.sources.split_column import divided
from lockstep.data.sources.table_form import Form, FormFinder
from lockstep.errors import UsageError, some
from lockstep.files import open_text

_DEFAULTS = SourceSettings()
_FILES_LOOKED_FOR = 32
_MOST_HEADINGS = 4  # that a table of ids may have, where a line that names no file may as well be a row


class _Rows:
    """A table's rows, as they are read."""

    def __init__(self, path: Path, form: Form, locator: Locator, *, separator: str, keeps_lines: bool) -> None:
        self.store = FileStore(locator.root, str(path))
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

    def _filled(self, number: int, line: str, cells: list[str]) -> list[str]:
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
        what = f"the id of an image in {self._locator.root}" if self._locator.takes_ids else "an image's path"
        return UsageError(f"{self._path}, line {number}: {name[:80]!r} is not {what}. Mend or remove the row.")

    def add(self, records: Iterable[Record]) -> None:
        form = self._form
        roles = form.roles
        label_column = roles.labels[0] if len(roles.labels) == 1 else None
        for number, line, cells in records:
            if number < form.first_line:
                continue
            if len(cells) != form.width:
                cells = self._filled(number, line, cells)
            name = cells[roles.image]
            if line.startswith("#") and self._is_remark(number, line, name):
                self._remarks += 1
                continue
            if not has_image_extension(name):
                if form.header and cells[: len(form.header)] == form.header:
                    self._repeated_headers += 1  # two tables joined end to end
                    continue
                name = self._locator.completed(name) or ""
                if not name:
                    raise self._no_image(number, cells[roles.image])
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

    def count_ids(folder: str) -> int:
        return FormFinder(path, Locator(folder, takes_ids=True), options).count_images(head)

    plain = Locator(root or str(path.parent))
    if not head or FormFinder(path, plain, options).count_images(head):
        return plain
    rows = max(len(head) - _MOST_HEADINGS, 1)
    if root is None and count_ids(plain.root) < rows / 2:
        root = folder_beside(path, count_ids, wanted=rows)
    return Locator(root or plain.root, takes_ids=True)


def _find_files(store: FileStore, path: Path, *, may_search: bool) -> None:
    """Moves the root to a folder beside the table if the files are there, and warns if they are nowhere."""
    step = max(len(store) // _FILES_LOOKED_FOR, 1)
    names = [store.relative_path(row) for row in range(0, len(store), step)]

    def count_found(folder: str) -> int:
        return sum(os.path.exists(os.path.join(folder, name)) for name in names)

    if count_found(store.root):
        return
    if may_search and (folder := folder_beside(path, count_found, wanted=len(names))):
        store.root = folder
    elif names[0].isascii():  # a name with accents may be there under another spelling, which the store tries
        log.warning(f"{store.name(0)} does not exist. If {path}'s paths start elsewhere, give --image-root.")


def _read_rows(path: Path, root: str | None, options: SourceSettings, *, kind: LabelKind) -> tuple[_Rows, Form, str]:
    """Also gives the separator."""
    with open_text(path) as file:
        head, lines = peek(numbered_lines(file, path))
        finder = FormFinder(path, _locator(path, head, root, options), options, kind)
        records = finder.records(head, lines)
        first_records = list(itertools.islice(records, HEAD_ROWS))
        form = finder.form(first_records)
        if form is None:
            raise UsageError(
                f"{path} has no row with an image's path or id. Write 'path label' rows or a table, with paths that "
                f"start from {finder.locator.root} or from --image-root."
            )
        separator = finder.separator(head) or ""
        keeps_lines = kind.holds != "class" or bool(form.roles.kept)
        rows = _Rows(path, form, finder.locator, separator=separator, keeps_lines=keeps_lines)
        rows.add(itertools.chain(first_records, records))
    if not len(rows.store):
        raise UsageError(f"{path} has only remarks. Remove the # from its rows, or check --image-root.")
    return rows, form, separator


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
        rows, form, separator = _read_rows(path, root, options, kind=kind)
    except csv.Error as error:
        raise UsageError(f"{path} is not a well-formed table: {error}. Save it again as CSV.") from error
    _find_files(rows.store, path, may_search=root is None)
    reading = rows.reading
    if rows.store.root != str(path.parent):
        reading = reading.with_facts(f"files in {rows.store.root}")
    roles = form.roles
    if roles.labels:
        samples = labelled(
            rows.store,
            rows.labels.coded(),
            kind=kind,
            source=roles.label_source(options, separator),
            reading=reading,
            where=lambda code: f"{path}, line {rows.labels.first_lines[code]}",
        )
    else:
        samples = dataclasses.replace(Samples.unlabelled(rows.store, len(rows.store)), reading=reading)
    samples = roles.grouped(samples, lambda column: rows.kept[column].coded())
    columns = {roles.title(column): rows.kept[column].coded() for column in roles.splits}
    return divided(samples, columns, options=options, trusts_header=True)

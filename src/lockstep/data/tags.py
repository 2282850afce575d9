"""Labels of which an image has any number. They are held as a row of 0 and 1 an image."""

import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.config.memory import require_memory
from lockstep.console import log
from lockstep.data.label_doubts import LITERALLY, Where, doubt_of_missing
from lockstep.data.labels import CELL_JOINT, UNLABELLED, Interpreted, NamedLabels, natural_order
from lockstep.data.text import BLANKS, header_key, truth, whole_number
from lockstep.errors import UsageError, some

TAG_HEADERS = ("labels", "tags", "label", "tag", "classes", "categories", "attributes", "targets", "target", "class")
SPACE = " "
_MARKS = {",": "commas", ";": "semicolons", "|": "bars"}
_NAMED_SEPARATORS = {"space": SPACE, "comma": ",", "semicolon": ";", "bar": "|", "tab": "\t", "none": ""}
_BRACKETED = re.compile(r"\[([^\[\]]*)\]|\{([^{}]*)\}|\(([^()]*[,'\"][^()]*|)\)", re.DOTALL)
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_NUMBERS = re.compile(r"[-0-9.,;\s]*")
_TYPED_ANSWERS = {"y": True, "t": True, "x": True, "n": False, "f": False, "-1": False}
_OTHER_JOINTS = re.compile(r"\s*[/+&]\s*|\s+")
_FRACTION = re.compile(r"[-+]?[0-9]*\.[0-9]+")


def _json_items(value: Any) -> list[str] | None:
    if isinstance(value, dict) and all(answer in (0, 1) for answer in value.values()):
        return [name for name, answer in value.items() if answer]
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return [str(int(item) if isinstance(item, bool) else item) for item in value]
    return None


def list_items(cell: str) -> list[str] | None:
    """Of a cell that holds a list as JSON, Python or NumPy writes one. None for any other."""
    if not cell.startswith(("[", "{", "(")):
        return [] if cell == "set()" else None
    try:
        return _json_items(json.loads(cell))
    except (ValueError, RecursionError):
        match = _BRACKETED.fullmatch(cell)
    if match is None:
        return None
    inside = "".join(match.groups(""))
    if inside.lstrip().startswith(("'", '"', "np.str_(")):
        return [single or double for single, double in _QUOTED.findall(inside)]
    if _NUMBERS.fullmatch(inside):
        return [number.rstrip(".") for number in re.split(r"[,;\s]+", inside) if number]
    return inside.split(",")


def _answer(cell: str) -> bool | None:
    return _TYPED_ANSWERS.get(cell.lower(), truth(cell or "0"))


def are_answers(cells: Sequence[str]) -> bool:
    """Whether these are mostly yes and no. A stray word, such as n/a, is refused later with its line."""
    return 2 * sum(_answer(cell) is None for cell in cells) < len(cells)


def _are_vectors(rows: Sequence[Sequence[str]]) -> bool:
    """[0, 1, 0] gives an answer for each label, where [1] and [0, 2] list indices."""
    lengths = {len(row) for row in rows if row}
    return len(lengths) == 1 and lengths != {1} and all(whole_number(item) in (0, 1) for row in rows for item in row)


def _warn_of_split_names(rows: Sequence[Sequence[str]]) -> None:
    """Words that never come apart may be one name, such as polar bear."""
    rows_of: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        for word in row:
            rows_of.setdefault(word, []).append(index)
    pairs = (pair for row in rows for pair in itertools.pairwise(row))
    names = {f"{first} {second}" for first, second in pairs if rows_of[first] == rows_of[second] and first.isalpha()}
    if names:
        log.warning(
            f"Labels are divided at spaces, and these always come together: {some(sorted(names))}. If each is one "
            "name, give --label-separator, or --label-separator none."
        )


@dataclass(frozen=True, kw_only=True)
class TagLabels(NamedLabels):
    """A row of -1 has no answers, as in a test split."""

    holds = "tags"

    def _found_separator(self, cells: Sequence[str], where: Callable[[str], str]) -> str:
        """`cells` are those that are not written as lists."""
        if given := self.source.options.label_separator:
            return _NAMED_SEPARATORS.get(given.lower(), given)
        unknown = [cell for cell in cells if cell not in self.known]
        examples = {mark: cell for cell in reversed(unknown) for mark in _MARKS if mark in cell}
        if len(examples) > 1:
            (first, one), (second, other), *_ = examples.items()
            raise UsageError(
                f"{where(one)}: the labels {one[:80]!r} hold {first!r}, and {other[:80]!r} holds {second!r}. Write one "
                "separator throughout, or name it with --label-separator."
            )
        if not examples:
            return SPACE if any(len(cell.split()) > 1 for cell in unknown) else ""
        ((mark, example),) = examples.items()
        # One stray comma must not turn every "sea sunset" into a name.
        alone = set(cells)
        spaced = [cell for cell in unknown if mark not in cell and cell not in cell.split()]
        spaced = [cell for cell in spaced if not alone.isdisjoint(cell.split())]
        if len(spaced) >= sum(mark in cell for cell in unknown):
            raise UsageError(
                f"{where(spaced[0])}: {spaced[0][:80]!r} may be one label, or several, since {example[:80]!r} holds "
                f"{mark!r}. Give --label-separator {mark!r}, or --label-separator space."
            )
        return mark

    def _divided(self, cell: str, separator: str) -> list[str]:
        if (items := list_items(cell)) is None:
            if not separator or (cell in self.known and not self.source.options.label_separator):
                items = [cell]
            else:
                items = cell.split(None if separator == SPACE else separator)
        return [name for item in items if (name := unicodedata.normalize("NFC", item.strip(BLANKS + "\n")))]

    def _doubt_names(self, rows: Sequence[Sequence[str]], separator: str, where: Where) -> None:
        first_row: dict[str, int] = {}
        for index, row in enumerate(rows):
            for name in row:
                first_row.setdefault(name, index)
        names = [name for name in first_row if name not in self.known]
        if message := doubt_of_missing(names, lambda index: where(first_row[names[index]]), "Leave the cell empty"):
            raise UsageError(message)
        for name in names:
            if _FRACTION.fullmatch(name) and whole_number(name) is None:
                raise UsageError(
                    f"{where(first_row[name])}: the label {name!r} is a fraction. To predict numbers, give --task "
                    f"regression. Otherwise {LITERALLY}."
                )
            parts = _OTHER_JOINTS.split(name)
            if len(parts) > 1 and first_row.keys() >= set(parts) and not self._has_separator:
                raise UsageError(
                    f"{where(first_row[name])}: {name!r} may be one label, or several. Write one separator throughout, "
                    f"and name it with --label-separator. To keep it whole, give "
                    f"--label-separator {separator or 'none'!r}."
                )

    @property
    def _has_separator(self) -> bool:
        return self.source.options.label_separator is not None

    def _matrix(self, rows: Sequence[Sequence[str]], classes: Sequence[str]) -> np.ndarray:
        subject = f"A table of {len(rows):,} distinct cells and {len(classes):,} labels"
        require_memory(len(rows) * len(classes), subject, "Is --label-column a column of labels?")
        place_of = {name: place for place, name in enumerate(classes)}
        labels = np.zeros((len(rows), len(classes)), np.int8)
        for index, row in enumerate(rows):
            labels[index, [place_of[name] for name in row]] = 1
        return labels

    def _from_names(self, spellings: list[str], where: Where) -> Interpreted:
        cells_by_row = [spelling.split(CELL_JOINT) for spelling in spellings]
        plain = {cell: index for index, cells in enumerate(cells_by_row) for cell in cells if list_items(cell) is None}
        separator = self._found_separator(list(plain), lambda cell: where(plain[cell]))
        rows = [[name for cell in cells for name in self._divided(cell, separator)] for cells in cells_by_row]
        facts = (f"labels divided at {_MARKS.get(separator, 'spaces' if separator == SPACE else repr(separator))}",)
        if not self.source.declared and _are_vectors(rows):
            answers = [[str(place) for place, item in enumerate(row) if whole_number(item)] for row in rows]
            classes = [str(place) for place in range(max(map(len, rows)))]
            return Interpreted(self._matrix(answers, classes), classes, True, ("a 0 or 1 for each label, by index",))
        are_indices = not (self.is_literal or self.source.declared) and all(
            whole_number(name) is not None for row in rows for name in row
        )
        if are_indices:
            rows = [[str(whole_number(name)) for name in row] for row in rows]
        elif not self.is_literal and not self.source.declared:
            self._doubt_names(rows, separator, where)
            if separator == SPACE and not self._has_separator and not self.known:
                _warn_of_split_names(rows)
        classes = list(self.source.declared) or sorted({name for row in rows for name in row}, key=natural_order)
        return Interpreted(self._matrix(rows, classes), classes, are_indices, facts if separator else ())

    def _from_answers(self, rows: list[list[str]], where: Where) -> Interpreted:
        headers = [unicodedata.normalize("NFC", header) for header in self.source.headers]
        numbered = not any(headers)
        classes = [str(place) for place in range(len(headers))] if numbered else headers
        if "" in classes or len(set(classes)) < len(classes):
            raise UsageError(f"{where(0)}: each column of 0 and 1 needs a header of its own, to name its label.")
        written = {cell for row in rows for cell in row}
        says_no = {cell for cell in written if cell and _answer(cell) is False}
        wrong = {cell for cell in written if _answer(cell) is None}
        if "-1" in says_no and len(says_no) > 1:  # alone it is a no, as in CelebA; beside 0 it means unsure
            wrong.add("-1")
        for index, row in enumerate(rows if wrong else ()):
            for name, cell in zip(classes, row, strict=True):
                if cell in wrong:
                    raise UsageError(f"{where(index)}: the column {name} holds {cell[:40]!r}. Write 0 or 1.")
        answer = functools.cache(_answer)
        labels = np.array([[answer(cell) for cell in row] for row in rows], np.int8)
        if says_no:  # then an empty cell is no answer
            labels[["" in row for row in rows]] = UNLABELLED
        order = sorted(range(len(classes)), key=lambda place: natural_order(classes[place]))
        return Interpreted(labels[:, order], [classes[place] for place in order], numbered)

    def interpret(self, spellings: list[str], where: Where) -> Interpreted:
        headers = self.source.headers
        rows = [spelling.split(CELL_JOINT) for spelling in spellings]
        cells = [cell for row in rows for cell in row if cell]
        if len(headers) > 1:
            has_answers = not cells or are_answers(cells)
        else:  # a lone column such as has_crack
            is_named_for_label = bool(self.source.header) and header_key(self.source.header) not in TAG_HEADERS
            has_answers = is_named_for_label and bool(cells) and None not in map(truth, cells)
        # Columns that say present and absent repeat a word within a row, which slots for names never do.
        has_answers |= len(set(cells)) <= 2 and any(len(set(filter(None, row))) < sum(map(bool, row)) for row in rows)
        return self._from_answers(rows, where) if has_answers else self._from_names(spellings, where)

    def missing(self, labels: np.ndarray) -> np.ndarray:
        """An image may have no label. If none has one, the set is unlabelled."""
        if not (labels > 0).any():
            return np.ones(len(labels), bool)
        return labels[:, 0] == UNLABELLED

    def _by_rarity(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, np.argsort(self.counts(labels, labels.shape[1]), kind="stable")] > 0

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """By an image's rarest label. Those with none come last."""
        present = self._by_rarity(labels)
        return np.where(present.any(axis=1), present.argmax(axis=1), labels.shape[1])

    def fine_strata(self, labels: np.ndarray) -> np.ndarray:
        """Each combination of labels, with those that share their rarer labels side by side."""
        _, combinations = np.unique(np.packbits(self._by_rarity(labels), axis=1), axis=0, return_inverse=True)
        return combinations.ravel()

    def memberships(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, tags = np.nonzero(labels > 0)
        return rows, tags

    def counts(self, labels: np.ndarray, width: int) -> np.ndarray:
        return np.count_nonzero(labels > 0, axis=0)

    def spelled(self, label: np.ndarray, classes: Sequence[str]) -> str:
        return "|".join(classes[place] for place in np.flatnonzero(label > 0).tolist())


TAG_LABELS = TagLabels()

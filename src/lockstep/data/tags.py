"""Labels of which an image has any number. They are held as `TagRows`."""

import dataclasses
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.data.labels import (
    BLANKS,
    CELL_JOINT,
    LITERALLY,
    UNKNOWN_CELL,
    UNLABELLED,
    Interpreted,
    NamedLabels,
    Where,
    as_unknown,
    doubt_of_missing,
    header_key,
    list_items,
    natural_order,
    translate,
    truth,
    whole_number,
)
from lockstep.data.samples import TagRows, doubt
from lockstep.support.errors import UsageError, some

_IF_MINUS_IS_NO = " If -1 is absent and 0 unsure, give --label-values absent=-1 unknown=0."
TAG_HEADERS: tuple[str, ...] = (
    "labels",
    "tags",
    "label",
    "tag",
    "classes",
    "categories",
    "attributes",
    "targets",
    "target",
    "class",
    "labelname",
    "choices",
    "choice",
)
SPACE = " "
_ENOUGH_POSITIVES = 8  # to tell that a label is never marked absent
_MARKS = {",": "commas", ";": "semicolons", "|": "bars"}
_NAMED_SEPARATORS = {"space": SPACE, "comma": ",", "semicolon": ";", "bar": "|", "tab": "\t", "none": ""}
_TYPED_ANSWERS = {"y": True, "t": True, "x": True, "n": False, "f": False}
_OTHER_JOINTS = re.compile(r"\s*[/+&]\s*|\s+")
_WORD = re.compile(r"[^\W\d]{2,}")
_FRACTION = re.compile(r"[-+]?[0-9]*\.[0-9]+")


def _answer(cell: str) -> bool | None:
    return False if whole_number(cell) == -1 else _TYPED_ANSWERS.get(cell.lower(), truth(cell or "0"))


def are_answers(cells: Sequence[str]) -> bool:
    """Whether these are mostly yes and no. A stray word, such as n/a, is refused later with its line."""
    return 2 * sum(_answer(cell) is None and cell != UNKNOWN_CELL for cell in cells) < len(cells)


def _are_vectors(rows: Sequence[Sequence[str]]) -> bool:
    """[0, 1, 0] gives an answer for each label, where [1] and [0, 2] list indices."""
    lengths = {len(row) for row in rows if row}
    are_signs = all(item in ("", UNKNOWN_CELL) or whole_number(item) in (-1, 0, 1) for row in rows for item in row)
    return len(lengths) == 1 and lengths != {1} and are_signs


def never_absent(labels: TagRows) -> np.ndarray:
    """Which labels are only ever present or unknown. A model would learn to give them to every image."""
    positives, unknown = labels.sum(axis=0), labels.count_unknown(axis=0)
    return (positives >= _ENOUGH_POSITIVES) & (unknown > 0) & (positives + unknown == len(labels))


def _likely_names(cells: Sequence[str]) -> list[str]:
    """Neighbouring words that may be one name.

    They never come apart, as in polar bear; or one only ever completes others, as in polar bear and brown bear.
    """
    rows = [cell.split() for cell in cells]
    uses = Counter(word for row in rows for word in row)
    if any("_" in word for word in uses):  # that is how this table joins the words of a name
        return []
    pairs = Counter(pair for row in rows for pair in itertools.pairwise(row) if any(map(_WORD.fullmatch, pair)))
    # The neighbour of each word that never comes without it.
    needs = [(pair, other) for pair in pairs for word, other in (pair, pair[::-1]) if pairs[pair] == uses[word]]
    needed: Counter[str] = Counter()
    for pair, other in needs:
        needed[other] += pairs[pair]
    return sorted({" ".join(pair) for pair, other in needs if needed[other] >= uses[other]})


@dataclass(frozen=True, kw_only=True)
class TagLabels(NamedLabels):
    """Each is 1, 0, or UNLABELLED where it is unknown."""

    holds = "tags"

    def _find_separator(self, cells: Sequence[str], where: Callable[[str], str]) -> str:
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

    def _divide(self, cell: str, separator: str) -> list[str]:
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
        if message := doubt_of_missing(names, lambda index: where(first_row[names[index]])):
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

    def _doubt_spaces(self, cells: Sequence[str], where: Callable[[str], str]) -> None:
        if self._has_separator or self.known or not (names := _likely_names(cells)):
            return
        example = next(cell for cell in cells if names[0] in SPACE.join(cell.split()))
        doubt(
            f"{where(example)}: these may each be one label, or two: {some(list(map(repr, names)))}. If each word is a "
            "label, give --label-separator space. If each cell is one, give --label-separator none. Otherwise put "
            "commas between the labels."
        )

    @property
    def _has_separator(self) -> bool:
        return self.source.options.label_separator is not None

    def _translate(self, cells: Sequence[str]) -> list[str]:
        return [translate(cell, self.source.options) for cell in cells]

    def _matrix(self, rows: Sequence[Sequence[str]], classes: Sequence[str]) -> Any:
        place_of = {name: place for place, name in enumerate(classes)}
        return TagRows.of_lists([[place_of[name] for name in row] for row in rows], len(classes))

    def _from_names(self, spellings: list[str], where: Where) -> Interpreted:
        cells_by_row = [spelling.split(CELL_JOINT) for spelling in spellings]
        plain = {cell: index for index, cells in enumerate(cells_by_row) for cell in cells if list_items(cell) is None}
        separator = self._find_separator(list(plain), lambda cell: where(plain[cell]))
        rows = [[name for cell in cells for name in self._divide(cell, separator)] for cells in cells_by_row]
        facts = (f"labels divided at {_MARKS.get(separator, 'spaces' if separator == SPACE else repr(separator))}",)
        vectors = [self._translate(list_items(cell) or row) for cell, row in zip(spellings, rows, strict=True)]
        if not self.source.declared and _are_vectors(vectors):
            width = max(map(len, vectors))
            found = self._from_answers([row or [""] * width for row in vectors], [""] * width, where)
            return dataclasses.replace(found, facts=("a 0 or 1 for each label, by index",))
        is_unknown = [set(self._translate(cells)) == {UNKNOWN_CELL} for cells in cells_by_row]
        rows = [[name for name in row if self._translate([name]) != [UNKNOWN_CELL]] for row in rows]
        are_indices = not (self.is_literal or self.source.declared) and all(
            whole_number(name) is not None for row in rows for name in row
        )
        if are_indices:
            rows = [[str(whole_number(name)) for name in row] for row in rows]
        elif not self.is_literal and not self.source.declared:
            self._doubt_names(rows, separator, where)
        if separator == SPACE:
            self._doubt_spaces(list(plain), lambda cell: where(plain[cell]))
        classes = list(self.source.declared) or sorted({name for row in rows for name in row}, key=natural_order)
        labels = self._matrix(rows, classes)
        unknown = np.flatnonzero(is_unknown)
        labels = labels.with_unknown(np.repeat(unknown, len(classes)), np.tile(np.arange(len(classes)), len(unknown)))
        return Interpreted(labels, classes, are_indices, facts if separator else ())

    def _from_answers(self, rows: list[list[str]], headers: Sequence[str], where: Where) -> Interpreted:
        numbered = not any(headers)
        classes = [str(place) if numbered else unicodedata.normalize("NFC", name) for place, name in enumerate(headers)]
        if "" in classes or len(set(classes)) < len(classes):
            raise UsageError(f"{where(0)}: each column of 0 and 1 needs a header of its own, to name its label.")
        answers = {cell: _answer(cell) for cell in {cell for row in rows for cell in row}}
        says_no = {cell for cell, answer in answers.items() if cell and answer is False}
        minus_ones = {cell for cell in says_no if whole_number(cell) == -1}
        unclear = {cell for cell, answer in answers.items() if answer is None and cell != UNKNOWN_CELL}
        if says_no > minus_ones:  # alone, -1 is a no; beside 0 it may mean unsure
            unclear |= minus_ones
        unknown = {UNKNOWN_CELL, *unclear, *([""] if says_no else [])}  # where nothing says no, a blank does
        values = {cell: UNLABELLED if cell in unknown else answer for cell, answer in answers.items()}
        order = sorted(range(len(classes)), key=lambda place: natural_order(classes[place]))
        labels: Any = TagRows(np.array([[values[cell] for cell in row] for row in rows], np.int8)[:, order])
        for index, row in enumerate(rows if unclear else ()):
            for name, cell in zip(classes, row, strict=True):
                if cell in unclear:
                    blanks = " absent=blank" if "" in answers and never_absent(labels).any() else ""
                    raise UsageError(
                        f"{where(index)}: the column {name} holds {cell[:40]!r}. Write 0 or 1, or say which cells are "
                        "present=, absent= or unknown=. To leave these out of the loss and the scores, "
                        f"{as_unknown(*sorted(unclear)[:8])}{blanks}.{_IF_MINUS_IS_NO if cell in minus_ones else ''}"
                    )
        return Interpreted(labels, [classes[place] for place in order], numbered)

    def interpret(self, spellings: list[str], where: Where) -> Interpreted:
        headers = self.source.headers
        written = [spelling.split(CELL_JOINT) for spelling in spellings]
        rows = list(map(self._translate, written))
        cells = [cell for row in rows for cell in row if cell not in ("", UNKNOWN_CELL)]
        if len(headers) > 1:
            has_answers = not cells or are_answers(cells)
        else:  # a lone column such as has_crack
            is_named_for_label = bool(self.source.header) and header_key(self.source.header) not in TAG_HEADERS
            has_answers = is_named_for_label and bool(cells) and None not in map(_answer, cells)
        # Columns that say present and absent repeat a word within a row, which slots for names never do.
        has_answers |= len(set(cells)) <= 2 and any(
            len(set(filter(None, row))) < sum(map(bool, row)) for row in written
        )
        return self._from_answers(rows, headers, where) if has_answers else self._from_names(spellings, where)

    def missing(self, labels: np.ndarray) -> np.ndarray:
        """An image may have no label. If none has one, the set is unlabelled."""
        rows = TagRows(labels)
        return (rows.count_unknown(axis=1) == rows.shape[1]) | (not rows.any(axis=0).any())

    def count_unknown(self, labels: np.ndarray) -> int:
        return int(TagRows(labels).count_unknown(axis=0).sum())

    def _by_rarity(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `memberships`, with the labels numbered from the rarest."""
        rows, tags = self.memberships(labels)
        return rows, np.argsort(np.argsort(self.counts(labels, labels.shape[1]), kind="stable"))[tags]

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """By an image's rarest label. Those with none come last."""
        rarest = np.full(len(labels), labels.shape[1])
        np.minimum.at(rarest, *self._by_rarity(labels))
        return rarest

    def fine_strata(self, labels: np.ndarray) -> np.ndarray:
        """Each combination of labels, with those that share their rarer labels side by side."""
        rows, rarities = self._by_rarity(labels)
        # Stored folds depend on this order, which is that of the rows of 0 and 1.
        keys = (-rarities[np.lexsort((rarities, rows))]).tolist()
        ends = np.searchsorted(rows, np.arange(len(labels) + 1)).tolist()
        combinations = [tuple(keys[start:end]) for start, end in itertools.pairwise(ends)]
        place_of = {combination: place for place, combination in enumerate(sorted(set(combinations)))}
        return np.array([place_of[combination] for combination in combinations], np.int64)

    def memberships(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return TagRows(labels).pairs()

    def counts(self, labels: np.ndarray, width: int) -> np.ndarray:
        return TagRows(labels).sum(axis=0)

    def spelled(self, label: np.ndarray, classes: Sequence[str]) -> str:
        return "|".join(classes[place] for place in np.flatnonzero(label > 0).tolist())


TAG_LABELS = TagLabels()

"""Labels that are measurements. They are held as a row of float64 an image, with NaN for an unknown one."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.data.labels import (
    CELL_JOINT,
    UNKNOWN_CELL,
    Interpreted,
    NamedLabels,
    Where,
    as_unknown,
    list_items,
    translate,
)
from lockstep.support.errors import UsageError

UNNAMED = "value"
_LARGEST = 1e100  # so that squares and their sums stay finite
_MOST_BINS = 10
_LEAST_BIN = 20  # images
_PLAIN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
# By the decimal mark: a number with marks between its thousands.
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9][0-9]{0,2}([, '][0-9]{3})+(\.[0-9]+)?"),
    ",": re.compile(r"[-+]?[1-9][0-9]{0,2}([. '][0-9]{3})+(,[0-9]+)?"),
}


def _plain(cell: str) -> str:
    """With ordinary digits, spaces and minus, and without the apostrophe of a spreadsheet's text."""
    return unicodedata.normalize("NFKC", cell).replace("\u2212", "-").removeprefix("'").strip()


def _value(text: str, mark: str) -> float | None:
    """None unless it is a number with that decimal mark."""
    other = "," if mark == "." else "."
    if _GROUPED[mark].fullmatch(text):
        text = re.sub(f"[{other} ']", "", text)
    if other in text or not _PLAIN.fullmatch(text := text.replace(mark, ".")):
        return None
    return float(text) if abs(float(text)) <= _LARGEST else None


def is_number(cell: str) -> bool:
    return any(_value(_plain(cell), mark) is not None for mark in _GROUPED)


def _numbers(cells: Sequence[str], where: Callable[[int], str], *, prefers_comma: bool) -> list[float]:
    """Of one column. A cell such as 1,250 has two readings, and the column's other cells choose."""
    readings = [(_value(text, "."), _value(text, ",")) if text else (math.nan,) * 2 for text in map(_plain, cells)]
    needs_point = any(point is not None and comma is None for point, comma in readings)
    needs_comma = any(point is None and comma is not None for point, comma in readings)
    values = []
    for index, (point, comma) in enumerate(readings):
        if point is None and comma is None:
            raise UsageError(
                f"{where(index)} holds {cells[index][:40]!r}, which is not a number. Mend the row. If it marks a "
                f"missing value, {as_unknown(cells[index][:40])}."
            )
        if point is None or comma is None or point == comma or math.isnan(point):
            values.append(comma if point is None else point)
        elif needs_point != needs_comma:
            values.append(point if needs_point else comma)
        elif "," not in cells[index] and not needs_comma:
            values.append(point)
        elif "," in cells[index] and prefers_comma:
            values.append(comma)
        else:
            raise UsageError(
                f"{where(index)} holds {cells[index]!r}, which may be {point:g} or {comma:g}. Write the column with a "
                "decimal point, and no marks between thousands."
            )
    return [math.nan if value is None else value for value in values]


def _bins(values: np.ndarray) -> np.ndarray:
    """Of about equal size. Equal values share one."""
    count = min(max(len(values) // _LEAST_BIN, 1), _MOST_BINS)
    return np.searchsorted(np.sort(values), values) * count // max(len(values), 1)


@dataclass(frozen=True, kw_only=True)
class NumberLabels(NamedLabels):
    holds = "numbers"

    def _names(self, count: int) -> list[str]:
        headers = list(self.source.headers)
        if len(headers) == count and all(headers) and len(set(headers)) == count:
            return headers
        stem = self.source.header or UNNAMED
        return [stem] if count == 1 else [f"{stem}_{place}" for place in range(1, count + 1)]

    def interpret(self, spellings: list[str], where: Where) -> Interpreted:
        rows = [list_items(spelling) or spelling.split(CELL_JOINT) for spelling in spellings]
        rows = [[translate(cell, self.source.options).replace(UNKNOWN_CELL, "") for cell in row] for row in rows]
        width = max(map(len, rows), default=1)
        for index, row in enumerate(rows):
            if len(row) < width and any(row):
                raise UsageError(f"{where(index)} has {len(row)} numbers, and other rows have {width}. Mend it.")
        names = self._names(width)
        columns = [
            _numbers(
                [row[place] if len(row) == width else "" for row in rows],
                lambda index, name=name: f"{where(index)}: the column {name}",  # type: ignore[misc]
                prefers_comma=self.source.separator == ";",
            )
            for place, name in enumerate(names)
        ]
        return Interpreted(np.ascontiguousarray(np.array(columns, np.float64).T), names)

    def missing(self, labels: np.ndarray) -> np.ndarray:
        return np.asarray(np.isnan(labels).all(axis=1))

    def count_unknown(self, labels: np.ndarray) -> int:
        return int(np.isnan(labels).sum())

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return _bins(labels[:, 0])

    def fine_strata(self, labels: np.ndarray) -> np.ndarray:
        bins = np.stack([_bins(column) for column in labels.T], axis=1)
        _, combinations = np.unique(bins, axis=0, return_inverse=True)
        return combinations.ravel()

    def spelled(self, label: np.ndarray, classes: Sequence[str]) -> str:
        return " ".join(f"{value:.15g}" for value in label)


NUMBER_LABELS = NumberLabels()

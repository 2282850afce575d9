"""A column of a table, with each distinct cell held once."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Coded:
    spellings: list[str]
    codes: np.ndarray  # for each row, its place in `spellings`

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Coded":
        coder = Coder()
        for row, cell in enumerate(cells):
            coder.add(cell, row)
        return coder.coded()

    def first_row(self, code: int) -> int:
        return int(np.argmax(self.codes == code))


class Coder:
    """Numbers the cells as they first appear."""

    def __init__(self) -> None:
        self.first_lines: list[int] = []  # of each spelling, for messages
        self._code_of: dict[str, int] = {}
        self._codes = array("i")

    def add(self, cell: str, line: int) -> None:
        code = self._code_of.get(cell)
        if code is None:
            code = self._code_of[cell] = len(self._code_of)
            self.first_lines.append(line)
        self._codes.append(code)

    def coded(self) -> Coded:
        return Coded(list(self._code_of), np.asarray(self._codes))

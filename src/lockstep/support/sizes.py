"""The size of a network's input."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Size(NamedTuple):
    height: int
    width: int

    @classmethod
    def of(cls, given: int | Sequence[int]) -> "Size":
        """Of a square's side, or of a shape that ends in the height and the width."""
        return cls(*given[-2:]) if isinstance(given, Sequence) else cls(given, given)

    @property
    def is_square(self) -> bool:
        return self.height == self.width

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def side(self) -> int:
        """Of a square with about the same area."""
        return math.isqrt(self.area)

    @property
    def xy(self) -> tuple[int, int]:
        """In the order of a box's coordinates."""
        return self.width, self.height

    @property
    def for_timm(self) -> int | tuple[int, int]:
        return self.height if self.is_square else (self.height, self.width)

    @property
    def flag(self) -> str:
        """The one that sets such a size."""
        return "--img-size" if self.is_square else "--input-size"

    def with_long_side(self, length: int) -> "Size":
        return Size(*(max(round(side * length / max(self)), 1) for side in self))

    def __str__(self) -> str:
        return f"{self.height} px" if self.is_square else f"{self.height} px high and {self.width} wide"

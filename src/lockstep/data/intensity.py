"""The one range of values by which a set's deep images, those of over 8 bits, become bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lockstep.errors import UsageError

_NO_DATA_MARKS = (-99999, -32768, -9999, 65535)  # the last is also what a saturated or hot pixel holds
_LEAST_FLOAT_MARK = 1e30  # maps mark gaps with the largest float
_TYPICAL_VALUES = 4096
_FAR = 0.1  # of the range's width
_MOST_SHARE_FAR_OUTSIDE = 0.1
_FEW_LEVELS = 5
_MANY_VALUES = 32


@dataclass(frozen=True)
class IntensityRange:
    low: float  # becomes black
    high: float  # becomes white
    # Whether the set gets the same bytes with no range, as from a Lockstep that knows of none.
    is_implied: bool = field(default=False, compare=False, repr=False)

    @classmethod
    def given(cls, bounds: Sequence[float]) -> "IntensityRange":
        low, high = bounds
        width = high - low
        if not (math.isfinite(width) and width > 0 and math.isfinite(255 / width)):
            raise UsageError(
                f"--intensity-range takes the value of black and then a higher one for white, and is {low:g} {high:g}."
            )
        return cls(float(low), float(high))

    def __str__(self) -> str:
        return f"{self.low:.10g} to {self.high:.10g}"

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high

    def holds(self, other: "IntensityRange", margin: float) -> bool:
        """`margin` is a share of this range's width."""
        slack = margin * (self.high - self.low)
        return self.low - slack <= other.low and other.high <= self.high + slack

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        """Values beyond the range are clipped to it, and NaN is black."""
        if self == SIXTEEN_BITS and values.dtype == np.uint16 and values.ndim == 3:
            return (values >> 8).astype(np.uint8)  # as Pillow reads such colour
        # Single precision repeats the arithmetic of a model with no range, but would lose a narrow range far from 0.
        with np.errstate(over="ignore"):
            levels: np.ndarray = values.astype(np.float32 if self in _USUAL else np.float64)
        np.fmax(levels, self.low, out=levels)  # unlike clip, it replaces NaN
        np.minimum(levels, self.high, out=levels)
        levels -= self.low
        levels *= 255 / (self.high - self.low)
        return levels.round().astype(np.uint8)

    def misses(self, typical: np.ndarray) -> bool:
        """Whether much of an image lies far outside. `typical` is from `typical_values`."""
        slack = _FAR * (self.high - self.low)
        outside = np.count_nonzero((typical < self.low - slack) | (typical > self.high + slack))
        return bool(outside > _MOST_SHARE_FAR_OUTSIDE * len(typical))

    def flattens(self, typical: np.ndarray) -> bool:
        """Whether an image with detail is left with next to none."""
        return len(np.unique(self.to_bytes(typical))) <= _FEW_LEVELS and len(np.unique(typical)) >= _MANY_VALUES


UNIT = IntensityRange(0.0, 1.0)
EIGHT_BITS = IntensityRange(0.0, 255.0)
SIXTEEN_BITS = IntensityRange(0.0, 65535.0)
THIRTY_ONE_BITS = IntensityRange(0.0, 2.0**31 - 1)
_USUAL = (UNIT, EIGHT_BITS, SIXTEEN_BITS, THIRTY_ONE_BITS)


def usual_range(is_float: bool, highest: float) -> IntensityRange:
    """What a model with no range takes one image to run over."""
    if is_float:
        return UNIT if highest <= 1 else EIGHT_BITS
    return SIXTEEN_BITS if highest <= 65535 else THIRTY_ONE_BITS


def is_measured(values: np.ndarray) -> np.ndarray:
    """False for NaN, infinities, and the usual marks for no data."""
    return (np.abs(values) < _LEAST_FLOAT_MARK) & ~np.isin(values, _NO_DATA_MARKS)


def typical_values(values: np.ndarray) -> np.ndarray:
    """A few thousand of an image's measured values, from all over it."""
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / _TYPICAL_VALUES))
    chosen = values[::step, ::step].astype(np.float64)
    return chosen[is_measured(chosen)]

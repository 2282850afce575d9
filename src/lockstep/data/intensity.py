"""The one range by which a set's deep images, those of over 8 bits, become bytes, and what the decoder notices."""

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lockstep.support.console import log
from lockstep.support.errors import UsageError

_NO_DATA_MARKS = (-99999, -32768, -9999, 65535)  # the last is also what a saturated or hot pixel holds
_LEAST_FLOAT_MARK = 1e30  # maps mark gaps with the largest float
_TYPICAL_VALUES = 4096
_FAR = 0.1  # of the range's width
_MOST_SHARE_FAR_OUTSIDE = 0.1
_FEW_LEVELS = 5
_MANY_VALUES = 32

_MOST_SHARE_FLATTENED = 0.1  # any set may have a few blank frames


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


class Remark(enum.IntEnum):
    """Each is a bit of a picture's `remarks`."""

    MORE_FRAMES = 1
    DEEP = 2
    OUTSIDE_RANGE = 4
    FLATTENED = 8


@dataclass
class Tally:
    images: int = 0
    counts: dict[Remark, int] = field(default_factory=dict)
    examples: dict[Remark, str] = field(default_factory=dict)
    is_sample: bool = False  # there are more images than were looked at

    @classmethod
    def of(cls, remarks: np.ndarray, name: Callable[[int], str], indices: np.ndarray | None = None) -> "Tally":
        tally = cls()
        tally.add(remarks, name, indices)
        return tally

    def add(self, remarks: np.ndarray, name: Callable[[int], str], indices: np.ndarray | None = None) -> None:
        """`remarks` has those of each image. `name` takes an image's entry in `indices`, or else its place."""
        self.images += len(remarks)
        for remark in Remark:
            places = np.flatnonzero(remarks & remark.value)
            if len(places):
                self.counts[remark] = self.counts.get(remark, 0) + len(places)
                self.examples.setdefault(remark, name(int(places[0] if indices is None else indices[places[0]])))

    def _warnings(self, intensity: IntensityRange | None) -> Iterable[tuple[Remark, str, str]]:
        """Each with what the images are or do, and what follows from it."""
        yield (
            Remark.MORE_FRAMES,
            "have several pages or frames",
            "Only the first is read. To use another, save it as a file of its own.",
        )
        if intensity is None:
            yield (
                Remark.DEEP,
                "have over 8 bits",
                "The model has no intensity range, so whole numbers are taken to run to 65535, and floats to 1 or to "
                "255. If these run over another range, give it as --intensity-range LOW HIGH.",
            )
            return
        remedy = (
            "If they are in other units than the training images, convert them, or give --intensity-range LOW HIGH."
        )
        yield Remark.OUTSIDE_RANGE, f"lie far outside the intensity range, {intensity}", f"They are clipped. {remedy}"
        if self.counts.get(Remark.FLATTENED, 0) > _MOST_SHARE_FLATTENED * self.counts.get(Remark.DEEP, 0):
            yield Remark.FLATTENED, f"keep almost no contrast in the intensity range, {intensity}", remedy

    def warn(self, what: str, intensity: IntensityRange | None) -> None:
        """`what` names the images, as "validation images" does."""
        whole = f"{self.images:,} {what}" + (" that were tried" if self.is_sample else "")
        for remark, finding, consequence in self._warnings(intensity):
            if count := self.counts.get(remark):
                log.warning(f"{count:,} of {whole} {finding}, such as {self.examples[remark]}. {consequence}")

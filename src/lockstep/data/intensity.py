"""The one range by which a set's deep images, those of over 8 bits, become bytes, and what the decoder notices."""

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep.data.bands import as_rgb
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
        if len(bounds) != 2:
            raise UsageError(f"--intensity-range takes 2 numbers for these images, and got {len(bounds)}.")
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
ANY_FILE = IntensityRange(0.0, 65535.0)  # this very one also opens images of many bands, before their ranges are known


@dataclass(frozen=True, kw_only=True)
class Bands(IntensityRange):
    """For images of any number of bands: those that a model takes, and a range for each. `low` and `high` span all."""

    numbers: tuple[int, ...]  # from 1
    count: int  # that a file must have; 0 if any that has those will do
    ranges: tuple[IntensityRange, ...]
    is_folded: bool = False  # into three, for a network that takes RGB
    # Of each band's bytes in the training images, as shares of white.
    mean: tuple[float, ...] = field(default=(), compare=False, repr=False)
    std: tuple[float, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, numbers: Sequence[int], count: int, ranges: Sequence[IntensityRange]) -> "Bands":
        low, high = min(own.low for own in ranges), max(own.high for own in ranges)
        return cls(low, high, numbers=tuple(numbers), count=count, ranges=tuple(ranges))

    def to_json(self) -> dict[str, Any]:
        return {"numbers": list(self.numbers), "count": self.count, "ranges": [list(own.bounds) for own in self.ranges]}

    def in_other_units(self, whole: IntensityRange) -> "Bands":
        """`whole` is what `low` and `high` are in those units."""
        if whole.bounds == self.bounds:
            return self
        ranges = [
            IntensityRange.given(np.interp(own.bounds, self.bounds, whole.bounds).tolist()) for own in self.ranges
        ]
        return Bands.of(self.numbers, self.count, ranges)

    def pick(self, values: np.ndarray) -> np.ndarray:
        """Of (H, W, bands) values. Raises ValueError for an image of another kind."""
        found = values.shape[2]
        if found < max(self.numbers) or self.count not in (0, found):
            wanted = self.count or f"{max(self.numbers)} or more"
            raise ValueError(f"it has {found} band{'s' * (found > 1)}, and the model takes images of {wanted}")
        return values[..., [number - 1 for number in self.numbers]]

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        """Of the picked bands. One alone is grey, and so fills three planes."""
        if values.dtype != np.uint8:
            values = np.dstack([own.to_bytes(values[..., band]) for band, own in enumerate(self.ranges)])
        return np.ascontiguousarray(as_rgb(values) if self.is_folded or len(self.ranges) == 1 else values)


def read_intensity(config: Mapping[str, Any]) -> IntensityRange | None:
    """From the entries that `nets.folder.read_range` has checked."""
    if bands := config.get("bands"):
        return Bands.of(bands["numbers"], bands["count"], list(map(IntensityRange.given, bands["ranges"])))
    return IntensityRange.given(config["intensity_range"]) if config.get("intensity_range") else None


def write_intensity(intensity: IntensityRange | None) -> dict[str, Any]:
    if isinstance(intensity, Bands):
        return {"bands": intensity.to_json()}
    return {"intensity_range": list(intensity.bounds)} if intensity else {}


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
    BANDS = 16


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
            "Only the first is read. To learn from others of a TIFF, train with --bands.",
        )
        yield (
            Remark.BANDS,
            "have more bands than grey or RGB",
            "One that is marked as alpha is taken for transparency, and any other is not read. To learn from them, "
            "train with --bands, such as --bands 1 2 3 4.",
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

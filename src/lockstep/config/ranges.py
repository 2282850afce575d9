"""The numbers that a setting may hold. Every numeric field has a `Range` among its marks."""

from dataclasses import dataclass

# An upper bound is as wide as the arithmetic allows, since people write a huge number to mean "never".
LARGEST_FP64 = 1e308  # for a number that is only compared
LARGEST_FACTOR = 1e100  # for one that is multiplied by a count of updates or bytes
LARGEST_FP32 = 1e38  # for one that meets a tensor
LARGEST_INT64 = 1e18
LARGEST_SIDE = 65_536  # of an image, in pixels


def _written(bound: float) -> str:
    if bound == int(bound) and abs(bound) < 1e10:
        return str(int(bound))
    return f"{bound:g}".replace("e+", "e")


@dataclass(frozen=True)
class Range:
    """Holds for the value, or for each number of a tuple. NaN and the infinities lie in no range."""

    lowest: float
    highest: float
    without: tuple[float, ...] = ()  # the numbers that are left out, which may be the bounds

    def accepts(self, number: float) -> bool:
        return self.lowest <= number <= self.highest and number not in self.without

    @property
    def wording(self) -> str:
        lowest = _written(self.lowest)
        highest = _written(self.highest)
        if not self.without:
            return f"from {lowest} to {highest}"
        if not set(self.without) <= {self.lowest, self.highest}:
            return " or ".join(str(n) for n in range(int(self.lowest), int(self.highest) + 1) if self.accepts(n))
        return f"{self._lower_wording} and {self._upper_wording}"

    @property
    def _lower_wording(self) -> str:
        return f"above {_written(self.lowest)}" if self.lowest in self.without else f"{_written(self.lowest)} or more"

    @property
    def _upper_wording(self) -> str:
        return f"{'below' if self.highest in self.without else 'at most'} {_written(self.highest)}"

    def demand(self, number: float) -> str:
        """What a refused number must be. A bound that is only the arithmetic's would distract from the other."""
        if number <= self.lowest and self.lowest >= 0 and self.highest >= LARGEST_INT64:
            return self._lower_wording
        return self.wording


ONE_OR_MORE = Range(1, LARGEST_FP64)
NOT_NEGATIVE = Range(0, LARGEST_FP64)
POSITIVE = Range(0, LARGEST_FP64, without=(0,))
ZERO_TO_ONE = Range(0, 1)
BELOW_ONE = Range(0, 1, without=(1,))
SHARE = Range(0, 1, without=(0,))

ANY_FP32 = Range(-LARGEST_FP32, LARGEST_FP32)
MULTIPLIER = Range(0, LARGEST_FP32)
DIVISOR = Range(1 / LARGEST_FP32, LARGEST_FP32)
AMOUNT = Range(0, LARGEST_FACTOR)
REPEATS = Range(1, LARGEST_INT64)
EPOCHS = Range(0, LARGEST_INT64)

CLASS_COUNTS = Range(2, 10_000_000)
CROP_SHARES = Range(0.001, 2)
SEEDS = Range(0, 2**32 - 1)
SIDES = Range(1, LARGEST_SIDE)
MARGINS = Range(0, LARGEST_SIDE)
THREAD_COUNTS = Range(1, 4096)
WORKER_COUNTS = Range(0, 1024)

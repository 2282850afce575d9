"""What a setting says of itself, as marks in its type: `Annotated[int, ONE_OR_MORE, OnResume.FREE]`."""

import ast
import dataclasses
import enum
import functools
import inspect
import itertools
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

# An upper bound is as wide as the arithmetic allows, since people write a huge number to mean "never".
LARGEST_FP64 = 1e308  # for a number that is only compared
LARGEST_FACTOR = 1e100  # for one that is multiplied by a count of updates or bytes
LARGEST_FP32 = 1e38  # for one that meets a tensor
LARGEST_INT64 = 1e18
LARGEST_SIDE = 65_536  # of an image, in pixels

M = TypeVar("M")


def _format_bound(bound: float) -> str:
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
        lowest = _format_bound(self.lowest)
        highest = _format_bound(self.highest)
        if not self.without:
            return f"from {lowest} to {highest}"
        if not set(self.without) <= {self.lowest, self.highest}:
            return " or ".join(str(n) for n in range(int(self.lowest), int(self.highest) + 1) if self.accepts(n))
        return f"{self._lower_wording} and {self._upper_wording}"

    @property
    def _lower_wording(self) -> str:
        return (
            f"above {_format_bound(self.lowest)}"
            if self.lowest in self.without
            else f"{_format_bound(self.lowest)} or more"
        )

    @property
    def _upper_wording(self) -> str:
        return f"{'below' if self.highest in self.without else 'at most'} {_format_bound(self.highest)}"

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


class OnResume(enum.Enum):
    """What a resumed run does with a setting. One that is not given keeps its stored value, unless said here."""

    FIXED = enum.auto()  # a change is refused; this holds for every setting that has no such mark
    MOVABLE = enum.auto()  # fixed, but the same file may lie in another folder
    FREE = enum.auto()  # may change
    LOCATION = enum.auto()  # may change, and may differ between nodes, since the data's fingerprint is compared
    HARDWARE = enum.auto()  # may change, and is derived anew on other hardware unless the user chose it
    THIS_RUN = enum.auto()  # may change, and a branch does not inherit it
    THIS_LAUNCH = enum.auto()  # is never inherited


class Mark(enum.Enum):
    PATH = enum.auto()  # something to read; a run stores it as an absolute path, if it exists
    NAME_OR_PATH = enum.auto()  # likewise, but a bare word is a name unless it is a file
    WRITTEN = enum.auto()  # a file that the command writes
    LAUNCH_PATH = enum.auto()  # a path or a word such as 'auto', which a run does not store
    BOUNDS = enum.auto()  # a lower bound and an upper one
    ROW = enum.auto()  # takes several values, and holds them as one row of CSV
    FREE_TEXT = enum.auto()  # may be empty, and a URL in it is not checked for credentials
    POSITIONAL = enum.auto()  # the words that belong to no flag
    NO_FLAG = enum.auto()  # Lockstep or a stored run sets it


@dataclass(frozen=True)
class Follows:
    """A recipe's value is dropped when a flag changes the recipe's `leader`, beside which alone it made sense."""

    leader: str


@dataclass(frozen=True)
class YieldsTo:
    """A recipe's value is dropped when a flag gives one of `rivals`."""

    rivals: tuple[str, ...]


@dataclass(frozen=True)
class ReplacedBy:
    """With a caller's object as `keyword`, a recipe's value is dropped, and the caller's own is refused."""

    keyword: str


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Setting:
    name: str
    kind: Any  # the type, without its marks
    default: Any
    marks: tuple[Any, ...]

    def mark(self, kind: type[M]) -> M | None:
        return next((mark for mark in self.marks if isinstance(mark, kind)), None)

    @property
    def on_resume(self) -> OnResume:
        return self.mark(OnResume) or OnResume.FIXED

    @property
    def is_switch(self) -> bool:
        """One that may be None is decided by Lockstep when it is not given."""
        return self.kind in (bool, bool | None)

    @property
    def takes_several(self) -> bool:
        return any(typing.get_origin(kind) is tuple for kind in (self.kind, *typing.get_args(self.kind)))

    @property
    def is_path(self) -> bool:
        return any(mark in self.marks for mark in (Mark.PATH, Mark.NAME_OR_PATH, Mark.WRITTEN, Mark.LAUNCH_PATH))

    @property
    def is_positional(self) -> bool:
        return Mark.POSITIONAL in self.marks

    @property
    def is_flag(self) -> bool:
        return not self.is_positional and Mark.NO_FLAG not in self.marks

    @property
    def spelling(self) -> str:
        """For messages: as --help has it, or else as a keyword of `fit`."""
        if self.is_positional:
            return self.name.upper()
        return flag(self.name) if self.is_flag else f"{self.name}="

    @property
    def choices(self) -> list[str]:
        return _choices(self.kind)


def _choices(kind: Any) -> list[str]:
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    return [choice for part in typing.get_args(kind) for choice in _choices(part)]


@functools.cache
def settings_of(group: type) -> Mapping[str, Setting]:
    found = {}
    for field in dataclasses.fields(group):
        is_marked = typing.get_origin(field.type) is Annotated
        kind, *marks = typing.get_args(field.type) if is_marked else [field.type]
        found[field.name] = Setting(field.name, kind=kind, default=field.default, marks=tuple(marks))
    return found


def meanings(group: type) -> dict[str, str]:
    """The docstrings of the fields that `group` itself declares. Python keeps them only in the source."""
    definition: Any = ast.parse(inspect.getsource(group)).body[0]
    return {
        statement.target.id: following.value.value
        for statement, following in itertools.pairwise(definition.body)
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)
    }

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

from tyro.conf import Positional, Suppress

M = TypeVar("M")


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


@dataclass(frozen=True)
class Formerly:
    """What runs did before the setting existed. A stored run that lacks the setting continues with this value."""

    value: Any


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
        return Positional in self.marks

    @property
    def is_flag(self) -> bool:
        return not self.is_positional and Suppress not in self.marks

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

"""What a source says of how it was read."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from lockstep.console import log
from lockstep.errors import UsageError


@dataclass(frozen=True)
class LeftOut:
    count: int
    what: str  # follows the count, and gives the reason: "files in formats that are not read"
    warns: bool = False  # the user may well have meant these to be used

    def __str__(self) -> str:
        return f"{self.count:,} {self.what}"


@dataclass(frozen=True, kw_only=True)
class Reading:
    facts: tuple[str, ...] = ()  # phrases, such as "labels in the column 'species'"
    left_out: tuple[LeftOut, ...] = ()
    hint: str = ""  # a sentence on another reading, for an error if this one gives nothing to train on
    is_legacy: bool = False
    has_class_folders: bool = False  # whose names may be indices, unlike those that a data set declares
    first_label: int | None = None  # as the flag gave it
    label_header: str = ""  # of the label column, if neither that header nor the user says that it holds classes
    label_ids: tuple[str, ...] | None = None  # the number that stood for each class, unless that was its index
    columns: tuple[str, ...] = ()  # the headers of a table
    is_cut: bool = False  # Lockstep cut it from the other split, in a way that may leave a class on one side

    def with_facts(self, *facts: str) -> "Reading":
        return dataclasses.replace(self, facts=(*self.facts, *facts))

    def leaving_out(self, *left_out: LeftOut) -> "Reading":
        return dataclasses.replace(self, left_out=(*self.left_out, *(part for part in left_out if part.count)))


NOTHING_TO_SAY = Reading()


_is_settled = contextvars.ContextVar("is_settled", default=False)


@contextlib.contextmanager
def settled_reading(applies: bool = True) -> Iterator[None]:
    """For work that has begun, whose fingerprint holds it to the reading that it began with.

    Nothing is doubted, and no default is chosen anew from the data.
    """
    token = _is_settled.set(applies or is_settled())
    try:
        yield
    finally:
        _is_settled.reset(token)


def is_settled() -> bool:
    return _is_settled.get()


def doubt(message: str, *, is_legacy: bool = False) -> None:
    """Stops where the data has a second reading. If it returns, the caller goes on with the first."""
    if is_settled():
        return
    if not is_legacy:
        raise UsageError(message)
    log.warning(f"With --reading legacy, this is read as it was before: {message}")

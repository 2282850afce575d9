"""How the text in a label column becomes the array that `Samples` holds."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol, Self

import numpy as np

from lockstep.config.settings import SourceSettings
from lockstep.data.label_doubts import AS_CLASSES, LITERALLY, Where, doubt_of_names, doubt_of_numbers
from lockstep.data.text import whole_number
from lockstep.errors import UsageError

UNLABELLED = -1
CELL_JOINT = "\x1f"  # between the cells of a row's label columns, in its spelling

_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
# These are never the name of a class, while 'none' or '-' in _MISSING may be.
_NO_VALUE = re.compile(r"#?N/A|NaN|nan|NULL|<NA>|#(REF|VALUE|DIV/0|NUM|NULL)!|#NAME\?|n/a")
_NUMBERS = re.compile(r"[-+]?[0-9][-+0-9.,eE\s]*%?")


@dataclass(frozen=True)
class Interpreted:
    labels: np.ndarray  # one row a spelling
    classes: list[str]  # a name for each output of the network
    numbered: bool = False  # the source gave class indices, and not names
    facts: tuple[str, ...] = ()  # for the source's reading


@dataclass(frozen=True, kw_only=True)
class LabelSource:
    """What a source knows of its labels, beside their cells."""

    options: SourceSettings = dataclasses.field(default_factory=SourceSettings)
    headers: tuple[str, ...] = ()  # of the label columns; empty for one with none
    separator: str = ""  # of a text table's cells
    declared: tuple[str, ...] = ()  # the names that the column's type lists

    @property
    def header(self) -> str:
        return self.headers[0] if len(self.headers) == 1 else ""


class LabelKind(Protocol):
    holds: ClassVar[Literal["class", "tags", "numbers"]] = "class"  # says how a table's label columns are found

    @property
    def known(self) -> tuple[str, ...]:
        """The names of a model's outputs, or of the training data's, if those are settled."""
        return ()

    def knowing(self, names: Sequence[str]) -> "LabelKind":
        return self

    def insisted(self) -> "LabelKind":
        """This kind, for a user who has named the task."""
        return self

    def from_source(self, source: LabelSource) -> "LabelKind":
        """This kind, ready to interpret that source's cells."""
        return self

    def interpret(self, spellings: list[str], where: Where) -> Interpreted:
        """`spellings` holds each distinct cell once. An empty one has no label."""

    def doubt(self, spellings: list[str], where: Where, header: str) -> str | None:
        """Why these may not be labels of this kind, and what to do."""
        return None

    def missing(self, labels: np.ndarray) -> np.ndarray:
        """Which rows have no label."""

    def gaps(self, labels: np.ndarray) -> np.ndarray:
        """Which outputs have an empty cell in a row that fills another."""
        return np.zeros(0, bool)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A small whole number a row. A holdout or a subset keeps the share of each."""

    def fine_strata(self, labels: np.ndarray) -> np.ndarray:
        """For folds, which are dealt in this order. There may be as many as rows."""
        return self.strata(labels)

    def memberships(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows, and beside each a stratum that it counts towards when whole groups are dealt."""
        return np.arange(len(labels)), self.strata(labels)

    def counts(self, labels: np.ndarray, width: int) -> np.ndarray | None:
        """The images of each output, if outputs have any."""
        return None

    def spelled(self, label: np.ndarray, classes: Sequence[str]) -> str:
        """One image's label, for a message."""
        return str(label)


@dataclass(frozen=True, kw_only=True)
class NamedLabels(LabelKind):
    """The state that the built-in kinds share."""

    source: LabelSource = dataclasses.field(default_factory=LabelSource)
    known: tuple[str, ...] = ()

    def knowing(self, names: Sequence[str]) -> Self:
        return dataclasses.replace(self, known=tuple(names))

    def from_source(self, source: LabelSource) -> Self:
        return dataclasses.replace(self, source=source)

    @property
    def is_literal(self) -> bool:
        return self.source.options.literal_labels


def natural_order(name: str) -> tuple[list[int | str], str]:
    """timm's order of classes: '2' before '10', and letter case aside."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())], name


def _remedy_for_numbers(texts: Sequence[str]) -> str:
    """Of labels that are digits and marks, but not one whole number."""
    if any(re.search(r"[0-9](\s|,\s|,[0-9]+,)", text) for text in texts):
        return f"For several labels an image, give --task multilabel. {AS_CLASSES}"
    tags = ", or for several labels an image --task multilabel" if any("," in text for text in texts) else ""
    return f"To predict a number, give --task regression{tags}. {AS_CLASSES}"


def _check_names(texts: list[str], named: list[int], where: Where, *, is_insisted: bool) -> None:
    """`named` indexes the texts that are neither empty nor a whole number."""
    marks = [index for index in named if texts[index].lower() in _MISSING]
    numbers = [index for index in named if _NUMBERS.fullmatch(texts[index])]
    if len({*marks, *numbers}) == len(named) and (marks or not is_insisted):
        if numbers and not is_insisted:
            index = numbers[0]
            remedy = _remedy_for_numbers([texts[index] for index in numbers])
        else:
            index = marks[0]
            remedy = f"Give each image one class, or {LITERALLY}."
        raise UsageError(
            f"{where(index)}: the label {texts[index]!r} is neither one whole number nor a class name. {remedy}"
        )
    for index in named:
        if _NO_VALUE.fullmatch(texts[index]):
            raise UsageError(
                f"{where(index)}: the label {texts[index]!r} marks a missing value. Label or remove the row, or "
                f"{LITERALLY}."
            )


def _as_classes(texts: list[str], *, numbered: bool) -> Interpreted:
    classes = sorted(set(texts) - {""}, key=natural_order)
    index_of = {name: index for index, name in enumerate(classes)}
    labels = np.array([index_of.get(text, UNLABELLED) for text in texts], np.int32)
    return Interpreted(labels, classes, numbered=numbered)


@dataclass(frozen=True, kw_only=True)
class ClassLabels(NamedLabels):
    """One class an image, as an index. It stays int32, since stored fingerprints hash its bytes."""

    is_insisted: bool = False

    def insisted(self) -> Self:
        return dataclasses.replace(self, is_insisted=True)

    def _are_known(self, spellings: Sequence[str]) -> bool:
        return bool(self.known) and {"", *self.known}.issuperset(spellings)

    def interpret(self, spellings: list[str], where: Where) -> Interpreted:
        texts = [unicodedata.normalize("NFC", text) for text in spellings]
        if self.is_literal:
            return _as_classes(texts, numbered=False)
        numbers = [whole_number(text) for text in texts]
        if named := [index for index, text in enumerate(texts) if text and numbers[index] is None]:
            if not self._are_known(texts):
                _check_names(texts, named, where, is_insisted=self.is_insisted)
            return _as_classes(texts, numbered=False)
        return _as_classes(["" if number in (None, UNLABELLED) else str(number) for number in numbers], numbered=True)

    def doubt(self, spellings: list[str], where: Where, header: str) -> str | None:
        if self.is_literal or self._are_known(spellings):
            return None
        if all(whole_number(text) is not None for text in spellings if text):
            return None if self.is_insisted else doubt_of_numbers(spellings, where, header)
        return doubt_of_names(spellings, where, is_insisted=self.is_insisted)

    def missing(self, labels: np.ndarray) -> np.ndarray:
        return labels == UNLABELLED

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def counts(self, labels: np.ndarray, width: int) -> np.ndarray:
        return np.bincount(labels[labels != UNLABELLED], minlength=width)

    def spelled(self, label: np.ndarray, classes: Sequence[str]) -> str:
        return classes[int(label)]


CLASS_LABELS = ClassLabels()

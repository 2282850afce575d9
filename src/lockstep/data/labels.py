"""How the text in a label column becomes the array that `Samples` holds."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lockstep.data.label_doubts import LITERALLY, Where, doubt_of_names, doubt_of_numbers, warn_of_look_alikes
from lockstep.data.text import whole_number
from lockstep.errors import UsageError

UNLABELLED = -1

_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
# These are never the name of a class, while 'none' or '-' in _MISSING may be.
_NO_VALUE = re.compile(r"#?N/A|NaN|nan|NULL|<NA>|#(REF|VALUE|DIV/0|NUM|NULL)!|#NAME\?|n/a")
_NUMBERS = re.compile(r"[-+]?[0-9][-+0-9.,eE\s]*%?")


@dataclass(frozen=True)
class Interpreted:
    labels: np.ndarray  # one row a spelling
    classes: list[str]  # a name for each output of the network
    numbered: bool = False  # the source gave class indices, and not names


class LabelKind(Protocol):
    def interpret(self, spellings: list[str], where: Where) -> Interpreted:
        """`spellings` holds each distinct cell once. An empty one has no label."""

    def doubt(self, spellings: list[str], where: Where, header: str) -> str | None:
        """Why these may not be labels of this kind, and what to do."""
        return None

    def literally(self) -> "LabelKind":
        """This kind, for labels that the user vouches for."""
        return self

    def missing(self, labels: np.ndarray) -> np.ndarray:
        """Which rows have no label."""

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A small whole number a row. A holdout or a subset keeps the share of each."""


def natural_order(name: str) -> tuple[list[int | str], str]:
    """timm's order of classes: '2' before '10', and letter case aside."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())], name


def _check_names(texts: list[str], named: list[int], where: Where) -> None:
    """`named` indexes the texts that are neither empty nor a whole number."""
    if all(_NUMBERS.fullmatch(texts[index]) or texts[index].lower() in _MISSING for index in named):
        raise UsageError(
            f"{where(named[0])}: the label {texts[named[0]]!r} is neither one whole number nor a class name. "
            f"Give each image one class, or {LITERALLY}."
        )
    for index in named:
        if _NO_VALUE.fullmatch(texts[index]):
            raise UsageError(
                f"{where(index)}: the label {texts[index]!r} marks a missing value. Label or remove the row, or "
                f"{LITERALLY}."
            )
    warn_of_look_alikes(texts, "labels")


def _as_classes(texts: list[str], *, numbered: bool) -> Interpreted:
    classes = sorted(set(texts) - {""}, key=natural_order)
    index_of = {name: index for index, name in enumerate(classes)}
    labels = np.array([index_of.get(text, UNLABELLED) for text in texts], np.int32)
    return Interpreted(labels, classes, numbered=numbered)


class ClassLabels(LabelKind):
    """One class an image, as an index. It stays int32, since stored fingerprints hash its bytes."""

    def interpret(self, spellings: list[str], where: Where) -> Interpreted:
        texts = [unicodedata.normalize("NFC", text) for text in spellings]
        numbers = [whole_number(text) for text in texts]
        if named := [index for index, text in enumerate(texts) if text and numbers[index] is None]:
            _check_names(texts, named, where)
            return _as_classes(texts, numbered=False)
        return _as_classes(["" if number in (None, UNLABELLED) else str(number) for number in numbers], numbered=True)

    def doubt(self, spellings: list[str], where: Where, header: str) -> str | None:
        if all(whole_number(text) is not None for text in spellings if text):
            return doubt_of_numbers(spellings, where, header)
        return doubt_of_names(spellings, where)

    def literally(self) -> LabelKind:
        return _LiteralLabels()

    def missing(self, labels: np.ndarray) -> np.ndarray:
        return labels == UNLABELLED

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels


class _LiteralLabels(ClassLabels):
    def interpret(self, spellings: list[str], where: Where) -> Interpreted:
        return _as_classes([unicodedata.normalize("NFC", text) for text in spellings], numbered=False)

    def doubt(self, spellings: list[str], where: Where, header: str) -> str | None:
        return None


CLASS_LABELS = ClassLabels()

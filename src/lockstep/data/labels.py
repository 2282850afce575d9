"""How the text in a label column becomes the array that `Samples` holds."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lockstep.console import log
from lockstep.errors import UsageError, some

UNLABELLED = -1

# Names the first row that has a given spelling, for a message.
Where = Callable[[int], str]

_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_WHOLE_NUMBER = re.compile(r"'?([+-]?[0-9]{1,18})([.,]0+(?<![.,]000))?")
_SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-5]")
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

    def missing(self, labels: np.ndarray) -> np.ndarray:
        """Which rows have no label."""

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A small whole number a row. A holdout or a subset keeps the share of each."""


def natural_order(name: str) -> tuple[list[int | str], str]:
    """timm's order of classes: '2' before '10', and letter case aside."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())], name


def whole_number(text: str) -> int | None:
    """Also as spreadsheets and NumPy write one. 1.000 is not taken, since it may be a thousand."""
    text = unicodedata.normalize("NFKC", text)
    if match := _WHOLE_NUMBER.fullmatch(text):
        return int(match[1])
    return int(float(text)) if _SCIENTIFIC.fullmatch(text) and float(text).is_integer() else None


def _check_names(texts: list[str], named: list[int], where: Where) -> None:
    """`named` indexes the texts that are neither empty nor a whole number."""
    if all(_NUMBERS.fullmatch(texts[index]) or texts[index].lower() in _MISSING for index in named):
        raise UsageError(
            f"{where(named[0])}: the label {texts[named[0]]!r} is neither one whole number nor a class name. "
            "Give each image one label."
        )
    for index in named:
        if _NO_VALUE.fullmatch(texts[index]):
            raise UsageError(
                f"{where(index)}: the label {texts[index]!r} marks a missing value. Label or remove the row."
            )
    by_case: dict[str, set[str]] = {}
    for text in texts:
        by_case.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), set()).add(text)
    if twins := [" / ".join(sorted(group)) for group in by_case.values() if len(group) > 1]:
        log.warning(f"These labels look alike, and count as different classes: {some(twins)}.")


class ClassLabels(LabelKind):
    """One class an image, as an index. It stays int32, since stored fingerprints hash its bytes."""

    def interpret(self, spellings: list[str], where: Where) -> Interpreted:
        texts = [unicodedata.normalize("NFC", text) for text in spellings]
        numbers = [whole_number(text) for text in texts]
        named = [index for index, text in enumerate(texts) if text and numbers[index] is None]
        if named:
            _check_names(texts, named, where)
        else:
            texts = ["" if number in (None, UNLABELLED) else str(number) for number in numbers]
        classes = sorted(set(texts) - {""}, key=natural_order)
        index_of = {name: index for index, name in enumerate(classes)}
        labels = np.array([index_of.get(text, UNLABELLED) for text in texts], np.int32)
        return Interpreted(labels, classes, numbered=not named)

    def missing(self, labels: np.ndarray) -> np.ndarray:
        return labels == UNLABELLED

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels


CLASS_LABELS = ClassLabels()

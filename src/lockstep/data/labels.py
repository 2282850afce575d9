"""How the text in a label column becomes the array that `Samples` holds, and when it probably names no classes."""

import dataclasses
import functools
import json
import re
import shlex
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np

from lockstep.config.parsing import split_row
from lockstep.config.settings import SourceSettings
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some

BLANKS = " \t\u00a0\u200b\ufeff\x1a"  # with no-break and zero-width spaces, a byte order mark and DOS's end of file

_WHOLE_NUMBER = re.compile(r"'?([+-]?[0-9]{1,18})([.,]0+(?<![.,]000))?")
_SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-5]")
_BLANK_CELL = re.compile(r"|#?n[/.]?a\.?|nan|<na>|null|none|unknown|missing|-+|\?+|#[a-z/0]+[!?]", re.IGNORECASE)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TRUTH |= {"1.000": True, "1,000": True, "0.000": False, "0,000": False}  # among 0 and 1, neither is a thousand

# Names the first row that has a given spelling, for a message.
Where = Callable[[int], str]

LITERALLY = "give --literal-labels to make each label a class as it is written"
AS_CLASSES = "To make each label one class, give --task classification, or --literal-labels."

_MARKS = {"na", "n/a", "#n/a", "n.a.", "nan", "<na>", "null", "\\n", "?", "??", "???", "-", "--", "-1"}
# These are as often a class, such as that of the parts with no defect.
_PLACEHOLDERS = {"none", "unknown", "unlabeled", "unlabelled", "missing", "undefined", "tbd", "todo", "nil"}
_MEASURES = {"age", "score", "price", "count", "weight", "height", "width", "length", "area", "size", "angle", "year"}
_MEASURES |= {"years", "months", "depth", "distance", "temperature", "amount", "mass", "volume", "speed", "time", "bmi"}
_CLASS_WORDS = {"class", "label", "category", "group", "bin", "id", "type", "grade"}
# With cls and txt, which are the members of a shard that hold one.
_SAYS_CLASS = {"id", "idx", "index", "code", "group", "bin", "type", "cls", "txt"}
_HIGHEST_GRADE = 10  # numbers up to this are as likely to be age groups as ages
_LIST = re.compile(r"[\[{](.*[,'\"].*|[0-9\s.]*)[\]}]|\(.*,.*\)|.+\|.+", re.DOTALL)
_BETWEEN_WORDS = re.compile(r"(?<=\w)[\s_-]+(?=\w)")
_JOINTS = re.compile(r"\s*[,;+/&]\s*|\s+")

_BRACKETED = re.compile(r"\[([^\[\]]*)\]|\{([^{}]*)\}|\(([^()]*[,'\"][^()]*|)\)", re.DOTALL)
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_LISTED_NUMBERS = re.compile(r"[-0-9.,;\s]*")

UNLABELLED = -1  # in place of a class, or of a tag's 0 or 1
UNKNOWN_CELL = "\x15"  # unlike a blank one, it is unknown whatever the other cells hold
_MEANINGS = {"present": "1", "absent": "0", "unknown": UNKNOWN_CELL}
CELL_JOINT = "\x1f"  # between the cells of a row's label columns, in its spelling

_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
# These are never the name of a class, while 'none' or '-' in _MISSING may be.
_NO_VALUE = re.compile(r"#?N/A|NaN|nan|NULL|<NA>|#(REF|VALUE|DIV/0|NUM|NULL)!|#NAME\?|n/a")
_NUMBERS = re.compile(r"[-+]?[0-9][-+0-9.,eE\s]*%?")


def header_key(name: str) -> str:
    """The same for 'File name', 'file_name' and 'FILENAME'."""
    return re.sub(r"[\W_]+", "", name).casefold()


def words(name: str) -> list[str]:
    """Of 'trainSet_v2': train, set, v and 2."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name)]


def whole_number(text: str) -> int | None:
    """Also as spreadsheets and NumPy write one. 1.000 is not taken, since it may be a thousand."""
    text = unicodedata.normalize("NFKC", text)
    if match := _WHOLE_NUMBER.fullmatch(text):
        return int(match[1])
    return int(float(text)) if _SCIENTIFIC.fullmatch(text) and float(text).is_integer() else None


def truth(text: str) -> bool | None:
    """None if `text` is neither a yes nor a no."""
    answer = _TRUTH.get(text.lower())
    return _TRUTH.get(str(whole_number(text))) if answer is None else answer


def is_missing(cell: str) -> bool:
    """Of an id or a fold: whether it is empty, or is what spreadsheets, pandas and people write for nothing."""
    return _BLANK_CELL.fullmatch(cell.strip()) is not None


def _json_items(value: Any) -> list[str] | None:
    if isinstance(value, dict) and len(value) == 1 and isinstance(inner := next(iter(value.values())), list):
        value = inner  # as in Label Studio's {"choices": [...]}
    if isinstance(value, dict) and all(answer in (0, 1) for answer in value.values()):
        return [name for name, answer in value.items() if answer]
    if isinstance(value, list) and all(item is None or isinstance(item, str | int | float) for item in value):
        return ["" if item is None else str(int(item) if isinstance(item, bool) else item) for item in value]
    return None


def list_items(cell: str) -> list[str] | None:
    """Of a cell that holds a list as JSON, Python or NumPy writes one. None for any other."""
    if not cell.startswith(("[", "{", "(")):
        return [] if cell == "set()" else None
    try:
        return _json_items(json.loads(cell))
    except (ValueError, RecursionError):
        match = _BRACKETED.fullmatch(cell)
    if match is None:
        return None
    inside = "".join(match.groups(""))
    if inside.lstrip().startswith(("'", '"', "np.str_(")):
        return [single or double for single, double in _QUOTED.findall(inside)]
    if _LISTED_NUMBERS.fullmatch(inside):
        return [number.rstrip(".") for number in re.split(r"[,;\s]+", inside) if number]
    return inside.split(",")


def _value_key(cell: str) -> str:
    number = whole_number(cell)
    return cell.casefold() if number is None else str(number)


@functools.cache
def _read_meanings(label_values: str) -> dict[str, str]:
    """By the key of a cell, what stands for it."""
    meanings: dict[str, str] = {}
    meaning = ""
    for item in ",".join(split_row(label_values)).split(","):
        word, equals, value = (part.strip() for part in item.rpartition("="))
        meaning = word if equals else meaning
        if meaning not in _MEANINGS:
            raise UsageError(
                f"--label-values takes present=, absent= and unknown=, each with the cells that mean it, and got "
                f"{item!r}. Write, say, --label-values unknown=-1,unsure absent=blank."
            )
        key = _value_key("" if value == "blank" else value)
        if meanings.setdefault(key, _MEANINGS[meaning]) != _MEANINGS[meaning]:
            raise UsageError(f"--label-values gives {value!r} two meanings. Keep one.")
    return meanings


def translate(cell: str, options: SourceSettings) -> str:
    """As 1, 0 or UNKNOWN_CELL, if --label-values says what it means."""
    return _read_meanings(options.label_values).get(_value_key(cell), cell) if options.label_values else cell


def _plain_name(name: str) -> str:
    """A lone character keeps its case, since a and A are classes of handwriting."""
    stem = name.strip().rstrip(".") or name
    if len(stem) == 1:
        return stem
    return _BETWEEN_WORDS.sub(" ", unicodedata.normalize("NFKC", stem).casefold())


def look_alikes(names: Sequence[str]) -> list[list[str]]:
    """The groups of names that are one name, typed in several ways."""
    groups: dict[str, set[str]] = {}
    for name in names:
        groups.setdefault(_plain_name(name), set()).add(name)
    return [sorted(group) for group in groups.values() if len(group) > 1]


def _missing_mark(texts: Sequence[str]) -> int | None:
    labels = [text for text in texts if text]
    others = [text for text in labels if text.lower() not in _MARKS | _PLACEHOLDERS]
    among_numbers = len(others) > 1 and all(whole_number(text) is not None for text in others)
    # NA is a continent beside EU, and ? is a character beside + and 7.
    among_codes = not among_numbers and 2 * sum(len(text) <= 2 for text in others) > len(others)
    for index, text in enumerate(texts):
        if text == "-" and "+" in texts:
            continue
        if text.lower() in _PLACEHOLDERS and among_numbers:
            return index
        if text.lower() in _MARKS and text != "-1" and not (among_codes and len(text) <= 2):
            return index
    return texts.index("-1") if "-1" in texts else None


def _are_combinations(parts: Sequence[list[str]]) -> bool:
    """Tags make more labels than there are tags. So do 'light blue' and 'dark red', but their words keep a place."""
    sets = {frozenset(own) for own in parts if own}
    tags = frozenset().union(*sets)
    if len(sets) < max(len(tags), 3):
        return False
    several = [own for own in parts if len(own) > 1]
    change_places = not {own[0] for own in several}.isdisjoint(own[-1] for own in several)
    add_to_another = sum(any(own - {tag} in sets for tag in own) for own in sets)
    return change_places or (len(sets) > len(tags) and 2 * add_to_another >= len(sets))


def _several_labels(texts: Sequence[str]) -> int | None:
    alone = set(texts)
    parts = [list(filter(None, _JOINTS.split(text))) for text in texts]
    for index, text in enumerate(texts):
        if _LIST.fullmatch(text) or (len(parts[index]) > 1 and alone.issuperset(parts[index])):
            return index
    if _are_combinations(parts):
        return max(range(len(texts)), key=lambda index: len(parts[index]))
    return None


def as_unknown(*cells: str) -> str:
    """The remedy for cells that may mark a missing value."""
    return f"give --label-values {shlex.quote('unknown=' + ','.join(cells))}"


def doubt_of_missing(texts: Sequence[str], where: Where) -> str | None:
    if (index := _missing_mark(texts)) is not None:
        return (
            f"{where(index)}: the label {texts[index]!r} looks like the mark of a missing value. If it is, "
            f"{as_unknown(texts[index])}. Otherwise {LITERALLY}."
        )
    for index, text in enumerate(texts):
        if text.lower() in _PLACEHOLDERS:
            log.warning(
                f"{where(index)}: the label {text!r} is a class. If it marks a missing label, {as_unknown(text)}."
            )
    return None


def doubt_of_names(texts: Sequence[str], where: Where, *, is_insisted: bool) -> str | None:
    """For labels that are not all numbers."""
    if not is_insisted and (index := _several_labels(texts)) is not None:
        return (
            f"{where(index)}: the label {texts[index][:80]!r} looks like several labels. To learn them as such, give "
            f"--task multilabel. {AS_CLASSES}"
        )
    for index, text in enumerate(texts):
        if "\n" in text:
            return f"{where(index)}: the label {text[:80]!r} spans lines. Mend it, or the quote that it starts with."
    return doubt_of_missing(texts, where)


def may_be_measured(header: str, largest: int) -> bool:
    """Whether whole numbers under this header are neither a few grades nor said to be classes."""
    says_class = re.search("class|label|categor", header_key(header)) or not _SAYS_CLASS.isdisjoint(words(header))
    return bool(header) and not says_class and largest > _HIGHEST_GRADE


def doubt_of_numbers(texts: Sequence[str], where: Where, header: str) -> str | None:
    """For labels that are all whole numbers."""
    if _MEASURES.isdisjoint(words(header)) or not _CLASS_WORDS.isdisjoint(words(header)):
        return None
    if all(abs(whole_number(text) or 0) <= _HIGHEST_GRADE for text in texts):
        return None
    return (
        f"{where(0)}: the labels would come from the column {header}, which looks like a measurement ({some(texts)}). "
        f"To predict it, give --task regression. Name any column of classes with --label-column. {AS_CLASSES}"
    )


@dataclass(frozen=True)
class Interpreted:
    labels: np.ndarray  # one row a spelling
    classes: list[str]  # a name for each output of the network
    numbered: bool = False  # the source gave class indices, and not names
    facts: tuple[str, ...] = ()  # for the source's reading
    has_minus_one: bool = False  # which was taken for no label, and may be a class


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

    def insist(self) -> "LabelKind":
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
        """Which rows have no label at all."""

    def count_unknown(self, labels: np.ndarray) -> int:
        """The cells that are unknown, where an image has one for each output."""
        return 0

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
            remedy = f"If it marks a missing value, {as_unknown(texts[index])}. Otherwise {LITERALLY}."
        raise UsageError(
            f"{where(index)}: the label {texts[index]!r} is neither one whole number nor a class name. {remedy}"
        )
    for index in named:
        if _NO_VALUE.fullmatch(texts[index]):
            raise UsageError(
                f"{where(index)}: the label {texts[index]!r} marks a missing value. To leave such rows out, "
                f"{as_unknown(texts[index])}. Otherwise {LITERALLY}."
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

    def insist(self) -> Self:
        return dataclasses.replace(self, is_insisted=True)

    def _are_known(self, spellings: Sequence[str]) -> bool:
        return bool(self.known) and {"", *self.known}.issuperset(spellings)

    def _read_cell(self, cell: str) -> str:
        """Annotation tools write a list even for one class."""
        items = None if self.is_literal or cell in self.known or cell[:1] == "(" else list_items(cell)
        if items is not None and len(items) <= 1 and (not items or '"' in cell or "'" in cell or items[0].isdecimal()):
            cell = "".join(items)
        return translate(cell, self.source.options).replace(UNKNOWN_CELL, "")

    def interpret(self, spellings: list[str], where: Where) -> Interpreted:
        texts = [unicodedata.normalize("NFC", self._read_cell(text)) for text in spellings]
        if self.is_literal:
            return _as_classes(texts, numbered=False)
        numbers = [whole_number(text) for text in texts]
        if named := [index for index, text in enumerate(texts) if text and numbers[index] is None]:
            if not self._are_known(texts):
                _check_names(texts, named, where, is_insisted=self.is_insisted)
            return _as_classes(texts, numbered=False)
        if set(numbers) - {None} == {-1, 1} or "-1" in self.known:  # a no and a yes
            return _as_classes(["" if number is None else str(number) for number in numbers], numbered=False)
        indices = ["" if number in (None, UNLABELLED) else str(number) for number in numbers]
        return dataclasses.replace(_as_classes(indices, numbered=True), has_minus_one=UNLABELLED in numbers)

    def doubt(self, spellings: list[str], where: Where, header: str) -> str | None:
        spellings = list(map(self._read_cell, spellings))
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

"""Recognises labels that are probably not the names of classes."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from lockstep.console import log
from lockstep.data.text import header_key, whole_number, words
from lockstep.errors import some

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


def doubt_of_missing(texts: Sequence[str], where: Where, remedy: str) -> str | None:
    if (index := _missing_mark(texts)) is not None:
        return (
            f"{where(index)}: the label {texts[index]!r} looks like the mark of a missing value. {remedy}, or "
            f"{LITERALLY}."
        )
    for index, text in enumerate(texts):
        if text.lower() in _PLACEHOLDERS:
            log.warning(
                f"{where(index)}: the label {text!r} is a class. If it marks a missing label, remove such rows."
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
    return doubt_of_missing(texts, where, "Label or remove such rows")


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

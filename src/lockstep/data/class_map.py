"""Reads --class-map: a name a line, rows of an id and a name, or JSON."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from lockstep.data.labels import BLANKS, header_key, whole_number
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.support.files import open_text, read_json

MAX_BYTES = 64 << 20
_SEPARATORS = ("\t", ",", ";", "|", ":", " ")
_NAME_HEADER = re.compile(r"(class|label|category|target|species)?(name|label)?s?|classes|categories")
_ID_HEADER = re.compile(r"(class|label|category|target)?(id|index|idx|number|no)|wnid|synset")
_HEADER = re.compile(f"({_ID_HEADER.pattern})?({_NAME_HEADER.pattern})")
_MOST_HEADINGS = 3
_SYNSET = re.compile(r"n[0-9]{8}")


@dataclass(frozen=True)
class ClassMap:
    names: list[str]  # in the order of the network's outputs
    ids: tuple[str, ...] | None = None  # what a table calls each class, unless that is its index
    has_indices: bool = field(default=False, compare=False)  # the file gives each class's, so they count from 0
    may_have_heading: bool = field(default=False, compare=False)  # bare lines, of which all are taken for names


def disambiguate(names: list[str]) -> list[str]:
    """Classes may share a name, as ImageNet's crane the bird and crane the machine do."""
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _cells(line: str, separator: str) -> list[str]:
    """Without the empty ones that a spreadsheet adds."""
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip(BLANKS) for cell in cells if cell.strip(BLANKS)]


def _bare(line: str) -> str:
    """A name as a spreadsheet saves it may have quotes around it, and empty cells beside it."""
    name = line.strip(BLANKS + ",;|")
    if len(name) > 1 and name[0] == name[-1] == '"':
        return name[1:-1].replace('""', '"').strip(BLANKS)
    return name


def _is_id(cell: str) -> bool:
    return whole_number(cell) is not None or _SYNSET.fullmatch(cell) is not None


def _id_and_name(line: str, separator: str, *, id_is_first: bool) -> tuple[str, str] | None:
    cells = _cells(line, separator)
    if len(cells) < 2:
        return None
    identifier = cells.pop(0 if id_is_first else -1)
    joint = " " if separator == " " else f"{separator} "  # a name may hold the separator, as "tench, Tinca tinca" does
    return (identifier, joint.join(cells)) if _is_id(identifier) else None


def _pairs(lines: list[str], known: Collection[str]) -> list[tuple[str, str]] | None:
    """Each row's id and name, if all rows below any headings have both."""
    for separator in _SEPARATORS:
        for id_is_first in (True, False):
            if _id_and_name(lines[-1], separator, id_is_first=id_is_first) is None:
                continue
            rows = [_id_and_name(line, separator, id_is_first=id_is_first) for line in lines]
            start = next(index for index, row in enumerate(rows) if row)
            pairs = [row for row in rows if row]
            if len(pairs) < max(len(rows) - start, 2):
                continue
            # Names such as "Boeing 737" and "2 euro" hold a number too, but theirs do not count up.
            if separator != " " or _can_be_ids(pairs, headings=lines[:start], known=known):
                return pairs
    return None


def _two_columns(lines: list[str], path: str) -> list[str]:
    """Of a table with a header and more columns, only the ids and the names. Anything else is returned as it is."""
    for (start, line), separator in itertools.product(enumerate(lines[:_MOST_HEADINGS]), _SEPARATORS[:4]):
        keys = [header_key(cell) for cell in next(csv.reader([line], delimiter=separator))]
        ids = [column for column, key in enumerate(keys) if _ID_HEADER.fullmatch(key)]
        if not ids or len(list(filter(None, keys))) < 3:
            continue
        names = [column for column, key in enumerate(keys) if key and _NAME_HEADER.fullmatch(key)]
        if len(ids) > 1 or len(names) != 1:
            raise UsageError(
                f"--class-map {path} has several columns that could serve ({line[:80]}). Keep one of ids and one "
                "of names."
            )
        rows = (row + [""] * len(keys) for row in csv.reader(lines[start:], delimiter=separator, skipinitialspace=True))
        return [*lines[:start], *(f"{row[ids[0]]}\t{row[names[0]]}" for row in rows)]
    return lines


def _can_be_ids(pairs: list[tuple[str, str]], headings: list[str], known: Collection[str]) -> bool:
    cells, names = zip(*pairs, strict=True)
    if 2 * len(set(names)) <= len(names) + 1:
        return False  # as "stage 1" and "stage 2"
    if any(len(heading.split()) < 2 for heading in headings):
        return False  # a name with no number
    if all(map(_SYNSET.fullmatch, cells)):
        return True
    numbers = set(map(whole_number, cells))
    if "0" in known and 0 not in numbers:
        return False  # as "1 euro" and "2 pounds", for the labels 0 and 1
    return numbers in (set(range(len(cells))), set(range(1, len(cells) + 1)))


def _from_pairs(pairs: list[tuple[str, str]], path: str) -> ClassMap:
    numbered = {whole_number(identifier) if identifier[0] != "n" else identifier: name for identifier, name in pairs}
    if len(numbered) < len(pairs):
        raise UsageError(f"--class-map {path} gives one id to two classes. Give each its own.")
    if all(isinstance(identifier, int) for identifier in numbered):
        numbered = dict(sorted(numbered.items()))
    ids = tuple(map(str, numbered))
    are_indices = ids == tuple(map(str, range(len(ids))))
    return ClassMap(disambiguate(list(numbered.values())), None if are_indices else ids, has_indices=are_indices)


def _json_name(text: str, path: str) -> str:
    name = unicodedata.normalize("NFC", text).strip(BLANKS)
    if not name:
        raise UsageError(f"--class-map {path} has a class with an empty name. Give it one.")
    return name


def _from_json(path: str) -> ClassMap:
    stored = read_json(Path(path))
    if isinstance(stored, list) and all(isinstance(name, str) for name in stored):
        return ClassMap([_json_name(name, path) for name in stored])
    if isinstance(stored, dict) and all(isinstance(value, str | int) for value in stored.values()):
        pairs = [(key, str(value)) for key, value in stored.items()]
        if all(isinstance(value, int) for value in stored.values()):
            pairs = [(identifier, name) for name, identifier in pairs]
        if all(_is_id(identifier) for identifier, _ in pairs):
            return _from_pairs([(identifier, _json_name(name, path)) for identifier, name in pairs], path)
    raise UsageError(f'--class-map {path} must hold ["cat", "dog"], {{"0": "cat", ...}} or {{"cat": 0, ...}}.')


def _without_headings(names: list[str], known: Collection[str], count: int | None) -> list[str]:
    """A heading is the likes of "name" or "Class", and any title above it."""
    if len(names) == count or (str(len(names) - 1) in known and "0" in known):
        return names  # every line is needed
    for index, name in enumerate(names[:_MOST_HEADINGS]):
        if name in known:
            break
        is_header = bool(header_key(name)) and _HEADER.fullmatch(header_key(name)) is not None
        is_only_header = index == 0 or " " in names[0] or names[0].startswith("sep=")
        if is_header and is_only_header:
            return names[index + 1 :]
    return names


def _parse_class_map(lines: list[str], path: str, *, known: Collection[str], count: int | None) -> ClassMap:
    if (
        not set(lines).isdisjoint(known)
        and set(known) <= set(lines)
        and _without_headings(lines, known, count) == lines
    ):
        return ClassMap(lines)  # the data's own names, however odd
    is_bracketed = bool(lines) and lines[0].startswith(("[", "{")) and lines[-1].endswith(("]", "}"))
    if is_bracketed or (path.lower().endswith(".json") and any(mark in line for line in lines for mark in "[{")):
        return _from_json(path)
    lines = [line for line in lines if _bare(line) and not line.startswith("# ")]
    lines = _two_columns(lines, path)
    if len(lines) > 1 and (pairs := _pairs(lines, known)):
        found = _from_pairs(pairs, path)
    else:
        names = _without_headings([_bare(line) for line in lines], known, count)
        found = ClassMap(names, may_have_heading=len(names) == len(lines))
        _refuse_several_columns(found.names, path)
    if headings := lines[: len(lines) - len(found.names)]:
        log.info(f"--class-map {path} starts with a heading, which is no class: {some(headings)}")
    return found


def _refuse_several_columns(names: list[str], path: str) -> None:
    for name in names:
        cells = re.split(r"[\t,;|]", name)
        if len(cells) > 1 and _is_id(cells[0].strip()):
            raise UsageError(
                f"--class-map {path} has an id in the row {name[:60]!r}, but not in every row. Write one name a line, "
                "or an id and a name in each."
            )


def read_class_map(path: str, *, known: Collection[str] = (), count: int | None = None) -> ClassMap:
    """`known` holds the data's or the model's own classes, and `count` the model's number, which settle a header."""
    with open_text(Path(path)) as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise UsageError(f"--class-map {path} is over the limit of 64 MB. Is it a list of class names?")
    lines = [unicodedata.normalize("NFC", line.strip()) for line in text.split("\n") if line.strip()]
    try:
        found = _parse_class_map(lines, path, known=known, count=count)
    except csv.Error as error:
        raise UsageError(f"--class-map {path} is not well-formed: {error}. Write one class name a line.") from error
    if len(found.names) < 2:
        raise UsageError(f"--class-map {path} names fewer than two classes. Write one class name a line.")
    seen = set()
    for name in found.names:
        if name in seen:
            raise UsageError(f"--class-map {path} names the class {name!r} twice. Keep one.")
        seen.add(name)
    return found

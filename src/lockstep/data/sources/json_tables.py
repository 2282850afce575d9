"""Rows from JSON: one object a line, or one document with an array or a mapping of records, as tools export."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from lockstep.config.memory import require_memory
from lockstep.data.labels import BLANKS, UNKNOWN_CELL, header_key
from lockstep.data.sources.columns import IMAGE_HEADERS
from lockstep.data.sources.other_formats import refuse_coco
from lockstep.data.sources.records import HEAD_ROWS, MAX_ROW_BYTES, Line, Record, number_lines
from lockstep.data.sources.split_names import names_a_split
from lockstep.support.errors import UsageError, brief
from lockstep.support.files import read_json

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MOST_BYTES = 2**31  # of a document
MOST_DEPTH = 32
MOST_COLUMNS = 10_000
_GUESSES = ("predictions", "drafts")  # beside annotations, these are no labels
_MEMORY_A_BYTE = 8  # once it is parsed


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return value.strip(BLANKS)
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _parse_objects(lines: Iterable[Line], path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in lines:
        if not line.strip(BLANKS):
            continue
        try:
            value = json.loads(line.strip(BLANKS))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {number} is not JSON: {brief(error)}. Write one object a line.") from error
        if not isinstance(value, dict):
            raise UsageError(f'{path}, line {number} is not an object. Write one {{"file_name": ...}} a line.')
        yield number, value


def json_records(lines: Iterable[Line], path: Path) -> Iterator[Record]:
    """A header, made of the keys of the first objects, and then the objects."""
    objects = _parse_objects(lines, path)
    head = list(itertools.islice(objects, HEAD_ROWS))
    keys = list(dict.fromkeys(key for _, value in head for key in value))
    if keys:
        yield 0, "", keys
    for number, value in itertools.chain(head, objects):
        yield number, "", [_format_cell(value.get(key)) for key in keys]


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list)


def _names_images(key: str) -> bool:
    return header_key(key).removesuffix("s") in IMAGE_HEADERS


def _list_records(document: Any, path: Path) -> list[Any]:
    if not isinstance(document, dict):
        rows = document if isinstance(document, list) else []
        return [dict(zip(("image", "label"), row, strict=False)) if _is_pair(row) else row for row in rows]
    if document.keys() >= {"images", "annotations"}:
        raise refuse_coco(path)
    members = [list(value.values()) if isinstance(value, dict) else value for value in document.values()]
    lengths = {len(member) if isinstance(member, list) else None for member in members}
    if any(map(_names_images, document)) and lengths == {None}:  # one line of JSON Lines
        return [document]
    if any(map(_names_images, document)) and len(lengths) == 1 < len(document):  # by column, as pandas writes
        return [dict(zip(document, row, strict=True)) for row in zip(*members, strict=True)]
    if document and None not in lengths and all(map(names_a_split, document)):
        parts = {split: map(_as_record, _list_records(part, path)) for split, part in document.items()}
        return [record | {"split": split} for split, part in parts.items() for record in part]
    holders = [key for key in ("labels", "samples", "annotations", "images", "data", "items") if key in document]
    if holders := [key for key in holders if _is_nested(document[key])]:
        return _list_records(document[max(holders, key=lambda key: len(document[key]))], path)
    items = [item for member in document.values() if isinstance(member, list) for item in member]
    if all(isinstance(item, str) for item in items) and len(set(items)) == len(items) > 2 * len(document):
        return [{"image": image, "label": name} for name, images in document.items() for image in images]
    return [{"key": key, **(value if isinstance(value, dict) else {"label": value})} for key, value in document.items()]


def _is_pair(row: Any) -> bool:
    return isinstance(row, list) and len(row) == 2


def _as_record(row: Any) -> dict[str, Any]:
    if isinstance(row, list):
        return {str(place): cell for place, cell in enumerate(row, 1)}
    if not isinstance(row, dict):
        return {"image": row}
    return {key: value for key, value in row.items() if not (key in _GUESSES and "annotations" in row)}


def _flatten(value: Any, key: tuple[str, ...], cells: dict[tuple[str, ...], Any], depth: int, is_listed: bool) -> None:
    """Adds a cell for each chain of keys. What the objects in a list have under one key is gathered into a list."""
    if depth > MOST_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        for name, inner in value.items():
            _flatten(inner, (*key, name), cells, depth + 1, is_listed)
    elif isinstance(value, list) and (is_listed or any(map(_is_nested, value))):
        for inner in value:
            _flatten(inner, key, cells, depth + 1, is_listed=True)
    elif not is_listed:
        cells[key] = value
    elif value is not None and isinstance(gathered := cells.setdefault(key, []), list):
        gathered += [value] if value not in gathered[:HEAD_ROWS] else []


def _name_classes(value: Any, classes: list[Any]) -> Any:
    if isinstance(value, list):
        return [_name_classes(item, classes) for item in value]
    return classes[value] if type(value) is int and 0 <= value < len(classes) else value


def _read_document(path: Path) -> Iterator[Line]:
    """Its records, numbered from 1, as flat objects."""
    size = path.stat().st_size
    remedy = "Write it as JSON Lines, with one object a line, and name it .jsonl."
    if size > MOST_BYTES:
        raise UsageError(f"{path} is over the limit of 2 GiB for one JSON document. {remedy}")
    require_memory(_MEMORY_A_BYTE * size, f"Reading {path}", remedy)
    document = read_json(path)
    rows: list[dict[tuple[str, ...], Any]] = []
    try:
        for record in _list_records(document, path):
            rows.append({})
            _flatten(_as_record(record), (), rows[-1], depth=1, is_listed=False)
    except RecursionError:
        raise UsageError(f"{path} nests over the limit of {MOST_DEPTH} levels. Write flatter records.") from None
    keys = list(dict.fromkeys(key for row in rows for key in row))
    if len(keys) > MOST_COLUMNS:
        raise UsageError(f"{path} has over {MOST_COLUMNS:,} different keys. Give each record the same few.")
    uses = Counter(key[-1] for key in keys)
    names = {key: key[-1] if uses[key[-1]] == 1 else ".".join(key) for key in keys}
    classes = document.get("classes") if isinstance(document, dict) else None
    # An empty list says that an image has no label, and no list that nobody has looked.
    listed = {key for row in rows for key, value in row.items() if isinstance(value, list)}
    for number, row in enumerate(rows, 1):
        cells = {
            name: UNKNOWN_CELL if key in listed and row.get(key) is None else row.get(key)
            for key, name in names.items()
        }
        if isinstance(classes, list) and "label" in cells:
            cells["label"] = _name_classes(cells["label"], classes)
        yield number, json.dumps(cells)


def _is_json_lines(file: IO[str]) -> bool:
    """A whole object on the first line that holds anything, and more after it."""
    lines = (line for line in iter(lambda: file.readline(MAX_ROW_BYTES), "") if line.strip())
    first, second = next(lines, "").strip(), next(lines, "").strip()
    file.seek(0)
    return not first or (first.startswith("{") and first.endswith("}") and second.startswith("{"))


def read_lines(file: IO[str], path: Path) -> Iterator[Line]:
    """Of any table. A JSON document gives those that it would have as JSON Lines."""
    if path.suffix.lower() == ".json" and not _is_json_lines(file):
        return _read_document(path)
    return number_lines(file, path)

"""Splits that are given apart from the labels: by lists of names, or by a second table that shares an id."""

import csv
import dataclasses
import functools
import itertools
import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lockstep.config.settings import SourceSettings
from lockstep.data.decode import has_image_extension
from lockstep.data.labels import natural_order
from lockstep.data.samples import WHOLE, Coded, LeftOut, Samples, Splits
from lockstep.data.sources import records
from lockstep.data.sources.columns import find_column
from lockstep.data.sources.finding import PathIndex
from lockstep.data.sources.split_names import divide_into_splits, may_be_splits, names_splits
from lockstep.support.errors import UsageError, some
from lockstep.support.files import open_text

_SPLITTERS: tuple[records.Splitter, ...] = (
    *(functools.partial(records.split_at, separator) for separator in "\t,;|"),
    records.split_into_words,
    records.as_one_cell,
)

LISTED_VALIDATION = "--val-list"  # the name of that split

Find = Callable[[str], list[int]]  # the samples that a cell stands for


def _read_lines(path: Path) -> Iterator[records.Line]:
    with open_text(path) as file:
        yield from (line for line in records.number_lines(file, path) if not line[1].startswith("# "))


def is_list_of_names(path: Path) -> bool:
    """With no label, nor any other column."""
    head, _ = records.peek(_read_lines(path))
    lines = [line.strip().strip('"') for line in head[1:] or head]  # the first may be a title
    return not any(set(line) & set("\t,;|") or (" " in line and not has_image_extension(line)) for line in lines)


def _list_keys(samples: Samples) -> Iterator[tuple[Find, bool]]:
    """By their paths, and by each column of their table; each with whether a cell may stand for several images."""
    if (paths := samples.store.paths(samples.rows)) is not None:
        yield PathIndex(paths).find, False
    for column in filter(None, (*samples.columns.values(), samples.groups)):
        by_cell = defaultdict(list)
        for index, code in enumerate(column.codes[samples.rows].tolist()):
            by_cell[column.spellings[code]].append(index)
        by_cell.pop("", None)
        yield functools.partial(lambda found, cell: found.get(cell, []), by_cell), True


@dataclass(frozen=True)
class _Joined:
    header: list[str]  # with empty names if the file has none
    key: int  # the column that it is joined by
    rows: list[tuple[list[int], list[str]]]  # the samples that each stands for, and its cells
    unmatched: list[str]


def _join(samples: Samples, path: Path) -> _Joined | None:
    """By the separator, the column and the key under which most of its first rows stand for different images."""
    head, lines = records.peek(_read_lines(path))
    best = (0, 0)
    for (find, takes_several), split in itertools.product(list(_list_keys(samples)), _SPLITTERS):
        rows = list(map(split, head))
        width = statistics.mode(map(len, rows)) if rows else 0
        for column in range(width):
            found = {places[0] for row in rows for cell in row[column : column + 1] if (places := find(cell))}
            if (score := (len(found), width)) > best and found:
                best, chosen = score, (find, takes_several, split, column)
    if 2 * best[0] < max(len(head) - 2, 1):
        return None
    find, takes_several, split, key = chosen
    header = [""] * best[1]
    joined = []
    unmatched = []
    for number, _, cells in records.line_records(lines, split):
        cells += [""] * (len(header) - len(cells))
        places = find(cells[key])
        if len({samples.name(place) for place in places[:8]}) > 1 and not takes_several:
            first, second = (samples.name(place) for place in (places[0], places[-1]))
            raise UsageError(f"{path}, line {number}: {cells[key]!r} may be {first} or {second}. Write longer paths.")
        if places:
            joined.append((places, cells))
        elif not joined:
            header = cells[: len(header)]
        elif cells != header:
            unmatched.append(cells[key])
    return _Joined(header, key, joined, unmatched)


def _try_joining(samples: Samples, path: Path) -> _Joined | None:
    try:
        return _join(samples, path)
    except csv.Error as error:
        raise UsageError(f"{path} is not a well-formed table: {error}. Save it again as CSV.") from error


def _require_join(samples: Samples, path: Path) -> _Joined:
    if (joined := _try_joining(samples, path)) is None:
        raise UsageError(
            f"Most rows of {path} name no image of {samples.store.location}, and share no id with it. Check the two "
            "paths, or give it a column of file names."
        )
    return joined


def _load_only_split(splits: Splits, path: Path) -> Samples:
    if len(splits) > 1:
        raise UsageError(
            f"{path} would divide a source that has the splits {', '.join(splits)} already. Give one of its folders as "
            "--data, or for a table, --split-column none."
        )
    return next(iter(splits.values()))()


def _count_unmatched(samples: Samples, joined: _Joined, path: Path) -> Samples:
    what = f"rows of {path} that name no image ({some(joined.unmatched, 3)})"
    reading = samples.reading.leaving_out(LeftOut(len(joined.unmatched), what, warns=True))
    return dataclasses.replace(samples, reading=reading)


def _assign(samples: Samples, rows: list[tuple[list[int], str]], what: object) -> list[str]:
    """Each image's split, which is empty if no row gives one."""
    names = [""] * len(samples)
    for places, name in rows:
        for place in places:
            if names[place] not in ("", name):
                raise UsageError(
                    f"{what} puts {samples.name(place)} in both {names[place]} and {name}. Give each image one split."
                )
            names[place] = name
    return names


def _read_split_column(samples: Samples, joined: _Joined, path: Path, wanted: str | None) -> tuple[str, list[str]]:
    """Its header, and each image's cell. A list of names alone has one split."""
    others = [column for column in range(len(joined.header)) if column != joined.key]
    top = [cells for _, cells in joined.rows[: records.HEAD_ROWS]]
    likely = [column for column in others if may_be_splits(joined.header[column], [row[column] for row in top])]
    column = find_column(joined.header, wanted, (), likely or others, flag="--split-column", source=path)
    rows = [(places, WHOLE if column is None else cells[column]) for places, cells in joined.rows]
    return "" if column is None else joined.header[column] or str(column + 1), _assign(samples, rows, path)


def split_by_table(splits: Splits, path: Path, options: SourceSettings) -> Splits:
    samples = _load_only_split(splits, path)
    joined = _require_join(samples, path)
    header, names = _read_split_column(samples, joined, path, options.split_column)
    samples = _count_unmatched(samples, joined, path)
    samples = samples.without(np.array(names) == "", f"images that {path} gives no split", warns=True)
    if not header:
        return {WHOLE: lambda: samples}
    samples = dataclasses.replace(samples, reading=samples.reading.with_facts(f"joined with {path}"))
    column = Coded.of(filter(None, names))
    return divide_into_splits(samples, {header: column}, options=dataclasses.replace(options, split_column=header))


def suggest_split_table(samples: Samples, path: Path) -> str | None:
    """The flags that take the splits from it, if it has any for these images."""
    if (joined := _try_joining(samples, path)) is None or len(joined.header) != 2:
        return None
    counts = Counter(cells[1 - joined.key] for _, cells in joined.rows)
    flags = ["--split-table", str(path)]
    if len(counts) > 1 and not names_splits(Coded.of(counts)):
        largest = max(counts, key=lambda name: (counts[name], name))
        flags += ["--train-split", largest, "--val-split", min(counts.keys() - {largest}, key=natural_order)]
    return shlex.join(flags) if len(counts) > 1 else None


def split_by_lists(splits: Splits, lists: Mapping[str, Path]) -> Splits | None:
    """With no list for training, that is the rest; and the result is None if the other names none of these images."""
    if "train" not in lists and len(splits) > 1:
        return None
    samples = _load_only_split(splits, next(iter(lists.values())))
    if "train" not in lists and _try_joining(samples, lists[LISTED_VALIDATION]) is None:
        return None
    rows = []
    for name, path in lists.items():
        joined = _require_join(samples, path)
        rows += [(places, name) for places, _ in joined.rows]
        samples = _count_unmatched(samples, joined, path)
    described = " and ".join(map(str, lists.values()))
    rest = "unlisted" if "train" in lists else "train"
    names = Coded.of(name or rest for name in _assign(samples, rows, described))
    samples = dataclasses.replace(samples, reading=samples.reading.with_facts(f"splits by {described}"))
    parts = {name: np.flatnonzero(names.codes == code) for code, name in enumerate(names.spellings)}
    return {name: functools.partial(samples.take, indices) for name, indices in parts.items()}

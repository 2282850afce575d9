"""`predict --like`: fills in a competition's sample submission."""

import csv
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.data.labels import header_key, whole_number
from lockstep.data.samples import Samples
from lockstep.data.sources.records import csv_records, number_lines, peek, split_at
from lockstep.engine.protocol import Outputs
from lockstep.formats.delivery import as_text, output_file, writing_output
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.support.files import open_text
from lockstep.tasks.images.objectives.base import Objective

_SEPARATORS = (",", ";", "\t", "|")
_MOST_EXAMPLES = 1000
_BETWEEN_LABELS = re.compile(r"[ |;,]+")
_PLAIN_WORD = re.compile(r"[\w.]*(-[^\W\d]\w*)*")  # it calls nothing, and links to nothing

Place = tuple[int, int]  # a source, and an image in it


@dataclass(frozen=True)
class Sample:
    """The sample file."""

    path: Path
    separator: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def read(cls, path: Path) -> "Sample":
        with open_text(path) as file:
            head, lines = peek(number_lines(file, path))
            # The header has no cell with a separator in it, where a row's labels or decimals may.
            separator = max(_SEPARATORS, key=lambda mark: sum(len(split_at(mark, line)) > 1 for line in head))
            records = [
                (number, cells) for number, line, cells in csv_records(lines, separator, path) if line[:2] != "# "
            ]
        filled = [place for place, (_, cells) in enumerate(records) if sum(map(bool, cells)) > 1]
        if not filled or filled[0] == len(records) - 1:
            raise UsageError(f"--like {path} needs a header of two columns or more, and a row for each id. Check it.")
        (_, header), *body = records[filled[0] :]  # a lone cell above it is a title
        while not header[-1]:
            header = header[:-1]
        for number, cells in body:
            if any(cells[len(header) :]):
                raise UsageError(f"{path}, line {number} has more columns than its header. Mend it.")
        rows = [(cells + [""] * len(header))[: len(header)] for _, cells in body if cells != records[filled[0]][1]]
        return cls(path, separator, header, rows)

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]


def _number(text: str) -> str:
    """One spelling for 7 and 007, since a spreadsheet drops the zeros. Empty for any other text."""
    return "" if (number := whole_number(text)) is None else str(number)


def _spellings(path: str) -> dict[str, str]:
    """What an id may say of a file, from the most exact."""
    bare_path = os.path.splitext(path)[0]
    stem = os.path.basename(bare_path)
    return {"path": path, "bare path": bare_path, "name": os.path.basename(path), "stem": stem, "number": _number(stem)}


class _Images:
    """Finds an image by any of its spellings."""

    def __init__(self, sources: Sequence[Samples]) -> None:
        # By the form of a spelling, the spelling, and the image's full name.
        self._places: dict[str, dict[str, dict[str, Place]]] = {form: {} for form in _spellings("")}
        contents: dict[str, int] = {}
        for source, samples in enumerate(sources):
            hashes = samples.store.content_hashes(samples.rows)
            for index, path in enumerate(samples.store.paths(samples.rows) or ()):
                name = os.path.abspath(samples.name(index))
                if hashes is not None and contents.setdefault(name, hashes[index]) != hashes[index]:
                    name = f"{samples.store.where(int(samples.rows[index]))}{name}"  # packed images may share a name
                for form, spelling in _spellings(os.path.normpath(path)).items():
                    if spelling:
                        self._places[form].setdefault(spelling, {}).setdefault(name, (source, index))

    def matches(self, identifier: str) -> dict[str, Place]:
        """By full name."""
        path = os.path.normpath(identifier.replace("\\", "/"))
        for form, places in self._places.items():
            if found := places.get(_number(path) if form == "number" else path):
                return found
        # test/1.jpg, where the folder test was given.
        namesakes = self._places["name"].get(os.path.basename(path), {})
        return {name: place for name, place in namesakes.items() if f"/{name}".endswith(f"/{path}")}


def _id_column(sample: Sample, images: _Images) -> int:
    """The one whose cells name the most images. A column of 0 may name 0.jpg, but only that one."""
    named = [
        {name for cell in set(sample.column(index)[:_MOST_EXAMPLES]) if cell for name in images.matches(cell)}
        for index in range(len(sample.header))
    ]
    return max(range(len(named)), key=lambda index: len(named[index]))


def _places(sample: Sample, column: int, images: _Images, locations: Sequence[str]) -> list[Place]:
    if images.matches(sample.header[column]):
        raise UsageError(f"--like {sample.path} starts with an image's id. Give it a header row.")
    found = {identifier: images.matches(identifier) for identifier in sample.column(column)}
    if lost := [identifier or "(an empty one)" for identifier, matches in found.items() if not matches]:
        raise UsageError(
            f"{len(lost):,} of the {len(found):,} ids of {sample.path} name no image in {' or '.join(locations)}: "
            f"{some(lost, 10)}. Give the folder that holds them. Nothing was written."
        )
    for identifier, matches in found.items():
        if len(matches) > 1:
            raise UsageError(
                f"The id {identifier} of {sample.path} may be any of {some(list(matches))}. Give only the folder of "
                "the images to submit."
            )
    return [next(iter(found[identifier].values())) for identifier in sample.column(column)]


def _output_of(header: str, objective: Objective) -> int | None:
    for names in (objective.names, objective.classes, objective.label_ids or ()):
        if header in names:
            return list(names).index(header)
    alike = [place for place, name in enumerate(objective.names) if header_key(name) == header_key(header)]
    return alike[0] if len(alike) == 1 else None


def _answers(
    sample: Sample, columns: list[int], objective: Objective, *, as_probability: bool
) -> Callable[[Outputs, int], list[Any]]:
    """Gives the cells of `columns` for a row of outputs."""
    headers = [sample.header[column] for column in columns]
    presenter = objective.create_presenter()
    places = [_output_of(header, objective) for header in headers]
    known = [place for place in places if place is not None]
    if len(set(known)) == len(columns):
        log.info(f"The columns {some(headers, 12)} get the model's outputs of those names.")
        if left_out := [name for place, name in enumerate(objective.names) if place not in known]:
            log.warning(f"{sample.path} has no column for these {objective.noun}: {some(left_out)}.")

        def by_name(outputs: Outputs, row: int) -> list[Any]:
            cells = list(presenter.output_cells(outputs, row).values())
            return [cells[place] for place in known]

        return by_name
    if len(columns) == 1:
        examples = [cell for cell, _ in Counter(sample.column(columns[0])).most_common(_MOST_EXAMPLES) if cell]
        if found := presenter.in_one_column(examples, as_probability=as_probability):
            meaning, answer = found
            log.info(f"The column {headers[0]} gets {meaning}.")
            return lambda outputs, row: [answer(outputs, row)]
    unknown = [header for header, place in zip(headers, places, strict=True) if place is None] or headers
    raise UsageError(
        f"The columns {some(unknown)} of {sample.path} are not among the model's {objective.noun} "
        f"({some(objective.names)}). Rename them, or give another model."
    )


def _guard(spelled: set[str]) -> Callable[[Any], Any]:
    """As `as_text`, but a grader would count '-ve as wrong. So it spares what the sample spells, and its like."""
    words = {word for cell in spelled for word in _BETWEEN_LABELS.split(cell)}
    signs = "+-/" + "".join({word[:1] for word in words} & {"=", "@"})
    unsigned = {word.lstrip(signs) for word in words}

    def guarded(cell: Any) -> Any:
        own = (word.lstrip(signs) for word in _BETWEEN_LABELS.split(str(cell)))
        return cell if all(word in unsigned or _PLAIN_WORD.fullmatch(word) for word in own) else as_text(cell)

    return guarded


class Submission:
    def __init__(
        self,
        path: str,
        sources: Sequence[Samples],
        objective: Objective,
        *,
        locations: Sequence[str],
        as_probability: bool,
    ) -> None:
        self._sample = Sample.read(Path(path))
        images = _Images(sources)
        self._id_column = _id_column(self._sample, images)
        self._places = _places(self._sample, self._id_column, images, locations)
        others = [column for column in range(len(self._sample.header)) if column != self._id_column]
        self._answers = _answers(self._sample, others, objective, as_probability=as_probability)
        self._guarded = _guard({cell for column in others for cell in self._sample.column(column)})
        self._cells: dict[Place, list[Any]] = {}
        # By source, the images that the sample names.
        self.wanted = [
            np.unique([index for own, index in self._places if own == source]).astype(np.int64)
            for source in range(len(sources))
        ]

    def add(self, source: int, outputs: Outputs) -> None:
        """`outputs` are of that source's wanted images."""
        for row, index in enumerate(self.wanted[source][outputs["indices"]].tolist()):
            self._cells[source, index] = self._answers(outputs, row)

    def require_all(self) -> None:
        ids = self._sample.column(self._id_column)
        if lost := [own for own, place in zip(ids, self._places, strict=True) if place not in self._cells]:
            raise UsageError(
                f"The images of these ids cannot be read: {some(lost, 10)}. A submission needs every row, so nothing "
                "was written. Mend the files."
            )

    def write(self, output: Path) -> None:
        """The header and the ids are the user's own, and stay exactly as they were."""
        with (
            output_file(output) as partial,
            writing_output(output),
            open(partial, "w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file, delimiter=self._sample.separator, lineterminator="\n")
            writer.writerow(self._sample.header)
            for row, place in zip(self._sample.rows, self._places, strict=True):
                cells = list(map(self._guarded, self._cells[place]))
                cells.insert(self._id_column, row[self._id_column])
                writer.writerow(cells)
        log.info(f"Wrote {len(self._places):,} rows to {output}.")

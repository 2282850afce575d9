"""Finds the label columns of a table for tags and for numbers, which may take several. `columns.py` does the rest."""

from collections.abc import Sequence

from lockstep.config.several import cells_of_row
from lockstep.data.labels import LabelKind
from lockstep.data.numbers import is_number
from lockstep.data.sources.columns import LABEL_HEADERS, NO_COLUMN, ONE_HOT, Head, listing
from lockstep.data.tags import TAG_HEADERS, are_answers, list_items
from lockstep.data.text import header_key
from lockstep.errors import UsageError

_TARGET_HEADERS = ("target", "label", "score", "value", "targets", "labels")


class _SeveralColumns(Head):
    def _detected(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
        raise NotImplementedError

    def _named(self, wanted: str) -> list[int]:
        names = [wanted] if wanted.casefold() in map(str.casefold, self.names) else cells_of_row(wanted)
        found = [self.find(name or wanted, usual=(), possible=(), flag="--label-column") for name in names]
        return list(dict.fromkeys(column for column in found if column is not None))

    def _known(self) -> list[int]:
        """The columns that are named after a model's outputs, if it has one for each."""
        if set(self.kind.known) <= set(self.names):
            return [self.names.index(name) for name in self.kind.known]
        keys = [header_key(name) for name in self.names]
        wanted = [header_key(name) for name in self.kind.known]
        return [keys.index(key) for key in wanted] if set(wanted) <= set(keys) - {""} else []

    def _telling(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
        return [column for column in possible if column not in splits and not self.numbers_rows(column)]

    def label_columns(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
        wanted = self.options.label_column
        if wanted == NO_COLUMN:
            return []
        if wanted and (wanted != ONE_HOT or self.kind.holds != "tags"):
            return self._named(wanted)
        return self._detected(possible, splits)


class _TagHead(_SeveralColumns):
    def _answer_columns(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
        # Beside aeroplane and bicycle, a column called train is a label. One called is_train never is.
        others = [column for column in splits if self.key(column) != "train"]
        found = [column for column in self._telling(possible, others) if are_answers(self.cells[column])]
        if any("" in self.cells[column] for column in found):  # a rare label's column may then be empty at the top
            found += [column for column, name in enumerate(self.names) if name and not any(self.cells[column])]
        return sorted(set(found))

    def _detected(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
        answers = self._answer_columns(possible, splits)
        others = [column for column in self._telling(possible, splits) if column not in answers]
        if self.options.label_column == ONE_HOT:
            if not answers:
                raise UsageError(f"--label-column {ONE_HOT} takes the columns of 0 and 1, and {self.source} has none.")
            return answers
        headed = [column for column in range(len(self.names)) if self.key(column) in TAG_HEADERS]
        if len(answers) > 2:  # one of them may happen to be called target
            headed = [column for column in headed if column not in answers or not any(self.cells[column])]
        if likely := headed or list(self.declared):
            found = self.find(None, TAG_HEADERS, likely, "--label-column")
        elif known := self._known():
            return known
        elif len(answers) > 1 and others:
            raise UsageError(
                f"The labels of {self.source} may be its columns of 0 and 1 ({listing(self.names, answers)}) or "
                f"another ({listing(self.names, others)}). Give --label-column {ONE_HOT} for all of the first, or name "
                "the columns."
            )
        elif len(answers) > 1:
            return answers
        else:
            found = self.find(None, (), [*answers, *others], "--label-column")
        return [] if found is None else [found]


class _NumberHead(_SeveralColumns):
    def _holds_numbers(self, column: int) -> bool:
        """A stray word is refused later with its line."""
        items = [item for cell in self.cells[column] for item in list_items(cell) or [cell] if item]
        return 2 * sum(map(is_number, items)) > len(items)

    def _detected(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
        if known := self._known():
            return known
        telling = self._telling(possible, splits)
        numeric = [column for column in telling if self._holds_numbers(column)]
        named = [column for column in numeric if self.key(column) in _TARGET_HEADERS]
        if len(named) != 1 and len(numeric) > 1:
            raise UsageError(
                f"{self.source} has several columns of numbers ({listing(self.names, numeric)}). Name the one or more "
                "to predict with --label-column."
            )
        found = self.find(None, LABEL_HEADERS, named or numeric or telling, "--label-column")
        return [] if found is None else [found]


def head_type(kind: LabelKind) -> type[Head]:
    return {"class": Head, "tags": _TagHead, "numbers": _NumberHead}[kind.holds]

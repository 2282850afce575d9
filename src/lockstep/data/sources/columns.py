"""Finds the image, label, id and split columns of any table, from its headers and first rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lockstep.config.parsing import split_row
from lockstep.config.settings import SourceSettings
from lockstep.data.ids import NO_GROUPS, judge_column
from lockstep.data.labels import (
    CELL_JOINT,
    CLASS_LABELS,
    UNKNOWN_CELL,
    LabelKind,
    LabelSource,
    header_key,
    list_items,
    translate,
    truth,
    whole_number,
)
from lockstep.data.numbers import is_number
from lockstep.data.samples import Coded, Reading, Store, doubt
from lockstep.data.sources.split_names import IGNORED, PLAIN_HEADERS, looks_for_splits, may_be_splits
from lockstep.data.tags import TAG_HEADERS, are_answers
from lockstep.support.errors import UsageError, some, suggestion

IMAGE_HEADERS = ("image", "img", "path", "imagepath", "imgpath", "filepath", "filename", "file", "imagename", "imageid")
# The first two win over the rest, as in CIFAR-100's fine_label beside coarse_label.
LABEL_HEADERS: tuple[str, ...] = (
    "label",
    "finelabel",
    "labels",
    "class",
    "classname",
    "classid",
    "category",
    "target",
    "y",
    "choices",
    "choice",
)
NO_COLUMN = ""  # in place of a column's name, says that none is needed
NO_CELLS = "[]"  # stands for the top of a column that cannot be read as text
ONE_HOT = "one-hot"  # as --label-column
ONE_HOT_FILE = "_classes.csv"  # as Roboflow names it
_ROW_NUMBER_HEADERS = ("", "id", "index", "idx", "unnamed0")
_CLASS_HEADER_ENDS = ("id", "idx", "index", "label", "class", "code")
_MOST_LISTED = 12

_TARGET_HEADERS = ("target", "label", "score", "value", "targets", "labels")


def says_confidence(header: str) -> bool:
    """Of a column that may say, in a table with a row for each image and label, whether the image has the label."""
    return header_key(header) in ("confidence", "conf", "probability", "prob", "present", "presence", "ispresent")


def listing(names: Sequence[str], columns: Sequence[int]) -> str:
    return some([names[column] or f"number {column + 1}" for column in columns], _MOST_LISTED)


def find_column(
    names: Sequence[str], wanted: str | None, usual: Sequence[str], possible: Sequence[int], flag: str, source: object
) -> int | None:
    """The column that the user named, or else the only one of `possible` with a `usual` header, or the only one."""
    keys = [header_key(name) for name in names]
    if wanted == NO_COLUMN:
        return None
    if wanted is not None:
        if wanted in names:  # the exact spelling wins, since two headers may have one key
            return names.index(wanted)
        if header_key(wanted) in keys:
            return keys.index(header_key(wanted))
        if (position := whole_number(wanted)) and 1 <= position <= len(names):
            return position - 1
        known = listing(names, range(len(names)))
        raise UsageError(f"{flag} {wanted} is not in {source}.{suggestion(wanted, names)} It has: {known}.")
    preferred = usual[:2]
    for headers in (preferred, usual):
        named = [column for column in possible if keys[column] in headers]
        if len(named) == 1:
            return named[0]
    if len(possible) > 1:
        raise UsageError(
            f"{source} has several columns that could serve ({listing(names, possible)}). Name one with {flag}, by "
            "its header or its position from 1."
        )
    return possible[0] if possible else None


def _as_tags(columns: Sequence[Sequence[str]]) -> str:
    """The flags that read columns of answers, with those that their -1s and blanks would be stopped for."""
    answers = [{whole_number(cell) if cell else "" for cell in cells} for cells in columns]
    unsure = ["unknown=-1"] if any({-1, 0} <= own for own in answers) else []
    ticks = ["absent=blank"] if {"", 1} in answers and any(0 in own for own in answers) else []
    values = ["--label-values", *unsure, *ticks] if unsure or ticks else []
    return " ".join(["--task multilabel --label-column", ONE_HOT, *values])


@dataclass(frozen=True, kw_only=True)
class Roles:
    names: Sequence[str]  # of all columns; empty for one with no header
    image: int
    labels: Sequence[int]
    is_one_hot: bool  # several label columns give one class
    group: int | None
    fold: int | None
    ids: Sequence[int]  # those that may turn out to hold groups
    confidences: Sequence[int]  # those that may turn out to say whether a row's label is present
    others: Sequence[int]  # those that are kept for a command to show, the last two kinds among them
    splits: Sequence[int]  # those that may turn out to hold splits
    is_vouched: bool  # the user, a header or a type says that the labels are classes

    def title(self, column: int) -> str:
        """As a flag would name it."""
        return self.names[column] or str(column + 1)

    @property
    def label_header(self) -> str:
        return self.names[self.labels[0]] if len(self.labels) == 1 else ""

    @property
    def reading(self) -> Reading:
        hint = ""
        if self.splits and not self.labels:
            title = self.title(self.splits[0])
            hint = f"The column {title} looks like a split. If it does hold the classes, give --label-column {title}."
        elif self.is_one_hot:
            hint = "If an image may have any number of these labels, give --task multilabel."
        label_header = "" if self.is_vouched else self.label_header
        return Reading(facts=tuple(self._facts), hint=hint, label_header=label_header, columns=tuple(self.names))

    @property
    def kept(self) -> list[int]:
        """The columns that are read beside the images and the labels."""
        columns = (*self.splits, self.group, self.fold, *self.others)
        return list(dict.fromkeys(column for column in columns if column is not None))

    def label_source(self, options: SourceSettings, separator: str = "") -> LabelSource:
        headers = tuple(self.names[column] for column in self.labels)
        return LabelSource(options=options, headers=headers, separator=separator)

    @property
    def _facts(self) -> list[str]:
        facts = [f"images in the column {self.title(self.image)}"]
        if len(self.labels) > 1:
            what = "one-hot labels" if self.is_one_hot else "labels"
            facts.append(f"{what} in the columns {listing(self.names, self.labels)}")
        elif self.labels:
            facts.append(f"labels in the column {self.title(self.labels[0])}")
        for what, column in (("groups", self.group), ("folds", self.fold)):
            if column is not None:
                facts.append(f"{what} in the column {self.title(column)}")
        used = {self.image, *self.labels, *self.splits, *self.ids, *self.confidences, self.group, self.fold}
        if self.labels and (others := [index for index, name in enumerate(self.names) if name and index not in used]):
            facts.append(f"no use for {listing(self.names, others)}")
        return facts

    def spelling(self, cells: Sequence[str], where: str) -> str:
        """Of a row's several label cells. Two ones of a one-hot row give a|b, which is then doubted as any label is."""
        if not self.is_one_hot:
            return CELL_JOINT.join(cell.replace(CELL_JOINT, " ") for cell in cells)
        answers = [truth(cell or "0") for cell in cells]
        if None in answers:
            place = answers.index(None)
            raise UsageError(
                f"{where}: the one-hot column {self.title(self.labels[place])} holds {cells[place][:40]!r}. "
                "Write 0 or 1."
            )
        return "|".join(self.names[column] for column, is_hot in zip(self.labels, answers, strict=True) if is_hot)

    def join_labels(self, columns: Sequence[Coded], store: Store) -> Coded | None:
        """Of a table in memory, given its label columns."""
        if len(columns) <= 1:
            return columns[0] if columns else None
        rows = zip(*([column.spellings[code] for code in column.codes] for column in columns), strict=True)
        return Coded.of(self.spelling(cells, store.name(row)) for row, cells in enumerate(rows))


@dataclass(frozen=True, kw_only=True)
class TableHead:
    """The top of a table. It finds the column of one class an image, and its subclasses those of other labels."""

    source: str
    names: Sequence[str]
    cells: Sequence[Sequence[str]]  # by column, as text
    options: SourceSettings
    kind: LabelKind = CLASS_LABELS
    declared: Collection[int] = ()  # the columns whose type says that they hold classes

    def key(self, column: int) -> str:
        return header_key(self.names[column])

    def _read_cells(self, column: int) -> list[str]:
        return [translate(cell, self.options) for cell in self.cells[column]]

    def _says_label(self, column: int) -> bool:
        return column in self.declared or self.key(column) in LABEL_HEADERS

    def _is_binary(self, column: int) -> bool:
        """A stray word, such as n/a, is refused later with its line."""
        strays = [cell for cell in self.cells[column] if truth(cell or "0") is None]
        return 4 * len(strays) < len(self.cells[column]) and not any(cell[-1].isdigit() for cell in strays)

    def numbers_rows(self, column: int) -> bool:
        has_headers = any(self.names)
        is_distinct = len(set(self.cells[column])) == len(self.cells[column])
        return has_headers and self.key(column) in _ROW_NUMBER_HEADERS and is_distinct

    def find(self, wanted: str | None, usual: Sequence[str], possible: Sequence[int], flag: str) -> int | None:
        return find_column(self.names, wanted, usual=usual, possible=possible, flag=flag, source=self.source)

    def _split_columns(self, possible: Sequence[int]) -> list[int]:
        wanted = self.options.split_column
        if wanted and wanted.lower() != IGNORED:
            found = self.find(wanted, usual=(), possible=(), flag="--split-column")
            return [] if found is None else [found]
        if not wanted and not looks_for_splits(self.options):
            return [column for column in possible if self.key(column) in PLAIN_HEADERS][:1]
        may_be = [column for column in possible if may_be_splits(self.names[column], self.cells[column])]
        return [column for column in may_be if self.key(column) not in LABEL_HEADERS]

    def _one_hot(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
        """Empty if these columns are not one-hot."""
        binary = [column for column in possible if self._is_binary(column) and not self.numbers_rows(column)]
        # Beside aeroplane and bicycle, a column called train is a class. One called is_train never is.
        classes = [column for column in binary if column not in splits or self.key(column) == "train"]
        if self.options.label_column == ONE_HOT:
            if len(classes) < 2 or not all(self.names[column] for column in classes):
                raise UsageError(f"{self.source} needs columns of 0 and 1, with class names as headers, to be one-hot.")
            return classes
        if all(len(self.cells[column]) < 2 for column in classes) and not self.source.endswith(ONE_HOT_FILE):
            return []  # one row shows no pattern
        if "train" in map(self.key, classes) and not self._is_exact(classes):
            classes = [column for column in classes if column not in splits]
        labelled = [column for column in possible if self._says_label(column)]
        # Beside the letters a to z, y is a class too.
        are_classes = len(classes) > 2 and all(column in classes and self.key(column) != "label" for column in labelled)
        if len(classes) < 2 or (labelled and not (are_classes and self._is_exact(classes))):
            return []
        if not all(self.names[column] for column in classes):
            raise UsageError(
                f"{self.source} has several columns of 0 and 1, and no header. If they are one-hot, add a header row "
                "that names their classes. To learn one of them alone, give its position as --label-column."
            )
        taken = {*classes, *splits}
        others = [column for column in possible if column not in taken and not self.numbers_rows(column)]
        if others and self._is_exact(classes):
            raise UsageError(
                f"The labels of {self.source} may be one-hot ({listing(self.names, classes)}) or in another column "
                f"({listing(self.names, others)}). Give --label-column {ONE_HOT}, or the other column's name."
            )
        return [] if others else classes

    def _is_exact(self, columns: Sequence[int]) -> bool:
        rows = zip(*(self.cells[column] for column in columns), strict=True)
        return all(sum(truth(cell) is True for cell in row) == 1 for row in rows)

    def _holds_names(self, column: int) -> bool:
        cells = self.cells[column]
        return len(set(cells)) > 1 and not any(cell[-1:].isdigit() for cell in cells)

    def _doubt_y(self, label: int, possible: Sequence[int]) -> None:
        """y is a label beside x the image, and a coordinate beside x the number."""
        rivals = [
            column for column in possible if column != label and (self.key(column) == "x" or self._holds_names(column))
        ]
        if self.key(label) == "y" and rivals:
            doubt(
                f"{self.source} has several columns that could hold the labels "
                f"({listing(self.names, sorted([label, *rivals]))}). Name one with --label-column.",
            )

    def _suggest_tags(self, possible: Sequence[int]) -> str:
        answers = [column for column in possible if self.names[column] and are_answers(self.cells[column])]
        if len(answers) < 3 or self.options.label_column:
            return ""
        return f" For all its columns of 0 and 1, give {_as_tags([self.cells[column] for column in answers])}."

    def _label_column(self, possible: Sequence[int], splits: Sequence[int]) -> int | None:
        others = [column for column in possible if column not in splits]
        likely = [column for column in others if self._says_label(column)]
        telling = [column for column in others if not self.numbers_rows(column)]
        try:
            label = self.find(self.options.label_column, LABEL_HEADERS, likely or telling or others, "--label-column")
        except UsageError as error:
            raise UsageError(f"{error}{self._suggest_tags(telling)}") from None
        if label is not None and self.options.label_column is None:
            self._doubt_y(label, telling)
        return label

    def _refuse_several(self, wanted: str) -> None:
        keys = set(map(header_key, self.names))
        parts = split_row(wanted)
        if len(parts) > 1 and header_key(wanted) not in keys and keys.issuperset(map(header_key, parts)):
            raise UsageError(
                f"--label-column names several columns of {self.source}, and a class comes from one. For columns of 0 "
                f"and 1, give --task multilabel, or --label-column {ONE_HOT}. For numbers, give --task regression."
            )

    def label_columns(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
        wanted = self.options.label_column
        if wanted:
            self._refuse_several(wanted)
        may_be_one_hot = wanted in (ONE_HOT, None)
        if may_be_one_hot and (labels := self._one_hot(possible, splits)):
            return labels
        label = self._label_column(possible, splits)
        return [] if label is None else [label]

    def _if_there(self, wanted: str | None) -> int | None:
        """Only the training images must have groups and folds."""
        try:
            return self.find(wanted, usual=(), possible=(), flag="")
        except UsageError:
            return None

    def roles(self, image: int, possible: Sequence[int]) -> Roles:
        """`possible` are the other columns that hold anything."""
        wanted = self.options.label_column
        group = self._if_there(self.options.group_column if self.options.group_column != NO_GROUPS else None)
        fold = self._if_there(self.options.fold_column)
        possible = [column for column in possible if column not in (group, fold)]
        splits = self._split_columns(possible)
        labels = self.label_columns(possible, splits)
        if image in labels:
            raise UsageError(f"--label-column {wanted} is the column of images in {self.source}. Give another.")
        is_vouched = len(labels) != 1 or wanted is not None or labels[0] in self.declared
        is_vouched = is_vouched or self.key(labels[0]).endswith((*_CLASS_HEADER_ENDS, "labels", "category"))
        is_ignored = (self.options.split_column or "").lower() == IGNORED
        # A column of lists or of more images has no cells.
        others = [column for column, cells in enumerate(self.cells) if column != image and list(cells) != [NO_CELLS]]
        ids = [column for column in others if judge_column(self.names[column], self.cells[column]) is not None]
        ids = [column for column in ids if column not in (*labels, *splits, fold) and not self.options.group_column]
        unused = [column for column in others if column not in labels]
        confidences = [column for column in unused if self.kind.holds == "tags" and says_confidence(self.names[column])]
        return Roles(
            ids=ids,
            confidences=confidences,
            others=unused if self.options.keeps_every_column else [*ids, *confidences],
            names=self.names,
            image=image,
            labels=labels,
            is_one_hot=len(labels) > 1 and self.kind.holds == "class",
            group=group,
            fold=fold,
            splits=[] if is_ignored else [column for column in splits if column not in labels],
            is_vouched=is_vouched,
        )


class _SeveralColumns(TableHead):
    def _detect(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
        raise NotImplementedError

    def _named(self, wanted: str) -> list[int]:
        names = [wanted] if wanted.casefold() in map(str.casefold, self.names) else split_row(wanted)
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
        return self._detect(possible, splits)


class _TagHead(_SeveralColumns):
    def _answer_columns(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
        # Beside aeroplane and bicycle, a column called train is a label. One called is_train never is.
        others = [column for column in splits if self.key(column) != "train"]
        found = [column for column in self._telling(possible, others) if are_answers(self._read_cells(column))]
        if any("" in self.cells[column] for column in found):  # a rare label's column may then be empty at the top
            found += [column for column, name in enumerate(self.names) if name and not any(self.cells[column])]
        return sorted(set(found))

    def _detect(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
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
                f"another ({listing(self.names, others)}). Name the columns with --label-column. For all of the first, "
                f"give {_as_tags([self.cells[column] for column in answers])}."
            )
        elif len(answers) > 1:
            return answers
        else:
            found = self.find(None, (), [*answers, *others], "--label-column")
        return [] if found is None else [found]


class _NumberHead(_SeveralColumns):
    def _holds_numbers(self, column: int) -> bool:
        """A stray word is refused later with its line."""
        items = [item for cell in self._read_cells(column) for item in list_items(cell) or [cell]]
        items = [item for item in items if item not in ("", UNKNOWN_CELL)]
        return 2 * sum(map(is_number, items)) > len(items)

    def _detect(self, possible: Sequence[int], splits: Sequence[int]) -> list[int]:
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


def head_type(kind: LabelKind) -> type[TableHead]:
    return {"class": TableHead, "tags": _TagHead, "numbers": _NumberHead}[kind.holds]

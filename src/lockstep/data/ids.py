"""Recognises the columns and folders that name a patient, a video or the like, and spells each such id in one way."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.config.settings import SourceSettings
from lockstep.data import identity
from lockstep.data.coded import Coded
from lockstep.data.samples import Samples
from lockstep.data.text import header_key, is_missing, whole_number, words
from lockstep.errors import UsageError

NO_GROUPS = "none"  # as --group-column
FEWEST_OF_A_GUESS = 10  # values. Fewer under an unknown header are kinds, such as sites or cameras

# Their images show one thing, however few of them a set has.
_SUBJECTS = "patient|pat|pt|lesion|subject|subj|participant|person|individual|case|study|exam|series|scan|slide|wsi"
_SUBJECTS += "|specimen|biopsy|donor|video|vid|clip|movie|recording|sequence|seq|burst|session|visit|encounter|mrn|pid"
# These are as often a kind of thing as one thing.
_THINGS = "animal|plant|tree|leaf|eye|user|author|driver|speaker|signer|writer|actor|identity|group|cluster|scene|event"
_THINGS += "|track|trial|experiment|run|sample|object|item|product|part|wafer|lot|batch|plate|well|field|plot|location"
_THINGS += "|site|source|parent|original|document|volume"
_ID_WORDS = "id|ids|uid|uuid|guid|key|no|nr|num|number|code|name|idx|index|hash|identifier|serial|accession"
_ID_VALUE = re.compile(r"[^\W\d]{1,12}[-_ .]?[0-9][0-9_-]*|[0-9a-f-]{8,}", re.IGNORECASE)
_AMOUNTS = {"age", "count", "size", "score", "date", "time", "year", "type", "sex", "gender", "class", "label", "grade"}


def _names_one_of(nouns: str, header: str) -> bool:
    return re.fullmatch(f"({_ID_WORDS})?({nouns})s?(instance)?({_ID_WORDS})*", header_key(header)) is not None


def names_a_subject(header: str) -> bool:
    """True of patient, PatientID and anon_patient_id, and not of patient_age."""
    last_two = words(header)[-2:]
    has_prefix = len(last_two) == 2 and re.fullmatch(_ID_WORDS, last_two[1]) is not None
    return _names_one_of(_SUBJECTS, header) or (has_prefix and _names_one_of(_SUBJECTS, "".join(last_two)))


def may_hold_ids(header: str, cells: Sequence[str]) -> bool:
    """From a column's first rows."""
    if names_a_subject(header) or _names_one_of(_THINGS, header):
        return True
    if not _AMOUNTS.isdisjoint(words(header)):
        return False
    filled = [cell for cell in cells if not is_missing(cell)]
    says_id = re.search(f"(^| )({_ID_WORDS.replace('|name', '')})$", " ".join(words(header))) is not None
    return says_id or (bool(filled) and all(map(_ID_VALUE.fullmatch, filled)))


def plain_spelling(cell: str) -> str:
    """The same for p3, P-03 and 'p 3', and for 7 and 7.0. Empty for a missing value."""
    if is_missing(cell):
        return ""
    number = whole_number(cell)
    text = unicodedata.normalize("NFKC", cell if number is None else str(number)).casefold()
    return " ".join(part.lstrip("0") or "0" for part in re.findall(r"[^\W\d_]+|\d+", text))


@dataclass(frozen=True)
class Ids:
    """A column or a level of folders, for each sample of some sets, end to end."""

    title: str
    cells: Coded  # as written
    is_guess: bool = False  # nothing but its values says that it holds ids

    @property
    def plain(self) -> Coded:
        plain = Coded.of(map(plain_spelling, self.cells.spellings))
        return Coded(plain.spellings, plain.codes[self.cells.codes])

    @property
    def hashes(self) -> np.ndarray:
        """Zero where a sample has none."""
        plain = self.plain
        return (identity.text_hashes(plain.spellings) * np.array(list(map(bool, plain.spellings))))[plain.codes]

    @property
    def twin_spellings(self) -> list[str]:
        """As 'p3 = P3'."""
        spellings: dict[str, list[str]] = {}
        for cell in self.cells.spellings:
            spellings.setdefault(plain_spelling(cell), []).append(cell)
        return [" = ".join(own[:3]) for plain, own in spellings.items() if plain and len(own) > 1]


def _end_to_end(parts: Sequence[Samples], columns: Sequence[Coded | None]) -> Coded:
    """Of columns that go by their stores' rows."""
    spellings = [""]
    codes = []
    for samples, column in zip(parts, columns, strict=True):
        codes.append(
            np.zeros(len(samples), np.int64) if column is None else len(spellings) + column.codes[samples.rows]
        )
        spellings += column.spellings if column else []
    used, places = np.unique(np.concatenate(codes), return_inverse=True)
    distinct = Coded.of(spellings[code] for code in used)
    return Coded(distinct.spellings, distinct.codes[places])


def _named_column(parts: Sequence[Samples], title: str) -> Ids:
    for samples in parts:
        blank = [code for code, cell in enumerate(samples.groups.spellings) if not cell] if samples.groups else []
        if samples.groups and len(rows := samples.rows[np.isin(samples.groups.codes[samples.rows], blank)]):
            raise UsageError(f"{samples.store.where(int(rows[0]))} has no group. Fill it in, or remove the row.")
    return Ids(title, _end_to_end(parts, [samples.groups for samples in parts]))


def _are_words(cells: Coded) -> bool:
    """A few, such as day and night, may as well be kinds, which both sides of a given split rightly have."""
    return not any(character.isdigit() for cell in cells.spellings for character in cell)


def _found_columns(parts: Sequence[Samples]) -> list[Ids]:
    def stem(header: str) -> str:
        return re.sub(f"(?<=.)({_ID_WORDS})+$", "", header_key(header))

    found = []
    for header, column in parts[0].columns.items():
        if may_hold_ids(header, column.spellings[:FEWEST_OF_A_GUESS]):
            others = [{stem(name): cells for name, cells in part.columns.items()}.get(stem(header)) for part in parts]
            cells = _end_to_end(parts, [column, *others[1:]])
            is_sure = names_a_subject(header) and not (_are_words(cells) and len(parts) > 1)
            found.append(Ids(header, cells, is_guess=not is_sure))
    return found


def _follows_the_class(codes: np.ndarray, samples: Samples) -> bool:
    """Whether each class has one value."""
    if samples.kind.holds != "class":
        return False
    classes = samples.kind.strata(samples.labels).astype(np.int64)
    return len(np.unique(classes * (codes.max(initial=0) + 1) + codes)) == len(np.unique(classes))


def _telling_folders(samples: Samples) -> tuple[Coded, bool] | None:
    """The first level that is neither the root nor the class, and whether class folders are known to be there."""
    paths = samples.store.paths(samples.rows)
    if paths is None or not len(samples):
        return None
    folders = Coded.of(path.rpartition("/")[0] for path in paths)
    levels = [folder.split("/") for folder in identity.plain_paths(folders.spellings, samples.store.root)]
    has_classes = samples.reading.has_class_folders
    first = int(has_classes and samples.kind.holds != "class")  # class folders that are read as tags or as numbers
    for depth in range(first, max(map(len, levels))):
        names = Coded.of(own[depth] if depth < len(own) else "" for own in levels)
        codes = names.codes[folders.codes]
        if len(names.spellings) > 1 and not _follows_the_class(codes, samples):
            return Coded(names.spellings, codes), has_classes
        has_classes |= len(names.spellings) > 1
    return None


def _folders(parts: Sequence[Samples], options: SourceSettings) -> list[Ids]:
    levels = [_telling_folders(samples) for samples in parts]
    if levels[0] is None:
        return []
    first, is_by_class = levels[0]
    if _are_words(first) and options.class_depth:  # the user has said that these subfolders are to be merged
        return []
    by_sample = [dataclasses.replace(samples, rows=np.arange(len(samples))) for samples in parts]
    cells = _end_to_end(by_sample, [level and level[0] for level in levels])
    return [Ids("folder", cells, is_guess=not is_by_class or (_are_words(first) and len(parts) > 1))]


def _looks_like_ids(ids: Ids, first: Samples) -> bool:
    """They repeat within a set, which row numbers do only across sets. And they are not the label, renamed."""
    hashes = ids.hashes[: len(first)]
    _, codes, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    repeats = len(identity.repeated(hashes))
    return len(counts) >= FEWEST_OF_A_GUESS and 20 * repeats >= len(first) and not _follows_the_class(codes, first)


def find_ids(parts: Sequence[Samples], options: SourceSettings) -> list[Ids]:
    """The surest come first."""
    if options.group_column == NO_GROUPS:
        return []
    if options.group_column:
        return [_named_column(parts, options.group_column)]
    found = sorted([*_found_columns(parts), *_folders(parts, options)], key=lambda ids: ids.is_guess)
    # A column with one value, such as the only subject of a study, tells no image from another.
    found = [ids for ids in found if len(set(ids.plain.spellings) - {""}) > 1]
    return [ids for ids in found if not ids.is_guess or _looks_like_ids(ids, parts[0])]

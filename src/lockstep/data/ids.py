"""Recognises the columns and folders that name a patient, a video or the like, and spells each such id in one way."""

import dataclasses
import enum
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.config.settings import SourceSettings
from lockstep.data import identity
from lockstep.data.labels import header_key, is_missing, whole_number, words
from lockstep.data.near_duplicates import components
from lockstep.data.samples import Coded, Samples, doubt
from lockstep.support.errors import UsageError

NO_GROUPS = "none"  # as --group-column
MANY = 10  # values. Fewer under an unknown header are kinds, such as sites or cameras
SEVERAL = 5  # likewise, where a header or a place suggests an id
_MOST_OF_ONE_GUESS = 0.25  # of the images

# Their images show one thing, however few of them a set has.
_SUBJECTS = "patient|patienten|paciente|pat|pt|subject|subj|usubj|participant|volunteer|person|individual|case|donor"
_SUBJECTS += "|specimen|slide|wsi|video|vid|movie|recording|mrn|pid"
# So do these, but a table may number them within each subject, or name their kinds, as in visit 1 and sequence FLAIR.
_PARTS = "lesion|nodule|tumor|tumour|study|exam|series|scan|biopsy|clip|sequence|seq|burst|session|visit|encounter"
# These are as often a kind of thing as one thing.
_THINGS = "animal|mouse|rat|cow|pig|dog|fish|embryo|child|infant|family|customer|plant|tree|leaf|eye|user|author"
_THINGS += "|driver|speaker|signer|writer|actor|identity|group|cluster|scene|event|track|trial|experiment|run|sample"
_THINGS += "|object|item|product|part|wafer|lot|batch|plate|well|field|plot|location|site|source|parent|orig|original"
_THINGS += "|document|volume"
_ID_WORDS = "id|ids|uid|uuid|guid|key|no|nr|nbr|num|number|code|barcode|ref|idx|index|hash|identifier|serial|accession"
_NAME_WORDS = f"{_ID_WORDS}|name|pseudonym|file|path|image|img"
_ID_VALUE = re.compile(r"[^\W\d]{1,12}[-_ .]?[0-9][0-9_-]*|(?!\d{4}-\d\d-\d\d$)[0-9a-f-]{8,}", re.IGNORECASE)
_AMOUNTS = {"age", "count", "size", "score", "date", "time", "year", "type", "sex", "gender", "class", "label", "grade"}
_COUNTERS = {"frame", "slice", "tile", "patch", "page", "row", "col", "column", "view", "channel", "shot", "step"}
_KINDS = {"site", "camera", "device", "scanner", "hospital", "center", "centre", "source", "category", "batch", "fold"}


class Sureness(enum.IntEnum):
    """That a column or a level of folders holds ids."""

    SUBJECT = 0
    PART = 1  # unless it cuts across the subjects
    NAMED = 2  # a guess, from a header such as cow_id
    GUESS = 3


def _names_one_of(nouns: str, header: str) -> bool:
    return re.fullmatch(f"({_ID_WORDS})?({nouns})s?(instance)?({_NAME_WORDS})*", header_key(header)) is not None


def _share_a_form(cells: Sequence[str]) -> bool:
    """As VP017 and VP020 do, or rec_3.mp4 and rec_12.mp4."""
    forms = {re.sub("[0-9]+", "0", cell) for cell in cells}
    is_one_form = len(forms) == 1 and re.fullmatch(r"[^\W\d]\S*0\S*", min(forms)) is not None
    return is_one_form or (bool(cells) and all(map(_ID_VALUE.fullmatch, cells)))


def judge_column(header: str, cells: Sequence[str]) -> Sureness | None:
    """From its first rows. None if it holds no ids, as patient_age and frame_idx do not."""
    own = words(header)
    endings = ["".join(own[start:]) for start in range(1, len(own))]
    # With an id word, a prefix changes nothing: anon_patient_id. Without one it may: has_lesion.
    spellings = [header, *(endings if own and re.fullmatch(_NAME_WORDS, own[-1]) else ())]
    for sureness, nouns in ((Sureness.SUBJECT, _SUBJECTS), (Sureness.PART, _PARTS)):
        if any(_names_one_of(nouns, spelling) for spelling in spellings):
            return sureness
    if not _AMOUNTS.isdisjoint(own):
        return None
    if own and own[-1] in ("id", "uid", "uuid") and _KINDS.isdisjoint(own) and _COUNTERS.isdisjoint(own):
        return Sureness.NAMED
    says_id = bool(own) and re.fullmatch(f"{_ID_WORDS}|[a-z]{{1,4}}id", own[-1]) is not None
    ends_in_a_subject = any(_names_one_of(_SUBJECTS, ending) for ending in endings)
    if (says_id and _COUNTERS.isdisjoint(own)) or ends_in_a_subject or _names_one_of(_THINGS, header):
        return Sureness.GUESS
    return Sureness.GUESS if _share_a_form([cell for cell in cells if not is_missing(cell)]) else None


def plain_spelling(cell: str) -> str:
    """The same for p3, P-03 and 'p 3', for 7 and 7.0, and for José and jose. Empty for a missing value."""
    number = whole_number(cell)
    if is_missing(cell) or number == -1:
        return ""
    text = unicodedata.normalize("NFKD", cell if number is None else str(number)).casefold()
    text = re.sub(r"[\u0300-\u036f]|(?<=\D)[-_ .']+(?=\D)", "", text)
    return " ".join(part.lstrip("0") or "0" for part in re.findall(r"[^\W\d_]+|\d+", text))


@dataclass(frozen=True)
class Ids:
    """A column or a level of folders, for each sample of some sets, end to end."""

    title: str
    cells: Coded  # as written
    sureness: Sureness = Sureness.SUBJECT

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


def _read_named_column(parts: Sequence[Samples], title: str) -> Ids:
    for samples in parts:
        blank = [code for code, cell in enumerate(samples.groups.spellings) if not cell] if samples.groups else []
        if samples.groups and len(rows := samples.rows[np.isin(samples.groups.codes[samples.rows], blank)]):
            raise UsageError(f"{samples.store.where(int(rows[0]))} has no group. Fill it in, or remove the row.")
    return Ids(title, _end_to_end(parts, [samples.groups for samples in parts]))


def _are_words(cells: Coded) -> bool:
    return not any(character.isdigit() for cell in cells.spellings for character in cell)


def _downgrade(sureness: Sureness, cells: Coded, *, is_given_split: bool) -> Sureness:
    """A few values, such as day and night, may as well be kinds, which both sides of a given split rightly have."""
    filled = [cell for cell in cells.spellings if not is_missing(cell)]
    has_a_word = not all(re.search(r"\d", cell) for cell in filled)
    if sureness == Sureness.SUBJECT and is_given_split and _are_words(cells):
        return Sureness.GUESS
    if sureness == Sureness.PART and (has_a_word or (is_given_split and len(filled) < SEVERAL)):
        return Sureness.GUESS
    return sureness


def _find_id_columns(parts: Sequence[Samples]) -> list[Ids]:
    def stem(header: str) -> str:
        return re.sub(f"(?<=.)({_NAME_WORDS})+$", "", header_key(header))

    found = []
    for header, column in parts[0].columns.items():
        if (sureness := judge_column(header, column.spellings[:MANY])) is not None:
            others = [{stem(name): cells for name, cells in part.columns.items()}.get(stem(header)) for part in parts]
            cells = _end_to_end(parts, [column, *others[1:]])
            found.append(Ids(header, cells, _downgrade(sureness, cells, is_given_split=len(parts) > 1)))
    return found


def _follows_the_class(codes: np.ndarray, samples: Samples) -> bool:
    """Whether each class has one value. An image that was relabelled still lies in its old class's folder."""
    if samples.kind.holds != "class":
        return False
    is_as_read = ~np.isin(samples.rows, samples.reading.relabelled)
    classes = samples.kind.strata(samples.labels).astype(np.int64)[is_as_read]
    return len(np.unique(classes * (codes.max(initial=0) + 1) + codes[is_as_read])) == len(np.unique(classes))


@dataclass(frozen=True)
class _Level:
    """Of folders."""

    names: Coded  # by sample
    is_by_class: bool  # the set is known to have class folders
    is_below_class: bool

    @property
    def names_subjects(self) -> bool:
        """As p17 and Patient_03 do."""
        stems = {re.sub(r"[\W\d_]", "", name).lower() for name in self.names.spellings if name}
        return len(stems) == 1 and re.fullmatch(f"p|sub|{_SUBJECTS}", min(stems)) is not None

    def outranks(self, above: "_Level") -> bool:
        """As patients do the sites or the magnifications above them."""
        count, count_above = len(self.names.spellings), len(above.names.spellings)
        cuts_across = len(np.unique(self.names.codes.astype(np.int64) * count_above + above.names.codes)) > count
        is_above_a_kind = count_above < (SEVERAL if above.is_by_class else MANY) and count > count_above
        return not above.names_subjects and (
            self.names_subjects or (is_above_a_kind and (cuts_across or not above.is_by_class))
        )


def _find_folder_level(samples: Samples) -> _Level | None:
    """The first level that is neither the root nor the class, unless a deeper one outranks it."""
    paths = samples.store.paths(samples.rows)
    if paths is None or not len(samples):
        return None
    folders = Coded.of(path.rpartition("/")[0] for path in paths)
    levels = [folder.split("/") for folder in identity.plain_paths(folders.spellings, samples.store.root)]
    has_classes = samples.reading.has_class_folders
    first = int(has_classes and samples.kind.holds != "class")  # class folders that are read as tags or as numbers
    is_below_class = bool(first)
    found = None
    for depth in range(first, max(map(len, levels))):
        names = Coded.of(own[depth] if depth < len(own) else "" for own in levels)
        codes = names.codes[folders.codes]
        if len(names.spellings) == 1:
            continue
        if _follows_the_class(codes, samples):
            is_below_class = True
            continue
        level = _Level(Coded(names.spellings, codes), has_classes or is_below_class, is_below_class)
        found = level if found is None or level.outranks(found) else found
    return found


def _find_id_folders(parts: Sequence[Samples], options: SourceSettings) -> list[Ids]:
    levels = [_find_folder_level(samples) for samples in parts]
    if (first := levels[0]) is None:
        return []
    are_words = _are_words(first.names)
    if are_words and first.is_below_class and options.class_depth:  # the user has said that these are to be merged
        return []
    by_sample = [dataclasses.replace(samples, rows=np.arange(len(samples))) for samples in parts]
    cells = _end_to_end(by_sample, [level.names if level else None for level in levels])
    if first.names_subjects:
        return [Ids("folder", cells)]
    is_given_split = len(parts) > 1
    may_be_kinds = are_words and bool(options.class_depth)
    may_be_kinds |= is_given_split and (are_words or len(cells.spellings) < SEVERAL)
    return [Ids("folder", cells, Sureness.PART if first.is_by_class and not may_be_kinds else Sureness.GUESS)]


def _looks_like_ids(ids: Ids, first: Samples) -> bool:
    """They repeat within a set, which row numbers do only across sets. And they are not the label, renamed."""
    hashes = ids.hashes[: len(first)]
    _, codes, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    repeats = len(identity.find_repeats(hashes))
    fewest = SEVERAL if ids.sureness == Sureness.NAMED else MANY
    is_spread = len(counts) >= fewest and np.bincount(codes, hashes > 0).max() <= _MOST_OF_ONE_GUESS * len(first)
    return is_spread and 20 * repeats >= len(first) and not _follows_the_class(codes, first)


def _drop_crossing(found: Sequence[Ids]) -> list[Ids]:
    """Without those that would chain the surer ones into a few groups, as a number for each visit does."""
    kept: list[Ids] = []
    pairs = np.zeros((0, 2), np.int64)
    for ids in found:
        joined = np.concatenate([pairs, identity.equal_pairs(ids.hashes)])
        before, sizes = (np.bincount(components(len(ids.hashes), each)) for each in (pairs, joined))
        is_coarse = len(sizes) < MANY or sizes.max() > _MOST_OF_ONE_GUESS * sizes.sum()
        if ids.sureness == Sureness.SUBJECT or not kept or not is_coarse or len(sizes) == len(before):
            kept.append(ids)
            pairs = joined
        elif min(kept[0].sureness, ids.sureness) >= Sureness.NAMED and len(sizes) < len(ids.plain.spellings):
            doubt(
                f"{kept[0].title} and {ids.title} both look like ids, and cut across each other. Name the one whose "
                f"images belong together with --group-column, or give --group-column {NO_GROUPS}."
            )
    return kept


def find_ids(parts: Sequence[Samples], options: SourceSettings) -> list[Ids]:
    """The surest come first."""
    if options.group_column == NO_GROUPS:
        return []
    if options.group_column:
        return [_read_named_column(parts, options.group_column)]
    found = [*_find_id_columns(parts), *_find_id_folders(parts, options)]
    # A column with one value, such as the only subject of a study, tells no image from another.
    found = [ids for ids in found if len(set(ids.plain.spellings) - {""}) > 1]
    found = [ids for ids in found if ids.sureness < Sureness.NAMED or _looks_like_ids(ids, parts[0])]

    def is_a_few_parts(ids: Ids) -> bool:
        """Three visits give way even to a guess, such as cow_id."""
        return ids.sureness == Sureness.PART and len(ids.plain.spellings) < SEVERAL

    return _drop_crossing(sorted(found, key=lambda ids: (is_a_few_parts(ids), ids.sureness, -len(ids.plain.spellings))))


def share_an_id(train: Samples, scored: Samples, options: SourceSettings) -> np.ndarray:
    """For each of `scored`."""
    found = np.zeros(len(scored), bool)
    for ids in find_ids([train, scored], options):
        trained, own = np.split(ids.hashes, [len(train)])
        found |= identity.is_among(own, trained)
    return found

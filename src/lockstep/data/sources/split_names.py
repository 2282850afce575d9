"""The words by which folders, files and cells name a split, and the division of a table's rows by them."""

import dataclasses
import functools
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from lockstep.config.settings import TRAIN_NAMES, VAL_NAMES, SourceSettings
from lockstep.data.labels import header_key, truth, words
from lockstep.data.samples import WHOLE, Coded, Samples, Splits
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some

_TRAINING = {"train", "training", "trainval", "trn"}
_HELD_OUT = {"val", "valid", "validation", "validate", "test", "testing", "dev", "eval", "evaluation", "holdout", "tst"}
_AFFIX = re.compile(r"[0-9]+|[a-z]|set|data|dataset|images?|imgs?|dir|split|folder|files|public|private")

IGNORED = "none"  # as --split-column
PLAIN_HEADERS = ("split", "subset", "set")  # in a text file, these are splits whatever they hold
_SPLIT_WORDS = {"split", "splits", "subset", "partition", "traintest", "trainval", "datasplit"}
_SPLIT_DETAILS = {"id", "idx", "index", "name", "type", "no", "number", "code", "label", "col", "column"}
_MARK = re.compile(r"(?:is|in|for)?(train|val|test|dev|eval|holdout)(?:ing|id|idation)?(?:set|data|image|img|split)?")
_FOLD = re.compile(r"(k|cv|strat|stratified|group)?folds?(id|no|number|index|idx|[0-9]+)?")
_MOST_SPLITS = 8  # more values than this, such as train_001 to train_999, are ids
_TO_IGNORE = f"To ignore it, give --split-column {IGNORED}."


def split_word(name: str) -> str | None:
    """The first word of `name` that names a split, as in seg_train or testset."""
    stems = (re.sub(r"(?<=...)(set|data|images)$", "", word) for word in words(name))
    return next((stem for stem in stems if stem in _TRAINING or stem in _HELD_OUT), None)


def other_words(name: str) -> list[str]:
    """What `name` says beside a split, a number and the likes of 'images'."""
    return [word for word in words(name) if not split_word(word) and not _AFFIX.fullmatch(word)]


def names_a_split(name: str) -> bool:
    """True of train2017 and PublicTest, and not of test_tube."""
    return split_word(name) is not None and not other_words(name)


def is_training(name: str) -> bool:
    return split_word(name) in _TRAINING


def is_held_out(name: str) -> bool:
    return split_word(name) in _HELD_OUT


def _says_split(header: str) -> bool:
    """True of split_2 and data_split, and not of split_hair."""
    if header_key(header) in PLAIN_HEADERS:
        return True
    from_it_on = list(itertools.dropwhile(lambda word: word not in _SPLIT_WORDS, words(header)))
    return bool(from_it_on) and _SPLIT_DETAILS.issuperset(other_words(" ".join(from_it_on[1:])))


def is_fold(header: str) -> bool:
    return _FOLD.fullmatch(header_key(header)) is not None


def _find_marked_split(header: str, cells: Sequence[str]) -> str | None:
    """The split that a yes in this column stands for."""
    match = _MARK.fullmatch(header_key(header))
    if match is None or any(truth(cell) is None for cell in cells if cell):
        return None
    return match[1] if match[1] in ("train", "test") else "val"


def may_be_splits(header: str, cells: Sequence[str]) -> bool:
    """From the first rows, which in a sorted table all say the same. `divided` decides."""
    if _says_split(header) or is_fold(header) or _find_marked_split(header, cells):
        return True
    is_asking = header_key(header).startswith("is") and _MARK.fullmatch(header_key(header)) is not None
    filled = [cell.lower() for cell in cells if cell]
    if len(set(filled)) > _MOST_SPLITS:
        return False
    are_abbreviations = {"tr", "te"} <= set(filled) <= {"tr", "va", "te"}
    named = list(filter(names_a_split, filled))
    has_both = any(map(is_training, named)) and any(map(is_held_out, named))
    has_few_others = has_both and 2 * len(named) > len(filled)
    return is_asking or are_abbreviations or has_few_others or 0 < len(named) == len(filled)


def _lowercase(column: Coded) -> Coded:
    """Also takes a list of one, as FiftyOne's tags are, for its item."""
    lowered = Coded.of(unicodedata.normalize("NFKC", cell).strip(' .[]"').lower() for cell in column.spellings)
    return Coded(lowered.spellings, lowered.codes[column.codes])


def _from_marks(columns: Mapping[str, Coded], source: str) -> Coded:
    """is_valid alone, or is_valid beside is_test."""
    splits = [str(_find_marked_split(header, column.spellings)) for header, column in columns.items()]
    marks = []
    for header, column in columns.items():
        answers = [truth(spelling) for spelling in column.spellings]
        if None in answers and False in answers:
            raise UsageError(f"{source} has rows with nothing in the column {header}. Fill them in, or remove them.")
        marks.append(np.array([answer is True for answer in answers])[column.codes])
    if (np.sum(marks, axis=0) > 1).any():
        raise UsageError(f"{source} has rows with a yes in several of {', '.join(columns)}. Give each row one split.")
    unmarked = "train"
    if "train" in splits:
        unmarked = "val" if len(splits) == 1 else "other"
    places = np.select(marks, list(range(len(splits))), default=len(splits))
    names = Coded.of([*splits, unmarked])
    return Coded(names.spellings, names.codes[places])


def names_splits(column: Coded) -> bool:
    names = [spelling for spelling in column.spellings if spelling]
    return all(map(names_a_split, names)) or (any(map(is_training, names)) and any(map(is_held_out, names)))


def _not_understood(header: str, column: Coded, source: str) -> UsageError:
    return UsageError(
        f"The column {header} of {source} looks like a split, but its values ({some(column.spellings)}) do not say "
        f"which rows are for training. Give --split-column {header} with the values to use as --train-split and "
        f"--val-split. {_TO_IGNORE}"
    )


def _doubt_mostly_valid(marks: Mapping[str, Coded], found: Coded, source: str) -> None:
    """is_valid may also say that a row is sound, and a bare test that one was done."""
    header, *others = marks
    key = header_key(header)
    if others or "train" in key or (key.startswith("is") and not key.endswith("valid")):
        return
    if np.mean(found.codes != found.spellings.index("train")) > 0.5:
        raise UsageError(
            f"Most rows of {source} have a yes in the column {header}, which may mean a split or something else. "
            f"If those rows are not to be trained on, give --split-column {header}. {_TO_IGNORE}"
        )


def _holds_ids(header: str, column: Coded) -> bool:
    return not (_says_split(header) or is_fold(header)) and len(_lowercase(column).spellings) > _MOST_SPLITS


def _detect_splits(columns: Mapping[str, Coded], source: str) -> tuple[list[str], Coded] | None:
    """The headers that give the splits, and each row's split."""
    varying = {header: column for header, column in columns.items() if len(_lowercase(column).spellings) > 1}
    varying = {header: column for header, column in varying.items() if not _holds_ids(header, column)}
    marks = {header: column for header, column in varying.items() if _find_marked_split(header, column.spellings)}
    named = {header: column for header, column in varying.items() if names_splits(column)}
    if len(named) + bool(marks) > 1:
        raise UsageError(
            f"{source} has several columns of splits: {', '.join([*named, *marks])}. Name one with --split-column."
        )
    if named:
        return list(named), _lowercase(*named.values())
    if marks:
        found = _from_marks(marks, source)
        _doubt_mostly_valid(marks, found, source)
        return list(marks), found
    for header, column in varying.items():
        if not is_fold(header):
            raise _not_understood(header, column, source)
    return None


def _choose_splits(
    columns: Mapping[str, Coded], source: str, *, options: SourceSettings, trusts_header: bool
) -> tuple[list[str], Coded] | None:
    for header, column in columns.items():
        if options.split_column and _find_marked_split(header, column.spellings):
            return [header], _from_marks(columns, source)
        if options.split_column or (trusts_header and header_key(header) in PLAIN_HEADERS):
            return [header], _lowercase(column)
    return _detect_splits(columns, source) if looks_for_splits(options) else None


def looks_for_splits(options: SourceSettings) -> bool:
    return options.split_column is None


def by_split(samples: Samples, splits: Coded, fact: str) -> Splits:
    described = dataclasses.replace(samples, reading=samples.reading.with_facts(fact))
    rows = {name: np.flatnonzero(splits.codes == code) for code, name in enumerate(splits.spellings)}
    return {name: functools.partial(described.take, own) for name, own in rows.items() if len(own)}


def _with_found_folds(samples: Samples, columns: Mapping[str, Coded], *, splits: Sequence[str]) -> Samples:
    """Its owner has kept related images within a fold, so a holdout is one of those."""
    found = [header for header in columns if is_fold(header) and header not in splits]
    found = [header for header in found if len(columns[header].spellings) > 1]
    if samples.folds or not found:
        return samples
    reading = samples.reading.with_facts(f"folds in the column {found[0]} (--fold-column {found[0]} trains them all)")
    return dataclasses.replace(samples, folds=columns[found[0]], reading=reading)


def divide_into_splits(
    samples: Samples, columns: Mapping[str, Coded], *, options: SourceSettings, trusts_header: bool = False
) -> Splits:
    """`columns` holds the one that the user named, or else those that `may_be_splits`."""
    source = samples.store.location
    chosen = _choose_splits(columns, source, options=options, trusts_header=trusts_header)
    samples = _with_found_folds(samples, columns, splits=chosen[0] if chosen else [])
    if chosen is None:
        return {WHOLE: lambda: samples}
    headers, splits = chosen
    if "" in splits.spellings:
        raise UsageError(f"{source} has rows with nothing in the split column. Fill them in, or remove them.")
    unusual = [repr(name) for name in splits.spellings if name not in (*TRAIN_NAMES, *VAL_NAMES, WHOLE)]
    if unusual and not options.split_column:
        log.warning(f"{source} has rows in the splits {some(unusual)}, which are used only if a flag names them.")
    return by_split(samples, splits, f"splits in the column {' and '.join(headers)}")

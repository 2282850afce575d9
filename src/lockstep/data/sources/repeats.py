"""Gives one row of tags to an image that a source has several times: in a long table, or in several class folders."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from lockstep.config.settings import SourceSettings
from lockstep.data import identity
from lockstep.data.ids import NO_GROUPS
from lockstep.data.labels import UNKNOWN_CELL, UNLABELLED, as_unknown, translate, truth
from lockstep.data.near_duplicates import components
from lockstep.data.numbers import is_number
from lockstep.data.samples import Coded, FileStore, Samples, TagRows
from lockstep.data.sources.columns import says_confidence
from lockstep.support.errors import UsageError

MOST_CELLS = 100_000_000  # images times labels, where most are unknown
_LEAST_CONFIDENCE = 0.5


def _find_copies(samples: Samples) -> np.ndarray:
    """A key for each image, which those share that have the same bytes in different class folders."""
    pairs = identity.find_same_bytes([samples])
    pictures = components(len(samples), pairs)
    folders = samples.kind.fine_strata(samples.labels)[pairs]
    is_shared = np.isin(pictures, pictures[pairs[folders[:, 0] != folders[:, 1], 0]])
    return np.where(is_shared, pictures, len(samples) + np.arange(len(samples)))


def _join_rows(labels: TagRows, images: np.ndarray) -> TagRows:
    """`images` has each row's. A label is unknown only if no row of the image knows it."""
    shape = (int(images.max()) + 1, labels.shape[1])
    rows, tags = labels.pairs()
    joined = TagRows.of_pairs(images[rows], tags, shape)
    rows, tags = labels.unknown_pairs()
    counts = sparse.csr_array((np.ones(len(rows), np.int64), (images[rows], tags)), shape=shape).tocoo()
    is_unknown = counts.data == np.bincount(images)[counts.row]
    return joined.with_unknown(counts.row[is_unknown], counts.col[is_unknown])


def _read_confidences(samples: Samples, header: str, column: Coded, options: SourceSettings) -> np.ndarray:
    """For each row: 1, 0 or UNLABELLED."""

    def answer(code: int, written: str) -> int:
        cell = translate(written, options)
        if cell in ("", UNKNOWN_CELL):
            return UNLABELLED
        if (said := truth(cell)) is not None:
            return said
        if is_number(cell) and 0 <= (share := float(cell.replace(",", "."))) <= 1:
            return share >= _LEAST_CONFIDENCE
        raise UsageError(
            f"{samples.store.where(column.first_row(code))}: the column {header} holds {written[:40]!r}, and a "
            f"confidence runs from 0 to 1. If it is no confidence, rename it. If it marks a label that is unknown, "
            f"{as_unknown(written[:40])}."
        )

    return np.array([answer(*pair) for pair in enumerate(column.spellings)], np.int8)[column.codes[samples.rows]]


def _join_by_confidence(samples: Samples, images: np.ndarray, answers: np.ndarray, options: SourceSettings) -> TagRows:
    """Where some rows say that a label is absent, one with no row is unknown, as a blank among 0s and 1s is."""
    shape = (int(images.max()) + 1, len(samples.classes))
    rows, tags = TagRows(samples.labels).pairs()
    present = TagRows.of_pairs(images[rows[answers[rows] == 1]], tags[answers[rows] == 1], shape)
    if translate("", options) == "0" or not (answers == 0).any():
        unsure = answers[rows] == UNLABELLED
        unknown = TagRows.of_pairs(images[rows[unsure]], tags[unsure], shape)
        return present.with_unknown(*TagRows(unknown.table > present.table).pairs())
    if shape[0] * shape[1] > MOST_CELLS:
        raise UsageError(
            f"{samples.store.location} has {shape[0]:,} images and {shape[1]:,} labels, and with unknown ones the "
            f"limit is {MOST_CELLS:,} cells. To take a label with no row as absent, give --label-values absent=blank."
        )
    cells = np.full(shape, UNLABELLED, np.int8)
    cells[images[rows[answers[rows] == 0]], tags[answers[rows] == 0]] = 0
    cells[present.pairs()] = 1
    return TagRows(cells)


def join_repeats(samples: Samples, options: SourceSettings) -> Samples:
    if not isinstance(samples.store, FileStore) or not len(samples):
        return samples
    has_copies = samples.reading.has_class_folders and options.group_column != NO_GROUPS
    keys: Any = _find_copies(samples) if has_copies else identity.path_hashes(samples)
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    header = next(filter(says_confidence, samples.columns), None)
    if len(firsts) == len(samples) and not header:
        return samples
    images = np.argsort(np.argsort(firsts))[places]  # numbered as they first appear
    what = "copies in other folders add labels to an" if has_copies else "rows add labels to an earlier row's"
    repeats = len(samples) - len(firsts)
    reading = samples.reading.with_facts(f"{repeats:,} {what} image") if repeats else samples.reading
    labels: Any
    if header:
        answers = _read_confidences(samples, header, samples.columns[header], options)
        labels = _join_by_confidence(samples, images, answers, options)
        reading = reading.with_facts(f"a row's label is absent if its {header} is under {_LEAST_CONFIDENCE}")
    else:
        labels = _join_rows(TagRows(samples.labels), images)
    return dataclasses.replace(samples, rows=samples.rows[np.sort(firsts)], labels=labels, reading=reading)

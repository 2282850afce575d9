"""A caller's pandas DataFrame, read as a table file would be."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from lockstep.config.settings import SourceSettings
from lockstep.data.decode import has_image_extension
from lockstep.data.labels import LabelKind
from lockstep.data.samples import WHOLE, FileStore, Samples, Splits, Store
from lockstep.data.sources.cells import CellStore, labelled
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, SPLIT_HEADERS, find_column
from lockstep.data.text import header_key
from lockstep.errors import UsageError

_ROWS_LOOKED_AT = 16


def _cells(frame: Any, column: int) -> list[Any]:
    """By position, whatever the frame's index. Every kind of missing value becomes None."""
    series = frame.iloc[:, column]
    return [None if is_missing else cell for cell, is_missing in zip(series.tolist(), series.isna(), strict=True)]


def _is_image(cell: Any, root: str) -> bool:
    if isinstance(cell, str | os.PathLike):
        return has_image_extension(os.fspath(cell)) or os.path.isfile(os.path.join(root, cell))
    if isinstance(cell, dict):
        return "bytes" in cell
    return isinstance(cell, Image.Image | bytes) or getattr(cell, "ndim", 0) >= 2


def _store(cells: Sequence[Any], location: str, root: str) -> Store:
    if not all(isinstance(cell, str | os.PathLike) for cell in cells):
        return CellStore(cells.__getitem__, location, root)
    store = FileStore(root, location)  # which sees edits, so its images can be cached
    for cell in cells:
        store.append(os.fspath(cell))
    return store


def _divided(samples: Samples, parts: Sequence[Any], location: str) -> Splits:
    names = np.array([str(part).strip().lower() for part in parts])
    if len(set(names)) == 1:
        return {WHOLE: lambda: samples}  # the caller has chosen the rows already
    if None in parts:
        raise UsageError(f"{location} has rows with nothing in the split column. Fill them in, or remove them.")
    return {str(name): functools.partial(samples.take, np.flatnonzero(names == name)) for name in dict.fromkeys(names)}


def frame_splits(frame: Any, keyword: str, *, options: SourceSettings, kind: LabelKind) -> Splits:
    root = options.image_root or ""
    names = [str(name) for name in frame.columns]
    if frame.empty:
        raise UsageError(f"{keyword}= needs a DataFrame with rows of an image and a label, and this one is empty.")
    first_rows = frame.iloc[:_ROWS_LOOKED_AT]
    pictured = [
        index for index in range(len(names)) if any(_is_image(cell, root) for cell in _cells(first_rows, index))
    ]
    image = find_column(
        names, options.image_column, usual=IMAGE_HEADERS, possible=pictured, flag="--image-column", source=keyword
    )
    if image is None:
        raise UsageError(
            f"{keyword}= needs a DataFrame with a column of images or of their paths, and none of {', '.join(names)} "
            "has any. Name it with image_column=, and the folder that its paths start from with image_root=."
        )
    part = next((index for index, name in enumerate(names) if header_key(name) in SPLIT_HEADERS), None)
    others = [index for index in range(len(names)) if index not in (image, part)]
    label = find_column(
        names, options.label_column, usual=LABEL_HEADERS, possible=others, flag="--label-column", source=keyword
    )
    if label is None:
        raise UsageError(
            f"{keyword}= needs a DataFrame with a column of labels, and this one has only {', '.join(names)}."
        )
    samples = labelled(_store(_cells(frame, image), keyword, root), _cells(frame, label), kind)
    return {WHOLE: lambda: samples} if part is None else _divided(samples, _cells(frame, part), keyword)

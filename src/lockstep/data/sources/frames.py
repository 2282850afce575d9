"""A caller's pandas DataFrame, read as a table file would be."""

import os
from collections.abc import Sequence
from typing import Any

from PIL import Image

from lockstep.config.settings import SourceSettings
from lockstep.data.coded import Coded
from lockstep.data.decode import has_image_extension
from lockstep.data.labels import LabelKind
from lockstep.data.samples import FileStore, Splits, Store
from lockstep.data.sources.cells import CellStore, coded_labels
from lockstep.data.sources.columns import IMAGE_HEADERS, find_column
from lockstep.data.sources.heads import head_type
from lockstep.data.sources.labelling import labelled
from lockstep.data.sources.records import HEAD_ROWS
from lockstep.data.sources.split_column import divided
from lockstep.errors import UsageError


def _cells(frame: Any, column: int) -> list[Any]:
    """By position, whatever the frame's index. Every kind of missing value becomes None."""
    series = frame.iloc[:, column]
    return [None if is_missing else cell for cell, is_missing in zip(series.tolist(), series.isna(), strict=True)]


def _as_text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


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


def frame_splits(frame: Any, keyword: str, *, options: SourceSettings, kind: LabelKind) -> Splits:
    root = options.image_root or ""
    if any(frame.index.names) and set(frame.index.names).isdisjoint(frame.columns):  # such as a patient's id
        frame = frame.assign(**{str(name): frame.index.get_level_values(name) for name in frame.index.names if name})
    names = [str(name) for name in frame.columns]
    if frame.empty:
        raise UsageError(f"{keyword}= needs a DataFrame with rows of an image and a label, and this one is empty.")
    first_rows = frame.iloc[:HEAD_ROWS]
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
    top = [list(map(_as_text, _cells(first_rows, index))) for index in range(len(names))]
    others = [index for index in range(len(names)) if index != image]
    roles = head_type(kind)(source=keyword, names=names, cells=top, options=options, kind=kind).roles(image, others)
    if not roles.labels:
        raise UsageError(
            f"{keyword}= needs a DataFrame with a column of labels, and this one has only {', '.join(names)}. "
            f"{roles.reading.hint}".rstrip()
        )
    store = _store(_cells(frame, image), keyword, root)
    columns = [coded_labels(_cells(frame, index), store, takes_lists=kind.holds != "class") for index in roles.labels]
    labels = roles.joined_labels(columns, store)
    samples = labelled(store, labels, kind=kind, source=roles.label_source(options), reading=roles.reading)
    samples = roles.grouped(samples, lambda index: Coded.of(map(_as_text, _cells(frame, index))))
    splits = {names[index]: coded_labels(_cells(frame, index), store) for index in roles.splits}
    return divided(samples, splits, options=options)

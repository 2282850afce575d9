"""Detects the kind of a source from its location."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lockstep.config.settings import SourceSettings
from lockstep.console import log
from lockstep.data.decode import has_image_extension, looks_like_image
from lockstep.data.labels import CLASS_LABELS, LabelKind
from lockstep.data.samples import FileStore, Samples, Splits
from lockstep.data.sources.arrow import arrow_splits, is_arrow
from lockstep.data.sources.builtin import DIGITS, digits_splits, torchvision_splits
from lockstep.data.sources.columns import NO_COLUMN
from lockstep.data.sources.folders import folder_splits, unlabelled_folder
from lockstep.data.sources.splits import named_split
from lockstep.data.sources.tables import table_splits
from lockstep.errors import UsageError
from lockstep.storage.staging import staged


def open_source(location: str, options: SourceSettings, kind: LabelKind = CLASS_LABELS) -> Splits:
    """`kind` reads a label column. Folders and the built-in sets always give classes."""
    if location.startswith("hf:") and not location.startswith("hf://"):
        return arrow_splits(location, options, kind)
    if location.startswith("torchvision:"):
        return torchvision_splits(location.removeprefix("torchvision:"), options.cache_dir)
    if location == DIGITS and not Path(location).exists():
        return digits_splits()
    path = Path(staged(location, options))
    if not path.exists():
        raise UsageError(
            f"The data source {location} does not exist. Give a folder of class folders, a list or table, "
            "Parquet or Arrow files, hf:NAME, torchvision:NAME or an s3:// URL."
        )
    if is_arrow(path):
        return arrow_splits(str(path), options, kind)
    if path.is_dir():
        if options.image_root or options.image_column or options.label_column:
            log.warning(f"--image-root, --image-column and --label-column do not apply to the folder {location}.")
        return folder_splits(str(path))
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UsageError(f"{location} is a spreadsheet. Save it as CSV.")
    root = staged(options.image_root, options) if options.image_root else None
    return table_splits(path, root, image_column=options.image_column, label_column=options.label_column, kind=kind)


def _is_one_image(path: Path) -> bool:
    if has_image_extension(path.name) or not path.is_file():
        return path.is_file()
    with open(path, "rb") as file:
        return looks_like_image(file.read(16))


def open_images(locations: Sequence[str], options: SourceSettings, split_names: Sequence[str]) -> list[Samples]:
    """Every image of each location, labelled or not, in the order given."""
    found: list[Samples | FileStore] = []
    for location in locations:
        path = Path(staged(location, options))
        if _is_one_image(path):
            # Files that follow each other share a store, so that they share batches.
            files = found[-1] if found else None
            if not isinstance(files, FileStore):
                files = FileStore("", "the files given")
                found.append(files)
            files.append(str(path))
        elif path.is_dir() and not is_arrow(path) and not split_names:
            found.append(unlabelled_folder(str(path)))
        else:
            splits = open_source(location, dataclasses.replace(options, label_column=NO_COLUMN))
            found += [named_split(splits, name, flag="--split", location=location) for name in split_names or splits]
    return [Samples.unlabelled(item, len(item)) if isinstance(item, FileStore) else item for item in found]

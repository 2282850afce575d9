"""Detects the kind of a source from its location."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from lockstep.config.fields import flag
from lockstep.config.settings import SourceSettings
from lockstep.console import log
from lockstep.data.decode import has_image_extension, looks_like_image
from lockstep.data.labels import CLASS_LABELS, LabelKind
from lockstep.data.samples import FileStore, Samples, Splits
from lockstep.data.sources.arrow import arrow_splits
from lockstep.data.sources.arrow_files import is_arrow
from lockstep.data.sources.builtin import DIGITS, digits_splits, torchvision_splits
from lockstep.data.sources.columns import NO_COLUMN
from lockstep.data.sources.folder_layouts import folder_splits
from lockstep.data.sources.folders import unlabelled_folder
from lockstep.data.sources.label_files import label_files
from lockstep.data.sources.shards.finding import find_shards
from lockstep.data.sources.shards.splits import shard_splits
from lockstep.data.sources.splits import named_split, read_under
from lockstep.data.sources.tables import table_splits
from lockstep.errors import UsageError
from lockstep.storage.staging import staged


@contextlib.contextmanager
def _looking_at(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or location}: {error.strerror or error}. Check the path and its permissions."
        ) from error


def _holds_arrow(path: Path, options: SourceSettings) -> bool:
    return (options.layout in (None, "arrow") or not path.is_dir()) and is_arrow(path)


def _warn_of_idle_flags(splits: Splits, path: Path, options: SourceSettings) -> None:
    flags = ("image_root", "image_column", "label_column", "split_column")
    given = [flag(name) for name in flags if getattr(options, name)]
    if given and not any(label_files(str(folder)) for folder in (path, *map(path.joinpath, splits)) if folder.is_dir()):
        log.warning(f"These flags are for tables, and do not apply to the folder {path}: {', '.join(given)}.")


def _open(location: str, options: SourceSettings, kind: LabelKind) -> Splits:
    if location.startswith("hf:") and not location.startswith("hf://"):
        return arrow_splits(location, options, kind)
    if location.startswith("torchvision:"):
        return torchvision_splits(location.removeprefix("torchvision:"), options.cache_dir)
    if location == DIGITS and not Path(location).exists():
        return digits_splits()
    if shards := find_shards(location, options):
        return shard_splits(shards, location, options=options, kind=kind)
    path = Path(staged(location, options))
    if not path.exists():
        raise UsageError(
            f"The data source {location} does not exist. Give a folder of class folders, a list or table, "
            "Parquet or Arrow files, shards, hf:NAME, torchvision:NAME or an s3:// URL."
        )
    if _holds_arrow(path, options):
        return arrow_splits(str(path), options, kind)
    if path.is_dir():
        splits = folder_splits(str(path), options, kind)
        _warn_of_idle_flags(splits, path, options)
        return splits
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UsageError(f"{location} is a spreadsheet. Save it as CSV.")
    root = staged(options.image_root, options) if options.image_root else None
    return table_splits(path, root, options.image_column, label_column=options.label_column, kind=kind, options=options)


def open_source(location: str, options: SourceSettings, kind: LabelKind = CLASS_LABELS) -> Splits:
    with _looking_at(location):
        return read_under(options, kind, _open(location, options, kind))


def _is_one_image(path: Path) -> bool:
    if has_image_extension(path.name) or not path.is_file():
        return path.is_file()
    with open(path, "rb") as file:
        return looks_like_image(file.read(16))


def open_images(locations: Sequence[str], options: SourceSettings, split_names: Sequence[str]) -> list[Samples]:
    """Every image of each location, labelled or not, in the order given."""
    unlabelled = dataclasses.replace(options, label_column=NO_COLUMN, group_column=None, fold_column=None)
    if not split_names and options.split_column is None:
        unlabelled = dataclasses.replace(unlabelled, split_column=NO_COLUMN)
    found: list[Samples | FileStore] = []
    for location in locations:
        with _looking_at(location):
            are_shards = not has_image_extension(location) and find_shards(location, unlabelled) is not None
            path = Path(location if are_shards else staged(location, options))
            is_one_image = not are_shards and _is_one_image(path)
            is_image_folder = not are_shards and path.is_dir() and not _holds_arrow(path, options)
        if is_one_image:
            # Files that follow each other share a store, so that they share batches.
            files = found[-1] if found else None
            if not isinstance(files, FileStore):
                files = FileStore("", "the files given")
                found.append(files)
            files.append(str(path))
        elif is_image_folder and not split_names:
            found.append(unlabelled_folder(str(path)))
        else:
            splits = open_source(location, unlabelled)
            found += [named_split(splits, name, flag="--split", location=location) for name in split_names or splits]
    return [Samples.unlabelled(item, len(item)) if isinstance(item, FileStore) else item for item in found]

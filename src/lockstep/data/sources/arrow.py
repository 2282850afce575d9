"""Hugging Face `datasets`: the Hub, Parquet and Arrow files, and `save_to_disk` folders."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from lockstep.caches import cache_entry
from lockstep.config.settings import SourceSettings
from lockstep.console import log
from lockstep.data.labels import LabelKind
from lockstep.data.reading import doubt
from lockstep.data.samples import WHOLE, Samples, Splits, file_version
from lockstep.data.sources.arrow_files import count_image_files, files_by_split, was_saved_to_disk
from lockstep.data.sources.arrow_tables import arrow_samples, table_as_splits
from lockstep.data.sources.hub import HubSet
from lockstep.errors import LockstepError, UsageError, brief, some

_HUB_REMEDY = "Check the name and the network; a gated set needs `hf auth login`."


@contextlib.contextmanager
def _loading(location: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except LockstepError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot load {location}: {brief(error.__cause__ or error)}. {remedy}") from error


def _load_local(path: Path, options: SourceSettings) -> dict[str, Any]:
    import datasets

    if was_saved_to_disk(path):
        loaded = datasets.load_from_disk(str(path))
        return loaded if isinstance(loaded, dict) else {WHOLE: loaded}
    groups = files_by_split(path, is_legacy=options.reading == "legacy")
    if path.is_dir():
        described = [f"{split} is {some([file.name for file in files], 2)}" for split, files in groups.items()]
        log.info(f"{path}: {'; '.join(described)}")
    # `datasets` knows a file by its path and modification time alone, and would serve its copy of a replaced one.
    versions = [file_version(str(file)) for files in groups.values() for file in files]
    cache_dir = str(cache_entry(options.cache_dir, "arrow", xxhash.xxh3_64_hexdigest(ascii(versions).encode())))
    # `datasets` calls any plain list of files "train".
    return {
        split: datasets.load_dataset(
            files[0].suffix.lower().removeprefix("."),
            data_files=list(map(str, files)),
            split="train",
            cache_dir=cache_dir,
        )
        for split, files in groups.items()
    }


def _doubt_hidden_images(folder: Path, rows: int, options: SourceSettings) -> None:
    """A stray Parquet file must not stand in for the folder of images that it lies in."""
    if options.layout != "arrow" and count_image_files(folder, most=rows + 1) > rows:
        doubt(
            f"{folder} has Parquet or Arrow files with {rows:,} rows, and more image files than that. To read those "
            "rows, give --layout arrow. To read the image files, give --layout classes.",
            is_legacy=options.reading == "legacy",
        )


def _one_split(load: Callable[[], Any], root: str, location: str, options: SourceSettings, kind: LabelKind) -> Samples:
    return arrow_samples(load(), root, location, options=options, kind=kind)


def tables_as_splits(
    loaders: Mapping[str, Callable[[], Any]], root: str, location: str, *, options: SourceSettings, kind: LabelKind
) -> Splits:
    """A table is loaded only when its split is asked for, unless it is the only one: a column may then divide it."""
    places = {name: location if name == WHOLE else f"{location}/{name}" for name in loaders}
    if len(loaders) == 1:
        ((name, load),) = loaders.items()
        splits = table_as_splits(load(), root, places[name], options=options, kind=kind)
        return {name: splits[WHOLE]} if list(splits) == [WHOLE] else splits
    return {
        name: functools.partial(_one_split, load, root, places[name], options=options, kind=kind)
        for name, load in loaders.items()
    }


def _from_hub(load: Callable[[], Any], location: str) -> Any:
    with _loading(location, _HUB_REMEDY):
        return load()


def at_hand(tables: Mapping[Any, Any]) -> dict[str, Callable[[], Any]]:
    """Loaders of tables that are loaded already."""
    return {str(name): functools.partial(tables.__getitem__, name) for name in tables}


def arrow_splits(location: str, options: SourceSettings, kind: LabelKind) -> Splits:
    import datasets

    datasets.disable_progress_bars()
    if location.startswith("hf:"):
        with _loading(location, _HUB_REMEDY):
            remote = HubSet(location.removeprefix("hf:"), options.cache_dir).splits()
        loaders = {name: functools.partial(_from_hub, load, f"{location}/{name}") for name, load in remote.items()}
        return tables_as_splits(loaders, ".", location, options=options, kind=kind)
    path = Path(location)
    with _loading(location, "Check that its files are whole."):
        tables = _load_local(path, options)
    if path.is_dir():
        _doubt_hidden_images(path, sum(map(len, tables.values())), options)
    root = str(path if path.is_dir() else path.parent)
    return tables_as_splits(at_hand(tables), root, location, options=options, kind=kind)

"""Fetches an `hf:` data set one split at a time, each when it is first read.

`load_dataset` fetches and converts every split, whichever is asked for. Here each split is built in a cache folder of
its own, where `datasets` also finds it again when the Hub cannot be reached.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from lockstep.caches import download_folder
from lockstep.files import locked, write_json


def _is_built(builder: Any) -> bool:
    return Path(builder.cache_dir, "dataset_info.json").is_file()


def _download_manager(builder: Any, split: str, folder: Path) -> Any:
    """Downloads the files of `split`, and leaves the others as URLs.

    The builder can then still look at their names and headers. It takes column types from the first split, and an
    image folder's classes from all of them, so a split that was built alone could have other labels.
    """
    import datasets

    files = builder.config.data_files
    unused = {file for members in files.values() for file in members} - set(files[split])
    # An image folder has labels only if all its paths are equally deep, and a remote zip's differ from a local one's.
    unused = {file for file in unused if not file.lower().endswith(".zip")}
    streaming = datasets.StreamingDownloadManager(base_path=builder.base_path)

    def divided(paths: Any, if_used: Callable[[Any], Any], if_unused: Callable[[Any], Any]) -> Any:
        """`paths` is one path, a list of them, or a dict of either."""
        if isinstance(paths, dict):
            return {name: divided(members, if_used, if_unused) for name, members in paths.items()}
        listed = [paths] if isinstance(paths, str) else paths
        if unused.issuperset(listed):
            return if_unused(paths)
        return if_used(paths)

    class OneSplit(datasets.DownloadManager):
        def download(self, paths: Any) -> Any:
            return divided(paths, super().download, streaming.download)

        def extract(self, paths: Any) -> Any:
            return divided(paths, super().extract, streaming.extract)

    config = datasets.DownloadConfig(cache_dir=folder / "downloads", use_etag=False)
    return OneSplit(download_config=config, base_path=builder.base_path, record_checksums=False)


def _build_only(builder: Any, split: str, folder: Path) -> None:
    """`datasets` has no argument for this, so the other splits are hidden from the builder."""
    all_generators = builder._split_generators

    def wanted_generators(manager: Any) -> list[Any]:
        generators = all_generators(manager)
        wanted = {split}
        if builder.info.features is None:  # CSV: the types come from converting the first split
            wanted.add(str(generators[0].name))
        for other in set(builder.info.splits or ()) - wanted:
            del builder.info.splits[other]  # the card's row counts are still checked for the rest
        return [generator for generator in generators if str(generator.name) in wanted]

    builder._split_generators = wanted_generators
    builder.info.size_in_bytes = None  # or the disk must have room for every split
    builder.download_and_prepare(dl_manager=_download_manager(builder, split, folder))


class HubSet:
    """`spelled` is NAME or NAME:CONFIG. With no cache folder chosen, Hugging Face's own is used."""

    def __init__(self, spelled: str, cache_dir: str | None) -> None:
        import datasets

        self._name, _, self._configuration = spelled.partition(":")
        self._downloads: Path | None = None
        self._arrow = Path(datasets.config.HF_DATASETS_CACHE).expanduser()
        if cache_dir or os.environ.get("LOCKSTEP_CACHE"):
            home = download_folder(cache_dir, "huggingface").absolute()
            self._downloads = home / "hub"
            self._arrow = home / "datasets"
        self._by_split = self._arrow / "lockstep" / xxhash.xxh3_64_hexdigest(ascii(spelled).encode())

    @contextlib.contextmanager
    def _builder(self, arrow_folder: Path) -> Iterator[Any]:
        import datasets
        from huggingface_hub import constants

        # `cache_dir` moves only the Arrow files, and `datasets` has no argument for the Hub's.
        usual = constants.HF_HUB_CACHE
        constants.HF_HUB_CACHE = str(self._downloads or usual)
        try:
            yield datasets.load_dataset_builder(self._name, self._configuration or None, cache_dir=str(arrow_folder))
        finally:
            constants.HF_HUB_CACHE = usual

    def _load(self, split: str) -> Any:
        folder = self._by_split / split
        with self._builder(folder) as builder:
            if not _is_built(builder):
                _build_only(builder, split, folder)
            return builder.as_dataset(split)

    def _loaders(self, names: list[str]) -> dict[str, Callable[[], Any]]:
        return {name: functools.partial(self._load, name) for name in names}

    def splits(self) -> dict[str, Callable[[], Any]]:
        # Offline, a split that was never fetched must still be known, or another would validate in its place.
        listing = self._by_split / "splits.json"
        try:
            with self._builder(self._arrow) as whole:
                files = whole.config.data_files  # None where `datasets` fell back on its cache
        except Exception:
            if not listing.is_file():
                raise
            files = None
        if files is None and listing.is_file():
            return self._loaders(json.loads(listing.read_text()))
        if _is_built(whole):
            listing.unlink(missing_ok=True)  # so that an offline start reads this copy too
            return {str(name): functools.partial(whole.as_dataset, name) for name in whole.info.splits}
        names = [str(name) for name in files]
        self._by_split.mkdir(parents=True, exist_ok=True)
        with locked(self._by_split / ".lock"):  # nodes may share this folder
            write_json(listing, names)
        return self._loaders(names)

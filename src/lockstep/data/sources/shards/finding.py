"""Tells whether a location names shards, and which files each split has."""

import contextlib
import fnmatch
import glob
import itertools
import json
import os
import posixpath
import tarfile
from dataclasses import dataclass, field
from typing import Any

from braceexpand import braceexpand

from lockstep.config.settings import SourceSettings
from lockstep.data.decode import has_image_extension
from lockstep.data.samples import WHOLE
from lockstep.data.sources.shards.index import compression_error, is_hidden, label_kind, sample_keys
from lockstep.data.sources.split_names import names_a_split, split_word
from lockstep.formats.migrations import upgrade_shard_info
from lockstep.storage.remote import describe, with_retries
from lockstep.storage.shard_cache import Place, PlacedFile
from lockstep.support.console import log
from lockstep.support.errors import LockstepError, UsageError, brief, some
from lockstep.support.files import is_url, require_version

INFO = "_info.json"
FORMAT_VERSION = 2  # of what `lockstep pack` writes
NAME_KEYS = ("lockstep_folder", "lockstep_path")  # in a sample's .json
MOST_SHARDS = 1_000_000
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tar.zst")
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet", ".arrow")
_SNIFFED_MEMBERS = 2000
_SNIFFED_REMOTE_MEMBERS = 32
_MEMBERS_OF_A_SAMPLE = 3  # that `lockstep pack` wrote
_SNIFFED_AT_ONCE_BYTES = 1 << 16

Details = dict[str, Any]  # fsspec's, of one file


@dataclass(frozen=True)
class ShardSet:
    splits: dict[str, list[PlacedFile]]
    classes: list[str] | None = None  # the names of the numbers in .cls, as `lockstep pack` lists them
    label_keys: dict[str, str] = field(default_factory=dict)  # by split: timm's alt_label


def _is_tar(name: str) -> bool:
    return name.lower().endswith(_TARS)


def is_data(name: str) -> bool:
    return name == INFO or has_image_extension(name) or name.lower().endswith((*_TARS, *_TABLES))


def _is_pattern(location: str) -> bool:
    return ("{" in location or glob.has_magic(location)) and _is_tar(location) and not os.path.exists(location)


def _info(place: Place, path: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    if place.details(path) is None:
        return {}
    try:
        info = dict(json.loads(with_retries(lambda: place.filesystem.cat_file(path))))
    except (ValueError, TypeError, RecursionError) as error:
        log.warning(f"{path} is not a JSON object, so it is not read as a list of shards: {brief(error)}.")
        return {}
    if "lockstep_classes" in info:
        info = upgrade_shard_info(info)
        require_version(info["format_version"], FORMAT_VERSION, path)
    return info


def _classes(info: dict[str, Any]) -> list[str] | None:
    names = info.get("lockstep_classes")
    return [str(name) for name in names] if isinstance(names, list) else None


class _Listings:
    """Lists each folder once, where asking for each shard would take a request each."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._folders: dict[str, dict[str, Details]] = {}

    def _children(self, folder: str) -> dict[str, Details]:
        if folder not in self._folders:
            self._folders[folder] = {}
            with contextlib.suppress(OSError if self._place.is_local else FileNotFoundError):
                self._folders[folder] = self._place.children(folder)
        return self._folders[folder]

    def file(self, path: str) -> Details:
        folder, name = posixpath.split(path)
        if found := self._children(folder).get(name) or self._place.details(path):  # a web server may list nothing
            return found
        raise UsageError(f"The shard {path} does not exist. Mend the pattern or the list that names it, or add it.")

    def matching(self, pattern: str) -> list[Details]:
        folder, name = posixpath.split(pattern)
        if glob.has_magic(folder):
            return list(map(self.file, sorted(with_retries(lambda: self._place.filesystem.glob(pattern)))))
        if glob.has_magic(name):
            return [info for own, info in self._children(folder).items() if fnmatch.fnmatchcase(own, name)]
        return [self.file(pattern)]


def _by_split(place: Place, found: list[Details], location: str) -> dict[str, list[PlacedFile]]:
    """By a word such as train in each file's name, or else its folder's. Those of one split are taken as a whole."""
    by_word: dict[str | None, list[PlacedFile]] = {}
    for info in found:
        folder, name = posixpath.split(info["name"])
        parent = posixpath.basename(folder)
        word = split_word(name) or (split_word(parent) if names_a_split(parent) else None)
        by_word.setdefault(word, []).append(place.file(info))
    if len(by_word) == 1:
        return {WHOLE: next(iter(by_word.values()))}
    if strays := by_word.get(None):
        raise UsageError(
            f"Some shards of {location} name a split, and these do not: {some([shard.name for shard in strays], 3)}. "
            "Give a pattern for each split, as --data and --val-data."
        )
    return {str(word): shards for word, shards in by_word.items()}


def _from_pattern(place: Place, pattern: str, location: str) -> list[Details]:
    try:
        expanded = list(itertools.islice(braceexpand(pattern), MOST_SHARDS + 1))
    except ValueError:
        raise UsageError(f"The braces of {location} do not match. Write, say, 'train-{{000..127}}.tar'.") from None
    if len(expanded) > MOST_SHARDS:
        raise UsageError(f"{location} names over {MOST_SHARDS:,} shards, which is the limit. Narrow it.")
    listings = _Listings(place)
    found = {info["name"]: info for each in expanded for info in listings.matching(each)}
    if not found:
        raise UsageError(f"No file matches {location}. Check the pattern.")
    return list(found.values())


def _from_info(place: Place, path: str) -> ShardSet | None:
    info = _info(place, path)
    splits = info.get("splits")
    if not isinstance(splits, dict) or not all(isinstance(split, dict) for split in splits.values()):
        return None
    if not splits or not all(isinstance(split.get("filenames"), list) for split in splits.values()):
        return None
    listings = _Listings(place)
    folder = posixpath.dirname(path)

    def files(split: dict[str, Any]) -> list[PlacedFile]:
        names = [str(name) for name in split["filenames"]]
        if outside := [name for name in names if is_url(name) or name.startswith("/") or ".." in name.split("/")]:
            raise UsageError(f"{path} names {outside[0]}, outside its folder. Give those shards as --data.")
        return [place.file(listings.file(f"{folder}/{name}")) for name in names]

    label_keys = {name: str(split["alt_label"]) for name, split in splits.items() if split.get("alt_label")}
    return ShardSet({name: files(split) for name, split in splits.items()}, _classes(info), label_keys)


def _tars_in(place: Place, children: dict[str, Details], *, is_insisted: bool) -> list[Details]:
    """Empty if the folder holds data in another form too, of which its tars may be the download."""
    folders = [name for name, info in children.items() if info["type"] == "directory"]
    has_other_data = any(has_image_extension(name) or name.lower().endswith(_TABLES) for name in children)
    if not is_insisted and (has_other_data or not all(map(names_a_split, folders))):
        return []
    found = [info for name, info in children.items() if _is_tar(name) and name not in folders]
    for name in filter(names_a_split, folders):
        own = _tars_in(place, place.children(children[name]["name"]), is_insisted=is_insisted)
        if not own and not is_insisted:
            return []
        found += own
    return found


def _first_members(place: Place, path: str) -> tuple[list[str], bool]:
    """Their names, and whether `lockstep pack` has named an image among them."""
    most = _SNIFFED_MEMBERS if place.is_local else _SNIFFED_REMOTE_MEMBERS
    names = []
    with (
        contextlib.suppress(Exception),  # unpacking it will say what is wrong
        place.filesystem.open(path, block_size=_SNIFFED_AT_ONCE_BYTES) as file,
        tarfile.open(fileobj=file) as tar,
    ):
        for member in itertools.islice(tar, most):
            if member.isfile() and not is_hidden(member.name):
                names.append(member.name)
                if len(names) <= _MEMBERS_OF_A_SAMPLE and label_kind(member.name) == "json":
                    content = tar.extractfile(member)
                    if content and f'"{NAME_KEYS[1]}"'.encode() in content.read(_SNIFFED_AT_ONCE_BYTES):
                        return names, True
    return names, False


def _is_shard(place: Place, path: str, *, wants_labels: bool) -> bool:
    """Any other tar is unpacked, even if its class folders have notes beside the images."""
    if not place.is_local and not path.lower().endswith(".tar"):
        return False  # it cannot be streamed, and looking inside would fetch its start at every launch
    names, is_packed = _first_members(place, path)
    if is_packed:
        return True
    images = list(filter(has_image_extension, names))
    labels = list(filter(label_kind, names))
    keys = sample_keys(images, labels)
    classed = {keys[name] for name in labels if label_kind(name) == "cls"}
    if classed and (not images or any(keys[name] in classed for name in images)):  # its labels may all come first
        return True
    is_flat = len(set(map(posixpath.dirname, images))) == 1 and not any(name.endswith(_TABLES) for name in names)
    is_in_class_folder = any(name.removeprefix("./").count("/") for name in images)
    are_paired = not {keys[name] for name in images}.isdisjoint(keys[name] for name in labels)
    return wants_labels and is_flat and are_paired and not is_in_class_folder


def _may_hold_shards(folder: str) -> bool:
    """By names alone. fsspec would ask for the status of each file, of which a folder of images may have millions."""
    with os.scandir(folder) as entries:
        return any(
            entry.name == INFO
            or _is_tar(entry.name)
            or (entry.is_dir() and names_a_split(entry.name) and _may_hold_shards(entry.path))
            for entry in entries
        )


def _find(location: str, options: SourceSettings) -> ShardSet | None:
    place, path = Place.of(location, options.endpoint_url)
    is_insisted = options.layout == "shards"
    if _is_pattern(location):
        found = _from_pattern(place, path, location)
    elif (details := place.details(path)) is None:
        return None
    elif details["type"] == "directory" or (place.is_local and os.path.isdir(path)):
        children = place.children(path) if not place.is_local or _may_hold_shards(path) else {}
        if INFO in children and (described := _from_info(place, f"{path}/{INFO}")):
            return described
        found = _tars_in(place, children, is_insisted=is_insisted)
    elif posixpath.basename(path) in (INFO, "info.json"):
        return _from_info(place, path)
    else:
        is_shard = _is_tar(path) and (is_insisted or _is_shard(place, path, wants_labels=options.label_column != ""))
        found = [details] if is_shard else []
    if not found:
        return None
    for info in found:
        if not info["name"].lower().endswith(".tar"):
            raise compression_error(place.file(info).name)
    classes = _classes(_info(place, f"{posixpath.dirname(found[0]['name'])}/{INFO}"))
    return ShardSet(_by_split(place, found, location), classes)


def find_shards(location: str, options: SourceSettings) -> ShardSet | None:
    """None if the location is of another kind."""
    if options.layout not in (None, "shards"):
        return None
    try:
        found = _find(location, options)
    except LockstepError:
        raise
    except Exception as error:
        if not is_url(location):
            raise
        if not _is_pattern(location) and options.layout is None:
            return None  # copying it says what is wrong
        raise UsageError(f"Cannot list {location}: {describe(error)}. Check --endpoint-url and credentials.") from None
    if found is None and options.layout == "shards":
        raise UsageError(f"{location} holds no .tar files. Give a folder or a pattern of them, or remove --layout.")
    return found

"""Copies remote data, or unpacks an archive, to this node's disk, once."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

import xxhash

from lockstep.config.settings import SourceSettings
from lockstep.console import Progress, log
from lockstep.errors import LockstepError, UsageError
from lockstep.files import atomic_file, cache_folder, fresh_folder, locked, write_json
from lockstep.machine import parallel_map
from lockstep.storage.archives import inside, is_archive, unpack
from lockstep.storage.remote import (
    CREDENTIALS_REMEDY,
    describe,
    is_url,
    lacks_credentials,
    list_files,
    open_url,
    with_retries,
)

FORMAT_VERSION = 1
_PARALLEL_COPIES = 16
_SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "test")


def download(filesystem: Any, source: str, size: int, target: Path) -> None:
    """A file under its real name is always whole."""

    def attempt() -> None:
        with atomic_file(target) as partial:
            filesystem.get_file(source, str(partial))
            if partial.stat().st_size != size:
                raise OSError(f"{source} arrived with {partial.stat().st_size} of {size} bytes")

    with_retries(attempt)


def _copy_all(filesystem: Any, files: dict[str, dict[str, Any]], folder: Path, url: str) -> None:
    def copy(name: str) -> int:
        target, size = inside(folder, name, url), files[name]["size"]
        if not target.is_file() or target.stat().st_size != size:  # an interrupted copy goes on where it was
            download(filesystem, files[name]["name"], size, target)
        return size

    with Progress(f"Copying {url}", sum(info["size"] for info in files.values()), "bytes") as progress:
        for size in parallel_map(copy, files, _PARALLEL_COPIES):
            progress.advance(size)


def _tally(folder: Path) -> list[int]:
    sizes = [os.path.getsize(os.path.join(parent, name)) for parent, _, names in os.walk(folder) for name in names]
    return [len(sizes), sum(sizes)]


def _content(folder: Path) -> Path:
    """An archive usually wraps everything in one folder."""
    children = [child for child in folder.iterdir() if not child.name.startswith(".") and child.name != "__MACOSX"]
    is_wrapper = len(children) == 1 and children[0].is_dir() and children[0].name.lower() not in _SPLIT_NAMES
    return children[0] if is_wrapper else folder


def _listing(filesystem: Any, path: str) -> tuple[dict[str, dict[str, Any]], bool]:
    """The files, and whether the path is itself one."""
    # Not `isfile`, which answers no when the server is down.
    with contextlib.suppress(FileNotFoundError):
        if (info := filesystem.info(path))["type"] == "file":
            return {path.rpartition("/")[2]: info}, True
    return list_files(filesystem, path), False


def _stage(location: str, cache_dir: str | None, endpoint_url: str | None, *, anonymous: bool = False) -> str:
    url = location if is_url(location) else f"file://{location}"
    filesystem, path = open_url(url, endpoint_url, anonymous=anonymous)
    files, is_file = with_retries(lambda: _listing(filesystem, path))
    if not files:
        raise UsageError(f"There is nothing at {location}. Check the bucket, the path and --endpoint-url.")
    versions = [(name, info["size"], str(info.get("ETag") or info.get("mtime"))) for name, info in files.items()]
    version = xxhash.xxh3_64_hexdigest(ascii(versions).encode())
    home = cache_folder(cache_dir, "staged") / xxhash.xxh3_64_hexdigest(ascii((location, endpoint_url)).encode())
    home.mkdir(exist_ok=True)
    folder, marker, packed = home / version, home / "complete.json", is_file and is_archive(path)
    downloads = home / f"{version}-archive"
    with locked(home / ".lock"):
        expected = {"format_version": FORMAT_VERSION, "version": version, "files_and_bytes": _tally(folder)}
        if not marker.is_file() or marker.read_text() != json.dumps(expected, indent=1) + "\n":
            marker.unlink(missing_ok=True)
            log.info(f"Copying {location} to {home}.")
            for stale in home.iterdir():
                if stale.is_dir() and stale not in (folder, downloads):
                    shutil.rmtree(stale)
            if not packed:
                _copy_all(filesystem, files, folder, location)
                for partial in folder.rglob(".*.partial"):
                    partial.unlink()
            elif is_url(location):
                _copy_all(filesystem, files, downloads, location)
                unpack(downloads / next(iter(files)), fresh_folder(folder), location)
                shutil.rmtree(downloads)
            else:
                unpack(Path(location), fresh_folder(folder), location)
            write_json(marker, expected | {"files_and_bytes": _tally(folder)})
    if packed:
        return str(_content(folder))
    return str(folder / next(iter(files)) if is_file else folder)


def _stage_signed_or_public(location: str, options: SourceSettings) -> str:
    try:
        return _stage(location, options.cache_dir, options.endpoint_url)
    except Exception as error:
        if not lacks_credentials(error):
            raise
    log.info(f"There are no credentials, so {location} is read as public data.")
    try:
        return _stage(location, options.cache_dir, options.endpoint_url, anonymous=True)
    except PermissionError as error:
        if error.filename:  # this machine's disk refused, and not the store
            raise
        raise UsageError(f"{location} is not public, and there are no credentials. {CREDENTIALS_REMEDY}.") from None


def staged(location: str, options: SourceSettings) -> str:
    """A local path with the contents of `location`, which is itself one unless it is a URL or an archive."""
    if not is_url(location) and not (is_archive(location) and os.path.isfile(location)):
        return location
    try:
        return _stage_signed_or_public(location if is_url(location) else os.path.abspath(location), options)
    except LockstepError:
        raise
    except Exception as error:
        raise UsageError(
            f"Cannot copy {location} to this machine: {describe(error)}. Check --endpoint-url, the credentials and "
            "the room in --cache-dir. The next try goes on from the files that arrived."
        ) from None

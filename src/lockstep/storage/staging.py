"""Copies remote data, or unpacks an archive, to this node's disk, once."""

import contextlib
import json
import os
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import xxhash

from lockstep.config.settings import TRAIN_NAMES, VAL_NAMES, SourceSettings
from lockstep.formats.caches import cache_subfolder
from lockstep.storage.remote import CREDENTIALS_REMEDY, describe, lacks_credentials, list_files, open_url, with_retries
from lockstep.support.console import Progress, log
from lockstep.support.errors import LockstepError, UsageError, brief
from lockstep.support.files import atomic_file, discard, fresh_folder, hold_lock, is_url, sha256, write_json
from lockstep.support.machine import parallel_map

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".zip")

FORMAT_VERSION = 1
_PARALLEL_COPIES = 16
# Each file system has its own word for what changes when a file does. Those that follow the content come first.
_CHANGE_MARKS = (
    *("ETag", "etag", "blob_id", "sha", "md5Hash", "Content-MD5", "Digest"),
    *("mtime", "last_modified", "LastModified", "Last-Modified", "modify", "created"),
)


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def inside(folder: Path, name: str, origin: str) -> Path:
    """Where the entry `name` goes in `folder`. Its parent folders are created."""
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or not relative.parts:
        raise UsageError(f"{origin} holds {name!r}, which would be written outside its folder. Remove that entry.")
    path = folder.joinpath(*relative.parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _zip_members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            if not member.is_dir():
                yield member.filename, zipped.open(member)


def _tar_members(archive: Path, origin: str) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isdir():
                continue
            # A link is unpacked as a copy of the member that it points to, so no link reaches the disk.
            try:
                content = tar.extractfile(member)
            except (KeyError, RecursionError):
                content = None
            if content is None:
                raise UsageError(
                    f"{origin} holds {member.name!r}, a device or a link to no file inside it. "
                    "Pack it again with `tar --dereference`."
                )
            yield member.name, content
        # tarfile takes a file that was cut between two members for a whole one, which ends in a block of zeros.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it ends early")


def _members(archive: Path, origin: str) -> Iterator[tuple[str, IO[bytes]]]:
    if origin.lower().endswith(".zip"):
        return _zip_members(archive)
    return _tar_members(archive, origin)


def unpack(archive: Path, folder: Path, origin: str) -> None:
    try:
        for name, content in _members(archive, origin):
            with content, open(inside(folder, name, origin), "wb") as file:
                shutil.copyfileobj(content, file)
    except (OSError, UsageError):
        raise
    except Exception as error:  # each compressor has its own error type
        raise UsageError(f"{origin} is damaged: {brief(error)}. Pack or upload it again.") from error


def change_mark(filesystem: Any, info: dict[str, Any]) -> Any:
    """What changes when the file does. None if the file system gives nothing."""
    if not getattr(filesystem, "local_file", False):
        return next((info[key] for key in _CHANGE_MARKS if info.get(key)), None)
    status = os.stat(info["name"])  # a copy can keep the modification time, but not the other two
    return status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@dataclass(frozen=True)
class _Source:
    """What a location holds."""

    location: str
    filesystem: Any
    files: dict[str, dict[str, Any]]  # fsspec's details, by the path from the location
    is_file: bool
    is_packed: bool

    @property
    def file_name(self) -> str:
        """The first, which is the only one if the location is itself a file."""
        return next(iter(self.files))

    @property
    def version(self) -> str | None:
        """Changes when any file does. None if the file system cannot tell."""
        marks = {name: change_mark(self.filesystem, info) for name, info in self.files.items()}
        if None in marks.values():
            return None
        return _digest([(name, info["size"], str(marks[name])) for name, info in self.files.items()])


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def download(filesystem: Any, source: str, size: int, target: Path) -> None:
    """A file under its real name is always whole."""

    def attempt() -> None:
        with atomic_file(target) as partial:
            filesystem.get_file(source, str(partial))
            if partial.stat().st_size != size:
                raise OSError(f"{source} arrived with {partial.stat().st_size} of {size} bytes")

    with_retries(attempt)


def _copy_all(source: _Source, folder: Path) -> None:
    def copy(name: str) -> int:
        target = inside(folder, name, source.location)
        info = source.files[name]
        size = info["size"]
        if not target.is_file() or target.stat().st_size != size:  # an interrupted copy goes on where it was
            download(source.filesystem, info["name"], size=size, target=target)
        return size

    total_bytes = sum(info["size"] for info in source.files.values())
    with Progress(f"Copying {source.location}", total_bytes, "bytes") as progress:
        for size in parallel_map(copy, source.files, _PARALLEL_COPIES):
            progress.advance(size)


def _tally(folder: Path) -> list[int]:
    """The numbers of files and of bytes."""
    sizes = [os.path.getsize(os.path.join(parent, name)) for parent, _, names in os.walk(folder) for name in names]
    return [len(sizes), sum(sizes)]


def _content(folder: Path) -> Path:
    """An archive usually wraps everything in one folder."""
    children = [child for child in folder.iterdir() if not child.name.startswith(".") and child.name != "__MACOSX"]
    if len(children) == 1 and children[0].is_dir() and children[0].name.lower() not in (*TRAIN_NAMES, *VAL_NAMES):
        return children[0]
    return folder


def _list_source(location: str, filesystem: Any, path: str) -> _Source:
    # Not `isfile`, which answers no when the server is down.
    with contextlib.suppress(FileNotFoundError):
        info = filesystem.info(path)
        if info["type"] == "file":
            name = path.rpartition("/")[2]
            return _Source(location, filesystem, {name: info}, is_file=True, is_packed=is_archive(path))
    return _Source(location, filesystem, list_files(filesystem, path), is_file=False, is_packed=False)


def _version_by_content(source: _Source, fetched: Path) -> str:
    """Copies all of it to `fetched`, since an edit may keep a file's size."""
    log.info(f"{source.location} tells only the sizes of its files, so they are fetched to see if any has changed.")
    _copy_all(source, fresh_folder(fetched))
    return _digest([(name, sha256(inside(fetched, name, source.location))) for name in source.files])


def _fill(folder: Path, source: _Source, fetched: Path | None) -> None:
    """Copies or unpacks into `folder`, after deleting the other versions beside it. `fetched` is a copy to use."""
    downloads = folder.with_name(f"{folder.name}-archive")
    if fetched:
        target = downloads if source.is_packed else folder
        discard(target)
        fetched.rename(target)
    for stale in folder.parent.iterdir():
        if stale.is_dir() and stale not in (folder, downloads):
            shutil.rmtree(stale)
    if not source.is_packed:
        _copy_all(source, folder)
        for partial in folder.rglob(".*.partial"):
            partial.unlink()
    elif is_url(source.location):
        _copy_all(source, downloads)
        unpack(downloads / source.file_name, fresh_folder(folder), source.location)
        shutil.rmtree(downloads)
    else:
        unpack(Path(source.location), fresh_folder(folder), source.location)


def _stage(location: str, cache_dir: str | None, endpoint_url: str | None, *, anonymous: bool = False) -> str:
    url = location if is_url(location) else f"file://{location}"
    filesystem, path = open_url(url, endpoint_url, anonymous=anonymous)
    source = with_retries(lambda: _list_source(location, filesystem, path))
    if not source.files:
        raise UsageError(f"There is nothing at {location}. Check the bucket, the path and --endpoint-url.")
    version = source.version
    home = cache_subfolder(cache_dir, "staged", _digest((location, endpoint_url)))
    marker = home / "complete.json"
    with hold_lock(home / ".lock"):
        fetched = None
        if version is None:
            fetched = home / "fetched"
            version = _version_by_content(source, fetched)
        folder = home / version
        # With the tally in the marker, a copy that has since lost files counts as incomplete.
        expected = {"format_version": FORMAT_VERSION, "version": version, "files_and_bytes": _tally(folder)}
        is_complete = marker.is_file() and marker.read_text() == json.dumps(expected, indent=1) + "\n"
        if not is_complete:
            marker.unlink(missing_ok=True)
            log.info(f"Copying {location} to {home}.")
            _fill(folder, source, fetched)
            write_json(marker, expected | {"files_and_bytes": _tally(folder)})
        elif fetched:
            discard(fetched)  # other processes may be reading the copy, whose caches also stay valid
    if source.is_packed:
        return str(_content(folder))
    if source.is_file:
        return str(folder / source.file_name)
    return str(folder)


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


def stage_locally(location: str, options: SourceSettings) -> str:
    """A local path with the contents of a URL or an archive. Any other location is returned as it is."""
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

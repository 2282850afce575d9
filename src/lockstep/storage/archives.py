"""Unpacks tar and zip files, writing only plain files and only inside the target."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from lockstep.errors import UsageError, brief

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".zip")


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

"""Writes that a crash cannot leave half done, locks that it cannot leave held, and the bundled files."""

import codecs
import contextlib
import ctypes
import errno
import fcntl
import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from lockstep.support.errors import UsageError, WriteError, brief

# Linux's constants for renameat2, which Python does not wrap.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_LONGEST_STEM_BYTES = 200  # a name has at most 255


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def aside(path: Path) -> Path:
    """Where `path` is written until it is whole."""
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` if the block succeeds."""
    stem = path.name
    if len(os.fsencode(stem)) > _LONGEST_STEM_BYTES:
        stem = hashlib.sha256(os.fsencode(stem)).hexdigest()
    partial = aside(path.with_name(f"{stem}.{os.getpid()}"))
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):  # on a read-only disk, even removing what is not there fails
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def discard(path: Path) -> None:
    """Deletes a file, a folder, or a link and not what it leads to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def fresh_folder(path: Path) -> Path:
    discard(path)
    path.mkdir(parents=True)
    return path


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two paths atomically. False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0


def _name_displaced(path: Path) -> Path:
    return path.with_name(f".{path.name}.old")


def _replace_folder(partial: Path, path: Path) -> None:
    """Leaves the old folder under its displaced name. It never has `partial`'s, so a partial one is always scrap."""
    old = _name_displaced(path)
    partial.rename(old)
    if not _exchange(old, path):
        old.rename(partial)
        # Without an atomic exchange, a crash between these renames is mended by `recover_folders`.
        path.rename(old)
        partial.rename(path)


def publish_folder(partial: Path, path: Path, dispose: Callable[[Path], None] = discard) -> None:
    """Syncs the files of `partial` and puts it in the place of `path`. `dispose` is given what was there."""
    for file in partial.iterdir():
        sync(file)
    sync(partial)
    if os.path.lexists(path):
        _replace_folder(partial, path)
    else:
        partial.rename(path)
    sync(path.parent)
    if os.path.lexists(_name_displaced(path)):
        dispose(_name_displaced(path))


@contextlib.contextmanager
def atomic_folder(path: Path, publish: Callable[[Path, Path], None] = publish_folder) -> Iterator[Path]:
    """Yields an empty folder to fill, which replaces `path` if the block succeeds."""
    partial = fresh_folder(aside(path))
    try:
        yield partial
        publish(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def recover_folders(parent: Path, names: Iterable[str], dispose: Callable[[Path], None] = discard) -> None:
    """Clears up after writes to `names` that a crash cut short. The caller holds the lock."""
    for name in names:
        path = parent / name
        old = _name_displaced(path)
        if os.path.lexists(old):
            if os.path.lexists(path):
                dispose(old)
            else:
                old.rename(path)
        discard(aside(path))


def _is_at(file: IO[str], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def hold_lock(path: Path, wait: bool = True) -> Iterator[None]:
    """Holds a lock on `path`; raises BlockingIOError if it is taken and `wait` is false.

    A POSIX record lock dies with its process and, unlike flock, is not inherited by loader workers.
    """
    operation = fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    while True:
        with open(path, "a") as file:
            try:
                fcntl.lockf(file, operation)
            except PermissionError as error:  # how some systems report a lock that is taken
                raise BlockingIOError(str(path)) from error
            if _is_at(file, path):  # its last holder may have removed it, and a lock on that file would bar nobody
                yield
                return


@contextlib.contextmanager
def claim_output(output: Path, lock: Path, *, keeps_lock: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Holds `lock` for the one job that may write to --output, or refuses.

    Unless `keeps_lock` then says so, it removes the lock, and the lock's folder if it made that and it is empty.
    """
    is_new = not os.path.exists(lock.parent)
    with contextlib.ExitStack() as stack:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(hold_lock(lock, wait=False))
        except BlockingIOError:
            raise UsageError(f"Another job is writing to {output}. Stop it, or give another --output.") from None
        except OSError as error:
            raise UsageError(f"Cannot write to --output {output}: {error.strerror}. Give another folder.") from error
        try:
            yield
        finally:
            if not keeps_lock():
                with contextlib.suppress(OSError):
                    lock.unlink()
                    if is_new:
                        lock.parent.rmdir()


@contextlib.contextmanager
def writing(what: object, remedy: str) -> Iterator[None]:
    """Turns a failed write into a plain error. torch and safetensors report one with types of their own."""
    try:
        yield
    except BrokenPipeError:  # the reader has left, as `head` does, which is no failure
        raise
    except Exception as error:
        if not isinstance(error, OSError | RuntimeError) and type(error).__name__ != "SafetensorError":
            raise
        raise WriteError(f"Could not write {what}: {brief(error)}. Is the disk full or read-only? {remedy}") from error


def sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_root(chosen: str | None) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(chosen or os.environ.get("LOCKSTEP_CACHE") or home / "lockstep")


def cache_folder(chosen: str | None, kind: str) -> Path:
    folder = cache_root(chosen) / kind
    with writing(folder, "Give --cache-dir a folder that you can write to."):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Opens a user's text file: UTF-8, or what its byte-order mark says, with any line ends."""
    try:
        with open(path, "rb") as raw:
            mark = raw.read(4)
        encoding = "utf-8-sig"
        if mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
            encoding = "utf-32"
        elif mark[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            encoding = "utf-16"
        elif b"\0" in mark:  # UTF-16 or UTF-32 with no mark, which would decode as UTF-8 with no error
            raise UnicodeError
        with open(path, encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise UsageError(
            f"The encoding of {path} is neither UTF-8 nor UTF-16 with a byte-order mark. Save it as UTF-8 text."
        ) from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read()
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {brief(error)}. Mend or replace the file.") from error


def require_version(found: object, known: object, path: Path | str) -> None:
    if found != known:
        raise UsageError(
            f"{path} has format version {found}, and this Lockstep reads version {known}. Upgrade Lockstep."
        )


def is_url(location: object) -> bool:
    return "://" in str(location)


def store_once(file: Path, other: Path) -> None:
    """Makes `file` a hard link to `other`, if they are equal and the file system has such links."""
    link = file.with_name(f"{file.name}.link")
    with contextlib.suppress(OSError):
        if not other.is_symlink() and filecmp.cmp(file, other, shallow=False):
            link.hardlink_to(other)
            link.replace(file)


def list_bundled(folder: str) -> dict[str, Path]:
    """The files of a bundled folder, by name without the extension."""
    package = Path(__file__).resolve().parents[1]
    root = package / "bundled" if (package / "bundled").is_dir() else package.parents[1]
    return {path.stem: path for path in sorted((root / folder).iterdir()) if path.is_file()}

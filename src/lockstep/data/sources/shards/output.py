"""The --output of `lockstep pack`: one job writes to it, it gets all the shards or none, and others' files stay."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from lockstep.data.sources.shards.finding import INFO, is_data
from lockstep.errors import UsageError, some
from lockstep.files import aside, claimed, discard, fresh_folder, read_json, sync, writing

REMEDY = "Make room, or give another --output."
_MOVING = ".moving.json"  # a copy of INFO, which stays behind while files are moved one by one


def _clear_up(folder: Path) -> None:
    """Removes all that an unfinished pack wrote."""
    partial = aside(folder)
    if (partial / _MOVING).exists():
        shards = [name for split in read_json(partial / _MOVING)["splits"].values() for name in split["filenames"]]
        for name in (*shards, INFO):
            if not (partial / name).exists():
                (folder / os.path.basename(name)).unlink(missing_ok=True)
        (partial / _MOVING).unlink()
    discard(partial)


def _move_beside_others(partial: Path, folder: Path) -> None:
    """INFO goes first, so that a reader misses any shard that a kill kept from following."""
    names = [INFO, *(file.name for file in partial.glob("*.tar"))]
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise UsageError(f"Something else has written {some(taken, 3)} to {folder}. Give another --output.")
    copy = aside(partial / _MOVING)
    copy.write_bytes((partial / INFO).read_bytes())
    sync(copy)
    copy.rename(partial / _MOVING)
    for name in names:
        (partial / name).rename(folder / name)
    sync(folder)
    (partial / _MOVING).unlink()


def _publish(partial: Path, folder: Path) -> None:
    for path in (*partial.iterdir(), partial):
        sync(path)
    try:
        partial.rename(folder)  # which takes the place of nothing but an empty folder
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        _move_beside_others(partial, folder)
    sync(folder.parent)


def _require_free(folder: Path) -> None:
    """Notes may lie there. Other data would be hidden by INFO, or be taken for shards."""
    is_free = folder.is_dir() and not any(path.is_dir() or is_data(path.name) for path in folder.iterdir())
    if folder.exists() and not is_free:
        raise UsageError(f"--output {folder} exists, and is not an empty folder. Give another, or remove it.")


@contextlib.contextmanager
def shards_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, whose files are in `folder` if the block succeeds."""
    with claimed(folder, folder.with_name(f".{folder.name}.lock")):
        with writing(folder, REMEDY):
            _clear_up(folder)
            _require_free(folder)
            partial = fresh_folder(aside(folder))
        try:
            yield partial
            with writing(folder, REMEDY):
                _publish(partial, folder)
        finally:
            _clear_up(folder)

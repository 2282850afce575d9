"""Writes a command's output: whole or not at all, through links, and into pipes and devices."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lockstep.files import atomic_file, writing
from lockstep.recognition import remember

_MOST_LINKS = 40  # as Linux allows


def _descriptor(path: Path) -> int | None:
    """The number of the open file that a path such as /dev/stdout stands for."""
    own_descriptors = os.path.realpath("/dev/fd")
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == own_descriptors:
            return int(path.name)
        if not os.path.islink(path):
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special or _descriptor(path) is not None


def writing_output(path: object) -> contextlib.AbstractContextManager[None]:
    return writing(path, "Make room, or give another file.")


@contextlib.contextmanager
def _streamed(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch, "output")
        yield whole
        sys.stdout.flush()
        descriptor = _descriptor(path)
        # Opening /dev/stdout anew would empty the file that the shell has sent it to.
        with open(whole, "rb") as source, open(path if descriptor is None else os.dup(descriptor), "wb") as target:
            shutil.copyfileobj(source, target)


@contextlib.contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to, whose content goes to `path` if the block succeeds."""
    with contextlib.ExitStack() as stack:
        with writing_output(path):
            place = _streamed(path) if is_stream(path) else atomic_file(Path(os.path.realpath(path)))
            partial = stack.enter_context(place)
        yield partial
        with writing_output(path):
            remember(partial)
            stack.close()


def write_output(path: Path, text: str) -> None:
    with output_file(path) as partial, writing_output(path):
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json_output(path: Path, value: Any) -> None:
    write_output(path, json.dumps(value, indent=1) + "\n")

"""Lists the images in a folder, and counts what it passes over."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from lockstep.data.decode import has_image_extension, looks_like_image
from lockstep.data.reading import LeftOut
from lockstep.errors import UsageError, some

Entry = os.DirEntry[str]

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}
_NEVER_OPENED = (".txt", ".json", ".xml", ".csv", ".md", ".yaml", ".npy")
# Nobody takes these for images, so they are counted with no warning.
_NO_IMAGES = {"", ".txt", ".json", ".jsonl", ".xml", ".csv", ".tsv", ".md", ".yaml", ".yml", ".html", ".log", ".py"}


def _is_hidden(entry: Entry) -> bool:
    return entry.name.startswith(".") or entry.name.lower() in _CLUTTER


def _all_entries(folder: str) -> list[Entry]:
    try:
        with os.scandir(folder) as found:
            return sorted(found, key=lambda entry: entry.name)
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error


def entries(folder: str) -> list[Entry]:
    return [entry for entry in _all_entries(folder) if not _is_hidden(entry)]


def is_folder(entry: Entry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def subfolders(folder: str) -> list[str]:
    """For a search, so a folder that cannot be listed has none."""
    try:
        return [entry.path for entry in entries(folder) if is_folder(entry)]
    except UsageError:
        return []


def holds_images(folder: str) -> bool:
    """Itself, and not in folders below."""
    return any(has_image_extension(entry.name) for entry in entries(folder))


def is_image(entry: Entry) -> bool:
    if has_image_extension(entry.name):
        return True
    try:
        if entry.name.endswith(_NEVER_OPENED) or not entry.is_file():
            return False
        with open(entry.path, "rb") as file:
            return looks_like_image(file.read(16))
    except OSError:
        return False


def lineage(folder: str) -> frozenset[str]:
    """The real paths of `folder` and of every folder that it is in."""
    real = Path(folder).resolve()
    return frozenset(map(str, (real, *real.parents)))


class Walk:
    def __init__(self) -> None:
        self._hidden = 0
        self._loops = 0
        self._by_extension: Counter[str] = Counter()

    def entries(self, folder: str) -> list[Entry]:
        """The folders and images in `folder`."""
        kept = []
        for entry in _all_entries(folder):
            if _is_hidden(entry):
                self._hidden += 1
            elif is_folder(entry) or is_image(entry):
                kept.append(entry)
            else:
                self._by_extension[os.path.splitext(entry.name)[1].lower()] += 1
        return kept

    def images(self, folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
        """Follows links, except those that lead to a folder that this one is in."""
        if os.path.realpath(folder) in above:
            self._loops += 1
            return
        above |= lineage(folder)
        for entry in self.entries(folder):
            if is_folder(entry):
                yield from self.images(entry.path, f"{prefix}{entry.name}/", above)
            else:
                yield prefix + entry.name

    def _files(self, reason: str, *, may_be_images: bool) -> LeftOut:
        counts = [pair for pair in self._by_extension.most_common() if (pair[0] not in _NO_IMAGES) == may_be_images]
        listed = some([f"{count:,} {extension or 'with no extension'}" for extension, count in counts])
        return LeftOut(sum(count for _, count in counts), f"files {reason} ({listed})", warns=may_be_images)

    @property
    def left_out(self) -> list[LeftOut]:
        return [
            self._files("in formats that are not read", may_be_images=True),
            self._files("that are not images", may_be_images=False),
            LeftOut(self._hidden, "hidden or system files and folders"),
            LeftOut(self._loops, "links to a folder above them"),
        ]

"""Finds the files that a table names: by ids with no extension, and in a folder beside the table."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from lockstep.data.decode import has_image_extension
from lockstep.data.sources.split_words import is_training, split_word
from lockstep.data.sources.walking import subfolders
from lockstep.errors import UsageError, some

_MOST_FOLDERS_SEARCHED = 32
_LEAST_SHARE_FOUND = 0.9


class Locator:
    def __init__(self, root: str, *, takes_ids: bool = False) -> None:
        self.root = root
        self.takes_ids = takes_ids
        self._extensions: dict[str, dict[str, str]] = {}  # by folder and stem; several are joined by spaces

    def is_path(self, cell: str) -> bool:
        if has_image_extension(cell) or (cell and os.path.isfile(os.path.join(self.root, cell))):
            return True
        return self.takes_ids and bool(self._extensions_of(cell))

    def _extensions_of(self, identifier: str) -> str:
        folder, _, stem = identifier.replace("\\", "/").rpartition("/")
        if folder not in self._extensions:
            found: dict[str, str] = {}
            try:
                names = os.listdir(os.path.join(self.root, folder))
            except OSError:
                names = []
            for name in filter(has_image_extension, names):
                own_stem, _, extension = name.rpartition(".")
                found[own_stem] = f"{found[own_stem]} {extension}" if own_stem in found else extension
            self._extensions[folder] = found
        return self._extensions[folder].get(stem, "") if stem else ""

    def completed(self, cell: str) -> str | None:
        """The path of the file that a cell with no image's extension names."""
        if cell and os.path.isfile(os.path.join(self.root, cell)):
            return cell
        extensions = sorted(self._extensions_of(cell).split())
        if len(extensions) > 1:
            raise UsageError(
                f"{os.path.join(self.root, cell)} may be any of {some([f'{cell}.{end}' for end in extensions])}. "
                "Write the extension in the table, or keep one."
            )
        return f"{cell}.{extensions[0]}" if extensions else None


def _is_for_another_split(folder: str, table: Path) -> bool:
    """test/1.png is not the 1.png of train.csv. The rows of val.csv, though, may be cut from either."""
    own = split_word(table.stem)
    other = split_word(os.path.relpath(folder, table.parent))
    if own is None or other is None or own[:3] == other[:3]:
        return False
    return is_training(own) or own.startswith("test")


def folder_beside(table: Path, count_found: Callable[[str], int], wanted: int) -> str | None:
    """The folder, up to two levels below the table's own, that holds nearly all of `wanted` images."""
    children = subfolders(str(table.parent))[:_MOST_FOLDERS_SEARCHED]
    holding = _holding(children, table, lambda folder: count_found(folder) >= _LEAST_SHARE_FOUND * wanted)
    if not holding:
        deeper = [folder for child in children for folder in subfolders(child)][:_MOST_FOLDERS_SEARCHED]
        holding = _holding(deeper, table, lambda folder: count_found(folder) >= _LEAST_SHARE_FOUND * wanted)
    if len(holding) > 1:
        raise UsageError(f"The images of {table} may be those in {' or '.join(holding)}. Name one with --image-root.")
    return holding[0] if holding else None


def _holding(folders: Sequence[str], table: Path, holds: Callable[[str], bool]) -> list[str]:
    """If some of them are named for the table's own split, only those."""
    holding = [folder for folder in folders if not _is_for_another_split(folder, table) and holds(folder)]
    own = (split_word(table.stem) or "-")[:3]
    named = [folder for folder in holding if (split_word(os.path.relpath(folder, table.parent)) or "")[:3] == own]
    return named or holding

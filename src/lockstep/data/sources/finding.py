"""Finds the file that a table's row names: by its path, by the longest end of its path, or by its bare id."""

import contextlib
import contextvars
import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from lockstep.data.decode import has_array_extension, has_image_extension
from lockstep.data.samples import FileStore
from lockstep.data.sources.folders import Exclusion, list_images, subfolders
from lockstep.data.sources.masks import are_masks
from lockstep.data.sources.split_names import is_training, split_word
from lockstep.support.errors import UsageError, some

_MOST_FOLDERS_SEARCHED = 32
_LEAST_SHARE_FOUND = 0.9
_FILES_LOOKED_FOR = 32
_BETWEEN_FOLDERS = re.compile(r"[/\\]+|\?d=")  # the last is in Label Studio's links to local files
_UPLOAD = re.compile(r".*/upload/\d+/[0-9a-f]{8}-")  # what Label Studio puts before the name of a file that it is given


def _split_path(path: str) -> tuple[list[str], str]:
    """Its folders and its stem, from the end; and its extension, if that is an image's."""
    if not path.isascii():
        path = unicodedata.normalize("NFC", path)
    extension = ""
    if has_image_extension(path) or has_array_extension(path):
        path, _, extension = path.rpartition(".")
    return [part for part in reversed(_BETWEEN_FOLDERS.split(path)) if part != "."] or [""], extension.lower()


class PathIndex:
    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(paths)
        self._folders: set[str] = set()  # the names of those that hold files
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        # A million files may share a name, so namesakes are indexed by their next folder when first asked for.
        self._by_folder: dict[tuple[str, ...], dict[str, list[int]]] = {}
        for place, path in enumerate(self.paths):
            parts, _ = _split_path(path)
            self._by_stem[parts[0]].append(place)
            self._folders.update(parts[1:2])

    def _narrow(self, places: list[int], end: Sequence[str], folder: str) -> list[int]:
        """Those of `places`, which all have that end, that have `folder` before it."""
        if (key := tuple(end)) not in self._by_folder:
            groups = defaultdict(list)
            for place in places:
                groups["".join(_split_path(self.paths[place])[0][len(end) : len(end) + 1])].append(place)
            if len(places) == 1:
                return groups[folder]
            self._by_folder[key] = groups
        return self._by_folder[key].get(folder, [])

    def find(self, cell: str) -> list[int]:
        """The places of the paths that share the longest end with `cell`."""
        parts, extension = _split_path(cell)
        places = self._by_stem.get(parts[0], [])
        for length in range(1, len(parts) if places else 0):
            if narrower := self._narrow(places, parts[:length], parts[length]):
                places = narrower
            elif length == 1 and parts[1] in self._folders:
                return []  # dog/1.jpg is not a cat/1.jpg that was deleted
            else:
                break
        if extension:
            places = [place for place in places if self.paths[place].lower().endswith(f".{extension}")]
        if not places and (plain := _UPLOAD.sub("", unquote(cell))) != cell:
            return self.find(plain)
        return places


_indices: contextvars.ContextVar[dict[Exclusion, PathIndex] | None] = contextvars.ContextVar("indices", default=None)


@contextlib.contextmanager
def sharing_indices() -> Iterator[None]:
    """A folder is listed once for all the tables that are read meanwhile, and anew for any later ones."""
    shared = _indices.get()
    token = _indices.set({} if shared is None else shared)
    try:
        yield
    finally:
        _indices.reset(token)


def _index_folder(exclusion: Exclusion) -> PathIndex:
    shared = _indices.get()
    assert shared is not None
    if exclusion not in shared:
        shared[exclusion] = PathIndex(list_images(exclusion.root, exclusion)[0])
    return shared[exclusion]


def _is_for_another_split(folder: str, table: Path) -> bool:
    """test/1.png is not the 1.png of train.csv. The rows of val.csv, though, may be cut from either."""
    own = split_word(table.stem)
    other = split_word(os.path.relpath(folder, table.parent))
    if own is None or other is None or own[:3] == other[:3]:
        return False
    return is_training(own) or own.startswith("test")


def _keep_own_split(places: Sequence[str], table: Path) -> list[str]:
    """If some of these folders are named for the table's own split, only those."""
    if (own := split_word(table.stem)) is None:
        return list(places)
    places = [folder for folder in places if not _is_for_another_split(folder, table)]
    named = [folder for folder in places if (split_word(os.path.relpath(folder, table.parent)) or "")[:3] == own[:3]]
    return named or places


class Search:
    """Of all that lies under a root."""

    def __init__(self, table: Path, root: str, exclude: str | None) -> None:
        self.table = table
        self.root = root
        self.exclusion = Exclusion(exclude, root)
        self._keep_own_split = functools.lru_cache(1024)(functools.partial(_keep_own_split, table=table))

    def find_all(self, cell: str) -> list[str]:
        """From the root."""
        index = _index_folder(self.exclusion)
        places = index.find(cell) if cell else []
        paths = [index.paths[place] for place in places[:_MOST_FOLDERS_SEARCHED]]
        folders = tuple(f"{self.root}/{path.rpartition('/')[0]}" for path in paths)
        kept = self._keep_own_split(folders)
        return [path for path, folder in zip(paths, folders, strict=True) if folder in kept]

    def find(self, cell: str) -> str | None:
        found = self.find_all(cell)
        if len(found) > 1:
            first, second = (os.path.join(self.root, path) for path in found[:2])
            raise UsageError(
                f"In {self.table}, {cell[:80]!r} may be {first} or {second}. Name the folder of the right ones with "
                "--image-root, leave the others out with --exclude, or write longer paths."
            )
        return found[0] if found else None

    def find_folder(self, count_found: Callable[[str], int], wanted: int, *, top: str | None = None) -> str | None:
        """The folder, up to two levels below `top` or the root, that holds nearly all of `wanted` images."""
        level = [top or self.root]
        holding: list[str] = []
        for _ in range(2):
            level = [child for folder in level for child in subfolders(folder) if not self.exclusion.covers(child)]
            level = level[:_MOST_FOLDERS_SEARCHED]
            holding = [folder for folder in level if count_found(folder) >= _LEAST_SHARE_FOUND * wanted]
            if holding := _keep_own_split(holding, self.table):
                break
        if len(holding) > 1:
            holding = [folder for folder in holding if not are_masks(folder)] or holding
        if len(holding) > 1:
            raise UsageError(
                f"The images of {self.table} may be those in {' or '.join(holding)}. Name one with --image-root."
            )
        return holding[0] if holding else None


class Locator:
    """Tells which cells name an image in one folder. With `searches`, those under it count too."""

    def __init__(self, root: str, search: Search, *, takes_ids: bool = False, searches: bool = False) -> None:
        self.root = root
        self.search = search
        self.takes_ids = takes_ids
        self._searches = searches
        self._extensions: dict[str, dict[str, str]] = {}  # by folder and stem; several are joined by spaces

    def is_path(self, cell: str) -> bool:
        if has_image_extension(cell) or (cell and os.path.isfile(os.path.join(self.root, cell))):
            return True
        return (self.takes_ids and bool(self._extensions_of(cell))) or (
            self._searches and bool(self.search.find_all(cell))
        )

    def _extensions_of(self, identifier: str) -> str:
        folder, _, stem = identifier.replace("\\", "/").rpartition("/")
        if folder not in self._extensions:
            found: dict[str, str] = {}
            try:
                names = os.listdir(os.path.join(self.root, folder))
            except OSError:
                names = []
            for name in filter(has_image_extension, names):
                if not self.search.exclusion.covers(os.path.join(self.root, folder, name)):
                    own_stem, _, extension = name.rpartition(".")
                    found[own_stem] = f"{found[own_stem]} {extension}" if own_stem in found else extension
            self._extensions[folder] = found
        return self._extensions[folder].get(stem, "") if stem else ""

    def complete_path(self, cell: str) -> str | None:
        """The path of the file in this folder that a cell with no image's extension names."""
        if cell and os.path.isfile(os.path.join(self.root, cell)):
            return cell
        extensions = sorted(self._extensions_of(cell).split())
        if len(extensions) > 1:
            raise UsageError(
                f"{os.path.join(self.root, cell)} may be any of {some([f'{cell}.{end}' for end in extensions])}. "
                f"Write the extension in the table, or leave one out, as with --exclude '*.{extensions[-1]}'."
            )
        return f"{cell}.{extensions[0]}" if extensions else None


def _search_each(store: FileStore, search: Search) -> FileStore:
    """A store at the search's root. It is `store` itself if the search finds nothing that was missing."""
    moved = FileStore(search.root, store.location)
    moved.lines = store.lines
    prefix = "" if store.root == search.root else os.path.relpath(store.root, search.root)
    cell_of: dict[str, str] = {}  # by the file that it led to
    has_found = False
    for cell in map(store.relative_path, range(len(store))):
        path = os.path.join(prefix, cell)
        if not os.path.exists(os.path.join(store.root, cell)) and (found := search.find(cell)):
            path = found
            has_found = True
        other = cell_of.setdefault(path, cell)
        if other != cell and _split_path(other)[0] != _split_path(cell)[0]:
            raise UsageError(
                f"In {store.location}, both {other[:80]!r} and {cell[:80]!r} lead to "
                f"{os.path.join(search.root, path)}. Restore the file that is missing, or remove its row."
            )
        moved.append(path)
    return moved if has_found else store


def find_files(store: FileStore, search: Search, *, is_root_given: bool, has_strays: bool) -> FileStore:
    """`store` has the paths as the table gives them. `has_strays` says that some are known to lie elsewhere."""
    step = max(len(store) // _FILES_LOOKED_FOR, 1)
    names = [store.relative_path(row) for row in (*range(0, len(store), step), len(store) - 1)]

    def count_found(folder: str) -> int:
        return sum(os.path.exists(os.path.join(folder, name)) for name in names)

    if not (count_found(store.root) or is_root_given or has_strays):
        store.root = search.find_folder(count_found, wanted=len(names)) or store.root
    missing = [name for name in names if not os.path.exists(os.path.join(store.root, name))]
    return _search_each(store, search) if has_strays or any(map(search.find_all, missing)) else store

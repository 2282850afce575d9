"""The index of a data set: where each image is, what its label is, and how the source was read.

It is held in arrays. Python objects would cost about a hundred bytes each, and every forked worker would come to own a
copy of them as their reference counts change.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import os
import unicodedata
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash
from scipy import sparse

from lockstep.data.labels import CLASS_LABELS, UNLABELLED, Interpreted, LabelKind
from lockstep.support.errors import UsageError
from lockstep.support.machine import parallel_map

_MOST_DENSE_CELLS = 1 << 24

_SAMPLED_CONTENTS = 64


@dataclass(frozen=True)
class Coded:
    spellings: list[str]
    codes: np.ndarray  # for each row, its place in `spellings`

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Coded":
        coder = Coder()
        for row, cell in enumerate(cells):
            coder.add(cell, row)
        return coder.coded()

    def first_row(self, code: int) -> int:
        return int(np.argmax(self.codes == code))


class Coder:
    """Numbers the cells as they first appear."""

    def __init__(self) -> None:
        self.first_lines: list[int] = []  # of each spelling, for messages
        self._code_of: dict[str, int] = {}
        self._codes = array("i")

    def add(self, cell: str, line: int) -> None:
        code = self._code_of.get(cell)
        if code is None:
            code = self._code_of[cell] = len(self._code_of)
            self.first_lines.append(line)
        self._codes.append(code)

    def coded(self) -> Coded:
        return Coded(list(self._code_of), np.asarray(self._codes))


class TagRows:
    """Stands in for an int8 array of 0, 1 and UNLABELLED, with a row an image. NumPy makes it that array if need be."""

    ndim = 2

    def __init__(self, table: Any) -> None:
        self.table: Any = table.table if isinstance(table, TagRows) else sparse.csr_array(table, dtype=np.int8)
        self.shape: tuple[int, int] = self.table.shape

    @classmethod
    def of_pairs(cls, rows: np.ndarray, tags: np.ndarray, shape: tuple[int, int]) -> "TagRows":
        """A pair may be given twice."""
        return cls(sparse.csr_array((np.ones(len(rows), bool), (rows, tags)), shape=shape))

    @classmethod
    def of_lists(cls, lists: Sequence[Sequence[int]], width: int) -> "TagRows":
        rows = np.repeat(np.arange(len(lists)), [len(own) for own in lists])
        return cls.of_pairs(rows, np.fromiter(itertools.chain.from_iterable(lists), np.int64), (len(lists), width))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        """One row is an array."""
        if np.ndim(rows) == 0 and not isinstance(rows, slice):
            return self.table[[rows]].toarray()[0]
        return TagRows(self.table[np.arange(len(self))[rows] if isinstance(rows, slice) else rows])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.table.toarray().astype(dtype or np.int8, copy=False)

    def tolist(self) -> list[list[int]]:
        return self.table.toarray().tolist()

    def cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, the tag and the value of each that is not 0, row by row."""
        rows = np.repeat(np.arange(len(self)), np.diff(self.table.indptr))
        return rows, self.table.indices.astype(np.int64), self.table.data

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the tag of each 1."""
        rows, tags, values = self.cells()
        return rows[values > 0], tags[values > 0]

    def sum(self, axis: int) -> np.ndarray:
        """Of the ones."""
        return np.bincount(self.pairs()[1 - axis], minlength=self.shape[1 - axis])

    def unknown_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        rows, tags, values = self.cells()
        return rows[values < 0], tags[values < 0]

    def count_unknown(self, axis: int) -> np.ndarray:
        return np.bincount(self.unknown_pairs()[1 - axis], minlength=self.shape[1 - axis])

    def with_unknown(self, rows: np.ndarray, tags: np.ndarray) -> "TagRows":
        """Those cells are 0 so far."""
        return TagRows(self.table - TagRows.of_pairs(rows, tags, self.shape).table) if len(rows) else self

    def any(self, axis: int) -> np.ndarray:
        return self.sum(axis) > 0


def join_rows(first: Any, second: Any) -> Any:
    """Of labels of any kind."""
    if isinstance(first, TagRows):
        return TagRows(sparse.vstack([first.table, TagRows(second).table]))
    return np.concatenate([first, second])


def dense_bytes(labels: Any) -> Iterator[bytes]:
    """Those of labels of any kind as one array, in pieces."""
    length = max(_MOST_DENSE_CELLS // max(int(np.prod(labels.shape[1:])), 1), 1)
    for start in range(0, len(labels), length):
        yield np.asarray(labels[start : start + length]).tobytes()


@dataclass(frozen=True)
class LeftOut:
    count: int
    what: str  # follows the count, and gives the reason: "files in formats that are not read"
    warns: bool = False  # the user may well have meant these to be used

    def __str__(self) -> str:
        return f"{self.count:,} {self.what}"


@dataclass(frozen=True, kw_only=True)
class Reading:
    facts: tuple[str, ...] = ()  # phrases, such as "labels in the column 'species'"
    left_out: tuple[LeftOut, ...] = ()
    hint: str = ""  # a sentence on another reading, for an error if this one gives nothing to train on
    has_class_folders: bool = False  # whose names may be indices, unlike those that a data set declares
    first_label: int | None = None  # as the flag gave it
    label_header: str = ""  # of the label column, if neither that header nor the user says that it holds classes
    label_ids: tuple[str, ...] | None = None  # the number that stood for each class, unless that was its index
    columns: tuple[str, ...] = ()  # the headers of a table
    doubt_of_unlabelled: str = ""  # why its rows with no label may have one after all
    corrections: int = 0  # of --corrections that hold for it
    relabelled: tuple[int, ...] = ()  # the store's rows whose labels those changed
    is_cut: bool = False  # Lockstep cut it from the other split, in a way that may leave a class on one side

    def with_facts(self, *facts: str) -> "Reading":
        return dataclasses.replace(self, facts=(*self.facts, *facts))

    def leaving_out(self, *left_out: LeftOut) -> "Reading":
        return dataclasses.replace(self, left_out=(*self.left_out, *(part for part in left_out if part.count)))


NOTHING_TO_SAY = Reading()


_is_settled = contextvars.ContextVar("is_settled", default=False)


@contextlib.contextmanager
def settle_reading(applies: bool = True) -> Iterator[None]:
    """For work that has begun, whose fingerprint holds it to the reading that it began with.

    Nothing is doubted, and no default is chosen anew from the data.
    """
    token = _is_settled.set(applies or is_settled())
    try:
        yield
    finally:
        _is_settled.reset(token)


def is_settled() -> bool:
    return _is_settled.get()


def doubt(message: str) -> None:
    """Stops where the data has a second reading. If it returns, the caller goes on with the first."""
    if not is_settled():
        raise UsageError(message)


def file_version(path: str) -> tuple[int, bytes]:
    """Its size, and what any edit or replacement changes. An archive can set only the modification time."""
    try:
        status = os.stat(path)
    except OSError:
        return -1, b"missing "
    return status.st_size, b"%d %d %d " % (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


class Shards(Protocol):
    """The numbered files that a store's images lie in, which may be far away."""

    def of_rows(self, rows: np.ndarray) -> np.ndarray: ...

    @property
    def most_at_once(self) -> int | None:
        """How many this machine has room for. None if it has them all."""

    def copy(self, numbers: Sequence[int], *, sparing: Sequence[int], waits: bool) -> None:
        """To this machine, in place of any but those to be spared."""


class Store(Protocol):
    """Holds images by row. Subclass this, to inherit the parts that have a default."""

    location: str
    root: str = ""  # the folder that its paths start from
    can_be_cached: bool = True  # false if `digests` cannot see an edit
    shards: Shards | None = None

    @property
    def is_streamed(self) -> bool:
        """Whether it is too large for this machine, so that every read may go over the network."""
        return self.shards is not None and self.shards.most_at_once is not None

    def name(self, row: int) -> str:
        """What the user would call this image."""

    def where(self, row: int) -> str:
        """Where the user would look to mend this row."""
        return self.name(row)

    def read(self, row: int) -> bytes | np.ndarray:
        """The encoded file, or RGB pixels. Raises OSError if there is neither."""

    def read_ahead(self, rows: np.ndarray) -> None:
        """Says that these are about to be read, for a store that fetches many faster than one by one."""
        return None

    def content_hashes(self, rows: np.ndarray) -> np.ndarray | None:
        """Those of `identity.content_hashes`, if they are known without reading."""
        return None

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        """Two hashes: one that survives a copy to another machine, and one that any edit changes."""

    def content(self, row: int) -> bytes:
        """What a fingerprint covers of a row. It must be the same in every launch."""
        return bytes(self.read(row))

    def paths(self, rows: np.ndarray) -> Iterator[str] | None:
        """Each image's path or file name, as the source gives it. None if its images have no names of their own."""
        return None


class FileStore(Store):
    """Files under one root."""

    def __init__(self, root: str, location: str) -> None:
        self.root = root
        self.location = location
        # All paths, end to end. That of a row runs from `_ends[row]` to `_ends[row + 1]`.
        self._text = bytearray()
        self._ends = array("q", [0])
        # By row, for those that `digests` has seen. An id is the same by any path or link to a file.
        self.sizes = np.zeros(0, np.uint32)
        self.file_ids = np.zeros(0, np.uint64)
        self.lines = array("i")  # of each row in its table, where messages need them

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, relative_path: str) -> None:
        self._text += relative_path.encode("utf-8", "surrogateescape")
        self._ends.append(len(self._text))

    def relative_path(self, row: int) -> str:
        return self._text[self._ends[row] : self._ends[row + 1]].decode("utf-8", "surrogateescape")

    def name(self, row: int) -> str:
        return os.path.join(self.root, self.relative_path(row))

    def where(self, row: int) -> str:
        return f"{self.location}, line {self.lines[row]} ({self.relative_path(row)})" if self.lines else self.name(row)

    def paths(self, rows: np.ndarray) -> Iterator[str]:
        return map(self.relative_path, np.ascontiguousarray(rows).data)  # Python's own integers index faster

    def _path_on_disk(self, row: int) -> str:
        path = self.name(row)
        if not path.isascii() and not os.path.exists(path):
            # macOS spells accents differently from the editors that lists are typed in.
            relative = self.relative_path(row)
            spellings = (os.path.join(self.root, unicodedata.normalize(form, relative)) for form in ("NFC", "NFD"))
            path = next(filter(os.path.exists, spellings), path)
        return path

    def read(self, row: int) -> bytes:
        with open(self._path_on_disk(row), "rb", buffering=0) as file:
            return file.read()

    def _status(self, row: int) -> tuple[bytes, bytes]:
        """A file's part in each of the digests."""
        size, version = file_version(self.name(row))
        if size < 0:  # stored fingerprints hold that size even for a file that is found under another spelling
            _, version = file_version(self._path_on_disk(row))
        if size > 0:
            self.sizes[row] = min(size, 2**32 - 1)
            self.file_ids[row] = xxhash.xxh3_64_intdigest(version, size)
        return f"{self.relative_path(row)}\0{size}\0".encode("utf-8", "surrogateescape"), version

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        if len(self.sizes) < len(self):
            self.sizes = np.zeros(len(self), np.uint32)
            self.file_ids = np.zeros(len(self), np.uint64)
        portable = xxhash.xxh3_128()
        local = xxhash.xxh3_128(os.fsencode(os.path.realpath(self.root)))
        # Threads hide the latency of a network file system.
        for identity, changed in parallel_map(self._status, rows, threads=4, chunk=1024):
            portable.update(identity)
            local.update(changed)
        return portable.hexdigest(), local.hexdigest()


class ArrayStore(Store):
    """Pixels in memory, as (N, H, W) or (N, H, W, 3) bytes."""

    def __init__(self, pixels: np.ndarray, location: str) -> None:
        self.pixels = np.ascontiguousarray(pixels)
        self.location = location

    def name(self, row: int) -> str:
        return f"{self.location}#{row}"

    def read(self, row: int) -> bytes | np.ndarray:
        image = self.pixels[row]
        if image.ndim == 3:
            return image
        return np.repeat(image[..., None], 3, axis=2)

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        # The first covers every pixel, which leaves no edit for the second to see.
        return xxhash.xxh3_128_hexdigest(self.pixels.tobytes() + rows.tobytes()), ""


@dataclass
class Samples:
    """Rows of a store, with their labels. Class labels index `classes`; `kind` says what any others mean.

    `numbered` says that the source gave numbers and not names, so that `classes` only spells them.
    """

    store: Store
    rows: np.ndarray
    labels: np.ndarray
    classes: list[str]
    numbered: bool = False
    kind: LabelKind = CLASS_LABELS
    reading: Reading = NOTHING_TO_SAY
    groups: Coded | None = None  # by the store's rows, as --group-column has them
    folds: Coded | None = None  # likewise, of a column of folds
    columns: Mapping[str, Coded] = dataclasses.field(default_factory=dict)  # likewise, the others that were kept

    @classmethod
    def of(cls, store: Store, labels: "np.ndarray | array[int]", classes: list[str]) -> "Samples":
        """Every row of `store`, with class labels."""
        return cls(
            store, rows=np.arange(len(labels), dtype=np.int32), labels=np.asarray(labels, np.int32), classes=classes
        )

    @classmethod
    def unlabelled(cls, store: Store, count: int) -> "Samples":
        return cls.of(store, np.full(count, UNLABELLED), [])

    @classmethod
    def coded(cls, store: Store, codes: np.ndarray, *, interpreted: Interpreted, kind: LabelKind) -> "Samples":
        """Every row of `store`. `codes` says which of the interpreted spellings each has."""
        return cls(
            store,
            rows=np.arange(len(codes), dtype=np.int32),
            labels=interpreted.labels[codes],
            classes=interpreted.classes,
            numbered=interpreted.numbered,
            kind=kind,
        )

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        return self.store.name(int(self.rows[index]))

    def read(self, index: int) -> bytes | np.ndarray:
        return self.store.read(int(self.rows[index]))

    def read_ahead(self, indices: np.ndarray) -> None:
        self.store.read_ahead(self.rows[indices])

    @property
    def lacks_label(self) -> np.ndarray:
        return self.kind.missing(self.labels)

    @property
    def unknown_cells(self) -> int:
        return self.kind.count_unknown(self.labels)

    def take(self, indices: np.ndarray) -> "Samples":
        return dataclasses.replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def without(self, is_left_out: np.ndarray, what: str, *, warns: bool = False) -> "Samples":
        """`what` follows their count, as in `LeftOut`."""
        if not is_left_out.any():
            return self
        example = self.store.where(int(self.rows[is_left_out.argmax()]))
        left_out = LeftOut(int(is_left_out.sum()), f"{what}, such as {example}", warns)
        return dataclasses.replace(self.take(np.flatnonzero(~is_left_out)), reading=self.reading.leaving_out(left_out))

    def without_empty_classes(self) -> "Samples":
        """Numbered ones stay, since their gaps mean something."""
        if self.kind.holds != "class" or self.numbered:
            return self
        present = np.unique(self.labels[~self.lacks_label])
        labels = np.where(self.lacks_label, self.labels, np.searchsorted(present, self.labels)).astype(np.int32)
        return dataclasses.replace(self, labels=labels, classes=[self.classes[place] for place in present])

    def joined(self, other: "Samples") -> "Samples":
        """`other` is of the same store and classes."""
        rows = np.concatenate([self.rows, other.rows])
        return dataclasses.replace(self, rows=rows, labels=join_rows(self.labels, other.labels))

    def places_of(self, part: "Samples") -> np.ndarray:
        """The indices, among these, of a part that was taken from them."""
        order = np.argsort(self.rows)
        return order[np.searchsorted(self.rows, part.rows, sorter=order)]

    @functools.cached_property
    def _name_hashes(self) -> np.ndarray:
        return np.fromiter((hash(self.name(index)) for index in range(len(self))), np.int64, len(self))

    def counts_among(self, names: Collection[str]) -> dict[str, tuple[int, int]]:
        """For each class or label of the images with these names: how many they are, and how many it has in all."""
        totals = self.kind.counts(self.labels, len(self.classes))
        if totals is None:
            return {}
        chosen = np.isin(self._name_hashes, [hash(name) for name in names])
        counts = self.kind.counts(self.labels[chosen], len(self.classes))
        assert counts is not None
        return {self.classes[place]: (int(counts[place]), int(totals[place])) for place in np.flatnonzero(counts)}

    def spread(self, count: int) -> np.ndarray:
        """Up to `count` evenly spaced indices."""
        return np.linspace(0, len(self) - 1, min(count, len(self))).astype(np.int64)

    @functools.cached_property
    def _digests(self) -> tuple[str, str]:
        return self.store.digests(self.rows)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for the same data anywhere: covers names, sizes, labels, and the contents of a few images."""
        portable, _ = self._digests
        digest = xxhash.xxh3_128(portable.encode())
        for piece in dense_bytes(self.labels):
            digest.update(piece)
        digest.update(ascii(self.classes).encode())
        for index in self.spread(_SAMPLED_CONTENTS):
            try:
                digest.update(self.store.content(int(self.rows[index])))
            except OSError:
                continue
        return digest.hexdigest()

    @property
    def stamp(self) -> str:
        """Changes whenever a file does."""
        return "".join(self._digests)


# A source's splits by name, each read only when asked for. A source with no splits has one, called "all".
Splits = dict[str, Callable[[], Samples]]
WHOLE = "all"

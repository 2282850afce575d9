"""Reads a shard once to keep where each image lies, and from then on reads images by their offsets."""

import contextlib
import itertools
import json
import os
import posixpath
import re
import tarfile
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from lockstep.data.decode import has_image_extension
from lockstep.data.samples import Shards, Store
from lockstep.storage.shard_cache import PlacedFile, ShardCache, fetch_ranges
from lockstep.support.errors import RunError, UsageError, brief
from lockstep.support.files import atomic_file, writing

FORMAT_VERSION = 1
LABEL_KINDS = ("cls", "txt", "json")
_LARGEST_LABEL_BYTES = 1 << 20
_COMPRESSION_MARKS = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz and zstd
_HIDDEN = re.compile(r"\..+|__MACOSX|__\w+__")  # macOS's own files, and WebDataset's
_NOTES = ("readme.txt", "license.txt")

_RECENT_BYTES = 64 << 20
_LARGEST_GAP_BYTES = 8192  # between two images that one request fetches; headers and labels lie there

# Images that were fetched by themselves, by their hash.
_recent: OrderedDict[int, bytes] = OrderedDict()
_recent_lock = threading.Lock()


def compression_error(name: str) -> UsageError:
    return UsageError(
        f"{name} is a compressed shard, which cannot be read by offset. Decompress each to a plain .tar, with gunzip, "
        "unxz or unzstd. The images are compressed already, so it will hardly grow. If it is an archive of class "
        "folders, give that one file as --data."
    )


def label_kind(member: str) -> str | None:
    extension = member.rpartition(".")[2].lower()
    return extension if extension in LABEL_KINDS and "." in member else None


def is_hidden(member: str) -> bool:
    return any(_HIDDEN.fullmatch(part) for part in member.split("/"))


def _stem(member: str) -> str:
    return member.rpartition(".")[0]


def _first_word(member: str) -> str:
    """WebDataset's key: the name up to the first dot after its folders."""
    folder, slash, name = member.rpartition("/")
    return folder + slash + name.partition(".")[0]


def sample_keys(images: list[str], labels: list[str]) -> dict[str, str]:
    """By member. a.v2.jpg goes with a.v2.cls, and where there is none such, a.input.jpg goes with a.cls."""
    paired = set(map(_stem, images)) & set(map(_stem, labels))
    return {name: _stem(name) if _stem(name) in paired else _first_word(name) for name in (*images, *labels)}


class ShardIndex(NamedTuple):
    members: list[str]  # of the images, in the shard's order
    keys: list[str]
    labels: list[dict[str, str]]  # each image's texts, by their ending
    places: np.ndarray  # each image's offset, size and hash


@dataclass
class _Members:
    images: list[str] = field(default_factory=list)
    places: list[tuple[int, int, int]] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)


def _text(content: bytes, member: str, shard: str) -> str:
    try:
        return content.decode("utf-8-sig").strip()
    except UnicodeError:
        raise UsageError(f"{member} in {shard} is not UTF-8 text. Write the shard again with it as UTF-8.") from None


def _contents(tar: tarfile.TarFile, shard: str) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    for member in tar:
        if (
            member.isdir()
            or is_hidden(member.name)
            or not (has_image_extension(member.name) or label_kind(member.name))
        ):
            continue
        if not member.isreg() or member.issparse():
            raise UsageError(f"{member.name} in {shard} is no plain file. Pack it with `tar -h --hard-dereference`.")
        if label_kind(member.name) and member.size > _LARGEST_LABEL_BYTES:
            raise UsageError(f"{member.name} in {shard} is over the limit of 1 MB for a label. Leave it out.")
        content = tar.extractfile(member)
        assert content is not None
        yield member, content.read()


def _read_members(file: IO[bytes], shard: str, size: int) -> _Members:
    found = _Members()
    with tarfile.open(fileobj=file, mode="r|") as tar:
        for member, content in _contents(tar, shard):
            if label_kind(member.name):
                found.labels[member.name] = _text(content, member.name, shard)
            else:
                found.images.append(member.name)
                found.places.append((member.offset_data, member.size, xxhash.xxh3_64_intdigest(content)))
        # tarfile takes a cut or a damaged header for the end, where a whole file has nothing but zeros left.
        rest = tar.fileobj.read(tarfile.BLOCKSIZE)
        if size < tar.offset + 2 * tarfile.BLOCKSIZE or any(rest):
            raise tarfile.ReadError("it ends early")
    return found


def _by_kind(texts: dict[str, str]) -> dict[str, str]:
    """A lone output.cls counts as cls. Several of a kind, such as fine.cls and coarse.cls, keep their endings."""
    kinds = [ending.rpartition(".")[2] for ending in texts]
    return {
        kind if kinds.count(kind) == 1 else ending: text
        for kind, (ending, text) in zip(kinds, texts.items(), strict=True)
    }


def scan(file: IO[bytes], shard: str, size: int) -> ShardIndex:
    """`file` is buffered."""
    if file.peek(8).startswith(_COMPRESSION_MARKS):  # type: ignore[attr-defined]
        raise compression_error(shard)
    try:
        found = _read_members(file, shard, size)
    except tarfile.TarError as error:
        raise UsageError(
            f"The shard {shard} is truncated or damaged: {brief(error)}. Copy or write it again."
        ) from None
    keys = sample_keys(found.images, list(found.labels))
    labels: dict[str, dict[str, str]] = {keys[image]: {} for image in found.images}
    for member, text in found.labels.items():
        key = keys[member]
        if key in labels:
            labels[key][member.removeprefix(f"{key}.").lower()] = text
        elif member.lower() not in _NOTES:
            raise UsageError(f"The sample {key} in {shard} has {member}, and no image. Add one, or remove it.")
    labels = {key: _by_kind(texts) for key, texts in labels.items()}
    own_keys = [keys[image] for image in found.images]
    places = np.array(found.places, np.uint64).reshape(-1, 3)
    return ShardIndex(found.images, own_keys, [labels[key] for key in own_keys], places)


def _digest(places: np.ndarray, text: bytes) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(places.tobytes() + text, FORMAT_VERSION)], np.uint64)


def read_index(path: Path) -> ShardIndex | None:
    """None if it is missing, damaged or of another version."""
    with contextlib.suppress(SafetensorError, OSError, KeyError):
        stored = load_file(path)
        text = stored["text"].tobytes()
        if stored["digest"] == _digest(stored["places"], text):
            members, keys, labels = json.loads(text)
            return ShardIndex(members, keys, labels, stored["places"])
    return None


def write_index(path: Path, index: ShardIndex) -> None:
    text = json.dumps([index.members, index.keys, index.labels]).encode()
    stored = {"places": index.places, "text": np.frombuffer(text, np.uint8), "digest": _digest(index.places, text)}
    with writing(path, "Give --cache-dir a folder with more room."), atomic_file(path) as partial:
        save_file(stored, partial, metadata={"format_version": str(FORMAT_VERSION)})


def _remember(found: dict[int, bytes]) -> None:
    with _recent_lock:
        _recent.update(found)
        held = sum(map(len, _recent.values()))
        while held > _RECENT_BYTES:
            held -= len(_recent.popitem(last=False)[1])


class ShardStore(Store, Shards):
    root = "/"

    def __init__(self, location: str, files: Sequence[PlacedFile], cache: ShardCache | None) -> None:
        self.location = location
        self.shards = self
        self._files = files
        self._cache = cache
        self._local_paths = [str(cache.path(file)) if cache else file.path for file in files]
        # Each row's member, folder and path with zeros between them, end to end, as a FileStore has its paths.
        self._text = bytearray()
        self._ends = array("q", [0])
        self._places = array("Q")  # four a row: the shard, the offset, the size and the hash

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, shard: int, member: str, place: Sequence[int], *, folder: str, path: str) -> None:
        """`path` is the image's in the source that was packed, from its `folder`. Both are empty if it is unknown."""
        self._text += f"{member}\0{folder}\0{path}".encode("utf-8", "surrogatepass")
        self._ends.append(len(self._text))
        self._places.extend((shard, *place))

    def _columns(self, rows: np.ndarray) -> np.ndarray:
        return np.frombuffer(self._places, np.uint64).reshape(-1, 4)[rows].T

    def _texts(self, row: int) -> list[str]:
        return self._text[self._ends[row] : self._ends[row + 1]].decode("utf-8", "surrogatepass").split("\0", 2)

    def where(self, row: int) -> str:
        return f"{self._files[self._places[4 * row]].name}/{self._texts(row)[0]}"

    def name(self, row: int) -> str:
        _, folder, path = self._texts(row)
        return posixpath.join(folder, path) if path else self.where(row)

    def paths(self, rows: np.ndarray) -> Iterator[str]:
        return (self._texts(row)[2] or self.where(row) for row in rows.tolist())

    def origin(self, row: int) -> tuple[str, str]:
        """The folder and the path that it keeps if it is packed again."""
        member, folder, path = self._texts(row)
        return folder, path or member

    def content(self, row: int) -> bytes:
        return self._places[4 * row + 2 : 4 * row + 4].tobytes()  # the size and the hash stand for it

    def content_hashes(self, rows: np.ndarray) -> np.ndarray:
        _, _, sizes, hashes = self._columns(rows)
        return hashes * (sizes > 0)

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        # The first covers every image's bytes, which leaves no edit for the second to see.
        return xxhash.xxh3_128_hexdigest(self.content_hashes(rows).tobytes()), ""

    def _from_disk(self, shard: int, offset: int, size: int) -> bytes | None:
        try:
            descriptor = os.open(self._local_paths[shard], os.O_RDONLY)
            try:
                return os.pread(descriptor, size, offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            if self._cache:
                return None
            raise RunError(f"Cannot read the shard {self._files[shard].name}: {error.strerror}. Restore it.") from None

    def read(self, row: int) -> bytes:
        shard, offset, size, expected = self._places[4 * row : 4 * row + 4]
        content = self._from_disk(shard, offset, size) if size else b""
        if content is not None and xxhash.xxh3_64_intdigest(content) == expected:
            return content
        if self._cache:
            if (recent := _recent.get(expected)) is not None:
                return recent
            (content,) = fetch_ranges(self._files[shard], [(offset, offset + size)])
            if xxhash.xxh3_64_intdigest(content) == expected:
                _remember({expected: content})
                return content
        raise RunError(f"{self.where(row)} has changed since its shard was indexed. Run the command again.")

    def read_ahead(self, rows: np.ndarray) -> None:
        if self._cache is None:
            return
        wanted = sorted({tuple(place) for place in self._columns(rows).T.tolist() if place[2]})
        for shard, places in itertools.groupby(wanted, key=lambda place: place[0]):
            lacking = [place[1:] for place in places if place[3] not in _recent]
            if lacking and not os.path.exists(self._local_paths[shard]):
                self._fetch_together(self._files[shard], lacking)

    def _fetch_together(self, file: PlacedFile, places: list[tuple[int, ...]]) -> None:
        """`places` has an offset, a size and a hash for each image, in order."""
        runs: list[list[tuple[int, ...]]] = []
        end = -_LARGEST_GAP_BYTES
        for offset, size, _ in places:
            # A gap that is large beside the image would be most of what is fetched.
            if offset - end >= min(_LARGEST_GAP_BYTES, 2 * size + 2048) or not runs:
                runs.append([])
            runs[-1].append((offset, size))
            end = offset + size
        pieces = fetch_ranges(file, [(run[0][0], sum(run[-1])) for run in runs])
        images = [
            bytes(memoryview(piece)[offset - run[0][0] :][:size])
            for run, piece in zip(runs, pieces, strict=True)
            for offset, size in run
        ]
        _remember({xxhash.xxh3_64_intdigest(image): image for image in images})

    def of_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._columns(rows)[0].astype(np.int64)

    @property
    def most_at_once(self) -> int | None:
        if self._cache is None or sum(file.size for file in self._files) <= self._cache.budget_bytes:
            return None
        return self._cache.budget_bytes // max(file.size for file in self._files)

    def copy(self, numbers: Sequence[int], *, sparing: Sequence[int], waits: bool) -> None:
        if self._cache is None:
            return
        copy = self._cache.copy if waits else self._cache.copy_in_background
        copy([self._files[number] for number in numbers], sparing=[self._files[number] for number in sparing])

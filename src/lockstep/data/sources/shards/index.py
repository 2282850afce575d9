"""Reads a shard once, and keeps where each image lies, a hash of it, and the labels beside it."""

import contextlib
import json
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from lockstep.data.decode import has_image_extension
from lockstep.errors import UsageError, brief
from lockstep.files import atomic_file, writing

FORMAT_VERSION = 1
LABEL_KINDS = ("cls", "txt", "json")
_LARGEST_LABEL_BYTES = 1 << 20
_COMPRESSION_MARKS = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz and zstd
_HIDDEN = re.compile(r"\..+|__MACOSX|__\w+__")  # macOS's own files, and WebDataset's
_NOTES = ("readme.txt", "license.txt")


def compressed(name: str) -> UsageError:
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
        raise compressed(shard)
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

"""RefCLIP's annotation files: photos, phrases and, for scoring alone, boxes."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lockstep.data.samples import FileStore, Samples
from lockstep.errors import UsageError, suggestion
from lockstep.files import read_json

_PUNCTUATION = re.compile(r"""[.,'!?"()*#:;]""")
_PHOTO_NAMES = ("COCO_train2014_{:012d}.jpg", "{:d}.jpg")
_STAND_IN_BOX = (0, 0, 1, 1)


def words_of(phrase: str) -> list[str]:
    return _PUNCTUATION.sub("", phrase.lower()).replace("-", " ").replace("/", " ").split()


@dataclass
class Referrals:
    """The entries of a split. Entry i has the phrases from `starts[i]` to before `starts[i + 1]`."""

    photos: Samples
    photo_of: np.ndarray
    boxes: np.ndarray  # (left, top, right, bottom); a stand-in where none is wanted
    starts: np.ndarray
    phrases: np.ndarray

    def __len__(self) -> int:
        return len(self.photo_of)

    @property
    def fingerprint(self) -> str:
        text = "\0".join(self.phrases).encode("utf-8", "backslashreplace")
        parts = (self.photos.fingerprint.encode(), self.photo_of.tobytes(), self.starts.tobytes(), self.boxes.tobytes())
        return xxhash.xxh3_128_hexdigest(b"".join((*parts, text)))


class Annotations:
    def __init__(self, path: Path, image_root: str | None) -> None:
        self.path = path
        self.root = image_root or str(path.parent)
        self.content = read_json(path)
        if not isinstance(self.content, dict) or not self.splits:
            raise UsageError(f'{path} must map split names to lists of {{"iid": ..., "bbox": [...], "refs": [...]}}.')

    @property
    def splits(self) -> list[str]:
        return [name for name, entries in self.content.items() if isinstance(entries, list)]

    def entries(self, split: str, flag: str) -> list[tuple[str, Any]]:
        """With each one's place, for messages. `a+b` joins two splits."""
        names = [split] if split in self.splits else split.split("+")  # a split's own name may have a plus
        found = []
        for name in names:
            if name not in self.splits:
                raise UsageError(
                    f"{self.path} has no split {name}.{suggestion(name, self.splits)} "
                    f"Give {flag} one of: {', '.join(self.splits)}."
                )
            found += [(f"{self.path}, {name}[{index}]", entry) for index, entry in enumerate(self.content[name])]
        if not found:
            raise UsageError(f"The split {split} of {self.path} is empty. Give another as {flag}.")
        return found

    def all_phrases(self) -> list[str]:
        """Of every split. Malformed entries are passed over, and reported when their split is read."""
        phrases = []
        for split in self.splits:
            for entry in self.content[split]:
                if isinstance(entry, dict) and isinstance(entry.get("refs"), list):
                    phrases += [phrase for phrase in entry["refs"] if isinstance(phrase, str)]
        return phrases

    def _photo(self, entry: dict[str, Any], where: str, known: dict[str, int]) -> str:
        if isinstance(entry.get("file_name"), str):
            names = [entry["file_name"], entry["file_name"].replace("\\", "/")]
        elif type(entry.get("iid")) is int and "file_name" not in entry:
            names = [pattern.format(entry["iid"]) for pattern in _PHOTO_NAMES]
        else:
            raise UsageError(f'{where} needs a whole number as "iid", or a path as "file_name".')
        for name in names:
            if name in known or os.path.isfile(os.path.join(self.root, name)):
                return name
        raise UsageError(
            f"{where}: there is no {' or '.join(dict.fromkeys(names))} in {self.root}. Check --image-root."
        )

    def read(self, split: str, flag: str, with_boxes: bool, most: int | None = None) -> Referrals:
        """Without `with_boxes`, no box is even looked at."""
        store = FileStore(self.root, self.root)
        known: dict[str, int] = {}  # the photos' numbers, by file name
        photo_of = []
        boxes = []
        starts = [0]
        phrases: list[str] = []
        for where, entry in self.entries(split, flag)[:most]:
            if not isinstance(entry, dict):
                raise UsageError(f'{where} must be an object with "iid" or "file_name", and "refs".')
            name = self._photo(entry, where, known)
            if name not in known:
                known[name] = len(known)
                store.append(name)
            photo_of.append(known[name])
            boxes.append(_box(entry, where) if with_boxes else _STAND_IN_BOX)
            phrases += _phrases(entry, where)
            starts.append(len(phrases))
        return Referrals(
            photos=Samples.unlabelled(store, len(store)),
            photo_of=np.array(photo_of),
            boxes=np.array(boxes, np.float32),
            starts=np.array(starts),
            phrases=np.array(phrases),
        )


def _phrases(entry: dict[str, Any], where: str) -> list[str]:
    refs = entry.get("refs")
    if not isinstance(refs, list) or not refs or not all(isinstance(phrase, str) for phrase in refs):
        raise UsageError(f'{where} needs "refs": a list of one phrase or more.')
    for phrase in refs:
        if not words_of(phrase):
            raise UsageError(f"{where} has the empty phrase {phrase!r}. Write words, or remove it.")
    return refs


def _is_box(box: list[Any]) -> bool:
    if len(box) != 4 or not all(type(value) in (int, float) and math.isfinite(value) for value in box):
        return False
    width, height = box[2:]
    return width > 0 and height > 0


def _box(entry: dict[str, Any], where: str) -> list[float]:
    """As (left, top, right, bottom)."""
    box = entry.get("bbox")
    if not isinstance(box, list) or not _is_box(box):
        raise UsageError(f'{where} needs "bbox": [x, y, width, height] to be scored, and has {box!r}.')
    left, top, width, height = box
    return [left, top, left + width, top + height]

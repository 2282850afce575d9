"""RefCLIP's annotation files, its words, the cache of a frozen detector's outputs, and the batches made of them."""

import math
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save

from lockstep.data.batches import Batch, Fault, with_replacement
from lockstep.data.decode import Unreadable, open_picture
from lockstep.data.draws import Stream, uniform
from lockstep.data.sampler import samples_at
from lockstep.data.samples import FileStore, Samples
from lockstep.support.errors import UsageError, suggestion
from lockstep.support.files import atomic_file, open_text, read_json, writing

_PUNCTUATION = re.compile(r"""[.,'!?"()*#:;]""")
_PHOTO_NAMES = ("COCO_train2014_{:012d}.jpg", "{:d}.jpg")
_STAND_IN_BOX = (0, 0, 1, 1)

SPECIAL = ("PAD", "UNK", "CLS")  # in capitals, which no lower-cased word can match
_PADDING = 0
UNKNOWN = 1

FORMAT_VERSION = 1
_HASH_BYTES = 8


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


class Vocabulary:
    def __init__(self, words: Sequence[str], max_tokens: int) -> None:
        self.words = list(words)
        self.max_tokens = max_tokens
        self._ids = {word: index for index, word in enumerate(words)}

    @classmethod
    def of(cls, phrases: Iterable[str], max_tokens: int) -> "Vocabulary":
        words = {word for phrase in phrases for word in words_of(phrase)}
        return cls([*SPECIAL, *sorted(words)], max_tokens)

    def unknown_words(self, phrase: str) -> list[str]:
        return [word for word in words_of(phrase) if word not in self._ids]

    def encode(self, phrases: Iterable[str]) -> np.ndarray:
        """(phrases, tokens) ids, padded with zeros to the longest of them."""
        rows = [[self._ids.get(word, UNKNOWN) for word in words_of(phrase)[: self.max_tokens]] for phrase in phrases]
        longest = max(map(len, rows), default=0)
        padded = [row + [_PADDING] * (longest - len(row)) for row in rows]
        return np.array(padded, np.int64).reshape(len(rows), longest)  # two dimensions, even with no phrases


def read_word_vectors(path: Path, words: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """A row for each of `words`, and the words that the file lacks, whose rows are zero."""
    wanted = {word: index for index, word in enumerate(words) if word not in SPECIAL}
    vectors = None
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if vectors is None:
                fields = line.split()
                if not fields or (len(fields) == 2 and all(field.isdecimal() for field in fields)):
                    continue  # word2vec's header of two counts
                vectors = np.zeros((len(words), len(fields) - 1), np.float32)
            # Most lines are not wanted, so only the start is split to find the word.
            start = line[:200].split(None, 1)
            if not start or start[0] not in wanted:
                continue
            fields = line.split()
            width = vectors.shape[1]
            if len(fields) > width + 1 and not _is_number(fields[1]):
                continue  # glove.840B has entries such as "at name@domain.com"
            if len(fields) != width + 1 or not width or not all(map(_is_number, fields[1:])):
                raise UsageError(f"{path}, line {number} is not a word and {width} numbers. Is the file whole?")
            vectors[wanted.pop(fields[0])] = fields[1:]
    found_none = len(wanted) == len(words) - len(SPECIAL)
    if vectors is None or found_none:
        raise UsageError(f"--word-vectors {path} has none of the phrases' words. Give a file in GloVe's text format.")
    return vectors, list(wanted)


def _is_number(text: str) -> bool:
    try:
        return bool(np.isfinite(float(text)))
    except ValueError:
        return False


@dataclass
class DetectionCache:
    """Holds the photos numbered below `room`. Files are named by the photo's content, so an edit is never missed."""

    folder: Path | None = None
    room: int = 0

    def path_for(self, number: int, photo: bytes) -> Path | None:
        if self.folder is None or number >= self.room:
            return None
        return self.folder / f"{xxhash.xxh3_128_hexdigest(photo)}.v{FORMAT_VERSION}"


def read_detections(path: Path | None) -> dict[str, torch.Tensor] | None:
    """None if they are absent or damaged, and so have to be computed."""
    if path is None:
        return None
    try:
        content = path.read_bytes()
        payload = content[:-_HASH_BYTES]
        checksum = content[-_HASH_BYTES:]
        if not payload or xxhash.xxh3_64_digest(payload) != checksum:
            return None
        return load(payload)
    except (OSError, SafetensorError):
        return None


def write_detections(path: Path, detections: dict[str, torch.Tensor]) -> None:
    payload = save(detections)
    remedy = "Lower --detector-cache-gb, or give --cache-dir a folder with more room."
    with writing(path, remedy), atomic_file(path) as partial:
        partial.write_bytes(payload + xxhash.xxh3_64_digest(payload))


@dataclass
class _Loaded:
    """What has been read for one batch so far."""

    photos: dict[int, dict[str, Any]] = field(default_factory=dict)  # by the photo's number
    faults: list[Fault] = field(default_factory=list)


@dataclass
class _Phrases:
    referrals: Referrals
    vocabulary: Vocabulary
    cache: DetectionCache

    def lost_by_class(self, unreadable: Collection[str]) -> dict[str, tuple[int, int]]:
        return {}

    def shared_bytes(self, count: int) -> int:
        return 0  # photos and detections differ in size, and go through a pipe

    def _read_photo(self, number: int) -> dict[str, Any]:
        content = bytes(self.referrals.photos.read(number))
        path = self.cache.path_for(number, content)
        cached = read_detections(path)
        pixels = None if cached else open_picture(content).pixels()
        return {"detections": cached, "pixels": pixels, "path": path}

    def _load_photo(self, entry: int, loaded: _Loaded) -> None:
        """Adds the entry's photo to `loaded`, or else adds its fault and raises Unreadable."""
        number = int(self.referrals.photo_of[entry])
        if number in loaded.photos:
            return
        try:
            loaded.photos[number] = self._read_photo(number)
        except (Unreadable, OSError) as fault:
            loaded.faults.append((self.referrals.photos.name(number), str(fault)))
            raise Unreadable from fault

    def _batch(self, entries: np.ndarray, phrases: np.ndarray, loaded: _Loaded) -> Batch:
        numbers = self.referrals.photo_of[entries]
        return {
            "tokens": torch.from_numpy(self.vocabulary.encode(self.referrals.phrases[phrases])),
            "photo_ids": torch.from_numpy(numbers),
            "photo_numbers": numbers,
            "photos": loaded.photos,
            "faults": loaded.faults,
        }


@dataclass
class TrainPhrases(_Phrases):
    """One of each entry's phrases an epoch. Training never sees a box."""

    seed: int

    def __len__(self) -> int:
        return len(self.referrals)

    def load(self, epoch: int, positions: np.ndarray) -> Batch:
        loaded = _Loaded()

        def load_entry(entry: int) -> int:
            self._load_photo(entry, loaded)
            return entry

        wanted = samples_at(positions, size=len(self), seed=self.seed, epoch=epoch)
        entries = np.array(
            [
                with_replacement(load_entry, entry, position=position, size=len(self), seed=self.seed, epoch=epoch)
                for entry, position in zip(wanted, positions, strict=True)
            ]
        )
        starts = self.referrals.starts[entries]
        phrase_counts = self.referrals.starts[entries + 1] - starts
        draws = uniform(self.seed, epoch, stream=Stream.PHRASE, positions=positions)[:, 0]
        phrases = starts + (draws * phrase_counts).astype(np.int64)
        return self._batch(entries, phrases, loaded)


@dataclass
class EvalPhrases(_Phrases):
    """Every phrase is a sample."""

    def __len__(self) -> int:
        return len(self.referrals.phrases)

    def entry_of(self, phrases: Any) -> Any:
        return np.searchsorted(self.referrals.starts, phrases, side="right") - 1

    def load(self, indices: np.ndarray) -> Batch:
        loaded = _Loaded()
        readable = []
        for index in indices:
            try:
                self._load_photo(self.entry_of(index), loaded)
            except Unreadable:
                continue
            readable.append(index)
        kept = np.array(readable, np.int64)
        entries = self.entry_of(kept)
        boxes = torch.from_numpy(self.referrals.boxes[entries])
        return self._batch(entries, kept, loaded) | {"indices": kept, "boxes": boxes}

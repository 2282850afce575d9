"""What a loader worker does for grounding: phrases, with each photo's cached detections or else its pixels."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lockstep.data.batches import Batch, Fault, with_replacement
from lockstep.data.decode import Unreadable, open_picture
from lockstep.data.draws import Stream, uniform
from lockstep.data.sampler import samples_at
from lockstep.tasks.grounding.data.detections import DetectionCache, read_detections
from lockstep.tasks.grounding.data.referring import Referrals
from lockstep.tasks.grounding.data.vocabulary import Vocabulary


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

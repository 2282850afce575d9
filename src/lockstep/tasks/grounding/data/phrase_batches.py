"""What a loader worker does for grounding: phrases, with each photo's cached detections or else its pixels."""

from dataclasses import dataclass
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
class _Phrases:
    referrals: Referrals
    vocabulary: Vocabulary
    cache: DetectionCache

    def shared_bytes(self, count: int) -> int:
        return 0  # photos and detections differ in size, and go through a pipe

    def _load_photo(self, entry: int, photos: dict[int, dict[str, Any]], faults: list[Fault]) -> int:
        number = int(self.referrals.photo_of[entry])
        try:
            if number not in photos:
                content = bytes(self.referrals.photos.read(number))
                path = self.cache.path_for(number, content)
                cached = read_detections(path)
                pixels = None if cached else open_picture(content).pixels()
                photos[number] = {"detections": cached, "pixels": pixels, "path": path}
        except (Unreadable, OSError) as fault:
            faults.append((self.referrals.photos.name(number), str(fault)))
            raise Unreadable from fault
        return entry

    def _batch(self, entries: np.ndarray, phrases: np.ndarray, photos: dict[int, Any], faults: list[Fault]) -> Batch:
        numbers = self.referrals.photo_of[entries]
        return {
            "tokens": torch.from_numpy(self.vocabulary.encode(self.referrals.phrases[phrases])),
            "photo_ids": torch.from_numpy(numbers),
            "photo_numbers": numbers,
            "photos": photos,
            "faults": faults,
        }


@dataclass
class TrainPhrases(_Phrases):
    """One of each entry's phrases an epoch. No box comes near it."""

    seed: int

    def __len__(self) -> int:
        return len(self.referrals)

    def load(self, epoch: int, positions: np.ndarray) -> Batch:
        photos: dict[int, Any] = {}
        faults: list[Fault] = []
        wanted = zip(samples_at(positions, len(self), self.seed, epoch), positions, strict=True)
        entries = np.array(
            [
                with_replacement(
                    lambda e: self._load_photo(e, photos, faults), entry, position, len(self), self.seed, epoch
                )
                for entry, position in wanted
            ]
        )
        starts, ends = self.referrals.starts[entries], self.referrals.starts[entries + 1]
        draws = uniform(self.seed, epoch, Stream.PHRASE, positions)[:, 0]
        return self._batch(entries, starts + (draws * (ends - starts)).astype(np.int64), photos, faults)


@dataclass
class EvalPhrases(_Phrases):
    """Every phrase is a sample."""

    def __len__(self) -> int:
        return len(self.referrals.phrases)

    def entry_of(self, phrases: Any) -> Any:
        return np.searchsorted(self.referrals.starts, phrases, side="right") - 1

    def load(self, indices: np.ndarray) -> Batch:
        photos: dict[int, Any] = {}
        faults: list[Fault] = []
        readable = []
        for index in indices:
            try:
                self._load_photo(self.entry_of(index), photos, faults)
            except Unreadable:
                continue
            readable.append(index)
        kept = np.array(readable, np.int64)
        boxes = torch.from_numpy(self.referrals.boxes[self.entry_of(kept)])
        return self._batch(self.entry_of(kept), kept, photos, faults) | {"indices": kept, "boxes": boxes}

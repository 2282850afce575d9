"""Adds images with no label to those of training. The teacher's answer stands in for their label."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch
import xxhash

from lockstep.config.settings import SourceSettings, TrainSettings
from lockstep.console import log
from lockstep.data.batches import TrainImages
from lockstep.data.cache import training_cache
from lockstep.data.overlap import Sketch, overlap_with
from lockstep.data.samples import Samples, Store
from lockstep.data.sources.opening import open_images
from lockstep.errors import UsageError
from lockstep.tasks.images.caches import Caches

Read = Callable[[int], bytes | np.ndarray]


class _Chained(Store):
    """Several sets, end to end. Each is read through its own cache, if it has one."""

    def __init__(self, parts: list[Samples], readers: list[Read]) -> None:
        self.location = " and ".join(part.store.location for part in parts)
        self._parts = parts
        self._readers = readers
        self._starts = np.cumsum([0, *map(len, parts)])

    def _place(self, row: int) -> tuple[int, int]:
        part = int(np.searchsorted(self._starts, row, side="right")) - 1
        return part, row - int(self._starts[part])

    def name(self, row: int) -> str:
        part, index = self._place(row)
        return self._parts[part].name(index)

    def read(self, row: int) -> bytes | np.ndarray:
        part, index = self._place(row)
        return self._readers[part](index)

    def content(self, row: int) -> bytes:
        return b""  # the parts' fingerprints cover their files, and a cache's bytes depend on the decoder

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        return xxhash.xxh3_128_hexdigest("".join(part.fingerprint for part in self._parts).encode()), ""


def _targets_and_share(rows: torch.Tensor, *, targets_of: Callable[..., torch.Tensor], is_flat: bool) -> torch.Tensor:
    """The last column says how much of an image is unlabelled, and so is mixed as the targets are."""
    share = rows[:, -1:].float()
    targets = targets_of(rows[:, 0] if is_flat else rows[:, :-1])
    return torch.cat([targets * (1 - share), share], dim=1)


def completed_targets(targets: torch.Tensor, taught: torch.Tensor) -> torch.Tensor:
    """Of those of `with_unlabelled`. `taught` has the teacher's answers, as targets."""
    return targets[:, :-1] + targets[:, -1:] * taught


def with_unlabelled(images: TrainImages, asked: TrainSettings, *, caches: Caches, val: Samples) -> TrainImages:
    options = SourceSettings(cache_dir=asked.cache_dir, endpoint_url=asked.endpoint_url)
    added = [samples for samples in open_images([str(asked.unlabelled)], options, ()) if len(samples)]
    if not added:
        raise UsageError(f"There are no images in --unlabelled {asked.unlabelled}. Check the path.")
    if described := overlap_with(tuple(map(Sketch.of, added)), val).described(val):
        log.warning(f"{described} are also in --unlabelled. Their labels stay unseen, but new images may score lower.")
    labelled = images.samples
    readers: list[Read] = [(images.cache or labelled).read]
    for samples in added:
        if caches.short_side is None:
            readers.append(samples.read)
        else:
            intensity = images.preprocessing.intensity
            readers.append(training_cache(samples, caches.kind, caches.short_side, asked.cache_dir, intensity).read)
    count = len(labelled) + sum(map(len, added))
    known = np.asarray(labelled.labels).reshape(len(labelled), -1)
    rows = np.zeros((count, known.shape[1] + 1), known.dtype)
    rows[: len(labelled), :-1] = known
    rows[len(labelled) :, -1] = 1
    store = _Chained([labelled, *added], readers)
    return dataclasses.replace(
        images,
        samples=Samples(store, np.arange(count, dtype=np.int32), labels=rows, classes=labelled.classes),
        cache=None,
        labelled=labelled,
        targets_of=functools.partial(
            _targets_and_share, targets_of=images.targets_of, is_flat=labelled.labels.ndim == 1
        ),
    )

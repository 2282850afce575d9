"""Images with no label. A teacher answers for them in training, or else they join the head fit."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import xxhash

from lockstep.config.settings import SourceSettings, TrainSettings
from lockstep.data import identity
from lockstep.data.batches import TrainImages
from lockstep.data.image_cache import training_cache
from lockstep.data.overlap import Sketch, find_shared_images
from lockstep.data.samples import Samples, Store
from lockstep.data.sources.opening import open_images
from lockstep.support.console import log
from lockstep.support.errors import UsageError
from lockstep.tasks.images.training_data import Caches

Read = Callable[[int], bytes | np.ndarray]


def open_unlabelled(asked: TrainSettings) -> list[Samples]:
    if not asked.unlabelled:
        return []
    options = SourceSettings(cache_dir=asked.cache_dir, endpoint_url=asked.endpoint_url, corrections=asked.corrections)
    added = [samples for samples in open_images([asked.unlabelled], options, ()) if len(samples)]
    if not added:
        raise UsageError(f"There are no images in --unlabelled {asked.unlabelled}. Check the path.")
    return added


def leave_out_copies(parts: Sequence[Samples], others: Sequence[Samples], what: str) -> list[Samples]:
    """`what` names the `others`."""
    kept = []
    for samples in parts:
        is_copy = np.any([find_shared_images(other, samples, Sketch.of(other)).certain for other in others], axis=0)
        if is_copy.any():
            log.info(f"{is_copy.sum():,} unlabelled images of {samples.store.location} are {what}, and are left out.")
        kept.append(samples.take(np.flatnonzero(~is_copy)))
    return [samples for samples in kept if len(samples)]


def choose_for_propagation(parts: Sequence[Samples], labelled: Sequence[Samples], most: int) -> list[Samples]:
    """At most `most` in all, and none that is labelled or has no file."""
    total = sum(map(len, parts))
    if total > most:
        log.info(f"The head fit takes {most:,} of the {total:,} unlabelled images.")
        parts = [samples.take(samples.spread(len(samples) * most // total)) for samples in parts]
    met = np.array([identity.NO_CONTENT], np.uint64)
    distinct = []
    for samples in parts:  # a table's blank rows are often among the images of --unlabelled too
        hashes = identity.content_hashes(samples)
        distinct.append(samples.take(np.flatnonzero(~np.isin(hashes, met))))
        met = np.concatenate([met, hashes])
    return leave_out_copies([samples for samples in distinct if len(samples)], labelled, "labelled too")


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


def _targets_unless_marked(
    rows: torch.Tensor, *, targets_of: Callable[..., torch.Tensor], is_flat: bool
) -> torch.Tensor:
    """The last column marks the unlabelled images."""
    return targets_of(rows[:, 0] if is_flat else rows[:, :-1]).where(rows[:, -1:] == 0, torch.nan)


def add_for_teacher(images: TrainImages, added: Sequence[Samples], asked: TrainSettings, caches: Caches) -> TrainImages:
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
        has_unknown=True,
        targets_of=functools.partial(
            _targets_unless_marked, targets_of=images.targets_of, is_flat=labelled.labels.ndim == 1
        ),
    )

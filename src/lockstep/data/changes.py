"""Tells a resumed run of edits to its images that the fingerprint, which reads only a few of them, misses."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

from lockstep.console import log
from lockstep.data.samples import Samples
from lockstep.machine import parallel_map

MOST_BYTES = 1 << 30
MOST_IMAGES = 200_000
_WEIGHED_IMAGES = 32
_NOT_HASHED = ""


def _content(samples: Samples, index: int) -> bytes:
    try:
        return samples.store.content(int(samples.rows[index]))
    except OSError:
        return b""


def _estimated_bytes(samples: Samples) -> float:
    sizes = [len(_content(samples, index)) for index in samples.spread(_WEIGHED_IMAGES)]
    return len(samples) * float(np.mean(sizes)) if sizes else 0.0


def _contents(splits: Sequence[Samples]) -> str:
    """A hash of every image, unless reading them all would hold up the start."""
    if sum(map(len, splits)) > MOST_IMAGES or sum(map(_estimated_bytes, splits)) > MOST_BYTES:
        return _NOT_HASHED
    digest = xxhash.xxh3_128()
    for samples in splits:
        for content in parallel_map(functools.partial(_content, samples), range(len(samples)), threads=4, chunk=16):
            digest.update(content)
    return digest.hexdigest()


def reviewed(splits: Sequence[Samples], before: Mapping[str, str]) -> Mapping[str, str]:
    """What a checkpoint keeps of these images. Warns if they are not those that `before` was made from."""
    watched = [samples for samples in splits if samples.store.can_be_cached]  # the others' stamps see no edit
    stamp = xxhash.xxh3_128_hexdigest("".join(samples.stamp for samples in watched).encode())
    if before.get("stamp") == stamp:
        return before
    contents = _contents(watched)
    if before and _NOT_HASHED in (contents, before["contents"]):
        log.warning(
            "The image files were copied, moved or changed since the checkpoint was saved, and are too many to compare "
            "in full. If any has changed, the run will not end as an unbroken one would."
        )
    elif before and contents != before["contents"]:
        log.warning(
            "The run's data has changed since the checkpoint was saved: some images have other contents. It continues "
            "on the new ones, so it will not end as an unbroken run would. Its best model so far is scored again."
        )
    return {"stamp": stamp, "contents": contents}

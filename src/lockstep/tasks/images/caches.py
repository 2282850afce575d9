"""Chooses and opens a run's caches."""

from dataclasses import dataclass

from lockstep.config.settings import TrainSettings
from lockstep.data.cache import BUDGET_BYTES, CachePart, ImageCache, Survey, open_cache, training_cache
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.samples import Samples
from lockstep.errors import UsageError
from lockstep.tasks.images.defaults import default_cache_size


@dataclass(frozen=True)
class Caches:
    kind: str
    short_side: int | None = None
    train: ImageCache | None = None
    val: ImageCache | None = None


def _cache_kind(asked: TrainSettings, train: Samples, *, survey: Survey, short_side: int) -> str:
    if not train.store.can_be_cached:
        if asked.cache not in ("auto", "off") or asked.cache_size:
            raise UsageError("Your own data= cannot be cached, since a change to it cannot be seen. Give cache='off'.")
        return "off"
    if asked.cache != "auto":
        return asked.cache
    if train.store.is_streamed:
        return "off"  # the disk has no room for the shards, so a cache would break their budget
    if asked.transform and not asked.cache_size:
        return "off"  # a cache shrinks the images, which would change what a crop of a fixed size shows
    return survey.best_cache(short_side)


def open_caches(
    asked: TrainSettings,
    train: Samples,
    val: Samples,
    *,
    pool: Samples | None,
    preprocessing: Preprocessing,
    survey: Survey,
) -> Caches:
    """If both splits are of a `pool`, that is what is cached."""
    short_side = asked.cache_size or default_cache_size(preprocessing, survey, asked)
    kind = _cache_kind(asked, train, survey=survey, short_side=short_side)
    if kind == "off":
        return Caches(kind)
    intensity = preprocessing.intensity
    cached = pool or train
    whole = training_cache(cached, kind, short_side=short_side, cache_dir=asked.cache_dir, intensity=intensity)
    train_cache = CachePart.of(whole, cached, train)
    cached = pool or val
    if not val.store.can_be_cached or len(cached) * 3 * preprocessing.size.area > BUDGET_BYTES:
        return Caches(kind, short_side, train=train_cache)
    # It holds the finished crops, so that validation sees the same pixels with any cache or none.
    crops = open_cache(
        cached, preprocessing.crop, recipe=repr(preprocessing), cache_dir=asked.cache_dir, intensity=intensity
    )
    return Caches(kind, short_side, train=train_cache, val=CachePart.of(crops, cached, val))

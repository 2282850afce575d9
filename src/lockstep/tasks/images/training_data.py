"""What an image run trains on: its caches, its order, and what its model has seen before."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lockstep.config.settings import TrainSettings
from lockstep.data import identity
from lockstep.data.groups import relate_holdout, relate_split
from lockstep.data.history import History, RunHistory, collect_reading_options
from lockstep.data.image_cache import BUDGET_BYTES, CachePart, ImageCache, Survey, open_cache, training_cache
from lockstep.data.intensity import Bands
from lockstep.data.overlap import Sketch, doubt_two_labels, find_overlap, require_readable_classes
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.sampler import BalancedOrder, BlockOrder, Order, WeightedOrder
from lockstep.data.samples import Samples
from lockstep.data.sources.scored import find_seen_ids
from lockstep.data.sources.training import TrainingData
from lockstep.formats.marks import UNKNOWN_OVERLAP
from lockstep.formats.ownership import MODEL_CONFIG, WEIGHTS
from lockstep.nets.classifiers import Architecture
from lockstep.nets.folder import describing_folder, find_model_folder
from lockstep.support.console import log
from lockstep.support.errors import UsageError
from lockstep.support.files import read_json
from lockstep.tasks.images.defaults import default_cache_size

_FEWEST_FOR_A_GOOD_SHUFFLE = 4
_WEIGHT_OF_A_NEW_IMAGE = 3.0


@dataclass(frozen=True)
class Caches:
    kind: str
    short_side: int | None = None
    train: ImageCache | None = None
    val: ImageCache | None = None


def _cache_kind(asked: TrainSettings, train: Samples, *, survey: Survey, short_side: int, taken: Preprocessing) -> str:
    has_bands = isinstance(taken.intensity, Bands)
    if not train.store.can_be_cached:
        if asked.cache not in ("auto", "off") or asked.cache_size:
            raise UsageError("Your own data= cannot be cached, since a change to it cannot be seen. Give cache='off'.")
        return "off"
    if asked.cache == "jpeg" and has_bands:
        raise UsageError("A JPEG cache is for ordinary images, and these have bands. Give --cache raw or --cache off.")
    if asked.cache != "auto":
        return asked.cache
    if train.store.is_streamed:
        return "off"  # the disk has no room for the shards, so a cache would break their budget
    if asked.transform and not asked.cache_size:
        return "off"  # a cache shrinks the images, which would change what a crop of a fixed size shows
    best = survey.best_cache(short_side, planes=taken.shape[2])
    return "off" if has_bands and best == "jpeg" else best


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
    kind = _cache_kind(asked, train, survey=survey, short_side=short_side, taken=preprocessing)
    if kind == "off":
        return Caches(kind)
    intensity = preprocessing.intensity
    cached = pool or train
    whole = training_cache(cached, kind, short_side=short_side, cache_dir=asked.cache_dir, intensity=intensity)
    train_cache = CachePart.of(whole, cached, train)
    cached = pool or val
    if not val.store.can_be_cached or len(cached) * math.prod(preprocessing.shape) > BUDGET_BYTES:
        return Caches(kind, short_side, train=train_cache)
    # It holds the finished crops, so that validation sees the same pixels with any cache or none.
    crops = open_cache(
        cached, preprocessing.crop, recipe=repr(preprocessing), cache_dir=asked.cache_dir, intensity=intensity
    )
    return Caches(kind, short_side, train=train_cache, val=CachePart.of(crops, cached, val))


def choose_shard_block(asked: TrainSettings, train: Samples) -> int | None:
    """0 for a shuffle of all shards, and None for data that has none."""
    shards = train.store.shards
    if shards is None:
        if asked.shard_block:
            raise UsageError(f"--shard-block is for shards, and {train.store.location} has none. Remove it.")
        return asked.shard_block
    most = shards.most_at_once
    block = asked.shard_block
    if block is None:
        block = 0 if most is None else max(most // 2, 1)  # one block is read while the next is copied
    if most is not None and (not block or 2 * block > most):
        log.warning(
            f"--shard-cache-gb {asked.shard_cache_gb:g} holds {most:,} shards, too few for two blocks, so many images "
            "are fetched one by one. Raise it."
        )
    if asked.shard_block is None and 0 < block < _FEWEST_FOR_A_GOOD_SHUFFLE:
        log.warning(
            f"Only {block} shards are shuffled together, which trains badly if each holds few classes. Raise "
            "--shard-cache-gb, or shuffle them with `lockstep pack`."
        )
    return block


def create_order(asked: TrainSettings, train: Samples, *, block: int | None, rounds: float) -> Order | None:
    """None for a plain shuffle."""
    if block and train.store.shards:
        if asked.sampler == "balanced" or asked.teaches_unlabelled:
            raise UsageError(
                "--sampler balanced and --unlabelled draw from all shards at once. Raise --shard-cache-gb above the "
                "size of the set, or give --shard-block 0."
            )
        return BlockOrder(train.store.shards, train.rows, block_size=block, rounds=rounds)
    return BalancedOrder(train.kind.strata(train.labels)) if asked.sampler == "balanced" else None


def favour_new_images(train: Samples, history: RunHistory) -> Order | None:
    """For an update, whose few epochs teach most on the images that its model has not seen. None if it cannot tell."""
    _, *earlier = history.record.trained
    seen = find_overlap(earlier, train)
    if not all(sketch.is_whole for sketch in earlier) or seen.certain.all() or not seen.certain.any():
        return None
    return WeightedOrder(np.where(seen.certain, 1.0, _WEIGHT_OF_A_NEW_IMAGE), train.kind.strata(train.labels))


@dataclass(frozen=True)
class InitialModel:
    """What is known of the weights that a fresh run starts from."""

    history: History = dataclasses.field(default_factory=History)
    classes: tuple[str, ...] = ()
    folder: Path | None = None

    @classmethod
    def of(cls, asked: TrainSettings, architecture: Architecture, *, resuming: bool) -> "InitialModel":
        folder = None if resuming else _initial_folder(asked, architecture)
        if folder is None:
            return cls()
        config = read_json(folder / MODEL_CONFIG)
        return cls(History.from_config(config, folder / MODEL_CONFIG), tuple(config.get("label_names") or ()), folder)

    def with_holdout_seed(self, asked: TrainSettings) -> TrainSettings:
        """So that fine-tuning on the same images validates on the same ones."""
        if asked.holdout_seed is not None or self.history.holdout is None:
            return asked
        return dataclasses.replace(asked, holdout_seed=self.history.holdout.seed)

    def find_seen(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """Those that it trained on, and those that it held out, as far as that is known and cheap to find."""
        history = self.history
        if history.holdout and (parts := history.holdout.cut_again(samples)):
            return np.isin(samples.rows, parts[0].rows), np.isin(samples.rows, parts[1].rows)
        if history.trained and identity.is_cheap_to_read(samples):
            trained = find_overlap(history.trained, samples).certain
            return trained, find_overlap(history.validated, samples).certain & ~trained
        return np.zeros(len(samples), bool), np.zeros(len(samples), bool)

    def trained(self, data: TrainingData) -> tuple[Sketch, ...]:
        """A model folder with only a holdout tells the trained images of the very same set alone."""
        holdout = self.history.holdout
        if not self.history.trained and holdout and (parts := holdout.cut_again(data.train_split.samples)):
            return (Sketch.of(parts[0]),)
        return self.history.trained

    def may_have_trained_on(self, data: TrainingData) -> bool:
        """Whether it may have seen the holdout's images, with no record to tell."""
        shares_classes = not set(self.classes).isdisjoint(data.train.classes)
        return self.history.is_unrecorded and data.holdout is not None and shares_classes and not self.trained(data)

    def find_seen_ids(self, val: Samples, asked: TrainSettings) -> np.ndarray | None:
        """For each image, or None if that cannot be told. A model of other classes is taken to be of other subjects."""
        is_repeat = self.history.val is not None and self.history.val.is_exactly(val)
        if is_repeat or set(self.classes).isdisjoint(val.classes):
            return np.zeros(len(val), bool)
        return find_seen_ids(val, asked, history=self.history, folder=self.folder)

    @property
    def remedy(self) -> str:
        holdout = self.history.holdout
        if holdout is None:
            return "For a fair one, validate on other images."
        # No seed repeats another method's cut. With none, the images that the model trained on are held out last.
        is_repeatable = holdout.method == "groups" or holdout.fold is not None
        flags = holdout.flags if is_repeatable else f"--val-fraction {holdout.fraction:g}"
        return f"On its own data, that model's holdout is {flags}."


def _initial_folder(asked: TrainSettings, architecture: Architecture) -> Path | None:
    if asked.initial_checkpoint:
        path = Path(asked.initial_checkpoint)
        return describing_folder(find_model_folder(str(path)) / WEIGHTS if path.is_dir() else path)
    if asked.pretrained and isinstance(architecture.source, Path):
        return architecture.source
    return None


def review_splits(
    data: TrainingData, asked: TrainSettings, *, train: Samples, val: Samples, initial: InitialModel
) -> RunHistory:
    """`train` and `val` are those of `data`, with the model's classes."""
    whole_val = None if data.groups else data.val_split.samples
    doubt_two_labels(data.train_split.samples, whole_val)
    require_readable_classes(train, asked.max_unreadable)
    if data.groups:
        relations = relate_holdout(data.groups, data.train_split.samples, train=train, val=val)
    else:
        relations = relate_split(train, val, asked)
    if asked.group_column and train.groups and not val.groups:
        relations = relations._replace(marks=(*relations.marks, UNKNOWN_OVERLAP))
    history = RunHistory(
        train,
        val,
        train_split=data.train_split,
        val_split=data.val_split,
        holdout=data.holdout,
        options=collect_reading_options(asked),
        relations=relations,
        trains_on_val=data.trains_on_val,
    )
    seen = initial.find_seen_ids(val, asked)
    related = [Sketch.of(val.take(seen))] if seen is not None and seen.any() else []
    history.inherit((*initial.trained(data), *related), initial.remedy)
    if seen is None or initial.may_have_trained_on(data):
        history.inherit_mark(UNKNOWN_OVERLAP)
    return history

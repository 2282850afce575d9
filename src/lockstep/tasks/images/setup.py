"""Builds the image task from what was asked, for any objective."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from lockstep.config.objects import Objects
from lockstep.config.resolved import Augmentation
from lockstep.config.settings import TrainSettings
from lockstep.console import log
from lockstep.data.augment.pipeline import Pipeline, examined
from lockstep.data.batches import SMALL_SIDE, EvalImages, PipelineImages, TrainImages, label_tensor
from lockstep.data.cache import BUDGET_BYTES, ImageCache, Survey, open_cache, training_cache
from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.intensity import IntensityRange
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.sampler import GROUP
from lockstep.data.samples import Samples
from lockstep.data.sources.builtin import DIGITS
from lockstep.data.sources.training import open_training_data, training_source
from lockstep.data.understanding import log_understanding
from lockstep.engine.protocol import Needs
from lockstep.errors import UsageError
from lockstep.nets.classifiers import Architecture, find_architecture
from lockstep.nets.own_module import copy_of, settle_memory_order
from lockstep.tasks.images import defaults, depth
from lockstep.tasks.images.history import InitialModel, reviewed_splits
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.network import create_network, fitted_architecture
from lockstep.tasks.images.objective import Objective
from lockstep.tasks.images.own_code import OwnLoss, own_metrics
from lockstep.tasks.images.task import ImageTask

_EXAMPLES = 8  # that a caller's transform and loss are tried on


@dataclass(frozen=True)
class _Caches:
    kind: str
    short_side: int | None = None
    train: ImageCache | None = None
    val: ImageCache | None = None


def _with_default_data(asked: TrainSettings) -> TrainSettings:
    if training_source(asked, asked) != DIGITS or Path(DIGITS).exists():
        return asked
    log.info("Training on scikit-learn's handwritten digits. Give --data for your own images.")
    return dataclasses.replace(asked, data=DIGITS)


def _surveyed(samples: Samples, intensity: IntensityRange | None) -> Survey:
    try:
        return Survey.of(samples, intensity)
    except Unreadable as fault:
        raise UsageError(
            f"No image that was tried can be read, such as {fault}. Check the paths and the files."
        ) from None


def _pipeline(transform: Any, train: Samples, intensity: IntensityRange | None) -> Pipeline | None:
    if transform is None:
        return None
    examples = []
    for index in train.spread(_EXAMPLES):
        with contextlib.suppress(Unreadable):
            examples.append(read_picture(train.read, index, intensity=intensity).pixels())
    if not examples:
        raise UsageError(f"No image of {train.store.location} that was tried can be decoded. Check the files.")
    return examined(transform, examples)


def _cache_kind(asked: TrainSettings, train: Samples, *, survey: Survey, short_side: int) -> str:
    if not train.store.can_be_cached:
        if asked.cache not in ("auto", "off") or asked.cache_size:
            raise UsageError("Your own data= cannot be cached, since a change to it cannot be seen. Give cache='off'.")
        return "off"
    if asked.cache != "auto":
        return asked.cache
    if asked.transform and not asked.cache_size:
        return "off"  # a cache shrinks the images, which would change what a crop of a fixed size shows
    return survey.best_cache(short_side)


def _open_caches(
    asked: TrainSettings, train: Samples, val: Samples, *, preprocessing: Preprocessing, survey: Survey
) -> _Caches:
    short_side = asked.cache_size or 2 * preprocessing.size
    kind = _cache_kind(asked, train, survey=survey, short_side=short_side)
    if kind == "off":
        return _Caches(kind)
    intensity = preprocessing.intensity
    train_cache = training_cache(train, kind, short_side=short_side, cache_dir=asked.cache_dir, intensity=intensity)
    val_cache = None
    if val.store.can_be_cached and len(val) * 3 * preprocessing.size**2 <= BUDGET_BYTES:
        # It holds the finished crops, so that validation sees the same pixels with any cache or none.
        val_cache = open_cache(
            val, preprocessing.crop, recipe=repr(preprocessing), cache_dir=asked.cache_dir, intensity=intensity
        )
    return _Caches(kind, short_side, train=train_cache, val=val_cache)


def _own_loss(function: Any, objective: Objective, *, train: Samples, is_mixed: bool, on_gpu: bool) -> OwnLoss | None:
    if function is None:
        return None
    own_loss = OwnLoss(function, objective, is_mixed=is_mixed, on_gpu=on_gpu)
    own_loss.check(label_tensor(train.labels[train.spread(_EXAMPLES)]))
    return own_loss


def _needs(asked: TrainSettings, network: nn.Module, *, images: TrainImages, survey: Survey, cache_kind: str) -> Needs:
    is_trained = defaults.fine_tunes(asked)
    images_are_small = bool(np.median(survey.sizes.max(axis=1)) <= SMALL_SIDE)
    return Needs(
        batch_size=defaults.default_batch_size(len(images), images.preprocessing.size, images_are_small),
        adamw_lr=defaults.default_adamw_lr(network, is_trained, samples_seen=images.epochs * len(images)),
        sgd_lr=0.01 if is_trained else 0.05,
        pass_multiple=GROUP if asked.mixes else 1,
        light_loading=images_are_small and cache_kind == "raw" and not (asked.aa or asked.transform),
        epochs=images.epochs,
    )


def _origin(asked: TrainSettings, is_own_module: bool) -> str:
    if asked.initial_checkpoint:
        return f"from {asked.initial_checkpoint}"
    if asked.pretrained:
        return "pretrained"
    return "with the weights that it has" if is_own_module else "from scratch"


def _described(augmentation: Augmentation) -> str:
    if augmentation.transform:
        return augmentation.transform
    crops = {
        "resized": f"random resized crop {augmentation.scale}",
        "pad": f"shifts of {augmentation.pad} px",
        "center": "centre crop",
    }
    return f"{crops[augmentation.crop]}, flip {augmentation.hflip:g}"


def create_image_task(
    kind: type[Objective], asked: TrainSettings, *, on_gpu: bool, resuming: bool, objects: Objects
) -> ImageTask:
    own_copy = None if objects.model is None else copy_of(objects.model)
    architecture = find_architecture(asked.model) if own_copy is None else Architecture.of_module(own_copy)
    asked = _with_default_data(asked)
    initial = InitialModel.of(asked, architecture, resuming=resuming)
    data = open_training_data(
        asked,
        initial.with_holdout_seed(asked),
        asked.seed,
        objects=objects,
        kind=kind.label_kind,
        earlier=initial.history.holdout,
    )
    objective, train, val = kind.for_training(data.train, data.val, asked)
    log_understanding({"train": train, "val": val}, unused=data.unused)
    initial.warn_of_moved_classes(objective.classes)
    width = len(objective.classes)

    survey = _surveyed(train, depth.trial_range(asked))
    intensity = depth.choose_intensity(asked, architecture, train=train, survey=survey)
    val_survey = _surveyed(val.take(val.spread(32)), intensity)  # or a wrong path would show only after the first epoch
    history = reviewed_splits(data, asked, train=train, val=val, initial=initial)
    pipeline = _pipeline(objects.transform, train, intensity)
    preprocessing = defaults.choose_preprocessing(
        asked, architecture, survey=survey, pipeline=pipeline, intensity=intensity
    )
    size = preprocessing.size
    epochs = defaults.choose_epochs(asked)
    augmentation = defaults.choose_augmentation(asked, preprocessing, survey=survey, epochs=epochs, on_gpu=on_gpu)
    defaults.check_augmentation(augmentation, preprocessing, architecture)

    architecture = fitted_architecture(architecture, asked, size)
    network = create_network(asked, architecture, own_copy=own_copy, size=size, width=width, resuming=resuming)
    takes_channels_last = own_copy is None or settle_memory_order(network, asked.in_chans, size)
    own_loss = _own_loss(objects.loss, objective, train=train, is_mixed=asked.mixes, on_gpu=on_gpu)
    training_loss = objective.training_loss(asked, train, own_loss)
    added_metrics = own_metrics(objects.metrics, objective.metrics)

    caches = _open_caches(asked, train, val, preprocessing=preprocessing, survey=survey)
    depth.warn_of_remarks(train, "training images", cache=caches.train, survey=survey, intensity=intensity)
    depth.warn_of_remarks(val, "validation images", cache=caches.val, survey=val_survey, intensity=intensity)
    images = TrainImages(
        samples=train,
        cache=caches.train,
        preprocessing=preprocessing,
        augment=augmentation,
        targets_of=objective.targets,
        seed=asked.seed,
        epochs=epochs,
        on_gpu=on_gpu,
    )
    if pipeline:
        images = PipelineImages(**vars(images), pipeline=pipeline)

    choices = {
        **vars(augmentation),
        "data": asked.data,
        "num_classes": width,
        "val_fraction": data.holdout.fraction if data.holdout else None,
        "holdout": data.holdout.method if data.holdout else asked.holdout,
        "holdout_seed": data.holdout.seed if data.holdout else asked.holdout_seed,
        "img_size": size,
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "crop_pct": preprocessing.crop_pct,
        "interpolation": preprocessing.interpolation,
        "intensity_range": intensity.bounds if intensity else None,
        "cache": caches.kind,
        "cache_size": caches.short_side,
        "channels_last": asked.channels_last and takes_channels_last,
        "smoothing": 0.0 if own_loss else asked.smoothing,
    }
    summary = {
        "model": f"{asked.model}, {_origin(asked, is_own_module=own_copy is not None)}",
        "data": f"{len(train):,} training and {len(val):,} validation samples, {width:,} classes",
        "images": f"{size} px, {_described(augmentation)}, cache {caches.kind}",
    }
    if intensity:
        summary["intensity"] = depth.described(intensity)
    if asked.loss:
        summary["loss"] = asked.loss
    return ImageTask(
        model=ImageModel(network=network, preprocessing=preprocessing, objective=objective, tta=asked.tta),
        history=history,
        architecture=architecture,
        training_images=images,
        validation_images=EvalImages(val, preprocessing, caches.val),
        training_loss=training_loss,
        own_loss=own_loss,
        own_metrics=added_metrics,
        starts_untrained=own_copy is None and not defaults.fine_tunes(asked),
        needs=_needs(asked, network, images=images, survey=survey, cache_kind=caches.kind),
        summary=summary,
        choices=choices,
    )

"""Builds the image task from what was asked, for any objective."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from lockstep.config.objects import Objects
from lockstep.config.settings import Augmentation, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.data.audit import log_understanding
from lockstep.data.augment.pipeline import Pipeline, examined
from lockstep.data.batches import SMALL_SIDE, EvalImages, PipelineImages, TrainImages, label_tensor
from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.image_cache import Survey
from lockstep.data.intensity import SIXTEEN_BITS, IntensityRange
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.sampler import GROUP
from lockstep.data.samples import Samples, is_settled
from lockstep.data.sources.opening import DIGITS
from lockstep.data.sources.training import open_training_data, training_source
from lockstep.engine.protocol import Needs
from lockstep.nets.classifiers import OWN_MODULE, Architecture, find_architecture
from lockstep.nets.user_code import copy_of, settle_memory_order
from lockstep.support.console import log
from lockstep.support.errors import UsageError
from lockstep.tasks.images import defaults, depth
from lockstep.tasks.images.features import HeadFit
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.network import create_network, fitted_architecture, has_new_head, pooling_choice
from lockstep.tasks.images.objectives.base import Objective
from lockstep.tasks.images.task import ImageTask, OwnLoss, own_metrics
from lockstep.tasks.images.teacher import Teacher
from lockstep.tasks.images.training_data import (
    InitialModel,
    choose_shard_block,
    create_order,
    open_caches,
    reviewed_splits,
    with_unlabelled,
)
from lockstep.tasks.images.views import choose_views

_EXAMPLES = 8  # that a caller's transform and loss are tried on


def _origin(asked: TrainSettings, is_own_module: bool) -> str:
    if asked.initial_checkpoint:
        return f"from {asked.initial_checkpoint}"
    if asked.pretrained:
        return "pretrained"
    return "with the weights that it has" if is_own_module else "from scratch"


def _described(augmentation: Augmentation, crop_mode: str | None) -> str:
    if augmentation.transform:
        return augmentation.transform
    crops = {
        "resized": f"random resized crop {augmentation.scale}",
        "pad": f"shifts of {augmentation.pad} px",
        "center": "centre crop",
    }
    if fitting := {"squash": "stretched to fit", "border": "in a border"}.get(crop_mode or ""):
        crops |= {"resized": f"margins trimmed at random {augmentation.scale}", "center": "whole"}
        return f"{fitting}, {crops[augmentation.crop]}, flip {augmentation.hflip:g}"
    return f"{crops[augmentation.crop]}, flip {augmentation.hflip:g}"


def summary_of(
    asked: TrainSettings,
    images: TrainImages,
    objective: Objective,
    *,
    counts: tuple[int, int],
    teacher: Teacher | None,
    choices: Mapping[str, Any],
    is_own_module: bool,
) -> dict[str, str]:
    """`counts` has those of the labelled training images and of the validation images."""
    labelled, held = counts
    preprocessing = images.preprocessing
    summary = {
        "model": f"{asked.model}, {_origin(asked, is_own_module)}",
        "data": f"{labelled:,} training and {held:,} validation samples, {len(objective.classes):,} {objective.noun}",
        "images": f"{preprocessing.size}, {_described(images.augment, asked.crop_mode)}, cache {choices['cache']}",
    }
    if preprocessing.intensity:
        summary["intensity"] = depth.described(preprocessing.intensity)
    if teacher:
        more = f", and {len(images) - labelled:,} unlabelled images" if asked.unlabelled else ""
        summary["teacher"] = f"{' '.join(asked.kd_model_name)}, at a weight of {teacher.weight:g}{more}"
    if choices["loss"]:
        summary["loss"] = choices["loss"]
    if choices["shard_block"]:
        summary["sampler"] = f"shuffled within blocks of {choices['shard_block']:,} shards"
    if asked.sampler == "balanced":
        by = "each image's rarest label" if objective.label_kind.holds == "tags" else "class"
        summary["sampler"] = f"balanced: by {by}"
    return summary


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
        batch_size=defaults.default_batch_size(len(images), images.preprocessing.size.side, images_are_small),
        adamw_lr=defaults.default_adamw_lr(network, is_trained, samples_seen=images.epochs * len(images)),
        sgd_lr=0.01 if is_trained else 0.05,
        pass_multiple=GROUP if asked.mixes else 1,
        light_loading=images_are_small and cache_kind == "raw" and not (asked.aa or asked.transform),
        epochs=images.epochs,
    )


def _head_fit(
    asked: TrainSettings, model: ImageModel, architecture: Architecture, *, train: EvalImages, job: defaults.Job
) -> HeadFit | None:
    if not defaults.fits_head(asked, model, job):
        return None
    is_own_code = architecture.family == OWN_MODULE or asked.model_code is not None
    can_cache = asked.cache != "off" and not is_own_code  # a change to such code cannot be seen
    return HeadFit(
        model=model,
        train=train,
        class_weights=model.objective.favoured(asked, train.samples),
        body=ascii((architecture.name, architecture.arguments)) if can_cache else None,
        is_final=asked.epochs == 0,
    )


def _size_choices(asked: TrainSettings, preprocessing: Preprocessing) -> dict[str, Any]:
    size = preprocessing.size
    channels = {"in_chans": asked.in_chans}
    if size.is_square:
        return {**channels, "img_size": size.height}
    return {**channels, "img_size": None, "input_size": (preprocessing.channels, *size)}


def create_image_task(
    kind: type[Objective], asked: TrainSettings, *, on_gpu: bool, resuming: bool, objects: Objects
) -> ImageTask:
    own_copy = None if objects.model is None else copy_of(objects.model)
    architecture = find_architecture(asked.model) if own_copy is None else Architecture.of_module(own_copy)
    asked = _with_default_data(asked)
    if asked.input_size:
        asked = dataclasses.replace(asked, in_chans=asked.input_size[0])
    initial = InitialModel.of(asked, architecture, resuming=resuming)
    data = open_training_data(
        asked,
        initial.with_holdout_seed(asked),
        asked.seed,
        objects=objects,
        kind=kind.label_kind.insisted() if asked.task else kind.label_kind,
        folding=asked,
        spare=initial.trained_on if asked.holdout_seed is None else None,
    )
    objective, train, val = kind.for_training(data.train, data.val, asked)
    log_understanding({"train": train, "val": val}, unused=data.unused)
    width = len(objective.classes)

    # Every fold makes its choices from all the images, so that one cache serves them and their models can be averaged.
    pool = data.train_split.samples if asked.fold is not None and not asked.max_samples else None
    survey = _surveyed(pool or train, SIXTEEN_BITS)  # some deep files are read only with a range
    intensity = depth.choose_intensity(asked, architecture, train=pool or train, survey=survey, resuming=resuming)
    depth.doubt_validation_units(train, val, asked, intensity)
    val_survey = _surveyed(val.take(val.spread(32)), intensity)  # or a wrong path would show only after the first epoch
    history = reviewed_splits(data, asked, train=train, val=val, initial=initial)
    pipeline = _pipeline(objects.transform, train, intensity)
    choose_preprocessing = functools.partial(
        defaults.choose_preprocessing, architecture=architecture, survey=survey, pipeline=pipeline, intensity=intensity
    )
    suited = {}
    if not is_settled():
        judged = objective.matched(pool) if pool else train
        groups = data.groups.numbers if pool and data.groups else history.train_groups
        suited = objective.suited_settings(asked, judged) | choose_views(
            asked, objective, samples=judged, groups=groups, preprocessing=choose_preprocessing(asked), survey=survey
        )
        suited = {name: value for name, value in suited.items() if getattr(asked, name) is None}
        asked = dataclasses.replace(asked, **suited)
    preprocessing = choose_preprocessing(asked)
    defaults.warn_of_lost_ends(preprocessing, survey, asked)
    size = preprocessing.size
    epochs = defaults.choose_epochs(asked)
    augmentation = defaults.choose_augmentation(
        asked, preprocessing, survey=survey, epochs=epochs, on_gpu=on_gpu, least_crop=kind.least_crop
    )
    defaults.check_augmentation(augmentation, preprocessing, architecture)

    architecture = fitted_architecture(architecture, asked, size, resuming=resuming)
    network = create_network(
        asked,
        architecture,
        own_copy=own_copy,
        size=size,
        objective=objective,
        train=train,
        resuming=resuming,
    )
    takes_channels_last = own_copy is None or settle_memory_order(network, asked.in_chans, size)
    own_loss = _own_loss(
        objects.loss, objective, train=train, is_mixed=asked.mixes or bool(asked.unlabelled), on_gpu=on_gpu
    )
    training_loss = objective.training_loss(asked, train, own_loss)
    added_metrics = own_metrics(objects.metrics, objective.metrics)

    caches = open_caches(asked, train, val, pool=pool, preprocessing=preprocessing, survey=survey)
    depth.warn_of_remarks(train, "training images", cache=caches.train, survey=survey, intensity=intensity)
    depth.warn_of_remarks(val, "validation images", cache=caches.val, survey=val_survey, intensity=intensity)
    shard_block = choose_shard_block(asked, train)
    images = TrainImages(
        samples=train,
        cache=caches.train,
        preprocessing=preprocessing,
        augment=augmentation,
        targets_of=objective.targets,
        seed=asked.seed,
        epochs=epochs,
        epoch_repeats=asked.epoch_repeats or 1.0,
        on_gpu=on_gpu,
        crop_mode=asked.crop_mode or "center",
        order=create_order(asked, train, block=shard_block, rounds=epochs * (asked.epoch_repeats or 1)),
    )
    if asked.unlabelled:
        images = with_unlabelled(images, asked, caches=caches, val=val)
    if pipeline:
        images = PipelineImages(**vars(images), pipeline=pipeline)

    model = ImageModel(network=network, preprocessing=preprocessing, objective=objective, tta=asked.tta)
    unaugmented = EvalImages(train, preprocessing, shrunk=caches.train)
    needs = _needs(asked, network, images=images, survey=survey, cache_kind=caches.kind)
    job = defaults.Job(
        images=len(pool or train),
        updates=epochs * max(int(len(images) // (asked.batch_size or needs.batch_size) * images.epoch_repeats), 1),
        has_new_head=has_new_head(asked, architecture, objective),
    )
    head_fit = _head_fit(asked, model, architecture, train=unaugmented, job=job)
    teacher = Teacher.of(asked, model, unaugmented)
    if teacher and not resuming:  # a checkpoint brings what was inherited
        history.inherit(teacher.model.history.trained, "Train both on the same split.", whose="the teacher")
    rate, tuned = defaults.tuned_choices(
        asked, network, job, usual_rate=needs.adamw_lr, has_fitted_head=head_fit is not None
    )
    choices: dict[str, Any] = {
        **tuned,
        **suited,
        "crop_mode": asked.crop_mode,
        "head_fit": head_fit is not None,
        **vars(augmentation),
        "data": asked.data,
        "gp": pooling_choice(architecture, asked),
        "num_classes": width if width > 1 and task_kind(kind.task).takes("num_classes") else None,
        "val_fraction": data.holdout.fraction if data.holdout and data.holdout.fold is None else None,
        "holdout": data.holdout.method if data.holdout else asked.holdout,
        "holdout_parts": data.holdout_parts,
        "holdout_seed": data.holdout.seed if data.holdout else asked.holdout_seed,
        **_size_choices(asked, preprocessing),
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "crop_pct": preprocessing.crop_pct,
        "interpolation": preprocessing.interpolation,
        "intensity_range": intensity.bounds if intensity else None,
        "shard_block": shard_block,
        "cache": caches.kind,
        "cache_size": caches.short_side,
        "channels_last": asked.channels_last and takes_channels_last,
        "smoothing": 0.0 if own_loss and task_kind(kind.task).takes("smoothing") else asked.smoothing,
        "loss": asked.loss or next(iter(task_kind(kind.task).losses), None),
    }
    summary = summary_of(
        asked,
        images,
        objective,
        counts=(len(train), len(val)),
        teacher=teacher,
        choices=choices,
        is_own_module=own_copy is not None,
    )
    return ImageTask(
        model=model,
        history=history,
        architecture=architecture,
        training_images=images,
        unaugmented_images=unaugmented,
        validation_images=EvalImages(val, preprocessing, caches.val),
        training_loss=training_loss,
        own_loss=own_loss,
        own_metrics=added_metrics,
        starts_untrained=own_copy is None and not defaults.fine_tunes(asked),
        starts_as_a_model=head_fit is not None or (defaults.fine_tunes(asked) and not job.has_new_head),
        shared_samples=[data.train_split.samples, *([val] if asked.fold is None else [])],
        head_fit=head_fit,
        teacher=teacher,
        needs=dataclasses.replace(needs, tuned_adamw_lr=rate),
        summary=summary,
        choices=choices,
    )

"""Builds the image task from what was asked, for any objective."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from lockstep.config.objects import NO_OBJECTS, Objects
from lockstep.config.settings import Augmentation, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.data.audit import log_understanding
from lockstep.data.augment.pipeline import Pipeline, inspect_transform
from lockstep.data.batches import SMALL_SIDE, EvalImages, PipelineImages, TrainImages, label_tensor
from lockstep.data.corrections import read_corrections
from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.history import RunHistory
from lockstep.data.holdout import subsample
from lockstep.data.image_cache import Survey
from lockstep.data.intensity import ANY_FILE, SIXTEEN_BITS, IntensityRange, Remark
from lockstep.data.overlap import Sketch
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.sampler import GROUP
from lockstep.data.samples import Samples, doubt, is_settled
from lockstep.data.sources.opening import DIGITS
from lockstep.data.sources.training import TrainingData, open_training_data, training_source
from lockstep.engine.protocol import Needs
from lockstep.nets.classifiers import OWN_MODULE, Architecture, find_architecture
from lockstep.nets.heads import scale_head
from lockstep.nets.user_code import copy_of, settle_memory_order
from lockstep.support.console import log
from lockstep.support.errors import UsageError
from lockstep.tasks.images import defaults, depth
from lockstep.tasks.images.head_fit import MOST_IMAGES_OF_A_PROBE, HeadFit
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.network import (
    configure_architecture,
    create_network,
    find_new_rows,
    has_new_head,
    pooling_choice,
)
from lockstep.tasks.images.objectives.base import Objective
from lockstep.tasks.images.stand_ins import FoldHeads, HoldoutModel, StandIn, Unvalidated
from lockstep.tasks.images.task import ImageTask, OwnLoss, own_metrics
from lockstep.tasks.images.teacher import Teacher
from lockstep.tasks.images.training_data import (
    Caches,
    InitialModel,
    choose_shard_block,
    create_order,
    open_caches,
    review_splits,
)
from lockstep.tasks.images.unlabelled import add_for_teacher, choose_for_propagation, leave_out_copies, open_unlabelled
from lockstep.tasks.images.views import choose_views
from lockstep.tasks.registry import load_objective

_EXAMPLES = 8  # that a caller's transform and loss are tried on


def _with_default_data(asked: TrainSettings) -> TrainSettings:
    if training_source(asked, asked) != DIGITS or Path(DIGITS).exists():
        return asked
    log.info("Training on scikit-learn's handwritten digits. Give --data for your own images.")
    return dataclasses.replace(asked, data=DIGITS)


def _survey(samples: Samples, intensity: IntensityRange | None) -> Survey:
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
    if examples and examples[0].shape[2] != 3:
        raise UsageError("transform= takes RGB images, and these have other bands. Remove it, or choose 3 with bands=.")
    if not examples:
        raise UsageError(f"No image of {train.store.location} that was tried can be decoded. Check the files.")
    return inspect_transform(transform, examples)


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


@dataclass(frozen=True, kw_only=True)
class _Data:
    """A run's images, with labels that mean what its outputs do."""

    source: TrainingData
    objective: Objective
    train: Samples
    val: Samples
    # Every fold makes its choices from all the images, so that one cache serves them and their models can be averaged.
    pool: Samples | None
    survey: Survey
    val_survey: Survey
    intensity: IntensityRange | None
    history: RunHistory
    pipeline: Pipeline | None

    def choose_preprocessing(self, asked: TrainSettings, architecture: Architecture) -> Preprocessing:
        return defaults.choose_preprocessing(
            asked, architecture=architecture, survey=self.survey, pipeline=self.pipeline, intensity=self.intensity
        )


def _return_holdout(asked: TrainSettings, source: TrainingData, *, resuming: bool) -> TrainingData:
    """To training: for --refit, and for a probe, which is then cross-validated on all that it is fitted to."""
    is_probe = asked.epochs == 0 and (asked.head_depths or not resuming)  # a stored one with no depths kept its holdout
    if source.groups is None or asked.fold is not None or not (is_probe or asked.refit):
        return source
    source = source.with_every_label(asked.max_samples, asked.seed)
    if not is_probe:
        return source
    if not source.groups or not source.groups.numbers.any():
        raise UsageError("All images are related, so none can be scored. Give --val-data, or --group-column none.")
    val = subsample(source.train, MOST_IMAGES_OF_A_PROBE, seed=0)
    val = dataclasses.replace(val, reading=val.reading.with_facts("the training images, in folds"))
    return dataclasses.replace(source, val=val, holdout=None, holdout_parts=None)


def _doubt_idle_corrections(asked: TrainSettings, source: TrainingData) -> None:
    """An update takes them from its earlier run, and may well have none of those images."""
    applied = sum(split.samples.reading.corrections for split in (source.train_split, source.val_split))
    if not (applied or asked.is_update) and read_corrections(asked.corrections):
        doubt(
            f"Nothing in --corrections {asked.corrections} applies to these images. Each needs the file name, content "
            "and label that it was reviewed with. Give those images, or remove the flag."
        )


def _open_data(asked: TrainSettings, architecture: Architecture, *, objects: Objects, resuming: bool) -> _Data:
    kind = load_objective(asked.task_name)
    initial = InitialModel.of(asked, architecture, resuming=resuming)
    source = open_training_data(
        asked,
        initial.with_holdout_seed(asked),
        asked.seed,
        objects=objects,
        kind=kind.label_kind.insist() if asked.task else kind.label_kind,
        folding=asked,
        spare=initial.find_seen if asked.holdout_seed is None else None,
    )
    _doubt_idle_corrections(asked, source)
    source = _return_holdout(asked, source, resuming=resuming)
    objective, train, val = kind.for_training(source.train, source.val, asked)
    log_understanding({"train": train, "val": val}, unused=source.unused)
    pool = source.train_split.samples if asked.fold is not None and not asked.max_samples else None
    survey = _survey(pool or train, ANY_FILE)
    intensity = depth.choose_intensity(asked, architecture, train=pool or train, survey=survey, resuming=resuming)
    if survey.remarks & Remark.BANDS:
        survey = _survey(pool or train, intensity or SIXTEEN_BITS)
    depth.doubt_validation_units(train, val, asked, intensity)
    return _Data(
        source=source,
        objective=objective,
        train=train,
        val=val,
        pool=pool,
        survey=survey,
        val_survey=_survey(val.take(val.spread(32)), intensity),  # or a wrong path would show only after an epoch
        intensity=intensity,
        history=review_splits(source, asked, train=train, val=val, initial=initial),
        pipeline=_pipeline(objects.transform, train, intensity),
    )


def _choose_by_labels(asked: TrainSettings, data: _Data, architecture: Architecture) -> dict[str, Any]:
    """The open settings that the training images and their labels decide, such as flips."""
    if is_settled():
        return {}
    judged = data.objective.match_labels(data.pool) if data.pool else data.train
    groups = data.source.groups.numbers if data.pool and data.source.groups else data.history.train_groups
    preprocessing = data.choose_preprocessing(asked, architecture)
    suited = data.objective.choose_settings(asked, judged) | choose_views(
        asked, data.objective, samples=judged, groups=groups, preprocessing=preprocessing, survey=data.survey
    )
    return {name: value for name, value in suited.items() if getattr(asked, name) is None}


def _build_model(
    asked: TrainSettings,
    data: _Data,
    architecture: Architecture,
    *,
    preprocessing: Preprocessing,
    own_copy: nn.Module | None,
    resuming: bool,
) -> ImageModel:
    size = preprocessing.size
    network = create_network(
        asked, architecture, own_copy=own_copy, size=size, objective=data.objective, train=data.train, resuming=resuming
    )
    return ImageModel(
        network=network,
        preprocessing=preprocessing,
        objective=data.objective,
        tta=asked.tta,
        takes_channels_last=own_copy is None or settle_memory_order(network, asked.in_chans, size),
    )


@dataclass(frozen=True, kw_only=True)
class _Images:
    training: TrainImages
    unaugmented: EvalImages  # the labelled ones of those
    validation: EvalImages
    caches: Caches
    shard_block: int | None
    taught: Sequence[Samples]  # the unlabelled ones of the training images


def _load_images(
    asked: TrainSettings, data: _Data, *, preprocessing: Preprocessing, augmentation: Augmentation, on_gpu: bool
) -> _Images:
    train, val, intensity = data.train, data.val, data.intensity
    caches = open_caches(asked, train, val, pool=data.pool, preprocessing=preprocessing, survey=data.survey)
    depth.warn_of_remarks(train, "training images", cache=caches.train, survey=data.survey, intensity=intensity)
    depth.warn_of_remarks(val, "validation images", cache=caches.val, survey=data.val_survey, intensity=intensity)
    shard_block = choose_shard_block(asked, train)
    epochs = defaults.choose_epochs(asked)
    images = TrainImages(
        samples=train,
        cache=caches.train,
        preprocessing=preprocessing,
        augment=augmentation,
        targets_of=data.objective.targets,
        seed=asked.seed,
        epochs=epochs,
        epoch_repeats=asked.epoch_repeats or 1.0,
        on_gpu=on_gpu,
        has_unknown=train.unknown_cells > 0,
        crop_mode=asked.crop_mode or "center",
        order=create_order(asked, train, block=shard_block, rounds=epochs * (asked.epoch_repeats or 1)),
    )
    taught = open_unlabelled(asked) if asked.teaches_unlabelled else []
    if not asked.keeps_scored_unlabelled:
        taught = leave_out_copies(taught, [val], "validation images")
    if taught:
        images = add_for_teacher(images, taught, asked, caches)
    if data.pipeline:
        images = PipelineImages(**vars(images), pipeline=data.pipeline)
    return _Images(
        training=images,
        unaugmented=EvalImages(train, preprocessing, shrunk=caches.train),
        validation=EvalImages(val, preprocessing, caches.val),
        caches=caches,
        shard_block=shard_block,
        taught=taught,
    )


def _gather_for_propagation(asked: TrainSettings, data: _Data, *, fits_head: bool) -> list[Samples]:
    """The unlabelled images that a head fit learns from."""
    if asked.kd_model_name:
        return []
    if not fits_head or data.objective.label_kind.holds != "class":
        if asked.unlabelled:
            raise UsageError(
                "With no teacher, --unlabelled helps where a head is fitted for classes, and this run fits none. Give "
                "--config probe. That run can then teach this one, as --kd-model-name, with the same --val-data."
            )
        return []
    blank = data.source.train_split.blank
    parts = [*([blank] if blank else []), *open_unlabelled(asked)]
    return choose_for_propagation(parts, [data.train, data.val], asked.max_samples or MOST_IMAGES_OF_A_PROBE)


def _plan_head_fit(
    asked: TrainSettings, data: _Data, architecture: Architecture, *, model: ImageModel, images: _Images
) -> HeadFit:
    is_own_code = architecture.family == OWN_MODULE or asked.model_code is not None
    can_cache = asked.cache != "off" and not is_own_code  # a change to such code cannot be seen
    return HeadFit(
        model=model,
        train=images.unaugmented,
        groups=data.history.train_groups,
        class_weights=model.objective.weigh_classes(asked, data.train),
        body=ascii((architecture.name, architecture.arguments)) if can_cache else None,
        is_final=asked.epochs == 0,
    )


class _Tuning(NamedTuple):
    needs: Needs
    head_fit: HeadFit | None
    starts_as_a_model: bool
    choices: dict[str, Any]


def _plan_tuning(
    asked: TrainSettings,
    data: _Data,
    architecture: Architecture,
    *,
    model: ImageModel,
    images: _Images,
    new_rows: np.ndarray | None,
    resuming: bool,
) -> _Tuning:
    """`new_rows` are those of an update, which trains at the rates that its recipe would from the start."""
    training = images.training
    needs = _needs(asked, model.network, images=training, survey=data.survey, cache_kind=images.caches.kind)
    updates_an_epoch = max(int(len(training) // (asked.batch_size or needs.batch_size) * training.epoch_repeats), 1)
    job = defaults.Job(
        images=len(data.pool or data.train),
        updates=(asked.recipe_epochs or training.epochs) * updates_an_epoch,
        has_new_head=(new_rows is not None and asked.pretrained) or has_new_head(asked, architecture, data.objective),
    )
    starts_fitted = defaults.fits_head(asked, model, job)
    rate, choices = defaults.choose_fine_tuning(
        asked, model.network, job, usual_rate=needs.adamw_lr, has_fitted_head=starts_fitted
    )
    if task_kind(asked.task_name).takes("smoothing"):
        choices["smoothing"] = defaults.choose_smoothing(asked, job, has_fitted_head=starts_fitted)

    keeps_head = _keeps_head(new_rows) and not asked.head_fit
    fits_all = starts_fitted and not keeps_head
    head_fit = _plan_head_fit(asked, data, architecture, model=model, images=images)
    if not resuming or head_fit.is_final:  # a probe needs them again for its score
        unlabelled = _gather_for_propagation(asked, data, fits_head=fits_all)
        head_fit = dataclasses.replace(
            head_fit, unlabelled=[EvalImages(own, model.preprocessing) for own in unlabelled]
        )
    can_fit = model.objective.linear_fits and model.has_features
    fits_rows = keeps_head and new_rows is not None and new_rows.any() and can_fit and model.head.is_linear
    return _Tuning(
        dataclasses.replace(needs, tuned_adamw_lr=rate),
        dataclasses.replace(head_fit, is_new=new_rows) if fits_rows else head_fit if fits_all else None,
        starts_as_a_model=fits_all or keeps_head or (defaults.fine_tunes(asked) and not job.has_new_head),
        choices=choices | {"head_fit": fits_all},
    )


def _keeps_head(new_rows: np.ndarray | None) -> bool:
    return new_rows is not None and bool(new_rows.mean() <= 0.5)


def _choose_stand_in(asked: TrainSettings, data: _Data, head_fit: HeadFit | None, own_module: Any) -> StandIn | None:
    if not data.source.trains_on_val:
        return None
    if head_fit and head_fit.is_final:
        return FoldHeads(head_fit, data.val)
    if asked.refit:
        return HoldoutModel(Path(str(asked.output)), data.objective, own_module)
    if asked.early_stop or asked.sched == "plateau":
        raise UsageError(
            "--early-stop and --sched plateau follow a score, and --val-fraction 0 leaves none. Remove one."
        )
    return Unvalidated()


def _list_data_choices(asked: TrainSettings, data: _Data, images: _Images) -> dict[str, Any]:
    holdout = data.source.holdout
    return {
        **vars(images.training.augment),
        "data": asked.data,
        "val_fraction": holdout.fraction if holdout and holdout.fold is None else asked.val_fraction,
        "holdout": holdout.method if holdout else asked.holdout,
        "holdout_parts": data.source.holdout_parts,
        "holdout_seed": holdout.seed if holdout else asked.holdout_seed,
        "shard_block": images.shard_block,
        "cache": images.caches.kind,
        "cache_size": images.caches.short_side,
    }


def _list_model_choices(asked: TrainSettings, architecture: Architecture, model: ImageModel) -> dict[str, Any]:
    kind = task_kind(asked.task_name)
    preprocessing = model.preprocessing
    size = preprocessing.size
    width = len(model.objective.classes)
    oblong = {"img_size": None, "input_size": (preprocessing.channels, *size)}
    return {
        "gp": pooling_choice(architecture, asked),
        "head_depths": architecture.head_depths if asked.epochs == 0 else None,
        "num_classes": width if width > 1 and kind.takes("num_classes") else None,
        "in_chans": asked.in_chans,
        **({"img_size": size.height} if size.is_square else oblong),
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "crop_mode": asked.crop_mode,
        "crop_pct": preprocessing.crop_pct,
        "interpolation": preprocessing.interpolation,
        **depth.list_choices(preprocessing.intensity),
        "channels_last": asked.channels_last and model.takes_channels_last,
        "loss": asked.loss or next(iter(kind.losses), None),
    }


def _choose_augmentation(
    asked: TrainSettings, data: _Data, architecture: Architecture, *, preprocessing: Preprocessing, on_gpu: bool
) -> Augmentation:
    defaults.warn_of_lost_ends(preprocessing, data.survey, asked)
    epochs = defaults.choose_epochs(asked)
    augmentation = defaults.choose_augmentation(
        asked, preprocessing, survey=data.survey, epochs=epochs, on_gpu=on_gpu, least_crop=data.objective.least_crop
    )
    defaults.check_augmentation(augmentation, preprocessing, architecture)
    return augmentation


def _origin(asked: TrainSettings, is_own_module: bool) -> str:
    if asked.initial_checkpoint:
        return f"from {asked.initial_checkpoint}"
    if asked.pretrained:
        return "pretrained"
    return "with the weights that it has" if is_own_module else "from scratch"


def _describe_augmentation(augmentation: Augmentation, crop_mode: str | None) -> str:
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


def _summarize(
    asked: TrainSettings,
    data: _Data,
    loaded: _Images,
    *,
    teacher: Teacher | None,
    choices: Mapping[str, Any],
    is_own_module: bool,
) -> dict[str, str]:
    """The task's lines for the start of the log."""
    images, objective = loaded.training, data.objective
    labelled, held = len(data.train), len(data.val)
    preprocessing = images.preprocessing
    augmentation = _describe_augmentation(images.augment, asked.crop_mode)
    summary = {
        "model": f"{asked.model}, {_origin(asked, is_own_module)}",
        "data": f"{labelled:,} training and {held:,} validation samples, {len(objective.classes):,} {objective.noun}",
        "images": f"{preprocessing.size}, {augmentation}, cache {choices['cache']}",
    }
    if data.source.trains_on_val:
        summary["data"] = f"{labelled:,} training samples and no holdout, {len(objective.classes):,} {objective.noun}"
    if preprocessing.intensity:
        summary["intensity"] = depth.describe_range(preprocessing.intensity)
    if teacher:
        more = f", and {len(images) - labelled:,} unlabelled images" if loaded.taught else ""
        summary["teacher"] = f"{' '.join(asked.kd_model_name)}, at a weight of {teacher.weight:g}{more}"
    if choices["loss"]:
        summary["loss"] = choices["loss"]
    if choices["shard_block"]:
        summary["sampler"] = f"shuffled within blocks of {choices['shard_block']:,} shards"
    if asked.sampler == "balanced":
        by = "each image's rarest label" if objective.label_kind.holds == "tags" else "class"
        summary["sampler"] = f"balanced: by {by}"
    return summary


def create_task(asked: TrainSettings, *, on_gpu: bool, resuming: bool, objects: Objects = NO_OBJECTS) -> ImageTask:
    own_copy = None if objects.model is None else copy_of(objects.model)
    architecture = find_architecture(asked.model) if own_copy is None else Architecture.of_module(own_copy)
    asked = _with_default_data(asked)
    if asked.input_size:
        asked = dataclasses.replace(asked, in_chans=asked.input_size[0])
    data = _open_data(asked, architecture, objects=objects, resuming=resuming)
    asked = dataclasses.replace(asked, in_chans=depth.choose_channels(asked, data.intensity))
    suited = _choose_by_labels(asked, data, architecture)
    asked = dataclasses.replace(asked, **suited)
    new_rows = (
        find_new_rows(asked, data.objective) if asked.initial_checkpoint and asked.is_update and not resuming else None
    )
    if asked.epochs is None and asked.recipe_epochs is not None:
        epochs = defaults.choose_update_epochs(asked.recipe_epochs, keeps_head=_keeps_head(new_rows))
        asked = dataclasses.replace(asked, epochs=epochs)

    preprocessing = data.choose_preprocessing(asked, architecture)
    augmentation = _choose_augmentation(asked, data, architecture, preprocessing=preprocessing, on_gpu=on_gpu)
    architecture = configure_architecture(architecture, asked, preprocessing.size, resuming=resuming)
    architecture = architecture.with_head_depths(defaults.choose_head_depths(asked, architecture, resuming=resuming))
    model = _build_model(asked, data, architecture, preprocessing=preprocessing, own_copy=own_copy, resuming=resuming)
    is_mixed = asked.mixes or asked.teaches_unlabelled
    if (objects.loss or objects.metrics) and (unknown := data.train.unknown_cells + data.val.unknown_cells):
        raise UsageError(
            f"{unknown:,} labels are unknown, and your own loss= or metrics= would take them for answers. Remove "
            "those, or fill the cells in. If a blank means absent, give label_values='absent=blank'."
        )
    own_loss = _own_loss(objects.loss, data.objective, train=data.train, is_mixed=is_mixed, on_gpu=on_gpu)
    if own_loss and task_kind(asked.task_name).takes("smoothing"):
        asked = dataclasses.replace(asked, smoothing=0.0)
    added_metrics = own_metrics(objects.metrics, data.objective.metrics)

    images = _load_images(asked, data, preprocessing=preprocessing, augmentation=augmentation, on_gpu=on_gpu)
    tuning = _plan_tuning(asked, data, architecture, model=model, images=images, new_rows=new_rows, resuming=resuming)
    if "head_init_scale" in tuning.choices:
        scale_head(model.network, tuning.choices["head_init_scale"])
    asked = dataclasses.replace(asked, smoothing=tuning.choices.get("smoothing"))
    stand_in = _choose_stand_in(asked, data, tuning.head_fit, objects.model)
    teacher = Teacher.of(asked, model, images.unaugmented)
    if teacher and not resuming:  # a checkpoint brings what was inherited
        data.history.inherit(teacher.model.history.trained, "Give both the same --val-data.", whose="the teacher")
    if not resuming:
        unlabelled = [*images.taught, *(own.samples for own in (tuning.head_fit.unlabelled if tuning.head_fit else ()))]
        data.history.inherit(tuple(Sketch.of(samples, had_labels=False) for samples in unlabelled), whose="this run")
    choices = tuning.choices | suited | _list_data_choices(asked, data, images)
    if stand_in:
        choices["val_interval"] = max(images.training.epochs, 1)  # no epoch can be told from another
    choices |= _list_model_choices(asked, architecture, model)
    return ImageTask(
        model=model,
        history=data.history,
        architecture=architecture,
        training_images=images.training,
        unaugmented_images=images.unaugmented,
        validation_images=images.validation,
        training_loss=data.objective.training_loss(asked, data.train, own_loss),
        own_loss=own_loss,
        own_metrics=added_metrics,
        draws_heat_maps=asked.report or asked.log_images,
        starts_untrained=own_copy is None and not defaults.fine_tunes(asked),
        starts_as_a_model=tuning.starts_as_a_model,
        favours_new_images=asked.is_update and images.training.order is None and not images.taught,
        shared_samples=[data.source.train_split.samples, *([data.val] if asked.fold is None else [])],
        head_fit=tuning.head_fit,
        stand_in=stand_in,
        teacher=teacher,
        needs=tuning.needs,
        summary=_summarize(asked, data, images, teacher=teacher, choices=choices, is_own_module=own_copy is not None),
        choices=choices,
    )

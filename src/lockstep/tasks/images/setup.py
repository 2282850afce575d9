"""Builds the classification task from settings, and fills in the settings that were left to it."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lockstep.config.commands import InferenceSettings
from lockstep.config.parsing import literal_arguments
from lockstep.config.settings import TrainSettings, chosen
from lockstep.console import log
from lockstep.data.augment.policies import create_policy
from lockstep.data.batches import SMALL_SIDE, EvalImages, TrainImages
from lockstep.data.cache import BUDGET_BYTES, ImageCache, Survey, open_cache, training_cache
from lockstep.data.classes import matched_splits
from lockstep.data.decode import Unreadable
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.sampler import GROUP
from lockstep.data.samples import Samples
from lockstep.data.sources.builtin import DIGITS
from lockstep.data.sources.opening import open_training_data, training_source
from lockstep.engine.protocol import Needs
from lockstep.errors import UsageError, brief
from lockstep.nets.classifiers import Architecture, build_classifier, find_architecture
from lockstep.nets.folder import WEIGHTS, find_model_folder
from lockstep.nets.weights import fit_weights, read_state
from lockstep.tasks.images.losses import Criterion, class_weights, heads
from lockstep.tasks.images.task import Classification, ClassifierModel


def overridden(own: Preprocessing, flags: TrainSettings | InferenceSettings, channels: int) -> Preprocessing:
    def per_channel(given: tuple[float, ...] | None, default: tuple[float, ...], flag: str) -> tuple[float, ...]:
        if given is None:
            return default if len(default) == channels else (sum(default) / len(default),) * channels
        if len(given) not in (1, channels):
            raise UsageError(f"{flag} takes one number, or one for each of the {channels} input channels.")
        return given * (channels // len(given))

    return dataclasses.replace(
        own,
        size=flags.img_size or own.size,
        mean=per_channel(flags.mean, own.mean, "--mean"),
        std=per_channel(flags.std, own.std, "--std"),
        crop_pct=flags.crop_pct or own.crop_pct,
        interpolation=flags.interpolation or own.interpolation,
    )


def _choose_preprocessing(s: TrainSettings, architecture: Architecture, survey: Survey) -> Preprocessing:
    own = Preprocessing.from_timm(architecture.data_config)
    if survey.short_side <= SMALL_SIDE:
        own = dataclasses.replace(own, crop_pct=1.0)  # small images have no margin to spare
    if not _fine_tunes(s) and not architecture.needs_its_size:
        # Enlarging adds cost and no detail. 32 is the stride of most networks; Inception needs its own size.
        least = own.size if "inception" in architecture.name else 32 * math.ceil(survey.short_side / 32)
        own = dataclasses.replace(own, size=min(own.size, least))
    chosen_now = overridden(own, s, s.in_chans)
    s.img_size, s.mean, s.std, s.crop_pct = chosen_now.size, chosen_now.mean, chosen_now.std, chosen_now.crop_pct
    s.interpolation = chosen_now.interpolation  # type: ignore[assignment]
    return chosen_now


def _fine_tunes(s: TrainSettings) -> bool:
    return s.pretrained or s.initial_checkpoint is not None


def _choose_augmentation(s: TrainSettings, architecture: Architecture, survey: Survey) -> None:
    size, small = chosen(s.img_size), survey.short_side <= SMALL_SIDE
    shows_digits = (s.data or "").lower() in (DIGITS, "torchvision:mnist")
    s.epochs = s.epochs or (10 if _fine_tunes(s) else 20 if s.data == DIGITS else 100)
    s.crop = s.crop or ("pad" if s.pad is not None or (small and s.scale is None) else "resized")
    if s.crop == "resized":
        s.scale = s.scale or (0.08 if s.epochs >= 100 and not small else 0.35, 1.0)
    elif s.scale is not None:
        raise UsageError(f"--scale does nothing with --crop {s.crop}. Remove one.")
    if s.crop == "pad":
        s.pad = size // (16 if s.epochs <= 20 else 8) if s.pad is None else s.pad
    elif s.pad is not None:
        raise UsageError(f"--pad does nothing with --crop {s.crop}. Remove one.")
    if s.hflip is None:
        s.hflip = 0.0 if shows_digits and not s.alternate_flip else 0.5
    s.train_interpolation = s.train_interpolation or (s.interpolation if small else "bilinear")
    if s.progressive_size and architecture.needs_its_size:
        raise UsageError(f"{architecture.name} takes one input size only. Remove --progressive-size.")
    if (s.progressive_size or 0) > size:
        raise UsageError(f"--progressive-size is the size to start from, and must not exceed --img-size {size}.")
    if s.cutout > (s.progressive_size or size):
        raise UsageError(f"--cutout {s.cutout} is larger than the image. Lower it, or raise --img-size.")
    if s.aa:
        create_policy(s.aa, size, chosen(s.mean), "bilinear")


def _open_caches(
    s: TrainSettings, train: Samples, val: Samples, preprocessing: Preprocessing, survey: Survey
) -> tuple[ImageCache | None, ImageCache | None]:
    short_side = s.cache_size or 2 * preprocessing.size
    if s.cache == "auto":
        s.cache = survey.best_cache(short_side)  # type: ignore[assignment]
    s.cache_size = None if s.cache == "off" else short_side
    if s.cache == "off":
        return None, None
    cache = training_cache(train, s.cache, short_side, s.cache_dir)
    if len(val) * 3 * preprocessing.size**2 > BUDGET_BYTES:
        return cache, None
    # The finished crops, so that validation sees the same pixels with any cache or none.
    return cache, open_cache(val, preprocessing.crop, repr(preprocessing), s.cache_dir)


def check_output(network: nn.Module, preprocessing: Preprocessing, size: int, classes: int, name: str) -> None:
    try:
        with torch.no_grad():
            logits = heads(network.eval()(torch.zeros(2, preprocessing.channels, size, size)))[0]
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UsageError(f"{name} cannot take images of {size} px: {brief(error)}. Change --img-size.") from error
    if logits.shape != (2, classes):
        raise UsageError(
            f"{name} gives outputs of shape {list(logits.shape[1:])}, not {classes} logits. Use a classifier."
        )


def warn_of_input_scaling(architecture: Architecture) -> None:
    """A state dict does not say whether its Inception or GoogLeNet rescaled its input."""
    if architecture.arguments.get("transform_input") is False:
        log.warning(
            f"If these weights come from torchvision's published {architecture.name}, they expect other input: "
            "give --mean 0.5 --std 0.5."
        )


def _calm_head(network: nn.Module) -> None:
    """timm scales EfficientNet's head by the number of classes. With few, the first logits are huge and cost epochs."""
    head = network.get_classifier() if hasattr(network, "get_classifier") else None  # type: ignore[operator]
    if isinstance(head, nn.Linear) and (excess := float(head.weight.detach().std()) * head.in_features**0.5) > 1:
        head.weight.data /= excess


def _create_network(s: TrainSettings, architecture: Architecture, classes: int, resuming: bool) -> nn.Module:
    torch.manual_seed(s.seed)
    network = build_classifier(architecture, classes, s.pretrained and not resuming)
    if not s.pretrained or classes != architecture.num_classes:
        _calm_head(network)
    if s.initial_checkpoint and not resuming:
        path = Path(s.initial_checkpoint)
        path = find_model_folder(str(path)) / WEIGHTS if path.is_dir() else path
        fit_weights(network, read_state(path), path)
        warn_of_input_scaling(architecture)
    return network


def _needs(s: TrainSettings, network: nn.Module, count: int, small: bool) -> Needs:
    # Networks with BatchNorm take several times the rate that transformers and ConvNeXts do.
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
    if _fine_tunes(s):
        # Adam's step does not grow with the weights, and those of timm's newer ResNets are ten times torchvision's.
        sizes = [float(p.detach().square().mean().sqrt()) for p in network.parameters() if p.ndim > 1]
        adamw_lr, sgd_lr = float(np.clip(0.015 * np.median(sizes), 2e-4, 4e-3)) if has_batch_norm else 2e-4, 0.01
    else:
        adamw_lr, sgd_lr = ((3e-3 if chosen(s.epochs) * count < 5e6 else 1e-3) if has_batch_norm else 5e-4), 0.05
    batch_size = 32 if count < 1000 or chosen(s.img_size) > 256 else 64 if count < 50_000 or not small else 128
    return Needs(
        batch_size, adamw_lr, sgd_lr, GROUP if s.mixes else 1, light_loading=small and s.cache == "raw" and not s.aa
    )


def _summary(s: TrainSettings, train: Samples, val: Samples) -> dict[str, str]:
    start = "pretrained" if s.pretrained else "from scratch"
    crop = {"resized": f"random resized crop {s.scale}", "pad": f"shifts of {s.pad} px", "center": "centre crop"}
    return {
        "model": f"{s.model}, {f'from {s.initial_checkpoint}' if s.initial_checkpoint else start}",
        "data": f"{len(train):,} training and {len(val):,} validation samples, {len(train.classes):,} classes",
        "images": f"{s.img_size} px, {crop[chosen(s.crop)]}, flip {s.hflip:g}, cache {s.cache}",
    }


def create_classification(s: TrainSettings, on_gpu: bool, resuming: bool) -> Classification:
    architecture = find_architecture(s.model)
    if training_source(s, s) == DIGITS and not Path(DIGITS).exists():
        s.data = DIGITS
        log.info("Training on scikit-learn's handwritten digits. Give --data for your own images.")
    data = open_training_data(s, s, s.seed)
    train, val = matched_splits(data.train, data.val, s.class_map, s.num_classes)
    s.num_classes, s.val_fraction = len(train.classes), data.holdout["fraction"] if data.holdout else None
    try:
        survey = Survey.of(train)
        Survey.of(val.take(val.spread(32)))
    except Unreadable as fault:
        raise UsageError(
            f"No image that was tried can be read, such as {fault}. Check the paths and the files."
        ) from None

    preprocessing = _choose_preprocessing(s, architecture, survey)
    _choose_augmentation(s, architecture, survey)
    s.re_noise = s.re_noise or ("table" if on_gpu else "image")
    arguments = {"drop_rate": s.drop, "drop_path_rate": s.drop_path, "aux_logits": True if s.aux_factor else None}
    arguments |= {"in_chans": None if s.in_chans == architecture.arguments.get("in_chans", 3) else s.in_chans}
    arguments |= literal_arguments(s.model_kwargs, "model_kwargs")
    architecture = architecture.fitted(preprocessing.size, s.pretrained, **arguments)
    network = _create_network(s, architecture, len(train.classes), resuming)
    for size in filter(None, (s.progressive_size, s.img_size)):
        check_output(network, preprocessing, size, len(train.classes), s.model)
    if s.aux_factor and not getattr(network, "aux_logits", False):
        raise UsageError(f"{s.model} has no auxiliary head. Remove --aux-factor.")
    criterion = Criterion(s, class_weights(s.class_weights, train.labels, len(train.classes)), s.dual_cutout)

    train_cache, val_cache = _open_caches(s, train, val, preprocessing, survey)
    if hasattr(network, "initialize_from") and not _fine_tunes(s):
        examples = EvalImages(train, preprocessing).load(train.spread(max(2**20 // preprocessing.size**2, 8)))
        network.initialize_from(preprocessing.normalize(examples["images"]))  # type: ignore[operator]
    return Classification(
        ClassifierModel(network, preprocessing, train.classes, train.classes, s.tta, data.holdout),
        architecture,
        TrainImages(train, train_cache, preprocessing, s, s.seed, chosen(s.epochs), on_gpu),
        EvalImages(val, preprocessing, val_cache),
        criterion,
        _needs(s, network, len(train), bool(np.median(survey.sizes.max(axis=1)) <= SMALL_SIDE)),
        _summary(s, train, val),
    )

"""Opens a trained or published classifier, and runs it on images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep.config.commands import EvaluateSettings, InferenceSettings
from lockstep.console import log
from lockstep.data.batches import EvalImages
from lockstep.data.classes import in_classes, read_class_map
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.samples import WHOLE, Samples
from lockstep.data.sources.builtin import DIGITS
from lockstep.data.sources.opening import named_split, open_source, require_labels, validation_split
from lockstep.data.subsets import capped, held_out
from lockstep.engine.protocol import Batch, Outputs
from lockstep.errors import UsageError
from lockstep.nets.classifiers import Architecture, build_classifier, find_architecture, published_classes
from lockstep.nets.folder import find_model_folder, read_config
from lockstep.nets.weights import fit_weights, read_state
from lockstep.tasks.images.setup import check_output, overridden, warn_of_input_scaling
from lockstep.tasks.images.task import ClassificationScorer, ClassifierModel


def saved_model_folder(s: InferenceSettings) -> Path | None:
    """None if the model is given by name."""
    if s.model is None:
        if s.checkpoint is None:
            raise UsageError("Give a run or model folder as --checkpoint, or --model NAME --pretrained.")
        if Path(s.checkpoint).is_file():
            raise UsageError(f"{s.checkpoint} is a file. Give its folder, or name its architecture with --model.")
        return find_model_folder(s.checkpoint)
    if s.pretrained == (s.checkpoint is not None):
        raise UsageError(f"--model {s.model} needs weights: give either --pretrained or a file as --checkpoint.")
    return None


def open_classifier(s: InferenceSettings) -> ClassifierModel:
    folder = saved_model_folder(s)
    architecture = Architecture.from_folder(folder) if folder else find_architecture(str(s.model))
    saved = read_config(architecture.source) if isinstance(architecture.source, Path) else {}
    weights_file = s.checkpoint if folder is None else None
    own = Preprocessing.from_timm(architecture.data_config)
    preprocessing = overridden(own, s, architecture.data_config["input_size"][0])
    if s.num_classes not in (None, architecture.num_classes):
        if weights_file is None:
            raise UsageError(
                f"--num-classes is {s.num_classes}, and the model has {architecture.num_classes}. Remove it."
            )
        architecture.num_classes, architecture.classes = s.num_classes or 0, None
    architecture = architecture.fitted(preprocessing.size, s.pretrained)
    if weights_file:
        warn_of_input_scaling(architecture)
    network = build_classifier(architecture, architecture.num_classes, weights_file is None, whole=True)
    if weights_file:
        fit_weights(network, read_state(Path(weights_file)), weights_file, whole=True)
    check_output(network, preprocessing, preprocessing.size, architecture.num_classes, architecture.name)
    classes, names = published_classes(architecture)
    if s.class_map:
        classes = names = read_class_map(s.class_map)
        if len(classes) != architecture.num_classes:
            raise UsageError(
                f"--class-map {s.class_map} names {len(classes)} classes, and the model has "
                f"{architecture.num_classes}. List them all, in index order."
            )
    tta = saved.get("tta", False) if s.tta == "auto" else s.tta == "on"
    return ClassifierModel(network, preprocessing, classes, names, tta, saved.get("holdout"))


def _default_split(model: ClassifierModel, s: EvaluateSettings, location: str) -> Samples:
    splits = open_source(location, s)
    if (samples := validation_split(splits)) is not None:
        return samples
    labelled = [samples for load in splits.values() if (samples := load()).classes]
    for samples in labelled:
        if model.holdout and samples.fingerprint == model.holdout["source"]:
            log.info("This is the data that the model trained on, so only the images that it held out are scored.")
            return held_out(samples, model.holdout["fraction"], model.holdout["seed"])[1]
    if list(splits) != [WHOLE]:
        raise UsageError(f"{location} has no validation split, only {', '.join(splits)}. Name one with --split.")
    if model.holdout:
        log.warning(f"Scoring all of {location}. If the model trained on any of these images, the score is too high.")
    return labelled[0] if labelled else splits[WHOLE]()


def classification_scorers(model: ClassifierModel, s: EvaluateSettings) -> dict[str, ClassificationScorer]:
    location = s.data or DIGITS
    if s.data is None:
        log.info("Scoring on scikit-learn's handwritten digits. Give --data for your own images.")
    if s.split:
        splits = open_source(location, s)
        found = {name: named_split(splits, name, "--split", location) for name in s.split}
    else:
        found = {"val": _default_split(model, s, location)}
    scorers = {}
    for name, samples in found.items():
        samples = in_classes(capped(require_labels(samples), s.max_samples, 0), model.classes, "the model")
        scorers[name] = ClassificationScorer(model, EvalImages(samples, model.preprocessing, exif=s.exif))
    return scorers


class TopClasses:
    """Scores unlabelled images: each one's `top_k` classes, most probable first."""

    score_names: tuple[str, ...] = ()

    def __init__(self, model: ClassifierModel, samples: Samples, top_k: int) -> None:
        self.model, self.top_k = model, min(top_k, len(model.classes))
        self.network, self.image_size = model.network, model.preprocessing.size
        self.val_data = EvalImages(samples, model.preprocessing)

    def score(self, network: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        return top_classes(self.model.logits(network, batch["images"]), self.top_k)

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        for index, classes, shares in zip(
            outputs["indices"], outputs["classes"], outputs["probabilities"], strict=True
        ):
            row: dict[str, Any] = {"path": self.val_data.samples.name(index)}
            for place, (label, share) in enumerate(zip(classes, np.round(shares.astype(float), 6), strict=True), 1):
                suffix = f"_{place}" if place > 1 else ""
                row |= {f"label{suffix}": self.model.names[label], f"probability{suffix}": float(share)}
            yield row


def top_classes(logits: torch.Tensor, count: int) -> dict[str, torch.Tensor]:
    classes = logits.argsort(dim=1, descending=True, stable=True)[:, :count]
    return {"classes": classes, "probabilities": logits.softmax(1).gather(1, classes)}

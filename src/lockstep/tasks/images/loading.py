"""Opens a trained or published image model."""

import dataclasses
from pathlib import Path
from typing import Any

from torch import nn

from lockstep.config.commands import InferenceSettings
from lockstep.data.class_map import read_class_map
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.sources.training import Holdout
from lockstep.errors import UsageError, some
from lockstep.nets.classifiers import Architecture, build_classifier, find_architecture, published_classes
from lockstep.nets.folder import WEIGHTS, read_config
from lockstep.nets.outputs import check_output
from lockstep.nets.own_module import copy_of, settle_memory_order
from lockstep.nets.weights import fit_weights, read_state, read_tensors
from lockstep.tasks.images.defaults import overridden
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.network import warn_of_input_scaling
from lockstep.tasks.images.objective import Objective


def _with_given_width(architecture: Architecture, num_classes: int | None, has_weights_file: bool) -> Architecture:
    if num_classes is None or num_classes == architecture.num_classes:
        return architecture
    if not has_weights_file:
        raise UsageError(f"--num-classes is {num_classes}, and the model has {architecture.num_classes}. Remove it.")
    return dataclasses.replace(architecture, num_classes=num_classes, classes=None)


def _built(architecture: Architecture, weights_file: str | None) -> nn.Module:
    if weights_file is None:
        return build_classifier(architecture, architecture.num_classes, pretrained=True, whole=True)
    warn_of_input_scaling(architecture)
    network = build_classifier(architecture, architecture.num_classes, pretrained=False, whole=True)
    fit_weights(network, read_state(Path(weights_file)), weights_file, whole=True)
    return network


def _load_exactly(network: nn.Module, file: Path) -> None:
    """A module that lacks one of the trained layers would run, and be wrong."""
    saved = {name: tensor.shape for name, tensor in read_tensors(file).items()}
    own = {name: tensor.shape for name, tensor in network.state_dict().items()}
    if differing := [name for name in sorted(saved | own) if saved.get(name) != own.get(name)]:
        raise UsageError(
            f"model= must have the tensors of {file}, by name and shape, and differs in {some(differing, 3)}. "
            "Give a module that is built as the trained one was."
        )
    network.load_state_dict(read_tensors(file))


def _objective(
    kind: type[Objective], architecture: Architecture, class_map: str | None, saved: dict[str, Any]
) -> Objective:
    own_classes, own_names = published_classes(architecture)
    if not class_map:
        return kind(own_classes, own_names, saved.get("label_ids"))
    found = read_class_map(class_map, known=set(own_classes), count=architecture.num_classes)
    classes = found.names
    if len(classes) != architecture.num_classes:
        raise UsageError(
            f"--class-map {class_map} names {len(classes)} classes, and the model has "
            f"{architecture.num_classes}. List them all, in index order."
        )
    return kind(classes, classes, found.ids)


def load_image_model(
    kind: type[Objective], settings: InferenceSettings, *, folder: Path | None, own_module: Any
) -> ImageModel:
    """With no `folder`, the model is the one that `settings` names."""
    architecture = Architecture.from_folder(folder) if folder else find_architecture(str(settings.model))
    saved = read_config(architecture.source) if isinstance(architecture.source, Path) else {}
    weights_file = None if folder else settings.checkpoint
    channels = architecture.data_config["input_size"][0]
    preprocessing = overridden(Preprocessing.from_timm(architecture.data_config), settings, channels)
    size = preprocessing.size
    architecture = _with_given_width(architecture, settings.num_classes, has_weights_file=weights_file is not None)
    architecture = architecture.fitted(size, settings.pretrained)

    network = _built(architecture, weights_file) if own_module is None else copy_of(own_module)
    check_output(network, architecture.name, channels=channels, size=size, width=architecture.num_classes)
    takes_channels_last = True
    if own_module is not None:  # after the first pass, which gives lazy layers their shapes
        _load_exactly(network, architecture.source / WEIGHTS)
        takes_channels_last = settle_memory_order(network, channels, size)
    return ImageModel(
        network=network,
        preprocessing=preprocessing,
        objective=_objective(kind, architecture, settings.class_map, saved),
        tta=saved.get("tta", False) if settings.tta == "auto" else settings.tta == "on",
        holdout=Holdout(**saved["holdout"]) if saved.get("holdout") else None,
        takes_channels_last=takes_channels_last,
    )

"""Opens a trained or published image model, and stops where its preprocessing or classes would be a guess."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from lockstep.config.commands import InferenceSettings
from lockstep.config.fields import flag
from lockstep.config.settings import TrainSettings
from lockstep.data.class_map import ClassMap, read_class_map
from lockstep.data.history import History
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.samples import doubt
from lockstep.formats.ownership import MODEL_CONFIG, WEIGHTS
from lockstep.nets.classifiers import Architecture, Guess, build_classifier, find_architecture, read_published_classes
from lockstep.nets.folder import describing_folder, read_config
from lockstep.nets.heads import check_output
from lockstep.nets.user_code import copy_of, settle_memory_order
from lockstep.nets.weights import fit_weights, read_state, read_tensors, resample_grid
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.tasks.images.defaults import overridden
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.objectives.base import Objective
from lockstep.tasks.images.objectives.calibration import read_temperature


def input_scaling_guess(architecture: Architecture) -> Guess | None:
    """A state dict does not say whether its Inception or GoogLeNet rescaled its input."""
    if architecture.arguments.get("transform_input") is not False:
        return None
    return Guess(
        f"These weights do not say which input their {architecture.name} takes",
        other_remedy="Those that began as torchvision's published ones take --mean 0.5 --std 0.5. Most others take "
        "--mean 0.485 0.456 0.406 --std 0.229 0.224 0.225.",
    )


def require_flags(guess: Guess | None, given: TrainSettings | InferenceSettings) -> None:
    if guess is None:
        return
    names = ["img_size" if name == "input_size" and not given.input_size else name for name in guess.settings]
    if lacking := [flag(name) for name in names if getattr(given, name) is None]:
        doubt(f"{guess.cause}. Give {' and '.join(lacking)}, as the weights were trained. {guess.other_remedy}".strip())


def require_known_input(architecture: Architecture, named_by: str) -> None:
    """For a model whose preprocessing has no flags. `named_by` is the flag that gives the model."""
    if guess := architecture.guess:
        flags = " and ".join(flag(name) for name in guess.settings)
        doubt(f"{guess.cause}. Train it with --config probe and its {flags}, and give that run as {named_by}.")


def _with_given_width(architecture: Architecture, num_classes: int | None, has_weights_file: bool) -> Architecture:
    if num_classes is None or num_classes == architecture.num_classes:
        return architecture
    if not has_weights_file:
        raise UsageError(f"--num-classes is {num_classes}, and the model has {architecture.num_classes}. Remove it.")
    return dataclasses.replace(architecture, num_classes=num_classes, classes=None)


def _guess_architecture(named: Architecture, cause: str, settings: InferenceSettings) -> Architecture:
    unknown = ("input_size", "mean", "std", *(("class_map",) if settings.needs_head else ()))
    remedy = "If they are those of --model itself, move the file to a folder of its own."
    return dataclasses.replace(named, guess=Guess(cause, unknown, remedy))


def _as_config_describes(named: Architecture, weights_file: Path, settings: InferenceSettings) -> Architecture:
    """`named` is what --model gives. A config.json beside the file says more, unless it is of another model."""
    folder = describing_folder(weights_file)
    if folder is None:
        scaling = input_scaling_guess(named.fitted(named.trained_size, pretrained=False))
        return dataclasses.replace(named, guess=named.guess or scaling)
    try:
        described = Architecture.from_folder(folder)
    except UsageError as error:
        cause = f"{error} So the preprocessing and the classes of {weights_file} are unknown"
        return _guess_architecture(named, cause, settings)
    is_same_architecture = (described.family, described.name) == (named.family, named.name)
    has_same_width = settings.num_classes in (None, described.num_classes)
    if not has_same_width or not (is_same_architecture or weights_file.name == WEIGHTS):
        cause = (
            f"{folder / MODEL_CONFIG} describes another model ({described.name}, {described.num_classes:,} classes), "
            f"so the preprocessing and the classes of {weights_file} are unknown"
        )
        return _guess_architecture(named, cause, settings)
    log.info(f"The preprocessing and the classes are those of {folder / MODEL_CONFIG}.")
    if is_same_architecture:
        return described
    sized = named.fitted(described.trained_size, pretrained=False)
    return dataclasses.replace(described, family=sized.family, name=sized.name, arguments=sized.arguments)


def _are_weights_of(folder: Path, weights_file: str | None) -> bool:
    return weights_file is None or Path(weights_file).resolve() == (folder / WEIGHTS).resolve()


def _build_network(architecture: Architecture, weights_file: str | None, *, needs_head: bool) -> nn.Module:
    if weights_file is None:
        whole = needs_head or isinstance(architecture.source, Path)
        return build_classifier(architecture, architecture.num_classes, pretrained=True, whole=whole)
    network = build_classifier(architecture, architecture.num_classes, pretrained=False, whole=True)
    state = resample_grid(read_state(Path(weights_file)), network, architecture.trained_size)
    fit_weights(network, state, weights_file, whole=True)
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


def _find_moved_class(listed: Sequence[str], own: Sequence[str]) -> tuple[int, int] | None:
    """The place of a name in `listed`, and its other place among the model's `own`. Letter case aside."""
    listed = [name.casefold() for name in listed]
    own = [name.casefold() for name in own]
    if all(name.isdecimal() for name in own) and set(listed) != set(own):
        return None  # numbers may be renamed, even to other numbers
    place_of = {name: place for place, name in enumerate(own)}
    moved = (place for place, name in enumerate(listed) if name != own[place] and name in place_of)
    return next(((place, place_of[listed[place]]) for place in moved), None)


def _refuse_other_order(found: ClassMap, own: list[str], class_map: str) -> None:
    for listed in (found.names, found.ids or ()):
        if moved := _find_moved_class(listed, own):
            place, own_place = moved
            raise UsageError(
                f"--class-map {class_map} makes {listed[place]!r} the model's output {place}, and the model learned it "
                f"as output {own_place}. Its order is {some(own)}. Remove the flag, or list the classes in that order. "
                "If the data's numbers follow this file, write class names in their place."
            )


def _objective(
    kind: type[Objective], architecture: Architecture, settings: InferenceSettings, saved: dict[str, Any]
) -> Objective:
    class_map = settings.class_map
    own_classes, own_names = read_published_classes(architecture)
    if not class_map:
        return kind(own_classes, own_names, saved.get("label_ids"))
    found = read_class_map(class_map, known=set(own_classes), count=architecture.num_classes)
    classes = found.names
    if len(classes) != architecture.num_classes:
        raise UsageError(
            f"--class-map {class_map} names {len(classes)} classes, and the model has "
            f"{architecture.num_classes}. List them all, in index order."
        )
    if architecture.classes or settings.pretrained:  # for other weights, the names are a guess from their number
        _refuse_other_order(found, own_classes, class_map)
    return kind(classes, classes, found.ids)


def load_image_model(
    kind: type[Objective], settings: InferenceSettings, *, folder: Path | None, own_module: Any
) -> ImageModel:
    """With no `folder`, the model is the one that `settings` names."""
    architecture = Architecture.from_folder(folder) if folder else find_architecture(str(settings.model))
    weights_file = None if folder else settings.checkpoint
    if weights_file:
        architecture = _as_config_describes(architecture, Path(weights_file), settings)
    require_flags(architecture.guess, settings)
    saved = read_config(architecture.source) if isinstance(architecture.source, Path) else {}
    if saved.get("task", kind.task) != kind.task:
        raise UsageError(
            f"{architecture.source} holds a {saved['task']} model. Give it as --checkpoint, with no --model."
        )
    channels = architecture.data_config["input_size"][0]
    if settings.input_size and settings.input_size[0] != channels:
        raise UsageError(f"--input-size gives {settings.input_size[0]} channels, and the model takes {channels}.")
    preprocessing = overridden(Preprocessing.from_timm(architecture.data_config), settings, channels)
    size = preprocessing.size
    architecture = _with_given_width(architecture, settings.num_classes, has_weights_file=weights_file is not None)
    architecture = architecture.fitted(size, settings.pretrained)
    if not architecture.num_classes and not settings.needs_head:
        architecture = dataclasses.replace(architecture, num_classes=1)  # its features are found by what a head gets

    if own_module is None:
        network = _build_network(architecture, weights_file, needs_head=settings.needs_head)
    else:
        network = copy_of(own_module)
    check_output(network, architecture.name, channels=channels, size=size, width=architecture.num_classes)
    takes_channels_last = True
    if own_module is not None:  # after the first pass, which gives lazy layers their shapes
        _load_exactly(network, architecture.source / WEIGHTS)
        takes_channels_last = settle_memory_order(network, channels, size)
    objective = _objective(kind, architecture, settings, saved)
    origin = f"{architecture.source}/{MODEL_CONFIG}"
    objective.restore(saved, origin)
    # The temperature and the familiar features were fitted to the folder's own weights, and hold for no others.
    is_as_saved = bool(saved) and _are_weights_of(architecture.source, weights_file)
    return ImageModel(
        network=network,
        preprocessing=preprocessing,
        objective=objective,
        tta=saved.get("tta", False) if settings.tta == "auto" else settings.tta == "on",
        history=History.from_config(saved, origin),
        takes_channels_last=takes_channels_last,
        temperature=read_temperature(saved, origin) if settings.is_calibrated and is_as_saved else 1.0,
        folder=architecture.source if is_as_saved else None,
    )

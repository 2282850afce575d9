"""Builds the network that an image run starts from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from timm.layers import convert_splitbn_model
from torch import nn

from lockstep.config.literals import literal_arguments
from lockstep.config.settings import TrainSettings
from lockstep.console import log
from lockstep.data.samples import Samples
from lockstep.errors import UsageError, some
from lockstep.files import read_json
from lockstep.nets.classifiers import OWN_MODULE, Architecture, build_classifier
from lockstep.nets.folder import CONFIG, TRANSFORMERS, WEIGHTS, find_model_folder
from lockstep.nets.outputs import check_output
from lockstep.nets.own_module import require_trainable
from lockstep.nets.positions import regridded
from lockstep.nets.transformers_net import TransformersNet
from lockstep.nets.weights import fit_weights, read_state
from lockstep.sizes import Size
from lockstep.tasks.images.defaults import fine_tunes
from lockstep.tasks.images.guesses import input_scaling_guess, require_flags
from lockstep.tasks.images.head_rows import HeadRows, last_layers
from lockstep.tasks.images.objective import Objective
from lockstep.tasks.weights_file import describing_folder
from lockstep.tensors import State


def fitted_architecture(
    architecture: Architecture, asked: TrainSettings, size: Size, *, resuming: bool = False
) -> Architecture:
    if resuming and asked.gp is None:  # a run stores any other pooling as --gp
        architecture = architecture.with_towers_pooling()
    arguments: dict[str, Any] = {"drop_rate": asked.drop, "drop_path_rate": asked.drop_path}
    arguments |= {"drop_block_rate": asked.drop_block, "global_pool": asked.gp, "bn_eps": asked.bn_eps}
    if asked.aux_factor:
        arguments["aux_logits"] = True
    if asked.in_chans != architecture.arguments.get("in_chans", 3):
        arguments["in_chans"] = asked.in_chans
    arguments |= literal_arguments(asked.model_kwargs, "model_kwargs")
    return architecture.fitted(size, asked.pretrained, **arguments)


def pooling_choice(architecture: Architecture, asked: TrainSettings) -> str | None:
    return architecture.arguments.get("global_pool") if architecture.family == TRANSFORMERS else asked.gp


def _linear_head(network: nn.Module) -> nn.Linear | None:
    get_classifier = getattr(network, "get_classifier", None)
    head = get_classifier() if get_classifier else None
    return head if isinstance(head, nn.Linear) else None


def _calm_head(network: nn.Module) -> None:
    """timm scales EfficientNet's head by the number of classes. With few, the first logits are huge and cost epochs."""
    head = _linear_head(network)
    if head and (excess := float(head.weight.detach().std()) * head.in_features**0.5) > 1:
        head.weight.data /= excess


@torch.no_grad()
def _initialize_head(network: nn.Module, asked: TrainSettings) -> None:
    if asked.head_init_scale is None and asked.head_init_bias is None:
        return
    head = _linear_head(network)
    if head is None or head.bias is None:
        raise UsageError(f"{asked.model} names no linear head with a bias. Remove --head-init-scale and -bias.")
    if asked.head_init_scale is not None:
        head.weight.mul_(asked.head_init_scale)
        head.bias.mul_(asked.head_init_scale)
    if asked.head_init_bias is not None:
        head.bias.fill_(asked.head_init_bias)


def _checkpoint_gradients(network: Any, name: str) -> None:
    try:
        network.set_grad_checkpointing(True)
    except (AttributeError, AssertionError, NotImplementedError):
        raise UsageError(f"{name} has no --grad-checkpointing. Remove it, and raise --grad-accum-steps.") from None


def _with_training_options(network: nn.Module, asked: TrainSettings, name: str) -> nn.Module:
    """Those that change nothing in a saved model but its weights."""
    _initialize_head(network, asked)
    if asked.grad_checkpointing:
        _checkpoint_gradients(network, name)
    if asked.bn_momentum is not None:
        for module in network.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.momentum = asked.bn_momentum
    return convert_splitbn_model(network, asked.aug_splits) if asked.split_bn else network


def without_split_norms(state: Mapping[str, torch.Tensor]) -> State:
    return {name: tensor for name, tensor in state.items() if ".aux_bn." not in name}


def _initial_file(asked: TrainSettings) -> tuple[Path, dict[str, Any]]:
    """The weights of --initial-checkpoint, and the config.json that describes them, if any."""
    path = Path(str(asked.initial_checkpoint))
    if path.is_dir():
        path = find_model_folder(str(path)) / WEIGHTS
    folder = describing_folder(path)
    return path, read_json(folder / CONFIG) if folder else {}


def _published_rows(architecture: Architecture, objective: Objective) -> HeadRows | None:
    return HeadRows.of(architecture.saved | {"label_names": architecture.classes}, objective, architecture.source)


def has_new_head(asked: TrainSettings, architecture: Architecture, objective: Objective) -> bool:
    """On a pretrained body. It counts as new if most of its rows are."""
    if not asked.pretrained or asked.initial_checkpoint or architecture.family == OWN_MODULE:
        return False
    width = len(objective.classes)
    rows = _published_rows(architecture, objective)
    return 2 * len(rows.kept) < width if rows else width != architecture.num_classes


def _with_rows_by_name(
    state: State, network: nn.Module, rows: HeadRows | None, *, asked: TrainSettings, size: Size, train: Samples
) -> State:
    if rows is None or rows.changes_nothing:
        return state
    classes = rows.objective.classes
    if not rows.kept and rows.width != len(classes):  # loading leaves such a head new
        return state
    own = network.state_dict()
    moved: State = {}
    for layer in last_layers(network, channels=asked.in_chans, size=size, width=len(classes)):
        name = f"{layer}.weight"
        if name in state and state[name].shape == (rows.width, *own[name].shape[1:]):
            moved |= rows.of_layer(layer, state, train)
    if moved:
        new = [name for name, place in zip(classes, rows.places, strict=True) if place is None]
        rest = f", and has new ones for {some(new)}" if new else ""
        log.info(f"The head keeps its rows for {len(rows.kept):,} of the {len(classes):,} {rows.objective.noun}{rest}.")
    return state | moved


def _built(
    asked: TrainSettings, architecture: Architecture, objective: Objective, *, train: Samples, pretrained: bool
) -> nn.Module:
    width = len(objective.classes)
    network = build_classifier(architecture, width, pretrained=pretrained)
    if not asked.pretrained or width != architecture.num_classes:
        _calm_head(network)
        if head := _linear_head(network):
            objective.start_head(head, train)
    return network


def _pretrained(
    asked: TrainSettings, architecture: Architecture, objective: Objective, *, size: Size, train: Samples
) -> nn.Module:
    rows = _published_rows(architecture, objective)
    is_as_wide = len(objective.classes) == architecture.num_classes
    keeps_rows = bool(rows.kept) if rows else is_as_wide
    if asked.initial_checkpoint or asked.head_fit or not (keeps_rows or is_as_wide):  # all of the head is replaced
        return _built(asked, architecture, objective, train=train, pretrained=True)
    earlier = build_classifier(architecture, architecture.num_classes, pretrained=True)
    if keeps_rows and isinstance(earlier, TransformersNet):
        earlier.require_published_head(architecture.source)
    if rows is None or rows.changes_nothing:
        return earlier
    network = earlier if is_as_wide else _built(asked, architecture, objective, train=train, pretrained=False)
    width = len(objective.classes)
    check_output(network, asked.model, channels=asked.in_chans, size=size, width=width)
    state = _with_rows_by_name(earlier.state_dict(), network, rows, asked=asked, size=size, train=train)
    fit_weights(network, state, architecture.source, width=width)
    return network


def _load_initial(
    network: nn.Module,
    asked: TrainSettings,
    architecture: Architecture,
    objective: Objective,
    *,
    size: Size,
    train: Samples,
) -> None:
    path, saved = _initial_file(asked)
    is_scaling_known = (saved.get("model_args") or {}).get("transform_input") is False
    if not is_scaling_known and "transform_input" not in literal_arguments(asked.model_kwargs, "model_kwargs"):
        require_flags(input_scaling_guess(architecture), asked)
    state = read_state(path)
    if trained_size := saved.get("pretrained_cfg", {}).get("input_size"):
        state = regridded(state, network, Size.of(trained_size))
    rows = HeadRows.of(saved, objective, path.parent / CONFIG)
    state = _with_rows_by_name(state, network, rows, asked=asked, size=size, train=train)
    fit_weights(network, state, path, width=len(objective.classes))


def create_network(
    asked: TrainSettings,
    architecture: Architecture,
    *,
    own_copy: nn.Module | None,
    size: Size,
    objective: Objective,
    train: Samples,
    resuming: bool,
) -> nn.Module:
    """`own_copy` is the copy of a caller's module. If `resuming`, no weights are read: a checkpoint's follow."""
    width = len(objective.classes)
    if fine_tunes(asked):
        require_flags(architecture.guess, asked)
    torch.manual_seed(asked.seed)
    if own_copy is not None:
        require_trainable(own_copy)
        network = own_copy
    elif asked.pretrained and not resuming:
        network = _pretrained(asked, architecture, objective, size=size, train=train)
    else:
        network = _built(asked, architecture, objective, train=train, pretrained=False)
    name = asked.model if own_copy is None else architecture.name
    first_size = size.with_long_side(asked.progressive_size or max(size))
    for each_size in dict.fromkeys((first_size, size)):
        check_output(network, name, channels=asked.in_chans, size=each_size, width=width)
    if own_copy is not None:  # a last batch or a prediction may have one image, and `squeeze()` would drop its row
        check_output(network, name, channels=asked.in_chans, size=size, width=width, count=1)
    if asked.aux_factor and not getattr(network, "aux_logits", False):
        raise UsageError(f"{name} has no auxiliary head. Remove --aux-factor.")
    if asked.initial_checkpoint and not resuming:
        _load_initial(network, asked, architecture, objective, size=size, train=train)
    return _with_training_options(network, asked, name)

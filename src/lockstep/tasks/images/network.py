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
from lockstep.errors import UsageError
from lockstep.files import read_json
from lockstep.nets.classifiers import Architecture, build_classifier
from lockstep.nets.folder import CONFIG, WEIGHTS, find_model_folder
from lockstep.nets.outputs import check_output
from lockstep.nets.own_module import require_trainable
from lockstep.nets.positions import regridded
from lockstep.nets.weights import fit_weights, read_state
from lockstep.sizes import Size
from lockstep.tasks.images.objective import Objective
from lockstep.tasks.weights_file import describing_folder
from lockstep.tensors import State


def fitted_architecture(architecture: Architecture, asked: TrainSettings, size: Size) -> Architecture:
    arguments: dict[str, Any] = {"drop_rate": asked.drop, "drop_path_rate": asked.drop_path}
    arguments |= {"drop_block_rate": asked.drop_block, "global_pool": asked.gp, "bn_eps": asked.bn_eps}
    if asked.aux_factor:
        arguments["aux_logits"] = True
    if asked.in_chans != architecture.arguments.get("in_chans", 3):
        arguments["in_chans"] = asked.in_chans
    arguments |= literal_arguments(asked.model_kwargs, "model_kwargs")
    return architecture.fitted(size, asked.pretrained, **arguments)


def warn_of_input_scaling(architecture: Architecture) -> None:
    """A state dict does not say whether its Inception or GoogLeNet rescaled its input."""
    if architecture.arguments.get("transform_input") is False:
        log.warning(
            f"If these weights come from torchvision's published {architecture.name}, they expect other input: "
            "give --mean 0.5 --std 0.5."
        )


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


def _initial_state(path: Path, network: nn.Module) -> State:
    state = read_state(path)
    folder = describing_folder(path)
    described = read_json(folder / CONFIG).get("pretrained_cfg", {}) if folder else {}
    return regridded(state, network, Size.of(described["input_size"])) if "input_size" in described else state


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
    torch.manual_seed(asked.seed)
    if own_copy is not None:
        require_trainable(own_copy)
        network = own_copy
    else:
        network = build_classifier(architecture, width, pretrained=asked.pretrained and not resuming)
        if not asked.pretrained or width != architecture.num_classes:
            _calm_head(network)
            if head := _linear_head(network):
                objective.start_head(head, train)
    name = asked.model if own_copy is None else architecture.name
    first_size = size.with_long_side(asked.progressive_size or max(size))
    for each_size in dict.fromkeys((first_size, size)):
        check_output(network, name, channels=asked.in_chans, size=each_size, width=width)
    if own_copy is not None:  # a last batch or a prediction may have one image, and `squeeze()` would drop its row
        check_output(network, name, channels=asked.in_chans, size=size, width=width, count=1)
    if asked.aux_factor and not getattr(network, "aux_logits", False):
        raise UsageError(f"{name} has no auxiliary head. Remove --aux-factor.")
    if asked.initial_checkpoint and not resuming:
        path = Path(asked.initial_checkpoint)
        if path.is_dir():
            path = find_model_folder(str(path)) / WEIGHTS
        fit_weights(network, _initial_state(path, network), path, width=width)
        warn_of_input_scaling(architecture)
    return _with_training_options(network, asked, name)

"""`torchvision/NAME`."""

import re
from typing import Any

import torchvision
from torch import nn

from lockstep.errors import UsageError, suggestion
from lockstep.tensors import State

_WITH_AUXILIARY_HEADS = ("inception_v3", "googlenet")
_TORCHVISION_SPELLING = {"drop_rate": "dropout", "drop_path_rate": "stochastic_depth_prob"}


def find_weights(spec: str) -> tuple[str, Any]:
    """The architecture and published weights of NAME, or of NAME.WEIGHTS such as resnet50.IMAGENET1K_V1."""
    name, _, tag = spec.partition(".")
    names = torchvision.models.list_models(torchvision.models)
    if name not in names:
        raise UsageError(f"Unknown model torchvision/{name}.{suggestion(name, names)}")
    choices = torchvision.models.get_model_weights(name).__members__
    choice = tag.upper() or "DEFAULT"
    if choice not in choices:
        raise UsageError(f"torchvision/{name} has no weights called {tag}. It has: {', '.join(choices)}.")
    return name, choices[choice]


def data_config(weights: Any) -> dict[str, Any]:
    transform = weights.transforms()
    size = transform.crop_size[0]
    return {
        "input_size": [3, size, size],
        "mean": transform.mean,
        "std": transform.std,
        # timm floors size / crop_pct, so the quotient must not fall a hair short of torchvision's resize.
        "crop_pct": int(size / transform.resize_size[0] * 1e6) / 1e6,
        "interpolation": transform.interpolation.value,
    }


def own_arguments(name: str, size: int, pretrained: bool) -> dict[str, Any]:
    if name in _WITH_AUXILIARY_HEADS:
        return {"aux_logits": False, "init_weights": True, "transform_input": pretrained}
    if name.startswith("vit_"):
        return {"image_size": size}
    return {}


def build(name: str, num_classes: int, in_chans: int = 3, **arguments: Any) -> nn.Module:
    arguments = {_TORCHVISION_SPELLING.get(key, key): value for key, value in arguments.items()}
    network = torchvision.models.get_model(name, num_classes=num_classes, **arguments)
    if in_chans != 3:
        stem = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
        stem.in_channels = in_chans
        # Dividing by the root of 3 gives the sum of three random channels the variance of one.
        stem.weight = nn.Parameter(stem.weight.detach().sum(1, keepdim=True) / 3**0.5)
    return network


def download(weights: Any) -> State:
    state = weights.get_state_dict(progress=False, check_hash=True, weights_only=True, map_location="cpu")
    # The published DenseNets predate a ban on dots in module names.
    return {re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])", r"\1\2", key): value for key, value in state.items()}

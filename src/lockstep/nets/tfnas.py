"""The TF-NAS network (Hu, Wu and He, ECCV 2020), with the original's parameter names, and its `model.config`."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from timm.layers import DropPath
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import nn

from lockstep.support.errors import UsageError, suggestion

Config = dict[str, Any]
STAGES = tuple(f"stage{number}" for number in range(1, 7))
PARTS = ("first_stem", "second_stem", *STAGES, "feature_mix_layer", "classifier")

_ACTIVATIONS: dict[str | None, type[nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "swish": nn.SiLU,
    "h-swish": nn.Hardswish,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    None: nn.Identity,
}


class _SearchStage(NamedTuple):
    width: int
    first_stride: int
    activation: str


_SEARCH_STAGES = (
    _SearchStage(width=24, first_stride=2, activation="relu"),
    _SearchStage(width=40, first_stride=2, activation="swish"),
    _SearchStage(width=80, first_stride=2, activation="swish"),
    _SearchStage(width=112, first_stride=1, activation="swish"),
    _SearchStage(width=192, first_stride=2, activation="swish"),
    _SearchStage(width=320, first_stride=1, activation="swish"),
)
_ORDERS = {"_".join(order) for order in itertools.permutations(("weight", "bn", "act"))}


class Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    expected: str  # completes "the field must be ..."


def _whole_number(least: int, most: int) -> Rule:
    return Rule(lambda value: type(value) is int and least <= value <= most, f"a whole number from {least} to {most}")


def _one_of(*choices: str | None) -> Rule:
    return Rule(lambda value: value in choices, "one of " + ", ".join(choice or "null" for choice in choices))


_COUNT = _whole_number(1, 65536)
_COUNT_OR_ZERO = _whole_number(0, 65536)
_SWITCH = Rule(lambda value: isinstance(value, bool), "true or false")
_KERNEL_SIZE = Rule(lambda value: type(value) is int and 0 < value < 32 and value % 2 == 1, "an odd number below 32")


_NORM = {"use_bn": _SWITCH, "affine": _SWITCH, "act_func": _one_of("relu", "relu6", "swish", "h-swish", None)}
_ORDER = {"ops_order": _one_of(*sorted(_ORDERS))}
_WIDTHS = {"in_channels": _COUNT, "out_channels": _COUNT}
_KERNEL = {"kernel_size": _KERNEL_SIZE, "stride": _COUNT, "groups": _COUNT, "has_shuffle": _SWITCH, "bias": _SWITCH}
_LINEAR = {
    "in_features": _COUNT,
    "out_features": _COUNT,
    "bias": _SWITCH,
    "act_func": _one_of("relu", "relu6", "tanh", "sigmoid", None),
}
_FIELDS: dict[str, dict[str, Rule]] = {
    "ConvLayer": _WIDTHS | _KERNEL | _NORM | _ORDER,
    "IdentityLayer": _WIDTHS | _NORM | _ORDER,
    "MBInvertedResBlock": _WIDTHS | _KERNEL | _NORM | {"mid_channels": _COUNT, "se_channels": _COUNT_OR_ZERO},
    "LinearLayer": _NORM | _ORDER | _LINEAR,
}


def _layers(config: Config, origin: object) -> Iterator[tuple[str, Any]]:
    for part in PARTS:
        if part not in config:
            raise UsageError(f"{origin} lacks {part}. A TF-NAS config has: {', '.join(PARTS)}.")
        if part not in STAGES:
            yield part, config[part]
        elif isinstance(config[part], list):
            yield from ((f"{part}[{index}]", layer) for index, layer in enumerate(config[part]))
        else:
            raise UsageError(f"{origin}: {part} must be a list of layers.")


def _check_name(layer: Any, where: str, is_classifier: bool) -> None:
    allowed = ["LinearLayer"] if is_classifier else [name for name in _FIELDS if name != "LinearLayer"]
    if not isinstance(layer, dict) or layer.get("name") not in allowed:
        raise UsageError(f"{where}: the field name must be one of {', '.join(allowed)}.")


def _check_fields(layer: Config, where: str) -> None:
    rules = _FIELDS[layer["name"]]
    if unknown := layer.keys() - rules.keys() - {"name"}:
        field = unknown.pop()
        raise UsageError(f"{where}: unknown field {field}.{suggestion(field, rules)} Remove or rename it.")
    for field, rule in rules.items():
        if field not in layer:
            raise UsageError(f"{where}: the field {field} must be {rule.expected}, and is missing.")
        if not rule.accepts(layer[field]):
            raise UsageError(f"{where}: the field {field} must be {rule.expected}, and is {layer[field]!r}.")


def _check_widths(layer: Config, where: str, width_before: int | None) -> None:
    field = "in_features" if layer["name"] == "LinearLayer" else "in_channels"
    in_width = layer[field]
    if width_before is not None and in_width != width_before:
        raise UsageError(f"{where}: the field {field} must be {width_before}, the width before it, and is {in_width}.")
    if layer["name"] == "IdentityLayer" and layer["out_channels"] != in_width:
        raise UsageError(f"{where}: the field out_channels must equal in_channels.")
    if "groups" in layer:
        middle = max(layer.get("mid_channels", 0), in_width)
        widths = (in_width, middle, layer["out_channels"], layer.get("se_channels", 0))
        if any(width % layer["groups"] for width in widths):
            raise UsageError(f"{where}: the field groups must divide the layer's widths.")


def check_config(config: Config, origin: object) -> None:
    width_before = None
    for place, layer in _layers(config, origin):
        where = f"{origin}, layer {place}"
        _check_name(layer, where, is_classifier=place == "classifier")
        _check_fields(layer, where)
        _check_widths(layer, where, width_before)
        width_before = layer.get("out_channels")


def _layer(name: str, in_width: int, width: int, *, kernel: int, stride: int, activation: str, **more: Any) -> Config:
    return {
        "name": name,
        "in_channels": in_width,
        "out_channels": width,
        "kernel_size": kernel,
        "stride": stride,
        "groups": 1,
        "has_shuffle": False,
        "bias": False,
        "use_bn": True,
        "affine": True,
        "act_func": activation,
        **more,
    }


def _derive_stages(checkpoint: Mapping[str, Any], in_width: int) -> Config:
    """Takes the depth of each stage, and the operation of each block, that the search rated highest."""
    state = {key.removeprefix("module."): value for key, value in checkpoint["state_dict"].items()}
    stages: Config = {}
    for name, stage in zip(STAGES, _SEARCH_STAGES, strict=True):
        stages[name] = []
        depth = int(state[f"{name}.betas"].argmax()) + 1
        for number in range(1, depth + 1):
            # The operations are numbered 0 to 7. Odd ones are the wider of a pair, the pairs alternate
            # between kernels of 3 and 5, and the last four have squeeze-and-excitation.
            operation = int(state[f"{name}.block{number}.log_alphas"].argmax())
            channel_mask = checkpoint["mc_mask_dddict"][name][f"block{number}"][operation]
            se_channels = 0
            if operation >= 4:
                se_channels = in_width * (1 + operation % 2)
            block = _layer(
                "MBInvertedResBlock",
                in_width,
                stage.width,
                kernel=3 if operation % 4 < 2 else 5,
                stride=stage.first_stride if number == 1 else 1,
                activation=stage.activation,
                mid_channels=int(channel_mask.sum()),
                se_channels=se_channels,
            )
            stages[name].append(block)
            in_width = stage.width
    return stages


def config_from_search(checkpoint: Mapping[str, Any], origin: object) -> Config:
    try:
        stages = _derive_stages(checkpoint, in_width=16)
    except (KeyError, IndexError, AttributeError, TypeError) as error:
        raise UsageError(
            f"{origin} is not a TF-NAS search checkpoint: it lacks {error}. "
            "Trained weights go to --initial-checkpoint, with their model.config as --model."
        ) from error
    order = "weight_bn_act"
    return {
        "first_stem": _layer("ConvLayer", 3, 32, kernel=3, stride=2, activation="relu", ops_order=order),
        "second_stem": _layer(
            "MBInvertedResBlock", 32, 16, kernel=3, stride=1, activation="relu", mid_channels=32, se_channels=8
        ),
        **stages,
        "feature_mix_layer": _layer("ConvLayer", 320, 1280, kernel=1, stride=1, activation="swish", ops_order=order),
        "classifier": {
            "name": "LinearLayer",
            "in_features": 1280,
            "out_features": 1000,
            "bias": True,
            "use_bn": False,
            "affine": False,
            "act_func": None,
            "ops_order": order,
        },
    }


class _Shuffle(nn.Module):
    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(1, (self.groups, -1)).transpose(1, 2).flatten(1, 2)


def _shuffle(layer: Config) -> nn.Module:
    if layer["has_shuffle"] and layer["groups"] > 1:
        return _Shuffle(layer["groups"])
    return nn.Identity()


def _norm(layer: Config, width: int) -> nn.Module:
    if not layer["use_bn"]:
        return nn.Identity()
    kind = nn.BatchNorm1d if layer["name"] == "LinearLayer" else nn.BatchNorm2d
    return kind(width, affine=layer["affine"], track_running_stats=layer["affine"])


def _spatial_conv(layer: Config, in_width: int, width: int, *, groups: int) -> nn.Conv2d:
    kernel = layer["kernel_size"]
    return nn.Conv2d(
        in_width, width, kernel, stride=layer["stride"], padding=kernel // 2, groups=groups, bias=layer["bias"]
    )


def _build_sequential(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _build_ordered_layer(layer: Config) -> nn.Sequential:
    """A linear, convolutional or identity layer, with its norm and activation in the order that it names."""
    weight: dict[str, nn.Module] = {}
    if layer["name"] == "LinearLayer":
        in_width = layer["in_features"]
        width = layer["out_features"]
        weight = {"linear": nn.Linear(in_width, width, bias=layer["bias"])}
    else:
        in_width = layer["in_channels"]
        width = layer["out_channels"]
    if layer["name"] == "ConvLayer":
        weight = {"conv": _spatial_conv(layer, in_width, width, groups=layer["groups"]), "shuffle": _shuffle(layer)}
    order = layer["ops_order"].split("_")
    normalizes_input = order.index("bn") < order.index("weight")
    norm = _norm(layer, in_width if normalizes_input else width)
    steps = {"weight": weight, "bn": {"bn": norm}, "act": {"act": _ACTIVATIONS[layer["act_func"]]()}}
    return _build_sequential(**{name: module for step in order for name, module in steps[step].items()})


class _InvertedBlock(nn.Module):
    CHAIN = "inverted_bottleneck depth_conv squeeze_excite point_linear"  # for the fused kernels, as `forward` has it

    def __init__(self, layer: Config, drop_connect: float) -> None:
        super().__init__()
        in_width = layer["in_channels"]
        middle = max(layer["mid_channels"], in_width)
        width = layer["out_channels"]
        groups = layer["groups"]
        bias = layer["bias"]
        activation = _ACTIVATIONS[layer["act_func"]]

        self.inverted_bottleneck: nn.Module = nn.Identity()
        if middle > in_width:
            self.inverted_bottleneck = _build_sequential(
                conv=nn.Conv2d(in_width, middle, 1, groups=groups, bias=bias),
                bn=_norm(layer, middle),
                act=activation(),
                shuffle=_shuffle(layer),
            )
        depthwise = _spatial_conv(layer, middle, middle, groups=middle)
        self.depth_conv = _build_sequential(conv=depthwise, bn=_norm(layer, middle), act=activation())
        self.squeeze_excite = None
        if squeezed := layer["se_channels"]:
            self.squeeze_excite = SqueezeExcite(middle, act_layer=activation, rd_channels=squeezed, device="meta")
            self.squeeze_excite.conv_reduce = nn.Conv2d(middle, squeezed, 1, groups=groups)  # timm's have no groups
            self.squeeze_excite.conv_expand = nn.Conv2d(squeezed, middle, 1, groups=groups)
        project = nn.Conv2d(middle, width, 1, groups=groups, bias=bias)
        self.point_linear = _build_sequential(conv=project, bn=_norm(layer, width), shuffle=_shuffle(layer))
        self.has_skip = layer["stride"] == 1 and in_width == width
        self.drop_path = DropPath(drop_connect) if self.has_skip else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.depth_conv(self.inverted_bottleneck(x))
        if self.squeeze_excite is not None:
            y = self.squeeze_excite(y)
        y = self.point_linear(y)
        return y if self.drop_path is None else self.drop_path(y) + x


def _build_layer(layer: Config, drop_connect: float = 0.0) -> nn.Module:
    if layer["name"] == "MBInvertedResBlock":
        return _InvertedBlock(layer, drop_connect)
    return _build_ordered_layer(layer)


def adapt_config(config: Config, num_classes: int, in_chans: int) -> Config:
    return config | {
        "first_stem": config["first_stem"] | {"in_channels": in_chans},
        "classifier": config["classifier"] | {"out_features": num_classes},
    }


class TfNas(nn.Sequential):
    def __init__(
        self, config: Config, num_classes: int, in_chans: int = 3, drop_rate: float = 0.0, drop_path_rate: float = 0.0
    ) -> None:
        config = adapt_config(config, num_classes, in_chans)
        # The drop rate grows linearly over the blocks, of which the second stem is the first.
        block_count = 1 + sum(len(config[stage]) for stage in STAGES)
        rates = (drop_path_rate * number / block_count for number in range(1, block_count + 1))
        parts: OrderedDict[str, nn.Module] = OrderedDict()
        parts["first_stem"] = _build_layer(config["first_stem"])
        parts["second_stem"] = _build_layer(config["second_stem"], next(rates))
        for stage in STAGES:
            parts[stage] = nn.Sequential(*(_build_layer(layer, next(rates)) for layer in config[stage]))
        parts["feature_mix_layer"] = _build_layer(config["feature_mix_layer"])
        parts["pool"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(drop_rate))
        parts["classifier"] = _build_layer(config["classifier"])
        super().__init__(parts)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

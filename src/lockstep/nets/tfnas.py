"""The TF-NAS network (Hu, Wu and He, ECCV 2020), with the original's parameter names."""

from collections import OrderedDict

import torch
from timm.layers import DropPath
from torch import nn

from lockstep.nets.tfnas_config import STAGES, Config

_ACTIVATIONS: dict[str | None, type[nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "swish": nn.SiLU,
    "h-swish": nn.Hardswish,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    None: nn.Identity,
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


def _named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _ordered_layer(layer: Config) -> nn.Sequential:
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
    return _named(**{name: module for step in order for name, module in steps[step].items()})


class _InvertedBlock(nn.Module):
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
            self.inverted_bottleneck = _named(
                conv=nn.Conv2d(in_width, middle, 1, groups=groups, bias=bias),
                bn=_norm(layer, middle),
                act=activation(),
                shuffle=_shuffle(layer),
            )
        depthwise = _spatial_conv(layer, middle, middle, groups=middle)
        self.depth_conv = _named(conv=depthwise, bn=_norm(layer, middle), act=activation())
        self.squeeze_excite = None
        if squeezed := layer["se_channels"]:
            self.squeeze_excite = _named(
                conv_reduce=nn.Conv2d(middle, squeezed, 1, groups=groups),
                act=activation(),
                conv_expand=nn.Conv2d(squeezed, middle, 1, groups=groups),
            )
        project = nn.Conv2d(middle, width, 1, groups=groups, bias=bias)
        self.point_linear = _named(conv=project, bn=_norm(layer, width), shuffle=_shuffle(layer))
        is_residual = layer["stride"] == 1 and in_width == width
        self.drop_connect = DropPath(drop_connect) if is_residual else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.depth_conv(self.inverted_bottleneck(x))
        if self.squeeze_excite is not None:
            y = y * self.squeeze_excite(y.mean((2, 3), keepdim=True)).sigmoid()
        y = self.point_linear(y)
        if self.drop_connect is None:  # the block changes the shape, so it has no shortcut
            return y
        return x + self.drop_connect(y)


def _build_layer(layer: Config, drop_connect: float = 0.0) -> nn.Module:
    if layer["name"] == "MBInvertedResBlock":
        return _InvertedBlock(layer, drop_connect)
    return _ordered_layer(layer)


def fitted_config(config: Config, num_classes: int, in_chans: int) -> Config:
    return config | {
        "first_stem": config["first_stem"] | {"in_channels": in_chans},
        "classifier": config["classifier"] | {"out_features": num_classes},
    }


class TfNas(nn.Sequential):
    def __init__(
        self, config: Config, num_classes: int, in_chans: int = 3, drop_rate: float = 0.0, drop_path_rate: float = 0.0
    ) -> None:
        config = fitted_config(config, num_classes, in_chans)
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

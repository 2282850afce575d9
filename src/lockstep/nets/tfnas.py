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
    return _Shuffle(layer["groups"]) if layer["has_shuffle"] and layer["groups"] > 1 else nn.Identity()


def _norm(layer: Config, width: int) -> nn.Module:
    kind = nn.BatchNorm1d if layer["name"] == "LinearLayer" else nn.BatchNorm2d
    return (
        kind(width, affine=layer["affine"], track_running_stats=layer["affine"]) if layer["use_bn"] else nn.Identity()
    )


def _named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _ordered_layer(layer: Config) -> nn.Sequential:
    weight: dict[str, nn.Module] = {}
    if layer["name"] == "LinearLayer":
        in_width, width = layer["in_features"], layer["out_features"]
        weight = {"linear": nn.Linear(in_width, width, layer["bias"])}
    else:
        in_width, width = layer["in_channels"], layer["out_channels"]
    if layer["name"] == "ConvLayer":
        kernel = layer["kernel_size"]
        conv = nn.Conv2d(
            in_width, width, kernel, layer["stride"], kernel // 2, groups=layer["groups"], bias=layer["bias"]
        )
        weight = {"conv": conv, "shuffle": _shuffle(layer)}
    order = layer["ops_order"].split("_")
    norm = _norm(layer, in_width if order.index("bn") < order.index("weight") else width)
    steps = {"weight": weight, "bn": {"bn": norm}, "act": {"act": _ACTIVATIONS[layer["act_func"]]()}}
    return _named(**{name: module for step in order for name, module in steps[step].items()})


class _InvertedBlock(nn.Module):
    def __init__(self, layer: Config, drop_connect: float) -> None:
        super().__init__()
        in_width, width, groups, bias = layer["in_channels"], layer["out_channels"], layer["groups"], layer["bias"]
        middle, kernel, act = (
            max(layer["mid_channels"], in_width),
            layer["kernel_size"],
            _ACTIVATIONS[layer["act_func"]],
        )
        self.inverted_bottleneck: nn.Module = nn.Identity()
        if middle > in_width:
            expand = nn.Conv2d(in_width, middle, 1, groups=groups, bias=bias)
            self.inverted_bottleneck = _named(conv=expand, bn=_norm(layer, middle), act=act(), shuffle=_shuffle(layer))
        depthwise = nn.Conv2d(middle, middle, kernel, layer["stride"], kernel // 2, groups=middle, bias=bias)
        self.depth_conv = _named(conv=depthwise, bn=_norm(layer, middle), act=act())
        self.squeeze_excite = None
        if squeezed := layer["se_channels"]:
            self.squeeze_excite = _named(
                conv_reduce=nn.Conv2d(middle, squeezed, 1, groups=groups),
                act=act(),
                conv_expand=nn.Conv2d(squeezed, middle, 1, groups=groups),
            )
        project = nn.Conv2d(middle, width, 1, groups=groups, bias=bias)
        self.point_linear = _named(conv=project, bn=_norm(layer, width), shuffle=_shuffle(layer))
        self.drop_connect = DropPath(drop_connect) if layer["stride"] == 1 and in_width == width else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.depth_conv(self.inverted_bottleneck(x))
        if self.squeeze_excite is not None:
            y = y * self.squeeze_excite(y.mean((2, 3), keepdim=True)).sigmoid()
        y = self.point_linear(y)
        return y if self.drop_connect is None else x + self.drop_connect(y)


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
        count = 1 + sum(len(config[stage]) for stage in STAGES)
        rates = (drop_path_rate * number / count for number in range(1, count + 1))

        def build(layer: Config, rate: float = 0.0) -> nn.Module:
            return _InvertedBlock(layer, rate) if layer["name"] == "MBInvertedResBlock" else _ordered_layer(layer)

        parts = OrderedDict(
            first_stem=build(config["first_stem"]), second_stem=build(config["second_stem"], next(rates))
        )
        for stage in STAGES:
            parts[stage] = nn.Sequential(*(build(layer, next(rates)) for layer in config[stage]))
        parts["feature_mix_layer"] = build(config["feature_mix_layer"])
        parts["pool"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(drop_rate))
        parts["classifier"] = build(config["classifier"])
        super().__init__(parts)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

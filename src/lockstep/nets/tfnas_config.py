"""TF-NAS's `model.config`: checking one, and deriving one from a search checkpoint."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from lockstep.errors import UsageError, suggestion

Config = dict[str, Any]
STAGES = tuple(f"stage{number}" for number in range(1, 7))
PARTS = ("first_stem", "second_stem", *STAGES, "feature_mix_layer", "classifier")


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


def _searched_stages(checkpoint: Mapping[str, Any], in_width: int) -> Config:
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
        stages = _searched_stages(checkpoint, in_width=16)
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

"""TF-NAS's `model.config`: checking one, and deriving one from a search checkpoint."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lockstep.errors import UsageError, suggestion

Config = dict[str, Any]
STAGES = tuple(f"stage{number}" for number in range(1, 7))
PARTS = ("first_stem", "second_stem", *STAGES, "feature_mix_layer", "classifier")

# Output width, first block's stride and activation.
_SEARCH_STAGES = (
    (24, 2, "relu"),
    (40, 2, "swish"),
    (80, 2, "swish"),
    (112, 1, "swish"),
    (192, 2, "swish"),
    (320, 1, "swish"),
)
_ORDERS = {"_".join(order) for order in itertools.permutations(("weight", "bn", "act"))}

Rule = tuple[Callable[[Any], bool], str]
_COUNT: Rule = (lambda v: type(v) is int and 0 < v <= 65536, "a whole number from 1 to 65536")
_SWITCH: Rule = (lambda v: isinstance(v, bool), "true or false")


def _one_of(*choices: str | None) -> Rule:
    return lambda v: v in choices, "one of " + ", ".join(choice or "null" for choice in choices)


_NORM = {"use_bn": _SWITCH, "affine": _SWITCH, "act_func": _one_of("relu", "relu6", "swish", "h-swish", None)}
_ORDER = {"ops_order": _one_of(*sorted(_ORDERS))}
_WIDTHS = {"in_channels": _COUNT, "out_channels": _COUNT}
_KERNEL: dict[str, Rule] = {
    "kernel_size": (lambda v: type(v) is int and 0 < v < 32 and v % 2 == 1, "an odd number below 32"),
    "stride": _COUNT,
    "groups": _COUNT,
    "has_shuffle": _SWITCH,
    "bias": _SWITCH,
}
_SE: Rule = (lambda v: type(v) is int and 0 <= v <= 65536, "a whole number from 0 to 65536")
_FIELDS: dict[str, dict[str, Rule]] = {
    "ConvLayer": _WIDTHS | _KERNEL | _NORM | _ORDER,
    "IdentityLayer": _WIDTHS | _NORM | _ORDER,
    "MBInvertedResBlock": _WIDTHS | _KERNEL | _NORM | {"mid_channels": _COUNT, "se_channels": _SE},
    "LinearLayer": _NORM
    | _ORDER
    | {"in_features": _COUNT, "out_features": _COUNT, "bias": _SWITCH}
    | {"act_func": _one_of("relu", "relu6", "tanh", "sigmoid", None)},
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


def check_config(config: Config, origin: object) -> None:
    width = None
    for place, layer in _layers(config, origin):
        where = f"{origin}, layer {place}"
        allowed = ["LinearLayer"] if place == "classifier" else [name for name in _FIELDS if name != "LinearLayer"]
        if not isinstance(layer, dict) or layer.get("name") not in allowed:
            raise UsageError(f"{where}: the field name must be one of {', '.join(allowed)}.")
        rules = _FIELDS[layer["name"]]
        for field in layer.keys() - rules.keys() - {"name"}:
            raise UsageError(f"{where}: unknown field {field}.{suggestion(field, rules)} Remove or rename it.")
        for field, (accepts, expected) in rules.items():
            if field not in layer or not accepts(layer[field]):
                found = repr(layer[field]) if field in layer else "missing"
                raise UsageError(f"{where}: the field {field} must be {expected}, and is {found}.")
        inputs = "in_features" if place == "classifier" else "in_channels"
        if width is not None and layer[inputs] != width:
            raise UsageError(
                f"{where}: the field {inputs} must be {width}, the width before it, and is {layer[inputs]}."
            )
        width = layer.get("out_channels")
        if layer["name"] == "IdentityLayer" and width != layer[inputs]:
            raise UsageError(f"{where}: the field out_channels must equal in_channels.")
        grouped = (layer[inputs], width, max(layer.get("mid_channels", 0), layer[inputs]), layer.get("se_channels", 0))
        if "groups" in layer and any(count % layer["groups"] for count in grouped):
            raise UsageError(f"{where}: the field groups must divide the layer's widths.")


def _layer(name: str, in_width: int, width: int, kernel: int, stride: int, activation: str, **more: Any) -> Config:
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


def config_from_search(checkpoint: Mapping[str, Any], origin: object) -> Config:
    order, block = {"ops_order": "weight_bn_act"}, "MBInvertedResBlock"
    config: Config = {
        "first_stem": _layer("ConvLayer", 3, 32, 3, 2, "relu", **order),
        "second_stem": _layer(block, 32, 16, 3, 1, "relu", mid_channels=32, se_channels=8),
    }
    in_width = 16
    try:
        state = {key.removeprefix("module."): value for key, value in checkpoint["state_dict"].items()}
        for stage, (width, stride, activation) in zip(STAGES, _SEARCH_STAGES, strict=True):
            config[stage] = []
            for number in range(1, int(state[f"{stage}.betas"].argmax()) + 2):
                operation = int(state[f"{stage}.block{number}.log_alphas"].argmax())
                widths = {
                    "mid_channels": int(checkpoint["mc_mask_dddict"][stage][f"block{number}"][operation].sum()),
                    "se_channels": 0 if operation < 4 else in_width * (1 + operation % 2),
                }
                kernel = 3 if operation % 4 < 2 else 5
                step = stride if number == 1 else 1
                config[stage].append(_layer(block, in_width, width, kernel, step, activation, **widths))
                in_width = width
    except (KeyError, IndexError, AttributeError, TypeError) as error:
        raise UsageError(
            f"{origin} is not a TF-NAS search checkpoint: it lacks {error}. "
            "Trained weights go to --initial-checkpoint, with their model.config as --model."
        ) from error
    config["feature_mix_layer"] = _layer("ConvLayer", 320, 1280, 1, 1, "swish", **order)
    head = {"name": "LinearLayer", "in_features": 1280, "out_features": 1000, "bias": True}
    config["classifier"] = head | {"use_bn": False, "affine": False, "act_func": None} | order
    return config

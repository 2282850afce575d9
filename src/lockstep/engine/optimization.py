"""The optimizer, its default rates, and frozen layers."""

import contextlib
import dataclasses
import fnmatch
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import timm.optim
import torch
from torch import nn

from lockstep.config.checks import literal_arguments
from lockstep.config.fields import flag
from lockstep.config.settings import BACKBONE, OptimizerSettings, TrainSettings
from lockstep.engine.hardware.launcher import wants_shards
from lockstep.engine.protocol import Needs
from lockstep.support.console import log
from lockstep.support.errors import UsageError, brief, some, suggestion

# Gives the names of the head's parameters. Finding them may take a pass, so it is called only where they are needed.
HeadNames = Callable[[], Collection[str]]

# Parts of optimizers' names, and how their usual rate compares with AdamW's. The first match counts.
_RATE_FACTORS = {
    "lion": 0.2,
    "lamb": 3.0,
    "adagrad": 10.0,
    "adadelta": 300.0,
    "adahessian": 30.0,
    "adan": 2.0,
    "novograd": 5.0,
    "kron": 0.33,
    "rmsprop": 0.1,
}
_LIKE_SGD = ("sgd", "momentum", "nesterov", "lars", "larc")
_DECOUPLED = ("lion", "lamb", "muon", "adamp", "adabelief", "adafactor", "laprop", "mars", "adamc", "adamwlegacy")
# For an optimizer that is made outside a run, from settings whose rates are still open.
_TYPICAL = Needs(batch_size=128, adamw_lr=1e-3, sgd_lr=0.05)


@dataclass(frozen=True)
class Rates:
    lr: float
    weight_decay: float


def _base_name(name: str) -> str:
    base = name.lower().removeprefix("lookahead_")
    if base not in timm.optim.list_optimizers():
        raise UsageError(f"Unknown optimizer --opt {name}.{suggestion(base, timm.optim.list_optimizers())}")
    return base


def _has_any(name: str, parts: Sequence[str]) -> bool:
    return any(part in name for part in parts)


def _default_lr(name: str, needs: Needs, batch_size: int) -> float:
    if _has_any(name, _LIKE_SGD):
        factor = 20 if "lar" in name else 1  # LARS and LARC scale each layer's step down
        rate = needs.sgd_lr * batch_size / 128 * factor
    else:
        factors = (factor for part, factor in _RATE_FACTORS.items() if part in name)
        rate = needs.adamw_lr * next(factors, 1.0) * math.sqrt(batch_size / 128)
    return float(f"{rate:.2g}")


def _choose_lr(name: str, needs: Needs, batch_size: int, *, floor: float) -> float:
    usual = _default_lr(name, needs, batch_size)
    if needs.tuned_adamw_lr is None:
        return usual
    tuned = _default_lr(name, dataclasses.replace(needs, adamw_lr=needs.tuned_adamw_lr), batch_size)
    return max(tuned, min(floor, usual))  # a floor above the usual rate is a mistake, which the schedule names


def _default_weight_decay(name: str) -> float:
    is_decoupled = _has_any(name, _DECOUPLED) or (name.endswith("w") and not _has_any(name, _LIKE_SGD))
    return 0.05 if is_decoupled else 1e-4


def choose_rates(asked: OptimizerSettings, needs: Needs, batch_size: int, *, min_lr: float = 0.0) -> Rates:
    name = _base_name(asked.opt)
    given = asked.compute_given_lr(batch_size)
    return Rates(
        lr=_choose_lr(name, needs, batch_size, floor=min_lr) if given is None else given,
        weight_decay=_default_weight_decay(name) if asked.weight_decay is None else asked.weight_decay,
    )


def needs_second_derivatives(name: str) -> bool:
    return timm.optim.get_optimizer_info(_base_name(name)).second_order


def _head(head: HeadNames, needed_by: str) -> Collection[str]:
    if not (names := head()):
        raise UsageError(f"{needed_by} needs a network that ends in a head, and this one has none. Remove it.")
    return names


def freeze(network: nn.Module, patterns: Sequence[str], *, statistics: bool = False, head: HeadNames = tuple) -> None:
    """Puts the network in training mode, but for frozen norms, whose statistics would otherwise keep moving.

    With `statistics`, every BatchNorm keeps its own.
    """
    parameters = dict(network.named_parameters())
    for pattern in patterns:
        names = [name for name in parameters if fnmatch.fnmatchcase(name, pattern) or name.startswith(pattern + ".")]
        if not names and pattern == BACKBONE:  # a network with a part of that name keeps it
            names = list(parameters.keys() - _head(head, f"--freeze {BACKBONE}"))
            statistics = True
        elif not names:
            tops = list(dict.fromkeys(name.partition(".")[0] for name in parameters))
            raise UsageError(f"--freeze {pattern} matches no parameter. Their names start with: {some(tops, 12)}.")
        for name in names:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UsageError("--freeze leaves nothing to train. Narrow its patterns.")
    network.train()
    for module in network.modules():
        if not isinstance(module, nn.modules.batchnorm._BatchNorm):
            continue
        if statistics or (module.affine and not module.weight.requires_grad):
            module.eval()


def _optimizer_arguments(settings: OptimizerSettings) -> dict[str, Any]:
    info = timm.optim.get_optimizer_info(_base_name(settings.opt))
    rates = choose_rates(settings, _TYPICAL, _TYPICAL.batch_size)
    given = {**vars(rates), "eps": settings.opt_eps, "betas": settings.opt_betas}
    for key, has_it in (("eps", info.has_eps), ("betas", info.has_betas)):
        if given[key] is not None and not has_it:  # timm would drop it without a word
            raise UsageError(f"--opt {settings.opt} has no {key}. Remove --opt-{key}.")
    extra = literal_arguments(settings.opt_kwargs, "opt_kwargs")
    for key in extra.keys() & {"lr", "weight_decay"}:
        raise UsageError(f"--opt-kwargs cannot set {key}. Give {flag(key)}.")
    return {key: value for key, value in given.items() if value is not None} | extra


def _check_betas(kind: type, settings: OptimizerSettings) -> None:
    """Most optimizers would find a wrong count only in their first update."""
    parameter = inspect.signature(kind).parameters.get("betas")
    if settings.opt_betas is None or parameter is None:
        return
    count = len(settings.opt_betas)
    if not isinstance(parameter.default, tuple):  # Adafactor has no default, and reads the first alone
        if not count:
            raise UsageError("--opt-betas has no value. Give one, or remove it.")
        return
    usual = " ".join(map(str, parameter.default))
    mismatch = f"--opt {settings.opt} takes {len(parameter.default)} numbers as --opt-betas, such as {usual}"
    if count > len(parameter.default) and kind in (torch.optim.Adam, torch.optim.AdamW):
        log.warning(f"{mismatch}. The others do nothing.")
    elif count != len(parameter.default):
        raise UsageError(f"{mismatch}, and got {count}.")


def _can_fuse(kind: type, precision: str, device: torch.device) -> bool:
    if kind is torch.optim.SGD and precision == "fp16":
        return False  # if its first update overflows, fused SGD is left with momentum buffers that were never filled
    if kind is torch.optim.SGD and wants_shards():
        return False  # torch has none for shards
    return kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW) and device.type in ("cpu", "cuda")


def _scale_head(optimizer: torch.optim.Optimizer, head: set[nn.Parameter], scale: float) -> None:
    """Moves the head's parameters into groups of their own."""
    for group in list(optimizer.param_groups):
        own = [parameter for parameter in group["params"] if parameter in head]
        scaled = {"lr_scale": scale * group.get("lr_scale", 1.0)}
        if len(own) == len(group["params"]):
            group.update(scaled)
        elif own:
            group["params"] = [parameter for parameter in group["params"] if parameter not in head]
            optimizer.param_groups.append(group | scaled | {"params": own})


def create_optimizer(
    network: nn.Module, settings: TrainSettings, device: torch.device, *, head: HeadNames = tuple
) -> torch.optim.Optimizer:
    arguments = _optimizer_arguments(settings)
    if settings.layer_decay and not hasattr(network, "group_matcher"):
        raise UsageError("--layer-decay needs a timm or transformers model, which knows its layers. Remove it.")
    # Given the model, timm exempts its position embeddings from decay even when told to exempt nothing.
    needs_model = settings.filter_bias_and_bn or settings.layer_decay
    trained = network if needs_model else [parameter for parameter in network.parameters() if parameter.requires_grad]
    try:
        kind = timm.optim.get_optimizer_class(_base_name(settings.opt), bind_defaults=False)
        _check_betas(kind, settings)
        is_plain = "foreach" not in arguments and not settings.opt.startswith("lookahead")
        if is_plain and _can_fuse(kind, settings.mixed_precision, device):
            arguments.setdefault("fused", True)
        if "deterministic" in inspect.signature(kind).parameters:
            arguments.setdefault("deterministic", True)
        optimizer = timm.optim.create_optimizer_v2(
            trained,
            settings.opt,
            momentum=settings.momentum,
            filter_bias_and_bn=settings.filter_bias_and_bn,
            layer_decay=settings.layer_decay,
            layer_decay_no_opt_scale=settings.layer_decay_no_opt_scale,
            **arguments,
        )
    except (TypeError, ValueError, AssertionError, ImportError, RuntimeError, LookupError, ArithmeticError) as error:
        raise UsageError(
            f"Cannot create --opt {settings.opt}: {brief(error)}. Check its flags and --opt-kwargs."
        ) from error
    if settings.head_lr_scale not in (None, 1):
        own = set(map(network.get_parameter, _head(head, "--head-lr-scale")))
        _scale_head(optimizer, own, settings.head_lr_scale or 1)
    if isinstance(getattr(optimizer, "generator", None), torch.Generator):
        # AdaHessian would replace one that is on another device, in its first step, and so lose that step's seed.
        optimizer.generator = torch.Generator(next(network.parameters()).device)  # `device` may lack the index
    return optimizer


@contextlib.contextmanager
def refusals_explained(settings: OptimizerSettings) -> Iterator[None]:
    """Around an update. An optimizer checks few of its arguments until it computes with them."""
    try:
        yield
    except (TypeError, ValueError, AssertionError, RuntimeError, LookupError, ArithmeticError) as error:
        if settings.opt_kwargs:
            remedy = "Check --opt-kwargs."
        elif isinstance(error, ArithmeticError) or "without overflow" in str(error):
            remedy = "Give --lr, --weight-decay, --momentum, --opt-eps and --opt-betas values nearer their defaults."
        else:
            raise
        raise UsageError(f"--opt {settings.opt} cannot make an update: {brief(error)}. {remedy}") from error

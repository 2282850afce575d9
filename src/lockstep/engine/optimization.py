"""The optimizer, frozen layers and the average of the weights."""

import fnmatch
import inspect
import math
from collections.abc import Sequence
from typing import Any

import timm.optim
import torch
from timm.utils import ModelEmaV3
from torch import nn

from lockstep.config.parsing import literal_arguments
from lockstep.config.settings import OptimizerSettings, TrainSettings, chosen
from lockstep.engine.hardware.buffers import Buffers
from lockstep.engine.protocol import Needs
from lockstep.errors import UsageError, brief, some, suggestion
from lockstep.tensors import copy_all

# Parts of optimizers' names, and how their usual rate compares with AdamW's.
_RATE_FACTORS = {"lion": 0.2, "lamb": 3.0, "adagrad": 10.0, "adadelta": 300.0, "adahessian": 30.0, "adan": 2.0}
_RATE_FACTORS |= {"novograd": 5.0, "kron": 0.33, "rmsprop": 0.1}
_LIKE_SGD = ("sgd", "momentum", "nesterov", "lars", "larc")
_DECOUPLED = ("lion", "lamb", "muon", "adamp", "adabelief", "adafactor", "laprop", "mars", "adamc", "adamwlegacy")


def _base_name(name: str) -> str:
    base = name.lower().removeprefix("lookahead_")
    if base not in timm.optim.list_optimizers():
        raise UsageError(f"Unknown optimizer --opt {name}.{suggestion(base, timm.optim.list_optimizers())}")
    return base


def choose_rates(s: OptimizerSettings, needs: Needs, batch_size: int) -> None:
    name = _base_name(s.opt)
    if s.lr is None:
        if any(part in name for part in _LIKE_SGD):
            rate = needs.sgd_lr * batch_size / 128 * (20 if "lar" in name else 1)
        else:
            factor = next((factor for part, factor in _RATE_FACTORS.items() if part in name), 1.0)
            rate = needs.adamw_lr * factor * math.sqrt(batch_size / 128)
        s.lr = float(f"{rate:.2g}")
    if s.weight_decay is None:
        decoupled = (name.endswith("w") and not any(p in name for p in _LIKE_SGD)) or any(p in name for p in _DECOUPLED)
        s.weight_decay = 0.05 if decoupled else 1e-4


def needs_second_derivatives(name: str) -> bool:
    return timm.optim.get_optimizer_info(_base_name(name)).second_order


def freeze(network: nn.Module, patterns: Sequence[str]) -> None:
    """Puts the network in training mode, but for frozen norms, whose statistics would otherwise keep moving."""
    parameters = dict(network.named_parameters())
    for pattern in patterns:
        names = [name for name in parameters if fnmatch.fnmatchcase(name, pattern) or name.startswith(pattern + ".")]
        if not names:
            tops = list(dict.fromkeys(name.partition(".")[0] for name in parameters))
            raise UsageError(f"--freeze {pattern} matches no parameter. Their names start with: {some(tops, 12)}.")
        for name in names:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UsageError("--freeze leaves nothing to train. Narrow its patterns.")
    network.train()
    for module in network.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine and not module.weight.requires_grad:
            module.eval()


def create_optimizer(network: nn.Module, s: TrainSettings, device: torch.device) -> torch.optim.Optimizer:
    given: dict[str, Any] = {"eps": s.opt_eps, "betas": s.opt_betas}
    info = timm.optim.get_optimizer_info(_base_name(s.opt))
    for key, has_it in (("eps", info.has_eps), ("betas", info.has_betas)):
        if given[key] is not None and not has_it:  # timm would drop it without a word
            raise UsageError(f"--opt {s.opt} has no {key}. Remove --opt-{key}.")
    if s.layer_decay and not hasattr(network, "group_matcher"):
        raise UsageError("--layer-decay needs a timm model, which knows its own layers. Remove it.")
    arguments = {key: value for key, value in given.items() if value is not None}
    arguments |= literal_arguments(s.opt_kwargs, "opt_kwargs")
    try:
        kind = timm.optim.get_optimizer_class(info.name, bind_defaults=False)
        can_fuse = kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW) and device.type in ("cpu", "cuda")
        # If its first update overflows, fused SGD is left with momentum buffers that were never filled.
        can_fuse &= not (kind is torch.optim.SGD and s.mixed_precision == "fp16")
        if can_fuse and "foreach" not in arguments and not s.opt.startswith("lookahead"):
            arguments.setdefault("fused", True)
        if "deterministic" in inspect.signature(kind).parameters:
            arguments.setdefault("deterministic", True)
        optimizer = timm.optim.create_optimizer_v2(
            # Given the model, timm exempts its position embeddings from decay even when told to exempt nothing.
            network if s.filter_bias_and_bn or s.layer_decay else [p for p in network.parameters() if p.requires_grad],
            s.opt,
            lr=s.lr,
            weight_decay=chosen(s.weight_decay),
            momentum=s.momentum,
            filter_bias_and_bn=s.filter_bias_and_bn,
            layer_decay=s.layer_decay,
            **arguments,
        )
    except (TypeError, ValueError, AssertionError, ImportError, RuntimeError) as error:
        raise UsageError(f"Cannot create --opt {s.opt}: {brief(error)}. Check its flags and --opt-kwargs.") from error
    if isinstance(getattr(optimizer, "generator", None), torch.Generator):
        # AdaHessian would replace one that is on another device, in its first step, and so lose that step's seed.
        optimizer.generator = torch.Generator(device)
    return optimizer


class Average(ModelEmaV3):
    """The decay is a function of the step, so there is no counter to save."""

    def __init__(self, network: nn.Module, s: OptimizerSettings) -> None:
        super().__init__(network, s.model_ema_decay)
        self.warms_up = s.model_ema_warmup
        self._watched: Buffers | None = None

    def _pair_with(self, network: nn.Module) -> None:
        """Once, since `state_dict` walks every module."""
        own = self.module.state_dict(keep_vars=True).values()
        theirs = network.state_dict(keep_vars=True).values()
        # By identity, so that a tied weight moves once.
        pairs = {id(average): (average, new) for average, new in zip(own, theirs, strict=True)}
        self._averaged = [pair for pair in pairs.values() if pair[0].is_floating_point()]
        self._copied = [pair for pair in pairs.values() if not pair[0].is_floating_point()]
        self._watched = Buffers(network)

    def apply_update_(self, network: nn.Module, decay: float) -> None:
        if self._watched is None or self._watched.were_replaced:
            self._pair_with(network)
        averages, news = zip(*self._averaged, strict=True)
        torch._foreach_lerp_(averages, news, weight=1.0 - decay)
        copy_all([average for average, _ in self._copied], [new for _, new in self._copied])

    def get_decay(self, step: int) -> float:
        return min(self.decay, (step + 1) / (step + 10)) if self.warms_up else self.decay

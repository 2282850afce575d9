"""The defaults that keep a small set, or a short run, from undoing what a pretrained body knows."""

from dataclasses import dataclass
from typing import Any

import timm.models
from torch import nn

from lockstep.config.settings import BACKBONE, DEFAULT_TASK, TrainSettings
from lockstep.errors import UsageError
from lockstep.tasks.images.defaults import has_batch_norm
from lockstep.tasks.images.model import ImageModel

_MOST_IMAGES_OF_A_SMALL_SET = 5000
_UPDATES_FOR_THE_FULL_RATE = 120
# Rates are AdamW's, at 128 samples an update.
_RATE_OF_A_LONE_HEAD = 1e-2
_RATE_OF_A_FITTED_HEAD = 2e-3
_RATE_OF_A_TRANSFORMER = 4e-4
# The share of the rate that layer decay leaves to the first layer.
_FIRST_SHARE_WITH_BATCH_NORM = 0.2
_FIRST_SHARE_OF_A_TRANSFORMER = 0.024
_SHARE_WITH_FROZEN_STATISTICS = 0.75  # of the usual rate
_FACTOR_ABOVE_FROZEN_LAYERS = 2.0  # likewise
_DEPTH_LEFT_FROZEN = 0.3


@dataclass(frozen=True, kw_only=True)
class Job:
    """What these defaults go by, beside the flags."""

    images: int
    updates: int
    has_new_head: bool  # on a pretrained body

    @property
    def is_small(self) -> bool:
        return self.images <= _MOST_IMAGES_OF_A_SMALL_SET

    @property
    def is_short(self) -> bool:
        return self.updates < _UPDATES_FOR_THE_FULL_RATE


def _leaves_rates_open(asked: TrainSettings) -> bool:
    return asked.lr is None and asked.lr_base is None and asked.opt == "adamw"


def fits_head(asked: TrainSettings, model: ImageModel, job: Job) -> bool:
    if asked.head_fit is False:
        return False
    if asked.head_fit:
        if not model.objective.linear_fits or not model.head.is_linear:
            raise UsageError(
                f"--head-fit needs a network whose outputs are those of one linear layer with a bias, and "
                f"{asked.model} is none. Give another --model, or train its head with --no-head-fit --freeze backbone."
            )
        return True
    if not (job.has_new_head and model.objective.linear_fits and _leaves_rates_open(asked)):
        return False
    if asked.head_init_scale is not None or asked.head_init_bias is not None or asked.split_bn:
        return False
    if asked.task_name == DEFAULT_TASK and (asked.bce_loss or asked.loss):
        return False  # such a loss reads the logits in another way than a softmax does
    keeps_statistics = asked.freeze_bn or asked.freeze == (BACKBONE,)
    if asked.freeze_bn is None and job.is_small:
        # Given the time, classes score higher from a new head. Many labels and numbers score higher from a fitted one.
        keeps_statistics = keeps_statistics or job.is_short or asked.task_name != DEFAULT_TASK
    # With each batch's own statistics, training would see other features than the head was fitted to.
    return bool(keeps_statistics or not has_batch_norm(model.network)) and model.head.is_linear


def _layers(network: Any) -> dict[str, int]:
    """The layer of each parameter, from 0 to the head's. Empty for a network that does not know its own."""
    if not hasattr(network, "group_matcher"):
        return {}
    return timm.models.group_parameters(network, network.group_matcher(coarse=False), reverse=True)


def _lowest_parts(network: nn.Module) -> tuple[str, ...]:
    """The fewest names for --freeze that cover the lowest layers."""
    layers = _layers(network)
    first_trained = round(_DEPTH_LEFT_FROZEN * max(layers.values(), default=0))

    def enclosing(name: str) -> list[str]:
        words = name.split(".")
        return [".".join(words[:count]) for count in range(1, len(words) + 1)]

    trained = {part for name, layer in layers.items() if layer >= first_trained for part in enclosing(name)}
    frozen = [name for name, layer in layers.items() if layer < first_trained]
    return tuple(dict.fromkeys(next(part for part in enclosing(name) if part not in trained) for name in frozen))


def _layer_choices(asked: TrainSettings, network: nn.Module, *, first_share: float, is_small: bool) -> dict[str, Any]:
    depth = max(_layers(network).values(), default=0)
    if not depth or asked.layer_decay:
        return {}
    decay = round(first_share ** (1 / depth), 3)
    if not is_small or asked.freeze or asked.layer_decay_no_opt_scale is not None:
        return {"layer_decay": decay}
    # Half a layer above the last frozen one, so that rounding cannot move the line.
    trained_layers = depth - round(_DEPTH_LEFT_FROZEN * depth)
    return {"layer_decay": decay, "layer_decay_no_opt_scale": round(decay ** (trained_layers + 0.5), 4)}


def _from_a_new_head(
    asked: TrainSettings, network: nn.Module, job: Job, *, usual_rate: float
) -> tuple[float, dict[str, Any]]:
    """For a network with BatchNorm. What is frozen cannot be broken, so the rest bears a higher rate."""
    has_own_choices = asked.freeze or asked.freeze_bn is not None or asked.layer_decay
    if has_own_choices or job.is_short or not (job.is_small and job.has_new_head):
        return usual_rate, {}
    if parts := _lowest_parts(network):
        return usual_rate * _FACTOR_ABOVE_FROZEN_LAYERS, {"freeze": parts}
    return usual_rate, {}


def tuned_choices(
    asked: TrainSettings, network: nn.Module, job: Job, *, usual_rate: float, has_fitted_head: bool
) -> tuple[float, dict[str, Any]]:
    """A rate in place of `usual_rate`, and settings.

    They belong together: with frozen statistics, nothing damps a high rate. So a rate of the user's turns them off.
    """
    # The fewer the updates, the less time there is to mend what the first ones break.
    brevity = min(max(job.updates, 1) / _UPDATES_FOR_THE_FULL_RATE, 1) if has_fitted_head else 1
    if asked.freeze == (BACKBONE,):
        return (_RATE_OF_A_FITTED_HEAD * brevity if has_fitted_head else _RATE_OF_A_LONE_HEAD), {}
    if not (asked.pretrained and _leaves_rates_open(asked) and job.updates):
        return usual_rate, {}
    if not has_batch_norm(network):
        layers = _layer_choices(asked, network, first_share=_FIRST_SHARE_OF_A_TRANSFORMER, is_small=job.is_small)
        if not layers:
            return usual_rate * brevity, {}
        head_scale = asked.head_lr_scale or _RATE_OF_A_FITTED_HEAD / _RATE_OF_A_TRANSFORMER
        return _RATE_OF_A_TRANSFORMER * brevity, layers | {"head_lr_scale": head_scale}
    if not has_fitted_head or asked.freeze_bn is False:
        return _from_a_new_head(asked, network, job, usual_rate=usual_rate)
    layers = _layer_choices(asked, network, first_share=_FIRST_SHARE_WITH_BATCH_NORM, is_small=job.is_small)
    # With no layer decay, every layer gets the rate that the middle one would.
    share = _SHARE_WITH_FROZEN_STATISTICS * (1 if layers or asked.layer_decay else _FIRST_SHARE_WITH_BATCH_NORM**0.5)
    return usual_rate * share * brevity, layers | {"freeze_bn": True}

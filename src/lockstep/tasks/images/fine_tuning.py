"""The defaults that keep a small set, or a short run, from undoing what a pretrained body knows."""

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
_DEPTH_LEFT_FROZEN = 0.3


def _leaves_rates_open(asked: TrainSettings) -> bool:
    return asked.lr is None and asked.opt == "adamw"


def fits_head(asked: TrainSettings, model: ImageModel, *, images: int, has_new_head: bool) -> bool:
    if asked.head_fit is False:
        return False
    if asked.head_fit:
        if not model.objective.linear_fits or not model.head.is_linear:
            raise UsageError(
                f"--head-fit needs a network whose outputs are those of one linear layer with a bias, and "
                f"{asked.model} is none. Give another --model, or train its head with --no-head-fit --freeze backbone."
            )
        return True
    if not (has_new_head and model.objective.linear_fits and _leaves_rates_open(asked)):
        return False
    if asked.task_name == DEFAULT_TASK and (asked.bce_loss or asked.loss):
        return False  # such a loss reads the logits in another way than a softmax does
    keeps_statistics = asked.freeze_bn or asked.freeze == (BACKBONE,)
    if asked.freeze_bn is None and images <= _MOST_IMAGES_OF_A_SMALL_SET:
        keeps_statistics = True
    # With each batch's own statistics, training would see other features than the head was fitted to.
    return bool(keeps_statistics or not has_batch_norm(model.network)) and model.head.is_linear


def _depth(network: Any) -> int:
    """The layers below the head. 0 for a network that does not know its own."""
    if not hasattr(network, "group_matcher"):
        return 0
    return max(timm.models.group_parameters(network, network.group_matcher(coarse=False), reverse=True).values())


def _layer_choices(asked: TrainSettings, network: nn.Module, *, first_share: float, is_small: bool) -> dict[str, Any]:
    depth = _depth(network)
    if not depth or asked.layer_decay:
        return {}
    decay = round(first_share ** (1 / depth), 3)
    if not is_small or asked.freeze or asked.layer_decay_no_opt_scale is not None:
        return {"layer_decay": decay}
    # Half a layer above the last frozen one, so that rounding cannot move the line.
    trained_layers = depth - round(_DEPTH_LEFT_FROZEN * depth)
    return {"layer_decay": decay, "layer_decay_no_opt_scale": round(decay ** (trained_layers + 0.5), 4)}


def gentle_choices(
    asked: TrainSettings, network: nn.Module, *, usual_rate: float, images: int, updates: int, has_fitted_head: bool
) -> tuple[float, dict[str, Any]]:
    """A rate in place of `usual_rate`, and settings.

    They belong together: with frozen statistics, nothing damps a high rate. So a rate of the user's turns them off.
    """
    # The fewer the updates, the less time there is to mend what the first ones break.
    brevity = min(max(updates, 1) / _UPDATES_FOR_THE_FULL_RATE, 1) if has_fitted_head else 1
    if asked.freeze == (BACKBONE,):
        return (_RATE_OF_A_FITTED_HEAD * brevity if has_fitted_head else _RATE_OF_A_LONE_HEAD), {}
    if not (asked.pretrained and _leaves_rates_open(asked) and updates):
        return usual_rate, {}
    is_small = images <= _MOST_IMAGES_OF_A_SMALL_SET
    if not has_batch_norm(network):
        layers = _layer_choices(asked, network, first_share=_FIRST_SHARE_OF_A_TRANSFORMER, is_small=is_small)
        if not layers:
            return usual_rate * brevity, {}
        head_scale = asked.head_lr_scale or _RATE_OF_A_FITTED_HEAD / _RATE_OF_A_TRANSFORMER
        return _RATE_OF_A_TRANSFORMER * brevity, layers | {"head_lr_scale": head_scale}
    if not has_fitted_head or asked.freeze_bn is False:
        return usual_rate, {}
    layers = _layer_choices(asked, network, first_share=_FIRST_SHARE_WITH_BATCH_NORM, is_small=is_small)
    # With no layer decay, every layer gets the rate that the middle one would.
    share = _SHARE_WITH_FROZEN_STATISTICS * (1 if layers or asked.layer_decay else _FIRST_SHARE_WITH_BATCH_NORM**0.5)
    return usual_rate * share * brevity, layers | {"freeze_bn": True}

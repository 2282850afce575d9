"""The running average of a network's weights."""

import torch
from timm.utils import ModelEmaV3
from torch import nn

from lockstep.config.settings import OptimizerSettings
from lockstep.engine.hardware.buffers import Buffers
from lockstep.tensors import copy_all


class Average(ModelEmaV3):
    """The decay is a function of the step, so there is no counter to save."""

    def __init__(self, network: nn.Module, settings: OptimizerSettings) -> None:
        super().__init__(network, settings.model_ema_decay)
        self.warms_up = settings.model_ema_warmup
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
        averages, targets = zip(*self._averaged, strict=True)
        torch._foreach_lerp_(averages, targets, weight=1.0 - decay)
        copy_all([average for average, _ in self._copied], [new for _, new in self._copied])

    def get_decay(self, step: int) -> float:
        return min(self.decay, (step + 1) / (step + 10)) if self.warms_up else self.decay

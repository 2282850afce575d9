"""A caller's loss and metrics."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lockstep.config.objects import described
from lockstep.engine.protocol import Metric, Outputs
from lockstep.errors import UsageError, brief
from lockstep.tasks.images.objective import Objective

_KEYS_OF_RECORDS = ("split", "step", "epoch", "samples", "skipped", "seconds", "lr", "images_per_s", "data_wait")


class OwnLoss:
    """Takes the objective's targets, and hands them on in the form that the caller expects."""

    def __init__(self, function: Any, objective: Objective, is_mixed: bool) -> None:
        self._objective = objective
        self._is_mixed = is_mixed
        self._function = function
        self.modules: list[nn.Module] = []  # those that have to be on the network's device
        if isinstance(function, nn.Module):
            if trained := [name for name, parameter in function.named_parameters() if parameter.requires_grad]:
                raise UsageError(
                    f"loss= must have nothing to train, and has the parameter {trained[0]}, which no optimizer would "
                    "see. Move it into the model, or call requires_grad_(False) on the loss."
                )
            self._function = copy.deepcopy(function).cpu()
            self.modules.append(self._function)

    def __call__(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self._function(logits, self._objective.targets_for_caller(targets, self._is_mixed)).reshape(())

    def check(self, labels: torch.Tensor, device: torch.device) -> None:
        """Tries it on the device that will train, since a function may hold tensors that are there already."""
        function = copy.deepcopy(self._function).to(device) if self.modules else self._function
        targets = self._objective.targets(labels.to(device))
        logits = torch.zeros_like(targets, requires_grad=True)
        given = self._objective.targets_for_caller(targets, self._is_mixed)
        try:
            loss = function(logits, given)
        except Exception as error:
            raise UsageError(
                f"loss= must take the outputs, {described(logits)}, and the targets, {described(given)}. "
                f"It raised {type(error).__name__}: {brief(error)}"
            ) from error
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise UsageError(f"loss= must give a Tensor of one number, the batch's mean. It gave {described(loss)}.")
        if not loss.requires_grad:
            raise UsageError(
                "loss= must give a Tensor that has a gradient, and gave one that is cut off from the outputs."
            )


def _computed(name: str, function: Callable[..., Any], outputs: Outputs) -> float:
    score = function(torch.tensor(outputs["logits"]), torch.tensor(outputs["label"]))
    try:
        return float(score)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"metrics[{name!r}] must give one number, and gave {described(score)}.") from None


def own_metrics(functions: Mapping[str, Callable[..., Any]], built_in: Sequence[Metric]) -> list[Metric]:
    """They read the outputs "logits" and "label"."""
    taken = {*_KEYS_OF_RECORDS, *(metric.name for metric in built_in)}
    for name in functions:
        if name in taken or name.startswith("ema_"):
            raise UsageError(f"metrics= cannot add {name!r}, a name that the records already use. Choose another.")
    return [Metric(name, name, functools.partial(_computed, name, function)) for name, function in functions.items()]

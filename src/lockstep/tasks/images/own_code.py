"""A caller's loss and metrics."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lockstep.config.objects import described
from lockstep.engine.protocol import Metric, MetricFailure, Outputs
from lockstep.errors import UsageError, brief
from lockstep.tasks.images.objective import Objective

_KEYS_OF_RECORDS = (
    *("split", "step", "epoch", "lr", "images_per_s", "data_wait"),
    *("samples", "skipped", "train_overlap", "seconds"),
)


def _refusal(outputs: torch.Tensor, targets: torch.Tensor, error: Exception) -> str:
    return (
        f"must take the outputs, {described(outputs)}, and then the targets, {described(targets)}. "
        f"It raised {type(error).__name__}: {brief(error)}"
    )


class OwnLoss:
    """Takes the objective's targets, and hands them on in the form that the caller expects."""

    def __init__(self, function: Any, objective: Objective, *, is_mixed: bool, on_gpu: bool) -> None:
        self._device = torch.device("cuda" if on_gpu else "cpu")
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
        if logits.is_cpu and not self.modules:
            # A GPU run's trial pass is on the CPU, and a plain function may hold tensors that are on the GPU.
            logits = logits.to(self._device)
            targets = targets.to(self._device)
        given = self._objective.targets_for_caller(targets, self._is_mixed)
        return self._function(self._objective.outputs_for_caller(logits), given).reshape(())

    def check(self, labels: torch.Tensor) -> None:
        """Tries it on the device that will train, since a function may hold tensors that are there already."""
        function = copy.deepcopy(self._function).to(self._device) if self.modules else self._function
        targets = self._objective.targets(labels.to(self._device))
        logits = torch.zeros_like(targets, requires_grad=True)
        given = self._objective.targets_for_caller(targets, self._is_mixed)
        try:
            loss = function(logits, given)
        except Exception as error:
            raise UsageError(f"loss= {_refusal(logits, given, error)}") from error
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise UsageError(f"loss= must give a Tensor of one number, the batch's mean. It gave {described(loss)}.")
        if not loss.requires_grad:
            raise UsageError(
                "loss= must give a Tensor that has a gradient, and gave one that is cut off from the outputs."
            )


def _computed(name: str, function: Callable[..., Any], outputs: Outputs) -> float:
    logits = torch.tensor(outputs["logits"])
    labels = torch.tensor(outputs["label"])
    try:
        score = function(logits, labels)
    except Exception as error:
        raise MetricFailure(f"metrics[{name!r}] {_refusal(logits, labels, error)}") from error
    try:
        return float(score)
    except (TypeError, ValueError, RuntimeError):
        raise MetricFailure(f"metrics[{name!r}] must give one number, and gave {described(score)}.") from None


def own_metrics(functions: Mapping[str, Callable[..., Any]], built_in: Sequence[Metric]) -> list[Metric]:
    """They read the outputs "logits" and "label". One may take the place of a minor metric."""
    taken = {*_KEYS_OF_RECORDS, *(metric.name for metric in built_in if not metric.is_minor)}
    for name in functions:
        if name in taken or name.startswith("ema_"):
            raise UsageError(f"metrics= cannot add {name!r}, a name that the records already use. Choose another.")
    return [Metric(name, name, functools.partial(_computed, name, function)) for name, function in functions.items()]

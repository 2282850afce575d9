"""What a forward pass on the CPU tells about a network, before any choice that depends on it is made."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lockstep.console import log
from lockstep.engine.optimization import freeze
from lockstep.engine.protocol import Task
from lockstep.errors import brief

_SAMPLES = 2  # the fewest that BatchNorm takes
# Their networks do the same thing in every pass. Somebody's own may count its calls, or skip a layer at random.
_KNOWN_PACKAGES = ("torch", "torchvision", "timm", "lockstep")


@dataclass(frozen=True)
class Rehearsal:
    parameter_bytes: int
    trained_bytes: int
    sample_bytes: int  # what the backward pass needs kept of one sample, in fp32
    uses_every_parameter: bool  # of those that are trained


def _parameters_behind(loss: torch.Tensor) -> set[int]:
    """Their ids."""
    seen: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def always_does_the_same(network: nn.Module) -> bool:
    return all(type(module).__module__.partition(".")[0] in _KNOWN_PACKAGES for module in network.modules())


def rehearse(task: Task, frozen_patterns: Sequence[str]) -> Rehearsal | None:
    """None for a network that trains only on a GPU."""
    network = copy.deepcopy(task.network)
    freeze(network, frozen_patterns, head=task.head_parameters)
    parameters = list(network.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    kept: dict[int, int] = {}  # bytes by address, as several tensors may be views of one

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    try:
        with torch.random.fork_rng(devices=[]), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = task.blank_loss(network, _SAMPLES, torch.device("cpu"))
    except Exception as error:  # if training has the same trouble, it will say so
        log.info(f"A trial pass on the CPU failed, so the network's needs are not known: {brief(error)}")
        return None
    for parameter in parameters:
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return Rehearsal(
        parameter_bytes=sum(parameter.nbytes for parameter in parameters),
        trained_bytes=sum(parameter.nbytes for parameter in trained),
        sample_bytes=max(sum(kept.values()) // _SAMPLES, 1),
        uses_every_parameter=_parameters_behind(loss) >= {id(parameter) for parameter in trained},
    )

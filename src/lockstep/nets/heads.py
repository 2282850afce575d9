"""Finds the layer that gives a network's outputs, in any network, and reads what goes into it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from lockstep.nets.outputs import heads
from lockstep.sizes import Size


@dataclass(frozen=True)
class Head:
    name: str  # by which a copy of the network finds it too
    is_linear: bool  # the network's outputs are this layer's of the features, and nothing else

    def layer(self, network: nn.Module) -> nn.Module:
        return network.get_submodule(self.name)

    @contextlib.contextmanager
    def listening(self, network: nn.Module) -> Iterator[list[torch.Tensor]]:
        """Yields a list that gains the features, one row an image, at each pass through `network`."""
        heard: list[torch.Tensor] = []
        with self.layer(network).register_forward_pre_hook(lambda _, inputs: heard.append(_pooled(inputs[0]))):
            yield heard

    def outputs(self, network: nn.Module, features: torch.Tensor) -> torch.Tensor:
        layer = self.layer(network)
        return layer(features[..., None, None] if isinstance(layer, nn.Conv2d) else features).flatten(1)

    @torch.no_grad()
    def assign(self, network: nn.Module, weight: torch.Tensor, bias: torch.Tensor) -> None:
        layer = self.layer(network)
        own_weight = layer.get_parameter("weight")
        own_weight.copy_(weight.reshape(own_weight.shape))
        layer.get_parameter("bias").copy_(bias)


def _pooled(inputs: torch.Tensor) -> torch.Tensor:
    if inputs.ndim == 4:  # a map, which a convolution classifies at each place
        return inputs.float().mean((2, 3))
    return inputs.float().flatten(1)


def find_head(network: nn.Module, channels: int, size: Size) -> Head | None:
    """The last linear layer or convolution that a pass goes through."""
    names: dict[nn.Module, str] = {
        module: name for name, module in network.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)
    }
    last: list[tuple[nn.Module, torch.Tensor, int]] = []

    def note(layer: nn.Module, _: object, output: torch.Tensor) -> None:
        last[:] = [(layer, output, output._version)]

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in network.modules():  # each gets its own mode back, as a frozen BatchNorm must
            hooks.callback(setattr, module, "training", module.training)
        for module in names:
            hooks.enter_context(module.register_forward_hook(note))
        device = next(network.parameters(), torch.zeros(0)).device
        logits = heads(network.eval()(torch.zeros(2, channels, *size, device=device)))[0]
    if not last or len(last[0][1]) != len(logits):  # a layer that runs on each patch gives no row an image
        return None
    layer, output, version = last[0]
    is_untouched = output.data_ptr() == logits.data_ptr() and output._version == version
    is_pointwise = getattr(layer, "kernel_size", (1, 1)) == (1, 1) and getattr(layer, "groups", 1) == 1
    has_plain_weights = {name for name, _ in layer.named_parameters()} == {"weight", "bias"}
    gives_logits = is_untouched and output.shape[:2] == logits.shape and output.numel() == logits.numel()
    return Head(names[layer], is_linear=gives_logits and is_pointwise and has_plain_weights)

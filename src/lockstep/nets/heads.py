"""Looks into any classifier by a pass: what it gives, which layer gives it, and where in an image the evidence lies."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lockstep.config.objects import describe_value
from lockstep.support.errors import UsageError, brief
from lockstep.support.sizes import Size

_LAYERS_TRIED = 64  # from the end
_MOST_PREFIX_TOKENS = 8  # class, distillation and register tokens
_NO_MAPS = (nn.Dropout, nn.Identity, nn.Softmax)  # attention matrices pass through these, and are square too


def heads(output: Any) -> list[torch.Tensor]:
    """The main logits, then those of any auxiliary heads."""
    return [output] if isinstance(output, torch.Tensor) else [head for head in output if head is not None]


def _remedy(output: Any, count: int, width: int) -> str:
    if not isinstance(output, torch.Tensor):
        return "Return the logits alone, or first in a tuple."
    if output.ndim != 2 or len(output) != count:
        return "Keep one row an image, as x.flatten(1) does, and check --img-size."
    return (
        f"Give it a head with {width} outputs. If the data has fewer classes than that, its labels are numbers that "
        "do not count from 0: list them with --class-map."
    )


def check_output(network: nn.Module, name: str, *, channels: int, size: Size, width: int, count: int = 2) -> None:
    """Tries `count` blank images, and leaves the network in evaluation mode."""
    shape = [count, channels, *size]
    try:
        with torch.no_grad():
            output = network.eval()(torch.zeros(shape))
    except (RuntimeError, AssertionError, ValueError, TypeError, IndexError) as error:
        raise UsageError(
            f"{name} cannot take images of {size}, as a batch of shape {shape}: {brief(error)}. "
            f"Change {size.flag} or --in-chans."
        ) from error
    main = output[0] if isinstance(output, tuple | list) and output else output
    if not isinstance(main, torch.Tensor) or main.shape != (count, width):
        raise UsageError(
            f"{name} must give {width} logits an image, so a Tensor with the shape {[count, width]} for a batch of "
            f"{count}. It gave {describe_value(main)}. {_remedy(main, count, width)}"
        )


def count_flops(network: nn.Module, channels: int, size: Size) -> int:
    """Of one image's forward pass. A multiply-add counts as two."""
    inputs = torch.zeros(2, channels, *size, device=next(network.parameters()).device)
    # The counter knows the plain attention kernel, and not the CPU's fused one.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(inputs)
    return counter.get_total_flops() // 2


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
        with self.layer(network).register_forward_pre_hook(lambda _, inputs: heard.append(_pool(inputs[0]))):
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


def get_linear_head(network: nn.Module) -> nn.Linear | None:
    """As a model of timm's kind names it."""
    get_classifier = getattr(network, "get_classifier", None)
    head = get_classifier() if get_classifier else None
    return head if isinstance(head, nn.Linear) else None


def can_scale_head(network: nn.Module) -> bool:
    head = get_linear_head(network)
    return head is not None and head.bias is not None


@torch.no_grad()
def scale_head(network: Any, factor: float) -> None:
    for parameter in network.get_classifier().parameters():
        parameter.mul_(factor)


def _pool(inputs: torch.Tensor) -> torch.Tensor:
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


# Where in an image a network finds the evidence for an output, for convolutional nets and ViTs alike. It is each
# place's activations times their gradients, in the last layer whose places still matter. For a convolutional net that
# ends in a mean, that is Grad-CAM. For a ViT that reads its class token, it is what that token last attends to.


def _grids(size: Size) -> list[Size]:
    """Every grid of several places that a stride can make of the input."""
    grids = (
        Size(rounded(size.height / stride), rounded(size.width / stride))
        for rounded in (math.floor, math.ceil)
        for stride in range(1, max(size))
    )
    return [grid for grid in dict.fromkeys(grids) if grid.area > 1]


def _by_place(values: torch.Tensor, grids: list[Size]) -> torch.Tensor | None:
    """(images, rows, columns), summed over the channels. None if `values` is no map of the image."""
    if values.ndim == 4:
        if values.shape[2:] in grids:
            return values.sum(1)
        return values.sum(3) if values.shape[1:3] in grids else None
    fitting = [grid for grid in grids if 0 <= values.shape[1] - grid.area <= _MOST_PREFIX_TOKENS]
    if not fitting:
        return None
    grid = fitting[0]  # patches are cut by rounding down, and the fewest tokens are left over
    return values[:, -grid.area :].sum(2).unflatten(1, grid)


@contextlib.contextmanager
def _last_outputs(network: nn.Module, count: int) -> Iterator[deque[torch.Tensor]]:
    outputs: deque[torch.Tensor] = deque(maxlen=_LAYERS_TRIED)

    def note(_module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and output.requires_grad and output.ndim in (3, 4) and len(output) == count:
            outputs.append(output)

    with contextlib.ExitStack() as hooks:
        for module in network.modules():
            if not isinstance(module, _NO_MAPS):
                hooks.enter_context(module.register_forward_hook(note))
        yield outputs


@torch.enable_grad()
def heat_maps(
    network: nn.Module, inputs: torch.Tensor, evidence: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor | None:
    """(images, rows, columns) from 0 to 1, or None if no layer keeps places.

    `evidence` passes inputs through `network`, and gives the number to explain for each image.
    """
    grids = _grids(Size(*inputs.shape[2:]))
    with _last_outputs(network, len(inputs)) as outputs:
        total = evidence(inputs.detach().requires_grad_()).sum()
    for output in reversed(outputs):
        if _by_place(output.detach(), grids) is None:
            continue
        (gradient,) = torch.autograd.grad(total, output, retain_graph=True, materialize_grads=True)
        shares = _by_place(gradient.float() * output.detach().float(), grids)
        if shares is not None and shares.any():
            # From the coldest place, so that a map whose places all speak against the output still shows an order.
            shares = shares - shares.amin((1, 2), keepdim=True)
            return shares / shares.amax((1, 2), keepdim=True).clamp(min=1e-30)
    return None

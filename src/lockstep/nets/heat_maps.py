"""Where in an image a network finds the evidence for an output, for convolutional nets and ViTs alike.

It is each place's activations times their gradients, in the last layer whose places still matter. For a convolutional
net that ends in a mean, that is Grad-CAM. For a ViT that reads its class token, it is what that token last attends to.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import nn

from lockstep.sizes import Size

_LAYERS_TRIED = 64  # from the end
_MOST_PREFIX_TOKENS = 8  # class, distillation and register tokens
_NO_MAPS = (nn.Dropout, nn.Identity, nn.Softmax)  # attention matrices pass through these, and are square too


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

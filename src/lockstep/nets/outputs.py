"""What a classifier gives for a batch, and what that costs."""

from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lockstep.config.objects import described
from lockstep.errors import UsageError, brief
from lockstep.sizes import Size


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
            f"{count}. It gave {described(main)}. {_remedy(main, count, width)}"
        )


def count_flops(network: nn.Module, channels: int, size: Size) -> int:
    """Of one image's forward pass. A multiply-add counts as two."""
    inputs = torch.zeros(2, channels, *size, device=next(network.parameters()).device)
    # The counter knows the plain attention kernel, and not the CPU's fused one.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(inputs)
    return counter.get_total_flops() // 2

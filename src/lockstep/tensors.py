"""State dicts on their way to a file."""

from collections.abc import Mapping

import torch

State = dict[str, torch.Tensor]


def portable_state(state: Mapping[str, torch.Tensor]) -> State:
    """A copy that safetensors accepts: on the CPU, not channels-last, and sharing no memory."""
    return {key: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, value in state.items()}

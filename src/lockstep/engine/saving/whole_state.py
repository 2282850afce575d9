"""Makes Accelerate's `save_state` and `load_state` keep every tensor of any network.

By themselves they keep one tensor for each storage. That loses all but one of the weights of a GRU, which cuDNN
flattens into one storage.
"""

from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import nn

from lockstep.errors import UsageError, some
from lockstep.tensors import on_host, portable_state


def _save_copies(models: list[nn.Module], weights: list[dict[str, torch.Tensor]], folder: str) -> None:
    weights[:] = [portable_state(state) for state in weights]


def _lies_within(part: torch.Tensor, whole: torch.Tensor) -> bool:
    return whole.data_ptr() <= part.data_ptr() and part.data_ptr() + part.nbytes <= whole.data_ptr() + whole.nbytes


def _load_by_name(models: list[nn.Module], folder: str) -> None:
    network = models.pop()  # so that Accelerate does not load it again
    saved = load_file(Path(folder, "model.safetensors"))
    own = network.state_dict()
    # A checkpoint may hold tied weights under just one of their names.
    covered = [tensor for name, tensor in own.items() if name in saved]
    unnamed = [name for name in own if name not in saved]
    lacking = [name for name in unnamed if not any(_lies_within(own[name], tensor) for tensor in covered)]
    if differing := lacking + [name for name in saved if name not in own]:
        raise UsageError(
            f"The network and the checkpoint {folder} do not both have {some(differing, 3)}. Restore the model's code "
            "if it has changed, or start a new run with --initial-checkpoint and this run's last/."
        )
    network.load_state_dict(saved, strict=False)


def keep_whole(accelerator: Accelerator, optimizer: torch.optim.Optimizer) -> None:
    accelerator.register_save_state_pre_hook(_save_copies)
    accelerator.register_load_state_pre_hook(_load_by_name)
    # `torch.save` would wait for the GPU once for each tensor. timm's Lookahead saves the optimizer that it wraps.
    getattr(optimizer, "_base_optimizer", optimizer).register_state_dict_post_hook(lambda _, state: on_host(state))

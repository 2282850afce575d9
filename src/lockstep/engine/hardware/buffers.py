"""Undoes what forward passes did to a network's buffers, such as BatchNorm's statistics."""

import operator

import torch
from torch import nn

from lockstep.tensors import copy_all


class Buffers:
    def __init__(self, network: nn.Module) -> None:
        self._places = [
            (module, name) for module in network.modules() for name, _ in module.named_buffers(recurse=False)
        ]
        self._tensors = self.current()
        self._values: list[torch.Tensor] = []

    def current(self) -> list[torch.Tensor]:
        """Looked up anew, as a module may put another tensor in a buffer's place."""
        return [getattr(module, name) for module, name in self._places]

    @property
    def were_replaced(self) -> bool:
        """Whether a buffer has become another tensor since this was made, or since `remember`."""
        return not all(map(operator.is_, self._tensors, self.current()))

    @torch.no_grad()
    def remember(self) -> None:
        if self._values and not self.were_replaced:
            copy_all(self._values, self._tensors)
        else:
            self._tensors = self.current()
            self._values = [tensor.clone() for tensor in self._tensors]

    @torch.no_grad()
    def restore(self) -> None:
        copy_all(self._tensors, self._values)
        for (module, name), tensor in zip(self._places, self._tensors, strict=True):
            setattr(module, name, tensor)

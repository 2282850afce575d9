"""An image network, with what it takes and what its outputs mean."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from lockstep.data.history import History
from lockstep.data.preprocessing import Preprocessing
from lockstep.engine.protocol import Forward
from lockstep.nets.outputs import heads
from lockstep.tasks.images.objective import Objective


@dataclass(frozen=True, kw_only=True)
class ImageModel:
    network: nn.Module
    preprocessing: Preprocessing
    objective: Objective
    tta: bool = False  # averages each image with its mirror image
    history: History = field(default_factory=History)  # of a saved model; a run in training has its own
    takes_channels_last: bool = True

    @property
    def parts(self) -> Sequence["ImageModel"]:
        """The plain models in it."""
        return [self]

    def logits(self, network: Forward, images: torch.Tensor) -> torch.Tensor:
        """Of (B, H, W, 3) bytes."""
        return self.logits_of_inputs(network, self.preprocessing.normalize(images))

    def logits_of_inputs(self, network: Forward, inputs: torch.Tensor) -> torch.Tensor:
        logits = heads(network(inputs))[0].float()
        if not self.tta:
            return logits
        return (logits + heads(network(inputs.flip(3)))[0].float()) / 2

"""A linear head on the features of several depths of a timm network, for a probe.

The last layer keeps what the pretraining needed. Earlier ones still have the colours and textures that it dropped.
"""

from typing import Any

import numpy as np
import timm.models
import torch
from torch import nn
from torch.nn import functional

from lockstep.support.errors import UsageError
from lockstep.support.tensors import State

HEAD_DEPTHS = "head_depths"  # among an architecture's arguments
USUAL_DEPTHS = 4
_TRANSFORMERS = (timm.models.VisionTransformer, timm.models.Eva)
_CONVOLUTIONAL = (timm.models.ResNet, timm.models.ConvNeXt, timm.models.EfficientNet, timm.models.MobileNetV3)
_BODY = "body."
_HEAD = "depth_head"


def count_depths(network: Any) -> int:
    """Those that a probe can take: 1 for a family that is not known to give them. A subclass may pass otherwise."""
    return len(network.feature_info) if type(network) in (*_TRANSFORMERS, *_CONVOLUTIONAL) else 1


class DepthProbe(nn.Module):
    """The features end with the `last_width` that the network's own head would get."""

    def __init__(self, body: Any, depths: int, num_classes: int) -> None:
        super().__init__()
        count = count_depths(body)
        if not 1 < depths <= count:
            raise UsageError(f"--head-depths is {depths}, and this model gives the features of {count}. Lower it.")
        body.reset_classifier(0)
        self.body = body
        self._has_tokens = isinstance(body, _TRANSFORMERS)
        # Evenly over the later half, or over as much more as there must be.
        first = min(count // 2 - 1, count - depths)
        self._indices = np.linspace(first, count - 1, depths).round().astype(int).tolist()
        self._takes_class_tokens = self._has_tokens and body.cls_token is not None
        widths = [body.feature_info[index]["num_chs"] for index in self._indices]
        self.last_width = body.head_hidden_size
        width = sum(widths) + self._takes_class_tokens * sum(widths[:-1]) + self.last_width
        self.depth_head = nn.Linear(width, num_classes)

    def get_classifier(self) -> nn.Linear:
        return self.depth_head

    def _pool_tokens(self, x: torch.Tensor) -> list[torch.Tensor]:
        """All pass through the last norm, and so have one scale."""
        last, found = self.body.forward_intermediates(
            x, self._indices, return_prefix_tokens=self._takes_class_tokens, norm=True, output_fmt="NLC"
        )
        patches = [each[0] for each in found] if self._takes_class_tokens else found
        class_tokens = [each[1][:, 0] for each in found[:-1]] if self._takes_class_tokens else []
        return [*class_tokens, *(each.mean(1) for each in patches), self.body.forward_head(last, pre_logits=True)]

    def _pool_maps(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Each is normalized, since the scales of stages differ many times over."""
        last, found = self.body.forward_intermediates(x, self._indices)
        parts = [*(each.mean((2, 3)) for each in found), self.body.forward_head(last, pre_logits=True)]
        return [functional.layer_norm(part.float(), part.shape[1:]) for part in parts]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.depth_head(torch.cat(self._pool_tokens(x) if self._has_tokens else self._pool_maps(x), dim=1))


def rename_for(network: nn.Module, state: State) -> State:
    """Lets a probe start from a plain network's weights, and the other way round. Such a head is left out."""
    is_of_a_probe = f"{_HEAD}.weight" in state
    if isinstance(network, DepthProbe) and not is_of_a_probe:
        own = network.state_dict()
        renamed = {_BODY + name.removeprefix(_BODY): tensor for name, tensor in state.items()}
        return {name: tensor for name, tensor in renamed.items() if name in own}
    if is_of_a_probe and not isinstance(network, DepthProbe):
        return {name.removeprefix(_BODY): tensor for name, tensor in state.items() if name.startswith(_BODY)}
    return state

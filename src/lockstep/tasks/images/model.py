"""An image network, with what it takes and what its outputs mean."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.data.batches import EvalImages
from lockstep.data.history import History
from lockstep.data.preprocessing import Preprocessing
from lockstep.engine.protocol import Forward, Metric, Scorer
from lockstep.errors import UsageError
from lockstep.nets.heads import Head, find_head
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
    temperature: float = 1.0  # divides the logits
    folder: Path | None = None  # of a saved model

    @property
    def parts(self) -> Sequence["ImageModel"]:
        """The plain models in it."""
        return [self]

    def logits(self, network: Forward, images: torch.Tensor) -> torch.Tensor:
        """Of (B, H, W, 3) bytes."""
        return self.logits_of_inputs(network, self.preprocessing.normalize(images))

    def logits_of_inputs(self, network: Forward, inputs: torch.Tensor) -> torch.Tensor:
        logits = heads(network(inputs))[0].float()
        if self.tta:
            logits = (logits + heads(network(inputs.flip(3)))[0].float()) / 2
        return logits if self.temperature == 1 else logits / self.temperature

    def logits_of_each(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """Of the inputs of each of its parts."""
        return self.logits_of_inputs(self.network, *inputs)

    @functools.cached_property
    def _head(self) -> Head | None:
        return find_head(self.network, self.preprocessing.channels, self.preprocessing.size)

    @property
    def has_features(self) -> bool:
        return self._head is not None

    @property
    def head(self) -> Head:
        if self._head is None:
            raise UsageError(
                "This model has no features: those are what one last linear layer or convolution is given. Give "
                "another model, and of an ensemble, one member."
            )
        return self._head

    def head_parameters(self) -> list[str]:
        """Their names. timm knows of heads that have several layers, as a distilled ViT's two."""
        network: Any = self.network
        layers = network.get_classifier() if hasattr(network, "get_classifier") else self.head.layer(network)
        own = set(nn.ModuleList(layers if isinstance(layers, tuple) else [layers]).parameters())
        return [name for name, parameter in network.named_parameters() if parameter in own]

    def logits_and_features(self, network: Forward, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`network` is this model's, a copy of it, or a function that calls this model's."""
        with self.head.listening(network if isinstance(network, nn.Module) else self.network) as heard:
            logits = self.logits(network, images)
        return logits, torch.stack(heard).mean(0)


class OnImages(Scorer):
    """A model and unaugmented images. A subclass says what to compute."""

    metrics: Sequence[Metric] = ()

    def __init__(self, model: ImageModel, images: EvalImages) -> None:
        self.model = model
        self.network = model.network
        self.image_size = model.preprocessing.size.side
        self._images = images

    @property
    def val_data(self) -> EvalImages:
        return self._images

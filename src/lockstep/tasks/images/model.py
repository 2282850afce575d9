"""An image network, with what it takes and what its outputs mean, and several of them as one."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep.data.batches import EvalImages
from lockstep.data.decode import Picture
from lockstep.data.history import History
from lockstep.data.preprocessing import Preprocessing
from lockstep.engine.protocol import Forward, Metric, Scorer
from lockstep.nets.depths import DepthProbe
from lockstep.nets.heads import Head, count_flops, find_head, heads
from lockstep.support.errors import UsageError, some
from lockstep.support.sizes import Size
from lockstep.tasks.images.objectives.base import Objective, Presenter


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

    @functools.cached_property
    def presenter(self) -> Presenter:
        return self.objective.create_presenter()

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

    @property
    def has_depths(self) -> bool:
        """Whether its features are of several depths."""
        return isinstance(self.network, DepthProbe)

    def keep_last_depth(self, features: np.ndarray) -> np.ndarray:
        """Neighbours there share a class more often than those of all depths."""
        return features[:, -self.network.last_width :] if isinstance(self.network, DepthProbe) else features

    def count_flops(self) -> int:
        """For one image, over all its parts."""
        return sum(
            count_flops(part.network, part.preprocessing.channels, part.preprocessing.size) for part in self.parts
        )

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
        return logits, torch.stack(heard).float().mean(0)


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


@dataclass(frozen=True, kw_only=True)
class _StackedCrops(Preprocessing):
    """For members that want different inputs: one tall image, with each one's crop below the last."""

    parts: tuple[Preprocessing, ...]

    @classmethod
    def of(cls, parts: Sequence[Preprocessing]) -> "_StackedCrops":
        size = Size(sum(part.size.height for part in parts), max(part.size.width for part in parts))
        return cls(size, parts[0].mean, parts[0].std, intensity=parts[0].intensity, parts=tuple(parts))

    def region(self, part: Preprocessing) -> tuple[slice, slice]:
        top = sum(earlier.size.height for earlier in self.parts[: self.parts.index(part)])
        return slice(top, top + part.size.height), slice(part.size.width)

    def crop(self, picture: Picture) -> np.ndarray:
        stack = np.zeros(self.shape, np.uint8)
        for part in self.parts:
            stack[self.region(part)] = part.crop(picture)
        return stack


class _Averaged(nn.Module):
    """Takes each member's inputs."""

    def __init__(self, members: Sequence[ImageModel], orders: Sequence[list[int]], objective: Objective) -> None:
        super().__init__()
        self.networks = nn.ModuleList(member.network for member in members)
        self._members = members
        self._orders = orders
        self._objective = objective

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        answers = []
        for member, network, order, own in zip(self._members, self.networks, self._orders, inputs, strict=True):
            answers.append(member.objective.answers(member.logits_of_inputs(network, own))[:, order])
        return self._objective.logits_of(torch.stack(answers).mean(0))


@dataclass(frozen=True, kw_only=True)
class Ensemble(ImageModel):
    members: Sequence[ImageModel]

    def logits(self, network: Forward, images: torch.Tensor) -> torch.Tensor:
        stacked = self.preprocessing
        if not isinstance(stacked, _StackedCrops):
            return super().logits(network, images)
        parts = [member.preprocessing for member in self.members]
        return network(*(part.normalize(images[:, *stacked.region(part)]) for part in parts))

    def logits_of_inputs(self, network: Forward, inputs: torch.Tensor) -> torch.Tensor:
        if isinstance(self.preprocessing, _StackedCrops):
            raise UsageError("These models want different inputs, so one file cannot hold them. Export each alone.")
        return network(*[inputs] * len(self.members))

    def logits_of_each(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return self.network(*inputs)

    @property
    def _head(self) -> None:  # type: ignore[override]
        return None

    @property
    def parts(self) -> Sequence[ImageModel]:
        return self.members


def _refuse_unlike(members: Sequence[ImageModel], folders: Sequence[Path]) -> None:
    first = members[0]
    for member, folder in zip(members, folders, strict=True):
        sides = [(folders[0], first, member), (folder, member, first)]
        differences = [
            f"only {place} has {some(only)}"
            for place, one, other in sides
            if (only := sorted(set(one.objective.classes) - set(other.objective.classes)))
        ]
        if differences:
            raise UsageError(
                f"Models with different {first.objective.noun} cannot be averaged: {', and '.join(differences)}. Give "
                "models that were trained on the same ones."
            )
        if member.preprocessing.intensity != first.preprocessing.intensity:
            raise UsageError(f"{folders[0]} and {folder} have different intensity ranges. Give --intensity-range.")


def _merge_histories(histories: Sequence[History]) -> History:
    trained = tuple(dict.fromkeys(sketch for history in histories for sketch in history.trained))
    first = histories[0]
    if any((history.val, history.holdout) != (first.val, first.holdout) for history in histories):
        return History(is_unrecorded=any(history.is_unrecorded for history in histories), trained=trained)
    return dataclasses.replace(first, trained=trained)


def ensemble_of(members: Sequence[ImageModel], folders: Sequence[Path]) -> Ensemble:
    """Its outputs are in the first member's order."""
    _refuse_unlike(members, folders)
    objective = copy.copy(members[0].objective)
    places = [{name: place for place, name in enumerate(member.objective.classes)} for member in members]
    orders = [[place_of[name] for name in objective.classes] for place_of in places]
    objective.merge_members([member.objective for member in members], orders)
    inputs = list(dict.fromkeys(member.preprocessing for member in members))
    return Ensemble(
        network=_Averaged(members, orders, objective),
        preprocessing=inputs[0] if len(inputs) == 1 else _StackedCrops.of(inputs),
        objective=objective,
        history=_merge_histories([member.history for member in members]),
        takes_channels_last=all(member.takes_channels_last for member in members),
        members=members,
    )

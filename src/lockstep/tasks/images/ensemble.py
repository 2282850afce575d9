"""Several image models as one, which gives the mean of their probabilities or numbers."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lockstep.data.decode import Picture
from lockstep.data.history import History
from lockstep.data.preprocessing import Preprocessing
from lockstep.engine.protocol import Forward
from lockstep.errors import UsageError, some
from lockstep.sizes import Size
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.objective import Objective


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
        stack = np.zeros((*self.size, 3), np.uint8)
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


def _joined_history(histories: Sequence[History]) -> History:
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
    objective.take_in([member.objective for member in members], orders)
    inputs = list(dict.fromkeys(member.preprocessing for member in members))
    return Ensemble(
        network=_Averaged(members, orders, objective),
        preprocessing=inputs[0] if len(inputs) == 1 else _StackedCrops.of(inputs),
        objective=objective,
        history=_joined_history([member.history for member in members]),
        takes_channels_last=all(member.takes_channels_last for member in members),
        members=members,
    )

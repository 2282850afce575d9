"""Carries the rows of an earlier model's head to the outputs that have their names."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from lockstep.data.samples import Samples
from lockstep.errors import UsageError
from lockstep.nets.heads import find_head
from lockstep.nets.outputs import heads
from lockstep.sizes import Size
from lockstep.tasks.images.objective import Objective, stored_numbers
from lockstep.tensors import State

_NUMBER = re.compile(r"(LABEL_)?\d+")  # transformers calls classes so, if it is given no names
_MARGIN = 0.01  # keeps a new class from a tie with the only kept one


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _places(names: Sequence[str], earlier: Sequence[str]) -> list[int | None]:
    exact = {name: place for place, name in enumerate(earlier)}
    taken = set(names)
    loose = {_loosely(name): place for place, name in enumerate(earlier) if name not in taken}
    return [exact.get(name, loose.get(_loosely(name))) for name in names]


def _are_numbers(names: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, names))


@dataclass(frozen=True)
class HeadRows:
    objective: Objective
    places: Sequence[int | None]  # for each of its outputs, the earlier one of that name
    width: int  # of the earlier head
    units: Sequence[tuple[float, float]] | None  # the mean and deviation of each earlier target

    @classmethod
    def of(cls, saved: Mapping[str, Any], objective: Objective, origin: object) -> Self | None:
        """`saved` is the earlier model's config.json. None where only the order of the outputs is known."""
        earlier = saved.get("label_names")
        if not isinstance(earlier, list) or not earlier:
            return None
        earlier = list(map(str, earlier))
        if _are_numbers(earlier):
            earlier = [name.removeprefix("LABEL_") for name in earlier]
        width = len(earlier)
        names = objective.classes
        units = None
        if "target_std" in saved:
            means, deviations = (
                stored_numbers(saved, key, count=width, origin=origin) for key in ("target_mean", "target_std")
            )
            units = list(zip(means, deviations, strict=True))
        places = list(range(width)) if names == earlier else _places(names, earlier)
        if (units is None) == (objective.label_kind.holds == "numbers"):  # a number is no logit
            return cls(objective, [None] * len(names), width, None)
        if _are_numbers(names) != _are_numbers(earlier) and all(place is None for place in places):
            # One side has only numbers, which the other may know its names by.
            ids = saved.get("label_ids") if _are_numbers(names) else objective.label_ids
            if not ids:
                return None
            places = _places(names, ids) if _are_numbers(names) else _places(ids, earlier)
        return cls(objective, places, width, units)

    @property
    def kept(self) -> list[tuple[int, int]]:
        """The output of each row that is kept, and its earlier one."""
        return [(output, place) for output, place in enumerate(self.places) if place is not None]

    @property
    def changes_nothing(self) -> bool:
        return list(self.places) == list(range(self.width)) and (self.units is None or self.units == self._own_units)

    @property
    def _own_units(self) -> list[tuple[float, float]]:
        own = self.objective.to_config()
        return list(zip(own["target_mean"], own["target_std"], strict=True))

    def _new_rows(self, weight: torch.Tensor, bias: torch.Tensor, train: Samples) -> tuple[torch.Tensor, torch.Tensor]:
        """One for every output. `weight` and `bias` are the kept ones."""
        count = len(self.places)
        if self.objective.label_kind.holds == "class" and len(weight):
            # Classes compete, and the mean of the kept logits is never the highest.
            return weight.mean(0).repeat(count, 1), (bias.mean() - _MARGIN).repeat(count)
        blank = nn.utils.skip_init(nn.Linear, weight.shape[1], count).requires_grad_(False)
        for parameter in blank.parameters():
            parameter.zero_()
        self.objective.start_head(blank, train)
        return blank.weight, blank.bias

    def _in_new_units(self, weight: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the kept rows. Each run standardizes the targets by its own images."""
        if self.units is None or not self.kept:
            return weight, bias
        own = self._own_units
        pairs = [(*self.units[place], *own[output]) for output, place in self.kept]
        old_mean, old_std, mean, std = torch.tensor(pairs, dtype=torch.float64).T
        return (weight * (old_std / std)[:, None]).float(), (bias * (old_std / std) + (old_mean - mean) / std).float()

    def of_layer(self, layer: str, state: State, train: Samples) -> State:
        """The tensors of a last layer, from the earlier ones in `state`."""
        earlier = state[f"{layer}.weight"].float()
        outputs = [output for output, _ in self.kept]
        places = [place for _, place in self.kept]
        earlier_bias = state.get(f"{layer}.bias", torch.zeros(self.width)).float()
        kept = self._in_new_units(earlier.flatten(1)[places], earlier_bias[places])
        weight, bias = self._new_rows(*kept, train)
        weight[outputs], bias[outputs] = kept
        tensors = {f"{layer}.weight": weight.reshape(-1, *earlier.shape[1:]), f"{layer}.bias": bias}
        return {name: tensor for name, tensor in tensors.items() if name in state}


@torch.no_grad()
def _gives_a_row_an_output(network: nn.Module, layers: Sequence[nn.Module], inputs: torch.Tensor) -> bool:
    """If so, moving the rows of `layers` moves the outputs alike."""

    def roll(shift: int) -> None:
        for parameter in nn.ModuleList(layers).parameters():
            parameter.copy_(parameter.roll(shift, 0))

    before = heads(network(inputs))[0]
    roll(1)
    after = heads(network(inputs))[0]
    roll(-1)
    return torch.allclose(after, before.roll(1, 1), rtol=1e-3, atol=1e-5)


def last_layers(network: nn.Module, *, channels: int, size: Size, width: int) -> list[str]:
    """The names of those that have a row for each output, auxiliary ones too. `network` is in evaluation mode."""
    head = find_head(network, channels, size)
    get_classifier: Any = getattr(network, "get_classifier", tuple)
    named = get_classifier()
    declared = set(nn.ModuleList(named if isinstance(named, tuple) else [named]).modules())
    layers = {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d)
        and len(module.weight) == width
        and (
            module in declared
            or (head and name == head.name)
            or (isinstance(module, nn.Linear) and "aux" in name.lower())
        )
    }
    inputs = torch.randn(2, channels, *size, generator=torch.Generator().manual_seed(0))
    is_plain = all("weight" in dict(layer.named_parameters()) for layer in layers.values())
    if not (layers and is_plain and _gives_a_row_an_output(network, list(layers.values()), inputs)):
        raise UsageError(
            "The initial model has other outputs, and this network ends in no layer whose rows could follow their "
            "names. If only their order differs, list them in that model's with --class-map. Else copy its weights "
            "file to a folder of its own, and give that as --initial-checkpoint."
        )
    return list(layers)

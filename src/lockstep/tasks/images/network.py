"""Builds the network that an image run starts from. The rows of an earlier head go to the outputs with their names."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from timm.layers import convert_splitbn_model
from torch import nn

from lockstep.config.checks import literal_arguments
from lockstep.config.settings import TrainSettings
from lockstep.data.samples import Samples
from lockstep.formats.ownership import MODEL_CONFIG, WEIGHTS
from lockstep.nets.classifiers import OWN_MODULE, Architecture, build_classifier
from lockstep.nets.folder import FORMAT_WITH_DEPTHS, TRANSFORMERS, describing_folder, find_model_folder, undo_view
from lockstep.nets.heads import check_output, find_head, get_linear_head, heads, scale_head
from lockstep.nets.hf import TransformersNet
from lockstep.nets.published import HUB_PREFIXES
from lockstep.nets.user_code import require_trainable
from lockstep.nets.weights import fit_weights, read_state, resample_grid
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.support.files import read_json
from lockstep.support.sizes import Size
from lockstep.support.tensors import State
from lockstep.tasks.images.defaults import fine_tunes
from lockstep.tasks.images.loading import input_scaling_guess, require_flags
from lockstep.tasks.images.objectives.base import Objective, read_numbers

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
                read_numbers(saved, key, count=width, origin=origin) for key in ("target_mean", "target_std")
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


def configure_architecture(
    architecture: Architecture, asked: TrainSettings, size: Size, *, resuming: bool = False
) -> Architecture:
    if resuming and asked.gp is None:  # a run stores any other pooling as --gp
        architecture = architecture.with_towers_pooling()
    arguments: dict[str, Any] = {"drop_rate": asked.drop, "drop_path_rate": asked.drop_path}
    arguments |= {"drop_block_rate": asked.drop_block, "global_pool": asked.gp, "bn_eps": asked.bn_eps}
    if asked.aux_factor:
        arguments["aux_logits"] = True
    if asked.in_chans != architecture.arguments.get("in_chans", 3):
        arguments["in_chans"] = asked.in_chans
    arguments |= literal_arguments(asked.model_kwargs, "model_kwargs")
    return architecture.fitted(size, asked.pretrained, **arguments)


def pooling_choice(architecture: Architecture, asked: TrainSettings) -> str | None:
    return architecture.arguments.get("global_pool") if architecture.family == TRANSFORMERS else asked.gp


def _calm_head(network: nn.Module) -> None:
    """timm scales EfficientNet's head by the number of classes. With few, the first logits are huge and cost epochs."""
    head = get_linear_head(network)
    if head and (excess := float(head.weight.detach().std()) * head.in_features**0.5) > 1:
        head.weight.data /= excess


@torch.no_grad()
def _initialize_head(network: nn.Module, asked: TrainSettings) -> None:
    if asked.head_init_scale is None and asked.head_init_bias is None:
        return
    head = get_linear_head(network)
    if head is None or head.bias is None:
        raise UsageError(f"{asked.model} names no linear head with a bias. Remove --head-init-scale and -bias.")
    if asked.head_init_scale is not None:
        scale_head(network, asked.head_init_scale)
    if asked.head_init_bias is not None:
        head.bias.fill_(asked.head_init_bias)


def _checkpoint_gradients(network: Any, name: str) -> None:
    try:
        network.set_grad_checkpointing(True)
    except (AttributeError, AssertionError, NotImplementedError):
        raise UsageError(f"{name} has no --grad-checkpointing. Remove it, and raise --grad-accum-steps.") from None


def _with_training_options(network: nn.Module, asked: TrainSettings, name: str) -> nn.Module:
    """Those that change nothing in a saved model but its weights."""
    _initialize_head(network, asked)
    if asked.grad_checkpointing:
        _checkpoint_gradients(network, name)
    if asked.bn_momentum is not None:
        for module in network.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.momentum = asked.bn_momentum
    return convert_splitbn_model(network, asked.aug_splits) if asked.split_bn else network


def without_split_norms(state: Mapping[str, torch.Tensor]) -> State:
    return {name: tensor for name, tensor in state.items() if ".aux_bn." not in name}


def _initial_file(asked: TrainSettings) -> tuple[Path, dict[str, Any]]:
    """The weights of --initial-checkpoint, and the config.json that describes them, if any."""
    path = Path(str(asked.initial_checkpoint))
    if str(path).startswith(HUB_PREFIXES):
        raise UsageError(f"--initial-checkpoint takes a path. In its place, give --model {path} --pretrained.")
    if path.is_dir():
        path = find_model_folder(str(path)) / WEIGHTS
    folder = describing_folder(path)
    return path, undo_view(read_json(folder / MODEL_CONFIG), folder) if folder else {}


def _match_published_rows(architecture: Architecture, objective: Objective) -> HeadRows | None:
    return HeadRows.of(architecture.saved | {"label_names": architecture.classes}, objective, architecture.source)


def find_new_rows(asked: TrainSettings, objective: Objective) -> np.ndarray | None:
    """For each output, whether --initial-checkpoint has no row for it. None if that does not name its outputs."""
    path, saved = _initial_file(asked)
    if saved.get("format_version") == FORMAT_WITH_DEPTHS:
        return np.ones(len(objective.classes), bool)
    rows = HeadRows.of(saved, objective, path.parent / MODEL_CONFIG)
    return None if rows is None else np.array([place is None for place in rows.places])


def has_new_head(asked: TrainSettings, architecture: Architecture, objective: Objective) -> bool:
    """On a pretrained body. It counts as new if most of its rows are."""
    if not asked.pretrained or asked.initial_checkpoint or architecture.family == OWN_MODULE:
        return False
    width = len(objective.classes)
    rows = _match_published_rows(architecture, objective)
    return 2 * len(rows.kept) < width if rows else width != architecture.num_classes


def _with_rows_by_name(
    state: State, network: nn.Module, rows: HeadRows | None, *, asked: TrainSettings, size: Size, train: Samples
) -> State:
    if rows is None or rows.changes_nothing:
        return state
    classes = rows.objective.classes
    if not rows.kept and rows.width != len(classes):  # loading leaves such a head new
        return state
    own = network.state_dict()
    moved: State = {}
    for layer in last_layers(network, channels=asked.in_chans, size=size, width=len(classes)):
        name = f"{layer}.weight"
        if name in state and state[name].shape == (rows.width, *own[name].shape[1:]):
            moved |= rows.of_layer(layer, state, train)
    if moved:
        new = [name for name, place in zip(classes, rows.places, strict=True) if place is None]
        rest = f", and has new ones for {some(new)}" if new else ""
        log.info(f"The head keeps its rows for {len(rows.kept):,} of the {len(classes):,} {rows.objective.noun}{rest}.")
        if asked.is_update and (lost := rows.width - len(rows.kept)):
            log.info(f"It drops {lost:,} that the data lacks. To keep those, add their images.")
    return state | moved


def _build_network(
    asked: TrainSettings, architecture: Architecture, objective: Objective, *, train: Samples, pretrained: bool
) -> nn.Module:
    width = len(objective.classes)
    network = build_classifier(architecture, width, pretrained=pretrained)
    if not asked.pretrained or width != architecture.num_classes:
        _calm_head(network)
        if head := get_linear_head(network):
            objective.start_head(head, train)
    return network


def _build_pretrained(
    asked: TrainSettings, architecture: Architecture, objective: Objective, *, size: Size, train: Samples
) -> nn.Module:
    rows = _match_published_rows(architecture, objective)
    is_as_wide = len(objective.classes) == architecture.num_classes
    keeps_rows = bool(rows.kept) if rows else is_as_wide
    if asked.initial_checkpoint or asked.head_fit or not (keeps_rows or is_as_wide):  # all of the head is replaced
        return _build_network(asked, architecture, objective, train=train, pretrained=True)
    earlier = build_classifier(architecture, architecture.num_classes, pretrained=True)
    if keeps_rows and isinstance(earlier, TransformersNet):
        earlier.require_published_head(architecture.source)
    if rows is None or rows.changes_nothing:
        return earlier
    network = earlier if is_as_wide else _build_network(asked, architecture, objective, train=train, pretrained=False)
    width = len(objective.classes)
    check_output(network, asked.model, channels=asked.in_chans, size=size, width=width)
    state = _with_rows_by_name(earlier.state_dict(), network, rows, asked=asked, size=size, train=train)
    fit_weights(network, state, architecture.source, width=width)
    return network


def _load_initial(
    network: nn.Module,
    asked: TrainSettings,
    architecture: Architecture,
    objective: Objective,
    *,
    size: Size,
    train: Samples,
) -> None:
    path, saved = _initial_file(asked)
    is_scaling_known = (saved.get("model_args") or {}).get("transform_input") is False
    if not is_scaling_known and "transform_input" not in literal_arguments(asked.model_kwargs, "model_kwargs"):
        require_flags(input_scaling_guess(architecture), asked)
    state = read_state(path)
    if trained_size := saved.get("pretrained_cfg", {}).get("input_size"):
        state = resample_grid(state, network, Size.of(trained_size))
    rows = HeadRows.of(saved, objective, path.parent / MODEL_CONFIG)
    state = _with_rows_by_name(state, network, rows, asked=asked, size=size, train=train)
    fit_weights(network, state, path, width=len(objective.classes))


def create_network(
    asked: TrainSettings,
    architecture: Architecture,
    *,
    own_copy: nn.Module | None,
    size: Size,
    objective: Objective,
    train: Samples,
    resuming: bool,
) -> nn.Module:
    """`own_copy` is the copy of a caller's module. If `resuming`, no weights are read: a checkpoint's follow."""
    width = len(objective.classes)
    if fine_tunes(asked):
        require_flags(architecture.guess, asked)
    torch.manual_seed(asked.seed)
    if own_copy is not None:
        require_trainable(own_copy)
        network = own_copy
    elif asked.pretrained and not (resuming or asked.is_update):
        network = _build_pretrained(asked, architecture, objective, size=size, train=train)
    else:
        network = _build_network(asked, architecture, objective, train=train, pretrained=False)
    name = asked.model if own_copy is None else architecture.name
    first_size = size.with_long_side(asked.progressive_size or max(size))
    for each_size in dict.fromkeys((first_size, size)):
        check_output(network, name, channels=asked.in_chans, size=each_size, width=width)
    if own_copy is not None:  # a last batch or a prediction may have one image, and `squeeze()` would drop its row
        check_output(network, name, channels=asked.in_chans, size=size, width=width, count=1)
    if asked.aux_factor and not getattr(network, "aux_logits", False):
        raise UsageError(f"{name} has no auxiliary head. Remove --aux-factor.")
    if asked.initial_checkpoint and not resuming:
        _load_initial(network, asked, architecture, objective, size=size, train=train)
    return _with_training_options(network, asked, name)

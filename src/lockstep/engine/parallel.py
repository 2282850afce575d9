"""How the processes hold a network and its optimizer: each a replica (DDP), or each a shard (FSDP2).

Both write the same checkpoint, on the main process alone. So a run may change between them, and needs no shared disk.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, utils
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from lockstep.config.settings import Resolved
from lockstep.engine.hardware.launcher import wants_shards
from lockstep.engine.hardware.ranks import Ranks
from lockstep.formats.ownership import WEIGHTS
from lockstep.support.errors import UsageError, brief, some
from lockstep.support.tensors import State, on_host, portable_state, to_channels_last

_OPTIMIZER = "optimizer.bin"
_SCALER = "scaler.pt"
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_WITHOUT_FSDP = "or use accelerate_configs/multi_gpu.yaml"


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part that this process holds, as a view."""
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def _as_held(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """In the layout of `like`, which a fused optimizer assumes of its state."""
    if not isinstance(like, DTensor):
        return whole if whole.stride() == like.stride() else torch.empty_like(like, dtype=whole.dtype).copy_(whole)
    return distribute_tensor(whole.contiguous(), like.device_mesh, like.placements, src_data_rank=None)


def load_whole(network: nn.Module, state: State) -> None:
    own = network.state_dict()
    network.load_state_dict({name: _as_held(tensor, own[name]) for name, tensor in state.items()}, strict=False)


def _lies_within(part: torch.Tensor, whole: torch.Tensor) -> bool:
    return whole.data_ptr() <= part.data_ptr() and part.data_ptr() + part.nbytes <= whole.data_ptr() + whole.nbytes


def _require_same_names(network: nn.Module, saved: State, folder: Path) -> None:
    own = {name: local(tensor) for name, tensor in network.state_dict().items()}
    # A checkpoint may hold tied weights under just one of their names.
    covered = [tensor for name, tensor in own.items() if name in saved]
    unnamed = [name for name in own if name not in saved]
    lacking = [name for name in unnamed if not any(_lies_within(own[name], tensor) for tensor in covered)]
    if differing := lacking + [name for name in saved if name not in own]:
        raise UsageError(
            f"The network and the checkpoint {folder} do not both have {some(differing, 3)}. Restore the model's code "
            "if it has changed, or start a new run with --initial-checkpoint and this run's last/."
        )


def _save_copies(models: list[nn.Module], weights: list[State], folder: str) -> None:
    """`save_state` keeps one tensor for each storage, and so one weight of a GRU, which cuDNN flattens into one."""
    weights[:] = [portable_state(state) for state in weights]


def _write(states: dict[str, Any], folder: Path) -> None:
    """The files that `save_state` writes for replicas. For shards, it would write a file from each process."""
    save_file(portable_state(states["network"]), folder / WEIGHTS, metadata={"format": "pt"})
    torch.save(on_host(states["optimizer"]), folder / _OPTIMIZER)
    if states["scaler"]:
        torch.save(states["scaler"], folder / _SCALER)


def _read(folder: Path) -> dict[str, Any]:
    def unpickle(name: str) -> Any:
        return utils.load(folder / name, map_location="cpu", weights_only=True)

    scaler = unpickle(_SCALER) if (folder / _SCALER).exists() else None  # or it was saved in another precision
    return {"network": load_file(folder / WEIGHTS), "optimizer": unpickle(_OPTIMIZER), "scaler": scaler}


class Replicas:
    """Also one process alone."""

    network: nn.Module
    optimizer: Any

    def __init__(self, accelerator: Accelerator, settings: Resolved, ranks: Ranks) -> None:
        self._accelerator = accelerator
        self._settings = settings
        self._ranks = ranks
        self.needs_blank_pass = ranks.count > 1 and not settings.find_unused_parameters

    def place(self, network: nn.Module) -> None:
        network.to(self._accelerator.device)
        if self._settings.channels_last:
            to_channels_last(network)

    def prepare(self, network: nn.Module, optimizer: torch.optim.Optimizer) -> nn.Module:
        """Returns what a pass calls."""
        self.network = network
        model, self.optimizer = self._accelerator.prepare(network, optimizer)
        self._accelerator.register_save_state_pre_hook(_save_copies)
        return model

    def hold_alike(self, copy: nn.Module) -> None:
        """For a copy of the network that was made before `prepare`."""

    def make_room(self, scoring_copy: nn.Module) -> None:
        """Before an update."""

    def join(self, tree: Any) -> Any:
        """With whole tensors, at least on the main process. Every process must call this."""
        return tree

    def fill(self, copy: nn.Module, state: State) -> None:
        """Loads a state as the processes hold it into a whole copy. Every process must call this."""
        copy.load_state_dict(state)

    def collect(self) -> Callable[[Path], None]:
        """Every process must call this. The main one may then write the checkpoint with the result."""
        return self._save_state

    def _save_state(self, folder: Path) -> None:
        # `torch.save` would wait for the GPU once for each tensor. timm's Lookahead saves the optimizer that it wraps.
        saved = getattr(self.optimizer.optimizer, "_base_optimizer", self.optimizer.optimizer)
        with saved.register_state_dict_post_hook(lambda _, state: on_host(state)):
            self._accelerator.save_state(str(folder))

    def load(self, folder: Path) -> None:
        saved = self._ranks.load_on_main(lambda: _read(folder))
        _require_same_names(self.network, saved["network"], folder)
        load_whole(self.network, saved["network"])
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for place, state in saved["optimizer"]["state"].items():
            parameter = parameters[place]
            for name, value in state.items():
                if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                    state[name] = _as_held(value, parameter)
        self.optimizer.load_state_dict(saved["optimizer"])
        if saved["scaler"] and self._accelerator.scaler:
            self._accelerator.scaler.load_state_dict(saved["scaler"])


def _list_block_types(network: nn.Module, least_parameters: int) -> list[str]:
    """A network runs the members of its lists whole. Of a smaller module, its parent may read the weights."""
    lists = [module for module in network.modules() if isinstance(module, _CONTAINERS)]
    members = [member for module in lists for member in module.children()]
    blocks = [member for member in members if list(member.children()) and not isinstance(member, _CONTAINERS)]
    large = [block for block in blocks if sum(map(torch.numel, block.parameters())) > least_parameters]
    return sorted({type(block).__name__ for block in large})


class Shards(Replicas):
    """Scoring takes a whole copy of the weights, which waits on the host while the network trains."""

    def __init__(self, accelerator: Accelerator, settings: Resolved, ranks: Ranks) -> None:
        super().__init__(accelerator, settings, ranks)
        self.needs_blank_pass = False
        if settings.clip_grad and settings.clip_mode == "agc":
            raise UsageError(f"--clip-mode agc needs whole weights, which FSDP splits. Give another, {_WITHOUT_FSDP}.")

    def place(self, network: nn.Module) -> None:
        """FSDP moves each shard to the card, and takes no channels-last weights."""
        network.cpu()
        for parameter in network.parameters():
            parameter.data = parameter.data.contiguous()

    def _adapt_plugin(self, network: nn.Module) -> None:
        from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

        plugin = self._accelerator.state.fsdp_plugin
        plugin.mixed_precision_policy = None  # it would cast BatchNorm too, where autocast computes as DDP does
        plugin.cpu_ram_efficient_loading = False  # each process has built the network already
        if plugin.auto_wrap_policy and not plugin.transformer_cls_names_to_wrap:
            names = _list_block_types(network, plugin.min_num_params or 0)
            plugin.transformer_cls_names_to_wrap = names
            plugin.auto_wrap_policy = transformer_auto_wrap_policy if names else None

    def prepare(self, network: nn.Module, optimizer: torch.optim.Optimizer) -> nn.Module:
        if type(optimizer) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
            raise UsageError(
                f"--opt {self._settings.opt} does not run under FSDP. Give adamw, adam or sgd, {_WITHOUT_FSDP}."
            )
        self._adapt_plugin(network)
        if self._settings.mixed_precision != "no":
            network.forward = utils.convert_outputs_to_fp32(self._accelerator.autocast()(network.forward))
        try:
            return super().prepare(network, optimizer)
        except (ValueError, NotImplementedError) as error:
            raise UsageError(
                f"FSDP cannot shard this network: {brief(error)} Check the launcher's fsdp_config, {_WITHOUT_FSDP}."
            ) from error

    def hold_alike(self, copy: nn.Module) -> None:
        sharded = dict(self.network.named_parameters(remove_duplicate=False))
        made: dict[int, nn.Parameter] = {}  # so that tied weights stay tied
        for name, parameter in sharded.items():
            owner, _, own_name = name.rpartition(".")
            shard = made.setdefault(id(parameter), nn.Parameter(parameter.detach().clone(), requires_grad=False))
            setattr(copy.get_submodule(owner), own_name, shard)
        copy.to(self._accelerator.device)

    def make_room(self, scoring_copy: nn.Module) -> None:
        if not next(scoring_copy.parameters()).is_cpu:
            scoring_copy.cpu()

    def join(self, tree: Any) -> Any:
        def gather(shard: DTensor) -> torch.Tensor | None:
            whole = shard.full_tensor()
            return whole.cpu() if self._ranks.is_main else None

        return tree_map_only(DTensor, gather, tree)

    def collect(self) -> Callable[[Path], None]:
        scaler = self._accelerator.scaler
        states = {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        return functools.partial(_write, self.join(states) | {"scaler": scaler and scaler.state_dict()})

    def load(self, folder: Path) -> None:
        super().load(folder)
        if isinstance(self.optimizer.optimizer, torch.optim.SGD):
            for group in self.optimizer.param_groups:
                group["fused"] = None  # replicas may have saved it, and torch has no fused SGD for shards

    @torch.no_grad()
    def fill(self, copy: nn.Module, state: State) -> None:
        for name, own in copy.state_dict().items():
            tensor = state[name]
            own.copy_(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)


def choose_parallelism(accelerator: Accelerator, settings: Resolved, ranks: Ranks) -> Replicas:
    if wants_shards() and not accelerator.is_fsdp2:
        raise UsageError("FSDP needs GPUs: on CPUs, Accelerate would run DDP. Use accelerate_configs/multi_cpu.yaml.")
    return (Shards if accelerator.is_fsdp2 else Replicas)(accelerator, settings, ranks)

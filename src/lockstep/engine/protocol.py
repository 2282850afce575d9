"""All that the engine knows of a task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

# Tensors in a batch arrive on the device; anything else stays on the host. "faults" lists the
# (name, reason) of each unreadable file that was met, and a validation batch has the "indices" that it holds.
Batch = dict[str, Any]
# One row a scored sample, in the order of the data set, with the samples' "indices".
Outputs = dict[str, np.ndarray]
# What a loss is computed from: tensors on the device, in nested dicts and lists.
Inputs = dict[str, Any]
# Joins a tensor with those of the other processes, gradients included.
Gather = Callable[[torch.Tensor], torch.Tensor]


class TrainData(Protocol):
    def __len__(self) -> int: ...

    def load(self, epoch: int, positions: np.ndarray) -> Batch:
        """Runs in a loader worker. The result may depend on nothing but the arguments and the seed."""

    def shared_bytes(self, count: int) -> int:
        """The shared memory that one worker takes for batches of `count`."""


class EvalData(Protocol):
    def __len__(self) -> int: ...

    def load(self, indices: np.ndarray) -> Batch:
        """Runs in a loader worker, and leaves out what it cannot read."""

    def shared_bytes(self, count: int) -> int: ...


class Scorer(Protocol):
    network: nn.Module
    image_size: int
    score_names: tuple[str, ...]  # the outputs of `score` whose means are reported

    @property
    def val_data(self) -> EvalData: ...

    def score(self, network: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        """Tensors with one row a sample."""


@dataclass(frozen=True)
class Needs:
    """What the engine derives batch size and learning rate from."""

    batch_size: int  # a good one for one device
    adamw_lr: float  # a good peak at 128 samples an update
    sgd_lr: float  # likewise
    pass_multiple: int = 1  # each process's share of a pass must be a multiple of this
    least_pass: int = 1  # the fewest samples in one pass, over all processes
    light_loading: bool = False  # batches cost next to nothing, so workers would not help


class Task(Scorer, Protocol):
    metric: str  # the one of `score_names` to watch; higher is better
    fingerprint: str  # of the data, so that a resume can refuse a changed set
    needs: Needs
    summary: dict[str, str]  # lines for the start of the log

    @property
    def train_data(self) -> TrainData: ...

    def inputs(self, batch: Batch) -> Inputs:
        """All of a pass's work on the host, such as drawing masks."""

    def loss(self, network: Callable[..., Any], inputs: Inputs, gather: Gather) -> dict[str, torch.Tensor]:
        """Means over the batch: "loss", which is minimized, and whatever else is to be logged.

        Only tensor operations that never wait for the device, since they may be recorded once and replayed.
        """

    def blank_loss(self, network: Callable[..., Any], count: int, device: torch.device) -> torch.Tensor:
        """The loss of `count` blank samples of full size. It shows what a pass keeps, and which parameters it uses."""

    def save(self, folder: Path, state: Mapping[str, torch.Tensor], record: Mapping[str, Any]) -> None:
        """Writes a model folder for these weights of the network, which scored as `record` says.

        This runs on a background thread, and gets contiguous CPU tensors so that it need not compute. A torch
        operation there would start a second OpenMP team, after which the first stops spinning and trains at half speed.
        """

    def pictures(self, outputs: Outputs, epoch: int) -> dict[str, np.ndarray]:
        """(H, W, 3) grids of samples, by name, for the trackers."""

    def findings(self, outputs: Outputs) -> dict[str, Any]:
        """What the report shows of a validation, as JSON."""

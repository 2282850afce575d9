"""What the image task needs to know about one type of label. `single_label.py` is the example to follow."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch.nn import functional

from lockstep.config.settings import TrainSettings
from lockstep.data.labels import LabelKind
from lockstep.data.samples import Samples
from lockstep.engine.protocol import Forward, Metric, Outputs
from lockstep.nets.outputs import heads

if TYPE_CHECKING:
    from lockstep.tasks.images.model import ImageModel

# Of a batch's logits and its targets.
LossOfLogits = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class TrainingLoss(Protocol):
    def move_to(self, device: torch.device) -> None:
        return None

    def __call__(self, network: Forward, views: list[torch.Tensor], targets: torch.Tensor) -> dict[str, torch.Tensor]:
        """As `Task.loss`."""


class Objective(Protocol):
    task: ClassVar[str]  # its row in the table of task kinds
    label_kind: ClassVar[LabelKind]  # how its labels are read and stratified
    metrics: ClassVar[Sequence[Metric]]
    classes: list[str]  # one for each output of the network, as data sets name them
    names: list[str]  # as people read them; these differ only for ImageNet's synsets
    label_ids: Sequence[str] | None  # what the training data called each, if neither its name nor its index

    def __init__(self, classes: list[str], names: list[str], label_ids: Sequence[str] | None = None) -> None:
        self.classes = classes
        self.names = names
        self.label_ids = label_ids

    @classmethod
    def for_training(cls, train: Samples, val: Samples, settings: TrainSettings) -> tuple[Self, Samples, Samples]:
        """Settles the outputs, and gives both splits labels that mean the same."""

    def matched(self, samples: Samples) -> Samples:
        """Other data, with labels that mean what this model's outputs do."""

    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        """One row of floats an image, with a column an output. Mixing images mixes these by the same shares."""

    def targets_for_caller(self, targets: torch.Tensor, is_mixed: bool) -> torch.Tensor:
        """As a caller's own loss expects them."""
        return targets

    def training_loss(self, settings: TrainSettings, train: Samples, own_loss: LossOfLogits | None) -> TrainingLoss: ...

    def per_sample(self, logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        """The validation outputs that the metrics, rows and findings are made from. "loss" is one of them."""

    def scored_row(self, outputs: Outputs, row: int) -> dict[str, Any]:
        """The columns of `evaluate --predictions`, after the path."""

    def details(self, outputs: Outputs) -> dict[str, Any]:
        """JSON for `evaluate --json` and for the report."""
        return {}

    def print_details(self, details: Mapping[str, Any]) -> None:
        return None

    def worst_rows(self, outputs: Outputs) -> np.ndarray:
        """The mistakes for the report, worst first."""

    def mistake(self, outputs: Outputs, row: int) -> dict[str, Any]:
        """What the report says beside such an image."""

    def predictions(self, logits: torch.Tensor, top_k: int) -> dict[str, torch.Tensor]:
        """The outputs for unlabelled images."""

    def predicted_row(self, outputs: Outputs, row: int) -> dict[str, Any]:
        """The columns of `predict`, after the path."""

    def for_python(self, model: "ImageModel", device: torch.device) -> Any:
        """What `lockstep.load` returns."""


def loss_over_views(
    network: Forward,
    views: list[torch.Tensor],
    targets: torch.Tensor,
    *,
    of_logits: LossOfLogits,
    aux_factor: float,
    dual_cutout: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, with that of any auxiliary heads and of a second view, and one row of logits an image."""
    logits, *auxiliary = heads(network(views[0] if len(views) == 1 else torch.cat(views)))
    repeated = targets.repeat(len(views), 1)
    loss = of_logits(logits, repeated)
    if aux_factor:
        loss = loss + aux_factor * sum(of_logits(head, repeated) for head in auxiliary)
    if len(views) == 1:
        return loss, logits
    first, second = logits.chunk(2)
    return loss + (dual_cutout or 0) * functional.mse_loss(first, second), (first + second) / 2

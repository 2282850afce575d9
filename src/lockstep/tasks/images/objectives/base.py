"""What the image task needs to know about one type of label. `single_label.py` is the example to follow."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from lockstep.config.settings import TrainSettings
from lockstep.data.batches import label_tensor
from lockstep.data.labels import LabelKind, whole_number
from lockstep.data.samples import Samples
from lockstep.engine.protocol import Forward, Metric, Outputs
from lockstep.nets.heads import heads
from lockstep.support.errors import UsageError, some
from lockstep.tasks.images.objectives.linear import Calibrate, Fits

# What a table of predictions may have beside a column for each output.
_OTHER_COLUMNS: tuple[str, ...] = (
    "path",
    "fold",
    "split",
    "label",
    "labels",
    "probability",
    "true_label",
    "true_labels",
    "correct",
)
_OTHER_COLUMNS += ("reason", "heat_map", "unknown_labels")
_LEAST_SHARE = 1e-6


# Of a batch's logits and its targets.
LossOfLogits = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
# One cell for a row of outputs.
Answer = Callable[[Outputs, int], Any]


def column_names(names: Sequence[str], prefix: str, taken: Collection[str] = ()) -> list[str]:
    """Each output's own name, after `prefix` if another column may have it."""
    used = {*_OTHER_COLUMNS, *taken}
    columns = []
    for name in names:
        while name in used:
            name = f"{prefix} {name}"
        used.add(name)
        columns.append(name)
    return columns


def shorten_floats(probabilities: np.ndarray) -> list[float]:
    """The shortest decimals that keep fp32 values apart. Rounding would make ties, which change a ranking's scores."""
    return [float(text) for text in probabilities.astype(np.float32).astype(str)]


class Targets(NamedTuple):
    values: torch.Tensor
    known: torch.Tensor | None  # how much of each value, from 0 to 1. None if all are known

    @classmethod
    def of(cls, rows: torch.Tensor, width: int) -> "Targets":
        """`rows` are from `network_inputs`. A mixed value is the mean of its known parts."""
        if rows.shape[1] == width:
            return cls(rows, None)
        sums, unknown_shares = rows.chunk(2, dim=1)
        known = (1 - unknown_shares).clamp(min=0)
        return cls(sums / known.clamp(min=_LEAST_SHARE), known)

    def weigh(self, losses: torch.Tensor) -> torch.Tensor:
        """Of each output. An unknown one still counts in a mean, so that splitting a batch changes no gradient."""
        return losses if self.known is None else losses * self.known


class TrainingLoss(Protocol):
    def move_to(self, device: torch.device) -> None:
        return None

    def __call__(self, network: Forward, views: list[torch.Tensor], targets: torch.Tensor) -> dict[str, torch.Tensor]:
        """As `Task.loss`."""


class Objective(Protocol):
    task: ClassVar[str]  # its row in the table of task kinds
    label_kind: ClassVar[LabelKind]  # how its labels are read and stratified
    noun: ClassVar[str] = "classes"  # what its outputs stand for
    output_name: ClassVar[str] = "logits"  # in ONNX
    problem_type: ClassVar[str] = "single_label_classification"  # as transformers calls it
    name_of_errors: ClassVar[str] = "share wrong"  # the mean of `measure_errors`
    note_on_outputs: ClassVar[str] = ""  # for the model card: how to read the bare network
    least_crop: ClassVar[float] = 0.0  # the share of an image that a default random crop keeps; 1 only shifts it
    linear_fits: ClassVar[Fits | None] = None  # how a head is fitted to frozen features; a staticmethod
    calibrate_ridge: ClassVar[Calibrate | None] = None  # likewise, if a ridge head's outputs are no logits
    metrics: Sequence[Metric]
    writes_every_output: bool = False  # set before use, for a column each in predictions
    was_fitted_here: bool = (
        False  # set before use: what `fit_to_validation` stored came from the images that are scored
    )
    was_numbered: bool = False  # the training data gave numbers, whatever names they were then given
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

    def match_labels(self, samples: Samples) -> Samples:
        """Other data, with labels that mean what this model's outputs do."""

    def to_config(self) -> dict[str, Any]:
        """What a model folder keeps of it, beside the classes."""
        return {"was_numbered": True} if self.was_numbered else {}

    def fit_to_validation(self, outputs: Outputs) -> dict[str, Any]:
        """What a model folder keeps of the validation of its weights, such as thresholds."""
        return {}

    def assume_fit(self) -> dict[str, Any]:
        """In place of that, for weights that had no validation."""
        return {}

    def restore(self, saved: Mapping[str, Any], origin: object) -> None:
        """From a config.json, which has the entries of `to_config` and `fit_to_validation`."""
        self.was_numbered = bool(saved.get("was_numbered"))

    def forget_fit(self) -> None:
        """Goes back to fitting on whatever is scored, as in training."""
        return None

    def choose_settings(self, settings: TrainSettings, train: Samples) -> dict[str, Any]:
        """For those that were left open, where these labels need other values than the usual ones."""
        return {}

    def start_head(self, head: nn.Linear, train: Samples) -> None:
        """May set the weights of a new head."""
        return None

    def weigh_classes(self, settings: TrainSettings, train: Samples) -> np.ndarray | None:
        """For one label an image: how much each class weighs in training, if they differ."""
        return None

    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        """One row of floats an image, with a column an output, and NaN for one that is unknown."""

    def targets_for_caller(self, targets: torch.Tensor, is_mixed: bool) -> torch.Tensor:
        """As a caller's own loss expects them."""
        return targets

    def outputs_for_caller(self, logits: torch.Tensor) -> torch.Tensor:
        """As a caller's loss, metrics and exported model have them."""
        return logits

    def training_loss(self, settings: TrainSettings, train: Samples, own_loss: LossOfLogits | None) -> TrainingLoss: ...

    def per_sample(self, logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        """The validation outputs that the metrics, rows and findings are made from. "loss" is one of them."""

    def complete(self, outputs: Outputs) -> Outputs:
        """Adds what needs every row of `per_sample`, such as answers at cross-fitted thresholds."""
        return outputs

    def commonest_answers(self, labels: np.ndarray) -> np.ndarray | None:
        """One row as `answers` gives it: the best that a model could say without looking."""
        return None

    def baseline(self, outputs: Outputs) -> Outputs | None:
        """`outputs`, had every image got the commonest answer."""
        answers = self.commonest_answers(outputs["label"]) if "label" in outputs else None
        if answers is None:
            return None
        labels, places = np.unique(outputs["label"], axis=0, return_inverse=True)
        logits = self.logits_of(torch.from_numpy(answers)[None]).float().expand(len(labels), -1)
        tensors = self.per_sample(logits, label_tensor(labels))
        if "logits" in outputs:
            tensors["logits"] = self.outputs_for_caller(logits)
        return self.complete(outputs | {name: tensor.numpy()[places.ravel()] for name, tensor in tensors.items()})

    def predictions(self, logits: torch.Tensor, top_k: int) -> dict[str, torch.Tensor]:
        """The outputs for unlabelled images."""

    # For distillation.

    def from_teacher(self, teacher: "Objective", logits: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        """A teacher's logits, as this one's. `order` has the teacher's output for each of this one's."""
        return logits[:, order]

    def targets_from_teacher(self, taught: torch.Tensor) -> torch.Tensor:
        """Such logits, as `targets` would give them."""
        return self.answers(taught)

    def distance(self, logits: torch.Tensor, taught: torch.Tensor, temperature: float) -> torch.Tensor:
        """The batch's mean loss against such logits."""
        return functional.mse_loss(logits, taught)

    # For comparisons.

    def reorder(self, classes: list[str], places: list[int]) -> None:
        """Takes on other outputs. `places` has each one's among its own, or -1."""
        self.names = [self.names[place] if place >= 0 else name for name, place in zip(classes, places, strict=True)]
        self.classes = classes
        self.label_ids = None

    def measure_errors(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each answer that has a label: its row, its output, and how wrong it is."""

    # For ensembles.

    def answers(self, logits: torch.Tensor) -> torch.Tensor:
        """What is averaged: probabilities, or numbers in their units."""

    def logits_of(self, answers: torch.Tensor) -> torch.Tensor:
        """Undoes `answers`."""

    def merge_members(self, members: Sequence["Objective"], orders: Sequence[list[int]]) -> None:
        """Merges what the members fitted. An order lists a member's outputs as this one has them."""
        return None

    def create_presenter(self) -> "Presenter": ...


class Presenter(Protocol):
    """Turns an objective's outputs into what people read: rows, findings, verdicts and submissions."""

    objective: Objective
    names: list[str]

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.names = objective.names

    def verdict(self, outputs: Outputs) -> list[str]:
        """As `Task.verdict`."""
        return []

    def scored_row(self, outputs: Outputs, row: int) -> dict[str, Any]:
        """The columns of `evaluate --predictions`, after the path."""

    def details(self, outputs: Outputs) -> dict[str, Any]:
        """JSON for `evaluate --json` and for the report."""
        return {}

    def for_plots(self, outputs: Outputs) -> dict[str, Any]:
        """JSON for the report alone."""
        return {}

    def print_details(self, details: Mapping[str, Any]) -> None:
        return None

    def worst_rows(self, outputs: Outputs) -> np.ndarray:
        """The mistakes for the report, worst first."""

    def mistake(self, outputs: Outputs, row: int) -> dict[str, Any]:
        """What the report says beside such an image."""

    def predicted_row(self, outputs: Outputs, row: int) -> dict[str, Any]:
        """The columns of `predict`, after the path."""

    def withhold(self, cells: dict[str, Any]) -> dict[str, Any]:
        """Such a row, with its answer left empty."""
        return dict.fromkeys(cells)

    def weigh_evidence(self, logits: torch.Tensor) -> torch.Tensor:
        """How much each logit counts in the evidence that a heat map shows."""
        return functional.one_hot(logits.argmax(1), logits.shape[1]).float()

    def export_facts(self) -> dict[str, Any]:
        """For an ONNX file's metadata."""
        return {}

    # For out-of-fold rows and submissions.

    def output_cells(self, outputs: Outputs, row: int) -> dict[str, float]:
        """A column for each output, in order. Takes what `per_sample` gave, or `predictions`."""

    def true_cells(self, outputs: Outputs, row: int) -> dict[str, Any]: ...

    def in_one_column(self, examples: Sequence[str], *, as_probability: bool) -> tuple[str, Answer] | None:
        """What goes into a sample submission's only column, which holds `examples`, in words and as a function."""
        return None

    def asks_for_probability(self, examples: Sequence[str]) -> bool:
        """0.5 does. So does 0.0, unless there are too many outputs for one probability."""
        decimals = [
            text for text in examples if re.fullmatch(r"[01]?\.[0-9]+|0,[0-9]+", text) and text not in self.names
        ]
        if self.objective.label_kind.holds == "tags":  # where 0,5 lists two indices
            decimals = [text for text in decimals if "," not in text]
        return any(len(self.names) <= 2 or whole_number(text) is None for text in decimals)

    def probability_of(self, place: int, *, most: int) -> tuple[str, Answer]:
        """As `in_one_column` gives it. One number says all of at `most` outputs."""
        if len(self.names) > most:
            raise UsageError(
                f"One column cannot hold the probabilities of {len(self.names):,} {self.objective.noun}. Give --like a "
                "sample with a column for each, or one with labels and no --probabilities."
            )
        meaning = f"the probability of {self.names[place]!r}"
        return meaning, lambda outputs, row: list(self.output_cells(outputs, row).values())[place]

    def names_as_in(self, examples: Sequence[str]) -> Sequence[str]:
        """The outputs, spelled as a sample submission and the training data spell them."""
        ids = self.objective.label_ids or (
            [str(place) for place in range(len(self.names))] if self.objective.was_numbered else ()
        )
        if set(examples) <= set(self.names):
            return self.names
        for names in (self.objective.classes, ids):
            if set(examples) <= set(names):
                return names
        if all(whole_number(example) is not None for example in examples) and not ids:
            raise UsageError(
                f"The sample of --like has numbers ({some(examples)}), and the model has names ({some(self.names)}). "
                "Give --class-map a file with a line of 'NUMBER NAME' for each, in the model's order. If the sample's "
                "cells only hold the place, write names in them."
            )
        return ids or self.names


def read_numbers(saved: Mapping[str, Any], key: str, *, count: int, origin: object) -> tuple[float, ...]:
    values = saved.get(key)
    if not isinstance(values, list) or len(values) != count:
        values = [None]
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
        raise UsageError(f"{key} in {origin} must be a list of {count} numbers, one for each output. Mend it.")
    return tuple(map(float, values))


def loss_over_views(
    network: Forward,
    views: list[torch.Tensor],
    targets: torch.Tensor,
    *,
    of_logits: LossOfLogits,
    aux_factor: float,
    dual_cutout: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, with that of any auxiliary heads and of further views, and one row of logits an image."""
    logits, *auxiliary = heads(network(views[0] if len(views) == 1 else torch.cat(views)))
    repeated = targets.repeat(len(views), 1)
    loss = of_logits(logits, repeated)
    if aux_factor:
        loss = loss + aux_factor * sum(of_logits(head, repeated) for head in auxiliary)
    if len(views) == 1:
        return loss, logits
    if dual_cutout is None:
        return loss, logits[: len(targets)]  # the clean split's
    first, second = logits.chunk(2)
    return loss + dual_cutout * functional.mse_loss(first, second), (first + second) / 2

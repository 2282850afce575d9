"""All that the engine and a task know of each other."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from lockstep.formats.ownership import WEIGHTS
from lockstep.support.errors import UsageError

T = TypeVar("T")

# Tensors in a batch arrive on the device; anything else stays on the host. "faults" lists the unreadable files that
# were met, and a validation batch has the "indices" of the samples that it holds.
Batch = dict[str, Any]
# An unreadable file's name, and the reason.
Fault = tuple[str, str]
# One row a scored sample, in the order of the data set, with the samples' "indices".
Outputs = dict[str, np.ndarray]
# What a loss is computed from: tensors on the device, in nested dicts and lists.
Inputs = dict[str, Any]
# A network, or what stands in for one under DDP, autocast or the compiler.
Forward = Callable[..., Any]
# Joins a tensor with those of the other processes, gradients included.
Gather = Callable[[torch.Tensor], torch.Tensor]
# The weights as trained, or their average.
Version = Literal["raw", "ema"]

GROUP = "group"  # in outputs: a number that related samples share


PERCENT: Mapping[str, Any] = {"unit": "%", "bounds": (0, 100)}


class MetricFailure(UsageError):
    """From a metric's `compute`. Every process meets it, so the run can be saved before it ends."""


@dataclass(frozen=True)
class Metric:
    name: str  # the key in metrics.jsonl
    title: str  # for the report
    compute: Callable[[Outputs], float]  # gets every validation row at once
    unit: str = ""
    higher_is_better: bool = True
    has_curve: bool = True  # in the report
    is_minor: bool = False  # it is recorded, but the log leaves it out, and is silent where it has no value
    is_hidden: bool = False  # it says nothing of this data, so it is only recorded
    bounds: tuple[float, float] = (-math.inf, math.inf)  # with either, its final value gets an interval
    is_share: bool = False  # it is the percentage of rows that are right
    answers: Callable[[Outputs], float] | None = None  # the most independent answers that a percentage is worth

    @classmethod
    def mean(cls, name: str, title: str, **more: Any) -> "Metric":
        """The mean of the output that has the same name."""
        return cls(name, title, lambda outputs: float(outputs[name].mean(dtype=np.float64)), **more)

    @classmethod
    def share(cls, name: str, title: str, **more: Any) -> "Metric":
        """The mean of an output that is 0 or 100."""
        return cls.mean(name, title, **PERCENT, is_share=True, answers=lambda outputs: len(outputs[name]), **more)

    @property
    def has_interval(self) -> bool:
        return any(map(math.isfinite, self.bounds))

    def spell(self, score: float) -> str:
        return f"{score:.{2 if self.unit == '%' else 4}f}"

    def signed(self, score: float) -> float:
        """A number of which more is better."""
        return score if self.higher_is_better else -score


def select_logged_metrics(metrics: Sequence[Metric], watched: str = "") -> list[Metric]:
    """Those for the log."""
    return [metric for metric in metrics if metric.name == watched or not (metric.is_minor or metric.is_hidden)]


def format_scores(scores: Mapping[str, float], metrics: Sequence[Metric], watched: str = "") -> str:
    unshown = {metric.name for metric in metrics} - {metric.name for metric in select_logged_metrics(metrics, watched)}
    scores = {name: score for name, score in scores.items() if name not in unshown}
    percentages = {metric.name for metric in metrics if metric.unit == "%"}
    words = []
    for name, score in scores.items():
        decimals = 2 if name.removeprefix("ema_") in percentages else 4
        words.append(f"{name} {score:.{decimals}f}")
    return "  ".join(words)


@dataclass(frozen=True)
class Validation:
    """How a set of weights scored. Model folders and checkpoints store these fields by name."""

    step: int
    epoch: int
    weights: Version
    scores: dict[str, float]
    samples: int | None = None  # that were scored, if that is known
    skipped: int = 0
    train_overlap: int = 0
    marks: list[str] = field(default_factory=list)  # the words of `lockstep.formats.marks`
    fitted: Mapping[str, Any] = field(default_factory=dict)  # as the task's `fit_to_validation` gave it

    def to_config(self) -> dict[str, Any]:
        """For a model folder's config.json."""
        return {name: value for name, value in vars(self).items() if name != "fitted"} | dict(self.fitted)


@dataclass(frozen=True)
class Scored:
    outputs: Outputs
    scores: dict[str, float]
    faults: list[Fault]
    skipped: int
    train_overlap: int  # of the scored samples, those that the model has trained on
    seconds: float

    @property
    def samples(self) -> int:
        return len(self.outputs["indices"])


class Data(Protocol):
    def __len__(self) -> int: ...

    def lost_by_class(self, unreadable: Collection[str]) -> Mapping[str, tuple[int, int]]:
        """For each class that has one of these files: how many it has, and how many images in all."""
        return {}


class TrainData(Data, Protocol):
    def load(self, epoch: int, positions: np.ndarray) -> Batch:
        """Runs in a loader worker. The result may depend on nothing but the arguments and the seed."""

    def shared_bytes(self, count: int) -> int:
        """The shared memory that one worker takes for batches of `count`."""
        return 0


class EvalData(Data, Protocol):
    def load(self, indices: np.ndarray) -> Batch:
        """Runs in a loader worker, and leaves out what it cannot read."""

    def shared_bytes(self, count: int) -> int:
        return 0


class Scorer(Protocol):
    """A network, and data to run it on."""

    network: nn.Module
    image_size: int
    metrics: Sequence[Metric]
    marks: Sequence[str] = ()  # for every score on this data

    @property
    def val_data(self) -> EvalData: ...

    def score(self, network: Forward, batch: Batch) -> dict[str, torch.Tensor]:
        """Tensors with one row a sample."""

    def complete(self, outputs: Outputs) -> Outputs:
        """Adds what no single batch knows, such as each row's `GROUP`."""
        return outputs

    def baseline(self, outputs: Outputs) -> Outputs | None:
        """The outputs of a model that gives these samples their commonest answer."""
        return None

    def train_overlap(self, indices: np.ndarray) -> int:
        """How many of these samples the network is known to have trained on."""
        return 0


class Score(Protocol):
    def __call__(
        self, scorer: Scorer, title: str = "initializing", key: str | None = None, *, for_training: bool = False
    ) -> Outputs:
        """Moves the scorer's network to the device, and runs it over the scorer's data with every process's help.

        Outputs with a `key`, which must cover all that they depend on, are cached. Those `for_training` decide no
        score, so they are computed in bf16 if training is.
        """


@dataclass(frozen=True)
class Needs:
    """What the engine derives the settings that were left open from."""

    batch_size: int  # a good one for one device
    adamw_lr: float  # a good peak at 128 samples an update
    sgd_lr: float  # likewise
    pass_multiple: int = 1  # each process's share of a pass must be a multiple of this
    least_pass: int = 1  # the fewest samples in one pass, over all processes
    light_loading: bool = False  # batches cost next to nothing, so workers would not help
    epochs: int = 10
    tuned_adamw_lr: float | None = None  # is taken in place of `adamw_lr`, as far as --min-lr allows


class Task(Scorer, Protocol):
    """Subclass this, to inherit the parts that have a default."""

    fingerprint: str  # of the data, so that a resume can refuse a changed set
    also_fingerprinted: str = ""  # a sentence for that refusal, if more than the data went into it
    needs: Needs
    summary: Mapping[str, str] = {}  # lines for the start of the log
    choices: Mapping[str, Any] = {}  # the settings that the task derived, by name
    frozen: Sequence[nn.Module] = ()  # used beside the network: moved to its device, and never trained or checkpointed
    starts_as_a_model: bool = False  # its first weights already answer the task, and are served if they stay best
    validates_weights: bool = True  # false if it scores others, or training images. The last weights are then served
    left_out: Sequence[Fault] = ()  # unreadable training files that `initialize` met, if no update will meet them

    @property
    def train_data(self) -> TrainData: ...

    def shared_fingerprint(self) -> str:
        """Of the data that all folds of a cross-validation have in common, or all trials of a sweep."""
        return self.fingerprint

    def head_parameters(self) -> Collection[str]:
        """Their names, for --freeze backbone and --head-lr-scale."""
        return ()

    def review_data(self, before: Mapping[str, str]) -> Mapping[str, str]:
        """What checkpoints keep, to see edits that the fingerprint misses. Warns of any since `before` was returned."""
        return {}

    def inheritance(self, kept: Sequence[Any] | None) -> Sequence[Any]:
        """What checkpoints keep, as JSON, of the weights that the run began with, whose files may be gone by a resume.

        `kept` is None in a fresh run, and else what was returned then.
        """
        return ()

    def prepare(self, score: Score) -> None:
        """In every launch, once the frozen modules are on the device."""
        return None

    def initialize(self, score: Score) -> None:
        """Sets the weights that a fresh run starts from. The first process's result is given to all."""
        return None

    def inputs(self, batch: Batch) -> Inputs:
        """All of a pass's work on the host, such as drawing masks."""

    def loss(self, network: Forward, inputs: Inputs, gather: Gather) -> dict[str, torch.Tensor]:
        """Means over the batch: "loss", which is minimized, and whatever else is to be logged.

        Only tensor operations that never wait for the device, since they may be recorded once and replayed.
        """

    def blank_loss(self, network: Forward, count: int, device: torch.device) -> torch.Tensor:
        """The loss of `count` blank samples of full size. It shows what a pass keeps, and which parameters it uses."""

    def prepare_validation(self, network: nn.Module, score: Score) -> None:
        """Before each validation of `network`."""
        return None

    def fit_to_validation(self, outputs: Outputs) -> dict[str, Any]:
        """JSON that is fitted to a validation, such as thresholds, and saved with the weights that it scored."""
        return {}

    def held_out(self, outputs: Outputs) -> tuple[Outputs, list[str]]:
        """For a task that takes folds: a validation's outputs with "indices" that count all folds, and their paths."""
        return outputs, []

    def conclude(self, network: nn.Module, best: Validation, outputs: Outputs, score: Score) -> None:
        """Once training has ended, with the served weights and their validation. They are then saved again."""
        return None

    def read_saved(self, folder: Path) -> dict[str, torch.Tensor]:
        """The state that `save` was given."""
        return load_file(folder / WEIGHTS)

    def save(self, folder: Path, state: Mapping[str, torch.Tensor], validation: Validation) -> None:
        """Writes a model folder for these weights of the network.

        This runs on a background thread, and gets contiguous CPU tensors so that it need not compute. A torch
        operation there would start a second OpenMP team, after which the first stops spinning and trains at half speed.
        """

    def verdict(self, outputs: Outputs) -> list[str]:
        """Plain lines on what only the task can see in a validation. Each names what to try."""
        return []

    def pictures(self, outputs: Outputs, epoch: int) -> dict[str, np.ndarray]:
        """(H, W, 3) grids of samples, by name, for the trackers."""
        return {}

    def findings(self, outputs: Outputs) -> dict[str, Any]:
        """What the task's report template shows of a validation, as JSON."""
        return {}


class Runner(Protocol):
    """What the engine does for a saved model in `evaluate` and `predict`. Every process makes the same calls."""

    device: torch.device
    writes: bool  # true on one process, which alone prints and writes results

    def prepare(self, action: Callable[[], T]) -> T:
        """For work that may download or fill a cache, which one process of each node then does first."""

    def run(self, scorer: Scorer, title: str) -> Scored: ...

    def stream(self, scorer: Scorer, title: str) -> Iterator[tuple[Outputs | None, list[Fault]]]:
        """Each batch's outputs and unreadable files, in order."""

"""Sets a run's validation images against all that its model has trained on, in this run or before it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lockstep.config.settings import TrainSettings
from lockstep.data import identity
from lockstep.data.faults import doubt_two_labels, require_readable_classes
from lockstep.data.groups import relate_holdout, relate_split
from lockstep.data.history import History, RunHistory, given_options
from lockstep.data.overlap import Sketch, overlap_with
from lockstep.data.samples import Samples
from lockstep.data.sources.scored import seen_ids
from lockstep.data.sources.training import TrainingData
from lockstep.files import read_json
from lockstep.marks import UNKNOWN_OVERLAP
from lockstep.nets.classifiers import Architecture
from lockstep.nets.folder import CONFIG, WEIGHTS, find_model_folder
from lockstep.tasks.weights_file import describing_folder


@dataclass(frozen=True)
class InitialModel:
    """What is known of the weights that a fresh run starts from."""

    history: History = dataclasses.field(default_factory=History)
    classes: tuple[str, ...] = ()
    folder: Path | None = None

    @classmethod
    def of(cls, asked: TrainSettings, architecture: Architecture, *, resuming: bool) -> "InitialModel":
        folder = None if resuming else _initial_folder(asked, architecture)
        if folder is None:
            return cls()
        config = read_json(folder / CONFIG)
        return cls(History.from_config(config, folder / CONFIG), tuple(config.get("label_names") or ()), folder)

    def with_holdout_seed(self, asked: TrainSettings) -> TrainSettings:
        """So that fine-tuning on the same images validates on the same ones."""
        repeats_first_release = asked.holdout == "shuffle" and asked.reading == "legacy"
        if asked.holdout_seed is not None or self.history.holdout is None or repeats_first_release:
            return asked
        return dataclasses.replace(asked, holdout_seed=self.history.holdout.seed)

    def trained_on(self, samples: Samples) -> np.ndarray:
        """As far as that is known, and cheap to find."""
        if self.history.holdout and (parts := self.history.holdout.cut_again(samples)):
            return np.isin(samples.rows, parts[0].rows)
        if self.history.trained and identity.is_cheap_to_read(samples):
            return overlap_with(self.history.trained, samples).certain
        return np.zeros(len(samples), bool)

    def trained(self, data: TrainingData) -> tuple[Sketch, ...]:
        """The first release recorded only a holdout, which tells the trained images of the very same set alone."""
        holdout = self.history.holdout
        if not self.history.trained and holdout and (parts := holdout.cut_again(data.train_split.samples)):
            return (Sketch.of(parts[0]),)
        return self.history.trained

    def may_have_trained_on(self, data: TrainingData) -> bool:
        """Whether it may have seen the holdout's images, with no record to tell."""
        shares_classes = not set(self.classes).isdisjoint(data.train.classes)
        return self.history.is_unrecorded and data.holdout is not None and shares_classes and not self.trained(data)

    def seen_ids(self, val: Samples, asked: TrainSettings) -> np.ndarray | None:
        """For each image, or None if that cannot be told. A model of other classes is taken to be of other subjects."""
        is_repeat = self.history.val is not None and self.history.val.is_exactly(val)
        if is_repeat or set(self.classes).isdisjoint(val.classes):
            return np.zeros(len(val), bool)
        return seen_ids(val, asked, history=self.history, folder=self.folder)

    @property
    def remedy(self) -> str:
        holdout = self.history.holdout
        if holdout is None:
            return "For a fair one, validate on other images."
        return f"On its own data, that model's holdout is {holdout.flags}."


def _initial_folder(asked: TrainSettings, architecture: Architecture) -> Path | None:
    if asked.initial_checkpoint:
        path = Path(asked.initial_checkpoint)
        return describing_folder(find_model_folder(str(path)) / WEIGHTS if path.is_dir() else path)
    if asked.pretrained and isinstance(architecture.source, Path):
        return architecture.source
    return None


def reviewed_splits(
    data: TrainingData, asked: TrainSettings, *, train: Samples, val: Samples, initial: InitialModel
) -> RunHistory:
    """`train` and `val` are those of `data`, with the model's classes."""
    whole_val = None if data.holdout else data.val_split.samples
    doubt_two_labels(data.train_split.samples, whole_val, is_legacy=asked.reading == "legacy")
    require_readable_classes(train, asked.max_unreadable)
    if data.groups:
        relations = relate_holdout(data.groups, data.train_split.samples, train=train, val=val)
    else:
        relations = relate_split(train, val, asked)
    if asked.group_column and train.groups and not val.groups:
        relations = relations._replace(marks=(*relations.marks, UNKNOWN_OVERLAP))
    history = RunHistory(
        train,
        val,
        train_split=data.train_split,
        val_split=data.val_split,
        holdout=data.holdout,
        options=given_options(asked),
        relations=relations,
    )
    seen = initial.seen_ids(val, asked)
    related = [Sketch.of(val.take(seen))] if seen is not None and seen.any() else []
    history.inherit((*initial.trained(data), *related), initial.remedy)
    if seen is None or initial.may_have_trained_on(data):
        history.inherit_mark(UNKNOWN_OVERLAP)
    return history

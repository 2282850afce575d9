"""Sets a run's validation images against all that its model has trained on, in this run or before it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from lockstep.config.settings import TrainSettings
from lockstep.console import log
from lockstep.data.faults import doubt_two_labels, require_readable_classes
from lockstep.data.history import History, RunHistory, given_options
from lockstep.data.overlap import Sketch
from lockstep.data.samples import Samples
from lockstep.data.sources.training import TrainingData
from lockstep.files import read_json
from lockstep.nets.classifiers import Architecture
from lockstep.nets.folder import CONFIG, WEIGHTS, find_model_folder
from lockstep.tasks.weights_file import describing_folder


@dataclass(frozen=True)
class InitialModel:
    """What is known of the weights that a fresh run starts from."""

    history: History = dataclasses.field(default_factory=History)
    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, asked: TrainSettings, architecture: Architecture, *, resuming: bool) -> "InitialModel":
        folder = None if resuming else _initial_folder(asked, architecture)
        if folder is None:
            return cls()
        config = read_json(folder / CONFIG)
        return cls(History.from_config(config, folder / CONFIG), tuple(config.get("label_names") or ()))

    def with_holdout_seed(self, asked: TrainSettings) -> TrainSettings:
        """So that fine-tuning on the same images validates on the same ones."""
        repeats_first_release = asked.holdout == "shuffle" and asked.reading == "legacy"
        if asked.holdout_seed is not None or self.history.holdout is None or repeats_first_release:
            return asked
        return dataclasses.replace(asked, holdout_seed=self.history.holdout.seed)

    def trained(self, data: TrainingData) -> tuple[Sketch, ...]:
        """The first release recorded only a holdout, which tells the trained images of the very same set alone."""
        holdout = self.history.holdout
        if self.history.trained or holdout is None:
            return self.history.trained
        if parts := holdout.cut_again(data.train_split.samples):
            return (Sketch.of(parts[0]),)
        if data.holdout and not set(self.classes).isdisjoint(data.train.classes):
            log.warning(
                "The initial model had another holdout, and its folder does not record the images that it trained on. "
                "If some of them are now validation images, the score is too high."
            )
        return ()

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
    history = RunHistory(
        train,
        val,
        train_split=data.train_split,
        val_split=data.val_split,
        holdout=data.holdout,
        options=given_options(asked),
    )
    history.inherit(initial.trained(data), initial.remedy)
    return history

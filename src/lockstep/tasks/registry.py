"""Creates a task, or opens a saved model, through the module that the table of task kinds names."""

import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from lockstep.config.commands import EmbedSettings, EvaluateSettings, ExportSettings, InferenceSettings, PredictSettings
from lockstep.config.objects import Objects
from lockstep.config.settings import DEFAULT_TASK, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.data.samples import settle_reading
from lockstep.engine.protocol import Metric, Outputs, Runner, Scorer, Task
from lockstep.formats.ownership import MODEL_CONFIG, WEIGHTS, is_folds_folder
from lockstep.formats.runs_folder import FoldsFolder
from lockstep.nets.folder import describing_folder, find_model_folder, read_config
from lockstep.nets.published import fetch_model
from lockstep.nets.user_code import import_user_code
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some


class Evaluation(Scorer, Protocol):
    """A saved model and one labelled split."""

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        """For --predictions."""

    def column(self, name: str) -> np.ndarray:
        """Each sample's cell in a column of the source, for --by."""
        raise UsageError("--by takes a column of a table of images, and this task's data has none. Remove it.")

    def details(self, outputs: Outputs) -> dict[str, Any]:
        """What --json holds beside the scores."""
        return {}

    def print_details(self, details: Mapping[str, Any]) -> None:
        return None


class SavedModel(Protocol):
    """What each command does with a model folder."""

    def evaluations(self, settings: EvaluateSettings) -> Mapping[str, Evaluation]:
        """By the name of the split."""

    def predict(self, settings: PredictSettings, runner: Runner) -> None: ...

    def embed(self, settings: EmbedSettings, runner: Runner) -> None:
        raise UsageError("The models of this task give no features of whole images. Give another --checkpoint.")

    def export(self, settings: ExportSettings) -> str:
        """Writes ONNX to `settings.output`, and returns how it compares."""

    def for_python(self, device: torch.device) -> Any:
        """What `lockstep.load` returns."""

    def joined(self, others: Sequence["SavedModel"], folders: Sequence[Path]) -> "SavedModel":
        """The ensemble of this and `others`, which are of the same task. `folders` has the folder of each."""
        raise UsageError(f"The models of this task cannot be averaged. Give one --checkpoint, such as {folders[0]}.")


def create_task(settings: TrainSettings, *, on_gpu: bool, resuming: bool, objects: Objects) -> Task:
    objects.require_all_in(vars(settings))
    import_user_code(settings.model_code)
    module = import_module(task_kind(settings.task_name).module)
    with settle_reading(resuming):
        return module.create_task(settings, on_gpu=on_gpu, resuming=resuming, objects=objects)


def load_objective(task: str) -> Any:
    """The Objective class of an image task."""
    if (name := task_kind(task).objective) is None:
        raise UsageError(f"--task {task} has no labels that this command can read. Give one of the image tasks.")
    return pkgutil.resolve_name(name)


def load_saved_objective(folder: Path) -> Any:
    """A model folder's Objective, for outputs that its run has kept."""
    config = read_config(folder)
    objective = load_objective(config["task"])(config["label_names"], config["label_names"], config.get("label_ids"))
    objective.restore(config, folder / MODEL_CONFIG)
    objective.forget_fit()
    objective.writes_every_output = True
    return objective


def load_saved_metrics(folder: Path) -> Sequence[Metric]:
    kind = task_kind(read_config(folder)["task"])
    return (
        load_saved_objective(folder).metrics if kind.objective else getattr(import_module(kind.module), "METRICS", ())
    )


def model_folders(location: str) -> list[Path]:
    path = fetch_model(location)
    if path.name == WEIGHTS and path.is_file() and describing_folder(path) == path.parent:
        return [path.parent]
    if path.is_file():
        raise UsageError(f"{location} is a file. Give its folder, or name its architecture with --model.")
    if not is_folds_folder(path):
        return [find_model_folder(str(path))]
    folds = FoldsFolder(path)
    if unfinished := folds.unfinished():
        raise UsageError(
            f"These folds of {path} have not finished: {some(unfinished)}. Continue them with --resume auto, or list "
            "the runs to average after --checkpoint."
        )
    return [find_model_folder(str(run)) for run in folds.runs().values()]


def _open_one(settings: InferenceSettings, folder: Path | None, own_module: Any) -> SavedModel:
    task = read_config(folder)["task"] if folder else DEFAULT_TASK
    if (opener := task_kind(task).opener) is None:
        raise UsageError(
            f"{folder} holds a {task} model, which can be trained but not opened. Read its weights yourself."
        )
    return import_module(opener).open_model(settings, folder, own_module)


def open_model(settings: InferenceSettings, model_code: str | None, own_module: Any = None) -> SavedModel:
    """`own_module` is a caller's module, a copy of which takes the weights."""
    import_user_code(model_code)
    if settings.model is not None:
        if settings.pretrained == (settings.checkpoint is not None) or settings.more_checkpoints:
            raise UsageError(
                f"--model {settings.model} needs weights: give either --pretrained or a file as --checkpoint."
            )
        return _open_one(settings, None, own_module)
    if settings.checkpoint is None:
        raise UsageError("Give a run or model folder as --checkpoint, or --model NAME --pretrained.")
    locations = (settings.checkpoint, *settings.more_checkpoints)
    folders = [folder for location in locations for folder in model_folders(location)]
    by_task = {read_config(folder)["task"]: folder for folder in folders}
    if len(by_task) > 1:
        kinds = [f"{folder} is for {task}" for task, folder in by_task.items()]
        raise UsageError(f"Models of different tasks cannot be averaged: {', and '.join(kinds)}. Give those of one.")
    first, *others = (_open_one(settings, folder, own_module) for folder in folders)
    if not others:
        return first
    ensemble = first.joined(others, folders)
    log.info(f"Averaging {len(folders)} models: {some(folders, 10)}")
    return ensemble

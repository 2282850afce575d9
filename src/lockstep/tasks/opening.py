"""Creates a task, or opens a saved model, through the module that the table of task kinds names."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import torch

from lockstep.config.commands import EvaluateSettings, InferenceSettings, PredictSettings
from lockstep.config.objects import Objects
from lockstep.config.settings import DEFAULT_TASK, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.engine.protocol import Outputs, Runner, Scorer, Task
from lockstep.errors import UsageError
from lockstep.nets.folder import WEIGHTS, find_model_folder, read_config
from lockstep.nets.user_code import import_user_code
from lockstep.tasks.weights_file import describing_folder


class Evaluation(Scorer, Protocol):
    """A saved model and one labelled split."""

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        """For --predictions."""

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

    def export(self, output: Path) -> float:
        """Writes ONNX, and returns the largest difference from PyTorch's outputs."""

    def for_python(self, device: torch.device) -> Any:
        """What `lockstep.load` returns."""


def create_task(settings: TrainSettings, *, on_gpu: bool, resuming: bool, objects: Objects) -> Task:
    objects.require_all_in(vars(settings))
    import_user_code(settings.model_code)
    module = import_module(task_kind(settings.task).module)
    return module.create_task(settings, on_gpu=on_gpu, resuming=resuming, objects=objects)


def _model_folder(settings: InferenceSettings) -> Path | None:
    """None if the model is given by name."""
    if settings.model is not None:
        if settings.pretrained == (settings.checkpoint is not None):
            raise UsageError(
                f"--model {settings.model} needs weights: give either --pretrained or a file as --checkpoint."
            )
        return None
    if settings.checkpoint is None:
        raise UsageError("Give a run or model folder as --checkpoint, or --model NAME --pretrained.")
    path = Path(settings.checkpoint)
    if path.name == WEIGHTS and path.is_file() and describing_folder(path) == path.parent:
        return path.parent
    if path.is_file():
        raise UsageError(f"{settings.checkpoint} is a file. Give its folder, or name its architecture with --model.")
    return find_model_folder(settings.checkpoint)


def open_model(settings: InferenceSettings, model_code: str | None, own_module: Any = None) -> SavedModel:
    """`own_module` is a caller's module, a copy of which takes the weights."""
    import_user_code(model_code)
    folder = _model_folder(settings)
    task = read_config(folder)["task"] if folder else DEFAULT_TASK
    module = import_module(task_kind(task).module)
    if not hasattr(module, "open_model"):
        raise UsageError(
            f"{folder} holds a {task} model, which can be trained but not opened. Read its weights yourself."
        )
    return module.open_model(settings, folder, own_module)

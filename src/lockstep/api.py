"""The Python API: `lockstep.fit` and `lockstep.load`."""

import inspect
import os
import signal
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import nn

from lockstep.config.commands import EvaluateSettings, InferenceSettings
from lockstep.config.fields import meanings, settings_of
from lockstep.config.keywords import FitKeywords
from lockstep.config.objects import Callback, Objects, describe_value, short_repr
from lockstep.config.parsing import check_text, parse_mapping
from lockstep.config.settings import TrainSettings
from lockstep.engine.hardware.runtime import find_device_type
from lockstep.engine.hardware.stopping import OUT_OF_TIME
from lockstep.formats.ownership import METRICS, is_folds_folder
from lockstep.formats.runs_folder import FoldsFolder
from lockstep.nets.folder import read_config
from lockstep.reporting.runs import read_metrics
from lockstep.support.errors import UsageError, brief
from lockstep.support.global_state import host_generators_kept
from lockstep.tasks.grounding.evaluation import Grounder
from lockstep.tasks.images.use.predictors import Classifier, Prediction, Regressor, Tagger, Tags
from lockstep.tasks.registry import open_model
from lockstep.train import train

__all__ = ["Classifier", "Grounder", "Prediction", "Regressor", "Run", "Tagger", "Tags", "fit", "load"]

# Of a batch's outputs and targets.
_OfOutputs = Callable[[torch.Tensor, torch.Tensor], Any]


@dataclass(frozen=True)
class Run:
    """A run folder, or a folds folder. It can be given wherever a path can, as in `lockstep.load(run)`."""

    path: Path
    finished: bool
    """False if `max_time` or a callback stopped it with epochs left, which `resume="auto"` would train."""

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl. Of folds, those of each in turn, with its "fold"."""
        if not is_folds_folder(self.path):
            return read_metrics(self.path)
        runs = {fold: run for fold, run in FoldsFolder(self.path).runs().items() if (run / METRICS).is_file()}
        return [record | {"fold": fold} for fold, run in runs.items() for record in read_metrics(run)]

    @property
    def best(self) -> dict[str, float]:
        """The validation scores of best/, such as `best["top1"]`. Empty before the first validation.

        Of folds, the pooled out-of-fold scores, once all have finished.
        """
        if is_folds_folder(self.path):
            return FoldsFolder(self.path).scores.get("pooled", {})
        return read_config(self.path / "best")["scores"] if (self.path / "best").is_dir() else {}


def _is_setting(value: object) -> bool:
    """Whether it is a name or a path, and not an object. Any setting may come as a list of one."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    return value is None or isinstance(value, str | os.PathLike)


def fit(
    *,
    model: str | os.PathLike[str] | nn.Module | None = None,
    data: Any = None,
    val_data: Any = None,
    transform: Callable[..., Any] | None = None,
    loss: str | _OfOutputs | None = None,
    metrics: Mapping[str, _OfOutputs] | None = None,
    callbacks: Sequence[Callback] | None = None,
    **settings: Unpack[FitKeywords],
) -> Run:
    """Trains in this process, or with the others of an `accelerate launch`.

        run = lockstep.fit(model="resnet18", data="photos", epochs=5)
        run = lockstep.fit(model=my_module, data=train_set, val_data=val_set, loss=my_loss, img_size=32)

    Raises UsageError for bad settings or data, and RunError for a failure. An interrupt saves a checkpoint and then
    goes on as KeyboardInterrupt. To continue, call it again with the same objects, `output` and `resume="auto"`.

    Args:
        model: A name or path as for --model, or an nn.Module from images to logits. A copy of it is trained.
        data: A source as for --data, a map-style Dataset of (image, label), a datasets.Dataset, or a DataFrame.
        val_data: Likewise. Default: the validation split of `data`, or else a tenth of it.
        transform: A torchvision or albumentations pipeline, in place of Lockstep's augmentation.
        loss: A name as for --loss, or a function of (outputs, targets) that gives the batch's mean.
        metrics: Functions of (outputs, targets) by name. Each gets the whole validation set, and gives a number.
        callbacks: Functions that get each record of metrics.jsonl. One that returns True stops the run.
    """
    either = {"model": model, "data": data, "val_data": val_data, "loss": loss}
    objects = Objects(
        **{keyword: value for keyword, value in either.items() if not _is_setting(value)},
        transform=transform,
        metrics={} if metrics is None else metrics,
        callbacks=() if callbacks is None else callbacks,
    )
    given = parse_mapping(TrainSettings, {**either, **settings, **objects.names}, "fit()")
    with host_generators_kept(), torch.inference_mode(False), torch.enable_grad():
        outcome = train(given, time.monotonic(), objects)
    if outcome.exit_code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.exit_code not in (0, OUT_OF_TIME):
        raise SystemExit(outcome.exit_code)
    return Run(outcome.folder, finished=outcome.exit_code == 0 and outcome.is_complete)


def _spell_out_settings(function: Any) -> None:
    """For `help()` and notebooks, which look at the running function and know nothing of `Unpack`."""
    signature = inspect.signature(function)
    *parameters, _ = signature.parameters.values()
    lines = [inspect.cleandoc(function.__doc__ or "")]
    for group in TrainSettings.__bases__:
        for name, meaning in meanings(group).items():
            if name not in signature.parameters:
                default = settings_of(group)[name].default
                parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
                lines += textwrap.wrap(f"{name}: {meaning}", 116, initial_indent=" " * 4, subsequent_indent=" " * 8)
    function.__signature__ = signature.replace(parameters=parameters)
    function.__doc__ = "\n".join(lines)


_spell_out_settings(fit)


def _device(name: str | None) -> torch.device:
    if not name:
        return torch.device(find_device_type())
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ValueError, ImportError) as error:
        raise UsageError(
            f"device={short_repr(name)} cannot be used: {brief(error)}. Give 'cpu', 'cuda' or none."
        ) from error


def _path(value: object, name: str) -> str:
    """As the flag `name` of `lockstep evaluate` takes it."""
    setting = settings_of(EvaluateSettings)[name]
    try:
        if not isinstance(value, str | os.PathLike):
            raise UsageError(f"{setting.spelling} takes a path, and got {describe_value(value)}.")
        return check_text(os.fsdecode(value), setting)
    except UsageError as error:
        raise UsageError(f"load(): {error}") from None


def load(
    run: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    device: str | None = None,
    model_code: str | os.PathLike[str] | None = None,
    model: nn.Module | None = None,
) -> Classifier | Tagger | Regressor | Grounder:
    """Opens a run folder's best/, or a model folder, on `device`: by default a GPU if there is one.

    A folds folder, or a list of runs, gives their average.

    `model_code` is the Python file of a model that was trained with --model-code. `model` is the module that was given
    to `fit`, or one that is built the same way. A copy of it takes the weights.
    """
    first, *more = (_path(each, "checkpoint") for each in (run if isinstance(run, list | tuple) and run else [run]))
    settings = InferenceSettings(checkpoint=first, more_checkpoints=tuple(more))
    code = None if model_code is None else _path(model_code, "model_code")
    with host_generators_kept():  # building a network draws its first weights
        saved = open_model(settings, code, own_module=model)
    return saved.for_python(_device(device))

"""The Python API, for notebooks: `lockstep.fit` and `lockstep.load`."""

import os
import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from lockstep.config.commands import InferenceSettings
from lockstep.config.parsing import parse_mapping
from lockstep.config.settings import TrainSettings
from lockstep.data.decode import open_picture, read_photo, upright_rgb
from lockstep.data.sources.folders import unlabelled_folder
from lockstep.engine.hardware.gpu import has_usable_card
from lockstep.engine.hardware.precision import to_channels_last
from lockstep.engine.hardware.stopping import OUT_OF_TIME
from lockstep.errors import UsageError
from lockstep.kernels import tf32
from lockstep.nets.folder import read_config
from lockstep.reporting.runs import read_metrics
from lockstep.tasks.grounding.inference import locate
from lockstep.tasks.grounding.task import GroundingModel, as_bbox
from lockstep.tasks.images.inference import top_classes
from lockstep.tasks.images.task import ClassifierModel
from lockstep.tasks.saved import open_model
from lockstep.train import train

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray
_BATCH_SIZE = 16


@dataclass(frozen=True)
class Run:
    """A run folder. It can be given wherever a path can, as in `lockstep.load(run)`."""

    path: Path
    finished: bool
    """False if `max_time` stopped it."""

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl."""
        return read_metrics(self.path)

    @property
    def best(self) -> dict[str, float]:
        """The validation scores of best/, such as `best["top1"]`. Empty before the first validation."""
        return read_config(self.path / "best")["scores"] if (self.path / "best").is_dir() else {}


@dataclass(frozen=True)
class Prediction:
    label: str
    probability: float
    top_k: tuple[tuple[str, float], ...]
    """(label, probability) pairs, most probable first."""


def fit(**settings: Any) -> Run:
    """Trains in this process. The keywords are train.py's flags: `fit(model="resnet18", data="photos", epochs=5)`.

    Raises UsageError for bad settings or data, and RunError for a failure. An interrupt saves a checkpoint
    and then goes on as KeyboardInterrupt; `resume="auto"` continues.
    """
    code, path = train(parse_mapping(TrainSettings, settings, "fit()"), time.monotonic())
    if code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if code not in (0, OUT_OF_TIME):
        raise SystemExit(code)
    return Run(path, finished=code == 0)


def _pixels(image: ImageLike) -> np.ndarray:
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or not image.size or image.shape[2:] not in ((), (3,), (4,)) or image.ndim < 2:
            raise UsageError(
                f"An array must be uint8, as (H, W), (H, W, 3) or (H, W, 4). Got {image.dtype} {image.shape}."
            )
        image = Image.fromarray(image)
    return np.asarray(upright_rgb(image)) if isinstance(image, Image.Image) else read_photo(os.fspath(image))


def _each(images: ImageLike | Iterable[ImageLike]) -> Iterable[ImageLike]:
    if isinstance(images, str | os.PathLike) and os.path.isdir(images):
        samples = unlabelled_folder(os.fspath(images))
        return (samples.name(index) for index in range(len(samples)))
    if isinstance(images, str | os.PathLike | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4):
        return [images]
    return images


class Classifier:
    """From `lockstep.load`."""

    def __init__(self, model: ClassifierModel, device: torch.device) -> None:
        self._model, self._device = model, device
        to_channels_last(model.network.to(device).eval())

    @property
    def classes(self) -> list[str]:
        return list(self._model.names)

    def predict(self, images: ImageLike | Iterable[ImageLike], top_k: int = 3) -> list[Prediction]:
        """One prediction an image, in order. Takes paths, Pillow images and uint8 RGB arrays, or one folder.

        An unreadable file raises UsageError, since a gap would put the results out of step with the images.
        """
        if top_k < 1:
            raise UsageError(f"top_k must be 1 or more, and is {top_k}.")
        model, predictions, crops = self._model, [], list[np.ndarray]()

        def run() -> None:
            with torch.no_grad(), tf32(False):
                top = top_classes(
                    model.logits(model.network, torch.from_numpy(np.stack(crops)).to(self._device)), top_k
                )
            for classes, shares in zip(top["classes"].tolist(), top["probabilities"].tolist(), strict=True):
                pairs = tuple((model.names[index], share) for index, share in zip(classes, shares, strict=True))
                predictions.append(Prediction(*pairs[0], pairs))
            crops.clear()

        for image in _each(images):
            crops.append(model.preprocessing.crop(open_picture(_pixels(image))))
            if len(crops) == _BATCH_SIZE:
                run()
        if crops:
            run()
        return predictions


class Grounder:
    """From `lockstep.load`."""

    def __init__(self, model: GroundingModel, device: torch.device) -> None:
        self._model, self._device = model, device

    def predict(self, images: ImageLike | Iterable[ImageLike], text: str) -> list[list[float]]:
        """For each image, the [x, y, width, height] that `text` refers to, in its own pixels."""
        return [as_bbox(locate(self._model, _pixels(image), text, self._device)) for image in _each(images)]


def load(
    run: str | os.PathLike[str], *, device: str | None = None, model_code: str | os.PathLike[str] | None = None
) -> Classifier | Grounder:
    """Opens a run folder's best/, or a model folder, on `device`: by default a GPU if there is one.

    `model_code` is the Python file of a model that was trained with --model-code.
    """
    model = open_model(InferenceSettings(checkpoint=os.fspath(run)), os.fspath(model_code) if model_code else None)
    where = torch.device(device or ("cuda" if has_usable_card() else "cpu"))
    return Classifier(model, where) if isinstance(model, ClassifierModel) else Grounder(model, where)

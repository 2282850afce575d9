"""The frozen features of a whole data set, from which `check --labels` and `pick` work."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lockstep.config.commands import JUDGING_MODEL, JUDGING_SIDE, EmbedSettings
from lockstep.data.bands import as_rgb
from lockstep.data.batches import SMALL_SIDE, EvalImages
from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.image_cache import Survey
from lockstep.data.intensity import ANY_FILE, Bands
from lockstep.data.range_finding import DeepImages
from lockstep.data.samples import Samples
from lockstep.engine.protocol import Runner
from lockstep.formats.ownership import is_trained_folder
from lockstep.nets.classifiers import find_architecture
from lockstep.support.console import log
from lockstep.support.errors import UsageError
from lockstep.tasks.images.features import Features
from lockstep.tasks.images.loading import require_known_input
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.use.inference import SavedImageModel
from lockstep.tasks.registry import open_model


def _are_small(samples: Samples) -> bool:
    try:
        return Survey.of(samples, ANY_FILE).short_side <= SMALL_SIDE
    except Unreadable:  # the pass over all of them says so
        return False


def open_frozen_model(name: str | None, img_size: int | None, samples: Samples, bands: Bands | None) -> ImageModel:
    """`name` is that of a pretrained model, or a run."""
    if name and is_trained_folder(Path(name)):
        settings = EmbedSettings(checkpoint=name, img_size=img_size)
    else:
        name = name or JUDGING_MODEL
        require_known_input(find_architecture(name), "--model")
        side = img_size or (JUDGING_SIDE if "dinov2" in name else None)
        settings = EmbedSettings(
            model=name, pretrained=True, img_size=side, crop_pct=1.0 if _are_small(samples) else None
        )
    saved = open_model(settings, model_code=None)
    if not isinstance(saved, SavedImageModel):
        raise UsageError(f"{name} gives no features of whole images. Give another model.")
    model = saved.model
    log.info(f"The features are those of {name}, at {model.preprocessing.size}.")
    if model.preprocessing.intensity:
        return model
    intensity = dataclasses.replace(bands, is_folded=True) if bands else DeepImages.of(samples).best_range()
    return dataclasses.replace(model, preprocessing=dataclasses.replace(model.preprocessing, intensity=intensity))


@dataclass(frozen=True)
class Pool:
    """The readable images of all splits, end to end."""

    splits: dict[str, Samples]
    features: np.ndarray
    model: ImageModel

    @classmethod
    def of(cls, splits: Mapping[str, Samples], model: ImageModel, runner: Runner) -> Self:
        readable = {}
        features = []
        for split, samples in splits.items():
            scorer = Features(model, EvalImages(samples, model.preprocessing))
            batches = runner.stream(scorer, f"Features of {split}") if len(samples) else ()
            if parts := [outputs for outputs, _ in batches if outputs]:
                readable[split] = samples.take(np.concatenate([part["indices"] for part in parts]))
                features += [part["features"] for part in parts]
        if not features:
            raise UsageError("None of the images can be read. `lockstep check` alone says why.")
        return cls(readable, np.concatenate(features), model)

    def locate(self, row: int) -> tuple[str, Samples, int]:
        for split, samples in self.splits.items():
            if row < len(samples):
                return split, samples, row
            row -= len(samples)
        raise IndexError(row)

    def described(self, row: int) -> dict[str, Any]:
        split, samples, index = self.locate(row)
        given = samples.kind.spelled(samples.labels[index], samples.classes)
        return {"path": samples.name(index), "split": split, "given": given}

    def pixels(self, row: int) -> np.ndarray:
        _, samples, index = self.locate(row)
        return as_rgb(read_picture(samples.read, index, intensity=self.model.preprocessing.intensity).pixels())

"""Finds the images that `export --int8` quantizes on and scores: by default, those of the model's own run."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lockstep.config.commands import ExportSettings
from lockstep.config.fields import settings_of
from lockstep.config.objects import names_object
from lockstep.config.recipe import open_recipe
from lockstep.config.settings import SourceSettings, TrainSettings
from lockstep.config.texts import without_empty_texts
from lockstep.config.values import parse_mapping
from lockstep.data.batches import EvalImages
from lockstep.data.overlap import Overlap
from lockstep.data.reading import settled_reading
from lockstep.data.sources.training import open_training_data
from lockstep.data.understanding import log_understanding
from lockstep.errors import UsageError
from lockstep.ownership import CONFIG, is_run_folder
from lockstep.tasks.images.model import ImageModel


@dataclass(frozen=True)
class Int8Data:
    train: EvalImages
    val: EvalImages
    overlap: Overlap


def _given(settings: ExportSettings) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in (*settings_of(SourceSettings), "val_data")}
    return {name: value for name, value in values.items() if value != settings_of(ExportSettings)[name].default}


def _with_other_data(model: ImageModel, settings: ExportSettings) -> TrainSettings:
    """The run's own holdout is cut again, in case these are its images in another place."""
    holdout = model.history.holdout
    cut: dict = {}
    if holdout and holdout.fold is None and not settings.val_data:
        cut = {"holdout": holdout.method, "holdout_seed": holdout.seed, "val_fraction": holdout.fraction}
    return TrainSettings(**{**model.history.options, **cut, **_given(settings)})


def _of_its_run(model: ImageModel, settings: ExportSettings) -> TrainSettings:
    if model.folder is None or not is_run_folder(model.folder.parent):
        raise UsageError("--int8 needs training and validation images, and only one run knows its own. Give --data.")
    file = model.folder.parent / CONFIG
    stored = without_empty_texts(parse_mapping(TrainSettings, open_recipe(file).values, str(file), is_stored=True))
    if settings.val_data:
        stored = {name: value for name, value in stored.items() if not name.startswith("val_") and "fold" not in name}
    asked = TrainSettings(**stored | _given(settings))
    if names_object(asked.data) or names_object(asked.val_data):
        raise UsageError("--int8 cannot read the objects that were given to fit(). Give their images as --data.")
    return asked


def int8_data(model: ImageModel, settings: ExportSettings) -> Int8Data:
    asked = _with_other_data(model, settings) if settings.data else _of_its_run(model, settings)
    kind = model.objective.label_kind.knowing(model.objective.classes)
    with settled_reading(not (settings.data or settings.val_data)):
        data = open_training_data(asked, asked, asked.seed, kind=kind, folding=asked)
        holdout = model.history.holdout if settings.data and data.holdout else None
        if holdout and (parts := holdout.cut_again(data.train_split.samples)):
            data = dataclasses.replace(data, train=parts[0], val=parts[1])
        val = model.objective.matched(data.val)
    log_understanding({"train": data.train, "val": val})
    train_images, val_images = (EvalImages(samples, model.preprocessing) for samples in (data.train, val))
    return Int8Data(train_images, val_images, model.history.overlap(val))

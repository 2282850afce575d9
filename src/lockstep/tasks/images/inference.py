"""What `evaluate`, `predict`, `export` and `lockstep.load` do with an image model."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep.config.commands import EvaluateSettings, PredictSettings
from lockstep.console import log
from lockstep.data.batches import EvalImages
from lockstep.data.faults import doubt_two_labels
from lockstep.data.overlap import Overlap
from lockstep.data.remarks import Tally
from lockstep.data.samples import Samples
from lockstep.data.sources.builtin import DIGITS
from lockstep.data.sources.opening import open_images
from lockstep.data.sources.scored import splits_to_score
from lockstep.data.subsets import capped
from lockstep.data.understanding import log_understanding
from lockstep.engine.protocol import Batch, Forward, Metric, Outputs, Runner, Scorer
from lockstep.errors import UsageError
from lockstep.nets.outputs import count_flops
from lockstep.outputs import check_ending
from lockstep.rows import Write, row_writer
from lockstep.tasks.images.depth import log_intensity, warn_of_other_units
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.onnx_export import export_onnx
from lockstep.tasks.opening import Evaluation, SavedModel

_WIDEST_LABEL_COLUMN = 24


class _OnImages(Scorer):
    metrics: Sequence[Metric] = ()

    def __init__(self, model: ImageModel, images: EvalImages) -> None:
        self.model = model
        self.network = model.network
        self.image_size = model.preprocessing.size
        self._images = images

    @property
    def val_data(self) -> EvalImages:
        return self._images


class ImageEvaluation(_OnImages, Evaluation):
    def __init__(self, model: ImageModel, images: EvalImages, overlap: Overlap) -> None:
        super().__init__(model, images)
        self.metrics = model.objective.metrics
        self._overlap = overlap

    def train_overlap(self, indices: np.ndarray) -> int:
        return self._overlap.count(indices)

    def score(self, network: Forward, batch: Batch) -> dict[str, torch.Tensor]:
        outputs = self.model.objective.per_sample(self.model.logits(network, batch["images"]), batch["labels"])
        return outputs | {"remarks": torch.from_numpy(batch["remarks"])}

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        for row, index in enumerate(outputs["indices"]):
            yield {"path": self.val_data.samples.name(index), **self.model.objective.scored_row(outputs, row)}

    def details(self, outputs: Outputs) -> dict[str, Any]:
        tally = Tally.of(outputs["remarks"], self.val_data.samples.name, outputs["indices"])
        tally.warn("scored images", self.model.preprocessing.intensity)
        flops = count_flops(self.network, self.model.preprocessing.channels, self.image_size)
        return {"flops": flops, **self.model.objective.details(outputs)}

    def print_details(self, details: Mapping[str, Any]) -> None:
        self.model.objective.print_details(details)


class _Predictions(_OnImages):
    """For images that need no labels."""

    def __init__(self, model: ImageModel, samples: Samples, top_k: int) -> None:
        super().__init__(model, EvalImages(samples, model.preprocessing))
        self._top_k = top_k

    def score(self, network: Forward, batch: Batch) -> dict[str, torch.Tensor]:
        outputs = self.model.objective.predictions(self.model.logits(network, batch["images"]), self._top_k)
        return outputs | {"remarks": torch.from_numpy(batch["remarks"])}

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        for row, index in enumerate(outputs["indices"]):
            yield {"path": self.val_data.samples.name(index), **self.model.objective.predicted_row(outputs, row)}


class SavedImageModel(SavedModel):
    def __init__(self, model: ImageModel) -> None:
        self._model = model

    def _log_input(self) -> None:
        taken = self._model.preprocessing
        mean, std = (" ".join(f"{number:.4g}" for number in numbers) for numbers in (taken.mean, taken.std))
        log.info(
            f"input: {taken.size} x {taken.size} px, crop {taken.crop_pct:.4g}, {taken.interpolation}, "
            f"mean {mean}, std {std}"
        )

    def evaluations(self, settings: EvaluateSettings) -> dict[str, ImageEvaluation]:
        model = self._model
        log_intensity(model.preprocessing.intensity)
        location = settings.data or DIGITS
        if settings.data is None:
            log.info("Scoring on scikit-learn's handwritten digits. Give --data for your own images.")
        self._log_input()
        found, history = splits_to_score(location, settings, kind=model.objective.label_kind, history=model.history)
        evaluations = {}
        for name, samples in found.items():
            chosen = model.objective.matched(capped(samples, settings.max_samples, seed=0))
            log_understanding({name: chosen})
            warn_of_other_units(chosen, model.preprocessing.intensity)
            doubt_two_labels(chosen, is_legacy=chosen.reading.is_legacy or settings.reading == "legacy")
            whole = functools.partial(model.objective.matched, samples) if len(chosen) < len(samples) else None
            images = EvalImages(chosen, model.preprocessing, exif=settings.exif)
            evaluations[name] = ImageEvaluation(model, images, history.overlap(chosen, whole))
        return evaluations

    def _writer(self, sources: Sequence[Samples], output: str | None) -> contextlib.AbstractContextManager[Write]:
        path_width = max(len(samples.name(index)) for samples in sources for index in samples.spread(256))
        label_width = min(max(map(len, self._model.objective.names)), _WIDEST_LABEL_COLUMN)
        return row_writer(output, path_width, label_width)

    def predict(self, settings: PredictSettings, runner: Runner) -> None:
        if settings.text or settings.draw:
            raise UsageError("--text and --draw are for grounding models, and this is a classifier. Remove them.")
        check_ending(settings.output, "--output", (".csv", ".jsonl"))
        opened = runner.prepare(lambda: open_images(settings.sources, settings, settings.split))
        sources = [samples for samples in opened if len(samples)]
        if not sources:
            raise UsageError(f"There are no images in {' or '.join(settings.sources)}. Check the path.")
        self._log_input()
        for samples in sources:
            log_understanding({"to label": samples})
            warn_of_other_units(samples, self._model.preprocessing.intensity)
        log_intensity(self._model.preprocessing.intensity)
        tally = Tally()
        done = 0
        skipped = 0
        with self._writer(sources, settings.output) if runner.writes else contextlib.nullcontext() as write:
            for samples in sources:
                predictions = _Predictions(self._model, samples, settings.top_k)
                for outputs, faults in runner.stream(predictions, "predicting"):
                    for name, reason in faults:
                        log.warning(f"Cannot read {name}: {reason.rstrip('.')}.")
                    skipped += len(faults)
                    if outputs is None:
                        continue
                    done += len(outputs["indices"])
                    tally.add(outputs["remarks"], samples.name, outputs["indices"])
                    if write:
                        for row in predictions.rows(outputs):
                            write(row)
            if not done:  # inside the block, so that no empty file is left
                raise UsageError("None of the images can be read. Check the paths and the files.")
        tally.warn("labelled images", self._model.preprocessing.intensity)
        if settings.output:
            log.info(f"Labelled {done:,} images, and skipped {skipped:,}. Wrote {settings.output}.")
        elif skipped:
            log.info(f"Labelled {done:,} images, and skipped {skipped:,}.")

    def export(self, output: Path) -> float:
        return export_onnx(self._model, output)

    def for_python(self, device: torch.device) -> Any:
        return self._model.objective.for_python(self._model, device)

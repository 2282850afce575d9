"""What `evaluate`, `predict`, `export` and `lockstep.load` do with an image model."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from lockstep.config.commands import EmbedSettings, EvaluateSettings, ExportSettings, InferenceSettings, PredictSettings
from lockstep.config.outputs import check_ending
from lockstep.config.settings import DEFAULT_TASK
from lockstep.data.audit import log_understanding
from lockstep.data.batches import EvalImages
from lockstep.data.classes import leave_out_new_classes
from lockstep.data.groups import relate_split
from lockstep.data.history import History
from lockstep.data.holdout import subsample
from lockstep.data.intensity import Tally
from lockstep.data.overlap import Overlap, doubt_two_labels
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.samples import Samples, is_settled, settle_reading
from lockstep.data.sources.columns import find_column
from lockstep.data.sources.opening import DIGITS, open_images
from lockstep.data.sources.scored import ScoredSplit, find_seen_ids, splits_to_score
from lockstep.engine.protocol import GROUP, Batch, Forward, Outputs, Runner
from lockstep.formats.delivery import Write, output_file, row_writer, with_every_column, write_output, writing_output
from lockstep.formats.marks import UNKNOWN_OVERLAP
from lockstep.nets.classifiers import Architecture
from lockstep.nets.folder import read_config
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.tasks.images.depth import doubt_other_units, log_intensity
from lockstep.tasks.images.features import Familiar, Features
from lockstep.tasks.images.gallery import HeatMapFolder, heat_of, overlaid
from lockstep.tasks.images.loading import load_image_model
from lockstep.tasks.images.model import ImageModel, OnImages, ensemble_of
from lockstep.tasks.images.use.int8 import int8_data
from lockstep.tasks.images.use.onnx_export import export_onnx
from lockstep.tasks.images.use.predictors import PREDICTORS
from lockstep.tasks.images.use.submission import Submission
from lockstep.tasks.registry import Evaluation, SavedModel, load_objective

_WIDEST_LABEL_COLUMN = 24


def _write_parquet(file: Path, paths: list[str], features: np.ndarray) -> None:
    import pyarrow
    from pyarrow import parquet

    texts = [path.encode("utf-8", "backslashreplace").decode() for path in paths]
    vectors = pyarrow.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
    parquet.write_table(pyarrow.table({"path": texts, "features": vectors}), file)


def write_features(settings: EmbedSettings, paths: list[str], features: np.ndarray) -> None:
    output = Path(str(settings.output))
    with output_file(output) as partial, writing_output(output):
        if settings.paths_file:
            with open(partial, "wb") as file:
                np.save(file, features)
            lines = (path.replace("\n", "\\n").replace("\r", "\\r") + "\n" for path in paths)
            write_output(Path(settings.paths_file), "".join(lines))
        else:
            _write_parquet(partial, paths, features)
    also = f", and their paths to {settings.paths_file}" if settings.paths_file else ""
    log.info(f"Wrote {features.shape[1]:,} features for each of {len(paths):,} images to {output}{also}.")


def _familiar(model: ImageModel) -> Familiar:
    familiar = Familiar.read(model.folder)
    assert model.folder
    stored = Preprocessing.from_timm(Architecture.from_folder(model.folder).data_config)
    if (model.preprocessing, model.tta) != (stored, read_config(model.folder).get("tta", False)):
        raise UsageError(
            "--unknown holds only for images that are prepared as in the run's validation. Remove the flags that "
            "change that, such as --img-size, --crop-pct and --tta."
        )
    return familiar


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """What the flags ask of each row."""

    top_k: int = 1
    min_confidence: float | None = None
    familiar: Familiar | None = None
    heat_maps: HeatMapFolder | None = None

    @classmethod
    def of(cls, settings: PredictSettings, model: ImageModel) -> Self:
        if settings.like and settings.review_flags:
            raise UsageError(f"--like needs an answer for each id, and no more. Remove {settings.review_flags[0]}.")
        if settings.min_confidence is not None and model.objective.label_kind.holds != "class":
            raise UsageError(f"--min-confidence is for one label an image, and this is {model.objective.task}.")
        if settings.explain and len(model.parts) > 1:
            raise UsageError("--explain shows what one model sees. Give one run, or one fold, as --checkpoint.")
        return cls(
            top_k=settings.top_k,
            min_confidence=settings.min_confidence,
            familiar=_familiar(model) if settings.unknown else None,
            heat_maps=HeatMapFolder(Path(settings.explain), settings.sources) if settings.explain else None,
        )


class Predictions(OnImages):
    """For images that need no labels."""

    def __init__(self, model: ImageModel, samples: Samples, wishes: Wishes) -> None:
        super().__init__(model, EvalImages(samples, model.preprocessing))
        self._wishes = wishes

    def score(self, network: Forward, batch: Batch) -> dict[str, torch.Tensor]:
        model = self.model
        images = batch["images"]
        outputs = {"remarks": torch.from_numpy(batch["remarks"])}
        if self._wishes.familiar:
            logits, outputs["features"] = model.logits_and_features(network, images)
        else:
            logits = model.logits(network, images)
        if self._wishes.heat_maps:
            heat = heat_of(model, model.network, images)
            if heat is None:
                raise UsageError("No layer of this network keeps the places of the image. Remove --explain.")
            outputs |= {"heat": heat, "pixels": images}
        return outputs | model.objective.predictions(logits, self._wishes.top_k)

    def _doubts(self, outputs: Outputs) -> list[list[str]]:
        """For each row, why its answer is withheld."""
        doubts: list[list[str]] = [[] for _ in outputs["indices"]]
        if familiar := self._wishes.familiar:
            for own, distance in zip(doubts, familiar.distances(outputs["features"]), strict=True):
                if distance > familiar.limit:
                    own.append(f"unlike the training images: distance {distance:.3f}, limit {familiar.limit:.3f}")
        if least := self._wishes.min_confidence:
            for own, classes, shares in zip(doubts, outputs["classes"], outputs["probabilities"], strict=True):
                if shares[0] < least:
                    own.append(f"confidence in {self.model.objective.names[classes[0]]} is under {least:g}")
        return doubts

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        wishes = self._wishes
        for row, doubts in enumerate(self._doubts(outputs)):
            name = self.val_data.samples.name(outputs["indices"][row])
            cells = self.model.presenter.predicted_row(outputs, row)
            if doubts:
                cells = self.model.presenter.withhold(cells)
            if wishes.familiar or wishes.min_confidence is not None:
                cells["reason"] = "; ".join(doubts)
            if wishes.heat_maps:
                cells["heat_map"] = wishes.heat_maps.write(name, overlaid(outputs["pixels"][row], outputs["heat"][row]))
            yield {"path": name, **cells}


class ImageEvaluation(OnImages, Evaluation):
    def __init__(
        self,
        model: ImageModel,
        images: EvalImages,
        *,
        overlap: Overlap,
        groups: np.ndarray,
        marks: Sequence[str],
        new_classes: Mapping[str, int],
    ) -> None:
        super().__init__(model, images)
        self.metrics = model.objective.metrics
        self.marks = marks
        self.overlap = overlap
        self._groups = groups
        self._new_classes = new_classes

    def train_overlap(self, indices: np.ndarray) -> int:
        return self.overlap.count(indices)

    def complete(self, outputs: Outputs) -> Outputs:
        return self.model.objective.complete(outputs | {GROUP: self._groups[outputs["indices"]]})

    def baseline(self, outputs: Outputs) -> Outputs | None:
        return self.model.objective.baseline(outputs)

    def column(self, name: str) -> np.ndarray:
        samples = self.val_data.samples
        titles = list(samples.columns)
        if not titles:
            raise UsageError(f"--by {name} needs a table with that column, and {samples.store.location} has none.")
        place = find_column(titles, name, usual=(), possible=(), flag="--by", source=samples.store.location)
        cells = samples.columns[titles[place or 0]]
        return np.array(cells.spellings, object)[cells.codes[samples.rows]]

    def score(self, network: Forward, batch: Batch) -> dict[str, torch.Tensor]:
        outputs = self.model.objective.per_sample(self.model.logits(network, batch["images"]), batch["labels"])
        return outputs | {"remarks": torch.from_numpy(batch["remarks"])}

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        samples = self.val_data.samples
        for row, index in enumerate(outputs["indices"]):
            cells = {"path": samples.name(index), **self.model.presenter.scored_row(outputs, row)}
            for title, column in samples.columns.items():
                is_taken = title in cells or title == "split"  # which several splits add
                cells[f"table {title}" if is_taken else title] = column.spellings[column.codes[samples.rows[index]]]
            yield cells

    def details(self, outputs: Outputs) -> dict[str, Any]:
        tally = Tally.of(outputs["remarks"], self.val_data.samples.name, outputs["indices"])
        tally.warn("scored images", self.model.preprocessing.intensity)
        unknown = {"unknown_classes": dict(self._new_classes)} if self._new_classes else {}
        return {"flops": self.model.count_flops(), **unknown, **self.model.presenter.details(outputs)}

    def print_details(self, details: Mapping[str, Any]) -> None:
        self.model.presenter.print_details(details)


def _warn_of_new_classes(counts: Mapping[str, int], samples: Samples) -> None:
    if not counts:
        return
    what = f"{sum(counts.values()):,} of the {len(samples):,} images are of classes"
    if samples.kind.holds == "tags":
        what = f"{samples.store.location} has labels"
    named = some([f"{name!r} ({count:,})" for name, count in counts.items()])
    log.warning(f"{what} that the model cannot know, and the scores leave those out: {named}.")


class SavedImageModel(SavedModel):
    def __init__(self, model: ImageModel) -> None:
        self.model = model

    def _log_input(self) -> None:
        for taken in dict.fromkeys(part.preprocessing for part in self.model.parts):
            mean, std = (" ".join(f"{number:.4g}" for number in numbers) for numbers in (taken.mean, taken.std))
            mode = "crop" if taken.crop_mode == "center" else f"{taken.crop_mode}, crop"
            log.info(
                f"input: {taken.size.height} x {taken.size.width} px, {mode} {taken.crop_pct:.4g}, "
                f"{taken.interpolation}, mean {mean}, std {std}"
            )

    def joined(self, others: Sequence[SavedModel], folders: Sequence[Path]) -> "SavedImageModel":
        members = [saved.model for saved in (self, *others) if isinstance(saved, SavedImageModel)]
        return SavedImageModel(ensemble_of(members, folders))

    def evaluations(self, settings: EvaluateSettings) -> dict[str, ImageEvaluation]:
        model = self.model
        log_intensity(model.preprocessing.intensity)
        location = settings.data or DIGITS
        if settings.data is None:
            log.info("Scoring on scikit-learn's handwritten digits. Give --data for your own images.")
        self._log_input()
        model.objective.writes_every_output = settings.probabilities
        kind = model.objective.label_kind.knowing(model.objective.classes)
        found, history = splits_to_score(location, settings, kind=kind, history=model.history)
        return {name: self._evaluation(name, split, history, settings) for name, split in found.items()}

    def _evaluation(
        self, name: str, split: ScoredSplit, history: History, settings: EvaluateSettings
    ) -> ImageEvaluation:
        objective = copy.copy(self.model.objective)
        objective.was_fitted_here = split.was_validated_on
        model = dataclasses.replace(self.model, objective=objective)
        with settle_reading(split.was_validated_on):
            samples, new_classes = leave_out_new_classes(split.samples, objective.classes, objective.label_ids)
            chosen = objective.match_labels(subsample(samples, settings.max_samples, seed=0))
        # The same images under other labels may well be read in another way.
        with settle_reading(history.val is not None and history.val.is_exactly(chosen)):
            if split.was_validated_on and not is_settled():
                objective.match_labels(samples)
            log_understanding({name: chosen})
            doubt_other_units(chosen, model.preprocessing.intensity, is_given=bool(settings.intensity_range))
        _warn_of_new_classes(new_classes, split.samples)
        doubt_two_labels(chosen)
        whole = functools.partial(objective.match_labels, samples) if len(chosen) < len(samples) else None
        overlap = history.overlap(chosen, whole)
        marks = [*(history.marks if split.was_validated_on else ()), *([UNKNOWN_OVERLAP] * split.may_be_trained_on)]

        groups = history.groups_of(chosen) if split.was_validated_on else None
        if groups is None:
            train = None if split.was_validated_on and history.groups else split.training_split()
            relations = relate_split(train and objective.match_labels(train), chosen, settings)
            overlap |= Overlap(relations.related)
            groups = relations.groups
            marks += relations.marks
            if train is None and not (split.was_validated_on and history.groups):
                for part in model.parts:
                    if (seen := find_seen_ids(chosen, settings, history=part.history, folder=part.folder)) is None:
                        marks.append(UNKNOWN_OVERLAP)
                    else:
                        overlap |= Overlap(seen)
        images = EvalImages(chosen, model.preprocessing, exif=settings.exif)
        return ImageEvaluation(
            model, images, overlap=overlap, groups=groups, marks=list(dict.fromkeys(marks)), new_classes=new_classes
        )

    def _writer(self, sources: Sequence[Samples], output: str | None) -> contextlib.AbstractContextManager[Write]:
        path_width = max(len(samples.name(index)) for samples in sources for index in samples.spread(256))
        label_width = min(max(map(len, self.model.objective.names)), _WIDEST_LABEL_COLUMN)
        return row_writer(output, path_width, label_width)

    def _each_batch(self, scorer: OnImages, runner: Runner, tally: Tally, faults: dict[str, str]) -> Iterator[Outputs]:
        """Adds to `faults` the reason of each unreadable image."""
        for outputs, found in runner.stream(scorer, "predicting"):
            for name, reason in found:
                faults[name] = reason.rstrip(".")
                log.warning(f"Cannot read {name}: {faults[name]}.")
            if outputs is not None:
                tally.add(outputs["remarks"], scorer.val_data.samples.name, outputs["indices"])
                yield outputs

    def _rows(self, predictions: Predictions, runner: Runner, tally: Tally) -> Iterator[dict[str, Any]]:
        """One for each image, in order. That of an unreadable one has only its path and the reason."""
        samples = predictions.val_data.samples
        faults: dict[str, str] = {}

        def unreadable(start: int, stop: int) -> Iterator[dict[str, Any]]:
            for name in map(samples.name, range(start, stop)):
                yield {"path": name, "reason": f"unreadable: {faults[name]}"}

        done = 0
        for outputs in self._each_batch(predictions, runner, tally, faults):
            for index, row in zip(outputs["indices"], predictions.rows(outputs) if runner.writes else (), strict=False):
                yield from unreadable(done, index)
                yield row
                done = index + 1
        if runner.writes:
            yield from unreadable(done, len(samples))

    def _write_rows(self, sources: Sequence[Samples], settings: PredictSettings, runner: Runner) -> Tally:
        tally = Tally()
        wishes = Wishes.of(settings, self.model)
        rows = (
            row for samples in sources for row in self._rows(Predictions(self.model, samples, wishes), runner, tally)
        )
        empty = 0
        with self._writer(sources, settings.output) if runner.writes else contextlib.nullcontext() as write:
            for row in with_every_column(rows):
                assert write
                write(row)
                empty += bool(row.get("reason"))
            if not tally.images:  # inside the block, so that no empty file is left
                raise UsageError("None of the images can be read. Check the paths and the files.")
        skipped = sum(map(len, sources)) - tally.images
        if settings.output:
            log.info(f"Labelled {tally.images:,} images, and skipped {skipped:,}. Wrote {settings.output}.")
        elif skipped:
            log.info(f"Labelled {tally.images:,} images, and skipped {skipped:,}.")
        if empty:
            log.info(f"{empty:,} of the answers are left empty. The column reason says why.")
        return tally

    def _submit(self, sources: Sequence[Samples], settings: PredictSettings, runner: Runner) -> Tally:
        tally = Tally()
        wishes = Wishes.of(settings, self.model)
        submission = Submission(
            str(settings.like),
            sources,
            self.model.objective,
            locations=settings.sources,
            as_probability=settings.probabilities,
        )
        for source, (samples, wanted) in enumerate(zip(sources, submission.wanted, strict=True)):
            if len(wanted):
                predictions = Predictions(self.model, samples.take(wanted), wishes)
                for outputs in self._each_batch(predictions, runner, tally, {}):
                    submission.add(source, outputs)
        submission.require_all()
        if unnamed := sum(map(len, sources)) - tally.images:
            log.info(f"{settings.like} does not name {unnamed:,} of the images, which are left out.")
        if runner.writes:
            submission.write(Path(settings.output or "/dev/stdout"))
        return tally

    def predict(self, settings: PredictSettings, runner: Runner) -> None:
        if settings.text or settings.draw:
            raise UsageError("--text and --draw are for grounding models, and this is a classifier. Remove them.")
        check_ending(settings.output, "--output", (".csv", ".tsv") if settings.like else (".csv", ".jsonl"))
        self.model.objective.writes_every_output = settings.probabilities or bool(settings.like)
        sources = self._sources(settings, runner, "to label")
        tally = (self._submit if settings.like else self._write_rows)(sources, settings, runner)
        tally.warn("labelled images", self.model.preprocessing.intensity)

    def embed(self, settings: EmbedSettings, runner: Runner) -> None:
        model = self.model
        tally = Tally()
        paths: list[str] = []
        features = []
        for samples in self._sources(settings, runner, "to embed"):
            scorer = Features(model, EvalImages(samples, model.preprocessing))
            for outputs in self._each_batch(scorer, runner, tally, {}):
                paths += map(samples.name, outputs["indices"])
                features.append(outputs["features"])
        if not paths:
            raise UsageError("None of the images can be read. Check the paths and the files.")
        tally.warn("embedded images", model.preprocessing.intensity)
        if runner.writes:
            write_features(settings, paths, np.concatenate(features))

    def _sources(self, settings: PredictSettings | EmbedSettings, runner: Runner, purpose: str) -> list[Samples]:
        opened = runner.prepare(lambda: open_images(settings.sources, settings, settings.split))
        sources = [samples for samples in opened if len(samples)]
        if not sources:
            raise UsageError(f"There are no images in {' or '.join(settings.sources)}. Check the path.")
        self._log_input()
        for samples in sources:
            log_understanding({purpose: samples})
            doubt_other_units(samples, self.model.preprocessing.intensity, is_given=bool(settings.intensity_range))
        log_intensity(self.model.preprocessing.intensity)
        return sources

    def export(self, settings: ExportSettings) -> str:
        data = int8_data(self.model, settings) if settings.int8 else None
        return export_onnx(self.model, Path(str(settings.output)), is_end_to_end=settings.end_to_end, int8_data=data)

    def for_python(self, device: torch.device) -> Any:
        return PREDICTORS[self.model.objective.label_kind.holds](self.model, device)


def open_model(settings: InferenceSettings, folder: Path | None, own_module: Any) -> SavedImageModel:
    kind = load_objective(read_config(folder)["task"] if folder else DEFAULT_TASK)
    return SavedImageModel(load_image_model(kind, settings, folder=folder, own_module=own_module))

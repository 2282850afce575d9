"""Scores a grounding model by its boxes, and what `evaluate`, `predict` and `lockstep.load` do with one."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from lockstep.config.commands import EvaluateSettings, ExportSettings, PredictSettings
from lockstep.config.outputs import check_ending
from lockstep.config.settings import SourceSettings
from lockstep.data.decode import read_photo
from lockstep.data.history import History
from lockstep.data.in_memory import ImageLike
from lockstep.data.overlap import Overlap
from lockstep.data.sources.opening import each_photo
from lockstep.engine.protocol import GROUP, Batch, Forward, Metric, Outputs, Runner
from lockstep.formats.caches import cache_subfolder
from lockstep.formats.delivery import EXIF_SOFTWARE, SOFTWARE, output_file, write_output, writing_output
from lockstep.storage.staging import stage_locally
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.support.global_state import tf32
from lockstep.tasks.card import PREDICTED, with_boxes
from lockstep.tasks.grounding.data import Annotations, DetectionCache, EvalPhrases, Referrals, words_of
from lockstep.tasks.grounding.refclip import BLANK_PHOTO, GroundingModel, as_bbox, choose, stack_detections
from lockstep.tasks.registry import Evaluation, SavedModel

_DRAWING_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP"}


def open_annotations(location: str, options: SourceSettings) -> Annotations:
    return Annotations(
        Path(stage_locally(location, options)), options.image_root and stage_locally(options.image_root, options)
    )


def default_split(annotations: Annotations, history: History) -> str:
    """The one that the run validated on, if this file has it with the same photos."""
    if history.val and history.val.name != "val":
        with contextlib.suppress(UsageError):
            photos = annotations.read(history.val.name, "--split", with_boxes=True).photos
            # The run's photos come first: --max-samples takes the first entries.
            if history.val.is_found_in(photos.take(np.arange(min(history.val.images, len(photos))))):
                return history.val.name
    return "val"


def open_caches(
    model: GroundingModel, photo_counts: list[int], *, budget_gb: float, cache_dir: str | None
) -> list[DetectionCache]:
    """One for each split, which take the budget in turn."""
    if not budget_gb:
        return [DetectionCache() for _ in photo_counts]
    example = model.detect(BLANK_PHOTO, torch.device("cpu"))
    room = int(budget_gb * 1e9 / sum(value.nbytes for value in example.values()))
    folder = cache_subfolder(cache_dir, "detections", model.blueprint.detector_key)
    wanted = sum(photo_counts)
    if room < wanted:
        log.info(f"--detector-cache-gb {budget_gb:g} holds {room:,} of {wanted:,} photos. The rest are recomputed.")
    return [DetectionCache(folder, room - sum(photo_counts[:index])) for index in range(len(photo_counts))]


def overlap(boxes: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """IoU of (left, top, right, bottom) boxes, pair by pair."""

    def area(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        return (high - low).clamp(min=0).prod(-1)

    common = area(torch.maximum(boxes[..., :2], others[..., :2]), torch.minimum(boxes[..., 2:], others[..., 2:]))
    return common / (area(boxes[..., :2], boxes[..., 2:]) + area(others[..., :2], others[..., 2:]) - common)


class GroundingScorer(Evaluation):
    metrics = (
        Metric.share("acc_iou50", "Accuracy at IoU 0.5"),
        Metric.mean("random_iou50", "A random candidate", unit="%", has_curve=False),
        Metric.mean("confident_iou50", "The most confident one", unit="%", has_curve=False),
        Metric.mean("oracle_iou50", "The best possible one", unit="%", has_curve=False),
    )

    def __init__(self, model: GroundingModel, phrases: EvalPhrases, trained: Overlap | None = None) -> None:
        """`trained` says which of the photos the model has trained on."""
        self.model = model
        self.network = model.network
        self.image_size = model.blueprint.detector.get("size", 224)
        self._phrases = phrases
        self._trained = trained

    @property
    def val_data(self) -> EvalPhrases:
        return self._phrases

    def _photos(self, indices: np.ndarray) -> np.ndarray:
        return self.val_data.referrals.photo_of[self.val_data.entry_of(indices)]

    def complete(self, outputs: Outputs) -> Outputs:
        return outputs | {GROUP: self._photos(outputs["indices"])}

    def baseline(self, outputs: Outputs) -> Outputs:
        """Without reading the phrase, the best answer is the most confident candidate."""
        return outputs | {"acc_iou50": outputs["confident_iou50"]}

    def train_overlap(self, indices: np.ndarray) -> int:
        return 0 if self._trained is None else self._trained.count(self._photos(indices))

    def score(self, network: Forward, batch: Batch) -> dict[str, torch.Tensor]:
        detections = self.model.detections(batch)
        boxes, scores = choose(network, detections, batch["tokens"])
        iou = overlap(boxes, batch["boxes"])
        candidate_hits = 100.0 * (overlap(detections["boxes"], batch["boxes"][:, None]) > 0.5)
        return {
            # A network that gives NaN would always choose the first candidate, and get a score.
            "acc_iou50": (100.0 * (iou > 0.5)).masked_fill(~scores.isfinite().all(1), torch.nan),
            "random_iou50": candidate_hits.mean(1),  # the expectation, so that it needs no seed
            "confident_iou50": candidate_hits[:, 0],
            "oracle_iou50": candidate_hits.amax(1),
            "iou": iou,
            "box": boxes,
        }

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        for row, box in enumerate(outputs["box"]):
            yield self.describe(outputs, row) | dict(zip(("x", "y", "width", "height"), as_bbox(box), strict=True))

    def describe(self, outputs: Outputs, row: int) -> dict[str, Any]:
        referrals = self.val_data.referrals
        index = outputs["indices"][row]
        path = referrals.photos.name(referrals.photo_of[self.val_data.entry_of(index)])
        return {"path": path, "phrase": str(referrals.phrases[index]), "iou": round(float(outputs["iou"][row]), 4)}


def locate(model: GroundingModel, photo: np.ndarray, *, phrase: str, device: torch.device) -> list[float]:
    """(left, top, right, bottom) in the photo's pixels."""
    if not words_of(phrase):
        raise UsageError('The phrase is empty. Give words, such as "the dog on the left".')
    if unknown := model.vocabulary.unknown_words(phrase):
        log.warning(f"The model does not know these words: {some(unknown)}.")
    tokens = torch.from_numpy(model.vocabulary.encode([phrase])).to(device)
    with torch.no_grad(), tf32(False):
        boxes, _ = choose(model.network.to(device), stack_detections([model.detect(photo, device)]), tokens)
    return boxes[0].tolist()


class Grounder:
    """From `lockstep.load`."""

    def __init__(self, model: GroundingModel, device: torch.device) -> None:
        self._model = model
        self._device = device

    def predict(self, images: ImageLike | Iterable[ImageLike], text: str) -> list[list[float]]:
        """For each image, the [x, y, width, height] that `text` refers to, in its own pixels."""
        return [as_bbox(locate(self._model, photo, phrase=text, device=self._device)) for photo in each_photo(images)]


def _write_drawing(pixels: np.ndarray, path: Path) -> None:
    exif = Image.Exif()
    exif[EXIF_SOFTWARE] = SOFTWARE  # tells it from a photo, so that the same command may replace it
    with output_file(path) as partial, writing_output(path):
        Image.fromarray(pixels).save(partial, _DRAWING_FORMATS.get(path.suffix.lower(), "PNG"), exif=exif)


def _pseudo_labels(scorer: GroundingScorer, entries: list[Any], outputs: Outputs) -> list[dict[str, Any]]:
    """One entry a phrase, since two phrases of one entry may be given different boxes."""
    phrases = scorer.val_data.referrals.phrases
    return [
        entries[scorer.val_data.entry_of(index)] | {"bbox": as_bbox(box), "refs": [str(phrases[index])]}
        for index, box in zip(outputs["indices"], outputs["box"], strict=True)
    ]


class SavedGroundingModel(SavedModel):
    def __init__(self, model: GroundingModel, history: History) -> None:
        self._model = model
        self._history = history

    def _scorer(self, referrals: Referrals, settings: EvaluateSettings | PredictSettings) -> GroundingScorer:
        (cache,) = open_caches(
            self._model, [len(referrals.photos)], budget_gb=settings.detector_cache_gb, cache_dir=settings.cache_dir
        )
        trained = self._history.overlap(referrals.photos) if isinstance(settings, EvaluateSettings) else None
        return GroundingScorer(self._model, EvalPhrases(referrals, self._model.vocabulary, cache), trained)

    def evaluations(self, settings: EvaluateSettings) -> dict[str, GroundingScorer]:
        if not settings.exif:
            raise UsageError("--no-exif is for classifiers. Remove it.")
        if settings.data is None:
            raise UsageError("A grounding model needs --data: a JSON file of annotations.")
        annotations = open_annotations(settings.data, settings)
        return {
            split: self._scorer(
                annotations.read(split, "--split", with_boxes=True, most=settings.max_samples), settings
            )
            for split in settings.split or [default_split(annotations, self._history)]
        }

    def predict(self, settings: PredictSettings, runner: Runner) -> None:
        for flag in settings.review_flags:
            raise UsageError(f"{flag} is for models of whole images, and this is a grounding model. Remove it.")
        if settings.like or settings.probabilities:
            raise UsageError("--like and --probabilities are not for grounding models. Remove them.")
        if settings.sources[0].lower().endswith(".json"):
            self._write_pseudo_labels(settings, runner)
        else:
            self._find_phrase(settings, runner)

    def _find_phrase(self, settings: PredictSettings, runner: Runner) -> None:
        if settings.text is None:
            raise UsageError('A grounding model needs a phrase, such as --text "the dog on the left", or a .json file.')
        check_ending(settings.draw, "--draw", tuple(_DRAWING_FORMATS))
        check_ending(settings.output, "--output", (".json", ".jsonl"))
        if settings.draw and len(settings.sources) > 1:
            raise UsageError("--draw takes one photo. Give one at a time.")
        if not runner.writes:
            return
        lines = []
        for path in settings.sources:
            photo = read_photo(path)
            box = locate(self._model, photo, phrase=settings.text, device=runner.device)
            lines.append(json.dumps({"path": path, "text": settings.text, "bbox": as_bbox(box)}))
            print(lines[-1])
            if settings.draw:
                _write_drawing(with_boxes(photo, {PREDICTED: box}, settings.text), Path(settings.draw))
        if settings.output:
            write_output(Path(settings.output), "\n".join(lines) + "\n")

    def _write_pseudo_labels(self, settings: PredictSettings, runner: Runner) -> None:
        if settings.output is None or len(settings.sources) > 1 or settings.text or settings.draw:
            raise UsageError(
                "Pseudo-labels take one annotation file, and another as --output, with no --text or --draw."
            )
        check_ending(settings.output, "--output", (".json",))
        annotations = runner.prepare(lambda: open_annotations(settings.sources[0], settings))
        labelled = {}
        for split in settings.split or [name for name in annotations.splits if annotations.content[name]]:
            scorer = self._scorer(annotations.read(split, "--split", with_boxes=False), settings)
            scored = runner.run(scorer, split)
            for name, reason in dict(scored.faults).items():
                log.warning(f"Cannot read {name}: {reason.rstrip('.')}. Its phrases are left out.")
            entries = [entry for _, entry in annotations.entries(split, "--split")]
            labelled[split] = _pseudo_labels(scorer, entries, scored.outputs)
        if runner.writes:
            write_output(Path(settings.output), json.dumps(labelled) + "\n")
        log.info(f"Wrote {sum(map(len, labelled.values())):,} model-labelled boxes to {settings.output}.")

    def export(self, settings: ExportSettings) -> str:
        raise UsageError("--checkpoint holds a grounding model, and only classifiers export. Use lockstep predict.")

    def for_python(self, device: torch.device) -> Grounder:
        return Grounder(self._model, device)

"""What `evaluate`, `predict` and `lockstep.load` do with a grounding model."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from lockstep.config.commands import EvaluateSettings, ExportSettings, PredictSettings
from lockstep.console import log
from lockstep.data.decode import read_photo
from lockstep.data.history import History
from lockstep.delivery import output_file, write_output, writing_output
from lockstep.engine.protocol import Outputs, Runner
from lockstep.errors import UsageError
from lockstep.outputs import check_ending
from lockstep.recognition import EXIF_SOFTWARE, SOFTWARE
from lockstep.tasks.grounding.data.phrase_batches import EvalPhrases
from lockstep.tasks.grounding.data.referring import Referrals
from lockstep.tasks.grounding.grounder import Grounder, locate
from lockstep.tasks.grounding.model import GroundingModel, as_bbox
from lockstep.tasks.grounding.scorer import GroundingScorer
from lockstep.tasks.grounding.sources import default_split, open_annotations, open_caches
from lockstep.tasks.opening import SavedModel
from lockstep.tasks.pictures import PREDICTED, with_boxes

_DRAWING_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP"}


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

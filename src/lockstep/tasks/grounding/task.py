"""Weakly supervised grounding: RefCLIP learns which of a detector's candidates a phrase refers to."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from lockstep.config.commands import InferenceSettings
from lockstep.config.fields import flag, settings_of
from lockstep.config.memory import require_memory, smaller_network
from lockstep.config.objects import NO_OBJECTS, Objects
from lockstep.config.settings import TrainSettings
from lockstep.data.decode import read_picture
from lockstep.data.history import History, NamedSplit, RunHistory
from lockstep.data.identity import review_contents
from lockstep.engine.protocol import Batch, Forward, Gather, Inputs, Needs, Outputs, Task, Validation
from lockstep.formats.ownership import MODEL_CONFIG, WEIGHTS
from lockstep.nets.folder import read_config, write_model
from lockstep.nets.weights import fit_weights, read_state
from lockstep.storage.staging import stage_locally
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.support.tensors import State, portable_state
from lockstep.tasks.card import PREDICTED, TRUE, grid, model_card, thumbnail, with_boxes
from lockstep.tasks.grounding.data import UNKNOWN, EvalPhrases, TrainPhrases, Vocabulary, read_word_vectors
from lockstep.tasks.grounding.evaluation import GroundingScorer, SavedGroundingModel, open_annotations, open_caches
from lockstep.tasks.grounding.refclip import (
    BLANK_PHOTO,
    DETECTOR_PREFIX,
    WORD_WIDTH,
    Blueprint,
    GroundingModel,
    contrastive_loss,
    open_detector,
    rebuild_detector,
    stack_detections,
)

_SHOWN = 12
_SHOWN_SIDE = 320
_USE = '```bash\nlockstep predict --checkpoint FOLDER photo.jpg --text "the dog on the left"\n```'

_FOR_CLASSIFIERS = ("num_classes", "class_map", "img_size", "mean", "std", "crop_pct", "interpolation", "tta")


def _spread(rows: np.ndarray) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(_SHOWN, len(rows))).astype(int)]


class Grounding(GroundingScorer, Task):
    needs = Needs(batch_size=64, adamw_lr=1.4e-4, sgd_lr=0.01, least_pass=2, epochs=25)

    def __init__(
        self,
        model: GroundingModel,
        train_phrases: TrainPhrases,
        val_phrases: EvalPhrases,
        *,
        detector_state: State,
        words_digest: str,
        mask_same_image: bool,
        summary: Mapping[str, str],
        choices: Mapping[str, Any],
    ) -> None:
        """`detector_state` is a copy on the CPU, since `save` may not compute."""
        train = NamedSplit(choices["train_split"], train_phrases.referrals.photos)
        val = NamedSplit(choices["val_split"], val_phrases.referrals.photos)
        self._history = RunHistory(train.samples, val.samples, train_split=train, val_split=val)
        super().__init__(model, val_phrases, self._history.overlap)
        self.marks = self._history.record.marks
        self.summary = summary
        self.choices = choices
        self.frozen = [model.detector]
        self._data = train_phrases.referrals.fingerprint + val_phrases.referrals.fingerprint
        self.fingerprint = self._data + model.blueprint.detector_key + words_digest
        self._train_phrases = train_phrases
        self._mask_same_image = mask_same_image
        self._detector_state = {DETECTOR_PREFIX + name: tensor for name, tensor in detector_state.items()}

    @property
    def train_data(self) -> TrainPhrases:
        return self._train_phrases

    def shared_fingerprint(self) -> str:
        return self._data

    def review_data(self, before: Mapping[str, str]) -> Mapping[str, str]:
        return review_contents([self.train_data.referrals.photos, self.val_data.referrals.photos], before)

    def inputs(self, batch: Batch) -> Inputs:
        return {"detections": self.model.detections(batch), "tokens": batch["tokens"], "photo_ids": batch["photo_ids"]}

    def loss(self, network: Forward, inputs: Inputs, gather: Gather) -> dict[str, torch.Tensor]:
        candidates, phrases = network(inputs["detections"], inputs["tokens"])
        photos = gather(inputs["photo_ids"]) if self._mask_same_image else None
        # Gathered as one tensor: the backward passes of two would have to keep the same order on every process.
        joined = gather(torch.cat([candidates, phrases[:, None]], dim=1))
        return {"loss": contrastive_loss(joined[:, :-1], joined[:, -1], photos)}

    def blank_loss(self, network: Forward, count: int, device: torch.device) -> torch.Tensor:
        detections = stack_detections([self.model.detect(BLANK_PHOTO, device)] * count)
        tokens = torch.full((count, self.model.vocabulary.max_tokens), UNKNOWN, device=device)
        return contrastive_loss(*network(detections, tokens))

    def save(self, folder: Path, state: Mapping[str, torch.Tensor], validation: Validation) -> None:
        blueprint = self.model.blueprint
        config = {"task": "grounding", "architecture": "refclip", **validation.to_config(), **vars(blueprint)}
        config |= self._history.record.to_config()
        card = model_card(
            "RefCLIP",
            metadata={
                "pipeline_tag": "zero-shot-object-detection",
                "tags": ["visual-grounding", "refclip", "lockstep"],
            },
            facts={"Frozen detector": blueprint.detector["kind"], "Data": self.summary["data"]},
            validation=validation,
            metrics=self.metrics,
            use=_USE,
        )
        write_model(folder, {**state, **self._detector_state}, config=config, card=card)

    def _draw(self, outputs: Outputs, row: int, captioned: bool = False) -> np.ndarray:
        referrals = self.val_data.referrals
        index = outputs["indices"][row]
        entry = self.val_data.entry_of(index)
        photo = read_picture(referrals.photos.read, referrals.photo_of[entry]).pixels()
        boxes = {TRUE: referrals.boxes[entry].tolist(), PREDICTED: outputs["box"][row].tolist()}
        return with_boxes(photo, boxes, caption=referrals.phrases[index] if captioned else "", side=_SHOWN_SIDE)

    def pictures(self, outputs: Outputs, epoch: int) -> dict[str, np.ndarray]:
        rows = _spread(np.arange(len(outputs["indices"])))
        return {"val/boxes": grid([self._draw(outputs, row, captioned=True) for row in rows], columns=4)}

    def findings(self, outputs: Outputs) -> dict[str, Any]:
        def shown(rows: np.ndarray) -> list[dict[str, Any]]:
            return [
                {"image": thumbnail(self._draw(outputs, row), _SHOWN_SIDE)} | self.describe(outputs, row)
                for row in _spread(rows)
            ]

        found = outputs["acc_iou50"] > 0
        return {"hits": shown(np.flatnonzero(found)), "mistakes": shown(np.flatnonzero(~found))}


def _detector_key(state: State, description: dict[str, Any], candidates: int) -> str:
    """A hash of all that decides the detector's outputs, but for the photo."""
    plain = {name: value for name, value in description.items() if name != "config"}
    digest = xxhash.xxh3_128(json.dumps([plain, candidates], sort_keys=True).encode())
    for name in sorted(state):
        if not name.endswith("num_batches_tracked"):
            digest.update(state[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _word_vectors(asked: TrainSettings, words: list[str]) -> np.ndarray | None:
    if not asked.word_vectors:
        return None
    vectors, lacking = read_word_vectors(Path(stage_locally(asked.word_vectors, asked)), words)
    if lacking:
        log.warning(f"{asked.word_vectors} lacks {len(lacking):,} words, whose vectors are zero: {some(lacking)}.")
    return vectors


def _least_encoder_bytes(asked: TrainSettings) -> int:
    """An attention layer has twelve square matrices' worth of weights, and the rest of the encoder over five."""
    return 4 * asked.text_width**2 * (12 * asked.attention_layers + 5)


def create_task(asked: TrainSettings, *, on_gpu: bool, resuming: bool, objects: Objects = NO_OBJECTS) -> Grounding:
    if objects.data is not None or objects.metrics:
        raise UsageError(
            "Grounding takes data= as the path of an annotation file, and no metrics=. Remove the objects."
        )
    assert asked.data and asked.detector  # the table of task kinds requires them
    require_memory(_least_encoder_bytes(asked), "The text encoder", smaller_network(asked))
    annotations = open_annotations(asked.data, asked)
    train_split = asked.train_split or "train"
    val_split = asked.val_split or "val"
    train = annotations.read(train_split, "--train-split", with_boxes=False, most=asked.max_samples)
    val = annotations.read(val_split, "--val-split", with_boxes=True, most=asked.max_samples)
    torch.manual_seed(asked.seed)
    detector, description = open_detector(asked.detector, asked.img_size)
    detector_state = portable_state(detector.state_dict())

    # Frozen vectors mean something for words that training never sees; learned ones would be noise there.
    words = Vocabulary.of(annotations.all_phrases() if asked.word_vectors else train.phrases, asked.max_tokens).words
    vectors = _word_vectors(asked, words)
    blueprint = Blueprint(
        candidates=asked.candidates,
        max_tokens=asked.max_tokens,
        text_width=asked.text_width,
        attention_layers=asked.attention_layers,
        detector=description,
        word_width=WORD_WIDTH if vectors is None else vectors.shape[1],
        detector_key=_detector_key(detector_state, description, asked.candidates),
        words=words,
    )
    torch.manual_seed(asked.seed)  # again, so that the weights do not depend on what building the detector drew
    network = blueprint.create_network(detector)
    words_digest = xxhash.xxh3_64(ascii(words).encode())
    if vectors is not None:
        network.text.embedding.weight.requires_grad_(False).copy_(torch.from_numpy(vectors))
        words_digest.update(vectors.tobytes())

    model = GroundingModel(network, detector, blueprint)
    train_cache, val_cache = open_caches(
        model,
        [len(train.photos), len(val.photos)],
        budget_gb=0 if asked.cache == "off" else asked.detector_cache_gb,
        cache_dir=asked.cache_dir,
    )
    trained_on = f"{len(train):,} training samples in {len(train.photos):,} photos"
    return Grounding(
        model,
        TrainPhrases(train, model.vocabulary, train_cache, seed=asked.seed),
        EvalPhrases(val, model.vocabulary, val_cache),
        detector_state=detector_state,
        words_digest=words_digest.hexdigest(),
        mask_same_image=asked.mask_same_image,
        summary={
            "model": f"RefCLIP on the frozen {asked.detector}, {asked.candidates} candidates, {len(words):,} words",
            "data": f"{trained_on}, {len(val.phrases):,} to validate",
        },
        choices={"train_split": train_split, "val_split": val_split, "img_size": description.get("size")},
    )


def open_model(settings: InferenceSettings, folder: Path, own_module: Any) -> SavedGroundingModel:
    if own_module is not None:
        raise UsageError(f"model= is for classifiers, and {folder} holds a grounding model. Remove it.")
    for name in _FOR_CLASSIFIERS:
        if getattr(settings, name) != settings_of(InferenceSettings)[name].default:
            raise UsageError(f"{flag(name)} is for classifiers, and {folder} holds a grounding model. Remove it.")
    blueprint = Blueprint.from_config(read_config(folder))
    state = read_state(folder / WEIGHTS)
    detector_names = [name for name in state if name.startswith(DETECTOR_PREFIX)]
    detector_state = {name.removeprefix(DETECTOR_PREFIX): state.pop(name) for name in detector_names}
    detector = rebuild_detector(blueprint.detector)
    network = blueprint.create_network(detector).eval()
    fit_weights(network, state, folder / WEIGHTS, whole=True)
    try:
        detector.load_state_dict(detector_state)
    except RuntimeError as error:
        raise UsageError(f"The detector in {folder} does not fit its code. Use the versions that saved it.") from error
    history = History.from_config(read_config(folder), folder / MODEL_CONFIG)
    return SavedGroundingModel(GroundingModel(network, detector, blueprint), history)


METRICS = GroundingScorer.metrics

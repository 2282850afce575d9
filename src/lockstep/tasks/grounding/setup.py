"""Builds the grounding task from what was asked, and opens a saved grounding model."""

import json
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
from lockstep.console import log
from lockstep.data.history import History
from lockstep.errors import UsageError, some
from lockstep.nets.folder import CONFIG, WEIGHTS, read_config
from lockstep.nets.weights import fit_weights, read_state
from lockstep.storage.staging import staged
from lockstep.tasks.grounding.data.phrase_batches import EvalPhrases, TrainPhrases
from lockstep.tasks.grounding.data.vocabulary import Vocabulary, read_word_vectors
from lockstep.tasks.grounding.inference import SavedGroundingModel
from lockstep.tasks.grounding.model import DETECTOR_PREFIX, Blueprint, GroundingModel
from lockstep.tasks.grounding.nets.detector_factory import open_detector, rebuild_detector
from lockstep.tasks.grounding.nets.refclip import WORD_WIDTH
from lockstep.tasks.grounding.scorer import GroundingScorer
from lockstep.tasks.grounding.sources import open_annotations, open_caches
from lockstep.tasks.grounding.task import Grounding
from lockstep.tensors import State, portable_state

_FOR_CLASSIFIERS = ("num_classes", "class_map", "img_size", "mean", "std", "crop_pct", "interpolation", "tta")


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
    vectors, lacking = read_word_vectors(Path(staged(asked.word_vectors, asked)), words)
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
    history = History.from_config(read_config(folder), folder / CONFIG)
    return SavedGroundingModel(GroundingModel(network, detector, blueprint), history)


METRICS = GroundingScorer.metrics

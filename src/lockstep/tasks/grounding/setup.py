"""Builds the grounding task from settings, and opens a saved grounding model."""

import json
from pathlib import Path
from typing import Any

import torch
import xxhash

from lockstep.config.commands import EvaluateSettings, PredictSettings
from lockstep.config.settings import SourceSettings, TrainSettings, chosen
from lockstep.console import log
from lockstep.errors import UsageError, some
from lockstep.files import cache_folder
from lockstep.nets.folder import WEIGHTS, read_config
from lockstep.nets.weights import fit_weights, read_state
from lockstep.storage.staging import staged
from lockstep.tasks.grounding.data.detections import DetectionCache
from lockstep.tasks.grounding.data.phrase_batches import EvalPhrases, TrainPhrases
from lockstep.tasks.grounding.data.referring import Annotations
from lockstep.tasks.grounding.data.vocabulary import Vocabulary, read_word_vectors
from lockstep.tasks.grounding.nets.detector_factory import open_detector, rebuild_detector
from lockstep.tasks.grounding.nets.detectors import Detector
from lockstep.tasks.grounding.nets.refclip import WORD_WIDTH, RefClip
from lockstep.tasks.grounding.task import BLANK_PHOTO, DETECTOR_PREFIX, Grounding, GroundingModel, GroundingScorer
from lockstep.tensors import State, portable_state


def open_annotations(location: str, options: SourceSettings) -> Annotations:
    return Annotations(Path(staged(location, options)), options.image_root and staged(options.image_root, options))


def _network(detector: Detector, config: dict[str, Any]) -> RefClip:
    return RefClip(
        detector, len(config["words"]), config["word_width"], config["text_width"], config["attention_layers"]
    )


def _detector_key(state: State, config: dict[str, Any]) -> str:
    """Of all that decides the detector's outputs, but for the photo."""
    plain = {name: value for name, value in config["detector"].items() if name != "config"}
    digest = xxhash.xxh3_128(json.dumps([plain, config["candidates"]], sort_keys=True).encode())
    for name in sorted(state):
        if not name.endswith("num_batches_tracked"):
            digest.update(state[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _open_caches(
    model: GroundingModel, photos: list[int], budget_gb: float, cache_dir: str | None
) -> list[DetectionCache]:
    """One for each split, which take the budget in turn."""
    if not budget_gb:
        return [DetectionCache() for _ in photos]
    example = model.detect(BLANK_PHOTO, torch.device("cpu"))
    room = int(budget_gb * 1e9 / sum(value.nbytes for value in example.values()))
    folder = cache_folder(cache_dir, f"detections/{model.config['detector_key']}")
    if room < sum(photos):
        log.info(
            f"--detector-cache-gb {budget_gb:g} holds {room:,} of {sum(photos):,} photos. The rest are recomputed."
        )
    return [DetectionCache(folder, room - sum(photos[:index])) for index in range(len(photos))]


def create_grounding(s: TrainSettings) -> Grounding:
    annotations = open_annotations(chosen(s.data), s)
    s.train_split, s.val_split, s.epochs = s.train_split or "train", s.val_split or "val", s.epochs or 25
    train = annotations.read(s.train_split, "--train-split", with_boxes=False, most=s.max_samples)
    val = annotations.read(s.val_split, "--val-split", with_boxes=True, most=s.max_samples)
    torch.manual_seed(s.seed)
    detector, description = open_detector(chosen(s.detector), s.img_size)
    s.img_size = description.get("size")

    # Frozen vectors mean something for words that training never sees; learned ones would be noise there.
    vocabulary = Vocabulary.of(annotations.all_phrases() if s.word_vectors else train.phrases, s.max_tokens)
    vectors = None
    if s.word_vectors:
        vectors, lacking = read_word_vectors(Path(staged(s.word_vectors, s)), vocabulary.words)
        if lacking:
            log.warning(f"{s.word_vectors} lacks {len(lacking):,} words, whose vectors are zero: {some(lacking)}.")
    config = {name: getattr(s, name) for name in ("candidates", "max_tokens", "text_width", "attention_layers")}
    config |= {"detector": description, "word_width": WORD_WIDTH if vectors is None else vectors.shape[1]}
    detector_state = portable_state(detector.state_dict())
    config |= {"detector_key": _detector_key(detector_state, config), "words": vocabulary.words}
    torch.manual_seed(s.seed)
    network = _network(detector, config)
    if vectors is not None:
        network.text.embedding.weight.requires_grad_(False).copy_(torch.from_numpy(vectors))

    model = GroundingModel(network, detector, vocabulary, config)
    budget_gb = 0 if s.cache == "off" else s.detector_cache_gb
    train_cache, val_cache = _open_caches(model, [len(train.photos), len(val.photos)], budget_gb, s.cache_dir)
    summary = {
        "model": f"RefCLIP on the frozen {s.detector}, {s.candidates} candidates, {len(vocabulary.words):,} words",
        "data": f"{len(train):,} training samples in {len(train.photos):,} photos, {len(val.phrases):,} to validate",
    }
    words = xxhash.xxh3_64_hexdigest(ascii(vocabulary.words).encode() + (b"" if vectors is None else vectors.tobytes()))
    train_data, val_data = TrainPhrases(train, vocabulary, train_cache, s.seed), EvalPhrases(val, vocabulary, val_cache)
    return Grounding(
        model, train_data, val_data, detector_state, config["detector_key"] + words, s.mask_same_image, summary
    )


def open_grounding_model(folder: Path) -> GroundingModel:
    config, state = read_config(folder), read_state(folder / WEIGHTS)
    detector = rebuild_detector(config["detector"])
    frozen = {k.removeprefix(DETECTOR_PREFIX): state.pop(k) for k in list(state) if k.startswith(DETECTOR_PREFIX)}
    network = _network(detector, config).eval()
    fit_weights(network, state, folder / WEIGHTS, whole=True)
    try:
        detector.load_state_dict(frozen)
    except RuntimeError as error:
        raise UsageError(f"The detector in {folder} does not fit its code. Use the versions that saved it.") from error
    return GroundingModel(network, detector, Vocabulary(config["words"], config["max_tokens"]), config)


def phrase_scorer(
    model: GroundingModel,
    annotations: Annotations,
    split: str,
    options: EvaluateSettings | PredictSettings,
    with_boxes: bool,
    most: int | None,
) -> GroundingScorer:
    referrals = annotations.read(split, "--split", with_boxes, most)
    (cache,) = _open_caches(model, [len(referrals.photos)], options.detector_cache_gb, options.cache_dir)
    return GroundingScorer(model, EvalPhrases(referrals, model.vocabulary, cache))


def grounding_scorers(model: GroundingModel, s: EvaluateSettings) -> dict[str, GroundingScorer]:
    if not s.exif:
        raise UsageError("--no-exif is for classifiers. Remove it.")
    if s.data is None:
        raise UsageError("A grounding model needs --data: a JSON file of annotations.")
    annotations = open_annotations(s.data, s)
    return {split: phrase_scorer(model, annotations, split, s, True, s.max_samples) for split in s.split or ("val",)}

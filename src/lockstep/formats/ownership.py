"""Decides whether a path is a run's own, from a record of what it wrote. A run folder and its mirror have one each."""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from lockstep.support.errors import UsageError
from lockstep.support.files import require_version

FORMAT_VERSION = 1
RECORD = ".lockstep-files.json"
LOCK = ".lock"
IDENTITY = "run.json"
RUN_CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
WEIGHTS = "model.safetensors"
MODEL_CONFIG = "config.json"
MANIFEST = "manifest.json"
STATE = "state.json"
BEFORE_REFIT_FOLDER = "holdout"  # a run of its own, inside that of --refit
FINDINGS = "findings.json"
LOG = "log.txt"
REPORT = "report.html"
LAYERS = "model.config"  # TF-NAS's
PROCESSOR = "preprocessor_config.json"  # transformers'
CARD = "README.md"
CARD_DIGEST = "card_digest"  # in a model folder's config.json
FAMILIAR = "familiar.safetensors"  # the features of training images
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
HELD_OUT = "held-out.npz"  # a fold's outputs on its validation images
FOLDS = "folds.json"  # marks a folds folder, and holds its settings
OUT_OF_FOLD = "oof.csv"
FOLD_SCORES = "scores.json"
TOP = ""  # the run folder itself, as a folder of the record

MODEL_FOLDERS = ("best", "last")
MODEL_FILES = (WEIGHTS, MODEL_CONFIG, CARD, LAYERS, FAMILIAR, PROCESSOR)
BEST_PREFIX = "best."  # of a checkpoint's copies of best/
CHECKPOINT_FILES = (
    *(MANIFEST, STATE, METRICS, "optimizer.bin", "scaler.pt", "random_states_0.pkl"),
    *(WEIGHTS, "buffers.safetensors", "average.safetensors"),
    *(BEST_PREFIX + name for name in MODEL_FILES),
)
# What a run cannot do without. A folder where something else has one of these names is refused.
NEEDED_NAMES = (IDENTITY, RUN_CONFIG, METRICS, FINDINGS, LOG, CHECKPOINTS, *MODEL_FOLDERS)

# By folder and by name, the digests that a file may have. With none, it is the run's whatever it holds.
Claims = dict[str, dict[str, list[str]]]


def digest(path: Path) -> str:
    with open(path, "rb") as file:
        hasher: Any = xxhash.xxh3_128  # hashlib's own would take ten times as long over large weights
        return hashlib.file_digest(file, hasher).hexdigest()


def json_object(text: bytes | None) -> dict[str, Any]:
    """Empty for anything else, since a file of the same name may be anybody's."""
    try:
        value = json.loads(text or b"")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def parse_identity(text: bytes | None) -> dict[str, Any]:
    """Empty unless it is a run.json that Lockstep wrote."""
    identity = json_object(text)
    return identity if isinstance(identity.get("id"), str) and "format_version" in identity else {}


def read_if_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None


def is_run_folder(folder: Path) -> bool:
    return bool(parse_identity(read_if_file(folder / IDENTITY)))


def is_folds_folder(folder: Path) -> bool:
    return json_object(read_if_file(folder / FOLDS)).keys() >= {"format_version", "folds", "settings"}


def is_model_folder(folder: Path) -> bool:
    return "architecture" in json_object(read_if_file(folder / MODEL_CONFIG))


def is_trained_folder(folder: Path) -> bool:
    """One that --checkpoint takes."""
    return is_run_folder(folder) or is_folds_folder(folder) or is_model_folder(folder)


def is_reserved(relative: str) -> bool:
    """Whether a run may write this path of its folder, now or later."""
    folder, _, name = relative.rpartition("/")
    if folder == TOP:
        return name in (*NEEDED_NAMES, REPORT, RECORD, LOCK, HELD_OUT)
    if folder in MODEL_FOLDERS:
        return name in MODEL_FILES
    step = re.fullmatch(rf"{CHECKPOINTS}/step-\d{{8,}}(/.+)?", relative)
    return step is not None and (step[1] is None or name in CHECKPOINT_FILES)


def parse_claims(text: bytes | None, where: str) -> Claims | None:
    """None if there is no record, or none that can be read."""
    stored = json_object(text)
    if "format_version" not in stored:
        return None
    require_version(stored["format_version"], FORMAT_VERSION, where)
    try:
        claims = {
            folder: {name: list(digests) for name, digests in files.items()}
            for folder, files in stored["folders"].items()
        }
    except (KeyError, AttributeError, TypeError):
        return None
    for folder, files in claims.items():
        if Path(folder).is_absolute() or ".." in Path(folder).parts or any("/" in name for name in files):
            raise UsageError(f"{where} names a path outside the run. Delete it, and Lockstep makes it anew.")
    return claims


class Record:
    """A file is claimed before it is written and released after it is deleted, so a crash loses track of none."""

    def __init__(self, claims: Claims, store: Callable[[bytes], None]) -> None:
        self._claims = claims  # replaced and never changed, so that other threads can read it with no lock
        self._store = store
        self._stored: Claims | None = None
        self._lock = threading.Lock()

    def folders(self) -> list[str]:
        return list(self._claims)

    def names(self, folder: str) -> list[str]:
        return sorted(self._claims.get(folder, {}))

    def has(self, folder: str, name: str) -> bool:
        return name in self._claims.get(folder, {})

    def vouches_for(self, folder: str, file: Path) -> bool:
        """Whether `file` is what the run wrote under that name in `folder`, wherever it lies now."""
        digests = self._claims.get(folder, {}).get(file.name)
        if digests is None or file.is_symlink() or not file.is_file():
            return False
        return not digests or digest(file) in digests

    def _save(self, claims: Claims) -> None:
        claims = {folder: files for folder, files in claims.items() if files}
        if claims != self._stored:
            self._store(json.dumps({"format_version": FORMAT_VERSION, "folders": claims}).encode() + b"\n")
        self._claims = claims
        self._stored = claims

    def claim(self, folder: str, names: Iterable[str]) -> None:
        with self._lock:
            self._save(self._claims | {folder: self._claims.get(folder, {}) | {name: [] for name in names}})

    def claim_contents(self, folder: str, digests: Mapping[str, str]) -> None:
        """For files that people edit. What was claimed before stays the run's until `settle`."""
        with self._lock:
            before = self._claims.get(folder, {})
            both = {name: sorted({*before.get(name, []), new}) for name, new in digests.items()}
            self._save(self._claims | {folder: before | both})

    def settle(self, folder: str, digests: Mapping[str, str]) -> None:
        """Once the earlier contents are gone. It is stored with the next change."""
        with self._lock:
            self._claims = self._claims | {folder: {name: [new] for name, new in digests.items()}}

    def release(self, folder: str, names: Iterable[str]) -> None:
        with self._lock:
            released = set(names)
            kept = {name: digests for name, digests in self._claims.get(folder, {}).items() if name not in released}
            self._save(self._claims | {folder: kept})

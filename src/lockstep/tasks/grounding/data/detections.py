"""Keeps a frozen detector's outputs on disk, one file a photo, so that it runs once."""

from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save

from lockstep.files import atomic_file, writing

FORMAT_VERSION = 1
_HASH_BYTES = 8


@dataclass
class DetectionCache:
    """Holds the photos numbered below `room`. Files are named by the photo's content, so an edit is never missed."""

    folder: Path | None = None
    room: int = 0

    def path_for(self, number: int, photo: bytes) -> Path | None:
        if self.folder is None or number >= self.room:
            return None
        return self.folder / f"{xxhash.xxh3_128_hexdigest(photo)}.v{FORMAT_VERSION}"


def read_detections(path: Path | None) -> dict[str, torch.Tensor] | None:
    """None if they are absent or damaged, and so have to be computed."""
    if path is None:
        return None
    try:
        content = path.read_bytes()
        payload = content[:-_HASH_BYTES]
        checksum = content[-_HASH_BYTES:]
        if not payload or xxhash.xxh3_64_digest(payload) != checksum:
            return None
        return load(payload)
    except (OSError, SafetensorError):
        return None


def write_detections(path: Path, detections: dict[str, torch.Tensor]) -> None:
    payload = save(detections)
    remedy = "Lower --detector-cache-gb, or give --cache-dir a folder with more room."
    with writing(path, remedy), atomic_file(path) as partial:
        partial.write_bytes(payload + xxhash.xxh3_64_digest(payload))

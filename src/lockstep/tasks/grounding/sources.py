"""Opens an annotation file, and the caches of the detector's outputs for its photos."""

import contextlib
from pathlib import Path

import numpy as np
import torch

from lockstep.caches import cache_subfolder
from lockstep.config.settings import SourceSettings
from lockstep.console import log
from lockstep.data.history import History
from lockstep.errors import UsageError
from lockstep.storage.staging import staged
from lockstep.tasks.grounding.data.detections import DetectionCache
from lockstep.tasks.grounding.data.referring import Annotations
from lockstep.tasks.grounding.model import BLANK_PHOTO, GroundingModel


def open_annotations(location: str, options: SourceSettings) -> Annotations:
    return Annotations(Path(staged(location, options)), options.image_root and staged(options.image_root, options))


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

"""What a model keeps of its training images' features, to tell an image that is unlike them all."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lockstep.data.neighbours import directions, nearest
from lockstep.errors import UsageError, brief
from lockstep.files import require_version
from lockstep.ownership import FAMILIAR

FORMAT_VERSION = 1
MOST_TRAINING_IMAGES = 1000
MOST_VALIDATION_IMAGES = 250
_SHARE_ACCEPTED = 0.95  # of the validation images
_ROUNDING = 1e-4  # or the image at the limit would fall on either side, by the batch that it comes in


@dataclass(frozen=True)
class Familiar:
    centre: np.ndarray
    known: np.ndarray  # the directions of training images
    limit: float  # of the distance to the nearest

    @classmethod
    def of(cls, train_features: np.ndarray, val_features: np.ndarray) -> Self:
        centre = train_features.mean(0)
        known = directions(train_features, centre).astype(np.float16)
        distances = cls(centre, known, limit=0).distances(val_features)
        return cls(centre, known, limit=float(np.quantile(distances, _SHARE_ACCEPTED, method="higher")) + _ROUNDING)

    def distances(self, features: np.ndarray) -> np.ndarray:
        return nearest(directions(features, self.centre), self.known.astype(np.float32))[1][:, 0]

    def to_bytes(self) -> bytes:
        arrays = {"centre": self.centre, "known": self.known, "limit": np.array([self.limit])}
        return save(arrays, metadata={"format_version": str(FORMAT_VERSION)})

    @classmethod
    def read(cls, folder: Path | None) -> Self:
        if folder is None or not (folder / FAMILIAR).is_file():
            raise UsageError(
                f"--unknown needs the {FAMILIAR} of one model, which a run puts into best/ when it finishes. Give "
                "such a run as --checkpoint. For an older run, train it again with --resume auto, which adds the file."
            )
        try:
            with safe_open(folder / FAMILIAR, "numpy") as file:
                require_version((file.metadata() or {}).get("format_version"), str(FORMAT_VERSION), folder / FAMILIAR)
                return cls(file.get_tensor("centre"), file.get_tensor("known"), float(file.get_tensor("limit")[0]))
        except (SafetensorError, OSError) as error:
            raise UsageError(f"Cannot read {folder / FAMILIAR}: {brief(error)}. Restore the file.") from error

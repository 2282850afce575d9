"""Heat maps of an image model, as pictures and as the files of `predict --explain`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
import torch
import xxhash
from PIL import Image
from torch import nn
from torch.nn import functional

from lockstep.delivery import output_file, writing_output
from lockstep.errors import UsageError
from lockstep.nets.heat_maps import heat_maps
from lockstep.nets.outputs import heads
from lockstep.outputs import is_free_for
from lockstep.recognition import EXIF_SOFTWARE, SOFTWARE, Output
from lockstep.tasks.images.model import ImageModel

_IMAGES_A_PASS = 4  # a backward pass keeps far more than the passes that the batch was sized for
_MOST_OPACITY = 0.6
_LONGEST_STEM = 40


def heat_of(model: ImageModel, network: nn.Module, images: torch.Tensor) -> torch.Tensor | None:
    """For (B, H, W, 3) bytes, (B, H, W) from 0 to 1. None for a network that keeps no places."""
    maps = []
    for inputs in model.preprocessing.normalize(images).split(_IMAGES_A_PASS):
        with torch.no_grad():
            weights = model.objective.explained(model.logits_of_inputs(network, inputs))
        found = heat_maps(network, inputs, lambda inputs: heads(network(inputs))[0] * weights)  # noqa: B023 - called at once
        if found is None:
            return None
        maps.append(found)
    return functional.interpolate(torch.cat(maps)[:, None], images.shape[1:3], mode="bilinear")[:, 0]


def overlaid(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    colours = 255 * matplotlib.colormaps["turbo"](heat)[..., :3]
    opacity = _MOST_OPACITY * (1 + heat[..., None]) / 2
    return ((1 - opacity) * pixels + opacity * colours).round().astype(np.uint8)


class HeatMapFolder:
    def __init__(self, path: Path, sources: Sequence[str]) -> None:
        self._path = path
        for source in sources:
            if os.path.isdir(source) and path.resolve().is_relative_to(os.path.realpath(source)):
                raise UsageError(
                    f"--explain {path} lies in the input {source}, where heat maps would pass for images. Give another."
                )
        if os.path.lexists(path) and not path.is_dir():
            raise UsageError(f"--explain {path} is a file. Give a folder.")

    def write(self, name: str, picture: np.ndarray) -> str:
        """Returns the file. Images of different folders often share a name, so that of the file has a hash too."""
        stem = re.sub(r"[^\w.-]", "_", Path(name).stem[:_LONGEST_STEM])
        file = self._path / f"{stem}-{xxhash.xxh3_64_hexdigest(os.fsencode(name))[:12]}.jpg"
        if not is_free_for(file, Output.PREDICTIONS):
            raise UsageError(f"{file} exists, and Lockstep did not write it. Move it, or give another --explain.")
        exif = Image.Exif()
        exif[EXIF_SOFTWARE] = SOFTWARE
        with writing_output(file):
            self._path.mkdir(parents=True, exist_ok=True)
        with output_file(file) as partial, writing_output(file):
            Image.fromarray(picture).save(partial, "JPEG", quality=92, exif=exif)
        return str(file)

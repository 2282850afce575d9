"""The pictures of an image model, with their heat maps: for trackers, the report and `predict --explain`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
import xxhash
from PIL import Image
from torch import nn
from torch.nn import functional

from lockstep.config.outputs import is_free_for
from lockstep.data.augment.device_stage import network_inputs
from lockstep.data.bands import as_rgb
from lockstep.data.batches import EvalImages, TrainImages
from lockstep.engine.protocol import Outputs
from lockstep.formats.delivery import EXIF_SOFTWARE, SOFTWARE, Output, output_file, writing_output
from lockstep.nets.heads import heads, heat_maps
from lockstep.support.errors import UsageError
from lockstep.support.tensors import on_device
from lockstep.tasks.card import grid, thumbnail
from lockstep.tasks.images.model import ImageModel

_IMAGES_A_PASS = 4  # a backward pass keeps far more than the passes that the batch was sized for
_MOST_OPACITY = 0.6
_LONGEST_STEM = 40

_SHOWN = 24


def heat_of(model: ImageModel, network: nn.Module, images: torch.Tensor) -> torch.Tensor | None:
    """For (B, H, W, 3) bytes, (B, H, W) from 0 to 1. None for a network that keeps no places."""
    maps = []
    for inputs in model.preprocessing.normalize(images).split(_IMAGES_A_PASS):
        with torch.no_grad():
            weights = model.presenter.weigh_evidence(model.logits_of_inputs(network, inputs))
        found = heat_maps(network, inputs, lambda inputs: heads(network(inputs))[0] * weights)  # noqa: B023 - called at once
        if found is None:
            return None
        maps.append(found)
    return functional.interpolate(torch.cat(maps)[:, None], images.shape[1:3], mode="bilinear")[:, 0]


def overlaid(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    colours = 255 * matplotlib.colormaps["turbo"](heat)[..., :3]
    opacity = _MOST_OPACITY * (1 + heat[..., None]) / 2
    return ((1 - opacity) * as_rgb(pixels) + opacity * colours).round().astype(np.uint8)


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


@dataclass(frozen=True)
class Gallery:
    model: ImageModel
    train: TrainImages
    val: EvalImages
    pass_multiple: int

    def _augment(self, epoch: int) -> np.ndarray:
        positions = np.arange(min(_SHOWN, len(self.train) // self.pass_multiple * self.pass_multiple))
        views, _ = network_inputs(self.train, self.train.batch_at(epoch, positions))
        return as_rgb(self.model.preprocessing.denormalize(views[0]))

    def _validation_pixels(self, indices: np.ndarray) -> np.ndarray:
        """Of those that can be read."""
        return self.val.load(indices)["images"].numpy()

    def sheets(self, epoch: int) -> dict[str, np.ndarray]:
        shown = self._validation_pixels(self.val.samples.spread(_SHOWN))
        return {"train/images": grid(list(self._augment(epoch))), "val/images": grid(list(as_rgb(shown)))}

    def _draw_heat(self, pixels: Sequence[np.ndarray], network: nn.Module) -> list[str]:
        """A picture for each, or none at all."""
        images = on_device(np.stack(pixels), next(network.parameters()).device)
        try:
            maps = heat_of(self.model, network, images)
        except RuntimeError:  # as of an RNN under cuDNN, which has no gradient in evaluation; the run is whole without
            return []
        return [] if maps is None else list(map(thumbnail, map(overlaid, pixels, maps.cpu().numpy())))

    def for_report(self, outputs: Outputs, network: nn.Module | None) -> dict[str, Any]:
        """`network` has the weights that gave `outputs`, for the heat maps."""
        presenter = self.model.presenter
        pixels = {
            row: image
            for row in presenter.worst_rows(outputs)[:_SHOWN]
            for image in self._validation_pixels(outputs["indices"][[row]])
        }
        mistakes = [
            {
                "image": thumbnail(as_rgb(image)),
                "path": self.val.samples.name(int(outputs["indices"][row])),
                **presenter.mistake(outputs, row),
            }
            for row, image in pixels.items()
        ]
        if network is not None and pixels:
            for mistake, picture in zip(mistakes, self._draw_heat(list(pixels.values()), network), strict=False):
                mistake["heat_map"] = picture
        return {"mistakes": mistakes, "augmented": [thumbnail(image) for image in self._augment(epoch=0)]}

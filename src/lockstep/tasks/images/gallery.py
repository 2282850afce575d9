"""The pictures that an image run gives to trackers and to its report."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from lockstep.data.augment.device_stage import network_inputs
from lockstep.data.batches import EvalImages, TrainImages
from lockstep.engine.protocol import Outputs
from lockstep.tasks.images.explaining import heat_of, overlaid
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.pictures import grid, thumbnail
from lockstep.tensors import on_device

_SHOWN = 24


@dataclass(frozen=True)
class Gallery:
    model: ImageModel
    train: TrainImages
    val: EvalImages
    pass_multiple: int

    def _augmented(self, epoch: int) -> np.ndarray:
        positions = np.arange(min(_SHOWN, len(self.train) // self.pass_multiple * self.pass_multiple))
        views, _ = network_inputs(self.train, self.train.batch_at(epoch, positions))
        return self.model.preprocessing.denormalize(views[0])

    def _validation_pixels(self, indices: np.ndarray) -> np.ndarray:
        """Of those that can be read."""
        return self.val.load(indices)["images"].numpy()

    def sheets(self, epoch: int) -> dict[str, np.ndarray]:
        shown = self._validation_pixels(self.val.samples.spread(_SHOWN))
        return {"train/images": grid(list(self._augmented(epoch))), "val/images": grid(list(shown))}

    def _heat_map(self, pixels: np.ndarray, network: nn.Module) -> dict[str, str]:
        images = on_device(pixels[None], next(network.parameters()).device)
        try:
            heat = heat_of(self.model, network, images)
        except RuntimeError:  # as of an RNN under cuDNN, which has no gradient in evaluation; the run is whole without
            return {}
        return {} if heat is None else {"heat_map": thumbnail(overlaid(pixels, heat[0].cpu().numpy()))}

    def for_report(self, outputs: Outputs, network: nn.Module | None) -> dict[str, Any]:
        """`network` has the weights that gave `outputs`, for the heat maps."""
        objective = self.model.objective
        mistakes = [
            {
                "image": thumbnail(image),
                **({} if network is None else self._heat_map(image, network)),
                "path": self.val.samples.name(int(outputs["indices"][row])),
                **objective.mistake(outputs, row),
            }
            for row in objective.worst_rows(outputs)[:_SHOWN]
            for image in self._validation_pixels(outputs["indices"][[row]])
        ]
        return {"mistakes": mistakes, "augmented": [thumbnail(image) for image in self._augmented(epoch=0)]}

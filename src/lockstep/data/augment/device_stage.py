"""The part of augmentation that runs by batch, on the device that trains."""

from typing import Any

import torch

from lockstep.data.augment.colour import jitter_batch, jitter_factors, jitters
from lockstep.data.augment.mixing import mix
from lockstep.data.augment.occlusion import cutout, erase
from lockstep.data.batches import Batch, TrainImages, split_positions
from lockstep.tensors import on_device


def _normalized(data: TrainImages, images: torch.Tensor, place: dict[str, Any], *, is_clean: bool) -> torch.Tensor:
    augment = data.augment
    if jitters(augment) and not data.jitters_in_workers and not is_clean:
        factors = on_device(jitter_factors(augment, **place), images.device)
        planes = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        images = jitter_batch(planes, factors, with_hue=augment.hue > 0).permute(0, 2, 3, 1)
    inputs = data.preprocessing.normalize(images)
    if augment.reprob and not (is_clean and augment.resplit):
        erase(inputs, augment, **place)
    return inputs


def _views_of_splits(data: TrainImages, batch: Batch) -> list[torch.Tensor]:
    views = []
    for split, images in enumerate(batch["images"].chunk(data.augment.splits)):
        place = {"seed": data.seed, "epoch": batch["epoch"], "positions": split_positions(batch["positions"], split)}
        inputs = _normalized(data, images, place, is_clean=split == 0)
        views.append(cutout(inputs, data.augment.cutout, view=0, **place) if data.augment.cutout else inputs)
    return views


def network_inputs(data: TrainImages, batch: Batch) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The views to pass through the network (several with splits or dual cutout), and the unsmoothed targets."""
    augment = data.augment
    targets = data.targets_of(batch["labels"])
    if augment.aug_splits:
        return _views_of_splits(data, batch), targets
    place = {"seed": data.seed, "epoch": batch["epoch"], "positions": batch["positions"]}  # what every draw depends on
    inputs = _normalized(data, batch["images"], place, is_clean=False)
    mixing_has_ended = 0 < augment.mixup_off_epoch <= batch["epoch"] // data.epoch_repeats
    if augment.mixes and not mixing_has_ended:
        inputs, targets = mix(inputs, targets, augment, **place)
    if not augment.cutout:
        return [inputs], targets
    return [cutout(inputs, augment.cutout, view=view, **place) for view in range(augment.views)], targets

"""The part of augmentation that runs by batch, on the device that trains."""

import torch

from lockstep.data.augment.colour import jitter_batch, jitter_factors, jitters
from lockstep.data.augment.mixing import mix
from lockstep.data.augment.occlusion import cutout, erase
from lockstep.data.batches import Batch, TrainImages
from lockstep.tensors import on_device


def network_inputs(data: TrainImages, batch: Batch) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The views to pass through the network (two with dual cutout), and the unsmoothed targets."""
    augment = data.augment
    images = batch["images"]
    epoch = batch["epoch"]
    place = {"seed": data.seed, "epoch": epoch, "positions": batch["positions"]}  # what every draw depends on
    if jitters(augment) and not data.jitters_in_workers:
        factors = on_device(jitter_factors(augment, **place), images.device)
        planes = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        images = jitter_batch(planes, factors, with_hue=augment.hue > 0).permute(0, 2, 3, 1)
    inputs = data.preprocessing.normalize(images)
    targets = data.targets_of(batch["labels"])
    if augment.reprob:
        erase(inputs, augment, **place)
    mixing_has_ended = 0 < augment.mixup_off_epoch <= epoch
    if augment.mixes and not mixing_has_ended:
        inputs, targets = mix(inputs, targets, augment, **place)
    if not augment.cutout:
        return [inputs], targets
    return [cutout(inputs, augment.cutout, view=view, **place) for view in range(augment.views)], targets

"""The part of augmentation that runs by batch, on the device that trains."""

import torch

from lockstep.data.augment.colour import jitter_batch, jitter_factors, jitters
from lockstep.data.augment.mixing import mix
from lockstep.data.augment.occlusion import cutout, erase
from lockstep.data.batches import Batch, TrainImages
from lockstep.tensors import on_device


def network_inputs(data: TrainImages, batch: Batch) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The views to pass through the network (two with dual cutout), and unsmoothed (B, classes) targets."""
    a, images, labels = data.augment, batch["images"], batch["labels"]
    where = (data.seed, batch["epoch"], batch["positions"])
    if jitters(a) and not data.jitters_in_workers:
        factors = on_device(jitter_factors(a, *where), images.device)
        planes = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        images = jitter_batch(planes, factors, a.hue > 0).permute(0, 2, 3, 1)
    inputs = data.preprocessing.normalize(images)
    targets = inputs.new_zeros(len(labels), len(data.samples.classes)).scatter_(1, labels[:, None], 1.0)
    if a.reprob:
        erase(inputs, a, *where)
    if a.mixes and not 0 < a.mixup_off_epoch <= batch["epoch"]:
        inputs, targets = mix(inputs, targets, a, *where)
    if not a.cutout:
        return [inputs], targets
    return [cutout(inputs, a.cutout, *where, view) for view in range(1 if a.dual_cutout is None else 2)], targets

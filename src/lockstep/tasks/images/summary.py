"""The image task's lines for the start of the log."""

from collections.abc import Mapping
from typing import Any

from lockstep.config.resolved import Augmentation
from lockstep.config.settings import TrainSettings
from lockstep.data.batches import TrainImages
from lockstep.tasks.images import depth
from lockstep.tasks.images.objective import Objective
from lockstep.tasks.images.teacher import Teacher


def _origin(asked: TrainSettings, is_own_module: bool) -> str:
    if asked.initial_checkpoint:
        return f"from {asked.initial_checkpoint}"
    if asked.pretrained:
        return "pretrained"
    return "with the weights that it has" if is_own_module else "from scratch"


def _described(augmentation: Augmentation, crop_mode: str | None) -> str:
    if augmentation.transform:
        return augmentation.transform
    crops = {
        "resized": f"random resized crop {augmentation.scale}",
        "pad": f"shifts of {augmentation.pad} px",
        "center": "centre crop",
    }
    if fitting := {"squash": "stretched to fit", "border": "in a border"}.get(crop_mode or ""):
        crops |= {"resized": f"margins trimmed at random {augmentation.scale}", "center": "whole"}
        return f"{fitting}, {crops[augmentation.crop]}, flip {augmentation.hflip:g}"
    return f"{crops[augmentation.crop]}, flip {augmentation.hflip:g}"


def summary_of(
    asked: TrainSettings,
    images: TrainImages,
    objective: Objective,
    *,
    counts: tuple[int, int],
    teacher: Teacher | None,
    choices: Mapping[str, Any],
    is_own_module: bool,
) -> dict[str, str]:
    """`counts` has those of the labelled training images and of the validation images."""
    labelled, held = counts
    preprocessing = images.preprocessing
    summary = {
        "model": f"{asked.model}, {_origin(asked, is_own_module)}",
        "data": f"{labelled:,} training and {held:,} validation samples, {len(objective.classes):,} {objective.noun}",
        "images": f"{preprocessing.size}, {_described(images.augment, asked.crop_mode)}, cache {choices['cache']}",
    }
    if preprocessing.intensity:
        summary["intensity"] = depth.described(preprocessing.intensity)
    if teacher:
        more = f", and {len(images) - labelled:,} unlabelled images" if asked.unlabelled else ""
        summary["teacher"] = f"{' '.join(asked.kd_model_name)}, at a weight of {teacher.weight:g}{more}"
    if choices["loss"]:
        summary["loss"] = choices["loss"]
    if choices["shard_block"]:
        summary["sampler"] = f"shuffled within blocks of {choices['shard_block']:,} shards"
    if asked.sampler == "balanced":
        by = "each image's rarest label" if objective.label_kind.holds == "tags" else "class"
        summary["sampler"] = f"balanced: by {by}"
    return summary

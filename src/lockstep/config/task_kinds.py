"""The table of tasks. Whatever differs between them is in a row here, or in the module that the row names."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.config.fields import settings_of
from lockstep.config.settings import (
    AugmentSettings,
    DistillationSettings,
    FoldSettings,
    GroundingSettings,
    ModelSettings,
    SplitSettings,
)
from lockstep.support.errors import UsageError, suggestion


@dataclass(frozen=True, kw_only=True)
class TaskKind:
    module: str
    """Has `create_task`. It is imported when needed."""
    opener: str | None = None
    """The module that has `open_model`, if the task's model folders can be used."""
    objective: str | None = None
    """For whole images, MODULE:CLASS of the `Objective` that says what their labels mean."""
    metric: str
    """The default of --eval-metric."""
    template: str = "any_task.html.jinja"
    """Its part of the report, in reporting/templates/."""
    flags: frozenset[str] = frozenset()
    """The settings that it takes, among those that not every task does. Those in no row are for every task."""
    required: Mapping[str, str] = field(default_factory=dict)
    """The settings that it cannot do without, and what to give for each."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """In place of those on the fields."""
    losses: tuple[str, ...] = ()
    """The names that --loss takes."""
    has_several_columns: bool = False
    """Whether its labels may come from several columns."""
    named_after: str = "task"
    """The setting that names a default run folder."""
    model_format: int = 2
    """The version of its model folders."""
    recipes: tuple[str, ...] = ()
    """Those to suggest to a user who gave its flags to another task."""

    def takes(self, name: str) -> bool:
        return name in self.flags or not any(name in kind.flags for kind in TASK_KINDS.values())


def _flags(*groups: type) -> frozenset[str]:
    return frozenset(name for group in groups for name in settings_of(group))


IMAGE_FLAGS = _flags(ModelSettings, AugmentSettings, SplitSettings, FoldSettings, DistillationSettings)
IMAGE_FLAGS -= {"num_classes", "class_map", "kd_temperature"}
IMAGE_FLAGS |= {"image_column", "label_column", "split_column", "group_column", "fold_column", "class_depth"}
IMAGE_FLAGS |= {"label_values", "label_pattern", "split_table", "exclude", "corrections", "bands"}
IMAGE_FLAGS |= {"layout", "cache_size", "loss", "aux_factor", "shard_block", "shard_cache_gb"}
_CLASS_FLAGS = IMAGE_FLAGS | {"num_classes", "class_map", "first_label", "literal_labels", "sampler", "smoothing"}
_CLASS_FLAGS |= {"kd_temperature"}
_BCE_FLAGS = frozenset({"bce_loss", "bce_sum", "bce_target_thresh"})

ImageTaskKind = functools.partial(
    TaskKind, module="lockstep.tasks.images.setup", opener="lockstep.tasks.images.use.inference", named_after="model"
)

TASK_KINDS = {
    "classification": ImageTaskKind(
        objective="lockstep.tasks.images.objectives.single_label:SingleLabel",
        metric="top1",
        template="classification.html.jinja",
        flags=_CLASS_FLAGS | _BCE_FLAGS | {"class_weights", "jsd_loss"},
        losses=("ce", "balanced"),
        model_format=1,
    ),
    "multilabel": ImageTaskKind(
        objective="lockstep.tasks.images.objectives.multi_label:MultiLabel",
        metric="map",
        template="multilabel.html.jinja",
        flags=_CLASS_FLAGS
        | _BCE_FLAGS
        | {"label_separator", "bce_pos_weight", "asl_gamma_pos", "asl_gamma_neg", "asl_clip"},
        defaults={"smoothing": 0.0},  # among many labels, smoothed negatives would outweigh the positives
        losses=("bce", "asl"),
        has_several_columns=True,
    ),
    "regression": ImageTaskKind(
        objective="lockstep.tasks.images.objectives.regression:Regression",
        metric="mae",
        template="regression.html.jinja",
        flags=IMAGE_FLAGS | {"huber_delta"},
        losses=("l2", "l1", "huber"),
        has_several_columns=True,
    ),
    "grounding": TaskKind(
        module="lockstep.tasks.grounding.task",
        opener="lockstep.tasks.grounding.task",
        metric="acc_iou50",
        template="grounding.html.jinja",
        flags=_flags(GroundingSettings) | {"img_size", "train_split", "val_split", "max_samples"},
        required={
            "detector": "a YOLOv3 weights file, or facebook/detr-resnet-50",
            "data": "a JSON file of annotations",
        },
        named_after="detector",
        model_format=1,
        recipes=("refclip-refcoco", "refclip-detr"),
    ),
}


def task_kind(name: str) -> TaskKind:
    if name not in TASK_KINDS:
        raise UsageError(
            f"Unknown task {name!r}.{suggestion(name, TASK_KINDS)} --task takes one of: {', '.join(TASK_KINDS)}. "
            "If a stored run names it, upgrade Lockstep."
        )
    return TASK_KINDS[name]

"""The table of tasks. Whatever differs between them is in a row here, or in the module that the row names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.config.fields import Formerly, settings_of
from lockstep.config.settings import (
    AugmentSettings,
    GroundingSettings,
    LossSettings,
    ModelSettings,
    SplitSettings,
    TrainSettings,
)
from lockstep.errors import UsageError, suggestion


@dataclass(frozen=True, kw_only=True)
class TaskKind:
    module: str
    """Has `create_task`, and `open_model` if the task's model folders can be used. It is imported when needed."""
    metric: str
    """The one of the task's metrics that best/, early stopping and pruning follow."""
    template: str = "any_task.html.jinja"
    """Its part of the report, in reporting/templates/."""
    flags: frozenset[str] = frozenset()
    """The settings that it takes, among those that not every task does. Those in no row are for every task."""
    required: Mapping[str, str] = field(default_factory=dict)
    """The settings that it cannot do without, and what to give for each."""
    named_after: str = "task"
    """The setting that names a default run folder."""
    model_format: int = 2
    """The version of its model folders. The first release would open any other task's of version 1 as grounding."""
    recipes: tuple[str, ...] = ()
    """Those to suggest to a user who gave its flags to another task."""

    def takes(self, name: str) -> bool:
        return name in self.flags or not any(name in kind.flags for kind in TASK_KINDS.values())

    @property
    def former_values(self) -> dict[str, Any]:
        """What a stored run of this task did, for each setting that it may be too old to hold."""
        return {
            name: formerly.value
            for name, setting in settings_of(TrainSettings).items()
            if (formerly := setting.mark(Formerly)) and self.takes(name)
        }


def _flags(*groups: type) -> frozenset[str]:
    return frozenset(name for group in groups for name in settings_of(group))


IMAGE_FLAGS = _flags(ModelSettings, AugmentSettings, LossSettings, SplitSettings)
IMAGE_FLAGS |= {"image_column", "label_column", "split_column", "class_depth", "first_label", "literal_labels"}
IMAGE_FLAGS |= {"layout", "reading", "cache_size"}

TASK_KINDS = {
    "classification": TaskKind(
        module="lockstep.tasks.images.single_label",
        metric="top1",
        template="classification.html.jinja",
        flags=IMAGE_FLAGS,
        named_after="model",
        model_format=1,
    ),
    "grounding": TaskKind(
        module="lockstep.tasks.grounding.setup",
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

"""Settings with nothing left open. `field()` takes away the inherited default, so none can be forgotten."""

from dataclasses import dataclass, field
from typing import Literal

from lockstep.config.settings import AugmentSettings, Interpolation, TrainSettings

Precision = Literal["no", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class Resolved(TrainSettings):
    """What a run does: built once, from what was asked and from the task's and the engine's choices.

    Only the settings of every task are narrowed. Those of one task stay None in a run of another.
    """

    task: str = field()
    output: str = field()
    epochs: int = field()
    batch_size: int = field()
    grad_accum_steps: int = field()
    val_batch_size: int = field()
    lr: float = field()
    weight_decay: float = field()
    warmup_epochs: float = field()
    mixed_precision: Precision = field()
    workers: int = field()
    threads: int = field()


@dataclass(frozen=True, kw_only=True)
class Augmentation(AugmentSettings):
    """`scale` is set if and only if the crop is "resized", and `pad` if and only if it is "pad"."""

    crop: Literal["resized", "pad", "center"] = field()
    hflip: float = field()
    train_interpolation: Interpolation | Literal["random"] = field()
    re_noise: Literal["image", "table"] = field()

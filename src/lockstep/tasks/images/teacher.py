"""Distillation: a frozen teacher, whose answers on the student's own augmented images are a second target."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import xxhash
from torch.nn import functional

from lockstep.config.commands import InferenceSettings
from lockstep.config.settings import TrainSettings
from lockstep.data.batches import EvalImages
from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.intensity import SIXTEEN_BITS, Bands, IntensityRange
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.samples import Samples, doubt
from lockstep.engine.protocol import Score
from lockstep.formats.ownership import is_trained_folder
from lockstep.nets.classifiers import Architecture, build_classifier, find_architecture, read_published_classes
from lockstep.nets.folder import read_config
from lockstep.nets.hf import TransformersNet
from lockstep.support.errors import UsageError, some
from lockstep.support.tensors import constant, to_channels_last
from lockstep.tasks.images.features import weights_digest
from lockstep.tasks.images.head_fit import HeadFit
from lockstep.tasks.images.loading import load_image_model, require_known_input
from lockstep.tasks.images.model import ImageModel, ensemble_of
from lockstep.tasks.images.objectives.base import Objective
from lockstep.tasks.registry import model_folders

_FLAG = "--kd-model-name"
_TRIED_FOR_DEPTH = 64
_FEWEST_LEVELS = 32  # of the student's 256, that the teacher's range must hold

Stretch = tuple[float, float]  # the factor and the shift from the student's shares of white to a teacher's


def _load_trained(names: tuple[str, ...], student: Objective) -> ImageModel:
    folders = [folder for name in names for folder in model_folders(name)]
    for folder in folders:
        if (task := read_config(folder)["task"]) != student.task:
            raise UsageError(f"{_FLAG} {folder} is for {task}, and this run for {student.task}. Give another teacher.")
    # --kd-temperature divides the raw logits, as in timm.
    settings = InferenceSettings(calibrated=False)
    members = [load_image_model(type(student), settings, folder=folder, own_module=None) for folder in folders]
    return members[0] if len(members) == 1 else ensemble_of(members, folders)


def _load_published(
    name: str, architecture: Architecture, student: ImageModel, train: EvalImages
) -> tuple[ImageModel, HeadFit | None]:
    """If its own head lacks the student's classes, it gets a new one, and the means to fit that."""
    require_known_input(architecture, _FLAG)
    classes, names = read_published_classes(architecture)
    knows_classes = student.objective.label_kind.holds == "class" and set(student.objective.classes) <= set(classes)
    # Numbers are all that is known of some models' classes, and those say nothing of what they mean.
    keeps_head = knows_classes and not all(name.isdecimal() for name in student.objective.classes)
    objective = type(student.objective)(classes, names) if keeps_head else student.objective
    if not keeps_head:
        architecture = architecture.with_towers_pooling()
    own = Preprocessing.from_timm(architecture.data_config)
    if own.shape[2] != student.preprocessing.shape[2]:
        raise UsageError(f"{_FLAG} {name} takes RGB, and the images have other bands. Train it on them, and give that.")
    preprocessing = dataclasses.replace(own, intensity=student.preprocessing.intensity)
    fitted = architecture.fitted(preprocessing.size, pretrained=True)
    network = build_classifier(fitted, len(objective.classes), pretrained=True)
    if keeps_head and isinstance(network, TransformersNet):
        network.require_published_head(name)
    model = ImageModel(network=network, preprocessing=preprocessing, objective=objective)
    if keeps_head:
        return model, None
    if not objective.linear_fits or not model.head.is_linear:
        raise UsageError(f"{_FLAG} {name} lacks this data's {objective.noun}. Train it on them, and give that run.")
    images = dataclasses.replace(train, preprocessing=preprocessing)
    body = ascii((fitted.name, fitted.arguments)) if train.shrunk else None
    groups = np.arange(len(images))
    return model, HeadFit(model=model, train=images, groups=groups, class_weights=None, body=body, is_final=True)


def _depths(samples: Samples) -> set[bool]:
    """Whether each of a few images has over 8 bits."""
    found = set()
    for index in samples.spread(_TRIED_FOR_DEPTH):
        with contextlib.suppress(Unreadable):
            found.add(read_picture(samples.read, index, intensity=SIXTEEN_BITS).values is not None)
    return found


def _stretch(student: IntensityRange | None, teacher: IntensityRange | None, train: EvalImages) -> Stretch | None:
    """None if the teacher would read the images to the same bytes. No range touches those of 8 bits."""
    has_bands = isinstance(student, Bands) or isinstance(teacher, Bands)
    if has_bands and teacher != student:
        raise UsageError(f"The teacher takes other bands or ranges. Give {_FLAG} a run on these images and --bands.")
    if teacher is None or teacher == student or True not in (depths := _depths(train.samples)):
        return None
    if student and depths == {True}:
        width = student.high - student.low
        if 256 * (min(student.high, teacher.high) - max(student.low, teacher.low)) / width >= _FEWEST_LEVELS:
            return width / (teacher.high - teacher.low), (student.low - teacher.low) / (teacher.high - teacher.low)
    doubt(
        f"The teacher learned from values of {teacher} as black to white, and this run's images cannot be converted to "
        f"that from their own range. Give --intensity-range {teacher.low:.10g} {teacher.high:.10g}, or a teacher that "
        "was trained on such images."
    )
    return None


def _convert_inputs(
    inputs: torch.Tensor, source: Preprocessing, target: Preprocessing, stretch: Stretch | None
) -> torch.Tensor:
    """A network's inputs, as those of another."""

    def statistics(preprocessing: Preprocessing) -> list[torch.Tensor]:
        pair = (preprocessing.mean, preprocessing.std)
        return [constant(values, inputs.device).float()[:, None, None] for values in pair]

    mean, std = statistics(source)
    shares = inputs * std + mean
    if stretch:
        shares = (shares * stretch[0] + stretch[1]).clamp(0, 1)
    if shares.shape[2:] != target.size:
        shares = functional.interpolate(shares, tuple(target.size), mode="bilinear", antialias=True)
    return target.normalize(255 * shares.expand(-1, target.shape[2], -1, -1).permute(0, 2, 3, 1))


@dataclass(frozen=True, kw_only=True)
class Teacher:
    model: ImageModel
    student: ImageModel
    order: tuple[int, ...]  # the teacher's output for each of the student's
    stretch: Stretch | None
    head_fit: HeadFit | None
    temperature: float
    task_weight: float
    weight: float

    @classmethod
    def of(cls, asked: TrainSettings, student: ImageModel, train: EvalImages) -> Self | None:
        names = asked.kd_model_name
        if not names:
            return None
        head_fit = None
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # a new head is part of the fingerprint
            others = [name for name in names if not is_trained_folder(Path(name))]
            if not others:
                model = _load_trained(names, student.objective)
                intensity = model.preprocessing.intensity  # an ensemble's members share it
            elif len(names) == 1:
                architecture = find_architecture(names[0])
                model, head_fit = _load_published(names[0], architecture, student, train)
                intensity = None if head_fit else Preprocessing.from_timm(architecture.data_config).intensity
            else:
                raise UsageError(f"Several teachers must be run or model folders, and {others[0]} is none. Check it.")
        place_of = {name: place for place, name in enumerate(model.objective.classes)}
        if lacking := [name for name in student.objective.classes if name not in place_of]:
            raise UsageError(
                f"{_FLAG} {' '.join(names)} lacks the {student.objective.noun} {some(lacking)}. Give a teacher that "
                "was trained on this data's, or a pretrained name."
            )
        # As in timm: a lone task weight leaves the rest to the teacher.
        task_weight = 1.0 if asked.task_loss_weight is None else asked.task_loss_weight
        weight = 1.0 if asked.task_loss_weight is None else 1 - task_weight
        if asked.channels_last:
            to_channels_last(model.network)
        return cls(
            model=model,
            student=student,
            order=tuple(place_of[name] for name in student.objective.classes),
            stretch=_stretch(student.preprocessing.intensity, intensity, train),
            head_fit=head_fit,
            temperature=asked.kd_temperature,
            task_weight=task_weight,
            weight=weight if asked.distill_loss_weight is None else asked.distill_loss_weight,
        )

    @property
    def fingerprint(self) -> str:
        """Take it before `prepare`, whose last bits depend on the hardware."""
        inputs = ascii([part.preprocessing for part in self.model.parts])
        return xxhash.xxh3_128_hexdigest((inputs + weights_digest(self.model.network)).encode())

    def prepare(self, score: Score) -> None:
        if self.head_fit:
            self.head_fit.assign(self.head_fit.prepare(score)[0], "the teacher's")

    @torch.no_grad()
    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        """Of the student's inputs, and in the student's terms."""
        source = self.student.preprocessing
        each = [_convert_inputs(inputs, source, part.preprocessing, self.stretch) for part in self.model.parts]
        order = constant(self.order, inputs.device).long()
        return self.student.objective.from_teacher(self.model.objective, self.model.logits_of_each(each), order)

    def loss(self, task_loss: torch.Tensor, logits: torch.Tensor, taught: torch.Tensor) -> dict[str, torch.Tensor]:
        """`logits` may be of several views, one after another."""
        repeated = taught.repeat(len(logits) // len(taught), 1)
        distill_loss = self.student.objective.distance(logits.float(), repeated, self.temperature)
        return {"loss": self.task_weight * task_loss + self.weight * distill_loss, "distill_loss": distill_loss}

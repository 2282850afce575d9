"""The task of every model that gives one row of outputs for a whole image."""

import contextlib
import copy
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils.imports import get_torch_accelerator_backend
from torch import nn

from lockstep.config.objects import describe_value
from lockstep.config.settings import DEFAULT_TASK
from lockstep.data.augment.device_stage import network_inputs
from lockstep.data.batches import EvalImages, TrainImages
from lockstep.data.history import RunHistory
from lockstep.data.identity import review_contents
from lockstep.data.intensity import write_intensity
from lockstep.data.samples import Samples
from lockstep.engine.protocol import (
    GROUP,
    Batch,
    Forward,
    Gather,
    Inputs,
    Metric,
    MetricFailure,
    Needs,
    Outputs,
    Score,
    Task,
    Validation,
)
from lockstep.formats.ownership import FAMILIAR, WEIGHTS
from lockstep.nets.classifiers import OWN_MODULE, Architecture
from lockstep.nets.folder import TRANSFORMERS, write_model
from lockstep.nets.heads import heads
from lockstep.nets.hf import TransformersNet
from lockstep.nets.library_view import LibraryView, read_weights
from lockstep.nets.tfnas import adapt_config
from lockstep.support.errors import UsageError, brief, some
from lockstep.support.tensors import on_device
from lockstep.tasks.card import model_card
from lockstep.tasks.images.depth import card_facts
from lockstep.tasks.images.features import (
    MOST_TRAINING_IMAGES,
    MOST_VALIDATION_IMAGES,
    Familiar,
    at_most,
    features_of,
    rows_of,
)
from lockstep.tasks.images.gallery import Gallery
from lockstep.tasks.images.head_fit import HeadFit
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.network import last_layers, without_split_norms
from lockstep.tasks.images.objectives.base import Objective, TrainingLoss
from lockstep.tasks.images.stand_ins import StandIn, Unvalidated
from lockstep.tasks.images.teacher import Teacher
from lockstep.tasks.images.training_data import favour_new_images

_KEYS_OF_RECORDS = (
    *("split", "step", "epoch", "lr", "images_per_s", "data_wait"),
    *("samples", "skipped", "train_overlap", "seconds"),
)

_PIXELS_TO_INITIALIZE_FROM = 2**20
_STREAMED_FOR_EACH_FAMILIAR = 20
_FEWEST_STREAMED = 20
_SEEN_FOR_EACH_FAMILIAR = 8  # samples in training, which each cost three times as much
_FEWEST_FAMILIAR = 64
_FEATURES = "features"
_USE_WITH_TIMM = """```python
import timm

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # or "hf-hub:USER/REPO"
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
```

"""
_USE_AS_A_PIPELINE = """```python
from transformers import pipeline

print(pipeline("image-classification", "FOLDER")("photo.jpg"))  # or "USER/REPO"
```

"""
_USE_WITH_TRANSFORMERS = """```python
from transformers import AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained("FOLDER")  # or "USER/REPO"
```

No processor of transformers prepares its input. `preprocessing` in config.json says how to. Repeat grey as 3 channels.

"""
_USE_WITHOUT_TIMM = """Its head takes the features of several depths, so plain timm cannot load it. To serve it without
Lockstep, write it as ONNX with `lockstep export --checkpoint FOLDER`.

"""
_USE = "```bash\nlockstep predict --checkpoint FOLDER photo.jpg\n```"
_USE_WITH_OWN_MODULE = '```python\nlockstep.load("FOLDER", model=your_module).predict("photo.jpg")\n```'


def _refusal(outputs: torch.Tensor, targets: torch.Tensor, error: Exception) -> str:
    return (
        f"must take the outputs, {describe_value(outputs)}, and then the targets, {describe_value(targets)}. "
        f"It raised {type(error).__name__}: {brief(error)}"
    )


class OwnLoss:
    """Takes the objective's targets, and hands them on in the form that the caller expects."""

    def __init__(self, function: Any, objective: Objective, *, is_mixed: bool, on_gpu: bool) -> None:
        self._device = torch.device(get_torch_accelerator_backend()[0] if on_gpu else "cpu")
        self._objective = objective
        self._is_mixed = is_mixed
        self._function = function
        self.modules: list[nn.Module] = []  # those that have to be on the network's device
        if isinstance(function, nn.Module):
            if trained := [name for name, parameter in function.named_parameters() if parameter.requires_grad]:
                raise UsageError(
                    f"loss= must have nothing to train, and has the parameter {trained[0]}, which no optimizer would "
                    "see. Move it into the model, or call requires_grad_(False) on the loss."
                )
            self._function = copy.deepcopy(function).cpu()
            self.modules.append(self._function)

    def __call__(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if logits.is_cpu and not self.modules:
            # A GPU run's trial pass is on the CPU, and a plain function may hold tensors that are on the GPU.
            logits = logits.to(self._device)
            targets = targets.to(self._device)
        given = self._objective.targets_for_caller(targets, self._is_mixed)
        return self._function(self._objective.outputs_for_caller(logits), given).reshape(())

    def check(self, labels: torch.Tensor) -> None:
        """Tries it on the device that will train, since a function may hold tensors that are there already."""
        function = copy.deepcopy(self._function).to(self._device) if self.modules else self._function
        targets = self._objective.targets(labels.to(self._device))
        logits = torch.zeros_like(targets, requires_grad=True)
        given = self._objective.targets_for_caller(targets, self._is_mixed)
        try:
            loss = function(logits, given)
        except Exception as error:
            raise UsageError(f"loss= {_refusal(logits, given, error)}") from error
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise UsageError(
                f"loss= must give a Tensor of one number, the batch's mean. It gave {describe_value(loss)}."
            )
        if not loss.requires_grad:
            raise UsageError(
                "loss= must give a Tensor that has a gradient, and gave one that is cut off from the outputs."
            )


def _compute_own_metric(name: str, function: Callable[..., Any], outputs: Outputs) -> float:
    logits = torch.tensor(outputs["logits"])
    labels = torch.tensor(outputs["label"])
    try:
        score = function(logits, labels)
    except Exception as error:
        raise MetricFailure(f"metrics[{name!r}] {_refusal(logits, labels, error)}") from error
    try:
        return float(score)
    except (TypeError, ValueError, RuntimeError):
        raise MetricFailure(f"metrics[{name!r}] must give one number, and gave {describe_value(score)}.") from None


def own_metrics(functions: Mapping[str, Callable[..., Any]], built_in: Sequence[Metric]) -> list[Metric]:
    """They read the outputs "logits" and "label". One may take the place of a minor metric."""
    taken = {*_KEYS_OF_RECORDS, *(metric.name for metric in built_in if not metric.is_minor)}
    for name in functions:
        if name in taken or name.startswith("ema_"):
            raise UsageError(f"metrics= cannot add {name!r}, a name that the records already use. Choose another.")
    return [
        Metric(name, name, functools.partial(_compute_own_metric, name, function))
        for name, function in functions.items()
    ]


@dataclass(kw_only=True)
class ImageTask(Task):
    model: ImageModel
    architecture: Architecture
    history: RunHistory
    training_images: TrainImages
    unaugmented_images: EvalImages  # the labelled ones of those
    validation_images: EvalImages
    training_loss: TrainingLoss
    own_loss: OwnLoss | None  # is also inside `training_loss`
    own_metrics: Sequence[Metric]
    draws_heat_maps: bool
    starts_untrained: bool
    favours_new_images: bool
    starts_as_a_model: bool = dataclasses.field()
    head_fit: HeadFit | None
    stand_in: StandIn | None
    teacher: Teacher | None
    shared_samples: Sequence[Samples]
    needs: Needs
    summary: Mapping[str, str] = dataclasses.field()
    choices: Mapping[str, Any] = dataclasses.field()

    def __post_init__(self) -> None:
        self.network = self.model.network
        self.image_size = self.model.preprocessing.size.side
        self.metrics = list(
            {metric.name: metric for metric in (*self.model.objective.metrics, *self.own_metrics)}.values()
        )
        self.validates_weights = self.stand_in is None
        self._update_marks()
        self._probed: dict[str, Outputs] = {}  # each split's features, where no training changes them
        self._standardized_layers = self._find_standardized_layers()
        self._gallery = Gallery(self.model, self.train_data, self.val_data, self.needs.pass_multiple)
        self._keeps_features = self.model.has_features and len(self.val_data) <= MOST_VALIDATION_IMAGES
        self._keeps_features &= self.validates_weights
        self._best_network: nn.Module | None = None
        self._familiar: dict[int, bytes] = {}  # by the step of the weights
        self.frozen = (
            *(self.own_loss.modules if self.own_loss else ()),
            *(self.stand_in.networks if self.stand_in else ()),
        )
        self.fingerprint = self.train_data.samples.fingerprint + self.val_data.samples.fingerprint
        if self.teacher:
            self.frozen = (*self.frozen, self.teacher.model.network)
            self.fingerprint += self.teacher.fingerprint
            self.also_fingerprinted = " Or the teacher (--kd-model-name) or the images of --unlabelled have."

    def _update_marks(self) -> None:
        """A stand-in's is not in the history, since it does not hold for `evaluate` on the same images."""
        self.marks = (*self.history.record.marks, *([self.stand_in.mark] if self.stand_in else []))

    def _find_standardized_layers(self) -> list[str]:
        """The last ones of a library's network that gives numbers, if their weights can take on the units."""
        model = self.model
        if model.objective.label_kind.holds != "numbers" or self.architecture.family not in ("timm", TRANSFORMERS):
            return []
        if model.has_depths:
            return []
        if model.has_features and model.head.is_linear:
            return [model.head.name]
        with contextlib.suppress(UsageError):
            shape = {"channels": model.preprocessing.channels, "size": model.preprocessing.size}
            layers = last_layers(model.network.eval(), **shape, width=len(model.objective.classes))  # type: ignore[arg-type]
            return layers if all(model.network.get_submodule(name).bias is not None for name in layers) else []
        return []

    @property
    def train_data(self) -> TrainImages:
        return self.training_images

    @property
    def val_data(self) -> EvalImages:
        return self.validation_images

    def shared_fingerprint(self) -> str:
        return "".join(samples.fingerprint for samples in self.shared_samples)

    def review_data(self, before: Mapping[str, str]) -> Mapping[str, str]:
        return review_contents([self.unaugmented_images.samples, self.val_data.samples], before)

    def inheritance(self, kept: Sequence[Any] | None) -> Sequence[Any]:
        if kept:
            self.history.restore(kept)
            self._update_marks()
        if self.favours_new_images:  # only now does a resumed run know them
            self.train_data.order = favour_new_images(self.train_data.samples, self.history)
        return self.history.inherited

    def train_overlap(self, indices: np.ndarray) -> int:
        return len(indices) if isinstance(self.stand_in, Unvalidated) else self.history.overlap.count(indices)

    def head_parameters(self) -> list[str]:
        return self.model.head_parameters()

    def prepare(self, score: Score) -> None:
        if self.teacher:
            self.teacher.prepare(score)

    def initialize(self, score: Score) -> None:
        self._derive_first_layer()
        if self.head_fit is None:
            return
        heads, trained = self.head_fit.prepare(score)
        self.head_fit.assign(heads)
        if not self.head_fit.is_final:
            return
        self.left_out = self.head_fit.unreadable(trained)
        self._probed = {"training": trained}
        if self.stand_in:
            self.stand_in.adopt(heads)
        else:
            self._probed["validation"] = features_of(
                self.model,
                self.val_data,
                np.arange(len(self.val_data)),
                score=score,
                title="validation features",
                body=self.head_fit.body,
            )

    def prepare_validation(self, network: nn.Module, score: Score) -> None:
        if self.stand_in:
            self.stand_in.prepare(network, score)

    def _derive_first_layer(self) -> None:
        """Some networks, such as FastNet, take it from the images."""
        initialize_from = getattr(self.network, "initialize_from", None)
        if initialize_from and self.starts_untrained:
            samples = self.unaugmented_images.samples
            count = max(_PIXELS_TO_INITIALIZE_FROM // self.image_size**2, 8)
            examples = EvalImages(samples, self.model.preprocessing).load(samples.spread(count))
            initialize_from(self.model.preprocessing.normalize(examples["images"]))

    def inputs(self, batch: Batch) -> Inputs:
        views, targets = network_inputs(self.train_data, batch)
        self.training_loss.move_to(targets.device)
        if self.teacher is None:
            return {"views": views, "targets": targets}
        taught = self.teacher.logits(views[0])
        if len(self.train_data) > len(self.unaugmented_images):
            known, unknown_shares = targets.chunk(2, dim=1)
            targets = known + unknown_shares * self.model.objective.targets_from_teacher(taught)
        return {"views": views, "targets": targets, "taught": taught}

    def loss(self, network: Forward, inputs: Inputs, gather: Gather) -> dict[str, torch.Tensor]:
        if self.teacher is None:
            return self.training_loss(network, inputs["views"], inputs["targets"])
        outputs = []

        def noting(views: torch.Tensor) -> Any:
            outputs.append(network(views))
            return outputs[0]

        values = self.training_loss(noting, inputs["views"], inputs["targets"])
        return values | self.teacher.loss(values["loss"], heads(outputs[0])[0], inputs["taught"])

    def blank_loss(self, network: Forward, count: int, device: torch.device) -> torch.Tensor:
        self.training_loss.move_to(device)
        pixels = torch.zeros(count, *self.model.preprocessing.shape, device=device)
        views = [self.model.preprocessing.normalize(pixels)] * self.train_data.augment.views
        targets = torch.zeros(count, len(self.model.objective.classes), device=device)
        return self.training_loss(network, views, targets)["loss"]

    def _logits(self, network: Forward, batch: Batch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """With the features, if `conclude` will want them all."""
        if self.stand_in and (logits := self.stand_in.logits(batch)) is not None:
            return logits, {}
        features = rows_of(self._probed.get("validation"), batch["indices"])
        if features is not None and isinstance(network, nn.Module):
            return self.model.head.outputs(network, on_device(features, batch["images"].device)), {}
        if not self._keeps_features:
            return self.model.logits(network, batch["images"]), {}
        logits, heard = self.model.logits_and_features(network, batch["images"])
        return logits, {_FEATURES: heard}

    def score(self, network: Forward, batch: Batch) -> dict[str, torch.Tensor]:
        objective = self.model.objective
        logits, outputs = self._logits(network, batch)
        outputs |= objective.per_sample(logits, batch["labels"])
        if self.own_loss:  # each sample is given its batch's mean
            outputs["loss"] = self.own_loss(logits, objective.targets(batch["labels"])).repeat(len(logits))
        if self.own_metrics:
            outputs |= {"logits": objective.outputs_for_caller(logits), "label": batch["labels"]}
        return outputs

    def complete(self, outputs: Outputs) -> Outputs:
        return self.model.objective.complete(outputs | {GROUP: self.history.val_groups[outputs["indices"]]})

    def baseline(self, outputs: Outputs) -> Outputs | None:
        return self.model.objective.baseline(outputs)

    def verdict(self, outputs: Outputs) -> list[str]:
        return self.model.presenter.verdict(outputs)

    def fit_to_validation(self, outputs: Outputs) -> dict[str, Any]:
        objective = self.model.objective
        return (
            objective.assume_fit() if isinstance(self.stand_in, Unvalidated) else objective.fit_to_validation(outputs)
        )

    def held_out(self, outputs: Outputs) -> tuple[Outputs, list[str]]:
        samples = self.val_data.samples
        indices = outputs["indices"]
        kept = {name: values for name, values in outputs.items() if name != _FEATURES}
        return kept | {"indices": samples.rows[indices]}, [samples.name(index) for index in indices]

    def _count_familiar(self, images: EvalImages, most: int) -> int:
        if images.samples.store.is_streamed:  # they are fetched once more for this
            return min(most, max(len(images) // _STREAMED_FOR_EACH_FAMILIAR, _FEWEST_STREAMED))
        return most

    def conclude(self, network: nn.Module, best: Validation, outputs: Outputs, score: Score) -> None:
        self._best_network = network
        model = dataclasses.replace(self.model, network=network)
        if not self.model.has_features:
            return

        def features(images: EvalImages, known: Outputs | None, most: int, title: str) -> Outputs:
            if known is not None:
                rows = np.isin(known["indices"], at_most(images, most))
                return {name: known[name][rows] for name in (_FEATURES, "indices")}
            chosen = at_most(images, self._count_familiar(images, most))
            return features_of(model, images, chosen, score=score, title=title, body=None)

        most = MOST_TRAINING_IMAGES
        if not self._probed:  # a short run must not spend its time here
            seen = self.train_data.epochs * len(self.train_data)
            most = min(most, max(seen // _SEEN_FOR_EACH_FAMILIAR, _FEWEST_FAMILIAR, 2 * len(model.objective.names)))
        trained = features(self.unaugmented_images, self._probed.get("training"), most, "training features")
        if self.stand_in:
            familiar = Familiar.of_groups(trained[_FEATURES], self.history.train_groups[trained["indices"]])
        else:
            known = outputs if _FEATURES in outputs else self._probed.get("validation")
            held = features(self.val_data, known, MOST_VALIDATION_IMAGES, "validation features")
            familiar = Familiar.of(trained[_FEATURES], held[_FEATURES])
        self._familiar = {best.step: familiar.to_bytes()}

    def _card(self, validation: Validation, view: LibraryView) -> str:
        objective = self.model.objective
        classes = objective.classes
        mirrored = ", each averaged with its mirror image" if self.model.tta else ""
        facts = {
            objective.noun.capitalize(): f"{len(classes):,}: {some(classes, 20)}",
            "Input": " x ".join(map(str, self.model.preprocessing.to_timm()["input_size"])),
            **card_facts(self.model.preprocessing.intensity),
            "Training images": f"{len(self.unaugmented_images):,}",
            "Validation images": f"{len(self.val_data) - validation.skipped:,}{mirrored}",
        }
        metadata = {"pipeline_tag": "image-classification", "tags": ["image-classification", "lockstep"]}
        if objective.task != DEFAULT_TASK:
            metadata = {"tags": [objective.task, "lockstep"]}  # the Hub's widget would take a softmax
        use = _USE
        note = "" if self._standardized_layers else objective.note_on_outputs
        if self.model.has_depths:
            use = _USE_WITHOUT_TIMM + _USE
        elif self.architecture.family == "timm":
            metadata["library_name"] = "timm"
            use = _USE_WITH_TIMM + note + _USE
        elif view.prefix:
            metadata["library_name"] = TRANSFORMERS
            use = (_USE_AS_A_PIPELINE if view.processor else _USE_WITH_TRANSFORMERS) + note + _USE
        elif self.architecture.family == OWN_MODULE:
            use = _USE_WITH_OWN_MODULE
        name = self.architecture.name
        return model_card(name, metadata=metadata, facts=facts, validation=validation, metrics=self.metrics, use=use)

    def _view_for_library(self, state: Mapping[str, torch.Tensor]) -> LibraryView:
        objective = self.model.objective
        preprocessing = self.model.preprocessing
        view = LibraryView()
        if isinstance(self.network, TransformersNet):
            view = self.network.view_for_library(
                state, preprocessing.to_timm(), classes=objective.classes, problem=objective.problem_type
            )
        if preprocessing.intensity and not preprocessing.intensity.is_implied:
            view = dataclasses.replace(view, processor=None)
        layers = self._standardized_layers
        return view.in_own_units(state, layers, objective.to_config()) if layers else view

    def read_saved(self, folder: Path) -> dict[str, torch.Tensor]:
        return read_weights(folder / WEIGHTS)

    def save(self, folder: Path, state: Mapping[str, torch.Tensor], validation: Validation) -> None:
        model = self.model
        classes = model.objective.classes
        intensity = model.preprocessing.intensity
        config = {
            "task": model.objective.task,
            **validation.to_config(),
            **model.objective.to_config(),
            "tta": model.tta,
            "label_ids": model.objective.label_ids,
            **write_intensity(intensity),
            **self.architecture.to_config(model.preprocessing.to_timm(), classes),
            **self.history.record.to_config(),
        }
        if self.architecture.family == "tfnas":
            layers = adapt_config(self.architecture.arguments["config"], len(classes), model.preprocessing.channels)
            (folder / "model.config").write_text(json.dumps(layers, indent=4))
        if familiar := self._familiar.get(validation.step):
            (folder / FAMILIAR).write_bytes(familiar)
        if self.train_data.augment.aug_splits:
            state = without_split_norms(state)
        view = self._view_for_library(state)
        write_model(
            folder,
            state,
            config=config,
            card=self._card(validation, view),
            view=view,
            needs_range=bool(intensity and not intensity.is_implied),
        )

    def pictures(self, outputs: Outputs, epoch: int) -> dict[str, np.ndarray]:
        return self._gallery.sheets(epoch)

    @property
    def _draws_heat_maps(self) -> bool:
        """Not for a stand-in's mistakes, which the served network need not make."""
        return self.draws_heat_maps and self.validates_weights

    def findings(self, outputs: Outputs) -> dict[str, Any]:
        objective = self.model.objective
        return {
            **self.model.presenter.details(outputs),
            **self.model.presenter.for_plots(outputs),
            "classes": objective.names,
            **self._gallery.for_report(outputs, self._best_network if self._draws_heat_maps else None),
        }

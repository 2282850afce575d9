"""The task of every model that gives one row of outputs for a whole image."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep.config.settings import DEFAULT_TASK
from lockstep.data.augment.device_stage import network_inputs
from lockstep.data.batches import EvalImages, TrainImages
from lockstep.data.changes import reviewed
from lockstep.data.history import RunHistory
from lockstep.data.overlap import Sketch
from lockstep.engine.protocol import Batch, Forward, Gather, Inputs, Metric, Needs, Outputs, Scorer, Task, Validation
from lockstep.errors import some
from lockstep.nets.classifiers import OWN_MODULE, Architecture
from lockstep.nets.folder import EXTENDED_FORMAT, write_model
from lockstep.nets.tfnas import fitted_config
from lockstep.tasks.card import model_card
from lockstep.tasks.images.depth import card_facts, config_entries
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.objective import TrainingLoss
from lockstep.tasks.images.own_code import OwnLoss
from lockstep.tasks.pictures import grid, thumbnail

_SHOWN = 24
_PIXELS_TO_INITIALIZE_FROM = 2**20
_USE_WITH_TIMM = """```python
import timm

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # or "hf-hub:USER/REPO"
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
```

"""
_USE = "```bash\nlockstep predict --checkpoint FOLDER photo.jpg\n```"
_USE_WITH_OWN_MODULE = '```python\nlockstep.load("FOLDER", model=your_module).predict("photo.jpg")\n```'


@dataclass(kw_only=True)
class ImageTask(Task):
    model: ImageModel
    architecture: Architecture
    history: RunHistory
    training_images: TrainImages
    validation_images: EvalImages
    training_loss: TrainingLoss
    own_loss: OwnLoss | None  # is also inside `training_loss`
    own_metrics: Sequence[Metric]
    starts_untrained: bool
    pool_fingerprint: str = ""
    needs: Needs
    summary: Mapping[str, str] = dataclasses.field()
    choices: Mapping[str, Any] = dataclasses.field()

    def __post_init__(self) -> None:
        self.network = self.model.network
        self.image_size = self.model.preprocessing.size.side
        self.metrics = list(
            {metric.name: metric for metric in (*self.model.objective.metrics, *self.own_metrics)}.values()
        )
        self.frozen = self.own_loss.modules if self.own_loss else ()
        self.fingerprint = self.train_data.samples.fingerprint + self.val_data.samples.fingerprint

    @property
    def train_data(self) -> TrainImages:
        return self.training_images

    @property
    def val_data(self) -> EvalImages:
        return self.validation_images

    def review_data(self, before: Mapping[str, str]) -> Mapping[str, str]:
        return reviewed([self.train_data.samples, self.val_data.samples], before)

    def inheritance(self, kept: Sequence[Any] | None) -> Sequence[Any]:
        if kept:
            self.history.inherit(tuple(map(Sketch.from_json, kept)))
        return self.history.inherited

    def train_overlap(self, indices: np.ndarray) -> int:
        return self.history.overlap.count(indices)

    def initialize(self, score: Callable[[Scorer], Outputs]) -> None:
        """Some networks, such as FastNet, derive their first layer from the images."""
        initialize_from = getattr(self.network, "initialize_from", None)
        if initialize_from and self.starts_untrained:
            samples = self.train_data.samples
            count = max(_PIXELS_TO_INITIALIZE_FROM // self.image_size**2, 8)
            examples = EvalImages(samples, self.model.preprocessing).load(samples.spread(count))
            initialize_from(self.model.preprocessing.normalize(examples["images"]))

    def inputs(self, batch: Batch) -> Inputs:
        views, targets = network_inputs(self.train_data, batch)
        self.training_loss.move_to(targets.device)
        return {"views": views, "targets": targets}

    def loss(self, network: Forward, inputs: Inputs, gather: Gather) -> dict[str, torch.Tensor]:
        return self.training_loss(network, inputs["views"], inputs["targets"])

    def blank_loss(self, network: Forward, count: int, device: torch.device) -> torch.Tensor:
        self.training_loss.move_to(device)
        pixels = torch.zeros(count, *self.model.preprocessing.size, 3, device=device)
        views = [self.model.preprocessing.normalize(pixels)] * self.train_data.augment.views
        targets = torch.zeros(count, len(self.model.objective.classes), device=device)
        return self.training_loss(network, views, targets)["loss"]

    def score(self, network: Forward, batch: Batch) -> dict[str, torch.Tensor]:
        objective = self.model.objective
        logits = self.model.logits(network, batch["images"])
        outputs = objective.per_sample(logits, batch["labels"])
        if self.own_loss:  # each sample is given its batch's mean
            outputs["loss"] = self.own_loss(logits, objective.targets(batch["labels"])).repeat(len(logits))
        if self.own_metrics:
            outputs |= {"logits": objective.outputs_for_caller(logits), "label": batch["labels"]}
        return outputs

    def fitted_to(self, outputs: Outputs) -> dict[str, Any]:
        return self.model.objective.fitted_to(outputs)

    def held_out(self, outputs: Outputs) -> tuple[Outputs, list[str]]:
        samples = self.val_data.samples
        indices = outputs["indices"]
        return outputs | {"indices": samples.rows[indices]}, [samples.name(index) for index in indices]

    def _card(self, validation: Validation) -> str:
        objective = self.model.objective
        classes = objective.classes
        mirrored = ", each averaged with its mirror image" if self.model.tta else ""
        facts = {
            objective.noun.capitalize(): f"{len(classes):,}: {some(classes, 20)}",
            "Input": " x ".join(map(str, self.model.preprocessing.to_timm()["input_size"])),
            **card_facts(self.model.preprocessing.intensity),
            "Training images": f"{len(self.train_data):,}",
            "Validation images": f"{len(self.val_data) - validation.skipped:,}{mirrored}",
        }
        metadata = {"pipeline_tag": "image-classification", "tags": ["image-classification", "lockstep"]}
        if objective.task != DEFAULT_TASK:
            metadata = {"tags": [objective.task, "lockstep"]}  # the Hub's widget would take a softmax
        use = _USE
        if self.architecture.family == "timm":
            metadata["library_name"] = "timm"
            use = _USE_WITH_TIMM + objective.note_on_outputs + _USE
        elif self.architecture.family == OWN_MODULE:
            use = _USE_WITH_OWN_MODULE
        return model_card(self.architecture.name, metadata=metadata, facts=facts, validation=validation, use=use)

    def save(self, folder: Path, state: Mapping[str, torch.Tensor], validation: Validation) -> None:
        model = self.model
        classes = model.objective.classes
        config = {
            "task": model.objective.task,
            **validation.to_config(),
            **model.objective.to_config(),
            "tta": model.tta,
            "label_ids": model.objective.label_ids,
            **config_entries(model.preprocessing.intensity),
            **self.architecture.to_config(model.preprocessing.to_timm(), classes),
            **self.history.record.to_config(),
        }
        if not model.preprocessing.size.is_square:
            config["format_version"] = EXTENDED_FORMAT
        if self.architecture.family == "tfnas":
            layers = fitted_config(self.architecture.arguments["config"], len(classes), model.preprocessing.channels)
            (folder / "model.config").write_text(json.dumps(layers, indent=4))
        write_model(folder, state, config=config, card=self._card(validation))

    def _augmented(self, epoch: int) -> np.ndarray:
        multiple = self.needs.pass_multiple
        positions = np.arange(min(_SHOWN, len(self.train_data) // multiple * multiple))
        views, _ = network_inputs(self.train_data, self.train_data.load(epoch, positions))
        return self.model.preprocessing.denormalize(views[0])

    def _validation_pixels(self, indices: np.ndarray) -> np.ndarray:
        """Of those that can be read."""
        return self.val_data.load(indices)["images"].numpy()

    def pictures(self, outputs: Outputs, epoch: int) -> dict[str, np.ndarray]:
        shown = self._validation_pixels(self.val_data.samples.spread(_SHOWN))
        return {"train/images": grid(list(self._augmented(epoch))), "val/images": grid(list(shown))}

    def findings(self, outputs: Outputs) -> dict[str, Any]:
        objective = self.model.objective
        mistakes = [
            {
                "image": thumbnail(image),
                "path": self.val_data.samples.name(int(outputs["indices"][row])),
                **objective.mistake(outputs, row),
            }
            for row in objective.worst_rows(outputs)[:_SHOWN]
            for image in self._validation_pixels(outputs["indices"][[row]])
        ]
        return {
            **objective.details(outputs),
            **objective.for_plots(outputs),
            "classes": objective.names,
            "mistakes": mistakes,
            "augmented": [thumbnail(image) for image in self._augmented(epoch=0)],
        }

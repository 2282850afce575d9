"""Image classification."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from lockstep.data.augment.device_stage import network_inputs
from lockstep.data.batches import EvalImages, TrainImages
from lockstep.data.preprocessing import Preprocessing
from lockstep.engine.protocol import Batch, Gather, Inputs, Needs, Outputs
from lockstep.errors import some
from lockstep.nets.classifiers import Architecture
from lockstep.nets.folder import write_model
from lockstep.nets.tfnas import fitted_config
from lockstep.tasks.card import model_card
from lockstep.tasks.images.losses import Criterion, heads
from lockstep.tasks.images.metrics import detailed_metrics
from lockstep.tasks.pictures import grid, thumbnail

_SHOWN = 24
_USE_WITH_TIMM = """```python
import timm

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # or "hf-hub:USER/REPO"
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
```

"""
_USE = "```bash\nlockstep predict --checkpoint FOLDER photo.jpg\n```"


@dataclass
class ClassifierModel:
    """A network, with what it takes and what its outputs mean."""

    network: nn.Module
    preprocessing: Preprocessing
    classes: list[str]  # as data sets name them
    names: list[str]  # as people read them; these differ only for ImageNet's synsets
    tta: bool = False
    holdout: dict[str, Any] | None = None

    def logits(self, network: Callable[..., Any], images: torch.Tensor) -> torch.Tensor:
        """Of (B, H, W, 3) bytes."""
        return self.logits_of_inputs(network, self.preprocessing.normalize(images))

    def logits_of_inputs(self, network: Callable[..., Any], inputs: torch.Tensor) -> torch.Tensor:
        logits = heads(network(inputs))[0].float()
        return (logits + heads(network(inputs.flip(3)))[0].float()) / 2 if self.tta else logits


class ClassificationScorer:
    score_names: tuple[str, ...] = ("loss", "top1", "top5")

    def __init__(self, model: ClassifierModel, val_data: EvalImages) -> None:
        self.model, self.val_data = model, val_data
        self.network, self.image_size = model.network, model.preprocessing.size

    def score(self, network: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        logits, labels = self.model.logits(network, batch["images"]), batch["labels"]
        # Ties go to the lower index, as in argmax and in `predict`.
        own, indices = logits.gather(1, labels[:, None]), torch.arange(logits.shape[1], device=logits.device)
        place = ((logits > own) | ((logits == own) & (indices < labels[:, None]))).sum(1)
        return {
            "loss": functional.cross_entropy(logits, labels, reduction="none"),
            "top1": 100.0 * (place < 1),
            "top5": 100.0 * (place < 5),
            "label": labels,
            "prediction": logits.argmax(1),
            "confidence": logits.softmax(1).amax(1),
        }

    def rows(self, outputs: Outputs) -> Iterator[dict[str, Any]]:
        for row, index in enumerate(outputs["indices"]):
            yield {
                "path": self.val_data.samples.name(index),
                "label": self.model.names[outputs["prediction"][row]],
                "probability": round(float(outputs["confidence"][row]), 6),
                "true_label": self.model.names[outputs["label"][row]],
                "correct": bool(outputs["top1"][row]),
            }

    def details(self, outputs: Outputs) -> dict[str, Any]:
        return detailed_metrics(outputs["label"], outputs["prediction"], outputs["confidence"], self.model.names)


class Classification(ClassificationScorer):
    metric = "top1"

    def __init__(
        self,
        model: ClassifierModel,
        architecture: Architecture,
        train_data: TrainImages,
        val_data: EvalImages,
        criterion: Criterion,
        needs: Needs,
        summary: dict[str, str],
    ) -> None:
        super().__init__(model, val_data)
        self.architecture, self.train_data, self.criterion = architecture, train_data, criterion
        self.needs, self.summary = needs, summary
        self.fingerprint = train_data.samples.fingerprint + val_data.samples.fingerprint

    def inputs(self, batch: Batch) -> Inputs:
        views, targets = network_inputs(self.train_data, batch)
        self.criterion.move_to(targets.device)
        return {"views": views, "targets": targets}

    def loss(self, network: Callable[..., Any], inputs: Inputs, gather: Gather) -> dict[str, torch.Tensor]:
        return self.criterion(network, inputs["views"], inputs["targets"])

    def blank_loss(self, network: Callable[..., Any], count: int, device: torch.device) -> torch.Tensor:
        self.criterion.move_to(device)
        pixels = torch.zeros(count, self.image_size, self.image_size, 3, device=device)
        views = [self.model.preprocessing.normalize(pixels)] * (1 if self.criterion.dual_cutout is None else 2)
        return self.criterion(network, views, torch.zeros(count, len(self.model.classes), device=device))["loss"]

    def save(self, folder: Path, state: Mapping[str, torch.Tensor], record: Mapping[str, Any]) -> None:
        model, architecture = self.model, self.architecture
        config = {"task": "classification", **record, "tta": model.tta, "holdout": model.holdout}
        config |= architecture.to_config(model.preprocessing.to_timm(), model.classes)
        is_timm = architecture.family == "timm"
        metadata = {"pipeline_tag": "image-classification", "tags": ["image-classification", "lockstep"]}
        facts = {
            "Classes": f"{len(model.classes):,}: {some(model.classes, 20)}",
            "Input": f"{model.preprocessing.channels} x {self.image_size} x {self.image_size}",
            "Training images": f"{len(self.train_data):,}",
            "Validation images": f"{len(self.val_data):,}" + (", each averaged with its mirror image" * model.tta),
        }
        metadata |= {"library_name": "timm"} if is_timm else {}
        card = model_card(architecture.name, metadata, facts, record, _USE_WITH_TIMM * is_timm + _USE)
        if architecture.family == "tfnas":
            layers = fitted_config(architecture.arguments["config"], len(model.classes), model.preprocessing.channels)
            (folder / "model.config").write_text(json.dumps(layers, indent=4))
        write_model(folder, state, config, card)

    def _augmented(self, epoch: int) -> np.ndarray:
        positions = np.arange(min(_SHOWN, len(self.train_data) // self.needs.pass_multiple * self.needs.pass_multiple))
        views, _ = network_inputs(self.train_data, self.train_data.load(epoch, positions))
        return self.model.preprocessing.denormalize(views[0])

    def _validation_images(self, indices: np.ndarray) -> np.ndarray:
        return self.val_data.load(indices)["images"].numpy() if len(indices) else np.zeros((0, 1, 1, 3), np.uint8)

    def pictures(self, outputs: Outputs, epoch: int) -> dict[str, np.ndarray]:
        shown = self._validation_images(self.val_data.samples.spread(_SHOWN))
        return {"train/images": grid(list(self._augmented(epoch))), "val/images": grid(list(shown))}

    def findings(self, outputs: Outputs) -> dict[str, Any]:
        wrong = np.flatnonzero(outputs["prediction"] != outputs["label"])
        worst = wrong[np.argsort(-outputs["confidence"][wrong], kind="stable")[:_SHOWN]]
        mistakes = [
            {
                "image": thumbnail(image),
                "path": self.val_data.samples.name(outputs["indices"][row]),
                "true": self.model.names[outputs["label"][row]],
                "predicted": self.model.names[outputs["prediction"][row]],
                "confidence": float(outputs["confidence"][row]),
            }
            for row in worst
            for image in self._validation_images(outputs["indices"][[row]])
        ]
        return self.details(outputs) | {
            "classes": self.model.names,
            "mistakes": mistakes,
            "augmented": [thumbnail(image) for image in self._augmented(0)],
        }

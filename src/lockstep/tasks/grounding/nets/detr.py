"""DETR as the frozen detector: its most confident queries are the candidates."""

import json
from typing import Any

import numpy as np
from PIL import Image
from torchvision.ops import box_convert

from lockstep.errors import UsageError, brief
from lockstep.nets.transformers_library import import_transformers, with_own_attention
from lockstep.tasks.grounding.nets.detectors import Detections, Detector, normalized, numbers_like

DEFAULT_SIZE = 800  # the short side that DETR was evaluated at
_LONG_SIDE_RATIO = 1333 / 800


class Detr(Detector):
    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.model = model
        self.size = size
        self.feature_width = model.config.d_model

    @classmethod
    def from_pretrained(cls, name: str, size: int) -> "Detr":
        transformers = import_transformers("DETR", "detr")
        try:
            kind = transformers.PretrainedConfig.get_config_dict(name)[0].get("model_type")
            if kind != "detr":
                raise ValueError(f"it is of type {kind}")
            config = with_own_attention(transformers.DetrConfig.from_pretrained(name))
            model, report = transformers.DetrForObjectDetection.from_pretrained(
                name, config=config, output_loading_info=True
            )
        except Exception as error:
            raise UsageError(
                f"--detector {name} is neither a weights file nor a DETR that can be loaded: {brief(error)} "
                "Check the path or name, and the network."
            ) from error
        if missing := sorted(report["missing_keys"]):
            raise UsageError(f"--detector {name} has no weights for {missing[0]}. Give a DETR trained for detection.")
        return cls(model, size)

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Detr":
        transformers = import_transformers("DETR", "detr")
        config = with_own_attention(transformers.DetrConfig.from_dict(description["config"]))
        return cls(transformers.DetrForObjectDetection(config), description["size"])

    def detect(self, photo: np.ndarray, count: int) -> Detections:
        if count > self.model.config.num_queries:
            raise UsageError(f"--candidates {count} is more than DETR's {self.model.config.num_queries} queries.")
        height, width = photo.shape[:2]
        factor = min(self.size / min(width, height), self.size * _LONG_SIDE_RATIO / max(width, height))
        shape = (max(round(width * factor), 1), max(round(height * factor), 1))
        resized = np.asarray(Image.fromarray(photo).resize(shape, Image.Resampling.BILINEAR))
        output = self.model(pixel_values=normalized(resized[None], self.model.device))
        class_probabilities = output.logits[0].softmax(-1)[:, :-1]  # the last class means "no object"
        queries = class_probabilities.amax(-1).argsort(descending=True, stable=True)[:count]
        boxes = box_convert(output.pred_boxes[0, queries], "cxcywh", "xyxy")
        return {
            "boxes": boxes * numbers_like([width, height, width, height], boxes),
            "features": output.last_hidden_state[0, queries],
        }

    def description(self) -> dict[str, Any]:
        config = json.loads(self.model.config.to_json_string(use_diff=False))
        config.pop("_name_or_path", None)
        return {"kind": "detr", "size": self.size, "config": config}

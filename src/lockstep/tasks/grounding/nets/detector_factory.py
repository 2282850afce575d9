"""Turns `--detector`, or a saved description, into a frozen detector."""

from pathlib import Path
from typing import Any

import torch

from lockstep.errors import UsageError, some
from lockstep.nets.transformers_library import without_hub_kernels
from lockstep.nets.weights import read_state
from lockstep.tasks.grounding.nets import detr, yolo
from lockstep.tasks.grounding.nets.detectors import Detector, registered

_COCO_CLASSES = 80


def _frozen(detector: Detector) -> Detector:
    return detector.requires_grad_(False).eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _yolo_from_file(path: Path, size: int) -> Detector:
    state = read_state(path)
    classes = _COCO_CLASSES  # for a file with no head, which is refused below
    if yolo.HEAD_KEY in state:
        classes = yolo.classes_of_head(state[yolo.HEAD_KEY])
    detector = yolo.YoloV3(classes, size)
    own = {key: value for key, value in detector.state_dict().items() if not key.endswith("num_batches_tracked")}
    if wrong := [key for key, value in own.items() if key not in state or state[key].shape != value.shape]:
        raise UsageError(
            f"--detector {path} has no weights for {some(wrong, 3)}. Give RefCLIP's yolov3_coco.pth or yolov3_vg.pth."
        )
    detector.load_state_dict({key: state[key] for key in own}, strict=False)
    return detector


@without_hub_kernels()
def open_detector(spec: str, size: int | None) -> tuple[Detector, dict[str, Any]]:
    """The detector, and the description that `rebuild_detector` takes."""
    if spec in registered:
        detector = registered[spec]()
        return _frozen(detector), detector.description() | {"kind": "registered", "name": spec}
    if Path(spec).is_file():
        detector = _yolo_from_file(Path(spec), size or yolo.DEFAULT_SIZE)
    elif Path(spec).suffix in (".pth", ".pt", ".safetensors") or "yolo" in spec.lower():
        raise UsageError(
            f"--detector {spec} is not a file, and a detector without weights finds nothing. "
            "Give the path of RefCLIP's yolov3_coco.pth, or facebook/detr-resnet-50."
        )
    else:
        detector = detr.Detr.from_pretrained(spec, size or detr.DEFAULT_SIZE)
    return _frozen(detector), detector.description()


@without_hub_kernels()
def rebuild_detector(description: dict[str, Any]) -> Detector:
    """Without its weights, which the caller loads."""
    if description["kind"] == "yolov3":
        return _frozen(yolo.YoloV3(description["classes"], description["size"]))
    if description["kind"] == "detr":
        return _frozen(detr.Detr.from_description(description))
    if description["name"] not in registered:
        raise UsageError(
            f"The detector {description['name']} comes from your own Python file. Give it as --model-code."
        )
    return _frozen(registered[description["name"]]())

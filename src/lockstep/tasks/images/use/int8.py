"""Quantizes an ONNX model with onnxruntime, by default on its run's own images, and measures what that costs."""

import contextlib
import dataclasses
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from lockstep.config.commands import ExportSettings
from lockstep.config.fields import settings_of
from lockstep.config.objects import names_object
from lockstep.config.recipe import read_run_settings
from lockstep.config.settings import SourceSettings, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.data.audit import log_understanding
from lockstep.data.batches import EvalImages
from lockstep.data.overlap import Overlap
from lockstep.data.samples import settle_reading
from lockstep.data.sources.training import open_training_data
from lockstep.engine.protocol import Batch, Metric, Outputs
from lockstep.engine.uncertainty import wins_beyond_noise
from lockstep.formats.marks import format_marks
from lockstep.formats.ownership import is_run_folder
from lockstep.support.console import Progress, log
from lockstep.support.errors import RunError, UsageError, brief
from lockstep.tasks.images.features import at_most
from lockstep.tasks.images.model import ImageModel

_MOST_IMAGES_TO_QUANTIZE_ON = 256
_BATCH_SIZE = 16
_SHARE_LEFT_EXACT = 0.2  # of the convolutions of a network that has depthwise ones
_MOST_POINTS_LOST = 2.0  # or hundredths, of a score that is no percentage


@dataclass(frozen=True)
class Int8Data:
    train: EvalImages
    val: EvalImages
    overlap: Overlap


def _collect_given(settings: ExportSettings) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in (*settings_of(SourceSettings), "val_data")}
    return {name: value for name, value in values.items() if value != settings_of(ExportSettings)[name].default}


def _with_other_data(model: ImageModel, settings: ExportSettings) -> TrainSettings:
    """The run's own holdout is cut again, in case these are its images in another place."""
    holdout = model.history.holdout
    cut: dict = {}
    if holdout and holdout.fold is None and not settings.val_data:
        cut = {"holdout": holdout.method, "holdout_seed": holdout.seed, "val_fraction": holdout.fraction}
    return TrainSettings(**{**model.history.options, **cut, **_collect_given(settings)})


def _of_its_run(model: ImageModel, settings: ExportSettings) -> TrainSettings:
    if model.folder is None or not is_run_folder(model.folder.parent):
        raise UsageError("--int8 needs training and validation images, and only one run knows its own. Give --data.")
    stored = read_run_settings(model.folder.parent)
    if settings.val_data:
        stored = {name: value for name, value in stored.items() if not name.startswith("val_") and "fold" not in name}
    asked = TrainSettings(**stored | _collect_given(settings))
    if names_object(asked.data) or names_object(asked.val_data):
        raise UsageError("--int8 cannot read the objects that were given to fit(). Give their images as --data.")
    return asked


def int8_data(model: ImageModel, settings: ExportSettings) -> Int8Data:
    asked = _with_other_data(model, settings) if settings.data else _of_its_run(model, settings)
    kind = model.objective.label_kind.knowing(model.objective.classes)
    with settle_reading(not (settings.data or settings.val_data)):
        data = open_training_data(asked, asked, asked.seed, kind=kind, folding=asked)
        holdout = model.history.holdout if settings.data and data.holdout else None
        if holdout and (parts := holdout.cut_again(data.train_split.samples)):
            data = dataclasses.replace(data, train=parts[0], val=parts[1])
        val = model.objective.match_labels(data.val)
    log_understanding({"train": data.train, "val": val})
    train_images, val_images = (EvalImages(samples, model.preprocessing) for samples in (data.train, val))
    return Int8Data(train_images, val_images, model.history.overlap(val))


def _batches(images: EvalImages, indices: np.ndarray, title: str) -> Iterator[Batch]:
    """With the network's "inputs"."""
    is_any_readable = False
    with Progress(title, len(indices)) as progress:
        for start in range(0, len(indices), _BATCH_SIZE):
            wanted = indices[start : start + _BATCH_SIZE]
            batch = images.load(wanted)
            if len(batch["indices"]):
                is_any_readable = True
                yield batch | {"inputs": images.preprocessing.normalize(batch["images"]).contiguous().numpy()}
            progress.advance(len(wanted))
    if not is_any_readable:
        raise UsageError(f"No image of {images.samples.store.location} can be read. Check the paths and the files.")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The quantizer gives advice through the root logger."""
    root = logging.getLogger()
    before = root.level
    root.setLevel(logging.ERROR)
    try:
        yield
    finally:
        root.setLevel(before)


def _choose_layers(proto: Any) -> dict[str, list[str]]:
    """The quantizer's options for a convolutional network. Its head stays exact."""
    convolutions = [node for node in proto.graph.node if node.op_type == "Conv"]
    shapes = {tensor.name: tensor.dims for tensor in proto.graph.initializer}
    # A depthwise convolution has several groups, of one input channel each.
    depthwise = [
        node
        for node in convolutions
        if shapes.get(node.input[1], (0, 0))[1] == 1
        and any(own.name == "group" and own.i > 1 for own in node.attribute)
    ]
    if not depthwise:
        return {"op_types_to_quantize": ["Conv", "Add", "Relu", "Clip", "MaxPool"]}
    # Their channels differ too much in scale for one range, most of all in the first layers. These hold few weights.
    exact = [*convolutions[: round(_SHARE_LEFT_EXACT * len(convolutions))], *depthwise]
    return {"op_types_to_quantize": ["Conv"], "nodes_to_exclude": [node.name for node in exact]}


def quantize(proto: Any, train: EvalImages) -> Any:
    import onnx
    from onnxruntime import quantization

    operations = [node.op_type for node in proto.graph.node]
    # Weights take seven bits, since CPUs without VNNI overflow in sums of eight-bit products.
    options = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    with tempfile.TemporaryDirectory() as scratch, _quietly():
        source = Path(scratch, "float.onnx")
        target = Path(scratch, "int8.onnx")
        onnx.save(proto, source)
        try:
            if operations.count("MatMul") > operations.count("Conv"):
                # A transformer's activations have outliers, which no fixed range holds.
                log.info("Quantizing the weights. This is a transformer, so each image sets its activations' ranges.")
                quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul"], **options)
            else:
                chosen = at_most(train, _MOST_IMAGES_TO_QUANTIZE_ON)
                log.info(f"Quantizing on {len(chosen):,} training images.")
                feeds = ({"input": batch["inputs"]} for batch in _batches(train, chosen, "quantizing"))
                quantization.quantize_static(
                    source,
                    target,
                    SimpleNamespace(get_next=lambda: next(feeds, None)),
                    activation_type=quantization.QuantType.QUInt8,
                    **_choose_layers(proto),
                    **options,
                )
        except UsageError:
            raise
        except Exception as error:
            raise RunError(f"onnxruntime cannot quantize this model: {brief(error)}. Remove --int8.") from error
        return onnx.load(target)


def refuse_clear_loss(metric: Metric, before: Outputs, after: Outputs) -> None:
    """Clear is over two points, and beyond what another draw of images would undo. Both are of the same images."""
    count = len(before["loss"])
    before, after = (own | {"indices": np.arange(count)} for own in (before, after))
    if np.isfinite(after["loss"]).all():
        loss = metric.signed(metric.compute(before) - metric.compute(after))
        if not loss > _MOST_POINTS_LOST / (1 if metric.unit == "%" else 100):
            return
        if not wins_beyond_noise(metric, before, after):
            return
    raise UsageError(
        f"In int8, {metric.name} goes from {metric.compute(before):.4g} to {metric.compute(after):.4g} on {count:,} "
        "validation images, which is beyond their noise. Nothing was written. Remove --int8 to export in fp32."
    )


def compare_models(
    model: ImageModel, data: Int8Data, *, protos: tuple[Any, Any], logits_of: Callable[[torch.Tensor], torch.Tensor]
) -> str:
    """The change from the first model to the second, which take turns on each batch. `logits_of` takes their output."""
    import onnxruntime

    files = [proto.SerializeToString() for proto in protos]
    sessions = [onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]) for file in files]
    rows: list[list[dict[str, torch.Tensor]]] = [[], []]
    speedups = []
    indices = []
    for batch in _batches(data.val, np.arange(len(data.val)), "scoring"):
        seconds = []
        for session, own in zip(sessions, rows, strict=True):
            started = time.perf_counter()
            (outputs,) = session.run(None, {"input": batch["inputs"]})
            seconds.append(time.perf_counter() - started)
            own.append(model.objective.per_sample(logits_of(torch.from_numpy(outputs)), batch["labels"]))
        speedups.append(seconds[0] / seconds[1])
        indices.append(batch["indices"])
    name = task_kind(model.objective.task).metric
    metrics = {metric.name: metric for metric in model.objective.metrics}
    metric = metrics[name]
    both = [{key: torch.cat([row[key] for row in own]).numpy() for key in own[0]} for own in rows]
    refuse_clear_loss(metrics.get("r2", metric), *both)  # an error in the targets' units has no points
    before, after = map(metric.compute, both)
    scored = np.concatenate(indices)
    marks = format_marks(skipped=len(data.val) - len(scored), train_overlap=data.overlap.count(scored))
    sizes = [len(file) / 1e6 for file in files]
    digits = 2 if metric.unit == "%" else 4
    change = f"{before:.{digits}f} -> {after:.{digits}f} ({after - before:+.{digits}f})"
    return (
        f"{name:<6}{change}  samples {len(scored)}{marks}\n"
        f"size  {sizes[0]:.1f} MB -> {sizes[1]:.1f} MB ({sizes[0] / sizes[1]:.2f}x smaller)\n"
        f"speed {statistics.median(speedups):.2f}x, in onnxruntime on this CPU"
    )

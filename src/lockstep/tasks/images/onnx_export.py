"""Writes an image model as one ONNX file, and proves it against PyTorch."""

import contextlib
import io
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lockstep.delivery import output_file, writing_output
from lockstep.errors import RunError, brief, missing_extra
from lockstep.tasks.images.model import ImageModel

FORMAT_VERSION = 1
_TOLERANCE = 1e-3  # of the largest logit


class _Exported(nn.Module):
    def __init__(self, model: ImageModel) -> None:
        super().__init__()
        self.network = model.network
        self._model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self._model.objective.outputs_for_caller(self._model.logits_of_inputs(self.network, images))


def export_onnx(model: ImageModel, output: Path) -> float:
    """Returns the largest difference that was seen. A file that fails the check is not left behind."""
    try:
        import onnx
        import onnxruntime
        import onnxscript  # noqa: F401 - torch's exporter needs it
    except ImportError as error:
        raise missing_extra("Export", "onnx") from error
    module = _Exported(model).eval()
    size = model.preprocessing.size
    pixels = torch.randint(256, (5, *size, 3), generator=torch.Generator().manual_seed(0))
    inputs = model.preprocessing.normalize(pixels).contiguous()
    with torch.no_grad():
        module(inputs[:2])  # constants that are made on first use must be real ones, and not the tracer's
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module,
                (inputs[:2],),
                input_names=["input"],
                output_names=[model.objective.output_name],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        proto = program.model_proto
    except Exception as error:
        raise RunError(
            f"torch cannot export this model: {brief(error.__cause__ or error)}. Ship best/ itself."
        ) from error
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    metadata = {
        "format_version": FORMAT_VERSION,
        "task": model.objective.task,
        "labels": model.objective.names,
        **model.objective.export_facts(),
        "preprocessing": model.preprocessing.to_timm(),
    }
    if intensity := model.preprocessing.intensity:
        metadata["intensity_range"] = intensity.bounds
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})

    with output_file(output) as partial:
        with writing_output(output):
            partial.write_bytes(proto.SerializeToString())
        largest = 0.0
        for batch in (inputs[:1], inputs):  # neither is the size that was traced
            with torch.no_grad():
                expected = module(batch).numpy()
            try:
                session = onnxruntime.InferenceSession(str(partial), providers=["CPUExecutionProvider"])
                difference = float(np.abs(session.run(None, {"input": batch.numpy()})[0] - expected).max())
            except Exception as error:
                raise RunError(f"onnxruntime cannot run the export: {brief(error)}. Nothing was written.") from error
            if not difference <= _TOLERANCE * max(float(np.abs(expected).max()), 1):
                raise RunError(f"The export's outputs differ from PyTorch's by {difference:.3g}. Nothing was written.")
            largest = max(largest, difference)
    return largest

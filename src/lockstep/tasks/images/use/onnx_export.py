"""Writes an image model as one ONNX file, with its preprocessing if asked, and proves it against PyTorch."""

import contextlib
import io
import json
import logging
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from lockstep.data.bands import encode_tiff
from lockstep.data.decode import read_picture
from lockstep.data.intensity import Bands, write_intensity
from lockstep.data.preprocessing import Preprocessing
from lockstep.formats.delivery import output_file, writing_output
from lockstep.support.errors import RunError, brief, missing_extra
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.use import int8
from lockstep.tasks.images.use.int8 import Int8Data

INPUT = "image"
# With these, ONNX's resizing is Pillow's. It has no Lanczos filter, and the cubic one is nearest to that.
_CUBIC = 'mode="cubic", cubic_coeff_a=-0.5, antialias=1, exclude_outside=1'
_FILTERS = {
    "bilinear": 'mode="linear", antialias=1, exclude_outside=1',
    "nearest": 'mode="nearest", nearest_mode="round_prefer_ceil"',
}
_SCALE_BANDS = f"""
    picked = Gather<axis=2>({INPUT}, band_places)
    is_missing = IsNaN(picked)
    measured = Where(is_missing, band_lows, picked)
    above_black = Sub(measured, band_lows)
    exact_levels = Mul(above_black, band_scales)
    bounded_levels = Clip(exact_levels, black, white)
    levels = Round(bounded_levels)"""
_GREY_WEIGHTS = (0.299, 0.587, 0.114)

FORMAT_VERSION = 1
_TOLERANCE = 1e-3  # of the largest output
_MOST_MEAN_PIXEL_ERROR = 1.0  # of 255


def _add_resized_sides(preprocessing: Preprocessing) -> str:
    """Gives `resized` from the image's `sides`, as timm rounds them."""
    if preprocessing.crop_mode == "squash":
        return "resized = Identity(wanted)"
    if preprocessing.crop_mode == "center" and preprocessing.size.is_square:
        return """
            short_side = ReduceMin(sides)
            stretched = Mul(wanted, sides)
            exact = Div(stretched, short_side)
            resized = Floor(exact)"""
    return f"""
        ratios = Div(sides, wanted)
        ratio = {"ReduceMax" if preprocessing.crop_mode == "border" else "ReduceMin"}(ratios)
        exact = Div(sides, ratio)
        rounded = Round(exact)
        resized = Max(rounded, one)"""


def _add_resize(source: str, shape: str, target: str, preprocessing: Preprocessing) -> str:
    """Pillow resizes the rows and then the columns, and makes bytes of each result, with halves rounded up."""
    return f"""
        smooth_{target} = Resize<{_FILTERS.get(preprocessing.interpolation, _CUBIC)}>({source}, , , {shape})
        bounded_{target} = Clip(smooth_{target}, black, white)
        raised_{target} = Add(bounded_{target}, half_level)
        {target} = Floor(raised_{target})"""


def preprocessing_model(preprocessing: Preprocessing, *, output: str, like: Any) -> Any:
    """Its versions are those of the model `like`, so that they can be joined."""
    import onnx

    size = preprocessing.size
    bands = preprocessing.intensity if isinstance(preprocessing.intensity, Bands) else None
    is_grey = preprocessing.channels == 1 and not (bands and len(bands.numbers) == 1)
    image = f"float[height, width, {bands.count or 'bands'}]" if bands else "uint8[height, width, 3]"
    shades = "coloured = Mul(planes, grey)\n summed = ReduceSum(coloured, channel_axis)\n shades = Round(summed)"
    # Padding by a negative margin crops, so one step both cuts off the ends and adds the border.
    graph = onnx.parser.parse_graph(f"""
        preprocessing ({image} {INPUT})
            => (float[1, {preprocessing.channels}, {size.height}, {size.width}] {output}) {{
            whole_sides = Shape<end=2>({INPUT})
            sides = Cast<to={onnx.TensorProto.DOUBLE}>(whole_sides)
            {_add_resized_sides(preprocessing)}
            whole_resized = Cast<to={onnx.TensorProto.INT64}>(resized)
            shape = Concat<axis=0>(leading_shape, whole_resized)
            {_SCALE_BANDS if bands else f"levels = Identity({INPUT})"}
            bytes = Transpose<perm=[2, 0, 1]>(levels)
            batch = Unsqueeze(bytes, batch_axis)
            planes = Cast<to={onnx.TensorProto.FLOAT}>(batch)
            {shades if is_grey else "shades = Identity(planes)"}
            old_rows = Shape<end=3>(shades)
            new_width = Gather(whole_resized, channel_axis)
            across_shape = Concat<axis=0>(old_rows, new_width)
            {_add_resize("shades", "across_shape", "across", preprocessing)}
            {_add_resize("across", "shape", "pixels", preprocessing)}

            margins = Sub(size, resized)
            halves = Mul(margins, half)
            is_border = Greater(margins, zero)
            border_before = Floor(halves)
            crop_before = Round(halves)
            before = Where(is_border, border_before, crop_before)
            after = Sub(margins, before)
            exact_pads = Concat<axis=0>(no_pads, before, no_pads, after)
            pads = Cast<to={onnx.TensorProto.INT64}>(exact_pads)
            off_border = Sub(pixels, border)
            cropped = Pad(off_border, pads)
            shifted = Add(cropped, border_less_mean)
            {output} = Div(shifted, std)
        }}""")

    def by_channel(values: Any) -> np.ndarray:
        return np.array(values, np.float32).reshape(-1, 1, 1)

    border = by_channel(preprocessing.border_colour[: preprocessing.channels])
    constants = {
        "wanted": np.array([math.floor(side / preprocessing.crop_pct) for side in size], np.float64),
        "size": np.array(size, np.float64),
        **{name: np.array(value, np.float64) for name, value in {"zero": 0, "half": 0.5, "one": 1}.items()},
        "no_pads": np.zeros(2, np.float64),
        "leading_shape": np.array([1, preprocessing.channels]),
        "batch_axis": np.array([0]),
        "channel_axis": np.array([1]),
        "half_level": np.array(0.5, np.float32),
        "black": np.array(0, np.float32),
        "white": np.array(255, np.float32),
        "grey": by_channel(_GREY_WEIGHTS),
        "border": border,
        "border_less_mean": border - 255 * by_channel(preprocessing.mean),
        "std": 255 * by_channel(preprocessing.std),
    }
    if bands:
        constants["band_places"] = np.array(bands.numbers) - 1
        constants["band_lows"] = np.array([own.low for own in bands.ranges], np.float32)
        constants["band_scales"] = np.array([255 / (own.high - own.low) for own in bands.ranges], np.float32)
    used = {name for node in graph.node for name in node.input}
    graph.initializer.extend(onnx.numpy_helper.from_array(constants[name], name) for name in constants if name in used)
    return onnx.helper.make_model(graph, opset_imports=like.opset_import, ir_version=like.ir_version)


def with_preprocessing(network: Any, preprocessing: Preprocessing) -> Any:
    """`network` is an ONNX model of one input."""
    import onnx

    front = preprocessing_model(preprocessing, output="inputs", like=network)
    front = onnx.compose.add_prefix(front, "preprocessing/", rename_inputs=False)
    whole = onnx.compose.merge_models(front, network, [("preprocessing/inputs", network.graph.input[0].name)])
    del whole.opset_import[len(network.opset_import) :]  # both bring the same
    whole.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    return whole


class _Exported(nn.Module):
    def __init__(self, model: ImageModel, gives_answers: bool) -> None:
        super().__init__()
        self.network = model.network
        self._model = model
        self._gives_answers = gives_answers

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        objective = self._model.objective
        logits = self._model.logits_of_inputs(self.network, images)
        return objective.answers(logits).float() if self._gives_answers else objective.outputs_for_caller(logits)

    @property
    def output_name(self) -> str:
        name = self._model.objective.output_name
        return "probabilities" if self._gives_answers and name == "logits" else name

    def logits_of(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs if self.output_name == "logits" else self._model.objective.logits_of(outputs)


def _trace(module: _Exported, inputs: torch.Tensor) -> Any:
    with torch.no_grad():
        module(inputs)  # constants that are made on first use must be real ones, and not the tracer's
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module,
                (inputs,),
                input_names=["input"],
                output_names=[module.output_name],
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
    return proto


def _run(proto: Any, *feeds: np.ndarray) -> list[np.ndarray]:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
        return [session.run(None, {session.get_inputs()[0].name: feed})[0] for feed in feeds]
    except Exception as error:
        raise RunError(f"onnxruntime cannot run the export: {brief(error)}. Nothing was written.") from error


def _largest_difference(proto: Any, module: _Exported, batches: list[torch.Tensor]) -> float:
    largest = 0.0
    for batch, found in zip(batches, _run(proto, *(batch.numpy() for batch in batches)), strict=True):
        with torch.no_grad():
            expected = module(batch).numpy()
        difference = float(np.abs(found - expected).max())
        if not difference <= _TOLERANCE * max(float(np.abs(expected).max()), 1):
            raise RunError(f"The export's outputs differ from PyTorch's by {difference:.3g}. Nothing was written.")
        largest = max(largest, difference)
    return largest


def _with_proven_preprocessing(proto: Any, model: ImageModel) -> Any:
    preprocessing = model.preprocessing
    blotches = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8))
    side = preprocessing.size.side
    photo = np.asarray(blotches.resize((2 * side + 1, 3 * side // 2), Image.Resampling.BICUBIC))
    source: bytes | np.ndarray = photo
    if isinstance(bands := preprocessing.intensity, Bands):
        values = np.zeros((*photo.shape[:2], bands.count or max(bands.numbers)), np.float32)
        for place, (number, own) in enumerate(zip(bands.numbers, bands.ranges, strict=True)):
            values[..., number - 1] = np.interp(photo[..., place % 3], (0, 255), own.bounds)
        photo, source = values, encode_tiff(values)
    (found,) = _run(preprocessing_model(preprocessing, output="inputs", like=proto), photo)
    expected = preprocessing.crop(read_picture(lambda _: source, 0, intensity=preprocessing.intensity))
    error = float(np.abs(preprocessing.denormalize(torch.from_numpy(found))[0] - expected.astype(float)).mean())
    if not error <= _MOST_MEAN_PIXEL_ERROR:
        raise RunError(f"The export's pixels differ from Lockstep's by {error:.3g} of 255. Remove --end-to-end.")
    whole = with_preprocessing(proto, preprocessing)
    _run(whole, photo)
    return whole


def _metadata(model: ImageModel) -> dict[str, str]:
    metadata = {
        "format_version": FORMAT_VERSION,
        "task": model.objective.task,
        "labels": model.objective.names,
        **model.presenter.export_facts(),
        **write_intensity(model.preprocessing.intensity),
        "preprocessing": model.preprocessing.to_timm(),
    }
    return {key: json.dumps(value) for key, value in metadata.items()}


def export_onnx(model: ImageModel, output: Path, *, is_end_to_end: bool, int8_data: Int8Data | None) -> str:
    """Returns what to tell the user. A file that fails a check is not written."""
    try:
        import onnx
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401 - torch's exporter needs it
    except ImportError as error:
        raise missing_extra("Export", "onnx") from error
    module = _Exported(model, gives_answers=is_end_to_end).eval()
    pixels = torch.randint(256, (5, *model.preprocessing.shape), generator=torch.Generator().manual_seed(0))
    inputs = model.preprocessing.normalize(pixels).contiguous()
    proto = _trace(module, inputs[:2])
    difference = _largest_difference(proto, module, [inputs[:1], inputs])  # neither is the size that was traced
    verdict = f"Under onnxruntime, its {module.output_name} are within {difference:.1e} of PyTorch's."
    if int8_data:
        exact = proto
        proto = int8.quantize(exact, int8_data.train)
        changes = int8.compare_models(model, int8_data, protos=(exact, proto), logits_of=module.logits_of)
        verdict = f"From fp32 to int8, on the validation images:\n{changes}"
    if is_end_to_end:
        proto = _with_proven_preprocessing(proto, model)
    onnx.helper.set_model_props(proto, _metadata(model))
    with output_file(output) as partial, writing_output(output):
        partial.write_bytes(proto.SerializeToString())
    return verdict

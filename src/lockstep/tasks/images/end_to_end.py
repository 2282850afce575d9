"""An ONNX graph of `Preprocessing.crop` and `normalize`, for one image of any size."""

import math
from typing import Any

import numpy as np

from lockstep.data.preprocessing import Preprocessing

INPUT = "image"
# With these, ONNX's resizing is Pillow's. It has no Lanczos filter, and the cubic one is nearest to that.
_CUBIC = 'mode="cubic", cubic_coeff_a=-0.5, antialias=1, exclude_outside=1'
_FILTERS = {
    "bilinear": 'mode="linear", antialias=1, exclude_outside=1',
    "nearest": 'mode="nearest", nearest_mode="round_prefer_ceil"',
}
_GREY_WEIGHTS = (0.299, 0.587, 0.114)


def _resized_sides(preprocessing: Preprocessing) -> str:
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


def preprocessing_model(preprocessing: Preprocessing, *, output: str, like: Any) -> Any:
    """Its versions are those of the model `like`, so that they can be joined."""
    import onnx

    size = preprocessing.size
    is_grey = preprocessing.channels == 1
    shades = "coloured = Mul(planes, grey)\n summed = ReduceSum(coloured, channel_axis)\n shades = Round(summed)"
    # Padding by a negative margin crops, so one step both cuts off the ends and adds the border.
    graph = onnx.parser.parse_graph(f"""
        preprocessing (uint8[height, width, 3] {INPUT})
            => (float[1, {preprocessing.channels}, {size.height}, {size.width}] {output}) {{
            whole_sides = Shape<end=2>({INPUT})
            sides = Cast<to={onnx.TensorProto.DOUBLE}>(whole_sides)
            {_resized_sides(preprocessing)}
            whole_resized = Cast<to={onnx.TensorProto.INT64}>(resized)
            shape = Concat<axis=0>(leading_shape, whole_resized)
            bytes = Transpose<perm=[2, 0, 1]>({INPUT})
            batch = Unsqueeze(bytes, batch_axis)
            planes = Cast<to={onnx.TensorProto.FLOAT}>(batch)
            {shades if is_grey else "shades = Identity(planes)"}
            smooth = Resize<{_FILTERS.get(preprocessing.interpolation, _CUBIC)}>(shades, , , shape)
            bounded = Clip(smooth, black, white)
            pixels = Round(bounded)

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
        "black": np.array(0, np.float32),
        "white": np.array(255, np.float32),
        "grey": by_channel(_GREY_WEIGHTS),
        "border": border,
        "border_less_mean": border - 255 * by_channel(preprocessing.mean),
        "std": 255 * by_channel(preprocessing.std),
    }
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

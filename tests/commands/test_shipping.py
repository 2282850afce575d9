"""`export --end-to-end` and `--int8`."""

import contextlib
import json
import re
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.stats
import timm.data
import torch
from jobs import ROOT, run, shell
from patches import read_csv
from PIL import Image

import lockstep
from lockstep.data.preprocessing import Preprocessing
from lockstep.engine.protocol import Metric
from lockstep.support.errors import UsageError
from lockstep.tasks.images.use import int8
from lockstep.tasks.images.use.onnx_export import preprocessing_model

VERSIONS = onnx.helper.make_model(onnx.GraphProto(), opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=10)
NO_TORCH = "import runpy, sys; sys.modules['torch'] = sys.modules['lockstep'] = None; sys.argv.pop(0); "


def smooth_photo(width, height):
    blotches = np.random.default_rng(0).integers(256, size=(7, 7, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)


def graph_inputs(preprocessing, photo):
    graph = preprocessing_model(preprocessing, output="inputs", like=VERSIONS).SerializeToString()
    return torch.from_numpy(onnxruntime.InferenceSession(graph).run(None, {"image": np.asarray(photo)})[0])


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (48, 24)])
def test_the_graph_resizes_and_crops_as_timm_does(mode, size):
    config = {"input_size": (3, *size), "mean": (0.4, 0.5, 0.6), "std": (0.2,) * 3, "crop_pct": 0.875}
    for interpolation in ("bilinear", "bicubic"):
        config |= {"crop_mode": mode, "interpolation": interpolation}
        for photo in (smooth_photo(131, 77), smooth_photo(20, 45)):
            expected = timm.data.create_transform(**config)(photo)
            found = graph_inputs(Preprocessing.from_timm(config), photo)[0]
            assert float((found - expected).abs().mean()) * 0.2 * 255 < 0.5


def test_the_graph_of_a_grey_model_takes_colour():
    config = {"input_size": (1, 32, 32), "mean": (0.5,), "std": (0.2,), "crop_pct": 1.0, "interpolation": "bicubic"}
    photo = smooth_photo(64, 50)
    expected = timm.data.create_transform(**config)(photo.convert("L"))
    assert float((graph_inputs(Preprocessing.from_timm(config), photo)[0] - expected).abs().mean()) * 0.2 * 255 < 0.5


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_the_example_serves_predicts_answers_without_torch(learned, patches, tmp_path, task):
    run("export", "--checkpoint", learned(task), "--end-to-end", "--output", tmp_path / "m.onnx").ok()
    files = sorted((patches / "val").iterdir())[:8]
    program = NO_TORCH + "runpy.run_path(sys.argv[0], run_name='__main__')"
    out = shell(sys.executable, "-c", program, ROOT / "examples/serve_onnx.py", tmp_path / "m.onnx", *files).ok().out
    served = [json.loads(line)["answer"] for line in out.splitlines()]
    for answer, said in zip(served, lockstep.load(learned(task)).predict(files), strict=True):
        if task == "classification":
            said = {said.label: said.probability}
        elif task == "multilabel":
            said = {label: said.probabilities[label] for label in said.labels}
        assert answer == pytest.approx(said, rel=0.02, abs=0.02)


def test_the_end_to_end_file_gives_predicts_label_on_real_photos(imagenet, tmp_path):
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    timm.models._hub.save_for_hf(network, tmp_path / "model", safe_serialization=True)
    model = ["--checkpoint", tmp_path / "model"]
    run("export", *model, "--end-to-end", "--output", tmp_path / "m.onnx").ok()
    run("predict", *model, imagenet / "list.txt", "--output", tmp_path / "p.csv").ok()
    rows = read_csv(tmp_path / "p.csv")
    out = shell(sys.executable, ROOT / "examples/serve_onnx.py", tmp_path / "m.onnx", *(row["path"] for row in rows))
    served = [next(iter(json.loads(line)["answer"])) for line in out.ok().out.splitlines()]
    assert sum(label == row["label"] for label, row in zip(served, rows, strict=True)) >= 99


def test_int8_prints_the_score_of_the_file_that_it_wrote(learned, patches, tmp_path):
    folder = learned("classification")
    out = run("export", "--checkpoint", folder, "--int8", "--end-to-end", "--output", tmp_path / "m.onnx").ok().out
    before, after = map(float, re.search(r"top1 +(\S+) -> (\S+)", out).groups())
    assert before == pytest.approx(json.loads((folder / "best/config.json").read_text())["scores"]["top1"], abs=0.01)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    rows = read_csv(patches / "val.csv")
    answers = [session.run(None, {"image": np.asarray(Image.open(patches / row["image"]))})[0] for row in rows]
    hits = [("dark", "dim", "lit")[answer.argmax()] == row["kind"] for answer, row in zip(answers, rows, strict=True)]
    assert after == pytest.approx(100 * np.mean(hits), abs=101 / len(rows))  # one image, for the resizing's last bit
    assert float(re.search(r"(\S+)x smaller", out)[1].lstrip("(")) > 2


def test_int8_leaves_depthwise_convolutions_and_the_stem_exact(trained, tmp_path):
    run("export", "--checkpoint", trained, "--int8", "--output", tmp_path / "m.onnx").ok()
    graph = onnx.load(tmp_path / "m.onnx").graph
    exact = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    depthwise = [node for node in convolutions if onnx.helper.get_node_attr_value(node, "group") > 1]
    assert depthwise and all(node.input[1] in exact for node in (convolutions[0], *depthwise))
    assert convolutions[-1].input[1] not in exact


def test_int8_names_the_flag_when_it_has_no_images(trained, tmp_path):
    run("export", "--checkpoint", trained, trained, "--int8", "--output", tmp_path / "m.onnx").refused("--data")
    run("export", "--checkpoint", trained, "--data", tmp_path, "--output", tmp_path / "m.onnx").refused("--int8")


@pytest.mark.parametrize(
    ("count", "spoiled", "mended", "is_clear"),
    [(100, 10, 0, True), (20, 1, 0, False), (100, 12, 8, False), (5000, 50, 0, False), (100, 0, 10, False)],
)
def test_a_loss_is_clear_if_it_is_over_two_points_and_a_sign_test_sees_it(count, spoiled, mended, is_clear):
    chance = scipy.stats.binomtest(spoiled, spoiled + mended, alternative="greater").pvalue
    assert is_clear == (chance < 0.05 and spoiled - mended > 0.02 * count)
    before, after = ({"top1": np.full(count, 100.0), "loss": np.zeros(count)} for _ in range(2))
    before["top1"][:mended] = after["top1"][count - spoiled :] = 0
    with pytest.raises(UsageError, match="100 to 90") if is_clear else contextlib.nullcontext():
        int8.refuse_clear_loss(Metric.mean("top1", "Top-1", unit="%"), before, after)


SPOILING_THE_HEAD = """
import copy
from lockstep.tasks.images.use import int8
def spoiled(proto, train):
    proto = copy.deepcopy(proto)
    head = proto.graph.node[[node.op_type for node in proto.graph.node].index("Gemm")].input[1]
    weights = next(tensor for tensor in proto.graph.initializer if tensor.name == head)
    weights.raw_data = bytes(len(weights.raw_data))
    return proto
int8.quantize = spoiled
"""


def test_int8_that_loses_clearly_is_not_written(learned, tmp_path):
    command = ["export", "--checkpoint", learned("regression"), "--int8", "--output", tmp_path / "m.onnx"]
    run(*command, prelude=SPOILING_THE_HEAD).refused("r2 goes from", "Remove --int8")
    assert not list(tmp_path.iterdir())

"""The fused kernels, against the same modules run by torch in float64."""

import copy
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from jobs import ROOT, assert_same_run, records, run, shell, signal_at, weights
from timm.layers import BatchNormAct2d, Conv2dSame
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from torch import nn

from lockstep.engine.hardware.fused.blocks import gains_from_fusing
from lockstep.engine.hardware.fused.operations import fuse
from lockstep.nets.classifiers import build_classifier, find_architecture

ACTIVATIONS = [nn.Identity, nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.GELU]


def images(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def with_random_norms(network):
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d) and norm.affine:
            norm.weight.data.uniform_(0.5, 3)
            norm.running_var.uniform_(0.5, 2)
            for tensor in (norm.bias.data, norm.running_mean):
                tensor.normal_()
    return network.to(memory_format=torch.channels_last)


def fused(network):
    fuse(own := copy.deepcopy(network), "bf16")
    return own


def operations_behind(tensor):
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.name() for node in seen]


def passes(network, x):
    """The output, all gradients, and the buffers afterwards."""
    x = x.clone().requires_grad_()
    y = network(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(y.dtype))
    found = {"y": y, "dx": x.grad} | dict(network.named_buffers())
    return found | {name: parameter.grad for name, parameter in network.named_parameters() if parameter.requires_grad}


def assert_as_in_float64(network, x, tolerance):
    """Returns the fused operations. Errors count against each tensor's largest value."""
    expected, found = passes(copy.deepcopy(network).double(), x.double()), passes(fused(network), x)
    assert found["y"].dtype == x.dtype
    for name, value in expected.items():
        assert (found[name] - value).abs().max() <= tolerance * max(value.abs().max(), 1), name
    return operations_behind(found["y"])


@st.composite
def depthwise(draw, channels):
    size, stride, has_bias = draw(st.sampled_from([1, 2, 3, 5, 7])), draw(st.integers(1, 3)), draw(st.booleans())
    if draw(st.booleans()):
        return Conv2dSame(channels, channels, size, stride, groups=channels, bias=has_bias)
    padding = draw(st.tuples(*[st.integers(size // 2, size - 1)] * 2) | st.just(0))
    return nn.Conv2d(channels, channels, size, stride, padding, groups=channels, bias=has_bias)


SHAPES = st.tuples(st.integers(3, 5), st.integers(16, 50), st.integers(1, 13), st.integers(1, 21))


@given(st.data(), SHAPES, st.sampled_from([None, *ACTIVATIONS]), st.booleans(), st.sampled_from(["fp32", "bf16"]))
def test_a_norm_an_activation_and_a_depthwise_convolution(data, shape, activation, is_training, precision):
    torch.manual_seed(0)
    convolution = data.draw(depthwise(shape[1]))
    if type(convolution) is nn.Conv2d and not any(convolution.padding):
        shape = (*shape[:2], *(side + convolution.kernel_size[0] for side in shape[2:]))
    before = [nn.BatchNorm2d(shape[1], momentum=0.3, eps=0.01), activation()] if activation else []
    network = with_random_norms(nn.Sequential(*before, convolution)).train(is_training)
    x, tolerance = (images(*shape), 2e-5) if precision == "fp32" else (images(*shape).bfloat16(), 1e-2)
    assert "_ConvolveBackward" in assert_as_in_float64(network, x, tolerance)


@given(SHAPES, st.sampled_from(ACTIVATIONS), st.sampled_from([None, nn.Sigmoid, nn.Hardsigmoid]), st.data())
def test_a_norm_an_activation_and_a_gate(shape, activation, gate, data):
    torch.manual_seed(0)
    layers = [BatchNormAct2d(shape[1], eps=0.01, act_layer=activation)]
    layers += [SqueezeExcite(shape[1], act_layer=nn.SiLU, gate_layer=gate)] if gate else []
    network = with_random_norms(nn.Sequential(*layers)).train(data.draw(st.booleans()))
    x, tolerance = data.draw(st.sampled_from([(images(*shape), 2e-5), (images(*shape).bfloat16(), 1e-2)]))
    assert set(assert_as_in_float64(network, x, tolerance)) == {"_ExciteBackward", "torch::autograd::AccumulateGrad"}


def block():
    torch.manual_seed(0)
    return with_random_norms(InvertedResidual(20, 20, exp_ratio=2.2, act_layer=nn.SiLU, se_layer=SqueezeExcite))


def test_a_block_hands_its_moments_on_and_may_be_partly_frozen():
    network = block()
    for frozen in (network.bn1.eval(), network.se.conv_reduce, network.conv_dw):
        frozen.requires_grad_(False)
    found = assert_as_in_float64(network, images(3, 20, 9, 7), 2e-5)
    assert (found.count("_ConvolveBackward"), found.count("_ExciteBackward")) == (1, 2)


@pytest.mark.parametrize("after_a_convolution", [False, True])
def test_a_channel_with_a_large_mean_keeps_its_variance(after_a_convolution):
    torch.manual_seed(0)
    first = nn.Conv2d(16, 16, 1, groups=16, bias=False) if after_a_convolution else nn.Identity()
    nn.init.ones_(getattr(first, "weight", torch.zeros(1)))
    network = nn.Sequential(first, nn.BatchNorm2d(16, momentum=1), nn.SiLU())
    x = images(4, 16, 40, 40) + 10_000
    expected, found = passes(copy.deepcopy(network).double(), x.double()), passes(fused(network), x)
    torch.testing.assert_close(found["1.running_var"].double(), expected["1.running_var"], rtol=1e-5, atol=0)
    for name in ("y", "dx"):  # the mean itself is rounded, by up to half a thousandth
        assert (found[name] - expected[name]).abs().max() < 2e-3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_stays_a_nan_where_torch_has_one(activation, dtype):
    x = images(2, 17, 5, 5)
    x[1, 16, 2, 2] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    for last in (nn.Identity(), nn.Conv2d(17, 17, 3, groups=17)):
        for is_training in (False, True):
            network = nn.Sequential(nn.BatchNorm2d(17), activation(), last).train(is_training)
            expected, found = passes(copy.deepcopy(network), x), passes(fused(network), x.to(dtype))
            assert expected["y"].isnan().any() and torch.equal(found["y"].isnan(), expected["y"].isnan())
            assert found["0.weight"][16].isnan() and not found["0.weight"][:16].isnan().any()


def test_a_nan_of_all_ones_is_not_rounded_to_zero():
    network = nn.Sequential(nn.BatchNorm2d(16)).eval()
    network[0].bias.data = torch.full((16,), 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    assert fused(network)(images(1, 16, 2, 2).bfloat16()).isnan().all()


@pytest.mark.parametrize("activation", [nn.SiLU, nn.GELU, nn.Hardswish])
def test_extreme_inputs(activation):
    values = torch.tensor([-1e20, -1e4, -90, -20, -1e-30, 0, 20, 90, 1e4, 1e18])
    x = values.reshape(-1, 1, 1, 1).expand(-1, 16, 1, 1).clone()
    network = nn.Sequential(nn.BatchNorm2d(16), activation()).eval()
    torch.testing.assert_close(fused(network)(x), network(x), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "name",
    [
        *("efficientnet_b0", "tf_efficientnetv2_b0", "mobilenetv2_050", "mobilenetv3_small_075"),
        *("mobilenetv4_conv_small", "convnext_atto", "tfnas_example", "preact_resnet20", "fastnet"),
    ],
)
def test_every_family_is_fused_and_errs_no_more_than_torch(name):
    torch.manual_seed(0)
    network = build_classifier(find_architecture(name), 5, pretrained=False).to(memory_format=torch.channels_last)
    x = images(4, 3, 50, 67)
    assert gains_from_fusing(network) and list(fused(network).state_dict()) == list(network.state_dict())
    found = passes(fused(network), x)
    exact, plain = passes(copy.deepcopy(network).double(), x.double()), passes(network, x)
    assert (found["y"] - exact["y"]).norm() <= 3 * (plain["y"] - exact["y"]).norm() + 1e-6
    # One ReLU that rounds to the other side moves a gradient by far more than any sum's rounding.
    assert torch.cosine_similarity(found["dx"].flatten(), exact["dx"].flatten(), dim=0) > 0.999
    narrow_norms = [each for each in network.modules() if isinstance(each, nn.BatchNorm2d) and each.num_features < 16]
    assert operations_behind(found["y"]).count("NativeBatchNormBackward0") == len(narrow_norms)


def test_networks_that_would_gain_nothing_are_left_alone():
    assert not any(gains_from_fusing(timm.create_model(name)) for name in ("test_resnet", "test_vit", "resnet10t"))


class Doubling(BatchNormAct2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda network: setattr(network, "bn1", Doubling(network.bn1.num_features)),
        lambda network: setattr(network, "bn2", nn.SyncBatchNorm(network.bn2.num_features)),
        lambda network: setattr(network, "bn2", nn.BatchNorm2d(network.bn2.num_features, momentum=None)),
        lambda network: setattr(network.bn1, "act", nn.GELU("tanh")),
        lambda network: setattr(network.conv_dw, "padding_mode", "reflect"),
        lambda network: setattr(network.se, "gate", nn.Tanh()),
        lambda network: vars(network.conv_dw).update(dilation=(2, 2), padding=(2, 2)),
        lambda network: vars(network.bn1.act).update(forward=torch.sin),
        lambda network: network.bn2.act.register_forward_hook(lambda *call: 3 * call[-1]),
        lambda network: network.se.conv_expand.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
        lambda network: network.aa.register_forward_hook(lambda *call: call[-1] + 1),
    ],
)
def test_what_is_not_recognised_exactly_runs_as_before(change):
    change(network := block())
    assert "_ExciteBackward" in assert_as_in_float64(network, images(3, 20, 6, 6), 5e-5)


def test_a_hook_that_comes_later_is_heeded_and_a_copy_has_its_own_weights():
    network, x = fused(block()).eval(), images(2, 20, 4, 4)
    before, twin = network(x), copy.deepcopy(network)
    with network.bn1.act.register_forward_hook(lambda *call: 0 * call[-1]):
        assert not torch.allclose(network(x), before)
    twin.conv_dw.weight.data.zero_()
    assert torch.equal(network(x), before) and not torch.allclose(twin(x), before)


def test_a_tensor_that_torch_would_refuse_is_refused():
    network = fused(nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16)))
    for shape in ((2, 20, 4, 4), (1, 16, 1, 1), (2, 16, 2, 4)):
        with pytest.raises((RuntimeError, ValueError)):
            network(images(*shape))


def test_a_second_derivative_is_torchs():
    def penalize(network, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(network(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return torch.cat([network.conv_dw.weight.grad.flatten(), network.bn2.weight.grad, network.bn2.running_var])

    x = images(3, 20, 5, 5)
    expected = penalize(block().double(), x.double())
    torch.testing.assert_close(penalize(fused(block()), x).double(), expected, rtol=1e-3, atol=1e-3)


def settings_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def test_a_run_uses_them_by_default_and_trains_as_one_without(quick, tmp_path):
    flags = [*quick, "--opt", "sgd", "--mixed-precision", "no", "--epochs", "1", "--output"]
    assert "with fused kernels" in run(*flags, tmp_path / "with").ok().out
    assert "fused" not in run(*flags, tmp_path / "without", "--no-fused-kernels").ok().out.replace(str(tmp_path), "")
    assert [settings_of(tmp_path / name)["fused_kernels"] for name in ("with", "without")] == [True, False]
    ours, theirs = weights(tmp_path / "with"), weights(tmp_path / "without")
    assert not torch.equal(ours["classifier.weight"], theirs["classifier.weight"])
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    run(*flags, tmp_path / "recomputed", "--grad-checkpointing").ok()
    assert torch.equal(weights(tmp_path / "recomputed")["classifier.weight"], ours["classifier.weight"])


@pytest.mark.parametrize(("processes", "flags"), [(1, "--threads 2 --workers 1 --mixed-precision bf16"), (2, "")])
def test_a_kill_changes_no_bit(quick, tmp_path, processes, flags):
    flags = [*quick, *flags.split(), "--max-samples", "48", "--model-ema", "--resume", "auto", "--output"]
    whole = run(*flags, tmp_path / "whole", processes=processes).ok()
    assert "with fused kernels" in whole.out and "warning" not in whole.text.lower()
    assert run(*flags, tmp_path / "parts", processes=processes, prelude=signal_at(3, "SIGKILL")).code
    assert "at step 2 of 4" in run(*flags, tmp_path / "parts", processes=processes).ok().out
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_evaluate_uses_them_and_predict_does_for_many_pixels(trained, photos, tmp_path):
    counting = """
import lockstep.engine.scoring as scoring
scoring._LEAST_PIXELS_TO_FUSE = 100 * 32**2
use = scoring.use_fused_kernels
scoring.use_fused_kernels = lambda *given: print("Fusing", flush=True) or use(*given)
"""
    for source, is_many in (("val", True), ("val/red", False)):
        out = run("predict", "--checkpoint", trained, photos / source, prelude=counting).ok().out
        assert ("Fusing" in out) == is_many
    command = ["evaluate", "--checkpoint", trained / "last", "--data", photos, "--json", tmp_path / "j"]
    found = []
    for flags in ([], ["--no-fused-kernels"]):
        assert ("Fusing" in run(*command, *flags, prelude=counting).ok().out) == (not flags)
        found.append(json.loads((tmp_path / "j").read_text()))
        assert found[-1]["loss"] == pytest.approx(records(trained, "val")[-1]["loss"], rel=1e-5)
    assert found[0]["flops"] == found[1]["flops"]


PROGRAM = """
import psutil, torch
from lockstep.engine.hardware.fused.operations import fuse
from lockstep.support import console
console.configure()
torch.set_num_threads(2)
network = torch.nn.Sequential(torch.nn.BatchNorm2d(16), torch.nn.SiLU())
x = torch.randn(8, 16, 64, 64).contiguous(memory_format=torch.channels_last)
expected, threads = network(x), psutil.Process().num_threads()
fuse(network, "no")
assert torch.allclose(network(x), expected, atol=1e-4) and psutil.Process().num_threads() == threads
"""


@pytest.mark.slow
def test_processes_that_start_together_compile_once_beside_a_read_only_install_and_add_no_thread(tmp_path):
    without_caches = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "src/lockstep", tmp_path / "lockstep", ignore=without_caches)
    (package / "engine/hardware/fused/__pycache__").touch()  # root would write to a read-only folder
    environment = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path), "PATH": os.devnull}
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: shell(sys.executable, "-c", PROGRAM, env=environment, cwd=tmp_path), "ab"))
    assert sorted(result.ok().out.count("Compiling the CPU kernels") for result in results) == [0, 1]
    assert list((tmp_path / "cache").rglob("*.nbc"))

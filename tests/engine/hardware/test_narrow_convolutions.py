"""Whatever could reach the faulty kernel runs in a child process, where a corrupted heap fails one test alone."""

import copy
import json
import math
import re
import shutil

import pytest
import timm
import torch
from jobs import ROOT, assert_same_run, records, run
from timm.layers import StdConv2d
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lockstep.engine.hardware.precision import guard_narrow_convolutions

pytestmark = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="the kernel is for x86 with AVX2")
needs_avx512 = pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="needs AVX-512")

CPU = torch.device("cpu")
# oneDNN reads its variables at first use, which the fork server has not made. Its log shows the kernels that ran.
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ONEDNN_VERBOSE": "profile_exec", "ACCELERATE_USE_CPU": "true"}
AVX512 = AVX2 | {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}
# The instruction set and the input channels of each strided 1x1 weight gradient in channels-last order.
STRIDED_GRADIENT = re.compile(r",convolution,\w+1x1:(\w+),backward_weights,src\S*:acdb:.*_ic(\d+)oc\w*s[hw][2-9]")


def strided_gradients(output):
    return {(kernel, int(channels)) for kernel, channels in STRIDED_GRADIENT.findall(output)}


class Functional(nn.Module):
    """Convolves by itself, with a weight that another module holds."""

    def __init__(self, channels):
        super().__init__()
        self.weights = nn.ParameterList([torch.randn(8, channels, 1, 1)])

    def forward(self, x):
        return functional.conv2d(x, weight=self.weights[0], stride=[2])


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


def narrow_layers(width):
    """Pairs of a layer and the channels of its input."""
    for channels in (1, 4, width - 1):
        yield nn.Conv2d(channels, 8, 1, stride=2), channels
    yield nn.Conv2d(4, 8, 1, stride=(1, 4), padding="valid", bias=False), 4
    yield nn.ConvTranspose2d(8, 4, 1, stride=2, output_padding=1), 8
    yield StdConv2d(4, 8, 1, stride=2), 4
    yield nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 8, 1, stride=2)), 4
    yield Functional(4), 4
    yield Recomputed(nn.Conv2d(4, 8, 1, stride=2)), 4


def images(channels, side, count=8):
    return torch.randn(count, channels, side, side).to(memory_format=torch.channels_last)


def guarded(layer):
    layer = copy.deepcopy(layer)
    guard_narrow_convolutions(layer, CPU)
    return layer


def output_and_gradients(layer, inputs, in_bf16=False):
    inputs = inputs.detach().requires_grad_()
    with torch.autocast("cpu", enabled=in_bf16):
        output = layer(inputs)
    slopes = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return [output, *torch.autograd.grad(output, [inputs, *trained], slopes.to(output.dtype))]


def check_against_float64(width, in_bf16):
    """torch computes float64 by its own code, without oneDNN."""
    tolerance = 3e-2 if in_bf16 else 1e-4
    for layer, channels in narrow_layers(width):
        inputs = images(channels, 112)
        found = output_and_gradients(guarded(layer), inputs, in_bf16)
        expected = output_and_gradients(layer.double(), inputs.double())
        for ours, exact in zip(found, expected, strict=True):
            torch.testing.assert_close(ours.double(), exact, rtol=0, atol=tolerance * exact.abs().max().item())


def check_same_bits(layer, inputs, in_bf16=False):
    found = output_and_gradients(guarded(layer), inputs, in_bf16)
    for ours, unguarded in zip(found, output_and_gradients(layer, inputs, in_bf16), strict=True):
        assert torch.equal(ours, unguarded)
        assert ours.stride() == unguarded.stride()


def check_bits_of_small_inputs():
    for channels in (2, 4, 8, 15):
        for in_bf16 in (False, True):
            check_same_bits(nn.Conv2d(channels, 8, 1, stride=2), images(channels, 32), in_bf16)


def check_bits_of_other_kernels():
    check_same_bits(nn.Conv2d(12, 8, 1, stride=2), images(12, 32))
    check_same_bits(nn.Conv2d(3, 8, 1, stride=2), images(3, 33))
    check_same_bits(nn.Conv2d(3, 8, 1, stride=2, padding=1), images(3, 32))
    check_same_bits(nn.Conv2d(3, 8, 1, stride=2), images(3, 32).contiguous())
    check_same_bits(nn.Conv2d(3, 8, 1, stride=2), images(3, 32, count=1))
    check_same_bits(nn.Conv2d(3, 8, 1, stride=2), images(3, 32), in_bf16=True)
    check_same_bits(nn.Conv2d(3, 8, 1, stride=2).requires_grad_(False), images(3, 32))
    check_same_bits(nn.ConvTranspose2d(12, 3, 1, stride=2), images(12, 16))


def in_child(call, environment):
    prelude = f"import runpy, torch; torch.manual_seed(0); runpy.run_path({__file__!r})[{call[0]!r}](*{call[1:]!r})"
    return run("--version", prelude=prelude, env=environment).ok().out


@pytest.mark.parametrize(
    ("environment", "kernel", "width", "in_bf16"),
    [
        pytest.param(AVX2, "avx2", 8, False, id="avx2"),
        pytest.param(AVX512, "avx512_core", 16, False, id="avx512", marks=needs_avx512),
        pytest.param(AVX512, "avx512_core", 16, True, id="avx512-bf16", marks=needs_avx512),
    ],
)
def test_narrow_layers_give_the_gradients_of_float64(environment, kernel, width, in_bf16):
    output = in_child(("check_against_float64", width, in_bf16), environment)
    ((name, channels),) = strided_gradients(output)
    assert name.startswith(kernel)
    assert channels == width


@needs_avx512
def test_a_narrow_layer_that_the_kernel_got_right_keeps_its_bits():
    output = in_child(("check_bits_of_small_inputs",), AVX512)
    assert {channels for _, channels in strided_gradients(output)} == {2, 4, 8, 15, 16}


def test_calls_that_go_to_other_kernels_are_left_alone():
    output = in_child(("check_bits_of_other_kernels",), AVX2)
    assert set(re.findall(r"mb\d+_ic(\d+)oc", output)) == {"3", "12"}


@pytest.mark.parametrize("name", ["efficientnet_b0", "resnet18"])
def test_common_networks_are_left_alone(name):
    with torch.device("meta"):
        network = timm.create_model(name)
    guard_narrow_convolutions(network, CPU)
    assert [module for module in network.modules() if "forward" in vars(module)] == []


def test_the_stored_run_continues_under_avx2(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    output = run("train.py", "--resume", "auto", "--output", folder, env=AVX2).ok().out
    assert strided_gradients(output) == {("avx2", 8)}
    expected = json.loads((ROOT / "tests/stored/format-1-continued.json").read_text())
    assert records(folder, "val")[-1]["loss"] == pytest.approx(expected["loss"], rel=1e-3)


def test_a_narrow_network_resumes_exactly_under_avx2_on_two_processes(tmp_path):
    flags = "--model preact_resnet20 --model-kwargs blocks=1 base_width=2 --max-samples 64 --batch-size 16 --epochs 2"
    command = ["train.py", *flags.split(), "--mixed-precision", "no", "--threads", "1", "--no-report"]
    command += ["--keep-checkpoints", "2"]
    output = run(*command, "--output", tmp_path / "whole", processes=2, env=AVX2).ok().out
    assert strided_gradients(output) == {("avx2", 8)}
    halfway = tmp_path / "whole/checkpoints/step-00000004"
    run(*command, "--resume", halfway, "--output", tmp_path / "resumed", processes=2, env=AVX2).ok()
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


USER_MODEL = """
import torch
from timm.models import register_model
from torch import nn


class Shrinking(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(12, 3, 1, 1))
        self.head = nn.Linear(12, num_classes)

    def forward(self, x):
        return self.head(nn.functional.conv2d(x, self.weight, stride=2).relu().mean((2, 3)))


@register_model
def shrinking(pretrained=False, num_classes=1000, **options):
    return Shrinking(num_classes)
"""


@pytest.mark.parametrize(
    ("environment", "precision", "width"),
    [pytest.param(AVX2, "no", 8, id="avx2"), pytest.param(AVX512, "bf16", 16, id="avx512-bf16", marks=needs_avx512)],
)
def test_a_model_from_user_code_learns(environment, precision, width, photos, tmp_path):
    (tmp_path / "shrinking.py").write_text(USER_MODEL)
    flags = f"--model shrinking --img-size 112 --epochs 3 --batch-size 16 --lr 0.03 --mixed-precision {precision}"
    command = ["train.py", *flags.split(), "--model-code", tmp_path / "shrinking.py", "--data", photos, "--no-report"]
    output = run(*command, "--threads", "1", "--output", tmp_path / "run", env=environment).ok().out
    assert {channels for _, channels in strided_gradients(output)} == {width}
    assert records(tmp_path / "run", "val")[-1]["loss"] < math.log(3) / 2

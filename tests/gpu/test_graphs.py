"""A replay must give what the code gives, or not be used."""

import pytest
from cards import needs_bf16, needs_cuda_build, run
from jobs import assert_same_run

pytestmark = needs_cuda_build

COUNT_REPLAYS = """
import torch
replay = torch.cuda.CUDAGraph.replay
torch.cuda.CUDAGraph.replay = lambda graph: (print("replayed", flush=True), replay(graph))
"""

OWN_NETWORK = """
import random
import timm, torch

class Own(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.Dropout(0.2))
        self.head = torch.nn.Linear(16, num_classes)
        self.unused = torch.nn.Linear(1, 1)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        x = self.body(x).mean((2, 3))
        if self.training:
            {line}
        return self.head(x + self.level)

@timm.models.register_model
def own(num_classes, **_):
    return Own(num_classes)
"""


def with_and_without(flags, folder, prelude=""):
    flags = [*flags, "--deterministic", "--workers", "0", "--output"]
    graphed = run(*flags, folder / "graphs", "--cuda-graphs", prelude=COUNT_REPLAYS + prelude).ok()
    assert "replayed" not in run(*flags, folder / "plain", "--no-cuda-graphs", prelude=COUNT_REPLAYS).ok().out
    assert_same_run(folder / "graphs", folder / "plain")
    return graphed.out


@pytest.mark.parametrize("precision", [pytest.param("bf16", marks=needs_bf16), "fp16"])
def test_graphs_change_no_bit(quick, tmp_path, precision):
    flags = [*quick, "--grad-accum-steps", "2", "--progressive-size", "24", "--cutmix", "1", "--clip-grad", "1"]
    out = with_and_without([*flags, "--freeze", "conv_stem", "bn1", "--mixed-precision", precision], tmp_path)
    assert out.count("replayed") == 8 * 2 * 2  # updates, passes, directions


def test_graphs_change_no_bit_of_grounding(grounding, tmp_path):
    out = with_and_without([*grounding, "--max-samples", "48", "--batch-size", "4", "--epochs", "1"], tmp_path)
    assert out.count("replayed") == 12 * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("self.level += 0.1", None),
        ("x = x * random.random()", "draws random numbers on the CPU"),
        ("x = x * torch.rand(())", "draws random numbers on the CPU"),
        ("x = x / x.detach().abs().max().item()", "waits for the GPU"),
        ("self.level = self.level + 0.1", "replaces one of its buffers"),
    ],
)
def test_a_network_that_a_replay_would_get_wrong_runs_plainly(photos, tmp_path, line, cause):
    (tmp_path / "own.py").write_text(OWN_NETWORK.format(line=line))
    flags = "--model own --img-size 16 --epochs 1 --batch-size 24 --model-ema --no-report"
    out = with_and_without(
        ["train.py", *flags.split(), "--model-code", tmp_path / "own.py", "--data", photos], tmp_path
    )
    assert out.count("replayed") == (0 if cause else 4 * 2)
    assert out.count(f"without CUDA graphs: the network {cause}") == (1 if cause else 0)


def test_a_network_that_trains_only_on_a_card_needs_no_trial_pass(photos, tmp_path):
    (tmp_path / "own.py").write_text(OWN_NETWORK.format(line='x = x + torch.randn(x.shape, device="cuda")'))
    flags = ["train.py", "--model", "own", "--img-size", "16", "--epochs", "1", "--workers", "0", "--no-report"]
    flags += ["--model-code", tmp_path / "own.py", "--data", photos, "--output"]
    assert "batch      32 =" in run(*flags, tmp_path / "a").ok().out
    run(*flags, tmp_path / "b", "--grad-accum-steps", "auto").refused("--grad-accum-steps auto", "Give a number")


def test_deformable_convolutions_are_not_recorded(quick, tmp_path):
    prelude = "from lockstep.tasks.images import network as setup; import torchvision\n"
    prelude += "setup._calm_head = lambda network: setattr(network, 'spare', torchvision.ops.DeformConv2d(1, 1, 1))\n"
    flags = [*quick, "--epochs", "1", "--max-samples", "24", "--workers", "0", "--cuda-graphs", "--output", tmp_path]
    out = run(*flags, prelude=COUNT_REPLAYS + prelude).ok().out
    assert "--cuda-graphs does nothing with deformable" in out and "replayed" not in out


def test_inputs_are_told_apart_by_name():
    code = """
import torch
from lockstep.engine.hardware.graphs import Graphed, on_stream
card = torch.device("cuda", 0)
with on_stream(torch.cuda.Stream(card)):
    network, one, two = torch.nn.PReLU().to(card), torch.ones(1, device=card), torch.full([1], 2.0, device=card)
    difference = Graphed(lambda inputs: network(inputs["a"]) - inputs["b"], network)
    print([difference(inputs).item() for inputs in ({"a": two, "b": one}, {"b": one, "a": two})])
"""
    assert "[1.0, 1.0]" in run("--version", prelude=code).ok().out


def test_weights_that_move_in_memory_end_the_replays(quick, tmp_path):
    moving = """
from lockstep.engine.learner import Learner
step = Learner._step
def moving(self, number):
    weight = self.network.classifier.weight
    weight.data = weight.data.clone()
    return step(self, number)
Learner._step = moving
"""
    assert "moves the weights" in with_and_without([*quick, "--epochs", "1"], tmp_path, prelude=moving)

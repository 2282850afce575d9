"""Networks with tied weights, unused parameters or unusual kernels."""

import json

import pytest
import torch
import yaml
from jobs import assert_same_run, run, signal_at, weights
from safetensors.torch import save_file

from lockstep.config.settings import TrainSettings
from lockstep.engine.learner import Ema
from lockstep.formats import checkpoints

NETWORKS = """
import timm, torch

class Tied(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.first, self.second, self.head = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(x.mean((2, 3))).tanh()))

class Skipping(Tied):
    def forward(self, x):
        return self.head(x.mean((2, 3))) if self.training and torch.rand(()) < 0.5 else super().forward(x)

class Gated(Tied):
    def forward(self, x):
        return self.head(torch.nn.functional.hardsigmoid(self.first(x.mean((2, 3)))))

for kind in (Tied, Skipping, Gated):
    def create(num_classes, kind=kind, **_):
        return kind(num_classes)
    create.__name__ = kind.__name__.lower()
    timm.models.register_model(create)
"""


@pytest.fixture
def own(photos, tmp_path):
    (tmp_path / "own.py").write_text(NETWORKS)
    flags = "--img-size 16 --epochs 2 --batch-size 24 --mixed-precision no --threads 1 --no-report --resume auto"
    return ["train.py", *flags.split(), "--model-code", tmp_path / "own.py", "--data", photos]


def without(names, checkpoint):
    saved = weights(checkpoint.parent, checkpoint.name)
    save_file({name: saved[name] for name in saved.keys() - names}, checkpoint / "model.safetensors")
    manifest = json.loads((checkpoint / checkpoints.MANIFEST).read_text())
    (checkpoint / checkpoints.MANIFEST).unlink()
    checkpoints.seal(checkpoint, manifest["step"], manifest["score"])


def test_tied_weights_are_saved_under_every_name_and_load_from_one(own, tmp_path):
    flags = [*own, "--model", "tied", "--output"]
    run(*flags, tmp_path / "a").ok()
    assert {"first.weight", "second.weight"} <= weights(tmp_path / "a", "checkpoints/step-00000008").keys()
    assert run(*flags, tmp_path / "b", prelude=signal_at(5)).code == 143
    without({"second.weight"}, tmp_path / "b/checkpoints/step-00000005")  # as `save_state` alone writes it
    run(*flags, tmp_path / "b").ok()
    assert_same_run(tmp_path / "a", tmp_path / "b")

    without({"second.bias"}, tmp_path / "b/checkpoints/step-00000008")
    run(*flags, tmp_path / "b").refused("second.bias", "--initial-checkpoint")


def test_the_average_moves_a_tied_weight_once_and_follows_a_replaced_buffer():
    network = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
    network[1].weight = network[0].weight
    network[0].weight.data.zero_()
    average = Ema(network, TrainSettings(model_ema_decay=0.5, model_ema_warmup=False))
    network[0].weight.data.fill_(8)
    average.update(network, 0)
    network[2].running_mean = torch.full([1], 2.0)
    network[2].num_batches_tracked += 7
    average.update(network, 1)
    assert average.module[1].weight.item() == 6
    assert (average.module[2].running_mean.item(), average.module[2].num_batches_tracked.item()) == (1, 7)


def searches(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())["find_unused_parameters"]


def test_ddp_searches_for_unused_parameters_only_where_there_may_be_some(own, quick, tmp_path):
    run(*own, "--model", "skipping", "--output", tmp_path / "own", processes=2).ok()
    short = [*quick, "--epochs", "1", "--max-samples", "48", "--drop", "0", "--output"]
    says = "from torch.nn.parallel import DistributedDataParallel as D\nforward = D.forward\n"
    says += "D.forward = lambda self, *a: (print('search', self.find_unused_parameters), forward(self, *a))[1]"
    assert "search True" not in run(*short, tmp_path / "plain", processes=2, prelude=says).ok().out
    spare = "from lockstep.tasks.images import network as c; import torch\n"
    spare += "c._calm_head = lambda network: setattr(network, 'spare', torch.nn.Linear(1, 1))"
    run(*short, tmp_path / "spare", processes=2, prelude=spare).ok()
    assert [searches(tmp_path / name) for name in ("own", "plain", "spare")] == [True, False, True]


def test_a_kernel_with_no_second_derivative_is_named(own, tmp_path):
    flags = [*own, "--model", "gated", "--opt", "adahessian", "--output", tmp_path / "run"]
    run(*flags).refused("--opt adahessian", "hardsigmoid_backward")

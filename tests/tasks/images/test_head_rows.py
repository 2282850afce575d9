"""A head's rows follow their names from an earlier model."""

import json

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from lockstep.config.settings import TrainSettings
from lockstep.data.samples import ArrayStore, Samples
from lockstep.nets.classifiers import Architecture, find_architecture
from lockstep.support.errors import UsageError
from lockstep.support.sizes import Size
from lockstep.tasks.images.network import create_network, has_new_head
from lockstep.tasks.images.objectives.multi_label import MultiLabel
from lockstep.tasks.images.objectives.regression import Regression
from lockstep.tasks.images.objectives.single_label import SingleLabel

NAMES = ["rust", "moss", "slate", "clay"]
INPUTS = torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
STARTS = pytest.mark.parametrize("start", ["initial_checkpoint", "pretrained"])


def saved(folder, network=None, name="test_resnet", **config):
    """Returns the outputs of the model that it saves."""
    torch.manual_seed(1)
    network = network or timm.create_model(name, num_classes=4, **config.get("model_args", {}))
    save_file(network.state_dict(), folder / "model.safetensors")
    inputs = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3, "num_classes": 4}
    described = {"architecture": name, "num_classes": 4, "label_names": NAMES, "pretrained_cfg": inputs}
    (folder / "config.json").write_text(json.dumps(described | config))
    return network.eval()(INPUTS)


def started(folder, objective, start="initial_checkpoint", labels=(0,), own=None):
    """The outputs of the network that a run would start from."""
    asked = TrainSettings(model=str(folder), **{start: start == "pretrained" or str(folder)})
    train = Samples(ArrayStore(np.zeros(0), "made"), np.arange(len(labels)), np.array(labels), objective.classes)
    architecture = Architecture.of_module(own) if own else find_architecture(str(folder))
    options = {"own_copy": own, "size": Size(32, 32), "objective": objective, "train": train, "resuming": False}
    return create_network(asked, architecture, **options).eval()(INPUTS)


def classes(*names, ids=None):
    return SingleLabel(list(names), list(names), ids)


def are_close(first, second):
    return torch.allclose(first, second, atol=1e-5)


@STARTS
@pytest.mark.parametrize("names", [sorted(NAMES), ["slate", "Rust"], ["fern", *NAMES], ["fern", "ash", "oak", "moss"]])
def test_a_class_keeps_its_logit_and_a_new_one_never_wins(names, start, tmp_path, messages):
    earlier = saved(tmp_path)
    found = started(tmp_path, classes(*names), start)
    kept = [output for output, name in enumerate(names) if name.lower() in NAMES]
    assert are_close(found[:, kept], earlier[:, [NAMES.index(names[output].lower()) for output in kept]])
    assert set(found.argmax(1).tolist()) <= set(kept) and "so new" not in messages()


def test_both_heads_of_a_distilled_network_follow(tmp_path):
    arguments = {"img_size": 32, "depth": 1, "embed_dim": 12}
    earlier = saved(tmp_path, name="deit_tiny_distilled_patch16_224", model_args=arguments)
    assert are_close(started(tmp_path, classes(*NAMES[::-1])), earlier.flip(1))


@STARTS
def test_a_label_keeps_its_logit_and_a_new_one_starts_at_its_frequency(start, tmp_path):
    earlier = saved(tmp_path, task="multilabel", format_version=2)
    names = ["fern", "clay", "moss"]
    found = started(tmp_path, MultiLabel(names, names), start, labels=np.eye(9, 3))
    assert are_close(found[:, 1:], earlier[:, [3, 1]]) and are_close(found[:, 0].sigmoid(), torch.tensor(1.5 / 10))


@STARTS
@pytest.mark.parametrize("names", [NAMES, ["clay", "fern", "rust"]])
def test_a_target_keeps_its_numbers_in_another_runs_units(names, start, tmp_path):
    mean, std = [10, 20, 30, 40], [1, 2, 3, 4]
    earlier = saved(tmp_path, task="regression", format_version=2, target_mean=mean, target_std=std) * torch.tensor(std)
    numbers = dict(zip(NAMES, (earlier + torch.tensor(mean)).T, strict=True))
    objective = Regression(names, names)
    objective.mean, objective.std = (7.0,) * len(names), (5.0,) * len(names)
    found = started(tmp_path, objective, start) * 5 + 7
    for name, column in zip(names, found.T, strict=True):
        assert are_close(column, numbers.get(name, torch.tensor(7.0)))


@STARTS
def test_other_names_get_none_of_the_rows_and_no_names_get_them_in_order(start, tmp_path):
    earlier = saved(tmp_path)
    assert not started(tmp_path, classes(*"abcd"), start).any()
    assert are_close(started(tmp_path, classes(*"0123"), start), earlier)
    saved(tmp_path, label_names=None)
    assert are_close(started(tmp_path, classes(*"abcd"), start), earlier)
    saved(tmp_path, label_names=list("1234"))
    assert are_close(started(tmp_path, classes(*"abcd", ids=list("4321")), start), earlier.flip(1))


def test_a_head_counts_as_new_if_most_of_its_rows_are(tmp_path):
    saved(tmp_path)
    asked = TrainSettings(pretrained=True)
    found = [has_new_head(asked, find_architecture(str(tmp_path)), classes(*own)) for own in ([*NAMES, "a"], "abcd")]
    assert found == [False, True]


def test_a_callers_module_follows_too_or_is_refused(tmp_path):
    def module(*last):
        return nn.Sequential(nn.Conv2d(3, 4, 32), nn.Flatten(), nn.Linear(4, 4), *last)

    earlier = saved(tmp_path, module(nn.LogSoftmax(1)))
    assert are_close(started(tmp_path, classes(*NAMES[::-1]), own=module(nn.LogSoftmax(1))), earlier.flip(1))
    slopes = nn.PReLU(4)
    slopes.weight.data = torch.arange(4.0)
    earlier = saved(tmp_path, module(nn.BatchNorm1d(4), slopes))
    own = module(nn.BatchNorm1d(4), slopes)
    with pytest.raises(UsageError, match="--class-map"):
        started(tmp_path, classes(*NAMES[::-1]), own=own)
    assert are_close(started(tmp_path, classes(*NAMES), own=own), earlier)

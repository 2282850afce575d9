import argparse
import json
import os

import pytest
import timm
import torch
import torchvision
from jobs import records, run, weights
from safetensors.torch import save_file

from lockstep.nets.classifiers import build_classifier, find_architecture
from lockstep.nets.weights import fit_weights, read_state
from lockstep.support.errors import UsageError


@pytest.mark.parametrize(("name", "millions"), [("preact_resnet110", 1.73), ("wrn28_10", 36.48), ("wrn16_4", 2.75)])
def test_parameter_counts_are_the_papers(name, millions):
    with torch.device("meta"):
        network = build_classifier(find_architecture(name), 10, False)
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6, 2) == millions


def test_the_whitening_layer_whitens():
    network, inputs = build_classifier(find_architecture("fastnet"), 10, False), torch.randn(64, 3, 16, 16).cumsum(3)
    network.initialize_from(inputs)
    outputs = network.whiten(inputs)[:, :12].transpose(0, 1).flatten(1)
    torch.testing.assert_close(outputs @ outputs.T / outputs.shape[1], torch.eye(12), atol=0.01, rtol=0)


@pytest.mark.parametrize(("arguments", "window"), [({}, 2), ({"pool_size": 3}, 3)])
def test_a_saved_fastnet_keeps_its_pooling(tmp_path, arguments, window):
    """The weights fit either window, so the wrong one would only show in the scores."""
    config = {"architecture": "fastnet", "family": "fastnet", "model_args": {"widths": [24, 24], **arguments}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    network = build_classifier(find_architecture(str(tmp_path)), 10, False)
    pools = [module for module in network.modules() if isinstance(module, torch.nn.MaxPool2d)]
    assert [(pool.kernel_size, pool.stride) for pool in pools] == [(window, 2)] * 2


@pytest.mark.parametrize(
    "flags",
    [
        "--model torchvision/shufflenet_v2_x0_5 --in-chans 1",
        "--model torchvision/googlenet --aux-factor 0.3 --img-size 64",
        "--model preact_resnet20 --model-ema",
        "--model fastnet --tta",
        "--model tfnas_example",
        "--model test_vit --in-chans 1 --layer-decay 0.8",
    ],
)
def test_every_family_saves_a_best_that_evaluates_unaided(photos, tmp_path, flags):
    common = ["--epochs", "1", "--max-samples", "32", "--batch-size", "16", "--img-size", "32", "--no-report"]
    run("train.py", "--data", photos, *common, *flags.split(), "--output", tmp_path / "run").ok()
    (tmp_path / "run/best").rename(tmp_path / "moved")
    run(
        "evaluate.py",
        "--checkpoint",
        tmp_path / "moved",
        "--data",
        photos,
        "--max-samples",
        "32",
        "--json",
        tmp_path / "j",
    ).ok()
    logged, found = (
        json.loads((tmp_path / "moved/config.json").read_text())["scores"],
        json.loads((tmp_path / "j").read_text()),
    )
    assert {name: found[name] for name in logged} == pytest.approx(logged, rel=1e-5)
    if "test_vit" in flags:
        plain = timm.create_model(f"local-dir:{tmp_path / 'moved'}", pretrained=True)
        assert all(torch.equal(plain.state_dict()[key], value) for key, value in weights(tmp_path, "moved").items())


def test_inceptions_auxiliary_head_trains_and_is_not_scored(photos, tmp_path):
    flags = [
        "--model",
        "inception_v3",
        "--aux-factor",
        "0.1",
        "--max-samples",
        "3",
        "--batch-size",
        "2",
        "--epochs",
        "1",
    ]
    run("train.py", "--data", photos, *flags, "--no-report", "--output", tmp_path).ok()
    assert weights(tmp_path)["AuxLogits.conv0.bn.num_batches_tracked"] == 1
    assert records(tmp_path, "val")[0]["samples"] == 3


def test_torchvisions_published_weights(tmp_path, monkeypatch):
    original, url = torchvision.models.squeezenet1_1(), torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(original.state_dict(), tmp_path / "hub/checkpoints" / url.rpartition("/")[2])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    network = build_classifier(find_architecture("torchvision/squeezenet1_1"), 3, True)
    assert torch.equal(network.features[0].weight, original.features[0].weight)
    assert len(network.classifier[1].weight) == 3


@pytest.mark.parametrize("form", ["safetensors", "plain", "wrapped"])
def test_initial_weights_in_every_form(tmp_path, messages, form):
    state, path = timm.create_model("test_resnet", num_classes=7).state_dict(), tmp_path / "weights"
    if form == "safetensors":
        save_file(state, path)
    elif form == "plain":
        torch.save({f"_orig_mod.{key}": value for key, value in state.items()}, path)
    else:
        torch.save(
            {"args": argparse.Namespace(), "model": {f"module._orig_mod.{k}": v for k, v in state.items()}}, path
        )
    network = timm.create_model("test_resnet", num_classes=3)
    fit_weights(network, read_state(path), path)
    assert all(
        torch.equal(value, state[key]) for key, value in network.state_dict().items() if not key.startswith("fc")
    )
    assert "fc.weight [7, 96] -> [3, 96]" in messages()
    with pytest.raises(UsageError, match=r"Nothing in .*weights matches"):
        fit_weights(timm.create_model("test_vit"), read_state(path), path)


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Payload()}, tmp_path / "w.pth")
    for load in (read_state, lambda path: find_architecture(str(path))):
        with pytest.raises(UsageError, match="runs no code"):
            load(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


OWN_MODEL = """
from timm.models import register_model
from torch import nn

@register_model
def my_net(num_classes=1000, **_):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, num_classes))
"""


def test_a_users_code_runs_only_by_its_flag(quick, photos, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_MODEL)
    code, folder = ["--model-code", tmp_path / "mine.py"], tmp_path / "run"
    run(*quick, "--model", "my_net", *code, "--output", folder).ok()
    run("evaluate.py", "--checkpoint", folder, "--data", photos).refused("--model-code")
    run("train.py", "--config", folder / "config.yaml").refused("--model-code")
    run("train.py", "--resume", folder).refused("--model-code")
    run("evaluate.py", "--checkpoint", folder, "--data", photos, *code).ok()

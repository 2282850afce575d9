"""Weights that were trained at another input size."""

import json
import re
import sys

import pytest
import timm
import torch
import torchvision
from jobs import run, weights
from safetensors.torch import save_file
from timm.models.vision_transformer_sam import get_rel_pos
from torch import nn
from torch.nn import functional

from lockstep.nets.classifiers import build_classifier, find_architecture
from lockstep.nets.weights import fit_weights
from lockstep.support.errors import UsageError

VIT = {"depth": 1, "embed_dim": 24, "num_heads": 2}


def pair(name, sizes, **arguments):
    """Random weights at the first size, and a network at the second."""
    torch.manual_seed(0)
    trained, network = (timm.create_model(name, img_size=size, num_classes=3, **arguments) for size in sizes)
    for parameter in trained.parameters():
        nn.init.normal_(parameter)
    return trained.state_dict(), network


def bicubic(grid, side):
    return functional.interpolate(grid, (side, side), mode="bicubic", antialias=True)


@pytest.mark.parametrize(
    ("name", "sizes", "arguments"),
    [
        ("test_vit", (160, 64), {}),
        ("test_vit", (32, 96), {"reg_tokens": 4}),
        ("test_vit", (160, 64), {"reg_tokens": 4, "no_embed_class": True}),
        ("deit_tiny_distilled_patch16_224", (224, 64), VIT),
        ("beit_base_patch16_224", (224, 64), VIT),
        ("swin_tiny_patch4_window7_224", (224, 32), {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1)}),
        ("test_maxvit", (160, 64), {}),
        ("nest_tiny", (224, 64), {"mlp_ratio": 0.25}),
        ("efficientvit_m0", (224, 128), {}),
    ],
)
def test_weights_are_resampled_as_timm_loads_them(name, sizes, arguments, messages):
    state, network = pair(name, sizes, **arguments)
    expected = sys.modules[type(network).__module__].checkpoint_filter_fn(dict(state), network)
    fit_weights(network, state, "weights", whole=True)
    torch.testing.assert_close(network.state_dict(), expected, atol=0, rtol=0, check_stride=False)
    assert "another input size" in messages()


def test_layouts_that_timms_loaders_leave_out():
    state, network = pair("pit_ti_224", (224, 64), depth=[1, 1, 1])
    fit_weights(network, state, "weights", whole=True)
    torch.testing.assert_close(network.pos_embed, bicubic(state["pos_embed"], 7))

    state, network = pair("samvit_base_patch16", (160, 64), global_attn_indexes=[0], **VIT)
    fit_weights(network, state, "weights", whole=True)
    torch.testing.assert_close(network.pos_embed, bicubic(state["pos_embed"].movedim(3, 1), 4).movedim(1, 3))
    loaded = network.blocks[0].attn.rel_pos_h
    torch.testing.assert_close(get_rel_pos(4, 4, loaded), get_rel_pos(4, 4, state["blocks.0.attn.rel_pos_h"]))


def test_torchvisions_transformer_keeps_its_class_token():
    trained, network = (torchvision.models.VisionTransformer(size, 16, 1, 2, 8, 8) for size in (96, 32))
    fit_weights(network, trained.state_dict(), "weights", whole=True)
    before, after = trained.encoder.pos_embedding[0], network.encoder.pos_embedding[0]
    assert torch.equal(after[0], before[0])
    torch.testing.assert_close(after[1:], bicubic(before[1:].T.reshape(1, 8, 6, 6), 2).reshape(8, 4).T)


@pytest.mark.parametrize("trained_at", [224, 96])
def test_what_cannot_be_resampled_names_the_size_that_fits(trained_at):
    def mixer(size):
        with torch.device("meta"):
            return timm.create_model("mixer_s32_224", img_size=size)

    state = mixer(trained_at).state_dict()
    with pytest.raises(UsageError, match="mlp_tokens") as refusal:
        fit_weights(mixer(64), state, "weights")
    advised = mixer(int(re.search(r"--img-size (\d+)", str(refusal.value))[1]))
    assert {key: value.shape for key, value in advised.state_dict().items()} == {k: v.shape for k, v in state.items()}


def test_only_a_head_may_be_new(messages):
    def network(flat, hidden, classes):
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(flat, hidden), nn.Linear(hidden, classes))

    state = network(16, 8, 3).state_dict()
    other_head = network(16, 6, 5)
    fit_weights(other_head, state, "weights")
    assert torch.equal(other_head[0].weight, state["0.weight"])
    assert "so new: 2.weight" in messages()
    with pytest.raises(UsageError, match=r"2.weight \[8, 16\] -> \[8, 64\].*--img-size"):
        fit_weights(network(64, 8, 3), state, "weights")

    state, vit = pair("test_vit", (160, 160))
    vit.pretrained_cfg = {}  # which spares the search for a size
    with pytest.raises(UsageError, match="lacks the position embedding pos_embed"):
        fit_weights(vit, {key: value for key, value in state.items() if key != "pos_embed"}, "weights")
    with pytest.raises(UsageError, match=r"pos_embed \[1, 71, 64\]"):  # a grid of 7 x 10
        fit_weights(vit, state | {"pos_embed": torch.zeros(1, 71, 64)}, "weights")


def test_an_auxiliary_head_may_be_new_too():
    with torch.device("meta"):
        state = torchvision.models.GoogLeNet(1000, init_weights=False).state_dict()
    network = torchvision.models.GoogLeNet(3, init_weights=False)
    fit_weights(network, {key: torch.ones_like(value, device="cpu") for key, value in state.items()}, "w", width=3)
    assert (network.aux1.fc1.weight == 1).all()


def test_a_grey_stem_is_spread_over_the_colours():
    grey, colour = (timm.create_model("test_resnet", in_chans=channels).eval() for channels in (1, 3))
    fit_weights(colour, grey.state_dict(), "weights")
    inputs = torch.randn(2, 1, 32, 32)
    torch.testing.assert_close(colour(inputs.repeat(1, 3, 1, 1)), grey(inputs))


def test_a_folder_of_a_family_that_timm_does_not_resample(tmp_path, monkeypatch):
    # Which families those are changes between timm's releases.
    monkeypatch.setattr("timm.models.pit.checkpoint_filter_fn", lambda state, _network: state)
    state, _ = pair("pit_ti_224", (224, 224), depth=[1, 1, 1])
    save_file(state, tmp_path / "model.safetensors")
    published = {"input_size": [3, 224, 224], "fixed_input_size": True, "num_classes": 3, "classifier": "head"}
    config = {"architecture": "pit_ti_224", "model_args": {"depth": [1, 1, 1]}, "pretrained_cfg": published}
    (tmp_path / "config.json").write_text(json.dumps(config))
    network = build_classifier(find_architecture(str(tmp_path)).fitted(64, pretrained=True), 5, pretrained=True)
    torch.testing.assert_close(network.pos_embed, bicubic(state["pos_embed"], 7))


def test_training_and_evaluating_at_another_size(photos, tmp_path):
    state = timm.create_model("test_vit", num_classes=3).state_dict()
    state["pos_embed"].fill_(0.25)
    torch.save(state, tmp_path / "vit.pth")
    data = ["--data", photos, "--max-samples", "12", "--workers", "0"]
    train = ["train.py", *data, "--model", "test_vit", "--lr", "0", "--epochs", "1", "--no-report"]
    for start, size in ((tmp_path / "vit.pth", 64), (tmp_path / "64", 32)):
        run(*train, "--initial-checkpoint", start, "--img-size", size, "--output", tmp_path / str(size)).ok()
        expected = torch.full((1, 1 + (size // 16) ** 2, 64), 0.25)
        torch.testing.assert_close(weights(tmp_path / str(size))["pos_embed"], expected)
    scored = run(
        "evaluate.py", "--checkpoint", tmp_path / "64", "--img-size", "32", *data, "--json", tmp_path / "j.json"
    )
    assert "another input size" in scored.ok().text
    logged = json.loads((tmp_path / "32/best/config.json").read_text())["scores"]
    assert json.loads((tmp_path / "j.json").read_text())["loss"] == pytest.approx(logged["loss"], rel=1e-5)

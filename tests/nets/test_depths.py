"""A probe's features, against hooks on timm's own pass."""

import pytest
import timm
import torch
from torch.nn import functional

from lockstep.nets.depths import DepthProbe, count_depths, rename_for


def features_of(probe, images):
    heard = []
    probe.get_classifier().register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0]))
    assert probe.eval()(images).shape == (len(images), 3)
    return heard[0]


def outputs_of(network, names, images):
    heard = []
    for name in names:
        network.get_submodule(name).register_forward_hook(lambda *call: heard.append(call[2]))
    return heard, network(images)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "mobilenetv3_small_050"])
def test_a_convolutional_probe_takes_the_means_of_the_last_four_stages(name):
    probe = DepthProbe(timm.create_model(name), 4, 3)
    images = torch.randn(2, 3, 64, 64)
    found = features_of(probe, images)
    maps, last = outputs_of(probe.body, [stage["module"] for stage in probe.body.feature_info[-4:]], images)
    parts = [*(own.mean((2, 3)) for own in maps), last]
    torch.testing.assert_close(found, torch.cat([functional.layer_norm(own, own.shape[1:]) for own in parts], 1))
    assert probe.last_width == last.shape[1]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {}),
        ("test_vit", {"reg_tokens": 2}),
        ("test_vit", {"class_token": False, "global_pool": "avg"}),
        ("eva02_tiny_patch14_224", {}),
    ],
)
def test_a_transformers_probe_takes_class_tokens_and_means_of_patches(name, options):
    probe = DepthProbe(timm.create_model(name, depth=12, img_size=112, **options), 4, 3)
    body = probe.body
    images = torch.randn(2, 3, 112, 112)
    found = features_of(probe, images)
    blocks, last = outputs_of(body, [f"blocks.{index}" for index in (5, 7, 9, 11)], images)
    tokens = list(map(body.norm, blocks))
    first = [] if body.cls_token is None else [own[:, 0] for own in tokens[:-1]]
    torch.testing.assert_close(
        found, torch.cat([*first, *(own[:, body.num_prefix_tokens :].mean(1) for own in tokens), last], 1)
    )


def test_weights_pass_between_a_probe_and_its_plain_network_and_other_families_have_one_depth():
    plain = timm.create_model("test_resnet", num_classes=0)
    probe = DepthProbe(timm.create_model("test_resnet"), 4, 3)
    lacking = probe.load_state_dict(rename_for(probe, plain.state_dict()), strict=False).missing_keys
    assert lacking == ["depth_head.weight", "depth_head.bias"]
    torch.testing.assert_close(rename_for(plain, probe.state_dict()), plain.state_dict())
    assert count_depths(timm.create_model("test_byobnet")) == 1

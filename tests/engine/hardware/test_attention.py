"""The kernels that other CPUs than this one may choose, against torch's own."""

import copy

import pytest
import timm
import torch
import transformers

from lockstep.engine.hardware import attention
from lockstep.engine.hardware.runtime import flushing_denormals
from lockstep.nets.heads import count_flops
from lockstep.support.sizes import Size


@pytest.fixture(autouse=True)
def on_a_zen_5(monkeypatch):
    monkeypatch.setattr(attention, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(attention, "has_slow_mkl", lambda: True)
    torch.manual_seed(0)


def tuned(network):
    attention.tune_transformers(own := copy.deepcopy(network))
    return copy.deepcopy(own)


def operations_of(work):
    with torch.profiler.profile() as profile:
        result = work()
    return result, " ".join({event.name for event in profile.events()})


def vit(side=64, **options):
    return timm.create_model("test_vit", img_size=side, **options)


def dinov2():
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=64)
    return transformers.Dinov2ForImageClassification(config)


def train_in_bf16(network, x):
    with torch.autocast("cpu", torch.bfloat16):
        logits = getattr(output := network(x), "logits", output)
    logits.float().square().sum().backward()
    return torch.cat([each.grad.flatten() for each in network.parameters() if each.grad is not None])


@pytest.mark.parametrize("make", [vit, dinov2])
def test_few_tokens_in_bf16_attend_by_products_and_give_the_flash_kernels_gradients(make):
    network, x = make(), torch.randn(2, 3, 64, 64)
    found, ours = operations_of(lambda: train_in_bf16(tuned(network), x))
    expected, theirs = operations_of(lambda: train_in_bf16(network, x))
    assert "scaled_dot_product" in theirs and "scaled_dot_product" not in ours
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_gradient_checkpointing_gives_the_same_bits():
    network, x = vit(), torch.randn(2, 3, 64, 64)
    (recomputing := tuned(network)).set_grad_checkpointing()
    assert torch.equal(train_in_bf16(recomputing, x), train_in_bf16(tuned(network), x))


@pytest.mark.parametrize(("side", "options"), [(288, {}), (64, {"attn_drop_rate": 0.1})])
def test_many_tokens_and_dropout_are_left_to_torch(side, options):
    network = tuned(vit(side, **options))
    assert "scaled_dot_product" in operations_of(lambda: train_in_bf16(network, torch.randn(1, 3, side, side)))[1]


def test_scoring_takes_onednns_linear_and_training_and_counting_do_not():
    network, x = vit().eval(), torch.randn(3, 3, 64, 64)
    own = tuned(network)
    with torch.no_grad():
        found, operations = operations_of(lambda: own(x))
        assert count_flops(own, 3, Size(64, 64)) == count_flops(network, 3, Size(64, 64))
    assert "_linear_pointwise" in operations
    torch.testing.assert_close(found, network(x), rtol=1e-4, atol=1e-5)
    assert torch.equal(own(x), network(x))


def test_denormals_are_flushed_on_every_thread_and_only_meanwhile():
    small = torch.full((1_000_000,), 1e-30)

    def count_kept():
        return int((small * 1e-10).view(torch.int32).count_nonzero())

    assert count_kept() == len(small)
    with flushing_denormals():
        assert count_kept() == 0
    assert count_kept() == len(small)

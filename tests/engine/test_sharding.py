"""FSDP2 against DDP, on CPU processes."""

import shutil

import pytest
import sharding
import torch
from jobs import assert_same_run, records, run, signal_at, weights
from safetensors.torch import load_file

NETWORKS = {
    "vit": "--model test_vit --opt adamw --lr 1e-4 --clip-grad 0.01 --clip-mode value --mixed-precision no",
    "batchnorm": "--opt sgd --lr 0.01 --clip-grad 1 --grad-accum-steps 2 --mixed-precision no",
}
# Each process must hold a half of every block, and of the average.
IS_SHARDED = """
from lockstep.engine.learner import Learner
unchecked = Learner.update
def checked(self, *arguments):
    values = unchecked(self, *arguments)
    for network in self.versions.values():
        held = sum(parameter.to_local().numel() for parameter in network.parameters())
        assert held < 0.55 * sum(parameter.numel() for parameter in network.parameters())
    assert sum(hasattr(module, "unshard") for module in self.network.modules()) > 4
    return values
Learner.update = checked
"""


def run_sharded(*argv, prelude="", processes=2):
    return run(*argv, processes=processes, env=sharding.ENVIRONMENT, prelude=sharding.PRELUDE + prelude)


@pytest.mark.parametrize("network", NETWORKS)
def test_shards_give_the_weights_of_replicas_and_resume_exactly(quick, tmp_path, network):
    flags = [*quick, *NETWORKS[network].split(), "--model-ema", "--no-fused-kernels", "--no-channels-last"]
    flags += ["--resume", "auto", "--output"]
    run(*flags, tmp_path / "ddp", processes=2).ok()
    assert "with FSDP2" in run_sharded(*flags, tmp_path / "fsdp", prelude=IS_SHARDED).ok().out
    for name in ("last/model.safetensors", "checkpoints/step-00000008/average.safetensors"):
        ours, theirs = (load_file(tmp_path / kind / name) for kind in ("fsdp", "ddp"))
        torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-6)

    assert run_sharded(*flags, tmp_path / "parts", prelude=signal_at(2)).code == 143
    assert run_sharded(*flags, tmp_path / "parts", prelude=signal_at(6, "SIGKILL")).code
    assert "at step 4 of" in run_sharded(*flags, tmp_path / "parts").ok().out
    assert_same_run(tmp_path / "fsdp", tmp_path / "parts")


def test_a_sharded_run_continues_on_other_counts_and_without_fsdp(quick, tmp_path):
    """With no BatchNorm or dropout, the number of processes changes only the rounding."""
    flags = [*quick, "--model", "test_convnext", "--drop", "0", "--drop-path", "0", "--mixed-precision", "no"]
    flags += ["--lr", "1e-3", "--resume", "auto", "--output"]
    run(*flags, tmp_path / "whole").ok()
    assert run_sharded(*flags, tmp_path / "three", prelude=signal_at(4)).code == 143
    shutil.copytree(tmp_path / "three", tmp_path / "one")
    run_sharded(*flags, tmp_path / "three", processes=3).ok()
    run(*flags, tmp_path / "one").ok()
    for name in ("three", "one"):
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "whole"), atol=1e-4, rtol=0)


def test_a_fitted_head_trains_in_bf16_as_under_ddp(quick, body, tmp_path):
    flags = [*quick, "--model", body, "--pretrained", "--head-fit", "--mixed-precision", "bf16", "--epochs", "1"]
    flags += ["--no-fused-kernels", "--no-channels-last", "--log-with", "tensorboard", "--log-histograms", "--output"]
    run(*flags, tmp_path / "ddp", processes=2).ok()
    assert "warning" not in run_sharded(*flags, tmp_path / "fsdp").ok().text.lower()
    assert records(tmp_path / "fsdp")[0]["loss"] == pytest.approx(records(tmp_path / "ddp")[0]["loss"], rel=1e-5)


def test_grounding_is_sharded_too(grounding, tmp_path):
    flags = [*grounding, "--epochs", "1", "--output"]
    run(*flags, tmp_path / "ddp", processes=2).ok()
    run_sharded(*flags, tmp_path / "fsdp").ok()
    assert records(tmp_path / "fsdp")[0]["loss"] == pytest.approx(records(tmp_path / "ddp")[0]["loss"], rel=1e-4)


@pytest.mark.parametrize("flags", ["--opt lamb", "--clip-mode agc --clip-grad 0.01"])
def test_what_needs_whole_weights_is_refused_by_name(quick, flags):
    run_sharded(*quick, *flags.split()).refused(" ".join(flags.split()[:2]), "multi_gpu.yaml")

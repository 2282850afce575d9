"""Cards that cannot be used, and torch's switches."""

import pytest
import torch
from cards import needs_cuda_build, stand_in
from jobs import assert_same_run, run

from lockstep.support.tensors import on_device

OLD_DRIVER = {"failure": "The NVIDIA driver on your system is too old (found version 12040)."}
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@needs_cuda_build
@pytest.mark.parametrize(
    ("card", "processes", "words"),
    [
        (OLD_DRIVER, 1, ["driver on your system is too old", "whl/cu126"]),
        (OLD_DRIVER, 2, ["driver on your system is too old", "whl/cu126"]),
        ({"failure": NO_KERNEL, "capability": (7, 0)}, 1, ["capability 7.0) is older", "whl/cu126"]),
        ({"failure": NO_KERNEL, "capability": (12, 0)}, 1, ["capability 12.0) is newer", "Install the newest"]),
        ({"failure": "CUDA error: out of memory"}, 1, ["Free the card"]),
    ],
)
def test_a_card_that_torch_cannot_use_stops_the_run(quick, tmp_path, card, processes, words):
    result = run(*quick, "--output", tmp_path / "run", processes=processes, prelude=stand_in(**card))
    result.refused(*words, "CUDA_VISIBLE_DEVICES")
    assert not (tmp_path / "run").exists()


@needs_cuda_build
def test_a_cpu_that_was_asked_for_works_beside_such_a_card(quick, unbroken, tmp_path):
    card, asked = stand_in(**OLD_DRIVER), {"ACCELERATE_USE_CPU": "true"}
    run(*quick, "--output", tmp_path, prelude=card, env=asked).ok()
    assert_same_run(unbroken, tmp_path)
    run("--version", prelude=f"{card}import lockstep; lockstep.load({str(tmp_path)!r})", env=asked).ok()


@needs_cuda_build
def test_a_card_with_no_tf32_or_bf16_says_what_it_computes_in(quick, tmp_path):
    flags = [*quick, "--max-samples", "24", "--epochs", "1", "--workers", "0", "--output"]
    older = stand_in(capability=(6, 1))
    assert "precision  fp32\n" in run(*flags, tmp_path, prelude=older).ok().out


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('medium')",
    ],
)
def test_tf32_is_switched_and_put_back_whatever_the_user_set(setting):
    code = f"""
import torch
from torch.backends import cuda, cudnn, mkldnn
from lockstep.support.global_state import tf32
def read(expression):
    try:
        return eval(expression)
    except RuntimeError:
        return "mixed"
NEW = [f"{{owner}}.fp32_precision" for owner in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")]
OLD = ["cuda.matmul.allow_tf32", "cudnn.allow_tf32"]
ALL = [*NEW, *OLD, "mkldnn.matmul.fp32_precision", "torch.get_float32_matmul_precision()"]
{setting}
before = list(map(read, ALL))
with tf32(True):
    with tf32(False):
        assert list(map(read, NEW + OLD)) == ["ieee"] * 3 + [False] * 2
    assert list(map(read, NEW + OLD)) == ["tf32"] * 3 + [True] * 2
assert list(map(read, ALL)) == before
"""
    run("--version", prelude=code).ok()


def test_only_cuda_gets_a_copy_that_does_not_block(monkeypatch):
    copies = {}
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking=False: copies.update({device: non_blocking}))
    for name in ("cuda", "mps", "xpu"):
        on_device(torch.ones(2).numpy(), torch.device(name))
    assert {device.type: flag for device, flag in copies.items()} == {"cuda": True, "mps": False, "xpu": False}

import pytest
import torch
from jobs import assert_same_run, records, run, signal_at

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
AUGMENTED = [
    "--cutmix",
    "1",
    "--color-jitter",
    "0.4",
    "--hue",
    "0.1",
    "--reprob",
    "0.3",
    "--model-ema",
    "--clip-grad",
    "1",
]


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_resume_is_exact_when_deterministic(quick, tmp_path, precision):
    flags = [*quick, *AUGMENTED, "--deterministic", "--mixed-precision", precision, "--resume", "auto", "--output"]
    run(*flags, tmp_path / "a").ok()
    assert run(*flags, tmp_path / "b", prelude=signal_at(5)).code == 143
    run(*flags, tmp_path / "b").ok()
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_an_update_never_waits_for_the_gpu(quick, tmp_path):
    prelude = """
import torch
from lockstep.engine.learner import Learner
update = Learner.update
def strict(self, step, batches):
    assert torch.backends.cudnn.benchmark and torch.backends.cuda.matmul.allow_tf32
    torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
    try:
        return update(self, step, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
Learner.update = strict
"""
    assert torch.cuda.get_device_name() in run(*quick, *AUGMENTED, "--output", tmp_path, prelude=prelude).ok().out


def test_a_compiled_run_saves_plain_names(quick, photos, tmp_path):
    run(*quick, "--compile", "--output", tmp_path).ok()
    run("evaluate.py", "--checkpoint", tmp_path, "--data", photos).ok()
    assert b"_orig_mod" not in (tmp_path / "checkpoints/step-00000008/model.safetensors").read_bytes()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_synchronized_norms_match_one_process(quick, tmp_path):
    flags = [
        *quick,
        "--drop",
        "0",
        "--drop-path",
        "0",
        "--sync-bn",
        "--mixed-precision",
        "no",
        "--opt",
        "sgd",
        "--output",
    ]
    run(*flags, tmp_path / "a").ok()
    run(*flags, tmp_path / "b", processes=2).ok()
    assert records(tmp_path / "b")[0]["loss"] == pytest.approx(records(tmp_path / "a")[0]["loss"], rel=1e-2)

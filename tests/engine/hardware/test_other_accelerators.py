"""MPS stands for the accelerators that are not CUDA's. The stand-in refuses float64 on it."""

import json

import pytest
import torch
from jobs import records, run

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real card would be chosen first")
ON_MPS = "import stand_in; stand_in.install_mps()\n"
MIXED = "--mixup 1 --cutmix 1 --color-jitter 0.4 --hue 0.1 --reprob 0.5 --model-ema --clip-grad 1"


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_each_task_trains_and_scores_as_a_cpu_does(quick, photos, on_patches, patches, tmp_path, task):
    flags = quick if task == "classification" else [*on_patches(task), "--val-data", patches / "val.csv"]
    flags = [*flags, *MIXED.split(), "--epochs", "1", "--workers", "0", "--report", "--output", tmp_path / "run"]
    assert "device     mps" in run(*flags, prelude=ON_MPS).ok().out
    data = photos if task == "classification" else patches / "val.csv"
    scoring = ["evaluate", "--checkpoint", tmp_path / "run/last", "--data", data, "--json"]
    run(*scoring, tmp_path / "mps.json", "--workers", "0", prelude=ON_MPS).ok()
    run(*scoring, tmp_path / "cpu.json").ok()
    losses = [json.loads((tmp_path / name).read_text())["loss"] for name in ("mps.json", "cpu.json")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and records(tmp_path / "run", "val")


def test_grounding_trains(grounding):
    assert "device     mps" in run(*grounding, "--epochs", "1", "--workers", "0", prelude=ON_MPS).ok().out


def test_python_takes_the_device_for_its_own_loss_and_for_load(photos, tmp_path):
    (tmp_path / "own.py").write_text(f"""
import lockstep, torch
weight = torch.ones(3, device="mps")
loss = lambda logits, targets: torch.nn.functional.cross_entropy(logits * weight, targets)
run = lockstep.fit(model="fastnet", data={str(photos)!r}, loss=loss, epochs=1, img_size=32, workers=0, report=False)
print(lockstep.load(run).predict({str(photos / "val/red/2.png")!r}))
""")
    assert "Prediction" in run(str(tmp_path / "own.py"), prelude=ON_MPS).ok().out

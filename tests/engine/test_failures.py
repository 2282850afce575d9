import re
import shutil

import pytest
import torch
from jobs import Job, assert_same_run, records, run, saved_steps, signal_at, weights

from lockstep.engine.hardware.precision import training_kernels
from lockstep.formats.checkpoints import verify
from lockstep.support import files
from lockstep.support.errors import UsageError


def in_loss(code):
    """A prelude that runs `code` after each pass's loss, with its `values` and the `step` of its update."""
    return f"""
import os, torch
from lockstep.engine.learner import Learner
from lockstep.tasks.images.task import ImageTask as Classification
update, loss = Learner.update, Classification.loss
def counted(self, done, *args):
    global step
    step = done + 1
    return update(self, done, *args)
def hooked(self, *args):
    values = loss(self, *args)
    {code}
    return values
Learner.update, Classification.loss = counted, hooked
"""


def test_a_huge_rate_stops_at_a_named_step(quick, tmp_path):
    result = run(*quick, "--lr", "1e6", "--epochs", "9", "--checkpoint-steps", "1", "--output", tmp_path)
    result.refused("not finite", "--lr", code=1)
    assert saved_steps(tmp_path)[-1] < int(re.search(r"step (\d+)", result.err)[1])
    assert all(
        tensor.isfinite().all()
        for tensor in weights(tmp_path, f"checkpoints/step-{saved_steps(tmp_path)[-1]:08d}").values()
    )


def test_a_non_finite_loss_on_one_process_is_named_by_all(quick, tmp_path):
    prelude = in_loss('values["loss"] = values["loss"] * (torch.nan if (step, os.environ["RANK"]) == (5, "1") else 1)')
    job = Job(*quick, "--output", tmp_path, processes=2, prelude=prelude)
    job.wait().refused("loss is not finite at step 5", "step-00000004", code=1)
    assert (job.codes, saved_steps(tmp_path)) == ([1, 1], [4])


CPU_SCALER = """
import torch
from lockstep.engine import learner
create = learner.create_accelerator
def with_scaler(s, device):
    accelerator = create(s, device)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=s.loss_scale or 2.0**10, growth_interval=3)
    accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
    return accelerator
learner.create_accelerator = with_scaler
"""
OVERFLOW = CPU_SCALER + in_loss('values["loss"].register_hook(lambda g: g * (torch.inf if step in (2, 7) else 1))')


@pytest.mark.parametrize("static", [[], ["--loss-scale", "128"]])
def test_overflows_are_skipped_counted_and_resumed(quick, tmp_path, static):
    flags = [
        *quick,
        *static,
        "--mixed-precision",
        "no",
        "--clip-grad",
        "1",
        "--checkpoint-steps",
        "1",
        "--keep-checkpoints",
        "0",
    ]
    flags += ["--resume", "auto", "--output"]
    run(*flags, tmp_path / "a", prelude=OVERFLOW).ok()
    assert [row["overflows"] for row in records(tmp_path / "a", "train")] == [1, 1, 1, 2]
    heads = [weights(tmp_path / "a", f"checkpoints/step-0000000{step}")["classifier.weight"] for step in (1, 2, 3)]
    assert torch.equal(heads[0], heads[1]) and not torch.equal(heads[1], heads[2])
    assert run(*flags, tmp_path / "b", prelude=OVERFLOW + signal_at(3)).code == 143
    run(*flags, tmp_path / "b", prelude=OVERFLOW).ok()
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert torch.load(tmp_path / "b/checkpoints/step-00000008/scaler.pt")["scale"] == (128 if static else 2**9)


def test_clipping_sees_unscaled_gradients(quick, tmp_path):
    flags = [
        *quick,
        "--mixed-precision",
        "no",
        "--opt",
        "momentum",
        "--momentum",
        "0",
        "--weight-decay",
        "0",
        "--lr",
        "1",
    ]
    flags += ["--sched", "constant", "--warmup-epochs", "0", "--clip-grad", "0.01", "--checkpoint-steps", "1"]
    run(*flags, "--epochs", "1", "--output", tmp_path, prelude=CPU_SCALER).ok()
    before, after = (weights(tmp_path, f"checkpoints/step-0000000{step}") for step in (3, 4))
    change = torch.cat([(after[key] - before[key]).flatten() for key in before if key.endswith(("weight", "bias"))])
    assert float(change.norm()) == pytest.approx(0.01, rel=1e-2)


def test_an_exception_on_rank_1_ends_all_with_its_cause(quick, tmp_path):
    prelude = in_loss('if (step, os.environ["RANK"]) == (3, "1"): raise ValueError("a cosmic ray")')
    job = Job(*quick, "--output", tmp_path, processes=2, prelude=prelude)
    assert "error: Process 1 failed: ValueError: a cosmic ray" in job.wait().err
    assert job.codes == [1, 1]


def test_out_of_memory_names_the_remedy(quick, tmp_path):
    run(*quick, "--output", tmp_path, prelude=in_loss("torch.empty(2**50)")).refused("--grad-accum-steps", code=1)


def test_a_kernel_with_no_deterministic_form_is_named(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with (
        pytest.raises(UsageError, match=r"uses put_, .* Remove --deterministic"),
        training_kernels(torch.device("cuda"), deterministic=True),
    ):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))  # torch refuses this one on a CPU too
    assert not torch.are_deterministic_algorithms_enabled()


FILE_SIZE_LIMIT = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
""" + in_loss("step == 5 and resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))")
FAILING_SYNC = in_loss("""if step == 6: os.fsync = lambda _: open("/dev/full", "wb", 0).write(b"x")""")


@pytest.mark.parametrize(
    "prelude",
    [FILE_SIZE_LIMIT.format(size=10**5), FILE_SIZE_LIMIT.format(size=6 * 10**5), FAILING_SYNC],
    ids=["model", "optimizer", "sync"],
)
def test_a_failing_write_leaves_earlier_checkpoints_whole(quick, unbroken, tmp_path, prelude):
    flags = [*quick, "--keep-checkpoints", "1", "--resume", "auto", "--output", tmp_path]
    settle = "from lockstep.engine.loop import Trainer as T; s = T._save_checkpoint\n"
    settle += "T._save_checkpoint = lambda t: (s(t), t.folder.check(wait=True))\n"
    run(*flags, prelude=settle + prelude).refused("Could not write", "disk full", code=1)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000004"]
    assert verify(tmp_path / "checkpoints/step-00000004")["progress"]["step"] == 4
    assert weights(tmp_path, "best") and weights(tmp_path, "last")
    run(*flags).ok()
    assert_same_run(unbroken, tmp_path)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_replacing_a_folder(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(files, "_exchange", lambda *_: False)
    for name in ("old", "new"):
        with files.atomic_folder(tmp_path / "best") as folder:
            (folder / name).touch()
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")] == ["best", "best/new"]
    (tmp_path / "best").rename(tmp_path / ".best.old")  # a crash between the two renames
    (tmp_path / ".mine.old").mkdir()
    files.recover_folders(tmp_path, ["best"])
    assert (tmp_path / "best/new").exists() and (tmp_path / ".mine.old").exists()


def test_a_failing_tracker_only_warns(quick, unbroken, tmp_path):
    prelude = (
        "from accelerate import tracking as t; t.TensorBoardTracker.log = t.WandBTracker.start = lambda *a, **k: 1 / 0"
    )
    result = run(*quick, "--log-with", "wandb", "tensorboard", "--output", tmp_path, prelude=prelude).ok()
    assert result.out.count("warning: The tracker") == 2
    assert_same_run(unbroken, tmp_path)


def test_unreadable_files_are_named_once_and_never_scored(quick, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    for split in ("train", "val"):
        (data / split / "red/2.png").write_text("not an image")
    result = run(*quick, "--data", data, "--output", tmp_path / "a", processes=2).ok()
    assert [result.out.count(f"{split}/red/2.png") for split in ("train", "val")] == [1, 1]
    assert {(row["samples"], row["skipped"]) for row in records(tmp_path / "a", "val")} == {(100, 1)}
    for file in sorted(data.glob("train/*/*"))[::4]:
        file.write_text("")
    run(*quick, "--data", data, "--output", tmp_path / "b").refused("unreadable", "lockstep check")


def test_waiting_for_data_is_said_once(quick, tmp_path):
    prelude = """
import time
from lockstep.data.batches import TrainImages
from lockstep.engine import recorder
load, recorder._LEAST_SECONDS_FOR_WARNING = TrainImages.load, 0
TrainImages.load = lambda *args: (time.sleep(0.4), load(*args))[1]
"""
    assert run(*quick, "--output", tmp_path, prelude=prelude).ok().out.count("Raise --workers") == 1

import json
import os
import shutil
import signal
import sys

import pytest
import torch
import yaml
from jobs import ROOT, Job, assert_same_run, free_port, records, run, saved_steps, shell, signal_at, weights
from PIL import Image

from lockstep.engine.saving.run_folder import RunFolder
from lockstep.formats.checkpoints import surplus

EVERYTHING = "--aa rand-m9-mstd0.5 --cutmix 1 --model-ema --progressive-size 16 --grad-accum-steps 2 --reprob 0.3"


def test_resume_is_exact_from_an_update_a_validation_and_a_kill(quick, tmp_path):
    flags = [*quick, *EVERYTHING.split(), "--epochs", "4", "--resume", "auto", "--workers", "1"]
    run(*flags, "--output", tmp_path / "a").ok()
    flags += ["--output", tmp_path / "b"]
    assert run(*flags, prelude=signal_at(2)).code == 143
    assert saved_steps(tmp_path / "b") == [2]  # no finished update is lost
    assert run(*flags, prelude=signal_at(8, "SIGINT", "validation")).code == 130
    assert run(*flags, prelude=signal_at(14, "SIGKILL")).code == -9
    assert saved_steps(tmp_path / "b") == [8, 12]
    run("train.py", "--resume", "auto", "--output", tmp_path / "b").ok()
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert "ema_top1" in records(tmp_path / "b", "val")[0]


def test_resume_is_exact_on_three_processes(quick, tmp_path):
    flags = [*quick, "--model-ema", "--resume", "auto", "--output"]
    run(*flags, tmp_path / "a", processes=3).ok()
    job = Job(*flags, tmp_path / "b", processes=3, prelude=signal_at(5, rank=2))
    job.wait()
    assert job.codes == [143] * 3  # one process was signalled, and all agreed
    run(*flags, tmp_path / "b", processes=3).ok()
    assert_same_run(tmp_path / "a", tmp_path / "b")


NOTE_POSITIONS = """
from lockstep.data import batches
crop = batches.resize.crop_into
def noted(out, *args):
    crop(out, *args)
    import zlib
    with open({path!r}, "a") as file:
        file.write(str(zlib.crc32(out.tobytes())) + "\\n")
batches.resize.crop_into = noted
"""


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_another_process_count_sees_the_same_pixels_and_rates(quick, tmp_path, before, after):
    def noting(name):
        return NOTE_POSITIONS.format(path=str(tmp_path / name))

    flags = [*quick, "--resume", "auto", "--output"]
    run(*flags, tmp_path / "a", prelude=noting("a.txt")).ok()
    assert run(*flags, tmp_path / "b", processes=before, prelude=signal_at(5)).code == 143
    assert "hardware changed" in run(*flags, tmp_path / "b", processes=after, prelude=noting("b.txt")).ok().out
    assert [(r["step"], r["lr"]) for r in records(tmp_path / "a", "train")] == [
        (r["step"], r["lr"]) for r in records(tmp_path / "b", "train")
    ]
    whole, rest = ((tmp_path / name).read_text().split() for name in ("a.txt", "b.txt"))
    # The last 24 of each are the report's samples.
    assert sorted(rest[:-24]) == sorted(whole[5 * 24 : -24])


def test_resuming_at_95_percent_decodes_the_rest_alone(quick, tmp_path):
    flags = [
        *quick,
        "--epochs",
        "1",
        "--batch-size",
        "5",
        "--cache",
        "off",
        "--resume",
        "auto",
        "--output",
        tmp_path / "r",
    ]
    assert run(*flags, prelude=signal_at(19)).code == 143
    no_samples = "from lockstep.tasks.images.task import ImageTask as C; C.findings = lambda *_: {}"
    run(*flags, prelude=NOTE_POSITIONS.format(path=str(tmp_path / "crops")) + no_samples).ok()
    assert len((tmp_path / "crops").read_text().split()) == 5


def test_two_nodes_with_separate_folders_even_if_they_swap(quick, tmp_path):
    flags = [*quick, "--resume", "auto"]
    run(*flags, "--output", tmp_path / "a", processes=2).ok()
    nodes = [["--output", tmp_path / name, "--cache-dir", tmp_path / f"{name}-cache"] for name in ("first", "second")]
    assert run(*flags, nodes=nodes, prelude=signal_at(2)).code == 143
    assert run(*flags, nodes=nodes, prelude=signal_at(5)).code == 143
    assert not (tmp_path / "second").exists()
    run(*flags, nodes=nodes[::-1]).ok()
    assert_same_run(tmp_path / "a", tmp_path / "second")

    # A node that drew an id of its own, in a launch that saved nothing, takes the run's.
    third = RunFolder(tmp_path / "third")
    third.path.mkdir()
    third.identify("stray")
    run(*flags, nodes=[["--output", third.path], nodes[0]]).ok()
    assert_same_run(tmp_path / "a", third.path)
    assert third.run_id == RunFolder(tmp_path / "first").run_id


@pytest.mark.slow
def test_torchrun_restarts_a_job_that_lost_a_process(quick, tmp_path):
    flags = [*quick[1:], "--resume", "auto", "--output"]
    run("train.py", *flags, tmp_path / "a", processes=2).ok()
    dies_once = signal_at(5, "SIGKILL", rank=1)
    (tmp_path / "job.py").write_text(
        f"import os\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': exec({dies_once!r})\n"
        "from lockstep.train import main\nmain()\n"
    )
    elastic = "--nproc-per-node 2 --max-restarts 1 --local-addr 127.0.0.1 --rdzv-backend c10d --rdzv-conf is_host=1"
    address = ["--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    result = shell("torchrun", *elastic.split(), *address, tmp_path / "job.py", *flags, tmp_path / "b").ok()
    assert "at step 4 of 8" in result.out
    assert_same_run(tmp_path / "a", tmp_path / "b")


SLOW = """
import os, signal, time, torch
from lockstep.tasks.images.task import ImageTask as Classification
loss, calls = Classification.loss, []
def slow(self, *args):
    values = loss(self, *args)
    calls.append(0)
    if len(calls) == 4:  # the second pass of the second update, with BatchNorm's statistics already moved
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep({seconds})
    return values
Classification.loss = slow
"""


@pytest.mark.parametrize(("processes", "seconds"), [(1, 3600), (2, 1.5)])
def test_a_slow_update_is_abandoned(quick, tmp_path, processes, seconds):
    flags = [*quick, "--grad-accum-steps", "2", "--resume", "auto", "--output"]
    run(*flags, tmp_path / "a", processes=processes).ok()
    assert run(*flags, tmp_path / "b", processes=processes, prelude=SLOW.format(seconds=seconds)).code == 143
    assert saved_steps(tmp_path / "b") == [1]
    run(*flags, tmp_path / "b", processes=processes).ok()
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_max_time_saves_and_is_not_inherited(quick, unbroken, tmp_path):
    result = run(*quick, "--max-time", "0.01", "--output", tmp_path)
    assert (result.code, "Stopped by --max-time" in result.out) == (75, True)
    run("train.py", "--resume", "auto", "--output", tmp_path).ok()
    assert_same_run(unbroken, tmp_path)


def test_early_stopping_counts_across_a_resume(quick, tmp_path):
    flags = [
        *quick,
        "--lr",
        "0",
        "--freeze",
        "*bn*",
        "--epochs",
        "9",
        "--early-stop",
        "2",
        "--resume",
        "auto",
        "--output",
        tmp_path,
    ]
    assert run(*flags, prelude=signal_at(9)).code == 143
    for _ in range(2):
        assert "Stopped early" in run(*flags).ok().out
        assert [row["epoch"] for row in records(tmp_path, "val")] == [1, 2, 3]


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.mark.parametrize("damage", ["model.safetensors", "optimizer.bin", "manifest.json"])
def test_a_truncated_checkpoint_falls_back(unbroken, finished, damage):
    os.truncate(finished / "checkpoints/step-00000008" / damage, 100)
    result = run("train.py", "--resume", "auto", "--output", finished).ok()
    assert "step-00000008 is damaged" in result.out and "at step 4 of 8" in result.out
    assert_same_run(unbroken, finished)


def test_nothing_is_overwritten_when_no_checkpoint_is_usable(finished):
    resume, before = ["train.py", "--resume", "auto", "--output", finished], records(finished)
    (finished / "checkpoints/step-00000008/custom_checkpoint_0.pkl").touch()
    run(*resume).refused("could run code")
    (finished / "checkpoints/step-00000008/custom_checkpoint_0.pkl").unlink()
    for file in finished.glob("checkpoints/*/state.json"):
        file.write_text("{}")
    run(*resume).refused("Every checkpoint")
    shutil.rmtree(finished / "checkpoints")
    run(*resume).refused("finished run")
    assert records(finished) == before


def test_a_checkpoint_by_path_branches_or_rewinds(unbroken, finished, tmp_path):
    branch = ["train.py", "--resume", finished / "checkpoints/step-00000004", "--output", tmp_path / "branch"]
    assert run(*branch, prelude=signal_at(5, "SIGKILL")).code == -9
    assert "at step 4 of 8" in run("train.py", "--resume", "auto", "--output", tmp_path / "branch").ok().out
    run(*branch).ok()
    assert_same_run(unbroken, tmp_path / "branch")
    assert len({json.loads((folder / "run.json").read_text())["id"] for folder in (finished, tmp_path / "branch")}) == 2
    (tmp_path / "config.yaml").write_text("somebody: else's")
    run(*branch, "--output", tmp_path).refused("another run")
    run("train.py", "--resume", finished / "checkpoints/step-00000004").ok()
    assert_same_run(unbroken, finished)
    assert (finished / "checkpoints/step-00000008.superseded/manifest.json").exists()


def test_safe_changes_are_applied_and_logged(quick, finished):
    result = run(
        *quick, "--resume", "auto", "--output", finished, "--epochs", "3", "--workers", "1", "--log-interval", "1"
    ).ok()
    assert all(
        f"Changed on resume: {change}" in result.out for change in ("--epochs from 2 to 3", "--workers from 0 to 1")
    )
    later = [row for row in records(finished, "train") if row["step"] > 8]
    assert [row["step"] for row in later] == [9, 10, 11, 12] and later[0]["lr"] > records(finished, "train")[3]["lr"]
    assert yaml.safe_load((finished / "config.yaml").read_text())["epochs"] == 3


@pytest.mark.parametrize(
    "change",
    [
        "--model resnet18",
        "--batch-size 12",
        "--num-classes 5",
        "--cache-size 20",
        "--seed 1",
        "--epochs 1",
        "--mixup 1",
    ],
)
def test_other_changes_are_refused_by_name(quick, unbroken, finished, change):
    run(*quick, "--resume", "auto", "--output", finished, *change.split()).refused(change.split()[0])
    assert_same_run(unbroken, finished)


def test_the_launchers_precision_is_a_change_too(finished):
    result = run("train.py", "--resume", finished, "--epochs", "3", env={"ACCELERATE_MIXED_PRECISION": "bf16"}).ok()
    assert "--mixed-precision from no to bf16" in result.out


def test_moved_data_is_accepted_and_changed_data_is_not(quick, photos, finished, tmp_path):
    flags = [*quick, "--resume", "auto", "--output", finished, "--data", shutil.copytree(photos, tmp_path / "moved")]
    run(*flags).ok()
    Image.new("RGB", (50, 50)).save(tmp_path / "moved/train/red/2.png")
    run(*flags).refused("data set", "changed")


def test_initial_weights_are_not_needed_again(quick, unbroken, tmp_path):
    shutil.copy(unbroken / "best/model.safetensors", tmp_path / "w.safetensors")
    flags = [*quick, "--initial-checkpoint", "w.safetensors", "--resume", "auto", "--output", "run"]
    assert "Loaded" in run(*flags, cwd=tmp_path, prelude=signal_at(2)).out
    (tmp_path / "w.safetensors").unlink()
    assert "at step 2 of 8" in run(*flags, cwd=tmp_path).ok().out


def test_one_job_a_folder_and_no_lock_after_a_kill(quick, tmp_path):
    flags = [*quick, "--resume", "auto", "--workers", "1", "--output", tmp_path]
    first = Job(*flags, "--epochs", "9999", "--checkpoint-epochs", "9999")
    first.wait_until(lambda: (tmp_path / "metrics.jsonl").exists() and records(tmp_path))
    run(*flags).refused("Another job")
    os.kill(first.processes[0].pid, signal.SIGKILL)  # and not its workers
    first.wait()
    run(*flags).ok()


def test_saving_and_validation_policies(quick, tmp_path):
    policy = ["--epochs", "5", "--val-interval", "2", "--checkpoint-epochs", "3", "--checkpoint-steps", "7"]
    run(*quick, *policy, "--keep-checkpoints", "0", "--output", tmp_path).ok()
    assert [row["step"] for row in records(tmp_path, "val")] == [8, 16, 20]
    assert saved_steps(tmp_path) == [7, 12, 14, 20]


def test_the_best_k_and_the_newest_are_kept(quick, tmp_path):
    assert surplus({1: 50.0, 2: 70.0, 3: None, 4: 60.0, 5: 10.0}, 2, "best") == [1, 3]
    assert surplus({1: 50.0, 2: 70.0, 3: None}, 1, "latest") == [1, 2]
    run(*quick, "--epochs", "4", "--keep-policy", "best", "--keep-checkpoints", "1", "--output", tmp_path).ok()
    assert saved_steps(tmp_path) == sorted({json.loads((tmp_path / "best/config.json").read_text())["step"], 16})


def test_a_stored_run_of_format_1_opens_and_continues(tmp_path):
    """Never regenerate this folder: it stands for what users have on their disks."""
    stored = ROOT / "tests/stored/format-1"
    run("evaluate.py", "--checkpoint", stored, "--max-samples", "64", "--json", tmp_path / "j").ok()
    assert json.loads((tmp_path / "j").read_text())["loss"] == pytest.approx(
        records(stored, "val")[0]["loss"], rel=1e-4
    )
    folder = shutil.copytree(stored, tmp_path / "run")
    before = weights(folder, "best")
    assert "at step 6 of 8" in run("train.py", "--resume", "auto", "--output", folder).ok().out
    assert records(folder)[: len(records(stored))] == records(stored)
    expected = json.loads((stored.parent / "format-1-continued.json").read_text())
    assert records(folder, "val")[-1]["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    assert not torch.equal(weights(folder)["fc.weight"], before["fc.weight"])


def test_a_newer_format_asks_for_an_upgrade(finished, photos):
    for file in (finished / "checkpoints/step-00000008/manifest.json", finished / "best/config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    run("train.py", "--resume", "auto", "--output", finished).refused("version 2", "Upgrade")
    run("evaluate.py", "--checkpoint", finished, "--data", photos).refused("version 2", "Upgrade")


@pytest.mark.slow
def test_a_short_chaos_run(tmp_path):
    shell(sys.executable, "benchmarks/chaos.py", "--kills", "2", "--processes", "2", "--json", tmp_path / "j").ok()
    figures = json.loads((tmp_path / "j").read_text())
    assert figures["kills"] == 2 and figures["identical_runs"] == figures["runs"]

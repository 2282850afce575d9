import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import sysconfig

import psutil
import pytest
import torch
import yaml
from jobs import (
    ROOT,
    USUAL_VIEWS,
    assert_same_run,
    free_port,
    launch,
    records,
    run,
    saved_steps,
    shell,
    signal_at,
    weights,
)

from lockstep.engine.hardware import precision


def test_the_run_folder(unbroken):
    expected = {"config.yaml", "log.txt", "metrics.jsonl", "checkpoints", "best", "last"}
    assert expected <= {path.name for path in unbroken.iterdir()}
    common = {"split", "step", "epoch", "loss", "top1", "top5"}
    assert set(records(unbroken, "train", timings=True)[0]) == common | {"lr", "images_per_s", "data_wait"}
    assert set(records(unbroken, "val", timings=True)[0]) == common | {"samples", "skipped", "seconds"} | {
        "balanced_accuracy",
        "macro_f1",
        "auroc",
        "kappa",
    }
    log = (unbroken / "log.txt").read_text()
    assert all(word in log for word in ("device", "precision", "processes", "parameters", "3 classes", "batch", "left"))
    assert "\x1b" not in log


def test_config_yaml_is_resolved_and_repeats_the_run(unbroken, tmp_path):
    config = yaml.safe_load((unbroken / "config.yaml").read_text())
    assert "auto" not in config.values() and not {"output", "resume"} & config.keys()
    assert all(config[name] is not None for name in ("lr", "warmup_epochs", "workers", "threads", "mean", "crop"))
    run("train.py", "--config", unbroken / "config.yaml", "--output", tmp_path).ok()
    assert_same_run(unbroken, tmp_path)


def test_it_learns(trained):
    assert max(row["top1"] for row in records(trained, "val")) > 70


@pytest.mark.slow
def test_two_launched_processes_count_each_image_once_and_reproduce_their_score(quick, photos, tmp_path):
    flags = ["--epochs", "4", "--val-batch-size", "8", "--output", tmp_path / "run"]
    assert "processes  2" in launch(*quick, *flags, config="multi_cpu").ok().out
    evaluate = ["evaluate.py", "--checkpoint", tmp_path / "run", "--data", photos, "--json"]
    run(*evaluate, tmp_path / "1").ok()
    run(*evaluate, tmp_path / "2", "--val-batch-size", "10", processes=2).ok()
    one, two = (json.loads((tmp_path / name).read_text()) for name in "12")
    logged = max(records(tmp_path / "run", "val"), key=lambda row: row["top1"])
    assert one["confusion"] == two["confusion"] and sum(cell[2] for cell in two["confusion"]) == 101
    for found in (one, two):
        assert (found["samples"], found["top1"], found["top5"]) == (101, logged["top1"], logged["top5"])
        assert found["loss"] == pytest.approx(logged["loss"], rel=1e-5)
    buffers = torch.stack(
        [v for k, v in safetensors_of(tmp_path / "run").items() if k.endswith("/raw/bn1.running_mean")]
    )
    assert not torch.equal(*buffers)
    torch.testing.assert_close(weights(tmp_path / "run")["bn1.running_mean"], buffers.mean(0))


def safetensors_of(folder):
    from safetensors.torch import load_file

    return load_file(folder / f"checkpoints/step-{saved_steps(folder)[-1]:08d}/buffers.safetensors")


@pytest.mark.parametrize("mixing", [[], ["--cutmix", "1", "--mixup", "1"]])
def test_processes_and_accumulation_give_the_same_updates(photos, tmp_path, mixing):
    flags = "--model test_vit --img-size 32 --opt sgd --lr 0.1 --mixed-precision no --batch-size 16 --max-samples 80"
    flags = [
        "train.py",
        *flags.split(),
        *mixing,
        "--epochs",
        "1",
        "--log-interval",
        "1",
        "--no-report",
        "--data",
        photos,
    ]
    run(*flags, "--output", tmp_path / "one").ok()
    run(*flags, "--output", tmp_path / "two", processes=2).ok()
    hostile = {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "3"}
    run(*flags, "--output", tmp_path / "split", "--grad-accum-steps", "2", env=hostile).ok()
    run(*flags, "--output", tmp_path / "still", "--lr", "0").ok()
    for other in ("two", "split"):
        rates = [[row["lr"] for row in records(tmp_path / name, "train")] for name in ("one", other)]
        assert rates[0] == rates[1] and len(rates[0]) == 5
        torch.testing.assert_close(weights(tmp_path / other), weights(tmp_path / "one"), atol=1e-4, rtol=0)
    assert (weights(tmp_path / "still")["head.weight"] - weights(tmp_path / "one")["head.weight"]).abs().max() > 1e-2


def test_best_holds_the_better_of_raw_and_averaged(quick, photos, tmp_path):
    run(*quick, "--model-ema", "--epochs", "5", "--output", tmp_path).ok()
    config = json.loads((tmp_path / "best/config.json").read_text())
    rows = records(tmp_path, "val")
    assert config["scores"]["top1"] == max(max(row["top1"], row["ema_top1"]) for row in rows)
    (row,) = (row for row in rows if row["step"] == config["step"])
    run("evaluate.py", "--checkpoint", tmp_path, "--data", photos, "--json", tmp_path / "j").ok()
    assert json.loads((tmp_path / "j").read_text())["loss"] == pytest.approx(
        row[{"raw": "loss", "ema": "ema_loss"}[config["weights"]]]
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model resnet81", "Did you mean resnet18"),
        ("--model torchvision/resnet81", "Did you mean resnet18"),
        ("--model resnet18.nope", "a1_in1k"),
        ("--epoch 3", "Did you mean --epochs"),
        ("--data missing", "missing does not exist"),
        ("--data .", "holds no images"),
        ("--grad-accum-steps 5", "multiple of 5"),
        ("--batch-size 101", "more than the 100"),
        ("--batch-size 6 --mixup 1", "groups of 4"),
        ("--batch-size 1", "one sample"),
        ("--mixed-precision fp16", "fp16 needs a GPU"),
        ("--model resnet34 --pretrained", "Cannot download"),
        ("--model fastnet --pretrained", "no published weights"),
        ("--model test_vit --progressive-size 16", "--progressive-size"),
        ("--aux-factor 0.1", "--aux-factor"),
        ("--aa randy-x", "--aa"),
        ("--num-classes 2", "--num-classes"),
        ("--class-weights 1 2", "--class-weights"),
        ("--initial-checkpoint missing.pth", "missing.pth"),
        ("--resume missing", "--resume"),
    ],
)
def test_mistakes_exit_2_and_leave_nothing(quick, tmp_path, flags, words):
    offline = "import huggingface_hub.constants as c; c.HF_HUB_OFFLINE = True; c.HF_HUB_CACHE = 'empty'"
    cpu = {"ACCELERATE_USE_CPU": "true"}
    run(*quick, *flags.split(), "--output", tmp_path / "run", prelude=offline, env=cpu).refused(words)
    assert not (tmp_path / "run").exists()


def test_a_used_folder_needs_resume(quick, unbroken):
    run(*quick, "--output", unbroken).refused("already holds a run", "--resume")


def test_a_small_set_lowers_the_default_batch(photos, tmp_path):
    flags = ["--model", "test_resnet", "--max-samples", "9", "--epochs", "1", "--no-report"]
    run("train", "--data", photos, *flags, cwd=tmp_path).ok()
    (folder,) = tmp_path.glob("runs/*-test_resnet")
    assert yaml.safe_load((folder / "config.yaml").read_text())["batch_size"] == 9


def test_precision_follows_model_and_device(monkeypatch):
    import timm

    cpu, dense, depthwise = (
        torch.device("cpu"),
        timm.create_model("test_resnet"),
        timm.create_model("test_efficientnet"),
    )
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: True)
    cases = [(dense, 32), (depthwise, 32), (depthwise, 224)]
    assert [precision.fastest_precision(*case, cpu) for case in cases] == ["bf16", "no", "bf16"]
    assert [precision.fastest_precision(cases[1][0], side, cpu, fused=True) for side in (32, 64)] == ["no", "bf16"]
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: False)
    assert precision.fastest_precision(dense, 224, cpu) == "no"
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert [precision.read_requested_precision(flag, cpu) for flag in ("auto", "no")] == ["bf16", "no"]


def test_bf16_with_fp32_depthwise_layers_follows_fp32(quick, unbroken, tmp_path):
    run(*quick, "--mixed-precision", "bf16", "--output", tmp_path).ok()
    ours, theirs = records(tmp_path)[0]["loss"], records(unbroken)[0]["loss"]
    assert ours == pytest.approx(theirs, rel=0.1)


@pytest.mark.slow
def test_a_terminal_gets_a_bar_under_a_users_own_launcher_config(quick, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\n"
        "mixed_precision: bf16\nnum_processes: 1\nuse_cpu: true\n"
    )
    reader, writer = pty.openpty()
    command = ["accelerate", "launch", "--config_file", tmp_path / "mine.yaml", *quick, "--output", tmp_path / "run"]
    with subprocess.Popen(
        map(str, command), stdout=writer, cwd=ROOT, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ) as job:
        os.close(writer)
        shown = b""
        try:
            while chunk := os.read(reader, 4096):
                shown += chunk
        except OSError:  # how a terminal reports its end
            pass
    os.close(reader)
    assert job.returncode == 0
    assert "━" in shown.decode() and "precision  bf16" in shown.decode()


@pytest.mark.slow
def test_two_launchers_make_one_job(quick, tmp_path):
    port, hidden = str(free_port()), ["--gpu_ids=-1,-1"]
    command = [
        "accelerate",
        "launch",
        "--config_file",
        "accelerate_configs/multi_node.yaml",
        "--num_processes",
        "2",
        *hidden,
    ]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", port, "--machine_rank"]
    nodes = [
        subprocess.Popen(map(str, [*command, rank, *quick, "--output", tmp_path / rank]), cwd=ROOT) for rank in "01"
    ]
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert "processes  2" in (tmp_path / "0/log.txt").read_text()


@pytest.mark.parametrize("name", ["cpu", "multi_cpu", "single_gpu", "multi_gpu", "multi_node"])
def test_accelerate_reads_the_configs(name):
    from accelerate.commands.config.config_args import load_config_from_file

    assert (load_config_from_file(str(ROOT / f"accelerate_configs/{name}.yaml")).num_processes > 1) == name.startswith(
        "multi"
    )


@pytest.mark.slow
def test_the_slurm_script_stops_saves_and_requeues(quick, tmp_path):
    """With stand-ins for SLURM's four commands, and the real launcher."""
    stand_ins = {
        "srun": 'echo $$ > "$STATE/step"; echo "$1" > "$STATE/option"; shift; SLURM_NODEID=0 exec "$@"',
        "squeue": "echo 7.batch; echo 7.0",
        "scancel": '[ "$*" = "--signal=TERM 7.0" ] && kill -TERM "$(cat "$STATE/step")"',
        "scontrol": 'echo "$@" > "$STATE/scontrol"',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STATE": str(tmp_path), "SLURM_JOB_ID": "7"}
    folder = tmp_path / "a run; $(of note)"
    flags = [*quick[1:], "--epochs", "9999", "--checkpoint-epochs", "9999", "--output", folder]
    environment["SLURM_CPUS_PER_TASK"] = "3"
    command = ["bash", ROOT / "accelerate_configs/slurm.sbatch", *map(str, flags)]
    job = psutil.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True)
    try:
        assert any(b"images/s" in line for line in job.stdout)
        job.send_signal(signal.SIGUSR1)
        job.communicate(timeout=120)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)  # or a failure would leave the training running
    assert (tmp_path / "option").read_text() == "--cpus-per-task=3\n"
    assert (job.returncode, (tmp_path / "scontrol").read_text()) == (0, "requeue 7\n")
    assert saved_steps(folder)[-1] >= records(folder)[-1]["step"]


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_runs_the_demo(tmp_path, source):
    """The new environment borrows this one's libraries, and nothing of the checkout."""
    tracked = shell("git", "ls-files", "--cached", "--others", "--exclude-standard").ok().out.splitlines()
    for name in filter(lambda name: (ROOT / name).is_file(), tracked):
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "copy" / name)
    if source == "wheel":
        shell(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, tmp_path / "copy").ok()
        (target,) = tmp_path.glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "x"],
        ):
            shell("git", *step, cwd=tmp_path / "copy").ok()
        target = f"git+{(tmp_path / 'copy').as_uri()}"
    shell(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env").ok()
    (site,), python = (tmp_path / "env").glob("lib/*/site-packages"), tmp_path / "env/bin/python"
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shell(
        python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", target
    ).ok()
    shutil.rmtree(tmp_path / "copy")
    assert {path.name for path in site.iterdir() if path.is_dir() and not path.name.endswith("-info")} == {"lockstep"}
    assert str(site) in shell(python, "-c", "import lockstep; print(lockstep.__file__)", cwd=tmp_path).ok().out
    short = ["--epochs", "1", "--max-samples", "64"]
    if source == "wheel":
        command = [tmp_path / "env/bin/lockstep", "train", "--config", "cifar10-fast", "--batch-size", "32"]
    else:
        command = [python, "-m", "accelerate.commands.launch", "-m", "lockstep.train"]
    assert "handwritten digits" in shell(*command, *short, cwd=tmp_path).ok().out
    assert list(tmp_path.glob("runs/*/report.html"))


def test_a_finished_run_keeps_one_checkpoint_and_stores_equal_weights_once(photos, tmp_path):
    flags = f"--model test_resnet --img-size 32 --batch-size 50 --threads 1 --no-report --resume auto {USUAL_VIEWS}"
    command = ["train.py", *flags.split(), "--val-interval", "9", "--data", photos, "--output", tmp_path]
    assert run(*command, "--epochs", "3", prelude=signal_at(5)).code == 143
    assert saved_steps(tmp_path) == [4, 5]
    run(*command).ok()
    assert saved_steps(tmp_path) == [6]
    files = {}
    for file in tmp_path.rglob("*model.safetensors"):
        files.setdefault(file.stat().st_ino, set()).add(file.parent.name)
    assert sorted(map(sorted, files.values())) == [["best", "last"], ["step-00000006"]]
    served = (tmp_path / "best/model.safetensors").read_bytes()
    assert run(*command, "--epochs", "4").ok() and saved_steps(tmp_path) == [8]
    assert (tmp_path / "last/model.safetensors").read_bytes() != served

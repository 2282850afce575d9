"""`lockstep sweep`, and train.py under W&B's agent."""

import json

import numpy as np
import pytest
import yaml
from jobs import ROOT, Job, assert_same_run, records, run, signal_at
from patches import read_csv
from pets import write_pets
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb_files import wandb_records

from lockstep.config.settings import TrainSettings
from lockstep.engine.protocol import Metric
from lockstep.support.errors import UsageError
from lockstep.workflows import sweeps
from lockstep.workflows.sweep_space import parse_ranges, usual_entries

SEARCH = ["--search", "lr=1e-4:1e-2:log", "model-ema=true,false", "aug_repeats=1:2", "scale=0.3 1,0.8 1"]
IN_THIRD_TRIAL = signal_at(6, "SIGKILL").replace(
    "if args[0] ==", "if self._settings.output.endswith('-2') and args[0] =="
)


@pytest.fixture
def sweep(quick):
    return ["sweep", *quick[1:], "--max-samples", "100"]


def table(folder):
    return read_csv(folder / "trials.csv")


def test_a_sweep_killed_in_its_third_trial_continues_and_best_yaml_repeats_the_winner(sweep, tmp_path):
    flags = [*sweep, *SEARCH, "--trials", "4", "--no-prune", "--report", "--cache-dir", tmp_path / "cache", "--output"]
    run(*flags, tmp_path / "whole").ok()
    assert run(*flags, tmp_path / "parts", prelude=IN_THIRD_TRIAL).code == -9
    out = run(*flags, tmp_path / "parts").ok().out
    assert "Trial 1" not in out and "at step 4 of 8" in out and "cross-fitted" in out
    rows = table(tmp_path / "parts")
    assert rows == table(tmp_path / "whole") and [row["state"] for row in rows] == ["complete"] * 4
    assert len({row["lr"] for row in rows}) == 4 and all(1e-4 <= float(row["lr"]) <= 1e-2 for row in rows)
    assert len(list(tmp_path.glob("cache/images/*.cache"))) == 2  # one a split
    assert "cross-fitted" in (tmp_path / "parts/report.html").read_text()

    winner = max(rows, key=lambda row: float(row["top1"]))
    run("train", "--config", tmp_path / "parts/best.yaml", "--output", tmp_path / "again").ok()
    assert json.loads((tmp_path / "again/best/config.json").read_text())["scores"]["top1"] == float(winner["top1"])
    assert_same_run(tmp_path / "again", tmp_path / f"parts/trial-{winner['trial']}")

    run(*flags, tmp_path / "parts", "--epochs", "3").refused("other values of --epochs")
    run("sweep", "--trials", "5", "--output", tmp_path / "parts").ok()
    assert len(table(tmp_path / "parts")) == 5


def test_two_workers_share_a_study_in_which_poor_trials_are_pruned_and_less_loss_wins(sweep, tmp_path):
    flags = [*sweep, "--search", "lr=1e-5:3e-2:log", "--eval-metric", "loss", "--epochs", "3", "--trials", "10"]
    ended = [job.wait() for job in [Job(*flags, "--output", tmp_path / "s") for _ in range(2)]]
    assert all("Trial" in result.ok().out for result in ended)
    rows = table(tmp_path / "s")
    assert sum(result.out.count(": lr ") for result in ended) == len(rows) == 10
    assert {row["state"] for row in rows} == {"complete", "pruned"}
    assert all(
        len(records(tmp_path / f"s/trial-{row['trial']}", "val")) < 3 for row in rows if row["state"] == "pruned"
    )
    winner = min((row for row in rows if row["state"] == "complete"), key=lambda row: float(row["loss"]))
    assert yaml.safe_load((tmp_path / "s/best.yaml").read_text())["lr"] == float(winner["lr"])


def test_with_no_ranges_it_tries_the_defaults_first_on_any_number_of_processes(sweep, tmp_path):
    out = run(*sweep, "--smoothing", "0", "--trials", "2", "--output", tmp_path / "s", processes=2).ok().out
    assert "Trial 0: the defaults" in out
    assert list(table(tmp_path / "s")[1])[4:] == ["lr", "weight_decay", "note"]


def test_a_failed_trial_is_recorded_and_mended_flags_start_afresh(sweep, tmp_path):
    flags = [*sweep, "--trials", "4", "--epochs", "1", "--output", tmp_path / "s"]
    run(*flags, "--search", "opt=nothing").refused("3 trials failed in a row", "Unknown optimizer")
    assert [row["state"] for row in table(tmp_path / "s")] == ["failed"] * 3
    run(*flags, "--data", "absent").refused("absent does not exist")
    assert "failed" in run(*flags, "--opt", "sgd", "--search", "lr=0.01,1e30").ok().out
    assert {(row["lr"], row["state"]) for row in table(tmp_path / "s")} == {("0.01", "complete"), ("1e30", "failed")}
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/best.yaml").touch()
    run(*flags, "--output", tmp_path / "mine").refused("other files")
    assert run(*flags, "--output", tmp_path / "late", "--max-time", "0.001").code == 75


def test_a_base_rate_is_not_searched_over():
    assert not any(entry.startswith("lr=") for entry in usual_entries(TrainSettings(lr_base=0.1), {}))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("lr", "no range"),
        ("lrr=1:2", "Did you mean lr"),
        ("lr=0:1:log", "cannot reach 0"),
        ("lr=2:1", "lower bound first"),
        ("drop=0:1", "--drop must be"),
        ("sched=cosine,sine", "--sched takes"),
        ("val_fraction=0.1:0.2", "share their data"),
    ],
)
def test_a_bad_range_is_named(entry, words):
    with pytest.raises(UsageError, match=words):
        parse_ranges([entry])


def test_the_example_for_wandbs_agent_trains_and_joins_its_sweep(photos, tmp_path):
    example = yaml.safe_load((ROOT / "examples/wandb_sweep.yaml").read_text())
    chosen = {name: own.get("value", own.get("values", [0.001])[0]) for name, own in example["parameters"].items()}
    chosen |= {"model": "test_resnet", "epochs": 1, "data": str(photos), "pretrained": False, "clip_grad": None}
    arguments = create_sweep_command_args({"args": {name: {"value": value} for name, value in chosen.items()}})["args"]
    assert "--model_ema=True" in arguments
    agent = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "run1", "WANDB_PROJECT": "theirs"}
    run(example["program"], *arguments, env=agent, cwd=tmp_path).ok()
    (folder,) = tmp_path.glob("runs/*")
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    assert (settings["model_ema"], settings["pretrained"], settings["scale"]) == (True, False, [0.08, 1.0])
    rows = list(wandb_records(next(folder.glob("wandb/offline-run-*/*.wandb"))))
    started = next(row.run for row in rows if row.HasField("run"))
    assert (started.sweep_id, started.run_id, started.project) == ("sweep1", "run1", "theirs")
    logged = {item.key or item.nested_key[0] for row in rows for item in row.history.item}
    assert example["metric"]["name"] in logged


@pytest.fixture
def small(tmp_path):
    write_pets(tmp_path / "data/train", 8)
    write_pets(tmp_path / "data/val", 4, seed=1)
    flags = "--model test_resnet --img-size 32 --batch-size 12 --threads 1 --no-report --search lr=1e-4:1e-2:log"
    return ["sweep", *flags.split(), "--data", tmp_path / "data", "--output", tmp_path / "s"]


def test_a_full_disk_changed_data_and_edits_lose_nothing(small, tmp_path):
    flags = [*small, "--epochs", "1", "--trials"]
    limit = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); "
    limit += "resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))"
    run(*flags, "1", prelude=limit).refused("Is the disk full", code=1)
    with open(tmp_path / "s/study.log", "a") as journal:
        journal.write('{"op_code": 4, "work')  # as a full disk cuts a line
    run(*flags, "1").ok()
    assert [row["state"] for row in table(tmp_path / "s")] == ["complete"]

    (tmp_path / "s/best.yaml").write_text("lr: 0.1  # mine")
    moved = (tmp_path / "data/val/cat/0.bmp").rename(tmp_path / "0.bmp")
    run(*flags, "2").refused("has changed since the other trials")
    moved.rename(tmp_path / "data/val/cat/0.bmp")
    run(*flags, "2").ok()
    assert [row["state"] for row in table(tmp_path / "s")] == ["complete"] * 2
    assert [file.read_text() for file in tmp_path.glob("s/best.yaml.superseded-*")] == ["lr: 0.1  # mine"]


def test_a_score_that_a_kill_kept_from_the_study_is_reported_later(small, tmp_path):
    killed = """
import os, signal, time
from lockstep.workflows.sweeps import Study
Study.should_prune = lambda *_: os.killpg(0, signal.SIGKILL)
"""
    flags = [*small, "--epochs", "2", "--trials", "1"]
    assert run(*flags, prelude=killed).code == -9
    run(*flags).ok()
    lines = map(json.loads, (tmp_path / "s/study.log").read_text().splitlines())
    assert [line["step"] for line in lines if "intermediate_value" in line] == [1, 2]


def test_the_winners_score_is_cross_fitted_and_the_defaults_win_within_the_noise():
    top1 = Metric.share("top1", "Top-1")
    generator = np.random.default_rng(0)
    claimed, highest, winners = [], [], []
    for _ in range(30):  # sweeps whose every trial is a coin
        trials = {n: {"indices": np.arange(50), "top1": 100.0 * generator.integers(0, 2, 50)} for n in range(12)}
        claimed.append(top1.compute(sweeps.cross_fit(top1, trials, has_defaults=False)))
        highest.append(top1.compute(trials[sweeps.choose_trial(top1, trials, has_defaults=False)]))
        winners.append(sweeps.choose_trial(top1, trials, has_defaults=True))
    assert abs(np.mean(claimed) - 50) < 3 and np.mean(highest) > 60 and winners.count(0) >= 24
    trials[7]["top1"][:45] = 100
    assert sweeps.choose_trial(top1, trials, has_defaults=True) == 7

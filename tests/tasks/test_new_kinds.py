"""A new task, or a new type of label, is one file and one row of the table."""

import base64
import json
import re

import numpy as np
import pytest
from jobs import assert_same_run, records, run, saved_steps, signal_at, weights
from PIL import Image

ROWS = """
from lockstep.config.task_kinds import IMAGE_FLAGS, TASK_KINDS, ImageTaskKind, TaskKind
TASK_KINDS["line"] = TaskKind(module="toy_task", metric="worst_error")
TASK_KINDS["amount"] = ImageTaskKind(objective="toy_objective:Amount", metric="rmse", flags=IMAGE_FLAGS)
"""
FLAGS = "--task line --sched constant --warmup-epochs 0 --keep-policy best --keep-checkpoints 1 --resume auto"
LINE = ["train.py", *FLAGS.split(), "--mixed-precision", "no"]


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    folder = tmp_path_factory.mktemp("line") / "run"
    run(*LINE, "--output", folder, prelude=ROWS).ok()
    return folder


def lowest(folder):
    return min(records(folder, "val"), key=lambda record: record["worst_error"])


def test_the_lowest_score_is_the_best_and_its_checkpoint_is_kept(line):
    best = lowest(line)
    assert 1 < best["epoch"] < 6
    config = json.loads((line / "best/config.json").read_text())
    assert (config["step"], config["format_version"]) == (best["step"], 2)  # which the release refuses
    assert saved_steps(line) == [best["step"], 24]
    # The worst error of a line through the right offset is at x = 1, and is that of its slope.
    assert best["worst_error"] == pytest.approx(abs(weights(line, "best")["weight"].item() - 1), abs=1e-6)
    assert weights(line, "best")["bias"].item() == 3


def test_it_resumes_exactly_and_is_initialized_once(line, tmp_path):
    stopped = run(*LINE, "--no-report", "--output", tmp_path, prelude=ROWS + signal_at(9))
    resumed = run(*LINE, "--no-report", "--output", tmp_path, prelude=ROWS).ok()
    assert (stopped.code, "Measuring" in stopped.out, "Measuring" in resumed.out) == (143, True, False)
    assert_same_run(line, tmp_path)


def test_two_processes_stop_early_when_the_score_rises(tmp_path):
    run(*LINE, "--early-stop", "1", "--no-report", "--output", tmp_path, prelude=ROWS, processes=2).ok()
    assert records(tmp_path, "val")[-1]["epoch"] == lowest(tmp_path)["epoch"] + 1 < 6


def test_the_report_shows_its_metric_finished_or_not(line, tmp_path):
    shown = f"<b>{lowest(line)['worst_error']:.4g} m</b>"
    page = (line / "report.html").read_text()
    assert f"<span>Worst error</span>{shown}" in page
    curve = re.search(r'alt="Worst error, m" src="data:image/svg\+xml;base64,(.*?)"', page)
    assert "Worst error, m" in base64.b64decode(curve[1]).decode()
    for name in ("config.yaml", "metrics.jsonl", "run.json"):
        (tmp_path / name).write_bytes((line / name).read_bytes())
    run("report", tmp_path, prelude=ROWS).ok()
    assert f"<span>Best worst_error so far</span>{shown}" in (tmp_path / "report.html").read_text()


def test_it_refuses_other_tasks_flags_and_what_it_does_not_implement(line, tmp_path):
    run(*LINE, "--mixup", "1", "--output", tmp_path, prelude=ROWS).refused("--mixup is for classification")
    run("predict", "--checkpoint", line, "x.jpg", prelude=ROWS).refused("holds a line model")
    run("evaluate.py", "--checkpoint", line).refused("Unknown task 'line'", "upgrade")


def test_an_objective_for_numbers_trains_mixes_evaluates_and_predicts(tmp_path):
    amounts = np.linspace(0, 1, 48)
    for index, amount in enumerate(amounts):
        Image.new("RGB", (16, 16), (round(255 * amount),) * 3).save(tmp_path / f"{index}.png")
    table = tmp_path / "amounts.csv"
    table.write_text("path,label\n" + "".join(f"{index}.png,{amount}\n" for index, amount in enumerate(amounts)))
    flags = "--task amount --model preact_resnet20 --model-kwargs blocks=1 --img-size 16 --batch-size 12 --epochs 24"
    flags += " --mixup 0.2 --crop center --lr 0.01 --val-fraction 0.25 --checkpoint-epochs 24 --threads 1 --no-report"
    run("train.py", *flags.split(), "--data", table, "--output", tmp_path / "run", prelude=ROWS).ok()
    served = json.loads((tmp_path / "run/best/config.json").read_text())["step"]
    (logged,) = (record["rmse"] for record in records(tmp_path / "run", "val") if record["step"] == served)
    assert logged < amounts.std() / 2

    source = ["--checkpoint", tmp_path / "run", "--data", table]
    run("evaluate.py", *source, "--json", tmp_path / "j", "--predictions", tmp_path / "held.jsonl", prelude=ROWS).ok()
    run("predict", *source, "--output", tmp_path / "all.jsonl", prelude=ROWS).ok()
    held, everything = (
        {row["path"]: row["amount"] for row in map(json.loads, (tmp_path / name).read_text().splitlines())}
        for name in ("held.jsonl", "all.jsonl")
    )
    errors = [everything[path] - amounts[int(path.rpartition("/")[2][:-4])] for path in held]
    assert len(held) == 12
    assert [json.loads((tmp_path / "j").read_text())["rmse"], np.sqrt(np.mean(np.square(errors)))] == pytest.approx(
        [logged] * 2, rel=1e-3
    )

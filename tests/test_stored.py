"""What earlier releases stored opens whole, scores as it did, and continues on the same images.

The folders in `stored` are named for the commit that wrote them: c0bf370 has format 1, and 819025b format 2.
"""

import json
import shutil
from pathlib import Path

import pytest
from jobs import ROOT, records, run
from patches import read_csv

import lockstep
from lockstep.config.commands import EvaluateSettings
from lockstep.evaluate import evaluate

STORED = ROOT / "tests/stored"
EXPECTED = {
    f"{file.parent.name}/{kind}": facts
    for file in sorted(STORED.glob("*/expected.json"))
    for kind, facts in json.loads(file.read_text()).items()
}


def table_of(name):
    return STORED / "images" / ("is_valid.csv" if "is-valid" in name else "plain.csv")


def assert_scores(model, table, expected, scratch, *, within):
    rows = scratch / "rows.csv"
    found = evaluate(EvaluateSettings(checkpoint=str(model), data=str(table), predictions=str(rows), workers=0))
    assert sorted(Path(row["path"]).name for row in read_csv(rows)) == expected["held_out"]
    assert found["loss"] == pytest.approx(expected["loss"], rel=within)
    assert "train_overlap" not in found


@pytest.mark.parametrize("name", EXPECTED)
def test_it_opens_scores_as_it_did_and_continues_on_its_holdout(name, tmp_path):
    facts, table = EXPECTED[name], table_of(name)
    folder = shutil.copytree(STORED / name, tmp_path / "stored")
    stopped = folder / facts["run"]
    assert_scores(stopped / "last", table, facts["half"], tmp_path, within=1e-5)
    assert len(lockstep.load(stopped).predict(STORED / "images/0.bmp")) == 1
    before = records(stopped)

    command = ["sweep", "--trials", "2"] if "sweep" in name else ["train", "--resume", "auto"]
    command += ["--data", table, "--output", folder]
    if "sweep" in name:  # whose data cannot move
        plan = json.loads((folder / "sweep.json").read_text())
        plan["settings"]["data"] = str(table)
        (folder / "sweep.json").write_text(json.dumps(plan))
    if "is-valid" in name:
        run(*command).refused("has changed", "--split-column none")
        command += ["--split-column", "none"]
    assert "Resuming from" in run(*command).ok().out
    assert records(stopped)[: len(before)] == before
    assert_scores(stopped / "last", table, facts["whole"], tmp_path, within=1e-3)
    if "folds" in name:
        assert len(read_csv(folder / "oof.csv")) == 36
    if "sweep" in name:
        assert [row["state"] for row in read_csv(folder / "trials.csv")] == ["complete"] * 2


def test_one_report_takes_half_finished_runs_of_every_format(tmp_path):
    names = ["c0bf370/run", "819025b/run", "819025b/folds"]
    run("report", *(STORED / name for name in names), "--output", tmp_path / "r.html").ok()
    assert all(name in (tmp_path / "r.html").read_text() for name in (*names[:2], "fold-1"))


@pytest.mark.parametrize("flag", ["--reading", "--arithmetic", "--holdout"])
def test_a_retired_flag_names_its_upgrade_step(flag):
    run("train", flag, "legacy").refused(flag, "Remove it")

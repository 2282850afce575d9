"""Each command says how it read the data."""

import json
from pathlib import Path

from jobs import run
from layouts import WRITERS, items


def test_every_command_names_the_columns_and_counts_the_classes(quick, tmp_path):
    data = WRITERS["csv with is_valid"](tmp_path, items(), {})["data"]
    with open(data, "a") as file:
        file.write("# checked\n")
    model = ["--checkpoint", tmp_path / "run"]
    train = run(*quick, "--data", data, "--batch-size", "6", "--epochs", "1", "--output", tmp_path / "run").ok().text
    check = run("check", "--data", data, "--json", tmp_path / "check.json").ok().text
    evaluate = run("evaluate", *model, "--data", data).ok().text
    predict = run("predict", *model, data).ok().text
    for said in (train, (tmp_path / "run/log.txt").read_text(), check, evaluate):
        assert "labels in the column label" in said and "splits in the column is_valid" in said
        assert "cat (2), dog (2), fox (2)" in said
    for said in (train, check, evaluate, predict):
        assert "images in the column path" in said and said.count("1 remarks") == 1
    assert json.loads((tmp_path / "check.json").read_text())["left_out"]["train"] == ["1 remarks, which start with #"]


def test_a_model_remembers_what_the_numbers_of_its_data_meant(quick, tmp_path):
    options = WRITERS["lists from 1"](tmp_path, items(), {})
    flags = [f"--{name}={value}" for name, value in options.items()]
    said = run(*quick[:-2], *flags, "--batch-size", "6", "--epochs", "1", "--output", tmp_path / "run").ok().text
    assert "1 is 'cat'" in said
    (tmp_path / "two.txt").write_text("images/p12.png 1\nimages/p13.png 2\n")
    scored = tmp_path / "scored.jsonl"
    run("evaluate", "--checkpoint", tmp_path / "run", "--data", tmp_path / "two.txt", "--predictions", scored).ok()
    assert [json.loads(line)["true_label"] for line in scored.read_text().splitlines()] == ["cat", "dog"]


def test_the_verdict_of_check_says_what_it_did_not_read(tmp_path):
    data = WRITERS["split folders"](tmp_path, items(), {})["data"]
    assert run("check", "--data", data).ok().text.splitlines()[-1] == "No faults."
    Path(data, "train/cat/scan.dcm").write_text("DICM")
    verdict = run("check", "--data", data).ok().text.splitlines()[-1]
    assert verdict.startswith("No faults in what was read. Not read: 1 ") and ".dcm" in verdict

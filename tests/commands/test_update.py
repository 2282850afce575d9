"""A run that starts from an earlier one, and a model on a set with more classes."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from jobs import USUAL_VIEWS, assert_same_run, run, signal_at, weights
from patches import read_csv, write_csv
from PIL import Image

import lockstep

COLOURS = {"blue": (60, 60, 180), "green": (60, 180, 60), "red": (180, 60, 60), "grey": (120, 120, 120)}


def write_set(folder, classes, count):
    for place, name in enumerate(list(COLOURS)[:classes]):
        generator = np.random.default_rng(place)
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = COLOURS[name] + generator.integers(-20, 20, 3) + generator.integers(-30, 30, (40, 40, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{name}{index}.png")
    return folder


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("update")
    write_set(folder / "v2", 4, 30)
    flags = f"--model test_resnet --img-size 24 --mean 0.4 --epochs 9 --batch-size 10 --opt sgd {USUAL_VIEWS}".split()
    flags += ["--threads", "1", "--no-report", "--val-fraction", "0.2"]
    run("train.py", *flags, "--data", write_set(folder / "v1", 3, 20), "--output", folder / "old").ok()
    return folder / "old"


def held_out(folder, data, file):
    run("evaluate", "--checkpoint", folder, "--data", data, "--predictions", file).ok()
    return {row["path"].rpartition("/")[2]: row["correct"] for row in read_csv(file)}


def test_an_update_takes_the_recipe_keeps_the_holdout_and_resumes_without_the_old_run(old, tmp_path):
    shutil.copytree(old, tmp_path / "old")
    flags = ["train.py", "--initial-checkpoint", tmp_path / "old", "--data", old.parent / "v2", "--threads", "1"]
    flags += ["--no-report", "--resume", "auto", "--output"]
    out = run(*flags, tmp_path / "new").ok().out
    assert "Taking the model, preprocessing and recipe" in out and "train_overlap" not in out
    chosen = yaml.safe_load((tmp_path / "new/config.yaml").read_text())
    expected = {"model": "test_resnet", "img_size": 24, "mean": [0.4] * 3, "opt": "sgd", "batch_size": 10, "epochs": 3}
    assert {name: chosen[name] for name in expected} == expected
    before = held_out(old, old.parent / "v1", tmp_path / "a.csv")
    after = held_out(tmp_path / "new", old.parent / "v2", tmp_path / "b.csv")
    assert len(before) == 12 and before.keys() < after.keys() and any("grey" in name for name in after)
    assert set(after.values()) == {"True"}

    assert run(*flags, tmp_path / "parts", prelude=signal_at(12)).code == 143
    shutil.rmtree(tmp_path / "old")
    run(*flags, tmp_path / "parts").ok()
    assert_same_run(tmp_path / "new", tmp_path / "parts")


def test_before_its_first_update_it_has_the_old_rows_and_knows_the_new_class(old, tmp_path):
    flags = ["--data", old.parent / "v2", "--lr", "1e-12", "--freeze-bn", "--epochs", "1", "--no-report"]
    run("train.py", "--initial-checkpoint", old, *flags, "--output", tmp_path).ok()
    torch.testing.assert_close(weights(tmp_path)["fc.weight"][[0, 1, 3]], weights(old, "best")["fc.weight"])
    said = [each.label for each in lockstep.load(tmp_path).predict(old.parent / "v2/grey")]
    assert said.count("grey") >= 27


def test_it_draws_a_new_image_three_times_as_often_as_one_that_the_old_run_trained_on(old, tmp_path):
    prelude = f"""
from lockstep.data import sampler
draw = sampler.WeightedOrder._draw
def noting(self, seed, epoch):
    open({str(tmp_path / "expected")!r}, "w").write(str(self._expected.tolist()))
    return draw(self, seed, epoch)
sampler.WeightedOrder._draw = noting
"""
    flags = ["--data", old.parent / "v2", "--val-data", write_set(tmp_path / "val", 4, 1), "--epochs", "1"]
    run(
        "train.py", "--initial-checkpoint", old, *flags, "--no-report", "--output", tmp_path / "new", prelude=prelude
    ).ok()
    blue, _, grey, _ = np.reshape(json.loads((tmp_path / "expected").read_text()), (4, 30))
    # Of 30 blue images, the old run trained on 16. It saw no grey one.
    assert sorted(blue) == pytest.approx([30 / 58] * 16 + [90 / 58] * 14) and grey == pytest.approx(1)


def test_evaluate_scores_the_shared_classes_and_counts_the_others(old, tmp_path):
    def scored(data):
        out = run("evaluate", "--checkpoint", old, "--data", data, "--split", "all", "--json", tmp_path / "j.json").ok()
        return out.text, json.loads((tmp_path / "j.json").read_text())

    text, found = scored(old.parent / "v2")
    assert "30 of the 120 images" in text and found["unknown_classes"] == {"grey": 30}
    _, shared = scored(write_set(tmp_path / "shared", 3, 30))
    assert (found["samples"], found["loss"]) == (90, pytest.approx(shared["loss"])) and "unknown_classes" not in shared
    (tmp_path / "shared/green").rename(tmp_path / "shared/Gren")
    run("evaluate", "--checkpoint", old, "--data", tmp_path / "shared").refused("Did you mean green")


def test_evaluate_keeps_the_images_that_have_a_tag_more(learned, patches, tmp_path):
    rows = read_csv(patches / "val.csv")
    found = []
    for more in ("", " cyan"):
        cells = [[patches / row["image"], (row["tags"] + more * (place < 4)).strip()] for place, row in enumerate(rows)]
        table = write_csv(tmp_path / "t.csv", [["image", "tags"], *cells])
        run("evaluate", "--checkpoint", learned("multilabel"), "--data", table, "--json", tmp_path / "j.json").ok()
        found.append(json.loads((tmp_path / "j.json").read_text()))
    assert found[1]["unknown_classes"] == {"cyan": 4}
    assert [(own["map"], own["samples"]) for own in found] == [(found[0]["map"], len(rows))] * 2


def test_a_probe_is_marked_only_if_its_body_trained_on_the_images(old, body, tmp_path):
    def overlap_of(name, *flags, data="v1"):
        run("train.py", *flags, "--data", old.parent / data, "--no-report", "--output", tmp_path / name).ok()
        return json.loads((tmp_path / name / "best/config.json").read_text())["train_overlap"]

    assert overlap_of("all", "--initial-checkpoint", old, "--refit") == 0
    assert overlap_of("again", "--initial-checkpoint", tmp_path / "all") == 6
    assert (
        overlap_of("tuned", "--initial-checkpoint", tmp_path / "all", "--config", "probe", "--model", "test_resnet")
        == 60
    )
    assert overlap_of("probe", "--config", "probe", "--model", body) == 0
    assert overlap_of("more", "--initial-checkpoint", tmp_path / "probe", data="v2") == 0


def test_it_stops_if_the_old_runs_corrections_are_gone(old, tmp_path):
    (tmp_path / "c.json").write_text('{"format_version": 1, "corrections": []}')
    flags = ["train.py", "--data", old.parent / "v1", "--epochs", "1", "--no-report", "--initial-checkpoint"]
    run(*flags, old, "--corrections", tmp_path / "c.json", "--output", tmp_path / "a").ok()
    moved = (tmp_path / "c.json").rename(tmp_path / "moved.json")
    run(*flags, tmp_path / "a", "--output", tmp_path / "b").refused("c.json, which is gone")
    run(*flags, tmp_path / "a", "--corrections", moved, "--dry-run").ok()

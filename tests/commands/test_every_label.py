"""Runs that train on every label: a probe, --refit and --val-fraction 0."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from jobs import assert_same_run, records, run, signal_at, weights
from PIL import Image

import lockstep


def config_of(folder):
    return json.loads((folder / "best/config.json").read_text())


def same_weights(first, second):
    ours, theirs = weights(first, "best"), weights(second, "best")
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_a_probe_on_four_depths_is_fitted_on_every_label_and_serves_and_exports(body, photos, tmp_path):
    flags = ["train.py", "--config", "probe", "--model", body, "--data", photos / "train", "--threads", "1"]
    own, given = tmp_path / "own", tmp_path / "given"
    assert "cross-validated" in run(*flags, "--output", own).ok().out
    run(*flags, "--val-data", photos / "val", "--no-report", "--output", given).ok()
    assert same_weights(own, given) and records(own, "val")[-1]["samples"] == 100
    assert "timm.create_model" not in (own / "best/README.md").read_text()
    before = config_of(own)
    run("train.py", "--resume", own).ok()
    assert config_of(own) == before

    files = sorted(photos.glob("val/*/*"))
    said = lockstep.load(own).predict(files)
    right = np.mean([each.label == file.parent.name for each, file in zip(said, files, strict=True)])
    assert records(given, "val")[-1]["top1"] == pytest.approx(100 * right) and right > 0.7
    run("export", "--checkpoint", own, "--end-to-end", "--output", tmp_path / "m.onnx").ok()
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert session.get_outputs()[0].shape[-1] == 3
    run("evaluate", "--checkpoint", own, "--data", photos / "train", "--json", tmp_path / "j.json").ok()
    assert json.loads((tmp_path / "j.json").read_text())["train_overlap"] == 100


def test_a_probes_score_on_labels_that_mean_nothing_is_chance(body, tmp_path):
    generator = np.random.default_rng(0)
    for index in range(80):
        (tmp_path / "set" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(generator.integers(0, 255, (4, 4, 3), np.uint8)).resize((32, 32))
        blotches.save(tmp_path / "set" / "ab"[index % 2] / f"{index}.png")
    by_heart = "from lockstep.tasks.images.objectives import linear; linear.leave_one_out_strength = lambda _: 100.0"
    flags = ["--config", "probe", "--model", body, "--data", tmp_path / "set", "--no-report", "--threads", "1"]
    run("train.py", *flags, "--output", tmp_path / "run", prelude=by_heart, processes=2).ok()
    files = sorted(tmp_path.glob("set/*/*"))
    assert [each.label for each in lockstep.load(tmp_path / "run").predict(files)] == [own.parent.name for own in files]
    assert records(tmp_path / "run", "val")[-1]["top1"] < 68


def test_refit_serves_the_model_of_all_images_with_the_holdouts_score_and_resumes_exactly(quick, photos, tmp_path):
    flags = [*quick, "--data", photos / "train", "--resume", "auto"]
    whole, parts, plain = (tmp_path / name for name in ("whole", "parts", "plain"))
    assert "belongs to the model in holdout/" in run(*flags, "--refit", "--output", whole).ok().out
    first, second = config_of(whole / "holdout"), config_of(whole)
    assert [own["splits"]["trained"][0]["images"] for own in (first, second)] == [
        100 - records(whole / "holdout", "val")[-1]["samples"],
        100,
    ]
    assert second["scores"]["top1"] == first["scores"]["top1"]
    assert second["scores"]["loss"] == pytest.approx(first["scores"]["loss"], abs=1e-4)
    assert "it is of training images" in run(*flags, "--val-fraction", "0", "--output", plain).ok().out
    assert same_weights(whole, plain) and not same_weights(whole, whole / "holdout")

    assert run(*flags, "--refit", "--output", parts, prelude=signal_at(2)).code == 143
    assert run("train.py", "--resume", parts, prelude=signal_at(6)).code == 143  # the first run has only six updates
    run("train.py", "--resume", parts).ok()
    assert_same_run(whole, parts)
    shutil.rmtree(parts / "holdout")
    assert len(lockstep.load(parts).predict(sorted(photos.glob("val/red/*"))[:2])) == 2


def test_what_needs_a_holdout_is_refused_without_one(quick, photos, tmp_path):
    run(*quick, "--refit", "--output", tmp_path / "a").refused("validation split of its own")
    run(*quick, "--refit", "--val-fraction", "0").refused("Remove one")
    run(*quick, "--data", photos / "train", "--val-fraction", "0", "--early-stop", "2").refused("leaves none")

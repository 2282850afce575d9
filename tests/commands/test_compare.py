"""`lockstep compare`, against what `evaluate` says of each model alone."""

import json
import shutil

import numpy as np
import pytest
from jobs import run
from safetensors.torch import save_file
from scipy import stats

from lockstep.engine.protocol import GROUP, Metric
from lockstep.engine.uncertainty import paired_interval

TOP1 = Metric.share("top1", "Top-1")


def compare(tmp_path, *argv):
    result = run("compare", *argv, "--json", tmp_path / "c.json").ok()
    found = json.loads((tmp_path / "c.json").read_text())
    assert result.out.splitlines()[-1] == found["sentence"] and "too high" not in result.text
    return found


def are_right(model, data, tmp_path):
    run("evaluate", "--checkpoint", model, "--data", data, "--predictions", tmp_path / "p.jsonl").ok()
    return np.array([json.loads(line)["correct"] for line in (tmp_path / "p.jsonl").read_text().splitlines()])


def test_it_counts_what_was_fixed_and_broken_and_shows_it(unbroken, trained, photos, tmp_path):
    before, after = (are_right(model, photos, tmp_path) for model in (unbroken, trained))
    found = compare(tmp_path, unbroken, trained, "--data", photos, "--html", tmp_path / "c.html")
    assert (found["fixed"], found["broken"], found["samples"]) == ((after > before).sum(), (after < before).sum(), 101)
    assert found["difference"] == pytest.approx(100 * (after.mean() - before.mean()))
    ends = stats.ttest_rel(100 * after, 100 * before).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(ends, abs=1.5) and found["low"] < ends.low
    assert found["verdict"] == "better" and sum(row["samples"] for row in found["by_output"]) == 101
    assert (tmp_path / "c.html").read_text().count("<figure") == min(found["fixed"], 60) + found["broken"]
    assert compare(tmp_path, trained, unbroken, "--data", photos)["verdict"] == "worse"


def test_classes_may_differ_and_what_either_trained_on_is_left_out(quick, trained, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "<i>two")
    for split in ("train", "val"):
        shutil.rmtree(data / split / "blue")
    for file in sorted((data / "val/red").iterdir())[:10]:
        file.rename(data / "train/red" / f"moved-{file.name}")
    run(*quick, "--data", data, "--output", tmp_path / "<b>old").ok()
    found = compare(tmp_path, tmp_path / "<b>old", trained, "--data", photos, "--html", tmp_path / "c.html")
    blue = next(row for row in found["by_output"] if row["name"] == "blue")
    assert found["samples"] == 91 and (blue["a"], blue["samples"]) == (1, 34)
    assert blue["b"] == pytest.approx(1 - are_right(trained, photos, tmp_path)[:34].mean())
    assert "A cannot know blue" in " ".join(found["cautions"]) and "<b>old" not in (tmp_path / "c.html").read_text()
    run("compare", tmp_path / "<b>old", trained, "--data", photos / "train").refused("nearly all", "--holdout-seed")
    run("compare", tmp_path / "<b>old", trained, "--data", photos, "--eval-metric", "top5").refused("cannot compare")

    for runs, are_unlike in (([tmp_path / "<b>old", trained], True), ([trained, trained], False)):
        run("report", *runs, "--output", tmp_path / "r.html").ok()
        assert ("lockstep compare" in (tmp_path / "r.html").read_text()) == are_unlike


@pytest.mark.parametrize(("task", "metric"), [("multilabel", "map"), ("regression", "r2")])
def test_a_model_with_its_outputs_in_another_order_is_the_same_model(learned, patches, tmp_path, task, metric):
    from lockstep.nets.library_view import read_weights

    model = learned(task)
    config = json.loads((model / "best/config.json").read_text())
    config |= config.pop("standardized_by", {}) | {"format_version": 2}
    config |= {
        key: config[key][::-1] for key in ("label_names", "thresholds", "target_mean", "target_std") if key in config
    }
    state = read_weights(model / "best/model.safetensors")
    head = config["pretrained_cfg"]["classifier"]
    other = shutil.copytree(model, tmp_path / "other") / "best"
    (other / "config.json").write_text(json.dumps(config))
    (other / "model.safetensors").unlink()
    save_file(
        state | {key: state[key].flip(0) for key in (f"{head}.weight", f"{head}.bias")}, other / "model.safetensors"
    )

    found = compare(tmp_path, model, other, "--data", patches / "val.csv", "--html", tmp_path / "c.html")
    assert (found["metric"], found["verdict"], found["fixed"], found["broken"]) == (metric, "same", 0, 0)
    assert found["difference"] == pytest.approx(0, abs=1e-4)
    assert found["a"]["score"] == pytest.approx(config["scores"][metric], abs=1e-3)


def test_mistakes_are_named(trained, learned, photos):
    run("compare", trained, "--data", photos).refused("two runs")
    run("compare", trained, learned("regression"), "--data", photos).refused("one task")
    run("compare", trained, trained, "--data", photos, "--eval-metric", "loss").refused("top1, top5")


@pytest.mark.parametrize(("images", "in_a_group"), [(40, 1), (400, 1), (400, 10)])
def test_two_seeds_of_one_recipe_seldom_have_a_winner(images, in_a_group):
    """Both are as good, hard images are hard for both, and each errs on whole groups in its own way."""
    generator = np.random.default_rng(0)
    groups = np.arange(images) // in_a_group

    def draw(ease):
        luck = generator.normal(size=images)[groups] + generator.normal(size=images) / 2
        return {"top1": 100.0 * (ease + luck > 0), "indices": np.arange(images), GROUP: groups}

    wins = 0
    for _ in range(300):
        ease = generator.normal(1.5, 1.5, images)
        low, high = paired_interval(TOP1, draw(ease), draw(ease))
        wins += not low <= 0 <= high
    assert wins <= 0.08 * 300

"""Which model a run serves, and what it says of its score."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest
import torch
import yaml
from jobs import assert_same_run, records, run, signal_at, weights
from patches import read_csv
from pets import rows_of, write_pets, write_table
from pictures import save
from scipy.stats import binomtest
from wandb_files import wandb_records

import lockstep
from lockstep.config.commands import EvaluateSettings
from lockstep.engine import loop
from lockstep.evaluate import evaluate
from lockstep.support.errors import UsageError

TINY = {"model": "preact_resnet20", "model_kwargs": ["blocks=1", "base_width=4"], "img_size": 16, "batch_size": 8}
TINY |= {"epochs": 4, "workers": 0, "threads": 1, "mixed_precision": "no", "report": False, "lr": 0.01}
# Each validation gets as many of its 60 images wrong as the script says, whatever the weights do.
SCRIPTED = """
import dataclasses
import numpy as np
from lockstep.engine import loop
from lockstep.engine.scoring import Scoring, compute_scores
class Scripted(Scoring):
    def run(self, network, title, stop=None):
        scored = super().run(network, title, stop)
        epoch = int(next(count for name, count in network.named_buffers() if "tracked" in name)) // 6
        wrong, loss = {script}[epoch - 1]
        outputs = scored.outputs | dict(top1=100.0 * (np.arange(60) >= wrong), loss=np.full(60, loss))
        return dataclasses.replace(scored, outputs=outputs, scores=compute_scores(self._scorer.metrics, outputs))
loop.Scoring = Scripted
"""


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    write_pets(folder / "train", 16)
    write_pets(folder / "val", 20, seed=1)
    return folder


@pytest.fixture
def scripted(pets, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "Scoring", loop.Scoring)  # so that it is put back

    def fit(*script, **changes):
        exec(SCRIPTED.format(script=[each if isinstance(each, tuple) else (each, 1.0) for each in script]), {})
        return lockstep.fit(data=pets, output=tmp_path / "run", **TINY | changes).path

    return fit


def config_of(folder, which="best"):
    return json.loads((folder / which / "config.json").read_text())


def is_same_model(first, second):
    return all(torch.equal(tensor, second[name]) for name, tensor in first.items())


@pytest.mark.parametrize("script", [(3, 3, 3, 3), (9, 2, 6, 5)])
def test_the_finished_model_is_served_unless_an_earlier_one_wins_beyond_noise(scripted, script, messages):
    folder = scripted(*script)
    scores = config_of(folder)["scores"]
    assert config_of(folder)["epoch"] == 4 and is_same_model(weights(folder, "best"), weights(folder, "last"))
    low, high = 100 * np.array(binomtest(60 - script[-1], 60).proportion_ci(method="wilson"))
    assert [scores[f"top1{ending}"] for ending in ("", "_low", "_high", "_baseline")] == pytest.approx(
        [100 - script[-1] / 0.6, low, high, 100 / 3]
    )
    out = messages()
    assert re.search(rf"Best: .* top1 {scores['top1']:.2f} \(epoch 4\)", out) and "top5" not in out
    assert f"95% interval {low:.2f} to {high:.2f}, baseline 33.33" in out and "Verdict:" in out


def test_a_run_that_overfits_serves_the_earlier_model_and_says_so(scripted, messages):
    folder = scripted(20, 4, 12, 18, report=True)
    assert (config_of(folder)["epoch"], config_of(folder, "last")["epoch"]) == (2, 4)
    assert not is_same_model(weights(folder, "best"), weights(folder, "last"))
    page = (folder / "report.html").read_text()
    assert all("Epoch 2 is served" in text and "top5" not in text.lower() for text in (messages(), page))
    changed, others = page.partition('<dl id="changed">')[2].split("<details", 1)
    assert "<dt>batch_size<" in changed and "<dt>seed<" not in changed and "<dt>seed<" in others


def test_a_slow_decline_is_judged_against_the_peak_also_after_more_epochs(scripted):
    script = (2, 5, 8, 11, 14)
    assert config_of(scripted(*script, epochs=2))["epoch"] == 2
    assert config_of(scripted(*script, epochs=5, resume="auto"))["epoch"] == 1


def test_a_killed_run_serves_the_same_model(pets, scripted, tmp_path):
    script = [(20, 1.0), (4, 1.0), (12, 1.0), (18, 1.0)]
    flags = ["train", "--config", scripted(*script) / "config.yaml", "--resume", "auto", "--output", tmp_path / "parts"]
    prelude = SCRIPTED.format(script=script)
    assert run(*flags, prelude=prelude + signal_at(20, "SIGKILL")).code == -9
    run(*flags, prelude=prelude).ok()
    assert_same_run(tmp_path / "run", tmp_path / "parts")


@pytest.mark.parametrize(
    ("script", "epochs"),
    [
        ([(3, 1.0), (3, 0.9), (4, 0.8), (3, 0.7)], 4),  # the score is level, and the model still learns
        ([(3, 1.0), (3, 1.0), (3, 1.0), (3, 1.0)], 2),
        ([(3, 1.0), (20, 0.9), (20, 0.8), (20, 0.7)], 2),
    ],
)
def test_early_stopping_outlasts_noise_and_no_more(scripted, script, epochs):
    assert len(records(scripted(*script, early_stop=1), "val")) == epochs


def test_the_model_that_training_started_from_is_a_candidate(pets, tmp_path, messages):
    first = lockstep.fit(data=pets, output=tmp_path / "first", **TINY | {"epochs": 6})
    # Training on shifted labels can only undo it.
    for wrong, right in (("cat", "dog"), ("dog", "fox"), ("fox", "cat")):
        shutil.copytree(pets / "train" / right, tmp_path / "shifted" / wrong)
    options = {"data": tmp_path / "shifted", "val_data": pets / "val", "initial_checkpoint": first}
    second = lockstep.fit(output=tmp_path / "second", **TINY | options)
    assert second.best["top1"] == first.best["top1"] == 100 > second.metrics[-1]["top1"]
    assert is_same_model(weights(first.path, "best"), weights(second.path, "best"))
    assert "The model that training started from is served" in messages()
    assert [record["epoch"] for record in records(second.path, "val")] == [1, 2, 3, 4]


def test_noise_gets_a_verdict_and_a_test_split_a_mark(tmp_path, messages):
    generator = np.random.default_rng(0)
    for split, count in (("train", 32), ("test", 12)):
        for number in range(count):
            save(
                generator.integers(126, 130, (16, 16, 3)),
                tmp_path / "data" / split / "ab"[number % 2] / f"{number}.png",
            )
    folder = lockstep.fit(data=tmp_path / "data", output=tmp_path / "run", **TINY | {"epochs": 1, "lr": 0}).path
    verdict = messages().partition("Verdict:")[2]
    expected = ("the test split served for validation", "Too few validation images", "No better than the baseline")
    assert all(words in verdict for words in (*expected, "Never predicted"))
    assert config_of(folder)["marks"] == ["test_split"]
    assert evaluate(EvaluateSettings(checkpoint=str(folder), data=str(tmp_path / "data")))["marks"] == ["test_split"]


def test_a_rare_class_is_named_by_default(tmp_path):
    generator = np.random.default_rng(0)
    for split, counts in (("train", (190, 10)), ("val", (40, 40))):
        for label, count in enumerate(counts):
            for number in range(count):
                pixels = generator.normal(110, 20, (16, 16, 3))
                pixels[..., 0] += generator.normal(22 * label, 10)
                save(pixels, tmp_path / "data" / split / ("good", "faulty")[label] / f"{number}.png")
    options = TINY | {"data": tmp_path / "data", "epochs": 2, "batch_size": 32}
    chosen = lockstep.fit(output=tmp_path / "a", **options)
    plain = lockstep.fit(output=tmp_path / "b", **options, eval_metric="top1")
    assert chosen.best["balanced_accuracy"] > 75 > 60 > plain.best["balanced_accuracy"]
    assert yaml.safe_load((chosen.path / "config.yaml").read_text())["eval_metric"] == "balanced_accuracy"


def test_evaluate_gives_the_runs_interval_and_overlap_and_scores_each_slice(pets, tmp_path):
    rows = [
        (path, label, f"p{n // 4}", ("north", "south", "=east")[n % 3])
        for n, (path, label) in enumerate(rows_of(pets / "val", pets))
    ]
    header = "path,label,patient,site"
    table = write_table(tmp_path / "val.csv", rows, header)
    write_table(
        tmp_path / "train.csv",
        [(*row, f"p{14 + n}", "") for n, row in enumerate(rows_of(pets / "train", pets))],
        header,
    )
    options = {"data": tmp_path / "train.csv", "val_data": table, "image_root": pets, "epochs": 1, "lr": 0.002}
    trained = lockstep.fit(output=tmp_path / "run", **TINY | options)
    settings = EvaluateSettings(checkpoint=str(trained.path), data=str(table), image_root=str(pets))
    found = evaluate(dataclasses.replace(settings, by=("Site",), predictions=str(tmp_path / "p.csv")))
    assert found["train_overlap"] == config_of(trained.path)["train_overlap"] == 4
    assert {name: found[name] for name in trained.best} == pytest.approx(trained.best)

    written = read_csv(tmp_path / "p.csv")
    assert [row["patient"] for row in written] == [row[2] for row in rows]
    for site, cell in (("north", "north"), ("=east", "'=east")):
        hits = [row["correct"] == "True" for row in written if row["site"] == cell]
        own = found["by"]["Site"][site]
        assert (own["samples"], own["top1"]) == (20, pytest.approx(100 * np.mean(hits)))
        assert own["top1_low"] <= own["top1"] <= own["top1_high"] > own["top1_low"]
    with pytest.raises(UsageError, match=r"--by sites is not in .* Did you mean site"):
        evaluate(dataclasses.replace(settings, by=("sites",)))


def test_the_patients_of_training_are_known_in_another_file_or_the_score_is_marked(pets, tmp_path):
    def table(name, split, first):
        rows = [(*row, f"p{first + n // 4}") for n, row in enumerate(rows_of(pets / split, pets))]
        return write_table(tmp_path / name, rows, "path,label,patient")

    def patients(file):
        return {row["patient"] for row in read_csv(file)}

    options = TINY | {"image_root": pets, "epochs": 1}
    first = lockstep.fit(data=table("a.csv", "train", 0), output=tmp_path / "a", **options)
    later = table("b.csv", "val", 0)
    settings = EvaluateSettings(checkpoint=str(first.path), data=str(later), image_root=str(pets))
    own = EvaluateSettings(checkpoint=str(first.path), data=str(tmp_path / "a.csv"), image_root=str(pets))
    evaluate(dataclasses.replace(own, predictions=str(tmp_path / "held.csv")))
    trained_on = patients(tmp_path / "a.csv") - patients(tmp_path / "held.csv")
    assert evaluate(settings)["train_overlap"] == 4 * len(patients(later) & trained_on) > 0
    new = evaluate(dataclasses.replace(settings, data=str(table("c.csv", "val", 500))))
    assert not new.get("train_overlap") and not new.get("marks")
    options |= {"data": later, "initial_checkpoint": first.path}
    assert config_of(lockstep.fit(output=tmp_path / "b", **options).path)["train_overlap"] > 0

    (tmp_path / "a.csv").unlink()
    assert evaluate(settings)["marks"] == ["unknown_overlap"]
    for more in ({}, {"epochs": 2, "resume": "auto"}):
        assert config_of(lockstep.fit(output=tmp_path / "c", **options | more).path)["marks"] == ["unknown_overlap"]


def test_changed_images_get_the_best_model_scored_again(pets, tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.data.samples._SAMPLED_CONTENTS", 1)  # as most images of a real set go unsampled
    data = shutil.copytree(pets, tmp_path / "data")
    options = TINY | {"data": data, "output": tmp_path / "run", "epochs": 6}
    assert lockstep.fit(**options).best["top1"] == 100
    for file in (data / "val/fox").iterdir():
        shutil.copy(data / "val/dog" / file.name, file)
    assert lockstep.fit(**options | {"epochs": 7, "resume": "auto"}).best["top1"] == pytest.approx(200 / 3)
    highest = json.loads((tmp_path / "run/checkpoints/step-00000042/best.config.json").read_text())
    assert highest["scores"]["top1"] == pytest.approx(200 / 3)


def test_a_tracker_gets_the_interval_and_no_pixel_or_file_name(quick, tmp_path):
    environment = {"WANDB_DATA_DIR": str(tmp_path / "staging")}
    run(*quick, "--epochs", "1", "--log-with", "wandb", "--output", tmp_path, env=environment).ok()
    assert json.loads((tmp_path / "findings.json").read_text())["mistakes"]
    files = [file for folder in ("wandb", "staging") for file in (tmp_path / folder).rglob("*") if file.is_file()]
    assert not [file for file in files if file.suffix in (".png", ".jpg")]
    assert not [file for file in files if re.search(rb"val/(red|green|blue)/|/9j/", file.read_bytes())]
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    items = [item for row in wandb_records(log) for item in row.history.item]
    sent = {item.key or item.nested_key[0]: item.value_json for item in items}
    assert float(sent["best/top1_low"]) == pytest.approx(config_of(tmp_path)["scores"]["top1_low"])

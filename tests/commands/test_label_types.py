"""Many labels and numbers, through every command."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
import yaml
from jobs import assert_same_run, records, run, saved_steps, signal_at, weights
from patches import TAGS, read_csv, write_csv
from PIL import Image
from scipy.stats import spearmanr
from sklearn import metrics as sk

import lockstep

NEW_TASKS = ("multilabel", "regression")
TARGETS = ("light", "price")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def numbers(rows, columns):
    return np.array([[float(row[column]) for column in columns] for row in rows])


def tags(rows, column):
    return np.array([[tag in row[column].split() for tag in TAGS] for row in rows])


def expected_scores(task, rows):
    """From written predictions alone."""
    if task == "regression":
        true, said = numbers(rows, [f"true_{name}" for name in TARGETS]), numbers(rows, TARGETS)
        return {
            "mae": sk.mean_absolute_error(true, said),
            "rmse": sk.root_mean_squared_error(true, said),
            "r2": sk.r2_score(true, said),
            "spearman": np.mean([spearmanr(true[:, place], said[:, place]).statistic for place in range(2)]),
        }
    if task == "multilabel":
        true, chances = tags(rows, "true_labels"), numbers(rows, TAGS)
        present = true.any(axis=0)
        expected = {"map": 100 * sk.average_precision_score(true[:, present], chances[:, present])}
        expected["auroc"] = 100 * sk.roc_auc_score(true[:, present], chances[:, present])
        expected["macro_f1"] = 100 * sk.f1_score(true[:, present], chances[:, present] >= 0.5, average="macro")
        expected["micro_f1"] = 100 * sk.f1_score(true, chances >= 0.5, average="micro")
        return expected
    classes = ["dark", "dim", "lit"]
    true, chances = [classes.index(row["true_label"]) for row in rows], numbers(rows, classes)
    said = chances.argmax(1)
    return {
        "top1": 100 * sk.accuracy_score(true, said),
        "balanced_accuracy": 100 * sk.balanced_accuracy_score(true, said),
        "macro_f1": 100 * sk.f1_score(true, said, average="macro"),
        "auroc": 100 * sk.roc_auc_score(true, chances, multi_class="ovr"),
        "kappa": sk.cohen_kappa_score(true, said, weights="quadratic"),
    }


@pytest.mark.filterwarnings("ignore:No positive class")
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("task", ["classification", *NEW_TASKS])
def test_every_score_is_scikit_learns_on_the_written_predictions(learned, patches, tmp_path, task, processes):
    outputs = ["--json", tmp_path / "s.json", "--predictions", tmp_path / "p.csv", "--probabilities"]
    # On some CPUs, the last bits of an image's outputs depend on its place in the batch, and twins would not tie.
    flags = ["--checkpoint", learned(task), "--data", patches / "val.csv", "--val-batch-size", "1", *outputs]
    result = run("evaluate.py", *flags, processes=processes).ok()
    rows = read_csv(tmp_path / "p.csv")
    found = json.loads((tmp_path / "s.json").read_text())
    logged = config_of(learned(task) / "best")["scores"]
    last = {"regression": "light", "multilabel": "red", "classification": "lit"}[task]
    assert len(rows) == 45 and rows[8][last] == rows[9][last], "ties"
    for name, score in expected_scores(task, rows).items():
        assert found[name] == pytest.approx(score, rel=1e-6), name
        assert logged[name] == pytest.approx(score, rel=1e-4), name
    if task == "multilabel":
        true, chances = tags(rows, "true_labels"), numbers(rows, TAGS)
        assert "over 2 of 3 labels" in result.out and found["labels_present"] == 2
        assert found["map_of_all"] == pytest.approx(found["map"] * 2 / 3)
        # The thresholds came from these images, so evaluate cross-fits as the run did.
        assert "cross-fitted" in result.out and found["macro_f1_fitted"] == pytest.approx(logged["macro_f1_fitted"])
        assert found["map_of_present"] == pytest.approx(100 * sk.average_precision_score(true[:, :2], chances[:, :2]))
        assert found["map_of_present"] > 85
        precision, recall, *_ = sk.precision_recall_fscore_support(true, chances >= 0.5, zero_division=0)
        assert (
            pytest.approx(100 * np.array([precision, recall])) == numbers(found["per_label"], ["precision", "recall"]).T
        )
    if task == "regression":
        assert found["r2"] > 0.5
        assert numbers(rows, ["true_price"]).tolist() == numbers(read_csv(patches / "val.csv"), ["price"]).tolist()


@pytest.mark.parametrize(
    ("task", "flags", "processes"),
    [
        ("multilabel", "--loss asl --bce-pos-weight balanced --mixup 1 --cutmix 1 --model-ema", 1),
        ("multilabel", "--sampler balanced --ricap 0.3", 2),
        ("regression", "--loss huber --mixup 1 --model-ema --workers 1", 1),
        ("regression", "--loss l1 --eval-metric spearman --freeze-bn --head-lr-scale 3", 2),
    ],
)
def test_a_kill_changes_no_bit(on_patches, tmp_path, task, flags, processes):
    flags = [*on_patches(task), *flags.split(), "--checkpoint-steps", "3", "--resume", "auto", "--output"]
    run(*flags, tmp_path / "whole", processes=processes).ok()
    assert run(*flags, tmp_path / "parts", prelude=signal_at(7, "SIGKILL"), processes=processes).code
    assert "at step 6 of" in run(*flags, tmp_path / "parts", processes=processes).ok().out
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_names_and_columns_give_the_same_weights_and_the_config_repeats_them(on_patches, tmp_path):
    run(*on_patches("multilabel"), "--output", tmp_path / "names").ok()
    run(*on_patches("multilabel")[:-2], "--label-column", "red", "blue", "green", "--output", tmp_path / "columns").ok()
    run("train.py", "--config", tmp_path / "columns/config.yaml", "--output", tmp_path / "again").ok()
    for name in ("columns", "again"):
        assert all(
            torch.equal(value, weights(tmp_path / name)[key]) for key, value in weights(tmp_path / "names").items()
        )


@pytest.mark.parametrize("task", NEW_TASKS)
def test_predict_python_onnx_and_timm_agree(learned, patches, tmp_path, task):
    folder = tmp_path / "run"
    config = config_of(shutil.copytree(learned(task) / "best", folder / "best"))
    if task == "multilabel":  # so few images leave them all at one half
        config["thresholds"] = [0.05, 0.95, 0.3]
        (folder / "best/config.json").write_text(json.dumps(config))
    files = sorted(patches.glob("val/*"))[:12]
    run("predict", "--checkpoint", folder, *files, "--probabilities", "--output", tmp_path / "p.jsonl").ok()
    rows = list(map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines()))
    said = numbers(rows, config["label_names"])

    network = timm.create_model(f"local-dir:{folder}/best", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    inputs = torch.stack([transform(Image.open(file)) for file in files])
    logits = network(inputs).detach().numpy()
    run("export", "--checkpoint", folder, "--output", tmp_path / "m.onnx").ok()
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "m.onnx").metadata_props}
    in_python = lockstep.load(folder).predict(files)
    assert (config["format_version"], metadata["task"]) == (4 if task == "regression" else 2, task)
    if task == "regression":
        assert said == pytest.approx(logits * config["target_std"] + config["target_mean"], rel=1e-4)
        assert said == pytest.approx(session.run(["values"], {"input": inputs.numpy()})[0], rel=1e-4)
        assert said == pytest.approx(numbers(in_python, TARGETS), rel=1e-5)
        return
    assert said == pytest.approx(1 / (1 + np.exp(-logits)), abs=1e-4)
    assert logits == pytest.approx(session.run(["logits"], {"input": inputs.numpy()})[0], abs=1e-3)
    assert metadata["thresholds"] == config["thresholds"] != [0.5] * 3
    chosen = [[tag for tag, is_on in zip(TAGS, row, strict=True) if is_on] for row in said >= config["thresholds"]]
    assert [row["labels"] for row in rows] == [list(one.labels) for one in in_python] == chosen


def test_predict_follows_the_stored_thresholds(learned, patches, tmp_path):
    folder = shutil.copytree(learned("multilabel") / "best", tmp_path / "model")
    for thresholds, words in (([0, 1.1, 0], None), ([0.5], "must be a list of 3 numbers")):
        (folder / "config.json").write_text(json.dumps(config_of(folder) | {"thresholds": thresholds}))
        result = run("predict", "--checkpoint", folder, patches / "val/val000.png")
        assert result.refused(words) if words else result.ok().out.split()[-2:] == ["blue", "red"]


@pytest.mark.parametrize(("metric", "choose"), [("loss", min), ("kappa", max), ("AUROC", max)])
def test_eval_metric_decides_best_and_the_kept_checkpoint(on_patches, patches, tmp_path, metric, choose):
    flags = ["--eval-metric", metric, "--epochs", "6", "--lr", "0.05", "--sched", "constant", "--output", tmp_path]
    flags += ["--keep-policy", "best", "--keep-checkpoints", "1", "--val-data", patches / "val.csv"]
    (tmp_path / "grades.txt").write_text("dark\ndim\nlit\n")
    flags += ["--class-map", tmp_path / "grades.txt"]
    out = run(*on_patches("classification"), *flags).ok().out
    metric = metric.lower()
    best = choose(records(tmp_path, "val"), key=lambda record: record[metric])
    highest = json.loads((tmp_path / "checkpoints/step-00000036/best.config.json").read_text())
    assert highest["step"] == best["step"] and config_of(tmp_path / "best")["step"] in (best["step"], 36)
    assert set(saved_steps(tmp_path)) == {best["step"], 36}
    assert f"  {metric} " in out and f"{metric}_low" in config_of(tmp_path / "best")["scores"]


def test_early_stopping_follows_a_score_of_which_less_is_better(on_patches, tmp_path):
    flags = ["--eval-metric", "rmse", "--early-stop", "2", "--epochs", "30", "--lr", "0.02", "--output", tmp_path]
    assert "no better rmse" in run(*on_patches("regression"), *flags).ok().out
    errors = [record["rmse"] for record in records(tmp_path, "val")]
    assert np.argmin(errors) == len(errors) - 3


@pytest.mark.parametrize(
    ("task", "flags", "words"),
    [
        ("regression", "--eval-metric top1", "Give one of: loss, mae, rmse, r2, spearman"),
        ("regression", "--sampler balanced", "--sampler is for classification"),
        ("regression", "--loss asl", "It is one for --task multilabel. Give one of: l2, l1, huber"),
        ("multilabel", "--class-weights balanced", "does nothing for multilabel"),
        ("classification", "--bce-pos-weight 2", "--task multilabel"),
        ("classification", "--label-column tags", "--task multilabel"),
        ("classification", "--label-column price", "--task regression"),
        ("classification", "--label-column red blue", "--task multilabel"),
        ("classification", "--group-column patent", "Did you mean patient?"),
    ],
)
def test_a_mistake_is_refused_before_any_run_folder(on_patches, tmp_path, task, flags, words):
    run(*on_patches(task), *flags.split(), "--output", tmp_path / "run").refused(words)
    assert not (tmp_path / "run").exists()


def test_insisted_classes_train_and_are_scored_again(on_patches, patches, tmp_path):
    flags = ["--label-column", "price", "--task", "classification", "--output", tmp_path]
    run(*on_patches("classification"), *flags).ok()
    assert config_of(tmp_path / "best")["label_names"] == ["5000.0", "5250.5", "5501.0", "5751.5"]
    run("evaluate", "--checkpoint", tmp_path, "--data", patches / "val.csv", "--label-column", "price").ok()


def test_check_counts_tags_gives_ranges_and_finds_shared_groups(patches, tmp_path):
    rows = [row for index, row in enumerate(read_csv(patches / "train.csv")) if index % 10 != 9]
    rows = [row | {"split": "val" if index > 72 else "train"} for index, row in enumerate(rows)]
    table = write_csv(tmp_path / "t.csv", [list(rows[0]), *(row.values() for row in rows)])
    flags = ["check", "--data", table, "--image-root", patches, "--json", tmp_path / "j.json"]
    assert "t16 (train, val)" in run(*flags, "--task", "multilabel").out
    run(*flags, "--task", "multilabel", "--group-column", "none").ok()
    counts = json.loads((tmp_path / "j.json").read_text())["counts"]
    assert counts["val"] == {tag: sum(int(row[tag]) for row in rows[73:]) for tag in TAGS}
    result = run(*flags, "--task", "regression", "--label-column", "light", "--group-column", "patient")
    findings = json.loads((tmp_path / "j.json").read_text())
    assert findings["targets"]["val"]["light"]["most"] == numbers(rows[73:], ["light"]).max()
    assert findings["shared_groups"] == [{"group": "t16", "splits": ["train", "val"]}]
    assert result.code == 1 and "t16 (train, val)" in result.out


def test_fit_gives_a_callers_loss_and_metrics_the_targets_own_units(patches, tmp_path):
    frame = pd.read_csv(patches / "train.csv")
    seen = []

    def loss(outputs, targets):
        seen.append(targets)
        return (outputs - targets).abs().mean()

    def worst(outputs, targets):
        return -(outputs - targets).abs().max()

    settings = {"model": "test_resnet", "img_size": 32, "epochs": 1, "report": False, "image_root": patches}
    settings |= {"task": "regression", "label_column": ["light", "price"], "data": frame, "group_column": "patient"}
    done = lockstep.fit(**settings, loss=loss, metrics={"worst": worst}, eval_metric="worst", output=tmp_path / "own")
    assert np.isin(seen[-1][:, 1].round(decimals=1), frame["price"]).all()
    assert done.best["loss"] == pytest.approx(done.best["mae"], rel=1e-4) and done.best["worst"] < -done.best["mae"]
    named = lockstep.fit(**settings, loss="huber", output=tmp_path / "named")
    assert yaml.safe_load((named.path / "config.yaml").read_text())["loss"] == "huber"
    assert lockstep.load(named).targets == list(TARGETS)

"""Cross-validation, ensembles and submissions."""

import json
import os
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from commands.test_label_types import TARGETS, config_of, expected_scores, numbers
from jobs import Job, assert_same_run, records, run, signal_at
from patches import TAGS, read_csv, write_csv

import lockstep

CLASSES = ("dark", "dim", "lit")
GROUPED = ["--folds", "3", "--group-column", "patient", "--checkpoint-steps", "2", "--resume", "auto"]


def in_fold(fold, prelude):
    """A prelude that takes effect in that fold."""
    return f"""
from lockstep.workflows import folds
unhooked = folds.run_in
def run_in(runtime, request):
    if request.given["fold"] == {fold}:
        exec({prelude!r}, {{}})
    return unhooked(runtime, request)
folds.run_in = run_in
"""


@pytest.fixture(scope="module")
def folded(on_patches, tmp_path_factory):
    folder = tmp_path_factory.mktemp("folded")
    run(*on_patches("classification"), *GROUPED, "--cache-dir", folder / "cache", "--output", folder / "cv").ok()
    return folder / "cv"


def assert_scores_follow_from_the_rows(task, folder):
    rows = read_csv(folder / "oof.csv")
    scores = json.loads((folder / "scores.json").read_text())
    by_fold = [
        expected_scores(task, [row for row in rows if int(row["fold"]) == own["fold"]]) for own in scores["folds"]
    ]
    for name, pooled in expected_scores(task, rows).items():
        assert scores["pooled"][name] == pytest.approx(pooled, rel=1e-5, abs=1e-6)
        assert scores["mean"][name] == pytest.approx(np.mean([own[name] for own in by_fold]), rel=1e-5, abs=1e-6)
        assert scores["std"][name] == pytest.approx(np.std([own[name] for own in by_fold], ddof=1), abs=1e-4)
    return rows, scores


def test_each_row_is_held_out_once_with_its_group_and_from_one_cache(folded, patches):
    rows, scores = assert_scores_follow_from_the_rows("classification", folded)
    source = read_csv(patches / "train.csv")
    assert list(rows[0]) == ["path", "fold", "true_label", *CLASSES]
    assert [(row["path"], row["true_label"]) for row in rows] == [
        (str(patches / s["image"]), s["kind"]) for s in source
    ]
    assert len({(own["patient"], row["fold"]) for own, row in zip(source, rows, strict=True)}) == 20
    assert scores["chosen_by"] == [] and scores["train_overlap"] == 0
    assert len(list(folded.parent.glob("cache/images/*.cache"))) == 2, "one for training, one of validation's crops"


def test_the_rows_are_those_of_each_folds_last_weights(folded, patches, tmp_path):
    flags = ["--data", patches / "train.csv", "--predictions", tmp_path / "p.csv", "--probabilities"]
    assert "train_overlap" not in run("evaluate", "--checkpoint", folded / "fold-1/last", *flags).ok().out
    scored = read_csv(tmp_path / "p.csv")
    pooled = [row for row in read_csv(folded / "oof.csv") if row["fold"] == "1"]
    assert [row["path"] for row in scored] == [row["path"] for row in pooled]
    assert numbers(scored, CLASSES) == pytest.approx(numbers(pooled, CLASSES), abs=1e-6)


def test_a_run_killed_inside_the_second_fold_ends_with_the_same_file(folded, on_patches, tmp_path):
    killed = run(
        *on_patches("classification"), *GROUPED, "--output", tmp_path, prelude=in_fold(1, signal_at(5, "SIGKILL"))
    )
    assert killed.code == -9 and not (tmp_path / "oof.csv").exists() and not (tmp_path / "fold-2").exists()
    run("evaluate", "--checkpoint", tmp_path).refused("have not finished: 1, 2")
    run("train.py", "--output", tmp_path).refused("holds folds. Continue them with --resume auto")
    run(*on_patches("classification"), *GROUPED, "--seed", "1", "--fold", "2", "--output", tmp_path).refused("--seed")
    assert "at step 4 of" in run("train.py", "--resume", "auto", "--output", tmp_path).ok().out
    assert (tmp_path / "oof.csv").read_bytes() == (folded / "oof.csv").read_bytes()
    for fold in range(3):
        assert_same_run(folded / f"fold-{fold}", tmp_path / f"fold-{fold}")


def test_a_job_array_in_any_order_gives_the_same_file(folded, on_patches, tmp_path):
    for fold in (2, 0, 1):
        assert not (tmp_path / "oof.csv").exists()
        run(*on_patches("classification"), *GROUPED, "--fold", fold, "--output", tmp_path).ok()
    assert (tmp_path / "oof.csv").read_bytes() == (folded / "oof.csv").read_bytes()


def test_tags_in_folds_on_two_processes_say_when_a_fold_chose_its_weights(on_patches, tmp_path):
    flags = ["--folds", "2", "--model-ema", "--report", "--output", tmp_path]
    assert (
        "Its own images chose it, through --model-ema" in run(*on_patches("multilabel"), *flags, processes=2).ok().out
    )
    rows, scores = assert_scores_follow_from_the_rows("multilabel", tmp_path)
    assert (list(rows[0]), len(rows)) == (["path", "fold", "true_labels", *TAGS], 100)
    assert scores["chosen_by"] == ["--model-ema"] and "chose it" in (tmp_path / "report.html").read_text()


def test_fit_takes_a_fold_column_and_loads_the_average(patches, tmp_path):
    settings = {"model": "test_resnet", "img_size": 32, "epochs": 2, "batch_size": 16, "report": False}
    settings |= {"task": "regression", "label_column": TARGETS, "data": patches / "train.csv", "fold_column": "part"}
    done = lockstep.fit(**settings, output=tmp_path)
    rows, scores = assert_scores_follow_from_the_rows("regression", tmp_path)
    assert [row["fold"] for row in rows] == [row["part"] for row in read_csv(patches / "train.csv")]
    assert done.finished and done.best == scores["pooled"] and {record["fold"] for record in done.metrics} == {1, 2}
    each = [numbers(lockstep.load(tmp_path / f"fold-{fold}").predict(patches / "val"), TARGETS) for fold in (1, 2)]
    assert numbers(lockstep.load(done).predict(patches / "val"), TARGETS) == pytest.approx(np.mean(each, axis=0))


def test_a_class_of_one_image_is_no_error_in_folds(on_patches, patches, tmp_path):
    rows = [(row["image"], index % 2 if index else 2) for index, row in enumerate(read_csv(patches / "train.csv")[:40])]
    flags = ["--data", write_csv(tmp_path / "t.csv", [("image", "kind"), *rows]), "--image-root", patches]
    run(*on_patches("classification"), *flags, "--folds", "2", "--output", tmp_path / "cv").ok()
    assert list(read_csv(tmp_path / "cv/oof.csv")[0])[3:] == ["0", "1", "2"]


def test_folds_spare_other_peoples_files(folded, on_patches, patches, tmp_path):
    (tmp_path / "oof.csv").write_text("mine")
    run(*on_patches("classification"), *GROUPED, "--output", tmp_path).refused("oof.csv")
    assert os.listdir(tmp_path) == ["oof.csv"]
    copy = shutil.copytree(folded, tmp_path / "copy")
    run("predict", "--checkpoint", copy, patches / "val", "--output", copy / "oof.csv").refused("belongs to the folds")
    (copy / "oof.csv").write_text("corrected")
    run("train.py", "--resume", copy, "--epochs", "3").ok()
    assert [file.read_text() for file in copy.glob("oof.csv.superseded-*")] == ["corrected"]
    assert {records(copy / f"fold-{fold}")[-1]["epoch"] for fold in range(3)} == {3}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--fold 1", "Give --folds or --fold-column too"),
        ("--folds 3 --fold 3", "give 0 to 2"),
        ("--folds 3 --val-fraction 0.2", "--val-fraction does nothing with folds"),
        ("--folds 3 --group-column part", "fewer groups than that"),
        ("--fold-column part --fold 0", "which has 1, 2"),
    ],
)
def test_folds_that_cannot_be_made_leave_no_folder(on_patches, tmp_path, flags, words):
    run(*on_patches("classification"), *flags.split(), "--output", tmp_path / "cv").refused(words)
    assert not (tmp_path / "cv").exists()


def probabilities(checkpoints, patches, output, **options):
    run("predict", "--checkpoint", *checkpoints, patches / "val", "--probabilities", "--output", output, **options).ok()
    return numbers(read_csv(output), CLASSES)


def test_an_ensemble_is_the_mean_whatever_the_members_inputs_and_class_order(folded, on_patches, patches, tmp_path):
    (tmp_path / "names.txt").write_text("lit\ndark\ndim\n")
    flags = [
        "--img-size",
        "48",
        "--input-size",
        "1",
        "48",
        "48",
        "--mean",
        "0.2",
        "--class-map",
        tmp_path / "names.txt",
    ]
    run(*on_patches("classification"), *flags, "--output", tmp_path / "other").ok()
    members = [*(folded / f"fold-{fold}" for fold in range(3)), tmp_path / "other"]
    each = [[dict(one.top_k) for one in lockstep.load(member).predict(patches / "val")] for member in members]
    each = [numbers(rows, CLASSES) for rows in each]
    assert probabilities([folded], patches, tmp_path / "p.csv") == pytest.approx(np.mean(each[:3], axis=0), abs=1e-5)
    found = probabilities([folded, tmp_path / "other"], patches, tmp_path / "p.csv", processes=2)
    assert found == pytest.approx(np.mean(each, axis=0), abs=1e-5)
    run("export", "--checkpoint", *members[2:], "--output", tmp_path / "m.onnx").refused("Export each alone")
    flags = ["--data", patches / "train.csv", "--label-column", "kind"]
    assert "train_overlap 100" in run("evaluate", "--checkpoint", *members, *flags).ok().out


def test_folds_export_as_one_file(folded, patches, tmp_path):
    run("export", "--checkpoint", folded, "--output", tmp_path / "m.onnx").ok()
    inputs = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))

    def answers(folder):
        logits = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(inputs)
        return (logits / json.loads((folder / "config.json").read_text())["temperature"]).softmax(1)

    expected = torch.stack([answers(folded / f"fold-{fold}/best") for fold in range(3)]).mean(0)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": inputs.numpy()})
    assert torch.allclose(torch.tensor(logits).softmax(1), expected, atol=1e-4)


def test_models_with_other_classes_or_tasks_are_refused_by_name(folded, trained, learned, patches):
    run("predict", "--checkpoint", folded, trained, patches / "val").refused(
        "has dark, dim, lit", "has blue, green, red"
    )
    run("evaluate", "--checkpoint", folded, learned("regression")).refused("is for classification", "is for regression")


def submitted(checkpoint, patches, folder, lines, *flags):
    (folder / "sample.csv").write_text("\n".join(lines), encoding="utf-8-sig")
    flags = [patches / "val", "--like", folder / "sample.csv", "--output", folder / "submission.csv", *flags]
    return run("predict", "--checkpoint", checkpoint, *flags)


def test_a_submission_has_the_samples_ids_order_and_columns(learned, patches, tmp_path):
    ids = ["val007", "val040.png", "val/val002.png", "val007"]
    files = [patches / "val" / f"val{number:03d}.png" for number in (7, 40, 2, 7)]

    def rows_for(task, header, placeholders, delimiter=","):
        lines = ["Sample", "", delimiter.join(header), *(delimiter.join([own, *placeholders]) for own in ids), ""]
        submitted(learned(task), patches, tmp_path, lines).ok()
        rows = read_csv(tmp_path / "submission.csv", delimiter=delimiter)
        assert (list(rows[0]), [row[header[0]] for row in rows]) == (header, ids)
        return rows

    said = lockstep.load(learned("classification")).predict(files)
    assert [row["Kind"] for row in rows_for("classification", ["Id", "Kind"], ["dark"])] == [one.label for one in said]
    rows = rows_for("classification", ["id", "Lit", "dark", "dim"], ["0,33"] * 3, delimiter=";")
    assert numbers(rows, ["dark", "dim", "Lit"]) == pytest.approx(
        numbers([dict(one.top_k) for one in said], CLASSES), abs=1e-5
    )
    said = lockstep.load(learned("multilabel")).predict(files)
    assert [row["t"] for row in rows_for("multilabel", ["image", "t"], ["red|blue"])] == [
        "|".join(s.labels) for s in said
    ]
    said = lockstep.load(learned("regression")).predict(files)
    assert numbers(rows_for("regression", ["id", "price", "light"], ["0", "0"]), TARGETS) == pytest.approx(
        numbers(said, TARGETS)
    )


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["id,kind", "val001,dark", "gone,dark", "val999,dark"], "2 of the 3 ids"),
        (["id,dark,dim,bright", "val001,0,0,0"], "The columns bright"),
        (["id,target", "val001,0.5"], "One column cannot hold the probabilities of 3 classes"),
        (["val000,dark", "val001,dark"], "Give it a header row"),
        (["id", "val001"], "two columns or more"),
    ],
)
def test_a_sample_that_cannot_be_filled_in_writes_nothing(folded, patches, tmp_path, lines, words):
    result = submitted(folded / "fold-0", patches, tmp_path, lines).refused(words)
    assert ("gone, val999" in result.err) == ("ids" in words) and not (tmp_path / "submission.csv").exists()


def test_a_binary_submission_takes_the_samples_numbers_or_probabilities(on_patches, patches, tmp_path):
    (tmp_path / "names.txt").write_text("plain\n=blue\n")
    run(
        *on_patches("classification"),
        "--label-column",
        "blue",
        "--class-map",
        tmp_path / "names.txt",
        "--output",
        tmp_path / "run",
    ).ok()
    assert config_of(tmp_path / "run/best")["label_names"] == ["plain", "=blue"]
    (said,) = lockstep.load(tmp_path / "run").predict(patches / "val/val003.png")
    chance = dict(said.top_k)["=blue"]
    for placeholder, flags, expected in (
        ("0", [], round(chance)),
        ("0.5", [], chance),
        ("0.0", [], chance),
        ("0", ["--probabilities"], chance),
    ):
        submitted(tmp_path / "run", patches, tmp_path, ["id,target", f"val003,{placeholder}"], *flags).ok()
        assert float(read_csv(tmp_path / "submission.csv")[0]["target"]) == pytest.approx(expected, abs=1e-5)
    run(
        "predict", "--checkpoint", tmp_path / "run", patches / "val", "--probabilities", "--output", tmp_path / "p.csv"
    ).ok()
    assert list(read_csv(tmp_path / "p.csv")[0]) == ["path", "label", "probability", "plain", "'=blue"]


def test_a_fold_of_changed_labels_is_refused_before_it_trains(on_patches, patches, tmp_path):
    rows = [(row["image"], int(row["light"]), row["price"]) for row in read_csv(patches / "train.csv")[:40]]
    flags = [*on_patches("regression"), "--data", tmp_path / "t.csv", "--image-root", patches, "--folds", "2"]
    write_csv(tmp_path / "t.csv", [("image", *TARGETS), *rows])
    run(*flags, "--fold", "0", "--output", tmp_path / "cv").ok()
    write_csv(tmp_path / "t.csv", [("image", *TARGETS), *((path, 1000 * light, price) for path, light, price in rows)])
    run(*flags, "--fold", "1", "--output", tmp_path / "cv").refused("has changed since the other folds")
    assert not (tmp_path / "cv/fold-1").exists()


def test_one_column_of_probabilities_is_refused_for_many_labels(learned, patches, tmp_path):
    submitted(learned("multilabel"), patches, tmp_path, ["id,target", "val001,0.5"]).refused("of 3 labels")


def test_a_runs_config_serves_as_the_recipe_of_folds(on_patches, tmp_path):
    run(*on_patches("regression"), "--epochs", "1", "--output", tmp_path / "one").ok()
    run("train.py", "--config", tmp_path / "one/config.yaml", "--folds", "2", "--output", tmp_path / "cv").ok()
    assert len(read_csv(tmp_path / "cv/oof.csv")) == 100


def test_the_jobs_of_an_array_agree_before_any_checkpoint(on_patches, tmp_path):
    flags = [*on_patches("classification"), "--folds", "2", "--epochs", "1", "--resume", "auto", "--output", tmp_path]
    waits = f"""
import os, time
from lockstep.engine.loop import Trainer
original = Trainer.run
def run(self, **options):
    while not os.path.exists("{tmp_path}/.go"):
        time.sleep(0.02)
    return original(self, **options)
Trainer.run = run
"""
    first = Job(*flags, "--fold", "0", "--lr", "0.01", prelude=waits)
    first.wait_until((tmp_path / "folds.json").exists)
    try:
        run(*flags, "--fold", "1", "--lr", "0.0001").refused("cannot change --lr from 0.01 to 0.0001")
    finally:
        (tmp_path / ".go").touch()
    first.wait().ok()
    assert "differ" not in run(*flags, "--fold", "1").ok().out
    assert (
        "The folds differ in --epochs (2 in fold 0, 1 in fold 1)"
        in run(*flags, "--fold", "0", "--epochs", "2").ok().out
    )


def test_folds_pool_a_callers_metric_and_a_plan_without_choices_keeps_its_cut(patches, tmp_path):
    options = {"model": "test_resnet", "img_size": 32, "epochs": 1, "folds": 2, "report": False, "threads": 1}
    options |= {"data": patches / "train.csv", "label_column": "kind", "output": tmp_path, "eval_metric": "mine"}
    options["metrics"] = {"mine": lambda logits, labels: 100 * (logits.argmax(1) == labels).double().mean()}
    lockstep.fit(**options, fold=0, holdout="hash")
    plan = json.loads((tmp_path / "folds.json").read_text())
    del plan["choices"], plan["trained_with"], plan["settings"]["holdout"]  # as it was stored before groups were found
    (tmp_path / "folds.json").write_text(json.dumps(plan))
    best = lockstep.fit(**options, resume="auto").best
    assert best["mine"] == pytest.approx(best["top1"]) and best["mine_low"] < best["mine"] < best["mine_high"]
    assert len({row["path"] for row in read_csv(tmp_path / "oof.csv")}) == 100

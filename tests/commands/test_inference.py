import csv
import json
import shutil

import numpy as np
import pytest
import timm
import torch
from jobs import launch, records, run, weights
from PIL import Image
from scipy.stats import binomtest
from sklearn import metrics

import lockstep
from lockstep.engine.uncertainty import wilson_interval
from lockstep.tasks.images.objectives.single_label import calibration_error


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def accuracy(paths, labels):
    return 100 * np.mean([str(path).split("/")[-2] == label for path, label in zip(paths, labels, strict=True)])


@pytest.fixture(scope="module")
def evaluated(trained, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    run(
        "evaluate.py",
        "--checkpoint",
        trained,
        "--data",
        photos,
        "--json",
        folder / "j",
        "--predictions",
        folder / "p.csv",
    ).ok()
    return json.loads((folder / "j").read_text()), read_csv(folder / "p.csv")


def test_the_known_scores_of_resnet18(imagenet, tmp_path):
    flags = ["evaluate.py", "--model", "resnet18.a1_in1k", "--pretrained", "--json", tmp_path / "j", "--data"]
    run(*flags, imagenet / "list.txt").ok()
    upright = json.loads((tmp_path / "j").read_text())
    assert (upright["top1"], upright["top5"]) == (84, 97)
    run(*flags, imagenet / "list.txt", "--no-exif").ok()  # one photo has a tag, which timm's reader ignores
    found = json.loads((tmp_path / "j").read_text())
    assert (found["top1"], found["top5"], found["loss"]) == (84, 97, pytest.approx(0.6301, abs=0.0005))
    assert (found["parameters"], found["flops"]) == (11_689_512, pytest.approx(2 * 1.814e9, rel=0.01))

    for photo in sorted((imagenet / "images").iterdir())[:12]:  # each is named after its synset
        (tmp_path / "synsets" / photo.stem).mkdir(parents=True)
        shutil.copy(photo, tmp_path / "synsets" / photo.stem)
    run(*flags, tmp_path / "synsets").ok()
    listed = [int(line.split()[-1]) for line in sorted((imagenet / "list.txt").read_text().splitlines())[:12]]
    subset = json.loads((tmp_path / "j").read_text())["confusion"]
    assert subset == [cell for cell in found["confusion"] if cell[0] in listed]


def test_metrics_are_scikit_learns(evaluated):
    found, rows = evaluated
    true, said = [row["true_label"] for row in rows], [row["label"] for row in rows]
    assert found["top1"] == pytest.approx(100 * metrics.accuracy_score(true, said)) and found["top1"] < 100
    assert found["balanced_accuracy"] == pytest.approx(100 * metrics.balanced_accuracy_score(true, said))
    report = metrics.classification_report(true, said, output_dict=True)
    for row in found["per_class"]:
        theirs = report[row["class"]]
        assert [row[k] for k in ("precision", "recall", "f1")] == pytest.approx(
            [100 * theirs[k] for k in ("precision", "recall", "f1-score")]
        )
    matrix = np.zeros((3, 3), int)
    for a, b, count in found["confusion"]:
        matrix[a, b] = count
    assert np.array_equal(matrix, metrics.confusion_matrix(true, said))


@pytest.mark.parametrize(("hits", "count"), [(84, 100), (0, 7), (360, 360)])
def test_the_interval_is_scipys(hits, count):
    assert wilson_interval(hits / count, count) == pytest.approx(
        np.array(binomtest(hits, count).proportion_ci(method="wilson"))
    )


def test_calibration_error_follows_scikit_learns_curve():
    from sklearn.calibration import calibration_curve

    generator = np.random.default_rng(0)
    confidence = generator.random(3000)
    correct = generator.random(3000) < confidence**2
    observed, stated = calibration_curve(correct, confidence, n_bins=15)
    shares = np.histogram(confidence, 15, (0, 1))[0] / 3000
    assert calibration_error(confidence, correct) == pytest.approx(100 * (shares * abs(observed - stated)).sum())


@pytest.mark.slow
def test_predict_reproduces_evaluate_in_order_on_two_launched_processes(trained, photos, evaluated, tmp_path):
    flags = [photos / "val", "--checkpoint", trained, "--val-batch-size", "7", "--output"]
    run("predict", *flags, tmp_path / "p.csv").ok()
    launch("-m", "lockstep.predict", *flags, tmp_path / "p.jsonl", config="multi_cpu").ok()
    one, two = read_csv(tmp_path / "p.csv"), list(map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines()))
    assert (
        list(one[0])
        == list(two[0])
        == ["path", "label", "probability", "label_2", "probability_2", "label_3", "probability_3"]
    )
    for rows in (one, two):
        assert [(row["path"], row["label"]) for row in rows] == [(row["path"], row["label"]) for row in evaluated[1]]
    assert accuracy(*zip(*((row["path"], row["label"]) for row in two), strict=True)) == pytest.approx(
        evaluated[0]["top1"]
    )
    assert two[0]["probability"] + two[0]["probability_2"] + two[0]["probability_3"] == pytest.approx(1, abs=1e-5)


def test_plain_timm_onnx_and_the_api_reproduce_evaluate(trained, photos, evaluated, tmp_path):
    import onnxruntime

    paths = sorted(photos.glob("val/*/*"))
    model = timm.create_model(f"local-dir:{trained}/best", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    logits = model(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths]))
    by_timm = [model.pretrained_cfg["label_names"][index] for index in logits.argmax(1)]

    run("export", "--checkpoint", trained, "--output", tmp_path / "m.onnx").ok()
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    stored = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    transform = timm.data.create_transform(**stored["preprocessing"])
    (logits,) = session.run(None, {"input": np.stack([transform(Image.open(path).convert("RGB")) for path in paths])})
    by_onnx = [stored["labels"][index] for index in logits.argmax(1)]

    by_api = [prediction.label for prediction in lockstep.load(trained).predict(paths)]
    assert [accuracy(paths, labels) for labels in (by_timm, by_onnx, by_api)] == pytest.approx(
        [evaluated[0]["top1"]] * 3
    )


def test_an_export_that_disagrees_is_not_kept(trained, tmp_path):
    wrong = (
        "import onnxruntime as o; run = o.InferenceSession.run; o.InferenceSession.run = lambda *a: [run(*a)[0] + 1]"
    )
    run("export", "--checkpoint", trained, "--output", tmp_path / "m.onnx", prelude=wrong).refused("differ", code=1)
    assert list(tmp_path.iterdir()) == []


def test_best_has_a_card_that_the_hub_can_read(trained):
    from huggingface_hub import ModelCard

    card = ModelCard.load(trained / "best/README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("timm", "image-classification")
    assert f"| {records(trained, 'val')[-1]['top1']:.4g} (95% interval " in card.text and "top5" not in card.text
    assert sorted(path.name for path in (trained / "best").iterdir()) == [
        "README.md",
        "config.json",
        "familiar.safetensors",
        "model.safetensors",
    ]


def test_predict_names_unreadable_files_and_keeps_formulas_as_text(trained, photos, tmp_path):
    shutil.copy(photos / "val/red/2.png", tmp_path / "=1+1.png")
    (tmp_path / "broken.jpg").write_text("x")
    (tmp_path / "list.txt").write_text("=1+1.png\n")
    (tmp_path / "names").write_text("@a\n+b\n-c\n")
    flags = ["predict", "--checkpoint", trained, "--class-map", "names", "broken.jpg", "=1+1.png", "list.txt"]
    assert "broken.jpg" in run(*flags, "--output", "p.csv", cwd=tmp_path).ok().err
    broken, first, second = read_csv(tmp_path / "p.csv")
    assert (broken["path"], broken["label"], broken["probability"]) == ("broken.jpg", "", "")
    assert broken["reason"].startswith("unreadable: ") and first["reason"] == second["reason"] == ""
    assert (first["path"], second["path"]) == ("'=1+1.png", "./=1+1.png")
    assert {first[key] for key in ("label", "label_2", "label_3")} == {"'@a", "'+b", "'-c"}
    table = run(*flags, cwd=tmp_path).ok().out.splitlines()
    assert table[0].split()[:3] == ["path", "label", "probability"] and len(table) == 4
    run(
        "predict", "--checkpoint", trained, "=1+1.png", "broken.jpg", "list.txt", "--output", "p.csv", cwd=tmp_path
    ).ok()
    rows = read_csv(tmp_path / "p.csv")
    assert [(bool(row["label"]), row["reason"][:10]) for row in rows] == [(True, ""), (False, "unreadable"), (True, "")]


def test_evaluate_scores_only_what_was_held_out(quick, photos, tmp_path):
    run(
        *quick, "--data", photos / "train", "--batch-size", "16", "--val-fraction", "0.3", "--output", tmp_path / "r"
    ).ok()
    evaluate = [
        "evaluate.py",
        "--checkpoint",
        tmp_path / "r/last",
        "--data",
        photos / "train",
        "--json",
        tmp_path / "j",
    ]
    run(*evaluate).ok()
    found = json.loads((tmp_path / "j").read_text())
    assert (found["samples"], found["loss"]) == (30, pytest.approx(records(tmp_path / "r", "val")[-1]["loss"]))
    run(*evaluate, "--split", "all").ok()
    assert json.loads((tmp_path / "j").read_text())["samples"] == 100


def test_a_folder_that_lacks_a_class_is_scored_by_name(trained, photos, evaluated, tmp_path):
    shutil.copytree(photos / "val/red", tmp_path / "d/red")
    run("evaluate.py", "--checkpoint", trained, "--data", tmp_path / "d", "--json", tmp_path / "j").ok()
    assert json.loads((tmp_path / "j").read_text())["top1"] == pytest.approx(evaluated[0]["per_class"][2]["recall"])


def test_broken_weights_get_no_score(trained, photos, tmp_path):
    from safetensors.torch import save_file

    state, folder = weights(trained, "best"), shutil.copytree(trained / "best", tmp_path / "m")
    save_file(state | {"classifier.bias": state["classifier.bias"] * torch.nan}, folder / "model.safetensors")
    for command in ("evaluate", "predict"):
        assert "100" not in run(command, "--checkpoint", folder, "--data", photos).refused("not finite", code=1).out


def test_predict_needs_no_labels_and_spares_its_input(trained, photos, tmp_path):
    (tmp_path / "t.csv").write_text(table := f"path,width,score\n{photos}/val/red/2.png,3,0.5\n")
    assert "2.png" in run("predict", "--checkpoint", trained, tmp_path / "t.csv").ok().out
    run("predict", "--checkpoint", trained, "t.csv", "--output", tmp_path / "t.csv", cwd=tmp_path).refused(
        "overwritten"
    )
    assert (tmp_path / "t.csv").read_text() == table


def test_mistakes(trained, photos, tmp_path):
    run("evaluate.py", "--data", photos).refused("--checkpoint")
    run("evaluate.py", "--model", "resnet18", "--data", photos).refused("--pretrained")
    run("evaluate.py", "--checkpoint", trained).refused("classes that the model lacks")
    run("predict", "--checkpoint", trained, tmp_path / "missing.jpg").refused("missing.jpg")
    run("predict", "--checkpoint", trained, photos, "--output", "x.xlsx").refused(".csv")
    run("predct").refused("Did you mean predict")


def test_fit_twice_and_predict(photos, tmp_path):
    settings = {"model": "test_resnet", "data": photos, "epochs": 1, "img_size": 32, "report": False}
    first = lockstep.fit(output=tmp_path / "a", mixed_precision="bf16", mean=[0.5, 0.5, 0.5], **settings)
    second = lockstep.fit(output=tmp_path / "b", mixed_precision="no", opt_kwargs={"amsgrad": True}, **settings)
    assert first.finished and second.best["top1"] == second.metrics[-1]["top1"]
    model, path = lockstep.load(second), photos / "val/red/2.png"
    by_path, by_image, by_array = model.predict([path, Image.open(path), np.asarray(Image.open(path))], top_k=2)
    assert by_path.label == by_image.label == by_array.label and len(by_path.top_k) == 2
    assert by_array.probability == pytest.approx(model.predict(path)[0].probability, abs=1e-5)
    assert len(model.predict(photos / "val/red")) == 33
    with pytest.raises(lockstep.UsageError, match="Did you mean epochs"):
        lockstep.fit(epocs=1)
    with pytest.raises(lockstep.UsageError, match=r"missing\.png"):
        model.predict("missing.png")


def test_check(photos, tmp_path):
    assert "No faults" in run("check", "--data", photos).ok().out
    data = shutil.copytree(photos, tmp_path / "data")
    Image.open(data / "train/red/2.png").save(data / "val/red/leak.bmp")
    shutil.copy(data / "train/red/5.png", data / "train/blue/twin.png")
    (data / "test/red").mkdir(parents=True)
    shutil.copy(data / "train/red/11.png", data / "test/red/third.png")
    (data / "val/pink").mkdir()
    (data / "val/pink/cut.jpg").write_bytes((data / "train/blue/0.jpg").read_bytes()[:900])
    result = run("check", "--data", data, "--json", tmp_path / "j")
    found = json.loads((tmp_path / "j").read_text())
    assert (result.code, found["faults"]) == (1, 5)
    assert found["counts"]["train"] == {"blue": 35, "green": 33, "red": 33}
    assert all(word in result.out for word in ("leak.bmp", "third.png", "twin.png", "cut.jpg", "'pink'", "median"))

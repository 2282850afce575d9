"""Calibration, withheld answers and heat maps."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from jobs import run
from patches import read_csv
from PIL import Image
from scipy.optimize import minimize_scalar
from torch.nn import functional

import lockstep
from lockstep.nets.heads import heat_maps
from lockstep.tasks.images.objectives import calibration
from lockstep.tasks.images.objectives.single_label import SingleLabel


def drawn(temperature, count):
    """Labels that are as likely as the logits say, once those are divided by `temperature`."""
    generator = torch.Generator().manual_seed(0)
    logits = 3 * temperature * torch.randn(count, 6, generator=generator)
    labels = torch.multinomial((logits / temperature).softmax(1), 1, generator=generator)[:, 0]
    objective = SingleLabel(list("abcdef"), list("abcdef"))
    return logits, labels, {name: value.numpy() for name, value in objective.per_sample(logits, labels).items()}


@pytest.mark.parametrize("temperature", [0.4, 2.5])
def test_the_temperature_has_the_least_log_loss_and_mends_the_error(temperature):
    logits, labels, outputs = drawn(temperature, 4000)
    best = minimize_scalar(lambda t: float(functional.cross_entropy(logits / t, labels)), bounds=(0.1, 8)).x
    assert calibration.fit_temperature(outputs) == pytest.approx(best, rel=0.04)
    details = SingleLabel(list("abcdef"), list("abcdef")).create_presenter().details(outputs)
    assert details["calibration_error"] > 10 and details["calibration_error_cross_fitted"] < 3


def test_an_images_own_label_has_no_say_in_its_cross_fitted_confidence():
    logits, labels, outputs = drawn(1, 20)
    labels[0] = logits[0].argmin()
    flipped = {name: value.numpy() for name, value in calibration.tempering_outputs(logits, labels).items()}
    before, after = map(calibration.cross_fitted_confidences, (outputs, flipped))
    assert before[0] == after[0] and before[1] > after[1]


def probabilities(file):
    return np.array([[float(row[name]) for name in ("blue", "green", "red")] for row in read_csv(file)])


def test_predictions_are_tempered_unless_the_model_has_no_temperature(trained, photos, tmp_path):
    flags = ["predict", photos / "val/red", "--probabilities", "--output"]
    run(*flags, tmp_path / "tempered.csv", "--checkpoint", trained).ok()
    run(*flags, tmp_path / "raw.csv", "--checkpoint", trained, "--no-calibrated").ok()
    config = json.loads((trained / "best/config.json").read_text())
    temperature = config.pop("temperature")
    assert temperature != 1
    powers = probabilities(tmp_path / "raw.csv") ** (1 / temperature)
    assert probabilities(tmp_path / "tempered.csv") == pytest.approx(powers / powers.sum(1, keepdims=True), abs=1e-5)
    first = read_csv(tmp_path / "tempered.csv")[0]
    assert lockstep.load(trained).predict([first["path"]])[0].probability == pytest.approx(
        float(first["probability"]), abs=1e-5
    )

    by_file = ["--model", "test_efficientnet", "--checkpoint", trained / "best/model.safetensors"]
    run(*flags, tmp_path / "file.csv", *by_file).ok()
    assert (tmp_path / "file.csv").read_text() == (tmp_path / "tempered.csv").read_text()

    shutil.copytree(trained / "best", tmp_path / "older")
    (tmp_path / "older/config.json").write_text(json.dumps(config))
    run(*flags, tmp_path / "older.csv", "--checkpoint", tmp_path / "older").ok()
    assert (tmp_path / "older.csv").read_text() == (tmp_path / "raw.csv").read_text()


def test_answers_under_a_confidence_are_left_empty_as_the_report_says(trained, photos, tmp_path):
    curve = json.loads((trained / "findings.json").read_text())["answered"]
    point = curve[len(curve) // 2]
    least = point["confidence"] - 1e-5
    flags = ["predict", "--checkpoint", trained, photos / "val", "--output", tmp_path / "p.csv"]
    run(*flags, "--min-confidence", least).ok()
    rows = read_csv(tmp_path / "p.csv")
    assert all((float(row["probability"]) < least) == (not row["label"]) == bool(row["reason"]) for row in rows)
    answered = [row for row in rows if row["label"]]
    assert 0 < len(answered) < len(rows)
    assert 100 * len(answered) / len(rows) == pytest.approx(point["answered"])
    assert 100 * np.mean([f"/{row['label']}/" in row["path"] for row in answered]) == pytest.approx(point["top1"])


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_an_image_unlike_the_training_images_is_unknown(learned, patches, tmp_path, task):
    stripes = np.zeros((40, 40, 3), np.uint8)
    stripes[:, ::4] = stripes[:, 1::4] = 255
    Image.fromarray(stripes).save(tmp_path / "stripes.png")
    flags = ["--checkpoint", learned(task), "--unknown", "--output", tmp_path / "p.csv"]
    run("predict", *flags, tmp_path / "stripes.png", patches / "val").ok()
    odd, *usual = read_csv(tmp_path / "p.csv")
    assert "unlike the training images" in odd["reason"] and list(odd.values())[1] == ""
    assert np.mean([not row["reason"] for row in usual]) >= 0.95


def test_flags_that_cannot_be_served_are_refused(learned, trained, photos):
    photo = photos / "val/blue/0.jpg"
    run("predict", "--checkpoint", trained, trained, "--unknown", photo).refused("familiar.safetensors")
    run("predict", "--checkpoint", trained, "--unknown", "--img-size", "64", photo).refused("--unknown", "--img-size")
    run("predict", "--checkpoint", learned("regression"), "--min-confidence", "0.5", photo).refused("one label")
    run("predict", "--checkpoint", trained, "--explain", photos / "val/heat", photos / "val").refused("--explain")


def test_a_convolutional_nets_heat_map_is_the_class_activation_map():
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=3).eval()
    inputs = torch.randn(2, 3, 96, 128)
    expected = torch.einsum("bchw,c->bhw", network.forward_features(inputs), network.fc.weight[1]).detach()
    expected -= expected.amin((1, 2), keepdim=True)
    found = heat_maps(network, inputs, lambda inputs: network(inputs)[:, 1])
    assert torch.allclose(found, expected / expected.amax((1, 2), keepdim=True), atol=1e-4)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"])
def test_a_transformers_heat_map_singles_out_the_only_patch_that_differs(name):
    torch.manual_seed(0)
    options = {"depth": 1, "pos_embed": "none"} if name.startswith("vit") else {"depths": (1,), "num_heads": (3,)}
    network = timm.create_model(name, num_classes=3, img_size=(64, 96), **options).eval()
    inputs = torch.zeros(1, 3, 64, 96)
    inputs[..., 16:32, 64:80] = torch.randn(3, 1, 1) * 3
    (found,) = heat_maps(network, inputs, lambda inputs: network(inputs)[:, 1])
    stride = 64 // len(found)
    row, column = divmod(int((found - found.median()).abs().argmax()), found.shape[1])
    assert found.shape[1] == 96 // stride and (row * stride // 16, column * stride // 16) == (1, 4)


def test_explain_writes_a_picture_for_each_image_and_the_report_has_some(learned, patches, tmp_path):
    flags = ["--checkpoint", learned("multilabel"), "--explain", tmp_path / "heat", "--output", tmp_path / "p.csv"]
    for _ in range(2):  # its own pictures may be replaced
        run("predict", *flags, *sorted((patches / "val").iterdir())[:3]).ok()
    written = [row["heat_map"] for row in read_csv(tmp_path / "p.csv")]
    assert sorted(written) == sorted(map(str, (tmp_path / "heat").iterdir())) and len(written) == 3
    assert Image.open(written[0]).size == (32, 32)
    assert 'alt="Heat map"' in (learned("regression") / "report.html").read_text()

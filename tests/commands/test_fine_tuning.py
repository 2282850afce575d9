"""Probes, the head fit, and the defaults of a small fine-tune."""

import re
import shutil

import numpy as np
import pytest
import timm.data
import timm.optim
import torch
import yaml
from jobs import assert_same_run, records, run, signal_at, weights
from patches import TAGS, read_csv
from PIL import Image
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, r2_score
from sklearn.multiclass import OneVsRestClassifier

import lockstep
from lockstep.config.settings import TrainSettings
from lockstep.nets.heads import find_head
from lockstep.support.sizes import Size
from lockstep.tasks.images.defaults import Job, choose_fine_tuning


def settings_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def changed(folder, body):
    start = weights(body, ".")
    return {key for key, value in weights(folder).items() if not torch.equal(value, start[key])}


def timm_features(body, files):
    network = timm.create_model(f"local-dir:{body}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        return network(torch.stack([transform(Image.open(file)) for file in files])).numpy()


def scaled_by(features):
    mean = features.mean(0)
    return lambda others: (others - mean) / (features - mean).std()


def strength_in(log):
    return float(re.search(r"at the C of (\S+)", log)[1])


def test_a_probe_is_scikit_learns_model_on_timms_features_and_a_second_computes_none(body, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "photos")
    flags = ["train.py", "--config", "probe", "--model", body, "--data", tmp_path / "photos", "--threads", "1"]
    flags += [
        "--head-depths",
        "1",
        "--mixed-precision",
        "no",
        "--cache-size",
        "128",
    ]  # which leaves the images as they are
    first = run(*flags, "--output", tmp_path / "first").ok().out
    assert changed(tmp_path / "first", body) == {"fc.weight", "fc.bias"}
    assert (tmp_path / "first/report.html").is_file()

    files = sorted(photos.glob("train/*/*"))
    features = timm_features(body, files)
    scaled = scaled_by(features)
    peer = LogisticRegression(C=strength_in(first)).fit(scaled(features), [file.parent.name for file in files])
    files = sorted(photos.glob("val/*/*"))
    labels = [file.parent.name for file in files]
    features = timm_features(body, files)
    expected = peer.decision_function(scaled(features))
    head = weights(tmp_path / "first")
    found = features @ head["fc.weight"].numpy().T + head["fc.bias"].numpy()
    assert found == pytest.approx(expected, abs=0.03 * float(np.abs(expected).max()))
    said = [each.label for each in lockstep.load(tmp_path / "first").predict(files)]
    assert records(tmp_path / "first", "val")[-1]["top1"] == pytest.approx(100 * np.mean(np.array(said) == labels))

    no_features = "from lockstep.tasks.images.features import Features; del Features.score"
    run(*flags, "--seed", "7", "--no-report", "--output", tmp_path / "second", prelude=no_features).ok()
    assert torch.equal(weights(tmp_path / "second")["fc.weight"], head["fc.weight"])
    shutil.copy(photos / "val/red/2.png", tmp_path / "photos/train/red/2.png")
    edited = run(*flags, "--no-report", "--output", tmp_path / "edited").ok().out
    assert "validation features are in the cache" in edited and "training features are in" not in edited
    quick = run(*flags, "--mixed-precision", "bf16", "--no-report", "--output", tmp_path / "quick").ok().out
    assert "validation features are in the cache" in quick and "training features are in" not in quick
    exact, rough = (weights(tmp_path / name)["fc.weight"] for name in ("edited", "quick"))
    assert 0 < (rough - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_a_probe_fits_tags_and_numbers_on_two_processes(body, on_patches, patches, tmp_path, task):
    flags = [*on_patches(task), "--model", body, "--config", "probe", "--epochs", "0", "--cache-size", "128"]
    flags += ["--head-depths", "1"]
    out = run(*flags, "--val-data", patches / "val.csv", "--output", tmp_path, processes=2).ok().out
    train, val = (read_csv(patches / name) for name in ("train.csv", "val.csv"))
    columns = TAGS if task == "multilabel" else ("light", "price")
    known, truth = (np.array([[float(row[name]) for name in columns] for row in rows]) for rows in (train, val))
    trained, held = (timm_features(body, [patches / row["image"] for row in rows]) for rows in (train, val))
    scaled = scaled_by(trained)
    logged = records(tmp_path, "val")[-1]
    if task == "regression":
        predicted = Ridge(alpha=1 / strength_in(out)).fit(scaled(trained), known).predict(scaled(held))
        assert logged["r2"] == pytest.approx(r2_score(truth, predicted), abs=0.01)
    else:
        peer = OneVsRestClassifier(LogisticRegression(C=strength_in(out))).fit(scaled(trained), known)
        expected = 100 * average_precision_score(truth[:, :2], peer.decision_function(scaled(held))[:, :2])  # no red
        assert logged["map"] == pytest.approx(expected, abs=1)


def test_a_short_fine_tune_starts_from_its_probe_and_resumes_exactly(body, quick, tmp_path):
    flags = [*quick, "--model", body, "--pretrained", "--drop", "0", "--drop-path", "0", "--resume", "auto", "--output"]
    assert "Fitted the head" in run(*flags, tmp_path / "whole").ok().out
    chosen = settings_of(tmp_path / "whole")
    assert chosen["head_fit"] and chosen["freeze_bn"] and 0 < chosen["layer_decay"] < 1
    moved = changed(tmp_path / "whole", body)
    assert "layer4.0.conv1.weight" in moved and "conv1.0.weight" not in moved
    assert not any("running" in key for key in moved)

    assert run(*flags, tmp_path / "parts", prelude=signal_at(5)).code == 143
    assert "Fitted the head" not in run(*flags, tmp_path / "parts").ok().out
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    first, second = ((tmp_path / name / "best/familiar.safetensors").read_bytes() for name in ("whole", "parts"))
    assert first == second
    run("train.py", "--config", tmp_path / "whole/config.yaml", "--output", tmp_path / "repeated").ok()
    assert_same_run(tmp_path / "whole", tmp_path / "repeated")


def test_a_longer_fine_tune_trains_a_new_head_above_frozen_low_layers_and_resumes_exactly(body, quick, tmp_path):
    flags = [*quick, "--model", body, "--pretrained", "--epochs", "5", "--batch-size", "4", "--val-interval", "5"]
    flags += ["--resume", "auto", "--output"]
    assert "Fitted the head" not in run(*flags, tmp_path / "whole").ok().out  # 125 updates
    moved = changed(tmp_path / "whole", body)
    assert {"layer2.0.conv1.weight", "layer2.0.bn1.running_mean"} <= moved
    assert not any(key.startswith(("conv1.", "bn1.", "layer1.")) for key in moved)

    assert run(*flags, tmp_path / "parts", prelude=signal_at(60)).code == 143
    run(*flags, tmp_path / "parts").ok()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    # Its settings give the head's factor as a flag, which must scale the head once, as the default did.
    assert settings_of(tmp_path / "whole")["head_init_scale"] == 0.15
    run("train.py", "--config", tmp_path / "whole/config.yaml", "--output", tmp_path / "repeated").ok()
    assert_same_run(tmp_path / "whole", tmp_path / "repeated")

    run(*flags, tmp_path / "unfrozen", "--no-freeze-bn").ok()
    assert "conv1.0.weight" in changed(tmp_path / "unfrozen", body)
    rates = [settings_of(tmp_path / name)["lr"] for name in ("whole", "unfrozen")]
    assert rates[0] == pytest.approx(2 * rates[1], rel=0.1)


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_a_longer_fine_tune_of_tags_or_numbers_still_starts_from_its_probe(body, on_patches, task, tmp_path):
    flags = ["--model", body, "--pretrained", "--epochs", "200", "--output", tmp_path]
    assert run(*on_patches(task), *flags, prelude=signal_at(1)).code == 143
    chosen = settings_of(tmp_path)
    assert chosen["head_fit"] and chosen["freeze_bn"] and not chosen["freeze"]


def test_a_rate_of_the_users_own_turns_the_tuned_defaults_off(body, quick, tmp_path):
    run(*quick, "--model", body, "--pretrained", "--lr", "0.001", "--epochs", "1", "--output", tmp_path).ok()
    chosen = settings_of(tmp_path)
    assert not (chosen["head_fit"] or chosen["freeze_bn"] or chosen["layer_decay"])
    assert {"conv1.0.weight", "bn1.running_mean"} <= changed(tmp_path, body)


def test_a_frozen_backbone_keeps_its_statistics_and_its_head_gets_a_high_rate(quick, tmp_path):
    flags = [*quick, "--model", "preact_resnet20", "--epochs", "1", "--max-samples", "24", "--batch-size", "12"]
    flags = [flag for flag in flags if flag not in ("--drop", "0.2", "--drop-path", "0.1")]
    run(*flags, "--freeze", "backbone", "--output", tmp_path / "frozen").ok()
    run(*flags, "--freeze", "backbone", "--lr", "1e-12", "--output", tmp_path / "start").ok()
    trained, start = weights(tmp_path / "frozen"), weights(tmp_path / "start")
    moved = [key for key in trained if not torch.equal(trained[key], start[key])]
    assert sorted(trained[key].shape for key in moved) == [(3,), (3, 64)]
    assert all(not value.any() for key, value in trained.items() if "running_mean" in key)
    assert settings_of(tmp_path / "frozen")["lr"] == pytest.approx(1e-2 * (12 / 128) ** 0.5, rel=0.05)


def test_the_rate_follows_the_updates_and_a_large_set_keeps_the_usual_one():
    network = timm.create_model("test_resnet")

    def chosen(updates, has_fitted_head=True, images=250):
        asked = TrainSettings(pretrained=True)
        job = Job(images=images, updates=updates, has_new_head=True)
        return choose_fine_tuning(asked, network, job, usual_rate=0.004, has_fitted_head=has_fitted_head)

    assert [chosen(updates)[0] for updates in (12, 60, 120, 5000)] == pytest.approx([3e-4, 1.5e-3, 3e-3, 3e-3])
    assert chosen(12, has_fitted_head=False) == (0.004, {})
    head = {"head_lr_scale": 0.2, "head_init_scale": 0.15}
    assert chosen(120, has_fitted_head=False) == (0.008, {"freeze": ("conv1", "bn1", "layer1"), **head})
    assert chosen(120, has_fitted_head=False, images=5001) == (0.004, {})


def test_a_pretrained_transformer_gets_a_low_rate_that_falls_towards_its_first_layer():
    network = timm.create_model("test_vit")
    job = Job(images=10**6, updates=10**5, has_new_head=True)
    rate, chosen = choose_fine_tuning(TrainSettings(pretrained=True), network, job, usual_rate=1, has_fitted_head=True)
    groups = timm.optim.param_groups_layer_decay(network, layer_decay=chosen["layer_decay"])
    assert rate * min(group["lr_scale"] for group in groups) == pytest.approx(1e-5, rel=0.1)
    assert rate * chosen["head_lr_scale"] == pytest.approx(2e-3)


@pytest.mark.parametrize(
    ("name", "layer", "is_linear"),
    [
        ("test_resnet", "fc", True),
        ("test_vit", "head", True),
        ("dla34", "fc", True),  # a convolution
        ("deit_tiny_distilled_patch16_224", "head_dist", False),  # the mean of two layers
    ],
)
def test_the_head_is_found_by_a_pass(name, layer, is_linear):
    network = timm.create_model(name, num_classes=3)
    head = find_head(network, 3, Size.of(network.pretrained_cfg["input_size"]))
    assert (head.name, head.is_linear) == (layer, is_linear)


def test_finding_the_head_leaves_each_layer_in_its_mode():
    network = timm.create_model("test_resnet")
    network.bn1.eval()
    find_head(network, 3, Size(32, 32))
    assert [module for module in network.modules() if not module.training] == [network.bn1]


def test_a_probe_names_unreadable_training_files_and_stops_at_too_many(body, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "photos")
    flags = ["train.py", "--config", "probe", "--model", body, "--data", tmp_path / "photos", "--no-report", "--output"]
    (tmp_path / "photos/train/red/bad.jpg").write_text("no image")
    assert run(*flags, tmp_path / "one").ok().out.count("red/bad.jpg: ") == 1
    for number in range(20):
        (tmp_path / f"photos/train/red/bad{number}.jpg").write_text(f"no image {number}")
    run(*flags, tmp_path / "many").refused("21 training files are unreadable")
    run(*flags, tmp_path / "one", "--resume", "auto", "--epochs", "2").refused("is a probe", "--config finetune")


def test_a_short_fine_tunes_rate_does_not_fall_under_min_lr(body, quick, tmp_path):
    flags = [*quick, "--model", body, "--pretrained", "--epochs", "1", "--output", tmp_path]
    run(*flags, "--min-lr", "0.5").refused("--min-lr")
    run(*flags, "--min-lr", "0.0001").ok()
    assert settings_of(tmp_path)["lr"] == 0.0001


def test_no_epochs_without_a_head_fit_are_refused(quick):
    run(*quick, "--epochs", "0").refused("--config probe")


def test_images_with_numbers_are_only_shifted(on_patches, tmp_path):
    flags = [*on_patches("regression"), "--epochs", "1", "--max-samples", "16", "--batch-size", "8"]
    large = "import lockstep.tasks.images.defaults as defaults; defaults.SMALL_SIDE = 8"
    run(*flags, "--img-size", "64", "--output", tmp_path, prelude=large).ok()
    assert (settings_of(tmp_path)["crop"], settings_of(tmp_path)["pad"]) == ("pad", 2)


def test_a_short_run_from_a_fitted_head_has_no_smoothing_and_a_longer_one_has_stronger_crops(body, quick, tmp_path):
    large = "import lockstep.tasks.images.defaults as defaults; defaults.SMALL_SIDE = 8\n" + signal_at(1)
    for epochs, smoothing, least in ((2, 0, 0.35), (40, 0.1, 0.15)):
        flags = ["--model", body, "--pretrained", "--epochs", epochs, "--output", tmp_path / str(epochs)]
        assert run(*quick, *flags, prelude=large).code == 143
        chosen = settings_of(tmp_path / str(epochs))
        assert (chosen["smoothing"], chosen["scale"][0]) == (smoothing, least)

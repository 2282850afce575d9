"""Models in and out of timm, transformers and the Hub."""

import json
import re
import shutil
import sys

import hub
import numpy as np
import pytest
import timm
import torch
import transformers
from jobs import assert_same_run, run, shell, signal_at
from PIL import Image
from safetensors.torch import load_file, save_file

import lockstep
from lockstep.config.commands import InferenceSettings
from lockstep.data.decode import read_picture
from lockstep.nets.classifiers import find_architecture
from lockstep.support.errors import UsageError
from lockstep.tasks.registry import open_model

VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
LABELS = {"id2label": {0: "a", 1: "b", 2: "c"}}
SQUASHING = {"size": {"height": 32, "width": 32}}
BLOTCHES = Image.fromarray(np.random.default_rng(1).integers(256, size=(6, 8, 3), dtype=np.uint8))
PHOTO = BLOTCHES.resize((400, 300), Image.Resampling.BICUBIC)


def publish(kind, folder, processor=None):
    torch.manual_seed(0)
    family = re.match("[A-Z][a-z]*(T|Former)?", kind)[0]
    entries = {
        "PoolFormer": {"depths": [1] * 4, "hidden_sizes": [8] * 4},
        "Levit": {"depths": [1] * 3, "hidden_sizes": [32] * 3, "num_attention_heads": [2] * 3},
    }
    config = getattr(transformers, f"{kind.removesuffix('Model') if 'MAE' in kind else family}Config")
    model = getattr(transformers, kind)(config(**entries.get(family, VISION), **LABELS)).eval()
    model.save_pretrained(folder)
    if processor is None:
        own = getattr(transformers, f"{family}ImageProcessor")
        processor = own() if family in entries else transformers.ViTImageProcessor(**SQUASHING)
    processor.save_pretrained(folder)
    return model, processor


def open_folder(**settings):
    model = open_model(InferenceSettings(calibrated=False, **settings), None).model
    pixels = model.preprocessing.crop(read_picture(lambda _: np.asarray(PHOTO), 0))
    inputs = model.preprocessing.normalize(torch.from_numpy(pixels[None].copy()))
    with torch.no_grad():
        logits = model.network.eval()(inputs)
    return model, inputs, model.objective.outputs_for_caller(logits)


@pytest.mark.parametrize(
    ("kind", "crop"),
    [
        ("DeiTForImageClassification", 1),
        ("DeiTForImageClassificationWithTeacher", 1),
        ("LevitForImageClassification", 0.875),
        ("LevitForImageClassificationWithTeacher", 0.875),
        ("PoolFormerForImageClassification", 0.9),
    ],
)
def test_a_published_classifier_gives_its_own_pixels_and_logits(kind, crop, tmp_path):
    theirs, processor = publish(kind, tmp_path)
    model, inputs, logits = open_folder(model=str(tmp_path), pretrained=True)
    assert model.preprocessing.crop_pct == pytest.approx(crop, abs=0.004)
    assert (inputs - processor(PHOTO, return_tensors="pt")["pixel_values"]).abs().mean() < 0.02
    torch.testing.assert_close(logits, theirs(inputs).logits, atol=1e-5, rtol=1e-4)


def test_mae_and_a_processor_that_gives_other_pixels_are_refused(tmp_path):
    publish("ViTMAEModel", tmp_path / "mae")
    with pytest.raises(UsageError, match="hides patches at random"):
        find_architecture(str(tmp_path / "mae"))
    small = transformers.BitImageProcessor(size={"shortest_edge": 24}, crop_size={"height": 32, "width": 32})
    publish("ViTForImageClassification", tmp_path / "padded", small)
    with pytest.raises(UsageError, match=r"gives other pixels.*--mean"):
        open_folder(model=str(tmp_path / "padded"), pretrained=True)


def test_a_folders_model_args_name_no_file(trained, tmp_path):
    folder = shutil.copytree(trained / "best", tmp_path / "best")
    config = json.loads((folder / "config.json").read_text())
    config["model_args"] |= {"checkpoint_path": str(tmp_path / "missing.pth")}
    (folder / "config.json").write_text(json.dumps(config))
    assert open_folder(checkpoint=str(folder))[2].equal(open_folder(checkpoint=str(trained))[2])


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_a_timm_folder_gives_our_outputs_in_timm(trained, learned, task):
    folder = (trained if task == "classification" else learned(task)) / "best"
    _, inputs, outputs = open_folder(checkpoint=str(folder))
    theirs = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(inputs)
    torch.testing.assert_close(theirs, outputs, atol=1e-4, rtol=1e-5)
    if task == "regression":  # as the manual once said to read them
        config = json.loads((folder / "config.json").read_text())
        assert (theirs * torch.tensor(config["target_std"]) + torch.tensor(config["target_mean"])).equal(theirs)


def test_numbers_start_a_run_alike_from_either_flag_and_a_file_that_was_saved_again_is_refused(
    learned, on_patches, tmp_path
):
    folder = shutil.copytree(learned("regression") / "best", tmp_path / "best")
    expected = open_folder(checkpoint=str(folder))[2]
    for name, flags in (("a", ["--initial-checkpoint", folder]), ("b", ["--model", folder, "--pretrained"])):
        flags += ["--lr", "0", "--warmup-lr", "0", "--freeze-bn", "--epochs", "1", "--output", tmp_path / name]
        run(*on_patches("regression"), *flags).ok()
        torch.testing.assert_close(open_folder(checkpoint=str(tmp_path / name))[2], expected, atol=1e-3, rtol=1e-4)
    save_file(load_file(folder / "model.safetensors"), tmp_path / "again")
    (tmp_path / "again").replace(folder / "model.safetensors")
    with pytest.raises(UsageError, match="Another tool has saved"):
        lockstep.load(folder)


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("classification", "--img-size 48 --crop-mode center --crop-pct 0.9"),
        ("multilabel", "--img-size 32"),
        ("regression", "--input-size 3 24 40 --crop-mode squash"),
    ],
)
def test_a_transformers_folder_gives_our_outputs_in_transformers(photos, patches, tmp_path, task, flags):
    from patches import FLAGS

    publish("ViTForImageClassification", tmp_path / "source")
    data = ["--data", photos] if task == "classification" else ["--data", patches / "train.csv", *FLAGS[task]]
    flags = ["train", *data, *flags.split(), "--model", tmp_path / "source", "--pretrained", "--hflip", "0.5"]
    flags += ["--epochs", "2", "--lr", "0.01", "--no-report", "--threads", "1", "--resume", "auto", "--output"]
    run(*flags, tmp_path / "run").ok()
    folder = tmp_path / "run/best"
    model, inputs, outputs = open_folder(checkpoint=str(folder))
    theirs, report = transformers.AutoModelForImageClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and "library_name: transformers" in (folder / "README.md").read_text()
    torch.testing.assert_close(theirs(inputs).logits, outputs, atol=1e-4, rtol=1e-5)

    answers = {"classification": outputs.softmax(1), "multilabel": outputs.sigmoid(), "regression": outputs}[task]
    said = transformers.pipeline("image-classification", str(folder))(PHOTO, top_k=99)
    expected = dict(zip(model.objective.classes, answers[0].tolist(), strict=True))
    assert {row["label"]: row["score"] for row in said} == pytest.approx(expected, rel=0.01, abs=0.01)
    if task == "regression":
        assert run(*flags, tmp_path / "parts", prelude=signal_at(3)).code == 143
        run(*flags, tmp_path / "parts").ok()
        assert_same_run(tmp_path / "run", tmp_path / "parts")
    elif task == "multilabel":
        theirs.save_pretrained(tmp_path / "again")
        transformers.AutoImageProcessor.from_pretrained(folder).save_pretrained(tmp_path / "again")
        again = find_architecture(str(tmp_path / "again"))
        assert again.classes == model.objective.classes and again.trained_size == model.preprocessing.size
        with pytest.raises(UsageError, match="is for multi_label_classification"):
            open_folder(model=str(tmp_path / "again"), pretrained=True)


@pytest.mark.slow
def test_push_is_private_sends_nothing_of_the_data_and_the_model_comes_back(trained, photos, tmp_path):
    server = hub.serve(tmp_path / "hub")
    endpoint = f"http://127.0.0.1:{server.server_port}"
    script = f"""
import contextlib, os
for name in [name for name in os.environ if name.startswith("HF_")]:
    del os.environ[name]
os.environ.update(HF_ENDPOINT={endpoint!r}, HF_HOME={str(tmp_path)!r}, HF_TOKEN="dummy", HF_HUB_DISABLE_TELEMETRY="1")
from lockstep.cli import main
for words in (
    ["push", "--checkpoint", {str(trained)!r}, "--repo", "me/pets"],
    ["push", "--checkpoint", {str(trained)!r}, "--repo", "me/shown", "--public"],
    ["push", "--repo", "me/shown", "--checkpoint", {str(trained)!r}],
    ["predict", {str(photos / "val/red")!r}, "--checkpoint", "hf-hub:me/pets", "--output", "a.csv"],
    ["predict", {str(photos / "val/red")!r}, "--model", "me/pets", "--pretrained", "--output", "b.csv"],
    ["predict", {str(photos / "val/red")!r}, "--checkpoint", {str(trained)!r}, "--output", "c.csv"],
):
    try:
        main(words)
    except SystemExit as exited:
        assert exited.code == (2 if words[1] == "--repo" else 0), words
"""
    try:
        assert f"to {endpoint}/me/pets" in shell(sys.executable, "-c", script, cwd=tmp_path).ok().out
    finally:
        server.shutdown()
    assert server.is_private == {"me/pets": True, "me/shown": False}
    sent = tmp_path / "hub/me/pets"
    assert sorted(file.name for file in sent.iterdir()) == ["README.md", "config.json", "model.safetensors"]
    texts = (sent / "config.json").read_text() + (sent / "README.md").read_text()
    config = json.loads((trained / "best/config.json").read_text())
    hashes = set(re.findall(r"[\w+/=-]{16,}", json.dumps([config["holdout"], config["splits"]])))
    assert hashes and not [word for word in (*hashes, photos.name, ".png", str(trained)) if word in texts]
    assert len({(tmp_path / name).read_text() for name in ("a.csv", "b.csv", "c.csv")}) == 1


def test_models_lists_the_recommended_first_with_true_sizes():
    rows = [line.split() for line in run("models", "resnet1[08]").ok().out.splitlines() if "resnet" in line]
    assert rows[0][:3] == ["resnet18", "11.7", "M"] and "a1_in1k" in rows[0]  # He et al.'s size
    assert {"resnet18.a2_in1k", "torchvision/resnet18"} <= {row[0] for row in rows}
    run("models", "resnett18").refused("Did you mean resnet18?")

"""One intensity range, from training to every use of the model; and the count of files with several pages."""

import json
import shutil

import numpy as np
import onnx
import pytest
import timm
import torch
import yaml
from deep_files import tiff
from jobs import USUAL_VIEWS, assert_same_run, run, signal_at
from PIL import Image

import lockstep
from lockstep.config.settings import SourceSettings, TrainSettings
from lockstep.data.intensity import IntensityRange
from lockstep.data.sources.opening import open_source
from lockstep.engine.protocol import Validation
from lockstep.nets import classifiers
from lockstep.tasks.images.depth import doubt_other_units, doubt_validation_units
from lockstep.tasks.images.setup import create_task

FLAGS = ["--model", "test_resnet", "--epochs", "6", "--batch-size", "8", "--workers", "0", "--threads", "1"]
FLAGS += USUAL_VIEWS.split()


def write_set(folder, low, high, dtype):
    """The classes differ only in brightness, which a range for each image would take away."""
    generator = np.random.default_rng(0)
    for split, count in (("train", 16), ("val", 4)):
        for name, start in (("dim", 0), ("lit", 0.6)):
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                shares = start + 0.4 * generator.random((32, 32))
                shares[:3, :3] = start > 0
                (folder / split / name / f"{index}.tif").write_bytes(tiff((low + (high - low) * shares).astype(dtype)))
    return folder


def task_for(data, resuming=False, **options):
    settings = TrainSettings(
        **{"model": "test_resnet", "data": str(data), "hflip": 0.5, "crop_mode": "center"} | options
    )
    return create_task(settings, on_gpu=False, resuming=resuming)


def first_validation_image(task):
    return task.val_data.load(np.arange(1))["images"][0, ..., 0].numpy().astype(int)


def config_of(folder):
    return json.loads((folder / "best/config.json").read_text())


@pytest.fixture(scope="module")
def kelvin(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("kelvin"), 270, 310, "f4")


@pytest.fixture(scope="module")
def warm(kelvin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm") / "run"
    run("train.py", *FLAGS, "--data", kelvin, "--no-report", "--output", folder).ok()
    return folder


@pytest.mark.parametrize("cache", ["raw", "jpeg", "off"])
@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(50, 1020, "u2"), (0, 120, "u2"), (270, 310, "f4"), (-25, -5, "f4"), (0, 1.02, "f8")]
)
def test_batches_hold_what_eight_bits_would_give(tmp_path, messages, low, high, dtype, cache):
    deep = task_for(write_set(tmp_path / "deep", low, high, dtype), cache=cache)
    plain = task_for(write_set(tmp_path / "plain", 0, 255, "u1"), cache=cache)
    assert deep.choices["intensity_range"] == pytest.approx((low, high))
    assert plain.choices["intensity_range"] is None
    assert np.abs(first_validation_image(deep) - first_validation_image(plain)).max() <= 3
    ours, expected = (task.train_data.load(0, np.arange(32))["images"].float() for task in (deep, plain))
    assert (ours - expected).abs().mean() < 4
    assert "warning" not in messages()


def test_a_given_range_is_used_and_has_caches_of_its_own(kelvin):
    values = np.asarray(Image.open(kelvin / "val/dim/0.tif"))
    for low in (270, 260):
        task = task_for(kelvin, intensity_range=(low, 310))
        assert np.abs(first_validation_image(task) - (values - low) / (310 - low) * 255).max() <= 0.501
        assert task.train_data.cache.read(0).min() == round((270 - low) / (310 - low) * 255)


def test_the_range_is_printed_and_stored(warm):
    config = config_of(warm)
    assert config["scores"]["top1"] == 100
    assert (config["intensity_range"], config["format_version"]) == ([270, 310], 2)
    assert yaml.safe_load((warm / "config.yaml").read_text())["intensity_range"] == [270, 310]
    assert "270 to 310" in (warm / "log.txt").read_text()
    assert "270 to 310" in (warm / "best/README.md").read_text()
    assert timm.create_model(f"local-dir:{warm / 'best'}", pretrained=True).num_classes == 2


def test_only_a_model_that_needs_its_range_has_the_newer_format(tmp_path):
    for name, high, version in (("unit", 1, 1), ("over", 1.02, 2)):
        task = task_for(write_set(tmp_path / name, 0, high, "f4"), intensity_range=(0, 1))
        (folder := tmp_path / f"{name}-model").mkdir()
        task.save(folder, task.network.state_dict(), Validation(step=0, epoch=0, weights="raw", scores={}))
        config = json.loads((folder / "config.json").read_text())
        assert (config["intensity_range"], config["format_version"]) == ([0, 1], version)


def test_a_run_resumes_with_its_range(warm, kelvin, tmp_path):
    flags = ["train.py", *FLAGS, "--data", kelvin, "--no-report", "--output", tmp_path]
    assert run(*flags, prelude=signal_at(9)).code == 143
    run(*flags, "--resume", "auto").ok()
    assert_same_run(tmp_path, warm)


def test_evaluate_uses_the_range_and_stops_on_other_units(warm, kelvin, tmp_path):
    def scored(data, *flags):
        result = run("evaluate.py", "--checkpoint", warm, "--data", data, "--json", tmp_path / "s.json", *flags).ok()
        return json.loads((tmp_path / "s.json").read_text())["loss"], result.text

    logged = config_of(warm)["scores"]["loss"]
    loss, text = scored(kelvin)
    assert loss == pytest.approx(logged, rel=1e-4)
    assert "270 to 310" in text and "far outside" not in text
    celsius = write_set(tmp_path / "celsius", -3, 37, "f4")
    run("evaluate.py", "--checkpoint", warm, "--data", celsius).refused("-3 to 37, far outside", "--intensity-range")
    assert scored(celsius, "--intensity-range", "-3", "37")[0] == pytest.approx(logged, rel=1e-2)


def all_of(folder):
    return open_source(str(folder), SourceSettings())["all"]()


@pytest.mark.parametrize(("low", "high", "words"), [(280, 284, "a small part"), (2700, 3100, "far outside")])
def test_other_units_stop_until_a_range_is_given(kelvin, tmp_path, low, high, words):
    intensity = IntensityRange(270, 310)
    train = all_of(kelvin / "train")
    other = all_of(write_set(tmp_path, low, high, "f4") / "val")
    with pytest.raises(lockstep.UsageError, match=f"{low} to {high}, {words}.*--intensity-range 270 310"):
        doubt_other_units(other, intensity)
    doubt_other_units(other, intensity, is_given=True)
    with pytest.raises(lockstep.UsageError, match=f"{words}.*training images' intensity range"):
        doubt_validation_units(train, other, TrainSettings(), intensity)
    doubt_validation_units(train, other, TrainSettings(intensity_range=(270, 310)), intensity)


def test_a_window_that_clips_most_values_is_not_other_units(kelvin):
    doubt_other_units(all_of(kelvin / "val"), IntensityRange(282, 298))  # a quarter of each image lies in it


def test_python_takes_deep_files_and_arrays_alike(warm, kelvin, messages):
    model = lockstep.load(warm)
    path = kelvin / "val/lit/0.tif"
    values = np.array(Image.open(path))
    as_bytes = ((values.astype(float) - 270) * (255 / 40)).round().astype(np.uint8)
    forms = [path, path.read_bytes(), Image.open(path), values, values.astype(float), torch.from_numpy(values)[None]]
    assert [model.predict(form) for form in forms] == [model.predict(as_bytes)] * 6
    assert [found.label for found in model.predict(kelvin / "val")] == ["dim"] * 4 + ["lit"] * 4
    assert "warning" not in messages()
    model.predict([values, values - 273])
    assert "1 of 2 images lie far outside" in messages()


def test_onnx_metadata_has_the_range(warm, tmp_path):
    run("export", "--checkpoint", warm, "--output", tmp_path / "model.onnx").ok()
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(metadata["intensity_range"]) == [270, 310]


def test_a_model_on_the_hub_keeps_its_range(warm, monkeypatch):
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", lambda _, name, **__: str(warm / "best" / name))
    assert classifiers.find_architecture("hf-hub:someone/warm").data_config["intensity_range"] == [270, 310]


def test_fine_tuning_keeps_the_range_where_the_images_fit(warm, tmp_path):
    mild = write_set(tmp_path / "mild", 280, 300, "f4")
    for start in (warm, warm / "best/model.safetensors"):
        assert task_for(mild, initial_checkpoint=str(start)).choices["intensity_range"] == (270, 310)
    assert task_for(mild, model=str(warm), pretrained=True).choices["intensity_range"] == (270, 310)
    assert task_for(mild, model=str(warm)).choices["intensity_range"] == (280, 300)
    hot = write_set(tmp_path / "hot", 300, 900, "f4")
    assert task_for(hot, initial_checkpoint=str(warm)).choices["intensity_range"] == (300, 900)


def test_stored_runs_and_models_scale_as_before_and_warn(warm, tmp_path, messages):
    data = write_set(tmp_path / "data", 0, 4095, "u2")
    values = np.asarray(Image.open(data / "val/dim/0.tif"))
    as_before = (values / 257).round().astype(np.uint8)
    task = task_for(data, resuming=True)
    assert task.choices["intensity_range"] is None
    assert np.array_equal(first_validation_image(task), as_before)
    assert "32 of 32 training images have over 8 bits" in messages()

    config = config_of(warm) | {"format_version": 1}
    del config["intensity_range"]
    shutil.copytree(warm / "best", tmp_path / "old")
    (tmp_path / "old/config.json").write_text(json.dumps(config))
    model = lockstep.load(tmp_path / "old")
    assert model.predict(data / "val/dim/0.tif") == model.predict(as_before)
    assert "The model has no intensity range" in messages()

    (tmp_path / "old/config.json").write_text(json.dumps(config | {"intensity_range": [1, "x"]}))
    with pytest.raises(lockstep.UsageError, match=r"intensity_range in .*config\.json"):
        lockstep.load(tmp_path / "old")


@pytest.mark.parametrize("cache", ["raw", "off"])
def test_training_counts_validation_images_outside_a_given_range(kelvin, tmp_path, messages, cache):
    celsius = write_set(tmp_path, -3, 37, "f4")
    task_for(kelvin / "train", val_data=str(celsius / "val"), cache=cache, intensity_range=(270, 310))
    assert "8 of 8 validation images lie far outside the intensity range, 270 to 310" in messages()


def test_a_dataset_of_deep_pillow_images_gets_a_range(kelvin, tmp_path):
    items = [(Image.open(path), path.parent.name) for path in sorted(kelvin.glob("train/*/*.tif"))]
    lockstep.fit(data=items, model="test_resnet", epochs=1, workers=0, report=False, output=tmp_path)
    assert config_of(tmp_path)["intensity_range"] == [270, 310]


def test_every_command_counts_files_with_several_pages(warm, tmp_path, messages):
    data = write_set(tmp_path / "data", 0, 255, "u1")
    for name in ("train/dim/3.tif", "train/lit/5.tif", "val/lit/1.tif"):
        Image.open(data / name).copy().save(data / name, save_all=True, append_images=[Image.new("L", (32, 32))])
    for cache in ("raw", "raw", "off"):  # the second finds the cache built
        task_for(data, cache=cache)
        text = messages()
        assert f"2 of 32 training images have several pages or frames, such as {data}/train/dim/3.tif" in text
        assert "1 of 8 validation images have several pages" in text
    example = f"have several pages or frames, such as {data}/val/lit/1.tif"
    assert f"1 of 8 scored images {example}" in run("evaluate.py", "--checkpoint", warm, "--data", data).ok().text
    predicted = run("predict", "--checkpoint", warm, "--val-batch-size", "3", "--workers", "1", data / "val")
    assert f"1 of 8 labelled images {example}" in predicted.ok().text
    assert f"1 of 8 images of val {example}" in run("check", "--data", data).ok().text

"""Inputs that are not square, and crops that keep an image's ends."""

import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from jobs import assert_same_run, records, run, signal_at, weights
from patches import read_csv, write_strips
from PIL import Image
from torch.nn import functional

from lockstep.config.objects import NO_OBJECTS
from lockstep.config.settings import AugmentSettings, TrainSettings
from lockstep.data.augment.device_stage import erase, mix
from lockstep.data.decode import open_picture
from lockstep.data.preprocessing import Preprocessing
from lockstep.nets.classifiers import build_classifier, find_architecture
from lockstep.support.sizes import Size
from lockstep.tasks.registry import create_task

TALL = ["--input-size", "3", "128", "32"]


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strips")
    write_strips(folder / "train", 96, seed=0)
    write_strips(folder / "val", 60, seed=1)
    return folder


@pytest.fixture(scope="module")
def train(strips):
    flags = "--model test_resnet --epochs 2 --batch-size 16 --threads 1 --no-report"
    return ["train.py", *flags.split(), "--data", strips]


def test_strips_that_differ_at_one_end_are_learned_and_shipped(train, strips, tmp_path):
    folder = tmp_path / "run"
    out = run(*train, *TALL, "--crop-mode", "squash", "--epochs", "10", "--output", folder).ok().out
    assert records(folder, "val")[-1]["top1"] >= 95 and "warning" not in out
    config = json.loads((folder / "best/config.json").read_text())
    assert (config["format_version"], config["pretrained_cfg"]["input_size"]) == (2, [3, 128, 32])

    run("predict", "--checkpoint", folder, strips / "val", "--probabilities", "--output", tmp_path / "p.csv").ok()
    run("export", "--checkpoint", folder).ok()
    rows = read_csv(tmp_path / "p.csv")[::10]
    transform = timm.data.create_transform(**timm.data.resolve_data_config(config["pretrained_cfg"]))
    inputs = torch.stack([transform(Image.open(row["path"])) for row in rows])
    (logits,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"input": inputs.numpy()})
    assert [float(row["red"]) for row in rows] == pytest.approx(torch.tensor(logits).softmax(1)[:, 1], abs=1e-4)


def task_of(data, **settings):
    asked = TrainSettings(model="test_resnet", data=str(data), **settings)
    return create_task(asked, on_gpu=False, resuming=False, objects=NO_OBJECTS)


def test_a_crop_that_would_drop_much_of_a_typical_image_is_no_default(strips, photos, messages):
    assert task_of(strips, img_size=32).choices["crop_mode"] == "squash"
    task_of(strips, img_size=32, crop_pct=0.9)
    assert "drops 88% of a typical image. To keep its ends, give --crop-mode squash or border" in messages()
    task_of(strips, img_size=32, crop_mode="center")
    task_of(strips, input_size=(3, 128, 16))
    task_of(photos, img_size=32)
    assert "--crop-mode" not in messages()


@pytest.mark.parametrize("cache", ["off", "raw", "jpeg"])
@pytest.mark.parametrize("crop", ["resized", "pad", "center"])
@pytest.mark.parametrize("mode", ["squash", "border"])
def test_training_keeps_the_ends_as_validation_does(strips, mode, crop, cache):
    task = task_of(strips, input_size=(3, 128, 32), crop_mode=mode, crop=crop, cache=cache)
    batch = task.train_data.load(0, np.arange(96))
    top = batch["images"][:, :8, 12:20].float().mean((1, 2))
    assert batch["images"].shape == (96, 128, 32, 3)
    assert ((top[:, 0] - top[:, 2]) * (2 * batch["labels"] - 1)).min() > 20
    if crop == "center" and cache != "jpeg":  # nothing is random but the mirror, and nothing lossy
        images = task.train_data.samples
        seen = task.train_data.preprocessing.crop(open_picture(images.read(0))).astype(float)
        nearest = min(
            np.abs(view - seen).mean() for image in batch["images"].numpy() for view in (image, image[:, ::-1])
        )
        assert nearest < 4


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("shape", [(50, 200), (90, 40), (1, 3000), (3000, 1)])
def test_validation_is_timms_at_any_shape(mode, shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    ours = Preprocessing(Size(24, 64), (0.4, 0.5, 0.6), (1.0,) * 3, 0.9, "bicubic", mode)
    crop = ours.crop(open_picture(pixels))
    assert crop.shape == (24, 64, 3)
    if min(shape) > 1:  # timm fails on the others, or takes gigabytes
        expected = timm.data.create_transform(**ours.to_timm(), normalize=False)(Image.fromarray(pixels))
        assert np.array_equal(crop, expected.permute(1, 2, 0))


@pytest.mark.parametrize("settings", [{"cutmix": 1.0}, {"mixup": 1.0}, {"ricap": 1.0}])
@pytest.mark.parametrize("size", [(12, 40), (40, 12)])
def test_a_mixed_target_is_each_images_share_of_the_pixels(settings, size):
    own = torch.eye(16)
    inputs = own[:, :, None, None].expand(16, 16, *size).contiguous(memory_format=torch.channels_last)
    images, targets = mix(inputs, own, AugmentSettings(**settings), 0, 0, np.arange(16))
    assert torch.allclose(images.mean((2, 3)), targets, atol=1e-5) and not torch.equal(targets, own)


def test_erasing_reaches_all_of_a_strip_by_the_share_that_was_asked():
    inputs = torch.ones(400, 1, 128, 16)
    erase(inputs, AugmentSettings(reprob=1.0, remode="const", re_scale=(0.1, 0.1)), 0, 0, np.arange(400))
    assert (1 - inputs.mean((1, 2, 3))).numpy() == pytest.approx(0.1, abs=0.02)
    assert inputs.amin(0).mean() < 0.02


def test_every_augmentation_takes_an_oblong_input_and_resumes_exactly(train, tmp_path):
    flags = "--input-size 1 96 48 --crop-mode border --progressive-size 64 --epochs 4 --aa rand-m5 --cutmix 1"
    flags += " --reprob 0.5 --cutout 8 --color-jitter 0.2 --vflip 0.5 --tta --workers 1 --resume auto --output"
    run(*train, *flags.split(), tmp_path / "whole").ok()
    assert run(*train, *flags.split(), tmp_path / "parts", prelude=signal_at(8)).code == 143
    run("train.py", "--resume", "auto", "--output", tmp_path / "parts").ok()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    data = task_of(train[-1], input_size=(3, 96, 48), progressive_size=64, epochs=4).train_data
    assert [data.size_at(epoch) for epoch in range(4)] == [(64, 32), (72, 36), (80, 40), (96, 48)]


def test_a_vits_positions_are_resampled_between_grids_with_as_many_patches(train, strips, tmp_path):
    run(*train, "--model", "test_vit", *TALL, "--crop-mode", "squash", "--output", tmp_path / "tall").ok()
    saved = weights(tmp_path / "tall", "best")["pos_embed"]
    patches = saved[:, 1:].reshape(1, 8, 2, -1).permute(0, 3, 1, 2)

    def expected(grid):
        resampled = functional.interpolate(patches, grid, mode="bicubic", antialias=True)
        return torch.cat([saved[:, :1], resampled.flatten(2).transpose(1, 2)], dim=1)

    architecture = find_architecture(str(tmp_path / "tall"))
    for size, grid in ((Size(64, 64), (4, 4)), (Size(32, 128), (2, 8)), (Size(96, 48), (6, 3))):
        for whole in (False, True):
            network = build_classifier(architecture.fitted(size, True), 2, pretrained=True, whole=whole)
            assert torch.allclose(network.pos_embed, expected(grid), atol=1e-6)
    flags = ["--model", "test_vit", "--img-size", "64", "--lr", "0", "--warmup-lr", "0", "--epochs", "1"]
    run(*train, *flags, "--initial-checkpoint", tmp_path / "tall", "--output", tmp_path / "square").ok()
    assert torch.allclose(weights(tmp_path / "square")["pos_embed"], expected((4, 4)), atol=1e-6)
    run("evaluate", "--checkpoint", tmp_path / "square", "--data", strips, "--input-size", "3", "96", "32").ok()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--input-size 128 32 3", "takes the channels first"),
        ("--input-size 3 128 32 --img-size 64", "Give one"),
        ("--input-size 3 128 32 --model torchvision/vit_b_32", "square inputs only"),
        ("--input-size 3 128 32 --cutout 40", "raise --input-size"),
    ],
)
def test_sizes_that_cannot_work_are_refused(train, flags, words):
    run(*train, *flags.split()).refused(words)

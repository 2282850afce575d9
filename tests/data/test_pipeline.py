import os
import pickle
import shutil

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import functional as reference

from lockstep.config.settings import TrainSettings
from lockstep.data import image_cache
from lockstep.data.augment import resize
from lockstep.data.augment.colour import jitter_batch, jitter_image
from lockstep.data.augment.device_stage import network_inputs
from lockstep.data.decode import open_picture
from lockstep.data.draws import Stream, uniform
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.sampler import samples_at
from lockstep.engine.loading import Loader
from lockstep.engine.schedule import Plan
from lockstep.support.sizes import Size
from lockstep.tasks.images.setup import create_task as create_classification


def task_for(data, **options):
    settings = TrainSettings(**{"model": "test_resnet", "data": str(data), "img_size": 32} | options)
    return create_classification(settings, on_gpu=False, resuming=False)


@given(
    st.integers(1, 4), st.integers(1, 3), st.integers(1, 5), st.integers(0, 70), st.integers(0, 2**32 - 1), st.data()
)
def test_an_update_has_the_same_samples_however_it_is_split(processes, passes, share, spare, seed, data):
    batch = processes * passes * share
    plan, whole = Plan(batch + spare, batch, 2, passes, processes), Plan(batch + spare, batch, 2)
    done = data.draw(st.integers(0, plan.total_steps - 1))
    by_rank = [list(plan.requests(done, rank)) for rank in range(processes)]
    dealt = [
        (epoch, int(p)) for one_pass in zip(*by_rank, strict=True) for epoch, positions in one_pass for p in positions
    ]
    assert dealt == [(epoch, int(p)) for epoch, positions in whole.requests(0, 0) for p in positions][done * batch :]
    assert sorted(samples_at(np.arange(plan.samples), plan.samples, seed, 1)) == list(range(plan.samples))


@given(st.integers(4, 200), st.integers(2, 4), st.integers(0, 1000))
def test_repeats_go_to_different_groups(size, repeats, seed):
    order = samples_at(np.arange(size), size, seed, 0, repeats)
    assert all(len(set(order[start : start + 4])) == 4 for start in range(0, size - 3, 4))
    assert np.bincount(order).max() == min(repeats, -(-size // 4))


def test_draws_are_uniform_independent_and_fixed():
    draws = np.hstack([uniform(seed, epoch, Stream.CROP, np.arange(20_000), 2) for seed in (0, 1) for epoch in (0, 1)])
    assert np.abs(draws.mean(0) - 0.5).max() < 0.01
    assert np.abs(np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(16)).max() < 0.04

    def splitmix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    golden, key = 0x9E3779B97F4A7C15, 0
    for part in (1, 1, 3):  # seed, epoch, stream
        key = splitmix(key + golden + part)
    assert draws[5, 6] == (splitmix(splitmix(key + 5 * golden) + golden) >> 11) / 2**53


@pytest.mark.parametrize(("width", "height"), [(500, 375), (40, 900)])
def test_crops_are_distributed_as_torchvisions(width, height):
    torch.manual_seed(0)
    image, count = torch.empty(3, height, width), 3000
    theirs = np.array([RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(count)])[
        :, [1, 0, 3, 2]
    ]
    draws = uniform(0, 0, Stream.CROP, np.arange(count), resize.DRAWS_PER_BOX)
    ours = resize.random_boxes(np.full(count, width), np.full(count, height), draws, (0.08, 1), (3 / 4, 4 / 3))
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= (width, height)).all()
    assert np.abs(np.percentile(ours, [25, 50, 75], 0) - np.percentile(theirs, [25, 50, 75], 0)).max() < 12


@pytest.mark.parametrize(("size", "tolerance"), [(224, 1), (64, 2)])
def test_the_fast_path_matches_pillow(imagenet, size, tolerance):
    """The tolerance that docs/images.md states."""
    errors, out = [], np.empty((size, size, 3), np.uint8)
    for index, path in enumerate(sorted((imagenet / "images").iterdir())):
        picture, draws = (
            open_picture(path.read_bytes()),
            uniform(0, 0, Stream.CROP, np.array([index]), resize.DRAWS_PER_BOX),
        )
        box = resize.random_boxes(np.array([picture.width]), np.array([picture.height]), draws, (0.08, 1), (0.75, 1.33))
        x, y, w, h = box = (box[0] // 8 * 8).tolist()
        resize.crop_into(out, picture, box, "bilinear")
        expected = (
            ImageOps.exif_transpose(Image.open(path))
            .convert("RGB")
            .crop((x, y, x + w, y + h))
            .resize((size, size), Image.BILINEAR)
        )
        errors.append(np.abs(out.astype(int) - expected).mean())
    assert np.mean(errors) < tolerance
    assert max(errors) < 5


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [16, 32, 36, 72])
def test_the_batch_path_matches_pillow(interpolation, size):
    images = np.random.default_rng(0).integers(60, 196, (70, 30, 36, 3), np.uint8)
    draws = uniform(0, 0, Stream.CROP, np.arange(70), resize.DRAWS_PER_BOX)
    boxes = resize.random_boxes(np.full(70, 36), np.full(70, 30), draws, (0.1, 1), (0.75, 1.33))
    for image, result, (x, y, w, h) in zip(
        images, resize.BatchResizer(36, size, interpolation)(images, boxes), boxes, strict=True
    ):
        expected = Image.fromarray(image[y : y + h, x : x + w]).resize((size, size), resize.FILTERS[interpolation])
        assert np.abs(result.astype(int) - expected).max() <= 2


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_evaluation_is_timms_transform(imagenet, mode):
    ours = Preprocessing(Size(96, 96), (0.4, 0.5, 0.6), (0.2, 0.3, 0.1), 0.9, "bicubic", mode)
    theirs = timm.data.create_transform(**ours.to_timm())
    for path in sorted((imagenet / "images").iterdir())[::10]:
        inputs = ours.normalize(torch.tensor(ours.crop(open_picture(path.read_bytes())))[None])
        torch.testing.assert_close(inputs[0], theirs(Image.open(path).convert("RGB")), atol=1e-5, rtol=0)


@pytest.mark.parametrize("factors", [(1.3, 0.7, 1.4, 0.15), (0.6, 1.4, 0.6, -0.2), (1.0, 1.0, 1.0, 0.0)])
def test_jitter_matches_torchvision(imagenet, factors):
    image = np.array(Image.open(sorted((imagenet / "images").iterdir())[1]).convert("RGB"))
    expected = planes = torch.tensor(image).permute(2, 0, 1)[None] / 255
    for name, factor in zip(("brightness", "contrast", "saturation", "hue"), factors, strict=True):
        expected = getattr(reference, f"adjust_{name}")(expected, factor)
    assert (jitter_batch(planes * 255, torch.tensor([factors]), True) - expected * 255).abs().max() < 0.5
    jitter_image(image, list(factors))
    assert (torch.tensor(image).permute(2, 0, 1) - expected[0] * 255).abs().mean() < 1.5


EVERYTHING = {"color_jitter": (0.4,), "hue": 0.1, "vflip": 0.3, "reprob": 0.5, "recount": 2, "aug_repeats": 2}


@pytest.mark.parametrize("data", ["photos", "digits"])
@pytest.mark.parametrize(
    "options",
    [
        EVERYTHING
        | {"aa": "rand-m9-mstd0.5", "mixup": 0.8, "cutmix": 1.0, "train_interpolation": "random", "crop": "resized"},
        {"aa": "augmix-m5-w2", "ricap": 0.3, "crop": "pad", "pad_mode": "reflect", "alternate_flip": True},
        {"aa": "trivial", "cutout": 8, "dual_cutout": 0.1, "progressive_size": 16, "in_chans": 1},
        {"aa": "original", "crop": "center", "remode": "rand", "reprob": 1.0},
    ],
)
def test_augmentation_depends_on_the_position_alone(photos, data, options):
    images = task_for(photos if data == "photos" else data, **options).train_data

    def inputs(epoch, start, stop):
        torch.manual_seed(start + stop)
        views, targets = network_inputs(images, images.load(epoch, np.arange(start, stop)))
        return torch.cat([*(view.flatten(1) for view in views), targets], dim=1)

    whole = inputs(1, 8, 24)
    images = pickle.loads(pickle.dumps(images))  # as a spawned worker gets it
    torch.testing.assert_close(torch.cat([inputs(1, 8, 12), inputs(1, 12, 24)]), whole, atol=1e-5, rtol=0)
    assert not torch.equal(inputs(2, 8, 24), whole)


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_reuse_their_memory_without_touching_a_batch_in_use(photos, workers):
    images = task_for(photos, img_size=192, progressive_size=96, epochs=4).train_data
    requests = list(Plan(100, 12, 4).requests(0, 0))
    loader, held = Loader(images.load, requests, workers, torch.device("cpu")), []
    for request, batch in zip(requests, loader, strict=True):
        held = [*held[-1:], (batch["images"], images.load(*request)["images"])]
        assert all(torch.equal(*pair) for pair in held)
    assert batch["images"].is_shared()
    loader.close()


def test_pad_and_crop_shifts_and_flips():
    images = task_for("digits", img_size=8, pad=2, alternate_flip=True).train_data
    flips, shifts = [], set()
    for epoch in (0, 1):
        batch, order = (
            images.load(epoch, np.arange(len(images))),
            samples_at(np.arange(len(images)), len(images), 42, epoch),
        )
        flips.append({})
        for pixels, index in zip(batch["images"].numpy(), order, strict=True):
            if index < 150:
                padded = np.pad(images.samples.read(index), ((2, 2), (2, 2), (0, 0)))
                ((x, y, step),) = (
                    (x, y, step)
                    for x, y, step in np.ndindex(5, 5, 2)
                    if np.array_equal(padded[y : y + 8, x : x + 8][:, :: 1 - 2 * step], pixels)
                )
                flips[-1][index] = step
                shifts.add((x, y))
    assert len(shifts) == 25
    assert all(flips[0][index] != flips[1][index] for index in flips[0])


def test_small_images_train_on_the_same_pixels_with_the_cache_and_without(tmp_path, make_images):
    make_images(tmp_path, 60, 0, sides=(32, 33))
    cached, plain = (task_for(tmp_path, cache=kind).train_data for kind in ("auto", "off"))
    assert cached.cache.as_block() is not None
    assert torch.equal(cached.load(1, np.arange(48))["images"], plain.load(1, np.arange(48))["images"])


def test_progressive_sizes(photos):
    images = task_for(photos, img_size=64, progressive_size=32, epochs=8).train_data
    assert [images.load(epoch, np.arange(2))["images"].shape[1] for epoch in range(8)] == [
        32,
        32,
        40,
        48,
        48,
        56,
        64,
        64,
    ]


def test_every_cache_gives_the_same_validation_pixels_and_stand_ins(photos, tmp_path):
    shutil.copytree(photos, tmp_path / "d")
    for split in ("train", "val"):
        (tmp_path / "d" / split / "red/2.png").write_bytes(b"")
        cut = tmp_path / "d" / split / "blue/0.jpg"
        cut.write_bytes(cut.read_bytes()[:-300])
    tasks = [
        task_for(tmp_path / "d", cache=kind, cache_size=size)
        for kind, size in (("off", None), ("raw", 36), ("jpeg", 36))
    ]
    trains, vals = (
        [t.train_data.load(0, np.arange(100)) for t in tasks],
        [t.val_data.load(np.arange(101)) for t in tasks],
    )
    for train, val in zip(trains, vals, strict=True):
        assert torch.equal(val["images"], vals[0]["images"]) and len(val["images"]) == 99
        assert torch.equal(train["labels"], trains[0]["labels"])
        assert {os.path.basename(name) for name, _ in train["faults"]} == {"2.png", "0.jpg"}
        assert (train["images"].float() - trains[0]["images"]).mean((1, 2)).abs().max() < 12


def test_a_cache_is_reused_until_it_is_stale_or_damaged(photos, tmp_path, messages):
    shutil.copytree(photos, tmp_path / "d")

    def opened():
        return task_for(tmp_path / "d", cache_dir=str(tmp_path / "c")).train_data.cache

    path = opened().path
    built, content = path.stat().st_ino, path.read_bytes()
    assert opened().path.stat().st_ino == built
    for damaged in (content[:500] + bytes([content[500] ^ 1]) + content[501:], content[:-9], b""):
        path.write_bytes(damaged)
        assert opened().path.read_bytes() == content
        assert "damaged" in messages()
    Image.new("RGB", (50, 50), "white").save(tmp_path / "d/train/blue/0.jpg")
    assert opened().read(0).min() == 255
    assert len(list(path.parent.glob("*.cache"))) == 2


@pytest.mark.parametrize(
    ("size", "count", "expected"),
    [((32, 32), 50_000, "raw"), ((4000, 3000), 50_000, "jpeg"), ((500, 375), 1_281_167, "off")],
)
def test_auto_keeps_to_its_budget(size, count, expected):
    assert image_cache.Survey(np.array([size]), count).best_cache(448) == expected

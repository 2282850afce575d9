"""The defaults that are chosen by looking at the training images and their labels."""

import tarfile

import numpy as np
import pytest
from pets import write_pets, write_table
from pictures import picture, save
from PIL import ImageDraw, ImageFont

from lockstep.config.objects import NO_OBJECTS
from lockstep.config.settings import TrainSettings
from lockstep.support.errors import UsageError
from lockstep.tasks.registry import create_task


def choices(data, resuming=False, **options):
    settings = TrainSettings(data=str(data), model="test_resnet", img_size=32, cache="off", **options)
    return create_task(settings, on_gpu=False, resuming=resuming, objects=NO_OBJECTS).choices


def write_signs(folder, signs):
    for number in range(30 * len(signs)):
        image = picture(number, 48).point(lambda value: value // 2)
        sign = signs[number % len(signs)]
        ImageDraw.Draw(image).text((22 + number % 5, 24), sign, "white", ImageFont.load_default(40), anchor="mm")
        save(image, folder / f"sign{ord(sign)}" / f"{number}.png")
    return folder


@pytest.mark.parametrize(("signs", "chance"), [("bd", 0), ("<>OXH", 0), ("OXH", 0.5)])
def test_flips_are_off_where_a_mirror_changes_any_class(tmp_path, signs, chance):
    assert choices(write_signs(tmp_path, signs))["hflip"] == chance


@pytest.mark.parametrize(("signs", "chance"), [("bd", 0), ("ox", 0.5)])
def test_a_small_sign_anywhere_in_a_photo_decides_the_flips(tmp_path, signs, chance):
    generator = np.random.default_rng(0)
    for number in range(200):
        image = picture(number, 64)
        corner = generator.integers(2, 42), generator.integers(-4, 28)
        ImageDraw.Draw(image).text(corner, signs[number % 2], "white", ImageFont.load_default(30))
        save(image, tmp_path / signs[number % 2] / f"{number}.png")
    assert choices(tmp_path)["hflip"] == chance


def test_a_flag_or_a_stored_run_keeps_its_flips(tmp_path):
    write_signs(tmp_path, "bd")
    assert choices(tmp_path, hflip=0.5)["hflip"] == choices(tmp_path, resuming=True)["hflip"] == 0.5


def test_flips_are_off_for_an_angle_and_on_for_its_size(tmp_path):
    y, x = np.mgrid[-16:16, -16:16] + 0.5
    generator = np.random.default_rng(0)
    rows = []
    for number, angle in enumerate(generator.uniform(-0.7, 0.7, 80)):
        bar = np.abs(x * np.cos(angle) + y * np.sin(angle)) < 3
        save(generator.normal(50, 15, (32, 32, 3)) + 160 * bar[..., None], tmp_path / f"{number}.png")
        rows.append((f"{number}.png", angle, abs(angle)))
    table = write_table(tmp_path / "t.csv", rows, "image,angle,tilt")
    assert choices(table, task="regression", label_column="angle")["hflip"] == 0
    assert choices(table, task="regression", label_column="tilt")["hflip"] == 0.5
    # In several units, the mean error would follow one target.
    assert choices(table, task="regression", label_column="angle,tilt")["eval_metric"] == "r2"


@pytest.mark.parametrize(("lefts", "mode"), [((0, 120), "squash"), ((40, 80), "center")])
def test_the_edges_stay_in_view_where_they_hold_evidence(tmp_path, lefts, mode):
    generator = np.random.default_rng(0)
    for number in range(160):
        pixels = generator.normal(120, 12, (96, 128, 3))
        left, top = generator.integers(*lefts), generator.integers(20, 70)
        pixels[top : top + 8, left : left + 8] -= 100 * (number % 2)
        save(pixels, tmp_path / ("good", "pitted")[number % 2] / f"{number}.jpg")
    found = choices(tmp_path)
    assert (found["crop_mode"], found["crop_pct"] == 1, found["hflip"]) == (mode, mode == "squash", 0.5)
    assert choices(tmp_path, crop_pct=0.9)["crop_mode"] is None


@pytest.mark.parametrize(("name", "options"), [("scenes", {"task": "multilabel"}), ("cells", {"task": "regression"})])
def test_real_photos_keep_their_flips_and_crops(shared, tmp_path, name, options):
    with tarfile.open(shared / f"data/{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    found = choices(tmp_path / name / "train.csv", group_column="none", **options)
    assert (found["hflip"], found["crop_mode"]) == (0.5, "center")


def test_kappa_needs_an_order_of_the_classes(tmp_path):
    pets = write_pets(tmp_path / "pets", 10)
    with pytest.raises(UsageError, match=r"kappa.*--class-map"):
        choices(pets, eval_metric="kappa")
    (tmp_path / "order.txt").write_text("fox\ncat\ndog\n")
    assert choices(pets, eval_metric="kappa", class_map=str(tmp_path / "order.txt"))["num_classes"] == 3

import os
import random
import shutil
from collections import Counter

import numpy as np
import pytest
from pets import COLOURS, rows_of, write_parquet, write_pets, write_table

from lockstep.config.settings import TrainSettings
from lockstep.data.audit import log_understanding
from lockstep.data.sources.training import open_training_data


def opened(data, **options):
    settings = TrainSettings(data=str(data), **options)
    return open_training_data(settings, settings, settings.seed)


def images(samples):
    return [samples.read(index) for index in range(len(samples))]


def held(data, **options):
    return set(images(opened(data, **options).val))


@pytest.fixture
def pets(tmp_path):
    return write_pets(tmp_path / "pets", 20)


@pytest.mark.parametrize("name", ["{number}.bmp", "{label}-é{number}.bmp", "visit{number}/scans/front.bmp"])
def test_one_set_has_one_holdout_in_any_layout_root_order_and_numbering(tmp_path, name):
    pets = write_pets(tmp_path / "a/pets", 20, name=name)
    expected = held(pets, val_fraction=0.25)
    assert len(expected) == 15
    assert held(pets, val_fraction=0.25, seed=1) != expected
    assert held(pets, val_fraction=0.25, seed=1, holdout_seed=42) == expected

    rows = rows_of(pets, root=tmp_path)
    random.Random(0).shuffle(rows)
    numbers = {"cat": 2, "dog": 0, "fox": 1}
    (tmp_path / "list.txt").write_text("".join(f"./{path} {numbers[label]}\n" for path, label in rows))
    table = write_table(tmp_path / "table.csv", [(tmp_path / path, label) for path, label in reversed(rows)])
    for data in (shutil.copytree(pets, tmp_path / "copy"), tmp_path / "list.txt", table):
        assert held(data, val_fraction=0.25) == expected


def test_embedded_images_go_by_their_names_or_else_by_their_contents(pets, tmp_path):
    assert held(write_parquet(tmp_path / "named.parquet", pets, name=os.path.basename)) == held(pets)
    for number in range(20):
        shutil.copy(pets / f"cat/{number}.bmp", pets / f"cat/copy{number}.bmp")
    for file, name in (("bare.parquet", None), ("alike.parquet", lambda _: "image.bmp")):
        data = opened(write_parquet(tmp_path / file, pets, name=name))
        assert np.bincount(data.val.labels).tolist() == [4, 2, 2]
        assert set(images(data.val)).isdisjoint(images(data.train))


def test_an_added_file_moves_one_image_of_its_own_class_at_most(pets, tmp_path):
    more = write_pets(tmp_path / "more", 12, seed=1)
    before = held(pets)
    for number in range(12):
        added = shutil.copy(more / f"cat/{number}.bmp", pets / f"cat/new{number}.bmp")
        after = held(pets)
        assert len(after - before - {added.read_bytes()}) <= 1
        assert (after ^ before) <= {file.read_bytes() for file in (pets / "cat").iterdir()}
        before = after


def test_the_repeats_of_an_image_stay_together_however_they_are_spelled(pets):
    spellings = ("{}", "./{}", "cat/../{}", f"{pets}//{{}}")
    table = write_table(
        pets / "t.csv", [(form.format(path), label) for path, label in rows_of(pets) for form in spellings]
    )
    data = opened(table)
    assert set(Counter(images(data.val)).values()) == {4}
    assert set(images(data.val)) == held(write_table(pets / "once.csv", rows_of(pets)))
    assert set(images(data.val)).isdisjoint(images(data.train))


def test_the_choice_of_names_never_changes(pets):
    """Model folders store only the seed."""
    val = opened(pets).val
    assert [os.path.basename(val.name(index)) for index in range(2)] == ["10.bmp", "18.bmp"]


def test_the_holdout_and_the_cap_are_said(pets, messages):
    data = opened(pets, max_samples=len(COLOURS) * 10)
    log_understanding({"train": data.train, "val": data.val})
    said = messages()
    assert "6 images that are held out" in said and "24 images beyond --max-samples 30" in said
    assert "--val-fraction 0.1 --holdout-seed 42" in said

import os
import shutil

import numpy as np
import pytest
from pets import rows_of, write_parquet, write_pets, write_table

from lockstep.config.settings import TrainSettings
from lockstep.data import identity, overlap, samples
from lockstep.data.history import History, RunHistory
from lockstep.data.sources.training import open_training_data
from lockstep.support.errors import UsageError


def opened(data, val_data):
    settings = TrainSettings(data=str(data), val_data=str(val_data))
    return open_training_data(settings, settings, settings.seed)


def history_of(data):
    return RunHistory(data.train, data.val, train_split=data.train_split, val_split=data.val_split)


def shared_count(data, val_data):
    found = opened(data, val_data)
    return history_of(found).overlap.count(np.arange(len(found.val)))


@pytest.fixture
def train(tmp_path):
    return write_pets(tmp_path / "train", 20)


@pytest.fixture
def val(tmp_path):
    """With the same names and sizes as training images."""
    return write_pets(tmp_path / "val", 6, seed=1)


@pytest.fixture
def too_many_to_read(monkeypatch):
    monkeypatch.setattr(identity, "MOST_IMAGES", 10)


def test_other_images_with_the_same_names_and_sizes_are_no_overlap(train, val, messages):
    assert shared_count(train, val) == 0
    assert "warning" not in messages()


def test_copies_are_found_under_any_name(train, val, messages):
    shutil.copy(train / "cat/7.bmp", val / "cat/renamed.bmp")
    shutil.copy(train / "dog/1.bmp", val / "fox/1.bmp")
    assert shared_count(train, val) == 2
    assert "2 of the 19 images" in messages()


def test_copies_of_a_broken_file_bring_no_warning(train, val, messages):
    for folder in (train, val):
        (folder / "cat/0.bmp").write_text("not found")
    history_of(opened(train, val))
    assert "warning" not in messages()


@pytest.mark.usefixtures("too_many_to_read")
def test_in_a_large_set_the_same_file_is_found_by_any_path_with_one_stat_each(train, val, tmp_path, monkeypatch):
    (val / "cat/soft.bmp").symlink_to(train / "cat/11.bmp")
    os.link(train / "dog/12.bmp", val / "dog/hard.bmp")
    (tmp_path / "alias").symlink_to(train)
    rows = [*rows_of(val, tmp_path), ("alias/fox/../fox/13.bmp", "fox"), (train / "fox/14.bmp", "fox")]
    asked = []
    file_version = samples.file_version
    monkeypatch.setattr(samples, "file_version", lambda path: asked.append(path) or file_version(path))
    assert shared_count(train, write_table(tmp_path / "val.csv", rows)) == 4
    assert len(asked) == 60 + 22


@pytest.mark.usefixtures("too_many_to_read")
def test_in_a_large_set_copies_are_found_by_name(train, tmp_path):
    val = write_pets(tmp_path / "val", 6, seed=1, name="other{number}.bmp")
    shutil.copy(train / "cat/7.bmp", val / "cat")
    assert shared_count(train, val) == 1


def test_embedded_images_are_compared_with_files(train, val, tmp_path):
    shutil.copy(train / "cat/7.bmp", val / "cat/renamed.bmp")
    assert shared_count(write_parquet(tmp_path / "all.parquet", train), val) == 1


@pytest.mark.usefixtures("too_many_to_read")
def test_in_a_large_table_the_same_rows_are_found(train, val, tmp_path):
    table = write_parquet(tmp_path / "a.parquet", train)
    assert shared_count(table, f"{tmp_path}/./a.parquet") == 60
    assert shared_count(table, write_parquet(tmp_path / "b.parquet", val)) == 0


def test_a_large_set_is_recorded_by_a_sample_which_gives_an_estimate(train, val, tmp_path, monkeypatch, messages):
    monkeypatch.setattr(overlap, "MOST_SKETCHED", 15)
    data = opened(train, val)
    config = history_of(data).record.to_config()
    assert len(config["splits"]["trained"][0]["hashes"]) == 15 * 8
    recorded = History.from_config({"scores": {}, **config}, "config.json")
    assert recorded.overlap(data.val).count(np.arange(18)) == 0
    cats = data.train.take(np.arange(20))
    assert recorded.overlap(cats).count(np.arange(20)) == pytest.approx(20, abs=4)
    assert "About" in messages()
    unsampled = data.train.take(np.array([1, 2]))
    assert recorded.overlap(unsampled, whole=lambda: data.train).count(np.arange(2)) == 2


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"trained": [{"images": 3, "hashes": "!"}]}, "damaged"),
        ({"val": None}, "damaged"),
        ({"format_version": 2}, "Upgrade"),
    ],
)
def test_a_damaged_or_newer_record_is_named(train, val, damage, words):
    config = history_of(opened(train, val)).record.to_config()
    config["splits"] |= damage
    with pytest.raises(UsageError, match=f"config.json.*{words}"):
        History.from_config({"scores": {}, **config}, "config.json")

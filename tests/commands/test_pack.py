"""The guards of `lockstep pack`, and the names that its shards keep."""

import csv
import errno
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from shards import write_shards

from lockstep import pack
from lockstep.config.settings import SourceSettings
from lockstep.data.holdout import Holdout
from lockstep.data.sources.opening import open_images, open_source
from lockstep.data.sources.shards import packing
from lockstep.support import files
from lockstep.support.errors import RunError, UsageError
from lockstep.tasks.images.objectives.single_label import SingleLabel
from lockstep.tasks.images.use.submission import Submission

HOLDING = "import fcntl, sys; file = open(sys.argv[1], 'a'); fcntl.lockf(file, fcntl.LOCK_EX); print(); input()"


def packed(data, folder, *flags):
    pack._command(["--data", str(data), "--output", str(folder), "--shard-mb", "0.03", *flags])
    return folder


def read(location, split="train"):
    return open_source(str(location), SourceSettings())[split]()


def names(samples):
    return {samples.name(index): samples.read(index) for index in range(len(samples))}


def write_table(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture
def table(make_images, tmp_path):
    """In a folder of its own, beside its twelve images."""
    images = sorted(make_images(tmp_path / "data/img", 12, seed=0).glob("*/*"))
    rows = [(image.relative_to(tmp_path / "data"), image.parent.name, image.stem) for image in images]
    return write_table(tmp_path / "data/t.csv", [("image", "label", "patient"), *rows])


@pytest.fixture
def meanwhile(monkeypatch):
    """Does something once, when the shards are written and not yet in their place."""

    def doing(action):
        def write_then_act(*given):
            monkeypatch.undo()
            packing.write_shards(*given)
            action()

        monkeypatch.setattr(packing, "write_shards", write_then_act)

    return doing


def test_a_second_pack_is_refused_and_leaves_the_first_ones_files(table, tmp_path):
    (tmp_path / ".s.partial").mkdir()
    (tmp_path / ".s.partial/train-000000.tar").touch()
    (tmp_path / "link").symlink_to(tmp_path / "s")
    command = [sys.executable, "-uc", HOLDING, tmp_path / ".s.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(UsageError, match=r"Another job.*--output"):
            packed(table, tmp_path / "link")
        assert (tmp_path / ".s.partial/train-000000.tar").exists() and (tmp_path / ".s.lock").exists()
        first.communicate(b"\n")
    assert len(read(packed(table, tmp_path / "s"))) == 12
    assert sorted(os.listdir(tmp_path)) == ["data", "link", "s"]


def test_a_lock_that_its_holder_removes_is_taken_anew(tmp_path, monkeypatch):
    def losing_the_file(*_):
        monkeypatch.undo()
        (tmp_path / "lock").unlink()

    monkeypatch.setattr(files.fcntl, "lockf", losing_the_file)
    with files.hold_lock(tmp_path / "lock"):
        assert (tmp_path / "lock").exists()


@pytest.mark.parametrize("name", ["NOTES.md", "train-000001.tar"])
def test_a_file_that_arrives_is_kept(name, table, meanwhile, tmp_path):
    (tmp_path / "s").mkdir()
    meanwhile(lambda: (tmp_path / "s" / name).write_text("mine"))
    if name == "NOTES.md":
        assert len(read(packed(table, tmp_path / "s"))) == 12
    else:
        with pytest.raises(UsageError, match=name):
            packed(table, tmp_path / "s")
        assert os.listdir(tmp_path / "s") == [name]
    assert (tmp_path / "s" / name).read_text() == "mine"


@pytest.mark.parametrize("change", ["bytes", "label", "group", "new image"])
def test_data_that_changes_is_refused(change, table, meanwhile, tmp_path):
    image = table.parent / "img/blue/3.png"
    actions = {
        "bytes": lambda: image.write_bytes(image.read_bytes()[:-1] + b"!"),
        "label": lambda: table.write_text(table.read_text().replace("3.png,blue", "3.png,red")),
        "group": lambda: table.write_text(table.read_text().replace("blue,3", "blue,0")),
        "new image": lambda: shutil.copy(image, image.with_name("new.png")),
    }
    flags = [table.parent / "img"] if change == "new image" else [table, "--group-column", "patient"]
    meanwhile(actions[change])
    with pytest.raises(UsageError, match=r"--data .* changed while"):
        packed(flags[0], tmp_path / "s", *flags[1:])
    assert os.listdir(tmp_path) == ["data"]
    assert read(packed(flags[0], tmp_path / "s", *flags[1:]))


def test_shards_may_be_written_into_their_source(table):
    assert len(read(packed(table.parent / "img", table.parent / "img/s"))) == 12


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("failing", ["_info.json", "train-000001.tar"])
def test_the_same_command_works_after_a_full_disk_or_a_kill(failing, is_killed, table, tmp_path, monkeypatch):
    def rename(path, target):
        if path.name == failing:
            if is_killed:
                monkeypatch.setattr(packing, "_clear_up", lambda _: None)
            raise OSError(errno.ENOSPC, "No space left on device")
        os.rename(path, target)

    folder = tmp_path / "s"
    folder.mkdir()
    (folder / "NOTES.md").write_text("mine")
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(RunError, match="disk full"):
        packed(table, folder)
    if is_killed and failing != "_info.json":
        with pytest.raises(UsageError, match="does not exist"):
            read(folder)
    else:
        assert os.listdir(folder) == ["NOTES.md"]
    monkeypatch.undo()
    assert len(read(packed(table, folder))) == 12 and (folder / "NOTES.md").exists()
    assert sorted(os.listdir(tmp_path)) == ["data", "s"]


def test_a_tables_paths_are_kept_through_two_packs_and_give_its_holdout(table, tmp_path):
    expected = {str(file.relative_to(table.parent)): file.read_bytes() for file in table.parent.glob("img/*/*")}
    once = packed(table, tmp_path / "s")
    for samples in (read(once), read(packed(once, tmp_path / "again"))):
        assert names(samples) == expected and sorted(samples.store.paths(samples.rows)) == sorted(expected)

    def held(samples):
        return set(names(Holdout.cut(samples, fraction=0.25, seed=1, method="hash")[2]).values())

    assert held(read(once)) == held(read(table, "all"))


def test_a_folders_images_are_told_apart_by_split_and_keep_the_paths_of_their_split(photos, tmp_path):
    val = read(packed(photos, tmp_path / "s", "--split", "val", "--shard-mb", "9"), "val")
    assert names(val) == {str(file.relative_to(photos.parent)): file.read_bytes() for file in photos.glob("val/*/*")}
    source = read(photos, "val")
    assert sorted(val.store.paths(val.rows)) == sorted(source.store.paths(source.rows))


def test_the_namesakes_of_an_archive_or_of_a_table_with_images_inside_are_told_apart(table, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for split in ("train", "val"):
            archive.add(table.parent / "img", split)
    assert "val/blue/3.png" in names(read(packed(tmp_path / "a.tar", tmp_path / "s"), "val"))
    images = [{"bytes": file.read_bytes(), "path": "image.png"} for file in table.parent.glob("img/blue/*.png")]
    parquet.write_table(pyarrow.table({"image": images, "label": ["a", "b", "a"]}), tmp_path / "t.parquet")
    expected = {f"t.parquet#{row}/image.png": image["bytes"] for row, image in enumerate(images)}
    assert names(read(packed(tmp_path / "t.parquet", tmp_path / "p"))) == expected


def test_no_absolute_path_goes_into_a_shard(table, tmp_path):
    images = sorted(table.parent.glob("img/*/*"))
    (tmp_path / "lists").mkdir()
    for place, start in ((table.parent, table.parent), (tmp_path / "lists", table.parent / "img")):
        listed = write_table(place / "a.csv", [("image", "label"), *((file, file.parent.name) for file in images)])
        folder = packed(listed, place / "s")
        assert sorted(names(read(folder))) == sorted(str(file.relative_to(start)) for file in images)
        assert not any(tmp_path.name.encode() in file.read_bytes() for file in folder.iterdir())


def test_a_submissions_ids_find_packed_images_and_namesakes_are_refused(table, tmp_path):
    def found(*locations):
        sources = open_images(list(map(str, locations)), SourceSettings(), ())
        sample = write_table(tmp_path / "sample.csv", [("id", "label"), ("3", "a"), ("test/6.png", "a")])
        objective = SingleLabel(["a", "b"], ["a", "b"])
        (wanted, *_) = Submission(str(sample), sources, objective, locations=["s"], as_probability=False).wanted
        return set(names(sources[0].take(wanted)).values())

    test = shutil.copytree(table.parent / "img/blue", tmp_path / "test")
    expected = {(test / name).read_bytes() for name in ("3.png", "6.png")}
    folder = packed(test, tmp_path / "s", "--shard-mb", "9")
    assert found(folder) == found(shutil.copy(folder / "train-000000.tar", tmp_path / "lone.tar")) == expected
    shutil.copy(test / "9.png", test / "3.png")
    with pytest.raises(UsageError, match="The id 3 of"):
        found(folder, packed(test, tmp_path / "other"))


def test_shards_of_the_first_format_keep_their_names_and_a_later_one_is_refused(tmp_path):
    write_shards(tmp_path / "train-%06d.tar", [{"__key__": "train_000000007", "jpg": b"I", "cls": 0}], count=9)
    info = {"format_version": 1, "lockstep_classes": ["a"], "splits": {"train": {"filenames": ["train-000000.tar"]}}}
    (tmp_path / "_info.json").write_text(json.dumps(info))
    samples = read(tmp_path)
    assert [samples.name(0)] == list(samples.store.paths(np.arange(1)))
    assert samples.name(0) == f"{tmp_path}/train-000000.tar/train_000000007.jpg"
    (tmp_path / "_info.json").write_text(json.dumps(info | {"format_version": 3}))
    with pytest.raises(UsageError, match="format version 3"):
        read(tmp_path)

import functools
import gzip
import hashlib
import pickle
import shutil
import struct
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from jobs import assert_same_run, run, signal_at
from PIL import Image

from lockstep.config.settings import TrainSettings
from lockstep.data.classes import match_class_splits
from lockstep.data.decode import read_picture
from lockstep.data.sources.training import open_training_data
from lockstep.support.errors import UsageError


def opened(data=None, **options):
    s = TrainSettings(data=data and str(data), **options)
    found = open_training_data(s, s, s.seed)
    return match_class_splits(found.train, found.val, s.class_map, s.num_classes)


def contents(samples):
    pixels = (read_picture(samples.read, index).pixels().tobytes() for index in range(len(samples)))
    return sorted(zip((samples.classes[label] for label in samples.labels), pixels, strict=True))


@pytest.fixture
def small(tmp_path, make_images):
    make_images(tmp_path / "d/train", 12, 0)
    make_images(tmp_path / "d/val", 6, 1)
    return tmp_path / "d"


@pytest.mark.parametrize("name", ["Valid", "VALIDATION", "test"])
def test_split_names(small, name):
    (small / "val").rename(small / name)
    (small / "train").rename(small / "Train")
    assert [len(split) for split in opened(small)] == [12, 6]


def test_classes_are_matched_by_name(small, messages):
    shutil.rmtree(small / "val/blue")
    train, val = opened(small)
    assert train.classes == val.classes == ["blue", "green", "red"]
    assert [Path(val.name(i)).parent.name for i in range(4)] == [val.classes[label] for label in val.labels]
    assert "no validation image" in messages()


def test_an_unknown_validation_class_is_named(small):
    (small / "val/red").rename(small / "val/rde")
    with pytest.raises(UsageError, match=r"'rde'.*Did you mean red"):
        opened(small)


def test_clutter_is_ignored_and_links_are_followed(small, tmp_path):
    image, red = next((small / "train/red").iterdir()), small / "train/red"
    for clutter in (
        "red/.hidden.jpg",
        "red/._2.jpg",
        "red/Thumbs.db",
        "__MACOSX/red/a.jpg",
        ".git/a.jpg",
        "red/.x/a.jpg",
    ):
        (small / "train" / clutter).parent.mkdir(exist_ok=True, parents=True)
        shutil.copy(image, small / "train" / clutter)
    (red / "notes.txt").write_text("x")
    (tmp_path / "elsewhere").mkdir()
    for name in ("UPPER.JPG", "no_extension"):
        shutil.copy(image, tmp_path / "elsewhere" / name)
    for name, target in (("more", tmp_path / "elsewhere"), ("loop", red), ("up", small), ("itself", red / "itself")):
        (red / name).symlink_to(target)
    train, _ = opened(small)
    assert (train.classes, np.bincount(train.labels).tolist()) == (["blue", "green", "red"], [4, 4, 6])


def test_a_class_may_be_called_train(small):
    (small / "train/red").rename(small / "train/train")
    assert opened(small / "train")[0].classes == ["blue", "green", "train"]


def test_the_held_out_part_is_seeded_and_stratified(photos):
    train, val = opened(photos / "train", val_fraction=0.3)
    assert np.bincount(val.labels).tolist() == [10, 10, 10]
    assert sorted([*train.rows, *val.rows]) == list(range(100))
    assert np.array_equal(val.rows, opened(photos / "train", val_fraction=0.3)[1].rows)
    assert not np.array_equal(val.rows, opened(photos / "train", val_fraction=0.3, seed=1)[1].rows)


def test_class_map_and_cap(photos, tmp_path):
    (tmp_path / "map.txt").write_text("red\r\nblue\r\n\r\ngreen\r\nother\r\n", encoding="utf-8-sig")
    train, _ = opened(photos, class_map=str(tmp_path / "map.txt"), max_samples=9)
    assert train.classes == ["red", "blue", "green", "other"]
    assert [Path(train.name(i)).parent.name for i in range(9)] == [train.classes[label] for label in train.labels]
    assert np.bincount(train.labels).tolist() == [3, 3, 3]


def write_list(folder, path, extra=""):
    classes = sorted(child.name for child in folder.iterdir())
    rows = [f"{file.relative_to(folder)} {classes.index(file.parent.name)}\n" for file in sorted(folder.glob("*/*"))]
    path.write_text("".join(rows) + extra)
    return str(path)


def test_lists_with_roots(small, tmp_path):
    roots = {"train_root": str(small / "train"), "val_root": str(small / "val")}
    roots["train_list"] = write_list(small / "train", tmp_path / "train.txt")
    _, val = opened(val_list=write_list(small / "val", tmp_path / "val.txt"), **roots)
    assert [pixels for _, pixels in contents(val)] == [pixels for _, pixels in contents(opened(small)[1])]
    with pytest.raises(UsageError, match=r"label 3 of .*red/2.png is out of range"):
        opened(val_list=write_list(small / "val", tmp_path / "val.txt", "red/2.png 3"), **roots)


def test_numbers_that_are_class_names_are_not_indices(small, tmp_path):
    for old, new in (("blue", "1"), ("green", "2")):
        (small / "train" / old).rename(small / "train" / new)
    (small / "v.txt").write_text("val/blue/0.jpg 1\nval/green/1.png 2\n")
    with pytest.raises(UsageError, match=r"--literal-labels.*write the classes' names"):
        opened(small / "train", val_data=str(small / "v.txt"))
    assert opened(small / "train", val_data=str(small / "v.txt"), literal_labels=True)[1].labels.tolist() == [0, 1]
    (small / "v.txt").write_text("val/blue/0.jpg 0\nval/green/1.png 1\n")
    with pytest.raises(UsageError, match="label 0"):
        opened(small / "train", val_data=str(small / "v.txt"))


def test_splits_of_other_names_are_not_taken_for_classes(small):
    (small / "train").rename(small / "training_set")
    (small / "val").rename(small / "test_set")
    with pytest.raises(UsageError, match="--train-split"):
        opened(small)
    assert [len(split) for split in opened(small, train_split="training_set", val_split="test_set")] == [12, 6]


def as_dataset(folder):
    import datasets

    features = datasets.Features(img=datasets.Image(), kind=datasets.ClassLabel(names=["blue", "green", "red"]))

    def split(name):
        files = sorted((folder / name).glob("*/*"))
        columns = {
            "img": [{"bytes": f.read_bytes(), "path": None} for f in files],
            "kind": [f.parent.name for f in files],
        }
        return datasets.Dataset.from_dict(columns, features)

    return datasets.DatasetDict(train=split("train"), validation=split("val"))


def write_source(kind, folder, target):
    """The images of `folder` as another kind of source. Returns its flags."""
    if kind == "folders":
        return {"data": folder}
    if kind == "table":
        rows = [f"{file},{file.parent.name},{file.parts[-3]}\n" for file in sorted(folder.glob("*/*/*"))]
        target.write_text("path,label,split\n" + "".join(rows))
        return {"data": target}
    if kind == "archive":
        return {"data": shutil.make_archive(target, "zip", folder.parent, folder.name)}
    if kind == "image folder on the hub":
        return {"data": f"hf:{folder}"}
    splits = as_dataset(folder)
    if kind == "saved":
        splits.save_to_disk(target)
        return {"data": target}
    (target / "data").mkdir(parents=True)
    for name, split in splits.items():
        path = target / f"data/{name}-00000-of-00001.parquet"
        if kind == "foreign parquet":
            import pyarrow.parquet

            table = split.data.table
            labels = [["blue", "green", "red"][label] for label in table["kind"].to_pylist()]
            columns = {"id": range(len(labels)), "jpg": table["img"].combine_chunks().field("bytes"), "Label": labels}
            pyarrow.parquet.write_table(pyarrow.table(columns), path)
        elif kind == "arrow":
            split.save_to_disk(target / "x")
            next((target / "x").glob("*.arrow")).rename(path.with_suffix(".arrow"))
        else:
            split.to_parquet(path)
    return {"data": f"hf:{target}" if kind == "hub" else target}


KINDS = ["table", "archive", "saved", "parquet", "foreign parquet", "arrow", "hub", "image folder on the hub"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_source_gives_the_same_samples(small, tmp_path, kind):
    found = opened(**write_source(kind, small, tmp_path / "source"))
    assert [contents(split) for split in found] == [contents(split) for split in opened(small)]


def test_an_unlabelled_test_split_is_not_scored(small, tmp_path, messages):
    import datasets

    splits = as_dataset(small)
    test = splits["validation"].remove_columns("kind").add_column("kind", [-1] * 6).cast(splits["train"].features)
    datasets.DatasetDict(train=splits["train"], test=test, extra=splits["validation"]).save_to_disk(tmp_path / "s")
    assert [len(split) for split in opened(tmp_path / "s")] == [9, 3]
    assert "test has no labels" in messages()
    assert len(opened(tmp_path / "s", val_split="extra")[1]) == 6


@pytest.fixture
def mirror(tmp_path):
    """The address of a server on loopback for the files in `tmp_path`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}/"
    server.shutdown()
    server.server_close()


PIXELS = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8)
LABELS = [index % 10 for index in range(30)]


def write_mnist(folder):
    folder.mkdir(parents=True)
    for prefix in ("train", "t10k"):
        images = struct.pack(">4I", 2051, 30, 28, 28) + PIXELS[:, :28, :28, 0].tobytes()
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 2049, 30) + bytes(LABELS))
        )
    return [(file.name, hashlib.md5(file.read_bytes()).hexdigest()) for file in folder.iterdir()]


@pytest.mark.parametrize(("name", "kind"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_mnist_is_downloaded(tmp_path, monkeypatch, mirror, name, kind):
    monkeypatch.setattr(f"torchvision.datasets.{kind}.resources", write_mnist(tmp_path / "mirror"))
    monkeypatch.setattr(f"torchvision.datasets.{kind}.mirrors", [mirror + "mirror/"])
    train, _ = opened(f"torchvision:{name}", cache_dir=str(tmp_path))
    assert train.labels.tolist() == LABELS
    assert (train.read(3) == PIXELS[3, :28, :28, :1]).all()


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_is_downloaded(tmp_path, monkeypatch, mirror, name):
    import torchvision

    kind = getattr(torchvision.datasets, name.upper())
    (tmp_path / kind.base_folder).mkdir()

    def write(file, value):
        (tmp_path / kind.base_folder / file).write_bytes(content := pickle.dumps(value))
        return hashlib.md5(content).hexdigest()

    batch = {
        "data": PIXELS.transpose(0, 3, 1, 2).reshape(30, -1),
        "labels" if name == "cifar10" else "fine_labels": LABELS,
    }
    for files in ("train_list", "test_list"):
        monkeypatch.setattr(kind, files, [[files, write(files, batch)]])
    monkeypatch.setitem(kind.meta, "md5", write(kind.meta["filename"], {kind.meta["key"]: list("abcdefghij")}))
    archive = Path(shutil.make_archive(tmp_path / "mirror", "gztar", tmp_path, kind.base_folder))
    monkeypatch.setattr(kind, "url", mirror + archive.name)
    monkeypatch.setattr(kind, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
    train, _ = opened(f"torchvision:{name}", cache_dir=str(tmp_path / "cache"))
    assert (train.classes[train.labels[3]], train.read(3).tolist()) == ("d", PIXELS[3].tolist())


@pytest.mark.parametrize(
    ("kind", "cache"),
    [
        ("folders", "off"),
        ("folders", "jpeg"),
        ("table", "raw"),
        ("parquet", "off"),
        ("saved", "jpeg"),
        ("digits", "auto"),
    ],
)
def test_resume_is_exact_with_every_source_and_cache(quick, photos, tmp_path, kind, cache):
    data = (
        ["digits", "--max-samples", "100"] if kind == "digits" else [write_source(kind, photos, tmp_path / "s")["data"]]
    )
    flags = [*quick, "--data", *data, "--cache", cache, "--resume", "auto"]
    run(*flags, "--output", tmp_path / "a").ok()
    assert run(*flags, "--output", tmp_path / "b", "--workers", "1", prelude=signal_at(5)).code == 143
    run(*flags, "--output", tmp_path / "b", "--workers", "0", "--cache-dir", tmp_path / "rebuilt").ok()
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_the_fingerprint_survives_a_copy_and_not_an_edit(small, tmp_path):
    before = opened(small)[0].fingerprint
    shutil.copytree(small, tmp_path / "copy", copy_function=shutil.copy)
    assert opened(tmp_path / "copy")[0].fingerprint == before
    Image.new("RGB", (9, 9)).save(small / "train/red/2.png")
    assert opened(small)[0].fingerprint != before

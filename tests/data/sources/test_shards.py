"""WebDataset shards as a source, and `lockstep pack`."""

import gzip
import io
import json
import tarfile

import numpy as np
import pytest
import webdataset
from jobs import assert_same_run, run, signal_at
from patches import FLAGS
from PIL import Image
from shards import samples_of, write_shards
from timm.data import create_dataset

from lockstep.config.settings import SourceSettings
from lockstep.data.labels import CLASS_LABELS
from lockstep.data.numbers import NumberLabels
from lockstep.data.sources.opening import open_source
from lockstep.data.sources.shards import reading as shard_splits
from lockstep.data.tags import TagLabels
from lockstep.support.errors import RunError, UsageError


@pytest.fixture(scope="module")
def shards(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for split in ("train", "val"):
        write_shards(folder / f"photos-{split}-%03d.tar", samples_of(photos / split), count=30)
    return folder


def tar_of(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


def read(location, split="all", kind=(), **options):
    return open_source(str(location), SourceSettings(**options), *kind)[split]()


def pairs(samples):
    return [(samples.read(index), samples.classes[samples.labels[index]]) for index in range(len(samples))]


def test_each_way_to_name_them_gives_the_same_samples(shards, photos, tmp_path):
    expected = [(sample.get("jpg") or sample["png"], str(sample["cls"])) for sample in samples_of(photos / "val")]
    names = [f"photos-val-00{number}.tar" for number in range(4)]
    for name in names:
        (tmp_path / "val").mkdir(exist_ok=True)
        (tmp_path / "val" / name).symlink_to(shards / name)
    info = {"splits": {"validation": {"filenames": [f"val/{name}" for name in names]}}}
    (tmp_path / "_info.json").write_text(json.dumps(info))
    for location, split in {
        shards / "photos-val-{000..003}.tar": "all",
        shards / "*-val-*.tar": "all",
        f"file://{shards}/photos-{{train,val}}-*.tar": "val",
        shards: "val",
        tmp_path / "val": "all",
        tmp_path: "validation",
        tmp_path / "_info.json": "validation",
    }.items():
        assert pairs(read(location, split)) == expected, location
    assert pairs(read(shards / names[0])) == expected[:30]


def test_long_and_dotted_names_pair_up_in_any_order(tmp_path):
    long = "deep/" * 30 + "n" * 150
    members = {"a.v2.cls": b"2", f"{long}.JPG": b"L", "a.v1.jpg": b"A", "b.input.png": b"B", "._b.jpg": b"junk"}
    members |= {"a.v2.jpg": b"C", "b.cls": b"3\r\n", f"{long}.cls": b"\xef\xbb\xbf0", "a.v1.cls": b"1", "b.npy": b""}
    assert pairs(read(tar_of(tmp_path / "x.tar", members))) == [(b"L", "0"), (b"A", "1"), (b"B", "3"), (b"C", "2")]


def test_no_sample_is_hidden_by_its_name_and_no_label_by_another(tmp_path):
    members = {"__Xy.jpg": b"A", "__Xy.cls": b"1", "__Xy.teacher.cls": b"7", "b.jpg": b"B", "b.output.cls": b"0"}
    assert pairs(read(tar_of(tmp_path / "x.tar", members | {"README.txt": b""}))) == [(b"A", "1"), (b"B", "0")]
    two = tar_of(tmp_path / "y.tar", {"a.jpg": b"A", "a.fine.cls": b"5", "a.coarse.cls": b"1"})
    with pytest.raises(UsageError, match=r"fine\.cls, coarse\.cls.*--label-column"):
        read(two)
    assert pairs(read(two, label_column="fine.cls")) == [(b"A", "5")]


def test_labels_come_from_text_or_a_key_for_every_task(tmp_path):
    rows = [
        {"label": "cat", "tags": ["x", "y"], "meta": {"age": 1.5}},
        {"label": "dog", "tags": [], "meta": {"age": 4}},
    ]
    members = {f"{number}.jpg": b"I" for number in range(2)}
    keyed = tar_of(tmp_path / "j.tar", members | {f"{n}.json": json.dumps(row).encode() for n, row in enumerate(rows)})
    assert read(keyed).classes == ["cat", "dog"]
    assert read(keyed, kind=[TagLabels()], label_column="tags").labels.tolist() == [[1, 1], [0, 0]]
    assert read(keyed, kind=[NumberLabels()], label_column="meta.age").labels.tolist() == [[1.5], [4]]
    assert read(keyed, group_column="meta.age").groups.spellings == ["1.5", "4"]
    texts = tar_of(tmp_path / "t.tar", members | {"0.txt": b"x y\n", "1.txt": b"y"})
    assert read(texts, kind=[TagLabels()]).labels.tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"b.cls": b"1"}, "sample b in .*x.tar has b.cls, and no image"),
        ({"b.jpg": b"B"}, "x.tar/b.jpg has no label"),
        ({"a.png": b"B"}, "several images.*--image-column"),
        ({"a.json": b"{"}, "json of a in .*x.tar is not valid"),
    ],
)
def test_a_faulty_sample_is_named(members, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        read(tar_of(tmp_path / "x.tar", {"a.jpg": b"A", "a.cls": b"0"} | members))


def test_a_cut_compressed_or_missing_shard_is_named(shards, tmp_path):
    whole = (shards / "photos-val-000.tar").read_bytes()
    with tarfile.open(shards / "photos-val-000.tar") as tar:
        between_samples = tar.getmembers()[20].offset
    for length in (0, between_samples, between_samples + 100, between_samples + 2000):
        (tmp_path / "x.tar").write_bytes(whole[:length])
        with pytest.raises(UsageError, match=r"x\.tar is truncated"):
            read(tmp_path / "*.tar")
    for name in ("x.tar", "y.tar.gz"):
        (tmp_path / name).write_bytes(gzip.compress(whole))
        with pytest.raises(UsageError, match=f"{name} is a compressed shard.*gunzip"):
            read(tmp_path / name)
    with pytest.raises(UsageError, match=r"val-004\.tar does not exist"):
        read(shards / "photos-val-{000..004}.tar")


def test_a_shard_is_indexed_once_and_a_changed_one_is_never_a_skipped_sample(tmp_path, monkeypatch):
    scanned = []
    scan = shard_splits.scan
    monkeypatch.setattr(shard_splits, "scan", lambda *given: scanned.append(given) or scan(*given))
    path = tar_of(tmp_path / "x.tar", {"a.jpg": b"A", "a.cls": b"0"})
    before, _ = read(path), read(path)
    assert len(scanned) == 1
    tar_of(path, {"a.jpg": b"B", "a.cls": b"1"})
    assert pairs(read(path)) == [(b"B", "1")]
    with pytest.raises(RunError, match="has changed"):
        before.read(0)


def test_a_tar_of_class_folders_is_still_unpacked_even_with_notes(photos, tmp_path):
    image = (photos / "val/blue/0.jpg").read_bytes()
    members = {"cat/1.jpg": image, "cat/1.json": b"{}", "dog/2.jpg": image, "dog/2.txt": b"note", "x.cls": b""}
    assert read(tar_of(tmp_path / "x.tar", members)).classes == ["cat", "dog"]


def test_shards_score_as_their_folders_do_and_show_the_same_overlap(shards, photos, trained, tmp_path):
    def scores(data, split):
        run("evaluate", "--checkpoint", trained, "--data", data, "--split", split, "--json", tmp_path / "j").ok()
        found = json.loads((tmp_path / "j").read_text())
        return {name: found.get(name) for name in ("top1", "loss", "samples", "skipped", "train_overlap")}

    assert scores(shards, "val") == scores(photos, "val")
    assert scores(shards, "train")["train_overlap"] == 100
    run("predict", "--checkpoint", trained, shards / "photos-val-*.tar", "--output", tmp_path / "p.csv").ok()
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 102
    run("check", "--data", shards).ok()


@pytest.mark.parametrize("processes", [1, 2])
def test_a_kill_and_resume_is_bit_identical(shards, quick, tmp_path, processes):
    flags = [*quick, "--data", shards, "--cache", "off", "--checkpoint-steps", "1", "--resume", "auto", "--output"]
    run(*flags, tmp_path / "whole", processes=processes).ok()
    assert run(*flags, tmp_path / "parts", processes=processes, prelude=signal_at(6, "SIGKILL")).code
    assert "Resuming" in run(*flags, tmp_path / "parts", processes=processes).ok().out
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_packed_shards_are_shuffled_and_read_by_webdataset_timm_and_lockstep(photos, tmp_path):
    run("pack", "--data", photos, "--output", tmp_path / "s", "--shard-mb", "0.3").ok()
    files = sorted(map(str, tmp_path.glob("s/train-*.tar")))
    theirs = [
        (sample.get("jpg") or sample["png"], int(sample["cls"]))
        for sample in webdataset.WebDataset(files, shardshuffle=False)
    ]
    expected = [(sample.get("jpg") or sample["png"], sample["cls"]) for sample in samples_of(photos / "train")]
    assert len(files) > 2 and sorted(theirs) == sorted(expected) and len({label for _, label in theirs[:10]}) > 1
    assert sum(1 for _ in create_dataset("wds/", str(tmp_path / "s"), split="val")) == 101
    assert sorted(pairs(read(tmp_path / "s/train-*.tar"))) == sorted(pairs(read(photos, "train")))
    run("pack", "--data", photos, "--output", tmp_path / "s").refused("not an empty folder")

    run("pack", "--data", photos / "val", "--output", tmp_path / "small", "--short-side", "32").ok()
    assert {min(Image.open(io.BytesIO(image)).size) for image, _ in pairs(read(tmp_path / "small", "train"))} == {32}


@pytest.mark.parametrize(
    ("task", "kind"), [("classification", CLASS_LABELS), ("multilabel", TagLabels()), ("regression", NumberLabels())]
)
def test_every_kind_of_label_survives_packing_and_trains_with_the_same_flags(task, kind, patches, on_patches, tmp_path):
    def by_image(samples):
        return sorted((samples.read(index), samples.labels[index].tolist()) for index in range(len(samples)))

    flags = [*FLAGS[task], "--group-column", "patient"]
    run("pack", "--data", patches / "train.csv", *flags, "--output", tmp_path / "s").ok()
    column = ",".join(FLAGS[task][FLAGS[task].index("--label-column") + 1 :])
    original = read(patches / "train.csv", kind=[kind], label_column=column, split_column="none")
    packed = read(tmp_path / "s", "train", kind=[kind], label_column=column)
    assert packed.classes == original.classes and by_image(packed) == by_image(original)
    assert np.ptp(packed.labels)
    run(*on_patches(task), *flags, "--data", tmp_path / "s", "--output", tmp_path / "run").ok()

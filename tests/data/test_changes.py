"""Images that are replaced by others of the same size and modification time."""

import io
import os
import shutil
import tarfile
import unicodedata

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from jobs import run
from PIL import Image

from lockstep.config.settings import SourceSettings
from lockstep.data import identity
from lockstep.data.image_cache import training_cache
from lockstep.data.sources.opening import open_source
from lockstep.storage.staging import stage_locally

MOMENT = (1_000_000_000, 1_000_000_000)
NAMES = ("cat/0.bmp", "cat/1.bmp", "dog/0.bmp", "dog/1.bmp")


def bitmap(level):
    buffer = io.BytesIO()
    Image.new("RGB", (32, 32), (level,) * 3).save(buffer, "BMP")
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    os.utime(path, MOMENT)


def write_folder(folder, levels, names=NAMES):
    for name, level in zip(names, levels, strict=True):
        put(folder / name, bitmap(level))
    return folder


def write_parquet(path, images):
    table = pa.table({"image": images, "label": [name[:3] for name in NAMES]})
    pyarrow.parquet.write_table(table, path, compression="none", write_statistics=False)
    os.utime(path, MOMENT)
    return path


def opened(location, **options):
    (load,) = open_source(str(location), SourceSettings(**options)).values()
    return load()


def cached_levels(location, **options):
    samples = opened(location, **options)
    cache = training_cache(samples, "raw", short_side=32, cache_dir=None)
    return [int(cache.read(index)[0, 0, 0]) for index in range(len(samples))]


def as_folder(home, levels):
    return write_folder(home / "data", levels)


def as_links(home, levels):
    write_folder(home / "pool", levels)
    for name in NAMES:
        (home / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "data" / name).unlink(missing_ok=True)
        (home / "data" / name).symlink_to(home / "pool" / name)
    return home / "data"


def as_list_in_another_spelling(home, levels):
    names = [f"é{index}.bmp" for index in range(4)]
    write_folder(home, levels, [unicodedata.normalize("NFD", name) for name in names])
    put(home / "list.txt", "".join(f"{name} {index // 2}\n" for index, name in enumerate(names)).encode())
    return home / "list.txt"


def as_parquet(home, levels):
    return write_parquet(home / "data.parquet", [bitmap(level) for level in levels])


def as_parquet_of_paths(home, levels):
    write_folder(home, levels)
    return home / "data.parquet" if (home / "data.parquet").exists() else write_parquet(home / "data.parquet", NAMES)


def as_parquet_of_both(home, levels):
    write_folder(home, levels)
    cells = [{"bytes": bitmap(10), "path": None}, *({"bytes": None, "path": name} for name in NAMES[1:])]
    return home / "data.parquet" if (home / "data.parquet").exists() else write_parquet(home / "data.parquet", cells)


def as_archive(home, levels):
    with tarfile.open(home / "data.tar", "w") as archive:
        archive.add(write_folder(home / "data", levels), "data")
    os.utime(home / "data.tar", MOMENT)
    return home / "data.tar"


def as_url(home, levels):
    return f"file://{as_folder(home, levels)}"


def as_url_of_archive(home, levels):
    return f"file://{as_archive(home, levels)}"


@pytest.mark.parametrize(
    "write",
    [
        as_folder,
        as_links,
        as_list_in_another_spelling,
        as_parquet,
        as_parquet_of_paths,
        as_parquet_of_both,
        as_archive,
        as_url,
        as_url_of_archive,
    ],
)
def test_replaced_images_are_never_served_stale(tmp_path, messages, write):
    for levels in ([10, 20, 30, 40], [10, 50, 60, 70]):
        location = write(tmp_path, levels)
        assert cached_levels(location) == levels
    messages()
    assert cached_levels(location) == levels
    said = messages()
    assert "rebuilt" not in said and "Copying" not in said


def test_folders_that_swap_names(tmp_path):
    assert cached_levels(write_folder(tmp_path, [10, 20, 30, 40])) == [10, 20, 30, 40]
    for old, new in (("cat", "spare"), ("dog", "cat"), ("spare", "dog")):
        (tmp_path / old).rename(tmp_path / new)
    assert cached_levels(tmp_path) == [30, 40, 10, 20]


@pytest.mark.parametrize("name", ["list.txt", "list.parquet"])
def test_one_list_under_two_roots(tmp_path, name):
    put(tmp_path / "list.txt", "".join(f"{path} {path[:3]}\n" for path in NAMES).encode())
    write_parquet(tmp_path / "list.parquet", NAMES)
    for root, levels in (("first", [10, 20, 30, 40]), ("second", [50, 60, 70, 80])):
        assert cached_levels(tmp_path / name, image_root=str(write_folder(tmp_path / root, levels))) == levels


@pytest.mark.parametrize("mark", ["ETag", "etag", "blob_id", None])
def test_a_remote_file_is_known_by_the_mark_that_its_store_gives(tmp_path, messages, mark):
    class Store(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("marked://"))

        def info(self, path, **options):
            found = super().info(path, **options)
            details = {key: found[key] for key in ("name", "size", "type")}
            return details | {mark: self.cat_file(path).hex()} if mark else details

    fsspec.register_implementation("marked", Store, clobber=True)
    options = SourceSettings(cache_dir=str(tmp_path))
    for content in (b"old", b"new"):
        Store().pipe_file("/list.txt", content)
        with open(stage_locally("marked://list.txt", options), "rb") as file:
            copied = file.read()
    assert copied == b"new"


def test_a_review_tells_an_edit_from_a_copy(tmp_path, messages):
    before = identity.review_contents([opened(write_folder(tmp_path / "data", [10, 20, 30, 40]))], {})
    moved = identity.review_contents([opened(shutil.copytree(tmp_path / "data", tmp_path / "copy"))], before)
    assert messages() == ""
    edited = identity.review_contents([opened(write_folder(tmp_path / "copy", [10, 20, 30, 41]))], moved)
    assert "data has changed" in messages()
    identity.review_contents([opened(tmp_path / "copy")], edited)
    assert messages() == ""


def test_a_set_too_large_to_compare_warns_of_any_touch(tmp_path, messages, monkeypatch):
    monkeypatch.setattr(identity, "MOST_IMAGES", 3)
    before = identity.review_contents([opened(write_folder(tmp_path, [10, 20, 30, 40]))], {})
    identity.review_contents([opened(tmp_path)], before)
    assert messages() == ""
    identity.review_contents([opened(write_folder(tmp_path, [10, 20, 30, 41]))], before)
    assert "copied, moved or changed" in messages()


def test_a_resume_says_that_an_image_outside_the_fingerprint_has_changed(tmp_path):
    names = [f"{'cat' if index < 50 else 'dog'}/{index:03}.bmp" for index in range(100)]
    train = write_folder(tmp_path / "data/train", range(100), names)
    write_folder(tmp_path / "data/val", [10, 20, 70, 80])
    flags = ["train.py", "--model", "test_resnet", "--data", tmp_path / "data", "--workers", "0", "--no-report"]
    flags += ["--cache", "off", "--resume", "auto", "--output", tmp_path / "run"]
    run(*flags, "--epochs", "1").ok()
    unsampled = np.setdiff1d(np.arange(100), opened(train).spread(64))[0]
    put(train / names[unsampled], bitmap(255))
    run(*flags, "--epochs", "2").ok()
    assert "The run's data has changed" in (tmp_path / "run/log.txt").read_text()

"""`hf:` data sets, from a stand-in Hub on loopback."""

import multiprocessing
import shutil
import uuid
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pyarrow.parquet
import pytest
from hub import become_client, read_splits, read_whole, serve

from lockstep.support.errors import UsageError

SPLITS = ["train", "validation", "test"]
CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: data/train-*}
  - {split: validation, path: data/validation-*}
  - {split: test, path: data/test-*}
dataset_info:
  config_name: small
  features:
  - {name: image, dtype: image}
  - {name: label, dtype: {class_label: {names: [blue, green, red]}}}
  splits:
  - {name: train, num_bytes: 1, num_examples: 6}
  - {name: validation, num_bytes: 1, num_examples: 6}
  - {name: test, num_bytes: 1, num_examples: 6}
  download_size: 3
  dataset_size: 3
---
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    server = serve(tmp_path_factory.mktemp("hub"))
    home = tmp_path_factory.mktemp("home")
    arguments = (f"http://127.0.0.1:{server.server_port}", home)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=become_client, initargs=arguments) as client:

        def ask(function, *arguments, **options):
            server.downloads.clear()
            return client.submit(function, *arguments, **options).result()

        yield SimpleNamespace(root=server.root, home=home, downloads=server.downloads, ask=ask)
    server.shutdown()
    server.server_close()


@pytest.fixture
def publish(hub, make_images, tmp_path):
    def write(kind):
        name = f"owner/set{uuid.uuid4().hex[:8]}"
        folder = hub.root / name
        for seed, split in enumerate(SPLITS):
            make_images((folder if kind == "image folder" else tmp_path) / split, 6, seed, sides=(8, 12))
        if kind == "image folder":
            shutil.rmtree(folder / "validation/blue")  # alone, this split would number its classes otherwise
            return name
        (folder / "data").mkdir(parents=True)
        for split in SPLITS:
            files = sorted((tmp_path / split).glob("*/*"))
            images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
            labels = [0, 0, 1, 1, 2, 2]
            if kind == "parquet" and split == "validation":
                labels = [bool(label) for label in labels]  # the first split's type makes these numbers
            table = pyarrow.table({"image": images, "label": labels})
            pyarrow.parquet.write_table(table, folder / f"data/{split}-00000-of-00001.parquet")
        if kind == "parquet with a card":
            (folder / "README.md").write_text(CARD)
            return f"{name}:small"
        return name

    return write


@pytest.mark.parametrize("kind", ["parquet with a card", "parquet", "image folder"])
def test_a_split_is_fetched_alone_and_reads_as_in_the_whole_set(hub, publish, tmp_path, kind):
    name = publish(kind)
    assert hub.ask(read_splits, name, [], tmp_path / "cache") == (SPLITS, [])
    assert hub.downloads == []
    found = hub.ask(read_splits, name, ["validation"], tmp_path / "cache")
    assert hub.downloads and all("validation" in file for file in hub.downloads)
    assert found == hub.ask(read_whole, name, ["validation"])


def test_downloads_and_arrow_files_go_to_the_cache_dir(hub, publish, tmp_path):
    name = publish("parquet")
    before = set(hub.home.rglob("*"))
    hub.ask(read_splits, name, ["train"], tmp_path / "cache")
    assert set(hub.home.rglob("*")) == before
    assert [len(list(tmp_path.glob(f"cache/**/*.{suffix}"))) for suffix in ("parquet", "arrow")] == [1, 1]


def test_with_no_cache_dir_a_set_in_hugging_faces_cache_is_used(hub, publish):
    name = publish("parquet")
    expected = hub.ask(read_whole, name, SPLITS)
    before = set(hub.home.rglob("*.arrow"))
    for offline in (False, True):
        assert hub.ask(read_splits, name, SPLITS, offline=offline) == expected
        assert hub.downloads == [] and set(hub.home.rglob("*.arrow")) == before


@pytest.mark.parametrize("kind", ["parquet with a card", "parquet"])
def test_offline_the_fetched_splits_load_and_no_other_is_passed_over(hub, publish, kind):
    name = publish(kind)
    expected = hub.ask(read_splits, name, ["train"])
    assert hub.ask(read_splits, name, ["train"], offline=True) == expected
    with pytest.raises(UsageError, match=rf"Cannot load hf:{name}/validation.*network"):
        hub.ask(read_splits, name, ["validation"], offline=True)


def test_a_csv_split_takes_its_types_from_the_first(hub, photos):
    (hub.root / "owner/table").mkdir(parents=True)
    photo = next(photos.glob("val/*/*"))
    for split, labels in {"train": [0, 1], "validation": [True, False], "test": [0]}.items():
        rows = "".join(f"{photo},{label}\n" for label in labels)
        (hub.root / f"owner/table/{split}.csv").write_text(f"path,label\n{rows}")
    found = hub.ask(read_splits, "owner/table", ["validation"])
    assert "test.csv" not in hub.downloads
    assert found == hub.ask(read_whole, "owner/table", ["validation"])


def test_zip_files_are_fetched_for_every_split(hub, photos, tmp_path):
    for split, colour in {"train": "red", "validation": "blue"}.items():
        shutil.copytree(photos / "val" / colour, tmp_path / split)
        rows = "".join(f"{file.name},{colour}\n" for file in sorted((tmp_path / split).iterdir()))
        (tmp_path / split / "metadata.csv").write_text(f"file_name,label\n{rows}")
        shutil.make_archive(hub.root / "owner/zipped" / split, "zip", tmp_path / split)
    found = hub.ask(read_splits, "owner/zipped", ["validation"], tmp_path / "cache")
    assert sorted(hub.downloads) == ["train.zip", "validation.zip"]
    assert found == hub.ask(read_whole, "owner/zipped", ["validation"])

"""`embed` and `check --labels`."""

import json
import tracemalloc

import numpy as np
import timm.data
import torch
from jobs import run
from PIL import Image
from pyarrow import parquet
from sklearn.neighbors import NearestNeighbors

import lockstep
from lockstep.data.near_duplicates import directions, near_duplicates, nearest, sketch

COLOURS = {"<b>cat": (170, 60, 60), "dog": (60, 170, 60), "fox": (60, 60, 170)}


def textured(colour, generator):
    blotches = Image.fromarray((colour + generator.integers(-60, 60, (20, 20, 1))).astype(np.uint8))
    return blotches.resize((96, 96), Image.Resampling.BICUBIC)


def copy_of(photo, file):
    photo.crop((2, 3, 93, 94)).resize((70, 70)).save(file, quality=75)


def test_embed_writes_timms_features_in_both_forms_and_in_python(trained, photos, tmp_path):
    for name, processes in (("f.npy", 1), ("f.parquet", 2)):
        run("embed", "--checkpoint", trained, photos / "val", "--output", tmp_path / name, processes=processes).ok()
    paths = (tmp_path / "f.paths.txt").read_text().splitlines()
    assert sorted(paths) == sorted(map(str, photos.glob("val/*/*")))
    network = timm.create_model(f"local-dir:{trained}/best", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack([transform(Image.open(path)) for path in paths])).detach().numpy()
    table = parquet.read_table(tmp_path / "f.parquet").to_pydict()
    assert table["path"] == paths
    for found in (np.load(tmp_path / "f.npy"), table["features"], lockstep.load(trained).embed(paths)):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_embed_names_what_it_lacks(trained, photos, tmp_path):
    run("embed", "--checkpoint", trained, photos, "--output", tmp_path / "f.csv").refused(".npy or .parquet")
    run("embed", "--checkpoint", trained, "--output", tmp_path / "f.npy").refused("nothing to embed")


def test_neighbours_are_scikit_learns_in_linear_memory():
    features = np.random.default_rng(0).normal(size=(12_000, 8))
    tracemalloc.start()
    rows, distances = nearest(directions(features, np.zeros(8, np.float32)), count=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12_000**2 * 4 / 2
    expected, expected_rows = NearestNeighbors(n_neighbors=4, metric="cosine").fit(features).kneighbors(features[-200:])
    assert rows[-200:].tolist() == expected_rows[:, 1:].tolist()
    np.testing.assert_allclose(distances[-200:], expected[:, 1:], atol=1e-5)


def test_copies_of_real_photos_are_found_and_other_photos_are_not(imagenet, tmp_path):
    photos = [Image.open(file).convert("RGB") for file in sorted(imagenet.rglob("*.[jJ][pP]*"))[:20]]
    for number, photo in enumerate(photos[:10]):
        width, height = photo.size
        cropped = photo.crop((width // 30, height // 50, width - width // 50, height - height // 30))
        cropped.resize((width // 2, height // 2)).save(tmp_path / f"{number}.jpg", quality=60)
        photos.append(Image.open(tmp_path / f"{number}.jpg"))
    sketches = np.stack([sketch(np.asarray(photo)) for photo in photos])
    proposed = (np.arange(30)[:, None] + [1, 10]) % 30
    assert [rows.tolist() for rows in near_duplicates(sketches, proposed)] == [[row, row + 20] for row in range(10)]


def test_check_finds_flipped_labels_a_leak_and_a_stray_and_changes_no_file(body, tmp_path):
    generator = np.random.default_rng(0)
    root = tmp_path / "set"
    for split, count in (("train", 20), ("val", 5)):
        for label, colour in COLOURS.items():
            (root / split / label).mkdir(parents=True)
            for number in range(count):
                textured(colour, generator).save(root / split / label / f"{label[-3:]}{number}.png")
    flipped = {root / "train/dog/fox1.png": "fox", root / "train/fox/cat2.png": "<b>cat"}
    for file, label in flipped.items():
        (root / "train" / label / file.name).rename(file)
    copy_of(Image.open(root / "train/dog/dog3.png"), root / "val/dog/copy.jpg")
    Image.new("RGB", (96, 96), (250, 250, 0)).save(root / "val/dog/stray.png")
    before = {file: file.read_bytes() for file in root.rglob("*.*")}

    flags = ["--labels", "--model", body, "--json", tmp_path / "j.json", "--html", tmp_path / "page.html"]
    result = run("check", "--data", root, *flags)
    assert result.code == 1 and "Found 1 fault" in result.out and "model-labelled" in result.out, result.text
    found = json.loads((tmp_path / "j.json").read_text())
    top = {row["path"]: (row["given"], row["suggested"]) for row in found["suspect_labels"][:2]}
    assert top == {str(file): (file.parent.name, label) for file, label in flipped.items()}
    assert found["near_duplicates"] == [[str(root / "train/dog/dog3.png"), str(root / "val/dog/copy.jpg")]]
    assert found["outliers"][0]["path"] == str(root / "val/dog/stray.png")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;cat" in page and "<b>cat" not in page and page.count("<figure") >= 5
    assert before == {file: file.read_bytes() for file in root.rglob("*.*")}


def test_the_flags_of_labels_are_refused_without_it(photos, tmp_path):
    run("check", "--data", photos, "--html", tmp_path / "page.html").refused("--html", "--labels")

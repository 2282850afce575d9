"""Images of any number of bands, from the file to the exported model."""

import io
import json
import sys
import zipfile

import numpy as np
import pytest
import tifffile
import timm
import torch
import transformers
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import ROOT, assert_same_run, records, run, shell, signal_at, weights
from PIL import Image
from remedies import counts, read, refusal, remedy, whole

import lockstep
from lockstep.config.settings import MOST_BANDS
from lockstep.data.bands import encode_array, encode_tiff
from lockstep.data.decode import Unreadable, open_picture
from lockstep.data.intensity import ANY_FILE, Remark
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.range_finding import find_bands
from lockstep.data.sources.folders import open_unlabelled_folder
from lockstep.nets.hf import TransformersNet
from lockstep.support.errors import UsageError
from lockstep.support.sizes import Size

SMALL = [
    "train.py",
    "--model",
    "test_resnet",
    "--img-size",
    "32",
    "--batch-size",
    "16",
    "--threads",
    "1",
    "--hflip",
    "0.5",
    "--crop-mode",
    "center",
]


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def pages(values, **options):
    def write(file):
        with tifffile.TiffWriter(file) as writer:
            for band in np.moveaxis(values, 2, 0):
                writer.write(band, metadata=None, **options)
            writer.write(values[::2, ::2, 0], subfiletype=1, metadata=None)  # a preview

    return written(write)


GREY = {"photometric": "minisblack"}
WRITERS = {
    "interleaved": lambda values: written(lambda f: tifffile.imwrite(f, values, planarconfig="contig", **GREY)),
    "planes": lambda values: written(
        lambda f: tifffile.imwrite(f, values.transpose(2, 0, 1), planarconfig="separate", byteorder=">", **GREY)
    ),
    "tiles": lambda values: written(
        lambda f: tifffile.imwrite(
            f, values, planarconfig="contig", tile=(16, 16), compression="lzw", bigtiff=True, **GREY
        )
    ),
    "as it comes": lambda values: written(lambda f: tifffile.imwrite(f, values, **GREY)),
    "pages": lambda values: pages(values, compression="zlib"),
    "npy": encode_array,
    "npy, bands first": lambda values: encode_array(values.transpose(2, 0, 1)),
    "npz": lambda values: written(lambda f: np.savez_compressed(f, tile=values)),
}


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(list(WRITERS)),
    st.tuples(st.integers(15, 22), st.integers(15, 22), st.sampled_from([2, 4, 5, 13])),
    st.sampled_from(["u1", "u2", "i2", "f4", "f8"]),
)
def test_every_form_gives_every_band(form, shape, dtype):
    values = np.random.default_rng(0).integers(1, 120, shape).astype(dtype)
    found = open_picture(WRITERS[form](values), intensity=ANY_FILE)
    assert found.remarks & Remark.BANDS and np.array_equal(found.values, values)


def test_a_fourth_band_is_transparency_only_if_it_is_marked_so_and_looks_so():
    values = np.random.default_rng(0).integers(40, 120, (16, 16, 4), np.uint8)
    infrared = written(lambda file: Image.fromarray(values).save(file, "TIFF"))
    assert np.array_equal(open_picture(infrared, intensity=ANY_FILE).values, values)
    values[..., 3] = 255 * (np.arange(16) > 3)
    cutout = open_picture(written(lambda file: Image.fromarray(values).save(file, "TIFF")), intensity=ANY_FILE)
    assert (cutout.pixels()[:, :4] == 255).all() and np.array_equal(cutout.pixels()[:, 4:], values[:, 4:, :3])


def header_of(shape, dtype="<f4"):
    return written(
        lambda f: np.lib.format.write_array_header_1_0(f, {"descr": dtype, "fortran_order": False, "shape": shape})
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (header_of((40_000, 40_000, 9)), "outside the limit"),
        (header_of((2000, 2000, MOST_BANDS + 1)), "bands are over the limit"),
        (header_of((8, 8, 4), "|O"), "could run code"),
        (header_of((8, 8, 4)), "EOF"),
        (header_of((5,)), "two or three sides"),
        (encode_array(np.zeros((8, 8, 4), complex)), "real numbers"),
        (encode_tiff(np.zeros((8, 8, 13), np.uint16))[:200], "."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_it_is_read(data, cause):
    with pytest.raises(Unreadable, match=cause):
        open_picture(data, intensity=ANY_FILE)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_each_band_is_cropped_as_it_would_be_alone(mode):
    values = np.random.default_rng(0).integers(256, size=(30, 50, 7), dtype=np.uint8)
    mean = tuple(np.linspace(0.1, 0.9, 7))
    found = Preprocessing(Size(16, 16), mean, (1,) * 7, crop_mode=mode).crop(open_picture(values))
    for band in range(7):
        alone = Preprocessing(Size(16, 16), (mean[band],) * 3, (1,) * 3, crop_mode=mode)
        assert np.array_equal(found[..., band], alone.crop(open_picture(values[..., [band] * 3]))[..., 0])


def tile(generator, is_crop, side=32):
    """Band 4 alone tells the class, and band 6 has a hundred times the values."""
    values = generator.integers(300, 1500, (side, side, 6))
    values[..., 3] = 200 + 300 * is_crop + generator.integers(0, 100, (side, side))
    values[..., 5] *= 40
    return values.astype(np.uint16)


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    generator = np.random.default_rng(0)
    for split, count in (("train", 64), ("val", 40)):
        for number in range(count):
            (place := folder / split / ("bare", "crop")[number % 2]).mkdir(parents=True, exist_ok=True)
            (place / f"{number}.tif").write_bytes(encode_tiff(tile(generator, number % 2, 32 + 8 * (number % 3))))
    return folder


@pytest.fixture(scope="module")
def on_tiles(tiles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("on_tiles") / "run"
    assert "6 of 6 bands" in run(*SMALL, "--data", tiles, "--epochs", "10", "--output", folder).ok().out
    return folder


def test_each_band_has_its_own_range(tiles):
    bands = find_bands(whole("--data", tiles))
    assert [own.bounds for own in bands.ranges[3::2]] == [(200, 599), (12_000, 59_960)]
    assert find_bands(whole("--data", tiles), [6, 4]).ranges == bands.ranges[:2:-2]
    with pytest.raises(UsageError, match=r"band 7.*have 6"):
        find_bands(whole("--data", tiles), [7])


def test_tiles_that_differ_in_one_band_are_learned_and_every_command_agrees(on_tiles, tiles, tmp_path):
    assert records(on_tiles, "val")[-1]["top1"] >= 95 and (on_tiles / "report.html").is_file()
    assert json.loads((on_tiles / "best/config.json").read_text())["format_version"] == 3
    run("evaluate", "--checkpoint", on_tiles / "last", "--data", tiles, "--json", tmp_path / "s.json").ok()
    assert json.loads((tmp_path / "s.json").read_text())["loss"] == pytest.approx(
        records(on_tiles, "val")[-1]["loss"], 1e-4
    )
    files = sorted(tiles.glob("val/*/?.tif"))
    flags = ["--explain", tmp_path / "heat", "--unknown", "--output", tmp_path / "p.jsonl"]
    run("predict", "--checkpoint", on_tiles, *files, *flags).ok()
    assert len(list((tmp_path / "heat").iterdir())) == len(files)
    model = lockstep.load(on_tiles)
    said = model.predict(files)
    arrays = list(map(tifffile.imread, files))
    assert (
        said
        == model.predict(arrays)
        == model.predict([torch.tensor(own.astype(np.int32)).permute(2, 0, 1) for own in arrays])
    )

    run("export", "--checkpoint", on_tiles, "--end-to-end", "--output", tmp_path / "m.onnx").ok()
    served = shell(sys.executable, ROOT / "examples/serve_onnx.py", tmp_path / "m.onnx", *files).ok().out.splitlines()
    assert [json.loads(line)["answer"] for line in served] == [
        {own.label: pytest.approx(own.probability, abs=0.02)} for own in said
    ]
    with pytest.raises(UsageError, match="it has 3 bands, and the model takes images of 6"):
        model.predict(np.zeros((32, 32, 3), np.uint8))


def test_other_units_stop_and_the_remedy_gives_the_same_answers(on_tiles, tiles, tmp_path):
    files = sorted(tiles.glob("val/*/?.tif"))
    for file in files:
        np.save(tmp_path / f"{file.stem}.npy", tifffile.imread(file) / 1e4)
    result = run("predict", "--checkpoint", on_tiles, tmp_path)
    assert result.code == 2 and "other units" in result.err
    bounds = np.array(remedy(result.err.strip(), "--intensity-range")[-2:], float) / 1e4
    run(
        "predict", "--checkpoint", on_tiles, tmp_path, "--intensity-range", *bounds, "--output", tmp_path / "p.jsonl"
    ).ok()
    rows = [json.loads(line) for line in (tmp_path / "p.jsonl").read_text().splitlines()]
    assert [row["label"] for row in rows] == ["bare", "crop"] * 5


@pytest.mark.parametrize(
    "flags", ["--workers 1 --cache off --mixup 0.2 --reprob 0.5 --crop resized", "--bands 4", "--bands 4 3 2"]
)
def test_a_kill_changes_no_bit(tiles, tmp_path, flags):
    flags = [*SMALL, "--data", tiles, "--epochs", "2", "--no-report", "--resume", "auto", *flags.split(), "--output"]
    run(*flags, tmp_path / "whole").ok()
    assert run(*flags, tmp_path / "parts", prelude=signal_at(5)).code
    run(*flags, tmp_path / "parts").ok()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    stored = yaml.safe_load((tmp_path / "whole/config.yaml").read_text())
    assert (
        weights(tmp_path / "whole")["conv1.0.weight"].shape[1]
        == len(stored["bands"])
        == len(stored["intensity_range"]) / 2
    )


def test_a_stem_starts_from_its_rgb_weights_or_keeps_those_of_its_bands(tiles, body, on_tiles, tmp_path):
    flags = [*SMALL, "--data", tiles, "--config", "probe", "--no-report", "--model"]
    run(*flags, body, "--output", tmp_path / "rgb").ok()
    rgb = timm.create_model(f"local-dir:{body}", pretrained=True).conv1[0].weight
    assert torch.allclose(weights(tmp_path / "rgb")["body.conv1.0.weight"], rgb.repeat(1, 2, 1, 1) / 2)
    run(*flags, on_tiles, "--output", tmp_path / "again").ok()
    assert torch.equal(weights(tmp_path / "again")["body.conv1.0.weight"], weights(on_tiles, "best")["conv1.0.weight"])


def test_a_transformers_stem_gives_for_repeated_colours_what_it_gave():
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28
    ).to_dict()
    networks = []
    for channels in (3, 6):
        torch.manual_seed(0)
        networks.append(TransformersNet(config, 2, in_chans=channels).eval())
    x = torch.randn(2, 3, 28, 28)
    assert torch.allclose(networks[0](x), networks[1](x.repeat(1, 2, 1, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--hue 0.1", "--hue needs RGB"), ("--cache jpeg", "--cache raw"), ("--in-chans 1", "Choose them with --bands")],
)
def test_what_needs_rgb_is_refused_by_name(tiles, tmp_path, flags, cause):
    result = run(*SMALL, "--data", tiles, *flags.split(), "--output", tmp_path)
    assert result.code == 2 and cause in result.err


def test_an_rgb_model_names_the_bands_that_it_cannot_read_and_takes_three(trained, tiles):
    file = tiles / "val/bare/0.tif"
    assert "it has 6 bands" in run("predict", "--checkpoint", trained, file).text
    run("predict", "--checkpoint", trained, file, "--intensity-range", 0, 1500, "--bands", 3, 2, 1).ok()


def test_files_with_different_numbers_of_pages_stop_and_check_reads_every_band(tmp_path, tiles, body):
    for number in range(12):
        (tmp_path / f"{number}.tif").write_bytes(pages(np.full((16, 16, 2 + number % 3), number, np.uint8)))
    with pytest.raises(UsageError, match=r"differ in their number.*2, 3, 4.*--bands 1"):
        find_bands(open_unlabelled_folder(str(tmp_path)))
    assert find_bands(open_unlabelled_folder(str(tmp_path)), [1]).count == 0
    out = (
        run("check", "--data", tiles, "--labels", "--model", f"local-dir:{body}", "--html", tmp_path / "r.html")
        .ok()
        .out
    )
    assert "6 of 6 bands" in out


def test_a_folder_of_arrays_a_dataset_and_shards_give_the_same_bands(tmp_path):
    generator = np.random.default_rng(0)
    items = [(tile(generator, number % 2), "ab"[number % 2]) for number in range(20)]
    for number, (values, label) in enumerate(items):
        (tmp_path / "npy" / label).mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "npy" / label / f"{number}.npy", values)
    run("pack", "--data", tmp_path / "npy", "--output", tmp_path / "shards").ok()
    from_files = find_bands(whole("--data", tmp_path / "npy"))
    assert from_files.count == 6 and from_files == find_bands(whole("--data", tmp_path / "shards"))
    lockstep.fit(data=items, val_data=items, model="test_resnet", epochs=1, report=False, output=tmp_path / "run")
    assert json.loads((tmp_path / "run/best/config.json").read_text())["bands"] == from_files.to_json()


def test_features_beside_photos_are_no_images(tmp_path):
    for number in range(8):
        (place := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), (number, 0, 0)).save(place / f"{number}.png")
        np.save(place / f"{number}.npy", np.zeros((8, 8)))
    assert counts(whole("--data", tmp_path)) == {"a": 4, "b": 4}


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([("{}_images", "{}_labels"), ("x_{}", "y_{}")]),
    st.sampled_from([(), (1,), (3,), (5,)]),
    st.sampled_from(["flat", "column", "one-hot", "names"]),
    st.booleans(),
)
def test_a_set_of_arrays_keeps_each_image_with_its_label(tmp_path_factory, names, bands, form, is_zipped):
    folder = tmp_path_factory.mktemp("arrays")
    arrays = {}
    for split, count in (("train", 12), ("val", 6)):
        labels = np.arange(count) % 3
        arrays[names[0].format(split)] = np.ones((count, 8, 8, *bands), np.uint8) * labels.astype(np.uint8).reshape(
            -1, 1, 1, *[1] * len(bands)
        )
        forms = {"flat": labels, "column": labels[:, None], "one-hot": np.eye(3)[labels], "names": labels.astype(str)}
        arrays[names[1].format(split)] = forms[form]
    np.savez(source := folder / "set.npz", **arrays)
    if not is_zipped:
        with zipfile.ZipFile(source) as archive:
            archive.extractall(source := folder / "set")
    data = read("--data", source)
    assert (len(data.train), len(data.val), data.train.classes) == (12, 6, ["0", "1", "2"])
    for index in range(6):
        found = open_picture(data.val.read(index), intensity=ANY_FILE)
        assert ((found.pixels() if found.values is None else found.values) == data.val.labels[index]).all()


def test_a_set_that_is_pickled_or_too_large_is_refused(tmp_path):
    np.savez(tmp_path / "pickled.npz", images=np.zeros((4, 8, 8)), labels=np.array([{}] * 4))
    assert "could run code" in refusal("--data", tmp_path / "pickled.npz")
    with zipfile.ZipFile(tmp_path / "large.npz", "w") as archive:
        archive.writestr("images.npy", header_of((10**6, 512, 512)))
    assert "the limit is 64" in refusal("--data", tmp_path / "large.npz")

"""IDX files, in which MNIST and its kin are published."""

import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torchvision.datasets.mnist import read_sn3_pascalvincent_tensor

from lockstep.config.settings import SourceSettings
from lockstep.data.sources.arrays import _load_idx
from lockstep.data.sources.opening import open_source
from lockstep.support.errors import UsageError

CODES = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}


def write(path, values):
    header = struct.pack(f">HBB{values.ndim}I", 0, CODES[values.dtype.str[1:]], values.ndim, *values.shape)
    content = header + values.astype(values.dtype.newbyteorder(">")).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


@given(arrays(st.sampled_from([np.dtype(code) for code in CODES]), array_shapes(max_dims=3)))
def test_a_file_reads_as_in_torchvision(tmp_path, values):
    file = write(tmp_path / "x-idx3-ubyte", values)
    np.testing.assert_array_equal(_load_idx(file), read_sn3_pascalvincent_tensor(str(file), strict=False).numpy())


@pytest.mark.parametrize("form", ["{}-idx{}-ubyte.gz", "{}.idx{}-ubyte"])
def test_a_folder_has_its_splits_and_a_file_finds_its_labels(tmp_path, form):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 5, 4), np.uint8)
    for split, rows in (("train", slice(6)), ("t10k", slice(6, 9))):
        write(tmp_path / form.format(f"{split}-images", 3), pixels[rows])
        write(tmp_path / form.format(f"{split}-labels", 1), np.array([0, 1, 2, 2, 1, 0, 1, 0, 2], np.uint8)[rows])
    splits = open_source(str(tmp_path), SourceSettings())
    assert {name: len(load()) for name, load in splits.items()} == {"train": 6, "test": 3}
    for test in (
        splits["test"](),
        open_source(str(tmp_path / form.format("t10k-images", 3)), SourceSettings())["all"](),
    ):
        assert [test.classes[label] for label in test.labels] == ["1", "0", "2"]
        assert np.array_equal(test.read(2)[..., 1], pixels[8])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>Not found", "does not begin as an IDX"),
        (struct.pack(">HBB3I", 0, 8, 3, 2, 4, 4) + bytes(5), "ends after 5 of its 32 bytes"),
        (struct.pack(">HBB3I", 0, 8, 3, 2**31, 2**10, 4), "the limit is 64"),
    ],
)
def test_a_damaged_or_huge_file_is_named(tmp_path, content, cause):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(UsageError, match=f"train-images-idx3-ubyte.*{cause}"):
        open_source(str(tmp_path / "train-images-idx3-ubyte"), SourceSettings())["all"]()

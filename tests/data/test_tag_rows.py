"""Tags are held sparsely, and give what the dense table of 0 and 1 gave: stored runs depend on that."""

import tracemalloc

import numpy as np
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from pets import write_table

from lockstep.config.settings import TrainSettings
from lockstep.data.classes import match_tag_splits
from lockstep.data.samples import ArrayStore, Samples, TagRows
from lockstep.data.sources.training import open_training_data
from lockstep.data.tags import TAG_LABELS


@given(st.integers(0, 2**32 - 1), st.integers(1, 20))
def test_strata_and_fingerprints_are_those_of_the_dense_table(seed, width):
    generator = np.random.default_rng(seed)
    dense = (generator.random((30, width)) < generator.random(width) / 2).astype(np.int8)
    rows = TagRows(dense)
    present = dense[:, np.argsort(dense.sum(0), kind="stable")] > 0
    assert TAG_LABELS.strata(rows).tolist() == np.where(present.any(1), present.argmax(1), width).tolist()
    combinations = np.unique(np.packbits(present, axis=1), axis=0, return_inverse=True)[1]
    assert TAG_LABELS.fine_strata(rows).tolist() == combinations.ravel().tolist()
    assert np.array_equal(rows[dense[:, 0] > 0], dense[dense[:, 0] > 0]) and np.array_equal(rows[3], dense[3])

    store = ArrayStore(np.zeros((30, 1, 1), np.uint8), "zeros")
    samples = Samples(store, np.arange(30), rows, ["a"], kind=TAG_LABELS)
    expected = store.digests(samples.rows)[0].encode() + dense.tobytes() + b"['a']" + bytes(3 * 30)
    assert samples.fingerprint == xxhash.xxh3_128_hexdigest(expected)


def test_memory_follows_the_tags_that_are_given(tmp_path):
    tags = np.random.default_rng(0).integers(0, 10_000, (8000, 3))
    rows = [(f"{number}.png", ";".join(f"t{tag}" for tag in own)) for number, own in enumerate(tags)]
    settings = TrainSettings(data=str(write_table(tmp_path / "t.csv", rows, "image,tags")), group_column="none")
    tracemalloc.start()
    data = open_training_data(settings, settings, 0, kind=TAG_LABELS)
    train, _ = match_tag_splits(data.train, data.val, None, None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(train) * len(train.classes) / 3

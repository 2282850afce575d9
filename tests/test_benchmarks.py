"""The benchmarks run, shrunk, and write their figures. No speed is asserted."""

import json

import pytest
from jobs import ROOT, run

CASES = {
    "train_speed --cases b0_64 --repeats 1 --steps 2 --batch-size 4": {"b0_64", "b0_64_vs_tuned", "b0_64_memory"},
    "loader_speed --cases raw_cache --repeats 1 --seconds 0.1": {"raw_cache", "raw_cache_vs_torchvision"},
    "loader_speed --cases shards --repeats 1 --seconds 0.1": {"shards", "shards_vs_files"},
    "shard_index --shards 1 --repeats 1": {"shard_index_growth"},
    "predict_speed --repeats 1 --images 4 --no-memory": {"predict", "predict_vs_tuned"},
}


@pytest.mark.parametrize("line", CASES, ids=lambda line: line.split()[0])
@pytest.mark.slow
def test_a_benchmark_writes_one_flat_object(line, imagenet, tmp_path):
    name, *flags = line.split()
    beside_it = f"import sys; sys.path.insert(0, {str(ROOT / 'benchmarks')!r})"
    run(f"benchmarks/{name}.py", *flags, "--data", imagenet, "--json", tmp_path / "j", prelude=beside_it).ok()
    figures = json.loads((tmp_path / "j").read_text())
    assert CASES[line] <= figures.keys()
    assert all(isinstance(value, int | float) and value > 0 for value in figures.values())


def test_the_peer_of_the_whole_command_trains_validates_and_saves(photos, tmp_path):
    for name, split in (("train", "train"), ("validation", "val")):
        (tmp_path / name).symlink_to(photos / split)
    flags = "--model test_resnet --img-size 32 --num-classes 3 --batch-size 50 --epochs 2 --workers 0 --channels-last"
    run("benchmarks/plain_timm.py", *flags.split(), "--data-dir", tmp_path, "--output", tmp_path / "run").ok()
    assert {"checkpoint-1.pth.tar", "model_best.pth.tar"} <= {file.name for file in (tmp_path / "run").iterdir()}

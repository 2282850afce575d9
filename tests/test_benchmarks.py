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

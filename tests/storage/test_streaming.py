"""Shards from a local S3 server, through a cache with room for a quarter of them."""

import contextlib
import io
import threading

import numpy as np
import pytest
from jobs import USUAL_VIEWS, assert_same_run, records, run, signal_at
from PIL import Image
from s3_server import Store
from shards import write_shards

from lockstep.config.settings import SourceSettings
from lockstep.data.sampler import BlockOrder
from lockstep.data.sources.opening import open_source
from lockstep.storage import remote
from lockstep.support.errors import RunError

FLAGS = "--model test_resnet --img-size 32 --batch-size 20 --epochs 1 --threads 1 --no-report --resume auto"
FLAGS += f" {USUAL_VIEWS}"
UPDATES = 80


def noise(count, seed):
    generator = np.random.default_rng(seed)
    for number in range(count):
        file = io.BytesIO()
        Image.fromarray(generator.integers(0, 256, (40, 40, 3), np.uint8)).save(file, "PNG")
        yield {"__key__": f"{seed}_{number}", "png": file.getvalue(), "cls": number % 3}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streamed")
    write_shards(folder / "train-%02d.tar", noise(20 * UPDATES, 0), count=100)
    write_shards(folder / "val-%02d.tar", noise(50, 1), count=100)
    return folder


@pytest.fixture
def server(local, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS_S", (0.01, 0.01))
    store = Store()
    for file in local.iterdir():
        store.put(f"set/{file.name}", file.read_bytes())
    store.total = sum(file.stat().st_size for file in local.iterdir())
    yield store
    store.stop()


def streamed(server, folder):
    budget = ["--shard-cache-gb", server.total / 4e9, "--cache-dir", folder / "cache"]
    return ["train", *FLAGS.split(), "--data", f"{server.url}/set", *server.flags, *budget]


@contextlib.contextmanager
def watching_size(folder):
    sizes, done = [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(sum(file.stat().st_size for file in list(folder.iterdir())))

    threading.Thread(target=watch).start()
    try:
        yield sizes
    finally:
        done.set()


@pytest.mark.parametrize(("processes", "workers"), [(1, 0), (2, 1)])
def test_an_epoch_fetches_the_set_about_once_within_the_budget(server, local, tmp_path, processes, workers):
    flags = [*streamed(server, tmp_path), "--workers", workers]
    with watching_size(tmp_path / "cache/shards/copies") as sizes:
        run(*flags, "--dry-run", "--output", tmp_path / "run").ok()  # which indexes the shards
        for copy in tmp_path.glob("cache/shards/copies/*.tar"):
            copy.unlink()
        server.sent_bytes = 0
        out = run(*flags, "--output", tmp_path / "run", processes=processes).ok().out
    print(f"fetched {server.sent_bytes / server.total:.3f} of the set, and held {max(sizes) / server.total:.3f}")
    assert "blocks of 2 shards" in out
    assert server.sent_bytes <= 1.2 * server.total and 0 < max(sizes) <= server.total / 4
    from_disk = ["--data", local, "--shard-block", "2", "--cache", "off", "--output", tmp_path / "local"]
    uncompared = "from lockstep.data import groups; groups.MOST_COMPARED = 0"  # as streamed images are
    run("train", *FLAGS.split(), *from_disk, processes=processes, prelude=uncompared).ok()
    assert records(tmp_path / "run", "val")[0]["marks"] == "uncompared"
    assert_same_run(tmp_path / "run", tmp_path / "local")


def test_a_late_resume_fetches_what_is_left_and_outlasts_dropped_connections(server, tmp_path):
    flags = streamed(server, tmp_path)
    run(*flags, "--output", tmp_path / "whole").ok()
    server.drops_every = 7
    quick_retries = "from lockstep.storage import remote; remote.RETRY_DELAYS_S = (0.01,) * 8\n"
    assert run(*flags, "--output", tmp_path / "parts", prelude=quick_retries + signal_at(76)).code == 143
    assert server.dropped
    server.drops_every = server.sent_bytes = 0
    for copy in tmp_path.glob("cache/shards/copies/*.tar"):
        copy.unlink()
    run(*flags, "--output", tmp_path / "parts").ok()
    print(f"fetched {server.sent_bytes / server.total:.3f} of the set")
    assert server.sent_bytes < 0.15 * server.total  # 5% to train on, 3% to validate, and the samples that are surveyed
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert records(tmp_path / "parts", "val")[-1]["skipped"] == 0


def test_a_server_that_stays_down_is_an_error_and_no_unreadable_image(server, tmp_path):
    options = SourceSettings(cache_dir=str(tmp_path), endpoint_url=server.endpoint, shard_cache_gb=0)
    samples = open_source(f"{server.url}/set/train-{{00..01}}.tar", options)["all"]()
    assert samples.read(150) == list(noise(151, 0))[-1]["png"]
    server.refuses = lambda method, path: True
    with pytest.raises(RunError, match=r"Cannot fetch s3://.*train-00\.tar"):
        samples.read(7)


def test_a_set_within_the_budget_is_copied_once_and_shuffled_whole(server, local, tmp_path):
    flags = ["train", *FLAGS.split(), "--max-samples", "100", "--cache-dir", tmp_path / "cache"]
    run(*flags, "--data", f"{server.url}/set", *server.flags, "--output", tmp_path / "remote").ok()
    assert server.sent_bytes < 1.01 * server.total
    run(*flags, "--data", local, "--output", tmp_path / "local").ok()
    assert_same_run(tmp_path / "remote", tmp_path / "local")


def test_blocks_hold_whole_shards_and_the_next_is_asked_for_ahead():
    class Recorded:
        def __init__(self):
            self.calls = []

        def of_rows(self, rows):
            return rows // 10

        def copy(self, numbers, sparing, waits):
            self.calls.append((sorted(numbers), waits))

    shards = Recorded()
    order = BlockOrder(shards, np.arange(70), block_size=3, rounds=1)
    first = order.of_epoch(1, 0)
    blocks = [sorted(set(block // 10)) for block in np.split(first, [30, 60])]
    assert sorted(first) == list(range(70)) and list(map(len, blocks)) == [3, 3, 1]
    assert not np.array_equal(first, order.of_epoch(1, 1)) and np.array_equal(first, order.of_epoch(1, 0))
    for place in range(70):
        order.prepare(1, 0, place)
    waited, ahead = ([numbers for numbers, waits in shards.calls if waits is wanted] for wanted in (True, False))
    assert waited == blocks and ahead == blocks[1:]

"""`lockstep cache`."""

import os
import shutil
import signal
import time

from jobs import Job, run


def test_a_running_jobs_caches_stay_and_the_users_files_always_do(quick, photos, tmp_path):
    cache = tmp_path / "cache"
    own = [cache / "images/holiday.jpg", cache / "huggingface/token", cache / "notes.txt"]
    for file in own:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    archive = shutil.make_archive(tmp_path / "photos", "zip", photos)
    run(*quick, "--data", archive, "--epochs", "1", "--cache-dir", cache, "--output", tmp_path / "done").ok()
    finished = set(cache.glob("images/*.cache"))
    job = Job(*quick, "--epochs", "9999", "--cache-dir", cache, "--output", tmp_path / "run")
    job.wait_until((tmp_path / "run/config.yaml").exists)
    try:
        listed = run("cache", "list", "--cache-dir", cache).ok().out
        assert (listed.count(" yes"), listed.count(" no")) == (3, 4)
        running = set(cache.glob("images/*.cache")) - finished
        assert "Removed 4 entries" in run("cache", "clear", "--cache-dir", cache).ok().out
        assert set(cache.glob("images/*.cache")) == running and not list(cache.glob("staged/*"))
    finally:
        job.signal(signal.SIGTERM)
    assert job.wait().code == 143
    assert "holds 0 entries" in run("cache", "clear", "--cache-dir", cache).ok().out
    assert all(file.read_text() == "mine" for file in own)


def test_prune_goes_by_age_and_then_by_size(tmp_path):
    (tmp_path / "images").mkdir()
    files = [tmp_path / f"images/{number:016x}.cache" for number in range(3)]
    for file, days in zip(files, (40, 20, 1), strict=True):
        file.write_bytes(bytes(1000))
        os.utime(file, (time.time() - days * 86_400,) * 2)

    def left(*flags):
        run("cache", *flags, "--cache-dir", tmp_path).ok()
        return [file.exists() for file in files]

    assert left("list") == [True, True, True]
    assert left("prune") == [False, True, True]
    assert left("prune", "--max-gb", "1.5e-6") == [False, False, True]
    run("cache", "clear", "--days", "3", "--cache-dir", tmp_path).refused("for prune")
    run("cache").refused("lockstep cache list")

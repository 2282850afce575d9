"""Against moto's S3 server, on loopback."""

import io
import os
import shutil
import tarfile
import threading
import time
import tomllib
import zipfile
from pathlib import Path

import pytest
from jobs import ROOT, Job, assert_same_run, run, saved_steps, signal_at
from packaging.requirements import Requirement
from s3_server import Store

from lockstep.config.settings import SourceSettings
from lockstep.storage import remote
from lockstep.storage.staging import stage_locally
from lockstep.support.errors import UsageError

QUICK_RETRIES = """
from lockstep.engine.saving import mirror
mirror.remote.RETRY_DELAYS_S, mirror._RETRY_AFTER_S = (0.05, 0.05), 0.1
"""


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS_S", (0.05, 0.05))
    server = Store()
    yield server
    server.stop()


def test_stage_train_upload_and_resume_on_a_fresh_machine(store, quick, photos, unbroken, tmp_path):
    for file in photos.glob("*/*/*"):
        store.put(f"data/{file.relative_to(photos)}", file.read_bytes())
    machine = tmp_path / "machine"
    flags = [*quick, "--data", f"{store.url}/data", "--upload-to", f"{store.url}/run", *store.flags, "--resume", "auto"]
    flags += ["--output", machine / "run", "--cache-dir", machine / "cache"]
    first = run(*flags, prelude=signal_at(6))
    assert first.code == 143
    writes = [path for method, path in store.requests if method == "PUT" and "step-00000006" in path]
    assert writes[-1].endswith("manifest.json") and len(writes) > 5
    shutil.rmtree(machine)
    second = run(*flags).ok()
    assert "at step 6 of 8" in second.out
    assert_same_run(unbroken, machine / "run")
    assert {key.split("/")[2] for key in store.keys("run/checkpoints")} == {"step-00000006", "step-00000008"}
    mirrored = store.stage("run", tmp_path / "check")
    assert_same_run(unbroken, mirrored)
    written = (
        b"".join(file.read_bytes() for file in mirrored.rglob("*") if file.is_file())
        + (first.text + second.text).encode()
    )
    assert b"dummy-secret-key" not in written and b"dummy-key-id" not in written
    run(*quick, "--upload-to", f"{store.url}/run", *store.flags, "--output", tmp_path / "other").refused(
        "already holds a run"
    )

    store.put("run/checkpoints/step-00000008/optimizer.bin", b"cut")
    shutil.rmtree(machine / "run")
    assert "step-00000008 is damaged" in run(*flags).ok().out
    assert_same_run(unbroken, machine / "run")


def test_over_a_thousand_objects_and_a_broken_copy(store, tmp_path):
    for index in range(1050):
        store.put(f"data/{index % 7}/{index}.jpg", b"%d" % index)
    store.put("data/folder/", b"")
    store.put("data2/other.jpg", b"x")
    store.refuses = lambda method, path: path.endswith("/6/993.jpg")
    with pytest.raises(UsageError, match="Cannot copy") as error:
        store.stage("data", tmp_path)
    assert "dummy-key-id" not in str(error.value)
    store.refuses, store.requests = lambda method, path: False, []
    folder = store.stage("data", tmp_path)
    assert {file.name: file.read_text() for file in folder.rglob("*") if file.is_file()} == {
        f"{i}.jpg": str(i) for i in range(1050)
    }
    assert len(store.requests) < 200  # it went on from where it was
    (folder / "0/0.jpg").unlink()
    assert (store.stage("data", tmp_path) / "0/0.jpg").read_text() == "0"


def test_staging_retries_while_the_server_is_away_and_follows_changes(store, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS_S", (0.5,) * 60)
    store.put("data/a.jpg", b"old")
    store.stop()
    threading.Timer(1.5, store.start).start()
    assert (store.stage("data", tmp_path) / "a.jpg").read_bytes() == b"old"
    store.put("data/a.jpg", b"new")
    assert (
        (store.stage("data/", tmp_path) / "a.jpg").read_bytes()
        == (store.stage("data", tmp_path) / "a.jpg").read_bytes()
        == b"new"
    )
    with pytest.raises(UsageError, match="nothing at"):
        store.stage("missing", tmp_path)


def test_an_archive_is_copied_once_a_node(store, quick, photos, tmp_path):
    store.put(
        "photos.tar.gz", Path(shutil.make_archive(tmp_path / "p", "gztar", photos.parent, photos.name)).read_bytes()
    )
    run(*quick, "--data", f"{store.url}/photos.tar.gz", *store.flags, "--output", tmp_path / "run", processes=2).ok()
    assert store.requests.count(("GET", f"/{store.bucket}/photos.tar.gz")) == 1


def test_uploads_catch_up_after_the_server_was_away(store, quick, tmp_path):
    def logged(words):
        return lambda: (tmp_path / "log.txt").exists() and words in (tmp_path / "log.txt").read_text()

    flags = [*quick, "--epochs", "9999", "--upload-to", f"{store.url}/run", *store.flags, "--output", tmp_path]
    job = Job(*flags, prelude=QUICK_RETRIES)
    job.wait_until(lambda: store.keys("run/checkpoints"))
    store.stop()
    job.wait_until(logged("Cannot upload"))
    missed = saved_steps(tmp_path)[-1]
    job.wait_until(lambda: max(saved_steps(tmp_path)) > missed + 4)
    store.start()
    job.wait_until(logged("work again"))
    job.signal(15)
    assert "Uploaded to" in job.wait().out
    assert f"run/checkpoints/step-{saved_steps(tmp_path)[-1]:08d}/manifest.json" in store.keys("run/checkpoints")


def test_a_link_slower_than_the_saves_still_completes_checkpoints(store, quick, tmp_path):
    store.refuses = lambda method, path: method == "PUT" and time.sleep(0.3)
    flags = ["--epochs", "9999", "--checkpoint-steps", "1", "--keep-checkpoints", "1", "--output", tmp_path]
    job = Job(*quick, *flags, "--upload-to", f"{store.url}/run", *store.flags)
    job.wait_until(lambda: any(method == "PUT" and path.endswith("manifest.json") for method, path in store.requests))
    store.refuses = lambda method, path: False
    job.signal(15)
    assert "Uploaded to" in job.wait().out


def test_a_failed_upload_is_no_success_and_an_unreachable_store_no_fresh_start(store, quick, unbroken, tmp_path):
    store.refuses = lambda method, path: True
    flags = [*quick, "--upload-to", f"{store.url}/run", *store.flags, "--output", tmp_path]
    run(*flags, "--resume", "auto", prelude=QUICK_RETRIES).refused("Cannot look for a checkpoint")
    result = run(*flags, prelude=QUICK_RETRIES).refused("upload", "failed", code=1)
    assert "Uploaded" not in result.text and "dummy-key-id" not in result.text
    assert_same_run(unbroken, tmp_path)
    store.refuses = lambda method, path: False
    run(*flags, "--resume", "auto").ok()
    assert "run/best/model.safetensors" in store.keys("run")


@pytest.fixture
def no_credentials(store, monkeypatch):
    """After `store`, whose own client keeps the keys that it was made with."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)


def test_a_public_bucket_is_read_with_no_credentials(store, no_credentials, tmp_path, messages):
    store.client.put_object(Bucket=store.bucket, Key="data/a.jpg", Body=b"public", ACL="public-read")
    store.client.put_object(Bucket=store.bucket, Key="secret.csv", Body=b"private")
    assert store.stage("data/a.jpg", tmp_path).read_bytes() == b"public"
    assert "no credentials" in messages()
    assert (store.stage("data", tmp_path) / "a.jpg").read_bytes() == b"public"
    with pytest.raises(UsageError, match=r"not public.*AWS_ACCESS_KEY_ID"):
        store.stage("secret.csv", tmp_path)


def test_an_upload_with_no_credentials_says_how_to_give_them(store, no_credentials, quick, tmp_path):
    flags = [*quick, "--upload-to", f"{store.url}/run", *store.flags, "--output", tmp_path, "--resume", "auto"]
    run(*flags).refused("no credentials", "AWS_ACCESS_KEY_ID")
    assert store.keys("run") == []


def test_the_extra_requires_a_botocore_that_knows_the_checksum_option():
    """botocore has `request_checksum_calculation` from 1.36.0, and aiobotocore allows that from 2.18.0."""
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["s3"]
    versions = {requirement.name: requirement.specifier for requirement in map(Requirement, extra)}
    assert list(versions["botocore"].filter(["1.35.99", "1.36.0"])) == ["1.36.0"]
    assert list(versions["aiobotocore"].filter(["2.17.0", "2.18.0"])) == ["2.18.0"]


def tar_of(name, kind=tarfile.REGTYPE, link=""):
    buffer, member = io.BytesIO(), tarfile.TarInfo(name)
    member.type, member.linkname = kind, link
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member, io.BytesIO())
    return buffer.getvalue()


def zip_of(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, "x")
    return buffer.getvalue()


def test_an_archive_cannot_write_outside_or_pass_for_whole(tmp_path):
    outside = tmp_path / "escaped"
    relative = os.path.relpath(outside, tmp_path / "cache/staged/x/y")
    cases = [(".tar", tar_of(relative)), (".tar", tar_of(str(outside))), (".zip", zip_of(relative))]
    cases += [
        (".tar", tar_of("link", tarfile.SYMTYPE, str(tmp_path))),
        (".tar", tar_of("a")[:512]),
        (".zip", zip_of("a")[:-9]),
    ]
    for index, (suffix, content) in enumerate(cases):
        archive = tmp_path / f"{index}{suffix}"
        archive.write_bytes(content)
        for _ in range(2):
            with pytest.raises(UsageError, match=archive.name):
                stage_locally(str(archive), SourceSettings(cache_dir=str(tmp_path / "cache")))
    assert not outside.exists()

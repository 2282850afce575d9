"""At --upload-to too, a run deletes and overwrites only what it wrote."""

import dataclasses
import shutil

import pytest
from belongings import changed, command, contents, plant, step_of_model, train, whole_steps
from jobs import ROOT, assert_same_run
from storage.test_s3 import store  # noqa: F401 - a fixture

from lockstep.formats.checkpoints import verify
from lockstep.formats.migrations import read_checkpoint
from lockstep.formats.ownership import RECORD
from lockstep.storage import remote


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


@pytest.fixture
def upload(mirror):
    return ["--upload-to", f"file://{mirror}"]


@pytest.fixture
def folder(photos, tmp_path, upload):
    """A finished run, with the checkpoints of steps 1 and 2 here and in the mirror."""
    train(photos, "--output", tmp_path / "run", *upload).ok()
    return tmp_path / "run"


@pytest.mark.parametrize("name", ["config.yaml", "log.txt", "run.json", "checkpoints/step-00000000/weights.pt"])
@pytest.mark.parametrize("flags", [[], ["--resume", "auto"]], ids=["fresh", "auto"])
def test_a_place_that_is_something_elses_is_refused(photos, tmp_path, mirror, upload, name, flags):
    planted = plant(mirror, name)
    train(photos, "--output", tmp_path / "run", *upload, *flags).refused(mirror, name.split("/")[0], "--upload-to")
    assert contents(mirror) == planted and not (tmp_path / "run").exists()


@pytest.mark.parametrize("place", ["run", "run/", "run/best", "run/checkpoints/copy", "link"])
def test_the_run_folder_is_no_mirror_of_itself(photos, tmp_path, place):
    (tmp_path / "link").symlink_to(tmp_path / "run")
    train(photos, "--output", tmp_path / "run", "--upload-to", f"file://{tmp_path}/{place}").refused("the run folder")
    assert not (tmp_path / "run").exists()


def test_only_the_runs_own_files_are_uploaded(photos, tmp_path, mirror, upload):
    plant(tmp_path / "run", "notes.txt", "model.onnx", "tensorboard/events.out.tfevents.mine")
    train(photos, "--output", tmp_path / "run", *upload).ok()
    plant(tmp_path / "run", "best/notes.txt", "checkpoints/step-00000002/why.txt")
    command("train", "--resume", tmp_path / "run", "--epochs", "3", "--log-with", "tensorboard").ok()
    assert [path for path, text in contents(mirror).items() if text.startswith(b"somebody")] == []
    assert list(mirror.glob("tensorboard/events.*"))
    assert_same_run(tmp_path / "run", mirror)


@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "released"])
def test_a_fresh_machine_continues_and_prunes_around_other_files(folder, tmp_path, mirror, upload, has_record):
    if not has_record:
        (mirror / RECORD).unlink()
        plant(mirror, "checkpoints/step-00000003/best.README.md")  # of an upload that was cut short
    names = ["notes.txt", "best/notes.txt", "checkpoints/step-00000000/weights.pt"]
    planted = plant(mirror, *names, "checkpoints/step-00000001/why.txt", "checkpoints/step-00000002/why.txt")
    fresh = tmp_path / "fresh"
    result = command("train", "--resume", "auto", "--output", fresh, "--epochs", "4", *upload).ok()
    assert "at step 2 of 4" in result.out and changed(planted) == []
    assert whole_steps(mirror) == [3, 4] and [path.name for path in fresh.rglob("*.txt")] == ["log.txt"]
    assert not list(mirror.rglob("*.superseded*"))
    assert_same_run(fresh, mirror)


def test_a_file_in_the_way_of_an_upload_is_named_and_stays(folder, mirror, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS_S", ())
    monkeypatch.setattr("lockstep.engine.saving.mirror._RETRY_AFTER_S", 0.05)
    planted = plant(mirror, "checkpoints/step-00000003/model.safetensors")
    command("train", "--resume", folder, "--epochs", "3").refused("step-00000003/model.safetensors", "moved", code=1)
    assert changed(planted) == [] and step_of_model(mirror / "last") == 3
    shutil.move(mirror / "checkpoints/step-00000003", mirror / "mine")
    command("train", "--resume", "auto", "--output", folder).ok()
    assert_same_run(folder, mirror)


def test_a_copy_of_a_run_leaves_the_originals_mirror_alone(folder, tmp_path, mirror):
    copy = shutil.copytree(folder, tmp_path / "copy")
    before = contents(mirror)
    assert "no longer uploads" in command("train", "--resume", copy, "--epochs", "3", "--lr", "0.5").ok().out
    command("train", "--resume", copy, "--epochs", "4", "--upload-to", f"file://{tmp_path}/second").ok()
    assert contents(mirror) == before
    assert_same_run(copy, tmp_path / "second")

    command("train", "--resume", folder, "--epochs", "3").ok()
    assert_same_run(folder, mirror)
    theirs = (mirror / "checkpoints/step-00000003/model.safetensors").read_bytes()
    command("train", "--resume", copy, "--upload-to", f"file://{mirror}").ok()
    assert (mirror / "checkpoints/step-00000003.superseded/model.safetensors").read_bytes() == theirs


@pytest.mark.parametrize(
    ("output", "place", "is_home"),
    [("runs/a", "runs/a", True), ("../runs/a", "runs/a", True), ("runs/a", "runs/b", False), ("a", "kept/a", False)],
)
def test_a_checkpoint_of_format_1_knows_its_folder_by_the_output_that_it_stored(
    tmp_path, monkeypatch, output, place, is_home
):
    stored = read_checkpoint(ROOT / "tests/stored/format-1/checkpoints/step-00000006").provenance
    stored = dataclasses.replace(stored, settings=stored.settings | {"output": output})
    (tmp_path / "a").mkdir()
    shutil.copy(ROOT / "tests/stored/format-1/run.json", tmp_path / "a")
    monkeypatch.chdir(tmp_path)
    assert stored.was_saved_in(tmp_path / place) == is_home


def test_a_fresh_start_sets_the_mirrors_model_aside(folder, photos, tmp_path, mirror, upload):
    shutil.rmtree(mirror / "checkpoints")
    kept = {mirror / "last.superseded" / path.name: text for path, text in contents(mirror / "last").items()}
    kept[mirror / "metrics.jsonl.superseded"] = (mirror / "metrics.jsonl").read_bytes()
    train(photos, "--output", tmp_path / "fresh", "--resume", "auto", "--epochs", "1", *upload).ok()
    assert changed(kept) == [] and step_of_model(mirror / "last") == 1


def test_going_back_keeps_the_later_checkpoints_in_a_bucket(store, photos, tmp_path):  # noqa: F811
    store.put("taken/config.yaml", b"mine")
    store.put("run/notes.txt", b"mine")
    flags = ["--output", tmp_path / "run", "--epochs", "3", "--keep-checkpoints", "0", *store.flags]
    train(photos, *flags, "--upload-to", f"{store.url}/taken").refused("config.yaml")
    train(photos, *flags, "--upload-to", f"{store.url}/run").ok()
    store.put("run/checkpoints/step-00000003/why.txt", b"mine")
    later = [verify(tmp_path / f"run/checkpoints/step-0000000{step}") for step in (2, 3)]
    result = command("train", "--resume", tmp_path / "run/checkpoints/step-00000001", "--epochs", "2").ok()
    assert "kept as checkpoints/step-00000003.superseded" in result.out
    copy = store.stage("run", tmp_path / "cache")
    assert [verify(copy / f"checkpoints/step-0000000{step}.superseded") for step in (2, 3)] == later
    assert [(copy / name).read_text() for name in ("notes.txt", "checkpoints/step-00000003/why.txt")] == ["mine"] * 2
    assert whole_steps(copy) == [1, 2] and store.keys("taken") == ["taken/config.yaml"]
    assert_same_run(tmp_path / "run", copy)

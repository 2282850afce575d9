"""A run deletes and overwrites only what it wrote."""

import itertools
import json
import os
import shutil

import pytest
from belongings import changed, command, contents, plant, step_of_model, train, whole_steps
from jobs import ROOT, assert_same_run, records

from lockstep.engine.saving.run_folder import RunFolder
from lockstep.formats.ownership import RECORD
from lockstep.support import files


@pytest.fixture(scope="module")
def original(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original") / "run"
    train(photos, "--output", folder).ok()
    return folder


@pytest.fixture
def folder(original, tmp_path):
    """A finished run, with the checkpoints of steps 1 and 2."""
    return shutil.copytree(original, tmp_path / "run")


def resume(folder, *argv):
    return command("train", "--resume", "auto", "--output", folder, *argv)


@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "released"])
def test_files_in_model_folders_and_checkpoints_stay(folder, has_record):
    if not has_record:
        (folder / RECORD).unlink()
    names = ["best/notes.txt", "best/model.config", "last/model.onnx", "last/plots/a.png"]
    names += ["checkpoints/step-00000001/why.txt", "checkpoints/step-00000099/weights.pt"]
    names += ["checkpoints/.step-mine.partial/a", ".config.yaml.2nd.partial", "report.html"]
    planted = plant(folder, *names)
    result = resume(folder, "--epochs", "4", "--report").ok()
    assert "report.html is not Lockstep's" in result.out and "damaged" not in result.out
    assert changed(planted) == []
    assert whole_steps(folder) == [3, 4] and step_of_model(folder / "last") == 4
    assert os.listdir(folder / "checkpoints/step-00000001") == ["why.txt"]
    assert not (folder / "checkpoints/step-00000002").exists()
    assert not list(folder.rglob("*.superseded*")) and not list(folder.glob("checkpoints/*/best.model.config"))


@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "released"])
def test_an_edited_model_card_is_kept(folder, has_record):
    if not has_record:
        (folder / RECORD).unlink()
    (folder / "best/README.md").write_text("my words")
    assert "kept as README.md.superseded" in resume(folder).ok().out
    assert (folder / "best/README.md.superseded").read_text() == "my words"
    assert "timm" in (folder / "best/README.md").read_text()


def test_going_back_sets_the_models_aside_and_leaves_other_files_in_place(folder):
    planted = plant(folder, "checkpoints/step-00000002/why.txt", "last/notes.txt")
    last = (folder / "last/model.safetensors").read_bytes()
    command("train", "--resume", folder / "checkpoints/step-00000001", "--lr", "0.5").ok()
    assert changed(planted) == []
    assert (folder / "last.superseded/model.safetensors").read_bytes() == last
    assert (folder / "last/model.safetensors").read_bytes() != last
    assert (folder / "checkpoints/step-00000002.superseded/manifest.json").exists()


@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "released"])
def test_a_fresh_start_sets_a_trained_model_aside(folder, photos, has_record):
    shutil.rmtree(folder / "checkpoints")
    (folder / "findings.json").unlink()
    if not has_record:
        (folder / RECORD).unlink()
    kept = {folder / "best.superseded" / path.name: text for path, text in contents(folder / "best").items()}
    kept[folder / "metrics.jsonl.superseded"] = (folder / "metrics.jsonl").read_bytes()
    kept |= plant(folder, "best/notes.txt")
    assert "kept as best.superseded" in train(photos, "--output", folder, "--resume", "auto", "--epochs", "1").ok().out
    assert changed(kept) == []
    assert [row["step"] for row in records(folder, "val")] == [1]


@pytest.mark.parametrize(
    "name",
    ["run.json", "config.yaml", "metrics.jsonl", "findings.json", "log.txt", "report.html", "best/a", "checkpoints/a"],
)
@pytest.mark.parametrize("flags", [[], ["--resume", "auto"]], ids=["fresh", "auto"])
def test_a_folder_with_a_name_that_a_run_needs_is_refused(photos, tmp_path, name, flags):
    planted = plant(tmp_path, name, "notes.txt", ".best.partial/a")
    train(photos, "--output", tmp_path, "--report", *flags).refused(tmp_path, name.split("/")[0], "Move them")
    assert contents(tmp_path) == planted


def test_the_folder_is_taken_once_they_are_moved_and_the_jobs_own_log_is_no_obstacle(photos, tmp_path):
    planted = plant(tmp_path, "findings.json", "slurm-17.out", "report.html")
    with open(tmp_path / "log.txt", "a") as log:
        print("the launcher's words", file=log, flush=True)
        assert "log.txt" not in train(photos, "--output", tmp_path).refused("findings.json").err
        (tmp_path / "findings.json").rename(tmp_path / "mine.json")
        train(photos, "--output", tmp_path).ok()
    assert changed(planted) == [str(tmp_path / "findings.json")]
    assert (tmp_path / "log.txt").read_text().startswith("the launcher's words")


@pytest.mark.parametrize("text", ["[1]", "{}", '{"id": 3}', "not JSON", ""])
def test_another_programs_run_json_is_named(folder, text):
    (folder / "run.json").write_text(text)
    before = contents(folder)
    resume(folder).refused("run.json")
    assert contents(folder) == before
    if text == "[1]":
        command("report", folder).refused("run.json")


def test_a_record_that_outlived_its_run_claims_nothing(folder, photos, tmp_path):
    (tmp_path / "emptied").mkdir()
    shutil.copy(folder / RECORD, tmp_path / "emptied")
    plant(tmp_path / "emptied", "config.yaml")
    train(photos, "--output", tmp_path / "emptied", "--resume", "auto").refused("config.yaml")


def test_a_newer_record_asks_for_an_upgrade(folder):
    (folder / RECORD).write_text('{"format_version": 2}')
    resume(folder).refused(RECORD, "Upgrade")


def test_a_saved_checkpoint_makes_no_run_folder_of_somebodys_own(folder, tmp_path):
    keep = tmp_path / "keep"
    saved = shutil.copytree(folder / "checkpoints/step-00000001", keep / "checkpoints/step-00000001")
    plant(keep, "config.yaml", "best/mine.pt")
    before = contents(keep)
    command("train", "--resume", saved, "--epochs", "4").refused("config.yaml, best", "another --output")
    command("train", "--resume", saved, "--epochs", "4", "--output", tmp_path / "branch").ok()
    assert contents(keep) == before


def test_a_checkpoint_alone_continues_and_is_never_pruned(folder, tmp_path):
    saved = shutil.copytree(folder / "checkpoints/step-00000001", tmp_path / "keep/checkpoints/step-00000001")
    before = contents(saved)
    command("train", "--resume", saved, "--epochs", "3", "--keep-checkpoints", "1").ok()
    assert whole_steps(tmp_path / "keep") == [1, 3] and contents(saved) == before


def test_another_runs_checkpoint_is_neither_continued_nor_pruned(folder, tmp_path):
    stranger = folder / "checkpoints/step-00000006"
    shutil.copytree(ROOT / "tests/stored/format-1/checkpoints/step-00000006", stranger)
    before = contents(stranger)
    command("train", "--resume", stranger).refused("another run")
    assert "at step 2 of 3" in resume(folder, "--epochs", "3", "--keep-checkpoints", "1").ok().out
    assert whole_steps(folder) == [3, 6] and contents(stranger) == before


def test_a_run_that_lost_its_run_json_continues(folder):
    (folder / "run.json").unlink()
    assert "at step 2 of 3" in resume(folder, "--epochs", "3").ok().out
    assert not list(folder.rglob("*.superseded*"))


def test_a_linked_best_is_left_as_it_is(original, folder, tmp_path):
    (folder / "best").rename(tmp_path / "elsewhere")
    (folder / "best").symlink_to(tmp_path / "elsewhere")
    (folder / ".best.partial").symlink_to(tmp_path / "elsewhere")
    before = contents(tmp_path / "elsewhere")
    resume(folder).ok()
    assert contents(tmp_path / "elsewhere") == before
    assert not (folder / "best").is_symlink() and not os.path.lexists(folder / ".best.partial")
    assert_same_run(original, folder)


def test_a_name_that_is_too_long_is_refused(photos, tmp_path):
    train(photos, "--output", tmp_path / ("a" * 300)).refused("--output", "at most 255")
    train(photos, "--resume", tmp_path / ("a" * 300), "--output", tmp_path / "run").refused("--resume")


class Killed(BaseException):
    pass


def killed_at(monkeypatch, moment):
    """From the change to the disk with this number on, none happens, as if the process were gone."""
    count = itertools.count()

    def mortal(function):
        def call(*args, **options):
            if next(count) >= moment:
                raise Killed
            return function(*args, **options)

        return call

    for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
        monkeypatch.setattr(os, name, mortal(getattr(os, name)))
    monkeypatch.setattr(files, "_exchange", mortal(files._exchange))


def write_version(run, name, version, file_names):
    with run.files.replacing(run.path / name) as partial:
        for file_name in file_names:
            (partial / file_name).write_text(version)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_moment_of_saving_and_pruning_loses_nothing(tmp_path, monkeypatch, can_exchange):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    if not can_exchange:
        monkeypatch.setattr(files, "_exchange", lambda *_: False)
    model = ["model.safetensors", "config.json"]
    checkpoint = ["manifest.json", "state.json"]
    for moment in itertools.count():
        run = RunFolder(tmp_path / str(moment))
        run.path.mkdir()
        run.identify("id")
        write_version(run, "best", "old", model)
        write_version(run, "checkpoints/step-00000001", "old", checkpoint)
        planted = plant(run.path, "best/notes.txt", "best/plots/a.png", "checkpoints/step-00000001/why.txt")
        try:
            with monkeypatch.context() as patch:
                killed_at(patch, moment)
                write_version(run, "best", "new", model)
                write_version(run, "checkpoints/step-00000002", "new", checkpoint)
                run.files.remove("checkpoints/step-00000001")
            break
        except Killed:
            pass
        again = RunFolder(run.path)
        with again.claimed():
            assert changed(planted) == []
            assert len({(run.path / "best" / name).read_text() for name in model}) == 1
            for step in whole_steps(run.path):
                assert (run.path / f"checkpoints/step-{step:08d}/state.json").exists()
                again.files.remove(f"checkpoints/step-{step:08d}")
            write_version(again, "best", "newest", model)
        own = {run.path / name for name in ("run.json", RECORD, ".lock", *(f"best/{name}" for name in model))}
        assert contents(run.path).keys() == own | planted.keys()
    assert moment > 15
    assert json.loads((run.path / RECORD).read_text())["format_version"] == 1

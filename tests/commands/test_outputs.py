"""An output flag costs the user no file."""

import json
import os
import shutil
import stat
import threading

import pytest
from belongings import changed, command, contents, plant, train, whole_steps
from jobs import ROOT, run
from PIL import Image

QUICK = ["--workers", "0", "--threads", "1"]


@pytest.fixture(scope="module")
def prepared(make_images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    make_images(folder / "data/train", 12, 0)
    make_images(folder / "data/val", 6, 1)
    train(folder / "data", "--output", folder / "run").ok()
    shutil.copytree(folder / "run/best", folder / "model")
    shutil.copytree(folder / "run/checkpoints/step-00000001", folder / "saved")
    (folder / "names.txt").write_text("blue\ngreen\nred\n")
    (folder / "data/labels.csv").write_text("path,label\nval/red/2.png,red\n")
    plant(folder, "run/notes.json", "data/about.json", "outside.json")
    return folder


@pytest.fixture
def here(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "here"))
    return tmp_path / "here"


def evaluate(*argv):
    return command("evaluate", "--checkpoint", "run", "--data", "data", *QUICK, *argv)


@pytest.mark.parametrize(
    "line",
    [
        "evaluate --checkpoint run --data data --class-map names.txt --json names.txt",
        "check --data data --class-map names.txt --json ./data/../names.txt",
        "check --data data --class-map names.txt --json link-to-names",
        "check --data data --class-map names.txt --json twin-of-names",
        "evaluate --checkpoint run --data data --json run/best/model.safetensors",
        "evaluate --checkpoint model --data data --predictions run/metrics.jsonl",
        "evaluate --checkpoint run --data data --json model/config.json",
        "evaluate --checkpoint run --data data --json saved/state.json",
        "evaluate --checkpoint run --data data --json run/notes.json",
        "evaluate --checkpoint run --data data --json run/report.html",
        "evaluate --checkpoint run --data data --json run/checkpoints/step-00000007/state.json",
        "evaluate --checkpoint run --data data --json twin-of-weights",
        "evaluate --checkpoint run --data data --json data/about.json",
        "evaluate --checkpoint run --data data --json outside.json",
        "evaluate --checkpoint run --data data/labels.csv --json data/val/red/2.png",
        "check --data data --json link-to-run/findings.json",
        "predict --checkpoint run data --output data/labels.csv",
        "predict --checkpoint run data/val --output data/labels.csv",
        "predict --checkpoint run data --output twin-of-labels.csv",
        "report run --output link-to-weights.html",
        "export --checkpoint run --output link-to-weights.onnx",
    ],
)
def test_an_output_on_something_to_keep_is_refused(here, line):
    links = {"link-to-names": "names.txt", "link-to-run": "run", "data/linked.json": "outside.json"}
    links |= dict.fromkeys(["link-to-weights.html", "link-to-weights.onnx"], "run/last/model.safetensors")
    for name, target in links.items():
        (here / name).symlink_to(here / target)
    twins = {"names": "names.txt", "weights": "run/best/model.safetensors", "labels.csv": "data/labels.csv"}
    for name, target in twins.items():
        os.link(target, f"twin-of-{name}")
    before = contents(here)
    *_, flag, _ = words = line.split()
    command(*words).refused(flag, "would be overwritten")
    assert contents(here) == before


def test_two_outputs_need_two_files(here):
    (here / "link.json").symlink_to("p.csv")
    for name in ("p.csv", "link.json"):
        evaluate("--json", name, "--predictions", "p.csv").refused("--json", "--predictions", "same file")
    evaluate("--json", "p.json", "--predictions", "p.csv").ok()
    assert json.loads((here / "p.json").read_text())["samples"] == len((here / "p.csv").read_text().splitlines()) - 1


def test_an_earlier_output_is_replaced_until_somebody_adds_to_it(here):
    for _ in range(2):
        evaluate("--json", "run/scores", "--predictions", "run/best/said.jsonl").ok()
        command("check", "--data", "data", "--json", "data/faults.json").ok()
        command("predict", "--checkpoint", "run", "data/val", *QUICK, "--output", "data/val/said.csv").ok()
    said = here / "data/val/said.csv"
    said.write_text(said.read_text().replace("\n", ",checked\n"))
    command("predict", "--checkpoint", "run", "data/val", "--output", said).refused("delete that one")
    said.unlink()
    command("predict", "--checkpoint", "run", "data/val", *QUICK, "--output", said).ok()
    assert len(said.read_text().splitlines()) == 7


def test_a_default_output_replaces_no_file_of_somebody_elses(here):
    planted = plant(here, "run/report.html", "report.html", "run/model.onnx", "run/best.onnx", "model/model.onnx")
    command("report", "run").refused("run/report.html", "--output")
    command("report", "run", "run").refused("report.html", "--output")
    for checkpoint in ("run", "run/best", "model"):
        command("export", "--checkpoint", checkpoint).refused(".onnx exists", "--output")
    assert changed(planted) == []


def test_any_other_file_is_replaced_and_a_link_or_a_pipe_is_written_through(here):
    (here / "link.json").symlink_to("outside.json")
    os.mkfifo("pipe.csv")
    received = []
    reader = threading.Thread(target=lambda: received.append((here / "pipe.csv").read_text()), daemon=True)
    reader.start()
    evaluate("--json", "link.json", "--predictions", "pipe.csv").ok()
    reader.join(60)
    assert (here / "link.json").is_symlink() and json.loads((here / "outside.json").read_text())["samples"] == 6
    assert stat.S_ISFIFO(os.stat("pipe.csv").st_mode) and len(received[0].splitlines()) == 7


def test_an_open_descriptor_is_added_to(here):
    """As /dev/stdout is, when the shell has sent it to a file."""
    with open("job.log", "w") as log:
        print("before", file=log, flush=True)
        (here / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        command("predict", "--checkpoint", "run", "data/val/red/2.png", *QUICK, "--output", "stdout").ok()
        print("after", file=log)
    before, row, after = (here / "job.log").read_text().splitlines()
    assert (before, json.loads(row)["path"], after) == ("before", "data/val/red/2.png", "after")


def test_long_names(here):
    longest = "a" * 250 + ".json"
    command("check", "--data", "data", "--json", longest).ok()
    assert json.loads((here / longest).read_text())["faults"] == 0
    command("check", "--data", "data", "--json", f"a{longest}").refused("--json", "at most 255")


FULL_DISK = """
import os, resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
from lockstep.formats import delivery
atomic_file = delivery.atomic_file
def limited(path):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the limit would hold for the file that takes the log, too
    resource.setrlimit(resource.RLIMIT_FSIZE, (400, 400))
    return atomic_file(path)
delivery.atomic_file = limited
"""


@pytest.mark.parametrize(
    "line",
    [
        "evaluate --checkpoint run --data data --workers 0 --json out.json",
        "evaluate --checkpoint run --data data --workers 0 --split train --predictions out.csv",
        "predict --checkpoint run data/train --workers 0 --output out.jsonl",
        "check --data data --json out.json",
    ],
)
def test_a_failed_write_names_the_file_and_keeps_the_old_one(here, line):
    *_, name = words = line.split()
    plant(here, name)
    before = contents(here)
    run(*words, prelude=FULL_DISK, cwd=here).refused(f"Could not write {name}", code=1)
    assert contents(here) == before


def test_a_failed_write_to_standard_output_is_named(here):
    prelude = "import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 1)"
    result = run("predict", "--checkpoint", "run", "data/val", *QUICK, prelude=prelude, cwd=here)
    assert "Exception ignored" not in result.refused("Could not write standard output", code=1).err


def test_drawings_and_pseudo_labels_replace_only_their_like(grounded, scenes, tmp_path):
    folder = shutil.copytree(scenes, tmp_path / "scenes")
    photo, other, *_ = sorted(path for path in folder.rglob("*") if path.suffix in (".png", ".jpg"))
    shutil.copy(folder / "refs.json", folder / "more.json")
    before = contents(folder)
    predict = ["predict", "--checkpoint", grounded, "--model-code", ROOT / "tests/scenes.py", "--image-root", folder]
    draw = [*predict, photo, "--text", "the red square", "--draw"]
    label = [*predict, *QUICK, folder / "refs.json", "--split", "val", "--output"]
    for _ in range(2):
        command(*draw, folder / "found.png").ok()
        command(*label, folder / "pseudo.json").ok()
    command(*draw, other).refused("would be overwritten")
    command(*label, folder / "more.json").refused("would be overwritten")
    assert changed(before) == [] and Image.open(folder / "found.png").size == Image.open(photo).size


def test_every_command_leaves_other_peoples_files_unchanged(here):
    folder, mirror, data = here / "second", here / "mirror", here / "data"
    planted = plant(folder, "notes.txt", "slurm-17.out", "scripts/go.sh") | plant(mirror, "notes.txt", "other/run.json")
    (data / "labels.csv").unlink()
    plant(data, "README.md", ".hidden/a", "train/notes.md", "val/red/notes.md")
    planted |= contents(data)
    flags = ["--output", folder, "--resume", "auto", "--upload-to", f"file://{mirror}", "--keep-checkpoints", "2"]
    train(data, *flags).ok()
    names = ["best/notes.txt", "best/deep/er.bin", "last/model.onnx", "tensorboard/mine", "wandb/mine", ".mine.partial"]
    names += ["checkpoints/notes.txt", "checkpoints/step-mine/a", "checkpoints/.mine.partial"]
    names += [f"checkpoints/step-0000000{step}/why.txt" for step in range(6)]
    planted |= plant(folder, *names) | plant(mirror, *names)

    train(data, *flags, "--epochs", "4", "--report").ok()
    command("train", "--resume", folder / "checkpoints/step-00000003", "--no-report").ok()
    model = ["--checkpoint", folder, *QUICK]
    command("evaluate", *model, "--data", data, "--json", folder / "a.json", "--predictions", data / "a.csv").ok()
    command("predict", *model, data / "val", "--output", folder / "best/said.csv").ok()
    command("check", "--data", data, "--json", mirror / "faults.json").ok()
    command("report", folder).ok()
    for _ in range(2):
        command("export", "--checkpoint", folder).ok()
    planted |= {path: path.read_bytes() for path in (folder / "best/said.csv", mirror / "faults.json")}
    train(data, *flags, "--epochs", "6").ok()
    train(data, *flags, "--epochs", "7", "--output", here / "fresh").ok()
    assert changed(planted) == []
    assert (whole_steps(folder), whole_steps(mirror)) == ([5, 6], [6, 7])
    assert (mirror / "model.onnx").read_bytes() == (folder / "model.onnx").read_bytes()


def test_a_table_of_ids_beside_the_images_is_kept(here):
    (here / "data/train.csv").write_text("id,label\n0,blue\n1,green\n")
    command("predict", "--checkpoint", "run", "data/val", "--output", "data/train.csv").refused("a table beside")


def test_predictions_that_were_corrected_in_place_are_kept(here):
    words = ["predict", "--checkpoint", "run", "data/val", *QUICK, "--output", "data/val/said.csv"]
    for _ in range(2):
        command(*words).ok()
    assert not list(here.glob("data/val/*.superseded*"))
    corrected = (here / "data/val/said.csv").read_text().replace(",red,", ",pink,", 1)
    (here / "data/val/said.csv").write_text(corrected)
    command(*words).ok()
    assert [file.read_text() for file in here.glob("data/val/said.csv.superseded*")] == [corrected]

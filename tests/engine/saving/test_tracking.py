import json

import pytest
from jobs import records, run, signal_at
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb_files import wandb_records

END_CHILDREN = """
import contextlib, psutil
def end_children():
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # the service's own helpers end with it
            child.terminate()
"""


def history(rows):
    items = (row.history.item for row in rows if row.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in items]


def summary(rows):
    items = (item for row in rows for item in row.summary.update)
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_trackers_hold_the_logged_values_under_one_run(quick, tmp_path):
    flags = [*quick, "--log-with", "wandb", "tensorboard", "--log-images", "--log-histograms", "--wandb-artifact"]
    flags += ["--wandb-project", "p", "--wandb-entity", "e", "--wandb-name", "n", "--wandb-tags", "a", "b"]
    flags += ["--resume", "auto", "--output", tmp_path]
    assert "wandb sync" in run(*flags, prelude=signal_at(5).replace("os.killpg(0,", "os.kill(os.getpid(),")).out
    assert "warning" not in run(*flags).ok().out

    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and len({file.name for file in files}) == 1
    rows = [row for file in files for row in wandb_records(file)]
    started = next(row.run for row in rows if row.HasField("run"))
    assert (started.project, started.entity, started.display_name, list(started.tags)) == ("p", "e", "n", ["a", "b"])
    assert any(item.key == "batch_size" and item.value_json == "24" for row in rows for item in row.config.update)
    assert not any(item.key in ("detector", "huber_delta") for row in rows for item in row.config.update)
    served = json.loads((tmp_path / "best/config.json").read_text())
    (artifact,) = [row.artifact for row in rows if row.artifact.type == "model"]
    assert {"best", "latest"} <= set(artifact.aliases)
    assert json.loads(artifact.metadata).items() >= {key: served[key] for key in ("scores", "label_names")}.items()
    assert summary(rows).items() >= {f"best/{name}": served["scores"][name] for name in ("top1", "top1_low")}.items()
    logged = history(rows)
    keys = {key for row in logged for key in row}
    assert {"train/images", "val/images", "parameters/classifier.weight", "val/mistakes", "val/confusion_table"} <= keys

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {"train/images", "val/images"} <= set(events.Tags()["images"]) and events.Tags()["histograms"]
    for split, names in (("train", "loss top1 top5 lr images_per_s data_wait"), ("val", "loss top1 top5")):
        for name in names.split():
            key, expected = (
                f"{split}/{name}",
                [(row["step"], row[name]) for row in records(tmp_path, split, timings=True)],
            )
            assert [(row["step"], row[key]) for row in logged if key in row] == expected
            assert [(e.step, pytest.approx(e.value, rel=1e-5)) for e in events.Scalars(key)] == expected


def test_what_a_signalled_wandb_service_dropped_is_sent_again(quick, tmp_path):
    flags = [*quick, "--log-with", "wandb", "--resume", "auto", "--output", tmp_path]
    prelude = END_CHILDREN + signal_at(5).replace("os.killpg(0,", "end_children(); os.kill(os.getpid(),")
    result = run(*flags, prelude=prelude)
    assert result.code == 143 and "Traceback" not in result.text
    run(*flags).ok()
    logged = history(wandb_records(sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))[-1]))
    expected = [(row["step"], row["loss"]) for row in records(tmp_path, "train")]
    assert [(row["step"], row["train/loss"]) for row in logged if "train/loss" in row] == expected


def test_with_no_login_wandb_goes_offline(quick, tmp_path):
    # The mode is left open here, so the server is a closed port on loopback.
    prelude = "import os; del os.environ['WANDB_MODE']"
    environment = {"WANDB_BASE_URL": "http://127.0.0.1:9"}
    result = run(*quick, "--log-with", "wandb", "--output", tmp_path, prelude=prelude, env=environment).ok()
    assert "wandb sync" in result.out and list(tmp_path.glob("wandb/offline-run-*"))


def test_each_fold_of_tags_is_a_tracked_run_with_its_scores_and_tables(on_patches, tmp_path):
    flags = ["--folds", "2", "--log-with", "wandb", "tensorboard", "--log-images", "--output", tmp_path / "cv"]
    assert "The tracker" not in run(*on_patches("multilabel"), *flags).ok().out
    for fold in range(2):
        folder = tmp_path / f"cv/fold-{fold}"
        (file,) = folder.glob("wandb/offline-run-*/*.wandb")
        rows = list(wandb_records(file))
        assert next(row.run for row in rows if row.HasField("run")).display_name == f"cv-fold-{fold}"
        logged = history(rows)
        assert {"val/per_label", "val/mistakes"} <= {key for row in logged for key in row}
        expected = [record["map"] for record in records(folder, "val")]
        assert [row["val/map"] for row in logged if "val/map" in row] == expected
        events = EventAccumulator(str(folder / "tensorboard")).Reload()
        assert [event.value for event in events.Scalars("val/map")] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("command", "members"),
    [("train --folds 2 --resume auto", "fold-"), ("sweep --trials 2 --search lr=1e-3:1e-2 --no-prune", "trial-")],
)
def test_folds_and_trials_share_a_group_with_one_run_for_the_pooled_result(quick, photos, tmp_path, command, members):
    flags = [*command.split(), *quick[1:], "--data", photos / "train", "--epochs", "1", "--log-with", "wandb"]
    assert "W&B:" not in run(*flags, "--output", tmp_path / "many").ok().text
    files = [list(wandb_records(file)) for file in tmp_path.rglob("offline-run-*/*.wandb")]
    runs = {next(row.run for row in rows if row.HasField("run")).display_name: rows for rows in files}
    assert {row.run.run_group for rows in files for row in rows if row.HasField("run")} == {"many"}
    assert len(files) == 3 and sum(name.startswith(f"many-{members}") for name in runs) == 2
    pooled = summary(runs["many-pooled"])
    assert pooled["best/top1_low"] < pooled["best/top1"] < pooled["best/top1_high"]
    if members == "fold-":
        assert pooled["best/top1"] == json.loads((tmp_path / "many/scores.json").read_text())["pooled"]["top1"]


@pytest.mark.parametrize("name", ["team/pets/model-1a:best", "wandb:model-1a:v3"])
def test_a_checkpoint_may_be_an_artifacts_name(trained, photos, name):
    served = f"""
import shutil, types, wandb
def find(name, type):
    assert (name, type) == ({name.removeprefix("wandb:")!r}, "model")
    return types.SimpleNamespace(download=copy)
copy = lambda root: shutil.copytree({str(trained / "best")!r}, root, dirs_exist_ok=True)
wandb.Api = lambda: types.SimpleNamespace(artifact=find)
"""
    flags = ["predict", photos / "val/red", "--checkpoint"]
    assert run(*flags, name, prelude=served).ok().out == run(*flags, trained).ok().out
    run(*flags, "team/pets/other:best", prelude=served).refused("W&B artifact team/pets/other:best")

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
    assert any(row.artifact.type == "model" for row in rows)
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

"""A score says what it was measured on."""

import json
import re
import shutil

import pytest
import yaml
from jobs import assert_same_run, records, run, saved_steps
from pets import rows_of, write_pets, write_table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lockstep
from lockstep.config.commands import EvaluateSettings
from lockstep.config.settings import TrainSettings
from lockstep.data.samples import settle_reading
from lockstep.data.sources.training import open_training_data
from lockstep.engine import scoring
from lockstep.evaluate import evaluate
from lockstep.reporting.page import write_report
from lockstep.support.errors import UsageError

TINY = {"model": "preact_resnet20", "model_kwargs": ["blocks=1", "base_width=4"], "img_size": 16, "batch_size": 8}
TINY |= {"epochs": 1, "workers": 0, "threads": 1, "mixed_precision": "no", "report": False}


def fit(data, output, **changes):
    return lockstep.fit(data=data, output=output, **TINY | changes).path


def scored(checkpoint, data, **options):
    return evaluate(EvaluateSettings(checkpoint=str(checkpoint), data=str(data), workers=0, threads=1, **options))


def counts(checkpoint, data, **options):
    """The scored images, and those of them that were trained on."""
    found = scored(checkpoint, data, **options)
    return found["samples"], found.get("train_overlap", 0)


def config_of(folder):
    return json.loads((folder / "best/config.json").read_text())


def as_first_released(folder, copy):
    config = config_of(folder)
    for key in ("splits", "samples", "skipped", "train_overlap"):
        del config[key]
    if config["holdout"]:
        del config["holdout"]["method"]
    (shutil.copytree(folder / "best", copy) / "config.json").write_text(json.dumps(config))
    return copy


def spoil(files):
    for file in files:
        file.write_bytes(b"junk".ljust(file.stat().st_size))


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    for seed, (split, count) in enumerate({"train": 16, "val": 6, "test": 4}.items()):
        write_pets(folder / split, count, seed)
    return folder


@pytest.fixture
def copied(pets, tmp_path):
    return shutil.copytree(pets, tmp_path / "pets")


@pytest.fixture(scope="module")
def base(pets, tmp_path_factory):
    """Its preprocessing is not its architecture's."""
    changes = {"model": "test_resnet", "model_kwargs": None, "img_size": 24, "mean": 0.2, "std": 0.4, "epochs": 3}
    return fit(pets, tmp_path_factory.mktemp("base") / "run", **changes)


@pytest.fixture(scope="module")
def holding_out(pets, tmp_path_factory):
    return fit(pets, tmp_path_factory.mktemp("holding_out") / "run", val_fraction=0.25, seed=7)


@pytest.fixture(scope="module")
def released(pets, tmp_path_factory):
    """A model folder as the first release wrote it, of a table whose column `is_valid` it passed over."""
    folder = tmp_path_factory.mktemp("released")
    rows = [
        (pets / "train" / path, label, number % 2 == 0) for number, (path, label) in enumerate(rows_of(pets / "train"))
    ]
    table = write_table(folder / "labels.csv", rows, header="path,label,is_valid")
    run_folder = fit(table, folder / "run", val_fraction=0.25, holdout="shuffle", split_column="none", seed=7)
    return as_first_released(run_folder, folder / "model"), table, records(run_folder, "val")[0]["loss"]


def test_overlap_and_skipped_images_stand_beside_the_score_everywhere(copied, tmp_path, messages):
    for number in range(5):
        shutil.copy(copied / f"train/cat/{number}.bmp", copied / f"val/cat/copy{number}.bmp")
    spoil([copied / "val/dog/0.bmp", copied / "val/dog/1.bmp", copied / "train/dog/0.bmp"])
    folder = fit(copied, tmp_path / "run", report=True, log_with="tensorboard")
    said = messages()
    assert re.search(r"warning: Validation overlaps training: 5 of the 23 images", said)
    assert re.search(r"validation .*top1 .*skipped 2  train_overlap 5", said)
    assert re.search(r"Best: .*top1 .*skipped 2  train_overlap 5", said)
    found = scored(folder, copied, json=str(tmp_path / "scores.json"))
    assert re.search(r"val .*top1 .*samples 21  skipped 2  train_overlap 5", messages())
    for stored in (found, json.loads((tmp_path / "scores.json").read_text()), config_of(folder), records(folder)[-1]):
        assert (stored["samples"], stored["skipped"], stored["train_overlap"]) == (21, 2, 5)
    card = (folder / "best/README.md").read_text()
    assert all(row in card for row in ("images | 21 |", "skipped | 2,", "overlap with training | 5 of 21"))
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [events.Scalars(f"val/{name}")[0].value for name in ("skipped", "train_overlap")] == [2, 5]

    marks = "5 of 21 validation samples overlap training; 2 unreadable"
    assert marks in (folder / "report.html").read_text()
    (folder / "findings.json").unlink()
    write_report([folder, shutil.copytree(folder, tmp_path / "other")], tmp_path / "both.html")
    assert marks in (tmp_path / "both.html").read_text().partition('id="comparison"')[2].partition("</table>")[0]


@pytest.mark.parametrize("flags", [{"val_split": "train"}, {"val_data": "train"}], ids=lambda flags: next(iter(flags)))
def test_validating_on_the_training_images_runs_and_is_marked(pets, tmp_path, messages, flags):
    if "val_data" in flags:
        flags = {"val_data": pets / "train"}
    assert records(fit(pets, tmp_path, **flags), "val")[0]["train_overlap"] == 48
    assert "48 of the 48 images" in messages()


def test_a_path_with_two_labels_is_refused_until_one_is_removed(base, copied, tmp_path, messages):
    rows = rows_of(copied / "train", root=copied / "train")
    table = write_table(copied / "train/t.csv", rows + [(f"./{path}", "dog") for path, name in rows if name == "cat"])
    refusal = r"two labels to 16 of its images, such as 'cat' and 'dog' to .*cat/\d+.bmp"
    with pytest.raises(UsageError, match=refusal):
        fit(table, tmp_path / "a")
    with pytest.raises(UsageError, match=refusal):
        scored(base, table)
    with settle_reading():  # as for a run that has begun
        assert records(fit(table, tmp_path / "b", holdout="shuffle"), "val")
    across = [(*row, "train") for row in rows] + [("cat/0.bmp", "dog", "val")]
    with pytest.raises(UsageError, match="two labels to 1 of"):
        fit(write_table(table, across, header="path,label,split"), tmp_path / "a")
    repeated = records(fit(write_table(table, rows * 4), tmp_path / "a"), "val")[0]
    assert repeated["samples"] == 24 and "train_overlap" not in repeated


def test_a_fair_score_has_no_mark_and_its_folder_no_path(base, pets, messages):
    assert "train_overlap" not in records(base, "val")[0] | scored(base, pets)
    assert "warning" not in messages() + (base / "log.txt").read_text()
    assert str(pets.parent) not in (base / "best/config.json").read_text()


def test_evaluate_counts_the_trained_images_wherever_they_lie(base, pets, copied, messages):
    assert counts(base, pets / "train") == (48, 48)
    assert "48 of the 48 images" in messages()
    assert counts(base, pets, split=("train",), max_samples=9) == (9, 9)
    for file in copied.glob("val/*/*"):
        file.rename(copied / "train" / file.parent.name / f"val{file.name}")
    assert counts(base, copied / "train") == (66, 48)
    (copied / "train/fox/3.bmp").rename(copied / "test/fox/renamed.bmp")
    assert counts(base, copied / "test") == (13, 1)


def test_evaluate_scores_the_split_that_the_run_validated_on(pets, copied, tmp_path):
    folder = fit(pets, tmp_path / "run", train_split="val", val_split="test")
    assert scored(folder, pets)["loss"] == pytest.approx(records(folder, "val")[0]["loss"])
    (copied / "test/cat/0.bmp").unlink()
    assert counts(folder, copied) == (11, 0)
    assert counts(folder, copied, split=("val",)) == (18, 18)
    for seed, (split, count) in enumerate({"val": 2, "test": 3}.items(), start=10):
        write_pets(tmp_path / "other" / split, count, seed)
    assert counts(folder, tmp_path / "other") == (6, 0)


def test_evaluate_scores_the_holdout_in_any_layout_and_never_that_of_other_data(holding_out, pets, copied, tmp_path):
    table = write_table(copied / "t.csv", reversed(rows_of(copied / "train", root=copied)))
    for data in (pets, copied / "train", table):
        assert scored(holding_out, data)["loss"] == pytest.approx(records(holding_out, "val")[0]["loss"], rel=1e-4)
    assert counts(holding_out, write_pets(tmp_path / "same_names", 16, seed=9)) == (48, 0)
    shutil.copy(copied / "val/cat/0.bmp", copied / "train/cat/new.bmp")
    assert counts(holding_out, copied / "train") == (49, 36)


def test_evaluate_reads_the_runs_own_data_with_the_runs_options(pets, tmp_path, messages):
    rows = [(pets / "train" / path, "wild" if name == "fox" else "pet", name) for path, name in rows_of(pets / "train")]
    table = write_table(tmp_path / "t.csv", rows, header="path,label,kind")
    folder = fit(table, tmp_path / "run", label_column="kind")
    assert scored(folder, table)["loss"] == pytest.approx(records(folder, "val")[0]["loss"])
    assert "as the run read it: --label-column kind" in messages()
    assert counts(folder, table, split=("all",)) == (48, 42)
    messages()
    assert counts(
        folder, write_table(tmp_path / "other.csv", [(pets / "val" / a, b) for a, b in rows_of(pets / "val")])
    ) == (18, 0)
    assert counts(folder, pets / "val") == (18, 0)
    assert "label-column" not in messages()


def test_evaluate_finds_the_holdout_of_a_released_model(released, base, pets, tmp_path, messages):
    model, table, loss = released
    found = scored(model, table)
    assert (found["samples"], found["loss"]) == (12, pytest.approx(loss))
    assert counts(model, table, split=("all",)) == (48, 36)
    messages()
    assert scored(as_first_released(base, tmp_path / "model"), pets / "train")["marks"] == ["unknown_overlap"]
    assert "does not record what it trained on" in messages()


def test_fine_tuning_keeps_the_holdout_of_the_initial_model(holding_out, copied, tmp_path, messages):
    shutil.copy(copied / "val/cat/0.bmp", copied / "train/cat/new.bmp")
    folder = fit(copied / "train", tmp_path / "run", initial_checkpoint=holding_out, val_fraction=0.25, seed=1)
    assert "train_overlap" not in records(folder, "val")[0] and "overlap" not in messages()
    assert yaml.safe_load((folder / "config.yaml").read_text())["holdout_seed"] == 7


def held(data, **options):
    settings = TrainSettings(data=str(data), val_fraction=0.25, **options)
    val = open_training_data(settings, settings, settings.seed).val
    return {val.read(index) for index in range(len(val))}


def test_what_the_initial_model_trained_on_is_marked_even_after_it_is_gone(holding_out, pets, tmp_path, messages):
    expected = len(held(pets, seed=1) - held(pets, seed=7))
    initial = shutil.copytree(holding_out / "best", tmp_path / "initial")
    changes = {
        "initial_checkpoint": initial / "model.safetensors",
        "val_fraction": 0.25,
        "holdout_seed": 1,
        "epochs": 2,
    }
    whole = fit(pets, tmp_path / "whole", **changes)
    assert re.search(f"{expected} of the 12 images .* initial model trained on.*--holdout-seed 7", messages())
    assert [record["train_overlap"] for record in records(whole, "val")] == [expected] * 2
    assert counts(whole, pets) == (12, expected)
    fit(pets, tmp_path / "resumed", callbacks=[lambda _: True], **changes)
    shutil.rmtree(initial)
    assert_same_run(whole, fit(pets, tmp_path / "resumed", resume="auto", **changes))


def test_fine_tuning_a_released_model_warns_and_its_advice_holds(released, tmp_path, messages):
    model, table, _ = released
    changes = {"initial_checkpoint": model, "split_column": "none"}
    assert "train_overlap" not in records(fit(table, tmp_path / "same", val_fraction=0.25, **changes), "val")[0]
    expected = len(
        held(table, seed=7, split_column="none") - held(table, seed=7, split_column="none", holdout="shuffle")
    )
    by_hash = fit(table, tmp_path / "a", val_fraction=0.25, holdout="hash", **changes)
    assert records(by_hash, "val")[0]["train_overlap"] == expected
    advice = re.search(r"that model's holdout is (.*)\.", messages())[1].split()
    advised = {name[2:].replace("-", "_"): value for name, value in zip(advice[::2], advice[1::2], strict=True)}
    assert "train_overlap" not in records(fit(table, tmp_path / "b", **changes, **advised), "val")[0]
    # A config.yaml of format 1 has no holdout seed, and took its holdout from its own seed.
    (tmp_path / "config.yaml").write_text("format_version: 1\nthreads: 1\nval_batch_size: 8\nseed: 3\n")
    repeated = fit(table, tmp_path / "c", config=tmp_path / "config.yaml", **changes)
    assert config_of(repeated)["holdout"]["seed"] == 3


@pytest.mark.parametrize("cache", ["raw", "off"])
def test_unreadable_validation_images_stop_a_run_before_it_starts(copied, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(scoring, "_TRIED_FIRST", 6)
    spoil(sorted(copied.glob("val/*/*"))[1:])
    with pytest.raises(UsageError, match=r"17 of the 18 .* --max-unreadable 0.1: .*cat/1.bmp.* --max-unreadable 1\."):
        fit(copied, tmp_path / "run", cache=cache)
    assert not (tmp_path / "run/metrics.jsonl").exists()
    config = config_of(fit(copied, tmp_path / "run", cache=cache, max_unreadable=1))
    assert (config["samples"], config["skipped"]) == (1, 17)


def test_images_that_break_later_stop_a_run_with_its_work_saved(copied, tmp_path):
    def damage(_):
        spoil(sorted(copied.glob("val/*/*"))[:3])

    before = {file: file.read_bytes() for file in copied.glob("val/*/*")}
    with pytest.raises(UsageError, match="3 of the 18"):
        fit(copied, tmp_path / "run", cache="off", callbacks=[damage])
    assert saved_steps(tmp_path / "run") == [6] and not (tmp_path / "run/best").exists()
    for file, content in before.items():
        file.write_bytes(content)
    assert records(fit(copied, tmp_path / "run", resume="auto"), "val")[0]["samples"] == 18


def test_evaluate_allows_two_unreadable_files_or_the_given_share(base, copied, tmp_path):
    files = sorted(copied.glob("val/*/*"), key=lambda file: file.name)  # one of each class in turn
    spoil(files[:2])
    assert scored(base, copied, max_unreadable=0)["skipped"] == 2
    spoil(files[:3])
    with pytest.raises(UsageError, match=r"--max-unreadable 0\.1"):
        scored(base, copied, json=str(tmp_path / "scores.json"))
    assert not (tmp_path / "scores.json").exists()
    assert scored(base, copied, max_unreadable=3 / 18)["skipped"] == 3
    spoil(sorted(copied.glob("val/fox/*"))[:4])
    with pytest.raises(UsageError, match=r"4 of the 6 images to score of the class fox .* --max-unreadable 1"):
        scored(base, copied, max_unreadable=0.5)


@pytest.mark.parametrize("cache", ["raw", "off"])
def test_a_class_with_no_readable_training_image_is_refused(copied, tmp_path, cache):
    files = sorted(copied.glob("train/fox/*"))
    last = files[-1].read_bytes()
    spoil(files)
    with pytest.raises(UsageError, match=r"cannot be learned: fox\. .* --max-unreadable 1"):
        fit(copied, tmp_path / "a", cache=cache)
    if cache == "off":
        files[-1].write_bytes(last)
        with pytest.raises(UsageError, match=r"15 of the 16 training images of the class fox .* --max-unreadable 1"):
            fit(copied, tmp_path / "b", cache=cache)
    assert records(fit(copied, tmp_path / "a", cache=cache, max_unreadable=1), "val")


def test_a_class_map_may_rename_a_models_classes_but_not_reorder_them(base, pets, tmp_path):
    names = tmp_path / "names.txt"
    for text in ("fox\ndog\ncat", "0,Dog\n1,Cat\n2,Fox", "kitten\nfox\npuppy"):
        names.write_text(text)
        with pytest.raises(UsageError, match=r"--class-map .* Its order is cat, dog, fox"):
            scored(base, pets, class_map=str(names))
    names.write_text("cat\ndog\nfox")
    expected = scored(base, pets)["loss"]
    assert scored(base, pets, class_map=str(names))["loss"] == expected

    numbered = shutil.copytree(base / "best", tmp_path / "numbered")
    (numbered / "config.json").write_text(json.dumps(config_of(base) | {"label_names": ["0", "1", "2"]}))
    assert scored(numbered, pets, class_map=str(names))["loss"] == expected


def test_a_weights_file_uses_the_config_beside_it(base, pets, tmp_path, messages):
    expected = scored(base, pets)["loss"]
    (tmp_path / "names.txt").write_text("cat\ndog\nfox")
    named = {"model": "test_resnet", "num_classes": 3, "class_map": str(tmp_path / "names.txt")}
    messages()
    for options in ({}, {"model": "test_resnet"}, named):
        assert scored(base / "best/model.safetensors", pets, **options)["loss"] == expected
        assert "input: 24 x 24 px" in messages()
    in_checkpoint = base / f"checkpoints/step-{saved_steps(base)[-1]:08d}/best.model.safetensors"
    highest = json.loads(in_checkpoint.with_name("best.config.json").read_text())["scores"]["loss"]
    assert scored(in_checkpoint, pets, model="test_resnet")["loss"] == pytest.approx(highest)

    alone = shutil.copy(base / "best/model.safetensors", tmp_path / "other.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "num_classes": 3}))
    with pytest.raises(UsageError, match=r"describes another model.* --img-size"):
        scored(alone, pets, **named)


def test_predict_says_its_input_size_beside_its_table(base, pets):
    weights = ["--model", "test_resnet", "--checkpoint", base / "best/model.safetensors"]
    result = run("predict", *weights, pets / "val/fox/0.bmp").ok()
    assert "input: 24 x 24 px" in result.err and "fox" in result.out.split()


def test_grounding_has_the_same_marks_and_limit(grounding, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "scenes") / "refs.json"
    splits = json.loads(data.read_text())
    splits["mixed"] = splits["train"][:4] + splits["testA"]  # a photo has four entries, and training's two phrases each
    data.write_text(json.dumps(splits))
    flags = [
        "--data",
        data,
        "--epochs",
        "1",
        "--max-samples",
        "32",
        "--val-split",
        "mixed",
        "--output",
        tmp_path / "run",
    ]
    assert "1 of the 6 images" in run(*grounding, *flags).ok().out
    assert records(tmp_path / "run", "val")[0]["train_overlap"] == 8
    command = ["evaluate", "--checkpoint", tmp_path / "run", "--data", data, "--model-code", grounding[-3]]
    assert re.search(r"mixed .* samples 28  skipped 0  train_overlap 8", run(*command).ok().out)
    spoil(sorted(data.parent.glob("val-*"))[:3])
    run(*command, "--split", "val").refused("12 of the 100", "--max-unreadable")

"""Empty values are refused and ~ is the home folder, in flags, recipes and Python."""

import json
import shutil

import pytest
import yaml
from extremes import SETTINGS, types_in
from jobs import ROOT, records, run

import lockstep
from lockstep.config.fields import settings_of
from lockstep.config.parsing import parse_flags, parse_mapping
from lockstep.config.recipe import apply_recipe
from lockstep.config.settings import TrainSettings
from lockstep.formats import checkpoints
from lockstep.support.errors import UsageError

STORED = ROOT / "tests/stored/format-1"
EMPTY_AT_RELEASE = ("val_data", "class_map", "label_column", "image_column", "initial_checkpoint", "upload_to", "aa")
# Every other text is a path, so a new one has to be marked or be listed here.
NOT_PATHS = {"exclude", "label_pattern", "label_values"}
NOT_PATHS |= {"bce_pos_weight", "eval_metric", "label_separator", "group_column", "fold_column"}
NOT_PATHS |= {"task", "max_time", "opt", "freeze", "model_kwargs", "opt_kwargs", "class_weights", "aa", "text", "note"}
NOT_PATHS |= {"image_column", "label_column", "split_column", "train_split", "val_split", "split", "transform", "loss"}
NOT_PATHS |= {"endpoint_url", "upload_to", "wandb_project", "wandb_entity", "wandb_name", "wandb_tags"}
NOT_PATHS |= {"gp", "search", "action", "by", "wandb_group", "repo", "patterns"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.mark.parametrize("command", SETTINGS)
def test_the_home_folder_is_found_in_every_path_and_in_nothing_else(command, home):
    for name, setting in settings_of(SETTINGS[command]).items():
        if str in types_in(setting.kind) and (setting.is_flag or setting.is_positional):
            argv = ["~/new"] if setting.is_positional else [f"{setting.spelling}=~/new"]
            expected = "~/new" if name in NOT_PATHS else f"{home}/new"
            assert parse_flags(SETTINGS[command], argv, command)[name] in (expected, (expected,)), name


def test_recipes_and_keywords_find_it_too(home):
    (home / "r.yaml").write_text("output: ~/run\ncache_dir: ~/cache\nnote: ~/run\n")
    values = apply_recipe(TrainSettings, parse_mapping(TrainSettings, {"config": "~/r.yaml"}, "fit()"))
    assert values == {"output": f"{home}/run", "cache_dir": f"{home}/cache", "note": "~/run"}


def test_evaluate_reads_and_writes_under_it(home, tmp_path):
    shutil.copytree(STORED / "best", home / "model")
    flags = ["--checkpoint=~/model", "--json=~/new/scores.json", "--max-samples", "10"]
    run("evaluate", *flags, cwd=tmp_path).ok()
    assert json.loads((home / "new/scores.json").read_text())["samples"] == 10
    assert not (tmp_path / "~").exists()
    assert len(lockstep.load("~/model").classes) == 10


def test_a_name_may_start_with_a_tilde_but_an_unknown_users_home_is_refused(tmp_path):
    assert parse_flags(TrainSettings, ["--output=~draft"], "train") == {"output": f"{tmp_path}/~draft"}
    with pytest.raises(UsageError, match="--output ~runs/a starts with ~runs, which is no user's home"):
        parse_flags(TrainSettings, ["--output=~runs/a"], "train")
    (tmp_path / "~runs").mkdir()
    assert parse_flags(TrainSettings, ["--output=~runs/a"], "train") == {"output": f"{tmp_path}/~runs/a"}


@pytest.mark.parametrize("text", ["", " ", "\t\n"])
def test_an_empty_value_is_refused_wherever_it_comes_from(text, tmp_path):
    (tmp_path / "r.yaml").write_text(yaml.safe_dump({"data": text}))
    refusals = {
        "--val-data is empty": lambda: parse_flags(TrainSettings, ["--val-data", text], "train"),
        "--freeze is empty": lambda: parse_flags(TrainSettings, ["--freeze", "fc", text], "train"),
        "--tta takes true, false or no value": lambda: parse_flags(TrainSettings, ["--tta", text], "train"),
        "One of the runs is empty": lambda: parse_flags(SETTINGS["report"], ["a", text], "report"),
        "r.yaml: --data is empty": lambda: apply_recipe(TrainSettings, {"config": "r.yaml"}),
        r"fit\(\): --data is empty": lambda: lockstep.fit(data=text),
        r"load\(\): --checkpoint is empty": lambda: lockstep.load(text),
        r"load\(\): --model-code is empty": lambda: lockstep.load(STORED, model_code=text),
    }
    for message, action in refusals.items():
        with pytest.raises(UsageError, match=message):
            action()
    assert parse_flags(TrainSettings, ["--note", text], "train") == {"note": text}


@pytest.mark.parametrize(
    ("value", "words"),
    [("a\0b", "NUL"), ("\ud800", "no path can"), ("a" * 256, "a name of 256 bytes"), ("a/" * 3000, "6,000 bytes long")],
    ids=range(4),
)
def test_what_no_file_can_be_called_is_refused(value, words):
    with pytest.raises(UsageError, match=f"--data .*{words}"):
        lockstep.fit(data=value)


@pytest.mark.parametrize("value", [None, 3, 10**5000], ids=range(3))
def test_load_and_fit_name_an_argument_of_the_wrong_kind(value):
    with pytest.raises(UsageError, match="--checkpoint takes a path"):
        lockstep.load(value)
    with pytest.raises(UsageError, match=r"callbacks\[0\] takes a function"):
        lockstep.fit(callbacks=[value])


def test_a_stored_config_with_empty_values_means_what_it_did(tmp_path):
    stored = yaml.safe_load((STORED / "config.yaml").read_text())
    stored |= dict.fromkeys(EMPTY_AT_RELEASE, "") | {"wandb_project": ""}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    untouched = apply_recipe(TrainSettings, {"config": str(STORED / "config.yaml")})
    opened = apply_recipe(TrainSettings, {"config": "config.yaml"})
    assert TrainSettings(**opened) == TrainSettings(**untouched | {"wandb_project": "uncategorized"})


def test_a_stored_checkpoint_with_empty_values_continues(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    checkpoint = folder / "checkpoints/step-00000006"
    state = json.loads((checkpoint / "state.json").read_text())
    for part in ("settings", "given"):
        state[part] |= dict.fromkeys(EMPTY_AT_RELEASE, "")
    (checkpoint / "state.json").write_text(json.dumps(state))
    (checkpoint / "manifest.json").unlink()
    checkpoints.seal(checkpoint, step=6, score=None)

    assert "at step 6 of 8" in run("train", "--resume", "auto", "--output", folder).ok().out
    expected = json.loads((STORED.parent / "format-1-continued.json").read_text())
    assert records(folder, "val")[-1]["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    assert yaml.safe_load((folder / "config.yaml").read_text())["label_column"] is None

import json
import shutil

import pytest
import yaml
from jobs import ROOT, assert_same_run, run, saved_steps

RECIPE = {
    "model": "preact_resnet20",
    "model_kwargs": ["blocks=1"],
    "img_size": 16,
    "max_samples": 32,
    "batch_size": 16,
    "epochs": 2,
    "lr": 0.002,
    "smoothing": 0.2,
    "clip_grad": 5,
    "threads": 1,
    "keep_checkpoints": 2,
    "report": False,
}


def train(*flags, bundled, folder, **options):
    """Runs an installation whose bundled recipes are `bundled`."""
    recipes = folder.parent / "recipes"
    recipes.mkdir(exist_ok=True)
    for name, values in bundled.items():
        (recipes / f"{name}.yaml").write_text(yaml.safe_dump(values))
    prelude = f"""
import pathlib, lockstep.config.recipe
recipes = {{path.stem: path for path in pathlib.Path({str(recipes)!r}).iterdir()}}
lockstep.config.recipe.list_bundled = lambda _: recipes
"""
    return run("train.py", *flags, "--output", folder, "--resume", "auto", prelude=prelude, **options)


def state(folder):
    return json.loads((folder / f"checkpoints/step-{saved_steps(folder)[-1]:08d}/state.json").read_text())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe") / "run"
    train("--config", "small", bundled={"small": RECIPE}, folder=folder).ok()
    return folder


@pytest.fixture
def half(whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/step-00000004")
    return folder


def test_the_same_command_continues_a_run_whose_recipe_has_changed(whole, half):
    upgraded = RECIPE | {"lr": 0.1, "epochs": 3, "smoothing": 0.0, "mixup": 1.0, "data": "moved"}
    del upgraded["clip_grad"]
    result = train("--config", "small", bundled={"small": upgraded}, folder=half).ok()
    assert "--lr 0.002 (the recipe has 0.1)" in result.text
    assert "--model" not in result.text
    assert_same_run(whole, half)
    assert state(half)["given"] == state(whole)["given"] | {"output": str(half)}


def test_every_process_keeps_the_values(half):
    upgraded = RECIPE | {"data": "moved"}
    train("--config", "small", bundled={"small": upgraded}, folder=half, processes=2).ok()
    assert state(half)["settings"]["data"] == "digits"


def test_flags_are_still_applied_or_refused(half):
    upgraded = {"small": RECIPE | {"lr": 0.1, "smoothing": 0.0, "epochs": 3}}
    train("--config", "small", "--smoothing", "0", bundled=upgraded, folder=half).refused("--smoothing from 0.2 to 0")
    train("--config", "small", "--lr", "0.1", bundled=upgraded, folder=half).ok()
    assert state(half)["settings"]["lr"] == 0.1
    assert state(half)["settings"]["epochs"] == 2


def test_a_file_of_the_user_counts_as_flags(half, tmp_path):
    file = tmp_path / "small"  # it hides the bundled recipe of that name
    file.write_text(yaml.safe_dump(RECIPE | {"smoothing": 0.0}))
    train("--config", "small", bundled={"small": RECIPE}, folder=half, cwd=tmp_path).refused("--smoothing")
    file.write_text(yaml.safe_dump(RECIPE | {"epochs": 3}))
    train("--config", file, bundled={}, folder=half).ok()
    assert saved_steps(half)[-1] == 6
    assert state(half)["recipe"] == "small"


def test_another_bundled_recipe_counts_as_flags(half):
    train("--config", "other", bundled={"other": RECIPE | {"smoothing": 0.0}}, folder=half).refused("--smoothing")
    train("--config", "other", bundled={"other": RECIPE | {"epochs": 3}}, folder=half).ok()
    assert saved_steps(half)[-1] == 6
    assert state(half)["recipe"] == "other"


def test_a_recipe_counts_as_flags_for_a_run_that_began_with_none(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    train("--config", "small", bundled={"small": RECIPE}, folder=folder).refused("--model from test_efficientnet")


def test_a_checkpoint_that_names_no_recipe_keeps_its_values(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    result = train("--config", "small", bundled={"small": RECIPE}, folder=folder).ok()
    assert "--smoothing 0.1 (the recipe has 0.2)" in result.text
    assert saved_steps(folder) == [8]
    assert state(folder)["settings"]["lr"] == 0.0018
    assert "recipe" not in state(folder)

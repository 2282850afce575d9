"""Settings are frozen, describe themselves, and are checked by type."""

import ast
import dataclasses
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from jobs import ROOT

from lockstep.config import commands, settings
from lockstep.config.checks import check_training
from lockstep.config.fields import Follows, ReplacedBy, YieldsTo, flag, settings_of
from lockstep.config.parsing import parse_flags, parse_mapping
from lockstep.config.recipe import apply_recipe
from lockstep.config.settings import Resolved, TrainSettings
from lockstep.config.task_kinds import TASK_KINDS
from lockstep.support.errors import UsageError

SOURCES = sorted((ROOT / "src/lockstep").rglob("*.py"))
GROUPS = {
    value for module in (settings, commands) for value in vars(module).values() if dataclasses.is_dataclass(value)
}


def test_no_settings_object_can_be_written_to():
    groups = [group for group in GROUPS if isinstance(group, type)]
    assert len(groups) > 25 and all(group.__dataclass_params__.frozen for group in groups)
    ways_around = re.compile(r"vars\(\w+\)(\.update|\.pop|\.setdefault| \|=|\[.*\] =)|__setattr__|__dict__")
    assert [path.name for path in SOURCES if ways_around.search(path.read_text())] == []


def test_resolved_settings_cannot_be_left_open():
    with pytest.raises(TypeError, match="epochs"):
        Resolved()


def test_only_a_task_and_its_row_know_its_name():
    def names_in(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        return {node.value for node in nodes if isinstance(node, ast.Constant)} & TASK_KINDS.keys()

    knowing = {str(path.relative_to(ROOT / "src/lockstep")) for path in SOURCES if names_in(path)}
    # settings.py has the default, and each task writes its name into its model folders.
    assert knowing == {
        "config/task_kinds.py",
        "config/settings.py",
        "formats/migrations.py",
        "tasks/images/objectives/single_label.py",
        "tasks/images/objectives/multi_label.py",
        "tasks/images/objectives/regression.py",
        "tasks/grounding/task.py",
    }
    assert "settings.task ==" not in (ROOT / "src/lockstep/reporting/templates/page.html.jinja").read_text()
    for path in (ROOT / "src/lockstep/engine").rglob("*.py"):
        assert not re.search(r"grounding|classification|refclip", path.read_text(), re.IGNORECASE), path


def test_marks_and_rows_name_real_settings():
    known = settings_of(TrainSettings)
    named = {name for kind in TASK_KINDS.values() for name in (*kind.flags, *kind.required, kind.named_after)}
    for setting in known.values():
        named |= {mark.leader for mark in setting.marks if isinstance(mark, Follows)}
        named |= {mark.keyword for mark in setting.marks if isinstance(mark, ReplacedBy)}
        named |= {name for mark in setting.marks if isinstance(mark, YieldsTo) for name in mark.rivals}
    assert named <= known.keys()


@pytest.mark.parametrize(
    ("name", "value", "typed"),
    [
        ("epochs", "3", "3"),
        ("epochs", np.int64(3), "3"),
        ("epochs", [3], "3"),
        ("lr", np.float32(0.5), "0.5"),
        ("lr", "None", "None"),
        ("max_time", 90, "90"),
        ("note", 5, "5"),
        ("data", Path("a/b"), "a/b"),
        ("data", "caf\udce9", "caf\udce9"),
        ("color_jitter", 0.4, "0.4"),
        ("scale", [0.5, 1], "0.5 1"),
        ("log_with", "wandb", "wandb"),
        ("class_weights", (1, 2.5), "1 2.5"),
        ("opt_kwargs", {"amsgrad": True, "kind": "x"}, "amsgrad=True kind='x'"),
        ("grad_accum_steps", "2", "2"),
        ("grad_accum_steps", "auto", "auto"),
        ("pretrained", "Yes", "yes"),
        ("report", 0, "0"),
    ],
)
def test_a_keyword_means_what_its_flag_does(name, value, typed):
    by_keyword = parse_mapping(TrainSettings, {name: value}, "fit()")
    assert repr(by_keyword) == repr(parse_flags(TrainSettings, [flag(name), *typed.split()], "train"))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"epochs": True}, "--epochs takes INT, and got True"),
        ({"scale": 0.5}, "--scale takes [FLOAT, FLOAT], and got 0.5"),
        ({"crop": "random"}, "--crop takes resized, pad or center, and got 'random'"),
        ({"opt": ["sgd", "adam"]}, "--opt takes STR"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(values, words):
    with pytest.raises(UsageError, match=re.escape(f"fit(): {words}")):
        parse_mapping(TrainSettings, values, "fit()")


def test_a_stored_run_gets_the_former_values_of_its_own_task_alone(tmp_path):
    first = apply_recipe(TrainSettings, {"config": str(ROOT / "tests/stored/format-1/config.yaml")})
    assert (first["max_unreadable"], first["holdout"], first["holdout_seed"]) == (1, "shuffle", first["seed"])
    stored = "format_version: 1\nthreads: 1\nval_batch_size: 8\ntask: grounding\ndetector: x\ndata: x.json\n"
    (tmp_path / "config.yaml").write_text(stored)
    values = apply_recipe(TrainSettings, {"config": str(tmp_path / "config.yaml")})
    assert values["max_unreadable"] == 1 and "re_noise" not in values
    with pytest.raises(UsageError, match="--re-noise is for classification"):
        check_training(TrainSettings(**values, re_noise="image"))


def test_the_keywords_that_editors_show_are_current():
    expected = runpy.run_path(str(ROOT / "docs/generate_flags.py"))["keywords"]()
    assert (ROOT / "src/lockstep/config/keywords.py").read_text() == expected, "run python docs/generate_flags.py"

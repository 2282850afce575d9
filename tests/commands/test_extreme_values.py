"""Every flag of every command is given empty, negative, huge and NaN values, and none ends in a traceback.

All are parsed. Of those that are accepted, a seeded sample reaches a real run, or with LOCKSTEP_FLAG_CHECK=1 each one.
"""

import collections
import functools
import os
import random
import shutil

import pytest
from capped import TIMED_OUT, run_capped
from extremes import (
    EMPTY,
    NOT_FINITE,
    SEED,
    SETTINGS,
    cases,
    check_before_the_work,
    is_for_grounding,
    is_numeric,
)
from jobs import ROOT, run

from lockstep.config.fields import Mark
from lockstep.config.task_kinds import task_kind
from lockstep.support.errors import UsageError

IS_WHOLE_CHECK = bool(os.environ.get("LOCKSTEP_FLAG_CHECK"))
SAMPLED_SHARE = 0.03
MOST_STARTED = 8  # threads or workers, for real
GROUNDING = "--task grounding --detector shapes --candidates 4 --text-width 16 --attention-layers 1 --max-samples 8"
TRAINING = "--epochs 1 --batch-size 8 --threads 1 --workers 0 --no-report"
PICKING = "--count 2 --output picks.csv"
# Without these, a setting would do nothing, or a run would not end.
COMPANIONS = {
    "epochs": "--early-stop 1 --lr 0",
    "train_list": "--data None",
    "scale ratio": "--crop resized",
    "pad_mode": "--crop pad",
    "remode recount re_scale re_ratio re_noise": "--reprob 1",
    "re_value": "--reprob 1 --remode const",
    "dual_cutout": "--cutout 8",
    "mixup_prob mixup_switch_prob mixup_off_epoch": "--mixup 1 --cutmix 1",
    "momentum": "--opt sgd",
    "lr weight_decay": "--opt lion --warmup-epochs 0",  # unlike a fused one, it hands its numbers to tensors
    "loss_scale": "--mixed-precision fp16",
    "model_ema_decay": "--model-ema",
    "warmup_lr": "--warmup-epochs 1",
    "decay_epochs decay_rate": "--sched exponential --epochs 3",
    "decay_milestones": "--sched multistep",
    "progressive_size": "--epochs 2",
    "jsd_loss resplit split_bn": "--aug-splits 2",
    "bce_sum bce_target_thresh": "--bce-loss",
    "clip_mode": "--clip-grad 1",
    "lr_base_size lr_base_scale": "--lr-base 0.1",
    "lr_cycle_mul lr_cycle_decay": "--lr-cycle-limit 2 --early-stop 1",
    "lr_cycle_limit cooldown_epochs": "--early-stop 1 --lr 0",
    "epoch_repeats": "--max-time 8",
    "lr_noise_pct lr_noise_std": "--lr-noise 0",
    "patience_epochs": "--sched plateau",
    "layer_decay_no_opt_scale": "--layer-decay 0.5",
}


def companions(case):
    found = [flags for names, flags in COMPANIONS.items() if case.setting.name in names.split()]
    return " ".join(found).split()


@functools.cache
def refusals(command):
    """By case, the message, or None where the value is accepted."""
    found = {}
    for case in cases(command):
        grounding = command == "train" and is_for_grounding(case.setting)
        task = [*GROUNDING.split()[:4], "--data", "refs.json"] if grounding else []
        try:
            check_before_the_work(command, [*task, *companions(case), *case.argv])
            found[case] = None
        except UsageError as error:
            found[case] = str(error)
    return found


@pytest.mark.parametrize("command", SETTINGS)
def test_a_refusal_is_short_and_names_the_flag(command):
    def is_named(setting, message):
        return setting.spelling in message or setting.name in message

    refused = {case: message for case, message in refusals(command).items() if message}
    assert {case.setting for case in refused} == {
        case.setting for case in cases(command) if case.setting.name != "note"
    }
    assert [(str(case), message) for case, message in refused.items() if not is_named(case.setting, message)] == []
    assert [str(case) for case, message in refused.items() if len(message) > 600] == []


@pytest.mark.parametrize("command", SETTINGS)
def test_nothing_empty_and_no_number_that_is_not_finite_is_accepted(command):
    accepted = [case for case, message in refusals(command).items() if not message]
    empty = [case for case in accepted if set(case.words) & set(EMPTY)]
    assert [str(case) for case in empty if Mark.FREE_TEXT not in case.setting.marks] == []
    assert [str(case) for case in accepted if is_numeric(case.setting) and set(case.words) & set(NOT_FINITE)] == []


@pytest.fixture(scope="module")
def bases(tmp_path_factory, make_images, scenes):
    """By task and command, a command line that works."""
    folder = tmp_path_factory.mktemp("extremes")
    data = folder / "photos"
    make_images(data / "train", 18, seed=0)
    make_images(data / "val", 6, seed=1)
    make_images(folder / "new", 6, seed=2)
    code = ["--model-code", ROOT / "tests/scenes.py"]
    annotations = ["--data", scenes / "refs.json", *code]
    classify = ["--model", "test_resnet", "--img-size", 32, "--data", data, *TRAINING.split()]
    ground = [*GROUNDING.split(), *annotations, *TRAINING.split()]
    run("train", *classify, "--output", folder / "classifier").ok()
    run("train", *ground, "--output", folder / "grounder").ok()
    photo = shutil.copy(scenes / "val-0.png", folder)
    return {
        ("classification", "train"): classify,
        ("classification", "evaluate"): ["--checkpoint", folder / "classifier", "--data", data],
        ("classification", "predict"): ["--checkpoint", folder / "classifier", "--data", data / "val"],
        ("classification", "embed"): ["--checkpoint", folder / "classifier", "--data", data, "--output", "f.npy"],
        ("classification", "pick"): ["--checkpoint", folder / "classifier", "--data", folder / "new", *PICKING.split()],
        ("classification", "check"): ["--data", data],
        ("classification", "report"): ["--output", "report.html"],
        ("classification", "export"): ["--checkpoint", folder / "classifier"],
        ("classification", "compare"): ["--data", data],
        ("classification", "push"): ["--checkpoint", data, "--repo", "a/b"],  # no model, so nothing is sent
        ("classification", "models"): [],
        ("classification", "from-timm"): [],
        ("classification", "sweep"): [*classify, "--output", "sweep", "--trials", 1, "--max-time", 10],
        ("classification", "pack"): ["--data", data, "--output", "shards"],
        ("classification", "cache"): ["prune", "--cache-dir", "cache"],
        ("grounding", "train"): ground,
        ("grounding", "evaluate"): ["--checkpoint", folder / "grounder", *annotations, "--max-samples", 8],
        ("grounding", "predict"): ["--checkpoint", folder / "grounder", *code, "--data", photo, "--text", "red disc"],
    }


def command_line(task, case, bases):
    argv = [case.command, *bases[task, case.command], *companions(case), *case.argv]
    if case.setting.name in ("threads", "workers"):
        return [*argv, case.setting.spelling, min(int(case.words[0]), MOST_STARTED)]
    if case.command == "from-timm" and not case.setting.is_positional:
        return [*argv, "--", "photos"]
    if case.command == "report" and not case.setting.is_positional:
        return [*argv, bases[task, "export"][1]]
    if case.command == "compare" and not case.setting.is_positional:
        return [argv[0], *[bases[task, "export"][1]] * 2, *argv[1:]]
    return argv


def is_message(result):
    if "Traceback" in result.text:
        return False
    return result.code in (0, 75, TIMED_OUT) or (result.code in (1, 2) and "error: " in result.err)


def is_chosen(task, case):
    if case.command == "train" and not task_kind(task).takes(case.setting.name):
        return False
    return IS_WHOLE_CHECK or random.Random(f"{SEED} {task} {case}").random() < SAMPLED_SHARE


def test_no_accepted_value_ends_in_a_traceback(bases):
    assert {command for _, command in bases} == SETTINGS.keys()
    chosen = [
        (task, case)
        for task, command in bases
        for case, message in refusals(command).items()
        if not message and is_chosen(task, case)
    ]
    faults = []
    codes = collections.Counter()
    for (task, case), result in zip(chosen, run_capped([command_line(*pair, bases) for pair in chosen]), strict=True):
        codes[result.code] += 1
        print(f"{task} {case} -> {result.code}: {result.err[-300:].strip()}", flush=True)
        if not is_message(result):
            faults.append(f"{task} {case} -> {result.code}\n{result.err[-1500:]}")
    print(f"{sum(len(refusals(command)) for command in SETTINGS)} parsed, {len(chosen)} run: {dict(codes)}")
    assert not faults, "\n\n".join(faults)
    assert codes[0] and codes[2]  # the command lines work, and the values reach them

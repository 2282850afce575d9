"""Numbers that are in range and cannot work are named, and the advice that comes with them is right."""

import pytest
import timm.optim
import torch
from capped import run_capped
from jobs import ROOT, run

from lockstep.config.settings import TrainSettings
from lockstep.engine.optimization import create_optimizer
from lockstep.support.errors import UsageError

GROWING = "--sched exponential --decay-epochs 0.001 --epochs 3"
ERASING = "--reprob 1 --remode const"
# The mistake, its exit code and message, and the flags after following that message.
MISTAKES = [
    ("--opt-betas 0.9", 2, "takes 2 numbers as --opt-betas, such as 0.9 0.999", "--opt-betas 0.9 0.999"),
    ("--opt-kwargs betas=(0.9,)", 2, "--opt-kwargs", "--opt-kwargs betas=(0.9,0.99)"),
    ("--opt lion --opt-kwargs betas=(0.9,0.9,0.9)", 2, "cannot make an update", "--opt lion"),
    ("--opt lion --lr 1e38 --weight-decay 1e38 --warmup-epochs 0", 1, "--weight-decay", "--opt lion"),
    (f"{GROWING} --decay-rate 1e300", 2, "Give a factor below 1, such as 0.1", f"{GROWING} --decay-rate 0.1"),
    ("--sched cyclic --decay-epochs 1e-320 --epochs 3", 2, "--decay-epochs", "--sched cyclic --decay-epochs 1"),
    ("--pad 20000", 2, "such as --pad 4", "--pad 4"),
    ("--crop-pct 0.001", 2, "--crop-pct 0.001 would enlarge each image to 32,000 px", "--crop-pct 0.875"),
    ("--img-size 65536", 2, "One image of --img-size 65536 needs at least 64.4 GB", "--img-size 40"),
    ("--model resnet18 --num-classes 2000000", 2, "--num-classes", "--model resnet18 --num-classes 20"),
    (f"{ERASING} --re-value 1e38", 1, "Remove --re-value", ERASING),
    ("--std 1e-38", 1, "Remove --std", ""),
    ("--aa rand-n99999999999", 2, "Try rand-m9-mstd0.5", "--aa rand-m9-mstd0.5"),
    ("--aa augmix-w99999999", 2, "augmix-m5-w3", "--aa augmix-m5-w3"),
]


@pytest.fixture(scope="module")
def train(tmp_path_factory, make_images):
    data = make_images(tmp_path_factory.mktemp("advice"), 24, seed=0)
    flags = "train --model test_resnet --img-size 32 --epochs 1 --batch-size 8 --threads 1 --workers 0 --no-report"
    return [*flags.split(), "--hflip", "0.5", "--data", data]


@pytest.fixture(scope="module")
def results(train):
    lines = list(dict.fromkeys(line for mistake, _, _, mended in MISTAKES for line in (mistake, mended)))
    return dict(zip(lines, run_capped([[*train, *line.split()] for line in lines]), strict=True))


@pytest.mark.parametrize(("mistake", "code", "words", "mended"), MISTAKES, ids=[row[0] for row in MISTAKES])
def test_a_mistake_is_named_and_its_advice_works(results, mistake, code, words, mended):
    results[mistake].refused(words, code=code)
    assert "Lower --lr" not in results[mistake].err and "--grad-accum-steps" not in results[mistake].err
    results[mended].ok()


def test_evaluate_refuses_a_crop_of_gigabytes():
    flags = ["--checkpoint", ROOT / "tests/stored/format-1", "--crop-pct", "0.001"]
    (result,) = run_capped([["evaluate", *flags]])
    result.refused("--crop-pct 0.001 would enlarge")


def test_a_network_too_large_for_the_machine_is_refused_before_it_trains(train, tmp_path):
    small_machine = "import lockstep.config.memory as memory; memory._memory_limit = lambda: 1e8"
    result = run(*train, "--num-classes", 100_000, "--output", tmp_path / "run", prelude=small_machine)
    result.refused("Training this network needs at least", "lower --num-classes (100000)")
    assert not (tmp_path / "run/config.yaml").exists()


def test_more_workers_than_the_system_allows_are_named(train):
    few_files = "import psutil, resource\n"
    few_files += "resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20,) * 2)"
    run(*train, "--workers", 8, prelude=few_files).refused("Lower --workers", code=1)


def test_a_run_too_long_to_say_when_it_ends_still_trains(train):
    assert "Stopped early" in run(*train, "--epochs", 10**18, "--lr", 0, "--early-stop", 1).ok().out


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["adamw", "nadamw", "lion", "adan", "adafactor", "lookahead_radam"])
def test_just_the_counts_of_betas_that_an_optimizer_can_step_with_are_accepted(name):
    def can_step(betas):
        network = torch.nn.Linear(2, 2)
        network(torch.ones(2)).sum().backward()
        try:
            timm.optim.create_optimizer_v2(network, name, lr=0.1, betas=betas).step()
        except (IndexError, ValueError):
            return False
        return True

    for count in range(5):
        settings = TrainSettings(opt=name, opt_betas=(0.9,) * count)
        if can_step(settings.opt_betas):
            create_optimizer(torch.nn.Linear(2, 2), settings, torch.device("cpu"))
        else:
            with pytest.raises(UsageError, match="--opt-betas"):
                create_optimizer(torch.nn.Linear(2, 2), settings, torch.device("cpu"))

"""timm computes the rates wherever it has the shape."""

import pytest
import timm.optim
import torch
from timm.scheduler import CosineLRScheduler

from lockstep.config.settings import TrainSettings
from lockstep.engine.optimization import choose_rates, create_optimizer
from lockstep.engine.protocol import Needs
from lockstep.engine.schedule import Plan, create_schedule

PEAK = 0.0037
PLAN = Plan(samples=13, batch_size=1, epochs=9)
WARMUP_STEPS = 26


def rates(**options):
    return list(map(create_schedule(TrainSettings(warmup_epochs=2, **options), PEAK, PLAN), range(PLAN.total_steps)))


@pytest.mark.parametrize("mode", ["before", "replace"])
def test_the_cosine_is_timms_to_the_last_bit(mode):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=PEAK)
    theirs = CosineLRScheduler(
        optimizer,
        t_initial=PLAN.total_steps - WARMUP_STEPS * (mode == "before"),
        lr_min=1e-5,
        warmup_t=WARMUP_STEPS,
        warmup_lr_init=1e-6,
        warmup_prefix=mode == "before",
        t_in_epochs=False,
    )
    expected = []
    for step in range(PLAN.total_steps):
        theirs.step_update(step)
        expected.append(optimizer.param_groups[0]["lr"])
    assert rates(warmup_mode=mode, min_lr=1e-5) == expected


@pytest.mark.parametrize("sched", ["cosine", "constant", "linear", "poly", "step", "multistep"])
def test_the_warm_up_is_a_straight_line(sched):
    expected = [1e-6 + (PEAK - 1e-6) * (step / WARMUP_STEPS) for step in range(WARMUP_STEPS)]
    found = rates(sched=sched, decay_epochs=3.0, decay_milestones=(4.0,))
    assert found[:WARMUP_STEPS] == pytest.approx(expected, rel=1e-14)


def test_every_optimizer_gets_its_default_rates():
    names = [name for name in timm.optim.list_optimizers() if not name.startswith(("bnb", "fused"))]
    for name in names:
        chosen = choose_rates(TrainSettings(opt=name), Needs(8, 1e-3, 0.05), 128)
        settings = TrainSettings(opt=name, **vars(chosen))
        groups = create_optimizer(torch.nn.Linear(2, 2), settings, torch.device("cpu")).param_groups
        assert (groups[-1]["lr"], groups[-1]["weight_decay"]) == (chosen.lr, chosen.weight_decay), name
    usual = [choose_rates(TrainSettings(opt=name), Needs(8, 1e-3, 0.05), 512) for name in ("adamw", "sgd", "lion")]
    assert [(each.lr, each.weight_decay) for each in usual] == [(2e-3, 0.05), (0.2, 1e-4), (4e-4, 0.05)]

"""The learning rate as a function of the step."""

import math
from collections.abc import Callable

import torch
from timm import scheduler as timm_schedulers

from lockstep.config.settings import ScheduleSettings, chosen
from lockstep.engine.plan import Plan
from lockstep.errors import UsageError

_KEEP_THEIR_EPOCHS = ("step", "multistep", "exponential")  # no warm-up moves their decays


def default_warmup_epochs(sched: str, epochs: int) -> float:
    return round(0.3 * epochs if sched == "onecycle" else min(0.1 * epochs, 5.0), 6)


def _decay(s: ScheduleSettings, peak: float, length: float, unit: int) -> Callable[[float], float]:
    """The schedule with no warm-up, over `length` ticks, of which `unit` make an epoch."""
    period = s.decay_epochs * unit
    if s.sched == "constant" or (length == 1 and s.sched not in _KEEP_THEIR_EPOCHS):  # timm warns of a one-tick cosine
        return lambda t: peak
    if s.sched == "exponential":
        return lambda t: peak * s.decay_rate ** (t / period)
    if s.sched == "cyclic":
        return lambda t: s.min_lr + (peak - s.min_lr) * abs(t / period % 2 - 1)

    # timm's schedulers write to an optimizer; this one exists to be read back.
    holder = torch.optim.Optimizer([torch.zeros(1)], {"lr": peak})
    if s.sched == "step":
        timm = timm_schedulers.StepLRScheduler(holder, period, s.decay_rate)
    elif s.sched == "multistep":
        # timm decays one tick before each milestone.
        timm = timm_schedulers.MultiStepLRScheduler(
            holder, sorted(m * unit + 1 for m in s.decay_milestones), s.decay_rate
        )
    elif s.sched in ("poly", "linear"):
        power = s.decay_rate if s.sched == "poly" else 1.0
        timm = timm_schedulers.PolyLRScheduler(holder, length, power=power, lr_min=s.min_lr)
    else:
        timm = timm_schedulers.CosineLRScheduler(holder, length, lr_min=s.min_lr)

    def rate(t: float) -> float:
        timm.step(t)
        return holder.param_groups[0]["lr"]

    return rate


def create_schedule(s: ScheduleSettings, peak: float, plan: Plan) -> Callable[[int], float]:
    """The rate of the update that follows a given number of finished ones."""
    unit = plan.steps_per_epoch if s.sched_on_updates else 1
    total, warmup = plan.epochs * unit, round(chosen(s.warmup_epochs) * unit)
    shift = warmup if s.warmup_mode == "before" and s.sched not in _KEEP_THEIR_EPOCHS else 0
    if s.min_lr > peak:
        raise UsageError(f"--min-lr {s.min_lr} is above the learning rate {peak}. Lower it, or give --lr.")
    decay = _decay(s, peak, max(total - shift, 1), unit)

    def rate(step: int) -> float:
        t = step if s.sched_on_updates else step // plan.steps_per_epoch
        if t >= warmup:
            return max(decay(t - shift), s.min_lr)
        if s.warmup_mode == "scale":
            return decay(t) * (t + 1) / warmup
        share = (1 - math.cos(math.pi * t / warmup)) / 2 if s.sched == "onecycle" else t / warmup
        return min(s.warmup_lr, peak) + (peak - min(s.warmup_lr, peak)) * share

    return rate

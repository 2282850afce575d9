"""The learning rate as a function of the step: timm's schedulers, and our own for the shapes that timm lacks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from timm import scheduler as timm_schedulers

from lockstep.config.ranges import LARGEST_FP32
from lockstep.config.settings import ScheduleSettings
from lockstep.engine.plan import Plan
from lockstep.errors import UsageError

# The rate at a tick: an update, or under --no-sched-on-updates an epoch.
Curve = Callable[[int], float]

_KEEP_THEIR_EPOCHS = ("step", "multistep", "exponential")  # no warm-up moves their decays


def default_warmup_epochs(sched: str, epochs: int) -> float:
    return round(0.3 * epochs if sched == "onecycle" else min(0.1 * epochs, 5.0), 6)


@dataclass(frozen=True)
class _Shape:
    settings: ScheduleSettings
    peak: float
    ticks_an_epoch: int
    decay_ticks: int
    warmup_ticks: int
    decay_start: int  # the end of the warm-up if the decay waits for it, and else 0

    @property
    def first_rate(self) -> float:
        return min(self.settings.warmup_lr, self.peak)

    @property
    def period(self) -> float:
        return self.settings.decay_epochs * self.ticks_an_epoch


def _by_timm(shape: _Shape, warms_up: bool) -> Curve:
    settings = shape.settings
    holder = torch.optim.Optimizer([torch.zeros(1)], {"lr": shape.peak})  # timm writes to it, and it is read back
    warmup = {
        "warmup_t": shape.warmup_ticks if warms_up else 0,
        "warmup_lr_init": shape.first_rate,
        "warmup_prefix": shape.decay_start > 0,
    }
    if settings.sched == "step":
        scheduler = timm_schedulers.StepLRScheduler(holder, shape.period, settings.decay_rate, **warmup)
    elif settings.sched == "multistep":
        # timm decays one tick before each milestone.
        milestones = sorted(epoch * shape.ticks_an_epoch + 1 for epoch in settings.decay_milestones)
        scheduler = timm_schedulers.MultiStepLRScheduler(holder, milestones, settings.decay_rate, **warmup)
    elif settings.sched == "constant" or shape.decay_ticks == 1:  # timm warns of a cosine of one tick
        scheduler = timm_schedulers.StepLRScheduler(holder, decay_t=1, decay_rate=1.0, **warmup)
    elif settings.sched in ("poly", "linear"):
        power = settings.decay_rate if settings.sched == "poly" else 1.0
        scheduler = timm_schedulers.PolyLRScheduler(
            holder, shape.decay_ticks, power=power, lr_min=settings.min_lr, **warmup
        )
    else:
        scheduler = timm_schedulers.CosineLRScheduler(holder, shape.decay_ticks, lr_min=settings.min_lr, **warmup)

    def rate(tick: int) -> float:
        scheduler.step(tick)
        return holder.param_groups[0]["lr"]

    return rate


def _decay_alone(shape: _Shape) -> Curve:
    """Its ticks count from the start of the decay."""
    floor = shape.settings.min_lr
    if shape.settings.sched == "exponential":
        return lambda tick: shape.peak * shape.settings.decay_rate ** (tick / shape.period)
    if shape.settings.sched == "cyclic" and shape.decay_ticks > 1:
        return lambda tick: floor + (shape.peak - floor) * abs(tick / shape.period % 2 - 1)
    return _by_timm(shape, warms_up=False)


def _with_own_warmup(shape: _Shape) -> Curve:
    decay = _decay_alone(shape)

    def rate(tick: int) -> float:
        if tick >= shape.warmup_ticks:
            return decay(tick - shape.decay_start)
        if shape.settings.warmup_mode == "scale":
            return decay(tick) * (tick + 1) / shape.warmup_ticks
        if shape.settings.sched == "onecycle":
            share = (1 - math.cos(math.pi * tick / shape.warmup_ticks)) / 2
        else:
            share = tick / shape.warmup_ticks
        return shape.first_rate + (shape.peak - shape.first_rate) * share

    return rate


def _timm_has_all_of(settings: ScheduleSettings) -> bool:
    return settings.sched not in ("exponential", "cyclic", "onecycle") and settings.warmup_mode != "scale"


def _refuse_overflow(rate: Callable[[int], float], settings: ScheduleSettings, plan: Plan) -> None:
    """A rate that grows is largest in the last update."""
    try:
        last_rate = rate(plan.total_steps - 1)
    except OverflowError:
        last_rate = math.inf
    if last_rate <= LARGEST_FP32:
        return
    if settings.decay_rate > 1 and settings.sched in _KEEP_THEIR_EPOCHS:
        raise UsageError(
            f"--decay-rate {settings.decay_rate:g} multiplies the learning rate at each decay, until it overflows "
            f"within --epochs {plan.epochs}. Give a factor below 1, such as 0.1."
        )
    raise UsageError(f"--decay-epochs {settings.decay_epochs:g} is too short to compute with. Raise it.")


def create_schedule(settings: ScheduleSettings, peak: float, plan: Plan) -> Callable[[int], float]:
    """The rate of the update that follows a given number of finished ones."""
    if settings.min_lr > peak:
        raise UsageError(f"--min-lr {settings.min_lr} is above the learning rate {peak}. Lower it, or give --lr.")
    ticks_an_epoch = plan.steps_per_epoch if settings.sched_on_updates else 1
    warmup_ticks = round((settings.warmup_epochs or 0) * ticks_an_epoch)
    decay_waits = settings.warmup_mode == "before" and settings.sched not in _KEEP_THEIR_EPOCHS
    decay_start = warmup_ticks if decay_waits else 0
    shape = _Shape(
        settings=settings,
        peak=peak,
        ticks_an_epoch=ticks_an_epoch,
        decay_ticks=max(plan.epochs * ticks_an_epoch - decay_start, 1),
        warmup_ticks=warmup_ticks,
        decay_start=decay_start,
    )
    if settings.arithmetic == "timm" and _timm_has_all_of(settings):
        curve = _by_timm(shape, warms_up=True)
    else:
        curve = _with_own_warmup(shape)

    def rate(step: int) -> float:
        tick = step if settings.sched_on_updates else step // plan.steps_per_epoch
        return curve(tick) if tick < warmup_ticks else max(curve(tick), settings.min_lr)

    _refuse_overflow(rate, settings, plan)
    return rate

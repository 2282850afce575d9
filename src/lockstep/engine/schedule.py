"""What each step does: the positions that it trains on, and its learning rate, by timm's schedulers or our own."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from timm import scheduler as timm_schedulers

from lockstep.config.fields import LARGEST_FP32, LARGEST_INT64
from lockstep.config.settings import RESTARTING_SCHEDULES, Resolved, ScheduleSettings, TrainSettings
from lockstep.support.errors import UsageError

# The rate at a tick: an update, or under --no-sched-on-updates an epoch.
Curve = Callable[[int], float]

_KEEP_THEIR_EPOCHS = ("step", "multistep", "exponential")  # no warm-up moves their decays


@dataclass(frozen=True)
class Plan:
    samples: int
    batch_size: int
    epochs: int
    passes: int = 1  # accumulation steps
    processes: int = 1
    repeats: float = 1.0  # the rounds through the data that make an epoch
    added_epochs: int = 0  # those of `epochs` that the schedule puts on top of --epochs

    @classmethod
    def of(cls, settings: Resolved, samples: int, processes: int) -> "Plan":
        return cls(
            samples,
            settings.batch_size,
            settings.epochs,
            passes=settings.grad_accum_steps,
            processes=processes,
            repeats=settings.epoch_repeats or 1.0,
        )

    @property
    def steps_per_round(self) -> int:
        return self.samples // self.batch_size

    @property
    def steps_per_epoch(self) -> int:
        return max(int(self.steps_per_round * self.repeats), 1)

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * self.epochs

    @property
    def pass_size(self) -> int:
        return self.batch_size // (self.passes * self.processes)

    def epoch_of(self, step: int) -> int:
        """Counting from 1, the epoch that holds the `step`th update."""
        return math.ceil(step / self.steps_per_epoch)

    def ends_epoch(self, step: int, every: int = 1) -> bool:
        return step % (self.steps_per_epoch * every) == 0 or step == self.total_steps

    def requests(self, done_steps: int, rank: int) -> Iterator[tuple[int, np.ndarray]]:
        """The (epoch, positions) of this process's every pass from here to the end of the run.

        To a task, each round through the data is an epoch, with an order and draws of its own.
        """
        for step in range(done_steps, self.total_steps):
            epoch, in_epoch = divmod(step, self.steps_per_round)
            for number in range(self.passes):
                start = in_epoch * self.batch_size + (number * self.processes + rank) * self.pass_size
                yield epoch, np.arange(start, start + self.pass_size)


def default_warmup_epochs(sched: str, epochs: int) -> float:
    return round(0.3 * epochs if sched == "onecycle" else min(0.1 * epochs, 5.0), 6)


@dataclass(frozen=True)
class _Shape:
    settings: ScheduleSettings
    peak: float
    ticks_an_epoch: int
    nominal_ticks: int  # of --epochs
    decay_ticks: int
    warmup_ticks: int
    decay_start: int  # the end of the warm-up if the decay waits for it, and else 0

    @classmethod
    def of(cls, settings: ScheduleSettings, peak: float, plan: Plan) -> "_Shape":
        ticks_an_epoch = plan.steps_per_epoch if settings.sched_on_updates else 1
        warmup_ticks = round((settings.warmup_epochs or 0) * ticks_an_epoch)
        nominal_ticks = (plan.epochs - plan.added_epochs) * ticks_an_epoch
        is_prefix = settings.warmup_mode == "prefix"
        decay_waits = settings.warmup_mode == "before" and settings.sched not in _KEEP_THEIR_EPOCHS
        if settings.sched == "wsd" and settings.warmup_mode == "replace":
            decay_waits = True  # timm's always does
        return cls(
            settings=settings,
            peak=peak,
            ticks_an_epoch=ticks_an_epoch,
            nominal_ticks=nominal_ticks,
            decay_ticks=max(nominal_ticks - warmup_ticks if decay_waits else nominal_ticks, 1),
            warmup_ticks=warmup_ticks,
            decay_start=warmup_ticks if decay_waits or is_prefix else 0,
        )

    @property
    def first_rate(self) -> float:
        return min(self.settings.warmup_lr, self.peak)

    @property
    def period(self) -> float:
        return self.settings.decay_epochs * self.ticks_an_epoch

    @property
    def cycles(self) -> int:
        return self.settings.lr_cycle_limit if self.settings.sched in RESTARTING_SCHEDULES else 1

    @property
    def cooldown_epochs(self) -> int:
        return self.settings.cooldown_epochs if self.settings.sched in (*RESTARTING_SCHEDULES, "wsd") else 0

    @property
    def wsd_ticks(self) -> int:
        """Those of its decay."""
        epochs = self.settings.decay_epochs
        ticks = epochs * self.decay_ticks if epochs < 1 else self.period
        if ticks > self.decay_ticks:
            raise UsageError(
                f"--decay-epochs {epochs:g} is longer than the run after its warm-up. For --sched wsd, give fewer, or "
                "a share such as 0.2."
            )
        return max(round(ticks), 1)


def _holder(rate: float) -> torch.optim.Optimizer:
    """A scheduler writes to it, and it is read back."""
    return torch.optim.Optimizer([torch.zeros(1)], {"lr": rate})


def _curve_of(scheduler: Any) -> Curve:
    def rate(tick: int) -> float:
        scheduler.step(tick)
        return scheduler.optimizer.param_groups[0]["lr"]

    return rate


def _timm_scheduler(shape: _Shape, warms_up: bool) -> Any:
    settings = shape.settings
    holder = _holder(shape.peak)
    warmup: dict[str, Any] = {"warmup_t": shape.warmup_ticks if warms_up else 0, "warmup_lr_init": shape.first_rate}
    if settings.sched == "wsd":
        decay = {"decay_t": shape.wsd_ticks, "decay_fn": settings.lr_decay_fn, "lr_min": settings.min_lr}
        return timm_schedulers.WSDLRScheduler(holder, shape.decay_ticks, **decay, **warmup)
    warmup["warmup_prefix"] = shape.decay_start > 0
    if settings.sched == "step":
        return timm_schedulers.StepLRScheduler(holder, shape.period, settings.decay_rate, **warmup)
    if settings.sched == "multistep":
        # timm decays one tick before each milestone.
        milestones = sorted(epoch * shape.ticks_an_epoch + 1 for epoch in settings.decay_milestones)
        return timm_schedulers.MultiStepLRScheduler(holder, milestones, settings.decay_rate, **warmup)
    is_one_tick = shape.decay_ticks * shape.cycles + shape.cooldown_epochs == 1  # timm warns of such a cosine
    if settings.sched in ("constant", "plateau") or is_one_tick:
        return timm_schedulers.StepLRScheduler(holder, decay_t=1, decay_rate=1.0, **warmup)
    options = warmup | {"lr_min": settings.min_lr, "cycle_limit": shape.cycles}
    if shape.cycles > 1:
        options |= {"cycle_mul": settings.lr_cycle_mul, "cycle_decay": settings.lr_cycle_decay}
    if settings.sched == "tanh":
        return timm_schedulers.TanhLRScheduler(holder, shape.decay_ticks, **options)
    if settings.sched in RESTARTING_SCHEDULES:
        options["k_decay"] = settings.lr_k_decay
    if settings.sched in ("poly", "linear"):
        power = settings.decay_rate if settings.sched == "poly" else 1.0
        return timm_schedulers.PolyLRScheduler(holder, shape.decay_ticks, power=power, **options)
    return timm_schedulers.CosineLRScheduler(holder, shape.decay_ticks, **options)


def _noise(shape: _Shape, seed: int) -> Curve:
    """A factor for the rate, which timm draws from the seed and the tick."""
    settings = shape.settings
    if not settings.lr_noise:
        return lambda tick: 1.0
    start, end, *_ = (*(share * shape.nominal_ticks for share in settings.lr_noise), math.inf)
    # timm's script never steps its schedule to tick 0, and its plateau schedule leaves the warm-up alone.
    first_tick = shape.warmup_ticks + 1 if settings.sched == "plateau" else 1
    scheduler = timm_schedulers.StepLRScheduler(
        _holder(1.0),
        decay_t=1,
        noise_range_t=(max(start, first_tick), end),
        noise_pct=settings.lr_noise_pct,
        noise_std=settings.lr_noise_std,
        noise_seed=seed,
    )
    return _curve_of(scheduler)


def _decay_alone(shape: _Shape) -> Curve:
    """Its ticks count from the start of the decay."""
    floor = shape.settings.min_lr
    if shape.settings.sched == "exponential":
        return lambda tick: shape.peak * shape.settings.decay_rate ** (tick / shape.period)
    if shape.settings.sched == "cyclic" and shape.decay_ticks > 1:
        return lambda tick: floor + (shape.peak - floor) * abs(tick / shape.period % 2 - 1)
    return _curve_of(_timm_scheduler(shape, warms_up=False))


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


def with_added_epochs(plan: Plan, settings: ScheduleSettings) -> Plan:
    """As in timm, further cycles, the cooldown and a prefixed warm-up come on top of --epochs."""
    if not plan.epochs:
        return plan
    shape = _Shape.of(settings, peak=1.0, plan=plan)
    endless = UsageError("--lr-cycle-limit, --lr-cycle-mul and --warmup-epochs make a run with no end. Lower them.")
    ticks = shape.warmup_ticks if settings.warmup_mode == "prefix" else 0
    if shape.cycles > 1:
        try:
            ticks += _timm_scheduler(shape, warms_up=False).get_cycle_length() - shape.decay_ticks
        except OverflowError:
            raise endless from None
    if ticks > LARGEST_INT64:
        raise endless
    # timm rounds down, and its warm-up is whole epochs. With a part of one, that would cut off the end of the decay.
    rounded = math.ceil if shape.warmup_ticks % shape.ticks_an_epoch else math.floor
    added = rounded(ticks / shape.ticks_an_epoch) + shape.cooldown_epochs
    return dataclasses.replace(plan, epochs=plan.epochs + added, added_epochs=added)


def plateau_share(settings: ScheduleSettings, scores: Sequence[float], higher_is_better: bool) -> float:
    """What is left of the rate after these validations. timm's own, which wraps this scheduler, is deprecated."""
    if not scores:
        return 1.0
    holder = _holder(1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        holder, "max" if higher_is_better else "min", factor=settings.decay_rate, patience=settings.patience_epochs
    )
    for score in scores:
        scheduler.step(score)
    return holder.param_groups[0]["lr"]


def create_schedule(settings: TrainSettings, peak: float, plan: Plan) -> Callable[..., float]:
    """The rate of the update that follows a given number of finished ones. It also takes the `plateau_share`."""
    if settings.min_lr > peak:
        raise UsageError(f"--min-lr {settings.min_lr} is above the learning rate {peak}. Lower it, or give --lr.")
    shape = _Shape.of(settings, peak, plan)
    is_timms = _timm_has_all_of(settings)
    curve = _curve_of(_timm_scheduler(shape, warms_up=True)) if is_timms else _with_own_warmup(shape)
    noise = _noise(shape, settings.seed)

    def rate(step: int, share: float = 1.0) -> float:
        tick = step if settings.sched_on_updates else step // plan.steps_per_epoch
        floor = 0.0 if tick < shape.warmup_ticks else settings.min_lr
        return max(curve(tick) * share, floor) * noise(tick)

    _refuse_overflow(rate, settings, plan)
    return rate

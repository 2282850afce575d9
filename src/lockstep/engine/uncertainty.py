"""How far a score can be trusted: its 95% interval, and whether it beats another by more than noise.

Both take the samples of a group together, and ask nothing of a metric but its value on some rows.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from lockstep.data.draws import Stream, permutation, uniform
from lockstep.engine.protocol import GROUP, Metric, MetricFailure, Outputs

_LEVEL = 0.05
_Z = float(ndtri(1 - _LEVEL / 2))
# A metric is computed as often as these many values allow, within the limits beside them.
_VALUES_FOR_AN_INTERVAL = 2e7
_BLOCKS = (10, 100)
_VALUES_FOR_A_TEST = 2e7
_SWAPS = (30, 500)
_DOUBTED_GROUPS = 1.0  # what the worst case counts for, beside the groups that show how errors cluster


class _Derived(Mapping[str, np.ndarray]):
    """Outputs that are made only as a metric asks for them, since most are large and it needs few."""

    def __init__(self, outputs: Outputs, derive: Callable[[str], np.ndarray]) -> None:
        self._outputs = outputs
        self._derive = derive
        self.values_read = 0

    def __getitem__(self, name: str) -> np.ndarray:
        values = self._derive(name)
        self.values_read += values.size
        return values

    def __contains__(self, name: object) -> bool:
        return name in self._outputs

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)


def _value(metric: Metric, outputs: Any) -> float:
    """A caller's metric may refuse rows that it was never meant to get."""
    try:
        return float(metric.compute(outputs))
    except MetricFailure:
        return math.nan


def _affordable(metric: Metric, outputs: Outputs, budget: float, limits: tuple[int, int]) -> int:
    counted = _Derived(outputs, outputs.__getitem__)
    _value(metric, counted)
    return int(np.clip(budget / max(counted.values_read, 1), *limits))


def group_numbers(outputs: Outputs) -> np.ndarray:
    """From 0, with no gaps. Where a task names no groups, each sample is one."""
    return np.unique(outputs.get(GROUP, outputs["indices"]), return_inverse=True)[1]


def deal_blocks(outputs: Outputs, count: int) -> np.ndarray:
    """Each row's block, with whole groups."""
    groups = group_numbers(outputs)
    return permutation(groups.max() + 1, 0, 0, Stream.NOISE_OF_SCORES)[groups] % count


def take_rows(outputs: Outputs, rows: np.ndarray) -> Outputs:
    return {name: values[rows] for name, values in outputs.items()}


def _jackknife(metric: Metric, outputs: Outputs, group_count: int) -> tuple[float, float] | None:
    """The standard error, and the multiple of it that makes 95%. Few blocks cost width, but never coverage."""
    count = min(group_count, _affordable(metric, outputs, _VALUES_FOR_AN_INTERVAL, _BLOCKS))
    blocks = deal_blocks(outputs, count)

    def without(block: int) -> float:
        rows = np.flatnonzero(blocks != block)
        return _value(metric, _Derived(outputs, lambda name: outputs[name][rows]))

    values = np.array([without(block) for block in range(count)] if count > 1 else [])
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return None
    return float(np.sqrt((len(values) - 1) * values.var())), float(stdtrit(len(values) - 1, 1 - _LEVEL / 2))


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """Unlike the normal approximation, it holds near 0 and 1, and for small sets."""
    spread = _Z**2 / count
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return max((share + spread / 2 - margin) / (1 + spread), 0), min((share + spread / 2 + margin) / (1 + spread), 1)


def _effective_count(metric: Metric, outputs: Outputs, share: float) -> float:
    """How many independent yes-or-no answers would be as sure as this score is, after Korn and Graubard."""
    sizes = np.bincount(group_numbers(outputs))
    rows = int(sizes.sum())
    if metric.is_share and len(sizes) == rows:
        return rows
    most = metric.answers(outputs) if metric.answers else math.inf
    # If the images of a group were all right or all wrong together.
    least = min(most, rows) * rows / float(np.square(sizes).sum())
    spread = _jackknife(metric, outputs, len(sizes))
    if spread is None or spread[0] < 1e-9 or share in (0, 1):
        return least
    error, multiple = spread
    seen = min(share * (1 - share) / (error / (metric.bounds[1] - metric.bounds[0])) ** 2, most)
    # A few groups with errors say little about how errors cluster.
    witnesses = len(sizes) * min(share, 1 - share)
    blended = (witnesses + _DOUBTED_GROUPS) / (witnesses / seen + _DOUBTED_GROUPS / min(least, seen))
    return blended * (_Z / multiple) ** 2


def interval(metric: Metric, outputs: Outputs, score: float) -> tuple[float, float] | None:
    """None for a metric with no bounds that has too few groups."""
    low, high = metric.bounds
    if math.isfinite(high - low):
        share = min(max((score - low) / (high - low), 0), 1)
        shares = wilson_interval(share, _effective_count(metric, outputs, share))
        return min(low + shares[0] * (high - low), score), max(low + shares[1] * (high - low), score)
    spread = _jackknife(metric, outputs, group_numbers(outputs).max() + 1)
    if spread is None:
        return None
    margin = spread[0] * spread[1]
    bound = next(filter(math.isfinite, metric.bounds), None)
    if bound is None or score == bound:
        return max(score - margin, low), min(score + margin, high)
    # The distance from a bound is skewed, and its logarithm much less so.
    factor = math.exp(min(margin / abs(score - bound), 20))
    ends = [bound + (score - bound) * each for each in (1 / factor, factor)]
    return min(ends), max(ends)


def add_intervals(
    scores: Mapping[str, float],
    metrics: Sequence[Metric],
    outputs: Outputs,
    *,
    baseline: Outputs | None,
    watched: str = "",
) -> dict[str, float]:
    """`scores`, with NAME_low, NAME_high and NAME_baseline for the watched one and for each that has a bound."""
    added = dict(scores)
    for metric in metrics:
        if metric.name not in scores or not (metric.name == watched or metric.has_interval):
            continue
        if ends := interval(metric, outputs, scores[metric.name]):
            added |= {f"{metric.name}_low": ends[0], f"{metric.name}_high": ends[1]}
        if baseline is not None and math.isfinite(value := _value(metric, baseline)):
            added[f"{metric.name}_baseline"] = value
    return added


def wins_beyond_noise(metric: Metric, first: Outputs, second: Outputs, *, candidates: float = 1) -> bool:
    """A paired permutation test: would `first` lead as far if the two swapped their answers for random groups?

    `first` is the best of as many independent `candidates`, one of which would lead by luck the more often.
    """
    _, in_first, in_second = np.intersect1d(first["indices"], second["indices"], return_indices=True)
    if not len(first["indices"]) == len(second["indices"]) == len(in_first):  # a file could be read only once
        first, second = take_rows(first, in_first), take_rows(second, in_second)
    groups = group_numbers(first)

    def lead(is_swapped: np.ndarray) -> float:
        def mixed(own: Outputs, other: Outputs) -> _Derived:
            return _Derived(own, lambda name: np.where(is_swapped, other[name].T, own[name].T).T)

        return metric.signed(_value(metric, mixed(first, second)) - _value(metric, mixed(second, first)))

    observed = lead(np.zeros(len(groups), bool))
    if not observed > 0:
        return False
    numbers = np.arange(groups.max() + 1)
    swaps = range(1, _affordable(metric, first, _VALUES_FOR_A_TEST, _SWAPS) + 1)
    draws = (uniform(0, swap, Stream.NOISE_OF_SCORES, positions=numbers)[groups, 0] for swap in swaps)
    # The opposite swap gives the opposite lead, so each counts for two.
    leads = np.abs(np.nan_to_num([lead(draw < 0.5) for draw in draws], nan=observed))
    counted = np.mean(leads >= observed * (1 - 1e-9)) / 2
    # Few swaps cannot show a small chance, and the normal curve can.
    fitted = ndtr(-observed / max(np.sqrt(np.square(leads).mean()), 1e-300))
    return bool(max(counted, fitted) < _LEVEL / candidates)

"""How far a score can be trusted: its 95% interval, whether it beats another, and the verdict that ends a run.

All take the samples of a group together, and ask nothing of a metric but its value on some rows.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from lockstep.data.draws import Stream, permutation
from lockstep.engine.protocol import GROUP, Metric, MetricFailure, Outputs, Validation, select_logged_metrics
from lockstep.formats.marks import CROSS_VALIDATED, explain_marks
from lockstep.support.console import log

_LEVEL = 0.05
_Z = float(ndtri(1 - _LEVEL / 2))
_MOST_VALUES = 2e7  # that a metric reads over all blocks, within the limits below
_BLOCKS = (10, 100)
_DOUBTED_GROUPS = 0.5  # what the worst case counts for, beside the groups that show how errors cluster

_WIDEST_PERCENTAGES = 15
_FEWEST_GROUPS = 100  # for a score in other units
_FAR_AHEAD = 2.0  # validation's error, over training's
NOTHING_STANDS_OUT = "Nothing stands out. To be surer still, evaluate on images from another occasion."


class _Rows(Mapping[str, np.ndarray]):
    """Some rows of outputs, taken only as a metric asks for them, since most outputs are large and it needs few."""

    def __init__(self, outputs: Outputs, rows: np.ndarray | slice) -> None:
        self._outputs = outputs
        self._rows = rows
        self.values_read = 0

    def __getitem__(self, name: str) -> np.ndarray:
        values = self._outputs[name][self._rows]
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


def _affordable_blocks(metric: Metric, outputs: Outputs) -> int:
    counted = _Rows(outputs, slice(None))
    _value(metric, counted)
    return int(np.clip(_MOST_VALUES / max(counted.values_read, 1), *_BLOCKS))


def group_numbers(outputs: Outputs) -> np.ndarray:
    """From 0, with no gaps. Where a task names no groups, each sample is one."""
    return np.unique(outputs.get(GROUP, outputs["indices"]), return_inverse=True)[1]


def deal_blocks(outputs: Outputs, count: int) -> np.ndarray:
    """Each row's block, with whole groups."""
    groups = group_numbers(outputs)
    return permutation(groups.max() + 1, 0, 0, Stream.NOISE_OF_SCORES)[groups] % count


def take_rows(outputs: Outputs, rows: np.ndarray) -> Outputs:
    return {name: values[rows] for name, values in outputs.items()}


def _jackknife(metric: Metric, *sides: Outputs) -> tuple[float, int] | None:
    """The standard error of a score, or of the difference between two, and its degrees of freedom.

    Few blocks cost width, but never coverage.
    """
    count = min(int(group_numbers(sides[0]).max()) + 1, _affordable_blocks(metric, sides[0]))
    blocks = deal_blocks(sides[0], count)

    def without(block: int) -> float:
        first, *others = (_value(metric, _Rows(outputs, np.flatnonzero(blocks != block))) for outputs in sides)
        return first - sum(others)

    values = np.array([without(block) for block in range(count)] if count > 1 else [])
    values = values[np.isfinite(values)]
    return (float(np.sqrt((len(values) - 1) * values.var())), len(values) - 1) if len(values) > 1 else None


def _least_answers(metric: Metric, outputs: Outputs) -> float:
    """What a score is worth if the images of a group are all right or all wrong together."""
    sizes = np.bincount(group_numbers(outputs))
    most = min(metric.answers(outputs), sizes.sum()) if metric.answers else sizes.sum()
    return float(most * sizes.sum() / np.square(sizes).sum())


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """Unlike the normal approximation, it holds near 0 and 1, and for small sets."""
    spread = _Z**2 / count
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return max((share + spread / 2 - margin) / (1 + spread), 0), min((share + spread / 2 + margin) / (1 + spread), 1)


def _effective_count(metric: Metric, outputs: Outputs, share: float) -> float:
    """How many independent yes-or-no answers would be as sure as this score is, after Korn and Graubard."""
    group_count = int(group_numbers(outputs).max()) + 1
    if metric.is_share and group_count == len(outputs["indices"]):
        return group_count
    least = _least_answers(metric, outputs)
    spread = _jackknife(metric, outputs)
    if spread is None or spread[0] < 1e-9 or share in (0, 1):
        return least
    error, freedom = spread
    most = metric.answers(outputs) if metric.answers else math.inf
    seen = min(share * (1 - share) / (error / (metric.bounds[1] - metric.bounds[0])) ** 2, most)
    # A few groups with errors say little about how errors cluster.
    witnesses = group_count * min(share, 1 - share)
    blended = (witnesses + _DOUBTED_GROUPS) / (witnesses / seen + _DOUBTED_GROUPS / min(least, seen))
    return blended * (_Z / float(stdtrit(freedom, 1 - _LEVEL / 2))) ** 2


def interval(metric: Metric, outputs: Outputs, score: float) -> tuple[float, float] | None:
    """None for a metric with no bounds that has too few groups."""
    low, high = metric.bounds
    if math.isfinite(high - low):
        share = min(max((score - low) / (high - low), 0), 1)
        shares = wilson_interval(share, _effective_count(metric, outputs, share))
        return min(low + shares[0] * (high - low), score), max(low + shares[1] * (high - low), score)
    spread = _jackknife(metric, outputs)
    if spread is None:
        return None
    error, freedom = spread
    margin = error * float(stdtrit(freedom, 1 - _LEVEL / 2))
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
    """A one-sided paired t-test.

    `first` is the best of as many independent `candidates`, one of which would lead by luck the more often.
    """
    _, in_first, in_second = np.intersect1d(first["indices"], second["indices"], return_indices=True)
    if not len(first["indices"]) == len(second["indices"]) == len(in_first):  # a file could be read only once
        first, second = take_rows(first, in_first), take_rows(second, in_second)
    lead = metric.signed(_value(metric, first) - _value(metric, second))
    if metric.answers:  # a percentage moves in steps, and without this, three lucky images would pass
        lead -= 100 / _least_answers(metric, first)
    spread = _jackknife(metric, first, second) if lead > 0 else None
    return spread is not None and bool(lead > spread[0] * stdtrit(spread[1], 1 - _LEVEL / candidates))


def paired_interval(metric: Metric, first: Outputs, second: Outputs) -> tuple[float, float] | None:
    """Of the first's score less the second's, on the same rows. None for too few groups."""
    if (spread := _jackknife(metric, first, second)) is None:
        return None
    margin = spread[0] * float(stdtrit(spread[1], 1 - _LEVEL / 2))
    if metric.answers:  # a percentage moves in steps, and a few lucky images show no spread
        margin += 100 / _least_answers(metric, first)
    difference = _value(metric, first) - _value(metric, second)
    return difference - margin, difference + margin


def log_intervals(scores: Mapping[str, float], metrics: Sequence[Metric], watched: str = "") -> None:
    for metric in select_logged_metrics(metrics, watched):
        name = metric.name
        if f"{name}_low" in scores:
            score, low, high = (metric.spell(scores[name + ending]) for ending in ("", "_low", "_high"))
            baseline = scores.get(f"{name}_baseline")
            beside = "" if baseline is None else f", baseline {metric.spell(baseline)}"
            log.info(f"  {name} {score}, 95% interval {low} to {high}{beside}")


def judge_score(metric: Metric, scores: Mapping[str, float], outputs: Outputs, *, remedy: str) -> list[str]:
    """`remedy` says how to score on more images."""
    name = metric.name
    rows = len(outputs["indices"])
    groups = int(group_numbers(outputs).max()) + 1
    counted = f"{rows:,}" + (f", in {groups:,} groups," if groups < rows else "")
    if f"{name}_low" not in scores:
        return [f"Too few validation images: {counted} give {name} no interval. {remedy}"]
    low, high = scores[f"{name}_low"], scores[f"{name}_high"]
    lines = []
    if high - low > _WIDEST_PERCENTAGES if metric.unit == "%" else groups < _FEWEST_GROUPS:
        ends = f"{metric.spell(low)} to {metric.spell(high)}"
        lines.append(f"Too few validation images: {counted} leave {name} anywhere from {ends}. {remedy}")
    baseline = scores.get(f"{name}_baseline")
    if baseline is not None and min(map(metric.signed, (low, high))) <= metric.signed(baseline):
        lines.append(
            f"No better than the baseline, as far as these images can tell: one answer for every image scores "
            f"{metric.spell(baseline)}. Try --config finetune, more --epochs, `lockstep check --labels`, or "
            "--hflip 0 if a mirror changes the labels."
        )
    return lines


def _judge_lead(metrics: Sequence[Metric], scores: Mapping[str, float], trained: Mapping[str, Any]) -> list[str]:
    """By the first score that training records too, or else by the loss."""
    shared = [metric for metric in metrics if metric.name in trained and metric.name in scores]
    for metric in sorted(shared, key=lambda metric: f"{metric.name}_low" not in scores)[:1]:
        name = metric.name
        perfect = metric.bounds[metric.higher_is_better] if name != "loss" else 0
        kindest = scores.get(f"{name}_high" if metric.higher_is_better else f"{name}_low", scores[name])
        is_beyond_noise = metric.signed(trained[name]) > metric.signed(kindest)
        errors = [abs(perfect - each) for each in (scores[name], trained[name])]
        if is_beyond_noise and errors[0] > _FAR_AHEAD * errors[1] + (5 if metric.unit == "%" else 0):
            return [
                f"Training is far ahead of validation: {name} {metric.spell(trained[name])} against "
                f"{metric.spell(scores[name])}. Try more images, a stronger pretrained model (--config finetune-best), "
                "or more augmentation (--aa trivial)."
            ]
    return []


def judge_run(
    served: Validation,
    outputs: Outputs,
    *,
    finished: Validation | None,
    trained: Mapping[str, Any],
    metrics: Sequence[Metric],
    watched: Metric,
) -> list[str]:
    """`trained` is the last training record up to the served model's step."""
    lines = explain_marks(vars(served))
    remedy = "Add images, or give --folds 5, which scores the training images, in place of any validation source."
    if CROSS_VALIDATED in served.marks:
        remedy = "Label more images."
    lines += judge_score(watched, served.scores, outputs, remedy=remedy)
    if finished and finished.step != served.step:
        which = f"Epoch {served.epoch}" if served.step else "The model that training started from"
        scores = " against ".join(watched.spell(each.scores[watched.name]) for each in (served, finished))
        lines.append(
            f"{which} is served, since it beats the finished model beyond noise: {watched.name} {scores}. That "
            "score chose it, so it leans high. Try fewer --epochs, or a lower --lr."
        )
    return lines + _judge_lead(metrics, served.scores, trained)


def log_verdict(lines: Sequence[str]) -> None:
    log.info("\n  ".join(["Verdict:", *lines]))

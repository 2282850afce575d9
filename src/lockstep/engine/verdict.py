"""The last lines of a run: how sure its score is, and what to try next."""

from collections.abc import Mapping, Sequence
from typing import Any

from lockstep.console import log
from lockstep.engine.protocol import Metric, Outputs, Validation, shown_metrics
from lockstep.engine.uncertainty import group_numbers
from lockstep.marks import explain_marks

_WIDEST_PERCENTAGES = 15
_FEWEST_GROUPS = 100  # for a score in other units
_FAR_AHEAD = 2.0  # validation's error, over training's
NOTHING_STANDS_OUT = "Nothing stands out. To be surer still, evaluate on images from another occasion."


def log_intervals(scores: Mapping[str, float], metrics: Sequence[Metric], watched: str = "") -> None:
    for metric in shown_metrics(metrics, watched):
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
    lines += judge_score(
        watched, served.scores, outputs, remedy="Add images, or score all of them with --folds 5 and no --val-data."
    )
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

"""The report's figures, as SVG in base64."""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from lockstep.reporting.runs import RunRecord
from lockstep.support.console import printable

MOST_NAMED_CLASSES = 25
_MOST_CONFUSED_CLASSES = 20
_OVERVIEW_CELLS = 250
_MOST_MARKED_VALIDATIONS = 30
_LONGEST_LABEL = 26
# Text stays text, so the browser's fonts draw any script, and a dollar sign starts no formula.
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "svg.hashsalt": "lockstep",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.use_mathtext": False,
}


class _Line(NamedTuple):
    split: str
    prefix: str  # of the key in the records
    label: str
    style: str


_LINES = (
    _Line(split="train", prefix="", label="train", style="--"),
    _Line(split="val", prefix="", label="validation", style="-"),
    _Line(split="val", prefix="ema_", label="validation, EMA", style=":"),
)
_TRAINING_ONLY = ("lr", "images_per_s")  # drawn solid, as there is no validation line to tell them from


def colour(index: int) -> str:
    return matplotlib.colors.to_hex(f"C{index % 10}")


def _encode_figure(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of glyphs that only the measuring font lacks
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return base64.b64encode(buffer.getvalue()).decode()


def _curve_titles(runs: Sequence[RunRecord]) -> dict[str, str]:
    """By the key in the records."""
    titles = {"loss": "Loss"}
    for run in runs:
        for score in run.scores:
            if score.has_curve:
                titles[score.name] = f"{score.title}, {score.unit}" if score.unit else score.title
    return titles | {"lr": "Learning rate", "images_per_s": "Images a second"}


def _draw_lines(axes: Any, runs: Sequence[RunRecord], name: str) -> dict[str, Any]:
    """Returns the first line drawn under each label, for the legend."""
    legend: dict[str, Any] = {}
    for index, run in enumerate(runs):
        for line in _LINES:
            steps, values = run.series(line.split, line.prefix + name)
            if not steps:
                continue
            has_markers = len(steps) == 1 or (line.split == "val" and len(steps) <= _MOST_MARKED_VALIDATIONS)
            drawn = axes.plot(
                steps,
                values,
                linestyle="-" if name in _TRAINING_ONLY else line.style,
                color=colour(index),
                marker="o" if has_markers else None,
                markersize=3,
            )
            legend.setdefault(line.label, drawn[0])
    return legend


def _limit_range(axes: Any, name: str) -> None:
    values = np.concatenate([line.get_ydata() for line in axes.lines])
    if values.min() < 0:  # a caller's loss may be negative
        return
    if name == "loss":  # one wild early validation would flatten the rest
        top = min(axes.get_ylim()[1], 3 * np.percentile(values, 90))
        axes.set_ylim(top=top or None)
    if name == "loss" or name in _TRAINING_ONLY:
        axes.set_ylim(bottom=0)


@matplotlib.rc_context(_STYLE)
def curves(runs: Sequence[RunRecord]) -> dict[str, str]:
    figures = {}
    for name, title in _curve_titles(runs).items():
        figure = Figure((4.4, 2.9), layout="constrained")
        axes = figure.subplots()
        legend = _draw_lines(axes, runs, name)
        if not legend:
            continue
        axes.set(title=title, xlabel="update")
        axes.grid(alpha=0.25)
        _limit_range(axes, name)
        if len(legend) > 1:
            axes.legend(legend.values(), legend.keys(), frameon=False)
        figures[title] = _encode_figure(figure)
    return figures


def _label(name: str) -> str:
    text = " ".join(printable(name).split())
    if len(text) <= _LONGEST_LABEL:
        return text
    return text[: _LONGEST_LABEL - 1] + "…"


def _heat_map(shares: np.ndarray, side: float, title: str) -> tuple[Figure, Any]:
    figure = Figure((side + 0.9, side), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(100 * shares, cmap="Blues", norm=PowerNorm(0.5, vmin=0, vmax=100), interpolation="none")
    figure.colorbar(image, shrink=0.7, label="% of the true class")
    axes.set(title=title, xlabel="predicted", ylabel="true")
    return figure, axes


def _plot_named_matrix(cells: np.ndarray, names: Sequence[str], *, shown: list[int], title: str) -> str:
    """`cells` has (true, predicted, count) rows, and `shown` the classes to draw."""
    place = {index: position for position, index in enumerate(shown)}
    totals = np.bincount(cells[:, 0], weights=cells[:, 2], minlength=len(names))
    counts = np.zeros((len(shown), len(shown)), int)
    for true, predicted, count in cells:
        if true in place and predicted in place:
            counts[place[true], place[predicted]] = count
    shares = counts / totals[shown].clip(1)[:, None]
    labels = [_label(names[index]) for index in shown]
    side_inches = 2.6 + 0.19 * len(shown) + 0.055 * max(map(len, labels))
    figure, axes = _heat_map(shares, side_inches, title)
    axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(shown)), labels)
    font_size = 8 if len(shown) < 13 else 7
    for row, column in np.argwhere(counts):
        ink = "white" if shares[row, column] > 0.4 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=ink, size=font_size)
    return _encode_figure(figure)


def _overview(cells: np.ndarray, class_count: int) -> tuple[str, str]:
    """The title and figure of the whole matrix, with neighbouring classes pooled so that it fits."""
    classes_per_cell = math.ceil(class_count / _OVERVIEW_CELLS)
    side = math.ceil(class_count / classes_per_cell)
    true, predicted, counts = cells.T
    pooled = np.zeros((side, side))
    np.add.at(pooled, (true // classes_per_cell, predicted // classes_per_cell), counts)
    title = f"All {class_count:,} classes, by index"
    if classes_per_cell > 1:
        title += f", {classes_per_cell} to a cell"
    shares = pooled / pooled.sum(1, keepdims=True).clip(1)
    figure, axes = _heat_map(shares, side=5.6, title=title)
    extent = side * classes_per_cell  # so that the axes count classes, and not cells
    axes.images[0].set_extent((0, extent, extent, 0))
    return title, _encode_figure(figure)


def confusions(findings: dict[str, Any]) -> list[list[int]]:
    """The (true, predicted, count) of the mistakes, most frequent first."""
    mistakes = [[true, predicted, count] for true, predicted, count in findings["confusion"] if true != predicted]
    return sorted(mistakes, key=lambda cell: -cell[2])


@matplotlib.rc_context(_STYLE)
def confusion_matrices(findings: dict[str, Any]) -> dict[str, str]:
    """With many classes: the whole matrix without names, and the most confused classes with theirs."""
    cells = np.array(findings["confusion"])
    names = findings["classes"]
    if len(names) <= MOST_NAMED_CLASSES:
        return {"Confusion matrix": _plot_named_matrix(cells, names, shown=list(range(len(names))), title="")}
    title, overview = _overview(cells, len(names))
    figures = {title: overview}
    confused = [index for true, predicted, _ in confusions(findings) for index in (true, predicted)]
    worst = list(dict.fromkeys(confused))[:_MOST_CONFUSED_CLASSES]
    if worst:
        title = "The most confused classes"
        figures[title] = _plot_named_matrix(cells, names, shown=worst, title=title)
    return figures


@matplotlib.rc_context(_STYLE)
def scatters(findings: dict[str, Any]) -> dict[str, str]:
    """For each plotted target: predicted against true, and the residuals."""
    figures = {}
    for points in findings["points"]:
        true = np.array(points["true"])
        predicted = np.array(points["predicted"])
        name = _label(points["target"])
        figure = Figure((11.0, 3.4), layout="constrained")
        against, residuals, spread = figure.subplots(1, 3)
        dots = {"s": 12, "alpha": 0.45, "linewidths": 0}
        against.scatter(true, predicted, **dots)
        against.axline((true.mean(), true.mean()), slope=1, color="grey", linewidth=1)
        against.set(title=f"{name}: predicted against true", xlabel="true", ylabel="predicted")
        residuals.scatter(predicted, predicted - true, **dots)
        residuals.axhline(0, color="grey", linewidth=1)
        residuals.set(title="Residuals", xlabel="predicted", ylabel="predicted less true")
        spread.hist(predicted - true, bins=30)
        spread.set(title="Their distribution", xlabel="predicted less true", ylabel="images")
        figures[f"{points['target']}: predicted against true, and residuals"] = _encode_figure(figure)
    return figures


@matplotlib.rc_context(_STYLE)
def answered_share(findings: dict[str, Any]) -> dict[str, str]:
    shares, accuracies, confidences = (
        [point[key] for point in findings["answered"]] for key in ("answered", "top1", "confidence")
    )
    figure = Figure((8.0, 2.9), layout="constrained")
    accuracy, confidence = figure.subplots(1, 2, sharex=True)
    accuracy.plot(shares, accuracies, marker=".")
    accuracy.set(title="Top-1 of the answered, %", xlabel="answered, %", xlim=(0, 102))
    confidence.plot(shares, confidences, marker=".")
    confidence.set(title="The --min-confidence that gives it", xlabel="answered, %")
    for axes in (accuracy, confidence):
        axes.grid(alpha=0.25)
    return {"Accuracy against the share answered": _encode_figure(figure)}

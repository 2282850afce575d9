"""The report's figures, as SVG in base64."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from lockstep.console import printable
from lockstep.reporting.runs import RunRecord

MOST_NAMED_CLASSES = 25
_OVERVIEW_CELLS = 250
# Text stays text, so the browser's fonts draw any script, and a dollar sign starts no formula.
_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9, "svg.hashsalt": "lockstep"}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.formatter.use_mathtext": False}
_LINES = (("train", "", "train", "--"), ("val", "", "validation", "-"), ("val", "ema_", "validation, EMA", ":"))


def colour(index: int) -> str:
    return matplotlib.colors.to_hex(f"C{index % 10}")


def _encoded(figure: Figure) -> str:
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


@matplotlib.rc_context(_STYLE)
def curves(runs: Sequence[RunRecord]) -> dict[str, str]:
    figures = {}
    for name, title in _curve_titles(runs).items():
        figure = Figure((4.4, 2.9), layout="constrained")
        axes, kinds = figure.subplots(), dict[str, Any]()
        for index, run in enumerate(runs):
            for split, prefix, kind, style in _LINES:
                steps, values = run.series(split, prefix + name)
                style = "-" if name in ("lr", "images_per_s") else style
                if steps:
                    marker = "o" if len(steps) == 1 or (split == "val" and len(steps) <= 30) else None
                    lines = axes.plot(steps, values, linestyle=style, color=colour(index), marker=marker, markersize=3)
                    kinds.setdefault(kind, lines[0])
        if not kinds:
            continue
        axes.set(title=title, xlabel="update")
        axes.grid(alpha=0.25)
        everything = np.concatenate([line.get_ydata() for line in axes.lines])
        is_negative = everything.min() < 0  # a caller's loss may be
        if name == "loss" and not is_negative:  # one wild early validation would flatten the rest
            axes.set_ylim(top=min(axes.get_ylim()[1], 3 * np.percentile(everything, 90)) or None)
        if name in ("loss", "images_per_s", "lr") and not is_negative:
            axes.set_ylim(bottom=0)
        if len(kinds) > 1:
            axes.legend(kinds.values(), kinds, frameon=False)
        figures[title] = _encoded(figure)
    return figures


def _label(name: str) -> str:
    text = " ".join(printable(name).split())
    return text if len(text) <= 26 else text[:25] + "…"


def _heat_map(shares: np.ndarray, side: float, title: str) -> tuple[Figure, Any]:
    figure = Figure((side + 0.9, side), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(100 * shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100), interpolation="none")
    figure.colorbar(image, shrink=0.7, label="% of the true class")
    axes.set(title=title, xlabel="predicted", ylabel="true")
    return figure, axes


def _named_matrix(cells: np.ndarray, names: Sequence[str], shown: list[int], title: str) -> str:
    place, totals = {index: at for at, index in enumerate(shown)}, np.bincount(cells[:, 0], cells[:, 2], len(names))
    counts = np.zeros((len(shown), len(shown)), int)
    for true, predicted, count in cells:
        if true in place and predicted in place:
            counts[place[true], place[predicted]] = count
    shares = counts / totals[shown].clip(1)[:, None]
    labels = [_label(names[index]) for index in shown]
    figure, axes = _heat_map(shares, 2.6 + 0.19 * len(shown) + 0.055 * max(map(len, labels)), title)
    axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(shown)), labels)
    for row, column in np.argwhere(counts):
        ink = "white" if shares[row, column] > 0.4 else "black"
        axes.text(
            column, row, counts[row, column], ha="center", va="center", color=ink, size=8 if len(shown) < 13 else 7
        )
    return _encoded(figure)


def confusions(findings: dict[str, Any]) -> list[list[int]]:
    """The (true, predicted, count) of the mistakes, most frequent first."""
    return sorted((cell for cell in findings["confusion"] if cell[0] != cell[1]), key=lambda cell: -cell[2])


@matplotlib.rc_context(_STYLE)
def confusion_matrices(findings: dict[str, Any]) -> dict[str, str]:
    """With many classes: the whole matrix without names, and the most confused classes with theirs."""
    cells, names = np.array(findings["confusion"]), findings["classes"]
    if len(names) <= MOST_NAMED_CLASSES:
        return {"Confusion matrix": _named_matrix(cells, names, list(range(len(names))), "")}
    block = -(-len(names) // _OVERVIEW_CELLS)
    side = -(-len(names) // block)
    pooled = np.zeros((side, side))
    np.add.at(pooled, (cells[:, 0] // block, cells[:, 1] // block), cells[:, 2])
    title = f"All {len(names):,} classes, by index" + (f", {block} to a cell" if block > 1 else "")
    figure, axes = _heat_map(pooled / pooled.sum(1, keepdims=True).clip(1), 5.6, title)
    axes.images[0].set_extent((0, side * block, side * block, 0))
    figures = {title: _encoded(figure)}
    worst = list(dict.fromkeys(index for cell in confusions(findings) for index in cell[:2]))[: MOST_NAMED_CLASSES - 5]
    if worst:
        figures["The most confused classes"] = _named_matrix(cells, names, worst, "The most confused classes")
    return figures

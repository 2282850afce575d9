"""What is shown of a model: its card, and small pictures for trackers and reports."""

import base64
import html
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import yaml
from PIL import Image, ImageDraw, ImageFont

from lockstep.engine.protocol import Metric, Validation
from lockstep.formats.marks import explain_marks

PREDICTED = "#e8590c"
TRUE = "#1c7ed6"


def thumbnail(pixels: np.ndarray, side: int = 128) -> str:
    """Base64 of a JPEG no larger than `side`."""
    image = Image.fromarray(pixels)
    image.thumbnail((side, side))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()


def grid(images: Sequence[np.ndarray], columns: int = 8, gap: int = 2) -> np.ndarray:
    cell_height = max((image.shape[0] for image in images), default=1) + gap
    cell_width = max((image.shape[1] for image in images), default=1) + gap
    rows = max(math.ceil(len(images) / columns), 1)
    sheet = np.full((rows * cell_height, columns * cell_width, 3), 255, np.uint8)
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        top = row * cell_height
        left = column * cell_width
        sheet[top : top + image.shape[0], left : left + image.shape[1]] = image
    return sheet


def with_boxes(
    photo: np.ndarray, boxes: dict[str, Sequence[float]], caption: str = "", side: int | None = None
) -> np.ndarray:
    """Draws (left, top, right, bottom) boxes by colour, on a copy that is shrunk to `side`."""
    image = Image.fromarray(photo)
    if side:
        image.thumbnail((side, side))
    scale = image.width / photo.shape[1]
    stroke = max(2, max(image.size) // 200)
    pen = ImageDraw.Draw(image)
    for colour, box in boxes.items():
        pen.rectangle([value * scale for value in box], outline=colour, width=stroke)
    if caption:
        font = ImageFont.load_default(size=7 * stroke)
        pen.rectangle(pen.textbbox((2, 2), caption, font, stroke_width=2), fill="white")
        pen.text((2, 2), caption, fill="black", font=font)
    return np.asarray(image)


def as_text(text: str) -> str:
    """Keeps a user's words from being read as Markdown or HTML."""
    line = html.escape(" ".join(text.split()), quote=False).encode("utf-8", "backslashreplace").decode()
    return re.sub(r"([\\`*_\[\]|~!])", r"\\\1", line)


def model_card(
    title: str,
    *,
    metadata: Mapping[str, Any],
    facts: Mapping[str, str],
    validation: Validation,
    metrics: Sequence[Metric],
    use: str,
) -> str:
    weights = "averaged (EMA)" if validation.weights == "ema" else "raw"
    rows = {**facts, "Weights": f"{weights}, after {validation.step:,} updates"}
    scores = validation.scores
    for name in (metric.name for metric in metrics if metric.name in scores and not metric.is_hidden):
        rows[f"Validation {name}"] = f"{scores[name]:.4g}"
        if f"{name}_low" in scores:
            rows[f"Validation {name}"] += f" (95% interval {scores[f'{name}_low']:.4g} to {scores[f'{name}_high']:.4g})"
    cautions = ["These scores come from the split that the run was watched on."]
    cautions += explain_marks({"marks": validation.marks})
    if validation.skipped:
        rows["Validation samples skipped"] = f"{validation.skipped:,}, as unreadable"
        cautions.append(f"They leave out {validation.skipped:,} unreadable samples, and cover {validation.samples:,}.")
    if validation.train_overlap:
        rows["Validation overlap with training"] = f"{validation.train_overlap:,} of {validation.samples:,} samples"
        cautions.append("**The model trained on validation images, so they do not show how it does on new ones.**")
    table = "\n".join(f"| {as_text(name)} | {as_text(value)} |" for name, value in rows.items())
    return (
        f"---\n{yaml.safe_dump(dict(metadata))}---\n\n# {as_text(title)}\n\nTrained with Lockstep.\n\n"
        f"| | |\n| --- | --- |\n{table}\n\n"
        f"{' '.join(cautions)}\n\n"
        f"## Use\n\n{use}\n"
    )

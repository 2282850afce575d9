"""Small pictures for trackers and reports."""

import base64
import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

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

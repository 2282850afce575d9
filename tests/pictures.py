"""Pictures that have detail at every scale, as photos have, and share nothing but by design."""

import cv2
import numpy as np
from PIL import Image


def picture(seed, side=72):
    generator = np.random.default_rng(seed)
    layers = (
        generator.normal(0, 28, (cells, cells, 3)) + generator.normal(0, 20, (cells, cells, 1)) for cells in (2, 5, 14)
    )
    pixels = 128 + sum(cv2.resize(layer, (side, side), interpolation=cv2.INTER_CUBIC) for layer in layers)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(image.clip(0, 255).astype(np.uint8)) if isinstance(image, np.ndarray) else image
    image.save(path, **options)
    return path

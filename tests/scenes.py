"""Generated scenes of coloured shapes, and a detector for them. Given as --model-code, it registers "shapes"."""

import itertools
import json

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw

import lockstep

COLOURS = {
    "red": (230, 30, 30),
    "green": (30, 200, 30),
    "blue": (40, 40, 240),
    "yellow": (230, 230, 30),
    "white": (240, 240, 240),
}
SHAPES = {"square": "rectangle", "disc": "ellipse"}


class Shapes(lockstep.Detector):
    """Each blob is a candidate, described by its colour and by how much of its box it fills."""

    feature_width = 4

    def detect(self, photo, count):
        _, labels, statistics, _ = cv2.connectedComponentsWithStats((photo.max(2) > 100).astype(np.uint8))
        boxes, features = torch.zeros(count, 4), torch.zeros(count, 4)
        for row, (x, y, w, h, area) in enumerate(statistics[1 : count + 1].tolist()):
            boxes[row] = torch.tensor([x, y, x + w, y + h])
            features[row] = torch.tensor([*(photo[labels == row + 1].mean(0) / 128 - 1), 10 * (area / (w * h) - 0.88)])
        return {"boxes": boxes, "features": features}


lockstep.register_detector("shapes", Shapes)


def write_scenes(folder):
    generator, kinds, splits = np.random.default_rng(0), list(itertools.product(COLOURS, SHAPES)), {}
    for split, count in (("train", 120), ("val", 25), ("testA", 5)):
        splits[split] = []
        for number in range(count):
            image, name = Image.new("RGB", (120, 80)), f"{split}-{number}.png"
            for cell, kind in zip(generator.permutation(6)[:4].tolist(), generator.permutation(10), strict=False):
                (colour, shape), side = kinds[kind], int(generator.integers(20, 34))
                x, y = cell % 3 * 40 + 2, cell // 3 * 40 + 2
                getattr(ImageDraw.Draw(image), SHAPES[shape])((x, y, x + side - 1, y + side - 1), COLOURS[colour])
                refs = [f"the {colour} {shape}", f"{colour.title()}-{shape}!"][: 2 if split == "train" else 1]
                splits[split].append({"file_name": name, "bbox": [x, y, side, side], "refs": refs})
            image.save(folder / name)
    (folder / "refs.json").write_text(json.dumps(splits))
    return folder

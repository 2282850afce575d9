"""Trains on two images a row, such as a front and a side, by laying them side by side in a Dataset.

python examples/two_images.py pairs.csv runs/pairs

The table has a header, two paths a row (in two columns, or joined by a semicolon), and the label last. Any format that
Python can open is read in the same way: return its pixels from __getitem__.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import lockstep

SIDE = 64


class Pairs:
    def __init__(self, table: Path) -> None:
        self._folder = table.parent
        with open(table, newline="", encoding="utf-8-sig") as file:
            self._rows = list(csv.reader(file))[1:]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, str]:
        *paths, label = self._rows[index]
        images = [Image.open(self._folder / path) for path in ";".join(paths).split(";")]
        return np.hstack([np.asarray(image.convert("RGB").resize((SIDE, SIDE))) for image in images]), label


if __name__ == "__main__":
    table, output = sys.argv[1:]
    lockstep.fit(
        data=Pairs(Path(table)),
        model="resnet10t",
        input_size=(3, SIDE, 2 * SIDE),
        crop_mode="squash",
        hflip=0,
        epochs=3,
        output=output,
    )

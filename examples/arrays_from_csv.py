"""Makes an .npz, for `--data`, of a CSV whose rows hold the pixels of square grey images.

python examples/arrays_from_csv.py train.csv label images.npz

The second argument is the column of labels. The pixels are a column each, or one cell with spaces, under headers that
start with "pixel".
"""

import csv
import math
import sys

import numpy as np

source, label_column, output = sys.argv[1:]
with open(source, newline="", encoding="utf-8-sig") as file:
    rows = list(csv.DictReader(file))
pixels = np.array([" ".join(row[key] for key in row if key.startswith("pixel")).split() for row in rows], np.uint8)
side = math.isqrt(pixels.shape[1])
np.savez_compressed(output, images=pixels.reshape(-1, side, side), labels=[row[label_column] for row in rows])

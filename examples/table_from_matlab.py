"""Makes a table of the labels in a MATLAB file, for `--data`.

python examples/table_from_matlab.py imagelabels.mat jpg labels.csv

The file holds one label for each image of the folder, in the order of their names, or records with a file's name.
"""

import csv
import sys
from pathlib import Path

from scipy.io import loadmat

source, folder, output = sys.argv[1:]
(name, labels), *_ = ((name, value) for name, value in loadmat(source, simplify_cells=True).items() if name[0] != "_")
if isinstance(labels[0], dict):
    header, rows = list(labels[0]), [record.values() for record in labels]
else:
    header, rows = ["image", "label"], list(zip(sorted(Path(folder).resolve().iterdir()), labels, strict=True))
with open(output, "x", newline="") as file:
    csv.writer(file).writerows([header, *rows])
print(f"Wrote {len(rows):,} rows of {name}. Give --data {output} --image-root {folder}.")

"""Small sets of flat colours with noise, which a network learns in a few updates."""

import numpy as np
from PIL import Image

COLOURS = {"cat": (200, 40, 40), "dog": (40, 200, 40), "fox": (40, 40, 200)}


def write_pets(folder, count, seed=0, name="{number}.bmp"):
    """`count` of each class. As BMPs they all have one size, so only their contents tell them apart."""
    generator = np.random.default_rng(seed)
    for label, colour in COLOURS.items():
        for number in range(count):
            file = folder / label / name.format(number=number, label=label)
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((colour + generator.integers(-30, 30, (16, 16, 3))).astype(np.uint8)).save(file)
    return folder


def rows_of(folder, root=None):
    """Each image's path from `root`, and its class."""
    files = sorted(file for file in folder.rglob("*") if file.suffix == ".bmp")
    return [(str(file.relative_to(root or folder)), file.relative_to(folder).parts[0]) for file in files]


def write_table(path, rows, header="path,label"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


def write_parquet(path, folder, name=None):
    """`name` gives an image's stored name from its path. Without it, the images have none."""
    import pyarrow as pa
    from pyarrow import parquet

    rows = rows_of(folder)
    images = [(folder / file).read_bytes() for file, _ in rows]
    if name:
        images = [{"bytes": image, "path": name(file)} for image, (file, _) in zip(images, rows, strict=True)]
    parquet.write_table(pa.table({"image": images, "label": [label for _, label in rows]}), path)
    return path

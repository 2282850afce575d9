"""What `lockstep check --labels` finds of real and planted faults, in percent.

Real mistakes: the first 3,000 images of `cifar10` get the crowd's labels of `cifar10n.csv`. If cleanlab is installed,
it is given the same features, with its own logistic regression.
Wrong labels: a tenth of the groceries' training labels move to a random other class, and validation stays as it is.
Near-duplicates: 100 training images of each set are copied into validation, each cropped by up to 4% a side, resized
to between 60% and 120%, and saved at a JPEG quality of 50 to 90. Any further flags go to `lockstep check`.
"""

import contextlib
import csv
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import find_data, finish, parser
from PIL import Image

from lockstep import check
from lockstep.tasks.images.use import label_review

PLANTED = 100
REVIEWED = 3000


def write_table(path: Path, rows: list[tuple[Path, str]]) -> Path:
    path.write_text("path,label\n" + "".join(f"{file},{label}\n" for file, label in rows))
    return path


def checked(train: list[tuple[Path, str]], val: list[tuple[Path, str]], further: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--data", write_table(Path(scratch, "train.csv"), train), "--json", Path(scratch, "found.json")]
        flags += ["--val-data", write_table(Path(scratch, "val.csv"), val), "--labels", *further]
        subprocess.run([sys.executable, "-m", "lockstep", "check", *flags], stdout=subprocess.DEVNULL)
        return json.loads(Path(scratch, "found.json").read_text())


def flipped_found(root: Path, seed: int, further: list[str]) -> dict[str, float]:
    generator = np.random.default_rng(seed)
    train, val = ([(file, file.parent.name) for file in sorted(root.glob(f"{name}/*/*"))] for name in ("train", "val"))
    classes = sorted({label for _, label in train})
    flipped = set()
    for row in generator.choice(len(train), len(train) // 10, replace=False):
        file, label = train[row]
        train[row] = (file, str(generator.choice([other for other in classes if other != label])))
        flipped.add(str(file))
    flagged = {row["path"] for row in checked(train, val, further)["suspect_labels"]}
    return judge(flagged, flipped)


def judge(flagged: set[Any], wrong: set[Any]) -> dict[str, float]:
    found = 100 * len(flagged & wrong)
    return {"flagged": len(flagged), "precision": found / max(len(flagged), 1), "recall": found / len(wrong)}


def mistakes_found(data: Path) -> dict[str, dict[str, float]]:
    root = find_data(data, "cifar10", "train")
    with open(data / "cifar10n.csv", newline="") as file:
        rows = list(csv.DictReader(file))[:REVIEWED]
    wrong = {str(root / row["jpg"]) for row in rows if row["aggregate"] != row["clean"]}
    reviews = []
    review = label_review.review
    label_review.review = lambda *given: reviews.append(review(*given)) or reviews[0]  # for its features
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(SystemExit):
        table = write_table(Path(scratch, "labels.csv"), [(root / row["jpg"], row["aggregate"]) for row in rows])
        check.main(["--data", str(table), "--labels"])
    pool = reviews[0].pool
    found = {"real": judge({pool.described(row)["path"] for row in reviews[0].suspects}, wrong)}
    if importlib.util.find_spec("cleanlab"):
        from cleanlab.classification import CleanLearning

        labels = np.concatenate([samples.labels for samples in pool.splits.values()])
        is_flagged = CleanLearning(seed=0).find_label_issues(pool.features, labels)["is_label_issue"]
        found["cleanlab"] = judge({pool.described(row)["path"] for row in np.flatnonzero(is_flagged)}, wrong)
    return found


def write_copy(source: Path, target: Path, generator: np.random.Generator) -> None:
    with Image.open(source) as photo:
        margins = generator.uniform(0, 0.04, 4) * np.tile(photo.size, 2)
        cropped = photo.convert("RGB").crop(tuple(margins * [1, 1, -1, -1] + [0, 0, *photo.size]))
    scale = generator.uniform(0.6, 1.2)
    resized = cropped.resize((round(cropped.width * scale), round(cropped.height * scale)))
    resized.save(target, quality=int(generator.integers(50, 91)))


def copies_found(files: list[Path], further: list[str]) -> tuple[float, float]:
    """The share of the planted pairs that are found, and that of the other images that are flagged."""
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        pairs = {Path(scratch, f"{row}.jpg"): files[row] for row in generator.choice(len(files), PLANTED, False)}
        for copy, source in pairs.items():
            write_copy(source, copy, generator)
        train, val = ([(file, "ab"[row % 2]) for row, file in enumerate(each)] for each in (files, pairs))
        groups = [set(map(Path, paths)) for paths in checked(train, val, further)["near_duplicates"]]
    found = sum(any(set(pair) <= group for group in groups) for pair in pairs.items())
    others = set(files) - set(pairs.values())
    return 100 * found / PLANTED, 100 * len(others & set().union(*groups)) / len(others)


def main() -> None:
    flags = parser(__doc__)
    flags.allow_abbrev = False
    flags.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    flags.add_argument("--sets", nargs="*", default=["groceries", "scenes", "cells"])
    flags.add_argument("--no-real", dest="real", action="store_false")
    args, further = flags.parse_known_args()
    figures = {}
    if args.real:
        for whose, found in mistakes_found(args.data).items():
            figures |= {f"{whose}_{name}": round(value, 1) for name, value in found.items()}
    rows = [flipped_found(find_data(args.data, "groceries", "train"), seed, further) for seed in args.seeds]
    for name in rows[0] if rows else ():
        figures[f"flipped_{name}"] = round(statistics.mean(row[name] for row in rows), 1)
    for name in args.sets:
        if name == "groceries":
            files = sorted(find_data(args.data, name, "train").glob("train/*/*"))
        else:
            root = find_data(args.data, name, "train.csv")
            files = [root / line.split(",")[0] for line in (root / "train.csv").read_text().splitlines()[1:]]
        found, flagged = copies_found(files, further)
        figures |= {f"{name}_copies_found": found, f"{name}_others_flagged": round(flagged, 2)}
    finish(figures, args.json)


if __name__ == "__main__":
    main()

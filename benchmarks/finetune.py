"""Runs fine-tuning recipes on small sets, at about 128 px, and gives each one's last score and its whole time.

The contenders take turns, seed by seed, each in a new process with an empty cache. `timm` is a plain loop on timm's
parts, and takes class folders only. `distilled` learns from the run of `finetune-best`, which must come before it.
The sets `two` and `ten` have 250 training images, for `short`.

With --tuning, it validates on some of the training images and never reads the validation images. Choose defaults so.
Those are a random third, or for `groceries` the photos of each product that look least like its others.
Any further flags go to `lockstep train`.
"""

import argparse
import csv
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from harness import find_data, finish, isolated, parser
from PIL import Image
from plain_timm import PlainLoop
from sklearn.cluster import AgglomerativeClustering

RESNET = "resnet18.a1_in1k"
# For studies of other things than the recipe, whose figures then outlast a change of `finetune`.
RESNET_RECIPE = f"--config finetune --model {RESNET} --epochs 10 --val-interval 1 --head-lr-scale 1 --head-init-scale 1"
CONTENDERS = {
    "timm": "",
    "finetune": "--config finetune --img-size 128",
    "resnet18": f"{RESNET_RECIPE} --img-size 128",
    "probe": "--config probe --img-size 126",
    "finetune-best": "--config finetune-best --img-size 126",
    "distilled": "--config finetune --img-size 128 --kd-model-name {teacher}",
    "probe-resnet18": f"--config probe --model {RESNET} --head-depths 1 --img-size 128",
    "short": f"--model {RESNET} --pretrained --epochs 3 --img-size 128",
}
SETS = ("groceries", "scenes", "cells", "cifar10", "two", "ten")
TINY = 250


@dataclass(frozen=True)
class Data:
    train: Path
    val: Path
    metric: str = "top1"
    flags: str = ""


def linked(folder: Path, labelled: list[tuple[Path, str]]) -> Path:
    for photo, label in labelled:
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / photo.name).symlink_to(photo)
    return folder


def sea_or_not(table: Path, count: int | None = None) -> list[tuple[Path, str]]:
    with open(table, newline="") as file:
        _, *rows = csv.reader(file)
    return [(table.parent / path, "sea" if "sea" in labels.split(",") else "other") for path, labels in rows[:count]]


def first_of_each(folder: Path, count: int) -> list[tuple[Path, str]]:
    return [(photo, label.name) for label in sorted(folder.iterdir()) for photo in sorted(label.iterdir())[:count]]


def colours_of(photo: Path) -> np.ndarray:
    pixels = np.asarray(Image.open(photo).convert("RGB")).reshape(-1, 3)
    counts, _ = np.histogramdd(pixels, bins=6, range=[(0, 256)] * 3)
    return np.sqrt(counts.ravel() / len(pixels))


def split_by_looks(folder: Path, scratch: Path) -> Data:
    """Each product was photographed in a few bursts. A random holdout shares them, and so rewards learning by heart."""
    kept = []
    held = []
    for label in sorted(folder.iterdir()):
        photos = sorted(label.iterdir())
        clusters = AgglomerativeClustering(2).fit_predict([colours_of(photo) for photo in photos])
        smaller = np.bincount(clusters).argmin()
        for photo, cluster in zip(photos, clusters, strict=True):
            (held if cluster == smaller else kept).append((photo, label.name))
    return Data(linked(scratch / "kept", kept), linked(scratch / "held", held))


def data_of(name: str, given: Path, scratch: Path) -> Data:
    if name in ("groceries", "cifar10"):
        root = find_data(given, name, "train")
        return Data(root / "train", root / "val")
    if name == "ten":
        root = find_data(given, "cifar10", "train")
        train = linked(scratch / "train", first_of_each(root / "train", TINY // 10))
        return Data(train, linked(scratch / "val", first_of_each(root / "val", 50)))
    root = find_data(given, "cells" if name == "cells" else "scenes", "train.csv")
    if name == "two":
        train = linked(scratch / "train", sea_or_not(root / "train.csv", TINY))
        return Data(train, linked(scratch / "val", sea_or_not(root / "val.csv")))
    if name == "scenes":
        return Data(root / "train.csv", root / "val.csv", "map", "--task multilabel")
    return Data(root / "train.csv", root / "val.csv", "r2", "--task regression --label-column defect")


def plain_score(data: Data, seed: int) -> float:
    torch.manual_seed(seed)
    loop = PlainLoop(RESNET, 128, 32, pretrained=True, num_classes=len(list(data.train.iterdir())))
    for _ in loop.updates(loop.loader(data.train, training=True), epochs=10):
        pass
    return loop.top1(loop.loader(data.val, training=False))


def trained_score(flags: list[str], run: Path, *, metric: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"LOCKSTEP_CACHE": cache}
        command = [sys.executable, "-m", "lockstep", "train", *flags, "--output", str(run)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record[metric] for record in records if record["split"] == "val"][-1]


def figures_of(name: str, args: argparse.Namespace, further: list[str], scratch: Path) -> dict[str, float]:
    data = data_of(name, args.data, scratch)
    runs = (args.runs or scratch) / name
    takes_timm = data.train.is_dir() and not args.tuning
    contenders = [each for each in args.contenders if each != "timm" or takes_timm]
    validation = ["--val-data", str(data.val)]
    if args.tuning and name == "groceries":
        data = split_by_looks(data.train, scratch)
        validation = ["--val-data", str(data.val)]
    elif args.tuning:
        validation = ["--val-fraction", "0.333"]
    common = ["--data", str(data.train), *validation, *data.flags.split(), *further]
    scores: dict[str, list[float]] = {contender: [] for contender in contenders}
    seconds: dict[str, list[float]] = {contender: [] for contender in contenders}
    for seed in args.seeds:
        teacher = shlex.quote(str(runs / f"finetune-best-{seed}/last"))
        for contender in contenders:
            flags = [*shlex.split(CONTENDERS[contender].format(teacher=teacher)), *common, "--seed", str(seed)]
            started = time.perf_counter()
            if contender == "timm":
                score, _ = isolated(plain_score, data, seed)
            else:
                score = trained_score(flags, runs / f"{contender}-{seed}", metric=data.metric)
            seconds[contender].append(time.perf_counter() - started)
            scores[contender].append(score)
            print(f"{name} {contender} seed {seed}: {score:.4f} in {seconds[contender][-1]:.0f} s", flush=True)
    figures = {}
    for contender in contenders:
        figures[f"{name}_{contender}_{data.metric}"] = round(statistics.mean(scores[contender]), 4)
        figures[f"{name}_{contender}_seconds"] = round(statistics.median(seconds[contender]))
    return figures


def main() -> None:
    flags = parser(__doc__)
    flags.allow_abbrev = False  # or it would take train's flags for its own
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--sets", nargs="+", choices=SETS, default=SETS[:4])
    flags.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=["timm", "finetune", "probe", "finetune-best"]
    )
    flags.add_argument("--runs", type=Path, help="keep the runs in this folder")
    flags.add_argument("--tuning", action="store_true")
    args, further = flags.parse_known_args()
    figures = {}
    for name in args.sets:
        with tempfile.TemporaryDirectory() as scratch:
            figures |= figures_of(name, args, further, Path(scratch))
    finish(figures, args.json)


if __name__ == "__main__":
    main()

"""Checks that the score which a run prints is the one that new images give.

gaps      fine-tunes resnet18 on a training split alone, and scores best/ and last/ on the real validation split
overfit   does so from a fitted head with no augmentation, on 600 CIFAR-10 images of which 40% have a wrong label
coverage  counts how often the interval holds a known truth, in 200 simulated validations
cost      times what is looked for before training, against a whole fine-tune on `groceries`
scale     times the search for groups in 10,000 and 100,000 images
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml
from finetune import RESNET_RECIPE, data_of, first_of_each
from harness import find_data, finish, isolated, lockstep_command, parser
from simulated import coverage

from lockstep.config.objects import NO_OBJECTS
from lockstep.config.settings import TrainSettings
from lockstep.data.groups import find_groups
from lockstep.data.sources.opening import open_source
from lockstep.tasks.registry import create_task

SIDES = {"groceries": 128, "scenes": 128, "cells": 128, "cifar10": 32}
OVERFITTING = f"{RESNET_RECIPE} --img-size 96 --epochs 12 --head-fit --no-aug --smoothing 0 --lr 0.002"
UNCHECKED = {"group_column": "none", "hflip": 0.5, "crop_mode": "center"}
Figures = dict[str, Any]


def train_and_score(flags: list[object], *, new: Path, metric: str, run: Path) -> Figures:
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        lockstep_command("train", *flags, "--output", run, environment=os.environ | {"LOCKSTEP_CACHE": cache})
        seconds = time.perf_counter() - started
    served, last = (json.loads((run / which / "config.json").read_text()) for which in ("best", "last"))

    def on_new_images(which: str) -> float:
        lockstep_command("evaluate", "--checkpoint", run / which, "--data", new, "--json", run / f"{which}.json")
        return json.loads((run / f"{which}.json").read_text())[metric]

    score = on_new_images("best")
    found = {
        "printed": served["scores"][metric],
        "new": score,
        "gap": served["scores"][metric] - score,
        "last_on_new": score if served["step"] == last["step"] else on_new_images("last"),
        "covered": served["scores"][f"{metric}_low"] <= score <= served["scores"][f"{metric}_high"],
        "marked_bursts": "bursts" in served["marks"],
        "flips": yaml.safe_load((run / "config.yaml").read_text())["hflip"] > 0,
        "seconds": seconds,
    }
    print(run.name, f"epoch {served['epoch']}", found, flush=True)
    return found


def means(name: str, runs: list[Figures]) -> Figures:
    return {f"{name}_{key}": round(statistics.mean(float(run[key]) for run in runs), 3) for key in runs[0]}


def measure_gaps(args: argparse.Namespace, scratch: Path) -> Figures:
    figures = {}
    for name in args.sets:
        data = data_of(name, args.data, scratch)
        flags = [*RESNET_RECIPE.split(), "--img-size", SIDES[name], "--data", data.train, *data.flags.split()]
        runs = [
            train_and_score([*flags, "--seed", seed], new=data.val, metric=data.metric, run=scratch / f"{name}-{seed}")
            for seed in args.seeds
        ]
        figures |= means(name, runs)
    return figures


def measure_overfit(args: argparse.Namespace, scratch: Path) -> Figures:
    root = find_data(args.data, "cifar10", "train")
    photos = first_of_each(root / "train", 120)
    classes = sorted({label for _, label in photos})
    generator = np.random.default_rng(0)
    for number, (photo, label) in enumerate(photos):
        split = ("train", "val")[number % 2]
        if split == "train" and generator.random() < 0.4:
            label = generator.choice([other for other in classes if other != label])
        (scratch / "noisy" / split / label).mkdir(parents=True, exist_ok=True)
        (scratch / "noisy" / split / label / f"{number}.jpg").symlink_to(photo)
    flags = [*OVERFITTING.split(), "--data", scratch / "noisy"]
    runs = [
        train_and_score([*flags, "--seed", seed], new=root / "val", metric="top1", run=scratch / f"overfit-{seed}")
        for seed in args.seeds
    ]
    return means("overfit", runs)


def measure_coverage(args: argparse.Namespace, scratch: Path) -> Figures:
    shapes = {"20_images": (20, 1), "200_images": (200, 1), "8_groups": (8, 6), "40_groups": (40, 6)}
    return {
        f"coverage_{name}_{shape}": coverage(name, groups=groups, size=size)
        for name in ("top1", "balanced_accuracy", "map", "mae", "r2")
        for shape, (groups, size) in shapes.items()
    }


def seconds_to_start(source: Path, options: Figures) -> float:
    settings = TrainSettings(data=str(source), model="resnet18", img_size=128, cache="off", **options)
    started = time.perf_counter()
    create_task(settings, on_gpu=False, resuming=False, objects=NO_OBJECTS)
    return time.perf_counter() - started


def measure_cost(args: argparse.Namespace, scratch: Path) -> Figures:
    """The difference is timed by itself, since whole runs differ by more than it."""
    data = data_of("groceries", args.data, scratch)
    turns = [[isolated(seconds_to_start, data.train, options)[0] for options in ({}, UNCHECKED)] for _ in args.seeds]
    added = statistics.median(checked - unchecked for checked, unchecked in turns)
    flags = [*RESNET_RECIPE.split(), "--img-size", "128", "--data", data.train]
    whole = train_and_score(flags, new=data.val, metric="top1", run=scratch / "cost")["seconds"]
    return {"checks_seconds": round(added, 2), "checks_percent": round(100 * added / (whole - added), 1)}


def seconds_to_group(source: Path) -> tuple[float, float]:
    """And the percentage of the planted copies that were joined."""
    settings = TrainSettings(cache="off")
    samples = open_source(str(source), settings)["all"]()
    started = time.perf_counter()
    numbers = find_groups([samples], settings).numbers
    seconds = time.perf_counter() - started
    groups = {Path(samples.name(index)).stem: number for index, number in enumerate(numbers)}
    return seconds, 100 * statistics.mean(
        int(own == groups[name[4:]]) for name, own in groups.items() if "copy" in name
    )


def measure_scale(args: argparse.Namespace, scratch: Path) -> Figures:
    """Each image is four random ones of CIFAR-10 side by side. One in a hundred has a cropped and mirrored copy."""
    tiles = [
        cv2.imread(str(photo)) for photo, _ in first_of_each(find_data(args.data, "cifar10", "train") / "train", 1000)
    ]
    generator = np.random.default_rng(0)
    figures = {}
    for count in (10_000, 100_000):
        for number in range(count * 99 // 100):
            a, b, c, d = (tiles[place] for place in generator.integers(len(tiles), size=4))
            folder = scratch / str(count) / str(number % 10)
            folder.mkdir(parents=True, exist_ok=True)
            pixels = np.vstack([np.hstack([a, b]), np.hstack([c, d])])
            cv2.imwrite(str(folder / f"{number}.jpg"), pixels)
            if number % 99 == 0:
                cv2.imwrite(str(folder / f"copy{number}.jpg"), cv2.flip(pixels[2:-1, 1:-2], 1))
        (seconds, found), memory = isolated(seconds_to_group, scratch / str(count))
        figures |= {f"groups_{count}_seconds": round(seconds, 1), f"groups_{count}_copies_found": round(found, 1)}
        figures[f"groups_{count}_peak_mb"] = round(memory)
    return figures


PARTS = {
    "gaps": measure_gaps,
    "overfit": measure_overfit,
    "coverage": measure_coverage,
    "cost": measure_cost,
    "scale": measure_scale,
}


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    flags.add_argument("--sets", nargs="+", choices=SIDES, default=list(SIDES))
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = flags.parse_args()
    figures = {}
    for part in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            figures |= PARTS[part](args, Path(scratch))
    finish(figures, args.json)


if __name__ == "__main__":
    main()

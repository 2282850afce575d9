"""Fine-tunes resnet18 at 128 px on the scenes (many labels) and the cells (a number), and gives the last epoch's score.

With --tuning, it validates on a third of the training images and never reads the validation images. Choose defaults so.
Any further flags go to `lockstep train`.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import find_data, finish, parser

RECIPE = "--config finetune --model resnet18.a1_in1k --img-size 128 --val-interval 100 --no-report"
# Each set's flags, and its score.
SETS = {"scenes": ("--task multilabel", "map"), "cells": ("--task regression --label-column defect", "r2")}


def last_score(flags: list[str], metric: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "lockstep", "train", *flags, "--output", scratch]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(scratch, "last/config.json").read_text())["scores"][metric]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    flags.add_argument("--tuning", action="store_true")
    args, further = flags.parse_known_args()
    figures = {}
    for name in args.sets:
        data = find_data(args.data, name, "train.csv")
        task, metric = SETS[name]
        validation = ["--val-fraction", "0.333"] if args.tuning else ["--val-data", str(data / "val.csv")]
        common = [*RECIPE.split(), *task.split(), "--data", str(data / "train.csv"), *validation, *further]
        started = time.perf_counter()
        scores = [last_score([*common, "--seed", str(seed)], metric) for seed in args.seeds]
        print(name, metric, "by seed:", *(f"{score:.4f}" for score in scores), flush=True)
        figures[f"{name}_{metric}"] = round(statistics.mean(scores), 4)
        figures[f"{name}_seconds"] = round((time.perf_counter() - started) / len(scores))
    finish(figures, args.json)


if __name__ == "__main__":
    main()

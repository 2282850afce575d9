"""Scores on data as it is published: with unknown labels, with 13 bands, and from MedMNIST's .npz.

`scenes` has 30% of its training cells blanked, which are then unknown or read as 0. `eurosat` trains on all its bands,
and on red, green and blue. `breastmnist.npz` validates on its validation split, and is scored on its test split. All
use the `finetune` recipe. Any further flags go to `lockstep train`.
"""

import csv
import json
import random
import statistics
import tempfile
from pathlib import Path

from harness import find_data, finish, lockstep_command, parser

BLANKED = 0.3


def write_columns(source: Path, output: Path, *, blanked: float, seed: int) -> Path:
    with open(source, newline="") as file:
        rows = list(csv.DictReader(file))
    names = sorted({name for row in rows for name in row["labels"].split(",")})
    generator = random.Random(seed)
    with open(output, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", *names])
        for row in rows:
            own = row["labels"].split(",")
            cells = ["" if generator.random() < blanked else int(name in own) for name in names]
            writer.writerow([source.parent / row["image"], *cells])
    return output


def list_runs(name: str, given: Path, scratch: Path, seed: int) -> dict[str, tuple[list[object], list[object]]]:
    """For each contender, the flags of `train` and of `evaluate`."""
    if name == "scenes":
        scenes = find_data(given, "scenes", "train.csv").resolve()
        whole = write_columns(scenes / "train.csv", scratch / "whole.csv", blanked=0, seed=seed)
        blanked = write_columns(scenes / "train.csv", scratch / "blanked.csv", blanked=BLANKED, seed=seed)
        val = write_columns(scenes / "val.csv", scratch / "val.csv", blanked=0, seed=seed)
        flags: list[object] = ["--task", "multilabel", "--img-size", 128, "--val-data", val, "--data"]
        return {
            "whole": ([*flags, whole], ["--data", val]),
            "unknown": ([*flags, blanked], ["--data", val]),
            "zeros": ([*flags, blanked, "--label-values", "absent=blank"], ["--data", val]),
        }
    if name == "eurosat":
        data: list[object] = ["--data", find_data(given, "eurosat", "train")]
        return {"13": ([*data, "--img-size", 64], data), "rgb": ([*data, "--img-size", 64, "--bands", 4, 3, 2], data)}
    data = ["--data", given / "breastmnist.npz"]
    return {"test": ([*data, "--img-size", 112], [*data, "--split", "test"])}


def main() -> None:
    flags = parser(__doc__)
    flags.allow_abbrev = False
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    metrics = {"scenes": ["map"], "eurosat": ["top1"], "breastmnist": ["top1", "auroc"]}
    flags.add_argument("--sets", nargs="+", choices=list(metrics), default=list(metrics))
    args, further = flags.parse_known_args()
    scores: dict[str, list[float]] = {}
    for name in args.sets:
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as folder:
                for contender, (training, scoring) in list_runs(name, args.data, Path(folder), seed).items():
                    run = Path(folder, contender)
                    recipe = ["--config", "finetune", "--no-report", "--val-interval", 100, "--seed", seed]
                    lockstep_command("train", *recipe, *training, "--output", run, *further)
                    lockstep_command("evaluate", "--checkpoint", run, *scoring, "--json", run / "scores.json")
                    found = json.loads((run / "scores.json").read_text())
                    for metric in metrics[name]:
                        scores.setdefault(f"{name}_{contender}_{metric}", []).append(found[metric])
                        print(name, contender, "seed", seed, metric, f"{found[metric]:.2f}", flush=True)
    finish({key: round(statistics.mean(values), 2) for key, values in scores.items()}, args.json)


if __name__ == "__main__":
    main()

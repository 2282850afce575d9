"""What follows a first model: an update with new photos and a class, and a model from few labels.

`update`: `finetune` learns 80 of the 81 groceries from half of their photos. Then it is updated with all the photos,
and that is timed in turn with training afresh on them.
`few`: of 1,000 images of `cifar10`, 40 get their labels, at random or as `lockstep pick` chooses. A probe is fitted to
those, and for `both`, to the others as unlabelled images too.

With --tuning, both validate on other training images. Any further flags go to the update.
"""

import csv
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from finetune import first_of_each, linked, split_by_looks
from harness import find_data, finish, lockstep_command, median_ratio, parser

POOL = 1000
LABELS = 40


def train(run: Path, *flags: object, cache: Path) -> tuple[float, float]:
    """The served model's top-1, and the seconds."""
    started = time.perf_counter()
    lockstep_command("train", *flags, "--output", run, environment=os.environ | {"LOCKSTEP_CACHE": str(cache)})
    return json.loads((run / "best/config.json").read_text())["scores"]["top1"], time.perf_counter() - started


def measure_update(root: Path, seed: int, scratch: Path, *, tuning: bool, further: list[str]) -> dict[str, float]:
    new, val = root / "train", root / "val"
    if tuning:
        split = split_by_looks(new, scratch)
        new, val = split.train, split.val
    classes = sorted(new.iterdir())
    added = classes.pop(np.random.default_rng(seed).integers(len(classes))).name
    halves = [sorted(label.iterdir())[: (len(list(label.iterdir())) + 1) // 2] for label in classes]
    old = linked(scratch / "old", [(photo, photo.parent.name) for half in halves for photo in half])
    old_val = linked(scratch / "old-val", [pair for pair in first_of_each(val, 1) if pair[1] != added])
    recipe = ["--config", "finetune", "--img-size", 128, "--seed", seed]
    train(scratch / "first", *recipe, "--data", old, "--val-data", old_val, cache=scratch / "1")
    data = ["--data", new, "--val-data", val]
    update = train(scratch / "update", "--initial-checkpoint", scratch / "first", *data, *further, cache=scratch / "2")
    afresh = train(scratch / "afresh", *recipe, *data, cache=scratch / "3")
    return dict(zip(("update", "update_seconds", "afresh", "afresh_seconds"), (*update, *afresh), strict=True))


def measure_few_labels(root: Path, seed: int, scratch: Path, *, tuning: bool) -> dict[str, float]:
    photos = list(np.random.default_rng(seed).permutation(sorted(root.glob("train/*/*"))))
    val = linked(scratch / "val", [(own, own.parent.name) for own in photos[-POOL:]]) if tuning else root / "val"
    truth = {f"{number}{photo.suffix}": photo.parent.name for number, photo in enumerate(photos[:POOL])}
    pool = scratch / "pool"
    pool.mkdir()
    for name, photo in zip(truth, photos, strict=False):
        (pool / name).symlink_to(photo)
    lockstep_command("pick", "--data", pool, "--count", LABELS, "--seed", seed, "--output", scratch / "picks.csv")
    with open(scratch / "picks.csv", newline="") as file:
        chosen = {"random": list(truth)[:LABELS], "picked": [Path(row["image"]).name for row in csv.DictReader(file)]}
    (scratch / "classes.txt").write_text("\n".join(sorted(set(truth.values()))))  # 40 labels may lack a class
    figures = {}
    for name, how, more in (
        ("random", "random", ()),
        ("picked", "picked", ()),
        ("both", "picked", ("--unlabelled", pool)),
    ):
        table = scratch / f"{name}.csv"
        table.write_text("image,label\n" + "".join(f"{pool / own},{truth[own]}\n" for own in chosen[how]))
        flags = ["--config", "probe", "--img-size", 126, "--class-map", scratch / "classes.txt", "--no-report", *more]
        figures[name], _ = train(scratch / name, *flags, "--data", table, "--val-data", val, cache=scratch.parent)
    return figures


def main() -> None:
    flags = parser(__doc__)
    flags.allow_abbrev = False
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--cases", nargs="+", choices=("update", "few"), default=["update", "few"])
    flags.add_argument("--tuning", action="store_true")
    args, further = flags.parse_known_args()
    figures = {}
    for case in args.cases:
        root = find_data(args.data, "groceries" if case == "update" else "cifar10", "train")
        rows = []
        with tempfile.TemporaryDirectory() as shared:
            for seed in args.seeds:
                scratch = Path(shared, f"seed-{seed}")
                scratch.mkdir()
                if case == "update":
                    rows.append(measure_update(root, seed, scratch, tuning=args.tuning, further=further))
                else:
                    rows.append(measure_few_labels(root, seed, scratch, tuning=args.tuning))
                print(f"{case} seed {seed}: {rows[-1]}", flush=True)
        figures |= {name: round(statistics.mean(row[name] for row in rows), 2) for name in rows[0]}
        if case == "update":
            figures["share_of_time"] = median_ratio(
                *([row[f"{own}_seconds"] for row in rows] for own in (case, "afresh"))
            )
    finish(figures, args.json)


if __name__ == "__main__":
    main()

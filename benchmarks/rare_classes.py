"""Compares the ways to treat a rare class, on pairs of CIFAR-10's classes with 760 and 40 training images.

Each model is scored on 240 other training images of each class, so the validation images choose nothing. `long-tail`
has all ten classes, with 400 down to 8 images. Any further flags go to `lockstep train`.
"""

import json
import statistics
import tempfile
from pathlib import Path

from finetune import RESNET_RECIPE, linked
from harness import find_data, finish, lockstep_command, parser

CONTENDERS = {
    "plain": "--eval-metric top1",
    "metric": "--loss ce",
    "weights": "--class-weights balanced",
    "sampler": "--sampler balanced",
    "default": "",
}
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
SETS = {
    "cat-dog": {"cat": 760, "dog": 40},
    "automobile-truck": {"automobile": 760, "truck": 40},
    "long-tail": {name: round(400 / 50 ** (place / 9)) for place, name in enumerate(CLASSES)},
}
NEW_IMAGES = 240


def main() -> None:
    flags = parser(__doc__)
    flags.allow_abbrev = False
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    flags.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    args, further = flags.parse_known_args()
    source = find_data(args.data, "cifar10", "train") / "train"
    figures = {}
    for name in args.sets:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            photos = {label: sorted((source / label).iterdir()) for label in SETS[name]}
            train = [(photo, label) for label, count in SETS[name].items() for photo in photos[label][:count]]
            linked(scratch / "train", train)
            linked(scratch / "new", [(photo, label) for label, own in photos.items() for photo in own[-NEW_IMAGES:]])
            for contender in args.contenders:
                recalls = []
                for seed in args.seeds:
                    run = scratch / f"{contender}-{seed}"
                    recipe = [*RESNET_RECIPE.split(), "--img-size", "48", "--no-report", *CONTENDERS[contender].split()]
                    lockstep_command(
                        "train", *recipe, "--data", scratch / "train", "--seed", seed, "--output", run, *further
                    )
                    lockstep_command(
                        "evaluate", "--checkpoint", run, "--data", scratch / "new", "--json", run / "new.json"
                    )
                    found = {
                        row["class"]: row["recall"] for row in json.loads((run / "new.json").read_text())["per_class"]
                    }
                    recalls.append([found[label] for label in SETS[name]])
                key = f"{name}_{contender}"
                figures[f"{key}_balanced_accuracy"] = round(statistics.mean(map(statistics.mean, recalls)), 1)
                figures[f"{key}_rarest_recall"] = round(statistics.mean(own[-1] for own in recalls), 1)
                figures[f"{key}_commonest_recall"] = round(statistics.mean(own[0] for own in recalls), 1)
                print(key, [(round(own[0]), round(own[-1])) for own in recalls], flush=True)
    finish(figures, args.json)


if __name__ == "__main__":
    main()

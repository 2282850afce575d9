"""A resnet18 command of timm's on CIFAR-10: converted by `lockstep from-timm`, beside timm's own parts in a plain loop.

Both train in fp32, as the command asks, and validate after each epoch. A time is that of a whole new process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timm
import torch
from harness import find_data, finish, median_ratio, parser
from timm.data import create_dataset, create_loader, resolve_model_data_config
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import random_seed

COMMAND = "--model resnet18 --num-classes 10 --img-size 32 --scale 0.6 1 -b 128 --opt adamw --lr 2e-3 --warmup-epochs 1"


def plain_top1(data: Path, seed: int, epochs: int) -> float:
    """With the defaults of timm's script for all that COMMAND leaves out."""
    random_seed(seed)
    model = timm.create_model("resnet18", num_classes=10)
    config = resolve_model_data_config(model) | {"input_size": (3, 32, 32)}
    common = {"batch_size": 128, "num_workers": 1, "device": torch.device("cpu")}
    augmentation = {"scale": (0.6, 1.0), "color_jitter": 0.4, "interpolation": "random"}
    train = create_loader(create_dataset("", str(data / "train")), is_training=True, **config | augmentation, **common)
    val = create_loader(create_dataset("", str(data / "val")), **config, **common)
    optimizer = create_optimizer_v2(model, "adamw", lr=2e-3, weight_decay=2e-5)
    schedule, _ = create_scheduler_v2(optimizer, num_epochs=epochs, warmup_epochs=1, warmup_lr=1e-5)
    criterion = LabelSmoothingCrossEntropy(0.1)
    for epoch in range(epochs):
        model.train()
        for images, labels in train:
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
        schedule.step(epoch + 1)
        model.eval()
        with torch.no_grad():
            hits = torch.cat([model(images).argmax(1) == labels for images, labels in val])
    return 100 * hits.float().mean().item()


def timed(*words: object, cache: Path) -> tuple[str, float]:
    started = time.perf_counter()
    environment = os.environ | {"LOCKSTEP_CACHE": str(cache)}
    done = subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.PIPE, env=environment)
    return done.stdout.decode(), time.perf_counter() - started


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--epochs", type=int, default=4)
    flags.add_argument("--plain", action="store_true", help=argparse.SUPPRESS)
    args = flags.parse_args()
    data = find_data(args.data, "cifar10", "train")
    if args.plain:
        print(plain_top1(data, args.seeds[0], args.epochs))
        return
    scores: dict[str, list[float]] = {"timm": [], "converted": []}
    seconds: dict[str, list[float]] = {"timm": [], "converted": []}
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            out, spent = timed(
                __file__, "--plain", "--data", data, "--seeds", seed, "--epochs", args.epochs, cache=scratch
            )
            scores["timm"].append(float(out))
            seconds["timm"].append(spent)
            command = [data, *COMMAND.split(), "--seed", seed, "--epochs", args.epochs]
            timed("-m", "lockstep", "from-timm", "--output", scratch / "recipe.yaml", "--", *command, cache=scratch)
            training = ["--config", scratch / "recipe.yaml", "--output", scratch / "run"]
            seconds["converted"].append(timed("-m", "lockstep", "train", *training, cache=scratch)[1])
            scores["converted"].append(json.loads((scratch / "run/last/config.json").read_text())["scores"]["top1"])
        print(*(f"{name} {scores[name][-1]:.2f} in {seconds[name][-1]:.0f} s;" for name in scores), flush=True)
    figures = {f"{name}_top1": round(statistics.mean(own), 2) for name, own in scores.items()}
    finish(figures | {"converted_speed": median_ratio(seconds["timm"], seconds["converted"])}, args.json)


if __name__ == "__main__":
    main()

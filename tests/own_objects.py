"""What a researcher might bring to `fit`. As a script: `own_objects.py PHOTOS OUTPUT [twice] [alike]`."""

import os
import sys

import torch
from torch import nn
from torch.nn import functional
from torchvision.datasets import ImageFolder

import lockstep

QUICK = {"img_size": 16, "epochs": 2, "batch_size": 24, "threads": 1, "mixed_precision": "no", "report": False}


def network(seed=0, outputs=3, channels=3):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        layers = [nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(8, outputs))


def focal_loss(outputs, targets):
    losses = functional.cross_entropy(outputs, targets, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


def fit(photos, output, **changes):
    objects = {"model": network(), "data": ImageFolder(f"{photos}/train"), "val_data": ImageFolder(f"{photos}/val")}
    return lockstep.fit(**{**QUICK, **objects, "output": output, "resume": "auto", **changes})


if __name__ == "__main__":
    photos, output, *options = sys.argv[1:]
    rank = int(os.environ["RANK"])
    seed = 0 if "alike" in options else rank  # a script that sets no seed builds different ones
    own = network(seed)
    own[1].running_mean.fill_(seed)  # DDP leaves buffers as they are
    own.register_buffer("grid", torch.arange(4.0).expand(3, -1), persistent=False)  # which cannot be written to
    seen = []
    settings = {"model": own, "loss": focal_loss, "model_ema": True, "lr": 0.05, "epochs": 4}
    run = fit(photos, output, callbacks=[seen.append] if rank == 0 else [], **settings)
    (prediction,) = lockstep.load(run, model=own).predict(f"{photos}/val/red/2.png")
    print(f"rank {rank} saw {len(seen)} records, and said {prediction.label}", flush=True)
    if "twice" in options:
        stopped = fit(photos, f"{output}-bf16", mixed_precision="bf16", callbacks=[lambda record: True])
        print(f"rank {rank} finished: {stopped.finished}", flush=True)

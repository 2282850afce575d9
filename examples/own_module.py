"""Trains your own module with your own loss, on photos/train/CLASS/ and photos/val/CLASS/.

python examples/own_module.py
accelerate launch examples/own_module.py
"""

import torch
from torch import nn
from torch.nn import functional
from torchvision.datasets import ImageFolder

import lockstep


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


def focal_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    losses = functional.cross_entropy(outputs, targets, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


def good_enough(record: dict) -> bool:
    return record["split"] == "val" and record["top1"] > 99


train_set = ImageFolder("photos/train")
val_set = ImageFolder("photos/val")
head = nn.Linear(64, len(train_set.classes))
network = nn.Sequential(block(3, 32), block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)

run = lockstep.fit(
    model=network,
    data=train_set,
    val_data=val_set,
    loss=focal_loss,
    callbacks=[good_enough],
    img_size=32,
    epochs=10,
    output="runs/own-module",
    resume="auto",  # after an interrupt or a crash, run the script again
)

image, label = val_set[0]
(prediction,) = lockstep.load(run, model=network).predict(image)
print(f"said {prediction.label} ({prediction.probability:.0%}), and it is {val_set.classes[label]}")

"""The peer: a plain training loop on timm's model, loader, optimizer, schedule and loss.

As a script, it does what timm's train.py does for the flags that `whole_command.py` gives.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_dataset, create_loader, resolve_model_data_config
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import CheckpointSaver

from lockstep.support.machine import usable_cores


class PlainLoop:
    def __init__(
        self,
        model: str | torch.nn.Module,
        size: int,
        batch_size: int,
        channels_last: bool = False,
        autocast: torch.dtype | None = None,
        **model_options: Any,
    ) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.size, self.batch_size, self.autocast = size, batch_size, autocast
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        torch.backends.cudnn.benchmark = True  # as timm's train.py
        if isinstance(model, str):
            model = timm.create_model(model, **{"num_classes": 10} | model_options)
        self.model = model.to(self.device, memory_format=self.layout)
        self.optimizer = create_optimizer_v2(self.model, "adamw", lr=1e-3, weight_decay=0.05)

    def loader(self, folder: Path, training: bool, workers: int | None = None, **options: Any) -> Any:
        config = resolve_model_data_config(self.model) | {"input_size": (3, self.size, self.size)}
        if workers is None:
            workers = 1 if self.device.type == "cpu" else min(usable_cores() - 1, 16)
        return create_loader(
            create_dataset("", str(folder)),
            batch_size=self.batch_size,
            is_training=training,
            color_jitter=None,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=self.device.type == "cuda",
            device=self.device,
            **config | options,
        )

    def updates(self, loader: Any, epochs: int) -> Iterator[None]:
        """Yields after each update."""
        criterion = LabelSmoothingCrossEntropy(0.1)
        schedule, _ = create_scheduler_v2(
            self.optimizer, num_epochs=epochs, warmup_epochs=1, step_on_epochs=False, updates_per_epoch=len(loader)
        )
        scaler = torch.amp.GradScaler(self.device.type, enabled=self.autocast is torch.float16)
        for epoch in range(epochs):
            for step, (images, labels) in enumerate(loader, epoch * len(loader) + 1):
                with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
                    loss = criterion(self.model(images.contiguous(memory_format=self.layout)), labels)
                self.optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(self.optimizer)
                scaler.update()
                schedule.step_update(step)
                yield

    @torch.no_grad()
    def top1(self, loader: Any) -> float:
        self.model.eval()
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            batches = ((images.contiguous(memory_format=self.layout), labels) for images, labels in loader)
            hits = torch.cat([self.model(images).argmax(1) == labels for images, labels in batches])
        self.model.train()
        return 100 * hits.float().mean().item()


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("--num-classes", "--batch-size", "--img-size", "--epochs", "--workers"):
        flags.add_argument(name, type=int)
    for name in ("--data-dir", "--output"):
        flags.add_argument(name, type=Path)
    for name in ("--channels-last", "--amp"):
        flags.add_argument(name, action="store_true")
    flags.add_argument("--model")
    args, _ = flags.parse_known_args()  # the others say what `PlainLoop` always does
    autocast = torch.bfloat16 if args.amp else None
    sizes = (args.img_size, args.batch_size)
    loop = PlainLoop(args.model, *sizes, args.channels_last, autocast, num_classes=args.num_classes)
    train = loop.loader(args.data_dir / "train", training=True, workers=args.workers)
    validation = loop.loader(args.data_dir / "validation", training=False, workers=args.workers)
    args.output.mkdir()
    saver = CheckpointSaver(loop.model, loop.optimizer, checkpoint_dir=str(args.output))
    for step, _ in enumerate(loop.updates(train, args.epochs), 1):
        if step % len(train) == 0:
            saver.save_checkpoint(step // len(train) - 1, metric=loop.top1(validation))


if __name__ == "__main__":
    main()

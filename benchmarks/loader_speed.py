"""Whole loaders, images/s a core, beside timm's `create_loader` and a torchvision v2 loader.

All crop at random (0.08 to 1 of the area), resize bilinearly, flip, and deliver uint8 batches of 64 from one
worker process. Worker and consumer share one core, so the hand-over counts. Building a cache does not.
`jitter` adds TF-NAS's colour jitter and normalizing, against Pillow and torchvision's float pipeline.
`shards` reads the same photos from WebDataset shards, against timm's reader of those, and against our own `files`.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import find_data, finish, isolated, linked_folders, median_ratio, parser, photo_rows
from PIL import Image
from timm.data import create_dataset, create_loader
from torchvision import datasets, io, transforms
from torchvision.transforms import v2

from lockstep.config.settings import TrainSettings
from lockstep.data.augment.device_stage import network_inputs
from lockstep.engine.hardware.runtime import keep_freed_memory
from lockstep.engine.loading import Loader
from lockstep.engine.schedule import Plan
from lockstep.tasks.images.setup import create_task as create_classification

BATCH = 64


def ours(data: Path, size: int, options: dict[str, Any]) -> Iterator[Any]:
    crop = {"crop": "resized", "scale": (0.08, 1.0), "train_interpolation": "bilinear", "img_size": size}
    crop |= {"hflip": 0.5, "group_column": "none"}  # the photos repeat, and their labels mean nothing
    settings = TrainSettings(model="test_resnet", data=str(data), val_data=str(data.parent / "val"), **crop | options)
    images = create_classification(settings, on_gpu=False, resuming=False).train_data
    keep_freed_memory()
    for batch in Loader(images.load, Plan(len(images), BATCH, 10**6).requests(0, 0), 1, torch.device("cpu")):
        yield network_inputs(images, batch) if "hue" in options else batch["images"]


def _endless(loader: Any) -> Iterator[Any]:
    return (images for _ in itertools.count() for images, _ in loader)


def _torch_loader(dataset: Any) -> Iterator[Any]:
    return _endless(
        torch.utils.data.DataLoader(dataset, BATCH, True, num_workers=1, drop_last=True, persistent_workers=True)
    )


def with_timm(data: Path, size: int, options: dict[str, Any]) -> Iterator[Any]:
    images, shape = create_dataset("", str(data)), (3, size, size)
    loader = create_loader(images, shape, BATCH, True, color_jitter=None, num_workers=1, device=torch.device("cpu"))
    return _endless(loader.loader)  # beneath its prefetcher, which would normalize too


def with_timm_shards(data: Path, size: int, options: dict[str, Any]) -> Iterator[Any]:
    images, shape = (
        create_dataset("wds/", str(packed(data)), "train", is_training=True, batch_size=BATCH),
        (3, size, size),
    )
    loader = create_loader(images, shape, BATCH, True, color_jitter=None, num_workers=1, device=torch.device("cpu"))
    return _endless(loader.loader)


def ours_from_shards(data: Path, size: int, options: dict[str, Any]) -> Iterator[Any]:
    return ours(packed(data), size, options)


def packed(data: Path) -> Path:
    shards = data.with_name("shards")
    if not shards.exists():
        command = [sys.executable, "-m", "lockstep", "pack", "--data", data, "--output", shards, "--shard-mb", "20"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return shards


def shard_figures(data: Path, repeats: int, seconds: float) -> dict[str, float]:
    packed(data)
    rates: dict[Any, list[float]] = {with_timm_shards: [], ours: [], ours_from_shards: []}
    for _ in range(repeats):
        for contender, own in rates.items():
            own.append(isolated(rate, contender, data, 224, {"cache": "off"}, seconds)[0])
        print(*(f"{contender.__name__} {own[-1]:,.0f}/s;" for contender, own in rates.items()), flush=True)
    return {
        "shards": median_ratio(rates[ours_from_shards], rates[with_timm_shards]),
        "shards_vs_files": median_ratio(rates[ours_from_shards], rates[ours]),
        "shards_images_per_s": round(statistics.median(rates[ours_from_shards])),
    }


def with_torchvision(data: Path, size: int, options: dict[str, Any]) -> Iterator[Any]:
    steps = v2.Compose([v2.RandomResizedCrop(size, antialias=True), v2.RandomHorizontalFlip()])
    return _torch_loader(datasets.ImageFolder(data, steps, loader=lambda path: io.decode_image(path, "RGB")))


def with_pillow_jitter(data: Path, size: int, options: dict[str, Any]) -> Iterator[Any]:
    steps = [
        transforms.RandomResizedCrop(size),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.2),
    ]
    steps += [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    return _torch_loader(datasets.ImageFolder(data, transforms.Compose(steps)))


def rate(contender: Any, data: Path, size: int, options: dict[str, Any], seconds: float) -> float:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    batches = contender(data, size, options)
    for _ in range(1 if contender is not ours and "large" in str(data) else 3):
        next(batches)
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        images = next(batches)
        if isinstance(images, torch.Tensor):
            images.numpy().reshape(-1)[::4096].sum()  # shared memory costs nothing until it is touched
        count += BATCH
    return count / (time.perf_counter() - started)


def large_photos(folder: Path, photos: list[Path]) -> list[Path]:
    """12-megapixel JPEGs of about 3 MB: enlarged photos, with a sensor's grain."""
    grain = np.random.default_rng(0).integers(-5, 6, (3000, 4000, 1), np.int16)
    for index, photo in enumerate(photos[:8]):
        pixels = np.asarray(Image.open(photo).convert("RGB").resize((4000, 3000))) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.jpg", quality=92)
    return sorted(folder.glob("*.jpg"))


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--repeats", type=int, default=3)
    flags.add_argument("--seconds", type=float, default=2.0)
    flags.add_argument("--cases", nargs="+", help="default: all")
    args = flags.parse_args()
    photos = [path for path, _ in photo_rows(find_data(args.data, "imagenet", "list.txt"))]
    figures = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["LOCKSTEP_CACHE"] = name
        linked_folders(scratch / "val", photos, 10)
        usual = linked_folders(scratch / "photos", photos, 1280)
        peers, jitter = (with_timm, with_torchvision), {"color_jitter": (0.4,), "hue": 0.2}
        at_256 = {f"{kind}_cache": {"cache": kind, "cache_size": 256} for kind in ("jpeg", "raw")}
        groups = [
            (lambda: usual, 224, peers, {"files": {"cache": "off"}, **at_256}),
            (
                lambda: linked_folders(scratch / "large", large_photos(scratch, photos), BATCH),
                224,
                peers,
                {"large_photos": {}},
            ),
            (lambda: find_data(args.data, "cifar10", "train") / "train", 32, peers, {"cifar": {}}),
            (lambda: usual, 224, (with_pillow_jitter,), {"jitter": {"cache": "off", **jitter}}),
        ]
        for prepare, size, rivals, cases in groups:
            cases = {case: options for case, options in cases.items() if case in (args.cases or cases)}
            if not cases:
                continue
            data = prepare()
            entrants = {rival.__name__: (rival, {}) for rival in rivals} | {k: (ours, v) for k, v in cases.items()}
            rates: dict[str, list[float]] = {entrant: [] for entrant in entrants}
            for _ in range(args.repeats):
                for entrant, (contender, options) in entrants.items():
                    rates[entrant].append(isolated(rate, contender, data, size, options, args.seconds)[0])
                print(*(f"{entrant} {values[-1]:,.0f}/s;" for entrant, values in rates.items()), flush=True)
            for case in cases:
                figures[case] = median_ratio(rates[case], rates[rivals[0].__name__])
                if with_torchvision in rivals:
                    figures[f"{case}_vs_torchvision"] = median_ratio(rates[case], rates["with_torchvision"])
                figures[f"{case}_images_per_s"] = round(statistics.median(rates[case]))
        if "shards" in (args.cases or ["shards"]):
            figures |= shard_figures(usual, args.repeats, args.seconds)
    finish(figures, args.json)


if __name__ == "__main__":
    main()

"""`lockstep predict` with efficientnet_b0 beside a plain fp32 timm loop, and its memory at 10,000 and 100,000 images.

Both clocks run from loading the model folder to the last row of a CSV file. The memory runs use a tiny
model, beside which any growth shows the more.
"""

import contextlib
import csv
import statistics
import tempfile
import time
from pathlib import Path

import timm
import torch
from harness import find_data, finish, isolated, linked_folders, median_ratio, parser, photo_rows
from PIL import Image
from timm.data import create_dataset, create_loader, resolve_model_data_config

from lockstep import predict


def model_folder(folder: Path, name: str) -> Path:
    timm.models._hub.save_for_hf(timm.create_model(name), str(folder), safe_serialization=True)
    return folder


def peer(model_path: Path, images: Path, output: Path) -> float:
    started, device = time.perf_counter(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = timm.create_model(f"local-dir:{model_path}", pretrained=True).eval().to(device)
    dataset = create_dataset("", str(images))
    loader = create_loader(dataset, batch_size=32, num_workers=1, device=device, **resolve_model_data_config(model))
    with torch.inference_mode(), open(output, "w", newline="") as file:
        for batch, _ in loader:
            top = model(batch).softmax(1).topk(3)
            csv.writer(file).writerows(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    return time.perf_counter() - started


def ours(model_path: Path, images: Path, output: Path, *flags: str) -> float:
    started = time.perf_counter()
    with contextlib.suppress(SystemExit):
        predict.main([str(images), "--checkpoint", str(model_path), "--output", str(output), *flags])
    seconds = time.perf_counter() - started
    output.unlink()  # fails if the command did
    return seconds


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--repeats", type=int, default=3)
    flags.add_argument("--images", type=int, default=300)
    flags.add_argument("--no-memory", action="store_true")
    args = flags.parse_args()
    photos = [path for path, _ in photo_rows(find_data(args.data, "imagenet", "list.txt"))]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        output, model = scratch / "labels.csv", model_folder(scratch / "b0", "efficientnet_b0")
        setup = (model, linked_folders(scratch / "photos", photos, args.images), output)
        pairs = [(isolated(peer, *setup)[0], isolated(ours, *setup)[0]) for _ in range(args.repeats)]
        figures = {"predict": median_ratio(*zip(*pairs, strict=True))}
        figures["images_per_s"] = round(args.images / statistics.median(seconds for _, seconds in pairs), 1)
        if not args.no_memory:
            Image.open(photos[0]).resize((32, 32)).save(scratch / "small.jpg")
            tiny = model_folder(scratch / "tiny", "test_resnet")
            for count in (10_000, 100_000):
                images = linked_folders(scratch / str(count), [scratch / "small.jpg"], count)
                figures[f"peak_mb_{count}"] = round(isolated(ours, tiny, images, output, "--img-size", "32")[1])
            figures["memory_growth"] = round(figures["peak_mb_100000"] / figures["peak_mb_10000"], 3)
    finish(figures, args.json)


if __name__ == "__main__":
    main()

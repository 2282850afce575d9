"""`lockstep predict` with efficientnet_b0 beside timm's loop in fp32, and its memory at 10,000 and 100,000 images.

The tuned loop is the fastest of a first round: channels-last, batches of 8 or 32, and one loader worker or none.
Both clocks run from loading the model folder to the last row of a CSV file. The memory runs use a tiny
model, beside which any growth shows the more.
"""

import csv
import itertools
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

PLAIN = (False, 32, 1)  # channels-last, the batch size and the workers


def model_folder(folder: Path, name: str) -> Path:
    timm.models._hub.save_for_hf(timm.create_model(name), str(folder), safe_serialization=True)
    return folder


def peer(model_path: Path, images: Path, output: Path, tuning: tuple[bool, int, int]) -> float:
    channels_last, batch_size, workers = tuning
    layout = torch.channels_last if channels_last else torch.contiguous_format
    started, device = time.perf_counter(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = timm.create_model(f"local-dir:{model_path}", pretrained=True).eval().to(device, memory_format=layout)
    dataset = create_dataset("", str(images))
    loading = {"batch_size": batch_size, "num_workers": workers, "persistent_workers": False, "device": device}
    loader = create_loader(dataset, **loading, **resolve_model_data_config(model))
    with torch.inference_mode(), open(output.with_name("peer.csv"), "w", newline="") as file:
        for batch, _ in loader:
            top = model(batch.contiguous(memory_format=layout)).softmax(1).topk(3)
            csv.writer(file).writerows(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    return time.perf_counter() - started


def ours(model_path: Path, images: Path, output: Path, *flags: str) -> float:
    started = time.perf_counter()
    try:
        predict.main([str(images), "--checkpoint", str(model_path), "--output", str(output), *flags])
    except SystemExit as ended:
        if ended.code:
            raise RuntimeError(f"predict ended with {ended.code}") from None
    seconds = time.perf_counter() - started
    output.unlink()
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
        fastest = min(itertools.product([True], (8, 32), (0, 1)), key=lambda tuning: isolated(peer, *setup, tuning)[0])
        turns = [
            (isolated(peer, *setup, PLAIN)[0], isolated(ours, *setup)[0], isolated(peer, *setup, fastest)[0])
            for _ in range(args.repeats)
        ]
        plain, own, tuned = zip(*turns, strict=True)
        figures = {"predict": median_ratio(plain, own), "predict_vs_tuned": median_ratio(tuned, own)}
        figures["images_per_s"] = round(args.images / statistics.median(own), 1)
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

"""Training images/s, data loading included, beside (a) a plain fp32 timm loop and (b) that loop tuned by hand.

(b) is the fastest of each layout, of fp32 and native bf16, and of one loader worker and none. A first round finds it.
Every contender gets the same photos, crop range, batch size and optimizer, runs in a process of its own, and has its
first updates left out.
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import timm
import torch
from harness import find_data, finish, isolated, linked_folders, median_ratio, parser, photo_rows
from plain_timm import PlainLoop

import lockstep
from lockstep.engine.hardware.precision import cpu_has_bf16
from lockstep.nets.classifiers import build_classifier, find_architecture

# Model, image size, and on a CPU the batch size and the updates that are timed.
CASES = {
    "b0_64": ("efficientnet_b0", 64, 64, 12),
    "b0_224": ("efficientnet_b0", 224, 32, 4),
    "resnet18_224": ("resnet18", 224, 32, 4),
    "mobilenetv3_224": ("mobilenetv3_large_100", 224, 32, 4),
    "convnext_224": ("convnext_tiny", 224, 8, 4),
    "tfnas_224": ("tfnas_example", 224, 32, 4),
}
PLAIN = (False, False, None)  # channels-last, bf16, and the workers, where None is the loop's own choice


def peer(data: Path, model: str, size: int, batch: int, steps: int, tuning: tuple[bool, bool, int | None]) -> float:
    channels_last, bf16, workers = tuning
    network: Any = model
    if not timm.is_model(model):
        network = build_classifier(find_architecture(model), 10, pretrained=False)
    loop, times = PlainLoop(network, size, batch, channels_last, torch.bfloat16 if bf16 else None), []
    loader = loop.loader(data / "train", training=True, workers=workers)
    for step, _ in enumerate(loop.updates(loader, epochs=1), 1):
        if step % (steps // 2) == 0:
            if loop.device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter())
    return steps * batch / (times[-1] - times[0])


def ours(data: Path, model: str, size: int, batch: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        same = {"model": model, "img_size": size, "batch_size": batch, "scale": (0.08, 1), "lr": 1e-3, "epochs": 1}
        run = lockstep.fit(
            data=data, output=f"{scratch}/run", cache_dir=scratch, log_interval=steps // 2, report=False, **same
        )
        return statistics.harmonic_mean([row["images_per_s"] for row in run.metrics if row["split"] == "train"][1:])


def list_tunings() -> list[tuple[bool, bool, int | None]]:
    on_gpu = torch.cuda.is_available()
    precisions = (False, True) if on_gpu or cpu_has_bf16() else (False,)
    return list(itertools.product((False, True), precisions, (None,) if on_gpu else (None, 0)))


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--repeats", type=int, default=3)
    flags.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    flags.add_argument("--steps", type=int, help="the updates that are timed; even")
    flags.add_argument("--batch-size", type=int)
    args = flags.parse_args()
    photos = [path for path, _ in photo_rows(find_data(args.data, "imagenet", "list.txt"))]
    figures = {}
    for case in args.cases:
        model, size, batch, steps = CASES[case]
        if torch.cuda.is_available():
            batch, steps = 128, 100
        batch, steps = args.batch_size or batch, args.steps or steps
        results: dict[str, list[tuple[float, float]]] = {"plain": [], "tuned": [], "ours": []}
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch)
            linked_folders(data / "train", photos, batch * steps * 3 // 2)
            linked_folders(data / "val", photos, 10)
            setup = (data, model, size, batch, steps)
            fastest = max(list_tunings(), key=lambda tuning: isolated(peer, *setup, tuning)[0])
            print(case, "is fastest with (channels-last, bf16, workers) =", fastest)
            for _ in range(args.repeats):
                results["plain"].append(isolated(peer, *setup, PLAIN))
                results["ours"].append(isolated(ours, *setup))
                results["tuned"].append(isolated(peer, *setup, fastest))
                print(case, *(f"{k} {v[-1][0]:.1f}/s {v[-1][1]:.0f} MB;" for k, v in results.items()), flush=True)
        speed, memory = ({name: [run[i] for run in runs] for name, runs in results.items()} for i in (0, 1))
        figures[case] = median_ratio(speed["ours"], speed["plain"])
        figures[f"{case}_vs_tuned"] = median_ratio(speed["ours"], speed["tuned"])
        figures[f"{case}_memory"] = median_ratio(memory["ours"], memory["plain"])
        figures[f"{case}_images_per_s"] = round(statistics.median(speed["ours"]), 1)
    finish(figures, args.json)


if __name__ == "__main__":
    main()

"""`cifar10-fast` beside 8 epochs of resnet18 in a plain fp32 timm loop, seed by seed.

`top1` is the recipe's last score within the time that the plain loop takes. `sooner` is that time over the time
at which the recipe first validates at the plain loop's final accuracy. Both clocks include building the model and
reading the data. Ours also includes its cache, validations and checkpoints; the peer validates once.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import find_data, finish, isolated, parser
from plain_timm import PlainLoop
from timm.utils import random_seed

import lockstep
from lockstep.engine.saving.run_folder import RunFolder


def peer(data: Path, seed: int) -> tuple[float, float]:
    started = time.perf_counter()
    random_seed(seed)
    loop = PlainLoop("resnet18", 32, 128)
    # timm's default crop range is for large photos, and would cost the peer some ten points here.
    for _ in loop.updates(loop.loader(data / "train", training=True, scale=(0.7, 1.0)), epochs=8):
        pass
    top1 = loop.top1(loop.loader(data / "val", training=False, crop_pct=1.0))
    return time.perf_counter() - started, top1


def ours(data: Path, seed: int) -> list[tuple[float, float]]:
    started, curve, record = time.perf_counter(), [], RunFolder.record

    def stamped(folder: RunFolder, values: dict[str, Any]) -> None:
        record(folder, values)
        if values["split"] == "val":
            curve.append((time.perf_counter() - started, values["top1"]))

    RunFolder.record = stamped
    with tempfile.TemporaryDirectory() as scratch:
        lockstep.fit(
            config="cifar10-fast", data=data, seed=seed, output=f"{scratch}/run", cache_dir=scratch, report=False
        )
    return curve


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = flags.parse_args()
    data, rows = find_data(args.data, "cifar10", "train"), []
    for seed in args.seeds:
        budget, target = isolated(peer, data, seed)[0]
        curve = isolated(ours, data, seed)[0]
        seconds, top1 = [(0.0, 0.0), *(point for point in curve if point[0] <= budget)][-1]
        reached = next((at for at, score in curve if score >= target), float("inf"))
        rows.append(
            {
                "top1": top1,
                "sooner": budget / reached,
                "seconds": seconds,
                "plain_top1": target,
                "plain_seconds": budget,
            }
        )
        print(f"seed {seed}: {rows[-1]}", flush=True)
    finish({name: round(statistics.mean(row[name] for row in rows), 2) for name in rows[0]}, args.json)


if __name__ == "__main__":
    main()

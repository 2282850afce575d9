"""A grounding epoch with the detector's outputs cached, beside one that recomputes them.

Both runs take the same updates, so their losses must agree. YOLOv3 has random weights, which cost the same time.
"""

import statistics
import tempfile
from typing import Any

import torch
from harness import find_data, finish, isolated, median_ratio, parser

import lockstep
from lockstep.tasks.grounding.yolo import DEFAULT_SIZE, YoloV3


def epoch(settings: dict[str, Any], cache_gb: float) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        run = lockstep.fit(output=f"{scratch}/run", detector_cache_gb=cache_gb, epochs=1, report=False, **settings)
        (record,) = (row for row in run.metrics if row["split"] == "train")
    return record["images_per_s"], record["loss"]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--repeats", type=int, default=3)
    flags.add_argument("--detr-entries", type=int, default=32, help="the size of an epoch")
    flags.add_argument("--yolo-entries", type=int, default=8)
    args = flags.parse_args()
    data, figures = find_data(args.data, "coco-refs", "refs.json"), {}
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(YoloV3(80, DEFAULT_SIZE).state_dict(), f"{scratch}/yolov3.pth")
        # Validating on the training entries keeps the part that is not timed short.
        shared = {"data": data / "refs.json", "image_root": data / "images", "cache_dir": scratch, "val_split": "train"}
        cases = {
            "detr": {"config": "refclip-detr", "max_samples": args.detr_entries},
            "yolov3": {
                "config": "refclip-refcoco",
                "detector": f"{scratch}/yolov3.pth",
                "max_samples": args.yolo_entries,
            },
        }
        for name, case in cases.items():
            settings = shared | case | {"batch_size": min(case["max_samples"], 64), "model_ema": False}
            isolated(epoch, settings, 64)  # fills the cache
            pairs = [(isolated(epoch, settings, 64)[0], isolated(epoch, settings, 0)[0]) for _ in range(args.repeats)]
            print(name, pairs, flush=True)
            figures[name] = median_ratio((cached[0] for cached, _ in pairs), (fresh[0] for _, fresh in pairs))
            figures[f"{name}_cached_images_per_s"] = round(statistics.median(cached[0] for cached, _ in pairs), 1)
            figures[f"{name}_loss_difference"] = max(abs(cached[1] - fresh[1]) for cached, fresh in pairs)
    finish(figures, args.json)


if __name__ == "__main__":
    main()

"""The whole command, from its start to its exit, beside timm's: efficientnet_b0 at 224 px, on 245 and 153 photos.

The photos are of `scenes`, sea or not. Both train with AdamW in batches of 32, validate and save after each epoch, and
start with no cache. The peer is --timm-script, or else `plain_timm.py`, which takes the same flags. One epoch of it is
first timed with each layout, precision and number of workers, one choice after the other, and it keeps the fastest.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from finetune import linked, sea_or_not
from harness import find_data, finish, median_ratio, parser

from lockstep.engine.hardware.precision import cpu_has_bf16

TIMM = "--num-classes 2 --batch-size 32 --opt adamw --lr 1e-3 --sched-on-updates --warmup-epochs 1 --color-jitter 0"
CHOICES = (
    ("--channels-last", ""),
    ("--amp --amp-dtype bfloat16", "") if cpu_has_bf16() else ("",),  # emulated, it is many times slower
    ("--workers 1", "--workers 0", "--workers 2"),
)


def time_command(*words: object) -> float:
    """Infinite if it fails, as timm's script may with no workers."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, *map(str, words), "--output", f"{scratch}/run"]
        environment = os.environ | {"LOCKSTEP_CACHE": f"{scratch}/cache"}
        started = time.perf_counter()
        code = subprocess.run(command, stdout=subprocess.DEVNULL, env=environment, check=False).returncode
        return float("inf") if code else time.perf_counter() - started


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--timm-script", type=Path, default=Path(__file__).with_name("plain_timm.py"), help="train.py")
    flags.add_argument("--epochs", type=int, nargs="+", default=[2, 10])
    flags.add_argument("--repeats", type=int, default=3)
    flags.add_argument("--model", default="efficientnet_b0")
    flags.add_argument("--img-size", type=int, default=224)
    flags.add_argument("--peer-flags", help="in place of the search")
    args = flags.parse_args()
    scenes = find_data(args.data, "scenes", "train.csv")
    figures = {}
    with tempfile.TemporaryDirectory() as data:
        linked(Path(data, "train"), sea_or_not(scenes / "train.csv", 245))
        linked(Path(data, "validation"), sea_or_not(scenes / "val.csv", 153))
        same = ["--model", args.model, "--img-size", args.img_size]

        def time_peer(chosen: str, epochs: int) -> float:
            own = f"{TIMM} {chosen} --device cpu --epochs {epochs}".split()
            return time_command(args.timm_script, "--data-dir", data, *same, *own)

        fastest = args.peer_flags
        if fastest is None:
            time_one_epoch = functools.cache(lambda choices: time_peer(" ".join(choices), epochs=1))
            best = tuple(options[0] for options in CHOICES)
            for place, options in enumerate(CHOICES):
                best = min(((*best[:place], option, *best[place + 1 :]) for option in options), key=time_one_epoch)
            fastest = " ".join(filter(None, best))
        print("The peer gets", fastest, flush=True)
        for epochs in args.epochs:
            ours = ["-m", "lockstep", "train", "--data", data, *same, "--epochs", epochs]
            turns = [(time_peer(fastest, epochs), time_command(*ours)) for _ in range(args.repeats)]
            print(epochs, "epochs:", [f"{peer:.1f} s against our {own:.1f}" for peer, own in turns], flush=True)
            if float("inf") in sum(turns, ()):
                sys.exit("error: a command failed.")
            peer_seconds, own_seconds = zip(*turns, strict=True)
            figures[f"whole_{epochs}_epochs"] = median_ratio(peer_seconds, own_seconds)
            figures[f"whole_{epochs}_epochs_seconds"] = round(statistics.median(own_seconds), 1)
            figures[f"whole_{epochs}_epochs_peer_seconds"] = round(statistics.median(peer_seconds), 1)
    finish(figures, args.json)


if __name__ == "__main__":
    main()

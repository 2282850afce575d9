"""The cases of train_speed.py and loader_speed.py: this checkout's speed over a release's.

Two runs of one program differ by 15% on a shared machine. So both contenders stay alive and take short turns, and each
figure is the median ratio of turns that follow each other. Each contender runs its own tree's benchmark code.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import loader_speed
import train_speed
from harness import ROOT, find_data, finish, linked_folders, median_ratio, parser, photo_rows

RELEASE = "c0bf370"
TURNS = {"b0_64": 44, "b0_224": 12, "resnet18_224": 12}
TURNS |= {"files": 30, "jpeg_cache": 50, "raw_cache": 60, "large_photos": 50, "cifar": 80, "jitter": 16}


def unpacked(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@contextlib.contextmanager
def contender(tree: Path, case: dict[str, Any], cache: Path) -> Iterator[subprocess.Popen[str]]:
    paths = os.pathsep.join([str(tree / "src"), str(tree / "benchmarks")])
    process = subprocess.Popen(
        [sys.executable, "-P", ROOT / "benchmarks/in_turns.py", json.dumps(case | {"tree": str(tree)})],
        env=os.environ | {"PYTHONPATH": paths, "LOCKSTEP_CACHE": str(cache)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    with process:  # closing its input ends it
        yield process


def take_turn(process: Any) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def ratio(case: dict[str, Any], *, release: Path, turns: int, cache: Path) -> float:
    with contender(ROOT, case, cache) as ours, contender(release, case, cache) as theirs:
        rates: dict[Any, list[float]] = {ours: [], theirs: []}
        for process in rates:
            take_turn(process)  # sets it up
        for turn in range(turns):
            for process in (ours, theirs) if turn % 2 else (theirs, ours):
                rates[process].append(take_turn(process))
    print(*(f"{own:,.1f}/{other:,.1f}" for own, other in zip(rates[ours], rates[theirs], strict=True)), flush=True)
    return median_ratio(rates[ours], rates[theirs])


def training_case(name: str, photos: list[Path], *, turns: int, scratch: Path) -> dict[str, Any]:
    model, size, batch, _ = train_speed.CASES[name]
    updates = 2 if size < 224 else 1  # that are timed in a turn, after as many that are not
    steps = 2 * updates * (turns + 2)
    linked_folders(scratch / name / "train", photos, batch * steps)
    linked_folders(scratch / name / "val", photos, 10)
    return {"training": [str(scratch / name), model, size, batch, steps], "updates": updates}


def loading_case(name: str, photos: list[Path], *, data: Path, scratch: Path) -> dict[str, Any]:
    if name == "cifar":
        return {"loading": [str(find_data(data, "cifar10", "train") / "train"), 32, {}]}
    linked_folders(scratch / name / "val", photos, 10)
    if name == "large_photos":
        folder = linked_folders(
            scratch / name / "photos", loader_speed.large_photos(scratch, photos), loader_speed.BATCH
        )
    else:
        folder = linked_folders(scratch / name / "photos", photos, 1280)
    options = {
        "files": {"cache": "off"},
        "jpeg_cache": {"cache": "jpeg", "cache_size": 256},
        "raw_cache": {"cache": "raw", "cache_size": 256},
        "large_photos": {},
        "jitter": {"cache": "off", "color_jitter": [0.4], "hue": 0.2},
    }
    return {"loading": [str(folder), 224, options[name]]}


def main() -> None:
    names = list(TURNS)
    flags = parser(__doc__)
    flags.add_argument("--release", default=RELEASE, help="a commit")
    flags.add_argument("--cases", nargs="+", choices=names, default=names)
    flags.add_argument("--turns", type=int, help="default: as many as take each case a few minutes at most")
    args = flags.parse_args()
    photos = [path for path, _ in photo_rows(find_data(args.data, "imagenet", "list.txt"))]
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        release = unpacked(args.release, scratch / "release")
        for name in args.cases:
            turns = args.turns or TURNS[name]
            if name in train_speed.CASES:
                case = training_case(name, photos, turns=turns, scratch=scratch)
            else:
                case = loading_case(name, photos, data=args.data, scratch=scratch)
            print(name, "images/s, now/release:", end=" ", flush=True)
            figures[name] = ratio(case, release=release, turns=turns, cache=scratch / "cache")
    finish(figures, args.json)


if __name__ == "__main__":
    main()

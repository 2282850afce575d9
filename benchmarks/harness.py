"""What the benchmarks share: flags, data, child processes and results."""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from lockstep.config.settings import SourceSettings
from lockstep.storage.staging import stage_locally

ROOT = Path(__file__).resolve().parents[1]


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--data", type=Path, help="the data set, or a folder that holds it or its .tar.xz")
    flags.add_argument("--json", type=Path, help="write the headline figures here")
    return flags


def find_data(given: Path | None, name: str, marker: str) -> Path:
    """The folder of the set `name`, known by holding `marker`."""
    if given is None:
        sys.exit(f"error: give --data, the {name} set or a folder that holds it.")
    for place in (given, given / name, given / f"{name}.tar.xz", given.parent, given.parent / name):
        folder = Path(stage_locally(str(place), SourceSettings()))
        if (folder / marker).exists():
            return folder.resolve()
    sys.exit(f"error: {given} holds no {name} with a {marker}.")


def photo_rows(folder: Path) -> list[tuple[Path, int]]:
    rows = (line.rsplit(None, 1) for line in (folder / "list.txt").read_text().splitlines())
    return [(folder / path, int(label)) for path, label in rows]


def linked_folders(folder: Path, photos: Sequence[Path], count: int, classes: int = 10) -> Path:
    """Class folders of `count` links to `photos`, which every contender can read."""
    for index in range(count):
        photo, parent = photos[index % len(photos)], folder / str(index % classes)
        parent.mkdir(parents=True, exist_ok=True)
        (parent / f"{index}{photo.suffix}").symlink_to(photo)
    return folder


def _measured(function: Callable[..., Any], arguments: tuple) -> tuple[Any, float]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    multiprocessing.set_start_method("fork", force=True)  # the default that loaders have in a script
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def isolated(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result and the peak memory in MB, from a new process, so that no contender inherits another's tuning."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "timm", "timm.data", "accelerate", "torchvision"])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(_measured, function, arguments).result()


def lockstep_command(*words: object, environment: Mapping[str, str] | None = None) -> str:
    """Runs it in a new process, and returns what it printed."""
    command = [sys.executable, "-m", "lockstep", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout


def median_ratio(ours: Iterable[float], theirs: Iterable[float]) -> float:
    return round(statistics.median(a / b for a, b in zip(ours, theirs, strict=True)), 3)


def finish(figures: dict[str, Any], path: Path | None) -> None:
    print(json.dumps(figures, indent=1))
    if path:
        path.write_text(json.dumps(figures, indent=1) + "\n")

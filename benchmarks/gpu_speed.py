"""Training images/s on a CUDA card, loading included, beside a plain timm loop with AMP and channels-last.

The peer is the faster of fp16 and bf16. Every contender gets the same images, crop range, batch size and optimizer.
Each lives in a process of its own, and they take turns. A turn begins with updates that are not timed, which use up
the batches that the loader prepared during the pause. Without --data, the images are generated JPEGs.
"""

import contextlib
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import find_data, finish, linked_folders, median_ratio, parser, photo_rows
from PIL import Image
from plain_timm import PlainLoop

import lockstep
from lockstep.engine.hardware.graphs import Graphed
from lockstep.engine.learner import Learner
from lockstep.support.machine import usable_cores

PEERS = {"plain_fp16": torch.float16, "plain_bf16": torch.bfloat16}
OURS: dict[str, dict[str, Any]] = {
    "default": {},
    "graphs": {"cuda_graphs": True},
    "compiled": {"cuda_graphs": True, "compile": True},
}
# Model, image size, and the most updates that a turn times.
CASES = {
    "b0_224": ("efficientnet_b0", 224, 40),
    "resnet50_224": ("resnet50", 224, 40),
    "b0_32": ("efficientnet_b0", 32, 60),
}
MOST_TIMED_S = 2.0


@dataclass(frozen=True)
class Setup:
    model: str
    size: int
    batch_size: int
    untimed_updates: int
    timed_updates: int
    folder: Path


def _turns(setup: Setup, orders: Connection) -> Iterator[None]:
    """Is advanced before each update. Sends the start-up's seconds, and then each turn's images/s."""
    orders.send(None)
    orders.recv()
    since = time.perf_counter()
    yield from [None] * 3
    torch.cuda.synchronize()
    orders.send(time.perf_counter() - since)
    while orders.recv():
        yield from [None] * setup.untimed_updates
        torch.cuda.synchronize()
        since = time.perf_counter()
        updates = 0
        while updates < setup.timed_updates and time.perf_counter() - since < MOST_TIMED_S:
            yield
            updates += 1
        torch.cuda.synchronize()
        orders.send(updates * setup.batch_size / (time.perf_counter() - since))
    sys.exit()


def _refuse_to_go_on(_: Any, cause: str) -> None:
    raise RuntimeError(f"CUDA graphs were given up: {cause}")


def _train(name: str, setup: Setup, turns: Iterator[None]) -> None:
    if name in PEERS:
        loop = PlainLoop(setup.model, setup.size, setup.batch_size, channels_last=True, autocast=PEERS[name])
        updates = loop.updates(loop.loader(setup.folder / "train", training=True), epochs=1)
        for _ in turns:
            next(updates)
    Graphed._give_up = _refuse_to_go_on  # or a plain run's speed would be reported under another name
    update = Learner.update

    def in_turn(*arguments: Any) -> Any:
        next(turns)
        return update(*arguments)

    Learner.update = in_turn
    same = {"model": setup.model, "img_size": setup.size, "batch_size": setup.batch_size, "scale": (0.08, 1)}
    output = tempfile.mkdtemp(dir=setup.folder.parent)
    places = {"data": setup.folder, "output": output, "cache_dir": setup.folder.parent / "cache"}
    lockstep.fit(epochs=1, lr=1e-3, report=False, **same, **places, **OURS[name])


def _contend(name: str, setup: Setup, orders: Connection, prelude: str) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    multiprocessing.set_start_method("fork", force=True)  # the default that loaders have in a script
    exec(prelude, {})
    try:
        _train(name, setup, _turns(setup, orders))
    except Exception as error:
        orders.send(f"{type(error).__name__}: {error}"[:1000])
        raise


class Contender:
    """Answers once when it is set up, and then once for each turn. After a failure, its answers are None."""

    def __init__(self, orders: Connection) -> None:
        self._orders = orders
        self.failure: str | None = None

    def order(self, goes_on: bool) -> None:
        with contextlib.suppress(ConnectionError):
            self._orders.send(goes_on)

    def answer(self) -> Any:
        try:
            value = self.failure or self._orders.recv()
        except (EOFError, ConnectionError):
            value = "Its process died."
        if isinstance(value, str):
            self.failure = value
        return None if self.failure else value

    def take_turn(self) -> Any:
        self.order(goes_on=True)
        return self.answer()


@contextlib.contextmanager
def started(name: str, setup: Setup, prelude: str = "") -> Iterator[Contender]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["plain_timm", "lockstep.api", "lockstep.engine.session", "torch._dynamo"])
    ours, theirs = context.Pipe()
    process = context.Process(target=_contend, args=(name, setup, theirs, prelude))
    process.start()
    theirs.close()
    contender = Contender(ours)
    try:
        yield contender
    finally:
        contender.order(goes_on=False)
        process.join(20)
        process.kill()


def _generated(folder: Path, width: int, height: int) -> list[Path]:
    """Blurred noise with grain, which at 500 x 375 takes about as many bytes as an ImageNet photo."""
    generator = np.random.default_rng(0)
    for index in range(100):
        coarse = Image.fromarray(generator.integers(0, 200, (height // 8, width // 8, 3), np.uint8))
        pixels = np.asarray(coarse.resize((width, height))) + generator.integers(0, 24, (height, width, 1), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg", quality=92)
    return sorted(folder.glob("*.jpg"))


def _images(data: Path | None, size: int, folder: Path) -> list[Path]:
    if data is None:
        return _generated(folder, 32, 32) if size == 32 else _generated(folder, 500, 375)
    if size == 32:
        return sorted(find_data(data, "cifar10", "train").glob("train/*/*"))
    return [path for path, _ in photo_rows(find_data(data, "imagenet", "list.txt"))]


@contextlib.contextmanager
def prepared(case: str, data: Path | None, *, batch_size: int, rounds: int, brief: bool = False) -> Iterator[Setup]:
    """`brief` makes a case so small that it shows only that the code runs."""
    model, size, timed_updates = CASES[case]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "data")
        prefetched = 2 * min(usable_cores(), 17)  # two a worker, and two on their way to the card
        setup = Setup(model, size, batch_size, untimed_updates=prefetched, timed_updates=timed_updates, folder=folder)
        if brief:
            setup = Setup("test_resnet", size, batch_size=4, untimed_updates=1, timed_updates=1, folder=folder)
        updates = 4 + rounds * (setup.untimed_updates + setup.timed_updates) + setup.untimed_updates
        images = _images(data, size, Path(scratch))
        linked_folders(folder / "train", images, updates * setup.batch_size)
        linked_folders(folder / "val", images, 10)
        yield setup


def default_batch_size() -> int:
    """128, or less on a card that could not hold all the contenders at once."""
    gigabytes = torch.cuda.get_device_properties(0).total_memory / 2**30
    return next((batch_size for batch_size in (128, 64, 32, 16) if gigabytes >= 0.45 * batch_size), 8)


def compare(
    case: str, setup: Setup, ours: list[str], *, rounds: int, deadline: float = math.inf, prelude: str = ""
) -> dict[str, Any]:
    """After the first, no round starts that would end past `deadline`, on the monotonic clock."""
    lacks_bf16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    peers = ["plain_fp16"] if lacks_bf16 else list(PEERS)
    with contextlib.ExitStack() as stack:
        contenders = {name: stack.enter_context(started(name, setup, prelude)) for name in [*peers, *ours]}
        for contender in contenders.values():
            contender.answer()
        # One at a time, or cuDNN would time its kernels on a busy card.
        start_seconds = {name: contender.take_turn() for name, contender in contenders.items()}
        speeds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(rounds):
            since = time.monotonic()
            for name, contender in contenders.items():
                speeds[name].append(contender.take_turn())
                time.sleep(0.3)  # its workers fill their queues
            if 2 * time.monotonic() - since > deadline:
                break
        for contender in contenders.values():
            contender.order(goes_on=False)  # all at once, so that they end side by side
    figures: dict[str, Any] = {f"{case}_{name}_error": one.failure for name, one in contenders.items() if one.failure}
    speeds = {name: values for name, values in speeds.items() if not contenders[name].failure}
    peer = max((speeds[name] for name in PEERS if name in speeds), key=statistics.median, default=None)
    for name, values in speeds.items():
        if peer and name in ours:
            figures[f"{case}_{name}"] = median_ratio(values, peer)
        figures[f"{case}_{name}_images_per_s"] = round(statistics.median(values))
        figures[f"{case}_{name}_start_s"] = round(start_seconds[name], 1)
        figures[f"{case}_rounds"] = len(values)
    return figures


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--repeats", type=int, default=3)
    flags.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    flags.add_argument("--ours", nargs="+", choices=list(OURS), default=list(OURS))
    flags.add_argument("--batch-size", type=int, help="default: 128, or less on a small card")
    args = flags.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this needs a CUDA card. train_speed.py measures a CPU.")
    batch_size = args.batch_size or default_batch_size()
    figures: dict[str, Any] = {"card": torch.cuda.get_device_name(), "batch_size": batch_size}
    for case in args.cases:
        with prepared(case, args.data, batch_size=batch_size, rounds=args.repeats) as setup:
            figures |= compare(case, setup, args.ours, rounds=args.repeats)
    finish(figures, args.json)


if __name__ == "__main__":
    main()

"""One contender of against_release.py. For each line of its input it takes a turn, and prints its images/s."""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import loader_speed
import torch
import train_speed

import lockstep
from lockstep.engine.learner import Learner

LOADING_TURN_S = 0.2


def training_turns(updates: int, batch_size: int, answers: IO[str]) -> Iterator[None]:
    """Yields before each update."""
    for _ in sys.stdin:
        yield from [None] * updates
        started = time.perf_counter()
        yield from [None] * updates
        print(updates * batch_size / (time.perf_counter() - started), file=answers, flush=True)
    sys.exit()


def train(case: dict[str, Any], answers: IO[str]) -> None:
    data, model, size, batch_size, steps = case["training"]
    turns = training_turns(case["updates"], batch_size, answers)
    update = Learner.update

    def in_turn(*arguments: Any) -> Any:
        next(turns)
        return update(*arguments)

    Learner.update = in_turn
    train_speed.ours(Path(data), model, size=size, batch=batch_size, steps=steps)


def load(case: dict[str, Any], answers: IO[str]) -> None:
    data, size, options = case["loading"]
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    batches = loader_speed.ours(Path(data), size, options)
    for _ in sys.stdin:
        for _ in range(3):  # those that the worker made while it was not this one's turn
            next(batches)
        started = time.perf_counter()
        count = 0
        while time.perf_counter() - started < LOADING_TURN_S:
            touch(next(batches))
            count += loader_speed.BATCH
        rate = count / (time.perf_counter() - started)
        time.sleep(2.5 * loader_speed.BATCH / rate)  # lets the worker fill its queue, and fall idle
        print(rate, file=answers, flush=True)


def touch(images: Any) -> None:
    if isinstance(images, torch.Tensor):
        images.numpy().reshape(-1)[::4096].sum()  # shared memory costs nothing until it is touched


def main() -> None:
    case = json.loads(sys.argv[1])
    assert Path(lockstep.__file__).is_relative_to(case["tree"])
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the log
    if "training" in case:
        train(case, answers)
    else:
        load(case, answers)


if __name__ == "__main__":
    main()

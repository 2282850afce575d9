"""Kills `accelerate launch train.py` at seeded moments, and compares the result with an unbroken run's.

The run has dropout, accumulation, RandAugment, CutMix, erasing, EMA and a loader worker. Signals go to the launcher
and all its descendants, as a scheduler's do. Exits with 1 if any weight, record or finished update is off.
"""

import contextlib
import json
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from harness import ROOT, finish, parser

PHASES = ("step", "validation", "save")
STEPS_PER_EPOCH = 6
TIMINGS = ("images_per_s", "data_wait", "seconds")
FLAGS = """--model test_efficientnet --drop 0.2 --drop-path 0.1 --batch-size 32 --grad-accum-steps 2 --max-samples 200
--img-size 32 --aa rand-m5-n1 --cutmix 1 --reprob 0.3 --model-ema --workers 1 --threads 1 --val-batch-size 8
--checkpoint-steps 2 --log-interval 1 --no-report --resume auto"""


def launch(run: Path, processes: int, flags: list[str]) -> psutil.Popen:
    config = ROOT / "accelerate_configs" / ("cpu.yaml" if processes == 1 else "multi_cpu.yaml")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(config)]
    command += ["--num_processes", str(processes), "--main_process_port", port, str(ROOT / "train.py")]
    with open(run.with_suffix(".log"), "a") as log:
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        return psutil.Popen([*command, *flags, "--output", str(run)], stdout=log, stderr=log, env=environment)


def records(run: Path) -> list[dict]:
    with contextlib.suppress(OSError, ValueError):
        rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return [{key: value for key, value in row.items() if key not in TIMINGS} for row in rows]
    return []


def saved_step(run: Path) -> int:
    return max((int(path.parent.name[5:]) for path in run.glob("checkpoints/step-????????/manifest.json")), default=0)


def is_in(phase: str, run: Path, after_step: int) -> bool:
    rows = records(run)
    if not rows or rows[-1]["step"] <= after_step:
        return False
    validating = rows[-1]["split"] == "train" and rows[-1]["step"] % STEPS_PER_EPOCH == 0
    if phase == "save":
        return (
            any(run.glob("checkpoints/.*.partial")) or any(run.glob(".best.partial")) or any(run.glob(".last.partial"))
        )
    return validating == (phase == "validation")


def interrupt(job: psutil.Popen, run: Path, phase: str, number: int, after_step: int, delay_s: float) -> bool:
    """False if the run ended first."""
    identity = run / "run.json"  # rewritten by each launch, just before it cuts the records back
    before = identity.stat().st_mtime_ns if identity.exists() else 0
    while job.poll() is None and not (identity.exists() and identity.stat().st_mtime_ns != before):
        time.sleep(0.02)
    time.sleep(0.05)
    family = []
    while job.poll() is None:
        if len(family) < 2 or not is_in(phase, run, after_step):
            with contextlib.suppress(psutil.Error):
                family = [job, *job.children(recursive=True)]
            time.sleep(0.002)
            continue
        time.sleep(0 if phase == "save" else delay_s)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        job.wait()
        return wait_for(family)
    return False


def wait_for(family: list[psutil.Process]) -> bool:
    for process in family:
        with contextlib.suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)
    return True


def complete(run: Path, processes: int, flags: list[str]) -> list:
    if launch(run, processes, flags).wait():
        sys.exit(run.with_suffix(".log").read_text()[-4000:])
    final = run / "checkpoints" / f"step-{saved_step(run):08d}"
    files = [run / "best/model.safetensors", run / "last/model.safetensors", *sorted(final.glob("[mab]*.safetensors"))]
    return [records(run), *(file.read_bytes() for file in files)]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--kills", type=int, default=30, help="for each process count")
    options.add_argument("--kills-per-run", type=int, default=10)
    options.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    options.add_argument("--seed", type=int, default=0)
    args = options.parse_args()
    chance, tally = random.Random(args.seed), Counter[str]()
    flags = [*FLAGS.split(), "--epochs", str(min(args.kills, args.kills_per_run) + 2)]
    flags += ["--data", str(args.data)] if args.data else []
    with tempfile.TemporaryDirectory() as scratch:
        for processes in args.processes:
            expected = complete(Path(scratch, f"unbroken-{processes}"), processes, flags)
            kinds = [(phase, number) for phase in PHASES for number in (signal.SIGKILL, signal.SIGTERM)]
            plan = [kind for _ in range(args.kills) for kind in chance.sample(kinds, len(kinds))][: args.kills]
            while plan:
                run = Path(scratch, f"run-{tally['runs']}")
                for phase, number in plan[: args.kills_per_run]:
                    after_step, delay_s = saved_step(run) + chance.randrange(4), chance.uniform(0, 0.03)
                    if not interrupt(launch(run, processes, flags), run, phase, number, after_step, delay_s):
                        break
                    plan.pop(0)
                    tally.update(["kills", f"{number.name.lower()}_in_{phase}"])
                    lost = records(run)[-1]["step"] - saved_step(run) if number == signal.SIGTERM else 0
                    tally["updates_lost_to_sigterm"] += max(lost, 0)
                    print(
                        f"{processes} processes: {number.name} in a {phase}, saved step {saved_step(run)}", flush=True
                    )
                tally["runs"] += 1
                tally["identical_runs"] += complete(run, processes, flags) == expected
    finish(dict(sorted(tally.items())), args.json)
    sys.exit(tally["identical_runs"] != tally["runs"] or tally["updates_lost_to_sigterm"] > 0)


if __name__ == "__main__":
    main()

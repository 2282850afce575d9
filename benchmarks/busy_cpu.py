"""The share of its idle rate that CPU training keeps beside a second training, and beside one busy process a core.

efficientnet_b0 at 32 px, on the digits or --data. The trainings stay alive, and are paused when it is not their turn.
A fair share is a half.
"""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import ROOT, finish, median_ratio, parser

from lockstep.support.machine import usable_cores

FLAGS = "--model efficientnet_b0 --img-size 32 --log-interval 2 --epochs 999 --val-interval 999 --checkpoint-epochs 999"


@contextlib.contextmanager
def started(command: list[str], environment: dict[str, str]) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(
        [sys.executable, *command], env=os.environ | environment, stdout=subprocess.DEVNULL
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def running(*processes: subprocess.Popen) -> Iterator[None]:
    for process in processes:
        process.send_signal(signal.SIGCONT)
    yield
    for process in processes:
        process.send_signal(signal.SIGSTOP)


class Training:
    def __init__(self, checkout: Path, data: Path | None, stack: contextlib.ExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = ["-m", "lockstep.train", *FLAGS.split(), f"--data={data or 'digits'}", f"--output={self.folder}"]
        environment = {"PYTHONPATH": str(checkout / "src"), "CUDA_VISIBLE_DEVICES": ""}
        self.process = stack.enter_context(started(command, environment))
        with running(self.process):
            self.rate(records=1)

    def _rates(self) -> list[float]:
        file = self.folder / "metrics.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line)["images_per_s"] for line in lines]

    def rate(self, records: int) -> float:
        """Leaves out the record that holds the pause, and the one after it."""
        first = len(self._rates()) + 2
        while len(self._rates()) < first + records:
            if self.process.poll() is not None:
                sys.exit("error: a training ended early.")
            time.sleep(0.3)
        return statistics.harmonic_mean(self._rates()[first : first + records])


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--repeats", type=int, default=3)
    flags.add_argument("--records", type=int, default=5, help="of two updates each, in a turn")
    flags.add_argument("--beside", type=Path, help="another checkout to measure too")
    args = flags.parse_args()
    checkouts = {"": ROOT} | ({"beside_": args.beside.resolve()} if args.beside else {})
    rates: dict[str, dict[str, list[float]]] = {name: {} for name in checkouts}
    with contextlib.ExitStack() as stack:
        pairs = {name: [Training(checkout, args.data, stack) for _ in range(2)] for name, checkout in checkouts.items()}
        loops = [stack.enter_context(started(["-c", "while True: pass"], {})) for _ in range(usable_cores())]
        for loop in loops:
            loop.send_signal(signal.SIGSTOP)
        for _ in range(args.repeats):
            for case in ("idle", "second_training", "busy_loops"):
                for name, (training, second) in pairs.items():
                    others = {"idle": [], "second_training": [second.process], "busy_loops": loops}[case]
                    with running(training.process, *others):
                        rates[name].setdefault(case, []).append(training.rate(args.records))
    figures = {}
    for name, own in rates.items():
        figures[f"{name}idle_images_per_s"] = round(statistics.median(own["idle"]), 1)
        figures |= {name + case: median_ratio(own[case], own["idle"]) for case in ("second_training", "busy_loops")}
    if args.beside:
        figures["idle_vs_beside"] = median_ratio(rates[""]["idle"], rates["beside_"]["idle"])
    finish(figures, args.json)


if __name__ == "__main__":
    main()

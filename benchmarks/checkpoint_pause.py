"""How long a resnet50 checkpoint holds training up, beside a bare `accelerator.save_state` of the same run."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from harness import finish, median_ratio, parser

import lockstep
from lockstep.engine.loop import Trainer


def main() -> None:
    args = parser(__doc__).parse_args()
    ours, bare, background, save = [], [], [], Trainer._save_checkpoint

    def timed_bare(trainer: Trainer) -> None:
        started = time.perf_counter()
        trainer.learner.accelerator.save_state(str(trainer.folder.path / "bare"))
        bare.append(time.perf_counter() - started)
        shutil.rmtree(trainer.folder.path / "bare")

    def both(trainer: Trainer) -> None:
        trainer.folder.check(wait=True)  # as if the last save were minutes ago
        bare_first = len(ours) % 2
        if bare_first:
            timed_bare(trainer)
        started = time.perf_counter()
        save(trainer)
        ours.append(time.perf_counter() - started)
        trainer.folder.check(wait=True)
        background.append(time.perf_counter() - started - ours[-1])
        if not bare_first:
            timed_bare(trainer)

    Trainer._save_checkpoint = both
    with tempfile.TemporaryDirectory() as scratch:
        small = {"img_size": 32, "batch_size": 8, "max_samples": 80, "epochs": 1, "checkpoint_steps": 1}
        lockstep.fit(model="resnet50", data=args.data, output=Path(scratch, "run"), report=False, **small)
    seconds = {"pause_s": ours, "bare_s": bare, "background_s": background}
    medians = {name: round(statistics.median(values), 3) for name, values in seconds.items()}
    finish({"pause_vs_bare": median_ratio(ours, bare), **medians}, args.json)


if __name__ == "__main__":
    main()

"""What the host does for one update of efficientnet_b0 at 32 px on CUDA: torch operations, and milliseconds.

Views are not counted, and a graph's replay counts as one operation. On a card, the time is that of an update that
starts on an idle GPU. With no card, the tests' stand-in is used, and the time leaves out the operations themselves
but includes the stand-in's own checks.
"""

import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from harness import ROOT, finish, isolated, parser
from torch.utils._python_dispatch import TorchDispatchMode

CASES: dict[str, dict[str, Any]] = {
    "plain": {},
    "augmented": {"model_ema": True, "ricap": 0.3, "reprob": 0.25, "clip_grad": 1},
}
UNTIMED_UPDATES = 3


class Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations = 0
        self.seconds = 0.0

    def add(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = operation(*args, **kwargs)
        self.seconds += time.perf_counter() - started
        self.operations += not getattr(operation, "is_view", False)
        return result

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return self.add(operation, *args, **(kwargs or {}))


def measure(source: Path, options: dict[str, Any]) -> tuple[int, float]:
    for name in [name for name in sys.modules if name.partition(".")[0] == "lockstep"]:
        del sys.modules[name]
    sys.path[:0] = [str(source), str(ROOT / "tests")]
    has_card = torch.cuda.is_available()
    if not has_card:
        import stand_in

        stand_in.install()
    import lockstep
    from lockstep.engine.learner import Learner

    assert Path(lockstep.__file__).is_relative_to(source)
    update = Learner.update
    replay = torch.cuda.CUDAGraph.replay
    tallies: list[Tally] = []
    seconds: list[float] = []
    torch.cuda.CUDAGraph.replay = lambda graph: tallies[-1].add(replay, graph)

    def measured(learner: Any, step: int, batches: Any) -> Any:
        batch = next(batches)  # loading is not the subject
        tallies.append(Tally())
        torch.cuda.synchronize()
        started = time.perf_counter()
        if has_card and step != UNTIMED_UPDATES:  # counting takes time too
            values = update(learner, step, iter([batch]))
            seconds.append(time.perf_counter() - started)
        else:
            with tallies[-1]:
                values = update(learner, step, iter([batch]))
            seconds.append(time.perf_counter() - started - tallies[-1].seconds)
        return values

    Learner.update = measured
    size = {"batch_size": 128} if has_card else {"batch_size": 8, "max_samples": 80, "mixed_precision": "no"}
    with tempfile.TemporaryDirectory() as scratch:
        lockstep.fit(epochs=1, workers=0, output=Path(scratch, "run"), report=False, **size, **options)
    return tallies[UNTIMED_UPDATES].operations, 1000 * statistics.median(seconds[UNTIMED_UPDATES + 1 :])


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--beside", type=Path, help="another checkout to measure too")
    args = flags.parse_args()
    contenders = {name: (ROOT, {"cuda_graphs": name == "graphs"}) for name in ("graphs", "no_graphs")}
    contenders |= {"beside": (args.beside.resolve(), {})} if args.beside else {}
    figures: dict[str, Any] = {}
    for case, name in itertools.product(CASES, contenders):
        checkout, options = contenders[name]
        (operations, milliseconds), _ = isolated(measure, checkout / "src", CASES[case] | options)
        figures[f"{case}_{name}_operations"] = operations
        figures[f"{case}_{name}_host_ms"] = round(milliseconds, 1)
    finish(figures, args.json)


if __name__ == "__main__":
    main()

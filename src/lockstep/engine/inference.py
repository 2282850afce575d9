"""Runs a saved network for `evaluate` and `predict`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from lockstep.config.commands import InferenceSettings
from lockstep.engine.hardware.precision import requested_precision
from lockstep.engine.hardware.runtime import Runtime, computing_on
from lockstep.engine.protocol import Fault, Outputs, Runner, Scored, Scorer
from lockstep.engine.scoring import Scoring
from lockstep.tensors import to_channels_last

T = TypeVar("T")


class Inference(Runner):
    """Has the defaults of training's validation, so that a logged score comes out again."""

    def __init__(self, settings: InferenceSettings, runtime: Runtime) -> None:
        self._settings = settings
        self._runtime = runtime
        self.device = runtime.device
        self.writes = runtime.ranks.is_main

    def prepare(self, action: Callable[[], T]) -> T:
        return self._runtime.ranks.node_main_first(action)

    @contextlib.contextmanager
    def _scoring(self, scorer: Scorer) -> Iterator[Scoring]:
        runtime = self._runtime
        precision = requested_precision(self._settings.mixed_precision, self.device)
        batch_size = self._settings.val_batch_size or runtime.default_val_batch(scorer.image_size)
        workers = self._settings.workers
        if workers is None:
            workers = runtime.default_workers(light_loading=len(scorer.val_data) <= batch_size)
        with computing_on(self.device, threads=self._settings.threads or runtime.default_threads(workers)):
            to_channels_last(scorer.network.to(self.device).eval())
            scoring = Scoring(scorer, runtime, batch_size=batch_size, workers=workers, precision=precision)
            with contextlib.closing(scoring):
                yield scoring

    def run(self, scorer: Scorer, title: str) -> Scored:
        with self._scoring(scorer) as scoring:
            return scoring.run(scorer.network, title)

    def stream(self, scorer: Scorer, title: str) -> Iterator[tuple[Outputs | None, list[Fault]]]:
        with self._scoring(scorer) as scoring:
            yield from scoring.stream(scorer.network, title)

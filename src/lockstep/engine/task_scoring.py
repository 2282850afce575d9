"""Runs a network for a task, outside the loop, and keeps the outputs, so that a second run need not compute them."""

import contextlib
from pathlib import Path

import torch

from lockstep.caches import arrays_entry, read_arrays, write_arrays
from lockstep.config.resolved import Resolved
from lockstep.console import log
from lockstep.engine.hardware.runtime import Runtime, computing_on
from lockstep.engine.hardware.stopping import StopRequest
from lockstep.engine.protocol import Outputs, Scorer
from lockstep.engine.scoring import Scoring
from lockstep.tensors import to_channels_last

FORMAT_VERSION = 1


class TaskScoring:
    """The `Score` that a task is given. Every process makes the same calls."""

    def __init__(self, settings: Resolved, runtime: Runtime, stop: StopRequest | None = None) -> None:
        self._stop = stop
        self._settings = settings
        self._runtime = runtime

    def _computed(self, scorer: Scorer, title: str) -> Outputs:
        settings = self._settings
        runtime = self._runtime
        network = scorer.network.to(runtime.device).eval()
        if settings.channels_last:
            to_channels_last(network)
        scoring = Scoring(scorer, runtime, batch_size=settings.val_batch_size, workers=settings.workers)
        # Within the loop, which alone can be stopped, the threads are set already.
        computing = contextlib.nullcontext() if self._stop else computing_on(runtime.device, settings.threads)
        with contextlib.closing(scoring), computing:
            return scoring.run(network, title, self._stop).outputs

    def _path(self, key: str) -> Path:
        """Its name covers all that decides the last bits, so a run is the same whether it finds the file or not."""
        settings = self._settings
        kernels = (self._runtime.signature, torch.__version__, settings.deterministic, settings.channels_last)
        identity = ascii((FORMAT_VERSION, key, kernels, settings.threads, settings.val_batch_size))
        return arrays_entry(settings.cache_dir, "features", identity)

    def __call__(self, scorer: Scorer, title: str = "initializing", key: str | None = None) -> Outputs:
        if key is None:
            return self._computed(scorer, title)
        ranks = self._runtime.ranks
        if outputs := ranks.on_main(lambda: read_arrays(self._path(key))):
            log.info(f"The {title} are in the cache.")
            return outputs
        computed = self._computed(scorer, title)
        ranks.on_main(lambda: write_arrays(self._path(key), computed))
        return computed

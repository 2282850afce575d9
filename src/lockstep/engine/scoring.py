"""Runs a network over a data set, each sample exactly once, on any number of processes."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from lockstep.console import Progress, log
from lockstep.engine.hardware.runtime import Runtime
from lockstep.engine.hardware.stopping import StopRequest
from lockstep.engine.loading import Loader
from lockstep.engine.protocol import Batch, Fault, Metric, Outputs, Scored, Scorer
from lockstep.engine.unreadable import nothing_readable
from lockstep.errors import RunError
from lockstep.kernels import tf32
from lockstep.tensors import on_host

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class NonFiniteOutputs(RunError):
    pass


@contextlib.contextmanager
def memory_advice(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs):
            raise RunError(f"Out of memory. {remedy}") from error
        if "shared memory" in str(error) or "shm" in str(error):
            raise RunError(
                "Out of shared memory. Enlarge /dev/shm (docker run --shm-size), or lower --workers."
            ) from error
        raise


class _Share:
    """Whole batches are dealt out in turn, so each batch is the same on any number of processes."""

    def __init__(self, samples: int, batch_size: int, *, rank: int, processes: int) -> None:
        self.samples = samples
        self.batch_size = batch_size
        self.starts = range(rank * batch_size, samples, processes * batch_size)
        self.rounds = math.ceil(samples / (processes * batch_size))

    def __iter__(self) -> Iterator[tuple[np.ndarray]]:
        return ((np.arange(start, min(start + self.batch_size, self.samples)),) for start in self.starts)


def compute_scores(metrics: Sequence[Metric], outputs: Outputs) -> dict[str, float]:
    scores = {}
    for metric in metrics:
        score = float(metric.compute(outputs))
        if math.isfinite(score):
            scores[metric.name] = score
        elif not metric.is_minor:  # such as the precision of a class that is never predicted; JSON cannot hold it
            log.warning(f"The metric {metric.name} is {score}, and is left out of this validation.")
    return scores


class Scoring:
    def __init__(
        self, scorer: Scorer, runtime: Runtime, *, batch_size: int, workers: int, precision: str = "no"
    ) -> None:
        self._scorer = scorer
        self._runtime = runtime
        self._dtype = _DTYPES.get(precision)
        self._share = _Share(len(scorer.val_data), batch_size, rank=runtime.ranks.rank, processes=runtime.ranks.count)
        workers = min(workers, len(self._share.starts))
        wanted_bytes = workers * scorer.val_data.shared_bytes(min(batch_size, self._share.samples))
        shares_memory = runtime.shared_room.claim(wanted_bytes)
        self._claimed_bytes = wanted_bytes if shares_memory else 0
        self._loader = Loader(
            scorer.val_data.load, self._share, workers=workers, device=runtime.device, shares_memory=shares_memory
        )

    def close(self) -> None:
        self._loader.close()
        self._runtime.shared_room.release(self._claimed_bytes)

    def _score(self, network: nn.Module, batch: Batch | None) -> tuple[Outputs | None, list[Fault]]:
        if batch is None:
            return None, []
        if not len(batch["indices"]):
            return None, batch["faults"]

        def forward(*inputs: object) -> object:
            with torch.autocast(self._runtime.device.type, self._dtype):
                return network(*inputs)

        with torch.no_grad(), tf32(False):
            tensors = self._scorer.score(forward if self._dtype else network, batch)
        outputs = {name: tensor.numpy().copy() for name, tensor in on_host(tensors).items()}
        return outputs | {"indices": batch["indices"]}, batch["faults"]

    def _require_finite(self, outputs: Outputs | None) -> None:
        """Every comparison with NaN is false, so a broken network could otherwise score as a perfect one."""
        if any(values.dtype.kind == "f" and not np.isfinite(values).all() for values in (outputs or {}).values()):
            raise NonFiniteOutputs(
                "The model's outputs are not finite. Check its weights, or try --mixed-precision no."
            )

    def stream(
        self, network: nn.Module, title: str, stop: StopRequest | None = None
    ) -> Iterator[tuple[Outputs | None, list[Fault]]]:
        """Each batch's outputs and unreadable files, in order, on every process."""
        ranks = self._runtime.ranks
        share = self._share
        batches = iter(self._loader)
        with Progress(title, share.samples) as progress:
            # A process with no batch left still takes part in the last round, or the others would hang.
            for _ in range(share.rounds):
                if stop:
                    stop.check()
                interruptible = stop.interruptible() if stop else contextlib.nullcontext()
                with interruptible, memory_advice("Lower --val-batch-size."):
                    own = self._score(network, next(batches, None))
                for outputs, faults in ranks.gather(own):
                    self._require_finite(outputs)
                    yield outputs, faults
                progress.advance(min(share.batch_size * ranks.count, share.samples - progress.done))

    def run(self, network: nn.Module, title: str, stop: StopRequest | None = None) -> Scored:
        started = time.monotonic()
        results = list(self.stream(network, title, stop))
        parts = [outputs for outputs, _ in results if outputs is not None]
        faults = [fault for _, found in results for fault in found]
        if not parts:
            raise nothing_readable(faults)
        outputs = self._scorer.complete({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
        return Scored(
            outputs=outputs,
            scores=compute_scores(self._scorer.metrics, outputs),
            faults=faults,
            skipped=self._share.samples - len(outputs["indices"]),
            train_overlap=self._scorer.train_overlap(outputs["indices"]),
            seconds=time.monotonic() - started,
        )

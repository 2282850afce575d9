"""Runs a network over a data set, each sample exactly once, on any number of processes, in the loop or outside it."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from lockstep.config.commands import InferenceSettings
from lockstep.config.memory import is_out_of_memory
from lockstep.config.settings import Resolved
from lockstep.engine.hardware.attention import tune_transformers
from lockstep.engine.hardware.fused.blocks import gains_from_fusing
from lockstep.engine.hardware.precision import fastest_precision, read_requested_precision, use_fused_kernels
from lockstep.engine.hardware.runtime import Runtime, computing_on
from lockstep.engine.hardware.stopping import StopRequest
from lockstep.engine.loading import Loader
from lockstep.engine.protocol import Batch, Data, EvalData, Fault, Metric, Outputs, Runner, Scored, Scorer, TrainData
from lockstep.formats.caches import arrays_entry, read_arrays, write_arrays
from lockstep.support.console import Progress, log
from lockstep.support.errors import DataError, RunError, UsageError, some
from lockstep.support.global_state import tf32
from lockstep.support.tensors import on_host, to_channels_last

_ALWAYS_ALLOWED_FILES = 2
# Training stops once the unreadable files exceed both.
_MOST_BAD_TRAINING_FILES = 20
_MOST_BAD_TRAINING_SHARE = 0.01
_TRIED_FIRST = 128
_READ_AT_ONCE = 16

_LEAST_PIXELS_TO_FUSE = 2**23  # fewer do not repay the half second of loading the kernels
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

FORMAT_VERSION = 1

T = TypeVar("T")


class TooManyUnreadable(DataError):
    """Every process meets it, so a run can be saved before it ends."""


def _examples(faults: Sequence[Fault]) -> str:
    return some([f"{name} ({reason.rstrip('.')})" for name, reason in dict(faults).items()], 3)


def nothing_readable(faults: Sequence[Fault]) -> TooManyUnreadable:
    return TooManyUnreadable(
        f"No validation image can be read, such as {_examples(faults)}. That is over any --max-unreadable. "
        "Check the paths and the files."
    )


def _require_few_in_each_class(data: Data, names: Collection[str], limit: float, what: str) -> None:
    if limit >= 1 or len(names) < _ALWAYS_ALLOWED_FILES:
        return
    for name, (lost, total) in data.lost_by_class(names).items():
        is_most = lost == _ALWAYS_ALLOWED_FILES and 2 * lost > total
        if lost / total > limit and (lost > _ALWAYS_ALLOWED_FILES or is_most):
            raise TooManyUnreadable(
                f"{lost:,} of the {total:,} {what} of the class {name} are unreadable, which is over --max-unreadable "
                f"{limit:g}. `lockstep check --data SOURCE` lists them. Mend or remove them, or go on with the rest "
                "with --max-unreadable 1."
            )


def require_few_unreadable(data: EvalData, faults: Sequence[Fault], *, skipped: int, limit: float) -> None:
    """`skipped` counts samples, several of which may share a file."""
    total = len(data)
    if skipped == total:
        raise nothing_readable(faults)
    if skipped / total > limit and len(dict(faults)) > _ALWAYS_ALLOWED_FILES:
        raise TooManyUnreadable(
            f"{skipped:,} of the {total:,} samples to score are unreadable, which is over --max-unreadable {limit:g}: "
            f"{_examples(faults)}. Mend or remove the files, or score the rest with --max-unreadable 1."
        )
    _require_few_in_each_class(data, dict(faults), limit, "images to score")


def require_few_unreadable_in_training(data: TrainData, names: Collection[str], limit: float) -> None:
    count = len(names)
    if count > max(_MOST_BAD_TRAINING_FILES, _MOST_BAD_TRAINING_SHARE * len(data)):
        raise UsageError(
            f"{count} training files are unreadable, which is over {_MOST_BAD_TRAINING_FILES} and over "
            f"{_MOST_BAD_TRAINING_SHARE:.0%} of the set. `lockstep check --data SOURCE` lists them: mend or remove "
            "them."
        )
    _require_few_in_each_class(data, names, limit, "training images")


def name_left_out(data: TrainData, faults: Sequence[Fault], limit: float) -> None:
    """Of training, in a run that makes no updates."""
    for name, reason in faults:
        log.warning(f"Cannot read {name}: {reason.rstrip('.')}. It is left out.")
    require_few_unreadable_in_training(data, dict(faults), limit)


def _unreadable(data: EvalData, indices: np.ndarray) -> tuple[int, list[Fault]]:
    """The number of samples that are left out, and their files."""
    skipped = 0
    faults = []
    with Progress("Looking for unreadable images", len(indices)) as progress:
        for start in range(0, len(indices), _READ_AT_ONCE):
            wanted = indices[start : start + _READ_AT_ONCE]
            batch = data.load(wanted)
            skipped += len(wanted) - len(batch["indices"])
            faults += batch["faults"]
            progress.advance(len(wanted))
    return skipped, faults


def try_reading(data: EvalData, limit: float) -> None:
    """Stops now where the first validation would. It reads every image only if an even sample looks bad."""
    if limit >= 1:
        return
    total = len(data)
    tried = np.linspace(0, total - 1, min(_TRIED_FIRST, total)).astype(np.int64)
    skipped, faults = _unreadable(data, tried)
    if len(tried) < total:
        if skipped <= limit * len(tried) / 2:
            return
        skipped, faults = _unreadable(data, np.arange(total))
    require_few_unreadable(data, faults, skipped=skipped, limit=limit)


class NonFiniteOutputs(RunError):
    pass


@contextlib.contextmanager
def memory_advice(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error):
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
        computed = [values for name, values in (outputs or {}).items() if name != "label"]  # a label may be unknown
        if any(values.dtype.kind == "f" and not np.isfinite(values).all() for values in computed):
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


class TaskScoring:
    """The `Score` that a task is given. Every process makes the same calls."""

    def __init__(self, settings: Resolved, runtime: Runtime, stop: StopRequest | None = None) -> None:
        self._stop = stop
        self._settings = settings
        self._runtime = runtime

    def _compute(self, scorer: Scorer, title: str, precision: str) -> Outputs:
        settings = self._settings
        runtime = self._runtime
        network = scorer.network.to(runtime.device).eval()
        if settings.channels_last:
            to_channels_last(network)
        scoring = Scoring(
            scorer, runtime, batch_size=settings.val_batch_size, workers=settings.workers, precision=precision
        )
        # Within the loop, which alone can be stopped, the threads are set already.
        computing = contextlib.nullcontext() if self._stop else computing_on(runtime.device, settings.threads)
        with contextlib.closing(scoring), computing:
            return scoring.run(network, title, self._stop).outputs

    def _path(self, key: str, precision: str) -> Path:
        """Its name covers all that decides the last bits, so a run is the same whether it finds the file or not."""
        settings = self._settings
        switches = (precision, settings.deterministic, settings.channels_last, settings.fused_kernels)
        kernels = (self._runtime.signature, torch.__version__, *switches)
        identity = ascii((FORMAT_VERSION, key, kernels, settings.threads, settings.val_batch_size))
        return arrays_entry(settings.cache_dir, "features", identity)

    def __call__(
        self, scorer: Scorer, title: str = "initializing", key: str | None = None, *, for_training: bool = False
    ) -> Outputs:
        precision = "bf16" if for_training and self._settings.mixed_precision == "bf16" else "no"
        if key is None:
            return self._compute(scorer, title, precision)
        ranks = self._runtime.ranks
        if outputs := ranks.on_main(lambda: read_arrays(self._path(key, precision))):
            log.info(f"The {title} are in the cache.")
            return outputs
        computed = self._compute(scorer, title, precision)
        ranks.on_main(lambda: write_arrays(self._path(key, precision), computed))
        return computed


class Inference(Runner):
    """Has the defaults of training's validation, so that a logged score comes out again."""

    def __init__(self, settings: InferenceSettings, runtime: Runtime, *, is_rough: bool = False) -> None:
        """With `is_rough`, last bits do not matter, and it takes the fastest precision."""
        self._settings = settings
        self._is_rough = is_rough
        self._runtime = runtime
        self.device = runtime.device
        self.writes = runtime.ranks.is_main

    def prepare(self, action: Callable[[], T]) -> T:
        return self._runtime.ranks.node_main_first(action)

    @contextlib.contextmanager
    def _scoring(self, scorer: Scorer) -> Iterator[Scoring]:
        runtime = self._runtime
        precision = read_requested_precision(self._settings.mixed_precision, self.device)
        if precision == "auto" and self._is_rough:
            precision = fastest_precision(scorer.network, scorer.image_size, self.device)
        batch_size = self._settings.val_batch_size or runtime.default_val_batch(scorer.image_size)
        workers = self._settings.workers
        if workers is None:
            workers = runtime.default_workers(light_loading=len(scorer.val_data) <= batch_size)
        with computing_on(self.device, threads=self._settings.threads or runtime.default_threads(workers)):
            to_channels_last(scorer.network.to(self.device).eval())
            if self.device.type == "cpu":
                tune_transformers(scorer.network)
                is_much_work = len(scorer.val_data) * scorer.image_size**2 >= _LEAST_PIXELS_TO_FUSE
                wants_them = is_much_work or bool(scorer.metrics)  # a score must be training's, even among near ties
                if self._settings.fused_kernels and wants_them and gains_from_fusing(scorer.network):
                    use_fused_kernels(scorer.network, precision)
            scoring = Scoring(scorer, runtime, batch_size=batch_size, workers=workers, precision=precision)
            with contextlib.closing(scoring):
                yield scoring

    def run(self, scorer: Scorer, title: str) -> Scored:
        with self._scoring(scorer) as scoring:
            return scoring.run(scorer.network, title)

    def stream(self, scorer: Scorer, title: str) -> Iterator[tuple[Outputs | None, list[Fault]]]:
        with self._scoring(scorer) as scoring:
            yield from scoring.stream(scorer.network, title)

"""Everything that leaves the training loop: records, model folders, checkpoints, trackers and callbacks."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep import console
from lockstep.config.objects import Callback
from lockstep.config.resolved import Resolved
from lockstep.console import log
from lockstep.engine.hardware.ranks import Ranks
from lockstep.engine.protocol import Metric, Outputs, Scored, Task, Validation
from lockstep.engine.saving.mirror import open_mirror
from lockstep.engine.saving.provenance import Provenance
from lockstep.engine.saving.run_folder import RunFolder
from lockstep.engine.saving.tracking import Trackers
from lockstep.engine.state import RunState
from lockstep.engine.verdict import NOTHING_STANDS_OUT, judge_run
from lockstep.errors import RunError
from lockstep.folds_folder import HeldOut
from lockstep.ownership import LOG, METRICS
from lockstep.tensors import State

Record = dict[str, Any]  # a line of metrics.jsonl


def described_metrics(task: Task, watched: Metric) -> dict[str, Any]:
    """For run.json, from which the report is made without the task's code."""
    fields = ("name", "title", "unit", "higher_is_better", "has_curve")
    described = [{name: getattr(metric, name) for name in fields} for metric in task.metrics]
    described[list(task.metrics).index(watched)]["has_curve"] = True
    described = [
        own for own, metric in zip(described, task.metrics, strict=True) if metric is watched or not metric.is_hidden
    ]
    return {"metric": watched.name, "metrics": described}


def _is_true(answer: object) -> bool:
    """Python's, NumPy's or torch's True, and no other true value: `lambda record: file.write(...)` returns a count."""
    if isinstance(answer, np.generic | np.ndarray | torch.Tensor) and answer.ndim == 0:
        answer = answer.item()
    return answer is True


class Recorder:
    """Every process makes the same calls, and the main one acts on them."""

    def __init__(
        self,
        task: Task,
        settings: Resolved,
        *,
        metric: Metric,
        folder: RunFolder,
        provenance: Provenance,
        ranks: Ranks,
        callbacks: Sequence[Callback],
        keeps_outputs: bool,
    ) -> None:
        self.metric = metric  # the one that is watched
        self.folder = folder
        self.is_asked_to_stop = False  # by a callback
        self.exit_code = 1  # what the trackers are told if training raises
        self._task = task
        self._keeps_outputs = keeps_outputs
        self._settings = settings
        self._provenance = provenance
        self._ranks = ranks
        self._callbacks = callbacks
        self._main_has_callbacks = ranks.broadcast(bool(callbacks))
        self._callback_error: BaseException | None = None
        self._trackers = Trackers()

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Copies the log to the run folder."""
        with console.copied_to(self.folder.path / LOG) if self._ranks.is_main else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def _uploading(self, step: int) -> Iterator[None]:
        mirror = open_mirror(self._settings, self.folder) if self._ranks.is_main else None
        if mirror is None:
            yield
            return
        with mirror.running(self._settings.keep_checkpoints, self._settings.keep_policy, first_step=step):
            yield
        if mirror.error:
            failure = f"The upload to {mirror.url} failed: {mirror.error}. The run is whole in {self.folder.path}"
            if self.exit_code == 0:
                raise RunError(f"{failure}; the same command with --resume auto uploads it.")
            log.warning(f"{failure}.")

    def _start_trackers(self, step: int) -> None:
        with self.folder.claiming_new_events():
            self._trackers.start(self._settings, self.folder.path, run_id=self._provenance.run_id, step=step)

    @contextlib.contextmanager
    def sending(self, step: int) -> Iterator[None]:
        """Runs the trackers and the upload. Set `exit_code` before the block ends."""
        with self._uploading(step):
            try:
                if self._ranks.is_main:
                    self._start_trackers(step)
                yield
            finally:
                self._trackers.close(self.exit_code)

    def record(self, record: Record) -> None:
        if self._ranks.is_main:
            self.folder.record(record)
            self._trackers.record(record)

    def _run_callbacks(self, record: Record) -> bool:
        self.folder.check(wait=record["split"] == "val")  # so that a callback finds best/ and last/ as just scored
        if self._callback_error:
            return True
        try:
            answers = [callback(dict(record)) for callback in self._callbacks]
        except BaseException as error:  # it stops the run as True does, so that the work is saved first
            self._callback_error = error
            return True
        return any(map(_is_true, answers))

    def call_back(self, record: Record) -> None:
        if self._main_has_callbacks:
            self.is_asked_to_stop |= self._ranks.on_main(lambda: self._run_callbacks(record))

    def raise_callback_error(self) -> None:
        if self._callback_error:
            self.folder.check(wait=True)
            raise self._callback_error

    def show(self, validation: Validation, outputs: Outputs, network: nn.Module) -> None:
        """Sends the trackers the pictures and histograms that were asked for."""
        if self._trackers and self._settings.log_images:
            self._trackers.pictures(self._task.pictures(outputs, validation.epoch - 1), validation.step)
        if self._trackers and self._settings.log_histograms:
            self._trackers.histograms(network, validation.step)

    def save_models(self, names: Sequence[str], weights: State, validation: Validation) -> None:
        self.folder.check(wait=True)  # one copy of the weights in the queue at most
        if self._ranks.is_main:
            for name in names:
                self.folder.save_model(name, functools.partial(self._task.save, state=weights, validation=validation))

    def save_checkpoint(self, write: Callable[[Path], None], state: RunState) -> None:
        if not self._ranks.is_main:
            return
        # Signed, so that pruning keeps the largest whatever the metric.
        score = self.metric.signed(state.current.scores[self.metric.name]) if state.current else None
        self.folder.save_checkpoint(
            write,
            self._provenance.to_json() | {"progress": dataclasses.asdict(state)},
            score=score,
            keep=self._settings.keep_checkpoints,
            policy=self._settings.keep_policy,
        )

    def save_held_out(self, served: Validation, scored: Scored, chosen_by: list[str]) -> None:
        """For a fold, or a sweep's trial."""
        if self._ranks.is_main and self._keeps_outputs:
            outputs, paths = self._task.held_out(scored.outputs)
            self.folder.save_held_out(HeldOut(outputs, paths, dataclasses.asdict(served), chosen_by).to_bytes())

    def _verdict(self, served: Validation, outputs: Outputs, state: RunState) -> list[str]:
        records = map(json.loads, (self.folder.path / METRICS).read_text().splitlines())
        trained = [record for record in records if record["split"] == "train" and record["step"] <= served.step]
        lines = judge_run(
            served,
            outputs,
            finished=state.current,
            trained=trained[-1] if trained else {},
            metrics=self._task.metrics,
            watched=self.metric,
        )
        return lines + self._task.verdict(outputs) or [NOTHING_STANDS_OUT]

    def save_findings(self, served: Validation, scored: Scored, *, state: RunState, is_complete: bool) -> list[str]:
        """What the report shows of the served weights. Returns the verdict."""
        if not self._ranks.is_main:
            return []
        findings = self._task.findings(scored.outputs)
        verdict = self._verdict(served, scored.outputs, state)
        facts = {
            "metric": self.metric.name,
            "best": dataclasses.asdict(served),
            "verdict": verdict,
            "is_complete": is_complete,
            "seconds": state.seconds,
            "hardware": self._provenance.hardware,
            "samples": scored.samples,
            "skipped": scored.skipped,
        }
        self.folder.save_findings(facts | findings)
        # The mistakes hold pixels and paths.
        sent = {name: value for name, value in findings.items() if name != "mistakes" or self._settings.log_images}
        artifact = self.folder.path / "best" if self._settings.wandb_artifact else None
        self._trackers.results(served, sent, artifact, state.step)
        return verdict

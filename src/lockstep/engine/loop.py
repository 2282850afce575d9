"""The training loop."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping
from typing import Any

from safetensors.torch import load_file
from torch import nn

from lockstep.config.divergence import divergence_remedy
from lockstep.config.resolved import Resolved
from lockstep.console import Progress, log
from lockstep.engine.hardware.runtime import Runtime, release_freed_memory
from lockstep.engine.hardware.stopping import Stopped, StopRequest
from lockstep.engine.learner import Learner
from lockstep.engine.loading import Loader
from lockstep.engine.meter import Meter, NonFinite
from lockstep.engine.plan import Plan
from lockstep.engine.protocol import (
    Batch,
    MetricFailure,
    Scored,
    Task,
    Validation,
    Version,
    format_marks,
    format_scores,
)
from lockstep.engine.recorder import Record, Recorder
from lockstep.engine.saving.checkpoints import list_checkpoints
from lockstep.engine.schedule import plateau_share
from lockstep.engine.scoring import NonFiniteOutputs, Scoring
from lockstep.engine.state import RunState
from lockstep.engine.task_scoring import TaskScoring
from lockstep.engine.unreadable import TooManyUnreadable, require_few_unreadable
from lockstep.errors import RunError
from lockstep.tensors import portable_state


def training_loader(task: Task, plan: Plan, runtime: Runtime, *, workers: int, done_steps: int) -> Loader:
    wanted_bytes = workers * task.train_data.shared_bytes(plan.pass_size)
    return Loader(
        task.train_data.load,
        plan.requests(done_steps, runtime.ranks.rank),
        workers=workers,
        device=runtime.device,
        shares_memory=runtime.shared_room.claim(wanted_bytes),
    )


class Trainer:
    """Decides when to update, validate and save. The learner and the recorder do it."""

    def __init__(
        self,
        task: Task,
        settings: Resolved,
        *,
        plan: Plan,
        runtime: Runtime,
        learner: Learner,
        recorder: Recorder,
        state: RunState,
        stop: StopRequest,
    ) -> None:
        self.task = task
        self.settings = settings
        self.plan = plan
        self.runtime = runtime
        self.learner = learner
        self.recorder = recorder
        self.folder = recorder.folder
        self.state = state
        self.stop = stop
        self._metric = recorder.metric
        self._meter = Meter(state, runtime.ranks, plan)
        self._follow_plateaus()
        self._saved_position: tuple[int, bool] | None = None
        self._best_scored: Scored | None = None  # if this launch scored the best weights
        self._last_scored: Scored | None = None  # likewise; only a fold keeps it
        # Training claims its shared memory before validation, which matters less.
        self._loader = training_loader(task, plan, runtime, workers=settings.workers, done_steps=state.step)
        self._scoring = Scoring(task, runtime, batch_size=settings.val_batch_size, workers=settings.workers)

    @property
    def _position(self) -> tuple[int, bool]:
        """Two checkpoints of one run at the same position would be the same."""
        return self.state.step, self.state.validation_due

    @property
    def _stops_early(self) -> bool:
        return 0 < self.settings.early_stop <= self.state.stale_validations

    @property
    def is_complete(self) -> bool:
        """Whether the same command, run again, would make no more updates."""
        return self.state.step == self.plan.total_steps or self._stops_early

    def run(self, is_saved: bool) -> int:
        """Returns the exit code. `is_saved` says whether the run folder has a checkpoint of the first state."""
        if is_saved:
            self._saved_position = self._position
        with contextlib.closing(self._loader), contextlib.closing(self._scoring), self._divergence_explained():
            try:
                self._train(self._meter.watching(iter(self._loader)))
                self.recorder.raise_callback_error()
                self._conclude()
            except Stopped as stopped:
                self._save_and_leave(stopped.reason)
                return stopped.exit_code
            except MetricFailure:
                self._save_and_leave("a metric")
                raise
            except TooManyUnreadable:
                self._save_and_leave("unreadable images")
                raise
        return 0

    @contextlib.contextmanager
    def _divergence_explained(self) -> Iterator[None]:
        try:
            yield
        except (NonFinite, NonFiniteOutputs) as error:
            cause = error if isinstance(error, NonFinite) else f"Validation is not finite at step {self.state.step}"
            self.folder.check(wait=True)
            saved = list(list_checkpoints(self.folder.checkpoints).values())
            kept = f"The last finite checkpoint is {saved[-1]}" if saved else "No checkpoint had been saved"
            raise RunError(f"{cause}. {kept}. {divergence_remedy(self.settings)}") from None

    def _save_and_leave(self, reason: str) -> None:
        self._save_checkpoint()
        self.folder.check(wait=True)
        log.info(f"Stopped by {reason} and saved at step {self.state.step}. Continue with --resume auto.")

    def _train(self, batches: Iterator[Batch]) -> None:
        state = self.state
        if state.step:
            self._save_checkpoint()  # a branch has none of its own yet
        # A resume with fewer epochs or less patience can make an unscored step the last one.
        state.validation_due |= self.is_complete and state.current is None
        while state.validation_due or not (self.is_complete or self.recorder.is_asked_to_stop):
            if not state.validation_due:
                self._run_epoch(batches)
            record = self._validate() if state.validation_due else None
            if self._is_checkpoint_due():
                self._save_checkpoint()
            if record:
                self.recorder.call_back(record)
        if not self.is_complete:
            self._save_and_leave("a callback")
        elif state.step < self.plan.total_steps:
            log.info(f"Stopped early: {state.stale_validations} validations brought no better {self._metric.name}.")

    def _is_checkpoint_step(self) -> bool:
        interval = self.settings.checkpoint_steps
        return interval > 0 and self.state.step % interval == 0

    def _is_checkpoint_due(self) -> bool:
        if self.settings.keep_policy == "best" and self.state.current:
            return True  # the score may be one of the best, and would be of no use without its checkpoint
        ends_interval = self.plan.ends_epoch(self.state.step, self.settings.checkpoint_epochs)
        return ends_interval or self._is_checkpoint_step() or self._stops_early

    def _run_epoch(self, batches: Iterator[Batch]) -> None:
        """From wherever the run stands to the end of its epoch."""
        plan = self.plan
        state = self.state
        title = f"epoch {plan.epoch_of(state.step + 1)}/{plan.epochs}"
        total = plan.total_steps * plan.batch_size
        with Progress(title, total, done=state.step * plan.batch_size, plain_lines=False) as progress:
            while True:
                self._meter.start_clock()
                self._meter.add(self.learner.update(state.step, batches))
                state.step += 1
                state.validation_due = plan.ends_epoch(state.step, self.settings.val_interval)
                progress.advance(plan.batch_size)
                if state.step % self.settings.log_interval == 0 or plan.ends_epoch(state.step):
                    self.recorder.call_back(self._record_training(title, progress.time_left))
                if plan.ends_epoch(state.step) or self.recorder.is_asked_to_stop:
                    return
                if self._is_checkpoint_step():
                    self._save_checkpoint()
                self.folder.check()

    def _record(self, split: str, values: Mapping[str, Any]) -> Record:
        record = {"split": split, "step": self.state.step, "epoch": self.plan.epoch_of(self.state.step), **values}
        self.recorder.record(record)
        return record

    def _record_training(self, title: str, time_left: str) -> Record:
        state = self.state
        reading = self._meter.take_reading()
        rate = self.learner.rate_at(state.step - 1)
        values = reading.means | {"lr": rate}
        if self.learner.accelerator.scaler:
            values["overflows"] = state.overflows
        record = self._record("train", values | {"images_per_s": reading.images_per_s, "data_wait": reading.data_wait})
        scores = format_scores(reading.means, self.task.metrics)
        skipped = f"  {state.overflows} overflows skipped" if state.overflows else ""
        log.info(
            f"{title}  step {state.step}/{self.plan.total_steps}  {scores}  lr {rate:.3g}{skipped}  "
            f"{reading.images_per_s:,.0f} images/s  {time_left} left"
        )
        return record

    @contextlib.contextmanager
    def _spending(self, activity: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.state.spend(activity, time.monotonic() - started)

    def _merit(self, scores: Mapping[str, float]) -> float:
        """More is better."""
        if self._metric.name not in scores:
            raise MetricFailure(
                f"--eval-metric {self._metric.name} has no value at step {self.state.step}, as when every validation "
                "image has the same label or prediction. Start again with another metric, or other validation images."
            )
        return self._metric.signed(scores[self._metric.name])

    def _follow_plateaus(self) -> None:
        scores = self.state.plateau_scores
        self.learner.plateau_share = plateau_share(self.settings, scores, self._metric.higher_is_better)

    def _validate(self) -> Record:
        state = self.state
        self._require_finite_weights()
        with self._spending("validation"):
            results = {
                version: self._scoring.run(self.learner.scoring_network(version), "validation", self.stop)
                for version in self.learner.versions
            }
        version = max(results, key=lambda version: self._merit(results[version].scores))  # a tie goes to the raw ones
        scored = results[version]
        self._meter.name_unreadable("val", scored.faults)
        total = len(self.task.val_data)
        require_few_unreadable(scored.faults, skipped=scored.skipped, total=total, limit=self.settings.max_unreadable)
        validation = Validation(
            state.step,
            self.plan.epoch_of(state.step),
            weights=version,
            scores=scored.scores,
            samples=scored.samples,
            skipped=scored.skipped,
            train_overlap=scored.train_overlap,
            fitted=self.task.fitted_to(scored.outputs),
        )
        is_best = state.best is None or self._merit(validation.scores) > self._merit(state.best.scores)
        record = self._record_validation(results, is_best)

        if self.settings.sched == "plateau" and validation.epoch > self.settings.warmup_epochs:
            state.plateau_scores.append(validation.scores[self._metric.name])
            self._follow_plateaus()
        state.last = validation
        if self.settings.fold is not None:
            self._last_scored = scored
        state.validation_due = False
        state.stale_validations += 1
        if is_best:
            state.best = validation
            state.stale_validations = 0
            self._best_scored = scored
        self._save_models(["last", "best"] if is_best else ["last"], validation)
        self.recorder.show(validation, scored.outputs, self.learner.network)
        return record

    def _marked(self, scores: Mapping[str, float], scored: Scored | Validation) -> str:
        marks = format_marks(skipped=scored.skipped, train_overlap=scored.train_overlap)
        return format_scores(scores, self.task.metrics, self._metric.name) + marks

    def _record_validation(self, results: Mapping[Version, Scored], is_best: bool) -> Record:
        raw = results["raw"]
        recorded = dict(raw.scores)
        shown = dict(raw.scores)
        if averaged := results.get("ema"):
            recorded |= {f"ema_{name}": score for name, score in averaged.scores.items()}
            shown[f"ema_{self._metric.name}"] = averaged.scores[self._metric.name]
        seconds = sum(result.seconds for result in results.values())
        recorded |= {"samples": raw.samples, "skipped": raw.skipped, "seconds": seconds}
        if raw.train_overlap:
            recorded["train_overlap"] = raw.train_overlap
        record = self._record("val", recorded)
        words = [f"epoch {record['epoch']}/{self.plan.epochs}", "validation", self._marked(shown, raw)]
        if is_best:
            words.append("best")
        log.info("  ".join(words))
        return record

    def _save_models(self, names: list[str], validation: Validation) -> None:
        with self._spending("saving"):
            self.recorder.save_models(names, self.learner.scoring_weights(validation.weights), validation)

    def _require_finite_weights(self) -> None:
        if not self.learner.is_finite():
            raise NonFinite(f"The weights are not finite after step {self.state.step}")

    def _save_checkpoint(self) -> None:
        if self._saved_position == self._position:
            return
        self._meter.collect()
        with self._spending("saving"):
            self._require_finite_weights()
            write = functools.partial(self.learner.save, buffers=self.learner.all_buffers())
            self.recorder.save_checkpoint(write, self.state)
        self._saved_position = self._position

    def _saved_network(self, which: str) -> nn.Module:
        """The next call overwrites it."""
        self.folder.check(wait=True)
        saved = self.runtime.ranks.on_main(lambda: load_file(self.folder.path / which / "model.safetensors"))
        current = self.learner.network.state_dict()
        if self.settings.split_bn:  # a model folder leaves out its further norms, which only training uses
            saved = current | saved
        return self.learner.copy_with({name: saved[name] for name in current})

    def _score_saved(self, which: str) -> Scored:
        return self._scoring.run(self._saved_network(which), "validation", self.stop)

    def _complete_best(self, best: Validation) -> None:
        network = self._saved_network("best")
        with self._spending("validation"):
            is_changed = self.task.conclude(network, best, TaskScoring(self.settings, self.runtime, self.stop))
        if is_changed:
            names = ["last", "best"] if best == self.state.last else ["best"]
            self.recorder.save_models(names, portable_state(network.state_dict()), best)
            self.folder.check(wait=True)

    def _save_held_out(self, last: Validation) -> None:
        chosen_by = ["--model-ema"] if self.settings.model_ema else []
        if self.state.step < self.plan.total_steps:
            chosen_by.append("--early-stop")
        if self._last_scored is None and last == self.state.best:
            self._last_scored = self._best_scored
        self.recorder.save_held_out(last, self._last_scored or self._score_saved("last"), chosen_by)

    def _conclude(self) -> None:
        """Writes what the report needs. A launch that only resumed a finished run may have to make it anew."""
        state = self.state
        best = state.best
        if best is None:
            log.warning("The run was stopped before its first validation, so it has no best/ yet.")
            return
        if self._best_scored is None:
            if state.current:
                self._save_models(["last"], state.current)  # a checkpoint brings only best/ with it
            self._best_scored = self._score_saved("best")
        self.folder.check(wait=True)
        if self.settings.fold is not None and self.is_complete and state.current:
            self._save_held_out(state.current)
        release_freed_memory()
        self._complete_best(best)
        self.recorder.save_findings(best, self._best_scored, state=state, is_complete=self.is_complete)
        weights = ", averaged weights" if best.weights == "ema" else ""
        scores = self._marked(best.scores, self._best_scored if best.samples is None else best)
        log.info(f"Best: {scores} (epoch {best.epoch}{weights}), in {self.folder.path / 'best'}")

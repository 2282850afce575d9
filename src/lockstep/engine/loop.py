"""The training loop."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from lockstep.config.checks import divergence_remedy
from lockstep.config.settings import Resolved
from lockstep.engine.hardware.runtime import Runtime, release_freed_memory
from lockstep.engine.hardware.stopping import Stopped, StopRequest
from lockstep.engine.learner import Learner
from lockstep.engine.loading import Loader
from lockstep.engine.protocol import Batch, MetricFailure, Scored, Task, Validation, Version, format_scores
from lockstep.engine.recorder import Meter, NonFinite, Record, Recorder, RunState
from lockstep.engine.schedule import Plan, plateau_share
from lockstep.engine.scoring import NonFiniteOutputs, Scoring, TaskScoring, TooManyUnreadable, require_few_unreadable
from lockstep.engine.uncertainty import add_intervals, log_intervals, log_verdict, wins_beyond_noise
from lockstep.formats.checkpoints import list_checkpoints
from lockstep.formats.marks import format_marks
from lockstep.support.console import Progress, log
from lockstep.support.errors import RunError
from lockstep.support.tensors import portable_state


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
        self._meter = Meter(state, runtime.ranks, plan, data=task.train_data, max_unreadable=settings.max_unreadable)
        self._follow_plateaus()
        self._saved_position: tuple[int, bool] | None = None
        self._best_scored: Scored | None = None  # if this launch scored the best weights
        self._last_scored: Scored | None = None  # likewise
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

    def run(self, *, is_saved: bool, files_differ: bool) -> int:
        """Returns the exit code. `is_saved` says whether the run folder has a checkpoint of the first state.

        With `files_differ`, the images may not be those that the run's earlier scores came from.
        """
        if is_saved:
            self._saved_position = self._position
        with contextlib.closing(self._loader), contextlib.closing(self._scoring), self._divergence_explained():
            try:
                if files_differ and self.state.best:
                    self._score_best_again(self.state.best)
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
        elif (
            self.task.starts_as_a_model and self.task.validates_weights and self.plan.total_steps and state.best is None
        ):
            self._score_the_start()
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

    def _as_validation(self, scored: Scored, version: Version) -> Validation:
        self._meter.name_unreadable("val", scored.faults)
        limit = self.settings.max_unreadable
        require_few_unreadable(self.task.val_data, scored.faults, skipped=scored.skipped, limit=limit)
        return Validation(
            self.state.step,
            self.plan.epoch_of(self.state.step),
            weights=version,
            scores=scored.scores,
            samples=scored.samples,
            skipped=scored.skipped,
            train_overlap=scored.train_overlap,
            marks=list(self.task.marks),
            fitted=self.task.fit_to_validation(scored.outputs),
        )

    def _score(self, network: nn.Module) -> Scored:
        self.task.prepare_validation(network, TaskScoring(self.settings, self.runtime, self.stop))
        return self._scoring.run(network, "validation", self.stop)

    def _score_the_start(self) -> None:
        """It is a candidate for best/, and no epoch, so it gets no record."""
        with self._spending("validation"):
            scored = self._score(self.learner.scoring_network("raw"))
        validation = self._as_validation(scored, "raw")
        if self._metric.name in scored.scores:
            log.info(f"before training  {self._format_scores(scored.scores, validation)}")
            self.state.best = validation
            self._best_scored = scored
            self._save_models(["best"], validation)

    def _score_best_again(self, best: Validation) -> None:
        self._best_scored = self._score_saved("best")
        now = self._as_validation(self._best_scored, best.weights)
        self._merit(now.scores)
        if self._metric.spell(now.scores[self._metric.name]) != self._metric.spell(best.scores[self._metric.name]):
            self.state.best = dataclasses.replace(now, step=best.step, epoch=best.epoch)
            log.info(f"On the images as they are now, best/ scores {self._format_scores(now.scores, now)}.")
            self.recorder.save_models(
                ["best"], portable_state(self._load_saved_network("best").state_dict()), self.state.best
            )

    def _best_wins_over(self, later: Scored) -> bool:
        """Whether the highest score leads by more than the validation set's noise."""
        if self._best_scored is None:
            self._best_scored = self._score_saved("best")
        # Neighbouring epochs are much alike, so they count as fewer tries than they are.
        tries = math.sqrt(max(self.plan.epoch_of(self.state.step) / self.settings.val_interval, 1))
        best = self._best_scored.outputs
        return self.runtime.ranks.on_main(
            lambda: wins_beyond_noise(self._metric, best, later.outputs, candidates=tries)
        )

    def _is_still_learning(self, scored: Scored) -> bool:
        """For a score that is not the highest. Within the noise, it hides progress that the loss shows."""
        lowest = self.state.lowest_loss
        has_lower_loss = lowest is not None and scored.scores.get("loss", math.inf) < lowest
        return bool(self.settings.early_stop) and has_lower_loss and not self._best_wins_over(scored)

    def _validate(self) -> Record:
        state = self.state
        self._require_finite_weights()
        with self._spending("validation"):
            results = {version: self._score(self.learner.scoring_network(version)) for version in self.learner.versions}
        version = max(results, key=lambda version: self._merit(results[version].scores))  # a tie goes to the raw ones
        if not self.task.validates_weights:
            version = "ema" if self.settings.model_ema else "raw"
        scored = results[version]
        validation = self._as_validation(scored, version)
        is_best = state.best is None or self._merit(validation.scores) > self._merit(state.best.scores)
        is_best |= not self.task.validates_weights
        makes_progress = is_best or state.last is None or self._is_still_learning(scored)
        record = self._record_validation(results, validation, is_best)

        if self.settings.sched == "plateau" and validation.epoch > self.settings.warmup_epochs:
            state.plateau_scores.append(validation.scores[self._metric.name])
            self._follow_plateaus()
        state.last = validation
        self._last_scored = scored
        state.validation_due = False
        state.stale_validations = 0 if makes_progress else state.stale_validations + 1
        if (loss := scored.scores.get("loss")) is not None:
            state.lowest_loss = loss if state.lowest_loss is None else min(loss, state.lowest_loss)
        if is_best:
            state.best = validation
            self._best_scored = scored
        self._save_models(["last", "best"] if is_best else ["last"], validation)
        self.recorder.show_pictures(validation, scored.outputs)
        if self.settings.log_histograms:
            self.recorder.show_histograms(self.learner.scoring_network("raw"), validation.step)
        return record

    def _format_scores(self, scores: Mapping[str, float], validation: Validation) -> str:
        marks = format_marks(skipped=validation.skipped, train_overlap=validation.train_overlap, marks=validation.marks)
        return format_scores(scores, self.task.metrics, self._metric.name) + marks

    def _record_validation(self, results: Mapping[Version, Scored], validation: Validation, is_best: bool) -> Record:
        raw = results["raw"]
        recorded: dict[str, Any] = dict(raw.scores)
        shown = dict(raw.scores)
        if averaged := results.get("ema"):
            recorded |= {f"ema_{name}": score for name, score in averaged.scores.items()}
            shown[f"ema_{self._metric.name}"] = averaged.scores[self._metric.name]
        seconds = sum(result.seconds for result in results.values())
        recorded |= {"samples": raw.samples, "skipped": raw.skipped, "seconds": seconds}
        if raw.train_overlap:
            recorded["train_overlap"] = raw.train_overlap
        if validation.marks:
            recorded["marks"] = " ".join(validation.marks)
        record = self._record("val", recorded)
        words = [f"epoch {record['epoch']}/{self.plan.epochs}", "validation", self._format_scores(shown, validation)]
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
            self.recorder.save_checkpoint(self.learner.collect(), self.state, is_complete=self.is_complete)
        self._saved_position = self._position

    def _load_saved_network(self, which: str) -> nn.Module:
        """The next call overwrites it."""
        self.folder.check(wait=True)
        return self.learner.copy_with(
            self.runtime.ranks.load_on_main(lambda: self.task.read_saved(self.folder.path / which))
        )

    def _score_saved(self, which: str) -> Scored:
        return self._score(self._load_saved_network(which))

    def _choose_served(self, best: Validation) -> tuple[str, Validation, Scored]:
        """The finished model, unless an earlier one is clearly better. With the folder that has its weights."""
        finished = self.state.current
        if finished and self._last_scored is None:
            self._save_models(["last"], finished)  # a checkpoint brings only best/ with it
            self._last_scored = self._score_saved("last")
        if (
            finished
            and self._last_scored
            and (finished.step == best.step or not self._best_wins_over(self._last_scored))
        ):
            return "last", finished, self._last_scored
        return "best", best, self._best_scored or self._score_saved("best")

    def _with_intervals(self, validation: Validation, scored: Scored) -> Validation:
        def compute() -> dict[str, float]:
            baseline = self.task.baseline(scored.outputs)
            watched = self._metric.name
            return add_intervals(scored.scores, self.task.metrics, scored.outputs, baseline=baseline, watched=watched)

        # All is as scored in this launch, since the files may have changed, and a checkpoint may hold less.
        return dataclasses.replace(
            validation,
            scores=self.runtime.ranks.on_main(compute),
            samples=scored.samples,
            skipped=scored.skipped,
            train_overlap=scored.train_overlap,
            marks=list(self.task.marks),
        )

    def _chosen_by(self, served: Validation) -> list[str]:
        """The ways in which the validation images had a say in the served weights."""
        ways = {
            "--model-ema": self.settings.model_ema,
            "--early-stop": self.state.step < self.plan.total_steps,
            "the choice of an earlier epoch": served.step < self.state.step,
        }
        return [way for way, applies in ways.items() if applies]

    def _conclude(self) -> None:
        """Serves a model, and writes what the report needs. A launch that resumes a finished run does so anew.

        Checkpoints keep the highest-scoring weights, so a run that is given more epochs still has every candidate.
        """
        state = self.state
        if state.best is None or state.last is None:
            log.warning("The run was stopped before its first validation, so it has no last/ yet.")
            return
        which, chosen, scored = self._choose_served(state.best)
        served = self._with_intervals(chosen, scored)
        release_freed_memory()
        network = self._load_saved_network(which)
        with self._spending("validation"):
            self.task.conclude(network, served, scored.outputs, TaskScoring(self.settings, self.runtime, self.stop))
        names = ["last", "best"] if which == "last" else ["best"]
        self.recorder.save_models(names, portable_state(network.state_dict()), served)
        self.folder.check(wait=True)
        if self.is_complete:
            self.recorder.save_held_out(served, scored, self._chosen_by(served))
        verdict = self.recorder.save_findings(served, scored, state=state, is_complete=self.is_complete)

        weights = ", averaged weights" if served.weights == "ema" else ""
        scores = self._format_scores(scored.scores, served)
        log.info(f"Best: {scores} (epoch {served.epoch}{weights}), in {self.folder.path / 'best'}")
        log_intervals(served.scores, self.task.metrics, self._metric.name)
        log_verdict(verdict)

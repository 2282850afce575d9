"""The training loop."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file

from lockstep.config.settings import TrainSettings, chosen
from lockstep.console import Progress, format_scores, log
from lockstep.engine.hardware.runtime import Runtime, release_freed_memory
from lockstep.engine.hardware.stopping import Stopped, StopRequest
from lockstep.engine.learner import Learner
from lockstep.engine.loading import Loader
from lockstep.engine.meter import Meter, NonFinite
from lockstep.engine.plan import Plan
from lockstep.engine.protocol import Task
from lockstep.engine.saving.checkpoints import list_checkpoints
from lockstep.engine.saving.run_folder import RunFolder
from lockstep.engine.saving.tracking import Trackers
from lockstep.engine.scoring import NonFiniteOutputs, Scored, Scoring
from lockstep.engine.state import RunState
from lockstep.errors import RunError


@dataclass
class Trainer:
    task: Task
    settings: TrainSettings
    plan: Plan
    runtime: Runtime
    learner: Learner
    state: RunState
    stop: StopRequest
    folder: RunFolder
    trackers: Trackers
    provenance: dict[str, Any]  # what each checkpoint says of the run
    starts_saved: bool  # whether the run folder has a checkpoint of `state`

    def __post_init__(self) -> None:
        s, self._is_main = self.settings, self.runtime.ranks.is_main
        self._meter = Meter(self.state, self.runtime.ranks, self.plan.samples, self.plan.batch_size)
        wanted_bytes = chosen(s.workers) * self.task.train_data.shared_bytes(self.plan.pass_size)
        self._shares_memory = self.runtime.shared_room.claim(wanted_bytes)  # before validation, which matters less
        self._scoring = Scoring(self.task, self.runtime, chosen(s.val_batch_size), chosen(s.workers))
        self._saved = (self.state.step, self.state.validation_due) if self.starts_saved else None
        self._best_scored: Scored | None = None

    def run(self) -> int:
        """Returns the exit code."""
        requests = self.plan.requests(self.state.step, self.runtime.ranks.rank)
        loader = Loader(
            self.task.train_data.load,
            requests,
            workers=chosen(self.settings.workers),
            device=self.runtime.device,
            shares_memory=self._shares_memory,
        )
        try:
            try:
                self._train(self._meter.watching(iter(loader)))
                self._conclude()
            except Stopped as stopped:
                self._save_checkpoint()
                self.folder.check(wait=True)
                log.info(
                    f"Stopped by {stopped.reason} and saved at step {self.state.step}. Continue with --resume auto."
                )
                return stopped.exit_code
        except (NonFinite, NonFiniteOutputs) as error:
            cause = error if isinstance(error, NonFinite) else f"Validation is not finite at step {self.state.step}"
            self.folder.check(wait=True)
            saved = list(list_checkpoints(self.folder.checkpoints).values())
            kept = f"The last finite checkpoint is {saved[-1]}" if saved else "No checkpoint had been saved"
            raise RunError(f"{cause}. {kept}. Lower --lr, or give --clip-grad.") from None
        finally:
            loader.close()
            self._scoring.close()
        return 0

    @property
    def _stops_early(self) -> bool:
        return 0 < self.settings.early_stop <= self.state.stale_validations

    def _train(self, batches: Iterator[dict]) -> None:
        s, plan, state = self.settings, self.plan, self.state
        if state.step:
            self._save_checkpoint()  # a branch has none of its own yet
        # A resume with fewer epochs or less patience can make an unscored step the last one.
        is_over = state.step == plan.total_steps or self._stops_early
        state.validation_due |= is_over and (state.last or {}).get("step") != state.step
        while state.validation_due or not (state.step == plan.total_steps or self._stops_early):
            if not state.validation_due:
                self._run_epoch(batches)
            if state.validation_due:
                self._validate()
            # Under --keep-policy best, a score is of use only with its checkpoint.
            is_kept = s.keep_policy == "best" and (state.last or {}).get("step") == state.step
            on_step = s.checkpoint_steps and state.step % s.checkpoint_steps == 0
            if plan.ends_epoch(state.step, s.checkpoint_epochs) or on_step or is_kept or self._stops_early:
                self._save_checkpoint()
        if self._stops_early and state.step < plan.total_steps:
            log.info(f"Stopped early: {state.stale_validations} validations brought no better {self.task.metric}.")

    def _run_epoch(self, batches: Iterator[dict]) -> None:
        """From wherever the run stands to the end of its epoch."""
        s, plan, state = self.settings, self.plan, self.state
        title = f"epoch {plan.epoch_of(state.step + 1)}/{plan.epochs}"
        done, total = state.step * plan.batch_size, plan.total_steps * plan.batch_size
        with Progress(title, total, done=done, plain_lines=False) as progress:
            while True:
                self._meter.start_clock()
                self._meter.add(self.learner.update(state.step, batches))
                state.step += 1
                state.validation_due = plan.ends_epoch(state.step, s.val_interval)
                progress.advance(plan.batch_size)
                if state.step % s.log_interval == 0 or plan.ends_epoch(state.step):
                    self._log_training(title, progress.time_left)
                if plan.ends_epoch(state.step):
                    return
                if s.checkpoint_steps and state.step % s.checkpoint_steps == 0:
                    self._save_checkpoint()
                self.folder.check()

    def _record(self, split: str, values: Mapping[str, Any]) -> None:
        if self._is_main:
            record = {"split": split, "step": self.state.step, "epoch": self.plan.epoch_of(self.state.step), **values}
            self.folder.record(record)
            self.trackers.record(record)

    def _log_training(self, title: str, time_left: str) -> None:
        (means, timings), state = self._meter.take_record(), self.state
        rate = self.learner.rate_at(state.step - 1)
        overflows = {"overflows": state.overflows} if self.learner.accelerator.scaler else {}
        self._record("train", means | {"lr": rate} | overflows | timings)
        skipped = f"  {state.overflows} overflows skipped" if state.overflows else ""
        log.info(
            f"{title}  step {state.step}/{self.plan.total_steps}  {format_scores(means)}  lr {rate:.3g}{skipped}  "
            f"{timings['images_per_s']:,.0f} images/s  {time_left} left"
        )

    @contextlib.contextmanager
    def _spending(self, activity: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.state.spend(activity, time.monotonic() - started)

    def _validate(self) -> None:
        state, metric = self.state, self.task.metric
        self._require_finite_weights()
        with self._spending("validation"):
            results = {
                version: self._scoring.run(self.learner.scoring_network(version), "validation", self.stop)
                for version in self.learner.versions
            }
        raw, version = results["raw"], max(results, key=lambda version: results[version].scores[metric])
        scores = raw.scores | {f"ema_{k}": v for k, v in (results["ema"].scores if "ema" in results else {}).items()}
        self._meter.name_unreadable("val", raw.faults)
        seconds = sum(result.seconds for result in results.values())
        self._record("val", scores | {"samples": raw.samples, "skipped": raw.skipped, "seconds": seconds})

        epoch = self.plan.epoch_of(state.step)
        state.last = {"step": state.step, "epoch": epoch, "weights": version, "scores": results[version].scores}
        improved = state.best is None or state.last["scores"][metric] > state.best["scores"][metric]
        if improved:
            state.best, self._best_scored = state.last, results[version]
        state.stale_validations, state.validation_due = 0 if improved else state.stale_validations + 1, False
        scores = {name: value for name, value in scores.items() if name in raw.scores or name == f"ema_{metric}"}
        skipped = f"  skipped {raw.skipped}" if raw.skipped else ""
        log.info(f"epoch {epoch}/{self.plan.epochs}  validation  {format_scores(scores)}{skipped}{'  best' * improved}")
        self._save_models(["last", "best"] if improved else ["last"])
        if self.trackers and self.settings.log_images:
            self.trackers.pictures(self.task.pictures(results[version].outputs, epoch - 1), state.step)
        if self.trackers and self.settings.log_histograms:
            self.trackers.histograms(self.learner.network, state.step)

    def _save_models(self, names: list[str]) -> None:
        record = chosen(self.state.last)
        with self._spending("saving"):
            weights = self.learner.scoring_weights(record["weights"])
            self.folder.check(wait=True)  # one copy of the weights in the queue at most
            for name in names if self._is_main else ():
                self.folder.save_model(name, functools.partial(self.task.save, state=weights, record=record))

    def _require_finite_weights(self) -> None:
        if not self.learner.is_finite():
            raise NonFinite(f"The weights are not finite after step {self.state.step}")

    def _save_checkpoint(self) -> None:
        s, state = self.settings, self.state
        if self._saved == (state.step, state.validation_due):
            return
        self._meter.collect()
        with self._spending("saving"):
            self._require_finite_weights()
            buffers = self.learner.all_buffers()
            if self._is_main:
                is_scored = state.last is not None and state.last["step"] == state.step
                self.folder.save_checkpoint(
                    functools.partial(self.learner.save, buffers=buffers),
                    self.provenance | {"progress": dataclasses.asdict(state)},
                    chosen(state.last)["scores"][self.task.metric] if is_scored else None,
                    s.keep_checkpoints,
                    s.keep_policy,
                )
        self._saved = (state.step, state.validation_due)

    def _conclude(self) -> None:
        """Writes what the report needs. A launch that only resumed a finished run may have to make it anew."""
        state, best, ranks = self.state, chosen(self.state.best), self.runtime.ranks
        if self._best_scored is None:
            self._save_models(["last"])
            self.folder.check(wait=True)
            saved = ranks.on_main(lambda: load_file(self.folder.path / "best" / "model.safetensors"))
            network = self.learner.copy_with({key: saved[key] for key in self.learner.network.state_dict()})
            self._best_scored = self._scoring.run(network, "validation", self.stop)
        self.folder.check(wait=True)
        release_freed_memory()
        if self._is_main:
            findings = self.task.findings(self._best_scored.outputs)
            facts = {
                "metric": self.task.metric,
                "best": best,
                "seconds": state.seconds,
                "hardware": self.runtime.signature,
            }
            counts = {"samples": self._best_scored.samples, "skipped": self._best_scored.skipped}
            self.folder.save_findings(facts | counts | findings)
            self.trackers.results(
                findings, self.folder.path / "best" if self.settings.wandb_artifact else None, state.step
            )
        weights = ", averaged weights" if best["weights"] == "ema" else ""
        log.info(
            f"Best: {format_scores(best['scores'])} (epoch {best['epoch']}{weights}), in {self.folder.path / 'best'}"
        )

"""Optuna's study, in a journal that several workers share. A worker holds a lock on the trial that it runs."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from lockstep.files import writing
from lockstep.sweeps.folder import JOURNAL, SweepFolder
from lockstep.sweeps.ranges import SearchRange

_RANDOM_TRIALS = 5  # before the sampler learns from the scores
_UNPRUNED_TRIALS = 3  # which must have finished before any is compared with them


@dataclass(frozen=True)
class Claim:
    number: int
    values: dict[str, Any]  # of the searched settings


class _Journal(JournalFileBackend):
    """A full disk can cut its last line short. Optuna reads past that, but not once another line follows it."""

    def __init__(self, path: Path) -> None:
        # Optuna's own lock is a link, which a kill would leave behind.
        lock: Any = FileLock(path.with_name(".journal.lock"))
        super().__init__(str(path), lock)
        self._turn = lock
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with writing(self._path, "Make room, then run the same command again."), self._turn:
            content = self._path.read_bytes()
            if not content.endswith(b"\n"):
                os.truncate(self._path, content.rfind(b"\n") + 1)
            super().append_logs(logs)


class Study:
    """Scores are signed, so that more is better."""

    def __init__(self, folder: SweepFolder, name: str, *, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._folder = folder
        self._seed = seed
        self.turn = FileLock(folder.path / ".sweep.lock")
        self._storage = JournalStorage(_Journal(folder.path / JOURNAL))
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=name,
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
            load_if_exists=True,
        )
        self._held: dict[int, FileLock] = {}

    @property
    def trials(self) -> list[optuna.trial.FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _trial(self, number: int) -> optuna.Trial:
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        return optuna.Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number))

    def _lock(self, number: int) -> bool:
        lock = FileLock(self._folder.path / f".trial-{number}.lock", blocking=False)
        with contextlib.suppress(Timeout):
            lock.acquire()
            self._held[number] = lock
        return number in self._held

    def claim(self, ranges: Sequence[SearchRange], *, most: int | None, tries_defaults: bool) -> Claim | None:
        """A trial whose worker has gone, or else a new one. None if there are `most` already."""
        with self.turn:
            trials = self.trials
            unfinished = (trial.number for trial in trials if trial.state is TrialState.RUNNING)
            number = next(filter(self._lock, unfinished), None)
            if number is None:
                if most is not None and len(trials) >= most:
                    return None
                number = self._study.ask().number
                self._lock(number)
            # Seeded for each trial, so that a sweep that was killed draws as an unbroken one does.
            seed = (self._seed + number) % 2**32
            self._study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
            trial = self._trial(number)
            searched = () if tries_defaults and number == 0 else ranges
            return Claim(number, {each.name: each.draw(trial) for each in searched})

    def should_prune(self, number: int, scores: Mapping[int, float]) -> bool:
        """`scores` has the best so far at each epoch. A kill may have kept any of them from the study."""
        trial = self._trial(number)
        for epoch in sorted(scores.keys() - self.trials[number].intermediate_values.keys()):
            trial.report(scores[epoch], epoch)
        return trial.should_prune()

    def release(self, number: int) -> None:
        """A trial that has not ended is then free for any worker."""
        self._held.pop(number).release()

    def complete(self, number: int, score: float) -> None:
        self._study.tell(number, score)

    def prune(self, number: int) -> None:
        self._study.tell(number, state=TrialState.PRUNED)

    def fail(self, number: int, reason: str) -> None:
        self._trial(number).set_user_attr("error", reason)
        self._study.tell(number, state=TrialState.FAIL)

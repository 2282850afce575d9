"""Everything that a run writes. Only the main process does, and the slow part happens in the background."""

import contextlib
import functools
import glob
import json
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lockstep.config.recipe import write_recipe
from lockstep.engine.saving.own_files import OwnFiles
from lockstep.formats import checkpoints, migrations
from lockstep.formats.checkpoints import Resumed
from lockstep.formats.ownership import (
    BEST_PREFIX,
    CARD,
    CHECKPOINTS,
    FINDINGS,
    HELD_OUT,
    IDENTITY,
    LAYERS,
    LOCK,
    LOG,
    METRICS,
    MODEL_CONFIG,
    MODEL_FOLDERS,
    NEEDED_NAMES,
    RECORD,
    RUN_CONFIG,
    TENSORBOARD,
    TOP,
    WEIGHTS,
    Record,
    is_run_folder,
    json_object,
    parse_claims,
    read_if_file,
)
from lockstep.support.console import log
from lockstep.support.files import (
    aside,
    claim_output,
    fresh_folder,
    read_json,
    require_version,
    store_once,
    write_bytes,
    write_json,
    writing,
)

FORMAT_VERSION = 1
_REMEDY = "Earlier checkpoints are whole: make room, then continue with --resume auto."


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


def _is_being_logged_to(file: Path) -> bool:
    """A shell, `tee` or SLURM may have made log.txt for this job's own output."""
    if not file.is_file():
        return False
    if file.stat().st_size == 0:
        return True
    real = os.path.realpath(file)
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor) == real and os.lstat(descriptor).st_mode & stat.S_IWUSR:
                return True
    return False


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / CHECKPOINTS
        self.on_change: Callable[[], None] = lambda: None
        self._background = ThreadPoolExecutor(1)  # one thread, so that writes land in the order given
        self._jobs: list[Future[None]] = []

    @functools.cached_property
    def files(self) -> OwnFiles:
        """A record counts only beside its run.json: `rm RUN/*` leaves a hidden file behind."""
        file = self.path / RECORD
        claims = None
        if is_run_folder(self.path):
            claims = parse_claims(read_if_file(file), str(file))
        if claims is None and (is_run_folder(self.path) or migrations.has_lost_its_identity(self.path)):
            claims = migrations.local_claims(self.path, self.run_id)
        return OwnFiles(self.path, Record(claims or {}, functools.partial(write_bytes, file)))

    @property
    def holds_run(self) -> bool:
        return any((self.path / name).exists() for name in (IDENTITY, RUN_CONFIG, METRICS, CHECKPOINTS, *MODEL_FOLDERS))

    @property
    def identity(self) -> dict[str, Any]:
        """The run's "id", the "metrics" that it logs, and for a branch its "parent"'s id."""
        if not is_run_folder(self.path):
            return {}
        identity = read_json(self.path / IDENTITY)
        require_version(identity["format_version"], FORMAT_VERSION, self.path / IDENTITY)
        return identity

    @property
    def run_id(self) -> str | None:
        return self.identity.get("id")

    def owns(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == self.checkpoints.resolve()

    def run_checkpoints(self) -> dict[int, Path]:
        """Oldest first, and without other runs'. One that the user put back is among them, but is never pruned."""
        run_id = self.run_id
        return {
            step: path
            for step, path in checkpoints.list_checkpoints(self.checkpoints).items()
            if self.files.has_checkpoint(path) or checkpoints.run_of(path) == run_id
        }

    @property
    def has_finished(self) -> bool:
        return self.files.record.has(TOP, FINDINGS) and (self.path / FINDINGS).exists()

    def _is_in_the_way(self, name: str) -> bool:
        path = self.path / name
        if self.files.may_write(name) or (name == LOG and _is_being_logged_to(path)):
            return False
        if name not in (CHECKPOINTS, *MODEL_FOLDERS):
            return True
        if self.files.record.names(TOP):  # in a run's folders, other files are carried along
            return name == CHECKPOINTS and not path.is_dir()
        # Checkpoints alone restore a run.
        return name != CHECKPOINTS or not any(map(checkpoints.run_of, checkpoints.list_checkpoints(path).values()))

    def in_the_way(self) -> list[str]:
        """What the run did not write, under the names that it needs."""
        return [name for name in NEEDED_NAMES if self._is_in_the_way(name)]

    def identify(self, run_id: str, **more: Any) -> None:
        with writing(self.path / IDENTITY, _REMEDY):
            self.files.take(IDENTITY)
            write_json(self.path / IDENTITY, self.identity | {"format_version": FORMAT_VERSION, "id": run_id, **more})

    def _recover(self) -> None:
        """Only in a run's folder: any other may be somebody's home."""
        if is_run_folder(self.path):
            with writing(self.path, _REMEDY):
                self.files.recover()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        lock = self.path / LOCK
        had_lock = os.path.lexists(lock)
        # A job that was refused before it began leaves nothing behind.
        with claim_output(self.path, lock, keeps_lock=lambda: had_lock or is_run_folder(self.path)):
            self._recover()
            try:
                yield
            finally:
                self._background.shutdown()
                self._recover()

    def id_after(self, resumed: Resumed | None) -> str | None:
        """The id that a launch from `resumed` gives the run. None if it draws a new one."""
        if resumed and self.owns(resumed.folder):
            return resumed.provenance.run_id
        return self.run_id

    def _holds_model(self, name: str, past_step: int) -> bool:
        if not any((self.path / name / file).exists() for file in self.files.record.names(name)):
            return False
        step = json_object(read_if_file(self.path / name / MODEL_CONFIG)).get("step")
        return not isinstance(step, int) or step > past_step

    def _set_models_aside(self, past_step: int) -> None:
        names = [name for name in MODEL_FOLDERS if self._holds_model(name, past_step)]
        if names and (self.path / METRICS).exists():
            self.files.set_file_aside(METRICS)
        for name in names:
            kept = self.files.set_aside(name, self.files.record.names(name))
            log.warning(f"{self.path / name} holds a model that is not continued from. It is kept as {kept.name}.")

    def _leave_behind(self, resumed: Resumed | None) -> None:
        """Sets aside all that lies past the place where this launch starts."""
        step = resumed.progress["step"] if resumed else 0
        later = [path for saved_step, path in self.run_checkpoints().items() if saved_step > step]
        if resumed is None or self.run_id not in (None, resumed.provenance.run_id) or not self.owns(resumed.folder):
            # An unfinished run's model of step 0 is only what it started from.
            self._set_models_aside(past_step=-1 if self.has_finished else 0)
        elif later or self.has_finished:  # otherwise a kill came after a validation, which is repeated to the bit
            self._set_models_aside(past_step=step)
        for path in later:
            kept = self.files.set_aside(f"{CHECKPOINTS}/{path.name}", checkpoints.files_of(path))
            log.info(f"{path.name} is not continued from. It is kept as {kept.name}.")

    def _restore(self, checkpoint: Path | None) -> None:
        """Puts the records and best/ back to where `checkpoint` has them, or to nothing."""
        write_bytes(self.path / METRICS, (checkpoint / METRICS).read_bytes() if checkpoint else b"")
        names = checkpoints.files_of(checkpoint) if checkpoint else []
        best_names = [name for name in names if name.startswith(BEST_PREFIX)]
        if checkpoint and best_names:
            with self.files.replacing(self.path / "best") as folder:
                for name in best_names:
                    shutil.copyfile(checkpoint / name, folder / name.removeprefix(BEST_PREFIX))
        else:
            for name in MODEL_FOLDERS:
                self.files.remove(name)
        self.files.remove_file(FINDINGS)
        self.files.remove_file(HELD_OUT)

    def begin(self, settings: Mapping[str, Any], metrics: Mapping[str, Any], resumed: Resumed | None) -> str:
        """Starts a launch, and returns the run's id. `metrics` describes the scores, for the report."""
        run_id = self.id_after(resumed) or _new_id()
        # A branch is a run of its own, so that it cannot write over its parent in W&B or at --upload-to.
        origin = {"parent": resumed.provenance.run_id} if resumed and not self.owns(resumed.folder) else {}
        recipe = {name: value for name, value in settings.items() if name not in ("output", "resume", "config")}
        with writing(self.path, _REMEDY):
            self.files.release_missing()
            if self.files.record.names(TOP):
                self._leave_behind(resumed)
            self.identify(run_id, **origin, **metrics)
            self.files.take(RUN_CONFIG, METRICS)
            self.files.record.claim(TOP, [LOG])  # it is only ever added to
            write_recipe(self.path / RUN_CONFIG, recipe)
            self._restore(resumed.folder if resumed else None)
        return run_id

    @contextlib.contextmanager
    def claiming_new_events(self) -> Iterator[None]:
        """TensorBoard names its own files."""
        folder = self.path / TENSORBOARD
        before = set(folder.glob("events.*"))
        yield
        with writing(self.path / RECORD, _REMEDY):
            self.files.record.claim(TENSORBOARD, [file.name for file in set(folder.glob("events.*")) - before])

    def record(self, values: Mapping[str, Any]) -> None:
        with writing(self.path / METRICS, _REMEDY), open(self.path / METRICS, "a") as file:
            file.write(json.dumps(values) + "\n")

    def save_findings(self, findings: Mapping[str, Any]) -> None:
        with writing(self.path / FINDINGS, _REMEDY):
            self.files.take(FINDINGS)
            write_json(self.path / FINDINGS, {"format_version": FORMAT_VERSION, **findings})

    def save_held_out(self, content: bytes) -> None:
        with writing(self.path / HELD_OUT, _REMEDY):
            self.files.take(HELD_OUT)
            write_bytes(self.path / HELD_OUT, content)

    def _later(self, what: Path, job: Callable[[], None]) -> None:
        earlier = list(self._jobs)

        def run() -> None:
            for before in earlier:  # a checkpoint must not vouch for a best/ that was never written
                before.result()
            with writing(what, _REMEDY):
                job()
            self.on_change()

        self._jobs.append(self._background.submit(run))

    def check(self, wait: bool = False) -> None:
        """Raises the error of a write that has failed."""
        while self._jobs and (wait or self._jobs[0].done()):
            self._jobs.pop(0).result()

    def save_model(self, name: str, write: Callable[[Path], None]) -> None:
        def job() -> None:
            with self.files.replacing(self.path / name) as folder:
                write(folder)
                for other in set(MODEL_FOLDERS) - {name}:
                    if self.files.record.has(other, WEIGHTS):
                        store_once(folder / WEIGHTS, self.path / other / WEIGHTS)
            # TF-NAS's tools look for it beside the log.
            if self.files.record.has(name, LAYERS) and self.files.may_write(LAYERS):
                self.files.take(LAYERS)
                write_bytes(self.path / LAYERS, (self.path / name / LAYERS).read_bytes())

        self._later(self.path / name, job)

    def save_checkpoint(
        self, write: Callable[[Path], None], state: Mapping[str, Any], *, score: float | None, keep: int, policy: str
    ) -> None:
        """Only `write` pauses training. Checksums, syncing, renaming and deleting follow in the background."""
        step = state["progress"]["step"]
        final = self.checkpoints / checkpoints.checkpoint_name(step)
        partial = aside(final)
        if any(self.checkpoints.glob(".*.partial")):
            self.check(wait=True)  # a slow disk must not pile up checkpoints
        with writing(final, _REMEDY), _remove_on_failure(partial):
            write(fresh_folder(partial))
            (partial / checkpoints.STATE).write_text(json.dumps(state, indent=1))
            shutil.copyfile(self.path / METRICS, partial / METRICS)

        def job() -> None:
            with _remove_on_failure(partial):
                self._copy_best(partial)
                # Never with best/ or last/, which a user may write over.
                store_once(partial / f"{BEST_PREFIX}{WEIGHTS}", partial / WEIGHTS)
                checkpoints.seal(partial, step=step, score=score)
                self.files.publish(partial, final)
            self._prune(keep, policy)

        self._later(final, job)

    def _copy_best(self, checkpoint: Path) -> None:
        for name in self.files.record.names("best"):
            file = self.path / "best" / name
            # An edited card is the user's. Restored from a checkpoint, it would pass for the run's.
            is_edited = name == CARD and not self.files.record.vouches_for("best", file)
            if file.exists() and not is_edited:
                shutil.copyfile(file, checkpoint / f"{BEST_PREFIX}{name}")

    def _prune(self, keep: int, policy: str) -> None:
        found = checkpoints.list_checkpoints(self.checkpoints)
        scores = {}
        for step, folder in found.items():
            if self.files.has_checkpoint(folder):
                with contextlib.suppress(checkpoints.Damaged):
                    scores[step] = checkpoints.read_manifest(folder).get("score")
        for step in checkpoints.surplus(scores, keep, policy):
            self.files.remove(f"{CHECKPOINTS}/{found[step].name}")


@contextlib.contextmanager
def _remove_on_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise

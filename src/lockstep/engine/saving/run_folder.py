"""Everything that a run writes. Only the main process does, and the slow part happens in the background."""

import contextlib
import itertools
import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lockstep.config.recipe import write_recipe
from lockstep.console import log
from lockstep.engine.saving import checkpoints
from lockstep.engine.saving.provenance import Resumed
from lockstep.errors import UsageError
from lockstep.files import (
    aside,
    atomic_file,
    atomic_folder,
    fresh_folder,
    locked,
    read_json,
    recover_folders,
    remove_folder,
    require_version,
    write_json,
    writing,
)

FORMAT_VERSION = 1
IDENTITY = "run.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
FINDINGS = "findings.json"
_BEST_PREFIX = "best."
_REMEDY = "Earlier checkpoints are whole: make room, then continue with --resume auto."


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.on_change: Callable[[], None] = lambda: None
        self._background = ThreadPoolExecutor(1)  # one thread, so that writes land in the order given
        self._jobs: list[Future[None]] = []

    @property
    def holds_run(self) -> bool:
        return any((self.path / name).exists() for name in (IDENTITY, CONFIG, METRICS, "checkpoints", "best", "last"))

    @property
    def identity(self) -> dict[str, Any]:
        """The run's "id", the "metrics" that it logs, and for a branch its "parent"'s id."""
        if not (self.path / IDENTITY).exists():
            return {}
        identity = read_json(self.path / IDENTITY)
        require_version(identity.get("format_version"), FORMAT_VERSION, self.path / IDENTITY)
        return identity

    @property
    def run_id(self) -> str | None:
        return self.identity.get("id")

    def owns(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == self.checkpoints.resolve()

    @property
    def has_finished(self) -> bool:
        return (self.path / FINDINGS).exists()

    def identify(self, run_id: str, **more: Any) -> None:
        write_json(self.path / IDENTITY, self.identity | {"format_version": FORMAT_VERSION, "id": run_id, **more})

    def _recover(self) -> None:
        """Only of Lockstep's own names: the folder may be somebody's home."""
        files = (f"{name}.[0-9]*" for name in (IDENTITY, CONFIG, METRICS, FINDINGS, "report.html"))
        recover_folders(self.path, ("best", "last", "upload", *files))
        recover_folders(self.checkpoints, ["step-*"])

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        lock = self.path / ".lock"
        is_new = not self.path.exists()
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(lock, wait=False))
            except BlockingIOError:
                raise UsageError(f"Another job is writing to {self.path}. Stop it, or give another --output.") from None
            except OSError as error:
                raise UsageError(
                    f"Cannot write to --output {self.path}: {error.strerror}. Give another folder."
                ) from error
            self._recover()
            try:
                yield
            finally:
                self._background.shutdown()
                self._recover()
                if is_new and list(self.path.iterdir()) == [lock]:  # refused before it began
                    shutil.rmtree(self.path)

    def _identity_for(self, resumed: Resumed | None) -> tuple[str, dict[str, str]]:
        """The run's id, and what else run.json says of where it comes from."""
        if resumed is None:
            return self.run_id or _new_id(), {}
        if self.owns(resumed.folder):
            return resumed.provenance.run_id, {}
        # A branch is a run of its own, so that it cannot write over its parent in W&B or at --upload-to.
        return self.run_id or _new_id(), {"parent": resumed.provenance.run_id}

    def _rewind(self, checkpoint: Path | None, step: int) -> None:
        """Puts the records and best/ back to where `checkpoint` has them, or to nothing."""
        with atomic_file(self.path / METRICS) as partial:
            partial.write_bytes((checkpoint / METRICS).read_bytes() if checkpoint else b"")
        best_files = sorted(checkpoint.glob(f"{_BEST_PREFIX}*")) if checkpoint else []
        if best_files:
            with atomic_folder(self.path / "best") as folder:
                for file in best_files:
                    shutil.copyfile(file, folder / file.name.removeprefix(_BEST_PREFIX))
        else:
            remove_folder(self.path / "best")
            remove_folder(self.path / "last")
        (self.path / FINDINGS).unlink(missing_ok=True)
        for saved_step, path in checkpoints.list_checkpoints(self.checkpoints).items():
            if saved_step > step:
                log.info(f"{path.name} is not continued from. It is kept as {self._set_aside(path).name}.")

    def begin(self, settings: Mapping[str, Any], metrics: Mapping[str, Any], resumed: Resumed | None) -> str:
        """Starts a launch, and returns the run's id. `metrics` describes the scores, for the report."""
        run_id, origin = self._identity_for(resumed)
        recipe = {name: value for name, value in settings.items() if name not in ("output", "resume", "config")}
        with writing(self.path, _REMEDY):
            self.identify(run_id, **origin, **metrics)
            write_recipe(self.path / CONFIG, recipe)
            if resumed:
                self._rewind(resumed.folder, resumed.progress["step"])
            else:
                self._rewind(checkpoint=None, step=0)
        return run_id

    def record(self, values: Mapping[str, Any]) -> None:
        with writing(self.path / METRICS, _REMEDY), open(self.path / METRICS, "a") as file:
            file.write(json.dumps(values) + "\n")

    def save_findings(self, findings: Mapping[str, Any]) -> None:
        with writing(self.path / FINDINGS, _REMEDY):
            write_json(self.path / FINDINGS, {"format_version": FORMAT_VERSION, **findings})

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
            with atomic_folder(self.path / name) as folder:
                write(folder)
            for layers in (self.path / name).glob("model.config"):  # TF-NAS's tools look for it beside the log
                shutil.copyfile(layers, self.path / layers.name)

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
        with writing(final, _REMEDY), _removed_on_failure(partial):
            write(fresh_folder(partial))
            (partial / checkpoints.STATE).write_text(json.dumps(state, indent=1))
            shutil.copyfile(self.path / METRICS, partial / METRICS)

        def job() -> None:
            with _removed_on_failure(partial):
                for name in ("model.safetensors", "config.json", "README.md", "model.config"):
                    if (self.path / "best" / name).exists():
                        shutil.copyfile(self.path / "best" / name, partial / f"{_BEST_PREFIX}{name}")
                checkpoints.seal(partial, final, step=step, score=score)
            self._prune(keep, policy)

        self._later(final, job)

    def _prune(self, keep: int, policy: str) -> None:
        found = checkpoints.list_checkpoints(self.checkpoints)
        scores = {}
        for step, folder in found.items():
            with contextlib.suppress(checkpoints.Damaged):
                scores[step] = checkpoints.read_manifest(folder).get("score")
        for step in checkpoints.surplus(scores, keep, policy):
            remove_folder(found[step])

    def _set_aside(self, checkpoint: Path) -> Path:
        names = (f"{checkpoint.name}.superseded{number or ''}" for number in itertools.count())
        return checkpoint.rename(next(path for name in names if not (path := self.checkpoints / name).exists()))


@contextlib.contextmanager
def _removed_on_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise

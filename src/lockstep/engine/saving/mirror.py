"""`--upload-to`: keeps a remote copy of the run folder, and fetches a checkpoint from it."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lockstep.config.settings import TrainSettings
from lockstep.engine.saving.own_files import UPLOAD_SCRATCH, Listing, RemoteFiles, join_path
from lockstep.engine.saving.run_folder import RunFolder
from lockstep.formats import checkpoints
from lockstep.formats.checkpoints import Damaged
from lockstep.formats.delivery import kind_of
from lockstep.formats.ownership import (
    CHECKPOINTS,
    FINDINGS,
    IDENTITY,
    LOG,
    MANIFEST,
    METRICS,
    MODEL_CONFIG,
    MODEL_FOLDERS,
    NEEDED_NAMES,
    REPORT,
    TENSORBOARD,
    TOP,
    json_object,
    read_if_file,
)
from lockstep.storage import remote
from lockstep.storage.staging import download
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.support.files import aside, fresh_folder, write_bytes

_RETRY_AFTER_S = 5.0
_OF_OTHER_COMMANDS = (REPORT, "model.onnx", "best.onnx", "last.onnx")


class Taken(Exception):
    """Says what is at the mirror that is not this run's."""


class _FileStamp(NamedTuple):
    name: str
    size: int
    modified_ns: int


def _signature(folder: Path, names: list[str]) -> list[_FileStamp]:
    """Changes when any of the files does."""
    stamps = []
    for name in names:
        status = (folder / name).stat()
        stamps.append(_FileStamp(name, status.st_size, status.st_mtime_ns))
    return stamps


def _link(source: Path, target: Path, names: list[str]) -> None:
    for name in names:
        try:
            os.link(source / name, target / name)
        except OSError:  # a file system without hard links
            shutil.copy2(source / name, target / name)


def _folder_of(step: int) -> str:
    return f"{CHECKPOINTS}/{checkpoints.checkpoint_name(step)}"


class Mirror:
    """Each pass compares the folder with what was sent, so a failed pass needs no queue: the next one makes it up."""

    def __init__(self, url: str, endpoint_url: str | None, folder: RunFolder) -> None:
        self.url = url
        self._folder = folder
        self._remote = RemoteFiles(url, endpoint_url)
        self._sent: dict[str, list[_FileStamp]] = {}
        self._changed = threading.Event()
        self._closing = threading.Event()
        self._keep = 0
        self._policy = "latest"
        self._first_step = 0
        self._has_begun = False
        self._in_the_way: list[str] = []  # in this pass
        self.error: str | None = None
        self._refuse_own_folder()

    def _refuse_own_folder(self) -> None:
        root = self._remote.local_root
        run = self._folder.path.resolve()
        if root and (root == run or any(root.is_relative_to((run / name).resolve()) for name in NEEDED_NAMES)):
            raise UsageError(f"--upload-to {self.url} is the run folder, or a part of it. Give a place for a copy.")

    def remote_run_id(self) -> str | None:
        return self._remote.run_id()

    def obstacle(self, run_id: str | None) -> str | None:
        """Why the run with this id may not write there, with the remedy."""
        remote_id = self.remote_run_id()
        if remote_id is None and (names := self._remote.in_the_way()):
            return f"holds files that are not this run's: {some(names, 9)}. Move them, or change --upload-to"
        if remote_id not in (None, run_id):
            return "already holds a run. Continue it with --resume auto, or change --upload-to"
        self._remote.record.folders()  # reads it, which refuses that of a newer Lockstep
        return None

    def _remote_checkpoints(self) -> dict[int, Listing]:
        """The run's own files there, by step."""
        found: dict[int, Listing] = {}
        for path, info in self._remote.list_files(CHECKPOINTS).items():
            name, _, file = path.partition("/")
            step = checkpoints.step_of(name)
            if step is not None and self._remote.record.has(f"{CHECKPOINTS}/{name}", file):
                found.setdefault(step, {})[file] = info
        return found

    def _was_left_behind(self, step: int) -> bool:
        """Whether the mirror's checkpoint is one that the run has since gone back from."""
        kept = self._folder.checkpoints.glob(f"{checkpoints.checkpoint_name(step)}.superseded*")
        manifests = [text for folder in kept if (text := read_if_file(folder / MANIFEST))]
        return bool(manifests) and self._remote.read(f"{_folder_of(step)}/{MANIFEST}") in manifests

    def fetch_newer_than(self, local_step: int) -> bool:
        """Downloads the newest whole checkpoint past `local_step`. False if there are some, and all are damaged."""
        found = remote.with_retries(self._remote_checkpoints)
        newer = [step for step, files in found.items() if step > local_step and MANIFEST in files]
        steps = sorted((step for step in newer if not self._was_left_behind(step)), reverse=True)
        if found and not newer and local_step < 0:
            log.warning(f"{self.url} holds only part of a checkpoint, whose upload was cut short.")
        self._fetch_log()
        for step in steps:
            log.info(f"Downloading {self.url}/{_folder_of(step)}.")
            try:
                with self._folder.files.replacing(self._folder.path / _folder_of(step)) as folder:
                    for file, info in found[step].items():
                        download(self._remote.filesystem, info["name"], size=info["size"], target=folder / file)
                    checkpoints.verify(folder)
            except Damaged as damage:
                log.warning(f"{self.url}/{_folder_of(step)} is damaged: {damage}. Trying the one before.")
                continue
            return True
        return not steps

    def _fetch_log(self) -> None:
        """Without it, the next upload would replace the run's history with this launch's."""
        path = self._folder.path / LOG
        if not path.exists() and (text := self._remote.read(LOG)):
            self._folder.files.take(LOG)
            write_bytes(path, text)

    def _send_file(self, folder: str, name: str) -> None:
        path = join_path(folder, name)
        signature = _signature(self._folder.path, [path])
        if self._sent.get(path) == signature:
            return
        if not self._remote.take(folder, [name]):
            # Read whole first: the log grows while it is being sent.
            self._remote.send(folder, name, (self._folder.path / path).read_bytes())
        elif path not in self._sent:
            log.warning(f"{self.url}/{path} is not this run's, so it stays, and the run's own is not uploaded.")
        self._sent[path] = signature

    def _send_folder(self, name: str, files: list[str], seal: str) -> bool:
        """`seal` goes last, so a remote folder that has it is whole. False if the folder is gone."""
        folder = self._folder.path / name
        snapshot = aside(self._folder.path / UPLOAD_SCRATCH)
        files = [file for file in files if file != seal and (folder / file).is_file()]
        try:
            signature = _signature(folder, [*files, seal])
            if self._sent.get(name) == signature:
                return True
            # On a slow link, training would prune or replace each folder before it had arrived.
            _link(folder, fresh_folder(snapshot), [*files, seal])
            if _signature(snapshot, [*files, seal]) != signature:
                return False
        except FileNotFoundError:
            return False
        sealing = (snapshot / seal).read_bytes()
        if seal == MANIFEST and set(checkpoints.list_manifest_files(sealing)) - {*files, seal}:  # it was being pruned
            return False
        # A manifest holds every file's checksum, so an equal one means that the whole checkpoint is there.
        is_there = seal == MANIFEST and self._remote.read(f"{name}/{seal}") == sealing
        if not is_there:
            if taken := self._remote.take(name, [*files, seal]):
                self._in_the_way.append(f"{name}/{taken[0]}")
                return False
            self._remote.delete(name, seal)
            for file in files:
                self._remote.send(name, file, snapshot / file)
            self._remote.send(name, seal, sealing)
        self._sent[name] = signature
        shutil.rmtree(snapshot)
        return True

    def _remote_scores(self, steps: list[int]) -> dict[int, float | None]:
        """Leaves out the checkpoints that have no readable manifest."""
        scores = {}
        for step in steps:
            if text := self._remote.read(f"{_folder_of(step)}/{MANIFEST}"):
                with contextlib.suppress(Damaged):
                    scores[step] = checkpoints.parse_manifest(text).get("score")
        return scores

    def _prune(self, newest: int) -> None:
        found = self._remote_checkpoints()
        scores = self._remote_scores([step for step in found if step <= newest])
        # The two newest stay: a step that is saved again, after its validation, is unsealed while it is sent.
        unwanted = set(checkpoints.surplus(scores, self._keep, self._policy)) - set(sorted(scores)[-2:])
        for step in found:
            is_incomplete = step < newest and step not in scores
            if step in unwanted or is_incomplete:
                self._remote.remove(_folder_of(step), MANIFEST)

    def _set_aside(self, folder: str, seal: str) -> None:
        kept = self._remote.set_aside(folder, seal)
        log.info(f"{self.url}/{folder} is not continued from. It is kept as {kept}.")

    def _holds_later_model(self, name: str) -> bool:
        if not self._remote.record.has(name, MODEL_CONFIG):
            return False
        return json_object(self._remote.read(f"{name}/{MODEL_CONFIG}")).get("step", 0) > self._first_step

    def _is_of_another_history(self, step: int) -> bool:
        """As when a copy of the run folder has gone its own way."""
        state = f"{_folder_of(step)}/{checkpoints.STATE}"
        here = json_object(read_if_file(self._folder.path / state))
        if here and here.get("folder") != json_object(self._remote.read(state)).get("folder"):
            return True
        return self._was_left_behind(step)

    def _leave_behind(self) -> None:
        """Sets aside what lies past the place where this launch started, before anything is sent over it."""
        whole = [step for step, files in self._remote_checkpoints().items() if MANIFEST in files]
        later = [step for step in whole if step > self._first_step or self._is_of_another_history(step)]
        if later or self._first_step == 0 or self._remote.record.has(TOP, FINDINGS):
            models = [name for name in MODEL_FOLDERS if self._holds_later_model(name)]
            if models:
                self._remote.copy_aside(METRICS)
            for name in models:
                self._set_aside(name, MODEL_CONFIG)
        for step in later:
            self._set_aside(_folder_of(step), MANIFEST)

    def _begin(self) -> None:
        if obstacle := self.obstacle(self._folder.run_id):
            raise Taken(f"it {obstacle}")
        self._send_file(TOP, IDENTITY)
        self._leave_behind()
        self._has_begun = True

    def _send_single_files(self) -> None:
        record = self._folder.files.record
        outputs = [name for name in _OF_OTHER_COMMANDS if kind_of(self._folder.path / name)]
        names = sorted({*record.names(TOP), *outputs})
        for folder, files in ((TOP, names), (TENSORBOARD, record.names(TENSORBOARD))):
            for name in files:
                with contextlib.suppress(FileNotFoundError):
                    self._send_file(folder, name)

    def _pass(self) -> None:
        if not self._has_begun:
            self._begin()
        self._in_the_way = []
        # The newest goes first: it is the one that a resume needs.
        sent = []
        for step, path in reversed(self._folder.run_checkpoints().items()):
            if self._send_folder(_folder_of(step), checkpoints.files_of(path), seal=MANIFEST):
                sent.append(step)
        for name in MODEL_FOLDERS:
            if files := self._folder.files.record.names(name):
                self._send_folder(name, files, seal=MODEL_CONFIG)
        self._send_single_files()
        if sent:
            self._prune(newest=sent[0])
        if self._in_the_way:
            raise Taken(f"it holds files that are not this run's, which must be moved: {some(self._in_the_way)}")

    def _attempt(self) -> bool:
        try:
            self._pass()
        except Exception as error:
            if self.error is None:
                log.warning(f"Cannot upload to {self.url}: {remote.describe(error)}. Training goes on; retrying.")
            self.error = remote.describe(error)
            return False
        if self.error is not None:
            log.info(f"Uploads to {self.url} work again.")
        self.error = None
        return True

    def _work(self) -> None:
        while not self._closing.is_set():
            self._changed.wait()
            self._changed.clear()
            if not self._closing.is_set() and not self._attempt():
                self._closing.wait(_RETRY_AFTER_S)
                self._changed.set()

    @contextlib.contextmanager
    def running(self, keep: int, policy: str, first_step: int) -> Iterator[None]:
        """Afterwards, `error` is None only if everything arrived."""
        self._keep = keep
        self._policy = policy
        self._first_step = first_step
        self._folder.on_change = self._changed.set
        worker = threading.Thread(target=self._work, daemon=True)
        self._changed.set()
        worker.start()
        try:
            yield
        finally:
            self._closing.set()
            self._changed.set()
            worker.join()
            self._send_the_rest()

    def _send_the_rest(self) -> None:
        for delay in (0, *remote.RETRY_DELAYS_S):
            time.sleep(delay)
            if self._attempt():
                log.info(f"Uploaded to {self.url}.")
                return


def open_mirror(settings: TrainSettings, folder: RunFolder) -> Mirror | None:
    if not settings.upload_to:
        return None
    return Mirror(settings.upload_to, settings.endpoint_url, folder)

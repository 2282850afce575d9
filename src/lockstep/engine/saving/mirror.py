"""`--upload-to`: keeps a remote copy of the run folder, and fetches a checkpoint from it."""

import contextlib
import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.config.settings import TrainSettings
from lockstep.console import log
from lockstep.engine.saving import checkpoints
from lockstep.engine.saving.checkpoints import MANIFEST, Damaged
from lockstep.engine.saving.run_folder import IDENTITY, RunFolder
from lockstep.files import atomic_folder, fresh_folder
from lockstep.storage import remote
from lockstep.storage.staging import download

_RETRY_AFTER_S = 5.0


class OtherRun(Exception):
    pass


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


class Mirror:
    """Each pass compares the folder with what was sent, so a failed pass needs no queue: the next one makes it up."""

    def __init__(self, url: str, endpoint_url: str | None, folder: RunFolder) -> None:
        self.url = url
        self._folder = folder
        self._filesystem, self._root = remote.open_url(url, endpoint_url)
        self._sent: dict[str, list[_FileStamp]] = {}
        self._changed = threading.Event()
        self._closing = threading.Event()
        self._keep = 0
        self._policy = "latest"
        self.error: str | None = None

    def _read(self, name: str) -> bytes | None:
        try:
            return self._filesystem.cat_file(f"{self._root}/{name}")
        except FileNotFoundError:
            return None

    def remote_run_id(self) -> str | None:
        text = self._read(IDENTITY)
        return json.loads(text)["id"] if text else None

    def _remote_checkpoints(self) -> dict[int, dict[str, dict[str, Any]]]:
        """fsspec's details of each file, by step and file name."""
        found: dict[int, dict[str, dict[str, Any]]] = {}
        for name, info in remote.list_files(self._filesystem, f"{self._root}/checkpoints").items():
            folder, _, file = name.partition("/")
            step = checkpoints.step_of(folder)
            is_plain_name = "/" not in file and file not in ("", ".", "..")
            if step is not None and is_plain_name:
                found.setdefault(step, {})[file] = info
        return found

    def fetch_newer_than(self, local_step: int) -> bool:
        """Downloads the newest whole checkpoint past `local_step`. False if there are some, and all are damaged."""
        found = remote.with_retries(self._remote_checkpoints)
        steps = sorted((step for step, files in found.items() if step > local_step and MANIFEST in files), reverse=True)
        if found and not steps and local_step < 0:
            log.warning(f"{self.url} holds only part of a checkpoint, whose upload was cut short.")
        for step in steps:
            name = checkpoints.checkpoint_name(step)
            log.info(f"Downloading {self.url}/checkpoints/{name}.")
            try:
                with atomic_folder(self._folder.checkpoints / name) as folder:
                    for file, info in found[step].items():
                        download(self._filesystem, info["name"], size=info["size"], target=folder / file)
                    checkpoints.verify(folder)
            except Damaged as damage:
                log.warning(f"{self.url}/checkpoints/{name} is damaged: {damage}. Trying the one before.")
                continue
            self._fetch_log()
            return True
        return not steps

    def _fetch_log(self) -> None:
        """Without it, the next upload would replace the run's history with this launch's."""
        path = self._folder.path / "log.txt"
        if not path.exists() and (text := self._read("log.txt")):
            path.write_bytes(text)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(f"{self._root}/{name}")

    def _send_file(self, name: str) -> None:
        signature = _signature(self._folder.path, [name])
        if self._sent.get(name) != signature:
            # Read whole first: the log grows while it is being sent.
            self._filesystem.pipe_file(f"{self._root}/{name}", (self._folder.path / name).read_bytes())
            self._sent[name] = signature

    def _send_folder(self, name: str, seal: str) -> bool:
        """`seal` goes last, so a remote folder that has it is whole. False if the folder is gone."""
        folder = self._folder.path / name
        snapshot = self._folder.path / ".upload.partial"
        try:
            files = sorted(file.name for file in folder.iterdir() if file.is_file() and file.name != seal)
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
        # A manifest holds every file's checksum, so an equal one means that the whole checkpoint is there.
        is_there = seal == MANIFEST and self._read(f"{name}/{seal}") == sealing
        if not is_there:
            self._remove(f"{name}/{seal}")
            for file in files:
                self._filesystem.put_file(str(snapshot / file), f"{self._root}/{name}/{file}")
            self._filesystem.pipe_file(f"{self._root}/{name}/{seal}", sealing)
        self._sent[name] = signature
        shutil.rmtree(snapshot)
        return True

    def _remote_scores(self, steps: list[int]) -> dict[int, float | None]:
        """Leaves out the checkpoints that have no readable manifest."""
        scores = {}
        for step in steps:
            if text := self._read(f"checkpoints/{checkpoints.checkpoint_name(step)}/{MANIFEST}"):
                with contextlib.suppress(Damaged):
                    scores[step] = checkpoints.parse_manifest(text).get("score")
        return scores

    def _prune(self, newest: int) -> None:
        found = self._remote_checkpoints()
        scores = self._remote_scores([step for step in found if step <= newest])
        # The two newest stay: a step that is saved again, after its validation, is unsealed while it is sent.
        unwanted = set(checkpoints.surplus(scores, self._keep, self._policy)) - set(sorted(scores)[-2:])
        for step, files in found.items():
            name = checkpoints.checkpoint_name(step)
            is_rewound = step > newest and any(self._folder.checkpoints.glob(f"{name}.superseded*"))
            is_incomplete = step < newest and step not in scores
            if step in unwanted or is_rewound or is_incomplete:
                # The manifest goes first, so that what is left never looks whole.
                for file in sorted(files, key=lambda file: file != MANIFEST):
                    self._remove(f"checkpoints/{name}/{file}")

    def _pass(self) -> None:
        if IDENTITY not in self._sent and self.remote_run_id() not in (None, self._folder.run_id):
            raise OtherRun("it holds another run")
        self._send_file(IDENTITY)
        local = checkpoints.list_checkpoints(self._folder.checkpoints)
        # The newest goes first: it is the one that a resume needs.
        sent = []
        for step in reversed(local):
            if self._send_folder(f"checkpoints/{local[step].name}", seal=MANIFEST):
                sent.append(step)
        for name in ("best", "last"):
            self._send_folder(name, seal="config.json")
        for path in sorted([*self._folder.path.glob("[!.]*"), *self._folder.path.glob("tensorboard/events.*")]):
            if path.is_file():
                with contextlib.suppress(FileNotFoundError):
                    self._send_file(str(path.relative_to(self._folder.path)))
        if sent:
            self._prune(newest=sent[0])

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
    def running(self, keep: int, policy: str) -> Iterator[None]:
        """Afterwards, `error` is None only if everything arrived."""
        self._keep = keep
        self._policy = policy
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

"""Claims the run folder, and finds the checkpoint to continue from."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

from lockstep.config.settings import SourceSettings, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.console import log
from lockstep.engine.hardware.ranks import Ranks
from lockstep.engine.saving import checkpoints
from lockstep.engine.saving.checkpoints import MANIFEST, Damaged
from lockstep.engine.saving.mirror import Mirror, open_mirror
from lockstep.engine.saving.provenance import Resumed
from lockstep.engine.saving.run_folder import RunFolder
from lockstep.errors import LockstepError, UsageError
from lockstep.files import fresh_folder, publish_folder
from lockstep.storage.remote import describe, is_url, with_retries
from lockstep.storage.staging import staged


def _new_output(asked: TrainSettings) -> Path:
    subject = Path(getattr(asked, task_kind(asked.task).named_after) or asked.task).name
    name = time.strftime("%Y%m%d-%H%M%S-") + re.sub(r"[^\w.-]+", "_", subject)
    paths = [Path("runs", name), *(Path("runs", f"{name}-{number}") for number in range(2, 1000))]
    return next(path for path in paths if not path.exists())


def _choose_output(asked: TrainSettings) -> Path:
    if asked.output:
        if is_url(asked.output):
            raise UsageError("--output must be a local folder. Give the URL as --upload-to.")
        return Path(asked.output).expanduser()
    if asked.resume == "auto":
        raise UsageError("--resume auto continues the run in --output, which is missing. Give it.")
    if asked.resume:
        resume = Path(asked.resume)
        if (resume / "checkpoints").is_dir():
            return resume
        if resume.is_dir() and resume.resolve().parent.name == "checkpoints":
            return resume.resolve().parents[1]
    return _new_output(asked)


@contextlib.contextmanager
def claimed_folder(asked: TrainSettings, ranks: Ranks) -> Iterator[RunFolder]:
    """The main process holds its lock."""
    main_output = ranks.on_main(lambda: _choose_output(asked))
    folder = RunFolder(Path(asked.output).expanduser() if asked.output else main_output)  # nodes may name their own
    with contextlib.ExitStack() as stack:
        ranks.on_main(lambda: stack.enter_context(folder.claimed()))
        yield folder


def _adopt_from_other_nodes(folder: RunFolder, ranks: Ranks) -> None:
    """With no shared disk, an elastic restart can make another node the main one. It is sent the newest checkpoint."""
    found = checkpoints.list_checkpoints(folder.checkpoints) if ranks.is_node_main else {}
    newest_steps = ranks.gather(max(found, default=-1))
    run_ids = ranks.gather(folder.run_id if ranks.is_node_main else None)
    # A main node with no checkpoint may have drawn an id of its own, in a launch that got nowhere.
    candidates = [rank for rank in range(ranks.count) if newest_steps[0] < 0 or run_ids[rank] == run_ids[0]]
    donor = max(candidates, key=lambda rank: newest_steps[rank])
    if donor == 0:
        return
    step = newest_steps[donor]
    is_donor = ranks.rank == donor
    log.info(f"Fetching the checkpoint of step {step} from the node of process {donor}.")
    partial = folder.checkpoints / ".step-adopted.partial"
    if ranks.is_main:
        fresh_folder(partial)
    names = sorted(file.name for file in found[step].iterdir()) if is_donor else []
    for name in ranks.broadcast(names, donor):
        content = ranks.broadcast((found[step] / name).read_bytes() if is_donor else b"", donor)
        if ranks.is_main:
            (partial / name).write_bytes(content)
    if ranks.is_main:
        publish_folder(partial, folder.checkpoints / checkpoints.checkpoint_name(step))
        if donor_id := run_ids[donor]:
            folder.identify(donor_id)


def _newest_whole(parent: Path) -> tuple[Resumed | None, bool]:
    """Also says whether any was damaged."""
    damaged = False
    for path in reversed(checkpoints.list_checkpoints(parent).values()):
        try:
            return Resumed.read(path), damaged
        except Damaged as damage:
            log.warning(f"The checkpoint {path} is damaged: {damage}. Falling back to the one before.")
            damaged = True
    return None, damaged


def _named(location: str, options: SourceSettings) -> Resumed:
    path = Path(staged(location, options)).expanduser()
    if (path / "checkpoints").is_dir() and (newest := _newest_whole(path / "checkpoints")[0]):
        return newest
    if not (path / MANIFEST).exists():
        raise UsageError(
            f"--resume {location} is not a Lockstep checkpoint. Give RUN/checkpoints/step-N, or 'auto' with --output. "
            "Another tool's file gives weights only, through --initial-checkpoint."
        )
    try:
        return Resumed.read(path)
    except Damaged as damage:
        raise UsageError(f"{location} is damaged: {damage}. Give an earlier checkpoint, or --resume auto.") from None


def _latest(folder: RunFolder, mirror: Mirror | None) -> Resumed | None:
    resumed, damaged = _newest_whole(folder.checkpoints)
    if mirror:
        local_step = resumed.progress["step"] if resumed else -1
        try:
            remote_id = with_retries(mirror.remote_run_id)
            if remote_id and folder.run_id not in (None, remote_id):
                raise UsageError(f"{mirror.url} and {folder.path} hold different runs. Change --upload-to or --output.")
            damaged |= not mirror.fetch_newer_than(local_step)
            if remote_id:
                folder.identify(remote_id)
        except LockstepError:
            raise
        except Exception as error:
            if resumed is None:
                raise UsageError(
                    f"Cannot look for a checkpoint at {mirror.url}: {describe(error)}. Starting afresh could lose a "
                    "run: check --endpoint-url and the credentials, and try again."
                ) from None
            log.warning(f"Cannot look for a newer checkpoint at {mirror.url}: {describe(error)}.")
        if max(checkpoints.list_checkpoints(folder.checkpoints), default=-1) > local_step:
            resumed = _newest_whole(folder.checkpoints)[0]
    if resumed is None and damaged:
        raise UsageError(
            f"Every checkpoint of {folder.path} is damaged. Restore one, or start again in another --output."
        )
    if resumed is None and folder.holds_run and folder.run_id is None:
        raise UsageError(f"{folder.path} holds files that no Lockstep run wrote. Give another --output.")
    if resumed is None and folder.has_finished:
        raise UsageError(
            f"{folder.path} holds a finished run with no checkpoint, and starting again would overwrite it. Give "
            "another --output, and this folder as --initial-checkpoint to train on from its weights."
        )
    return resumed


def _refuse_taken_mirror(mirror: Mirror, folder: RunFolder) -> None:
    try:
        is_taken = mirror.remote_run_id() not in (None, folder.run_id)
    except Exception:  # the upload reports it, and looks again before it writes
        return
    if is_taken:
        raise UsageError(f"{mirror.url} already holds a run. Continue it with --resume auto, or change --upload-to.")


def _find_on_main(folder: RunFolder, asked: TrainSettings) -> Resumed | None:
    mirror = open_mirror(asked, folder)
    if asked.resume == "auto":
        return _latest(folder, mirror)
    resumed = _named(asked.resume, asked) if asked.resume else None
    if resumed is None and folder.holds_run:
        raise UsageError(
            f"{folder.path} already holds a run. Continue it with --resume auto, or give another --output."
        )
    if resumed and folder.holds_run and not folder.owns(resumed.folder):
        is_related = resumed.provenance.run_id in (folder.run_id, folder.identity.get("parent"))
        if not is_related:
            raise UsageError(f"{folder.path} holds another run than {asked.resume}. Give another --output.")
    if mirror:
        _refuse_taken_mirror(mirror, folder)
    return resumed


def find_checkpoint(folder: RunFolder, asked: TrainSettings, ranks: Ranks) -> Resumed | None:
    """None if the run starts afresh."""
    if asked.resume == "auto" and ranks.count > ranks.on_this_node:
        _adopt_from_other_nodes(folder, ranks)
    return ranks.on_main(lambda: _find_on_main(folder, asked))

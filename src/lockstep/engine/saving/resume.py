"""Claims the run folder, and finds the checkpoint to continue from."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from lockstep.config.outputs import is_free_for
from lockstep.config.settings import SourceSettings, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.engine.hardware.ranks import Ranks
from lockstep.engine.saving.mirror import Mirror, open_mirror
from lockstep.engine.saving.run_folder import RunFolder
from lockstep.formats import checkpoints
from lockstep.formats.checkpoints import Damaged, Resumed
from lockstep.formats.delivery import Output
from lockstep.formats.migrations import read_checkpoint
from lockstep.formats.ownership import CHECKPOINTS, MANIFEST, REPORT
from lockstep.storage.remote import describe, with_retries
from lockstep.storage.staging import stage_locally
from lockstep.support.console import log
from lockstep.support.errors import LockstepError, UsageError, some
from lockstep.support.files import aside, fresh_folder, is_url

_LONGEST_SUBJECT = 100


def _new_output(asked: TrainSettings) -> Path:
    subject = Path(getattr(asked, task_kind(asked.task_name).named_after) or asked.task_name).name
    name = time.strftime("%Y%m%d-%H%M%S-") + re.sub(r"[^\w.-]+", "_", subject)[:_LONGEST_SUBJECT]
    paths = [Path("runs", name), *(Path("runs", f"{name}-{number}") for number in range(2, 1000))]
    return next(path for path in paths if not path.exists())


def choose_output(asked: TrainSettings) -> Path:
    if asked.output:
        if is_url(asked.output):
            raise UsageError("--output must be a local folder. Give the URL as --upload-to.")
        return Path(asked.output).expanduser()
    if asked.resume == "auto":
        raise UsageError("--resume auto continues the run in --output, which is missing. Give it.")
    if asked.resume:
        resume = Path(asked.resume)
        if os.path.isdir(resume / CHECKPOINTS):
            return resume
        if os.path.isdir(resume) and resume.resolve().parent.name == CHECKPOINTS:
            return resume.resolve().parents[1]
    return _new_output(asked)


def _refuse_taken_folder(folder: RunFolder, asked: TrainSettings) -> None:
    names = folder.in_the_way()
    if asked.report and not folder.holds_run and not is_free_for(folder.path / REPORT, Output.REPORT):
        names.append(REPORT)
    if names:
        raise UsageError(
            f"{folder.path} holds files that no Lockstep run wrote there, or another run's: {some(names, 9)}. "
            "Training would write over them. Move them, or give another --output."
        )


@contextlib.contextmanager
def claim_folder(asked: TrainSettings, ranks: Ranks) -> Iterator[RunFolder]:
    """The main process holds its lock."""
    main_output = ranks.on_main(lambda: choose_output(asked))
    folder = RunFolder(Path(asked.output).expanduser() if asked.output else main_output)  # nodes may name their own
    with contextlib.ExitStack() as stack:
        ranks.on_main(lambda: stack.enter_context(folder.claimed()))
        ranks.on_main(lambda: _refuse_taken_folder(folder, asked))
        yield folder


def _to_continue(folder: RunFolder) -> dict[int, Path]:
    """Another run's checkpoints count only where there are no others, as when they were put there to continue from."""
    found = checkpoints.list_checkpoints(folder.checkpoints)
    run_id = folder.run_id
    own = {step: path for step, path in found.items() if checkpoints.run_of(path) in (run_id, None)}
    return own if own and run_id else found


def _adopt_from_other_nodes(folder: RunFolder, ranks: Ranks) -> None:
    """With no shared disk, an elastic restart can make another node the main one. It is sent the newest checkpoint."""
    found = _to_continue(folder) if ranks.is_node_main else {}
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
    final = folder.checkpoints / checkpoints.checkpoint_name(step)
    partial = aside(final)
    if ranks.is_main:
        if donor_id := run_ids[donor]:
            folder.identify(donor_id)
        fresh_folder(partial)
    for name in ranks.broadcast(checkpoints.files_of(found[step]) if is_donor else [], donor):
        content = ranks.broadcast((found[step] / name).read_bytes() if is_donor else b"", donor)
        if ranks.is_main:
            (partial / name).write_bytes(content)
    if ranks.is_main:
        folder.files.publish(partial, final)


def _newest_whole(found: Mapping[int, Path]) -> tuple[Resumed | None, bool]:
    """Also says whether any was damaged."""
    damaged = False
    for path in reversed(list(found.values())):
        try:
            return read_checkpoint(path), damaged
        except Damaged as damage:
            log.warning(f"The checkpoint {path} is damaged: {damage}. Falling back to the one before.")
            damaged = True
    return None, damaged


def _read_named_checkpoint(location: str, options: SourceSettings) -> Resumed:
    path = Path(stage_locally(location, options)).expanduser()
    if os.path.isdir(path / CHECKPOINTS) and (newest := _newest_whole(_to_continue(RunFolder(path)))[0]):
        return newest
    if not os.path.exists(path / MANIFEST):
        raise UsageError(
            f"--resume {location} is not a Lockstep checkpoint. Give RUN/checkpoints/step-N, or 'auto' with --output. "
            "Another tool's file gives weights only, through --initial-checkpoint."
        )
    try:
        return read_checkpoint(path)
    except Damaged as damage:
        raise UsageError(f"{location} is damaged: {damage}. Give an earlier checkpoint, or --resume auto.") from None


def _latest(folder: RunFolder, mirror: Mirror | None) -> Resumed | None:
    resumed, damaged = _newest_whole(_to_continue(folder))
    if mirror:
        local_step = resumed.progress["step"] if resumed else -1
        try:
            remote_id = with_retries(mirror.remote_run_id)
            own_id = folder.run_id or (resumed.provenance.run_id if resumed else None)
            if remote_id and own_id not in (None, remote_id):
                raise UsageError(f"{mirror.url} and {folder.path} hold different runs. Change --upload-to or --output.")
            if remote_id:
                folder.identify(remote_id)
                damaged |= not mirror.fetch_newer_than(local_step)
        except LockstepError:
            raise
        except Exception as error:
            if resumed is None:
                raise UsageError(
                    f"Cannot look for a checkpoint at {mirror.url}: {describe(error)}. Starting afresh could lose a "
                    "run: check --endpoint-url and the credentials, and try again."
                ) from None
            log.warning(f"Cannot look for a newer checkpoint at {mirror.url}: {describe(error)}.")
        if max(_to_continue(folder), default=-1) > local_step:
            resumed = _newest_whole(_to_continue(folder))[0]
    if resumed is None and damaged:
        raise UsageError(
            f"Every checkpoint of {folder.path} is damaged. Restore one, or start again in another --output."
        )
    if resumed is None and folder.has_finished:
        raise UsageError(
            f"{folder.path} holds a finished run with no checkpoint, and starting again would overwrite it. Give "
            "another --output, and this folder as --initial-checkpoint to train on from its weights."
        )
    return resumed


def refuse_taken_mirror(asked: TrainSettings, folder: RunFolder, resumed: Resumed | None) -> None:
    """`asked` has the run's own --upload-to, if this launch gave none."""
    mirror = open_mirror(asked, folder)
    if mirror is None:
        return
    try:
        obstacle = mirror.obstacle(folder.id_after(resumed))
    except LockstepError:
        raise
    except Exception:  # the upload reports it, and looks again before it writes
        return
    if obstacle:
        raise UsageError(f"{mirror.url} {obstacle}.")


def _find_on_main(folder: RunFolder, asked: TrainSettings) -> Resumed | None:
    if asked.resume == "auto":
        return _latest(folder, open_mirror(asked, folder))
    resumed = _read_named_checkpoint(asked.resume, asked) if asked.resume else None
    if resumed is None and folder.holds_run:
        raise UsageError(
            f"{folder.path} already holds a run. Continue it with --resume auto, or give another --output."
        )
    if resumed and folder.holds_run and (folder.run_id or not folder.owns(resumed.folder)):
        is_related = resumed.provenance.run_id in (folder.run_id, folder.identity.get("parent"))
        if not is_related:
            raise UsageError(f"{folder.path} holds another run than {asked.resume}. Give another --output.")
    return resumed


def find_checkpoint(folder: RunFolder, asked: TrainSettings, ranks: Ranks) -> Resumed | None:
    """None if the run starts afresh."""
    if asked.resume == "auto" and ranks.count > ranks.on_this_node:
        _adopt_from_other_nodes(folder, ranks)
    return ranks.on_main(lambda: _find_on_main(folder, asked))

"""Finds the checkpoint to continue from, and reconciles its settings with the new ones."""

import dataclasses
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.config.parsing import flag, require_code_flag
from lockstep.config.settings import WHEN_NOT_STORED, CheckpointSettings, LoggingSettings, SourceSettings, TrainSettings
from lockstep.console import log
from lockstep.engine.hardware.ranks import Ranks
from lockstep.engine.saving import checkpoints
from lockstep.engine.saving.checkpoints import MANIFEST, Damaged
from lockstep.engine.saving.mirror import Mirror
from lockstep.engine.saving.run_folder import RunFolder
from lockstep.errors import LockstepError, UsageError
from lockstep.files import fresh_folder, publish_folder
from lockstep.storage.remote import describe, is_url, with_retries
from lockstep.storage.staging import staged

# Where data lies may change, because its fingerprint is compared.
LOCATIONS = {"data", "val_data", "train_list", "train_root", "val_list", "val_root", "image_root", "class_map"}
LOCATIONS |= {"cache_dir", "endpoint_url", "model_code", "detector", "word_vectors"}
FROM_HARDWARE = {"workers", "threads", "mixed_precision", "val_batch_size"}
_SAFE = LOCATIONS | FROM_HARDWARE | {"epochs", "grad_accum_steps", "val_interval", "early_stop", "max_time"}
_SAFE |= {"lr", "clip_grad", "loss_scale", "compile", "deterministic", "sync_bn", "detector_cache_gb"}
_SAFE |= {"cuda_graphs", "find_unused_parameters"}
_SAFE |= {field.name for group in (CheckpointSettings, LoggingSettings) for field in dataclasses.fields(group)}


@dataclass
class Resumed:
    folder: Path
    saved: dict[str, Any]  # the checkpoint's state.json


def choose_output(given: Mapping[str, Any]) -> Path:
    resume = given.get("resume")
    if given.get("output"):
        if is_url(given["output"]):
            raise UsageError("--output must be a local folder. Give the URL as --upload-to.")
        return Path(given["output"]).expanduser()
    if resume == "auto":
        raise UsageError("--resume auto continues the run in --output, which is missing. Give it.")
    if resume and (Path(resume) / "checkpoints").is_dir():
        return Path(resume)
    if resume and Path(resume).resolve().parent.name == "checkpoints" and Path(resume).is_dir():
        return Path(resume).resolve().parents[1]
    model = Path(given.get("detector") or given.get("model", TrainSettings.model)).name
    name = time.strftime("%Y%m%d-%H%M%S-") + re.sub(r"[^\w.-]+", "_", model)
    names = (name if number == 1 else f"{name}-{number}" for number in range(1, 1000))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def adopt_from_other_nodes(folder: RunFolder, ranks: Ranks) -> None:
    """With no shared disk, an elastic restart can make another node the main one. It is sent the newest checkpoint."""
    found = checkpoints.list_checkpoints(folder.checkpoints) if ranks.is_node_main else {}
    nodes = ranks.gather((max(found, default=-1), folder.run_id if ranks.is_node_main else None))
    own_step, own_id = nodes[0]
    # A node with no checkpoint may have drawn an id of its own in a launch that got nowhere.
    step, donor = max((step, -rank) for rank, (step, run_id) in enumerate(nodes) if own_step < 0 or own_id == run_id)
    if step <= own_step:
        return
    gives = ranks.rank == -donor
    log.info(f"Fetching the checkpoint of step {step} from the node of process {-donor}.")
    partial = fresh_folder(folder.checkpoints / ".step-adopted.partial") if ranks.is_main else folder.checkpoints
    for name in ranks.broadcast(sorted(file.name for file in found[step].iterdir()) if gives else [], -donor):
        content = ranks.broadcast((found[step] / name).read_bytes() if gives else b"", -donor)
        if ranks.is_main:
            (partial / name).write_bytes(content)
    if ranks.is_main:
        publish_folder(partial, folder.checkpoints / checkpoints.checkpoint_name(step))
        if donor_id := nodes[-donor][1]:
            folder.identify(donor_id)


def _newest_whole(parent: Path) -> tuple[Resumed | None, bool]:
    """Also says whether any was damaged."""
    damaged = False
    for path in reversed(checkpoints.list_checkpoints(parent).values()):
        try:
            return Resumed(path, checkpoints.verify(path)), damaged
        except Damaged as damage:
            log.warning(f"The checkpoint {path} is damaged: {damage}. Falling back to the one before.")
            damaged = True
    return None, damaged


def _named(location: str, given: Mapping[str, Any]) -> Resumed:
    options = SourceSettings(cache_dir=given.get("cache_dir"), endpoint_url=given.get("endpoint_url"))
    path = Path(staged(location, options)).expanduser()
    if (path / "checkpoints").is_dir() and (newest := _newest_whole(path / "checkpoints")[0]):
        return newest
    if not (path / MANIFEST).exists():
        raise UsageError(
            f"--resume {location} is not a Lockstep checkpoint. Give RUN/checkpoints/step-N, or 'auto' with --output. "
            "Another tool's file gives weights only, through --initial-checkpoint."
        )
    try:
        return Resumed(path, checkpoints.verify(path))
    except Damaged as damage:
        raise UsageError(f"{location} is damaged: {damage}. Give an earlier checkpoint, or --resume auto.") from None


def _latest(folder: RunFolder, mirror: Mirror | None) -> Resumed | None:
    resumed, damaged = _newest_whole(folder.checkpoints)
    if mirror:
        local_step = resumed.saved["progress"]["step"] if resumed else -1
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


def find_checkpoint(folder: RunFolder, given: Mapping[str, Any], mirror: Mirror | None) -> Resumed | None:
    """On the main process, which holds the folder's lock."""
    resume = given.get("resume")
    if resume == "auto":
        return _latest(folder, mirror)
    resumed = _named(resume, given) if resume else None
    if resumed is None and folder.holds_run:
        raise UsageError(
            f"{folder.path} already holds a run. Continue it with --resume auto, or give another --output."
        )
    kin = (folder.run_id, folder.identity.get("parent"))
    if resumed and folder.holds_run and not folder.owns(resumed.folder) and resumed.saved["run_id"] not in kin:
        raise UsageError(f"{folder.path} holds another run than {resume}. Give another --output.")
    try:
        is_taken = mirror is not None and mirror.remote_run_id() not in (None, folder.run_id)
    except Exception:  # the upload reports it, and looks again before it writes
        is_taken = False
    if is_taken:
        raise UsageError(
            f"{given['upload_to']} already holds a run. Continue it with --resume auto, or change --upload-to."
        )
    return resumed


def _typed(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _has_moved(name: str, value: Any, old: Any) -> bool:
    """On another machine, the same input file may lie in another folder."""
    return (
        name in ("model", "initial_checkpoint") and Path(old or "").is_absolute() and Path(old).name == Path(value).name
    )


def asked_for(given: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """What the user has chosen, over all launches. 'auto' is a choice only where it is not the default."""
    defaults = vars(TrainSettings())
    is_open = {name: value is None or value == defaults[name] == "auto" for name, value in given.items()}
    return {**before, **{name: value for name, value in given.items() if not is_open[name]}}


def reconciled(given: Mapping[str, Any], resumed: Resumed, folder: RunFolder, hardware: str) -> dict[str, Any]:
    """The run's own settings, with those changes that are safe. A setting that is not given keeps its value."""
    saved = resumed.saved
    stored = {name: _typed(value) for name, value in (WHEN_NOT_STORED | saved["settings"]).items()}
    asked = {name: _typed(value) for name, value in saved["given"].items()}
    require_code_flag(stored.get("model_code"), given.get("model_code"), resumed.folder)
    values = {name: value for name, value in stored.items() if name not in ("max_time", "output", "resume", "config")}
    if not folder.owns(resumed.folder):
        values.pop("upload_to", None)  # a branch must not write over its parent's mirror
    if hardware != saved["hardware"]:
        log.info(
            f"The hardware changed from {saved['hardware']} to {hardware}, so the weights will not be bit-identical."
        )
        values = {name: value for name, value in values.items() if name not in FROM_HARDWARE - asked.keys()}
    # A split that was derived for this hardware stays. Otherwise 'auto' derives one, as after running out of memory.
    is_derived_here = asked.get("grad_accum_steps") == "auto" and hardware == saved["hardware"]
    if asked_for(given, asked).get("grad_accum_steps") == "auto" and not is_derived_here:
        values["grad_accum_steps"] = "auto"
        log.info(f"Changed on resume: --grad-accum-steps from {stored['grad_accum_steps']} to auto.")
    refused = []
    for name, value in given.items():
        if name in ("output", "resume", "max_time"):
            values[name] = value
        elif (
            value is None or value == "auto" or value in (values.get(name), None if name in _SAFE else asked.get(name))
        ):
            continue
        elif name in _SAFE or _has_moved(name, value, stored.get(name)):
            values[name] = value
            if value != stored.get(name):
                log.info(f"Changed on resume: {flag(name)} from {stored.get(name)} to {value}.")
        else:
            refused.append(f"{flag(name)} from {stored.get(name)} to {value}")
    if refused:
        raise UsageError(
            f"A resumed run cannot change {'; '.join(refused)}. Keep the old value, or start a new run from this one's "
            "weights with --initial-checkpoint."
        )
    return values

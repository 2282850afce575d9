"""Upgrades what an earlier version stored to what this one would have. No other module reads what those wrote.

Each function takes a file's content as it was read, and leaves that of today's format as it is. Nothing is written.
What a file never recorded stays marked as unknown. The cuts of stored holdouts are in `data/holdout.py`.
`tests/stored` has a folder of each kind and format.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from lockstep.formats import checkpoints
from lockstep.formats.ownership import (
    BEST_PREFIX,
    CARD,
    CARD_DIGEST,
    CHECKPOINT_FILES,
    CHECKPOINTS,
    FINDINGS,
    IDENTITY,
    LAYERS,
    LOG,
    METRICS,
    MODEL_CONFIG,
    MODEL_FILES,
    MODEL_FOLDERS,
    PROCESSOR,
    RUN_CONFIG,
    STATE,
    TENSORBOARD,
    TOP,
    Claims,
    digest,
    json_object,
    read_if_file,
)

Read = Callable[[str], bytes | None]  # a file by its path from the run folder, or None if it is not there
_KEYS_OF_A_RUN = (b"\nthreads:", b"\nval_batch_size:")


_RETIRED_SETTINGS = ("reading", "arithmetic")
# What a run did, before these were settings. Only its classifiers take the second group.
_FORMER_VALUES = {"max_unreadable": 1.0, "fused_kernels": False}
_FORMER_VALUES_OF_CLASSIFIERS = {"head_fit": False, "holdout": "shuffle", "re_noise": "image"}
_MAY_BE_BLANK = ("note", "label_separator")
_FIRST_METRICS = {
    "classification": {"name": "top1", "title": "Top-1", "unit": "%"},
    "grounding": {"name": "acc_iou50", "title": "Accuracy at IoU 0.5", "unit": "%"},
}
# Format 1 read less into a source. Where today's reading differs, one of these gives that one.
_FORMER_READINGS: tuple[dict[str, Any], ...] = ({}, {"split_column": "none"}, {"layout": "classes"})
_READING_SETTINGS = ("split_column", "layout", "label_column", "class_map")
_READING_ADVICE = (
    " Or it is now read in another way. For the reading that this run began with, give --split-column none if a "
    "table has a column such as is_valid, --layout classes if a folder also holds a table, or --label-column if "
    "several columns may be labels. A --class-map must have one name a line, and nothing else."
)
# Format 2 took folders for classes whatever lay beside them, and every row of a long table for a label that is present.
_LAYOUT_SETTINGS = ("layout", "group_column", "label_values", "literal_labels")
_LAYOUT_ADVICE = (
    " Or it is now read in another way. For the reading that this run began with, give --layout classes if a folder "
    "also holds a table, --group-column none if an image is in several class folders, --label-values present=0 if a "
    "table has a confidence, --literal-labels if its classes are written as lists, or --image-root if it found masks."
)


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def drop_retired(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For a recipe, and the settings that folds or a sweep share."""
    return {name: value for name, value in settings.items() if name not in _RETIRED_SETTINGS}


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """For all of a run's, from config.yaml or a checkpoint. Format 1 stored a blank text for no value."""
    settings = {
        name: [item for item in value if not _is_blank(item)] if isinstance(value, list) else value
        for name, value in drop_retired(stored).items()
        if not _is_blank(value) or name in _MAY_BE_BLANK
    }
    if _is_blank(stored.get("wandb_project")):
        settings["wandb_project"] = "uncategorized"  # where W&B puts a run with no project
    if settings.get("unlabelled"):
        settings.setdefault("keeps_scored_unlabelled", True)
    if settings.get("task") in ("regression", "grounding"):
        settings.pop("smoothing", None)  # it had a default, which these stored and never used
    if settings.get("task", "classification") == "classification":
        own_seed = {"holdout_seed": settings["seed"]} if "seed" in settings else {}
        return _FORMER_VALUES | _FORMER_VALUES_OF_CLASSIFIERS | own_seed | settings
    if settings["task"] == "grounding":
        settings = {name: value for name, value in settings.items() if name not in _FORMER_VALUES_OF_CLASSIFIERS}
    return _FORMER_VALUES | settings


def read_checkpoint(folder: Path) -> checkpoints.Resumed:
    state = checkpoints.verify(folder)
    unrecorded: dict[str, Any] = {
        "data_review": {},
        "parameters": None,
        "recipe": checkpoints.UNKNOWN_RECIPE,
        "folder": None,
    }
    upgraded = {"settings": upgrade_settings(state["settings"]), "given": drop_retired(state["given"])}
    provenance = checkpoints.Provenance.from_json(unrecorded | state | upgraded)
    was_read_as_format_1 = state["settings"].get("reading") == "legacy" or "max_unreadable" not in state["settings"]
    resumed = functools.partial(checkpoints.Resumed, folder, provenance, state["progress"])
    if was_read_as_format_1:
        return resumed(open_settings=_READING_SETTINGS + _LAYOUT_SETTINGS, advice_on_data=_READING_ADVICE)
    if "label_values" not in state["settings"]:
        return resumed(open_settings=_LAYOUT_SETTINGS, advice_on_data=_LAYOUT_ADVICE)
    return resumed()


def upgrade_identity(identity: Mapping[str, Any], *, task: str, settings: Iterable[str]) -> dict[str, Any]:
    """For run.json. Where it does not say which `settings` were given, all count."""
    metrics = [_FIRST_METRICS[task]] if task in _FIRST_METRICS else []
    return {"metrics": metrics, "given": list(settings), **identity}


def upgrade_plan(plan: Mapping[str, Any]) -> dict[str, Any]:
    """For that of folds or of a sweep. One that has begun and stores no choices cut its holdout by "hash"."""
    if not isinstance(plan.get("settings"), dict):
        return dict(plan)
    return {"choices": {"holdout": "hash"}, **plan, "settings": drop_retired(plan["settings"])}


def upgrade_shard_info(info: Mapping[str, Any]) -> dict[str, Any]:
    """For the _info.json of `lockstep pack`. Shards of format 1 lack only their images' names, which are optional."""
    return {**info, "format_version": 2} if info.get("format_version", 1) == 1 else dict(info)


def upgrade_history(config: Mapping[str, Any]) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """The holdout and the splits of a model folder's config.json. Format 1 records no splits."""
    holdout = {"method": "shuffle", **config["holdout"]} if config.get("holdout") else None
    splits = (
        {"related": [], "validated": [], "groups": "", "marks": [], **config["splits"]}
        if config.get("splits")
        else None
    )
    return holdout, splits


def list_former_readings(config: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
    """The options to try, in turn, to read the data of a model folder that does not record how it was read."""
    splits = config.get("splits")
    return _FORMER_READINGS if not splits or splits["options"].get("reading") == "legacy" else ({},)


# A run of format 1 kept no record of its files, so they are known by their names.


def _by_folder(paths: Iterable[str]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for path in paths:
        folder, _, name = path.rpartition("/")
        found.setdefault(folder, set()).add(name)
    return found


def _own_model_names(folder: str, read: Read) -> set[str]:
    config = json_object(read(f"{folder}/config.json"))
    # A mirror lacks config.json while the folder is being sent.
    if config and "format_version" not in config:
        return set()
    names = set(MODEL_FILES) if config.get("family") == "tfnas" else set(MODEL_FILES) - {LAYERS}
    return names if "model_type" in config else names - {PROCESSOR}


def _own_top_names(read: Read) -> set[str]:
    names = {IDENTITY, RUN_CONFIG, METRICS, LOG}
    if json_object(read(FINDINGS)).keys() >= {"format_version", "best"}:
        names.add(FINDINGS)
    if LAYERS in _own_model_names("best", read):
        names.add(LAYERS)
    return names


def _own_names(folder: str, names: set[str], *, read: Read, run_id: str | None) -> set[str]:
    if folder == TOP:
        return names & _own_top_names(read)
    if folder in MODEL_FOLDERS:
        return names & _own_model_names(folder, read)
    if folder == TENSORBOARD:
        return {name for name in names if name.startswith("events.out.tfevents.")}
    path = PurePosixPath(folder)
    is_checkpoint = str(path.parent) == CHECKPOINTS and checkpoints.step_of(path.name) is not None
    if not is_checkpoint or run_id is None:
        return set()
    known = names & set(CHECKPOINT_FILES)
    saved_by = json_object(read(f"{folder}/{STATE}")).get("run_id")
    # Files are uploaded in the order of their names, so an upload that was cut short has these, and no state.json.
    was_cut_short = saved_by is None and any(name.startswith(("average.", BEST_PREFIX, "buffers.")) for name in known)
    return known if saved_by == run_id or was_cut_short else set()


def claims_by_name(paths: Iterable[str], read: Read, run_id: str | None) -> Claims:
    """Of the files at `paths`, in a run folder or a mirror."""
    return {
        folder: {name: [] for name in _own_names(folder, names, read=read, run_id=run_id)}
        for folder, names in _by_folder(paths).items()
    }


def _as_written(root: Path, folder: str, name: str) -> Path:
    """A checkpoint's copy of the same model if there is one, since the user may have edited the folder's own."""
    config = read_if_file(root / folder / MODEL_CONFIG)
    for checkpoint in checkpoints.list_checkpoints(root / CHECKPOINTS).values():
        copy = checkpoint / f"{BEST_PREFIX}{name}"
        if copy.is_file() and read_if_file(checkpoint / f"{BEST_PREFIX}config.json") == config:
            return copy
    return root / folder / name


def has_lost_its_identity(root: Path) -> bool:
    """Whether it is a run's folder but for run.json."""
    if (root / IDENTITY).exists():
        return False
    config = read_if_file(root / RUN_CONFIG) or b""
    is_a_runs = config.startswith(b"format_version:") and all(key in config for key in _KEYS_OF_A_RUN)
    return is_a_runs and (root / METRICS).is_file() and bool(checkpoints.list_checkpoints(root / CHECKPOINTS))


def local_claims(root: Path, run_id: str | None) -> Claims:
    patterns = ("*", *(f"{folder}/*" for folder in (*MODEL_FOLDERS, TENSORBOARD)), f"{CHECKPOINTS}/step-*/*")
    paths = [path.relative_to(root).as_posix() for pattern in patterns for path in root.glob(pattern) if path.is_file()]
    claims = claims_by_name(paths, lambda path: read_if_file(root / path), run_id)
    for folder in MODEL_FOLDERS:
        claims[folder] = {name: [digest(_as_written(root, folder, name))] for name in claims.get(folder, {})}
        card = json_object(read_if_file(root / folder / MODEL_CONFIG)).get(CARD_DIGEST)
        if isinstance(card, str) and CARD in claims[folder]:
            claims[folder][CARD] = [card]
    return claims

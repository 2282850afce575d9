"""Works out the record of a run that has none, as those of version 0.1.0 have not, from what that version wrote."""

from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from lockstep.formats import checkpoints
from lockstep.formats.ownership import (
    BEST_PREFIX,
    CARD,
    CARD_DIGEST,
    CHECKPOINT_FILES,
    CHECKPOINTS,
    CONFIG,
    FINDINGS,
    IDENTITY,
    LAYERS,
    LOG,
    METRICS,
    MODEL_FILES,
    MODEL_FOLDERS,
    TENSORBOARD,
    TOP,
    Claims,
    digest,
    json_object,
    read_if_file,
)

Read = Callable[[str], bytes | None]  # a file by its path from the run folder, or None if it is not there
_KEYS_OF_A_RUN = (b"\nthreads:", b"\nval_batch_size:")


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
    return set(MODEL_FILES) if config.get("family") == "tfnas" else set(MODEL_FILES) - {LAYERS}


def _own_top_names(read: Read) -> set[str]:
    names = {IDENTITY, CONFIG, METRICS, LOG}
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
    saved_by = json_object(read(f"{folder}/{checkpoints.STATE}")).get("run_id")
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
    config = read_if_file(root / folder / "config.json")
    for checkpoint in checkpoints.list_checkpoints(root / CHECKPOINTS).values():
        copy = checkpoint / f"{BEST_PREFIX}{name}"
        if copy.is_file() and read_if_file(checkpoint / f"{BEST_PREFIX}config.json") == config:
            return copy
    return root / folder / name


def has_lost_its_identity(root: Path) -> bool:
    """Whether it is a run's folder but for run.json."""
    if (root / IDENTITY).exists():
        return False
    config = read_if_file(root / CONFIG) or b""
    is_a_runs = config.startswith(b"format_version:") and all(key in config for key in _KEYS_OF_A_RUN)
    return is_a_runs and (root / METRICS).is_file() and bool(checkpoints.list_checkpoints(root / CHECKPOINTS))


def local_claims(root: Path, run_id: str | None) -> Claims:
    patterns = ("*", *(f"{folder}/*" for folder in (*MODEL_FOLDERS, TENSORBOARD)), f"{CHECKPOINTS}/step-*/*")
    paths = [path.relative_to(root).as_posix() for pattern in patterns for path in root.glob(pattern) if path.is_file()]
    claims = claims_by_name(paths, lambda path: read_if_file(root / path), run_id)
    for folder in MODEL_FOLDERS:
        claims[folder] = {name: [digest(_as_written(root, folder, name))] for name in claims.get(folder, {})}
        card = json_object(read_if_file(root / folder / "config.json")).get(CARD_DIGEST)
        if isinstance(card, str) and CARD in claims[folder]:
            claims[folder][CARD] = [card]
    return claims

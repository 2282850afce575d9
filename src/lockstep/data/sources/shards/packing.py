"""Writes samples as shuffled shards, with the _info.json that timm reads. The folder gets all of them or none."""

import contextlib
import errno
import functools
import io
import json
import math
import os
import re
import tarfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from lockstep.config.commands import PackSettings
from lockstep.config.parsing import split_row
from lockstep.data.augment.resize import shrink
from lockstep.data.bands import encode_tiff, is_array, read_array
from lockstep.data.decode import Unreadable, has_image_extension, open_picture
from lockstep.data.draws import Stream, permutation
from lockstep.data.image_cache import JPEG_QUALITY
from lockstep.data.intensity import ANY_FILE, Remark
from lockstep.data.labels import natural_order
from lockstep.data.samples import FileStore, Samples
from lockstep.data.sources.columns import ONE_HOT
from lockstep.data.sources.shards.finding import FORMAT_VERSION, INFO, NAME_KEYS, is_data
from lockstep.data.sources.shards.index import ShardStore
from lockstep.data.sources.split_names import names_a_split
from lockstep.support.console import Progress, log
from lockstep.support.errors import UsageError, brief, some
from lockstep.support.files import aside, claim_output, discard, fresh_folder, read_json, sync, write_json, writing
from lockstep.support.machine import parallel_map, usable_cores

REMEDY = "Make room, or give another --output."
_MOVING = ".moving.json"  # a copy of INFO, which stays behind while files are moved one by one

_DEEPEST_PATH = 3  # CLASS/PATIENT/FILE

Members = dict[str, bytes]  # by extension


def _clear_up(folder: Path) -> None:
    """Removes all that an unfinished pack wrote."""
    partial = aside(folder)
    if (partial / _MOVING).exists():
        shards = [name for split in read_json(partial / _MOVING)["splits"].values() for name in split["filenames"]]
        for name in (*shards, INFO):
            if not (partial / name).exists():
                (folder / os.path.basename(name)).unlink(missing_ok=True)
        (partial / _MOVING).unlink()
    discard(partial)


def _move_beside_others(partial: Path, folder: Path) -> None:
    """INFO goes first, so that a reader misses any shard that a kill kept from following."""
    names = [INFO, *(file.name for file in partial.glob("*.tar"))]
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise UsageError(f"Something else has written {some(taken, 3)} to {folder}. Give another --output.")
    copy = aside(partial / _MOVING)
    copy.write_bytes((partial / INFO).read_bytes())
    sync(copy)
    copy.rename(partial / _MOVING)
    for name in names:
        (partial / name).rename(folder / name)
    sync(folder)
    (partial / _MOVING).unlink()


def _publish(partial: Path, folder: Path) -> None:
    for path in (*partial.iterdir(), partial):
        sync(path)
    try:
        partial.rename(folder)  # which takes the place of nothing but an empty folder
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        _move_beside_others(partial, folder)
    sync(folder.parent)


def _require_free(folder: Path) -> None:
    """Notes may lie there. Other data would be hidden by INFO, or be taken for shards."""
    is_free = folder.is_dir() and not any(path.is_dir() or is_data(path.name) for path in folder.iterdir())
    if folder.exists() and not is_free:
        raise UsageError(f"--output {folder} exists, and is not an empty folder. Give another, or remove it.")


@contextlib.contextmanager
def shards_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, whose files are in `folder` if the block succeeds."""
    with claim_output(folder, folder.with_name(f".{folder.name}.lock")):
        with writing(folder, REMEDY):
            _clear_up(folder)
            _require_free(folder)
            partial = fresh_folder(aside(folder))
        try:
            yield partial
            with writing(folder, REMEDY):
                _publish(partial, folder)
        finally:
            _clear_up(folder)


def _extension(samples: Samples, index: int, content: bytes) -> str:
    if content.startswith(b"\x89PNG"):
        return "png"
    name = samples.name(index)
    return name.rpartition(".")[2].lower() if has_image_extension(name) and content[:2] != b"\xff\xd8" else "jpg"


def _shrunk(source: bytes | np.ndarray, short_side: int) -> bytes | None:
    """None for an image that stays as it is: one that is small, deep or of many bands, or must stay unreadable."""
    try:
        picture = open_picture(source, True, ANY_FILE)
        if min(picture.width, picture.height) <= short_side or picture.remarks & (Remark.DEEP | Remark.BANDS):
            return None
        pixels = np.ascontiguousarray(shrink(picture, short_side))
    except Unreadable:
        return None
    return simplejpeg.encode_jpeg(pixels, JPEG_QUALITY, colorsubsampling="420")


def _image(samples: Samples, index: int, short_side: int | None) -> Members:
    try:
        source = samples.read(index)
    except OSError as error:
        raise UsageError(f"Cannot read {samples.name(index)}: {brief(error)}. Restore it, or remove its row.") from None
    if short_side and (shrunk := _shrunk(source, short_side)):
        return {"jpg": shrunk}
    if isinstance(source, bytes) and is_array(source):  # readers of shards take no .npy for an image
        with contextlib.suppress(ValueError):
            source = encode_tiff(read_array(source))
        return {"tif": source}
    if isinstance(source, bytes):
        return {_extension(samples, index, source): source}
    encoded = io.BytesIO()
    Image.fromarray(source).save(encoded, "PNG")
    return {"png": encoded.getvalue()}


def _relative(paths: list[str], root: str) -> list[str]:
    """No shard tells where its images lay on this machine. Those outside `root` start at the folder that they share."""
    start = root and f"{os.path.abspath(root)}/"
    paths = [path and os.path.normpath(path).removeprefix(start) for path in paths]
    outside = {os.path.dirname(path) for path in paths if os.path.isabs(path)}
    shared = os.path.commonpath(outside or ["/"])

    def shortened(path: str) -> str:
        return os.path.join(*Path(os.path.relpath(path, shared)).parts[-_DEEPEST_PATH:])

    return [shortened(path) if os.path.isabs(path) else path for path in paths]


def _origins(samples: Samples, source: str) -> Callable[[int], tuple[str, str]]:
    """Gives an image's path, and the folder that it starts from, such as photos/train. Either may be empty."""
    store = samples.store
    if isinstance(store, ShardStore):
        return lambda index: store.origin(int(samples.rows[index]))
    paths = _relative(list(store.paths(samples.rows) or ()), store.root)
    root, given = (Path(os.path.abspath(path)) for path in (store.root, source))
    if not isinstance(store, FileStore) and len(set(paths)) < len(paths):  # embedded images may all be image.jpg
        return lambda index: (f"{given.name}#{samples.rows[index]}", paths[index])
    folder = ""
    if store.root and root.is_relative_to(given):
        folder = str(root.relative_to(given.parent))
    elif store.root and names_a_split(root.name):  # as in an unpacked archive
        folder = root.name
    return lambda index: (folder, paths[index]) if paths else ("", "")


def _labels(
    samples: Samples, index: int, *, numbers: Mapping[str, int] | None, settings: PackSettings, has_unknown: bool
) -> tuple[Members, dict[str, Any]]:
    """And the fields of its .json. `numbers` has the index of each class, unless classes are numbers already."""
    members = {}
    fields: dict[str, Any] = {}
    label = samples.labels[index]
    key = settings.label_column  # so that the same flags read the shards
    if key and (key in (ONE_HOT, "cls") or len(split_row(key)) > 1):
        key = None
    if samples.kind.holds == "class":
        name = samples.classes[label]
        members["cls"] = (name if numbers is None else str(numbers[name])).encode()
        fields |= {key: name} if key else {}
    elif samples.kind.holds == "tags" and has_unknown:
        fields |= {name: None if cell < 0 else cell for name, cell in zip(samples.classes, label.tolist(), strict=True)}
    elif samples.kind.holds == "tags":
        names = [samples.classes[place] for place in np.flatnonzero(label)]
        fields[key or "labels"] = list(map(int, names)) if samples.numbered else names
    else:
        values = [None if math.isnan(value) else value for value in label.tolist()]
        fields |= dict(zip(samples.classes, values, strict=True))
    named = ((settings.group_column, samples.groups), (settings.fold_column, samples.folds))
    for column, coded in (*samples.columns.items(), *named):
        if column and coded:
            fields[column] = coded.spellings[coded.codes[samples.rows[index]]]
    return members, fields


def _add(tar: tarfile.TarFile, key: str, members: Members) -> None:
    for extension, content in members.items():
        header = tarfile.TarInfo(f"{key}.{extension}")
        header.size = len(content)
        tar.addfile(header, io.BytesIO(content))


def _write_split(
    samples: Samples, name: str, folder: Path, *, numbers: Mapping[str, int] | None, settings: PackSettings
) -> dict[str, Any]:
    """Returns its part of _info.json."""
    has_labels = not samples.lacks_label.all()
    labels = functools.partial(
        _labels, samples, numbers=numbers, settings=settings, has_unknown=samples.unknown_cells > 0
    )
    origin_of = _origins(samples, str(settings.data))

    def members_of(index: int) -> tuple[int, Members]:
        members, fields = labels(index) if has_labels else ({}, {})
        fields = {key: text for key, text in zip(NAME_KEYS, origin_of(index), strict=True) if text} | fields
        if fields:
            members["json"] = json.dumps(fields).encode()
        return index, _image(samples, index, settings.short_side) | members

    order = permutation(len(samples), settings.seed, 0, stream=Stream.SHARD).tolist()
    waiting = parallel_map(members_of, order, usable_cores(), chunk=16)
    stem = re.sub(r"[^\w-]", "_", name)
    lengths: dict[str, int] = {}
    with Progress(f"Packing {name}", len(samples)) as progress:
        while progress.done < len(samples):
            file = f"{stem}-{len(lengths):06d}.tar"
            lengths[file] = 0
            with tarfile.open(folder / file, "x") as tar:
                for index, members in waiting:
                    _add(tar, f"{stem}_{index:09d}", members)
                    lengths[file] += 1
                    progress.advance()
                    if tar.offset >= settings.shard_mb * 1e6:
                        break
    log.info(f"{name}: {len(samples):,} images in {len(lengths):,} shards")
    return {"name": name, "num_samples": len(samples), "filenames": list(lengths), "shard_lengths": [*lengths.values()]}


def write_shards(splits: Mapping[str, Samples], folder: Path, settings: PackSettings) -> None:
    labelled = [samples for samples in splits.values() if samples.kind.holds == "class" and samples.classes]
    if len({samples.numbered for samples in labelled}) > 1:
        raise UsageError("Some splits name their classes, and others number them. Pack each by itself, with --split.")
    names = {name for samples in labelled if not samples.numbered for name in samples.classes}
    classes = sorted(names, key=natural_order)
    numbers = {name: number for number, name in enumerate(classes)} if classes else None
    described = {
        name: _write_split(samples, name, folder, numbers=numbers, settings=settings)
        for name, samples in splits.items()
    }
    write_json(
        folder / INFO, {"format_version": FORMAT_VERSION, "lockstep_classes": classes or None, "splits": described}
    )

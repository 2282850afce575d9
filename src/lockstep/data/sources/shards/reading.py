"""Makes samples of shards. A sample's .cls, .txt and the keys of its .json are read as the columns of a table."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from lockstep.config.settings import SourceSettings
from lockstep.data.labels import LabelKind, header_key, whole_number
from lockstep.data.samples import WHOLE, Coded, Coder, Reading, Samples, Splits
from lockstep.data.sources.columns import LABEL_HEADERS, NO_COLUMN, Roles, head_type
from lockstep.data.sources.own_dataset import spelling
from lockstep.data.sources.records import HEAD_ROWS
from lockstep.data.sources.shards.finding import NAME_KEYS, ShardSet
from lockstep.data.sources.shards.index import ShardIndex, ShardStore, read_index, scan, write_index
from lockstep.data.sources.split_names import IGNORED
from lockstep.data.sources.splits import Table
from lockstep.formats.caches import cache_subfolder
from lockstep.storage.shard_cache import PlacedFile, ShardCache
from lockstep.support.console import Progress
from lockstep.support.errors import UsageError, brief
from lockstep.support.machine import parallel_map

Fields = dict[str, Any]
_HINT = (
    "In a shard, give each image a .cls, .txt or .json of the same name. If these are archives of class folders, give "
    "one file as --data and one as --val-data. Unpack those that hold one class each."
)


def _index_of(file: PlacedFile, *, folder: Path, cache: ShardCache | None) -> ShardIndex:
    path = folder / f"{file.key}.safetensors"
    if index := read_index(path):
        return index
    with FileLock(path.with_suffix(".lock")):
        if index := read_index(path):  # another process was at it
            return index
        with cache.opened(file) if cache else open(file.path, "rb") as opened:
            index = scan(opened, file.name, file.size)
        write_index(path, index)
    return index


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _fields(texts: Mapping[str, str], where: str) -> Fields:
    if "json" not in texts:
        return dict(texts)
    try:
        parsed = json.loads(texts["json"])
        own = dict(_flatten(parsed)) if isinstance(parsed, dict) else {"json": parsed}
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The .json of {where} is not valid: {brief(error)}. Mend it.") from None
    return own | {kind: text for kind, text in texts.items() if kind != "json"}


def _choose_images(index: ShardIndex, shard: str, wanted: str | None) -> Iterator[int]:
    """`wanted` is the ending of the one that is read, where a sample has several."""
    by_key: dict[str, list[int]] = {}
    for number, key in enumerate(index.keys):
        by_key.setdefault(key, []).append(number)
    for key, numbers in by_key.items():
        if wanted:
            numbers = [number for number in numbers if index.members[number].endswith(f".{wanted}")]
        if not numbers:
            raise UsageError(f"The sample {key} in {shard} has no image that ends in .{wanted}. Check --image-column.")
        if len(numbers) > 1 and index.labels[numbers[0]]:
            first, second = (index.members[number] for number in numbers[:2])
            raise UsageError(
                f"The sample {key} in {shard} has several images, such as {first} and {second}. Give each sample a "
                "name of its own, or give the ending of the image to read as --image-column."
            )
        yield from numbers


def _rows(
    store: ShardStore, files: Sequence[PlacedFile], cache: ShardCache | None, options: SourceSettings
) -> Iterator[Fields]:
    """Fills the store as it goes."""
    folder = cache_subfolder(options.cache_dir, "shards", "indices")
    indexed = functools.partial(_index_of, folder=folder, cache=cache)
    threads = cache.parallel_copies(files) if cache else 1
    with Progress(f"Indexing {store.location}", len(files), "shards") as progress:
        for shard, index in enumerate(parallel_map(indexed, files, threads)):
            places = index.places.tolist()
            name = files[shard].name
            for number in _choose_images(index, name, options.image_column):
                fields = _fields(index.labels[number], f"{index.keys[number]} in {name}")
                packed_folder, path = (str(fields.pop(key, "")) for key in NAME_KEYS)
                store.append(shard, index.members[number], places[number], folder=packed_folder, path=path)
                yield fields
            progress.advance()


def _usual_label(names: Sequence[str], kind: LabelKind) -> str | None:
    """None leaves the choice to the rules for tables."""
    has_named_key = any(header_key(name) in LABEL_HEADERS for name in names)
    if "cls" in names and (kind.holds == "class" or not has_named_key):
        return "cls"
    return "txt" if "txt" in names and not has_named_key else None


def _as_text(value: Any) -> str:
    return "" if value is None else json.dumps(value) if isinstance(value, list) else str(value).strip()


def _roles(top: list[Fields], location: str, *, options: SourceSettings, kind: LabelKind) -> Roles:
    names = ["image", *dict.fromkeys(name for fields in top for name in fields)]

    cells = [[_as_text(fields.get(name)) for fields in top] for name in names]
    wanted = options.label_column if options.label_column is not None else _usual_label(names, kind)
    if len(names) == 1:
        wanted = NO_COLUMN  # as in a test split, whatever the others hold
    options = dataclasses.replace(options, label_column=wanted, split_column=IGNORED)
    head = head_type(kind)(source=location, names=names, cells=cells, options=options, kind=kind)
    return head.roles(0, range(1, len(names)))


def _columns(rows: Iterator[Fields], roles: Roles, *, store: ShardStore, kind: LabelKind) -> dict[int, Coded]:
    coders = {column: Coder() for column in (*roles.labels, *roles.kept)}
    for row, fields in enumerate(rows):
        where = functools.partial(store.where, row)
        for column, coder in coders.items():
            name = roles.names[column]
            is_label = column in roles.labels
            if is_label and name not in fields:
                raise UsageError(f"The sample {where()} has no label: it lacks {name}. Add that, or remove the sample.")
            cell = fields.get(name)
            coder.add(spelling(cell, where, takes_lists=kind.holds != "class") if is_label else _as_text(cell), row)
    return {column: coder.coded() for column, coder in coders.items()}


def _name_classes(labels: Coded, classes: list[str]) -> Coded:
    def name(text: str) -> str:
        number = whole_number(text)
        return classes[number] if number is not None and 0 <= number < len(classes) else text

    return Coded(list(map(name, labels.spellings)), labels.codes)


def _split(found: ShardSet, name: str, *, location: str, options: SourceSettings, kind: LabelKind) -> Samples:
    files = found.splits[name]
    if options.label_column is None and name in found.label_keys:
        options = dataclasses.replace(options, label_column=found.label_keys[name])
    if options.label_values is None and kind.holds == "class" and not options.literal_labels:
        options = dataclasses.replace(options, label_values="unknown=-1")  # as timm marks a sample to be skipped
    cache = None
    if files and not files[0].place.is_local:
        folder = cache_subfolder(options.cache_dir, "shards", "copies")
        cache = ShardCache(folder, budget_bytes=int(options.shard_cache_gb * 1e9))
    store = ShardStore(location if name == WHOLE else f"{location} ({name})", files, cache)
    rows = _rows(store, files, cache, options)
    top = list(itertools.islice(rows, HEAD_ROWS))
    roles = _roles(top, store.location, options=options, kind=kind)
    columns = _columns(itertools.chain(top, rows), roles, store=store, kind=kind)
    if cache and store.most_at_once is None:
        cache.copy(files)

    facts = [f"{len(files):,} shards", *(fact.replace("column", "field") for fact in roles.reading.facts[1:])]
    labels = roles.join_labels([columns[column] for column in roles.labels], store)
    if labels and found.classes and roles.label_header == "cls":
        labels = _name_classes(labels, found.classes)
    reading = dataclasses.replace(roles.reading, facts=tuple(facts), columns=tuple(roles.names[1:]))
    table = Table(
        store=store,
        count=len(store),
        roles=roles,
        source=roles.label_source(options),
        reading=reading if labels else Reading(facts=tuple(facts), hint=_HINT),
        labels=labels,
        read_column=columns.__getitem__,
    )
    return table.to_samples(kind)


def shard_splits(found: ShardSet, location: str, *, options: SourceSettings, kind: LabelKind) -> Splits:
    if options.split_column not in (None, NO_COLUMN, IGNORED):
        raise UsageError("Shards are split by their names, or by _info.json. Remove --split-column.")
    return {
        name: functools.partial(_split, found, name, location=location, options=options, kind=kind)
        for name in found.splits
    }

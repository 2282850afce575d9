"""A caller's map-style Dataset of (image, label) pairs or dicts, seen through any Subset or ConcatDataset."""

import bisect
import contextlib
import dataclasses
import functools
import json
import numbers
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import DatasetFolder
from torchvision.datasets.folder import default_loader

from lockstep.config.objects import describe_value
from lockstep.config.settings import SourceSettings
from lockstep.data.classes import match_tags
from lockstep.data.decode import open_picture
from lockstep.data.in_memory import channels_last, encode_bands, pixels_of, source_of, steps_of
from lockstep.data.labels import ClassLabels, LabelKind, LabelSource, header_key, look_alikes, whole_number
from lockstep.data.samples import Coded, FileStore, Samples, Store, doubt
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, find_column
from lockstep.data.sources.splits import label_samples
from lockstep.support.console import Progress, log
from lockstep.support.errors import UsageError, brief, some
from lockstep.support.global_state import host_generators_kept, seed_host_generators

_CONVERSIONS = ("ToTensor", "ToImage", "ToDtype", "PILToTensor", "ConvertImageDtype", "ToPureTensor", "ToTensorV2")

_ROWS_READ_TWICE = 32
# Images are read on threads, which torch's DataLoader never does. A Dataset that seeks in one file would mix them up.
_one_read_at_a_time = threading.Lock()

IMAGE_KEYS = (*IMAGE_HEADERS, "pixelvalues")
_PROBE_SHAPE = (259, 331, 3)  # which no resize gives, and the usual crops fit
_PROBE_DRAWS = 32


@dataclass(frozen=True, eq=False)
class Part:
    dataset: Any

    @property
    def lists_its_labels(self) -> bool:
        """As torchvision's ImageFolder does, unless a subclass or a transform changes them."""
        return type(self.dataset).__getitem__ is DatasetFolder.__getitem__ and self.dataset.target_transform is None

    @property
    def only_opens_files(self) -> bool:
        return self.lists_its_labels and self.dataset.transform is None and self.dataset.loader is default_loader

    @property
    def changes_its_images(self) -> bool:
        """Whether it shows a transform that does more than convert their type."""
        transform = getattr(self.dataset, "transform", None)
        return callable(transform) and any(type(step).__name__ not in _CONVERSIONS for step in steps_of(transform))

    def class_names(self, label_key: Any) -> list[str]:
        if getattr(self.dataset, "target_transform", None) is not None:
            return []  # the names belong to the labels before it
        features = getattr(self.dataset, "features", None)  # those of a datasets.Dataset
        names = getattr(features.get(label_key), "names", None) if isinstance(features, Mapping) else None
        names = names or getattr(self.dataset, "classes", None)
        return [str(name) for name in names] if isinstance(names, list | tuple | np.ndarray) else []


Place = tuple[Part, int]  # the part that holds a row, and its row there


def _holder(dataset: Any, row: int) -> tuple[Any, int]:
    while type(dataset) in (Subset, ConcatDataset):
        if type(dataset) is Subset:
            row = int(dataset.indices[row])
            dataset = dataset.dataset
        else:
            row %= len(dataset)  # a Subset's index may count from the end
            number = bisect.bisect_right(dataset.cumulative_sizes, row)
            row -= [0, *dataset.cumulative_sizes][number]
            dataset = dataset.datasets[number]
    return dataset, row


def places(dataset: Any) -> list[Place]:
    parts: dict[int, Part] = {}
    found = []
    for row in range(len(dataset)):
        holder, own_row = _holder(dataset, row)
        if id(holder) not in parts:
            parts[id(holder)] = Part(holder)
        found.append((parts[id(holder)], own_row))
    return found


class CellStore(Store):
    """`cell_at(row)` gives an image, an encoded file or a path."""

    can_be_cached = False

    def __init__(
        self, cell_at: Callable[[int], Any], location: str, root: str | None, *, picks_bands: bool = False
    ) -> None:
        self._picks_bands = picks_bands
        self.location = location
        self._cell_at = cell_at
        self._root = root or ""
        self._is_random = False

    def name(self, row: int) -> str:
        return f"{self.location}[{row}]"

    def read(self, row: int) -> bytes | np.ndarray:
        with _one_read_at_a_time:
            cell = self._cell_at(row)
            if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:  # as `datasets` stores an image
                cell = cell.get("bytes") or cell.get("path")
            if isinstance(cell, bytes):
                return cell
            has_bands = getattr(cell, "ndim", 0) == 3 and (self._picks_bands or channels_last(cell) is None)
            if has_bands and (encoded := encode_bands(cell)):
                return encoded
            if not isinstance(cell, str | os.PathLike):
                return source_of(cell, f"The image of {self.name(row)}")
        return Path(self._root, cell).read_bytes()

    def _read_seeded(self, row: int, seed: int) -> bytes:
        with host_generators_kept():
            seed_host_generators(seed)
            source = self.read(row)
        # Stored fingerprints cover a deep image's bytes, and not its values.
        return source if isinstance(source, bytes) else bytes(open_picture(source).pixels())

    def look_for_randomness(self, count: int) -> bool:
        """Whether some of the `count` rows give another image when read again. Fingerprints then leave images out."""
        for row in np.linspace(0, count - 1, min(_ROWS_READ_TWICE, count)).astype(int).tolist():
            try:
                self._is_random = self._read_seeded(row, 2 * row) != self._read_seeded(row, 2 * row + 1)
            except OSError:
                continue
            if self._is_random:
                break
        return self._is_random

    def content(self, row: int) -> bytes:
        return b"" if self._is_random else self._read_seeded(row, seed=0)

    def digests(self, rows: np.ndarray) -> tuple[str, str]:
        return xxhash.xxh3_128_hexdigest(rows.tobytes()), ""


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | numbers.Real | np.bool_)


def _as_list(label: Any) -> list[Any] | None:
    """None unless it is a flat list, set, array or tensor."""
    if isinstance(label, np.ndarray | torch.Tensor):
        label = label.tolist()
    if isinstance(label, set | frozenset):
        label = sorted(label, key=str)
    if not isinstance(label, list | tuple):
        return None
    items = [item.item() if getattr(item, "shape", None) == () else item for item in label]
    return items if all(map(_is_scalar, items)) else None


def spelling(label: Any, where: Callable[[], str], *, takes_lists: bool) -> str:
    """As a table would have it."""
    if isinstance(label, np.ndarray | torch.Tensor) and (
        label.shape == () or (label.shape == (1,) and not takes_lists)
    ):
        label = label.item()
    if label is None:
        return ""
    if _is_scalar(label):
        return str(label).strip()
    items = _as_list(label)
    if items is not None and takes_lists:
        return json.dumps(items)
    expected = "a number, a name or a flat list of them" if takes_lists else "one number or name"
    remedy = "" if items is None else " For several, give task='multilabel' or task='regression'."
    raise UsageError(f"The label of {where()} must be {expected}, and is {describe_value(label)}.{remedy}")


def encode_labels(labels: Iterable[Any], store: Store, *, takes_lists: bool = False) -> Coded:
    return Coded.of(
        spelling(label, functools.partial(store.name, row), takes_lists=takes_lists) for row, label in enumerate(labels)
    )


@dataclass(frozen=True)
class _Items:
    """Takes a Dataset's items apart."""

    dataset: Any
    location: str
    image_key: Any = 0
    label_key: Any = 1

    def _item(self, row: int) -> Any:
        item = self.dataset[row]
        if isinstance(self.image_key, str):
            is_as_expected = isinstance(item, Mapping) and item.keys() >= {self.image_key, self.label_key}
        else:
            is_as_expected = isinstance(item, tuple | list) and len(item) == 2
        if not is_as_expected:
            raise UsageError(
                f"{self.location}[{row}] must be a pair (image, label), or a dict with the keys 'image' and 'label' "
                f"or those named by image_column= and label_column=. It is {describe_value(item)}."
            )
        return item

    def image(self, row: int) -> Any:
        return self._item(row)[self.image_key]

    def label(self, row: int) -> Any:
        return self._item(row)[self.label_key]


def _key(item: Mapping, wanted: str | None, *, usual: Sequence[str], flag: str, location: str) -> str | None:
    keys = [key for key in item if isinstance(key, str)]
    possible = [index for index, key in enumerate(keys) if header_key(key) in usual]
    found = find_column(keys, wanted, usual=usual, possible=possible, flag=flag, source=location)
    return None if found is None else keys[found]


def _items(dataset: Any, location: str, *, options: SourceSettings, kind: LabelKind) -> _Items:
    first = dataset[0]
    if not isinstance(first, Mapping):
        return _Items(dataset, location)
    image = _key(first, options.image_column, usual=IMAGE_KEYS, flag="--image-column", location=location)
    usual = LABEL_HEADERS if kind.holds == "class" else (*LABEL_HEADERS, "tags", "targets")
    label = _key(first, options.label_column, usual=usual, flag="--label-column", location=location)
    return _Items(dataset, location, image_key=image or "image", label_key=label or "label")


def _labels(items: _Items, rows: Sequence[Place]) -> Iterator[Any]:
    """Reads the items of all but an ImageFolder: an attribute such as `targets` need not be what they hold."""
    with Progress(f"Reading the labels of {items.location}", len(rows)) as progress:
        for row, (part, own_row) in enumerate(rows):
            yield part.dataset.samples[own_row][1] if part.lists_its_labels else items.label(row)
            progress.advance()


def _file_store(folder: Any, rows: Sequence[Place]) -> FileStore:
    root = os.path.abspath(folder.root)
    store = FileStore(root, root)
    for _, own_row in rows:
        store.append(os.path.relpath(folder.samples[own_row][0], root))
    return store


def _merge_names(names_by_part: Mapping[Part, list[str]], location: str) -> list[str]:
    distinct = {tuple(names) for names in names_by_part.values() if names}
    if len(distinct) <= 1:
        return list(next(iter(distinct), ()))
    if not all(names_by_part.values()):
        raise UsageError(
            f"The parts of {location} have different classes, and one has no names for its own. Give each part a "
            "`classes` list, so that they can be matched by name."
        )
    return sorted({name for names in distinct for name in names})  # as one ImageFolder of them all would have


def _with_tag_names(samples: Samples, names: list[str]) -> Samples:
    if samples.lacks_label.all() or not (samples.numbered or set(samples.classes) <= set(names)):
        return samples
    return match_tags(samples, names, "its `classes`")


def _with_names(samples: Samples, rows: Sequence[Place], names_by_part: Mapping[Part, list[str]]) -> Samples:
    """A class's index is its place in the Dataset's `classes`, which is what the caller's loss expects."""
    location = samples.store.location
    names = _merge_names(names_by_part, location)
    if names and samples.kind.holds == "tags" and len({tuple(own) for own in names_by_part.values()}) == 1:
        return _with_tag_names(samples, names)
    if not names or not isinstance(samples.kind, ClassLabels) or samples.lacks_label.any():
        return samples
    if samples.kind.is_literal and not look_alikes(names):  # with any, it is the names that are meant as written
        return samples
    are_numbers = all(whole_number(label) is not None for label in samples.classes)
    index_of = {name: index for index, name in enumerate(names)}
    lookups = {}  # by part: from a label as it is spelled, to its index in `names`
    for part, own_names in names_by_part.items():
        by_number = {str(number): index_of[name] for number, name in enumerate(own_names or names)}
        lookups[part] = by_number if are_numbers else index_of
    labels = [lookups[part].get(samples.classes[code]) for (part, _), code in zip(rows, samples.labels, strict=True)]
    if None in labels or len(index_of) < len(names):
        log.warning(
            f"The labels of {location} do not index its `classes`, or those repeat a name, so the names are not used. "
            "Labels count from 0."
        )
        return samples
    return dataclasses.replace(samples, labels=np.array(labels, np.int32), classes=names, numbered=False)


def _after(step: Any, pixels: np.ndarray) -> np.ndarray | None:
    """None if `step` takes no image as torchvision or albumentations gives one, or gives no pixels."""
    calls = (
        lambda: step(Image.fromarray(pixels)),
        lambda: step(torch.tensor(pixels).permute(2, 0, 1)),
        lambda: step(image=pixels.copy())["image"],
    )
    for call in calls:
        with contextlib.suppress(Exception):  # it is the caller's code
            return pixels_of(call(), "An image")
    return None


def _always_changes(step: Any) -> bool:
    """False of a step that only converts an image's type, and of one that draws."""
    probe = (np.arange(np.prod(_PROBE_SHAPE)) % 251).astype(np.uint8).reshape(_PROBE_SHAPE)
    with host_generators_kept():
        seed_host_generators(0)
        first = _after(step, probe)
        if first is None:
            return True
        if np.array_equal(first, probe):
            return False
        return all(np.array_equal(_after(step, probe), first) for _ in range(_PROBE_DRAWS))  # type: ignore[arg-type]


def _question_transforms(store: CellStore, parts: Collection[Part], count: int) -> None:
    is_random = store.look_for_randomness(count)
    steps = [step for part in parts if part.changes_its_images for step in steps_of(part.dataset.transform)]
    if fixed := [getattr(step, "__name__", type(step).__name__) for step in steps if _always_changes(step)]:
        doubt(
            f"{store.location} has a transform of its own ({some(fixed)}), which is not saved with the model, so "
            "predict() would see other pixels than training did. Remove that from the Dataset. Lockstep resizes by "
            "img_size= and crop_mode=, makes images grey with in_chans=1, and augments by transform=. Apply any other "
            "step to the images themselves.",
        )
    if is_random:
        log.warning(
            f"{store.location} gives another image each time that a row is read. Such draws cannot be seeded, so a run "
            "does not repeat or resume bit for bit. Give augmentation as transform=, and none inside a Dataset."
        )


def _doubt_alpha(image: Any, location: str) -> None:
    values = channels_last(image) if isinstance(image, np.ndarray | torch.Tensor) else None
    if values is not None and values.shape[2] == 4 and np.isin(values[..., 3], (0, 1, 255)).mean() < 0.5:
        doubt(
            f"The images of {location} have 4 channels, and the last does not look like transparency. To learn from "
            "it, give bands=[1, 2, 3, 4]. To leave it out, give bands=[1, 2, 3]."
        )


def _read(dataset: Any, location: str, *, options: SourceSettings, kind: LabelKind) -> Samples:
    rows = places(dataset)
    parts = list(dict.fromkeys(part for part, _ in rows))
    all_list_labels = all(part.lists_its_labels for part in parts)
    items = _Items(dataset, location) if all_list_labels else _items(dataset, location, options=options, kind=kind)
    if len(parts) == 1 and parts[0].only_opens_files:
        # Our decoder is faster, and files can be cached.
        store: Store = _file_store(parts[0].dataset, rows)
    else:
        store = CellStore(items.image, location, options.image_root, picks_bands=bool(options.bands))
    labels = encode_labels(_labels(items, rows), store, takes_lists=kind.holds != "class")
    is_named = kind.holds == "numbers" and isinstance(items.label_key, str)
    source = LabelSource(options=options, headers=(items.label_key,) if is_named else ())
    samples = label_samples(store, labels, kind=kind, source=source)
    if isinstance(store, CellStore):
        if not options.bands:
            _doubt_alpha(items.image(0), location)
        _question_transforms(store, parts, len(samples))
    return _with_names(samples, rows, {part: part.class_names(items.label_key) for part in parts})


def dataset_samples(dataset: Any, location: str, *, options: SourceSettings, kind: LabelKind) -> Samples:
    if not len(dataset):
        raise UsageError(f"{location}= needs a Dataset of (image, label), and this {type(dataset).__name__} is empty.")
    try:
        return _read(dataset, location, options=options, kind=kind)
    except OSError as error:
        raise UsageError(
            f"An item of {location} cannot be read for its label: {brief(error)}. Mend that item, or leave it out."
        ) from error

"""A caller's map-style Dataset, whose items are (image, label) pairs or dicts."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from lockstep.config.objects import described
from lockstep.config.settings import SourceSettings
from lockstep.console import Progress, log
from lockstep.data.in_memory import pixels_of, steps_of
from lockstep.data.label_doubts import look_alikes
from lockstep.data.labels import ClassLabels, LabelKind, LabelSource
from lockstep.data.matching import in_tags
from lockstep.data.reading import doubt
from lockstep.data.samples import FileStore, Samples, Store
from lockstep.data.sources.cells import CellStore, coded_labels
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, find_column
from lockstep.data.sources.labelling import labelled
from lockstep.data.sources.wrappers import Part, Place, places
from lockstep.data.text import header_key, whole_number
from lockstep.errors import UsageError, brief, some
from lockstep.generators import host_generators_kept, seed_host_generators

IMAGE_KEYS = (*IMAGE_HEADERS, "pixelvalues")
_PROBE_SHAPE = (259, 331, 3)  # which no resize gives, and the usual crops fit
_PROBE_DRAWS = 32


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
                f"or those named by image_column= and label_column=. It is {described(item)}."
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


def _joined_names(names_by_part: Mapping[Part, list[str]], location: str) -> list[str]:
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
    return in_tags(samples, names, "its `classes`")


def _with_names(samples: Samples, rows: Sequence[Place], names_by_part: Mapping[Part, list[str]]) -> Samples:
    """A class's index is its place in the Dataset's `classes`, which is what the caller's loss expects."""
    location = samples.store.location
    names = _joined_names(names_by_part, location)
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


def _question_transforms(store: CellStore, parts: Collection[Part], count: int, *, is_legacy: bool) -> None:
    is_random = store.look_for_randomness(count)
    steps = [step for part in parts if part.changes_its_images for step in steps_of(part.dataset.transform)]
    if fixed := [getattr(step, "__name__", type(step).__name__) for step in steps if _always_changes(step)]:
        doubt(
            f"{store.location} has a transform of its own ({some(fixed)}), which is not saved with the model, so "
            "predict() would see other pixels than training did. Remove that from the Dataset. Lockstep resizes by "
            "img_size= and crop_mode=, makes images grey with in_chans=1, and augments by transform=. Apply any other "
            "step to the images themselves.",
            is_legacy=is_legacy,
        )
    if is_random:
        log.warning(
            f"{store.location} gives another image each time that a row is read. Such draws cannot be seeded, so a run "
            "does not repeat or resume bit for bit. Give augmentation as transform=, and none inside a Dataset."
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
        store = CellStore(items.image, location, options.image_root)
    labels = coded_labels(_labels(items, rows), store, takes_lists=kind.holds != "class")
    is_named = kind.holds == "numbers" and isinstance(items.label_key, str)
    source = LabelSource(options=options, headers=(items.label_key,) if is_named else ())
    samples = labelled(store, labels, kind=kind, source=source)
    if isinstance(store, CellStore):
        _question_transforms(store, parts, len(samples), is_legacy=options.reading == "legacy")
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

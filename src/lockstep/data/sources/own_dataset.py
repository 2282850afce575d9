"""A caller's map-style Dataset, whose items are (image, label) pairs or dicts."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Subset
from torchvision.datasets import DatasetFolder
from torchvision.datasets.folder import default_loader

from lockstep.config.objects import described
from lockstep.config.settings import SourceSettings
from lockstep.console import Progress, log
from lockstep.data.labels import LabelKind
from lockstep.data.samples import FileStore, Samples
from lockstep.data.sources.cells import CellStore, labelled
from lockstep.data.sources.columns import IMAGE_HEADERS, LABEL_HEADERS, find_column, header_key
from lockstep.errors import UsageError, brief

_IMAGE_KEYS = (*IMAGE_HEADERS, "pixelvalues")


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

    def labels(self) -> Iterator[Any]:
        """Reads every item, since an attribute such as `targets` need not be what `__getitem__` gives."""
        with Progress(f"Reading the labels of {self.location}", len(self.dataset)) as progress:
            for row in range(len(self.dataset)):
                yield self._item(row)[self.label_key]
                progress.advance()


def _key(item: Mapping, wanted: str | None, *, usual: Sequence[str], flag: str, location: str) -> str | None:
    keys = [key for key in item if isinstance(key, str)]
    possible = [index for index, key in enumerate(keys) if header_key(key) in usual]
    found = find_column(keys, wanted, usual=usual, possible=possible, flag=flag, source=location)
    return None if found is None else keys[found]


def _items(dataset: Any, location: str, options: SourceSettings) -> _Items:
    first = dataset[0]
    if not isinstance(first, Mapping):
        return _Items(dataset, location)
    image = _key(first, options.image_column, usual=_IMAGE_KEYS, flag="--image-column", location=location)
    label = _key(first, options.label_column, usual=LABEL_HEADERS, flag="--label-column", location=location)
    return _Items(dataset, location, image_key=image or "image", label_key=label or "label")


def _beneath_subsets(dataset: Any) -> tuple[Any, list[int]]:
    """The Dataset that holds the items, and the row in it of each."""
    rows = list(range(len(dataset)))
    while type(dataset) is Subset:
        rows = [int(dataset.indices[row]) for row in rows]
        dataset = dataset.dataset
    return dataset, rows


def _lists_its_labels(dataset: Any) -> bool:
    """As torchvision's ImageFolder does, unless a subclass or a transform changes them."""
    return type(dataset).__getitem__ is DatasetFolder.__getitem__ and dataset.target_transform is None


def _file_store(folder: Any, rows: Sequence[int]) -> FileStore:
    root = os.path.abspath(folder.root)
    store = FileStore(root, root)
    for row in rows:
        store.append(os.path.relpath(folder.samples[row][0], root))
    return store


def _class_names(dataset: Any, label_key: Any) -> list[str]:
    if getattr(dataset, "target_transform", None) is not None:
        return []  # the names belong to the labels before it
    features = getattr(dataset, "features", None)  # those of a datasets.Dataset
    names = getattr(features.get(label_key), "names", None) if isinstance(features, Mapping) else None
    names = names or getattr(dataset, "classes", None)
    return [str(name) for name in names] if isinstance(names, list | tuple | np.ndarray) else []


def _with_names(samples: Samples, names: list[str]) -> Samples:
    """Labels keep their numbers, so that a class's index is the one that the caller's loss expects."""
    if not samples.numbered or samples.lacks_label.any() or len(set(names)) < len(names):
        return samples
    indices = np.array([int(number) for number in samples.classes])
    if indices.min() < 0 or indices.max() >= len(names):
        return samples
    return dataclasses.replace(samples, labels=indices[samples.labels].astype(np.int32), classes=names, numbered=False)


def _read(dataset: Any, location: str, *, options: SourceSettings, kind: LabelKind) -> Samples:
    base, rows = _beneath_subsets(dataset)
    listed = [base.samples[row][1] for row in rows] if _lists_its_labels(base) else None
    if listed and base.transform is None and base.loader is default_loader:
        # It only opens files, which our decoder does faster, and which can be cached.
        return _with_names(labelled(_file_store(base, rows), listed, kind), _class_names(base, label_key=1))
    items = _Items(dataset, location) if listed else _items(dataset, location, options)
    store = CellStore(items.image, location, options.image_root)
    samples = labelled(store, listed or items.labels(), kind)
    if store.look_for_randomness(len(samples)):
        log.warning(
            f"{location} gives another image each time that a row is read. Such draws cannot be seeded, so a run does "
            "not repeat or resume bit for bit. Give augmentation as transform=, and none inside a Dataset."
        )
    return _with_names(samples, _class_names(base, items.label_key))


def dataset_samples(dataset: Any, location: str, *, options: SourceSettings, kind: LabelKind) -> Samples:
    if not len(dataset):
        raise UsageError(f"{location}= needs a Dataset of (image, label), and this {type(dataset).__name__} is empty.")
    try:
        return _read(dataset, location, options=options, kind=kind)
    except OSError as error:
        raise UsageError(
            f"An item of {location} cannot be read for its label: {brief(error)}. Mend that item, or leave it out."
        ) from error

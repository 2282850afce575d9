"""Looks through torch's Subset and ConcatDataset, to the Datasets that hold the items and know their classes."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import DatasetFolder
from torchvision.datasets.folder import default_loader

from lockstep.data.in_memory import steps_of

_CONVERSIONS = ("ToTensor", "ToImage", "ToDtype", "PILToTensor", "ConvertImageDtype", "ToPureTensor", "ToTensorV2")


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

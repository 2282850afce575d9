"""Data sets that come by name: scikit-learn's digits, and torchvision's small sets."""

import functools

import numpy as np

from lockstep.caches import download_folder
from lockstep.data.samples import ArrayStore, Samples, Splits
from lockstep.errors import UsageError, brief, suggestion
from lockstep.files import locked

DIGITS = "digits"
TORCHVISION = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}


def digits_splits() -> Splits:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)  # its values run from 0 to 16
    samples = Samples.of(ArrayStore(pixels, DIGITS), digits.target, [str(digit) for digit in range(10)])
    train_rows, val_rows = train_test_split(samples.rows, test_size=0.2, stratify=digits.target, random_state=0)
    return {
        "train": functools.partial(samples.take, np.sort(train_rows)),
        "val": functools.partial(samples.take, np.sort(val_rows)),
    }


def _torchvision_split(name: str, split: str, cache_dir: str | None) -> Samples:
    import torchvision

    root = download_folder(cache_dir, "torchvision")
    try:
        with locked(root / ".lock"):
            dataset = getattr(torchvision.datasets, TORCHVISION[name])(root, train=split == "train", download=True)
    except Exception as error:
        raise UsageError(
            f"Cannot download torchvision:{name}: {brief(error)}. Check the network, or put its files in {root}."
        ) from error
    store = ArrayStore(np.asarray(dataset.data), f"torchvision:{name}/{split}")
    return Samples.of(store, np.asarray(dataset.targets), list(dataset.classes))


def torchvision_splits(name: str, cache_dir: str | None) -> Splits:
    name = name.lower().replace("_", "-")
    if name not in TORCHVISION:
        raise UsageError(
            f"Unknown data set torchvision:{name}.{suggestion(name, TORCHVISION)} Known: {', '.join(TORCHVISION)}."
        )
    return {
        split: functools.partial(_torchvision_split, name, split, cache_dir=cache_dir) for split in ("train", "test")
    }

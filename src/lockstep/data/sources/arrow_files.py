"""Finds a folder's Parquet and Arrow files, and the split of each."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from lockstep.data.samples import TRAIN_NAMES, VAL_NAMES, WHOLE
from lockstep.data.sources.walking import Walk
from lockstep.errors import UsageError

SUFFIXES = (".parquet", ".arrow")
_SPLIT_NAMES = (*TRAIN_NAMES, *VAL_NAMES, "dev", "eval", "holdout")


def data_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() in SUFFIXES else []
    # Only these places are searched, since listing every class folder of an image set is slow.
    folders = [path, *(path / name for name in ("data", *TRAIN_NAMES, *VAL_NAMES))]
    return [file for folder in folders for suffix in SUFFIXES for file in sorted(folder.glob(f"[!.]*{suffix}"))]


def was_saved_to_disk(path: Path) -> bool:
    if (path / "dataset_dict.json").is_file():  # several splits
        return True
    return (path / "dataset_info.json").is_file() and (path / "state.json").is_file()


def is_arrow(path: Path) -> bool:
    return was_saved_to_disk(path) or bool(data_files(path))


def _split_words(relative_path: Path) -> list[str]:
    """As in data/train-00000.parquet or testset.arrow."""
    stems = (word.removesuffix("set") for word in re.split(r"[^a-z]+", str(relative_path).lower()))
    return [stem for stem in stems if stem in _SPLIT_NAMES]


def _telling_words(words: Sequence[list[str]]) -> list[list[str]]:
    """Without those that every file has, as train_test_v2_train and train_test_v2_test have the first two."""
    telling = [list(own) for own in words]
    for end in (0, -1):
        while all(len(own) > 1 for own in telling) and len({own[end] for own in telling}) == 1:
            for own in telling:
                del own[end]
    return telling


def files_by_split(path: Path, *, is_legacy: bool) -> dict[str, list[Path]]:
    files = data_files(path)
    words = [_split_words(file.relative_to(path)) for file in files]
    if not is_legacy and len({tuple(own) for own in words}) > 1:
        words = _telling_words(words)
        for file, own in zip(files, words, strict=True):
            if len(set(own)) > 1 and file.parent.name != own[0]:
                raise UsageError(
                    f"The name of {file} may mean the split {' or '.join(dict.fromkeys(own))}. Rename it, or give "
                    "one file each as --data and --val-data."
                )
    groups: dict[str, list[Path]] = {}
    for file, own in zip(files, words, strict=True):
        groups.setdefault(own[0] if own else WHOLE, []).append(file)
    return groups


def count_image_files(folder: Path, most: int) -> int:
    return sum(1 for _ in itertools.islice(Walk().images(str(folder)), most))

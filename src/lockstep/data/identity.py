"""Tells images apart by name, path, file or content, with one 64-bit hash a sample, and tells a resume of edits.

Holdouts and model folders depend on the hashes of names and contents: never change how they are made.
"""

import functools
import itertools
import os
import unicodedata
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import xxhash

from lockstep.data.samples import FileStore, Samples, Store
from lockstep.support.console import Progress, log
from lockstep.support.machine import parallel_map

NO_CONTENT = 0  # in place of the hash of an image that is missing or empty
MOST_BYTES = 1 << 30
MOST_IMAGES = 100_000
_WEIGHED_IMAGES = 16
_ROWS_AT_ONCE = 8192
_LEAST_BYTES_FOR_THREADS = 16_384  # smaller files are read faster than threads can take turns

# By row, so that no image is read twice for its hash.
_contents: weakref.WeakKeyDictionary[Store, np.ndarray] = weakref.WeakKeyDictionary()

_NOT_HASHED = ""


def text_hashes(texts: list[str]) -> np.ndarray:
    """The same for either spelling of an accent."""
    spelled: Iterable[bytes] = map(str.encode, texts)
    if not "".join(texts).isascii():
        spelled = (unicodedata.normalize("NFC", text).encode("utf-8", "surrogatepass") for text in texts)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, spelled), np.uint64, len(texts))


def _hash_paths(samples: Samples, spell: Callable[[list[str]], list[str]]) -> np.ndarray | None:
    paths = samples.store.paths(samples.rows)
    if paths is None:
        return None
    hashes = np.empty(len(samples), np.uint64)
    for start in range(0, len(samples), _ROWS_AT_ONCE):
        group = list(itertools.islice(paths, _ROWS_AT_ONCE))
        hashes[start : start + len(group)] = text_hashes(spell(group))
    return hashes


def name_hashes(samples: Samples) -> np.ndarray | None:
    """Of each file's name without its folders. None if the images have no names."""
    return _hash_paths(samples, lambda paths: [path.rpartition("/")[2] for path in paths])


def plain_paths(paths: list[str], root: str) -> list[str]:
    """One spelling for the likes of a/b.jpg, ./a//b.jpg and ROOT/a/b.jpg."""
    text = "\n" + "\n".join(paths)
    if "../" in text:
        start = os.path.abspath(root)
        paths = [f"{start}/{path}" if path.startswith(".") else path for path in paths]
    elif "./" not in text and "//" not in text and "\n/" not in text:
        return paths
    prefix = os.path.abspath(root).rstrip("/") + "/"
    return [os.path.normpath(path).removeprefix(prefix) for path in paths]


def path_hashes(samples: Samples) -> np.ndarray | None:
    """They compare only within one store. None if the images have no names."""
    return _hash_paths(samples, lambda paths: plain_paths(paths, samples.store.root))


def _file_store(samples: Samples) -> FileStore:
    assert isinstance(samples.store, FileStore)
    _ = samples.stamp  # asks for each file's status, unless the fingerprint has; the store keeps the answers
    return samples.store


def file_sizes(samples: Samples) -> np.ndarray:
    """Zero for a missing file."""
    return _file_store(samples).sizes[samples.rows]


def file_ids(samples: Samples) -> np.ndarray:
    """The same by any path or link to a file. Zero for a missing one."""
    return _file_store(samples).file_ids[samples.rows]


def _content(store: Store, row: int) -> bytes:
    try:
        return store.content(row)
    except OSError:
        return b""


def _mean_bytes(samples: Samples) -> float:
    rows = samples.rows[samples.spread(_WEIGHED_IMAGES)].tolist()
    return sum(len(_content(samples.store, row)) for row in rows) / max(len(rows), 1)


def affordable_count(samples: Samples) -> int:
    """How many such images can be read without holding up the start."""
    return min(MOST_IMAGES, int(MOST_BYTES / max(_mean_bytes(samples), 1)))


def is_cheap_to_read(samples: Samples) -> bool:
    return len(samples) <= MOST_IMAGES and len(samples) <= affordable_count(samples)


def _read_hashes(samples: Samples) -> Iterator[int]:
    def hashed(row: int) -> int:
        content = _content(samples.store, row)
        return xxhash.xxh3_64_intdigest(content) if content else NO_CONTENT

    has_large_files = isinstance(samples.store, FileStore) and _mean_bytes(samples) >= _LEAST_BYTES_FOR_THREADS
    with Progress(f"Comparing the images of {samples.store.location}", len(samples)) as progress:
        for result in parallel_map(hashed, map(int, samples.rows), threads=4 if has_large_files else 1, chunk=16):
            progress.advance()
            yield result


def content_hashes(samples: Samples) -> np.ndarray:
    """Of each image's bytes, which it reads."""
    if (indexed := samples.store.content_hashes(samples.rows)) is not None:
        return indexed
    known = _contents.get(samples.store, np.zeros(0, np.uint64))
    if len(known) <= samples.rows.max(initial=-1):
        known = np.pad(known, (0, int(samples.rows.max()) + 1 - len(known)))
        _contents[samples.store] = known
    unread = samples.take(np.flatnonzero(known[samples.rows] == NO_CONTENT))
    if len(unread):
        known[unread.rows] = np.fromiter(_read_hashes(unread), np.uint64, len(unread))
    return known[samples.rows]


def is_among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As `np.isin`, in a fraction of its memory. A zero is among nothing."""
    if len(others) > len(hashes):  # so that only the smaller side is copied to be sorted
        others = others[is_among(others, hashes)]
    found = np.zeros(len(hashes), bool)
    ordered = np.sort(others)
    for start in range(0, len(hashes) if len(ordered) else 0, _ROWS_AT_ONCE):
        group = hashes[start : start + _ROWS_AT_ONCE]
        places = np.searchsorted(ordered, group).clip(max=len(ordered) - 1)
        found[start : start + len(group)] = (ordered[places] == group) & (group != 0)
    return found


def find_repeats(hashes: np.ndarray) -> np.ndarray:
    """The indices of all that occur more than once."""
    ordered = np.sort(hashes)
    return np.flatnonzero(is_among(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))


def contents_or_rows(samples: Samples) -> np.ndarray:
    """What stands for the names of images that have none."""
    rows = samples.rows.astype(np.uint64) + 1
    if not is_cheap_to_read(samples):
        return rows
    contents = content_hashes(samples)
    return np.where(contents == NO_CONTENT, rows, contents)


def names_or_contents(samples: Samples) -> np.ndarray:
    names = name_hashes(samples)
    return contents_or_rows(samples) if names is None else names


def image_keys(samples: Samples) -> np.ndarray:
    """The same in any layout and order. Only copies that also have one name share theirs."""
    keys = name_hashes(samples)
    if keys is None:
        return contents_or_rows(samples)
    if len(namesakes := find_repeats(keys)):
        keys[namesakes] += contents_or_rows(samples.take(namesakes))
    return keys


def equal_pairs(hashes: np.ndarray) -> np.ndarray:
    """Enough pairs to connect all samples of one hash. A zero is equal to nothing."""
    repeats = find_repeats(hashes)
    repeats = repeats[np.argsort(hashes[repeats], kind="stable")]
    return np.stack([repeats[:-1], repeats[1:]], axis=1)[np.diff(hashes[repeats]) == 0]


def _exact_hashes(samples: Samples) -> np.ndarray:
    """A deep image in memory has the content of its clipped bytes, which other images may share."""
    hashes = content_hashes(samples)
    for index in () if samples.store.can_be_cached else find_repeats(hashes):
        hashes[index] = xxhash.xxh3_64_intdigest(bytes(samples.read(index)))
    return hashes


def find_same_bytes(parts: Sequence[Samples]) -> np.ndarray:
    """As `equal_pairs`, of `parts` end to end. Only files of equal size need be read."""
    may_be = np.ones(sum(map(len, parts)), bool)
    if all(isinstance(samples.store, FileStore) for samples in parts):
        sizes = np.concatenate([file_sizes(samples) for samples in parts])
        may_be = np.isin(np.arange(len(sizes)), find_repeats(sizes))
    hashes = np.zeros(len(may_be), np.uint64)
    by_part = np.split(may_be, np.cumsum([len(samples) for samples in parts[:-1]], dtype=int))
    hashes[may_be] = np.concatenate(
        [_exact_hashes(samples.take(own)) for samples, own in zip(parts, by_part, strict=True)]
    )
    return equal_pairs(hashes)


def _digest_contents(splits: Sequence[Samples]) -> str:
    """A hash of every image, unless reading them all would hold up the start."""
    if not all(map(is_cheap_to_read, splits)):
        return _NOT_HASHED
    digest = xxhash.xxh3_128()
    for samples in splits:
        for content in parallel_map(
            functools.partial(_content, samples.store), samples.rows.tolist(), threads=4, chunk=16
        ):
            digest.update(content)
    return digest.hexdigest()


def review_contents(splits: Sequence[Samples], before: Mapping[str, str]) -> Mapping[str, str]:
    """What a checkpoint keeps of these images. Warns if they are not those that `before` was made from."""
    watched = [samples for samples in splits if samples.store.can_be_cached]  # the others' stamps see no edit
    stamp = xxhash.xxh3_128_hexdigest("".join(samples.stamp for samples in watched).encode())
    if before.get("stamp") == stamp:
        return before
    contents = _digest_contents(watched)
    if before and _NOT_HASHED in (contents, before["contents"]):
        log.warning(
            "The image files were copied, moved or changed since the checkpoint was saved, and are too many to compare "
            "in full. If any has changed, the run will not end as an unbroken one would."
        )
    elif before and contents != before["contents"]:
        log.warning(
            "The run's data has changed since the checkpoint was saved: some images have other contents. It continues "
            "on the new ones, so it will not end as an unbroken run would. Its best model so far is scored again."
        )
    return {"stamp": stamp, "contents": contents}

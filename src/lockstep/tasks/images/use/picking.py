"""Chooses images to label: those nearest the centres of the largest clusters that have no label yet."""

import io
import os
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

from lockstep.config.commands import PickSettings
from lockstep.data import identity
from lockstep.data.audit import log_understanding
from lockstep.data.near_duplicates import directions, nearest
from lockstep.data.overlap import find_overlap
from lockstep.data.range_finding import find_bands
from lockstep.data.samples import FileStore, Samples
from lockstep.data.sources.opening import open_images
from lockstep.engine.protocol import Runner
from lockstep.formats.ownership import FAMILIAR
from lockstep.support.console import log
from lockstep.support.errors import UsageError
from lockstep.support.files import write_bytes
from lockstep.tasks.card import thumbnail
from lockstep.tasks.images.features import Familiar
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.use.frozen import Pool, open_frozen_model
from lockstep.tasks.registry import model_folders

_MOST_STARTS = 10
_MOST_PAIRS = 2_000_000  # of points and centres, over all starts of k-means
_SAME_IMAGE = 0.01  # a distance


def choose_typical(points: np.ndarray, is_labelled: np.ndarray, count: int, seed: int) -> np.ndarray:
    """With a cluster more for each labelled point, `count` of them have none (Hacohen et al. 2022)."""
    from sklearn.cluster import KMeans

    clusters = count + int(is_labelled.sum())
    starts = int(np.clip(_MOST_PAIRS // (clusters * len(points)), 1, _MOST_STARTS))
    with warnings.catch_warnings(action="ignore"):  # of equal points, which leave clusters empty
        found = KMeans(clusters, n_init=starts, random_state=seed % 2**32).fit(points)
    members = found.labels_
    distances = np.linalg.norm(points - found.cluster_centers_[members], axis=1)
    by_distance = np.lexsort((distances, is_labelled, members))
    places = np.empty(len(points), np.int64)  # 0 for the most typical of its cluster
    places[by_distance] = np.arange(len(points)) - np.searchsorted(members[by_distance], members[by_distance])
    has_label = np.bincount(members, is_labelled)[members] > 0
    return np.lexsort((-np.bincount(members)[members], has_label, places, is_labelled))[:count]


def _draw_images(settings: PickSettings) -> dict[str, Samples]:
    opened = [samples for samples in open_images([str(settings.data)], settings, settings.split) if len(samples)]
    if not opened:
        raise UsageError(f"There are no images in {settings.data}. Check the path.")
    total = sum(map(len, opened))
    if total > settings.max_samples:
        log.info(f"Choosing among {settings.max_samples:,} of the {total:,} images, as --max-samples allows.")
    is_drawn = np.random.default_rng(settings.seed).permutation(total) < settings.max_samples
    parts = np.split(is_drawn, np.cumsum(list(map(len, opened)))[:-1])
    return {
        f"part {number}" if len(opened) > 1 else "the images": samples.take(np.flatnonzero(own))
        for number, (samples, own) in enumerate(zip(opened, parts, strict=True), 1)
        if own.any()
    }


def _find_labelled(pool: Pool) -> np.ndarray:
    history = pool.model.history
    sketches = [sketch for sketch in (*history.trained, *history.validated) if sketch.had_labels]
    return np.concatenate([find_overlap(sketches, samples).certain for samples in pool.splits.values()]) > 0


def _recall_others(model: ImageModel, features: np.ndarray, is_labelled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The directions of the images, and those that a run keeps of its training images that are not among them."""
    if not (model.folder and (model.folder / FAMILIAR).is_file()):
        points = directions(features, features.mean(0))
        return points, points[:0]
    familiar = Familiar.read(model.folder)
    points = directions(features, familiar.centre)
    others = familiar.known.astype(np.float32)
    if is_labelled.any():
        others = others[nearest(others, points[is_labelled])[1][:, 0] > _SAME_IMAGE]
    points, others = (directions(model.keep_last_depth(own), np.zeros(1, np.float32)) for own in (points, others))
    return points, others


def _name_file(samples: Samples, index: int, folder: Path) -> str:
    """An image that has no file of its own is written into `folder`, under the hash of its content."""
    if isinstance(samples.store, FileStore):
        return os.path.abspath(samples.name(index))
    content = samples.read(index)
    encoded = io.BytesIO(content if isinstance(content, bytes) else b"")
    if isinstance(content, bytes):
        ending = "npy" if content.startswith(b"\x93NUMPY") else _find_ending(encoded)
    elif content.dtype == np.uint8 and content.shape[2:] == (3,):
        Image.fromarray(content).save(encoded, ending := "png")
    else:
        np.save(encoded, content)
        ending = "npy"
    file = folder / f"{identity.content_hashes(samples.take(np.array([index])))[0]:016x}.{ending}"
    folder.mkdir(exist_ok=True)
    write_bytes(file, encoded.getvalue())
    return os.path.abspath(file)


def _find_ending(encoded: io.BytesIO) -> str:
    try:
        return str(Image.open(encoded).format).lower()
    except OSError:  # only tifffile reads it
        return "tif"


def pick_images(settings: PickSettings, runner: Runner) -> list[dict[str, str]]:
    """Each one's path and thumbnail, on the main process."""
    assert settings.count and settings.output
    drawn = runner.prepare(lambda: _draw_images(settings))
    log_understanding(drawn)
    first = next(iter(drawn.values()))
    name = str(model_folders(settings.checkpoint)[0]) if settings.checkpoint else settings.model
    pool = Pool.of(drawn, open_frozen_model(name, settings.img_size, first, find_bands(first, settings.bands)), runner)
    if not runner.writes:
        return []
    if unreadable := sum(map(len, drawn.values())) - len(pool.features):
        log.warning(f"{unreadable:,} images cannot be read, and are passed over.")

    contents = np.concatenate(list(map(identity.content_hashes, pool.splits.values())))
    distinct = np.sort(np.unique(contents, return_index=True)[1])
    is_labelled = _find_labelled(pool)[distinct]
    if settings.checkpoint:
        log.info(f"{is_labelled.sum():,} of the images are labelled already.")
    if settings.count > (left := int((~is_labelled).sum())):
        raise UsageError(f"--count is {settings.count:,}, and only {left:,} different images are left. Lower it.")
    points, others = _recall_others(pool.model, pool.features[distinct], is_labelled)
    is_labelled = np.pad(is_labelled, (0, len(others)), constant_values=True)
    chosen = distinct[choose_typical(np.concatenate([points, others]), is_labelled, settings.count, settings.seed)]
    folder = Path(settings.output).with_suffix(".images")
    return [{"path": _name_file(*pool.locate(row)[1:], folder), "image": thumbnail(pool.pixels(row))} for row in chosen]

"""Asks the training images whether the default flip and the default centre crop would harm their labels.

A ridge probe on gradients, colours or patches is cross-validated on each view. It needs no network, so it works
offline and from scratch, and it sees the directions and small marks that a pretrained network has learned to overlook.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lockstep.config.settings import TrainSettings
from lockstep.data.augment.resize import central_boxes
from lockstep.data.batches import label_tensor
from lockstep.data.decode import Unreadable
from lockstep.data.holdout import subsample
from lockstep.data.image_cache import Survey
from lockstep.data.look_alikes import colour_shares, reading_threads, small_pixels
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.samples import Samples
from lockstep.support.console import log
from lockstep.support.machine import parallel_map
from lockstep.tasks.images.objectives.base import Objective

MOST_SHARE_DROPPED = 0.4  # by the shapes alone. A centre crop that drops more is never a default
_LEAST_SHARE_DROPPED = 0.05
_SIDE = 32
_CELLS = 4
_AXES = np.array([(math.sin(turn * math.pi / 4), math.cos(turn * math.pi / 4)) for turn in range(8)], np.float32).T
_MOST_IMAGES = 2000
_MOST_STREAMED_IMAGES = 64
_MOST_OUTPUTS = 256  # the rest have too few of the images to tell anything
_FEWEST_IMAGES = 16
_FOLDS = 4
_PENALTY = 0.01  # for each image
# A view harms an output if it loses this much R², by this many standard errors. Photos lose under 0.06 either way.
_LOSS_BY_A_FLIP = 0.3
_LOSS_BY_A_CROP = 0.1
_LOSS_OF_PATCHES_BY_A_FLIP = 0.6  # photos with print on them lose up to 0.2
_STANDARD_ERRORS = 3.0
_PATCH_SIDE = 8
_PATCHES = 256
_IMAGES_OF_PATCHES = 300
_FLAT_VARIANCE = 200  # of a patch's bytes. Less contrast is not scaled up
_WHITENING_FLOOR = 2

Features = Callable[[np.ndarray], list[np.ndarray]]  # from images to blocks of columns, which weigh the same


def _pool(images: np.ndarray, side: int) -> np.ndarray:
    """The mean of each cell. The images are resized as one tall one, so that they share a call."""
    count, _, width, channels = images.shape
    cells = cv2.resize(images.reshape(-1, width, channels), (side, side * count), interpolation=cv2.INTER_AREA)
    return cells.reshape(count, side, side, channels)


def _directions(images: np.ndarray) -> np.ndarray:
    """How strongly the brightness rises in each direction, in each cell and over the whole image."""
    slopes = np.stack(np.gradient(images @ np.ones(3, np.float32), axis=(1, 2)), axis=-1)
    rises = (slopes.reshape(-1, 2) @ _AXES).clip(0) ** 2
    cells = _pool(rises.reshape(*images.shape[:3], -1), _CELLS).reshape(len(images), _CELLS**2, -1)
    strengths = np.concatenate([cells.reshape(len(images), -1), 4 * cells.mean(1)], axis=1)
    return np.sqrt(strengths / (cells.mean((1, 2))[:, None] + 1))


def _extremes(images: np.ndarray) -> np.ndarray:
    """How far the most unusual spots stand out, wherever they are."""
    scales = [each.reshape(len(images), -1, 3).swapaxes(1, 2).copy() for each in (images, _pool(images, _SIDE // 2))]
    return np.concatenate([ends - each.mean(2) for each in scales for ends in (each.min(2), each.max(2))], axis=1)


def _features(pixels: np.ndarray) -> list[np.ndarray]:
    images = pixels.astype(np.float32)
    colours = np.stack([colour_shares(np.ascontiguousarray(image)) for image in pixels])
    return [_directions(images), _pool(images, _CELLS).reshape(len(images), -1), colours, _extremes(images)]


def _patches(pixels: np.ndarray) -> np.ndarray:
    """Of each image, at every second place, with their brightness and contrast taken out."""
    windows = sliding_window_view(pixels, (_PATCH_SIDE, _PATCH_SIDE, 3), axis=(1, 2, 3))[:, ::2, ::2]
    patches = windows.reshape(len(pixels), -1, 3 * _PATCH_SIDE**2).astype(np.float32)
    patches -= patches.mean(2, keepdims=True)
    patches /= np.sqrt(np.einsum("ijk,ijk->ij", patches, patches)[..., None] / patches.shape[2] + _FLAT_VARIANCE)
    return patches


def _patch_features(pixels: np.ndarray) -> Features:
    """How well an image matches, anywhere, each of some unusual patches of `pixels`, as in Coates et al. (2011).

    So a sign is seen wherever it lies in a cluttered photo.
    """
    generator = np.random.default_rng(0)
    patches = np.concatenate(_patches(pixels[generator.permutation(len(pixels))[:_IMAGES_OF_PATCHES]]))
    variances, axes = np.linalg.eigh(patches.T @ patches / len(patches))
    whitening = axes / np.sqrt(variances + _WHITENING_FLOOR) @ axes.T
    whitened = patches @ whitening
    lengths = np.linalg.norm(whitened, axis=1).astype(np.float64) + 1e-6
    chosen = generator.choice(len(patches), _PATCHES, p=lengths**4 / np.sum(lengths**4))
    filters = (whitening @ whitened[chosen].T / lengths[chosen]).astype(np.float32)

    def best_matches(images: np.ndarray) -> np.ndarray:
        return (np.concatenate(_patches(images)) @ filters).reshape(len(images), -1, _PATCHES).max(1)

    return lambda view: [np.concatenate([best_matches(view[start : start + 32]) for start in range(0, len(view), 32)])]


@dataclass(frozen=True)
class _Probe:
    targets: np.ndarray
    groups: np.ndarray

    def errors(self, trained: np.ndarray, *others: np.ndarray, features: Features = _features) -> list[np.ndarray]:
        """Squared, of each image and output, when fitted on the view `trained` without the image's group.

        On that view, and on each of the `others`.
        """
        blocks = [features(view) for view in (trained, *others)]
        deviations = [np.sqrt(block.var(0).sum()) + 1e-6 for block in blocks[0]]
        views = [np.hstack([block / each for block, each in zip(own, deviations, strict=True)]) for own in blocks]
        views = [view[:, views[0].std(0) > 0].astype(np.float64) for view in views]
        answers = np.zeros((len(views), *self.targets.shape))
        for fold in range(_FOLDS):
            is_held = self.groups % _FOLDS == fold
            mean, usual = views[0][~is_held].mean(0), self.targets[~is_held].mean(0)
            known = views[0][~is_held] - mean
            penalty = _PENALTY * len(known) * np.eye(len(mean))
            weights = np.linalg.solve(known.T @ known + penalty, known.T @ (self.targets[~is_held] - usual))
            for own, view in zip(answers, views, strict=True):
                own[is_held] = (view[is_held] - mean) @ weights + usual
        return list(np.square(answers - self.targets))

    def is_harmed(self, plain: np.ndarray, changed: np.ndarray, least_loss: float) -> bool:
        """Whether any output that the probe can tell is clearly told worse. Both are `errors`."""
        by_group = np.zeros((self.groups.max() + 1, plain.shape[1]))
        np.add.at(by_group, self.groups, changed - plain)
        loss = by_group.sum(0)
        spread = np.square(self.targets - self.targets.mean(0)).sum(0)
        is_told = plain.sum(0) < (1 - least_loss / 2) * spread
        is_clear = loss > _STANDARD_ERRORS * np.sqrt(np.square(by_group).sum(0))
        return bool((is_told & is_clear & (loss > least_loss * spread)).any())


def _thumbnails(samples: Samples, preprocessing: Preprocessing) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the readable images, and of each, the whole and what the centre crop keeps."""

    def views(index: int) -> np.ndarray | None:
        try:
            whole = small_pixels(samples, index, 2 * _SIDE, preprocessing.intensity)
        except Unreadable:
            return None
        heights, widths = np.array(whole.shape[:2])[:, None]
        aspect = preprocessing.size.width / preprocessing.size.height
        left, top, width, height = central_boxes(widths, heights, preprocessing.crop_pct, aspect)[0]
        parts = (whole, whole[top : top + height, left : left + width])
        return np.stack([cv2.resize(part, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA) for part in parts])

    samples.read_ahead(np.arange(len(samples)))
    found = list(parallel_map(views, range(len(samples)), reading_threads(samples), chunk=32))
    readable = [index for index, own in enumerate(found) if own is not None]
    return np.array(readable), np.array([found[index] for index in readable])


def share_dropped(preprocessing: Preprocessing, survey: Survey) -> float:
    """Of a typical image, by its shape alone, without the margin that --crop-pct trims all round."""
    widths, heights = survey.sizes.T
    stretch = widths * preprocessing.size.height / (heights * preprocessing.size.width)
    return 1 - float(np.quantile(np.minimum(stretch, 1 / stretch), 0.5, method="higher"))


def choose_views(
    asked: TrainSettings,
    objective: Objective,
    *,
    samples: Samples,
    groups: np.ndarray,
    preprocessing: Preprocessing,
    survey: Survey,
) -> dict[str, Any]:
    """--hflip and --crop-mode, where they are open. `groups` has each sample's, and `preprocessing` is the default."""
    if asked.transform or not asked.aug:
        return {}
    choices: dict[str, Any] = {}
    asks_of_flips = asked.hflip is None and not asked.alternate_flip
    is_cropped_as_asked = asked.crop_mode or asked.crop_pct or asked.crop or asked.scale
    asks_of_crops = False
    if not is_cropped_as_asked and preprocessing.crop_mode == "center":
        dropped = share_dropped(preprocessing, survey)
        choices["crop_mode"] = "squash" if dropped > MOST_SHARE_DROPPED else "center"
        if dropped > MOST_SHARE_DROPPED:
            log.info(f"A centre crop would drop {dropped:.0%} of a typical image, so --crop-mode is squash.")
        else:
            asks_of_crops = 1 - (1 - dropped) * preprocessing.crop_pct**2 > _LEAST_SHARE_DROPPED
    if not (asks_of_flips or asks_of_crops):
        return choices

    tried = subsample(samples, _MOST_STREAMED_IMAGES if samples.store.is_streamed else _MOST_IMAGES, seed=0)
    readable, thumbnails = _thumbnails(tried, preprocessing)
    if len(readable) < _FEWEST_IMAGES:
        return choices
    tried = tried.take(readable)
    _, own_groups = np.unique(groups[samples.places_of(tried)], return_inverse=True)
    if own_groups.max() < _FOLDS:
        own_groups = np.arange(len(tried))
    targets = objective.targets(label_tensor(tried.labels)).numpy()
    usual = np.nansum(targets, 0) / np.maximum((~np.isnan(targets)).sum(0), 1)
    targets = np.where(np.isnan(targets), usual.astype(targets.dtype), targets)
    commonest = np.argsort(-targets.var(0), kind="stable")[:_MOST_OUTPUTS]
    probe = _Probe(targets[:, commonest].astype(np.float64), own_groups)
    whole, centre = thumbnails.swapaxes(0, 1)
    plain, mirrored = probe.errors(whole, whole[:, :, ::-1])

    def flips_harm_patches() -> bool:
        as_they_are, in_a_mirror = probe.errors(whole, whole[:, :, ::-1], features=_patch_features(whole))
        return probe.is_harmed(as_they_are, in_a_mirror, _LOSS_OF_PATCHES_BY_A_FLIP)

    if asks_of_flips and (probe.is_harmed(plain, mirrored, _LOSS_BY_A_FLIP) or flips_harm_patches()):
        log.info("A mirror changes the labels of these images, so --hflip is 0.")
        choices["hflip"] = 0.0
    if asks_of_crops and probe.is_harmed(plain, probe.errors(centre)[0], _LOSS_BY_A_CROP):
        log.info("The labels also depend on the edges, which a centre crop would hide, so --crop-mode is squash.")
        choices["crop_mode"] = "squash"
    return choices

"""Finds images that are one picture, resized, recompressed or slightly cropped.

Features only propose pairs: two photos of one product are as near as two copies. So each pair is laid over one another.
"""

import functools
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from lockstep.console import Progress
from lockstep.data.neighbours import components, directions, nearest
from lockstep.machine import parallel_map, usable_cores

SIDE = 64
_COARSE = (6, 6)
_ALIGNMENT = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3)
_LEAST_OVERLAP = 0.5
_SHRINKS = ((4, 2, 1), (2, 1))  # a coarse start reaches further, and is also more often led astray
_MOST_SHEAR = 0.02  # a copy is shifted and scaled, where another shot is also turned
_NOISE = 1.0  # in grey levels: fainter detail does not survive compression
_BLURS = (0.8, 2.0)  # the detail that is compared lies between these
# Where any two images look alike, as parts from one production line do, copies must match more closely.
_CHANCE_LIKENESS = (0.0, 0.6)
_LEAST_LIKENESS = (0.88, 0.98)
_MOST_LEVELS_APART = 12
_CHANCE_PAIRS = 500
_CHANCE_QUANTILE = 0.95


def sketch(pixels: np.ndarray) -> np.ndarray:
    """What is kept of each image."""
    return cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (SIDE, SIDE), interpolation=cv2.INTER_AREA)


def _alignment(first: np.ndarray, second: np.ndarray, shrinks: tuple[int, ...]) -> np.ndarray | None:
    """The map from the places of the first to those of the second."""
    warp = np.eye(2, 3, dtype=np.float32)
    for shrink in shrinks:
        small = [cv2.resize(each, (SIDE // shrink,) * 2, interpolation=cv2.INTER_AREA) for each in (first, second)]
        units = np.array([1, 1, shrink], np.float32)
        try:
            _, found = cv2.findTransformECC(small[0], small[1], warp / units, cv2.MOTION_AFFINE, _ALIGNMENT, None, 3)
        except cv2.error:  # which is how it says that they have nothing in common
            return None
        warp = found * units
    return warp if max(abs(warp[0, 1]), abs(warp[1, 0])) <= _MOST_SHEAR else None


def _detail(image: np.ndarray) -> np.ndarray:
    """Of even strength, or the edges that all images of a set share would outweigh the marks that tell them apart."""
    fine, coarse = (cv2.GaussianBlur(image, (0, 0), blur) for blur in _BLURS)
    detail = fine - coarse
    return detail / np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), _BLURS[1]) + _NOISE**2)


def _laid(second: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The second where the first lies, and the places that both cover."""
    lay = functools.partial(cv2.warpAffine, M=warp, dsize=(SIDE, SIDE), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    covered = (lay(np.ones((SIDE, SIDE), np.float32)) > 0.99).astype(np.uint8)
    # Near an edge, the blurs see different things.
    return lay(second, borderMode=cv2.BORDER_REPLICATE), cv2.erode(covered, np.ones((7, 7)), borderValue=0) > 0


def _likeness(first: np.ndarray, second: np.ndarray, warp: np.ndarray | None) -> float:
    if warp is None:
        return 0.0
    laid, inside = _laid(second, warp)
    if inside.mean() < _LEAST_OVERLAP:
        return 0.0
    details = [_detail(each)[inside] for each in (first, laid)]
    lengths = np.linalg.norm(details[0]) * np.linalg.norm(details[1])
    return float(np.dot(*details) / lengths) if lengths else 0.0


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of two sketches' detail, where they overlap once aligned."""
    pair = (first.astype(np.float32), second.astype(np.float32))
    tries = zip((pair, pair[::-1]), _SHRINKS, strict=True)
    return max(_likeness(*each, _alignment(*each, shrinks)) for each, shrinks in tries)


def are_copies(first: np.ndarray, second: np.ndarray, least: float) -> bool:
    """Of two colour images of a sketch's size. One drawing in other colours is another picture."""
    for pair, shrinks in zip(((first, second), (second, first)), _SHRINKS, strict=True):
        fixed, moved = (sketch(each).astype(np.float32) for each in pair)
        warp = _alignment(fixed, moved, shrinks)
        if warp is not None and _likeness(fixed, moved, warp) >= least:
            laid, inside = _laid(pair[1], warp)
            apart = cv2.blur(pair[0].astype(np.float32) - laid, (5, 5))
            return bool(np.abs(apart[inside]).mean() <= _MOST_LEVELS_APART)
    return False


def chance_likeness(pairs: Iterable[Sequence[np.ndarray]]) -> float:
    """How alike a set's images often are, given pairs of sketches that were drawn at random."""
    return float(np.quantile([likeness(*pair) for pair in pairs] or [0], _CHANCE_QUANTILE))


def least_likeness(by_chance: float) -> float:
    """What copies must have."""
    return float(np.interp(by_chance, _CHANCE_LIKENESS, _LEAST_LIKENESS))


def near_duplicates(sketches: np.ndarray, neighbours: np.ndarray) -> list[np.ndarray]:
    """Groups of rows. `neighbours` has the rows to compare each with, beside those of the same light and shade."""
    count = len(neighbours)
    # Among images that look alike, features change more with the sharpness than from one image to the next.
    shades = np.stack([cv2.resize(each, _COARSE, interpolation=cv2.INTER_AREA).ravel() for each in sketches])
    similar, _ = nearest(directions(shades, shades.mean(0, dtype=np.float32)), count=neighbours.shape[1])
    neighbours = np.concatenate([neighbours, similar], axis=1)
    owners = np.repeat(np.arange(count), neighbours.shape[1])
    pairs = np.unique(np.sort(np.stack([owners, neighbours.ravel()], axis=1), axis=1), axis=0)
    drawn = np.random.default_rng(0).integers(count, size=(_CHANCE_PAIRS, 2))
    drawn = np.unique(drawn[drawn[:, 0] != drawn[:, 1]], axis=0)
    least = least_likeness(chance_likeness(sketches[pair] for pair in drawn))

    def is_copy(pair: np.ndarray) -> bool:
        return likeness(*sketches[pair]) >= least

    verdicts = np.zeros(len(pairs), bool)
    with Progress("Comparing similar images", len(pairs), unit="pairs") as progress:
        for place, verdict in enumerate(parallel_map(is_copy, pairs, usable_cores(), chunk=64)):
            verdicts[place] = verdict
            progress.advance()
    groups = components(count, pairs[verdicts])
    rows = np.flatnonzero(np.bincount(groups)[groups] > 1)
    rows = rows[np.argsort(groups[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1) if len(rows) else []

"""Randomness as a function of (seed, epoch, position), so that there is no state to save or replay."""

import enum
import functools

import numpy as np


class Stream(enum.IntEnum):
    """Independent streams. The numbers decide every run's samples and pixels: never change one."""

    ORDER = 1
    SUBSET = 2
    CROP = 3
    FLIP = 4
    POLICY = 5
    JITTER = 6
    ERASE = 7
    CUTOUT = 8
    MIX = 9
    REPLACE = 10
    MODEL = 11
    PHRASE = 12
    NOISE = 13
    BALANCE = 14
    FOLD = 15
    FILTER = 16
    SHARD = 17
    RELATED = 18
    NOISE_OF_SCORES = 19


_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's step: 2**64 over the golden ratio


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function. NumPy's generators may change between releases; this cannot."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@functools.lru_cache(maxsize=64)
def _key(*parts: int) -> np.ndarray:
    key = np.zeros(1, np.uint64)
    for part in parts:
        key = _scramble(key + _GOLDEN + np.uint64(part))
    return key


def bits(seed: int, epoch: int, stream: Stream, positions: np.ndarray, count: int = 1) -> np.ndarray:
    """(positions, count) random 64-bit integers."""
    starts = _scramble(_key(seed, epoch, stream) + positions.astype(np.uint64) * _GOLDEN)
    return _scramble(starts[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)


def uniform(seed: int, epoch: int, stream: Stream, positions: np.ndarray, count: int = 1) -> np.ndarray:
    """(positions, count) floats in [0, 1)."""
    # A float64 holds 53 bits exactly. With more, a draw could round up to 1.
    top_bits = bits(seed, epoch, stream, positions=positions, count=count) >> np.uint64(64 - 53)
    return top_bits * 2.0**-53


def seeds(seed: int, epoch: int, stream: Stream, positions: np.ndarray) -> list[int]:
    """A 32-bit seed a position, for libraries that bring their own generator."""
    return (bits(seed, epoch, stream, positions=positions)[:, 0] >> np.uint64(32)).tolist()


def permutation(size: int, seed: int, epoch: int, stream: Stream) -> np.ndarray:
    return np.argsort(bits(seed, epoch, stream, positions=np.arange(size))[:, 0])

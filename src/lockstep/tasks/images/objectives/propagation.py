"""Label propagation (Zhou et al. 2004): spreads classes from labelled images to their neighbours in feature space."""

import numpy as np
from scipy import sparse

from lockstep.data.near_duplicates import directions, nearest

_NEIGHBOURS = 8
_SHARPNESS = 3  # the power of the cosine
_SHARE_PASSED_ON = 0.9
_STEPS = 40
_BALANCING_STEPS = 20
_TINY = 1e-20


def build_graph(features: np.ndarray) -> sparse.csr_array:
    """Symmetric, and normalized by the degrees."""
    count = len(features)
    rows, distances = nearest(directions(features, features.mean(0)), count=_NEIGHBOURS)
    owners = np.repeat(np.arange(count), rows.shape[1])
    links = sparse.csr_array(((1 - distances.ravel()).clip(0) ** _SHARPNESS, (owners, rows.ravel())), (count, count))
    links += links.T
    scale = sparse.diags_array(1 / np.sqrt(links.sum(1) + _TINY))
    return sparse.csr_array(scale @ links @ scale)


def _estimate_sizes(counts: np.ndarray) -> np.ndarray:
    """The counts of labels, shrunk towards equal ones by as much as chance explains of their spread."""
    usual = counts.mean()
    chi_squared = np.square(counts - usual).sum() / usual
    return usual + (counts - usual) * max(1 - (len(counts) - 1) / (chi_squared + _TINY), 0)


def propagate(graph: sparse.csr_array, rows: np.ndarray, labels: np.ndarray, width: int) -> np.ndarray:
    """Each image's share of each of `width` classes, given the `labels` of some `rows`."""
    present, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    seeds = np.zeros((graph.shape[0], len(present)))
    seeds[rows, places] = 1 / counts[places]  # so that a class does not spread further for having more labels
    spread = seeds
    for _ in range(_STEPS):
        spread = _SHARE_PASSED_ON * (graph @ spread) + seeds
    spread += _TINY  # an island with no label gets every class
    spread /= spread.sum(1, keepdims=True)
    # Neither source is safe alone: people often label each class equally, and a well-linked class floods the graph.
    sizes = np.sqrt(_estimate_sizes(counts) * spread.sum(0))
    for _ in range(_BALANCING_STEPS):
        spread *= sizes / spread.sum(0)
        spread /= spread.sum(1, keepdims=True)
    shares = np.zeros((len(spread), width), np.float32)
    shares[:, present] = spread
    shares[rows] = 0
    shares[rows, labels] = 1
    return shares

"""scikit-learn's linear models on frozen features, at a strength that cross-validation chooses."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lockstep.data.folds import deal_folds
from lockstep.data.samples import Samples
from lockstep.errors import UsageError

# scikit-learn's C, for features that are centred and scaled by one deviation. The strongest penalty comes first.
_STRENGTHS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_UNTESTED_STRENGTH = 0.01  # where no image can be held out
_ITERATIONS = 200
_ABSENT_LOGIT = -20.0
_NEVER_HELD = -1


@dataclass(frozen=True)
class Linear:
    weight: np.ndarray  # one row an output
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features @ self.weight.T + self.bias).astype(np.float32)


@dataclass(frozen=True)
class Examples:
    features: np.ndarray
    targets: np.ndarray  # as `Objective.targets` gives them
    weights: np.ndarray  # of each row

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(self.features[rows], self.targets[rows], self.weights[rows])


class Fits(Protocol):
    def __call__(self, examples: Examples, strengths: Iterable[float]) -> Iterator[Linear]:
        """Fits at each of the strengths in turn, and only when asked for the next."""


def _logistic(examples: Examples, labels: np.ndarray, strengths: Iterable[float]) -> Iterator[Linear]:
    """One row for each distinct label; for two, only that of the second."""
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(max_iter=_ITERATIONS, warm_start=True)
    for strength in strengths:
        model.set_params(C=strength).fit(examples.features, labels, sample_weight=examples.weights)
        yield Linear(model.coef_.copy(), model.intercept_.copy())


def softmax_fits(examples: Examples, strengths: Iterable[float]) -> Iterator[Linear]:
    labels = examples.targets.argmax(1)
    present = np.unique(labels)
    width = examples.targets.shape[1]
    nothing = Linear(np.zeros((1, examples.features.shape[1])), np.zeros(1))
    fits = _logistic(examples, labels, strengths) if len(present) > 1 else (nothing for _ in strengths)
    for fit in fits:
        if len(present) == 2:
            fit = Linear(np.concatenate([-fit.weight, fit.weight]) / 2, np.concatenate([-fit.bias, fit.bias]) / 2)
        whole = Linear(np.zeros((width, fit.weight.shape[1])), np.full(width, _ABSENT_LOGIT))
        whole.weight[present] = fit.weight
        whole.bias[present] = fit.bias
        yield whole


def sigmoid_fits(examples: Examples, strengths: Iterable[float]) -> Iterator[Linear]:
    strengths = list(strengths)

    def fits_of(labels: np.ndarray) -> Iterator[Linear]:
        if np.ptp(labels):
            return _logistic(examples, labels, strengths)
        odds = (labels.sum() + 0.5) / (len(labels) - labels.sum() + 0.5)
        return (Linear(np.zeros((1, examples.features.shape[1])), np.log([odds])) for _ in strengths)

    for fits in zip(*map(fits_of, examples.targets.T), strict=True):
        yield Linear(np.concatenate([fit.weight for fit in fits]), np.concatenate([fit.bias for fit in fits]))


def ridge_fits(examples: Examples, strengths: Iterable[float]) -> Iterator[Linear]:
    from sklearn.linear_model import Ridge

    features = examples.features.astype(np.float64)
    for strength in strengths:
        model = Ridge(alpha=1 / strength).fit(features, examples.targets, sample_weight=examples.weights)
        yield Linear(model.coef_.reshape(examples.targets.shape[1], -1), np.ravel(model.intercept_))


@contextlib.contextmanager
def _repeatably() -> Iterator[None]:
    """BLAS sums in another order for each number of threads, which the launcher may set."""
    import sklearn.linear_model  # noqa: F401 - only the libraries that are loaded can be limited
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1), warnings.catch_warnings():
        # A fit that stops at its last iteration is still judged by its held-out loss, and classes may be many.
        warnings.simplefilter("ignore", UserWarning)
        yield


def _standardized(examples: Examples) -> tuple[Examples, np.ndarray, float]:
    """One deviation serves all features. One each would magnify those that hardly vary."""
    mean = examples.features.mean(0)
    centred = examples.features - mean
    deviation = float(centred.std()) or 1.0
    return Examples(centred / deviation, examples.targets, examples.weights), mean, deviation


def inner_folds(samples: Samples, count: int) -> np.ndarray:
    """Each sample's fold. Groups stay together, and the only image of a class is in none."""
    try:
        folds = deal_folds(samples, count, names=np.arange(len(samples), dtype=np.uint64), seed=0)
    except UsageError:  # too few images or groups
        folds = np.arange(len(samples)) % count
    if samples.kind.holds == "class":
        folds[np.bincount(samples.labels)[samples.labels] == 1] = _NEVER_HELD
    return folds


@dataclass(frozen=True)
class CrossValidation:
    strength: float
    rows: np.ndarray  # those that were held out
    logits: np.ndarray  # of each, from the fit that did not see it


def cross_validated(
    fits: Fits, examples: Examples, *, folds: np.ndarray, losses: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> CrossValidation:
    """Weakens the penalty until the held-out loss stops falling. `losses` takes logits, and their rows."""
    examples, _, _ = _standardized(examples)
    held = [np.flatnonzero(folds == fold) for fold in np.unique(folds) if fold != _NEVER_HELD]
    if len(held) < 2:
        return CrossValidation(_UNTESTED_STRENGTH, np.zeros(0, np.int64), examples.targets[:0])
    rows = np.concatenate(held)
    by_fold = [fits(examples.take(np.setdiff1d(np.arange(len(folds)), own)), _STRENGTHS) for own in held]
    tried: list[tuple[float, CrossValidation]] = []
    with _repeatably():
        for strength, *fitted in zip(_STRENGTHS, *by_fold, strict=True):
            logits = np.concatenate([fit(examples.features[own]) for fit, own in zip(fitted, held, strict=True)])
            loss = float(np.dot(losses(logits, rows), examples.weights[rows]))
            if tried and loss >= tried[-1][0]:
                break
            tried = [(loss, CrossValidation(strength, rows, logits))]
    return tried[-1][1]


def fitted(fits: Fits, examples: Examples, strength: float) -> Linear:
    """It takes the features as they are."""
    standardized, mean, deviation = _standardized(examples)
    with _repeatably():
        (fit,) = fits(standardized, [strength])
        weight = fit.weight / deviation
        return Linear(weight, fit.bias - weight @ mean)

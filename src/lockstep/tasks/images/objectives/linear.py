"""scikit-learn's linear models on frozen features, at a strength that cross-validation chooses."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from lockstep.data.holdout import deal_folds
from lockstep.data.samples import Samples
from lockstep.support.errors import UsageError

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
    targets: np.ndarray | sparse.csr_array  # as `Objective.targets` gives them
    weights: np.ndarray  # of each row

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(self.features[rows], self.targets[rows], self.weights[rows])


# Fits at a strength, and starts from its last fit. It keeps no examples, since each fold has one.
Fitter = Callable[[Examples, float], Linear]


class Fits(Protocol):
    def __call__(self) -> Fitter: ...


def _logistic() -> Any:
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(max_iter=_ITERATIONS, warm_start=True)


def _fit_logistic(model: Any, examples: Examples, labels: np.ndarray, strength: float) -> Linear:
    """One row for each distinct label; for two, only that of the second."""
    model.set_params(C=strength).fit(examples.features, labels, sample_weight=examples.weights)
    return Linear(model.coef_, model.intercept_)


def softmax_fits() -> Fitter:
    model = _logistic()

    def fit(examples: Examples, strength: float) -> Linear:
        labels = np.ravel(examples.targets.argmax(1))
        present = np.unique(labels)
        width = examples.targets.shape[1]
        whole = Linear(np.zeros((width, examples.features.shape[1])), np.full(width, _ABSENT_LOGIT))
        whole.bias[present] = 0
        if len(present) > 1:
            own = _fit_logistic(model, examples, labels, strength)
            if len(present) == 2:
                own = Linear(np.concatenate([-own.weight, own.weight]) / 2, np.concatenate([-own.bias, own.bias]) / 2)
            whole.weight[present] = own.weight
            whole.bias[present] = own.bias
        return whole

    return fit


def _keep_known(examples: Examples, column: np.ndarray) -> Examples:
    return examples.take(np.flatnonzero(~np.isnan(column))) if np.isnan(column).any() else examples


def _join(fits: Sequence[Linear]) -> Linear:
    return Linear(np.concatenate([own.weight for own in fits]), np.concatenate([own.bias for own in fits]))


def sigmoid_fits() -> Fitter:
    models: dict[int, Any] = collections.defaultdict(_logistic)

    def fit(examples: Examples, strength: float) -> Linear:
        columns = sparse.csc_array(examples.targets)

        def fit_of(tag: int) -> Linear:
            labels = columns[:, [tag]].toarray()[:, 0]
            known = _keep_known(examples, labels)
            labels = labels[~np.isnan(labels)]
            if 0 < labels.sum() < len(labels):
                return _fit_logistic(models[tag], known, labels, strength)
            odds = (labels.sum() + 0.5) / (len(labels) - labels.sum() + 0.5)
            return Linear(np.zeros((1, examples.features.shape[1])), np.log([odds]))

        return _join(list(map(fit_of, range(columns.shape[1]))))

    return fit


def ridge_fits() -> Fitter:
    from sklearn.linear_model import Ridge

    def fit(examples: Examples, strength: float) -> Linear:
        features = examples.features.astype(np.float64)
        targets = sparse.csr_array(examples.targets).toarray()
        if np.isnan(targets).any():  # each target then has images of its own
            each = [Examples(features, column[:, None], examples.weights) for column in targets.T]
            return _join([fit(_keep_known(own, own.targets[:, 0]), strength) for own in each])
        if not len(targets):
            return Linear(np.zeros((1, features.shape[1])), np.zeros(1))
        model = Ridge(alpha=1 / strength).fit(features, targets, sample_weight=examples.weights)
        return Linear(model.coef_.reshape(targets.shape[1], -1), np.ravel(model.intercept_))

    return fit


@contextlib.contextmanager
def _repeatably() -> Iterator[None]:
    """BLAS sums in another order for each number of threads, which the launcher may set."""
    import sklearn.linear_model  # noqa: F401 - only the libraries that are loaded can be limited
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1), warnings.catch_warnings():
        # A fit that stops at its last iteration is still judged by its held-out loss, and classes may be many.
        warnings.simplefilter("ignore", UserWarning)
        yield


def _standardize(examples: Examples) -> tuple[Examples, np.ndarray, float]:
    """One deviation serves all features. One each would magnify those that hardly vary."""
    mean = examples.features.mean(0)
    centred = examples.features - mean
    deviation = float(centred.std()) or 1.0
    centred /= deviation
    return Examples(centred, examples.targets, examples.weights), mean, deviation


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
    features: np.ndarray  # as the fits take them
    held: Sequence[np.ndarray] = ()  # the rows of each fold
    fits: Sequence[Linear] = ()  # each made without those

    def by_fold(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each fold's logits, and its rows. All at once, they would take the images times the classes."""
        for fit, rows in zip(self.fits, self.held, strict=True):
            yield fit(self.features[rows]), rows


def cross_validated(
    fits: Fits, examples: Examples, *, folds: np.ndarray, losses: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> CrossValidation:
    """Weakens the penalty until the held-out loss stops falling. `losses` takes logits, and their rows."""
    examples, _, _ = _standardize(examples)
    held = [np.flatnonzero(folds == fold) for fold in np.unique(folds) if fold != _NEVER_HELD]
    best = CrossValidation(_UNTESTED_STRENGTH, examples.features)
    if len(held) < 2:
        return best
    fitters = [(fits(), np.setdiff1d(np.arange(len(folds)), own)) for own in held]
    weights = examples.weights[np.concatenate(held)]
    least = None
    with _repeatably():
        for strength in _STRENGTHS:
            each = [fit(examples.take(rest), strength) for fit, rest in fitters]
            tried = CrossValidation(strength, examples.features, held, each)
            loss = float(np.dot(np.concatenate([losses(*fold) for fold in tried.by_fold()]), weights))
            if least is not None and loss >= least:
                break
            best, least = tried, loss
    return best


def fit_linear(fits: Fits, examples: Examples, strength: float) -> Linear:
    """It takes the features as they are."""
    standardized, mean, deviation = _standardize(examples)
    with _repeatably():
        fit = fits()(standardized, strength)
        weight = fit.weight / deviation
        return Linear(weight, fit.bias - weight @ mean)

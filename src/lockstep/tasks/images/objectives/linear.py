"""scikit-learn's linear models on frozen features, at a strength that cross-validation chooses."""

import collections
import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import optimize, sparse, special

from lockstep.data.holdout import deal_folds
from lockstep.data.samples import Samples
from lockstep.support.errors import UsageError

# scikit-learn's C, for features that are centred and scaled by one deviation. The strongest penalty comes first.
_STRENGTHS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_RIDGE_PENALTIES = 10 ** np.arange(-2.5, 1.6, 0.25)  # for each feature
_MOST_LEFT_OUT_IN_TURN = 3000
_MOST_LOGIT_SCALE = 50.0
_NEW_ROW_STRENGTH = 0.1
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

    def followed_by(self, scale: np.ndarray, shift: np.ndarray) -> "Linear":
        """Each has a number for each output."""
        return Linear(self.weight * scale[:, None], self.bias * scale + shift)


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


class Calibrate(Protocol):
    def __call__(self, held: Examples) -> tuple[np.ndarray, np.ndarray]:
        """From a ridge head's outputs for held-out examples, the scale and the shift that make logits of them."""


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


def leave_one_out_strength(examples: Examples) -> float:
    """For `ridge_fits`. One decomposition gives the leave-one-out error of every penalty."""
    from sklearn.linear_model import RidgeCV

    count, width = examples.features.shape
    tried, _, _ = _standardize(examples.take(np.arange(0, count, math.ceil(count / _MOST_LEFT_OUT_IN_TURN))))
    targets = np.ma.masked_invalid(sparse.csr_array(tried.targets).toarray())
    filled = np.where(targets.mask, targets.mean(0).filled(0), targets.data)
    with _repeatably():
        search = RidgeCV(width * _RIDGE_PENALTIES, gcv_mode="eigen")
        return 1 / search.fit(tried.features.astype(np.float64), filled, sample_weight=tried.weights).alpha_


def calibrate_for_softmax(held: Examples) -> tuple[np.ndarray, np.ndarray]:
    """One temperature. As Platt does, it allows that one more image would have been wrong."""
    outputs = held.features
    labels = np.ravel(held.targets.argmax(1))
    doubt = 1 / (len(labels) + 2)
    wanted = (1 - doubt) * outputs[np.arange(len(labels)), labels] + doubt * outputs.mean(1)

    def loss(scale: float) -> float:
        return np.average(special.logsumexp(scale * outputs, axis=1) - scale * wanted, weights=held.weights)

    scale = optimize.minimize_scalar(loss, bounds=(1, _MOST_LOGIT_SCALE)).x
    is_present = np.bincount(labels, minlength=outputs.shape[1]) > 0
    return np.full(outputs.shape[1], scale), np.where(is_present, 0, _ABSENT_LOGIT)


def calibrate_for_sigmoids(held: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Platt's scaling of each label. The scale stays positive, or a rare label's ranking could be turned over."""
    columns = sparse.csc_array(held.targets)

    def calibrate(tag: int) -> np.ndarray:
        truth = columns[:, [tag]].toarray()[:, 0]
        outputs, truth = held.features[~np.isnan(truth), tag].astype(np.float64), truth[~np.isnan(truth)]
        present, absent = truth.sum(), len(truth) - truth.sum()
        wanted = np.where(truth > 0, (present + 1) / (present + 2), 1 / (absent + 2))

        def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
            logits = line[0] * outputs + line[1]
            errors = special.expit(logits) - wanted
            return np.sum(np.logaddexp(0, logits) - wanted * logits), np.array([errors @ outputs, errors.sum()])

        return optimize.minimize(loss, (4, -2), jac=True, bounds=((1, _MOST_LOGIT_SCALE), (None, None))).x

    scale, shift = np.array(list(map(calibrate, range(columns.shape[1])))).T
    return scale, shift


def fit_new_classes(head: Linear, is_new: np.ndarray, examples: Examples) -> Linear:
    """Logistic regression for the new rows alone, which compete with the others as those are."""
    standardized, mean, deviation = _standardize(examples)
    features = np.column_stack([standardized.features, np.ones(len(standardized.features))])
    labels = np.ravel(examples.targets.argmax(1))
    start = head(examples.features).astype(np.float64)
    shape = (int(is_new.sum()), features.shape[1])
    is_penalized = np.arange(shape[1]) < shape[1] - 1

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = flat.reshape(shape)
        logits = start.copy()
        logits[:, is_new] += features @ change.T
        shares = special.log_softmax(logits, axis=1)
        errors = np.exp(shares[:, is_new]) - (labels[:, None] == np.flatnonzero(is_new))
        pull = change * is_penalized / _NEW_ROW_STRENGTH
        value = (pull * change).sum() / 2 - examples.weights @ shares[np.arange(len(labels)), labels]
        return value, ((errors.T * examples.weights) @ features + pull).ravel()

    with _repeatably():
        found = optimize.minimize(loss, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B").x.reshape(shape)
    weight, bias = head.weight.copy(), head.bias.copy()
    weight[is_new] += found[:, :-1] / deviation
    bias[is_new] += found[:, -1] - found[:, :-1] @ mean / deviation
    return Linear(weight, bias)

"""Fits a head to frozen features, with the help of any unlabelled images, and cross-validates it."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from lockstep.data.batches import EvalImages, label_tensor
from lockstep.data.holdout import deal_groups
from lockstep.data.samples import Samples
from lockstep.engine.protocol import Fault, Outputs, Score
from lockstep.support.console import log
from lockstep.tasks.images.features import at_most, features_of
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.objectives import linear
from lockstep.tasks.images.objectives.base import Objective
from lockstep.tasks.images.objectives.linear import CrossValidation, Examples, Linear
from lockstep.tasks.images.objectives.propagation import build_graph, propagate

MOST_IMAGES_OF_A_PROBE = 50_000
_MOST_IMAGES_BEFORE_TRAINING = 5000
_MOST_IMAGES_CROSS_VALIDATED = 5000
_FOLDS_FOR_A_STRENGTH = 4
_FOLDS = 10
_FOLDS_OF_A_LARGE_SET = 3
_ROWS_AT_ONCE = 256


def examples_of(objective: Objective, samples: Samples, features: np.ndarray, weights: np.ndarray) -> Examples:
    """Their targets are sparse, since most of an image's are zero where there are many classes or labels."""
    parts = np.array_split(np.arange(len(samples)), math.ceil(len(samples) / _ROWS_AT_ONCE))
    targets = [sparse.csr_array(objective.targets(label_tensor(samples.labels[rows])).numpy()) for rows in parts]
    return Examples(features, sparse.vstack(targets, format="csr"), weights.astype(np.float32))


def cross_validation(objective: Objective, samples: Samples, examples: Examples, *, folds: int) -> CrossValidation:
    assert objective.linear_fits

    def losses(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return objective.per_sample(torch.from_numpy(logits), label_tensor(samples.labels[rows]))["loss"].numpy()

    dealt = linear.inner_folds(samples, folds)
    return linear.cross_validated(objective.linear_fits, examples, folds=dealt, losses=losses)


@dataclass(frozen=True, kw_only=True)
class Heads:
    """The heads that one set of features gives: that of all labels, and that of each fold.

    On several depths they are ridge regressions, which are quick at any width. On one, logistic regression wins.
    """

    model: ImageModel
    samples: Samples
    features: np.ndarray
    groups: np.ndarray  # whose images share a fold
    class_weights: np.ndarray | None = None
    unlabelled: np.ndarray | None = None  # features

    def _weigh(self, labels: np.ndarray) -> np.ndarray:
        return np.ones(len(labels)) if self.class_weights is None else self.class_weights[labels]

    @functools.cached_property
    def examples(self) -> Examples:
        return examples_of(self.model.objective, self.samples, self.features, self._weigh(self.samples.labels))

    @functools.cached_property
    def strength(self) -> float:
        """By the true labels alone. Propagated ones are smooth, and would ask for no penalty."""
        if self.model.has_depths:
            return linear.leave_one_out_strength(self.examples)
        rows = np.arange(0, len(self.samples), math.ceil(len(self.samples) / _MOST_IMAGES_CROSS_VALIDATED))
        samples, examples = self.samples.take(rows), self.examples.take(rows)
        return cross_validation(self.model.objective, samples, examples, folds=_FOLDS_FOR_A_STRENGTH).strength

    @functools.cached_property
    def _graph(self) -> sparse.csr_array:
        assert self.unlabelled is not None
        return build_graph(np.concatenate(list(map(self.model.keep_last_depth, (self.features, self.unlabelled)))))

    def _add_unlabelled(self, rows: np.ndarray) -> Examples:
        own = self.examples.take(rows)
        if self.unlabelled is None:
            return own
        width = len(self.model.objective.classes)
        shares = propagate(self._graph, rows, self.samples.labels[rows], width)[len(self.samples) :]
        return Examples(
            np.concatenate([own.features, self.unlabelled]),
            sparse.vstack([own.targets, sparse.csr_array(shares)], format="csr"),
            np.concatenate([own.weights, self._weigh(shares.argmax(1))]),
        )

    def _fit(self, rows: np.ndarray) -> Linear:
        """To the labels of these alone."""
        fits = linear.ridge_fits if self.model.has_depths else self.model.objective.linear_fits
        assert fits
        return linear.fit_linear(fits, self._add_unlabelled(rows), self.strength)

    @functools.cached_property
    def _folds(self) -> list[tuple[Linear, np.ndarray]]:
        """Each fold's head, and the rows that it did without."""
        _, groups = np.unique(self.groups, return_inverse=True)
        if not groups.any():
            groups = np.arange(len(groups))
        fitted = len(groups) + (0 if self.unlabelled is None else len(self.unlabelled))
        count = min(_FOLDS if fitted <= _MOST_IMAGES_CROSS_VALIDATED else _FOLDS_OF_A_LARGE_SET, groups.max() + 1)
        ranks = np.random.default_rng(0).permutation(groups.max() + 1)
        dealt = deal_groups(self.samples, groups, ranks, np.full(count, 1 / count))
        return [(self._fit(np.flatnonzero(dealt != fold)), np.flatnonzero(dealt == fold)) for fold in np.unique(dealt)]

    @functools.cached_property
    def _calibration(self) -> tuple[np.ndarray, np.ndarray] | None:
        calibrate = self.model.objective.calibrate_ridge
        if calibrate is None or not self.model.has_depths:
            return None
        outputs = np.concatenate([head(self.features[rows]) for head, rows in self._folds])
        held = self.examples.take(np.concatenate([rows for _, rows in self._folds]))
        return calibrate(Examples(outputs, held.targets, held.weights))

    def _calibrate(self, head: Linear) -> Linear:
        return head.followed_by(*self._calibration) if self._calibration else head

    def fit_all(self) -> Linear:
        return self._calibrate(self._fit(np.arange(len(self.samples))))

    def fit_new_rows(self, head: Linear, is_new: np.ndarray) -> Linear:
        """The others stay as `head` has them."""
        if self.samples.kind.holds == "class":
            return linear.fit_new_classes(head, is_new, self.examples)
        fitted = self.fit_all()
        return Linear(np.where(is_new[:, None], fitted.weight, head.weight), np.where(is_new, fitted.bias, head.bias))

    def by_fold(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each fold's logits, from a head that never saw its labels, and its rows."""
        for head, rows in self._folds:
            yield self._calibrate(head)(self.features[rows]), rows


@dataclass(frozen=True, kw_only=True)
class HeadFit:
    model: ImageModel
    train: EvalImages
    groups: np.ndarray  # of those
    class_weights: np.ndarray | None  # as the loss and the sampler favour each class
    body: str | None  # as `features_of` takes it
    is_final: bool  # no training follows
    unlabelled: Sequence[EvalImages] = ()
    is_new: np.ndarray | None = None  # by output, if only some rows are to be fitted

    @property
    def chosen(self) -> np.ndarray:
        return at_most(self.train, MOST_IMAGES_OF_A_PROBE if self.is_final else _MOST_IMAGES_BEFORE_TRAINING)

    def unreadable(self, outputs: Outputs) -> list[Fault]:
        """The files for which `prepare` gave no features."""
        missing = np.setdiff1d(self.chosen, outputs["indices"])
        return [fault for index in missing for fault in self.train.load(np.array([index]))["faults"]]

    def prepare(self, score: Score) -> tuple[Heads, Outputs]:
        """With the features of the labelled images."""
        quickly = functools.partial(score, for_training=True)
        compute = functools.partial(features_of, self.model, score=quickly, body=self.body)
        outputs = compute(self.train, self.chosen, title="training features")
        more = [compute(own, np.arange(len(own)), title="unlabelled features")["features"] for own in self.unlabelled]
        heads = Heads(
            model=self.model,
            samples=self.train.samples.take(outputs["indices"]),
            features=outputs["features"],
            groups=self.groups[outputs["indices"]],
            class_weights=self.class_weights,
            unlabelled=np.concatenate(more) if more else None,
        )
        return heads, outputs

    def assign(self, heads: Heads, whose: str = "the") -> None:
        model = self.model
        what = f"the frozen features of {len(heads.samples):,} of the {len(self.train):,} training images"
        if self.is_new is not None:
            layer = model.head.layer(model.network)
            weight, bias = (layer.get_parameter(name).detach().cpu() for name in ("weight", "bias"))
            head = heads.fit_new_rows(Linear(weight.flatten(1).numpy(), bias.numpy()), self.is_new)
            log.info(f"Fitted the head's new rows to {what}.")
        else:
            head = heads.fit_all()
            more = "" if heads.unlabelled is None else f" and of {len(heads.unlabelled):,} unlabelled ones"
            log.info(
                f"Fitted {whose} head to {what}{more}, at the C of {heads.strength:g} that cross-validation chose."
            )
        model.head.assign(model.network, torch.from_numpy(head.weight), torch.from_numpy(head.bias))

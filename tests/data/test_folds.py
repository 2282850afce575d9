"""Folds, holdouts of whole groups, and the balanced sampler."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedGroupKFold

from lockstep.data.holdout import Holdout
from lockstep.data.numbers import NUMBER_LABELS
from lockstep.data.sampler import BalancedOrder, WeightedOrder, samples_at
from lockstep.data.samples import Coded, FileStore, Samples
from lockstep.data.tags import TAG_LABELS
from lockstep.support.errors import UsageError

SEEDS = st.integers(0, 2**32 - 1)


def made(labels, names=None, groups=None, **fields):
    store = FileStore("", "the table")
    for name in range(len(labels)) if names is None else names:
        store.append(f"{name}.png")
    groups = None if groups is None else Coded.of(map(str, groups))
    return Samples(store, np.arange(len(labels), dtype=np.int32), labels, classes=[], groups=groups, **fields)


def dealt(samples, count, seed=0):
    folds = np.full(len(samples), -1)
    for fold in range(count):
        holdout, train, val = Holdout.cut_fold(samples, fold=fold, folds=count, seed=seed)
        assert sorted([*train.rows, *val.rows]) == list(range(len(samples)))
        assert (folds[val.rows] == -1).all()
        assert np.array_equal(Holdout.from_json(holdout.to_json()).cut_again(samples)[1].rows, val.rows)
        folds[val.rows] = fold
    assert folds.min() == 0
    return folds


def spread(folds, members):
    return np.ptp(np.bincount(folds[members], minlength=folds.max() + 1))


@given(SEEDS, st.integers(2, 6))
def test_folds_share_every_class_evenly_in_any_row_order(seed, count):
    generator = np.random.default_rng(seed)
    labels = generator.geometric(0.4, 50).astype(np.int32)
    folds = dealt(made(labels), count, seed)
    assert max(spread(folds, labels == label) for label in np.unique(labels)) <= 1
    assert np.ptp(np.bincount(folds)) <= 1
    order = generator.permutation(50)
    assert np.array_equal(dealt(made(labels[order], names=order), count, seed), folds[order])
    assert not np.array_equal(dealt(made(labels), count, seed ^ 1), folds)


@given(SEEDS)
def test_folds_share_tags_and_numbers_evenly(seed):
    generator = np.random.default_rng(seed)
    tags = (generator.random((200, 3)) < [0.5, 0.04, 0.2]).astype(np.int8)
    folds = dealt(made(tags, kind=TAG_LABELS), 4)
    common, rare, middling = (spread(folds, column > 0) for column in tags.T)
    assert rare <= 1 and middling <= 2 and common <= 4
    numbers = generator.lognormal(size=(200, 1))
    folds = dealt(made(numbers, kind=NUMBER_LABELS), 4)
    assert all(spread(folds, numbers[:, 0] < np.quantile(numbers, share)) == 0 for share in (0.1, 0.5, 0.9))


def test_rows_that_repeat_a_path_stay_in_one_fold():
    names = np.arange(60) // 3
    folds = dealt(made(np.arange(60.0)[:, None], names=names, kind=NUMBER_LABELS), 4)
    assert not np.ptp(folds.reshape(-1, 3), axis=1).any()


def test_groups_stay_whole_and_are_as_even_as_scikit_learn_makes_them():
    ours, theirs = [], []
    for seed in range(40):
        generator = np.random.default_rng(seed)
        groups = generator.integers(0, 40, 300)
        labels = ((groups + (generator.random(300) < 0.2)) % 4).astype(np.int32)
        folds = dealt(made(labels, groups=groups), 5, seed)
        assert all(len(set(folds[groups == group])) == 1 for group in np.unique(groups))
        peer = np.zeros(300, int)
        for fold, (_, val) in enumerate(StratifiedGroupKFold(5).split(groups, labels, groups)):
            peer[val] = fold
        parts = [*(labels == label for label in range(4)), labels >= 0]  # each class, and the sizes
        ours += [spread(folds, members) for members in parts]
        theirs += [spread(peer, members) for members in parts]
    assert np.mean(ours) <= np.mean(theirs)


@given(SEEDS, st.integers(2, 60))
def test_a_holdout_takes_whole_groups_and_leaves_some_on_each_side(seed, count):
    groups = np.random.default_rng(seed).permutation(300) % count
    tags = (np.random.default_rng(seed).random((300, 3)) < 0.3).astype(np.int8)
    samples = made(tags, groups=groups, kind=TAG_LABELS)
    holdout, train, val = Holdout.cut(samples, fraction=0.2, seed=seed, method="hash")
    assert len(train) and len(val) and not set(groups[train.rows]) & set(groups[val.rows])
    assert abs(len(val) - 60) <= 2 * 300 / count
    assert holdout.cut_again(dataclasses.replace(samples, groups=None)) is None


@pytest.mark.parametrize(
    ("groups", "words"),
    [(["a", "b", "a", "b"], "only a, b.*lower --folds"), (["a", "b", "", "c"], "2.png has no group")],
)
def test_too_few_groups_and_an_empty_one_are_refused(groups, words):
    with pytest.raises(UsageError, match=words):
        dealt(made(np.zeros(4, np.int32), groups=groups), 3)


@given(SEEDS, st.integers(0, 50))
def test_the_balanced_sampler_draws_classes_evenly_and_their_images_too(seed, epoch):
    labels = np.repeat([0, 2, 5], [70, 25, 3])
    positions = np.arange(len(labels))
    order = BalancedOrder(labels)
    drawn = samples_at(positions, len(labels), seed, epoch, order=order)
    assert sorted(np.unique(labels[drawn], return_counts=True)[1]) == [32, 33, 33]
    times = np.bincount(drawn, minlength=len(labels))
    assert all(np.ptp(times[labels == label]) <= 1 for label in (0, 2, 5))
    assert not np.array_equal(samples_at(positions, len(labels), seed, epoch + 1, order=order), drawn)
    assert np.array_equal(samples_at(positions[40:], len(labels), seed, epoch, order=BalancedOrder(labels)), drawn[40:])


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([1.0, 3.0])), min_size=1, max_size=60), st.integers(0, 9))
def test_a_weighted_order_keeps_each_class_and_divides_it_by_weight(samples, epoch):
    classes, weights = map(np.array, zip(*samples, strict=True))
    counts = np.bincount(WeightedOrder(weights, classes).of_epoch(0, epoch), minlength=len(samples))
    for label in set(classes):
        own = classes == label
        assert counts[own].sum() == own.sum()
        assert np.abs(counts[own] - own.sum() * weights[own] / weights[own].sum()).max() < 1 + 1e-9

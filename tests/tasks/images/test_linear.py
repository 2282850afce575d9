"""Linear heads, against scikit-learn's own pipelines."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from lockstep.data.samples import ArrayStore, Samples
from lockstep.tasks.images import head_fit as probing
from lockstep.tasks.images.objectives import linear
from lockstep.tasks.images.objectives.single_label import SingleLabel


def examples_with(targets_of, count=90):
    generator = np.random.default_rng(0)
    features = (generator.normal(size=(count, 12)) * 5 + 20).astype(np.float32)
    signal = (features - 20) @ generator.normal(size=(12, 3)) / 15 + generator.normal(size=(count, 3))
    return linear.Examples(features, targets_of(signal).astype(np.float32), np.ones(count))


def scaled(features):
    centred = features - features.mean(0)
    return centred / centred.std()


@pytest.mark.parametrize("classes", [2, 3])
def test_a_head_for_classes_gives_scikit_learns_probabilities_from_raw_features(classes):
    examples = examples_with(lambda signal: np.eye(4)[1 + signal[:, :classes].argmax(1)])
    peer = LogisticRegression(C=0.3).fit(scaled(examples.features), examples.targets.argmax(1))
    found = softmax(linear.fit_linear(linear.softmax_fits, examples, 0.3)(examples.features), axis=1)
    assert found[:, 1 : 1 + classes] == pytest.approx(peer.predict_proba(scaled(examples.features)), abs=1e-4)
    assert found[:, 0].max() < 1e-6  # no training image has this class


def test_a_head_for_tags_fits_each_alone_and_allows_one_that_never_occurs():
    examples = examples_with(lambda signal: signal > [0, 1, np.inf])
    found = expit(linear.fit_linear(linear.sigmoid_fits, examples, 0.1)(examples.features))
    for tag in (0, 1):
        peer = LogisticRegression(C=0.1).fit(scaled(examples.features), examples.targets[:, tag])
        assert found[:, tag] == pytest.approx(peer.predict_proba(scaled(examples.features))[:, 1], abs=1e-4)
    assert found[:, 2] == pytest.approx(0.5 / 91, rel=1e-3)


def test_a_head_for_numbers_is_ridge_regression():
    examples = examples_with(lambda signal: signal)
    expected = Ridge(alpha=10).fit(scaled(examples.features), examples.targets).predict(scaled(examples.features))
    assert linear.fit_linear(linear.ridge_fits, examples, 0.1)(examples.features) == pytest.approx(expected, abs=1e-4)


def test_cross_validation_chooses_the_strength_with_the_least_held_out_loss():
    examples = examples_with(lambda signal: np.eye(3)[signal.argmax(1)])
    labels = examples.targets.argmax(1)
    folds = np.arange(90) % 3

    def losses(logits, rows):
        return -log_softmax(logits, axis=1)[np.arange(len(rows)), labels[rows]]

    def held_out(strength):
        model = LogisticRegression(C=strength)
        split = PredefinedSplit(folds)
        return cross_val_predict(model, scaled(examples.features), labels, cv=split, method="decision_function")

    best = min(linear._STRENGTHS, key=lambda strength: losses(held_out(strength), np.arange(90)).sum())
    found = linear.cross_validated(linear.softmax_fits, examples, folds=folds, losses=losses)
    assert found.strength == best and best not in (linear._STRENGTHS[0], linear._STRENGTHS[-1])
    logits, rows = map(np.concatenate, zip(*found.by_fold(), strict=True))
    assert sorted(rows) == list(range(90)) and logits == pytest.approx(held_out(best)[rows], abs=0.02)


def test_the_only_image_of_a_class_is_never_held_out():
    labels = np.array([0] * 6 + [1] * 6 + [2])
    folds = linear.inner_folds(Samples.of(ArrayStore(np.zeros((13, 1, 1)), "made"), labels, ["a", "b", "c"]), 3)
    assert folds[-1] == -1
    assert np.bincount(folds[:6]).tolist() == np.bincount(folds[6:12]).tolist() == [2, 2, 2]


def test_cross_validation_holds_one_fold_at_a_time_and_no_table_of_images_times_classes():
    count, width = 4000, 1000
    features = np.random.default_rng(0).normal(size=(count, 256)).astype(np.float32)
    classes = list(map(str, range(width)))
    samples = Samples.of(ArrayStore(np.zeros((count, 1, 1)), "made"), np.arange(count) % 2, classes)
    nothing = linear.Linear(np.zeros((width, 256), np.float32), np.zeros(width, np.float32))
    objective = SingleLabel(classes, classes)
    objective.linear_fits = lambda: lambda examples, strength: nothing  # scikit-learn's own memory is not ours to test
    objective.per_sample = lambda logits, labels: {"loss": logits.sum(1)}
    tracemalloc.start()
    try:
        examples = probing.examples_of(objective, samples, features, np.ones(count))
        probing.cross_validation(objective, samples, examples, folds=10)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * features.nbytes < 4 * count * width


def test_the_ridge_penalty_has_the_least_error_of_fits_that_each_leave_one_out():
    examples = examples_with(lambda signal: signal, count=30)
    penalties = 12 * linear._RIDGE_PENALTIES

    def error(alpha):
        held_out = cross_val_predict(Ridge(alpha), scaled(examples.features), examples.targets, cv=30)
        return np.square(held_out - examples.targets).sum()

    best = min(penalties, key=error)
    assert 1 / linear.leave_one_out_strength(examples) == pytest.approx(best) and penalties[0] < best < penalties[-1]


def test_calibration_recovers_the_scale_that_the_labels_were_drawn_with():
    generator = np.random.default_rng(0)
    outputs = generator.random((4000, 3))
    classes = (7 * outputs + generator.gumbel(size=outputs.shape)).argmax(1)
    scale, shift = linear.calibrate_for_softmax(linear.Examples(outputs, np.eye(3)[classes], np.ones(4000)))
    assert scale == pytest.approx(7, rel=0.07) and not shift.any()
    tags = generator.random(outputs.shape) < expit([4, 8, 12] * outputs - 3)
    scale, shift = linear.calibrate_for_sigmoids(linear.Examples(outputs, tags.astype(float), np.ones(4000)))
    assert scale == pytest.approx([4, 8, 12], rel=0.12) and shift == pytest.approx(-3, rel=0.12)


def test_a_new_class_gets_a_row_and_the_others_keep_theirs():
    examples = examples_with(lambda signal: np.eye(3)[signal.argmax(1)], count=300)
    whole = linear.fit_linear(linear.softmax_fits, examples, 1.0)
    is_new = np.array([False, True, False])
    old = linear.Linear(whole.weight * ~is_new[:, None], whole.bias * ~is_new)
    found = linear.fit_new_classes(old, is_new, examples)
    assert np.array_equal(found.weight[~is_new], old.weight[~is_new])
    agreement = [
        np.mean(own(examples.features).argmax(1) == whole(examples.features).argmax(1)) for own in (old, found)
    ]
    assert agreement[0] < 0.9 and agreement[1] > 0.94

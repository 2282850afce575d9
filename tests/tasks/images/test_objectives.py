"""The losses, thresholds and scores of each type of label, against torch, formulas and scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from torch.nn import functional

from lockstep.config.settings import TrainSettings
from lockstep.data.samples import ArrayStore, Samples
from lockstep.support.errors import UsageError
from lockstep.tasks.images.objectives import multi_label, single_label
from lockstep.tasks.images.objectives.base import column_names, shorten_floats
from lockstep.tasks.images.objectives.losses import TagLoss
from lockstep.tasks.images.objectives.regression import Regression

SEEDS = st.integers(0, 2**32 - 1)
GENERATOR = torch.Generator().manual_seed(0)
LOGITS = 2 * torch.randn(12, 3, generator=GENERATOR)
TAGS = (torch.rand(12, 3, generator=GENERATOR) < 0.4).float()


def tag_loss(**settings):
    loss = TagLoss(TrainSettings(**{"smoothing": 0.0} | settings), TAGS.numpy(), None)
    loss.move_to(torch.device("cpu"))
    return float(loss(lambda logits: logits, [LOGITS], TAGS)["loss"])


def test_binary_cross_entropy_with_its_weights():
    positive = -TAGS * functional.logsigmoid(LOGITS)
    negative = -(1 - TAGS) * functional.logsigmoid(-LOGITS)
    balanced = (12 - TAGS.sum(0)) / TAGS.sum(0)
    for words, weights in (((), 1), (("3",), 3), (("1", "2", "0"), torch.tensor([1, 2, 0])), (("balanced",), balanced)):
        assert tag_loss(bce_pos_weight=words) == pytest.approx(float((weights * positive + negative).sum(1).mean()))
    for words in (("1", "2"), ("-1",), ("nan",), ("much",)):
        with pytest.raises(UsageError, match="--bce-pos-weight takes"):
            tag_loss(bce_pos_weight=words)


def test_the_asymmetric_loss_is_the_papers():
    chance = LOGITS.sigmoid()
    shifted = (chance - 0.1).clamp(min=0)
    losses = -TAGS * 2 * (1 - chance) ** 0.5 * chance.log() - (1 - TAGS) * shifted**3 * (1 - shifted).log()
    found = tag_loss(loss="asl", asl_gamma_pos=0.5, asl_gamma_neg=3, asl_clip=0.1, bce_pos_weight=("2",))
    assert found == pytest.approx(float(losses.sum(1).mean()), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, lambda said, true, std: functional.mse_loss(said, true) / std**2),
        ({"loss": "l1"}, lambda said, true, std: functional.l1_loss(said, true) / std),
        ({"loss": "huber"}, lambda said, true, std: functional.huber_loss(said, true, delta=std) / std**2),
        (
            {"loss": "huber", "huber_delta": 30.0},
            lambda said, true, std: functional.huber_loss(said, true, delta=30) / std**2,
        ),
    ],
)
def test_losses_of_numbers_are_torchs_in_deviations(settings, expected):
    labels = np.random.default_rng(0).normal([1e9, 0, 5], [100, 20, 0.1], (12, 3))
    train = Samples(ArrayStore(np.zeros((12, 1, 1)), "rows"), np.arange(12), labels, list("abc"))
    objective, *_ = Regression.for_training(train, train, TrainSettings(**settings))
    true = torch.tensor(labels)
    said = LOGITS.double() * true.std(0, correction=0) + true.mean(0)
    each = [expected(said[:, place], true[:, place], labels[:, place].std()) for place in range(3)]
    loss = objective.training_loss(TrainSettings(**settings), train, None)
    found = loss(lambda logits: logits, [LOGITS], objective.targets(true))
    assert float(found["loss"]) == pytest.approx(np.mean(each), rel=1e-5)
    assert float(found["mae"]) == pytest.approx(float((said - true).abs().mean()), rel=1e-5)
    assert float(objective.per_sample(LOGITS, true)["loss"].mean()) == pytest.approx(np.mean(each), rel=1e-5)


def weak_labels(generator, count, shift=0.0):
    """Probabilities that are calibrated, unless they are shifted."""
    logits = generator.normal(0, 1.2, (count, 20))
    truth = (generator.random(logits.shape) < 1 / (1 + np.exp(-logits))).astype(np.int8)
    return truth, (1 / (1 + np.exp(shift - logits))).astype(np.float32)


def test_thresholds_leave_one_half_only_as_far_as_the_evidence_bears():
    generator = np.random.default_rng(0)
    assert np.mean(multi_label.fit_thresholds(*weak_labels(generator, 30)) == 0.5) >= 0.75
    truth, probabilities = weak_labels(generator, 2000, shift=3)
    thresholds = multi_label.fit_thresholds(truth, probabilities)
    for own, said, threshold in zip(truth.T, probabilities.T, thresholds, strict=True):
        precision, recall, _ = sk.precision_recall_curve(own, said)
        best = (2 * precision * recall / (precision + recall).clip(1e-9)).max()
        assert sk.f1_score(own, said >= threshold) == pytest.approx(best, abs=0.02)
    # Labels that are told apart perfectly, but all below one half.
    truth = np.arange(20)[:, None] < np.array([3, 8])
    assert multi_label.fit_thresholds(truth, np.where(truth, 0.3, 0.1)) == pytest.approx([0.5, 0.2])


def test_cross_fitted_f1_is_what_fresh_images_get():
    generator = np.random.default_rng(0)
    truth, probabilities = weak_labels(generator, 40, shift=1)
    fresh_truth, fresh = weak_labels(generator, 5000, shift=1)
    thresholds = multi_label.fit_thresholds(truth, probabilities)
    chosen = multi_label.cross_fitted_choices(truth, probabilities, np.arange(40) % 5)
    expected = 100 * sk.f1_score(fresh_truth, fresh >= thresholds, average="macro")
    assert multi_label.macro_f1(truth, chosen) < expected + 1 < multi_label.macro_f1(truth, probabilities >= thresholds)


@pytest.mark.filterwarnings("ignore")
@given(SEEDS)
def test_scores_of_many_labels_are_scikit_learns_over_those_present(seed):
    generator = np.random.default_rng(seed)
    truth = (generator.random((12, 4)) < [0.5, 0.3, 0.3, 0]).astype(np.int8)
    truth[:2, :3] = [[0], [1]]
    probabilities = generator.integers(0, 6, (12, 4)) / 5
    present = truth[:, :3], probabilities[:, :3]
    expected = [sk.average_precision_score(*present), sk.roc_auc_score(*present)]
    expected.append(sk.f1_score(present[0], present[1] >= 0.5, average="macro"))
    found = [multi_label.mean_average_precision(truth, probabilities), multi_label.auroc(truth, probabilities)]
    assert [*found, multi_label.macro_f1(truth, probabilities >= 0.5)] == pytest.approx(100 * np.array(expected))


@pytest.mark.filterwarnings("ignore")
@given(SEEDS, st.integers(2, 6))
def test_scores_of_single_labels_are_scikit_learns(seed, width):
    generator = np.random.default_rng(seed)
    labels = np.array([0, width - 1, *generator.integers(0, width, 6)])  # a class is often absent
    probabilities = generator.integers(1, 4, (8, width)) / 1.0
    probabilities /= probabilities.sum(1, keepdims=True)
    said = probabilities.argmax(1)
    assert single_label.balanced_accuracy(labels, said) == pytest.approx(100 * sk.balanced_accuracy_score(labels, said))
    assert single_label.macro_f1(labels, said) == pytest.approx(100 * sk.f1_score(labels, said, average="macro"))
    kappa = sk.cohen_kappa_score(labels, said, labels=range(width), weights="quadratic")
    assert single_label.quadratic_kappa(labels, said) == pytest.approx(kappa, abs=1e-12)
    present = np.unique(labels)
    scored = present[1:] if width == 2 else present
    area = sk.roc_auc_score(labels[:, None] == scored, probabilities[:, scored])
    assert single_label.auroc(labels, probabilities) == pytest.approx(100 * area)


def test_written_probabilities_keep_their_order_and_columns_their_own_names():
    close = np.array([0.9999999, 1, 1e-9, 1.0000001e-9], np.float32)
    assert np.array_equal(np.array(shorten_floats(close), np.float32), close)
    names = ["cat", "path", "of path", "label_2", "fold"]
    assert column_names(names, "of") == ["cat", "of path", "of of path", "label_2", "of fold"]
